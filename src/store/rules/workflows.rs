//! Keeps a workflow's history, mail and children in step with its row.
//!
//! Mail is stored with a recheck, and its sender never locks the workflow's row. The resolver wakes the workflow
//! after that commit, under the row lock that parking takes too. So a workflow either is parked and gets woken, or
//! finds that it was notified as it tries to park.

use std::collections::{BTreeSet, HashSet};

use diesel::QueryResult;

use crate::job::{JobId, ValidJob};
use crate::model::{
    Action, Checkpoint, Detail, Ending, Entry, Event, JobRow, JobState, Ordinal, RecheckKind, Stage, State,
    StepKey, StepKind,
};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::messages::Outgoing;
use crate::store::rows::rechecks::{HELD_RETRY, Rechecks};
use crate::store::rows::{jobs, messages, results, steps};
use crate::store::rules::{apply, arrival};
use crate::store::sql::IDS_PER_STATEMENT;
use crate::time::DbTime;

/// Stores the checkpoints of workflows whose rows this transaction holds.
pub(crate) fn save_checkpoints(
    conn: &mut Conn<'_>,
    checkpoints: &[(JobId, &Checkpoint)],
    now: DbTime,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let (mut entries, mut superseded, mut fatal, mut consumed) = (vec![], vec![], vec![], vec![]);
    for &(job, checkpoint) in checkpoints {
        entries.extend(checkpoint.records.iter().map(|record| (job, &record.entry)));
        superseded.extend(checkpoint.records.iter().filter_map(|record| Some((job, record.supersedes?))));
        fatal.extend(checkpoint.fatal.iter().map(|&ordinal| (job, ordinal)));
        consumed.extend(&checkpoint.consumed);
    }
    // The entries go first. If this repeats a checkpoint that did commit, their keys refuse it before anything else.
    steps::insert(conn, &entries, now)?;
    steps::delete(conn, &superseded)?;
    steps::mark_fatal(conn, &fatal)?;
    messages::delete(conn, &consumed)?;
    let children: Vec<_> =
        checkpoints.iter().flat_map(|(_, checkpoint)| checkpoint.children()).cloned().collect();
    if !children.is_empty() {
        enqueue_children(conn, &children, later)?;
    }
    let abandoned = checkpoints.iter().flat_map(|(_, checkpoint)| checkpoint.abandoned.iter().copied());
    abandon(conn, &Vec::from_iter(abandoned), later)
}

/// A child whose unique key is taken is not stored. Its workflow is told so, or it would wait for ever.
fn enqueue_children(conn: &mut Conn<'_>, children: &[ValidJob], later: &mut Rechecks) -> QueryResult<()> {
    let stand_ins = arrival::enqueue_at_once(conn, children)?;
    conn.wake_hints.has_released = true;
    let refusal = |(child, holder): (&ValidJob, JobId)| {
        let workflow = child.links.as_ref()?.workflow.filter(|_| holder != child.id)?;
        Some((workflow, child.id, Ending::Dead(format!("the job {holder} has its unique key").into())))
    };
    let refusals: Vec<_> = children.iter().zip(stand_ins).filter_map(refusal).collect();
    tell_parents(
        conn,
        &Vec::from_iter(refusals.iter().map(|(workflow, child, ending)| (*workflow, *child, ending))),
        later,
    )
}

/// Sends each of these workflows the end of one of its children.
pub(crate) fn tell_parents(
    conn: &mut Conn<'_>,
    ends: &[(JobId, JobId, &Ending)],
    later: &mut Rechecks,
) -> QueryResult<()> {
    ends.iter().for_each(|(workflow, ..)| later.now(RecheckKind::Mail, workflow));
    messages::insert(
        conn,
        ends.iter().map(|&(to, child, ending)| Outgoing { to, name: "", child, ending: ending.to_columns() }),
    )
}

/// Cancels a few children at once, so that the next can take their unique keys. Many are left to the resolver.
fn abandon(conn: &mut Conn<'_>, children: &[JobId], later: &mut Rechecks) -> QueryResult<()> {
    let (first, rest) = children.split_at(children.len().min(IDS_PER_STATEMENT));
    rest.iter().for_each(|child| later.now(RecheckKind::Abandoned, child));
    cancel_children(conn, &BTreeSet::from_iter(first.iter().copied()), later)
}

/// Deletes a history from a place on. The entry that it leaves gives the steps new idempotency keys, and tells an
/// instance that has the workflow in its cache to replay it.
pub(crate) fn rewind(
    conn: &mut Conn<'_>,
    rows: &[&JobRow],
    from: Ordinal,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let ids: Vec<_> = rows.iter().map(|row| row.token.id).collect();
    let children = steps::open_children(conn, &ids, from)?;
    abandon(conn, &children, later)?;
    steps::delete_from(conn, &ids, from)?;
    let restart = Entry::new(StepKey::of_engine(), StepKind::Restart, Stage::Done, None);
    let entries: Vec<_> =
        rows.iter().map(|row| Entry { ordinal: Ordinal::after(row.token), ..restart.clone() }).collect();
    steps::insert(conn, &Vec::from_iter(ids.into_iter().zip(&entries)), rows[0].now)
}

