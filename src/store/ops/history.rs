//! How long the cluster keeps history, and the deletion of what has been kept for long enough.
//!
//! The time is stored in the settings table. If each instance went by its own, history would have holes.

use std::time::Duration;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::JobId;
use crate::model::{Event, LockToken, State};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::ops::results;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, lanes, locks, read};
use crate::store::rules::apply;
use crate::store::sql::values;
use crate::time::micros;

const PRUNED_PER_ROUND: usize = 5000;
/// How long a join that is enqueued on a cancelled or deleted job can still learn that the job did not finish.
const LOSSES_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const LONGEST_GAP: Duration = Duration::from_secs(60);

impl Store {
    /// Stores how long history is kept. Without `overrides`, a time that is stored already stands.
    pub fn declare_history(&self, keep: Duration, overrides: bool) -> Result<()> {
        self.call(Caller::Client, Access::Write, move |conn| {
            if history_time(conn)?.is_some_and(|stored| stored == keep || !overrides) {
                return Ok(());
            }
            locks::exclusively(conn, |conn| {
                let sql = match history_time(conn)? {
                    None => "INSERT INTO {settings} (number, name) VALUES (?, 'history.keep')",
                    Some(_) if overrides => "UPDATE {settings} SET number = ? WHERE name = 'history.keep'",
                    Some(_) => return Ok(()),
                };
                conn.execute(conn.sql(sql, values![keep])).map(drop)
            })
        })
    }

    /// Deletes some of the history, the losses and the results that are too old, and returns how soon to call again.
    pub fn prune(&self) -> Result<Duration> {
        self.call(Caller::Engine, Access::Write, move |conn| {
            let keep = history_time(conn)?;
            let old =
                keep.map(|keep| conn.reading(|conn| older_than(conn, keep))).transpose()?.unwrap_or_default();
            let mut pruned = 0;
            if !old.is_empty() {
                pruned = conn.transaction(|conn| {
                    let held = jobs::by_tokens(conn, &old, Locking::Skip)?;
                    Ok(apply::to_all(conn, &held, Event::Prune)?.len())
                })?;
            }
            // A round that deleted nothing must wait. Otherwise it would spin while another transaction holds the rows.
            let has_more =
                prune_losses(conn)? | results::prune(conn)? || old.len() == PRUNED_PER_ROUND && pruned > 0;
            let gap = keep.filter(|keep| !keep.is_zero()).map_or(LONGEST_GAP, |keep| keep.min(LONGEST_GAP));
            Ok(if has_more { Duration::ZERO } else { gap.min(conn.scope.results_time) })
        })
    }

    /// It counts as a client's call, because it may take seconds, and claims need the engine's own connections.
    pub fn vacuum(&self) -> Result<()> {
        self.call(Caller::Client, Access::Write, |conn| conn.backend.vacuum(conn))
    }
}

fn history_time(conn: &mut Conn<'_>) -> QueryResult<Option<Duration>> {
    let stored = conn.row(conn.sql("SELECT COALESCE({history_time}, -1)", []), |row| row.int(0))?;
    Ok(u64::try_from(stored).ok().map(Duration::from_micros))
}

/// Forgets old losses, and says whether more may be left. A loss stays for as long as a join has yet to learn of it.
fn prune_losses(conn: &mut Conn<'_>) -> QueryResult<bool> {
    let select = "SELECT job_id FROM {losses} l WHERE lost_at < {now} - ?
        AND NOT EXISTS (SELECT 1 FROM {keys} k WHERE k.job_id = l.job_id AND k.kind = {KeyKind::Member})
        ORDER BY lost_at LIMIT ?";
    let old =
        conn.rows(conn.sql(select, values![LOSSES_KEPT, PRUNED_PER_ROUND]), |row| Ok(JobId(row.id(0)?)))?;
    conn.execute_for(&old, |conn| conn.delete_from("{losses}", "{by_key}").push("lost_at + 0 > 0", []))?;
    Ok(old.len() == PRUNED_PER_ROUND)
}

/// Goes lane by lane, so that it reads none of the history that stays.
fn older_than(conn: &mut Conn<'_>, keep: Duration) -> QueryResult<Vec<LockToken>> {
    let (ended_before, mut old) = (conn.now()?.0 - micros(keep), Vec::new());
    for part in lanes::parts(conn, &State::ENDED, |_| true)? {
        let sql = part
            .narrow(conn.sql("SELECT id, seq, lock_version", []))
            .push(" AND due_at < ? LIMIT ?", values![ended_before, PRUNED_PER_ROUND - old.len()]);
        old.extend(conn.rows(sql, |row| read::token(row, 0))?);
        if old.len() == PRUNED_PER_ROUND {
            break;
        }
    }
    Ok(old)
}
