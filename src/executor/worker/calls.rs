//! Calls the handlers that take several jobs at once, and gives each job its own outcome.
//!
//! A job must not suffer for another of its batch. So when a call fails as a whole, its halves are called again, until the
//! job at fault is alone. When a transaction is rolled back because of some jobs, the others are called again without
//! them. A transactional handler for single jobs gets batches of one.

use std::cell::RefCell;
use std::time::Instant;

use crate::executor::state::{AsyncBatchFn, BatchResult, BlockingBatchFn, Inputs, TransactionalFn};
use crate::executor::worker::outcome;
use crate::executor::worker::run::{Ending, Run};
use crate::executor::worker::shared_jobs::{self, SharedJobs};
use crate::executor::worker::sharing::Company;
use crate::job::{ErrorKind, JobError};
use crate::model::RunOutcome;
use crate::store::{Committed, NotCommitted, Transaction};

/// The groups of jobs that are still to be called, the next one last.
struct Calls(Vec<Vec<Run>>);

pub(super) fn call_blocking(runs: Vec<Run>, handler: &BlockingBatchFn) {
    let mut calls = Calls(vec![runs]);
    while let Some(mut group) = calls.next_group() {
        let result = handler(start(&mut group));
        calls.settle(group, result, false);
    }
}

pub(super) async fn call_async(runs: Vec<Run>, handler: &AsyncBatchFn) {
    let mut calls = Calls(vec![runs]);
    while let Some(mut group) = calls.next_group() {
        let result = handler(start(&mut group)).await;
        calls.settle(group, result, false);
    }
}

pub(super) fn call_in_transaction(runs: Vec<Run>, handler: &TransactionalFn) {
    let mut calls = Calls(vec![runs]);
    while let Some(mut group) = calls.next_group() {
        let payloads = payloads(&mut group);
        let ended = transact(&group, payloads, handler, None);
        calls.settle_transaction(group, ended);
    }
}

/// Calls a job's handler in a transaction that queued jobs may join.
pub(super) fn call_with_company(first: Run) {
    let (state, index) = (first.state.clone(), first.job.lease.handler);
    let handler = shared_jobs::handler(&state, index);
    let payloads = Vec::from_iter(first.job.payload.clone());
    let shared = RefCell::new(SharedJobs { company: Company::new(), next: None });
    let mut group = vec![first];
    let ended = transact(&group, payloads, handler, Some(&shared));
    let SharedJobs { company: Company { done, failed }, next } = shared.into_inner();
    let (joined, mut calls) = (done.into_iter().map(|(run, _)| run), Calls(Vec::new()));
    match ended {
        Some(Ok(committed)) => {
            count_as_finished(std::mem::take(&mut group), committed);
            joined.for_each(|mut run| run.end_as_committed());
        }
        _ if joined.len() == 0 && failed.is_none() => {
            calls.settle_transaction(std::mem::take(&mut group), ended)
        }
        // The commit may have gone through, and a second call could then trip over the job's own writes.
        Some(Err(NotCommitted::Commit { cut_off: true, .. })) => {
            calls.settle_transaction(group.drain(..).chain(joined).collect(), ended);
        }
        _ => {
            group.extend(joined);
            if let Some(Err(NotCommitted::LockLost(places))) = ended {
                places.into_iter().rev().for_each(|place| drop(group.remove(place)));
            }
        }
    }
    for run in calls.0.into_iter().flatten().chain(group).chain(failed) {
        // On this thread, one job that waits for a row would hold up all those after it.
        shared_jobs::pass_on(&state, || call_alone(run)).into_iter().for_each(|call| call());
    }
    next.into_iter().for_each(|run_job| run_job());
}

fn call_alone(run: Run) {
    let (state, index) = (run.state.clone(), run.job.lease.handler);
    call_in_transaction(vec![run], shared_jobs::handler(&state, index));
}

fn start(group: &mut [Run]) -> Inputs {
    group.iter_mut().for_each(|run| run.ending = Ending::Started);
    payloads(group).into_iter().zip(group.iter().map(Run::begin_attempt)).collect()
}

/// A job that is alone is not called again, so its payload need not be in memory twice.
fn payloads(group: &mut [Run]) -> Vec<String> {
    match group {
        [only] => Vec::from_iter(only.job.payload.take()),
        _ => group.iter().filter_map(|run| run.job.payload.clone()).collect(),
    }
}

/// Why a transaction has not committed. `None` means that the handler never started, or that another job is at fault.
type Rollback = NotCommitted<Option<BatchResult>>;

/// `None` if none of the jobs could start by the time that there was a connection.
type Ended = Option<Result<Committed<BatchResult>, Rollback>>;

