//! An owner's writes to its jobs. Each is fenced by id, version and owner, so a stale owner changes nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use diesel::QueryResult;
use diesel::result::Error::RollbackTransaction;

use super::acquire::read_ticket;
use super::changes::{self, Change};
use super::fault::Fault;
use super::links::{self, Ending, Linked};
use super::nudges::Nudges;
use super::session::Session;
use super::sql::{Sql, values};
use super::{
    Access, Caller, Kind, Offer, State, Store, Taken, Ticket, Unlock, Verdict, Write, Written, timers, unique,
};
use crate::error::Result;
use crate::job::{Due, QueueName};

impl Store {
    /// Makes an owner's writes. Where the database can, it takes up the offer for the next jobs of their keys.
    pub fn write(&self, writes: Vec<(Ticket, Write)>, offer: Offer) -> Result<Written> {
        self.connections.call(Caller::Engine, Access::Write, self.connections.timeout, move |session| {
            Ok(write(session, &writes, &offer)?)
        })
    }

    /// As [`Store::write`], but it gives up on a silent connection while there is time to try another.
    pub fn renew(&self, writes: Vec<(Ticket, Write)>) -> Result<Vec<Verdict>> {
        self.call_urgently(move |session| Ok(write(session, &writes, &Offer::default())?.verdicts))
    }

    /// For each of these jobs, whether it has been cancelled under this instance's lock.
    pub fn cancelled(&self, tickets: Vec<Ticket>) -> Result<Vec<bool>> {
        self.call(Caller::Engine, Access::Read, move |session| {
            let owned = still_owned(session, &tickets, "")?;
            Ok(tickets
                .iter()
                .map(|ticket| owned.get(ticket).is_some_and(links::Linked::is_cancelled))
                .collect())
        })
    }

    pub fn payload(&self, ticket: Ticket) -> Result<Option<String>> {
        self.call(Caller::Client, Access::Read, move |session| payload(session, ticket))
    }

    pub fn locked_here(&self, kind: Kind) -> Result<Vec<(QueueName, Ticket, Write)>> {
        self.call(Caller::Engine, Access::Read, move |session| locked_here(session, kind))
    }
}

/// Makes a group of writes, and never waits for a row that someone else holds.
pub(super) fn write(
    session: &mut Session<'_>,
    writes: &[(Ticket, Write)],
    offer: &Offer,
) -> QueryResult<Written> {
    let (finished, mut left): (Vec<_>, Vec<_>) = (0..writes.len())
        .partition(|&at| matches!(writes[at].1, Write::Finish) && !session.scope.keeps_history);
    let mut taken = Taken::default();
    if !finished.is_empty() {
        let tickets: Vec<_> = finished.iter().map(|&at| writes[at].0).collect();
        let missed = session.dialect.finish_quickly(session, &tickets, offer, &mut taken)?;
        left.extend(missed.into_iter().map(|at| finished[at]));
    }
    let mut verdicts = vec![Verdict::Written; writes.len()];
    if !left.is_empty() {
        match session.retrying(|session| write_carefully(session, writes, &left, &mut verdicts)) {
            // The caller must hear of the jobs that it now holds. The failure will show again.
            Err(_) if !taken.jobs.is_empty() => left.iter().for_each(|&at| verdicts[at] = Verdict::Busy),
            result => result?,
        }
    }
    Ok(Written { verdicts, aftermath: session.aftermath, taken })
}

