//! The states that a job's row can be in, and the states that users see.
//!
//! Every number here is stored, so none may change.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::job::ValidJob;
use crate::model::initial_state;

/// The `state` column. Being locked is not a state: it is in `locked_until`, so that a claim changes no index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum State {
    /// Due since it entered this state.
    Async = 0,
    /// Runs once its due time has come.
    Timer = 1,
    /// Due, and waits for its exclusive key.
    Waiting = 2,
    Suspended = 3,
    Dead = 4,
    /// Runs on one of the timer service's schedulers, once its due time has come.
    Service = 5,
    /// A task with no firing left.
    Spent = 6,
    /// Waits for the members of its join.
    Joining = 7,
    Finished = 8,
    Cancelled = 9,
    /// As `Async`, for a job that has a tenant. Claims take it in its tenant's turn.
    TenantAsync = 10,
    /// As `Timer`, for a job that has a tenant. It becomes `TenantAsync` once it is due, so that a claim never steps
    /// over tenants that have nothing due.
    TenantTimer = 11,
    /// Becomes `Waiting` once it is due, so that a key's hand-over never steps over jobs that are not.
    KeyTimer = 12,
}

impl State {
    /// A claim takes jobs in these states, and in no others.
    pub const RUNNABLE: [Self; 4] = [Self::Async, Self::Timer, Self::Service, Self::TenantAsync];
    /// The resolver moves a job out of these states when it comes due.
    pub const PROMOTED: [Self; 2] = [Self::TenantTimer, Self::KeyTimer];
    /// A row in one of these states holds the key in its `exclusive_key` column.
    pub const HOLDS_KEY: [Self; 5] =
        [Self::Async, Self::Timer, Self::Dead, Self::TenantAsync, Self::TenantTimer];
    pub const UNFINISHED: [Self; 10] = [
        Self::Async,
        Self::Timer,
        Self::Waiting,
        Self::Suspended,
        Self::Dead,
        Self::Service,
        Self::Joining,
        Self::TenantAsync,
        Self::TenantTimer,
        Self::KeyTimer,
    ];
    /// The states of history.
    pub const ENDED: [Self; 2] = [Self::Finished, Self::Cancelled];

    /// Whether a job in this state was due when it entered it.
    pub fn is_async(self) -> bool {
        matches!(self, Self::Async | Self::TenantAsync)
    }

    pub fn from_number(number: i64) -> Option<Self> {
        let mut all = Self::UNFINISHED.into_iter().chain(Self::ENDED).chain([Self::Spent]);
        all.find(|&state| state as i64 == number)
    }
}

bitflags::bitflags! {
    /// The `flags` column. The fast ways to finish a job require that no flag is set, so a job with any flag always
    /// ends through [`transition`](super::transition).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub(crate) struct Flags: i64 {
        /// The job was cancelled under a live lock. It keeps its key and its slot until that lock ends.
        const CANCELLED = 1;
        /// A join waits for the job.
        const JOIN_MEMBER = 2;
        /// The job has a unique key or a business key, whose rows must be deleted with its own.
        const HAS_KEYS = 4;
        /// The owner must record the job's start, so that a replacement can tell whether it comes in time.
        const RECORDS_START = 8;
        /// The owner of the present lock has recorded a start.
        const STARTED = 16;
        /// The job has died before, so its follow-up has been enqueued already.
        const FOLLOWED_UP = 32;
        /// The job's end goes into the table of results.
        const KEEPS_RESULT = 64;
        /// The job's end goes as a message to the workflow in its links.
        const CHILD = 128;
        /// The job is a workflow that has made a checkpoint. From then on it must run to be cancelled.
        const HAS_HISTORY = 256;
        /// The workflow waits, so mail must make it due.
        const PARKED = 512;
        /// Mail or a cancellation has come under the present lock, so the workflow must not park.
        const NOTIFIED = 1024;
        /// The job may have messages or children, which the resolver must deal with when it ends.
        const HAS_MAIL = 2048;
    }
}

impl Flags {
    /// Whether someone waits for the job's value.
    pub fn is_awaited(self) -> bool {
        self.intersects(Self::KEEPS_RESULT | Self::CHILD)
    }

    /// Whether someone may want the job's value by the time that it ends. A caller can come to wait for a job that is
    /// running, by enqueueing another with its unique key.
    pub fn may_be_awaited(self) -> bool {
        self.is_awaited() || self.contains(Self::HAS_KEYS)
    }
}

/// The longest that a crash suspect waits for its turn to run. An engine with one that is due this soon is not idle.
pub(crate) const LONGEST_DEFERRAL: std::time::Duration = std::time::Duration::from_secs(4);

/// Taking over an expired lock counts as a crash until a job has this many. Beyond that only recorded starts count,
/// because a job that merely sat in a crashed instance's queue must not become a dead letter.
pub(crate) const TAKEOVERS_COUNTED: u32 = 2;

/// Tasks have this priority and other timers have 0, so that listing the tasks reads no other timer's row.
pub(crate) const TASK_PRIORITY: i32 = 1;

/// The `kind` column of the keys table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyKind {
    Unique = 0,
    Business = 1,
    /// A job that a join waits for. The row's name is the join's id, as it is for the two kinds below.
    Member = 2,
    /// A member that was cancelled or deleted.
    LostMember = 3,
    /// The running job that a replacement follows. Unlike a member, it may end in any way.
    Predecessor = 4,
}