fn transact(
    group: &[Run],
    payloads: Vec<String>,
    handler: &TransactionalFn,
    shared: Option<&RefCell<SharedJobs>>,
) -> Ended {
    let (first, mut payloads) = (&group[0], Some(payloads));
    let any_may_start = || group.iter().any(Run::may_start);
    let ended = first.state.persist(any_may_start, || {
        let work = |transaction: &mut Transaction<'_>| {
            // The wait for a connection may have been long.
            if !group.iter().all(Run::may_start) {
                return Err(None);
            }
            let (payloads, began) =
                (payloads.take().expect("a transaction that began is not repeated"), Instant::now());
            let result = handler(
                payloads.into_iter().zip(group.iter().map(Run::begin_attempt)).collect(),
                transaction,
            );
            if result.has_failure() {
                return Err(Some(result));
            }
            shared
                .is_none_or(|it| it.borrow_mut().gather(first, began, transaction))
                .then_some(result)
                .ok_or(None)
        };
        let finish = |result: &BatchResult| {
            let with_row = group.iter().zip(&result.own).filter(|(run, _)| run.source().memory.is_none());
            let write = |Run { job, .. }: &Run, value| {
                (job.lease.token, job.lease.ending(RunOutcome::Finished(value)))
            };
            let mut writes = Vec::from_iter(
                with_row.map(|(run, own)| write(run, own.clone().and_then(Result::ok).flatten())),
            );
            if let Some(shared) = shared {
                writes.extend(
                    shared.borrow().company.done.iter().map(|(run, value)| write(run, value.clone())),
                );
            }
            writes
        };
        first.source().store.transaction(first.handler().timeout, &|| !any_may_start(), work, finish)
    });
    ended.flatten()
}

fn count_as_finished(group: Vec<Run>, Committed { value, wake_hints }: Committed<BatchResult>) {
    group[0].state.wakeups.follow_up(wake_hints);
    for (mut run, own) in group.into_iter().zip(value.own) {
        match run.source().memory {
            Some(_) => run.end_with(own.unwrap_or(Ok(None))),
            None => run.end_as_committed(),
        }
    }
}

impl Run {
    fn has_timed_out(&self) -> bool {
        self.job.lease.flags.timeout_at.has_passed(Instant::now())
    }
}

impl Calls {
    /// The jobs that must not start are dropped, which releases them.
    fn next_group(&mut self) -> Option<Vec<Run>> {
        let mut group = self.0.pop()?;
        group.retain(|run| run.may_start() && run.job.payload.is_some());
        if group.is_empty() { self.next_group() } else { Some(group) }
    }

    /// Ends the jobs whose outcome is known, and has the others called again. After a rollback, no job has succeeded.
    fn settle(&mut self, group: Vec<Run>, BatchResult { own, rest }: BatchResult, is_rolled_back: bool) {
        // Halves that time out would hold the worker for many times the timeout.
        let may_halve = group.len() > 1 && !group[0].has_timed_out();
        let mut undecided = Vec::new();
        for (mut run, own) in group.into_iter().zip(own) {
            match own.or_else(|| rest.is_ok().then_some(Ok(None))) {
                Some(result) if result.is_err() || !is_rolled_back => run.end_with(result),
                _ => undecided.push(run),
            }
        }
        match rest {
            Ok(()) => self.repeat(undecided, "another job of its batch has failed"),
            Err(JobError(ErrorKind::Fail(error))) if may_halve => {
                let second_half = undecided.split_off(undecided.len() / 2);
                [second_half, undecided].into_iter().for_each(|half| self.repeat(half, &error));
            }
            Err(error) => undecided.iter_mut().for_each(|run| run.end_with(Err(error.clone()))),
        }
    }

    /// A job that runs at most once is not called again, and fails with this error.
    fn repeat(&mut self, mut group: Vec<Run>, error: &str) {
        match group.first() {
            Some(first) if first.handler().at_most_once => {
                group.iter_mut().for_each(|run| run.end_with(Err(error.into())));
            }
            _ => self.0.push(group),
        }
    }

    fn settle_transaction(&mut self, group: Vec<Run>, ended: Ended) {
        match ended {
            None => {}
            Some(Ok(committed)) => count_as_finished(group, committed),
            Some(Err(cause)) => self.settle_rollback(group, cause),
        }
    }

    fn settle_rollback(&mut self, mut group: Vec<Run>, cause: Rollback) {
        let is_excused = group[0].source().memory.is_none() && !group[0].has_timed_out();
        match cause {
            NotCommitted::Work { error: None, .. } => self.0.push(group),
            // Dropping a run releases its job. The store refuses that if the lock is lost, and ends a cancelled job.
            NotCommitted::LockLost(places) => self.repeat_without(group, &places, drop),
            NotCommitted::RowHeld(places) => self.repeat_without(group, &places, |mut run| run.give_way()),
            NotCommitted::Conflict(_) => group.iter_mut().for_each(Run::give_way),
            NotCommitted::Work { cut_off: true, .. } | NotCommitted::Commit { cut_off: true, .. }
                if is_excused =>
            {
                for run in &mut group {
                    run.ending = Ending::Outcome(outcome::cut_off(&run.job.lease, run.crashes_if_started()));
                }
            }
            NotCommitted::Work { error: Some(result), .. } => self.settle(group, result, true),
            // No row tells whether the writes of a timer in memory have committed, so a retry could apply them twice.
            NotCommitted::Commit { error, cut_off: true } if group[0].source().memory.is_some() => {
                group[0]
                    .end_with(Err(JobError::give_up(format!("the commit's outcome is unknown: {error}"))));
            }
            NotCommitted::Commit { error, .. } => {
                let result = BatchResult::failed(group.len(), format!("the commit failed: {error}").into());
                self.settle(group, result, true);
            }
        }
    }

    /// The places must be in rising order.
    fn repeat_without(&mut self, mut group: Vec<Run>, places: &[usize], end: impl Fn(Run)) {
        places.iter().rev().for_each(|&place| end(group.remove(place)));
        self.repeat(group, "another job of its batch could not be finished");
    }
}
