//! Read-only views of the jobs, for people.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::Serialize;

use super::instances::InstanceStatus;
use super::session::Session;
use super::sql::{Row, values};
use super::{Kind, State, acquire};
use crate::job::{Failure, JobId, JobType, QueueName};

/// A [`JobState`] by its number in [`JobState::ALL`]. The clock is compared once for each use of `?`.
const VISIBLE_STATE: &str =
    "CASE WHEN state IN (2, 3, 4) THEN state + 1 WHEN state = 6 THEN 4 WHEN locked_until > ? THEN 1
    WHEN state <> 0 AND due_at > ? THEN 2 ELSE 0 END";

/// Where a job stands. A finished job is deleted.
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
    /// Held back by other jobs.
    Waiting,
    /// Held back by an operator, as a disabled task is.
    Suspended,
    /// A dead letter.
    Dead,
}

impl JobState {
    /// Every state, in the order that reports show them.
    pub const ALL: [Self; 6] =
        [Self::Ready, Self::Running, Self::Scheduled, Self::Waiting, Self::Suspended, Self::Dead];

    fn read(row: &dyn Row, column: usize) -> QueryResult<Self> {
        Ok(Self::ALL.get(row.int(column)? as usize).copied().unwrap_or(Self::Waiting))
    }
}

/// How many jobs are in each [`JobState`].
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
    /// When it is or was due. For a dead letter, when it became one.
    pub due_at: DateTime<Utc>,
    /// How many attempts have failed.
    pub attempts: u32,
    /// Its payload, as JSON text.
    pub payload: String,
    /// Its errors, oldest first. Past 128 Ki characters in all, the oldest are dropped.
    pub failures: Vec<Failure>,
}

/// Adds these tables' jobs to a status that has its instances.
pub(super) fn count(session: &mut Session<'_>, mut status: Status) -> QueryResult<Status> {
    let now = acquire::clock(session)?;
    let sql = session
        .sql("SELECT queue, job_type, ", [])
        .push(VISIBLE_STATE, values![now, now])
        .push(", COUNT(*) FROM {jobs} WHERE state <> 6 GROUP BY 1, 2, 3", []);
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

pub(super) fn job(session: &mut Session<'_>, id: JobId) -> QueryResult<Option<JobInfo>> {
    let now = acquire::clock(session)?;
    let sql = session
        .sql("SELECT queue, job_type, priority, id, due_at, attempts, payload, errors, ", [])
        .push(VISIBLE_STATE, values![now, now])
        .push(" FROM {jobs} WHERE id = ?", values![id]);
    session.optional_row(sql, |row| {
        let lane = acquire::read_lane(row, 0)?;
        Ok(JobInfo {
            id: JobId(row.id(3)?),
            job_type: lane.job_type,
            queue: lane.queue,
            priority: lane.priority,
            state: JobState::read(row, 8)?,
            due_at: row.time(4)?.to_utc(),
            attempts: row.count(5)?,
            payload: row.text(6),
            failures: Failure::parse_log(&row.text(7)),
        })
    })
}

pub(super) fn dead_letters(session: &mut Session<'_>, limit: u32) -> QueryResult<Vec<JobId>> {
    let sql = session.sql(
        "SELECT id FROM {jobs} WHERE state = ? ORDER BY due_at DESC LIMIT ?",
        values![State::Dead, limit],
    );
    session.rows(sql, |row| row.id(0).map(JobId))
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
        _ => sql.push("(state = ? OR (state = ? AND due_at <= {now}))", values![State::Async, State::Timer]),
    };
    sql = sql.push_in(" AND job_type", job_types.iter().map(JobType::as_str));
    if let Some(queues) = queues {
        sql = sql.push_in(" AND queue", queues.iter().map(QueueName::as_str));
    }
    Ok(session.optional_row(sql.push(" LIMIT 1", []), |_| Ok(()))?.is_some())
}
