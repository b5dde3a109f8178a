//! Reads and locks the rows that the state machine works on.

use std::sync::atomic::Ordering::Relaxed;

use diesel::QueryResult;

use crate::job::{JobId, Links, QueueName};
use crate::model::{JobRow, LockToken, TASK_PRIORITY};
use crate::store::conn::Conn;
use crate::store::rows::read;
use crate::store::sql::{IDS_PER_STATEMENT, Row, Sql, values};

/// The clock and the history setting come with the rows, which saves a round trip for each. As subqueries they are
/// worked out once.
const SELECT: &str = "SELECT id, seq, lock_version, state, due_at, locked_until, attempts, crashes, flags,
    exclusive_key IS NOT NULL, errors IS NOT NULL, queue, priority, links, series, (SELECT {now}), {history_time},
    tenant IS NOT NULL FROM {jobs} ";

/// What a read does about row locks.
#[derive(Clone, Copy)]
pub(crate) enum Locking {
    /// It takes none, so the rows may change at once.
    None,
    /// It locks the rows that it can, and leaves out those that another transaction holds.
    Skip,
    /// It waits for each row, in an order that keeps two such reads from deadlocking.
    Wait,
}

impl Locking {
    fn clause(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Skip => " {skip_locked}",
            Self::Wait => " ORDER BY {key} {for_update}",
        }
    }
}

/// These tokens' rows, whatever their versions are now.
pub(crate) fn by_tokens(
    conn: &mut Conn<'_>,
    tokens: &[LockToken],
    locking: Locking,
) -> QueryResult<Vec<JobRow>> {
    matching(conn, tokens, locking, |sql| sql)
}

/// Those of these tokens' rows that meet a condition, which must end in `AND`.
pub(crate) fn matching<'s>(
    conn: &mut Conn<'s>,
    tokens: &[LockToken],
    locking: Locking,
    condition: impl Fn(Sql<'s>) -> Sql<'s>,
) -> QueryResult<Vec<JobRow>> {
    let start = |conn: &Conn<'s>| condition(conn.sql(SELECT, []).push("{by_key} WHERE ", []));
    let rows = conn.rows_of(tokens, start, locking.clause(), read_row)?;
    if let Some(row) = rows.first() {
        conn.scope.seems_to_keep_history.store(row.keeps_history, Relaxed);
    }
    Ok(rows)
}

pub(crate) fn by_id(conn: &mut Conn<'_>, id: JobId, locking: Locking) -> QueryResult<Option<JobRow>> {
    let sql = conn.sql(SELECT, []).push("WHERE id = ?", values![id]).push(locking.clause(), []);
    conn.optional_row(sql, read_row)
}

/// The rows of these jobs as they are now, without locks.
pub(crate) fn by_ids(conn: &mut Conn<'_>, ids: &[JobId]) -> QueryResult<Vec<JobRow>> {
    let mut rows = Vec::new();
    for chunk in ids.chunks(IDS_PER_STATEMENT) {
        let sql = conn.sql(SELECT, []).push_list("WHERE id", chunk.iter().map(|&id| id.into()));
        rows.extend(conn.rows(sql, read_row)?);
    }
    Ok(rows)
}

/// Rows that this instance owns, in the order of their ids.
pub(crate) struct Owned(pub Vec<JobRow>);

impl Owned {
    /// The token's row, if that still has the token's version.
    pub fn get(&self, token: &LockToken) -> Option<&JobRow> {
        let key = |row: &JobRow| (row.token.id, row.token.version);
        self.0.binary_search_by_key(&(token.id, token.version), key).ok().map(|place| &self.0[place])
    }
}

/// The fence for an owner's writes. With row locks, what it returns stays true until the transaction ends.
pub(crate) fn owned(conn: &mut Conn<'_>, tokens: &[LockToken], locking: Locking) -> QueryResult<Owned> {
    let owner = (!conn.is_for_any_owner).then_some(conn.scope.instance);
    let mut rows = matching(conn, tokens, locking, |sql| match owner {
        Some(owner) => sql.push("owner = ? AND ", values![owner]),
        None => sql.push("locked_until > 0 AND ", []),
    })?;
    rows.sort_unstable_by_key(|row| row.token.id);
    Ok(Owned(rows))
}

fn read_row(row: &dyn Row) -> QueryResult<JobRow> {
    let series = row.optional_text(14);
    Ok(JobRow {
        token: read::token(row, 0)?,
        state: read::state(row, 3)?,
        due_at: row.time(4)?,
        locked_until: row.time(5)?,
        attempts: row.count(6)?,
        crashes: row.count(7)?,
        flags: read::flags(row, 8)?,
        has_key: row.int(9)? != 0,
        has_tenant: row.int(17)? != 0,
        has_errors: row.int(10)? != 0,
        is_schedulers: QueueName::stored(row.text(11)).scheduler().is_some(),
        is_task: series.is_some() && row.int(12)? == i64::from(TASK_PRIORITY),
        links: Links::from_column(row.optional_text(13)),
        series,
        now: row.time(15)?,
        keeps_history: row.int(16)? > 0,
    })
}

pub(crate) fn set_links(conn: &mut Conn<'_>, id: JobId, links: &Links) -> QueryResult<()> {
    let json = links.to_json();
    conn.execute(conn.sql("UPDATE {jobs} SET links = ? WHERE id = ?", values![json.as_str(), id])).map(drop)
}
