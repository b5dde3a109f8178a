//! Carries out transitions: the changes to the jobs' own rows, and the effects on keys, joins, follow-ups and workflows.
//!
//! Nothing here waits for another job's row. Whatever may let another job start leaves a recheck in the same commit,
//! and the resolver acts on that afterwards. So a caller's open transaction does not hold up the jobs that it left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use crate::job::{Identity, JobId, Links};
use crate::model::{
    Effect, Event, JobRow, KeyKind, Ordinal, RecheckKind, Refusal, RunOutcome, State, Transition, Write,
    transition,
};
use crate::store::conn::Conn;
use crate::store::rows::rechecks::Rechecks;
use crate::store::rows::{changes, jobs, keys, results, steps};
use crate::store::rules::{arrival, exclusive, joins, unique, workflows};
use crate::store::sql::values;
use crate::time::DbTime;

/// An event on a row, and what the state machine has made of it.
struct Decision<'a> {
    row: &'a JobRow,
    event: Event<'a>,
    next: Transition,
}

/// Applies one event to each of these rows, which this transaction must hold. It returns each one's refusal, if any.
pub(crate) fn events<'a>(
    conn: &mut Conn<'_>,
    events: impl IntoIterator<Item = (&'a JobRow, Event<'a>)>,
) -> QueryResult<Vec<Option<Refusal>>> {
    let decide = |(row, event)| Decision { row, event, next: transition(row, event) };
    let mut decisions: Vec<_> = events.into_iter().map(decide).collect();
    // This effect can refuse its transition, so it comes before anything is written.
    for Decision { row, next, .. } in &mut decisions {
        if next.effects.contains(&Effect::RetakeUniqueKey)
            && let Some(holder) = unique::retake(conn, row)?
        {
            *next = Transition { refusal: Some(Refusal::UniqueKeyTaken(holder)), ..Transition::default() };
        }
    }
    let kept = decisions.iter().filter(|it| !it.next.deletes_row);
    changes::write(conn, kept.map(|it| (it.row.token, &it.next.change)))?;
    let deleted = decisions.iter().filter(|it| it.next.deletes_row).map(|it| it.row.token);
    changes::delete(conn, &Vec::from_iter(deleted))?;

    // The effects run in the order in which `Effect` lists them.
    let mut effects = BTreeMap::<Effect, Vec<&Decision<'_>>>::new();
    for decision in &decisions {
        decision.next.effects.iter().for_each(|&effect| effects.entry(effect).or_default().push(decision));
    }
    let mut rechecks = Rechecks::default();
    effects
        .into_iter()
        .try_for_each(|(effect, decisions)| carry_out(conn, effect, &decisions, &mut rechecks))?;
    rechecks.save(conn)?;
    Ok(decisions.into_iter().map(|decision| decision.next.refusal).collect())
}

/// Applies the same event to all of these rows, and returns those that it fitted.
pub(crate) fn to_all<'a>(
    conn: &mut Conn<'_>,
    rows: &'a [JobRow],
    event: Event<'a>,
) -> QueryResult<Vec<&'a JobRow>> {
    let refusals = events(conn, rows.iter().map(|row| (row, event)))?;
    Ok(rows.iter().zip(refusals).filter_map(|(row, refusal)| refusal.is_none().then_some(row)).collect())
}

/// Applies an event to one row, and says whether it fitted.
pub(crate) fn to_one(conn: &mut Conn<'_>, row: &JobRow, event: Event<'_>) -> QueryResult<bool> {
    Ok(events(conn, [(row, event)])?[0].is_none())
}

