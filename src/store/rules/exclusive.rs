//! Passes exclusive keys from job to job.
//!
//! Two parties grant a key: its holder, in the commit that finishes it, and the resolver, when it sees no holder.
//! Others see the old holder until they see the new one, so the two never act on one key at once.

use std::collections::BTreeSet;

use diesel::QueryResult;

use crate::model::{Event, JobRow, State};
use crate::store::conn::Conn;
use crate::store::rows::jobs;
use crate::store::rows::jobs::Locking;
use crate::store::rules::apply;
use crate::store::sql::values;

/// For each key that no job in these states holds, its next due job if it has one.
///
/// A key is left out while one of its timers is due and not yet in line, because that may be the next job. The resolver
/// rechecks the key as it moves the timer. The key's own timers are read only if some key has such a timer, so that a
/// hand-over does not step over those that are not due.
///
/// The sort orders make only one index fit. Each state is asked for by itself, because MySQL reads a range inside a
/// subquery as all of the key's jobs.
fn next_jobs(holding: &[State]) -> String {
    let first = |column: &str, state: State, condition: &str| {
        format!(
            "(SELECT j.{column} FROM {{jobs}} j {{by_turn}}
              WHERE j.exclusive_key = {{listed_name}} AND j.state = {} {condition}
              ORDER BY j.priority DESC, j.seq LIMIT 1)",
            state as i64
        )
    };
    let is_due = "AND j.due_at <= {now}";
    let (next, overdue) = (first("{key}", State::Waiting, is_due), first("seq", State::KeyTimer, is_due));
    let holders = String::from_iter(holding.iter().map(|&state| first("seq", state, "") + ", "));
    format!(
        "SELECT {next}, n.value FROM {{listed_names}}
         WHERE COALESCE({holders}CASE WHEN {{first_key_timer}} <= {{now}} THEN {overdue} END, NULL) IS NULL"
    )
}

#[derive(Default)]
pub(crate) struct Grants {
    /// The keys that have a new holder.
    pub granted: BTreeSet<String>,
    /// The keys whose next job's row another transaction holds or has changed.
    pub contended: Vec<String>,
}

/// Gives each of these keys that is free to its next job. It never waits for a row.
pub(crate) fn grant_next(conn: &mut Conn<'_>, keys: &BTreeSet<&str>) -> QueryResult<Grants> {
    grant(conn, keys, &State::HOLDS_KEY)
}

/// As [`grant_next`], for keys whose holders this transaction has finished, and which therefore have no other.
pub(crate) fn pass_on(conn: &mut Conn<'_>, keys: &BTreeSet<&str>) -> QueryResult<Grants> {
    grant(conn, keys, &[])
}

fn grant(conn: &mut Conn<'_>, keys: &BTreeSet<&str>, holding: &[State]) -> QueryResult<Grants> {
    if keys.is_empty() {
        return Ok(Grants::default());
    }
    let (backend, keys) = (conn.backend, serde_json::to_string(keys).expect("strings"));
    let found = conn.rows(conn.sql(&next_jobs(holding), values![keys.as_str()]), |row| {
        Ok(backend.read_key(row, 0)?.map(|token| (token, row.text(1))))
    })?;
    let (next, mut contended): (Vec<_>, Vec<_>) = found.into_iter().flatten().unzip();
    let held = jobs::by_tokens(conn, &next, Locking::Skip)?;
    let holders = apply::to_all(conn, &held, Event::KeyFreed)?;
    let granted: BTreeSet<_> =
        holders.into_iter().filter_map(JobRow::exclusive_key).map(String::from).collect();
    contended.retain(|key| !granted.contains(key));
    Ok(Grants { granted, contended })
}
