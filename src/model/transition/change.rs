//! What a transition decides: new values for the job's row, and effects on other rows.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::job::{Failure, JobId};
use crate::model::{Ending, Flags, JobState, Ordinal, State};
use crate::time::DbTime;

/// The result of one event on one row.
#[derive(Debug, Default)]
pub(crate) struct Transition {
    pub change: Change,
    /// Whether the row is deleted. `change` is then empty.
    pub deletes_row: bool,
    pub effects: Vec<Effect>,
    /// What [`Effect::KeepResult`] and [`Effect::TellParent`] store.
    pub ending: Option<Ending>,
    /// Why the caller did not get what it asked for.
    pub refusal: Option<Refusal>,
}

/// New values for a row. A column whose field is `None` stays as it is.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Change {
    pub lock: LockChange,
    pub state: Option<State>,
    pub due_at: Option<DbTime>,
    pub priority: Option<i32>,
    pub attempts: Option<u32>,
    pub crashes: Option<u32>,
    pub flags: Option<Flags>,
    /// An entry for the job's log of errors.
    pub failure: Option<Failure>,
    /// The series as JSON.
    pub series: Option<String>,
    pub progress: Option<Arc<str>>,
    pub clears_series: bool,
    pub clears_key: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LockChange {
    /// The owner, the lock's end and the version all stay.
    #[default]
    Keep,
    /// The lock lasts this long from now.
    Extend(Duration),
    /// The row has no owner and a higher version, so that no earlier token can write to it.
    End,
}

/// Something that must happen beyond the row's own columns, in the same commit. Effects are carried out in the order
/// of this list: joins must be notified before their member rows are dropped, for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// Take the job's unique key again. If another job has it, the whole transition is refused.
    RetakeUniqueKey,
    /// Free the job's unique key, unless another transaction holds its row.
    GiveUpUniqueKey,
    /// Copy the exclusive key from the job's links back into its column.
    RestoreKey,
    /// Store how much further a debounced job may be put off.
    SetLeeway(Option<Duration>),
    /// Give the job's exclusive key to the next job in line.
    PassKeyOn,
    /// Have the resolver look at the job's exclusive key.
    RecheckKey,
    /// Have the resolver mark this join's members, and see whether any is left.
    CheckMembers,
    /// Have the resolver delete the member rows of this join, which has ended.
    ForgetMembers,
    /// Delete the rows of this join's lost members. Whoever revives the join accepts their loss.
    AcceptLosses,
    /// Tell the joins that wait for this job how it ended.
    NotifyJoins(Fate),
    /// Record that the job did not finish, for joins that are enqueued on it later.
    RememberLoss,
    /// Free the job's unique key, and let a replacement that follows it start. The fields say what else goes.
    DropKeys {
        business_key: bool,
        memberships: bool,
    },
    EnqueueFollowUp,
    /// Store the event's checkpoint.
    SaveCheckpoint,
    /// Store the payload with which the event starts a workflow afresh.
    ReplacePayload,
    /// Delete the history from this place on, and cancel the children that were started there.
    Rewind(Ordinal),
    /// Open the steps that a workflow died of again, and revive the children among them.
    ReopenSteps,
    DropHistory,
    /// Have the resolver dispose of what a workflow leaves behind.
    RecheckMail,
    KeepResult,
    /// Delete the result of a dead letter that runs again.
    DropResult,
    /// Send the job's end to the workflow that waits for it.
    TellParent,
    /// Copy the timer's row to a new dead letter that has spent this many attempts.
    CopyDeadFiring(u32),
    /// Record in a timer's own row which firing it has died of, so that a revival keeps its time and idempotency key.
    NoteDeadFiring,
    /// Empty the log of errors, after any copy has been made.
    ClearErrors,
    /// Wake the acquisition threads, because the job may have become runnable.
    Wake,
    /// Wake the resolver, which must learn when the job comes due.
    WakeResolver,
    /// Wake the owner, because its workflow has been notified.
    Notify,
}

/// How a job ended, for a join that waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Finished,
    Dead,
    /// It was cancelled, or deleted as a dead letter.
    Lost,
}

/// Why an event does not fit a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    WrongState(JobState),
    /// The row is a timer or a task, and the action is for plain jobs.
    HasOwnCalls,
    /// The job cannot be revived, because this job has its unique key.
    UniqueKeyTaken(JobId),
}

impl Refusal {
    pub fn into_error(self, id: JobId) -> Error {
        match self {
            Self::WrongState(state) => Error::WrongState { id, state },
            Self::HasOwnCalls => {
                Error::Conflict(format!("{id} is a timer or a task, which have calls of their own"))
            }
            Self::UniqueKeyTaken(holder) => Error::Conflict(format!(
                "the job {id} cannot be revived, because the job {holder} has its unique key"
            )),
        }
    }
}
