//! What an operator or an application can do to a stored job.

use chrono::{DateTime, Utc};

use crate::model::JobState;

/// A change to a stored job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Makes a scheduled job due now.
    RunNow,
    /// Gives a job that has not started another due time.
    Reschedule(DateTime<Utc>),
    /// Changes an unfinished job's priority.
    SetPriority(i32),
    /// Sets how many attempts count as spent, for a job that is not running. 0 gives it all of them again.
    SetAttempts(u32),
    /// Ends an unfinished job or a persistent timer. A running handler is told to stop, and its transaction is refused.
    /// A workflow runs its compensations first.
    Cancel,
    /// As [`Action::Cancel`] for a job that is not running, but a workflow ends at once and runs no compensation.
    Terminate,
    /// Holds back a job that has not started, or a persistent timer between its firings.
    Suspend,
    /// Lets a suspended job go on.
    Resume,
    /// Runs a dead letter again, under its id and with all of its attempts.
    Revive,
    /// Throws away a dead letter, or a piece of history.
    Delete,
}

impl Action {
    /// The states that it can fit. Timers, tasks and joins take fewer actions than plain jobs do.
    pub fn states(self) -> &'static [JobState] {
        use JobState::*;
        match self {
            Self::RunNow => &[Scheduled],
            Self::Reschedule(_) | Self::SetAttempts(_) | Self::Terminate => {
                &[Ready, Scheduled, Waiting, Suspended]
            }
            Self::SetPriority(_) | Self::Cancel => &[Ready, Running, Scheduled, Waiting, Suspended],
            Self::Suspend => &[Ready, Scheduled, Waiting],
            Self::Resume => &[Suspended],
            Self::Revive => &[Dead],
            Self::Delete => &[Dead, Finished, Cancelled],
        }
    }
}
