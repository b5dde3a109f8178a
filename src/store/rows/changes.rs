//! Writes what transitions have decided to the jobs' rows. No other code updates a job's state.

use std::collections::BTreeMap;

use diesel::QueryResult;

use crate::job::Failure;
use crate::model::{Change, Flags, LockChange, LockToken};
use crate::store::conn::Conn;
use crate::store::conn::backend::RowValues;
use crate::store::sql::values;
use crate::time::micros;

/// A bound on the text in one statement, before JSON escapes make it up to six times longer.
const TEXT_BYTES_PER_STATEMENT: usize = 1 << 20;

/// The columns that rows must agree on to share a statement. The others may differ from row to row.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Shared {
    lock: LockChange,
    flags: Option<Flags>,
    priority: Option<i32>,
    clears_series: bool,
    clears_key: bool,
}

/// Updates rows that this transaction holds, in as few statements as their changes allow.
pub(crate) fn write<'a>(
    conn: &mut Conn<'_>,
    changes: impl Iterator<Item = (LockToken, &'a Change)>,
) -> QueryResult<()> {
    let mut groups = BTreeMap::<Shared, (Vec<LockToken>, Vec<RowValues>)>::new();
    // On Galera even an empty change is written. Its decision rests on the row, which another node may be changing.
    let is_galera = conn.scope.server.is_galera;
    for (token, change) in changes.filter(|(_, change)| is_galera || **change != Change::default()) {
        let Change { lock, flags, priority, clears_series, clears_key, .. } = *change;
        let (tokens, rows) =
            groups.entry(Shared { lock, flags, priority, clears_series, clears_key }).or_default();
        tokens.push(token);
        rows.push(row_values(token, change));
    }
    groups.into_iter().try_for_each(|(shared, (tokens, rows))| {
        match rows.iter().all(|row| text_bytes(row) == 0 && numbers(row) == numbers(&rows[0])) {
            true => write_alike(conn, &shared, &tokens, &rows[0]),
            false => write_joined(conn, &shared, &rows),
        }
    })
}

pub(crate) fn delete(conn: &mut Conn<'_>, tokens: &[LockToken]) -> QueryResult<()> {
    // MariaDB scans the table if the condition names only the key, and then waits for rows that others hold.
    conn.execute_on(tokens, |conn| conn.delete_from("{jobs}", "{by_key}").push("lock_version >= 0 AND ", []))
        .map(drop)
}

fn row_values(token: LockToken, change: &Change) -> RowValues {
    RowValues {
        id: token.id,
        seq: token.seq,
        new_state: change.state.map(|state| state as i64),
        new_due_at: change.due_at.map(|time| time.0),
        new_attempts: change.attempts.map(|attempts| attempts.min(i32::MAX as u32).into()),
        new_crashes: change.crashes.map(Into::into),
        new_error: change.failure.as_ref().map(Failure::to_entry),
        new_cause: change.failure.as_ref().map(Failure::cause),
        new_series: change.series.clone(),
        new_progress: change.progress.as_deref().map(String::from),
    }
}

fn numbers(row: &RowValues) -> [(&'static str, Option<i64>); 4] {
    [
        (", state = ?", row.new_state),
        (", due_at = ?", row.new_due_at),
        (", attempts = ?", row.new_attempts),
        (", crashes = ?", row.new_crashes),
    ]
}

fn text_bytes(row: &RowValues) -> usize {
    row.new_error.iter().chain(&row.new_series).chain(&row.new_progress).map(String::len).sum()
}

impl Shared {
    /// The assignments, without the priority. Their numbers take few values, so the statements can still be cached.
    fn assignments(&self) -> String {
        let mut text = match self.lock {
            LockChange::Keep => "{touch}".to_owned(),
            LockChange::Extend(lock_time) => format!("locked_until = {{now}} + {}", micros(lock_time)),
            LockChange::End => {
                "lock_version = lock_version + 1, owner = {nobody}, locked_until = 0".to_owned()
            }
        };
        text.extend(self.flags.map(|flags| format!(", flags = {}", flags.bits())));
        text.extend(self.clears_key.then_some(", exclusive_key = NULL"));
        text
    }
}

fn write_alike(
    conn: &mut Conn<'_>,
    shared: &Shared,
    tokens: &[LockToken],
    row: &RowValues,
) -> QueryResult<()> {
    let assignments = shared.assignments() + if shared.clears_series { ", series = NULL" } else { "" };
    let columns = numbers(row).into_iter().chain([(", priority = ?", shared.priority.map(Into::into))]);
    let columns: Vec<_> = columns.filter_map(|(assignment, value)| Some((assignment, value?))).collect();
    conn.execute_on(tokens, |conn| {
        let update = conn.sql("UPDATE {jobs} {by_key} SET ", []).push(&assignments, []);
        columns
            .iter()
            .fold(update, |sql, &(assignment, value)| sql.push(assignment, values![value]))
            .push(" WHERE ", [])
    })
    .map(drop)
}

fn write_joined(conn: &mut Conn<'_>, shared: &Shared, rows: &[RowValues]) -> QueryResult<()> {
    let priority = shared.priority.map_or(String::new(), |priority| format!(", priority = {priority}"));
    let series = if shared.clears_series { "NULL" } else { "COALESCE(new_series, series)" };
    // The values are bound in whichever of the two fragments holds the database's table of them.
    let template = format!(
        "{{update_changed}} SET {}{priority}, series = {series},
            state = COALESCE(new_state, state), due_at = COALESCE(new_due_at, due_at),
            attempts = COALESCE(new_attempts, attempts), crashes = COALESCE(new_crashes, crashes),
            cause = COALESCE(new_cause, cause), progress = COALESCE(new_progress, progress),
            errors = CASE WHEN new_error IS NULL THEN errors ELSE {{error_log}} END
         {{from_changes}}",
        shared.assignments()
    );
    let mut bytes = 0;
    let is_last_of_statement = |row: &RowValues| {
        bytes = bytes % TEXT_BYTES_PER_STATEMENT + text_bytes(row) + 30;
        bytes >= TEXT_BYTES_PER_STATEMENT
    };
    rows.split_inclusive(is_last_of_statement)
        .try_for_each(|rows| conn.backend.join_changes(conn, &template, rows))
}
