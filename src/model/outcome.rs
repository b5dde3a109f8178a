//! What the owner of a lock can write to its job, and what it is told in return.

use std::sync::Arc;
use std::time::Duration;

use crate::job::{Failure, FiringPlan, Placement, Series};
use crate::model::{Checkpoint, Successors};
use crate::time::DbTime;

const SMALL_BYTES: usize = 16 << 10;

/// How a lock ends.
#[derive(Clone, Debug)]
pub(crate) enum RunOutcome {
    /// With the handler's value as JSON, if anyone may want that. Without one, the job can take a fast path.
    Finished(Option<Arc<str>>),
    /// The attempt failed, and the next is due after the delay.
    Retry(Box<Failure>, Duration),
    /// The handler asked to run again after this delay.
    Snoozed(Duration),
    /// The job was not started, and is due again after this delay. It keeps its key and its count of crashes.
    Deferred(Duration),
    /// The job goes back as it was claimed. `crashes` is the count at the claim, which undoes a recorded start.
    Released {
        crashes: u32,
    },
    /// The handler's connection died. That spends no attempt, but `crashes` counts it in case the handler is the cause.
    ConnectionLost {
        crashes: u32,
    },
    Dead(Box<Failure>),
    /// A workflow waits until this time, or until it has mail.
    Parked(DbTime),
    /// A workflow starts again with this payload and no history.
    Afresh(Arc<str>),
    /// A workflow has run its compensations, after this failure or else after a cancellation.
    Compensated(Option<Box<Failure>>),
}

impl RunOutcome {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Retry(failure, _) | Self::Dead(failure) | Self::Compensated(Some(failure)) => Some(failure),
            _ => None,
        }
    }

    /// The delay until the job is due again, if the outcome sets one.
    pub fn delay(&self) -> Option<Duration> {
        match *self {
            Self::Retry(_, delay) | Self::Snoozed(delay) | Self::Deferred(delay) => Some(delay),
            _ => None,
        }
    }

    /// Whether the job is given back unchanged, so that any instance can take it at once.
    pub fn is_release(&self) -> bool {
        matches!(self, Self::Released { .. } | Self::ConnectionLost { .. })
    }

    /// Records in a series that one of its firings ended in this way, and returns where the timer belongs now.
    /// `attempts` is how many the firing had spent before.
    pub fn conclude(&self, series: &mut Series, plan: &FiringPlan, attempts: u32, now: DbTime) -> Placement {
        series.conclude(plan, self.delay(), self.attempts_after(attempts), self.failure(), now)
    }

    /// How many attempts a job has spent after this outcome.
    pub fn attempts_after(&self, before: u32) -> u32 {
        self.failure().map_or(before, |failure| failure.attempt)
    }
}

/// What the owner of a lock can write.
#[derive(Clone, Debug)]
pub(crate) enum Write {
    /// Makes the lock last this long from now.
    Renew(Duration),
    /// Records that the handler starts. `crashes` stands until an outcome replaces it, so it can count a crash ahead.
    Start { crashes: u32 },
    /// Stores the handler's progress, as JSON.
    Progress(Arc<str>),
    /// Adds to a workflow's history.
    Checkpoint(Arc<Checkpoint>),
    /// Ends the lock. For a timer, the plan says which firing the outcome is for.
    End(RunOutcome, Option<Box<FiringPlan>>),
}

impl Write {
    pub fn outcome(&self) -> Option<&RunOutcome> {
        match self {
            Self::End(outcome, _) => Some(outcome),
            _ => None,
        }
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match self {
            Self::Checkpoint(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    /// Whether it finishes a job that is not a timer and has no value. Only such a write can delete its job unread.
    pub fn is_plain_finish(&self) -> bool {
        matches!(self, Self::End(RunOutcome::Finished(None), None))
    }

    /// The value with which it finishes a job that is not a timer.
    pub fn value(&self) -> Option<&str> {
        match self {
            Self::End(RunOutcome::Finished(value), None) => value.as_deref(),
            _ => None,
        }
    }

    /// Whether it only appends small entries to a history, or finishes a job with a small value. Large ones could add up
    /// to more than one statement may carry.
    pub fn is_simple(&self) -> bool {
        let appends = |it: &Checkpoint| {
            it.only_appends() && it.records.iter().map(|it| it.entry.bytes()).sum::<usize>() <= SMALL_BYTES
        };
        self.checkpoint().is_some_and(appends) || self.value().is_some_and(|value| value.len() <= SMALL_BYTES)
    }

    /// Whether it reports a handler's success. A timer that only skips missed firings finishes without one.
    pub fn is_success(&self) -> bool {
        matches!(self, Self::End(RunOutcome::Finished(_), plan) if plan.as_ref().is_none_or(|plan| plan.firing.is_some()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum WriteResult {
    Written,
    /// A checkpoint or a worker's reply was written, and its job has been cancelled. Its owner must start no further step.
    WrittenAndCancelled,
    /// The job is gone, or has another version or owner. Nothing was written.
    Lost,
    /// Another transaction holds the row. Nothing was written, and the write should be tried again.
    Busy,
    /// The database refused this one write with this message, as it does when a foreign key refers to the job's row.
    Refused(Box<str>),
}

impl WriteResult {
    pub fn is_written(&self) -> bool {
        matches!(self, Self::Written | Self::WrittenAndCancelled)
    }
}

/// What a transaction has done for other jobs, and so whom to wake after its commit.
#[derive(Clone, Copy, Default)]
pub(crate) struct WakeHints {
    /// The resolver has something to do.
    pub has_rechecks: bool,
    /// Jobs have become runnable.
    pub has_released: bool,
    /// Running workflows have mail, or have been cancelled.
    pub has_notices: bool,
    pub has_results: bool,
}

/// The answer to a group of writes.
pub(crate) struct Written {
    /// One for each write, in order.
    pub write_results: Vec<WriteResult>,
    pub wake_hints: WakeHints,
    pub taken: Successors,
}
