//! What an acquisition thread remembers about the table between polls, and which lanes it claims from next.
//!
//! Each claim resumes where the last one ended, so it never walks over the index entries of finished jobs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::policy::{DueLanes, PoolKind};
use crate::job::QueueName;
use crate::model::{LARGE_CLAIM, Lane, Position, Slice};
use crate::time::DbTime;

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<Cursor>,
    claims_served: u64,
    /// The queues whose ports have said to wait, with when and for how long.
    resting: HashMap<QueueName, (Instant, Duration)>,
}

struct Cursor {
    lane: Arc<Lane>,
    target: Target,
    from: Position,
    /// False once a claim has reached its end.
    is_open: bool,
    /// Whether the other acquisition thread has due jobs of a higher priority in this queue.
    is_outranked: bool,
    last_served: u64,
    gave_jobs: bool,
    may_skip: bool,
}

/// Who runs a lane's jobs.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub handler: usize,
    pub pool: PoolKind,
}

pub(crate) struct Plan {
    pub slices: Vec<Slice>,
    pub targets: Vec<Target>,
    cursors: Vec<usize>,
    pub most: usize,
}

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

impl Lanes {
    /// Starts again from a poll. A lane that has just run dry is kept, in case [`Lanes::reopen`] needs it.
    pub fn rewind(&mut self, heads: impl IntoIterator<Item = (Lane, Position, Target)>) {
        let mut known: HashMap<_, _> =
            self.lanes.drain(..).map(|cursor| (cursor.lane.clone(), cursor)).collect();
        for (lane, from, target) in heads {
            let (last_served, may_skip) =
                known.remove(&lane).map_or((0, true), |cursor| (cursor.last_served, cursor.may_skip));
            self.lanes.push(Cursor {
                lane: lane.into(),
                target,
                from,
                is_open: true,
                is_outranked: false,
                last_served,
                gave_jobs: false,
                may_skip,
            });
        }
        let dry = known.into_values().filter(|cursor| cursor.gave_jobs);
        self.lanes.extend(dry.map(|cursor| Cursor { is_open: false, gave_jobs: false, ..cursor }));
    }

    /// Has the next claims look for new jobs at the ends of the known lanes. That finds most of them while a poll
    /// would cost too much.
    pub fn reopen(&mut self) {
        self.lanes.iter_mut().for_each(|cursor| cursor.is_open = true);
    }

    /// The lanes that have due jobs. Those that wait for their port count, so that its next slot goes by priority too.
    pub fn due(&self, due_by: DbTime) -> DueLanes {
        let due = self.lanes.iter().filter(|cursor| cursor.is_open && cursor.from.due_at <= due_by);
        due.map(|cursor| (cursor.lane.clone(), cursor.target.pool)).collect()
    }

    /// Leaves alone the lanes that the other thread's outrank, or all of them while those are unknown.
    pub fn yield_to(&mut self, other: Option<&DueLanes>) {
        let mut highest = HashMap::new();
        for (lane, pool) in other.into_iter().flat_map(|lanes| lanes.iter()) {
            let priority = highest.entry((&lane.queue, *pool as usize)).or_insert(lane.priority);
            *priority = lane.priority.max(*priority);
        }
        for Cursor { lane, target, is_outranked, .. } in &mut self.lanes {
            let priority = highest.get(&(&lane.queue, target.pool as usize));
            *is_outranked = other.is_none() || priority.is_some_and(|&priority| priority > lane.priority);
        }
    }

    pub fn is_any_outranked(&self) -> bool {
        self.lanes.iter().any(|cursor| cursor.is_open && cursor.is_outranked)
    }

    pub fn rest(&mut self, queue: QueueName, length: Duration) {
        self.resting.insert(queue, (Instant::now(), length));
    }

    #[cfg(feature = "test-kit")]
    pub fn shortest_rest(&self) -> Option<Duration> {
        self.resting.values().map(|&(_, length)| length).min()
    }