fn carry_out(
    conn: &mut Conn<'_>,
    effect: Effect,
    decisions: &[&Decision<'_>],
    later: &mut Rechecks,
) -> QueryResult<()> {
    let (ids, rows): (Vec<_>, Vec<_>) = decisions.iter().map(|it| (it.row.token.id, it.row)).unzip();
    let (rows, now) = (rows.as_slice(), rows[0].now);
    let endings = decisions.iter().filter_map(|it| Some((it.row, it.next.ending.as_ref()?)));
    let mut writes = decisions.iter().filter_map(|it| match it.event {
        Event::Write(write) => Some((it.row.token.id, write)),
        _ => None,
    });
    let mut keyed = rows.iter().filter_map(|row| Some((row.token.id, row.exclusive_key()?)));
    let mut recheck = |kind| ids.iter().for_each(|id| later.now(kind, id));
    match effect {
        Effect::RetakeUniqueKey => {}
        Effect::GiveUpUniqueKey => unique::give_up(conn, rows)?,
        Effect::RestoreKey => keyed.try_for_each(|(id, key)| {
            conn.execute(conn.sql("UPDATE {jobs} SET exclusive_key = ? WHERE id = ?", values![key, id]))
                .map(drop)
        })?,
        // Recheck every key that was not passed on. A concurrent enqueue's recheck may run before this commit and find
        // the key held. Without a second recheck, that job would never start.
        Effect::PassKeyOn => {
            let freed: BTreeSet<_> = keyed.map(|(_, key)| key).collect();
            let granted = exclusive::pass_on(conn, &freed)?.granted;
            freed.into_iter().filter(|key| !granted.contains(*key)).for_each(|key| later.key(key));
        }
        Effect::RecheckKey => keyed.for_each(|(_, key)| later.key(key)),
        Effect::CheckMembers => recheck(RecheckKind::Unmarked),
        // Deleting the member rows here would lock them, and hold up the members' own ends.
        Effect::ForgetMembers => recheck(RecheckKind::MemberGone),
        Effect::AcceptLosses => ids.iter().try_for_each(|&join| joins::accept_losses(conn, join))?,
        Effect::NotifyJoins(fate) => joins::notify(conn, &ids, fate, later)?,
        Effect::RememberLoss => {
            let losses = ids.iter().map(|&id| values![id]);
            conn.insert_rows("{losses} (job_id, lost_at)", "(?, {now})", losses, " {unless_taken}")?;
        }
        Effect::DropKeys { business_key, memberships } => {
            let optional =
                [business_key.then_some(KeyKind::Business), memberships.then_some(KeyKind::Member)];
            let kinds =
                [KeyKind::Unique, KeyKind::Predecessor].into_iter().chain(optional.into_iter().flatten());
            keys::delete(conn, &ids, kinds)?;
        }
        Effect::EnqueueFollowUp => {
            let follow_up =
                |row: &&JobRow| Some(row.links.as_ref()?.follow_up.as_deref()?.following(row.token.id));
            arrival::insert(conn, &rows.iter().filter_map(follow_up).collect::<Vec<_>>())?;
            conn.wake_hints.has_released = true;
        }
        Effect::SaveCheckpoint => {
            let checkpoints: Vec<_> =
                writes.filter_map(|(id, write)| Some((id, write.checkpoint()?))).collect();
            workflows::save_checkpoints(conn, &checkpoints, now, later)?;
        }
        Effect::SetLeeway(leeway) => rows.iter().try_for_each(|row| set_leeway(conn, row, leeway))?,
        Effect::ReplacePayload => writes.try_for_each(|(id, write)| replace_payload(conn, id, write))?,
        Effect::Rewind(from) => workflows::rewind(conn, rows, from, later)?,
        Effect::ReopenSteps => rows.iter().try_for_each(|row| workflows::reopen_steps(conn, row))?,
        Effect::DropHistory => steps::delete_from(conn, &ids, Ordinal::default())?,
        Effect::RecheckMail => recheck(RecheckKind::Mail),
        Effect::KeepResult => {
            results::insert(conn, &Vec::from_iter(endings.map(|(row, ending)| (row.token.id, ending))), now)?;
            conn.wake_hints.has_results = true;
        }
        Effect::DropResult => results::delete(conn, &ids, DbTime::NEVER)?,
        Effect::TellParent => {
            let ends = endings
                .filter_map(|(row, ending)| Some((row.links.as_ref()?.workflow?, row.token.id, ending)));
            workflows::tell_parents(conn, &Vec::from_iter(ends), later)?;
        }
        Effect::CopyDeadFiring(attempts) => {
            writes.try_for_each(|(id, write)| copy_dead_firing(conn, id, write, attempts))?
        }
        Effect::NoteDeadFiring => writes.try_for_each(|(id, write)| note_dead_firing(conn, id, write))?,
        Effect::ClearErrors => {
            let clear = "UPDATE {jobs} {by_key} SET cause = NULL, errors = NULL WHERE ";
            conn.execute_on(&Vec::from_iter(rows.iter().map(|row| row.token)), |conn| conn.sql(clear, []))?;
        }
        Effect::Wake => conn.wake_hints.has_released = true,
        Effect::WakeResolver => conn.wake_hints.has_rechecks = true,
        Effect::Notify => conn.wake_hints.has_notices = true,
    }
    Ok(())
}

fn set_leeway(conn: &mut Conn<'_>, row: &JobRow, leeway: Option<Duration>) -> QueryResult<()> {
    jobs::set_links(conn, row.token.id, &Links { leeway, ..*row.links.clone().unwrap_or_default() })
}

fn replace_payload(conn: &mut Conn<'_>, id: JobId, write: &Write) -> QueryResult<()> {
    let Some(RunOutcome::Afresh(payload)) = write.outcome() else { return Ok(()) };
    conn.execute(conn.sql("UPDATE {jobs} SET payload = ? WHERE id = ?", values![&**payload, id])).map(drop)
}

/// The timer's metadata for the dead letter `job`, which stands for the firing that this write ends.
fn firings_metadata(conn: &mut Conn<'_>, timer: JobId, write: &Write, job: JobId) -> QueryResult<String> {
    let Write::End(_, plan) = write else { unreachable!("only the end of a lock makes a dead firing") };
    let scheduled_at = plan.as_ref().and_then(|plan| plan.firing).map(|firing| firing.scheduled_at);
    let select = conn.sql("SELECT metadata FROM {jobs} WHERE id = ?", values![timer]);
    let metadata = conn.row(select, |row| Ok(row.optional_text(0)))?;
    Ok(Identity { job, origin: timer, scheduled_at }.add_to(metadata.as_deref()))
}

fn note_dead_firing(conn: &mut Conn<'_>, timer: JobId, write: &Write) -> QueryResult<()> {
    let metadata = firings_metadata(conn, timer, write, timer)?;
    conn.execute(conn.sql("UPDATE {jobs} SET metadata = ? WHERE id = ?", values![metadata.as_str(), timer]))
        .map(drop)
}

/// The copy keeps the scheduler's queue, because the job pool may not read these tables.
fn copy_dead_firing(conn: &mut Conn<'_>, timer: JobId, write: &Write, attempts: u32) -> QueryResult<()> {
    let id = JobId::generate();
    let metadata = firings_metadata(conn, timer, write, id)?;
    let copy = "INSERT INTO {jobs} (id, state, queue, job_type, priority, due_at, attempts, retry, metadata, payload, cause, errors)
        SELECT ?, ?, queue, job_type, 0, {now}, ?, retry, ?, payload, cause, errors FROM {jobs} timer WHERE timer.id = ?";
    conn.execute(conn.sql(copy, values![id, State::Dead, attempts, metadata.as_str(), timer])).map(drop)
}
