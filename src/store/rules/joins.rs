//! Starts a join when its last member has finished, or makes it a dead letter when one has failed.
//!
//! A join has a row in the keys table for each unfinished member. The resolver marks the members' own rows, so that
//! only those with a join pay for looking it up as they end.

use std::collections::HashSet;
use std::time::Duration;

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::{Event, Fate, KeyKind, RecheckKind, State};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::rechecks::{HELD_RETRY, Recheck, Rechecks};
use crate::store::rows::{jobs, read};
use crate::store::rules::{apply, unique};
use crate::store::sql::{IDS_PER_STATEMENT, Row, values};

/// Marked members stay locked until the round ends, and claims pass over them meanwhile.
const MARKED_PER_ROUND: usize = IDS_PER_STATEMENT;

/// What one round's rechecks say about a join.
#[derive(Default)]
pub(crate) struct News {
    unmarked_from: Option<JobId>,
    failure: Option<String>,
}

impl News {
    pub fn add(&mut self, recheck: &Recheck) {
        if recheck.kind == RecheckKind::Unmarked {
            let from = recheck.note.as_ref().and_then(|id| id.parse().ok()).unwrap_or(JobId::NONE);
            self.unmarked_from = Some(self.unmarked_from.map_or(from, |known| known.min(from)));
        } else if self.failure.is_none() {
            self.failure = recheck.note.clone();
        }
    }
}

/// Leaves a recheck for each join that waits for one of these jobs, which have all met the same fate.
pub(crate) fn notify(
    conn: &mut Conn<'_>,
    ended: &[JobId],
    fate: Fate,
    later: &mut Rechecks,
) -> QueryResult<()> {
    let mut members = Vec::new();
    for chunk in ended.chunks(IDS_PER_STATEMENT) {
        let select = "SELECT name, job_id, kind FROM {keys} {by_job}
            WHERE {uncovered} kind IN ({KeyKind::Member}, {KeyKind::Predecessor})";
        let sql = conn.sql(select, []).push_jobs(chunk).push(" {for_update}", []);
        let read_one =
            |row: &dyn Row| Ok((row.text(0), JobId(row.id(1)?), row.int(2)? == KeyKind::Member as i64));
        for (join, job, is_member) in conn.rows(sql, read_one)? {
            let failure = (is_member && fate == Fate::Dead).then(|| has_died(job));
            let kind = if failure.is_some() { RecheckKind::MemberDead } else { RecheckKind::MemberGone };
            later.add(kind, join, Duration::ZERO, failure);
            members.extend(is_member.then_some(job));
        }
    }
    if fate == Fate::Lost { mark_as_lost(conn, &members) } else { Ok(()) }
}

fn has_died(member: JobId) -> String {
    format!("the job {member} that it waits for is a dead letter")
}

/// The rows outlast their jobs, so that even a join that is suspended now learns of the loss.
fn mark_as_lost(conn: &mut Conn<'_>, members: &[JobId]) -> QueryResult<()> {
    let update =
        "UPDATE {keys} {by_job} SET kind = {KeyKind::LostMember} WHERE {uncovered} kind = {KeyKind::Member}";
    conn.execute_for(members, |conn| conn.sql(update, []))
}

/// Reads without locks, and then deletes by key. On MySQL, one statement would lock the rows of the members that still
/// run, and hold up their ends.
pub(crate) fn accept_losses(conn: &mut Conn<'_>, join: JobId) -> QueryResult<()> {
    let name = join.to_string();
    // A member that was not marked yet has left only its row among the losses.
    let is_among_losses = " AND EXISTS (SELECT 1 FROM {losses} l WHERE l.job_id = slot)";
    for (kind, more) in [(KeyKind::LostMember, ""), (KeyKind::Member, is_among_losses)] {
        let (of_kind, key) = ("{uncovered} name = ? AND kind = ?", || values![name.as_str(), kind as i64]);
        let select = conn.sql("SELECT slot FROM {keys} {by_key} WHERE ", []).push(of_kind, key());
        for slots in conn.rows(select.push(more, []), |row| row.id(0))?.chunks(IDS_PER_STATEMENT) {
            let delete = conn.delete_from("{keys}", "{by_key}").push(of_kind, key());
            conn.execute(delete.push_list(" AND slot", slots.iter().map(|&slot| slot.into())))?;
        }
    }
    Ok(())
}

