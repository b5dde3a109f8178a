//! Calls of the functions in PostgreSQL's migration, which are its hot statements.

use diesel::QueryResult;

use super::idle_millis;
use crate::job::{InstanceId, JobId, ValidJob};
use crate::model::{
    Candidate, Claim, ClaimRequest, ClaimedJob, JobKind, Lane, LaneHeads, LockToken, PollPage, PollRequest,
    Scan, Shares, Slice, State, SuccessorRequest, Successors, Write, initial_flags, initial_state,
};
use crate::store::conn::{Conn, Scope};
use crate::store::ops::{acquire, poll};
use crate::store::rows::insert;
use crate::store::rows::read;
use crate::store::sql::postgres::{Address, Value, ints, sparse_texts, texts};
use crate::store::sql::{Row, Sql, values};

/// It follows the columns that every database returns for a claimed job.
const ADDRESS_COLUMN: usize = 13;

pub(super) fn insert(conn: &mut Conn<'_>, jobs: &[&ValidJob]) -> QueryResult<()> {
    let links = insert::links_as_json(jobs);
    conn.execute(push_insert(call(conn), jobs, &links)).map(drop)
}

pub(super) fn poll(
    conn: &mut Conn<'_>,
    request: &PollRequest,
    page: &PollPage,
) -> QueryResult<(LaneHeads, Option<Lane>)> {
    let from = page.from.as_ref();
    let sql = call(conn).push(
        "{poll}(?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            ints(request.states_from(page), |&state| state as i64),
            texts(&request.job_types, |job_type| Some(job_type.as_str())),
            Value::Bool(request.take_expired),
            request.depth,
            page.most_lanes,
            from.map(|lane| lane.queue.as_str()),
            from.map(|lane| lane.job_type.as_str()),
            from.map_or(i32::MAX, |lane| lane.priority),
        ],
    );
    let (mut now, mut heads, mut next) = (None, Vec::new(), None);
    conn.rows(sql, |row| {
        let lane = Lane { has_tenants: row.int(6)? == State::TenantAsync as i64, ..read::lane(row, 2)? };
        match now {
            None => now = Some(row.time(0)?),
            Some(_) if row.int(5)? < 0 => next = Some(lane),
            Some(_) => heads.extend(poll::read_head(row, lane, 5)?),
        }
        Ok(())
    })?;
    Ok((LaneHeads { now: now.ok_or(diesel::result::Error::NotFound)?, heads }, next))
}

pub(super) fn scan_tenants(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    scan: &Scan,
) -> QueryResult<Vec<Candidate>> {
    let (Slice { lane, from, .. }, stretches) = (&request.slices[0], &scan.stretches);
    let sql = call(conn).push(
        "{scan_tenants}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            lane.queue.as_str(),
            lane.job_type.as_str(),
            lane.priority,
            from.due_at,
            request.expired_by,
            request.spared_owner(conn.scope.instance),
            scan.quantum,
            scan.most,
            texts(stretches, |stretch| Some(&stretch.first)),
            ints(stretches, |stretch| stretch.from.due_at.0),
            ints(stretches, |stretch| stretch.from.seq),
            texts(stretches, |stretch| Some(&stretch.before)),
        ],
    );
    conn.rows(sql, |row| {
        let position = read::position(row)?;
        let token =
            LockToken { address: row.int(5)?, ..LockToken::new(JobId::NONE, position.seq, row.int(4)?) };
        Ok(Candidate { tenant: read::tenant(row, 2), stretch: row.int(3)? as usize, position, token })
    })
}

pub(super) fn claim_turns(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    Shares { found, first_free }: &Shares<'_>,
) -> QueryResult<Vec<ClaimedJob>> {
    let (lane, claimant) = (&request.slices[0].lane, conn.scope.instance);
    let sql = call(conn).push(
        "{claim_turns}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            claimant,
            request.lock_time,
            request.expired_by,
            request.spared_owner(claimant),
            Value::Bool(lane.has_port),
            request.inline_bytes,
            lane.queue.as_str(),
            lane.job_type.as_str(),
            lane.priority,
            Value::Addresses(found.iter().map(|(_, token)| Address(token.address)).collect()),
            ints(found, |(_, token)| token.seq),
            ints(found, |(_, token)| token.version),
            texts(first_free, |(tenant, ..)| Some(tenant.as_str())),
            ints(first_free, |(_, from, _)| from.due_at.0),
            ints(first_free, |(_, from, _)| from.seq),
            ints(first_free, |&(.., most)| most as i64),
        ],
    );
    conn.rows(sql, |row| {
        Ok(ClaimedJob { tenant: read::tenant(row, ADDRESS_COLUMN + 1), ..read_claimed(row)? })
    })
}

pub(super) fn claim(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let sql =
        push_claim(call(conn).push("{claim_jobs}(?, ", values![request.most]), request, conn.scope.instance);
    Ok(Claim { jobs: conn.rows(sql, read_claimed)?, ..Claim::default() })
}

pub(super) fn insert_and_claim(
    conn: &mut Conn<'_>,
    jobs: &[ValidJob],
    request: &ClaimRequest,
) -> QueryResult<Claim> {
    let jobs = &Vec::from_iter(jobs);
    let links = insert::links_as_json(jobs);
    // The claim takes the insert's count, and so comes after it.
    let select = conn.sql("SELECT claimed.* FROM ", []).reusable(conn.scope.has_sessions);
    let sql = push_insert(select, jobs, &links).push(" inserted, {claim_jobs}(inserted, ", []);
    let sql = push_claim(sql, request, conn.scope.instance).push(" claimed", []);
    Ok(Claim { jobs: conn.rows(sql, read_claimed)?, ..Claim::default() })
}

