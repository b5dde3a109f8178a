//! Declares, lists and edits listener ports.

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{PortLimits, PortName, QueueName, Tally, Throttle};
use crate::model::{JobFilter, JobState, PortInfo, PortState};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::search::Search;
use crate::store::rules::ports;
use crate::store::rules::ports::{PORTS, PortRow};
use crate::store::sql::values;
use crate::time::DbTime;

impl Store {
    /// Keeps a port's state and statistics if it exists, under this name and for this queue.
    pub fn declare_port(
        &self,
        name: PortName,
        queue: QueueName,
        limits: PortLimits,
        is_stopped: bool,
    ) -> Result<()> {
        self.call(Caller::Client, Access::Write, move |conn| {
            conn.backend.with_schema_lock(conn, &mut |conn| {
                let stored = conn.rows(conn.sql(PORTS, []).push(" {for_update}", []), ports::read_port)?;
                for other in stored.iter().filter(|port| port.name == name && port.queue != queue) {
                    remove(conn, &other.queue)?;
                }
                if let Some(port) = stored.iter().find(|port| port.queue == queue) {
                    let mut port = PortRow { name: name.clone(), limits, ..port.clone() };
                    port.throttle.next_trial =
                        port.throttle.next_trial.min(conn.now()? + limits.trial_interval);
                    return ports::save(conn, &port);
                }
                let mut throttle = Throttle::default();
                throttle.reset_at = conn.now()?;
                let insert = "INSERT INTO {ports} (queue, name, is_stopped, limits, throttle)
                    VALUES (?, '', 0, '', '')";
                conn.execute(conn.sql(insert, values![queue.as_str()]))?;
                ports::save(
                    conn,
                    &PortRow { queue: queue.clone(), name: name.clone(), is_stopped, limits, throttle },
                )?;
                let filter = JobFilter {
                    queue: Some(queue.clone()),
                    state: Some(JobState::Running),
                    ..JobFilter::default()
                };
                let running = Search { filter, limit: u32::MAX as usize, ..Search::default() }.run(conn)?;
                let running: Vec<_> = running.into_iter().map(|(_, token)| token).collect();
                ports::add_slots(conn, &queue, &running)
            })
        })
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

    /// Deletes the slots whose jobs have ended. A claim does that too, but a port's last jobs are followed by none.
    pub fn sweep_slots(&self) -> Result<()> {
        self.call(Caller::Engine, Access::Write, |conn| {
            let stale = "SELECT DISTINCT s.queue FROM {slots} s
                WHERE COALESCE((SELECT j.locked_until FROM {jobs} j WHERE j.id = s.job_id AND j.queue = s.queue), 0)
                    <= 0";
            for queue in conn.rows(conn.sql(stale, []), |row| Ok(QueueName::stored(row.text(0))))? {
                conn.transaction(|conn| {
                    ports::lock(conn, &queue).and_then(|_| ports::free_slots(conn, &queue, None))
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
    let describe = |PortRow { queue, name, is_stopped, limits, throttle }| {
        let in_flight =
            ports::slots(conn, &queue)?.iter().filter(|(_, locked_until)| *locked_until > now).count();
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
    };
    ports.into_iter().map(describe).collect()
}

fn remove(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<()> {
    conn.execute(conn.sql("DELETE FROM {ports} WHERE queue = ?", values![queue.as_str()]))?;
    conn.execute(ports::delete_slots(conn, queue)).map(drop)
}
