//! The last statements of a handler's transaction, which make the writes to its jobs or keep it from committing.

use std::time::{Duration, Instant};

use diesel::QueryResult;

use crate::model::{Event, JobRow, LockToken, SuccessorRequest, Write};
use crate::store::conn::Conn;
use crate::store::conn::backend::{Backend, Shortcut};
use crate::store::ops::owned::may_go_fast;
use crate::store::rows::jobs;
use crate::store::rows::jobs::Locking;
use crate::store::rules::{apply, unique};
use crate::store::sql::fault::Fault;

/// A handler's transaction polls for its job's row, and does not wait in the database. The row's holder may be a
/// cancellation that waits for one of the handler's rows, and could lose the deadlock. After this long, the handler
/// gives way if it may be holding someone up.
const POLITE_WAIT: Duration = Duration::from_secs(1);

/// Whether a transaction may commit. If not, the places of the writes that are at fault, in rising order.
pub(super) enum Fence {
    Passed,
    Lost(Vec<usize>),
    /// Another transaction holds their rows.
    Held(Vec<usize>),
}

/// Makes an owner's writes. The transaction must not commit once one of its jobs is cancelled, unless it is a
/// compensation, so that lock then counts as lost.
pub(super) fn finish_in_transaction(
    conn: &mut Conn<'_>,
    writes: &[(LockToken, Write)],
    longest_wait: Duration,
) -> QueryResult<Fence> {
    match conn.fast_path(|backend, conn| fast_path(backend, conn, writes)).transpose()? {
        Some(true) => return Ok(Fence::Passed),
        Some(false) => {}
        None => conn.before_commit()?,
    }
    if writes.is_empty() {
        return Ok(Fence::Passed);
    }
    conn.backend.plan_pins().map(|pins| conn.run_script(pins)).transpose()?;
    let began = Instant::now();
    loop {
        let fence = try_writes(conn, writes)?;
        let waited = began.elapsed();
        if !matches!(fence, Fence::Held(_))
            || waited > longest_wait
            || waited > POLITE_WAIT && conn.backend.may_block_others(conn)?
        {
            return Ok(fence);
        }
        std::thread::sleep((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// Says whether it has made all of the writes. Otherwise it has made none.
fn fast_path(backend: &dyn Backend, conn: &mut Conn<'_>, writes: &[(LockToken, Write)]) -> Shortcut<bool> {
    match writes {
        [] => None,
        [(token, write)] if may_go_fast(conn, write) => backend.finish_in_transaction(conn, *token),
        [only] if only.1.is_simple() => {
            Some(backend.checkpoint(conn, &[only], true)?.map(|missed| missed.is_empty()))
        }
        // A conflict takes the savepoint with it, and going back to that would hide the cause.
        _ if conn.scope.server.is_galera => None,
        _ if writes.iter().all(|(token, write)| token.seems_plain && may_go_fast(conn, write)) => {
            let tokens = Vec::from_iter(writes.iter().map(|&(token, _)| token));
            let request = SuccessorRequest::default();
            Some(all_or_none(conn, |conn| backend.finish(conn, &tokens, &request, &mut Default::default())))
        }
        _ if writes.iter().all(|(_, write)| write.is_simple()) => {
            Some(all_or_none(conn, |conn| backend.checkpoint(conn, &Vec::from_iter(writes), false)))
        }
        _ => None,
    }
}

/// Takes back what a fast path has written, unless it has missed nothing.
///
/// If a failure has taken the whole transaction with it, the savepoint is gone too, and going back to it fails. So the
/// jobs never finish without the handler's writes.
fn all_or_none(
    conn: &mut Conn<'_>,
    path: impl FnOnce(&mut Conn<'_>) -> Shortcut<Vec<usize>>,
) -> QueryResult<bool> {
    let before_commit = conn.backend.before_commit(conn.scope.lock_time, conn.is_callers);
    conn.run_script(&format!(
        "{}SAVEPOINT fusee_batch",
        before_commit.map_or_default(|script| script + "; ")
    ))?;
    match path(conn) {
        Some(Ok(missed)) if missed.is_empty() => Ok(true),
        Some(Err(error)) if !Fault::of(&error).is_about_a_row() => Err(error),
        _ => conn.run_script("ROLLBACK TO SAVEPOINT fusee_batch").map(|()| false),
    }
}

fn try_writes(conn: &mut Conn<'_>, writes: &[(LockToken, Write)]) -> QueryResult<Fence> {
    let places = |is_at_fault: &dyn Fn(&LockToken, &Write) -> bool| {
        Vec::from_iter((0..writes.len()).filter(|&at| is_at_fault(&writes[at].0, &writes[at].1)))
    };
    let tokens: Vec<_> = writes.iter().map(|&(token, _)| token).collect();
    let held = jobs::owned(conn, &tokens, Locking::Skip)?;
    let missing: Vec<_> = tokens.into_iter().filter(|token| held.get(token).is_none()).collect();
    let busy = jobs::owned(conn, &missing, Locking::None)?;
    let lost = places(&|token, write| match held.get(token) {
        Some(row) => row.is_cancelled() && write.outcome().is_some(),
        None => busy.get(token).is_none(),
    });
    if !lost.is_empty() {
        return Ok(Fence::Lost(lost));
    }
    let row_of = |(token, _): &(LockToken, Write)| -> Option<&JobRow> { held.get(token) };
    let stuck = unique::held_by_others(
        conn,
        writes.iter().filter(|(_, it)| it.outcome().is_some()).filter_map(row_of),
    )?;
    let waiting = places(&|token, _| held.get(token).is_none() || stuck.contains(&token.id));
    if !waiting.is_empty() {
        return Ok(Fence::Held(waiting));
    }
    let refusals =
        apply::events(conn, writes.iter().filter_map(|it| Some((row_of(it)?, Event::Write(&it.1)))))?;
    let refused = Vec::from_iter((0..writes.len()).filter(|&at| refusals[at].is_some()));
    Ok(if refused.is_empty() { Fence::Passed } else { Fence::Lost(refused) })
}
