//! Acts on nudges: hands free exclusive keys to their next jobs, and starts or fails joins.
//!
//! Only this gives a job a key, and one instance at a time runs it, so no key is given twice. It reads a key's state
//! after it has seen the nudge, so no hand-over is missed. It never waits for a job's row.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use super::links::{self, Ending, IDS_PER_STATEMENT, KeyKind, Linked, NudgeKind, Nudges};
use super::owned::{self, Change};
use super::session::Session;
use super::sql::{list, values};
use super::{Access, Caller, State, Store, Ticket, Unlock, acquire, insert};
use crate::error::Result;
use crate::job::{Due, Failure, JobId};
use crate::time::DbTime;

const NUDGES_PER_ROUND: usize = 5000;
/// How long to leave a row, or the gatekeeper's place, that another transaction holds.
const HELD_RETRY: Duration = Duration::from_millis(20);
const PRUNED_PER_ROUND: usize = 5000;

/// What one round did.
#[derive(Default)]
pub(crate) struct Round {
    pub has_released_jobs: bool,
    /// `None` if no nudge is left.
    pub again_in: Option<Duration>,
}

impl Store {
    /// Acts on the nudges that are due. When there are none, that takes one read.
    pub fn keep_gate(&self) -> Result<Round> {
        let again_in = self.call(Caller::Engine, Access::Read, |session| {
            let sql = session.sql("SELECT due_at, {now} FROM {nudges} ORDER BY due_at LIMIT 1", []);
            session.optional_row(sql, |row| Ok(row.time(0)?.since(row.time(1)?)))
        })?;
        match again_in {
            Some(Duration::ZERO) => {
                self.call(Caller::Engine, Access::Write, |session| session.transaction(round))
            }
            _ => Ok(Round { has_released_jobs: false, again_in }),
        }
    }

    /// Deletes some of the history that is older than `keep`, and says whether more is left.
    pub fn prune_history(&self, keep: Duration) -> Result<bool> {
        self.call(Caller::Engine, Access::Write, move |session| {
            let sql = session.sql(
                "SELECT id, seq, version FROM {jobs} {by_lane} WHERE state IN (?, ?) AND due_at < {now} - ? LIMIT ?",
                values![State::Finished, State::Cancelled, keep, PRUNED_PER_ROUND],
            );
            let old = session.rows(sql, |row| acquire::read_ticket(row, 0))?;
            session.transaction(|session| {
                let held = hold(session, &old, "state IN (8, 9)")?;
                links::end(session, &held.iter().collect::<Vec<_>>(), Ending::Discarded).map(|()| held.len() == PRUNED_PER_ROUND)
            })
        })
    }
}

fn round(session: &mut Session<'_>) -> QueryResult<Round> {
    if session
        .optional_row(session.sql("SELECT id FROM {locks} WHERE id = 1 {skip_locked}", []), |_| Ok(()))?
        .is_none()
    {
        return Ok(Round { has_released_jobs: false, again_in: Some(HELD_RETRY) });
    }
    let sql = session.sql(
        "SELECT seq, kind, name, note FROM {nudges} WHERE due_at <= {now} ORDER BY due_at LIMIT ?",
        values![NUDGES_PER_ROUND],
    );
    let nudges =
        session.rows(sql, |row| Ok((row.int(0)?, row.int(1)?, row.text(2), row.optional_text(3))))?;
    let (mut keys, mut joins) = (BTreeMap::new(), BTreeMap::<_, (bool, Option<&str>)>::new());
    for (seq, kind, name, note) in &nudges {
        if *kind == NudgeKind::Key as i64 {
            keys.insert(name.as_str(), *seq);
        } else {
            let (is_new, failure) = joins.entry(name.as_str()).or_default();
            (*is_new, *failure) =
                (*is_new || *kind == NudgeKind::NewJoin as i64, failure.or(note.as_deref()));
        }
    }
    let mut later = Nudges::new();
    let mut has_released_jobs = hand_over(session, &keys.into_values().collect::<Vec<_>>(), &mut later)?;
    for (join, (is_new, failure)) in joins {
        has_released_jobs |= settle_join(session, join, is_new, failure, &mut later)?;
    }
    for chunk in nudges.chunks(session.dialect.keys_per_statement()) {
        let seqs = list(chunk.iter().map(|(seq, ..)| *seq));
        session.execute(
            session
                .sql("{delete_nudges} WHERE kind >= 0 AND seq IN (", [])
                .push_varying(&format!("{seqs})"), []),
        )?;
    }
    links::nudge(session, &later)?;
    Ok(Round { has_released_jobs, again_in: Some(Duration::ZERO) })
}

