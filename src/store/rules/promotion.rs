//! Moves the timers of tenants and of exclusive keys into line once they are due.

use std::collections::HashSet;

use diesel::QueryResult;

use crate::job::TenantName;
use crate::model::{Event, LockToken, State};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, read};
use crate::store::rules::apply;
use crate::store::sql::{IDS_PER_STATEMENT as PAGE, values};

/// Moves the first of them, and says whether there were any. It runs in the resolver's transaction.
pub(crate) fn promote_due(conn: &mut Conn<'_>) -> QueryResult<bool> {
    State::PROMOTED.into_iter().try_fold(false, |has_moved, state| Ok(promote(conn, state)? || has_moved))
}

/// A caller's open transaction may hold rows, and the resolver must not wait for that. So a page is read first, and
/// then locked by key where that is possible at once. If all of its rows are held, the next page is tried.
fn promote(conn: &mut Conn<'_>, state: State) -> QueryResult<bool> {
    let mut skipped = 0;
    loop {
        let mut due = page(conn, state, "ASC", skipped)?;
        let is_full = due.len() == PAGE;
        // While one tenant's many timers are being moved, another's has come due behind them and must not wait.
        if is_full && state == State::TenantTimer {
            let busy: HashSet<_> = due.iter().map(|(_, tenant)| tenant.clone()).collect();
            due.extend(
                page(conn, state, "DESC", 0)?.into_iter().filter(|(_, tenant)| !busy.contains(tenant)),
            );
        }
        let held =
            jobs::by_tokens(conn, &Vec::from_iter(due.iter().map(|&(token, _)| token)), Locking::Skip)?;
        let has_moved = !apply::to_all(conn, &held, Event::CameDue)?.is_empty();
        if has_moved || !is_full {
            return Ok(has_moved);
        }
        skipped += PAGE;
    }
}

fn page(
    conn: &mut Conn<'_>,
    state: State,
    order: &str,
    skipped: usize,
) -> QueryResult<Vec<(LockToken, Option<TenantName>)>> {
    // The state is not bound, because SQLite would then not see that the index has all such rows.
    let select = format!(
        "SELECT id, seq, lock_version, tenant FROM {{jobs}} {{by_due}} WHERE state = {} AND due_at <= {{now}}
         ORDER BY due_at {order} LIMIT ? OFFSET ?",
        state as i64
    );
    conn.rows(conn.sql(&select, values![PAGE, skipped]), |row| {
        Ok((read::token(row, 0)?, read::tenant(row, 3)))
    })
}
