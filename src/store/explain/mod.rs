//! Why a job has not run, and what the dead letters died of.

mod dead_letters;
mod timers;

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use diesel::QueryResult;
use serde::Serialize;

pub use self::dead_letters::DeadLetterGroup;
use super::parts;
use super::session::Session;
use super::sql::values;
use super::{
    Count, InstanceInfo, JobInfo, JobState, Lane, PortState, State, Store, Via, inspect, instances, joins,
    ports,
};
use crate::error::Result;
use crate::job::{InstanceId, JobId, JobKey, JobType, PortName, QueueName, Rate, Series, TaskName};

const MOST_COUNTED: usize = 10_000;

/// What stands between a job and its end. It displays as a sentence for an operator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Reason {
    /// Its time has not come.
    NotDue { due_at: DateTime<Utc> },
    /// Another job holds its exclusive key, or is about to.
    KeyHeld { key: JobKey, holder: JobId },
    /// It is a join, and these members have not finished.
    JoinIncomplete { members: Count },
    /// An operator holds it back.
    Suspended,
    /// No live instance has its type's handler and takes its queue.
    NoInstance { job_type: JobType, queue: QueueName },
    /// Its queue's port is blocked, paused or stopped.
    PortClosed { port: PortName, state: PortState },
    /// It is in line behind these jobs, which its queue's port admits at this rate.
    RateLimited { port: PortName, rate: Rate, ahead: Count },
    /// It is in line behind these jobs of its queue.
    InLine { ahead: Count },
    /// It is a timer that is due, and these tasks and other timers hold its scheduler's threads. `setting` is the key
    /// that gives the scheduler more.
    ThreadsBusy { tasks: Vec<TaskName>, timers: Vec<JobId>, setting: String },
    /// It is a task that no live instance declares.
    Undeclared { task: TaskName },
    /// It is a timer or task whose stored schedule is refused, for this cause.
    FaultySchedule { cause: String },
    /// An instance has locked it. Without a name, that one has stopped its heartbeats.
    Locked { instance: InstanceId, name: Option<String>, until: DateTime<Utc> },
    /// It is a dead letter.
    Dead,
    /// It has finished or was cancelled.
    Ended,
}

impl Store {
    /// `elsewhere` holds instances that are registered in other tables, and may declare this one's tasks.
    pub fn explain(
        &self,
        via: &mut Via<'_>,
        id: JobId,
        elsewhere: Vec<InstanceInfo>,
    ) -> Result<Option<Reason>> {
        self.read(via, move |session| {
            inspect::job(session, id)?.map(|job| reason(session, &job, &elsewhere)).transpose()
        })
    }
}

fn reason(session: &mut Session<'_>, job: &JobInfo, elsewhere: &[InstanceInfo]) -> QueryResult<Reason> {
    let sql =
        session.sql("SELECT state, owner, locked_until, series FROM {jobs} WHERE id = ?", values![job.id]);
    let row = session.optional_row(sql, |row| {
        let series = row.optional_text(3).and_then(|json| Series::from_json(&json).ok());
        Ok((State::read(row, 0)?, InstanceId(row.id(1)?), row.time(2)?.to_utc(), series))
    })?;
    let Some((stored, instance, until, series)) = row else { return Ok(Reason::Ended) };
    let living = instances::living(session)?;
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
            if let members @ 1.. = joins::members_left(session, job.id, MOST_COUNTED)? {
                return Ok(Reason::JoinIncomplete { members: Count::up_to(members, MOST_COUNTED) });
            }
        }
        JobState::Waiting => {
            if let Some(key) = job.exclusive_key.clone()
                && let Some(holder) = first_on_key(session, &key)?.filter(|&holder| holder != job.id)
            {
                return Ok(Reason::KeyHeld { key, holder });
            }
        }
        JobState::Ready => {}
    }

    let port = ports::list(session)?.into_iter().find(|port| port.destination == job.queue);
    if let Some(port) = port.as_ref().filter(|port| port.state != PortState::Started) {
        return Ok(Reason::PortClosed { port: port.name.clone(), state: port.state });
    }
    let is_taken = |job_type: &JobType| living.iter().any(|instance| instance.takes(&job.queue, job_type));
    if !is_taken(&job.job_type) {
        return Ok(Reason::NoInstance { job_type: job.job_type.clone(), queue: job.queue.clone() });
    }
    if let Some(reason) = timers::threads_busy(session, job, &living)? {
        return Ok(reason);
    }
    let ahead = jobs_ahead(session, job, is_taken)?;
    Ok(match port.and_then(|port| Some((port.name, port.limits.rate_limit?))) {
        Some((port, rate)) => Reason::RateLimited { port, rate, ahead },
        None => Reason::InLine { ahead },
    })
}