/// A key is held by its job that is ready, running, or kept in line by strict order.
fn hand_over(session: &mut Session<'_>, nudges: &[i64], later: &mut Nudges) -> QueryResult<bool> {
    let mut next = Vec::new();
    for chunk in nudges.chunks(session.dialect.keys_per_statement()) {
        let sql = session.sql(
            "SELECT (SELECT w.{key} FROM {jobs} w {by_turn} WHERE w.exclusive_key = n.name AND w.state = 2 AND w.due_at <= {now}
                     ORDER BY w.priority DESC, w.seq LIMIT 1), n.name
             FROM {nudges} n
             WHERE (SELECT h.state FROM {jobs} h {by_turn} WHERE h.exclusive_key = n.name AND h.state < 2 LIMIT 1) IS NULL
               AND (SELECT h.state FROM {jobs} h {by_turn} WHERE h.exclusive_key = n.name AND h.state = 4 LIMIT 1) IS NULL
               AND n.seq IN (",
            [],
        );
        let dialect = session.dialect;
        let found = session
            .rows(sql.push_varying(&format!("{})", list(chunk.iter().copied())), []), |row| {
                Ok((dialect.read_key(row, 0)?, row.text(1)))
            })?;
        next.extend(found.into_iter().filter_map(|(ticket, key)| Some((ticket?, key))));
    }
    let held = hold(
        session,
        &next.iter().map(|(ticket, _)| *ticket).collect::<Vec<_>>(),
        "state = 2 AND due_at <= {now}",
    )?;
    let served: BTreeSet<_> = held.iter().filter_map(Linked::exclusive_key).collect();
    later.extend(
        next.iter()
            .filter(|(_, key)| !served.contains(key.as_str()))
            .map(|(_, key)| links::key_nudge(key, Due::After(HELD_RETRY))),
    );
    let tickets: Vec<_> = held.iter().map(|row| row.ticket).collect();
    let release = "UPDATE {jobs} {by_key} SET state = 0, version = version + 1 WHERE ";
    Ok(session.execute_on(&tickets, |session| session.sql(release, []))? > 0)
}

/// Locks those of the rows that are free to lock and still meet the condition.
fn hold(session: &mut Session<'_>, tickets: &[Ticket], condition: &str) -> QueryResult<Vec<Linked>> {
    let mut held = Vec::new();
    for chunk in tickets.chunks(session.dialect.keys_per_statement()) {
        let sql = session
            .sql(Linked::COLUMNS, [])
            .push(" FROM {jobs} {by_key} WHERE ", [])
            .push(condition, [])
            .push(" AND ", []);
        held.extend(
            session.rows(session.dialect.push_keys(sql, chunk).push(" {skip_locked}", []), Linked::read)?,
        );
    }
    Ok(held)
}

