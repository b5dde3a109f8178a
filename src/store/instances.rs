//! The registry of running instances.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::Serialize;

use super::session::Session;
use super::sql::{Row, values};
use crate::job::{InstanceId, JobType, TaskName};

/// An instance that is running jobs, as far as its heartbeats show.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstanceStatus {
    /// The identity of this start.
    pub id: InstanceId,
    /// Its `fusee.instanceName`.
    pub name: String,
    /// The types that it has handlers for.
    pub job_types: Vec<JobType>,
    /// The tasks that it declares.
    pub tasks: Vec<TaskName>,
    /// When it registered.
    pub started_at: DateTime<Utc>,
    /// Its last heartbeat.
    pub seen_at: DateTime<Utc>,
}

pub(crate) struct Registration {
    pub name: String,
    pub job_types: Vec<JobType>,
    pub tasks: Vec<TaskName>,
    /// Whether it takes part in replicating sessions.
    pub adopts: bool,
    /// How long after a heartbeat the instance counts as dead.
    pub timeout: Duration,
}

pub(super) fn heartbeat(session: &mut Session<'_>, registration: &Registration) -> QueryResult<()> {
    let instance = session.scope.instance;
    let update = session.sql(
        "UPDATE {instances} SET seen_at = {now}, expires_at = {now} + ? WHERE id = ?",
        values![registration.timeout, instance],
    );
    if session.execute(update)? > 0 {
        return Ok(());
    }
    let job_types = serde_json::to_string(&registration.job_types).expect("strings");
    let tasks = serde_json::to_string(&registration.tasks).expect("strings");
    session.execute(session.sql(
        "INSERT INTO {instances} (id, name, job_types, tasks, adopts, started_at, seen_at, expires_at)
         VALUES (?, ?, ?, ?, ?, {now}, {now}, {now} + ?)",
        values![
            instance,
            registration.name.as_str(),
            job_types.as_str(),
            tasks.as_str(),
            i64::from(registration.adopts),
            registration.timeout
        ],
    ))?;
    // One by one, because a range deletion on MySQL would lock the rows of the living too.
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

pub(super) fn living(session: &mut Session<'_>) -> QueryResult<Vec<InstanceStatus>> {
    let sql = session.sql(
        "SELECT id, name, job_types, started_at, seen_at, tasks FROM {instances} WHERE expires_at >= {now} ORDER BY started_at",
        [],
    );
    session.rows(sql, |row| {
        Ok(InstanceStatus {
            id: InstanceId(row.id(0)?),
            name: row.text(1),
            job_types: names(row, 2),
            tasks: names(row, 5),
            started_at: row.time(3)?.to_utc(),
            seen_at: row.time(4)?.to_utc(),
        })
    })
}

pub(super) fn names<T: serde::de::DeserializeOwned>(row: &dyn Row, column: usize) -> Vec<T> {
    serde_json::from_str(&row.text(column)).unwrap_or_default()
}
