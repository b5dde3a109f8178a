//! Non-persistent timers, and the sessions that replicated ones belong to.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::Client;
use crate::error::{Error, Result};
use crate::job::{InstanceId, JobId, NewTimer, Series, SessionName, ValidJob};
use crate::schedule::Schedule;
use crate::time::DbTime;
use crate::timers::{MemoryTimers, Ownership, Replication};

/// The timers in memory and their replication, which only an engine's own client has.
pub(super) struct Local {
    /// `None` if the settings give such timers no thread.
    pub memory: Option<Arc<MemoryTimers>>,
    pub replication: Option<Arc<Replication>>,
}

/// Timers in one engine's memory. They go by this machine's clock, cost no database write unless they are replicated,
/// and end with the instance. [`Client::local_timers`](crate::Client::local_timers) gives it.
pub struct LocalTimers<'a>(pub(super) &'a Client);

/// What a timer belongs to, such as a call or a process instance, whose state is on one instance at a time.
#[derive(Clone, Copy, Debug)]
pub enum Session<'a> {
    /// Its state is only here.
    Local,
    /// Another instance can load its state. Replicating a timer takes its ownership record.
    Replicated(Option<&'a Ownership>),
}

impl LocalTimers<'_> {
    /// Arms a timer here alone. This engine must have its handler.
    pub fn arm(&self, timer: NewTimer) -> Result<JobId> {
        let (job, series) = unpack(timer, self.memory()?.now())?;
        self.memory()?.arm(self.0.through_hooks(job)?, series)
    }

    /// Arms a session's timer. With a `replication_factor` of 1 or more, one other instance fires it if this one
    /// cannot. With 0 or less, this is [`LocalTimers::arm`].
    pub fn arm_for(&self, session: Session<'_>, replication_factor: i32, timer: NewTimer) -> Result<JobId> {
        let refuse = |cause: &str| Err(Error::Invalid(format!("a replication factor above 0 {cause}")));
        match session {
            _ if replication_factor <= 0 => self.arm(timer),
            Session::Local => refuse("needs a replicated session, and this one is local"),
            Session::Replicated(None) => refuse("needs the session's ownership record"),
            Session::Replicated(Some(ownership)) => {
                let (job, series) = unpack(timer, self.memory()?.now())?;
                self.0.sessions().replication()?.arm(ownership, &job.job_type, job.payload, series)
            }
        }
    }

    /// False if there is no such timer. A firing that has begun goes on. Any instance can cancel a replicated timer.
    pub fn cancel(&self, id: JobId) -> Result<bool> {
        self.memory()?.cancel(id)
    }

    /// Gives a timer a new schedule, which starts now. False if it is not armed here.
    pub fn reschedule(&self, id: JobId, schedule: Schedule) -> Result<bool> {
        self.memory()?.reschedule(id, schedule)
    }

    /// The scheduled time of a timer's next firing, or `None` if it is not armed here.
    pub fn next_at(&self, id: JobId) -> Option<DateTime<Utc>> {
        self.memory().ok()?.next_at(id)
    }

    fn memory(&self) -> Result<&MemoryTimers> {
        let local = self
            .0
            .local()
            .get()
            .ok_or_else(|| Error::Invalid("timers in memory need an engine's own client".to_owned()))?;
        local.memory.as_deref().ok_or_else(no_thread)
    }
}

pub(super) fn no_thread() -> Error {
    Error::Invalid(
        "the fusee.timerService settings give timers in memory no thread on this instance".to_owned(),
    )
}

fn unpack(timer: NewTimer, now: DbTime) -> Result<(ValidJob, Series)> {
    let job = timer.job.into_unnumbered()?;
    if timer.scheduler.is_some() || job.retry.is_some() || job.links.is_some() {
        return Err(Error::Invalid(
            "a timer in memory takes no scheduler, retry policy or business key".to_owned(),
        ));
    }
    Ok((job, Series::start(timer.schedule, timer.missed, now)))
}

/// The ownership records of replicated sessions. [`Client::sessions`](crate::Client::sessions) gives it, on an engine
/// that has an [adoption hook](crate::EngineBuilder::on_adoption).
///
/// A change is a compare-and-set: it gives [`Error::Conflict`] if the session has moved since its record was read.
pub struct Sessions<'a>(pub(super) Option<&'a Local>);

impl Sessions<'_> {
    /// Makes this instance the owner of a new session, or of one whose owner is gone.
    pub fn claim(&self, session: &str) -> Result<Ownership> {
        self.replication()?.claim(session.parse()?)
    }

    /// A session's record as it stands.
    pub fn get(&self, session: &str) -> Result<Option<Ownership>> {
        self.replication()?.get(session.parse::<SessionName>()?)
    }

    /// Moves a session with its timers to a running instance, or with `None` leaves it for its backup to adopt.
    pub fn transfer(&self, ownership: &Ownership, to: Option<InstanceId>) -> Result<Ownership> {
        self.replication()?.transfer(ownership, to)
    }

    /// Ends a session and its replicated timers.
    pub fn end(&self, ownership: &Ownership) -> Result<()> {
        self.replication()?.end(ownership)
    }

    fn replication(&self) -> Result<&Replication> {
        let refuse = || {
            Error::Invalid("replicated sessions need an engine with `EngineBuilder::on_adoption`".to_owned())
        };
        self.0.and_then(|local| local.replication.as_deref()).ok_or_else(refuse)
    }
}
