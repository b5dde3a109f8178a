//! Read-only views of the jobs, for people.

use std::sync::Arc;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{Failure, JobId, JobType, Links, QueueFilter, QueueName, read_metadata};
use crate::model::{Bookmark, Flags, JobDetail, JobInfo, JobKind, Position, State};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::read;
use crate::store::rows::rechecks::{FIRST_DUE, HELD_RETRY};
use crate::store::rows::search::Search;
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

impl Store {
    pub fn find_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<Vec<JobInfo>> {
        self.read(via, move |conn| jobs(conn, &search))
    }

    pub fn find_ids(&self, via: &mut Via<'_>, search: Search) -> Result<Vec<JobId>> {
        self.read(via, move |conn| Ok(search.run(conn)?.into_iter().map(|(_, token)| token.id).collect()))
    }

    pub fn ids_within(&self, via: &mut Via<'_>, [first, last]: [JobId; 2]) -> Result<Vec<JobId>> {
        self.read(via, move |conn| {
            let sql = conn.sql("SELECT id FROM {jobs} WHERE id >= ? AND id <= ?", values![first, last]);
            conn.rows(sql, |row| row.id(0).map(JobId))
        })
    }

    pub fn count_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<usize> {
        self.read(via, move |conn| search.count(conn))
    }

    pub fn job(&self, via: &mut Via<'_>, id: JobId) -> Result<Option<JobDetail>> {
        self.run(via, Access::Read, move |conn| job(conn, id))
    }

    pub fn has_due_jobs(
        &self,
        kind: JobKind,
        job_types: Arc<[JobType]>,
        queues: QueueFilter,
    ) -> Result<bool> {
        self.call(Caller::Client, Access::Read, move |conn| has_due_jobs(conn, kind, &job_types, &queues))
    }
}

pub(crate) fn jobs(conn: &mut Conn<'_>, search: &Search) -> QueryResult<Vec<JobInfo>> {
    let now = conn.now()?;
    let still_fits = |job: &JobInfo| search.filter.state.is_none_or(|state| state == job.state);
    search.load(
        conn,
        |select| info_columns(select, now),
        |row, bookmark| Ok(Some(read_info(row, bookmark)?).filter(still_fits)),
    )
}

pub(crate) fn job(conn: &mut Conn<'_>, id: JobId) -> QueryResult<Option<JobDetail>> {
    let now = conn.now()?;
    let sql = info_columns(conn.sql("SELECT id, ", []), now).push(
        ", payload, metadata, {raw}errors{/raw}, seq, progress, flags
         FROM {jobs} WHERE id = ? AND state <> {State::Spent}",
        values![id],
    );
    conn.optional_row(sql, |row| {
        let position = Position { due_at: row.time(4)?, seq: row.int(13)? };
        let info = read_info(row, Bookmark { position, id })?;
        Ok(JobDetail {
            is_cancelling: Flags::from_bits_truncate(row.int(15)? as _).contains(Flags::CANCELLED)
                && !info.state.has_ended(),
            workflow: Links::from_column(row.optional_text(7)).unwrap_or_default().workflow,
            info,
            payload: row.text(10),
            metadata: read_metadata(row.optional_text(11).as_deref()),
            failures: Failure::parse_log(&row.text(12)),
            progress: row.optional_text(14),
        })
    })
}

fn info_columns(select: Sql<'_>, now: DbTime) -> Sql<'_> {
    read::push_visible_state(
        select.push("queue, job_type, priority, due_at, attempts, cause, links, tenant, ", []),
        now,
    )
}

fn read_info(row: &dyn Row, bookmark: Bookmark) -> QueryResult<JobInfo> {
    let (lane, links) = (read::lane(row, 1)?, Links::from_column(row.optional_text(7)).unwrap_or_default());
    Ok(JobInfo {
        id: JobId(row.id(0)?),
        job_type: lane.job_type,
        queue: lane.queue,
        priority: lane.priority,
        tenant: read::tenant(row, 8),
        state: read::visible_state(row, 9)?,
        due_at: row.time(4)?.to_utc(),
        attempts: row.count(5)?,
        exclusive_key: links.exclusive,
        unique_key: links.unique,
        business_key: links.business,
        cause: row.optional_text(6),
        bookmark,
    })
}

/// Whether any of these jobs is due, locked or not. The job pool's two kinds are asked about in one statement, so that
/// no job slips by as it changes from one to the other.
///
/// Crash suspects that were deferred, and rechecks that found a row held count as due.
/// They wait for no outside event, so an engine with any of them is not idle.
pub(crate) fn has_due_jobs(
    conn: &mut Conn<'_>,
    kind: JobKind,
    job_types: &[JobType],
    queues: &QueueFilter,
) -> QueryResult<bool> {
    // The inbox is read before the jobs. In the other order, a row that became a job in between would be missed.
    if kind != JobKind::Service
        && conn.row(conn.sql("SELECT MIN(seq) FROM {inbox}", []), |row| row.int(0))? > 0
    {
        return Ok(true);
    }
    let job_types = serde_json::to_string(job_types).expect("strings");
    let mut sql = conn.sql("SELECT DISTINCT queue FROM {jobs} WHERE ", []);
    sql = match kind {
        JobKind::Service => sql.push("state = ? AND due_at <= {now}", values![State::Service]),
        _ => sql
            .push(
                "queue NOT IN (SELECT p.queue FROM {ports} p WHERE p.is_stopped = 1)
                 AND (tenant IS NULL OR tenant NOT IN (SELECT t.name FROM {tenants} t WHERE t.is_stopped = 1))
                 AND (state IN ({State::Async}, {State::TenantAsync})
                    OR (state IN ({State::Timer}, {State::TenantTimer}) AND due_at <= {now} + {LONGEST_DEFERRAL}
                        AND (due_at <= {now} OR crashes > 0))
                    OR ((state IN ({State::Waiting}, {State::KeyTimer}, {State::Joining})
                        OR state IN ({State::Timer}, {State::TenantTimer}) AND flags & {Flags::PARKED} <> 0) AND ",
                [],
            )
            .push(FIRST_DUE, [])
            .push(" <= {now} + ?))", values![HELD_RETRY]),
    };
    // The types travel as one value and the queues are matched here, so neither list can meet a limit on bound values.
    sql =
        sql.push(" AND job_type IN (SELECT {listed_name} FROM {listed_names})", values![job_types.as_str()]);
    sql = sql.push(if queues.entries().is_none() { " LIMIT 1" } else { "" }, []);
    Ok(conn.rows(sql, |row| Ok(queues.matches(&QueueName::stored(row.text(0)))))?.contains(&true))
}
