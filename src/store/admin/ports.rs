//! Declares, lists and edits listener ports.

use std::collections::{HashMap, HashSet};

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{ListenerPort, PortName, QueueName, Tally, Throttle};
use crate::model::{JobFilter, JobState, PortInfo, PortState};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::search::Search;
use crate::store::rows::{locks, read, tenants};
use crate::store::rules::ports;
use crate::store::rules::ports::{PORTS, PortRow};
use crate::store::sql::{IDS_PER_STATEMENT, Row, values};
use crate::time::DbTime;

impl Store {
    /// Stores ports. One whose queue has a port already keeps that port's state and statistics.
    pub fn declare_ports(&self, declared: &[ListenerPort]) -> Result<()> {
        let row = |port: &ListenerPort| {
            let ((name, queue), throttle) = (port.check()?.clone(), Throttle::default());
            Ok(PortRow { queue, name, is_stopped: port.starts_stopped, limits: port.limits, throttle })
        };
        let declared: Vec<_> = declared.iter().map(row).collect::<Result<_>>()?;
        // Each call has a time limit, which a single one for tens of thousands of ports would exceed.
        declared.chunks(IDS_PER_STATEMENT).map(Vec::from).try_for_each(|declared| {
            self.call(Caller::Client, Access::Write, move |conn| {
                locks::exclusively(conn, |conn| declare(conn, &declared))
            })
        })
    }

    pub fn port(&self, name: PortName) -> Result<Option<PortInfo>> {
        self.call(Caller::Client, Access::Read, move |conn| find(conn, "name", name.as_str()))
    }

    pub fn ports(&self) -> Result<Vec<PortInfo>> {
        self.call(Caller::Client, Access::Read, list)
    }

    pub fn edit_port(
        &self,
        queue: QueueName,
        edit: impl Fn(&mut PortRow, DbTime) + Send + 'static,
    ) -> Result<()> {
        self.run(&mut Via::Engine, Access::Write, move |conn| {
            let Some(mut port) = ports::lock(conn, &queue)? else { return Ok(()) };
            edit(&mut port, conn.now()?);
            ports::save(conn, &port)
        })
    }

    pub fn report_to_port(&self, queue: QueueName, tally: Tally) -> Result<()> {
        self.edit_port(queue, move |port, now| port.throttle.record(&port.limits, tally, now))
    }

    /// Deletes the slots whose jobs have ended, and the admissions that have expired. A claim does that too, but a
    /// port's last jobs are followed by none.
    pub fn sweep_slots(&self) -> Result<()> {
        self.call(Caller::Engine, Access::Write, |conn| {
            let stale = "SELECT DISTINCT s.queue FROM {slots} s
                WHERE COALESCE((SELECT j.locked_until FROM {jobs} j WHERE j.id = s.job_id AND j.queue = s.queue), 0)
                    <= 0
                UNION SELECT a.queue FROM {admissions} a WHERE a.expires_at + 0 < {now}";
            for queue in conn.rows(conn.sql(stale, []), |row| Ok(QueueName::stored(row.text(0))))? {
                conn.transaction(|conn| {
                    ports::lock(conn, &queue).and_then(|_| ports::free_slots(conn, &queue, None))?;
                    tenants::forget_admissions(conn, &queue)
                })?;
            }
            Ok(())
        })
    }

    pub fn remove_port(&self, queue: QueueName) -> Result<()> {
        self.run(&mut Via::Engine, Access::Write, move |conn| remove(conn, &queue))
    }
}

pub(crate) fn list(conn: &mut Conn<'_>) -> QueryResult<Vec<PortInfo>> {
    let (ports, now) =
        (conn.rows(conn.sql(PORTS, []).push(" ORDER BY name", []), ports::read_port)?, conn.now()?);
    ports.into_iter().map(|port| describe(conn, port, now)).collect()
}

