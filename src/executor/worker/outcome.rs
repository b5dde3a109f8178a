//! Turns what a handler reported into the outcome that ends its lock.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::executor::policy::OUTCOME_UNKNOWN;
use crate::executor::state::{JobSource, Lease, Registered, Returned};
use crate::job::{ErrorKind, Failure, JobError, JobId, JobType, RetryPolicy};
use crate::model::{LONGEST_DEFERRAL, RunOutcome};
use crate::time::format_duration;

pub(crate) fn outcome_of(
    lease: &Lease,
    handler: &Registered,
    source: &JobSource,
    result: Returned,
) -> RunOutcome {
    let kind = match result {
        Ok(value) => return RunOutcome::Finished(value),
        Err(JobError(kind)) => kind,
    };
    match kind {
        ErrorKind::Snooze(delay) => RunOutcome::Snoozed(delay),
        ErrorKind::GiveUp(reason) | ErrorKind::Step(reason, _) => fail(lease, None, &reason),
        ErrorKind::Fail(_) if lease.flags.interrupted.load(SeqCst) || lease.flags.cancelled.load(SeqCst) => {
            interrupted(lease, handler)
        }
        ErrorKind::Fail(error) => {
            let timeout = handler.timeout.filter(|_| lease.flags.timeout_at.has_passed(Instant::now()));
            let error = match timeout {
                Some(timeout) => format!("timed out after {}: {error}", format_duration(timeout)),
                None => error,
            };
            fail(lease, retry_delay(lease, handler, source), &error)
        }
    }
}

/// The outcome of a handler that was stopped through no fault of the job's.
///
/// An at-most-once job must not start again, so it becomes a dead letter. If it was cancelled or its lock is lost, the
/// store would not write that, and reporting it would tell the log and the hooks of a death that never happened.
pub(crate) fn interrupted(lease: &Lease, handler: &Registered) -> RunOutcome {
    let is_decided_elsewhere = lease.flags.cancelled.load(SeqCst) || lease.flags.lost.load(SeqCst);
    if handler.at_most_once && !is_decided_elsewhere {
        fail(lease, None, OUTCOME_UNKNOWN)
    } else {
        lease.release()
    }
}

/// The outcome of a suspect that may not run beside the others here. It goes back, to be tried again shortly on any
/// instance.
///
/// The more suspects there are, the longer each waits. Thousands that were claimed and given back several times a second
/// would leave the database no time for work.
pub(crate) fn deferred(suspects: usize) -> RunOutcome {
    let longest = (4 * suspects as u64).clamp(500, LONGEST_DEFERRAL.as_millis() as u64);
    RunOutcome::Deferred(Duration::from_millis(fastrand::u64(100..longest)))
}

/// A handler's connection died. That spends no attempt, but it counts as a crash in case the handler is the cause.
pub(crate) fn cut_off(lease: &Lease, recorded: Option<u32>) -> RunOutcome {
    RunOutcome::ConnectionLost { crashes: recorded.unwrap_or(lease.crashes + 1) }
}

/// Spends an attempt. With no delay until the next, the job is a dead letter.
pub(crate) fn fail(lease: &Lease, retry_in: Option<Duration>, error: &str) -> RunOutcome {
    let outcome = failed(lease.attempts, retry_in, error);
    log_failure(lease.token.id, &lease.lane.job_type, &outcome);
    outcome
}

/// As [`fail`] without the log, for a job that has spent this many attempts before.
pub(crate) fn failed(spent: u32, retry_in: Option<Duration>, error: &str) -> RunOutcome {
    let failure = Box::new(Failure::new(spent.saturating_add(1), error));
    match retry_in {
        Some(delay) => RunOutcome::Retry(failure, delay),
        None => RunOutcome::Dead(failure),
    }
}

pub(crate) fn log_failure(id: JobId, job_type: &JobType, outcome: &RunOutcome) {
    let Some((attempt, shown)) = outcome.failure().map(|it| (it.attempt, it.excerpt())) else { return };
    match outcome.delay() {
        Some(delay) => {
            log::warn!("job {id} ({job_type}) failed attempt {attempt}, next in {delay:.1?}: {shown:?}")
        }
        None => log::error!("job {id} ({job_type}) is given up after attempt {attempt}: {shown:?}"),
    }
}

/// The delay until the next attempt if this one fails, or `None` if it is the last.
pub(crate) fn retry_delay(lease: &Lease, handler: &Registered, source: &JobSource) -> Option<Duration> {
    delay_after(lease.attempts.saturating_add(1), lease.retry.as_deref(), handler, source)
}

/// The job's own policy comes first, then its source's, and then its handler's.
pub(crate) fn delay_after(
    attempt: u32,
    own: Option<&str>,
    handler: &Registered,
    source: &JobSource,
) -> Option<Duration> {
    let own: Option<RetryPolicy> = own.and_then(|text| text.parse().ok());
    let policy = own.as_ref().or(source.retry.as_ref()).unwrap_or(&handler.retry);
    policy.delay_after(attempt, fastrand::f64()).filter(|_| !handler.at_most_once)
}
