//! Locks jobs, in portable SQL. PostgreSQL's `claim` function takes the same steps.

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{InstanceId, Series};
use crate::model::{Claim, ClaimRequest, ClaimedJob, JobKind, Lane, LockToken, Pick, Position, Slice, State};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::ops::turns;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, lanes, read};
use crate::store::rules::ports;
use crate::store::rules::tenants::TenantGate;
use crate::store::sql::{Row, Sql, values};

impl Store {
    /// The most lanes for one claim. On a server, each further lane costs as much as dozens of jobs do. SQLite's cost
    /// depends on the pages written, which lanes share.
    pub fn lanes_per_claim(&self) -> usize {
        if self.backend.is_embedded() { usize::MAX } else { 8 }
    }

    pub fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        self.call(Caller::Engine, Access::Write, move |conn| {
            match request.slices.first().map(|it| &*it.lane) {
                Some(Lane { has_port: true, queue, .. }) => {
                    conn.transaction(|conn| ports::admit(conn, queue, &request, turns::claim))
                }
                Some(Lane { has_tenants: true, queue, .. }) => {
                    conn.transaction(|conn| turns::claim(conn, &request, TenantGate::without_port(queue)))
                }
                _ => claim_in_order(conn, &request),
            }
        })
    }
}

/// Claims from lanes that have no tenants.
pub(super) fn claim_in_order(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    if request.most > request.per_query {
        return conn.transaction(|conn| claim_in_parts(conn, request));
    }
    conn.fast_path(|backend, conn| backend.claim(conn, request))
        .unwrap_or_else(|| conn.transaction(|conn| lock_jobs(conn, request)))
}

/// Makes as many small claims as the request needs, each from where the last one ended.
fn claim_in_parts(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let (mut whole, mut queries) = (Claim::default(), 0_usize);
    let mut part = ClaimRequest { slices: Vec::new(), ..request.clone() };
    for (index, slice) in request.slices.iter().enumerate() {
        let (mut from, mut wanted) = (slice.from, slice.limit.min(request.most - whole.jobs.len()));
        while wanted > 0 {
            part.most = wanted.min(request.per_query);
            part.slices = vec![Slice { from, limit: part.most, ..slice.clone() }];
            let Claim { jobs, conflicts, .. } = claim_in_order(conn, &part)?;
            wanted = if jobs.len() < part.most { 0 } else { wanted - part.most };
            from = jobs.iter().map(|job| job.position().next()).fold(from, Position::max);
            whole.jobs.extend(jobs.into_iter().map(|job| ClaimedJob { slice: index, ..job }));
            whole.conflicts += conflicts;
            queries += 1;
        }
    }
    Ok(Claim { further_queries: queries.saturating_sub(1), ..whole })
}

/// Reads candidates and locks them on the versions read. It runs in a transaction.
pub(crate) fn lock_jobs(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let mut jobs = Vec::new();
    for (index, slice) in request.slices.iter().enumerate() {
        let limit = slice.limit.min(request.most - jobs.len());
        if limit > 0 {
            jobs.extend(pick(conn, &Pick { request, index, slice, tenant: None, limit })?);
        }
    }
    lock_picked(conn, request, jobs)
}

/// Makes this instance the owner of jobs that have been picked.
pub(super) fn lock_picked(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    mut jobs: Vec<ClaimedJob>,
) -> QueryResult<Claim> {
    jobs.sort_by_key(|job| job.token.version);
    let mut locked = 0;
    for same_version in jobs.chunk_by(|a, b| a.token.version == b.token.version) {
        let tokens: Vec<_> = same_version.iter().map(|job| job.token).collect();
        // MySQL assigns from left to right, so `crashes` must come before the column that it reads.
        locked += conn.execute_on(&tokens, |conn| {
            conn.sql(
                "UPDATE {jobs} {by_key} SET crashes = {crashes_after_claim}, owner = ?,
                    locked_until = {now} + ?, lock_version = lock_version + 1 WHERE lock_version = ? AND ",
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
    Ok(Claim { jobs, conflicts, ..Claim::default() })
}

impl<'a> Pick<'a> {
    /// Selects what [`read_claimed`] reads.
    pub fn columns(&self, select: Sql<'a>) -> Sql<'a> {
        select
            .push("?, id, seq, lock_version, due_at, attempts, ", values![self.index])
            .push("{crashes_after_claim}", [])
            .push(
                ", retry, CASE WHEN octet_length(payload) <= ? THEN payload END, series,
                 flags, exclusive_key IS NOT NULL, metadata",
                values![self.request.inline_bytes],
            )
    }

    /// The index that has the wanted jobs in due order.
    pub fn index_name(&self) -> &'static str {
        if self.tenant.is_some() { "{by_tenant}" } else { "{by_lane}" }
    }

    /// Narrows a selection to the lane's due jobs, read through this index.
    pub fn among_due_jobs(&self, select: Sql<'a>, index: &str) -> Sql<'a> {
        let lane = &self.slice.lane;
        let state = if lane.has_tenants { State::TenantAsync } else { self.request.kind.into() };
        let mut sql = lanes::in_lane(select, index, state, lane);
        if let Some(tenant) = self.tenant {
            sql = sql.push(" AND tenant = ?", values![tenant.as_str()]);
        }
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

/// Reads a slice's first free jobs, and keeps other claims off them until the transaction ends.
pub(super) fn pick(conn: &mut Conn<'_>, pick: &Pick<'_>) -> QueryResult<Vec<ClaimedJob>> {
    if let Some(picked) = conn.backend.pick(conn, pick) {
        return picked;
    }
    let Position { due_at, seq } = pick.slice.from;
    let mut jobs = Vec::new();
    // SQLite seeks on the row id only after equalities. One range would scan a large batch with one due time.
    for (range, bound) in [("due_at = ? AND seq >= ?", Some(seq)), ("due_at > ?", None)] {
        if jobs.len() < pick.limit {
            let sql = pick
                .among_free_jobs(
                    pick.columns(conn.sql("SELECT ", [])),
                    pick.index_name(),
                    conn.scope.instance,
                )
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
        tenant: None,
        metadata: row.optional_text(12),
    })
}
