//! Read-only views of the jobs, for people.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::Serialize;

use super::session::Session;
use super::sql::{Row, Sql, values};
use super::{Access, Bookmark, Caller, Kind, Position, Search, State, Store, Via, acquire};
use crate::error::{Error, Result};
use crate::job::{Failure, JobId, JobKey, JobType, Links, Metadata, QueueFilter, QueueName, read_metadata};
use crate::time::DbTime;

/// Appends a row's [`JobState`], by its number in [`JobState::ALL`].
pub(super) fn push_visible_state(sql: Sql<'_>, now: DbTime) -> Sql<'_> {
    sql.push(
        "CASE WHEN state IN ({State::Suspended}, {State::Spent}) THEN {JobState::Suspended}
            WHEN state = {State::Dead} THEN {JobState::Dead}
            WHEN state = {State::Joining} THEN {JobState::Waiting}
            WHEN state = {State::Finished} THEN {JobState::Finished}
            WHEN state = {State::Cancelled} THEN {JobState::Cancelled}
            WHEN locked_until > ? THEN {JobState::Running}
            WHEN state <> {State::Async} AND due_at > ? THEN {JobState::Scheduled}
            WHEN state = {State::Waiting} THEN {JobState::Waiting}
            ELSE {JobState::Ready} END",
        values![now, now],
    )
}

/// Where a job stands. A job that has ended is deleted, unless `fusee.history.keep` says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JobState {
    /// Due, and free for an instance to take.
    Ready,
    /// Locked by an instance, which runs it or has it in its queue.
    Running,
    /// Not due yet: a timer, a retry or a snoozed job.
    Scheduled,
    /// Held back by its exclusive key or its join.
    Waiting,
    /// Held back by an operator, as a disabled task is.
    Suspended,
    /// A dead letter.
    Dead,
    /// Done, and kept as history.
    Finished,
    /// Cancelled, and kept as history.
    Cancelled,
}

impl JobState {
    /// Every state, in the order that reports show them.
    pub const ALL: &[Self] = &[
        Self::Ready,
        Self::Running,
        Self::Scheduled,
        Self::Waiting,
        Self::Suspended,
        Self::Dead,
        Self::Finished,
        Self::Cancelled,
    ];

    /// Whether a job in this state is dead, finished or cancelled.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Dead | Self::Finished | Self::Cancelled)
    }

    /// The values of the `state` column that can show as this.
    pub(super) fn stored_as(self) -> &'static [State] {
        match self {
            Self::Ready | Self::Running => &[State::Async, State::Timer, State::Service],
            Self::Scheduled => &[State::Timer, State::Waiting, State::Service],
            Self::Waiting => &[State::Waiting, State::Joining],
            Self::Suspended => &[State::Suspended],
            Self::Dead => &[State::Dead],
            Self::Finished => &[State::Finished],
            Self::Cancelled => &[State::Cancelled],
        }
    }

    pub(super) fn read(row: &dyn Row, column: usize) -> QueryResult<Self> {
        Ok(Self::ALL.get(row.int(column)? as usize).copied().unwrap_or(Self::Waiting))
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for JobState {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::Invalid(format!(
                "{text:?} is not one of {}",
                Vec::from_iter(Self::ALL.iter().map(Self::to_string)).join(", ")
            ))
        };
        Self::ALL
            .iter()
            .copied()
            .find(|state| state.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(refuse)
    }
}

/// One stored job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// Its identity.
    pub id: JobId,
    /// Its type.
    pub job_type: JobType,
    /// Its queue.
    pub queue: QueueName,
    /// Its priority.
    pub priority: i32,
    /// Where it stands.
    pub state: JobState,
    /// When it is or was due. For one that is dead or has ended, when that happened.
    pub due_at: DateTime<Utc>,
    /// How many attempts have failed.
    pub attempts: u32,
    /// Its exclusive key.
    pub exclusive_key: Option<JobKey>,
    /// Its unique key.
    pub unique_key: Option<JobKey>,
    /// Its business key.
    pub business_key: Option<JobKey>,
    /// The first line of its latest error, with `#` in place of numbers and ids.
    pub cause: Option<String>,
    /// Its place in a list.
    pub bookmark: Bookmark,
}

/// One stored job, with the parts that may be large. It dereferences to its [`JobInfo`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobDetail {
    /// What a list shows of it.
    #[serde(flatten)]
    pub info: JobInfo,
    /// Its payload, as JSON text.
    pub payload: String,
    /// Its metadata.
    pub metadata: Metadata,
    /// Its errors, oldest first. Past 128 Ki characters in all, the oldest are dropped.
    pub failures: Vec<Failure>,
}

