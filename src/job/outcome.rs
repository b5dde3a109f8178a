//! What a handler reports.

use std::error::Error as StdError;
use std::fmt::{self, Write};
use std::time::Duration;

/// What a handler or a workflow's step returns. `Ok` finishes the job or the step.
pub type JobResult<T = ()> = Result<T, JobError>;

/// Why a job is not finished yet.
///
/// Any error or string converts into a failed attempt, so `?` works in a handler. The job's retry policy then
/// decides what follows.
#[derive(Clone, Debug)]
pub struct JobError(pub(crate) ErrorKind);

#[derive(Clone, Debug)]
pub(crate) enum ErrorKind {
    Fail(String),
    Snooze(Duration),
    GiveUp(String),
    /// A workflow's step has failed for good. The number is the place of that failure in the history.
    Step(String, i64),
}

impl JobError {
    /// Runs the job again after `delay`, and spends no attempt.
    pub fn snooze(delay: Duration) -> Self {
        Self(ErrorKind::Snooze(delay.min(crate::time::LONGEST_DELAY)))
    }

    /// Makes the job a dead letter now, whatever attempts it has left.
    pub fn give_up(reason: impl fmt::Display) -> Self {
        Self(ErrorKind::GiveUp(reason.to_string()))
    }
}

impl<E: Into<Box<dyn StdError>>> From<E> for JobError {
    fn from(error: E) -> Self {
        let error = error.into();
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
            let _ = write!(message, ": {cause}");
        }
        Self(ErrorKind::Fail(message))
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ErrorKind::Fail(message) | ErrorKind::GiveUp(message) | ErrorKind::Step(message, _) => {
                f.pad(message)
            }
            ErrorKind::Snooze(delay) => write!(f, "snoozed for {}", crate::time::format_duration(*delay)),
        }
    }
}
