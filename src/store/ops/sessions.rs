//! Sessions' ownership records, and the replicas of their timers.

use std::time::Duration;

use diesel::QueryResult;
use uuid::Uuid;

use crate::error::Result;
use crate::job::{InstanceId, JobId, JobType, SessionName};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::instances;
use crate::store::sql::{Row, values};

const RECORDS: &str = "SELECT id, owner, backup, epoch FROM {sessions}";
/// Names the session whose timer a statement is about, if this instance owns it in the given epoch.
const IS_OWNED: &str =
    "EXISTS (SELECT 1 FROM {sessions} s WHERE s.id = {replicas}.session_id AND s.owner = ? AND s.epoch = ?)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SessionRecord {
    pub id: SessionName,
    pub owner: Option<InstanceId>,
    pub backup: Option<InstanceId>,
    /// Changes with the owner. It starts at random, so that a session which ends and begins again does not repeat one.
    pub epoch: i64,
}

#[derive(Clone)]
pub(crate) struct Replica {
    pub id: JobId,
    pub job_type: JobType,
    pub payload: String,
    pub series: String,
}

/// A live instance that takes part in replication.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub id: InstanceId,
    pub job_types: Vec<JobType>,
    pub silent_for: Duration,
    /// Changes when a session of its changes hands, or its entry in the registry is made anew.
    pub changes_seen: i64,
}

/// What to do to a session, as decided while its record is locked.
#[derive(Clone, Default)]
pub(crate) struct SessionChange {
    /// `None` ends the session.
    pub record: Option<SessionRecord>,
    pub forget_timers: bool,
    pub add_timer: Option<Replica>,
}

impl Store {
    pub fn peers(&self) -> Result<Vec<Peer>> {
        self.call(Caller::Engine, Access::Read, peers)
    }

    pub fn session_record(&self, id: SessionName) -> Result<Option<SessionRecord>> {
        self.call(Caller::Client, Access::Read, move |conn| record(conn, &id, ""))
    }

    /// Compare-and-set: `decide` sees the record and the live peers, and nobody changes the record meanwhile.
    pub fn change_session(
        &self,
        id: SessionName,
        decide: impl Fn(Option<&SessionRecord>, &[Peer]) -> Result<SessionChange> + Send + 'static,
    ) -> Result<Option<SessionRecord>> {
        self.call(Caller::Client, Access::Write, move |conn| {
            let mut attempt = || {
                conn.transaction(|conn| {
                    let before = record(conn, &id, " {for_update}")?;
                    match decide(before.as_ref(), &peers(conn)?) {
                        Ok(change) => apply(conn, &id, before.as_ref(), &change).map(|()| Ok(change.record)),
                        Err(refusal) => Ok(Err(refusal)),
                    }
                })
            };
            // A record that does not exist yet cannot be locked. Of two that create it, the loser decides again.
            match attempt() {
                Err(diesel::result::Error::DatabaseError(
                    diesel::result::DatabaseErrorKind::UniqueViolation,
                    _,
                )) => attempt(),
                result => result,
            }
        })?
    }

    /// The sessions that this instance owns or backs up.
    pub fn own_sessions(&self) -> Result<Vec<SessionRecord>> {
        self.call(Caller::Client, Access::Read, |conn| {
            let me = conn.scope.instance;
            conn.rows(conn.sql(RECORDS, []).push(" WHERE owner = ? OR backup = ?", values![me, me]), read)
        })
    }

    /// The sessions whose owner and backup are both gone.
    pub fn orphaned_sessions(&self) -> Result<Vec<SessionRecord>> {
        self.call(Caller::Client, Access::Read, |conn| {
            let condition = " s WHERE NOT EXISTS
                (SELECT 1 FROM {instances} i WHERE i.id IN (s.owner, s.backup) AND i.expires_at >= {now})";
            conn.rows(conn.sql(RECORDS, []).push(condition, []), read)
        })
    }

