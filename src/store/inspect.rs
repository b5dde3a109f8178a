//! Read-only views of the jobs, for people.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::Serialize;

use super::instances::InstanceStatus;
use super::session::Session;
use super::sql::{Row, Sql, values};
use super::{JobFilter, Kind, State, Ticket, acquire};
use crate::error::{Error, Result};
use crate::job::{Failure, JobId, JobKey, JobType, Links, QueueName};
use crate::time::DbTime;

/// Appends a row's [`JobState`], by its number in [`JobState::ALL`].
pub(super) fn push_visible_state(sql: Sql<'_>, now: DbTime) -> Sql<'_> {
    sql.push(
        "CASE WHEN state IN (3, 6) THEN 4 WHEN state = 4 THEN 5 WHEN state = 7 THEN 3 WHEN state > 7 THEN state - 2
            WHEN locked_until > ? THEN 1 WHEN state <> 0 AND due_at > ? THEN 2 WHEN state = 2 THEN 3 ELSE 0 END",
        values![now, now],
    )
}

/// Where a job stands. A job that has ended is deleted, unless `fusee.history.keep` says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
    pub const ALL: [Self; 8] = [
        Self::Ready,
        Self::Running,
        Self::Scheduled,
        Self::Waiting,
        Self::Suspended,
        Self::Dead,
        Self::Finished,
        Self::Cancelled,
    ];

    /// The values of the `state` column that can show as this.
    pub(super) fn stored_as(self) -> &'static str {
        ["0, 1, 5", "0, 1, 5", "1, 2, 5", "2, 7", "3", "4", "8", "9"][self as usize]
    }

    pub(super) fn read(row: &dyn Row, column: usize) -> QueryResult<Self> {
        Ok(Self::ALL.get(row.int(column)? as usize).copied().unwrap_or(Self::Waiting))
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for JobState {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::Invalid(format!(
                "{text:?} is not one of {}",
                Self::ALL.map(|state| state.to_string()).join(", ")
            ))
        };
        Self::ALL.into_iter().find(|state| state.to_string().eq_ignore_ascii_case(text)).ok_or_else(refuse)
    }
}

/// How many unfinished jobs are in each [`JobState`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each field is the state of its name")]
pub struct Counts {
    pub ready: u64,
    pub running: u64,
    pub scheduled: u64,
    pub waiting: u64,
    pub suspended: u64,
    pub dead: u64,
}

impl Counts {
    /// The jobs in every state together.
    pub fn total(&self) -> u64 {
        self.ready + self.running + self.scheduled + self.waiting + self.suspended + self.dead
    }

    fn add(&mut self, state: JobState, jobs: u64) {
        *match state {
            JobState::Finished | JobState::Cancelled => return,
            JobState::Ready => &mut self.ready,
            JobState::Running => &mut self.running,
            JobState::Scheduled => &mut self.scheduled,
            JobState::Waiting => &mut self.waiting,
            JobState::Suspended => &mut self.suspended,
            JobState::Dead => &mut self.dead,
        } += jobs;
    }
}

/// The jobs and instances on one set of tables.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// All jobs.
    #[serde(flatten)]
    pub jobs: Counts,
    /// The jobs of each queue that has any.
    pub queues: BTreeMap<QueueName, Counts>,
    /// The running instances, oldest first.
    pub instances: Vec<InstanceStatus>,
    /// For each type that no running instance has a handler for, how many of its jobs are ready.
    pub unhandled: BTreeMap<JobType, u64>,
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
    /// Its payload, as JSON text.
    pub payload: String,
    /// Its errors, oldest first. Past 128 Ki characters in all, the oldest are dropped.
    pub failures: Vec<Failure>,
}

/// Adds these tables' jobs to a status that has its instances.
pub(super) fn count(session: &mut Session<'_>, mut status: Status) -> QueryResult<Status> {
    let now = acquire::clock(session)?;
    let sql = push_visible_state(session.sql("SELECT queue, job_type, ", []), now)
        .push(", COUNT(*) FROM {jobs} WHERE state < 8 AND state <> 6 GROUP BY 1, 2, 3", []);
    session.rows(sql, |row| {
        let (job_type, state, jobs) =
            (JobType::stored(row.text(1)), JobState::read(row, 2)?, row.int(3)? as u64);
        status.jobs.add(state, jobs);
        status.queues.entry(QueueName::stored(row.text(0))).or_default().add(state, jobs);
        let is_handled = status.instances.iter().any(|instance| instance.job_types.contains(&job_type));
        if state == JobState::Ready && !is_handled {
            *status.unhandled.entry(job_type).or_default() += jobs;
        }
        Ok(())
    })?;
    Ok(status)
}

pub(super) fn jobs(
    session: &mut Session<'_>,
    filter: &JobFilter,
    after: Option<JobId>,
    limit: u32,
) -> QueryResult<Vec<JobInfo>> {
    let now = acquire::clock(session)?;
    let select =
        session.sql("SELECT queue, job_type, priority, id, due_at, attempts, payload, errors, links, ", []);
    session.rows(filter.narrow(push_visible_state(select, now), now, after, limit), |row| {
        let (lane, links) =
            (acquire::read_lane(row, 0)?, Links::from_column(row.optional_text(8)).unwrap_or_default());
        Ok(JobInfo {
            id: JobId(row.id(3)?),
            job_type: lane.job_type,
            queue: lane.queue,
            priority: lane.priority,
            state: JobState::read(row, 9)?,
            due_at: row.time(4)?.to_utc(),
            attempts: row.count(5)?,
            exclusive_key: links.exclusive,
            unique_key: links.unique,
            business_key: links.business,
            payload: row.text(6),
            failures: Failure::parse_log(&row.text(7)),
        })
    })
}

pub(super) fn tickets(
    session: &mut Session<'_>,
    filter: &JobFilter,
    after: Option<JobId>,
    limit: u32,
) -> QueryResult<Vec<Ticket>> {
    let now = acquire::clock(session)?;
    session.rows(filter.narrow(session.sql("SELECT id, seq, version", []), now, after, limit), |row| {
        acquire::read_ticket(row, 0)
    })
}

/// Whether any of these jobs is due, locked or not. The job pool's two kinds are asked about in one statement, so that
/// no job slips by as it changes from one to the other.
pub(super) fn has_due_jobs(
    session: &mut Session<'_>,
    kind: Kind,
    job_types: &[JobType],
    queues: Option<&[QueueName]>,
) -> QueryResult<bool> {
    let mut sql = session.sql("SELECT 1 FROM {jobs} WHERE ", []);
    sql = match kind {
        Kind::Service => sql.push("state = ? AND due_at <= {now}", values![State::Service]),
        _ => sql.push(
            "(state = ? OR (state = ? AND due_at <= {now})
                OR (state IN (2, 7) AND EXISTS (SELECT 1 FROM {nudges} n WHERE n.due_at <= {now})))
             AND queue NOT IN (SELECT p.queue FROM {ports} p WHERE p.is_stopped = 1)",
            values![State::Async, State::Timer],
        ),
    };
    sql = sql.push_list(" AND job_type", job_types.iter().map(|name| name.as_str().into()));
    if let Some(queues) = queues {
        sql = sql.push_list(" AND queue", queues.iter().map(|name| name.as_str().into()));
    }
    Ok(session.optional_row(sql.push(" LIMIT 1", []), |_| Ok(()))?.is_some())
}
