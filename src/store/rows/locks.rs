//! The locks table. Each row stands for a duty that only one instance may do at a time.

use diesel::QueryResult;

use crate::store::conn::Conn;
use crate::store::sql::values;

/// The `id` column.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    /// Written only to time a commit.
    Probe = 2,
    Resolver = 4,
    /// Only Galera needs it.
    Declarations = 5,
    Inbox = 6,
}

/// Holds the row until the transaction ends. False if another holds it.
pub(crate) fn try_hold(conn: &mut Conn<'_>, lock: Lock) -> QueryResult<bool> {
    let sql = conn.sql("SELECT id FROM {locks} WHERE id = ? {skip_locked}", values![lock as i64]);
    let is_held = conn.optional_row(sql, |_| Ok(()))?.is_some();
    if is_held {
        extend(conn, lock)?;
    }
    Ok(is_held)
}

/// Runs `work` in a transaction, apart from all others that run through here. It is for rows that may not exist yet, and so
/// cannot be locked.
pub(crate) fn exclusively(
    conn: &mut Conn<'_>,
    mut work: impl FnMut(&mut Conn<'_>) -> QueryResult<()>,
) -> QueryResult<()> {
    conn.backend
        .with_schema_lock(conn, &mut |conn| extend(conn, Lock::Declarations).and_then(|()| work(conn)))
}

/// Makes a lock count on Galera's other nodes too, which notice only what a transaction has changed.
fn extend(conn: &mut Conn<'_>, lock: Lock) -> QueryResult<()> {
    if conn.scope.server.is_galera { touch(conn, lock) } else { Ok(()) }
}

pub(crate) fn touch(conn: &mut Conn<'_>, lock: Lock) -> QueryResult<()> {
    let sql = conn.sql("UPDATE {locks} SET touched_at = touched_at + 1 WHERE id = ?", values![lock as i64]);
    conn.execute(sql).map(drop)
}
