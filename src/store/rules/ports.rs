//! Admits jobs through listener ports.
//!
//! A claim from a port's queue locks the port's row, so such claims run one at a time. One that admits jobs also
//! changes the row, which keeps out Galera's other nodes. Each job that is admitted gets a
//! slot, which counts for as long as the job is locked. An outcome therefore frees a slot without touching the port.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use diesel::QueryResult;

use crate::job::{PortLimits, PortName, QueueName, TenantName, Throttle};
use crate::model::{Claim, ClaimRequest, Event, LockToken};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, read};
use crate::store::rules::apply;
use crate::store::rules::tenants::TenantGate;
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

pub(crate) const PORTS: &str = "SELECT queue, name, is_stopped, limits, throttle_state FROM {ports}";

#[derive(Clone, PartialEq)]
pub(crate) struct PortRow {
    pub queue: QueueName,
    pub name: PortName,
    pub is_stopped: bool,
    pub limits: PortLimits,
    pub throttle: Throttle,
}

/// A job that a port has admitted.
pub(crate) struct Slot {
    pub token: LockToken,
    /// Zero or less if the job is gone, has no lock or has been replaced by one in another queue.
    pub locked_until: DbTime,
    pub tenant: TenantName,
}

pub(crate) fn add_slots(conn: &mut Conn<'_>, queue: &QueueName, tokens: &[LockToken]) -> QueryResult<()> {
    conn.fast_path(|backend, conn| backend.add_slots(conn, queue, tokens)).unwrap_or_else(|| {
        let rows = tokens.iter().map(|token| values![queue.as_str(), token.id]);
        conn.insert_rows("{slots} (queue, job_id)", "(?, ?)", rows, " {unless_taken}")
    })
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
        "UPDATE {ports} SET name = ?, is_stopped = ?, limits = ?, throttle_state = ? WHERE queue = ?",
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
    claim: fn(&mut Conn<'_>, &ClaimRequest, TenantGate<'_>) -> QueryResult<Claim>,
) -> QueryResult<Claim> {
    let Some(mut port) = lock(conn, queue)? else {
        return claim(conn, request, TenantGate::without_port(queue));
    };
    let (before, now) = (port.clone(), conn.now()?);
    let by_tenant = free_slots(conn, queue, Some(request))?;
    let in_flight = by_tenant.values().sum();
    let gate = TenantGate::of_port(queue, port.limits.per_tenant, by_tenant, now);
    let allowance = if port.is_stopped {
        Err(Duration::from_secs(1))
    } else {
        port.throttle.allowance(&port.limits, in_flight, now)
    };
    let claim = match allowance {
        Ok(allowed) => {
            let request = ClaimRequest { most: request.most.min(allowed), ..request.clone() };
            let claim = claim(conn, &request, gate)?;
            Claim { allowance: claim.allowance.or(Some(Ok(request.most))), ..claim }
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

pub(crate) fn slots(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<Vec<Slot>> {
    let sql = "SELECT s.job_id, j.seq, j.lock_version, j.locked_until, j.tenant
        FROM {slots} s LEFT JOIN {jobs} j ON j.id = s.job_id AND j.queue = s.queue WHERE s.queue = ?";
    conn.rows(conn.sql(sql, values![queue.as_str()]), |row| {
        let tenant = read::tenant(row, 4).unwrap_or(TenantName::NONE);
        Ok(Slot { token: read::token(row, 0)?, locked_until: row.time(3)?, tenant })
    })
}

/// Deletes the slots of jobs that are no longer locked, and returns how many each tenant has left. The port's row
/// must be held.
///
/// A lock that the claim could take over is revoked, and loses its slot too. Left alone it could still be renewed, and
/// its job would then be in flight without a slot.
pub(crate) fn free_slots(
    conn: &mut Conn<'_>,
    queue: &QueueName,
    claim: Option<&ClaimRequest>,
) -> QueryResult<HashMap<TenantName, usize>> {
    let (mut freed, mut locked): (Vec<_>, Vec<_>) =
        slots(conn, queue)?.into_iter().partition(|slot| slot.locked_until.0 <= 0);
    if let Some(claim) = claim {
        let (expired_by, spared) = (claim.expired_by, claim.spared_owner(conn.scope.instance));
        let expired: Vec<_> =
            locked.iter().filter(|slot| slot.locked_until <= expired_by).map(|slot| slot.token).collect();
        let held = jobs::matching(conn, &expired, Locking::Skip, |sql| {
            sql.push("{is_free} AND ", values![expired_by, spared])
        })?;
        let revoked: HashSet<_> =
            apply::to_all(conn, &held, Event::Revoke)?.iter().map(|row| row.token.id).collect();
        freed.extend(locked.extract_if(.., |slot| revoked.contains(&slot.token.id)));
    }
    // On Galera, another node could otherwise be admitting one of these jobs again, and keep its slot unchanged.
    if !freed.is_empty() {
        conn.extend_lock(("{ports}", "queue"), queue.as_str())?;
    }
    conn.execute_for(&Vec::from_iter(freed.iter().map(|slot| slot.token.id)), |conn| {
        delete_slots(conn, queue)
    })?;
    let mut left = HashMap::new();
    locked.into_iter().for_each(|slot| *left.entry(slot.tenant).or_default() += 1);
    Ok(left)
}