/// Makes the writes at these places in one transaction.
fn write_carefully(
    session: &mut Session<'_>,
    writes: &[(Ticket, Write)],
    places: &[usize],
    verdicts: &mut [Verdict],
) -> QueryResult<()> {
    let tickets_at = |places: &[usize]| places.iter().map(|&at| writes[at].0).collect::<Vec<_>>();
    let result = session.transaction(|session| {
        let mut held = still_owned(session, &tickets_at(places), " {skip_locked}")?;
        let ending =
            places.iter().filter(|&&at| !matches!(writes[at].1, Write::Renew(_) | Write::Start { .. }));
        let stuck = unique::held_by_others(session, ending.filter_map(|&at| held.get(&writes[at].0)))?;
        held.0.retain(|row| !stuck.contains(&row.ticket.id));
        let (granted, refused): (Vec<usize>, Vec<usize>) = places.iter().partition(|&&at| {
            let is_refused = |row: &Linked| row.is_cancelled() && matches!(writes[at].1, Write::Start { .. });
            held.get(&writes[at].0).is_some_and(|row| !is_refused(row))
        });
        let busy = still_owned(session, &tickets_at(&refused), "")?;
        granted.iter().for_each(|&at| verdicts[at] = Verdict::Written);
        for at in refused {
            verdicts[at] = if busy.get(&writes[at].0).is_some() && held.get(&writes[at].0).is_none() {
                Verdict::Busy
            } else {
                Verdict::Lost
            };
        }
        apply(session, granted.iter().filter_map(|&at| Some((held.get(&writes[at].0)?, &writes[at].1))))
    });
    // A lock on an index entry alone does not show until the write waits for it. Halving finds whose it is.
    match (result, places) {
        (Err(error), [only]) if Fault::of(&error) == Fault::LockTimeout => verdicts[*only] = Verdict::Busy,
        (Err(error), _) if Fault::of(&error) == Fault::LockTimeout => {
            places
                .chunks(places.len().div_ceil(2))
                .try_for_each(|half| write_carefully(session, writes, half, verdicts))?;
        }
        (result, _) => result?,
    }
    Ok(())
}

/// Rows that this instance owns, in the order of their ids.
pub(super) struct Owned(Vec<Linked>);

impl Owned {
    pub fn get(&self, ticket: &Ticket) -> Option<&Linked> {
        let place = self
            .0
            .binary_search_by_key(&(ticket.id, ticket.version), |row| (row.ticket.id, row.ticket.version));
        place.ok().map(|place| &self.0[place])
    }
}

/// The fence. With a locking clause, what it returns stays true until the transaction ends.
pub(super) fn still_owned(
    session: &mut Session<'_>,
    tickets: &[Ticket],
    locking: &str,
) -> QueryResult<Owned> {
    let mut owned = Vec::with_capacity(tickets.len());
    for chunk in tickets.chunks(session.dialect.keys_per_statement()) {
        let select = session
            .sql(Linked::COLUMNS, [])
            .push(" FROM {jobs} {by_key} WHERE owner = ? AND ", values![session.scope.instance]);
        owned.extend(session.rows(session.dialect.push_keys(select, chunk).push(locking, []), Linked::read)?);
    }
    owned.sort_unstable_by_key(|row| row.ticket.id);
    Ok(Owned(owned))
}

/// Makes writes whose rows are fenced and held, with one statement for all that are alike.
fn apply<'a>(
    session: &mut Session<'_>,
    writes: impl Iterator<Item = (&'a Linked, &'a Write)>,
) -> QueryResult<()> {
    let (mut finished, mut cancelled, mut dead) = (Vec::new(), Vec::new(), Vec::new());
    let (mut unlocked, mut fired, mut nudges) = (Vec::new(), Vec::new(), Nudges::default());
    let mut renewed = BTreeMap::<Duration, Vec<_>>::new();
    let mut started = BTreeMap::<u32, Vec<_>>::new();
    for (row, write) in writes {
        match write {
            Write::Renew(lock_time) => renewed.entry(*lock_time).or_default().push(row.ticket),
            Write::Start { crashes } => started.entry(*crashes).or_default().push(row.ticket),
            _ if row.is_cancelled() => cancelled.push(row),
            Write::Finish => finished.push(row),
            Write::Fired(firing) => fired.push((row, &**firing)),
            Write::Unlock(unlock) => {
                let is_strict = row.links.as_ref().is_some_and(|links| links.is_strict);
                // A suspect that is only put off for a moment keeps its place too.
                let stepping_aside =
                    row.exclusive_key().zip(unlock.again_in()).filter(|_| !is_strict && unlock.crashes == 0);
                stepping_aside.into_iter().for_each(|(key, delay)| nudges.step_aside(key, Due::After(delay)));
                dead.extend(unlock.is_dead().then_some(row));
                let change = Change::new(&row.ticket, unlock);
                unlocked.push(if stepping_aside.is_some() {
                    change.in_state(State::Waiting)
                } else {
                    change
                });
            }
        }
    }
    for (lock_time, tickets) in renewed {
        let renew = "UPDATE {jobs} {by_key} SET locked_until = {now} + ? WHERE ";
        session.execute_on(&tickets, |session| session.sql(renew, values![lock_time]))?;
    }
    for (crashes, tickets) in started {
        let start = "UPDATE {jobs} {by_key} SET crashes = ? WHERE ";
        session.execute_on(&tickets, |session| session.sql(start, values![crashes]))?;
    }
    timers::advance(session, &fired)?;
    changes::unlock(session, &unlocked)?;
    for (rows, ending) in [(finished, Ending::Finished), (cancelled, Ending::Cancelled), (dead, Ending::Dead)]
    {
        links::end(session, &rows, ending)?;
    }
    nudges.leave(session)
}

