//! Finds and locks jobs, in portable SQL. PostgreSQL's `survey` and `claim` functions take the same steps.

use diesel::QueryResult;

use super::session::Session;
use super::sql::{Row, Sql, values};
use super::{
    Claim, ClaimRequest, ClaimedJob, DbTime, Kind, Lane, Position, State, Survey, SurveyRequest, Ticket,
};
use crate::job::{JobId, JobType, QueueName};

/// Steps backwards from lane to lane in the index, so that its cost does not grow with any lane's length.
pub(super) fn survey(session: &mut Session<'_>, request: &SurveyRequest) -> QueryResult<Survey> {
    let now = clock(session)?;
    let expired_by = if request.take_expired { now } else { DbTime::default() };
    let mut heads = Vec::new();
    let mut found_in_type = 0;
    let mut next = last_lane(session, request.kind, None)?;
    while let Some(lane) = next {
        let is_wanted = request.job_types.contains(&lane.job_type);
        if is_wanted && let Some(head) = head(session, request.kind, &lane, expired_by)? {
            found_in_type += usize::from(head.due_at <= now);
            heads.push((lane.clone(), head));
        }
        let priority = if is_wanted && found_in_type < request.depth { lane.priority } else { i32::MIN };
        next = last_lane(session, request.kind, Some((&lane, priority)))?;
        if next.as_ref().is_some_and(|next| (&next.queue, &next.job_type) != (&lane.queue, &lane.job_type)) {
            found_in_type = 0;
        }
    }
    Ok(Survey { now, heads })
}

pub(super) fn clock(session: &mut Session<'_>) -> QueryResult<DbTime> {
    session.row(session.sql("SELECT {now}", []), |row| row.time(0))
}

/// The last lane, or the last one before a priority of a lane's queue and type.
fn last_lane(
    session: &mut Session<'_>,
    kind: Kind,
    before: Option<(&Lane, i32)>,
) -> QueryResult<Option<Lane>> {
    let mut sql = session.sql(
        "SELECT queue, job_type, priority FROM {jobs} {by_lane} WHERE state = ?",
        values![State::from(kind)],
    );
    if let Some((Lane { queue, job_type, .. }, priority)) = before {
        let below = i64::from(priority) - 1;
        sql =
            session.dialect.push_lanes_up_to(sql.push(" AND ", []), queue.as_str(), job_type.as_str(), below);
    }
    let sql = sql.push(" ORDER BY queue DESC, job_type DESC, priority DESC LIMIT 1", []);
    session.optional_row(sql, |row| read_lane(row, 0))
}

fn head(
    session: &mut Session<'_>,
    kind: Kind,
    lane: &Lane,
    expired_by: DbTime,
) -> QueryResult<Option<Position>> {
    let sql = free_jobs(session.sql("SELECT due_at, seq", []), kind, lane, expired_by)
        .push(" ORDER BY due_at, seq LIMIT 1", []);
    session.optional_row(sql, |row| Ok(Position { due_at: row.time(0)?, seq: row.int(1)? }))
}

fn free_jobs<'a>(select: Sql<'a>, kind: Kind, lane: &'a Lane, expired_by: DbTime) -> Sql<'a> {
    select.push(
        " FROM {jobs} {by_lane} WHERE state = ? AND queue = ? AND job_type = ? AND priority = ? AND locked_until <= ?",
        values![State::from(kind), lane.queue.as_str(), lane.job_type.as_str(), lane.priority, expired_by],
    )
}

/// Reads candidates and locks them on the versions read. It runs in a transaction.
pub(super) fn claim(session: &mut Session<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let mut jobs = candidates(session, request)?;
    jobs.sort_by_key(|job| job.ticket.version);
    let mut locked = 0;
    for same_version in jobs.chunk_by(|a, b| a.ticket.version == b.ticket.version) {
        let tickets: Vec<_> = same_version.iter().map(|job| job.ticket).collect();
        // MySQL assigns from left to right, so `crashes` must come before the column that it reads.
        locked += session.execute_on(&tickets, |session| {
            session.sql(
                "UPDATE {jobs} {by_key}
                 SET crashes = CASE WHEN locked_until > 0 AND crashes = 0 THEN 1 ELSE crashes END,
                     owner = ?, locked_until = {now} + ?, version = version + 1
                 WHERE version = ? AND ",
                values![session.scope.instance, request.lock_time, tickets[0].version],
            )
        })?;
    }
    let conflicts = jobs.len() - locked;
    jobs.iter_mut().for_each(|job| job.ticket.version += 1);
    if conflicts > 0 {
        let tickets: Vec<_> = jobs.iter().map(|job| job.ticket).collect();
        let owned = super::owned::still_owned(session, &tickets, "")?;
        jobs.retain(|job| owned.contains(&job.ticket));
    }
    Ok(Claim { jobs, conflicts })
}

fn candidates(session: &mut Session<'_>, request: &ClaimRequest) -> QueryResult<Vec<ClaimedJob>> {
    let mut jobs = Vec::new();
    for (index, slice) in request.slices.iter().enumerate() {
        let goal = request.most.min(jobs.len() + slice.limit);
        for (range, bounds) in session.dialect.ranges_from(slice.from) {
            if jobs.len() == goal {
                break;
            }
            let select = session.sql(
                "SELECT ?, id, seq, version, due_at, attempts, crashes, locked_until > 0, retry,
                    CASE WHEN octet_length(payload) <= ? THEN payload END",
                values![index, request.inline_bytes],
            );
            let sql = free_jobs(select, request.kind, &slice.lane, request.expired_by)
                .push(" AND ", [])
                .push(range, bounds)
                .push(if request.kind == Kind::Timer { " AND due_at <= {now}" } else { "" }, [])
                .push(" ORDER BY due_at, seq LIMIT ? {skip_locked}", values![goal - jobs.len()]);
            jobs.extend(session.rows(sql, read_claimed)?);
        }
    }
    Ok(jobs)
}

pub(super) fn read_lane(row: &dyn Row, first: usize) -> QueryResult<Lane> {
    Ok(Lane {
        queue: QueueName::stored(row.text(first)),
        job_type: JobType::stored(row.text(first + 1)),
        priority: row.int(first + 2)? as i32,
    })
}

pub(super) fn read_ticket(row: &dyn Row, first: usize) -> QueryResult<Ticket> {
    Ok(Ticket {
        id: JobId(row.id(first)?),
        seq: row.int(first + 1)?,
        version: row.int(first + 2)?,
        address: 0,
    })
}

pub(super) fn read_claimed(row: &dyn Row) -> QueryResult<ClaimedJob> {
    Ok(ClaimedJob {
        slice: row.int(0)? as usize,
        ticket: read_ticket(row, 1)?,
        due_at: row.time(4)?,
        attempts: row.count(5)?,
        crashes: row.count(6)?,
        expired: row.int(7)? != 0,
        retry: row.optional_text(8),
        payload: row.optional_text(9),
    })
}