/// Acts on the news about one join: it starts, dies or goes on waiting.
pub(crate) fn settle(conn: &mut Conn<'_>, id: JobId, news: News, later: &mut Rechecks) -> QueryResult<()> {
    let join = match jobs::by_id(conn, id, Locking::None)? {
        Some(join) if join.state == State::Joining => join,
        Some(join) if !State::ENDED.contains(&join.state) => return Ok(()),
        _ => return forget_members(conn, id, later),
    };
    let (mut failure, has_predecessor) = (news.failure, join.is_linked(|links| links.predecessor.is_some()));
    if let (None, Some(from)) = (&failure, news.unmarked_from) {
        failure = mark(conn, id, KeyKind::Member, from, later)?;
        if has_predecessor {
            mark(conn, id, KeyKind::Predecessor, JobId::NONE, later)?;
        }
    }
    // One statement reads both kinds, so that a member which is being cancelled shows as one or the other.
    let name = id.to_string();
    let last = "SELECT kind, slot FROM {keys} {by_key}
        WHERE name = ? AND kind BETWEEN {KeyKind::Member} AND {KeyKind::LostMember}
        ORDER BY kind DESC, slot DESC LIMIT 1";
    match conn.optional_row(conn.sql(last, values![name.as_str()]), |row| Ok((row.int(0)?, row.id(1)?)))? {
        Some((kind, member)) if kind == KeyKind::LostMember as i64 => {
            failure = Some(format!("the job {member} that it waits for was cancelled or deleted"));
        }
        Some(_) if failure.is_none() => return Ok(()),
        None if failure.is_none() && has_predecessor && members_left(conn, id, 1)? > 0 => return Ok(()),
        _ => {}
    }
    // If the row has changed since it was read, or its death would wait for its unique key, the join is tried again.
    let is_key_held = failure.is_some() && !unique::held_by_others(conn, [&join].into_iter())?.is_empty();
    let held = jobs::by_tokens(conn, &[join.token], Locking::Skip)?.pop();
    let Some(held) = held.filter(|held| held.token.version == join.token.version && !is_key_held) else {
        later.add(RecheckKind::Unmarked, id, HELD_RETRY, None);
        return Ok(());
    };
    if let Some(failure) = &failure {
        log::error!("the join {id} is a dead letter: {failure}");
    }
    apply::to_one(conn, &held, failure.as_deref().map_or(Event::MembersFinished, Event::Doomed)).map(drop)
}

/// Deletes the member rows of a join that has ended. It comes back later for those that others hold.
fn forget_members(conn: &mut Conn<'_>, join: JobId, later: &mut Rechecks) -> QueryResult<()> {
    let (name, of_join) = (join.to_string(), "{uncovered} name = ? AND kind >= {KeyKind::Member}");
    let select =
        conn.sql("SELECT slot FROM {keys} {by_key} WHERE ", []).push(of_join, values![name.as_str()]);
    let free =
        conn.rows(select.push(" LIMIT ? {skip_locked}", values![MARKED_PER_ROUND]), |row| row.id(0))?;
    if !free.is_empty() {
        let delete = conn.delete_from("{keys}", "{by_key}").push(of_join, values![name.as_str()]);
        conn.execute(delete.push_list(" AND slot", free.into_iter().map(Into::into)))?;
    }
    if members_left(conn, join, 1)? > 0 {
        later.add(RecheckKind::MemberGone, join, HELD_RETRY, None);
    }
    Ok(())
}

