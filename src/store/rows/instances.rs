//! The registry of running instances.

use std::sync::Arc;
use std::time::Duration;

use diesel::QueryResult;
use serde::Serialize;

use crate::error::Result;
use crate::job::{InstanceId, JobType, QueueFilter, QueueName, TaskName};
use crate::model::{InstanceInfo, Load};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::sql::{Row, Value, values};

/// How long an instance or a worker that has gone silent stays on record, so that an operator can see it.
pub(super) const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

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
        self.call_urgently(move |conn| heartbeat(conn, &registration, load))
    }

    pub fn deregister(&self) -> Result<()> {
        self.call(Caller::Engine, Access::Write, deregister)
    }

    pub fn instances(&self) -> Result<Vec<InstanceInfo>> {
        self.call(Caller::Client, Access::Read, living)
    }

    pub fn silent_instances(&self) -> Result<Vec<InstanceInfo>> {
        self.call(Caller::Client, Access::Read, |conn| {
            select(conn, "expires_at < {now} AND expires_at + ? >= {now}", values![REMEMBERED_FOR])
        })
    }
}

pub(crate) fn heartbeat(conn: &mut Conn<'_>, registration: &Registration, load: Load) -> QueryResult<()> {
    let (instance, load) = (conn.scope.instance, to_json(&load));
    let update = conn.sql(
        "UPDATE {instances} SET seen_at = {now}, expires_at = {now} + ?, workload = ? WHERE id = ?",
        values![registration.timeout, load.as_str(), instance],
    );
    if conn.execute(update)? > 0 {
        return Ok(());
    }
    let (job_types, tasks) = (to_json(&registration.job_types), to_json(&registration.tasks));
    let (queues, schedulers) = (to_json(&registration.queues), to_json(&registration.schedulers));
    conn.execute(conn.sql(
        "INSERT INTO {instances}
            (id, name, job_types, tasks, queues, schedulers, workload, adopts,
             started_at, seen_at, expires_at, schema_version)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, {now}, {now}, {now} + ?, ?)",
        values![
            instance,
            registration.name.as_str(),
            job_types.as_str(),
            tasks.as_str(),
            queues.as_str(),
            schedulers.as_str(),
            load.as_str(),
            i64::from(registration.adopts),
            registration.timeout,
            conn.backend.migrations().len()
        ],
    ))?;
    // Expired entries are deleted one by one, because on MySQL a range deletion would also lock the live instances' rows.
    let dead = conn.sql("SELECT id FROM {instances} WHERE expires_at + ? < {now}", values![REMEMBERED_FOR]);
    for id in conn.rows(dead, |row| row.id(0).map(InstanceId))? {
        conn.execute(conn.sql("DELETE FROM {instances} WHERE id = ? AND expires_at < {now}", values![id]))?;
    }
    Ok(())
}

pub(crate) fn deregister(conn: &mut Conn<'_>) -> QueryResult<()> {
    conn.execute(conn.sql("DELETE FROM {instances} WHERE id = ?", values![conn.scope.instance])).map(drop)
}

pub(crate) fn living(conn: &mut Conn<'_>) -> QueryResult<Vec<InstanceInfo>> {
    select(conn, "expires_at >= {now}", [])
}

fn select<const N: usize>(
    conn: &mut Conn<'_>,
    condition: &str,
    values: [Value<'static>; N],
) -> QueryResult<Vec<InstanceInfo>> {
    let select = "SELECT id, name, job_types, started_at, seen_at, tasks, queues, workload, schedulers FROM {instances} WHERE ";
    let sql = conn.sql(select, []).push(condition, values).push(" ORDER BY started_at", []);
    conn.rows(sql, |row| {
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

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data")
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned + Default>(row: &dyn Row, column: usize) -> T {
    serde_json::from_str(&row.text(column)).unwrap_or_default()
}
