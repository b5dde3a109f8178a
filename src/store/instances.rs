//! The registry of running instances.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::QueryResult;
use serde::Serialize;

use super::session::Session;
use super::sql::values;
use crate::job::{InstanceId, JobType};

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
    /// When it registered.
    pub started_at: DateTime<Utc>,
    /// Its last heartbeat.
    pub seen_at: DateTime<Utc>,
}

pub(crate) struct Registration {
    pub name: String,
    pub job_types: Vec<JobType>,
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
    session.execute(session.sql(
        "INSERT INTO {instances} (id, name, job_types, started_at, seen_at, expires_at)
         VALUES (?, ?, ?, {now}, {now}, {now} + ?)",
        values![instance, registration.name.as_str(), job_types.as_str(), registration.timeout],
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
        "SELECT id, name, job_types, started_at, seen_at FROM {instances} WHERE expires_at >= {now} ORDER BY started_at",
        [],
    );
    session.rows(sql, |row| {
        let job_types: Vec<String> = serde_json::from_str(&row.text(2)).unwrap_or_default();
        Ok(InstanceStatus {
            id: InstanceId(row.id(0)?),
            name: row.text(1),
            job_types: job_types.into_iter().map(JobType::stored).collect(),
            started_at: row.time(3)?.to_utc(),
            seen_at: row.time(4)?.to_utc(),
        })
    })
}
