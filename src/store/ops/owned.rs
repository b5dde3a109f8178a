//! An owner's writes to its jobs. Each is fenced by id, version and owner, so a stale owner changes nothing.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use diesel::QueryResult;
use diesel::result::Error::RollbackTransaction;

use crate::error::Result;
use crate::job::QueueName;
use crate::model::{
    Event, Flags, JobKind, JobRow, LockToken, RunOutcome, SuccessorRequest, Successors, Write, WriteResult,
    Written,
};
use crate::store::conn::Conn;
use crate::store::conn::backend::{Backend, Shortcut};
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, read, steps};
use crate::store::rules::{apply, unique};
use crate::store::sql::fault::Fault;
use crate::store::sql::{Sql, values};

impl Store {
    /// Makes an owner's writes. Where the database can, it also locks the next jobs of the keys that they free.
    pub fn write(&self, writes: Vec<(LockToken, Write)>, request: SuccessorRequest) -> Result<Written> {
        self.connections.call(Caller::Engine, Access::Write, self.connections.timeout, move |conn| {
            Ok(write(conn, &writes, &request)?)
        })
    }

    /// As [`Store::write`], but it gives up on a silent connection while there is time to try another.
    pub fn renew(&self, writes: Vec<(LockToken, Write)>) -> Result<Vec<WriteResult>> {
        self.call_urgently(move |conn| Ok(write(conn, &writes, &SuccessorRequest::default())?.write_results))
    }

    /// For each of these locks, its job's flags if that has been cancelled or notified under it, and otherwise none.
    pub fn notices(&self, tokens: Vec<LockToken>) -> Result<Vec<Flags>> {
        self.call(Caller::Engine, Access::Read, move |conn| {
            let noticed = "flags & ({Flags::CANCELLED} | {Flags::NOTIFIED}) <> 0 AND ";
            let rows = jobs::matching(conn, &tokens, Locking::None, |sql| sql.push(noticed, []))?;
            let flags: HashMap<_, _> =
                rows.iter().map(|row| ((row.token.id, row.token.version), row.flags)).collect();
            Ok(tokens
                .iter()
                .map(|token| flags.get(&(token.id, token.version)).copied().unwrap_or_default())
                .collect())
        })
    }

    /// For each of these locks, whether this instance still holds it.
    pub fn still_owned(&self, tokens: Vec<LockToken>) -> Result<Vec<bool>> {
        self.call(Caller::Engine, Access::Read, move |conn| {
            let owned = jobs::owned(conn, &tokens, Locking::None)?;
            Ok(tokens.iter().map(|token| owned.get(token).is_some()).collect())
        })
    }

    /// The payload that a claim left in the database, or `None` if the lock is lost.
    pub fn payload(&self, token: LockToken) -> Result<Option<String>> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let select = "SELECT payload FROM {jobs} WHERE id = ? AND lock_version = ? AND owner = ?";
            let sql = conn.sql(select, values![token.id, token.version, conn.scope.instance]);
            conn.optional_row(sql, |row| Ok(row.text(0)))
        })
    }

    /// Every job of a kind that carries this instance's id, with the write that would release it unchanged.
    pub fn locked_here(&self, kind: JobKind) -> Result<Vec<(QueueName, LockToken, Write)>> {
        self.call(Caller::Engine, Access::Read, move |conn| {
            let select = "SELECT id, seq, lock_version, crashes, queue FROM {jobs} WHERE owner = ?";
            let states = kind.states().iter().map(|&state| state.into());
            conn.rows(conn.sql(select, values![conn.scope.instance]).push_list(" AND state", states), |row| {
                let release = Write::End(RunOutcome::Released { crashes: row.count(3)? }, None);
                Ok((QueueName::stored(row.text(4)), read::token(row, 0)?, release))
            })
        })
    }
}

