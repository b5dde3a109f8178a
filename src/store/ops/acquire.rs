//! Finds and locks jobs, in portable SQL. PostgreSQL's `poll` and `claim` functions take the same steps.

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{InstanceId, Series};
use crate::model::{
    Claim, ClaimRequest, ClaimedJob, JobKind, Lane, LaneHeads, LockToken, Pick, PollRequest, Position,
};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, lanes, read};
use crate::store::rules::ports;
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

impl Store {
    /// The most lanes for one claim. On a server, each further lane costs as much as dozens of jobs do. SQLite's cost
    /// depends on the pages written, which lanes share.
    pub fn lanes_per_claim(&self) -> usize {
        if self.backend.is_embedded() { usize::MAX } else { 8 }
    }

    pub fn poll(&self, request: PollRequest) -> Result<LaneHeads> {
        self.call(Caller::Engine, Access::Read, move |conn| {
            conn.fast_path(|backend, conn| backend.poll(conn, &request))
                .unwrap_or_else(|| poll(conn, &request))
        })
    }

    pub fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        self.call(Caller::Engine, Access::Write, move |conn| {
            match request.slices.first().filter(|slice| slice.lane.has_port) {
                Some(slice) => {
                    conn.transaction(|conn| ports::admit(conn, &slice.lane.queue, &request, claim))
                }
                None => claim(conn, &request),
            }
        })
    }
}

/// Steps backwards from lane to lane in the index, so that its cost does not grow with any lane's length.
fn poll(conn: &mut Conn<'_>, request: &PollRequest) -> QueryResult<LaneHeads> {
    let now = conn.now()?;
    let expired_by = if request.take_expired { now } else { DbTime::default() };
    let mut heads = Vec::new();
    let mut found_in_type = 0;
    let mut next = lanes::last_lane(conn, request.kind.into(), None)?;
    while let Some(lane) = next {
        let is_wanted = request.job_types.contains(&lane.job_type);
        if is_wanted && let Some(head) = head(conn, request.kind, &lane, expired_by)? {
            found_in_type += usize::from(head.1.due_at <= now);
            heads.push(head);
        }
        let priority = if is_wanted && found_in_type < request.depth { lane.priority } else { i32::MIN };
        next = lanes::last_lane(conn, request.kind.into(), Some((&lane, priority)))?;
        if next.as_ref().is_some_and(|next| (&next.queue, &next.job_type) != (&lane.queue, &lane.job_type)) {
            found_in_type = 0;
        }
    }
    Ok(LaneHeads { now, heads })
}

fn head(
    conn: &mut Conn<'_>,
    kind: JobKind,
    lane: &Lane,
    expired_by: DbTime,
) -> QueryResult<Option<(Lane, Position)>> {
    let select = conn.sql(
        "SELECT due_at, seq, (SELECT 1 + is_stopped FROM {ports} WHERE queue = ?)",
        values![lane.queue.as_str()],
    );
    let sql = lanes::in_lane(select, "{by_lane}", kind.into(), lane)
        .push(" AND locked_until <= ? ORDER BY due_at, seq LIMIT 1", values![expired_by]);
    Ok(conn.optional_row(sql, |row| read_head(row, lane.clone(), 2))?.flatten())
}

/// The port's column is 0 without a port, 1 with one, and 2 if that is stopped, when the lane is left out.
pub(crate) fn read_head(
    row: &dyn Row,
    lane: Lane,
    port_column: usize,
) -> QueryResult<Option<(Lane, Position)>> {
    let port = row.int(port_column)?;
    Ok(Some((Lane { has_port: port > 0, ..lane }, read::position(row)?)).filter(|_| port < 2))
}

fn claim(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    conn.fast_path(|backend, conn| backend.claim(conn, request))
        .unwrap_or_else(|| conn.transaction(|conn| lock_jobs(conn, request)))
}