pub(super) fn finish_one(conn: &mut Conn<'_>, token: LockToken) -> QueryResult<bool> {
    let Scope { instance, lock_time, .. } = *conn.scope;
    let sql = call(conn)
        .push("{finish_one}(?, ?, ?, ?)", values![instance, token.id, token.version, idle_millis(lock_time)]);
    conn.row(sql, |row| Ok(row.int(0)? != 0))
}

pub(super) fn finish(
    conn: &mut Conn<'_>,
    tokens: &[LockToken],
    request: &SuccessorRequest,
    taken: &mut Successors,
) -> QueryResult<Vec<usize>> {
    let sql = call(conn).push(
        "{finish_jobs}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            conn.scope.instance,
            Value::Addresses(tokens.iter().map(|token| Address(token.address)).collect()),
            Value::Ids(tokens.iter().map(|token| token.id.0).collect()),
            ints(tokens, |token| token.version),
            Value::Bool(tokens.iter().all(|token| token.seems_plain)),
            request.most,
            request.lock_time,
            request.inline_bytes,
            texts(&request.job_types, |job_type| Some(job_type.as_str())),
            texts(request.queues.as_deref().unwrap_or_default(), |queue| Some(queue.as_str())),
        ],
    );
    let (mut missed, mut has_rechecks) = (Vec::new(), false);
    let result = conn.rows(sql, |row| {
        match row.int(0)? {
            -1 => has_rechecks = true,
            0 => taken.add(read::lane(row, ADDRESS_COLUMN + 1)?, read_claimed(row)?),
            place => missed.push(place as usize - 1),
        }
        Ok(())
    });
    conn.wake_hints.has_rechecks |= has_rechecks;
    result.map(|_| missed)
}

pub(super) fn checkpoint(
    conn: &mut Conn<'_>,
    writes: &[&(LockToken, Write)],
    ends_transaction: bool,
) -> QueryResult<Vec<usize>> {
    let checkpoints = (1..).zip(writes).filter_map(|(place, (_, write))| Some((place, write.checkpoint()?)));
    let entries: Vec<_> = checkpoints
        .flat_map(|(place, it)| it.records.iter().map(move |record| (place, &record.entry)))
        .collect();
    let details: Vec<_> = entries.iter().map(|(_, entry)| entry.detail.to_column()).collect();
    let Scope { instance, lock_time, results_time, .. } = *conn.scope;
    let sql = call(conn).push(
        "{checkpoint}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            instance,
            if ends_transaction { idle_millis(lock_time) } else { 0 },
            results_time,
            Value::Ids(writes.iter().map(|(token, _)| token.id.0).collect()),
            ints(writes, |(token, _)| token.version),
            sparse_texts(writes, |(_, write)| write.value()),
            ints(&entries, |(place, _)| *place),
            ints(&entries, |(_, entry)| entry.ordinal.0),
            ints(&entries, |(_, entry)| entry.key.occurrence.into()),
            ints(&entries, |(_, entry)| entry.kind as i64),
            ints(&entries, |(_, entry)| entry.stage as i64),
            texts(&entries, |(_, entry)| Some(&entry.key.name)),
            sparse_texts(&details, Option::as_deref),
            texts(&entries, |(_, entry)| entry.text.as_deref()),
        ],
    );
    let missed = conn.rows(sql, |row| Ok(row.int(0)? as usize - 1))?;
    conn.wake_hints.has_results |= writes.iter().any(|(_, write)| write.value().is_some());
    Ok(missed)
}

/// Only inserts and calls of functions are prepared. Functions pin their own plans, while a plan that was kept from
/// when the table was empty would scan it.
fn call<'s>(conn: &Conn<'s>) -> Sql<'s> {
    conn.sql("SELECT * FROM ", []).reusable(conn.scope.has_sessions)
}

fn push_insert<'a>(sql: Sql<'a>, jobs: &'a [&ValidJob], links: &'a [Option<String>]) -> Sql<'a> {
    let due = |job: &ValidJob| insert::due_time(job.due);
    sql.push(
        "{insert_jobs}(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values![
            Value::Ids(jobs.iter().map(|job| job.id.0).collect()),
            texts(jobs, |job| Some(&job.payload)),
            ints(jobs, |job| initial_state(job) as i64).once_if_alike(),
            texts(jobs, |job| Some(job.queue.as_str())).once_if_alike(),
            texts(jobs, |job| Some(job.job_type.as_str())).once_if_alike(),
            ints(jobs, |job| job.priority.into()).once_if_alike(),
            ints(jobs, |job| due(job).micros).once_if_alike(),
            ints(jobs, |job| due(job).from_now.into()).once_if_alike(),
            ints(jobs, |job| initial_flags(job).bits()).once_if_alike(),
            sparse_texts(jobs, |job| job.retry.as_deref()),
            sparse_texts(jobs, |job| job.series.as_deref()),
            sparse_texts(jobs, |job| insert::exclusive_key(job)),
            sparse_texts(links, Option::as_deref),
            sparse_texts(jobs, |job| job.metadata.as_deref()),
            sparse_texts(jobs, |job| job.tenant()),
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
            Value::Bool(request.kind != JobKind::Async),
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
    let token = LockToken { version: job.token.version + 1, address: row.int(ADDRESS_COLUMN)?, ..job.token };
    Ok(ClaimedJob { token, ..job })
}