    pub fn replicas(&self, id: SessionName) -> Result<Vec<Replica>> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let sql = conn.sql(
                "SELECT id, job_type, payload, series FROM {replicas} WHERE session_id = ?",
                values![id.as_str()],
            );
            conn.rows(sql, |row| {
                Ok(Replica {
                    id: JobId(row.id(0)?),
                    job_type: JobType::stored(row.text(1)),
                    payload: row.text(2),
                    series: row.text(3),
                })
            })
        })
    }

    /// Whether the timer still exists, in a session that this instance has owned since that epoch.
    pub fn owns_replica(&self, id: JobId, epoch: i64) -> Result<bool> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let sql = conn.sql("SELECT COUNT(*) FROM {replicas} WHERE id = ? AND ", values![id]);
            conn.row(sql.push(IS_OWNED, values![conn.scope.instance, epoch]), |row| Ok(row.int(0)? > 0))
        })
    }

    /// Saves a timer's progress, or its end. A stale owner changes nothing.
    pub fn save_replica(&self, id: JobId, epoch: i64, series: Option<String>) -> Result<()> {
        self.call(Caller::Client, Access::Write, move |conn| {
            conn.transaction(|conn| {
                let sql = match &series {
                    Some(series) => conn.sql("UPDATE {replicas} SET series = ?", values![series.as_str()]),
                    None => conn.sql("DELETE FROM {replicas}", []),
                };
                let sql = sql.push(" WHERE id = ? AND ", values![id]);
                conn.execute(sql.push(IS_OWNED, values![conn.scope.instance, epoch])).map(drop)
            })
        })
    }

    pub fn delete_replica(&self, id: JobId) -> Result<bool> {
        self.call(Caller::Client, Access::Write, move |conn| {
            Ok(conn.execute(conn.sql("DELETE FROM {replicas} WHERE id = ?", values![id]))? > 0)
        })
    }
}

fn peers(conn: &mut Conn<'_>) -> QueryResult<Vec<Peer>> {
    let sql = conn.sql(
        "SELECT id, job_types, {now} - seen_at, mail + started_at FROM {instances}
         WHERE adopts = 1 AND expires_at >= {now} ORDER BY id",
        [],
    );
    conn.rows(sql, |row| {
        let silent_for = Duration::from_micros(row.int(2)?.max(0).cast_unsigned());
        Ok(Peer {
            id: InstanceId(row.id(0)?),
            job_types: instances::read_json(row, 1),
            silent_for,
            changes_seen: row.int(3)?,
        })
    })
}

fn record(conn: &mut Conn<'_>, id: &SessionName, locking: &str) -> QueryResult<Option<SessionRecord>> {
    conn.optional_row(
        conn.sql(RECORDS, []).push(" WHERE id = ?", values![id.as_str()]).push(locking, []),
        read,
    )
}

fn read(row: &dyn Row) -> QueryResult<SessionRecord> {
    let instance = |column| row.id(column).map(|id| (!id.is_nil()).then_some(InstanceId(id)));
    Ok(SessionRecord {
        id: SessionName::stored(row.text(0)),
        owner: instance(1)?,
        backup: instance(2)?,
        epoch: row.int(3)?,
    })
}

fn apply(
    conn: &mut Conn<'_>,
    id: &SessionName,
    before: Option<&SessionRecord>,
    change: &SessionChange,
) -> QueryResult<()> {
    let id = id.as_str();
    if change.forget_timers || change.record.is_none() {
        conn.execute(conn.sql("DELETE FROM {replicas} WHERE session_id = ?", values![id]))?;
    }
    match &change.record {
        after if after.as_ref() == before => conn.extend_lock(("{sessions}", "id"), id)?,
        None => drop(conn.execute(conn.sql("DELETE FROM {sessions} WHERE id = ?", values![id]))?),
        Some(after) => {
            let [owner, backup] =
                [after.owner, after.backup].map(|instance| instance.unwrap_or(InstanceId(Uuid::nil())));
            let write = match before {
                Some(_) => "UPDATE {sessions} SET owner = ?, backup = ?, epoch = ? WHERE id = ?",
                None => "INSERT INTO {sessions} (owner, backup, epoch, id) VALUES (?, ?, ?, ?)",
            };
            conn.execute(conn.sql(write, values![owner, backup, after.epoch, id]))?;
            // The instance that is to take the session over is told, so that it need not wait for its next scan.
            if let Some(heir) = after
                .owner
                .or(after.backup)
                .filter(|_| before.is_some_and(|before| before.epoch != after.epoch))
            {
                conn.execute(conn.sql("UPDATE {instances} SET mail = mail + 1 WHERE id = ?", values![heir]))?;
            }
        }
    }
    if let Some(Replica { id: timer, job_type, payload, series }) = &change.add_timer {
        conn.execute(conn.sql(
            "INSERT INTO {replicas} (id, session_id, job_type, payload, series) VALUES (?, ?, ?, ?, ?)",
            values![*timer, id, job_type.as_str(), payload.as_str(), series.as_str()],
        ))?;
    }
    Ok(())
}
