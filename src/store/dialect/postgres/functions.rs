//! Calls of the functions in PostgreSQL's migration, which are its hot statements.

use diesel::QueryResult;

use super::codec::{Address, Value, ints, sparse_texts, texts};
use super::idle_millis;
use crate::job::{InstanceId, ValidJob};
use crate::store::fault::Fault;
use crate::store::session::{Scope, Session};
use crate::store::sql::{Row, Sql, values};
use crate::store::{
    Claim, ClaimRequest, ClaimedJob, Kind, Offer, Slice, State, Survey, SurveyRequest, Taken, Ticket,
    acquire, insert, links,
};

/// It follows the columns that every database returns for a claimed job.
const ADDRESS_COLUMN: usize = 13;

pub(super) fn insert(session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
    let links = insert::links_as_json(jobs);
    session.execute(push_insert(call(session), jobs, &links)).map(drop)
}

pub(super) fn survey(session: &mut Session<'_>, request: &SurveyRequest) -> QueryResult<Survey> {
    let sql = call(session).push(
        "{survey}(?, ?, ?, ?)",
        values![
            State::from(request.kind),
            texts(&request.job_types, |job_type| Some(job_type.as_str())),
            Value::Bool(request.take_expired),
            request.depth,
        ],
    );
    let (mut now, mut heads) = (None, Vec::new());
    session.rows(sql, |row| {
        match now {
            None => now = Some(row.time(0)?),
            Some(_) => heads.extend(acquire::read_head(row, acquire::read_lane(row, 2)?, 5)?),
        }
        Ok(())
    })?;
    Ok(Survey { now: now.ok_or(diesel::result::Error::NotFound)?, heads })
}

pub(super) fn claim(session: &mut Session<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let sql =
        push_claim(call(session).push("{claim}(?, ", values![request.most]), request, session.scope.instance);
    Ok(Claim { jobs: session.rows(sql, read_claimed)?, ..Claim::default() })
}

pub(super) fn insert_and_claim(
    session: &mut Session<'_>,
    jobs: &[ValidJob],
    request: &ClaimRequest,
) -> QueryResult<Claim> {
    let links = insert::links_as_json(jobs);
    // The claim takes the insert's count, and so comes after it.
    let select = session.sql("SELECT claimed.* FROM ", []).reusable(session.scope.has_sessions);
    let sql = push_insert(select, jobs, &links).push(" inserted, {claim}(inserted, ", []);
    let sql = push_claim(sql, request, session.scope.instance).push(" claimed", []);
    Ok(Claim { jobs: session.rows(sql, read_claimed)?, ..Claim::default() })
}

pub(super) fn finish_plain(session: &mut Session<'_>, ticket: Ticket) -> QueryResult<bool> {
    let Scope { instance, lock_time, .. } = *session.scope;
    let sql = call(session).push(
        "{finish_one}(?, ?, ?, ?)",
        values![instance, ticket.id, ticket.version, idle_millis(lock_time)],
    );
    session.row(sql, |row| Ok(row.int(0)? != 0))
}

pub(super) fn finish_quickly(
    session: &mut Session<'_>,
    tickets: &[Ticket],
    offer: &Offer,
    taken: &mut Taken,
) -> QueryResult<Vec<usize>> {
    let sql = call(session).push(
        "{finish}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            session.scope.instance,
            Value::Addresses(tickets.iter().map(|ticket| Address(ticket.address)).collect()),
            Value::Ids(tickets.iter().map(|ticket| ticket.id.0).collect()),
            ints(tickets, |ticket| ticket.version),
            Value::Bool(tickets.iter().all(|ticket| ticket.seems_plain)),
            offer.most,
            offer.lock_time,
            offer.inline_bytes,
            texts(&offer.job_types, |job_type| Some(job_type.as_str())),
            texts(offer.queues.as_deref().unwrap_or_default(), |queue| Some(queue.as_str())),
        ],
    );
    let (mut missed, mut has_nudged) = (Vec::new(), false);
    let result = session.rows(sql, |row| {
        match row.int(0)? {
            -1 => has_nudged = true,
            0 => taken.add(acquire::read_lane(row, ADDRESS_COLUMN + 1)?, read_claimed(row)?),
            place => missed.push(place as usize - 1),
        }
        Ok(())
    });
    session.aftermath.has_nudged |= has_nudged;
    match result {
        Err(error) if Fault::of(&error).is_contention() => Ok((0..tickets.len()).collect()),
        result => result.map(|_| missed),
    }
}

/// Only inserts and calls of functions are prepared. Functions pin their own plans, while a plan that was kept from
/// when the table was empty would scan it.
fn call<'s>(session: &Session<'s>) -> Sql<'s> {
    session.sql("SELECT * FROM ", []).reusable(session.scope.has_sessions)
}

fn push_insert<'a>(sql: Sql<'a>, jobs: &'a [ValidJob], links: &'a [Option<String>]) -> Sql<'a> {
    let due = |job: &ValidJob| insert::due_time(job.due);
    sql.push(
        "{insert_jobs}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            Value::Ids(jobs.iter().map(|job| job.id.0).collect()),
            texts(jobs, |job| Some(&job.payload)),
            ints(jobs, |job| State::of(job) as i64).once_if_alike(),
            texts(jobs, |job| Some(job.queue.as_str())).once_if_alike(),
            texts(jobs, |job| Some(job.job_type.as_str())).once_if_alike(),
            ints(jobs, |job| job.priority.into()).once_if_alike(),
            ints(jobs, |job| due(job).micros).once_if_alike(),
            ints(jobs, |job| due(job).from_now.into()).once_if_alike(),
            ints(jobs, links::first_flags).once_if_alike(),
            sparse_texts(jobs, |job| job.retry.as_deref()),
            sparse_texts(jobs, |job| job.series.as_deref()),
            sparse_texts(jobs, insert::exclusive_key),
            sparse_texts(links, Option::as_deref),
            sparse_texts(jobs, |job| job.metadata.as_deref()),
        ],
    )
}

/// Appends the arguments of `claim` after its first.
fn push_claim<'a>(sql: Sql<'a>, request: &'a ClaimRequest, claimant: InstanceId) -> Sql<'a> {
    let slices: &[Slice] = &request.slices;
    sql.push(
        "?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            State::from(request.kind),
            claimant,
            request.lock_time,
            request.expired_by,
            request.spared_owner(claimant),
            Value::Bool(request.kind != Kind::Async),
            Value::Bool(slices.iter().any(|slice| slice.lane.has_port)),
            request.inline_bytes,
            texts(slices, |slice| Some(slice.lane.queue.as_str())),
            texts(slices, |slice| Some(slice.lane.job_type.as_str())),
            ints(slices, |slice| slice.lane.priority.into()),
            ints(slices, |slice| slice.from.due_at.0),
            ints(slices, |slice| slice.from.seq),
            ints(slices, |slice| slice.limit as i64),
            ints(slices, |slice| slice.may_skip.into()),
        ],
    )
}

fn read_claimed(row: &dyn Row) -> QueryResult<ClaimedJob> {
    let job = acquire::read_claimed(row)?;
    let ticket = Ticket { version: job.ticket.version + 1, address: row.int(ADDRESS_COLUMN)?, ..job.ticket };
    Ok(ClaimedJob { ticket, ..job })
}
