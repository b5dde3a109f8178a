//! Why a job has not run, and what the dead letters died of.

mod dead_letters;
mod timers;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{InstanceId, JobId, JobKey, JobType, Series, TenantName, TenantSettings};
use crate::model::{
    Count, InstanceInfo, JobDetail, JobInfo, JobState, Lane, PortInfo, PortState, Reason, State,
};
use crate::store::admin::{self, inspect, workflows};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::rows::lanes::Part;
use crate::store::rows::read;
use crate::store::rows::{instances, lanes, tenants};
use crate::store::rules::{joins, ports};
use crate::store::sql::values;

const MOST_COUNTED: usize = 10_000;

impl Store {
    /// `elsewhere` holds instances that are registered in other tables, and may declare this one's tasks.
    pub fn explain(
        &self,
        via: &mut Via<'_>,
        id: JobId,
        elsewhere: Vec<InstanceInfo>,
    ) -> Result<Option<Reason>> {
        self.read(via, move |conn| {
            inspect::job(conn, id)?.map(|job| reason(conn, &job, &elsewhere)).transpose()
        })
    }
}

fn reason(conn: &mut Conn<'_>, job: &JobDetail, elsewhere: &[InstanceInfo]) -> QueryResult<Reason> {
    let sql = conn.sql("SELECT state, owner, locked_until, series FROM {jobs} WHERE id = ?", values![job.id]);
    let row = conn.optional_row(sql, |row| {
        let series = row.optional_text(3).and_then(|json| Series::from_json(&json).ok());
        Ok((read::state(row, 0)?, InstanceId(row.id(1)?), row.time(2)?.to_utc(), series))
    })?;
    let Some((stored, instance, until, series)) = row else { return Ok(Reason::Ended) };
    if let Some(reason) = workflows::reason(conn, job)? {
        return Ok(reason);
    }
    let living = instances::living(conn)?;
    if matches!(job.state, JobState::Scheduled | JobState::Ready)
        && let Some(reason) =
            series.and_then(|series| timers::held_back(&series, living.iter().chain(elsewhere)))
    {
        return Ok(reason);
    }
    match job.state {
        JobState::Finished | JobState::Cancelled => return Ok(Reason::Ended),
        JobState::Dead => return Ok(Reason::Dead),
        JobState::Suspended => return Ok(Reason::Suspended),
        JobState::Scheduled => return Ok(Reason::NotDue { due_at: job.due_at }),
        JobState::Running if instance.is_of_worker() => return Ok(Reason::WithWorker { until }),
        JobState::Running => {
            let name = living.into_iter().find(|it| it.id == instance).map(|it| it.name);
            return Ok(Reason::Locked { instance, name, until });
        }
        JobState::Waiting if stored == State::Joining => {
            if let Some(predecessor) = joins::predecessor(conn, job.id)? {
                return Ok(Reason::Follows { predecessor });
            }
            if let members @ 1.. = joins::members_left(conn, job.id, MOST_COUNTED)? {
                return Ok(Reason::JoinIncomplete { members: Count::up_to(members, MOST_COUNTED) });
            }
        }
        JobState::Waiting => {
            if let Some(key) = job.exclusive_key.clone()
                && let Some(holder) = first_on_key(conn, &key)?.filter(|&holder| holder != job.id)
            {
                return Ok(Reason::KeyHeld { key, holder });
            }
        }
        JobState::Ready => {}
    }

    let settings =
        job.tenant.as_ref().map(|it| tenants::settings_of(conn, it)).transpose()?.unwrap_or_default();
    if let Some(tenant) = job.tenant.clone().filter(|_| settings.is_stopped) {
        return Ok(Reason::TenantStopped { tenant });
    }
    let port = admin::ports::of_queue(conn, &job.queue)?;
    if let Some(port) = port.as_ref().filter(|port| port.state != PortState::Started) {
        return Ok(Reason::PortClosed { port: port.name.clone(), state: port.state });
    }
    let is_taken = |job_type: &JobType| living.iter().any(|instance| instance.takes(&job.queue, job_type));
    if !is_taken(&job.job_type) {
        return Ok(Reason::NoInstance { job_type: job.job_type.clone(), queue: job.queue.clone() });
    }
    if let Some(reason) = timers::threads_busy(conn, job, &living)? {
        return Ok(reason);
    }
    let ahead = jobs_ahead(conn, job, is_taken)?;
    let limit = port.map(|port| binding_limit(conn, job, port, &settings, ahead)).transpose()?.flatten();
    Ok(limit.unwrap_or(match job.tenant.clone() {
        Some(tenant) => Reason::TenantsTurn { tenant, ahead },
        None => Reason::InLine { ahead },
    }))
}