/// Makes a group of writes, and never waits for a row that someone else holds.
pub(super) fn write(
    conn: &mut Conn<'_>,
    writes: &[(LockToken, Write)],
    request: &SuccessorRequest,
) -> QueryResult<Written> {
    let (finished, others): (Vec<_>, Vec<_>) =
        (0..writes.len()).partition(|&at| may_go_fast(conn, &writes[at].1));
    let (simple, mut left): (Vec<_>, Vec<_>) = others.into_iter().partition(|&at| writes[at].1.is_simple());
    let mut taken = Successors::default();
    left.extend(try_fast_path(conn, simple, |backend, conn, places| {
        backend.checkpoint(conn, &Vec::from_iter(places.iter().map(|&at| &writes[at])), false)
    })?);
    left.extend(try_fast_path(conn, finished, |backend, conn, places| {
        backend.finish(conn, &Vec::from_iter(places.iter().map(|&at| writes[at].0)), request, &mut taken)
    })?);
    let mut write_results = vec![WriteResult::Written; writes.len()];
    if !left.is_empty() {
        match conn.retrying(|conn| write_through_model(conn, writes, &left, &mut write_results)) {
            // The caller must hear of the jobs that it now holds. The failure will show again.
            Err(_) if !taken.jobs.is_empty() => {
                left.iter().for_each(|&at| write_results[at] = WriteResult::Busy)
            }
            result => result?,
        }
    }
    Ok(Written { write_results, wake_hints: conn.wake_hints, taken })
}

