//! A workflow's steps, as users are shown them.

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;

use crate::job::JobId;
use crate::model::{Entry, Ordinal, Stage, StepKind};
use crate::time::DbTime;

/// One step in a workflow's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StepInfo {
    /// The name that the code gave it. It is empty for a restart and for the start of the compensations.
    pub name: String,
    /// Which of the steps with this name it is, from 1.
    pub occurrence: u32,
    /// What it does.
    pub kind: StepKind,
    /// Where it stands.
    pub state: StepState,
    /// When it came to this state, by the database's clock.
    pub at: DateTime<Utc>,
    /// Its value as JSON text, cut to 1,000 characters.
    pub value: Option<String>,
    /// Its latest error, cut to 1,000 characters.
    pub error: Option<String>,
    /// How many of its attempts have failed.
    pub attempts: u32,
    /// When its sleep ends, its wait times out or its next attempt is due.
    pub due_at: Option<DateTime<Utc>>,
    /// The job that it has enqueued.
    pub child: Option<JobId>,
    #[serde(skip)]
    pub(crate) ordinal: Ordinal,
}

/// Where a step stands. A step that is running for the first time is not in the history yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepState {
    /// It waits for a time, a signal, a job or its own next attempt.
    Waiting,
    /// It is a compensation that has not had to run.
    Registered,
    /// It has its value.
    Done,
    /// No signal came in time.
    TimedOut,
    /// It is out of attempts, or its job died or was cancelled.
    Failed,
    /// The workflow stopped waiting for it, as it does for the loser of a race.
    Withdrawn,
}

impl StepInfo {
    pub(crate) fn new(Entry { ordinal, key, kind, stage, text, detail }: Entry, at: DbTime) -> Self {
        let state = match stage {
            Stage::Done => StepState::Done,
            _ if detail.is_withdrawn => StepState::Withdrawn,
            Stage::Open if kind == StepKind::Compensation && detail.attempts == 0 => StepState::Registered,
            Stage::Open => StepState::Waiting,
            Stage::TimedOut => StepState::TimedOut,
            Stage::Failed | Stage::Fatal => StepState::Failed,
        };
        let text = text.as_deref().map(String::from);
        let (value, error) = if stage == Stage::Done { (text, None) } else { (None, text) };
        Self {
            name: key.name.to_string(),
            occurrence: key.occurrence,
            kind,
            state,
            at: at.to_utc(),
            value,
            error,
            attempts: detail.attempts,
            due_at: detail.due_at.map(DbTime::to_utc),
            child: detail.child,
            ordinal,
        }
    }

    /// Its place in the history. A step that moved on later has a higher one.
    pub fn place(&self) -> u64 {
        self.ordinal.0.cast_unsigned()
    }

    /// What a waiting step waits for, as a part of a sentence.
    pub(crate) fn awaited(&self) -> String {
        let (name, time) = (&self.name, self.due_at.map(|at| at.to_rfc3339_opts(SecondsFormat::Secs, true)));
        let with_time = |word| time.as_ref().map_or(String::new(), |time| format!(" {word} {time}"));
        match (self.kind, self.child) {
            (_, Some(child)) => format!("the job {child} of the step {name:?}"),
            (StepKind::Signal, _) => format!("the signal {name:?}{}", with_time("until")),
            (StepKind::Sleep, _) => format!("the end of the sleep {name:?}{}", with_time("at")),
            _ => format!("attempt {} of the step {name:?}{}", self.attempts + 1, with_time("at")),
        }
    }
}

impl fmt::Display for StepState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.pad("timed out"),
            _ => f.pad(&format!("{self:?}").to_lowercase()),
        }
    }
}
