//! Lets short transactional jobs, or steps, share a commit, for the handlers that have chosen that.
//!
//! When one has returned, its worker takes those that are already queued into the same transaction, each behind a
//! savepoint. It never waits for one. None may fail for a neighbour's fault, so one that fails in company, or whose
//! company's transaction is rolled back, is called again alone. Only that call counts as its attempt.

use std::time::{Duration, Instant};

use crate::executor::state::{ExecutorState, Lease};
use crate::store::Transaction;

/// A transaction takes no further member once it has run for this long.
const OPEN_FOR: Duration = Duration::from_millis(8);
/// PostgreSQL keeps 64 savepoints of a transaction in shared memory. More would slow down every other session.
const MOST_JOINED: usize = 60;
/// A transaction that lasts longer has held up members that were done, perhaps in a deadlock that sharing has caused.
/// Sharing then pauses for a multiple of that time.
const SLOW: Duration = Duration::from_millis(100);
const PAUSE_PER_DELAY: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Whether this job's handler shares commits, and sharing is neither paused nor ended by a shutdown.
pub(super) fn is_allowed(state: &ExecutorState, lease: &Lease) -> bool {
    state.handlers[lease.handler].shares_commits
        && !state.stopping.is_open()
        && state.shares_commits_from.has_passed(Instant::now())
}

/// The jobs or steps that have joined another's transaction.
pub(super) struct Company<M, V> {
    /// Those that succeed if it commits, with their values.
    pub done: Vec<(M, V)>,
    /// The one that has not succeeded, and is to be called again alone.
    pub failed: Option<M>,
}

impl<M, V> Company<M, V> {
    pub fn new() -> Self {
        Self { done: Vec::new(), failed: None }
    }

    pub fn is_empty(&self) -> bool {
        self.done.is_empty() && self.failed.is_none()
    }

    /// Runs members in a transaction whose own work `began` then and has succeeded. False if it must not commit.
    ///
    /// `next` is shown those that have joined. `call` returns a member's value if its writes are to stay.
    pub fn gather(
        &mut self,
        state: &ExecutorState,
        began: Instant,
        transaction: &mut Transaction<'_>,
        mut next: impl FnMut(&[(M, V)]) -> Option<M>,
        call: impl Fn(&mut M, &mut Transaction<'_>) -> Option<V>,
    ) -> bool {
        let (joined_from, mut may_commit) = (Instant::now(), true);
        while self.failed.is_none()
            && self.done.len() < MOST_JOINED
            && began.elapsed() < OPEN_FOR
            && let Some(mut member) = next(&self.done)
        {
            // On PostgreSQL this fails if the member before has ignored an error. Which that was shows when each is alone.
            may_commit = transaction.set_savepoint().is_ok();
            match may_commit.then(|| call(&mut member, transaction)).flatten() {
                Some(value) => self.done.push((member, value)),
                None => {
                    self.failed = Some(member);
                    may_commit = may_commit && transaction.roll_back_to_savepoint().is_ok();
                }
            }
        }
        let delay = joined_from.elapsed();
        if delay > SLOW {
            let pause = (delay * PAUSE_PER_DELAY).min(LONGEST_PAUSE);
            state.shares_commits_from.set(Some(Instant::now() + pause));
        }
        may_commit
    }
}
