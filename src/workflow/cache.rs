//! Keeps the executions of one handler that have parked most recently.
//!
//! Without it, a loop that waits each time round would be replayed each time, at a cost that grows with its history.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use super::execution::Execution;
use crate::job::JobId;

/// A shorter history is replayed about as quickly as it would be resumed, so it takes no place from a long one.
const FEWEST_STEPS: usize = 20;
const MOST_KEPT: usize = 1000;
/// What the executions may hold, going by the sizes of their histories. The latest is kept even if it is larger.
const MOST_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(super) struct Cache(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// Each execution with its place in `by_age` and its size.
    executions: HashMap<JobId, (Execution, u64, usize)>,
    by_age: BTreeMap<u64, JobId>,
    bytes: usize,
}

impl Cache {
    pub fn take(&self, id: JobId) -> Option<Execution> {
        self.0.lock().take(id)
    }

    pub fn put(&self, id: JobId, execution: Execution, steps: usize, bytes: usize) {
        if steps < FEWEST_STEPS {
            return;
        }
        let mut kept = self.0.lock();
        let mut evicted = Vec::from_iter(kept.take(id));
        while (kept.executions.len() >= MOST_KEPT || kept.bytes + bytes > MOST_BYTES)
            && let Some((_, &oldest)) = kept.by_age.first_key_value()
        {
            evicted.extend(kept.take(oldest));
        }
        let place = kept.by_age.last_key_value().map_or(0, |(place, _)| place + 1);
        kept.by_age.insert(place, id);
        kept.executions.insert(id, (execution, place, bytes));
        kept.bytes += bytes;
        // Dropping an execution runs the application's code, which must not hold up the other workflows.
        drop(kept);
    }
}

impl Kept {
    fn take(&mut self, id: JobId) -> Option<Execution> {
        let (execution, place, bytes) = self.executions.remove(&id)?;
        self.by_age.remove(&place);
        self.bytes -= bytes;
        Some(execution)
    }
}
