//! The one error type of the public API.

use std::sync::Arc;
use std::time::Duration;

/// A result whose error is fusee's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. No message holds a password.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or its file is wrong. The message names the place, the key and the cause.
    #[error("{0}")]
    Settings(String),
    /// An argument was refused before anything was written.
    #[error("{0}")]
    Invalid(String),
    /// What the call names does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The call does not fit the state that things are in. Nothing was changed.
    #[error("{0}")]
    Conflict(String),
    /// The action does not fit the job's state. Nothing was changed.
    #[error("the job {id} is {state}, which that action does not fit")]
    WrongState {
        /// The job.
        id: crate::JobId,
        /// Its state.
        state: crate::JobState,
    },
    /// The job that was waited for is a dead letter.
    #[error("the job {id} has failed: {error}")]
    JobFailed {
        /// The job.
        id: crate::JobId,
        /// Its last error.
        error: String,
    },
    /// The job that was waited for was cancelled.
    #[error("the job {0} was cancelled")]
    JobCancelled(crate::JobId),
    /// The job that was waited for did not end in time. It goes on, and can be waited for again.
    #[error("the job {0} has not ended yet")]
    JobUnfinished(crate::JobId),
    /// A transaction cannot span data sources. It holds the name of the one that is not the engine's.
    #[error("a transaction cannot span the engine's data source and the data source {0}")]
    OtherDataSource(String),
    /// No connection could be opened.
    #[error("cannot connect to {database}: {cause}")]
    Connect {
        /// The database's URL, without its password.
        database: String,
        /// What the driver said.
        cause: String,
    },
    /// The database or its tables do not exist, and this caller may not create them.
    #[error("{0}; `fusee migrate` creates the tables")]
    NotInstalled(String),
    /// The server or its tables are of a version that this release cannot use.
    #[error("{0}")]
    Incompatible(String),
    /// Every connection, or SQLite's one place for a writer, stayed taken. Nothing was written.
    #[error("the engine's database connections stayed busy for {0:?}")]
    Busy(Duration),
    /// The database did not answer in time. A write that was under way may still commit.
    #[error("the database did not answer within {0:?}")]
    Timeout(Duration),
    /// The answer to an enqueue or a commit was lost, so it may have taken effect. Look before you repeat it.
    #[error("the outcome is unknown, because {cause}{}", look_up(.ids))]
    OutcomeUnknown {
        /// The ids that the jobs have if they were stored, in order. For a [`Client::transaction`] there are none.
        ///
        /// [`Client::transaction`]: crate::Client::transaction
        ids: Vec<crate::JobId>,
        /// The timeout, or the error of the broken connection.
        cause: Box<Error>,
    },
    /// The database refused a statement, or the connection broke.
    #[error("database error: {}", on_one_line(.0))]
    Database(Arc<diesel::result::Error>),
    /// The operating system refused a thread or a runtime.
    #[error("cannot start a thread: {0}")]
    Thread(Arc<std::io::Error>),
}

/// The jobs of one call are stored together, so the first id answers for all of them.
fn look_up(ids: &[crate::JobId]) -> String {
    ids.first().map_or(String::new(), |id| format!("; if the enqueue took effect, its first job is {id}"))
}

/// Drivers spread their messages over lines.
pub(crate) fn on_one_line(message: &impl ToString) -> String {
    message.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

impl From<diesel::result::Error> for Error {
    fn from(error: diesel::result::Error) -> Self {
        Self::Database(Arc::new(error))
    }
}

impl Error {
    pub(crate) fn never_fires(schedule: &impl std::fmt::Display) -> Self {
        Self::Invalid(format!("the schedule {schedule} has no firing left"))
    }

    pub(crate) fn undeclared(what: &str, name: &str) -> Self {
        let name = name.escape_debug();
        Self::NotFound(format!(
            "there is no {what} named {name}; one exists once an instance that declares it has started"
        ))
    }

    pub(crate) fn thread(error: std::io::Error) -> Self {
        Self::Thread(Arc::new(error))
    }
}
