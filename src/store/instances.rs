//! The registry of running instances.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::{Deserialize, Serialize};

use super::session::Session;
use super::sql::{Row, values};
use super::{Access, Caller, Store};
use crate::error::Result;
use crate::job::{InstanceId, JobType, QueueFilter, QueueName, TaskName};

/// An instance that is running jobs, as far as its heartbeats show.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstanceInfo {
    /// The identity of this start.
    pub id: InstanceId,
    /// Its `fusee.instanceName`.
    pub name: String,
    /// The types that it has handlers for.
    pub job_types: Vec<JobType>,
    /// The queues that it takes jobs from, as names and patterns with `*`. `None` is all of them.
    pub queues: Option<Vec<QueueName>>,
    /// The queues of the schedulers whose timers it fires.
    pub scheduler_queues: Vec<QueueName>,
    /// Its job pool, as of its last heartbeat.
    pub load: Load,
    /// The tasks that it declares.
    pub tasks: Vec<TaskName>,
    /// When it registered.
    pub started_at: DateTime<Utc>,
    /// Its last heartbeat.
    pub seen_at: DateTime<Utc>,
    #[serde(skip)]
    queue_filter: QueueFilter,
}

/// How full an instance's job pool is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// Threads in the pool.
    pub threads: usize,
    /// `asyncJobExecutor.maxPoolSize`.
    pub max_threads: usize,
    /// `fusee.maxAsyncHandlers`.
    pub max_async_handlers: usize,
    /// Jobs that wait in the queue.
    pub queued: usize,
    /// `asyncJobExecutor.queueSize`.
    pub queue_size: usize,
    /// Jobs whose locks it holds.
    pub held: usize,
}

impl Load {
    /// The most locks that the instance can hold. The queue counts twice, because as many outcomes may wait to be saved
    /// as jobs may wait to start.
    pub(super) fn most_held(&self) -> usize {
        self.max_threads + self.max_async_handlers + 2 * self.queue_size
    }
}

impl InstanceInfo {
    pub(crate) fn declares(&self, task: &TaskName) -> bool {
        task.is_among(&self.tasks)
    }

    pub(super) fn takes(&self, queue: &QueueName, job_type: &JobType) -> bool {
        let serves = match queue.scheduler() {
            Some(_) => self.scheduler_queues.contains(queue),
            None => self.queue_filter.matches(queue),
        };
        serves && self.job_types.contains(job_type)
    }
}

pub(crate) struct Registration {
    pub queues: QueueFilter,
    pub schedulers: Vec<QueueName>,
    pub name: String,
    pub job_types: Vec<JobType>,
    pub tasks: Vec<TaskName>,
    /// Whether it takes part in replicating sessions.
    pub adopts: bool,
    /// How long after a heartbeat the instance counts as dead.
    pub timeout: Duration,
}

impl Store {
    pub fn heartbeat(&self, registration: Arc<Registration>, load: Load) -> Result<()> {
        self.call_urgently(move |session| heartbeat(session, &registration, load))
    }

    pub fn deregister(&self) -> Result<()> {
        self.call(Caller::Engine, Access::Write, deregister)
    }

    pub fn instances(&self) -> Result<Vec<InstanceInfo>> {
        self.call(Caller::Client, Access::Read, living)
    }
}

pub(super) fn heartbeat(
    session: &mut Session<'_>,
    registration: &Registration,
    load: Load,
) -> QueryResult<()> {
    let (instance, load) = (session.scope.instance, to_json(&load));
    let update = session.sql(
        "UPDATE {instances} SET seen_at = {now}, expires_at = {now} + ?, workload = ? WHERE id = ?",
        values![registration.timeout, load.as_str(), instance],
    );
    if session.execute(update)? > 0 {
        return Ok(());
    }
    let (job_types, tasks) = (to_json(&registration.job_types), to_json(&registration.tasks));
    let (queues, schedulers) = (to_json(&registration.queues), to_json(&registration.schedulers));
    session.execute(session.sql(
        "INSERT INTO {instances}
            (id, name, job_types, tasks, queues, schedulers, workload, adopts,
             started_at, seen_at, expires_at)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, {now}, {now}, {now} + ?)",
        values![
            instance,
            registration.name.as_str(),
            job_types.as_str(),
            tasks.as_str(),
            queues.as_str(),
            schedulers.as_str(),
            load.as_str(),
            i64::from(registration.adopts),
            registration.timeout
        ],
    ))?;
    // Expired entries are deleted one by one, because on MySQL a range deletion would also lock the live instances' rows.
    let dead = session.sql("SELECT id FROM {instances} WHERE expires_at < {now}", []);
    for id in session.rows(dead, |row| row.id(0).map(InstanceId))? {
        session.execute(
            session.sql("DELETE FROM {instances} WHERE id = ? AND expires_at < {now}", values![id]),
        )?;
    }
    Ok(())
}

pub(super) fn deregister(session: &mut Session<'_>) -> QueryResult<()> {
    session
        .execute(session.sql("DELETE FROM {instances} WHERE id = ?", values![session.scope.instance]))
        .map(drop)
}

pub(super) fn living(session: &mut Session<'_>) -> QueryResult<Vec<InstanceInfo>> {
    let sql = session.sql(
        "SELECT id, name, job_types, started_at, seen_at, tasks, queues, workload, schedulers FROM {instances}
         WHERE expires_at >= {now} ORDER BY started_at",
        [],
    );
    session.rows(sql, |row| {
        let queues: Option<Vec<_>> = read_json(row, 6);
        Ok(InstanceInfo {
            id: InstanceId(row.id(0)?),
            name: row.text(1),
            job_types: read_json(row, 2),
            tasks: read_json(row, 5),
            queue_filter: queues.clone().map(QueueFilter::new).unwrap_or_default(),
            queues,
            load: read_json(row, 7),
            scheduler_queues: read_json(row, 8),
            started_at: row.time(3)?.to_utc(),
            seen_at: row.time(4)?.to_utc(),
        })
    })
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data")
}

pub(super) fn read_json<T: serde::de::DeserializeOwned + Default>(row: &dyn Row, column: usize) -> T {
    serde_json::from_str(&row.text(column)).unwrap_or_default()
}