/// Ends a job's lock as the last statements of its handler's transaction. False if the lock is lost or the job is cancelled.
pub(super) fn finish_in_transaction(
    session: &mut Session<'_>,
    (ticket, write): (Ticket, Write),
) -> QueryResult<bool> {
    if !matches!(write, Write::Finish) || session.scope.keeps_history {
        session.before_commit()?;
    } else if session.dialect.finish_plain(session, ticket)? {
        return Ok(true);
    }
    session.dialect.plan_pins().map(|pins| session.run_script(pins)).transpose()?;
    match still_owned(session, &[ticket], " {for_update}")?.get(&ticket).filter(|row| !row.is_cancelled()) {
        Some(row) => apply(session, [(row, &write)].into_iter()).map(|()| true),
        None => Ok(false),
    }
}

pub(super) fn delete_plain(session: &mut Session<'_>, ticket: Ticket) -> QueryResult<bool> {
    Ok(session.execute_on(&[ticket], |session| {
        plain_jobs(session, "", ticket.version).push("id = ? AND ", values![ticket.id])
    })? == 1)
}

/// Deletes the jobs that seem plain without a look at them, and returns the places of the others. If even one of them
/// proves to be lost, held or tied, it deletes none.
pub(super) fn finish_unseen(
    session: &mut Session<'_>,
    tickets: &[Ticket],
    no_wait: &str,
) -> QueryResult<Vec<usize>> {
    let mut plain: Vec<_> = tickets.iter().copied().filter(|ticket| ticket.seems_plain).collect();
    plain.sort_by_key(|ticket| ticket.version);
    let delete_all = |session: &mut Session<'_>| {
        plain.chunk_by(|a, b| a.version == b.version).try_for_each(|alike| {
            let deleted =
                session.execute_on(alike, |session| plain_jobs(session, no_wait, alike[0].version))?;
            if deleted == alike.len() { Ok(()) } else { Err(RollbackTransaction) }
        })
    };
    let are_gone = !plain.is_empty()
        && match session.transaction(delete_all) {
            Err(error) if error == RollbackTransaction || Fault::of(&error).is_contention() => false,
            result => result.map(|()| true)?,
        };
    Ok((0..tickets.len()).filter(|&at| !(are_gone && tickets[at].seems_plain)).collect())
}

/// A fenced `DELETE`, up to where the rows are named.
fn plain_jobs<'s>(session: &Session<'s>, before: &str, version: i64) -> Sql<'s> {
    let delete = session.sql(before, []).push(&session.dialect.delete_from("{jobs}", "{by_key}"), []);
    delete.push(
        " WHERE version = ? AND owner = ? AND flags = 0 AND exclusive_key IS NULL AND ",
        values![version, session.scope.instance],
    )
}

/// The payload that a claim left behind, or `None` if the lock is lost.
pub(super) fn payload(session: &mut Session<'_>, ticket: Ticket) -> QueryResult<Option<String>> {
    let sql = session.sql(
        "SELECT payload FROM {jobs} WHERE id = ? AND version = ? AND owner = ?",
        values![ticket.id, ticket.version, session.scope.instance],
    );
    session.optional_row(sql, |row| Ok(row.text(0)))
}

/// Every job of a kind that carries this instance's id, with the write that would free it unchanged.
pub(super) fn locked_here(
    session: &mut Session<'_>,
    kind: Kind,
) -> QueryResult<Vec<(QueueName, Ticket, Write)>> {
    let sql = session.sql(
        "SELECT id, seq, version, attempts, crashes, queue FROM {jobs} WHERE state = ? AND owner = ?",
        values![State::from(kind), session.scope.instance],
    );
    session.rows(sql, |row| {
        let unlock = Unlock { next: None, attempts: row.count(3)?, crashes: row.count(4)?, failure: None };
        Ok((QueueName::stored(row.text(5)), read_ticket(row, 0)?, Write::Unlock(unlock.into())))
    })
}