pub(super) fn of_queue(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<Option<PortInfo>> {
    find(conn, "queue", queue.as_str())
}

fn find(conn: &mut Conn<'_>, column: &str, value: &str) -> QueryResult<Option<PortInfo>> {
    let sql = conn.sql(PORTS, []).push(&format!(" WHERE {column} = ?"), values![value]);
    let (port, now) = (conn.optional_row(sql, ports::read_port)?, conn.now()?);
    port.map(|port| describe(conn, port, now)).transpose()
}

fn describe(conn: &mut Conn<'_>, port: PortRow, now: DbTime) -> QueryResult<PortInfo> {
    let PortRow { queue, name, is_stopped, limits, throttle } = port;
    let in_flight = ports::slots(conn, &queue)?.iter().filter(|slot| slot.locked_until > now).count();
    let state = match () {
        () if is_stopped => PortState::Stopped,
        () if throttle.is_paused(&limits) => PortState::Paused,
        () if throttle.is_blocking(&limits, in_flight) => PortState::Blocked,
        () => PortState::Started,
    };
    let Throttle { total, errors, times_blocked, reset_at, .. } = throttle;
    Ok(PortInfo {
        name,
        destination: queue,
        state,
        limits,
        in_flight: in_flight as u64,
        total,
        errors,
        times_blocked,
        reset_at: reset_at.to_utc(),
    })
}

/// It runs under the schema lock, so no other call adds a port or renames one meanwhile. A port that stays as it is
/// is not locked, or each start of an instance would hold up the claims of all others.
fn declare(conn: &mut Conn<'_>, declared: &[PortRow]) -> QueryResult<()> {
    let names = declared.iter().map(|port| port.name.as_str().into());
    let stored = conn.rows(conn.sql(PORTS, []).push_list(" WHERE name", names), ports::read_port)?;
    let mut by_name = HashMap::<_, _>::from_iter(stored.iter().map(|port| (&port.name, port)));
    let (mut changed_queues, mut new_queues, now) = (HashSet::new(), HashSet::new(), conn.now()?);
    for port in declared {
        let PortRow { name, queue, limits, .. } = port;
        let former = by_name.insert(name, port);
        if former.is_some_and(|it| (&it.queue, &it.limits) == (queue, limits))
            && !changed_queues.contains(queue)
        {
            continue;
        }
        if let Some(former) = former.filter(|former| former.queue != *queue)
            && ports::lock(conn, &former.queue)?.is_some_and(|port| port.name == *name)
        {
            remove(conn, &former.queue)?;
        }
        changed_queues.insert(queue);
        let stored = ports::lock(conn, queue)?;
        let mut port =
            PortRow { name: name.clone(), limits: *limits, ..stored.as_ref().unwrap_or(port).clone() };
        port.throttle.adapt_to(limits, now);
        if stored.is_none() {
            let insert = "INSERT INTO {ports} (queue, name, is_stopped, limits, throttle_state) VALUES (?, '', 0, '', '')";
            conn.execute(conn.sql(insert, values![queue.as_str()]))?;
            port.throttle.reset_at = now;
            new_queues.insert(queue);
        }
        ports::save(conn, &port)?;
    }
    add_slots_for_running_jobs(conn, &new_queues)
}

/// The jobs that were claimed before their queue had a port must count towards its limit.
fn add_slots_for_running_jobs(conn: &mut Conn<'_>, queues: &HashSet<&QueueName>) -> QueryResult<()> {
    if queues.is_empty() {
        return Ok(());
    }
    let filter = JobFilter { state: Some(JobState::Running), ..JobFilter::default() };
    let running = Search { filter, limit: u32::MAX as usize, ..Search::default() }.run(conn)?;
    for tokens in Vec::from_iter(running.into_iter().map(|(_, token)| token)).chunks(IDS_PER_STATEMENT) {
        let select = conn.sql("SELECT id, seq, lock_version, queue FROM {jobs} {by_key} WHERE ", []);
        let read = |row: &dyn Row| Ok((read::token(row, 0)?, QueueName::stored(row.text(3))));
        let mut jobs = conn.rows(conn.backend.push_keys(select, tokens), read)?;
        jobs.retain(|(_, queue)| queues.contains(queue));
        jobs.iter().try_for_each(|(token, queue)| ports::add_slots(conn, queue, &[*token]))?;
    }
    Ok(())
}

fn remove(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<()> {
    conn.execute(conn.sql("DELETE FROM {ports} WHERE queue = ?", values![queue.as_str()]))?;
    conn.execute(ports::delete_slots(conn, queue)).map(drop)
}
