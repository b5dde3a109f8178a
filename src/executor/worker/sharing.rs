//! Lets short transactional jobs share a commit, for the handlers that have chosen that.
//!
//! When a job's handler has returned, its worker takes the jobs that are already queued into the same transaction, each
//! behind a savepoint. It never waits for one. No job may fail for a neighbour's fault, so one that fails in company, or
//! whose company's transaction is rolled back, is called again alone. Only that call counts as its attempt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::policy::{Isolation, PoolKind, StartRule};
use crate::executor::state::{BatchResult, BlockingStep, ExecutorState, QueuedJob, Runner};
use crate::executor::worker::run::Run;
use crate::model::Flags;
use crate::store::Transaction;

/// A transaction takes no further job once it has run for this long.
const OPEN_FOR: Duration = Duration::from_millis(5);
/// PostgreSQL keeps 64 savepoints of a transaction in shared memory. More would slow down every other session.
const MOST_JOINED: usize = 60;
/// A payload is kept in case its job is called again, so a large one would be in memory twice.
const LARGEST_PAYLOAD: usize = 64 << 10;
/// A transaction that lasts longer has held up jobs that were done, perhaps in a deadlock that sharing has caused.
/// Sharing then pauses for a multiple of that time.
const SLOW: Duration = Duration::from_millis(100);
const PAUSE_PER_DELAY: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The jobs that have joined a transaction.
#[derive(Default)]
pub(super) struct Company {
    /// Those that finish if it commits, with their values.
    pub done: Vec<(Run, Option<Arc<str>>)>,
    /// The one that has not succeeded, and is to be called again alone.
    pub failed: Option<Run>,
    /// Runs a job that may not join, and that no other worker could be given. It must wait until the transaction has ended.
    pub next: Option<BlockingStep>,
}

/// Whether a job may share a commit now. Its start must need no statement, which would run beside the open transaction.
pub(super) fn may_share(state: &ExecutorState, job: &QueuedJob) -> bool {
    let lease = &job.lease;
    state.handlers[lease.handler].shares_commits
        && lease.timer.is_none()
        && !lease.stored_flags.contains(Flags::RECORDS_START)
        && matches!(job.start_rule, StartRule::MayStart { isolation: Isolation::Any, record: None })
        && job.payload.as_ref().is_some_and(|payload| payload.len() <= LARGEST_PAYLOAD)
        && state.shares_commits_from.has_passed(Instant::now())
}

/// Gives a job that has left the queue to the next free worker, unless the pool is closed. At the back of the queue it would
/// lose its place, perhaps again and again.
fn pass_on(state: &Arc<ExecutorState>, job: QueuedJob) -> Option<BlockingStep> {
    let (owned, spawn) = (state.clone(), |worker| super::spawn(state, PoolKind::Threads, worker));
    state.pools[PoolKind::Threads as usize]
        .push_step(Box::new(move || super::run_blocking(&owned, job)), &spawn)
        .err()
}

impl Company {
    /// Runs queued jobs in the transaction of `first`, whose handler has succeeded. False if that must not commit.
    pub fn gather(&mut self, first: &Run, began: Instant, transaction: &mut Transaction<'_>) -> bool {
        let (state, joined_from) = (&first.state, Instant::now());
        let mut may_commit = true;
        first.job.lease.flags.timeout_at.set(None);
        while self.done.len() < MOST_JOINED
            && began.elapsed() < OPEN_FOR
            && let Some(job) = state.pools[PoolKind::Threads as usize].take_one()
        {
            // The timeout sets how long the server lets the transaction idle.
            let is_alike = state.handlers[job.lease.handler].timeout == first.handler().timeout;
            if !(is_alike && may_share(state, &job)) {
                self.next = pass_on(state, job);
                break;
            }
            let Some(run) = Run::new(state, job).prepare() else { continue };
            // On PostgreSQL this fails if the job before has ignored an error. Which job that was shows when each is alone.
            if transaction.set_savepoint().is_err() {
                (self.failed, may_commit) = (Some(run), false);
                break;
            }
            if !self.call(run, transaction) {
                may_commit = transaction.roll_back_to_savepoint().is_ok();
                break;
            }
        }
        let delay = joined_from.elapsed();
        if delay > SLOW {
            state
                .shares_commits_from
                .set(Some(Instant::now() + (delay * PAUSE_PER_DELAY).min(LONGEST_PAUSE)));
        }
        may_commit
    }

    /// Says whether the job's writes are to stay.
    fn call(&mut self, run: Run, transaction: &mut Transaction<'_>) -> bool {
        let Runner::Transactional(handler) = &run.handler().runner else {
            unreachable!("only a transactional handler shares commits")
        };
        let input = (run.job.payload.clone().expect("it may share"), run.begin_attempt());
        let BatchResult { mut own, .. } = handler(vec![input], transaction);
        run.job.lease.flags.timeout_at.set(None);
        match own.pop().flatten() {
            Some(Ok(value)) => self.done.push((run, value)),
            _ => self.failed = Some(run),
        }
        self.failed.is_none()
    }
}