/// Whether the join has left its waiting.
fn settle_join(
    session: &mut Session<'_>,
    name: &str,
    is_new: bool,
    failure: Option<&str>,
    later: &mut Nudges,
) -> QueryResult<bool> {
    let Ok(id) = name.parse::<JobId>() else { return Ok(false) };
    let sql = session.sql(
        "SELECT id, seq, version, due_at, attempts FROM {jobs} WHERE id = ? AND state = ?",
        values![id, State::Joining],
    );
    let Some((ticket, due_at, attempts)) =
        session.optional_row(sql, |row| Ok((acquire::read_ticket(row, 0)?, row.time(3)?, row.count(4)?)))?
    else {
        return Ok(false);
    };
    let mut failure = failure.map(String::from);
    let mut try_again = |failure: Option<String>| {
        later.insert((NudgeKind::NewJoin, name.to_owned(), insert::due_time(Due::After(HELD_RETRY)), failure))
    };
    if is_new && failure.is_none() {
        let (dead, are_all_marked) = mark_members(session, name)?;
        failure = dead.map(|member| format!("the job {member} that it waits for is dead or was cancelled"));
        if !are_all_marked {
            try_again(None);
        }
    }
    let sql = session.sql(
        "SELECT 1 FROM {keys} {by_key} WHERE kind = ? AND name = ? LIMIT 1",
        values![KeyKind::Member as i64, name],
    );
    if failure.is_none() && session.optional_row(sql, |_| Ok(()))?.is_some() {
        return Ok(false);
    }
    let Some(join) = hold(session, &[ticket], "state = 7")?.pop() else {
        try_again(failure);
        return Ok(false);
    };
    let unlock = Unlock {
        next: None,
        attempts,
        crashes: 0,
        failure: failure.map(|failure| Failure::new(attempts, &failure)),
    };
    let (now, change) = (acquire::clock(session)?, Change::new(&join.ticket, &unlock));
    let place: (State, DbTime) = match (&unlock.failure, join.exclusive_key()) {
        (Some(_), _) => (State::Dead, now),
        (None, Some(key)) => {
            later.insert(links::key_nudge(key, Due::At(due_at.to_utc())));
            (State::Waiting, due_at)
        }
        (None, None) => (if due_at > now { State::Timer } else { State::Async }, due_at),
    };
    owned::unlock(session, &[change.placed(place)])?;
    if let Some(failure) = &unlock.failure {
        log::error!("the join {id} is a dead letter: {}", failure.message);
        // It never had its key, so it must not seem to hold it.
        session.execute(session.sql("UPDATE {jobs} SET exclusive_key = NULL WHERE id = ?", values![id]))?;
        links::end(session, &[&join], Ending::Dead)?;
    }
    Ok(true)
}

/// Marks a new join's members, so that their ends leave nudges, and forgets those that have finished. It returns a
/// member that is dead or cancelled, if any, and whether every row could be held.
fn mark_members(session: &mut Session<'_>, join: &str) -> QueryResult<(Option<JobId>, bool)> {
    let sql = session.sql(
        "SELECT k.job_id, j.seq, j.version, COALESCE(j.state, 8), j.flags FROM {keys} k LEFT JOIN {jobs} j ON j.id = k.job_id
         WHERE k.kind = ? AND k.name = ?",
        values![KeyKind::Member as i64, join],
    );
    let members = session.rows(sql, |row| Ok((acquire::read_ticket(row, 0)?, row.int(3)?, row.int(4)?)))?;
    if let Some((dead, ..)) =
        members.iter().find(|(_, state, _)| [State::Dead as i64, State::Cancelled as i64].contains(state))
    {
        return Ok((Some(dead.id), true));
    }
    let (gone, left): (Vec<_>, Vec<_>) =
        members.into_iter().partition(|(_, state, _)| *state >= State::Finished as i64);
    for chunk in gone.chunks(IDS_PER_STATEMENT) {
        let sql = session.sql(
            "{delete_keys} WHERE {uncovered} kind = ? AND name = ?",
            values![KeyKind::Member as i64, join],
        );
        session.execute(sql.push_list(" AND slot", chunk.iter().map(|(ticket, ..)| ticket.id.into())))?;
    }
    // Even one that is marked already: it may be ending now, unaware of this join.
    let left: Vec<_> = left.into_iter().map(|(ticket, ..)| ticket).collect();
    let held: Vec<_> =
        hold(session, &left, "state NOT IN (4, 8, 9)")?.into_iter().map(|row| row.ticket).collect();
    session.execute_on(&held, |session| {
        session.sql("UPDATE {jobs} {by_key} SET flags = flags | ? WHERE ", values![links::JOIN_MEMBER])
    })?;
    Ok((None, held.len() == left.len()))
}
