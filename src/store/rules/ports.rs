//! Admits jobs through listener ports.
//!
//! A claim from a port's queue locks the port's row, so such claims run one at a time. Each job that is admitted gets a
//! slot, which counts for as long as the job is locked. An outcome therefore frees a slot without touching the port.

use std::time::Duration;

use diesel::QueryResult;

use crate::job::{PortLimits, PortName, QueueName, Throttle};
use crate::model::{Claim, ClaimRequest, Event, LockToken};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, read};
use crate::store::rules::apply;
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

pub(crate) const PORTS: &str = "SELECT queue, name, is_stopped, limits, throttle FROM {ports}";

#[derive(Clone, PartialEq)]
pub(crate) struct PortRow {
    pub queue: QueueName,
    pub name: PortName,
    pub is_stopped: bool,
    pub limits: PortLimits,
    pub throttle: Throttle,
}

pub(crate) fn add_slots(conn: &mut Conn<'_>, queue: &QueueName, tokens: &[LockToken]) -> QueryResult<()> {
    conn.insert_rows(
        "{slots} (queue, job_id)",
        "(?, ?)",
        tokens.iter().map(|token| values![queue.as_str(), token.id]),
        " {unless_taken}",
    )
}

pub(crate) fn lock(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<Option<PortRow>> {
    conn.optional_row(
        conn.sql(PORTS, []).push(" WHERE queue = ? {for_update}", values![queue.as_str()]),
        read_port,
    )
}

pub(crate) fn read_port(row: &dyn Row) -> QueryResult<PortRow> {
    let unreadable = |error: serde_json::Error| diesel::result::Error::DeserializationError(error.into());
    Ok(PortRow {
        queue: QueueName::stored(row.text(0)),
        name: PortName::stored(row.text(1)),
        is_stopped: row.int(2)? != 0,
        limits: serde_json::from_str(&row.text(3)).map_err(unreadable)?,
        throttle: serde_json::from_str(&row.text(4)).map_err(unreadable)?,
    })
}

pub(crate) fn save(conn: &mut Conn<'_>, port: &PortRow) -> QueryResult<()> {
    let [limits, throttle] = [serde_json::to_string(&port.limits), serde_json::to_string(&port.throttle)]
        .map(|json| json.expect("plain data"));
    let sql = conn.sql(
        "UPDATE {ports} SET name = ?, is_stopped = ?, limits = ?, throttle = ? WHERE queue = ?",
        values![
            port.name.as_str(),
            i64::from(port.is_stopped),
            limits.as_str(),
            throttle.as_str(),
            port.queue.as_str()
        ],
    );
    conn.execute(sql).map(drop)
}

pub(crate) fn delete_slots<'v, 's: 'v>(conn: &Conn<'s>, queue: &'v QueueName) -> Sql<'v> {
    conn.delete_from("{slots}", "{by_key}").push("{uncovered} queue = ?", values![queue.as_str()])
}

/// Makes a claim for as many jobs as the queue's port allows. It runs in a transaction.
pub(crate) fn admit(
    conn: &mut Conn<'_>,
    queue: &QueueName,
    request: &ClaimRequest,
    claim: fn(&mut Conn<'_>, &ClaimRequest) -> QueryResult<Claim>,
) -> QueryResult<Claim> {
    let Some(mut port) = lock(conn, queue)? else { return claim(conn, request) };
    let (before, now) = (port.clone(), conn.now()?);
    let in_flight = free_slots(conn, queue, Some(request))?;
    let allowance = if port.is_stopped {
        Err(Duration::from_secs(1))
    } else {
        port.throttle.allowance(&port.limits, in_flight, now)
    };
    let claim = match allowance {
        Ok(allowed) => {
            let request = ClaimRequest { most: request.most.min(allowed), ..request.clone() };
            Claim { allowance: Some(Ok(request.most)), ..claim(conn, &request)? }
        }
        Err(wait) => Claim { allowance: Some(Err(wait)), ..Claim::default() },
    };
    add_slots(conn, queue, &claim.jobs.iter().map(|job| job.token).collect::<Vec<_>>())?;
    port.throttle.admit(&port.limits, claim.jobs.len(), in_flight, now);
    if port != before {
        save(conn, &port)?;
    }
    Ok(claim)
}

/// Each slot's job, and the end of its lock. That is zero or less if the job is gone, has no lock or has been
/// replaced by one in another queue.
pub(crate) fn slots(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<Vec<(LockToken, DbTime)>> {
    let sql = "SELECT s.job_id, j.seq, j.version, j.locked_until
        FROM {slots} s LEFT JOIN {jobs} j ON j.id = s.job_id AND j.queue = s.queue WHERE s.queue = ?";
    conn.rows(conn.sql(sql, values![queue.as_str()]), |row| Ok((read::token(row, 0)?, row.time(3)?)))
}

/// Deletes the slots of jobs that are no longer locked, and returns how many are left. The port's row must be held.
///
/// A lock that the claim could take over is revoked, and loses its slot too. Left alone it could still be renewed, and
/// its job would then be in flight without a slot.
pub(crate) fn free_slots(
    conn: &mut Conn<'_>,
    queue: &QueueName,
    claim: Option<&ClaimRequest>,
) -> QueryResult<usize> {
    let slots = slots(conn, queue)?;
    let (unlocked, locked): (Vec<_>, Vec<_>) =
        slots.iter().partition(|(_, locked_until)| locked_until.0 <= 0);
    let mut freed: Vec<_> = unlocked.into_iter().map(|(token, _)| token.id).collect();
    if let Some(claim) = claim {
        let (expired_by, spared) = (claim.expired_by, claim.spared_owner(conn.scope.instance));
        let expired: Vec<_> =
            locked.into_iter().filter(|(_, end)| *end <= expired_by).map(|(token, _)| token).collect();
        let held = jobs::matching(conn, &expired, Locking::Skip, |sql| {
            sql.push("{is_free} AND ", values![expired_by, spared])
        })?;
        freed.extend(apply::to_all(conn, &held, Event::Revoke)?.into_iter().map(|row| row.token.id));
    }
    conn.execute_for(&freed, |conn| delete_slots(conn, queue))?;
    Ok(slots.len() - freed.len())
}
