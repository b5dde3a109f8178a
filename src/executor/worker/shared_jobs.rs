//! Chooses the queued jobs that join a job's transaction, and calls their handlers in it.

use std::sync::Arc;
use std::time::Instant;

use crate::executor::policy::{Isolation, PoolKind, StartRule};
use crate::executor::state::{BatchResult, BlockingStep, ExecutorState, QueuedJob, Runner, TransactionalFn};
use crate::executor::worker::run::Run;
use crate::executor::worker::sharing::{self, Company};
use crate::model::Flags;
use crate::store::Transaction;

/// A payload is kept in case its job is called again, so a large one would be in memory twice.
const LARGEST_PAYLOAD: usize = 64 << 10;

/// Whether a job may share a commit now. Its start must need no statement, which would run beside the open transaction.
pub(super) fn may_share(state: &ExecutorState, job: &QueuedJob) -> bool {
    let lease = &job.lease;
    sharing::is_allowed(state, lease)
        && lease.timer.is_none()
        && !lease.stored_flags.contains(Flags::RECORDS_START)
        && matches!(job.start_rule, StartRule::MayStart { isolation: Isolation::Any, record: None })
        && job.payload.as_ref().is_some_and(|payload| payload.len() <= LARGEST_PAYLOAD)
}

/// Gives work on a job that has left the queue to the next free worker, or returns it if the pool is closed. At the back of
/// the queue the job would lose its place, perhaps again and again.
pub(super) fn pass_on(
    state: &Arc<ExecutorState>,
    work: impl FnOnce() + Send + 'static,
) -> Option<BlockingStep> {
    let spawn = |worker| super::spawn(state, PoolKind::Threads, worker);
    state.pools[PoolKind::Threads as usize].push_step(Box::new(work), &spawn).err()
}

pub(super) struct SharedJobs {
    pub company: Company<Run, Option<Arc<str>>>,
    /// Runs a job that may not join, and that no other worker could be given. It must wait until the transaction has ended.
    pub next: Option<BlockingStep>,
}

impl SharedJobs {
    /// Runs queued jobs in the transaction of `first`, whose handler has succeeded. False if that must not commit.
    pub fn gather(&mut self, first: &Run, began: Instant, transaction: &mut Transaction<'_>) -> bool {
        let state = &first.state;
        first.job.lease.flags.timeout_at.set(None);
        // The timeout sets how long the server lets the transaction idle.
        let fits = |job: &QueuedJob| {
            state.handlers[job.lease.handler].timeout == first.handler().timeout && may_share(state, job)
        };
        let next_run = |_: &[_]| loop {
            let waiting = state.sharing_jobs.take_if(fits).ok()?;
            let job = waiting.or_else(|| state.pools[PoolKind::Threads as usize].take_one())?;
            if !fits(&job) {
                let owned = state.clone();
                self.next = pass_on(state, move || super::run_blocking(&owned, job));
                return None;
            }
            if let Some(run) = Run::new(state, job).prepare() {
                return Some(run);
            }
        };
        self.company.gather(state, began, transaction, next_run, call)
    }
}

/// The handler with this index, which shares commits.
pub(super) fn handler(state: &ExecutorState, index: usize) -> &TransactionalFn {
    match &state.handlers[index].runner {
        Runner::Transactional(handler) => handler,
        _ => unreachable!("no other handler of this pool shares commits"),
    }
}

fn call(run: &mut Run, transaction: &mut Transaction<'_>) -> Option<Option<Arc<str>>> {
    let handler = handler(&run.state, run.job.lease.handler);
    let input = (run.job.payload.clone().expect("it may share"), run.begin_attempt());
    let BatchResult { mut own, .. } = handler(vec![input], transaction);
    run.job.lease.flags.timeout_at.set(None);
    own.pop().flatten()?.ok()
}
