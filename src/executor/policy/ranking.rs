//! Lets priority decide between an executor's two acquisition threads.
//!
//! Each thread posts the highest priority that it has due in each queue, and leaves a queue alone while the other has a
//! higher one there. Otherwise the threads would take turns, and an urgent retry would wait behind routine jobs.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::executor::policy::{PoolKind, SourceId};
use crate::job::QueueName;

/// The lanes of one queue whose jobs run on one pool. Priority decides only among the lanes of a group.
pub(crate) type Group = (QueueName, PoolKind);

/// By source.
pub(crate) struct Ranking(Mutex<[Side; 2]>);

#[derive(Default)]
struct Side {
    highest: HashMap<Group, i32>,
    /// The groups with due jobs here in which the other side's priority has changed.
    changed: HashSet<Group>,
    has_polled: bool,
    must_wake: bool,
}

/// What one thread learns about the other.
pub(crate) struct Exchange {
    /// The groups that it must post again, to learn whether it is outranked there.
    pub changed: HashSet<Group>,
    /// Until the other has polled, it may have more urgent jobs in any group.
    pub other_has_polled: bool,
    /// Whether the other may be waiting for something that this thread has posted.
    pub must_wake_other: bool,
}

impl Ranking {
    pub fn new(sources: usize) -> Self {
        Self(Mutex::new([0, 1].map(|source_id| Side { has_polled: source_id >= sources, ..Side::default() })))
    }

    /// Posts the highest priority that a source has due in a group, and returns the other source's.
    pub fn post(&self, source_id: SourceId, group: &Group, highest: Option<i32>) -> Option<i32> {
        self.with_sides(source_id, |own, other| {
            let before = match highest {
                Some(priority) => own.highest.insert(group.clone(), priority),
                None => own.highest.remove(group),
            };
            let rival = other.highest.get(group).copied();
            if before != highest && rival.is_some() {
                other.changed.insert(group.clone());
                other.must_wake = true;
            }
            rival
        })
    }

    /// Notes that a source has posted all that it knows. It must have polled, or have failed to.
    pub fn exchange(&self, source_id: SourceId) -> Exchange {
        self.with_sides(source_id, |own, other| {
            let is_first = !std::mem::replace(&mut own.has_polled, true);
            Exchange {
                changed: std::mem::take(&mut own.changed),
                other_has_polled: other.has_polled,
                must_wake_other: std::mem::take(&mut other.must_wake)
                    || is_first && !other.highest.is_empty(),
            }
        })
    }

    fn with_sides<T>(&self, source_id: SourceId, work: impl FnOnce(&mut Side, &mut Side) -> T) -> T {
        let mut sides = self.0.lock();
        let [own, other] = sides.get_disjoint_mut([source_id, 1 - source_id]).expect("there are two sources");
        work(own, other)
    }
}