fn first_on_key(session: &mut Session<'_>, key: &JobKey) -> QueryResult<Option<JobId>> {
    for state in [State::Async, State::Timer, State::Dead, State::Waiting] {
        let sql = session.sql(
            "SELECT id FROM {jobs} {by_turn} WHERE exclusive_key = ? AND state = ?
             AND (state <> {State::Waiting} OR due_at <= {now}) ORDER BY priority DESC, seq LIMIT 1",
            values![key.as_str(), state],
        );
        if let Some(id) = session.optional_row(sql, |row| row.id(0))? {
            return Ok(Some(JobId(id)));
        }
    }
    Ok(None)
}

/// The ready jobs of its queue with a higher priority, or with the same and an earlier place.
fn jobs_ahead(
    session: &mut Session<'_>,
    job: &JobInfo,
    is_taken: impl Fn(&JobType) -> bool,
) -> QueryResult<Count> {
    let is_rival =
        |lane: &Lane| lane.queue == job.queue && lane.priority >= job.priority && is_taken(&lane.job_type);
    let (place, mut ahead) = (job.bookmark.0, 0);
    for part in parts::of(session, JobState::Ready.stored_as(), is_rival)? {
        let mut sql = part.narrow(session.sql("SELECT COUNT(*) FROM (SELECT seq", [])).push(
            " AND queue = ? AND due_at <= {now} AND locked_until <= {now}
              AND (priority > ? OR (priority = ? AND (due_at < ? OR (due_at = ? AND seq < ?))))",
            values![job.queue.as_str(), job.priority, job.priority, place.due_at, place.due_at, place.seq],
        );
        if matches!(&part, parts::Part::Lane(_, lane) if lane.priority == job.priority) {
            sql = sql.push(" AND due_at <= ?", values![place.due_at]);
        }
        ahead += session.row(sql.push(" LIMIT ?) ahead", values![MOST_COUNTED - ahead]), |row| row.int(0))?
            as usize;
    }
    Ok(Count::up_to(ahead, MOST_COUNTED))
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: &DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Secs, true);
        let jobs =
            |count: &Count| format!("{count} {}", if count.number() == 1 { "job is" } else { "jobs are" });
        match self {
            Self::NotDue { due_at } => write!(f, "It is not due until {}.", time(due_at)),
            Self::KeyHeld { key, holder } => {
                write!(f, "Its exclusive key {key} is held by the job {holder}.")
            }
            Self::JoinIncomplete { members } => {
                write!(f, "Its join is incomplete: {} unfinished.", jobs(members))
            }
            Self::Suspended => write!(f, "It is suspended."),
            Self::NoInstance { job_type, queue } => {
                write!(f, "No live instance has a handler for {job_type} and takes the queue {queue}.")
            }
            Self::PortClosed { port, state } => write!(f, "The port {port} is {state}."),
            Self::RateLimited { port, rate, ahead } => {
                write!(f, "The port {port} admits {rate}, and {} ahead.", jobs(ahead))
            }
            Self::InLine { ahead: Count::Exactly(0) } => {
                write!(f, "It is next in its queue, and waits for a free worker.")
            }
            Self::InLine { ahead } => write!(f, "{} ahead of it in its queue.", jobs(ahead)),
            Self::ThreadsBusy { tasks, timers, setting } => {
                let tasks = tasks.iter().map(|name| format!("the task {name}"));
                let holders: Vec<_> =
                    tasks.chain(timers.iter().map(|id| format!("the timer {id}"))).collect();
                write!(
                    f,
                    "It waits for a timer thread, held by {}. Raise {setting} for more.",
                    holders.join(", ")
                )
            }
            Self::Undeclared { task } => {
                write!(f, "No live instance declares the task {task}, so it does not fire.")
            }
            Self::FaultySchedule { cause } => {
                write!(f, "It does not fire until it gets another schedule: {cause}.")
            }
            Self::Locked { name: Some(name), .. } => {
                write!(f, "The instance {name} is running it, or is about to.")
            }
            Self::Locked { instance, until, .. } => {
                write!(
                    f,
                    "The instance {instance} has locked it and gone silent. It is free again at {}.",
                    time(until)
                )
            }
            Self::Dead => write!(f, "It is a dead letter, and stays until it is revived or deleted."),
            Self::Ended => write!(f, "It has ended."),
        }
    }
}