/// The job whose unique key this one has taken over, unless that has ended.
pub(crate) fn predecessor(conn: &mut Conn<'_>, join: JobId) -> QueryResult<Option<JobId>> {
    let name = join.to_string();
    let select = "SELECT slot FROM {keys} {by_key} WHERE name = ? AND kind = {KeyKind::Predecessor}";
    conn.optional_row(conn.sql(select, values![name.as_str()]), |row| row.id(0).map(JobId))
}

/// How many jobs a join still waits for, up to `most`.
pub(crate) fn members_left(conn: &mut Conn<'_>, join: JobId, most: usize) -> QueryResult<usize> {
    let name = join.to_string();
    let sql = conn.sql(
        "SELECT COUNT(*) FROM
            (SELECT 1 AS one FROM {keys} {by_key} WHERE name = ? AND kind >= ? LIMIT ?) members",
        values![name.as_str(), KeyKind::Member as i64, most],
    );
    conn.row(sql, |row| Ok(row.int(0)? as usize))
}

/// Marks the next jobs that a join waits for, so that their ends leave rechecks, and forgets those that have finished.
/// If a member is dead, it returns the join's error.
fn mark(
    conn: &mut Conn<'_>,
    join: JobId,
    kind: KeyKind,
    from: JobId,
    later: &mut Rechecks,
) -> QueryResult<Option<String>> {
    // A job without a row has finished, unless it is among the losses.
    let name = join.to_string();
    let select = "SELECT k.slot, j.seq, j.lock_version, COALESCE(
            j.state, (SELECT {State::Cancelled} FROM {losses} l WHERE l.job_id = k.slot), {State::Finished})
        FROM (SELECT slot FROM {keys} {by_key} WHERE name = ? AND kind = ? AND slot >= ? ORDER BY slot LIMIT ?) k
        LEFT JOIN {jobs} j ON j.id = k.slot ORDER BY k.slot";
    let sql = conn.sql(select, values![name.as_str(), kind as i64, from, MARKED_PER_ROUND + 1]);
    let mut awaited = conn.rows(sql, |row| Ok((read::token(row, 0)?, read::state(row, 3)?)))?;
    let beyond = awaited.split_off(awaited.len().min(MARKED_PER_ROUND)).pop().map(|(token, _)| token.id);

    let (mut gone, mut lost, mut unfinished, mut failure) = (Vec::new(), Vec::new(), Vec::new(), None);
    for (token, state) in awaited {
        match state {
            State::Dead if kind == KeyKind::Member => failure = Some(has_died(token.id)),
            State::Cancelled if kind == KeyKind::Member => lost.push(token.id),
            State::Finished | State::Dead | State::Cancelled => gone.push(token.id),
            _ => unfinished.push(token),
        }
    }
    let of_join = "{uncovered} name = ? AND kind = ? AND slot BETWEEN ? AND ?";
    let lose = conn.sql("UPDATE {keys} {by_key} SET kind = {KeyKind::LostMember} WHERE ", []);
    for (start, slots) in [(conn.delete_from("{keys}", "{by_key}"), gone), (lose, lost)] {
        // The range spares a plan that leaves the list for last from reading all of the join's rows.
        if let (Some(&first), Some(&last)) = (slots.first(), slots.last()) {
            let sql = start.push(of_join, values![name.as_str(), kind as i64, first, last]);
            conn.execute(sql.push_list(" AND slot", slots.into_iter().map(Into::into)))?;
        }
    }
    if failure.is_some() {
        return Ok(failure);
    }

    // Even a job that is marked already must be locked once. It may be ending now, unaware of this join.
    let held = jobs::by_tokens(conn, &unfinished, Locking::Skip)?;
    let marked: HashSet<_> =
        apply::to_all(conn, &held, Event::Awaited)?.into_iter().map(|row| row.token.id).collect();
    let missed = unfinished.iter().map(|token| token.id).find(|id| !marked.contains(id));
    if let Some(next) = missed.or(beyond) {
        let delay = if missed.is_some() { HELD_RETRY } else { Duration::ZERO };
        later.add(RecheckKind::Unmarked, join, delay, (kind == KeyKind::Member).then(|| next.to_string()));
    }
    Ok(None)
}
