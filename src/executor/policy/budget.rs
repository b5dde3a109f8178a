//! Bounds the payload bytes of the jobs that an instance has queued or running.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::executor::policy::allocator;
use crate::job::payload::MAX_BYTES;

/// For all payloads together. It is half of the documented 192 MiB, which also has to hold the copies that are made
/// while a payload is read and decoded.
const TOTAL_BYTES: usize = 96 << 20;
/// The most of that for payloads that come with their claim. The rest stays free for fetches, so that queued jobs
/// cannot keep a starting job from its payload.
const INLINE_BYTES: usize = 64 << 20;
/// The most of that for payloads that are fetched as their jobs start. The rest stays free for claims, so that small
/// jobs need not wait for large ones.
const FETCHED_BYTES: usize = 88 << 20;
/// The most that one claim may bring, since a driver holds the whole result a second time.
const MOST_CLAIM_BYTES: usize = 32 << 20;
/// A fetch holds its payload two or three times over, and its connection may keep a buffer of that size. So only a
/// few run at once, and only one while payloads are large or of unknown size.
const MOST_FETCHES: usize = 4;
/// What one claim aims to bring at most, so that the next ones' payloads fit too.
const CLAIM_BYTES: usize = 8 << 20;
/// However large the payloads are, a claim of this many is better than a commit for each.
const FEWEST_CLAIMED: usize = 8;
const GIVE_UP_CHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Budget {
    inline: AtomicUsize,
    fetched: Mutex<Fetched>,
    freed: Condvar,
    /// The mean size of the payloads that were seen last.
    usual_bytes: AtomicUsize,
}

#[derive(Default)]
struct Fetched {
    bytes: usize,
    under_way: usize,
}

/// What one job has taken from the budget.
#[derive(Clone, Copy)]
pub(crate) enum Charge {
    Inline(usize),
    Fetched(usize),
}

impl Budget {
    /// The largest payload that may come with each of this many jobs.
    pub fn inline_limit(&self, jobs: usize) -> usize {
        let share = INLINE_BYTES.min(TOTAL_BYTES - self.fetched.lock().bytes);
        share.saturating_sub(self.inline.load(SeqCst)).min(MOST_CLAIM_BYTES) / jobs
    }

    /// Cuts a batch of large payloads down, because fetching them one by one would cost more than further claims do.
    pub fn fitting(&self, batch: usize) -> usize {
        batch.min(self.usual_payloads_per_claim().unwrap_or(batch).max(FEWEST_CLAIMED))
    }

    /// `None` until a payload has been seen.
    fn usual_payloads_per_claim(&self) -> Option<usize> {
        CLAIM_BYTES.checked_div(self.usual_bytes.load(SeqCst))
    }

    fn note_size(&self, bytes: usize) {
        self.usual_bytes.store(bytes, SeqCst);
        allocator::expect_blocks_of(bytes);
    }

    fn may_fetch(&self, fetched: &Fetched) -> bool {
        let share = FETCHED_BYTES.min(TOTAL_BYTES.saturating_sub(self.inline.load(SeqCst)));
        fetched.bytes + MAX_BYTES <= share
            && fetched.under_way < self.usual_payloads_per_claim().unwrap_or(1).clamp(1, MOST_FETCHES)
    }

    pub fn charge_inline<'a>(&self, payloads: impl Iterator<Item = &'a String>) {
        let (count, bytes) =
            payloads.fold((0, 0), |(count, bytes), payload| (count + 1, bytes + payload.len()));
        self.inline.fetch_add(bytes, SeqCst);
        if let Some(mean) = bytes.checked_div(count) {
            self.note_size(mean);
        }
    }

    /// Waits until a payload of any size would fit, and then fetches one. `None` if it gave up or got nothing.
    pub fn fetch(
        &self,
        give_up: &dyn Fn() -> bool,
        fetch: impl FnOnce() -> Option<String>,
    ) -> Option<(String, Charge)> {
        let mut fetched = self.fetched.lock();
        while !self.may_fetch(&fetched) {
            if give_up() {
                return None;
            }
            self.freed.wait_for(&mut fetched, GIVE_UP_CHECK);
        }
        fetched.bytes += MAX_BYTES;
        fetched.under_way += 1;
        drop(fetched);
        let payload = fetch();
        self.fetched.lock().under_way -= 1;
        let bytes = payload.as_ref().map_or(0, String::len).min(MAX_BYTES);
        self.note_size(bytes);
        self.refund(Charge::Fetched(MAX_BYTES - bytes));
        Some((payload?, Charge::Fetched(bytes)))
    }

    pub fn refund(&self, charge: Charge) {
        match charge {
            Charge::Inline(bytes) => drop(self.inline.fetch_sub(bytes, SeqCst)),
            Charge::Fetched(bytes) => self.fetched.lock().bytes -= bytes,
        }
        self.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_and_fetches_share_one_total_and_neither_takes_all_of_it() {
        let largest = "x".repeat(MAX_BYTES);
        let fetch_all = |budget: &Budget| {
            std::iter::from_fn(|| budget.fetch(&|| true, || Some(largest.clone()))).count() * MAX_BYTES
        };
        let budget = Budget::default();
        assert_eq!(
            (fetch_all(&budget), budget.inline_limit(1)),
            (FETCHED_BYTES, TOTAL_BYTES - FETCHED_BYTES)
        );
        let budget = Budget::default();
        while budget.inline_limit(1) >= MAX_BYTES {
            budget.charge_inline([&largest].into_iter());
        }
        assert_eq!(fetch_all(&budget), TOTAL_BYTES - INLINE_BYTES);
    }

    #[test]
    fn a_batch_is_cut_down_until_its_payloads_come_with_it() {
        let budget = Budget::default();
        for (bytes, jobs) in [(10 << 10, 819), (1 << 20, 8), (20, 4000)] {
            budget.charge_inline([&"x".repeat(bytes)].into_iter());
            assert_eq!(budget.fitting(4000), jobs);
            assert!(budget.inline_limit(jobs) >= bytes);
        }
    }
}
