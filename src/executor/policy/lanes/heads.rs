//! Turns what a poll has found into the lanes that claims go by.

use std::collections::{HashMap, HashSet};

use super::Target;
use crate::model::{Lane, Position};
use crate::time::DbTime;

/// Drops the lanes below the `depth` highest due priorities of their queue. A poll reports no more than that for each
/// type, so a lower lane might be claimed ahead of one that the poll left out.
pub(crate) fn keep_highest(heads: &mut Vec<(Lane, Position, Target)>, depth: usize, now: DbTime) {
    let mut priorities = HashMap::<_, Vec<_>>::new();
    for (lane, _, target) in heads.iter().filter(|(_, head, _)| head.due_at <= now) {
        priorities.entry((lane.queue.clone(), target.pool as usize)).or_default().push(lane.priority);
    }
    priorities.retain(|_, priorities| priorities.len() >= depth);
    priorities.values_mut().for_each(|priorities| priorities.sort_unstable_by(|a, b| b.cmp(a)));
    heads.retain(|(lane, _, target)| {
        let reported = priorities.get(&(lane.queue.clone(), target.pool as usize));
        reported.is_none_or(|priorities| lane.priority >= priorities[depth - 1])
    });
}

/// Folds each lane without tenants into the one that has tenants and is otherwise the same, if there is one. Its jobs
/// then get one tenant's turn, and not as many as all tenants together. Its head comes last in that lane's entry.
pub(super) fn join_tenants(
    mut heads: Vec<(Lane, Position, Target)>,
) -> impl Iterator<Item = (Lane, Position, Target, Option<Position>)> {
    let twin = |lane: &Lane| Lane { has_tenants: !lane.has_tenants, ..lane.clone() };
    let twins: HashSet<_> =
        heads.iter().filter(|(lane, ..)| lane.has_tenants).map(|(lane, ..)| twin(lane)).collect();
    let folded = heads.extract_if(.., |(lane, ..)| twins.contains(lane));
    let folded: HashMap<_, _> = folded.map(|(lane, head, _)| (twin(&lane), head)).collect();
    heads.into_iter().map(move |(lane, head, target)| {
        let without_tenant = folded.get(&lane).copied();
        (lane, head, target, without_tenant)
    })
}