impl std::ops::Deref for JobDetail {
    type Target = JobInfo;

    fn deref(&self) -> &JobInfo {
        &self.info
    }
}

impl Store {
    pub fn find_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<Vec<JobInfo>> {
        self.read(via, move |session| jobs(session, &search))
    }

    pub fn count_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<usize> {
        self.read(via, move |session| search.count(session))
    }

    pub fn job(&self, via: &mut Via<'_>, id: JobId) -> Result<Option<JobDetail>> {
        self.run(via, Access::Read, move |session| job(session, id))
    }

    pub fn has_due_jobs(&self, kind: Kind, job_types: Arc<[JobType]>, queues: QueueFilter) -> Result<bool> {
        self.call(Caller::Client, Access::Read, move |session| {
            has_due_jobs(session, kind, &job_types, &queues)
        })
    }
}

pub(super) fn jobs(session: &mut Session<'_>, search: &Search) -> QueryResult<Vec<JobInfo>> {
    let now = acquire::clock(session)?;
    let still_fits = |job: &JobInfo| search.filter.state.is_none_or(|state| state == job.state);
    search.load(
        session,
        |select| info_columns(select, now),
        |row, bookmark| Ok(Some(read_info(row, bookmark)?).filter(still_fits)),
    )
}

pub(super) fn job(session: &mut Session<'_>, id: JobId) -> QueryResult<Option<JobDetail>> {
    let now = acquire::clock(session)?;
    let sql = info_columns(session.sql("SELECT id, ", []), now).push(
        ", payload, metadata, {raw}errors{/raw}, seq FROM {jobs} WHERE id = ? AND state <> {State::Spent}",
        values![id],
    );
    session.optional_row(sql, |row| {
        Ok(JobDetail {
            info: read_info(row, Bookmark(Position { due_at: row.time(4)?, seq: row.int(12)? }))?,
            payload: row.text(9),
            metadata: read_metadata(row.optional_text(10).as_deref()),
            failures: Failure::parse_log(&row.text(11)),
        })
    })
}

fn info_columns(select: Sql<'_>, now: DbTime) -> Sql<'_> {
    push_visible_state(select.push("queue, job_type, priority, due_at, attempts, cause, links, ", []), now)
}

fn read_info(row: &dyn Row, bookmark: Bookmark) -> QueryResult<JobInfo> {
    let (lane, links) =
        (acquire::read_lane(row, 1)?, Links::from_column(row.optional_text(7)).unwrap_or_default());
    Ok(JobInfo {
        id: JobId(row.id(0)?),
        job_type: lane.job_type,
        queue: lane.queue,
        priority: lane.priority,
        state: JobState::read(row, 8)?,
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
pub(super) fn has_due_jobs(
    session: &mut Session<'_>,
    kind: Kind,
    job_types: &[JobType],
    queues: &QueueFilter,
) -> QueryResult<bool> {
    // Before the jobs, so that no row slips by as it becomes one.
    if kind != Kind::Service
        && session.row(session.sql("SELECT MIN(seq) FROM {inbox}", []), |row| row.int(0))? > 0
    {
        return Ok(true);
    }
    let job_types = serde_json::to_string(job_types).expect("strings");
    let mut sql = session.sql("SELECT DISTINCT queue FROM {jobs} WHERE ", []);
    sql = match kind {
        Kind::Service => sql.push("state = ? AND due_at <= {now}", values![State::Service]),
        _ => sql.push(
            "(state = ? OR (state = ? AND due_at <= {now})
                OR (state IN ({State::Waiting}, {State::Joining})
                    AND EXISTS (SELECT 1 FROM {nudges} n WHERE n.due_at <= {now})))
             AND queue NOT IN (SELECT p.queue FROM {ports} p WHERE p.is_stopped = 1)",
            values![State::Async, State::Timer],
        ),
    };
    // The types travel as one value and the queues are matched here, so neither list can meet a limit on bound values.
    sql =
        sql.push(" AND job_type IN (SELECT {listed_name} FROM {listed_names})", values![job_types.as_str()]);
    sql = sql.push(if queues.entries().is_none() { " LIMIT 1" } else { "" }, []);
    Ok(session.rows(sql, |row| Ok(queues.matches(&QueueName::stored(row.text(0)))))?.contains(&true))
}
