//! Reads the model's types from the columns of the jobs table.

use diesel::QueryResult;
use diesel::result::Error::DeserializationError;

use crate::job::{JobId, JobType, QueueName, TenantName};
use crate::model::{Flags, JobState, Lane, LockToken, Position, State};
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

pub(crate) fn position(row: &dyn Row) -> QueryResult<Position> {
    Ok(Position { due_at: row.time(0)?, seq: row.int(1)? })
}

pub(crate) fn lane(row: &dyn Row, first: usize) -> QueryResult<Lane> {
    let (queue, job_type) = (QueueName::stored(row.text(first)), JobType::stored(row.text(first + 1)));
    Ok(Lane::new(queue, job_type, row.int(first + 2)? as i32))
}

pub(crate) fn tenant(row: &dyn Row, column: usize) -> Option<TenantName> {
    row.optional_text(column).map(TenantName::stored)
}

pub(crate) fn token(row: &dyn Row, first: usize) -> QueryResult<LockToken> {
    Ok(LockToken::new(JobId(row.id(first)?), row.int(first + 1)?, row.int(first + 2)?))
}

pub(crate) fn state(row: &dyn Row, column: usize) -> QueryResult<State> {
    let number = row.int(column)?;
    State::from_number(number)
        .ok_or_else(|| DeserializationError(format!("no job has the state {number}").into()))
}

/// Reads one of some values by its place among them. Any other number is a later release's.
pub(crate) fn one_of<T: Copy>(all: &[T], row: &dyn Row, column: usize) -> QueryResult<T> {
    let number = row.int(column)?;
    let unknown =
        || DeserializationError(format!("this release does not know the stored number {number}").into());
    all.get(number as usize).copied().ok_or_else(unknown)
}

pub(crate) fn flags(row: &dyn Row, column: usize) -> QueryResult<Flags> {
    row.int(column).map(Flags::from_bits_retain)
}

/// Reads the column that [`push_visible_state`] appends.
pub(crate) fn visible_state(row: &dyn Row, column: usize) -> QueryResult<JobState> {
    Ok(JobState::ALL.get(row.int(column)? as usize).copied().unwrap_or(JobState::Waiting))
}

/// Appends a row's [`JobState`], by its number in [`JobState::ALL`]. It is the SQL form of `JobRow::visible_state`.
pub(crate) fn push_visible_state(sql: Sql<'_>, now: DbTime) -> Sql<'_> {
    sql.push(
        "CASE WHEN state IN ({State::Suspended}, {State::Spent}) THEN {JobState::Suspended}
            WHEN state = {State::Dead} THEN {JobState::Dead}
            WHEN state = {State::Joining} THEN {JobState::Waiting}
            WHEN state = {State::Finished} THEN {JobState::Finished}
            WHEN state = {State::Cancelled} THEN {JobState::Cancelled}
            WHEN locked_until > ? THEN {JobState::Running}
            WHEN due_at = {NEVER} THEN {JobState::Waiting}
            WHEN state NOT IN ({State::Async}, {State::TenantAsync}) AND due_at > ? THEN {JobState::Scheduled}
            WHEN state IN ({State::Waiting}, {State::KeyTimer}) THEN {JobState::Waiting}
            ELSE {JobState::Ready} END",
        values![now, now],
    )
}
