//! How many jobs an acquisition thread's next commit may lock.

use std::time::Duration;

use crate::model::JOBS_PER_SHARED_CLAIM;

/// A claim that takes longer has most likely waited for those of other instances.
const SLOW: Duration = Duration::from_millis(120);
/// Below this, a claim's fixed cost outweighs what a smaller one saves.
const SMALLEST_LIMIT: usize = 500;

pub(crate) struct ClaimSize {
    last_locked: usize,
    /// Falls while claims are slow. Each poll and many claims step over the jobs that all instances hold, so many
    /// instances that each held a large batch would spend most of their time on that.
    limit: usize,
}

impl ClaimSize {
    pub fn new() -> Self {
        Self { last_locked: 0, limit: SMALLEST_LIMIT }
    }

    /// Small batches share a commit only as a backlog shows, so that a few jobs still spread over the instances.
    pub fn next(&self, batch: usize) -> usize {
        let batches = (2 * self.last_locked).min(JOBS_PER_SHARED_CLAIM) / batch;
        (batch * batches.max(1)).min(self.limit)
    }

    pub fn record(&mut self, locked: usize, took: Duration) {
        self.last_locked = locked;
        if took > SLOW {
            self.limit = SMALLEST_LIMIT.max(self.limit / 2);
        } else if took < SLOW / 2 {
            self.limit = self.limit.max(2 * locked);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of claims that are all filled, and take these milliseconds.
    fn sizes<const N: usize>(batch: usize, times: [u64; N]) -> [usize; N] {
        let mut size = ClaimSize::new();
        times.map(|millis| {
            let next = size.next(batch);
            size.record(next, Duration::from_millis(millis));
            next
        })
    }

    #[test]
    fn whole_batches_share_a_commit_as_a_backlog_shows() {
        assert_eq!(sizes(2, [1; 7]), [2, 4, 8, 16, 32, 64, 64]);
        assert_eq!(sizes(30, [1; 3]), [30, 60, 60]);
        assert_eq!(sizes(100, [1; 2]), [100, 100]);
    }

    #[test]
    fn a_large_batch_shrinks_while_claims_are_slow() {
        let times = [1, 1, 1, 1, 200, 200, 200, 200, 200, 90, 1, 1];
        assert_eq!(sizes(4000, times), [500, 1000, 2000, 4000, 4000, 4000, 2000, 1000, 500, 500, 500, 1000]);
    }
}