    /// Ends the rests that are over, or all of them, and returns when the next will be.
    pub fn end_rests(&mut self, now: Instant, all: bool) -> Option<Instant> {
        self.resting.retain(|_, (began, length)| !all && *began + *length > now);
        self.resting.values().map(|&(began, length)| began + length).min()
    }

    /// The pools that have due jobs, the one that has waited longer first.
    pub fn pools_with_work(&self, due_by: DbTime) -> Vec<PoolKind> {
        let last_served = |pool| self.with_work(pool, due_by).map(|(_, cursor)| cursor.last_served).max();
        let mut pools: Vec<_> =
            PoolKind::ALL.into_iter().filter_map(|pool| Some((last_served(pool)?, pool))).collect();
        pools.sort_by_key(|(last_served, _)| *last_served);
        pools.into_iter().map(|(_, pool)| pool).collect()
    }

    pub fn next_due_after(&self, time: DbTime) -> Option<DbTime> {
        self.lanes
            .iter()
            .filter(|cursor| cursor.is_open)
            .map(|cursor| cursor.from.due_at)
            .filter(|&due| due > time)
            .min()
    }

    /// Plans a claim. The lanes with the highest priority of each queue share it, and the one that was served longest
    /// ago goes first. If there is only one such lane, it gets the whole claim and the next priority fills what it
    /// leaves. More than `spread` lanes share a claim only if they are too short to fill it.
    pub fn plan(&self, pool: PoolKind, due_by: DbTime, most: usize, spread: usize) -> Plan {
        let mut left: Vec<_> = self.with_work(pool, due_by).collect();
        // A port's queue is claimed by itself, when it is the one that has waited longest.
        let port_of = |cursor: &Cursor| cursor.lane.has_port.then(|| cursor.lane.queue.clone());
        let last_served = |port: &Option<QueueName>| {
            left.iter()
                .filter(|(_, cursor)| port_of(cursor) == *port)
                .map(|(_, cursor)| cursor.last_served)
                .max()
        };
        let ports: BTreeSet<_> = left.iter().map(|(_, cursor)| port_of(cursor)).collect();
        let port = ports.into_iter().min_by_key(last_served).flatten();
        left.retain(|(_, cursor)| port_of(cursor) == port);
        let mut plan = Plan { slices: Vec::new(), targets: Vec::new(), cursors: Vec::new(), most };
        while !left.is_empty() && plan.slices.len() < most {
            left.sort_by(|(_, a), (_, b)| {
                (&a.lane.queue, b.lane.priority).cmp(&(&b.lane.queue, a.lane.priority))
            });
            let queues = left.chunk_by(|(_, a), (_, b)| a.lane.queue == b.lane.queue);
            let mut sharing: Vec<_> = queues
                .flat_map(|queue| {
                    queue.iter().take_while(|(_, cursor)| cursor.lane.priority == queue[0].1.lane.priority)
                })
                .collect();
            sharing.sort_by_key(|(_, cursor)| (cursor.last_served, cursor.from));
            let limit = most.div_ceil(sharing.len().min(spread));
            for &&(index, cursor) in sharing.iter().take(most) {
                plan.slices.push(Slice {
                    lane: cursor.lane.clone(),
                    from: cursor.from,
                    limit,
                    may_skip: cursor.may_skip,
                });
                plan.targets.push(cursor.target);
                plan.cursors.push(index);
            }
            if sharing.len() > 1 {
                break;
            }
            left.remove(0);
        }
        plan
    }