/// Reads candidates and locks them on the versions read. It runs in a transaction.
pub(crate) fn lock_jobs(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let mut jobs = Vec::new();
    for (index, slice) in request.slices.iter().enumerate() {
        let limit = slice.limit.min(request.most - jobs.len());
        if limit > 0 {
            let wanted = Pick { request, index, slice, limit };
            jobs.extend(conn.backend.pick(conn, &wanted).unwrap_or_else(|| pick(conn, &wanted))?);
        }
    }
    jobs.sort_by_key(|job| job.token.version);
    let mut locked = 0;
    for same_version in jobs.chunk_by(|a, b| a.token.version == b.token.version) {
        let tokens: Vec<_> = same_version.iter().map(|job| job.token).collect();
        // MySQL assigns from left to right, so `crashes` must come before the column that it reads.
        locked += conn.execute_on(&tokens, |conn| {
            conn.sql(
                "UPDATE {jobs} {by_key} SET crashes = {crashes_after_claim}, owner = ?,
                    locked_until = {now} + ?, version = version + 1 WHERE version = ? AND ",
                values![conn.scope.instance, request.lock_time, tokens[0].version],
            )
        })?;
    }
    let conflicts = jobs.len() - locked;
    jobs.iter_mut().for_each(|job| job.token.version += 1);
    if conflicts > 0 {
        let tokens: Vec<_> = jobs.iter().map(|job| job.token).collect();
        let owned = jobs::owned(conn, &tokens, Locking::None)?;
        jobs.retain(|job| owned.get(&job.token).is_some());
    }
    Ok(Claim { jobs, conflicts, allowance: None })
}

impl<'a> Pick<'a> {
    /// Selects what [`read_claimed`] reads.
    pub fn columns(&self, select: Sql<'a>) -> Sql<'a> {
        select
            .push("?, id, seq, version, due_at, attempts, ", values![self.index])
            .push("{crashes_after_claim}", [])
            .push(
                ", retry, CASE WHEN octet_length(payload) <= ? THEN payload END, series,
                 flags, exclusive_key IS NOT NULL, metadata",
                values![self.request.inline_bytes],
            )
    }

    /// Narrows a selection to the lane's due jobs, read through this index.
    pub fn among_due_jobs(&self, select: Sql<'a>, index: &str) -> Sql<'a> {
        let sql = lanes::in_lane(select, index, self.request.kind.into(), &self.slice.lane);
        sql.push(if self.request.kind != JobKind::Async { " AND due_at <= {now} AND " } else { " AND " }, [])
    }

    /// As [`Pick::among_due_jobs`], without those that are locked.
    pub fn among_free_jobs(&self, select: Sql<'a>, index: &str, claimant: InstanceId) -> Sql<'a> {
        let sql = self
            .among_due_jobs(select, index)
            .push("{is_free} AND ", values![self.request.expired_by, self.request.spared_owner(claimant)]);
        // A port may have been declared since the poll. The claim must then take nothing, or its jobs would run
        // without slots.
        match &*self.slice.lane {
            Lane { has_port: true, .. } => sql,
            Lane { queue, .. } => sql
                .push("NOT EXISTS (SELECT 1 FROM {ports} p WHERE p.queue = ?) AND ", values![queue.as_str()]),
        }
    }
}

fn pick(conn: &mut Conn<'_>, pick: &Pick<'_>) -> QueryResult<Vec<ClaimedJob>> {
    let Position { due_at, seq } = pick.slice.from;
    let mut jobs = Vec::new();
    // SQLite seeks on the row id only after equalities. One range would scan a large batch with one due time.
    for (range, bound) in [("due_at = ? AND seq >= ?", Some(seq)), ("due_at > ?", None)] {
        if jobs.len() < pick.limit {
            let sql = pick
                .among_free_jobs(pick.columns(conn.sql("SELECT ", [])), "{by_lane}", conn.scope.instance)
                .push(range, [due_at.into()].into_iter().chain(bound.map(Into::into)))
                .push(" ORDER BY due_at, seq LIMIT ? {skip_locked}", values![pick.limit - jobs.len()]);
            jobs.extend(conn.rows(sql, read_claimed)?);
        }
    }
    Ok(jobs)
}

pub(crate) fn read_claimed(row: &dyn Row) -> QueryResult<ClaimedJob> {
    let (flags, is_keyed) = (read::flags(row, 10)?, row.int(11)? != 0);
    Ok(ClaimedJob {
        slice: row.int(0)? as usize,
        token: LockToken { seems_plain: flags.is_empty() && !is_keyed, ..read::token(row, 1)? },
        due_at: row.time(4)?,
        attempts: row.count(5)?,
        crashes: row.count(6)?,
        retry: row.optional_text(7),
        payload: row.optional_text(8),
        series: row.optional_text(9).map(|json| Series::from_json(&json).into()),
        flags,
        is_keyed,
        metadata: row.optional_text(12),
    })
}
