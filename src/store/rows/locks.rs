//! The locks table. Each row stands for a duty that only one instance may do at a time.

use diesel::QueryResult;

use crate::store::conn::Conn;
use crate::store::sql::values;

/// The `id` column.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Resolver = 1,
    /// Written only to time a commit.
    Probe = 2,
    Inbox = 3,
}

/// Holds the row until the transaction ends. False if another holds it.
pub(crate) fn try_hold(conn: &mut Conn<'_>, lock: Lock) -> QueryResult<bool> {
    let sql = conn.sql("SELECT id FROM {locks} WHERE id = ? {skip_locked}", values![lock as i64]);
    Ok(conn.optional_row(sql, |_| Ok(()))?.is_some())
}

pub(crate) fn touch(conn: &mut Conn<'_>, lock: Lock) -> QueryResult<()> {
    let sql = conn.sql("UPDATE {locks} SET touched_at = touched_at + 1 WHERE id = ?", values![lock as i64]);
    conn.execute(sql).map(drop)
}
