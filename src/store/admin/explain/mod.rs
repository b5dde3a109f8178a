//! Why a job has not run, and what the dead letters died of.

mod dead_letters;
mod timers;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{InstanceId, JobId, JobKey, JobType, Series};
use crate::model::{Count, InstanceInfo, JobDetail, JobInfo, JobState, Lane, PortState, Reason, State};
use crate::store::admin::{inspect, workflows};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::rows::lanes::Part;
use crate::store::rows::read;
use crate::store::rows::{instances, lanes};
use crate::store::rules::joins;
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
        JobState::Running => {
            let name = living.into_iter().find(|it| it.id == instance).map(|it| it.name);
            return Ok(Reason::Locked { instance, name, until });
        }
        JobState::Waiting if stored == State::Joining => {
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

    let port = crate::store::admin::ports::list(conn)?.into_iter().find(|port| port.destination == job.queue);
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
    Ok(match port.and_then(|port| Some((port.name, port.limits.rate_limit?))) {
        Some((port, rate)) => Reason::RateLimited { port, rate, ahead },
        None => Reason::InLine { ahead },
    })
}

fn first_on_key(conn: &mut Conn<'_>, key: &JobKey) -> QueryResult<Option<JobId>> {
    for state in State::HOLDS_KEY.into_iter().chain([State::Waiting]) {
        let sql = conn.sql(
            "SELECT id FROM {jobs} {by_turn} WHERE exclusive_key = ? AND state = ?
             AND (state <> {State::Waiting} OR due_at <= {now}) ORDER BY priority DESC, seq LIMIT 1",
            values![key.as_str(), state],
        );
        if let Some(id) = conn.optional_row(sql, |row| row.id(0))? {
            return Ok(Some(JobId(id)));
        }
    }
    Ok(None)
}

/// The ready jobs of its queue with a higher priority, or with the same and an earlier place.
fn jobs_ahead(conn: &mut Conn<'_>, job: &JobInfo, is_taken: impl Fn(&JobType) -> bool) -> QueryResult<Count> {
    let is_rival =
        |lane: &Lane| lane.queue == job.queue && lane.priority >= job.priority && is_taken(&lane.job_type);
    let (place, mut ahead) = (job.bookmark.position, 0);
    for part in lanes::parts(conn, JobState::Ready.stored_as(), is_rival)? {
        let mut sql = part.narrow(conn.sql("SELECT COUNT(*) FROM (SELECT seq", [])).push(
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