/// The limit of an open port that slows a ready job, if any does. The tenant's come first.
fn binding_limit(
    conn: &mut Conn<'_>,
    job: &JobInfo,
    PortInfo { name: port, limits, .. }: PortInfo,
    settings: &TenantSettings,
    ahead: Count,
) -> QueryResult<Option<Reason>> {
    let (own, tenant, now) =
        (settings.limits_in(&job.queue, limits.per_tenant), job.tenant.clone(), conn.now()?);
    let name = tenant.clone().unwrap_or(TenantName::NONE);
    let slots = ports::slots(conn, &job.queue)?;
    let in_flight = slots.iter().filter(|slot| slot.tenant == name && slot.locked_until > now).count();
    Ok(match (own.max_sessions.filter(|&most| in_flight >= most as usize), own.rate_limit) {
        (Some(max_sessions), _) => Some(Reason::TenantAtLimit { tenant, port, max_sessions }),
        (None, Some(rate)) => Some(Reason::TenantRateLimited { tenant, port, rate, ahead }),
        (None, None) => limits.rate_limit.map(|rate| Reason::RateLimited { port, rate, ahead }),
    })
}

fn first_on_key(conn: &mut Conn<'_>, key: &JobKey) -> QueryResult<Option<JobId>> {
    for state in State::HOLDS_KEY.into_iter().chain([State::Waiting, State::KeyTimer]) {
        let sql = conn.sql(
            "SELECT id FROM {jobs} {by_turn} WHERE exclusive_key = ? AND state = ?
             AND (state <> {State::KeyTimer} OR due_at <= {now}) ORDER BY priority DESC, seq LIMIT 1",
            values![key.as_str(), state],
        );
        if let Some(id) = conn.optional_row(sql, |row| row.id(0))? {
            return Ok(Some(JobId(id)));
        }
    }
    Ok(None)
}

/// The ready jobs of its queue with a higher priority, or with the same and an earlier place. Tenants take turns, so for a
/// job that has one only its own count, and for a job that has none no tenant's do.
fn jobs_ahead(conn: &mut Conn<'_>, job: &JobInfo, is_taken: impl Fn(&JobType) -> bool) -> QueryResult<Count> {
    let is_rival =
        |lane: &Lane| lane.queue == job.queue && lane.priority >= job.priority && is_taken(&lane.job_type);
    let (place, mut ahead) = (job.bookmark.position, 0);
    let states: &[_] = match job.tenant {
        Some(_) => &[State::TenantAsync, State::TenantTimer],
        None => &[State::Async, State::Timer, State::Service],
    };
    for part in lanes::parts(conn, states, is_rival)? {
        let select = conn.sql("SELECT COUNT(*) FROM (SELECT seq", []);
        let mut sql = part.narrow_to(select, job.tenant.as_ref()).push(
            " AND queue = ? AND due_at <= {now} AND locked_until <= {now}
              AND (priority > ? OR (priority = ? AND (due_at < ? OR (due_at = ? AND seq < ?))))",
            values![job.queue.as_str(), job.priority, job.priority, place.due_at, place.due_at, place.seq],
        );
        if matches!(&part, Part::Lane(_, lane) if lane.priority == job.priority) {
            sql = sql.push(" AND due_at <= ?", values![place.due_at]);
        }
        ahead +=
            conn.row(sql.push(" LIMIT ?) ahead", values![MOST_COUNTED - ahead]), |row| row.int(0))? as usize;
    }
    Ok(Count::up_to(ahead, MOST_COUNTED))
}
