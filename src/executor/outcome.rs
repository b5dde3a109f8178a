//! Turns what a handler reported into the outcome that ends its lock.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::lease::Lease;
use super::suspects::OUTCOME_UNKNOWN;
use super::{Feed, Registered};
use crate::job::{ErrorKind, Failure, JobError, JobResult, RetryPolicy};
use crate::model::RunOutcome;
use crate::time::format_duration;

const LOGGED_ERROR_BYTES: usize = 500;

pub(super) fn judge(lease: &Lease, handler: &Registered, feed: &Feed, result: JobResult) -> RunOutcome {
    let Err(JobError(setback)) = result else { return RunOutcome::Finished };
    match setback {
        ErrorKind::Snooze(delay) => RunOutcome::Snoozed(delay),
        ErrorKind::GiveUp(reason) => fail(lease, None, &reason),
        ErrorKind::Fail(_) if lease.signs.interrupted.load(SeqCst) => interrupted(lease, handler),
        ErrorKind::Fail(error) => {
            let timeout = handler.timeout.filter(|_| lease.signs.timeout_at.has_passed(Instant::now()));
            let error = match timeout {
                Some(timeout) => format!("timed out after {}: {error}", format_duration(timeout)),
                None => error,
            };
            let policy = policy(lease, feed, handler);
            let delay = policy.delay_after(lease.attempts.saturating_add(1), fastrand::f64());
            fail(lease, delay.filter(|_| !handler.at_most_once), &error)
        }
    }
}

/// The handler was stopped through no fault of the job's.
pub(super) fn interrupted(lease: &Lease, handler: &Registered) -> RunOutcome {
    if handler.at_most_once { fail(lease, None, OUTCOME_UNKNOWN) } else { lease.release() }
}

/// A suspect that may not run beside the others here goes back, to try again shortly on any instance.
pub(super) fn put_off() -> RunOutcome {
    RunOutcome::Deferred(Duration::from_millis(fastrand::u64(100..500)))
}

/// A handler's connection died. That spends no attempt, but it counts as a crash in case the handler is the cause.
pub(super) fn cut_off(lease: &Lease, recorded: Option<u32>) -> RunOutcome {
    RunOutcome::ConnectionLost { crashes: recorded.unwrap_or(lease.crashes + 1) }
}

/// Spends an attempt. With no delay until the next, the job is a dead letter.
pub(super) fn fail(lease: &Lease, retry_in: Option<Duration>, error: &str) -> RunOutcome {
    let attempts = lease.attempts.saturating_add(1);
    let (id, job_type) = (lease.token.id, lease.lane.job_type.as_str());
    let shown = &error[..error.floor_char_boundary(LOGGED_ERROR_BYTES)];
    match retry_in {
        Some(delay) => {
            log::warn!("job {id} ({job_type}) failed attempt {attempts}, next in {delay:.1?}: {shown:?}")
        }
        None => log::error!("job {id} ({job_type}) is given up after attempt {attempts}: {shown:?}"),
    }
    let failure = Box::new(Failure::new(attempts, error));
    match retry_in {
        Some(delay) => RunOutcome::Retry(failure, delay),
        None => RunOutcome::Dead(failure),
    }
}

/// The job's own retry policy, or else the nearest default.
fn policy(lease: &Lease, feed: &Feed, handler: &Registered) -> RetryPolicy {
    let own_policy = lease.retry.as_deref().and_then(|text| text.parse().ok());
    own_policy.unwrap_or_else(|| feed.retry.as_ref().unwrap_or(&handler.retry).clone())
}