/// The `kind` column of the table of rechecks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RecheckKind {
    /// An exclusive key may be free, with a job due.
    Key = 0,
    /// A join's members must be marked. The note, if any, is the first member that may not be marked yet.
    Unmarked = 1,
    /// A join may have lost its last member, or has itself ended.
    MemberGone = 2,
    /// One of a join's members has died. The note is the join's error.
    MemberDead = 3,
    /// A workflow has mail. If it has ended, its mail, its children and perhaps its history must go.
    Mail = 4,
    /// A child must be cancelled.
    Abandoned = 5,
}

impl RecheckKind {
    /// The kinds that this release knows, in the order of their numbers.
    pub const ALL: [Self; 6] =
        [Self::Key, Self::Unmarked, Self::MemberGone, Self::MemberDead, Self::Mail, Self::Abandoned];
}

/// How many keys or jobs share one row in the table of rechecks.
pub(crate) const NAMES_PER_RECHECK: usize = 100;

/// Which acquisition thread takes a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobKind {
    Async,
    Timer,
    /// The timer service's jobs. Their queue names their scheduler.
    Service,
}

impl JobKind {
    pub fn name(self) -> &'static str {
        WakeTopic::from(self).name()
    }

    /// The states in which its thread takes jobs.
    pub fn states(self) -> &'static [State] {
        match self {
            Self::Async => &[State::Async, State::TenantAsync],
            Self::Timer => &[State::Timer],
            Self::Service => &[State::Service],
        }
    }
}

impl From<JobKind> for State {
    fn from(kind: JobKind) -> Self {
        match kind {
            JobKind::Async => Self::Async,
            JobKind::Timer => Self::Timer,
            JobKind::Service => Self::Service,
        }
    }
}

/// What a wake-up says that there may be more of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WakeTopic {
    Async,
    Timer,
    Service,
    /// Rechecks, which the resolver acts on.
    Recheck,
    /// Rows in the inbox.
    Inbox,
    /// Running jobs that have been cancelled, or have mail.
    Notice,
    /// The results of jobs.
    Result,
}

impl WakeTopic {
    pub const ALL: [Self; 7] =
        [Self::Async, Self::Timer, Self::Service, Self::Recheck, Self::Inbox, Self::Notice, Self::Result];

    /// Whom to wake for a new job.
    pub fn of(job: &ValidJob) -> Self {
        match initial_state(job) {
            State::Async | State::TenantAsync => Self::Async,
            State::Timer => Self::Timer,
            State::Service => Self::Service,
            _ => Self::Recheck,
        }
    }

    /// The text that instances send each other. Other releases listen for it, so it may not change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Async => "async",
            Self::Timer => "timer",
            Self::Service => "scheduler",
            Self::Recheck => "nudge",
            Self::Inbox => "inbox",
            Self::Notice => "cancel",
            Self::Result => "result",
        }
    }
}

impl From<JobKind> for WakeTopic {
    fn from(kind: JobKind) -> Self {
        match kind {
            JobKind::Async => Self::Async,
            JobKind::Timer => Self::Timer,
            JobKind::Service => Self::Service,
        }
    }
}

/// Where a job stands. A job that has ended is deleted, unless `fusee.history.keep` says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JobState {
    /// Due, and free for an instance to take.
    Ready,
    /// Locked by an instance, which runs it or has it in its queue.
    Running,
    /// Not due yet: a timer, a retry, a snoozed job, or a workflow that sleeps or waits with a time limit.
    Scheduled,
    /// Held back by its exclusive key or its join, or a workflow that waits without a time limit.
    Waiting,
    /// Held back by an operator, as a disabled task is.
    Suspended,
    /// A dead letter.
    Dead,
    /// Done, and kept as history.
    Finished,
    /// Cancelled, and kept as history.
    Cancelled,
}

impl JobState {
    /// Every state, in the order that reports show them.
    pub const ALL: &[Self] = &[
        Self::Ready,
        Self::Running,
        Self::Scheduled,
        Self::Waiting,
        Self::Suspended,
        Self::Dead,
        Self::Finished,
        Self::Cancelled,
    ];

    /// Whether a job in this state is dead, finished or cancelled.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Dead | Self::Finished | Self::Cancelled)
    }

    /// The values of the `state` column that can show as this.
    pub(crate) fn stored_as(self) -> &'static [State] {
        match self {
            Self::Ready => {
                &[State::Async, State::Timer, State::Service, State::TenantAsync, State::TenantTimer]
            }
            Self::Running => &State::RUNNABLE,
            Self::Scheduled => &[State::Timer, State::Service, State::TenantTimer, State::KeyTimer],
            Self::Waiting => {
                &[State::Timer, State::Waiting, State::Joining, State::TenantTimer, State::KeyTimer]
            }
            Self::Suspended => &[State::Suspended],
            Self::Dead => &[State::Dead],
            Self::Finished => &[State::Finished],
            Self::Cancelled => &[State::Cancelled],
        }
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for JobState {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::Invalid(format!(
                "{text:?} is not one of {}",
                Vec::from_iter(Self::ALL.iter().map(Self::to_string)).join(", ")
            ))
        };
        Self::ALL
            .iter()
            .copied()
            .find(|state| state.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(refuse)
    }
}