/// Opens the steps that a revived workflow died of, with all of their attempts. A step whose child cannot run again
/// stays failed, because enqueueing another could do its work twice.
pub(crate) fn reopen_steps(conn: &mut Conn<'_>, row: &JobRow) -> QueryResult<()> {
    let id = row.token.id;
    let mut fatal = steps::matching(conn, id, Ordinal::default(), "stage = {Stage::Fatal}")?;
    let children: Vec<_> = fatal.iter().filter_map(|entry| entry.detail.child).collect();
    let will_report =
        if children.is_empty() { HashSet::new() } else { revive_children(conn, id, &children)? };
    fatal.retain(|entry| entry.detail.child.is_none_or(|child| will_report.contains(&child)));
    steps::delete(conn, &Vec::from_iter(fatal.iter().map(|entry| (id, entry.ordinal))))?;
    let mut ordinal = Ordinal::after(row.token);
    for entry in &mut fatal {
        ordinal = ordinal.next();
        (entry.ordinal, entry.stage) = (ordinal, Stage::Open);
        entry.detail = Detail { child: entry.detail.child, ..Detail::default() };
    }
    steps::insert(conn, &Vec::from_iter(fatal.iter().map(|entry| (id, entry))), row.now)
}

/// Revives the dead letters among these children, and returns all those of whose end the workflow has yet to hear.
fn revive_children(conn: &mut Conn<'_>, workflow: JobId, children: &[JobId]) -> QueryResult<HashSet<JobId>> {
    let tokens: Vec<_> = jobs::by_ids(conn, children)?.iter().map(|row| row.token).collect();
    let (dead, others): (Vec<_>, Vec<_>) =
        jobs::by_tokens(conn, &tokens, Locking::Wait)?.into_iter().partition(|row| row.state == State::Dead);
    let revived: HashSet<_> =
        apply::to_all(conn, &dead, Event::Action(Action::Revive))?.iter().map(|row| row.token.id).collect();
    let running = others.iter().filter(|row| !row.visible_state().has_ended()).map(|row| row.token.id);
    let mut will_report: HashSet<_> = running.chain(revived).collect();
    // A child that runs again may have died once more since the workflow did. That news is out of date.
    let (stale, unread): (Vec<_>, Vec<_>) = messages::ended_children(conn, workflow)?
        .into_iter()
        .partition(|(_, child)| will_report.contains(child));
    messages::delete(conn, &Vec::from_iter(stale.into_iter().map(|(message, _)| message)))?;
    will_report.extend(unread.into_iter().map(|(_, child)| child));
    Ok(will_report)
}

/// Wakes the workflows that have mail, and disposes of what those that have ended leave behind.
pub(crate) fn deliver_mail(
    conn: &mut Conn<'_>,
    ids: &BTreeSet<JobId>,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let rows = jobs::by_ids(conn, &Vec::from_iter(ids.iter().copied()))?;
    let (history, active): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| State::ENDED.contains(&row.state));
    apply_or_retry(conn, &active, Event::Mail, RecheckKind::Mail, later)?;

    let mut ended = ids.clone();
    active.iter().for_each(|row| _ = ended.remove(&row.token.id));
    let ended_ids = Vec::from_iter(ended.iter().copied());
    let children = steps::open_children(conn, &ended_ids, Ordinal::default())?;
    abandon(conn, &children, later)?;
    messages::delete_all(conn, &ended_ids)?;
    history.iter().for_each(|row| _ = ended.remove(&row.token.id));
    let forgotten = results::lacking(conn, &Vec::from_iter(ended))?;
    steps::delete_from(conn, &forgotten, Ordinal::default())
}

pub(crate) fn cancel_children(
    conn: &mut Conn<'_>,
    ids: &BTreeSet<JobId>,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let mut rows = jobs::by_ids(conn, &Vec::from_iter(ids.iter().copied()))?;
    rows.retain(|row| !row.visible_state().has_ended() && !row.is_cancelled());
    conn.wake_hints.has_notices |= rows.iter().any(|row| row.visible_state() == JobState::Running);
    // Freeing a unique key that another transaction holds would make the resolver wait.
    let stuck = super::unique::held_by_others(conn, rows.iter())?;
    stuck.iter().for_each(|id| later.add(RecheckKind::Abandoned, id, HELD_RETRY, None));
    rows.retain(|row| !stuck.contains(&row.token.id));
    apply_or_retry(conn, &rows, Event::Action(Action::Cancel), RecheckKind::Abandoned, later)
}

/// Applies an event to the rows that it can lock at once. For the others, and for those that have ended since they
/// were read, the resolver comes back.
fn apply_or_retry(
    conn: &mut Conn<'_>,
    rows: &[JobRow],
    event: Event<'_>,
    kind: RecheckKind,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let held = jobs::by_tokens(conn, &Vec::from_iter(rows.iter().map(|row| row.token)), Locking::Skip)?;
    let applied: HashSet<_> = apply::to_all(conn, &held, event)?.iter().map(|row| row.token.id).collect();
    let missed = rows.iter().map(|row| row.token.id).filter(|id| !applied.contains(id));
    missed.for_each(|id| later.add(kind, id, HELD_RETRY, None));
    Ok(())
}
