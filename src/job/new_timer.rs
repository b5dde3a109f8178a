//! Timers and tasks on their way to a scheduler.

use super::{AsJob, Job, Missed, NewJob, RetryPolicy, TaskName};
use crate::error::Result;
use crate::schedule::Schedule;

/// A payload with a schedule. Its job type's [`Handler`](crate::Handler) runs at each firing.
///
/// It can be stored with [`Timers::create`](crate::Timers::create), kept in memory with
/// [`LocalTimers::arm`](crate::LocalTimers::arm), or declared as a [`ScheduledTask`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTimer {
    pub(crate) job: NewJob,
    pub(crate) schedule: Schedule,
    pub(crate) missed: Missed,
    pub(crate) scheduler: Option<Box<str>>,
}

impl NewTimer {
    /// A timer that fires `J`'s handler with this payload.
    pub fn new<J: Job>(job: impl AsJob<J>, schedule: Schedule) -> Self {
        Self::of(NewJob::new(job), schedule)
    }

    /// A timer whose type has no Rust type here, such as one that a program handles.
    pub fn from_json(job_type: impl AsRef<str>, json: impl Into<String>, schedule: Schedule) -> Self {
        Self::of(NewJob::from_json(job_type, json), schedule)
    }

    fn of(job: NewJob, schedule: Schedule) -> Self {
        Self { job, schedule, missed: Missed::default(), scheduler: None }
    }

    /// What to do about firings that come due while it cannot run.
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Replaces the retry policy of its type, for each firing of a persistent timer.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        Self { job: self.job.retry(policy), ..self }
    }

    /// A name to find or cancel a persistent timer by, with [`Jobs`](crate::Jobs).
    /// It names the timer alone, and not the workflows or dead letters that its firings leave.
    pub fn business_key(self, key: impl AsRef<str>) -> Self {
        Self { job: self.job.business_key(key), ..self }
    }

    /// Gives a persistent timer to a scheduler other than `fusee.timerService.scheduler`.
    pub fn scheduler(self, name: impl AsRef<str>) -> Self {
        Self { scheduler: Some(name.as_ref().to_lowercase().into()), ..self }
    }
}

/// A persistent timer that is declared, by any number of instances, and exists once in the cluster.
///
/// Declaring it again does not move it. A changed declaration takes effect, under what an operator has changed.
/// It fires only while a running instance declares it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ScheduledTask {
    pub(crate) name: Result<TaskName>,
    pub(crate) timer: NewTimer,
    pub(crate) enabled: bool,
}

impl ScheduledTask {
    /// The name is its identity, in any letter case.
    pub fn new(name: impl AsRef<str>, timer: NewTimer) -> Self {
        Self { name: name.as_ref().parse(), timer, enabled: true }
    }

    /// With `false`, it does not fire until an operator enables it.
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled, ..self }
    }
}

impl TaskName {
    /// The name in the one letter case in which tasks are compared.
    pub(crate) fn folded(&self) -> String {
        self.as_str().to_lowercase()
    }

    pub(crate) fn is_among(&self, names: &[Self]) -> bool {
        let folded = self.folded();
        names.iter().any(|name| name.folded() == folded)
    }
}