    /// Moves past what a claim took from each slice, and says whether any lane ran dry.
    pub fn advance(&mut self, plan: &Plan, taken: impl Iterator<Item = (usize, Position)>) -> bool {
        let mut counts = vec![0; plan.slices.len()];
        for (slice, position) in taken {
            counts[slice] += 1;
            let from = &mut self.lanes[plan.cursors[slice]].from;
            *from = position.next().max(*from);
        }
        let (mut wanted, mut any_dry) = (plan.most, false);
        for ((slice, &index), count) in plan.slices.iter().zip(&plan.cursors).zip(counts) {
            if wanted == 0 {
                break;
            }
            let cursor = &mut self.lanes[index];
            self.claims_served += 1;
            cursor.last_served = self.claims_served;
            cursor.gave_jobs |= count > 0;
            cursor.may_skip = count >= LARGE_CLAIM;
            cursor.is_open = count == slice.limit.min(wanted);
            any_dry |= !cursor.is_open;
            wanted -= count;
        }
        any_dry
    }

    fn with_work(&self, pool: PoolKind, due_by: DbTime) -> impl Iterator<Item = (usize, &Cursor)> {
        let has_work = move |cursor: &Cursor| {
            cursor.is_open
                && !cursor.is_outranked
                && cursor.target.pool == pool
                && cursor.from.due_at <= due_by
                && !self.resting.contains_key(&cursor.lane.queue)
        };
        self.lanes.iter().enumerate().filter(move |(_, cursor)| has_work(cursor))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOW: DbTime = DbTime(0);

    /// Drains jobs given as (queue, type, priority), and returns each claim's jobs by their place in the input.
    fn drain(jobs: &[(u8, u8, i32)], batch: usize) -> Vec<Vec<usize>> {
        let lane = |at: usize| {
            let (queue, job_type, priority) = jobs[at];
            Lane {
                queue: queue.to_string().parse().unwrap(),
                job_type: job_type.to_string().parse().unwrap(),
                priority,
                has_port: false,
            }
        };
        let position = |at: usize| Position { due_at: NOW, seq: at as i64 };
        let heads: HashMap<_, _> = (0..jobs.len()).rev().map(|at| (lane(at), position(at))).collect();
        let mut lanes = Lanes::default();
        lanes.rewind(
            heads
                .into_iter()
                .map(|(lane, from)| (lane, from, Target { handler: 0, pool: PoolKind::Threads })),
        );
        let mut claims = Vec::new();
        while !lanes.pools_with_work(NOW).is_empty() {
            let plan = lanes.plan(PoolKind::Threads, NOW, batch, 2);
            let in_slice = |slice: &Slice, at: usize| lane(at) == *slice.lane && position(at) >= slice.from;
            let slices = plan.slices.iter().enumerate();
            let taken: Vec<_> = slices
                .flat_map(|(n, slice)| {
                    (0..jobs.len()).filter(|&at| in_slice(slice, at)).take(slice.limit).map(move |at| (n, at))
                })
                .take(batch)
                .collect();
            lanes.advance(&plan, taken.iter().map(|&(slice, at)| (slice, position(at))));
            claims.push(taken.into_iter().map(|(_, at)| at).collect());
        }
        claims
    }

    #[test]
    fn a_backlog_starves_no_other_queue_even_with_a_higher_priority() {
        let jobs = [(0, 0, 9), (0, 0, 9), (0, 0, 9), (1, 0, 0), (1, 0, 0)];
        assert_eq!(drain(&jobs, 1).concat(), [0, 3, 1, 4, 2]);
    }

    #[test]
    fn one_claim_spans_priorities() {
        assert_eq!(drain(&[(0, 0, 1), (0, 0, 3), (0, 0, 2)], 10), [[1, 2, 0]]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn every_job_is_taken_once_and_in_order_within_its_queue(
            jobs in prop::collection::vec((0..3_u8, 0..3_u8, -1..3_i32), 0..40),
            batch in 1..9_usize,
        ) {
            let order = drain(&jobs, batch).concat();
            for (place, &earlier) in order.iter().enumerate() {
                for &later in order[place + 1..].iter().filter(|&&later| jobs[later].0 == jobs[earlier].0) {
                    prop_assert!(jobs[earlier].2 >= jobs[later].2);
                    prop_assert!(jobs[earlier] != jobs[later] || earlier < later);
                }
            }
            prop_assert_eq!(order.len(), jobs.len());
        }
    }
}
