//! A job's row, as far as the state machine needs it.

use crate::job::Links;
use crate::model::{Flags, JobState, LockToken, State};
use crate::time::DbTime;

/// What is read of a job under its row lock.
#[derive(Clone, Debug)]
pub(crate) struct JobRow {
    pub token: LockToken,
    pub state: State,
    pub due_at: DbTime,
    /// Zero or less if the job has no owner.
    pub locked_until: DbTime,
    pub attempts: u32,
    pub crashes: u32,
    pub flags: Flags,
    /// Whether the `exclusive_key` column is set. A dead letter that has let go of its key has it only in `links`.
    pub has_key: bool,
    pub has_tenant: bool,
    pub has_errors: bool,
    /// Whether the job is in a scheduler's queue.
    pub is_schedulers: bool,
    pub is_task: bool,
    pub links: Option<Box<Links>>,
    /// The JSON of a timer's or a task's series.
    pub series: Option<String>,
    /// The database's clock when the row was read.
    pub now: DbTime,
    /// Whether the cluster kept history when the row was read.
    pub keeps_history: bool,
}

impl JobRow {
    pub fn has_live_lock(&self) -> bool {
        self.locked_until > self.now
    }

    /// Whether it has a lock, live or expired.
    pub fn has_owner(&self) -> bool {
        self.locked_until > DbTime::default()
    }

    pub fn has_history(&self) -> bool {
        self.flags.contains(Flags::HAS_HISTORY)
    }

    pub fn is_cancelled(&self) -> bool {
        self.flags.contains(Flags::CANCELLED)
    }

    /// Whether the job has links that pass a test.
    pub fn is_linked(&self, test: impl Fn(&Links) -> bool) -> bool {
        self.links.as_deref().is_some_and(test)
    }

    pub fn exclusive_key(&self) -> Option<&str> {
        self.links.as_ref()?.exclusive.as_ref().map(|key| key.as_str())
    }

    pub fn unique_key(&self) -> Option<&str> {
        self.links.as_ref()?.unique.as_ref().map(|key| key.as_str())
    }

    pub fn holds_key(&self) -> bool {
        self.has_key && State::HOLDS_KEY.contains(&self.state)
    }

    /// The state that users see. Searches work it out in SQL, and the model test checks that the two agree.
    pub fn visible_state(&self) -> JobState {
        match self.state {
            State::Suspended | State::Spent => JobState::Suspended,
            State::Dead => JobState::Dead,
            State::Joining => JobState::Waiting,
            State::Finished => JobState::Finished,
            State::Cancelled => JobState::Cancelled,
            _ if self.has_live_lock() => JobState::Running,
            State::Async | State::TenantAsync => JobState::Ready,
            _ if self.due_at == DbTime::NEVER => JobState::Waiting,
            _ if self.due_at > self.now => JobState::Scheduled,
            State::Waiting | State::KeyTimer => JobState::Waiting,
            State::Timer | State::TenantTimer | State::Service => JobState::Ready,
        }
    }
}
