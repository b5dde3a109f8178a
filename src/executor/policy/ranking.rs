//! Lets priority decide between an executor's two acquisition threads.
//!
//! Each thread posts the lanes in which it has due jobs, and leaves a lane alone while the other has a higher priority
//! in the same queue. Otherwise the threads would take turns, and an urgent retry would wait behind routine jobs.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::executor::policy::{PoolKind, SourceId};
use crate::model::Lane;

/// The lanes in which one thread has due jobs, each with the pool that runs them.
pub(crate) type DueLanes = Arc<[(Arc<Lane>, PoolKind)]>;

/// By source. `None` until that source's first poll, which the other thread waits for.
pub(crate) struct Ranking(Mutex<[Option<DueLanes>; 2]>);

impl Ranking {
    pub fn new(sources: usize) -> Self {
        Self(Mutex::new([0, 1].map(|source_id| (source_id >= sources).then(DueLanes::default))))
    }

    /// Posts a source's lanes. It returns the other's, and whether that thread must be woken because it may be waiting
    /// for these to change.
    pub fn exchange(&self, source_id: SourceId, own: DueLanes) -> (Option<DueLanes>, bool) {
        let mut posted = self.0.lock();
        let (has_changed, other) = (posted[source_id].as_ref() != Some(&own), posted[1 - source_id].clone());
        posted[source_id] = Some(own);
        let must_wake = has_changed && other.as_ref().is_some_and(|lanes| !lanes.is_empty());
        (other, must_wake)
    }
}