/// Offers the writes at these places to a fast path, and returns the places of those that it has not made.
fn try_fast_path(
    conn: &mut Conn<'_>,
    places: Vec<usize>,
    path: impl FnOnce(&dyn Backend, &mut Conn<'_>, &[usize]) -> Shortcut<Vec<usize>>,
) -> QueryResult<Vec<usize>> {
    match conn.fast_path(|backend, conn| (!places.is_empty()).then(|| path(backend, conn, &places))?) {
        Some(Ok(missed)) => Ok(missed.into_iter().map(|at| places[at]).collect()),
        Some(Err(error)) if !Fault::of(&error).is_about_a_row() => Err(error),
        _ => Ok(places),
    }
}

pub(super) fn may_go_fast(conn: &Conn<'_>, write: &Write) -> bool {
    write.is_plain_finish() && !conn.scope.seems_to_keep_history.load(Relaxed)
}

/// Makes the writes at these places in one transaction. If one row makes that fail, the group is halved until that
/// row is alone, so that it holds up no other job.
fn write_through_model(
    conn: &mut Conn<'_>,
    writes: &[(LockToken, Write)],
    places: &[usize],
    results: &mut [WriteResult],
) -> QueryResult<()> {
    let (is_nested, mut has_read) = (conn.is_in_transaction(), false);
    let tokens_at = |places: &[usize]| places.iter().map(|&at| writes[at].0).collect::<Vec<_>>();
    let result = conn.transaction(|conn| {
        let mut held = jobs::owned(conn, &tokens_at(places), Locking::Skip)?;
        has_read = true;
        let ending = places.iter().map(|&at| &writes[at]).filter(|(_, write)| write.outcome().is_some());
        let stuck = unique::held_by_others(conn, ending.filter_map(|(token, _)| held.get(token)))?;
        held.0.retain(|row| !stuck.contains(&row.token.id));

        let (fenced, missing): (Vec<usize>, Vec<usize>) =
            places.iter().partition(|&&at| held.get(&writes[at].0).is_some());
        let busy = jobs::owned(conn, &tokens_at(&missing), Locking::None)?;
        for at in missing {
            results[at] =
                if busy.get(&writes[at].0).is_some() { WriteResult::Busy } else { WriteResult::Lost };
        }
        // A run that is dropped can release its lock before its last checkpoint is saved. The second write must wait
        // for the next group, or both would be decided on the same row.
        let mut checkpointed = HashSet::new();
        let (fenced, second): (Vec<_>, Vec<_>) = fenced.into_iter().partition(|&at| match &writes[at] {
            (token, Write::Checkpoint(_)) => checkpointed.insert(token.id),
            (token, _) => !checkpointed.contains(&token.id),
        });
        second.into_iter().for_each(|at| results[at] = WriteResult::Busy);
        let rows: Vec<_> = fenced.iter().filter_map(|&at| Some((at, held.get(&writes[at].0)?))).collect();
        let refusals = apply::events(conn, rows.iter().map(|&(at, row)| (row, Event::Write(&writes[at].1))))?;
        for ((at, row), refusal) in rows.into_iter().zip(refusals) {
            results[at] =
                if refusal.is_none() { written(conn, row, &writes[at].1) } else { WriteResult::Lost };
        }
        Ok(())
    });
    let Err(error) = result else { return Ok(()) };
    match (Fault::of(&error), places) {
        // Inside an outer transaction nothing has been rolled back, and going on would commit half a transition.
        _ if is_nested => return Err(error),
        // A refusal of the read is about the table, not about a row.
        (Fault::Refused, _) if !has_read => return Err(error),
        (Fault::LockTimeout, &[only]) => results[only] = WriteResult::Busy,
        // Its owner hears of a cancellation from its next write, or from the thread that looks for those.
        (Fault::Refused, &[only]) if is_repeat(conn, &writes[only])? => results[only] = WriteResult::Written,
        (Fault::Refused, &[only]) => results[only] = WriteResult::Refused(error.to_string().into()),
        (Fault::LockTimeout | Fault::Refused, _) => {
            let mut halves = places.chunks(places.len().div_ceil(2));
            halves.try_for_each(|half| write_through_model(conn, writes, half, results))?;
        }
        _ => return Err(error),
    }
    Ok(())
}

fn written(conn: &Conn<'_>, row: &JobRow, write: &Write) -> WriteResult {
    match row.is_cancelled() && (write.checkpoint().is_some() || conn.is_for_any_owner) {
        true => WriteResult::WrittenAndCancelled,
        false => WriteResult::Written,
    }
}

/// Whether this is a checkpoint that has been written before, in a commit whose answer was lost. Unlike an outcome, a
/// checkpoint leaves the version as it is, so the fence lets it through again.
fn is_repeat(conn: &mut Conn<'_>, (token, write): &(LockToken, Write)) -> QueryResult<bool> {
    let Some(last) = write.checkpoint().and_then(|checkpoint| checkpoint.records.last()) else {
        return Ok(false);
    };
    steps::exists(conn, token.id, last.entry.ordinal)
}

/// Deletes the jobs that seem plain without reading them, and returns the places of the others. If even one of them
/// proves to be lost or linked, it deletes none. `no_wait` goes before the statement, so that it fails on a held row.
pub(crate) fn finish_unread(
    conn: &mut Conn<'_>,
    tokens: &[LockToken],
    no_wait: &str,
) -> QueryResult<Vec<usize>> {
    let mut plain: Vec<_> = tokens.iter().copied().filter(|token| token.seems_plain).collect();
    plain.sort_by_key(|token| token.version);
    let delete_all = |conn: &mut Conn<'_>| {
        plain.chunk_by(|a, b| a.version == b.version).try_for_each(|alike| {
            let deleted = conn.execute_on(alike, |conn| delete_plain(conn, no_wait, alike[0].version))?;
            if deleted == alike.len() { Ok(()) } else { Err(RollbackTransaction) }
        })
    };
    let are_gone = !plain.is_empty()
        && match conn.transaction(delete_all) {
            Err(RollbackTransaction) => false,
            result => result.map(|()| true)?,
        };
    Ok((0..tokens.len()).filter(|&at| !(are_gone && tokens[at].seems_plain)).collect())
}

/// A fenced `DELETE` of jobs whose end has no effects, up to where their rows are named.
pub(crate) fn delete_plain<'s>(conn: &Conn<'s>, before: &str, version: i64) -> Sql<'s> {
    let delete = conn.sql(before, []).push(&conn.backend.delete_from("{jobs}", "{by_key}"), []);
    delete.push(
        " WHERE lock_version = ? AND owner = ? AND flags = 0 AND exclusive_key IS NULL
            AND COALESCE({history_time}, 0) = 0 AND ",
        values![version, conn.scope.instance],
    )
}
