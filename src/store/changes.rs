//! Unlocks many jobs in one statement, each with new values of its own.

use diesel::QueryResult;
use serde::Serialize;

use super::session::Session;
use super::{State, Ticket, Unlock};
use crate::job::{Failure, JobId};
use crate::time::{DbTime, micros};

/// A bound on the errors in one statement, before JSON escapes make them up to six times longer.
const ERROR_BYTES_PER_STATEMENT: usize = 1 << 20;

/// One row of the table that the statement joins on. What is `None` stays as it is.
#[derive(Serialize)]
pub(crate) struct Change {
    #[serde(skip)]
    pub id: JobId,
    seq: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_state: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<i64>,
    pub new_attempts: u32,
    pub new_crashes: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_due_at: Option<DbTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_series: Option<String>,
}

impl Change {
    pub fn new(ticket: &Ticket, unlock: &Unlock) -> Self {
        Self {
            id: ticket.id,
            seq: ticket.seq,
            new_state: unlock.next.map(|(state, _)| state as i64),
            delay: unlock.next.map(|(_, delay)| micros(delay)),
            new_attempts: unlock.attempts.min(i32::MAX as u32),
            new_crashes: unlock.crashes,
            new_error: unlock.failure.as_ref().map(Failure::to_entry),
            new_cause: unlock.failure.as_ref().map(Failure::cause),
            new_due_at: None,
            new_series: None,
        }
    }

    pub fn in_state(self, state: State) -> Self {
        Self { new_state: Some(state as i64), ..self }
    }

    pub fn placed(self, (state, due_at): (State, DbTime)) -> Self {
        Self { new_due_at: Some(due_at), ..self.in_state(state) }
    }

    pub fn with_series(self, series: String) -> Self {
        Self { new_series: Some(series), ..self }
    }
}

/// The rows are held.
pub(super) fn unlock(session: &mut Session<'_>, changes: &[Change]) -> QueryResult<()> {
    let mut bytes = 0;
    let is_last_of_statement = |change: &Change| {
        bytes = bytes % ERROR_BYTES_PER_STATEMENT
            + change.new_error.iter().chain(&change.new_series).map(String::len).sum::<usize>()
            + 30;
        bytes >= ERROR_BYTES_PER_STATEMENT
    };
    // The values land in whichever fragment holds the dialect's table.
    let template = "{update_changed} SET owner = {nobody}, locked_until = 0, version = version + 1,
            state = COALESCE(new_state, state), due_at = COALESCE(new_due_at, {now} + delay, due_at),
            attempts = new_attempts, crashes = new_crashes, series = COALESCE(new_series, series),
            cause = COALESCE(new_cause, cause),
            errors = CASE WHEN new_error IS NULL THEN errors ELSE {error_log} END
         {from_changes}";
    changes
        .split_inclusive(is_last_of_statement)
        .try_for_each(|changes| session.dialect.join_changes(session, template, changes))
}
