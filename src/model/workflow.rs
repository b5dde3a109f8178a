//! A workflow's history, its mail, and the checkpoints by which its owner adds to that history.
//!
//! Every number here is stored, so none may change.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::job::{JobId, ValidJob};
use crate::model::{LockToken, State};
use crate::time::DbTime;

/// The most signals that a workflow may have unread.
pub(crate) const MOST_UNREAD_SIGNALS: usize = 10_000;

/// What a workflow did at one step of its history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepKind {
    /// It ran code, or read the time, or made an id.
    Step = 0,
    /// It slept.
    Sleep = 1,
    /// It waited for a signal.
    Signal = 2,
    /// It ran a job or a child workflow, and waited for the result.
    Job = 3,
    /// It enqueued a job, and did not wait.
    DetachedJob = 4,
    /// It registered a compensation.
    Compensation = 5,
    /// It asked whether a change of its code applies to it.
    Change = 6,
    /// It set itself a deadline.
    Deadline = 7,
    /// It started afresh, or an operator restarted it.
    Restart = 8,
    /// Its compensations began.
    Rollback = 9,
}

impl StepKind {
    pub(crate) const ALL: [Self; 10] = {
        use StepKind::*;
        [Step, Sleep, Signal, Job, DetachedJob, Compensation, Change, Deadline, Restart, Rollback]
    };
}

impl fmt::Display for StepKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DetachedJob => f.pad("detached job"),
            _ => f.pad(&format!("{self:?}").to_lowercase()),
        }
    }
}

/// How far a step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It waits, for a retry or for something outside the workflow. A compensation is open until it has run.
    Open = 0,
    Done = 1,
    TimedOut = 2,
    Failed = 3,
    /// It failed, and the workflow died of that. A revival opens it again.
    Fatal = 4,
}

impl Stage {
    pub const ALL: [Self; 5] = [Self::Open, Self::Done, Self::TimedOut, Self::Failed, Self::Fatal];
}

/// Names a step within one history. A replay finds the step by this, wherever the code now calls it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StepKey {
    pub name: Arc<str>,
    /// How many steps of this name the code has asked for up to and including this one.
    pub occurrence: u32,
}

impl StepKey {
    /// The key of the entries that the engine makes for itself. No step can have an empty name.
    pub fn of_engine() -> Self {
        Self { name: "".into(), occurrence: 1 }
    }
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name)?;
        if self.occurrence > 1 { write!(f, " (occurrence {})", self.occurrence) } else { Ok(()) }
    }
}

/// An entry's place in its history: the job's version when it was written, followed by a count.
///
/// Versions only rise, so a new entry comes after all that its job has ever had, and its writer need not ask for those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ordinal(pub i64);

impl Ordinal {
    /// The place before the first entry that the owner of this lock writes.
    pub fn under(token: LockToken) -> Self {
        Self(token.version << 32)
    }

    /// The place of an entry that is written as this version of the row is replaced.
    pub fn after(token: LockToken) -> Self {
        Self((token.version + 1) << 32)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// The latest word on one step. When the step moves on, a new entry supersedes this one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub ordinal: Ordinal,
    pub key: StepKey,
    pub kind: StepKind,
    pub stage: Stage,
    /// The value as JSON if the step is done, and otherwise its latest error.
    pub text: Option<Arc<str>>,
    pub detail: Detail,
}

impl Entry {
    /// An entry that its history has yet to give a place.
    pub fn new(key: StepKey, kind: StepKind, stage: Stage, text: Option<Arc<str>>) -> Self {
        Self { ordinal: Ordinal::default(), key, kind, stage, text, detail: Detail::default() }
    }

    /// What it counts towards the limit on a history's size.
    pub fn bytes(&self) -> usize {
        self.key.name.len() + self.text.as_deref().map_or(0, str::len)
    }
}

/// The parts of an entry that most steps lack. They share one column, as JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Detail {
    /// How many attempts have failed.
    #[serde(skip_serializing_if = "is_default")]
    pub attempts: u32,
    /// When a sleep ends, a wait times out or the next attempt is due.
    #[serde(skip_serializing_if = "is_default")]
    pub due_at: Option<DbTime>,
    #[serde(skip_serializing_if = "is_default")]
    pub child: Option<JobId>,
    /// The code dropped the step unfinished, as it does the loser of a race. A replay must not let it win.
    #[serde(skip_serializing_if = "is_default")]
    pub is_withdrawn: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Detail {
    pub fn to_column(self) -> Option<String> {
        (!is_default(&self)).then(|| serde_json::to_string(&self).expect("plain data"))
    }
}

/// What the owner of a workflow writes in one commit.
#[derive(Debug, Default)]
pub(crate) struct Checkpoint {
    pub records: Vec<Record>,
    /// Messages that have been received, or that no step waits for.
    pub consumed: Vec<MessageId>,
    /// Children to cancel.
    pub abandoned: Vec<JobId>,
    /// The failed entries that the workflow is about to die of.
    pub fatal: Vec<Ordinal>,
    /// Set once after a crash. A workflow that makes progress is not what keeps killing its process.
    pub resets_crashes: bool,
    /// Set for a transactional step, whose writes must not commit once a caller has been told of a cancellation.
    pub yields_to_cancellation: bool,
}

/// A new entry, with what must commit together with it.
#[derive(Debug)]
pub(crate) struct Record {
    pub entry: Entry,
    pub supersedes: Option<Ordinal>,
    pub child: Option<Box<ValidJob>>,
}

impl Checkpoint {
    pub fn children(&self) -> impl Iterator<Item = &ValidJob> {
        self.records.iter().filter_map(|record| record.child.as_deref())
    }

    /// Whether it only adds entries. Only such a checkpoint can take a fast path.
    pub fn only_appends(&self) -> bool {
        self.records.iter().all(|record| record.supersedes.is_none() && record.child.is_none())
            && (self.consumed.len() + self.abandoned.len() + self.fatal.len() == 0)
            && !self.resets_crashes
    }
}

/// How a job ended, for those who wait for it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    /// With its value as JSON.
    Finished(Arc<str>),
    /// With its last error.
    Dead(Arc<str>),
    Cancelled,
}

impl Ending {
    /// The two columns that hold it.
    pub fn to_columns(&self) -> (State, &str) {
        match self {
            Self::Finished(value) => (State::Finished, value),
            Self::Dead(error) => (State::Dead, error),
            Self::Cancelled => (State::Cancelled, ""),
        }
    }

    pub fn from_columns(state: State, text: String) -> Self {
        match state {
            State::Finished => Self::Finished(text.into()),
            State::Dead => Self::Dead(text.into()),
            _ => Self::Cancelled,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MessageId(pub i64);

/// A signal, or the news that a child has ended. It stays in the table until its workflow records it.
#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub id: MessageId,
    pub sent_at: DbTime,
    /// [`JobId::NONE`] for a signal.
    pub child: JobId,
    /// A signal counts as finished, with its payload as the value.
    pub ending: Ending,
}

/// The first messages with one name, oldest first. Children's messages have the empty name.
#[derive(Debug, Default)]
pub(crate) struct Mail {
    pub messages: std::collections::VecDeque<Message>,
    pub has_more: bool,
}
