//! Why a job is not running, and why jobs have died.

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;

use crate::job::{InstanceId, JobId, JobKey, JobType, PortName, QueueName, Rate, TaskName, TenantName};
use crate::model::{Count, PortState, StepInfo};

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
    /// It has taken over the unique key of this job, which must end first.
    Follows { predecessor: JobId },
    /// It is a join, and these members have not finished.
    JoinIncomplete { members: Count },
    /// It is a workflow that waits for this many steps, of which the first ten are given.
    WorkflowWaits { steps: Vec<StepInfo>, count: Count },
    /// It is a workflow whose code cannot go on from its history, for this cause. It tries again at that time.
    Halted { cause: String, retry_at: DateTime<Utc> },
    /// An operator holds it back.
    Suspended,
    /// No live instance has its type's handler and takes its queue.
    NoInstance { job_type: JobType, queue: QueueName },
    /// Its queue's port is blocked, paused or stopped.
    PortClosed { port: PortName, state: PortState },
    /// It is in line behind these jobs, which its queue's port admits at this rate.
    RateLimited { port: PortName, rate: Rate, ahead: Count },
    /// An operator has stopped its tenant.
    TenantStopped { tenant: TenantName },
    /// Its tenant has as many jobs in flight as its queue's port allows it. The jobs without a tenant count as one's.
    TenantAtLimit { tenant: Option<TenantName>, port: PortName, max_sessions: u32 },
    /// It is in line behind these jobs of its tenant, which its queue's port admits at this rate.
    TenantRateLimited { tenant: Option<TenantName>, port: PortName, rate: Rate, ahead: Count },
    /// It waits for its tenant's turns, behind these jobs of that tenant.
    TenantsTurn { tenant: TenantName, ahead: Count },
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
    /// An external worker has fetched it, and has until that time to report.
    WithWorker { until: DateTime<Utc> },
    /// It is a dead letter.
    Dead,
    /// It has finished or was cancelled.
    Ended,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: &DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Secs, true);
        let jobs =
            |count: &Count| format!("{count} {}", if count.number() == 1 { "job is" } else { "jobs are" });
        let whom = |tenant: &Option<TenantName>| {
            tenant
                .as_ref()
                .map_or("the jobs without a tenant".to_owned(), |name| format!("the tenant {name}"))
        };
        match self {
            Self::NotDue { due_at } => write!(f, "It is not due until {}.", time(due_at)),
            Self::KeyHeld { key, holder } => {
                write!(f, "Its exclusive key {key} is held by the job {holder}.")
            }
            Self::Follows { predecessor } => {
                write!(f, "It has taken over the unique key of the job {predecessor}, which must end first.")
            }
            Self::JoinIncomplete { members } => {
                write!(f, "Its join is incomplete: {} unfinished.", jobs(members))
            }
            Self::WorkflowWaits { steps, count } => {
                write!(f, "It waits for {}", Vec::from_iter(steps.iter().map(StepInfo::awaited)).join(", "))?;
                match count.number() > steps.len() as u64 {
                    true => write!(f, " and more: {count} steps in all."),
                    false => write!(f, "."),
                }
            }
            Self::Halted { cause, retry_at } => {
                write!(f, "It tries again at {}, because {cause}", time(retry_at))
            }
            Self::Suspended => write!(f, "It is suspended."),
            Self::NoInstance { job_type, queue } => {
                write!(f, "No live instance has a handler for {job_type} and takes the queue {queue}.")
            }
            Self::PortClosed { port, state } => write!(f, "The port {port} is {state}."),
            Self::RateLimited { port, rate, ahead } => {
                write!(f, "The port {port} admits {rate}, and {} ahead.", jobs(ahead))
            }
            Self::TenantStopped { tenant } => write!(f, "The tenant {tenant} is stopped."),
            Self::TenantAtLimit { tenant, port, max_sessions } => {
                write!(
                    f,
                    "The port {port} allows {} {max_sessions} in flight, and that many are.",
                    whom(tenant)
                )
            }
            Self::TenantRateLimited { tenant, port, rate, ahead } => {
                write!(f, "The port {port} admits {rate} for {}, and {} ahead.", whom(tenant), jobs(ahead))
            }
            Self::TenantsTurn { tenant, ahead } => {
                write!(f, "Tenants take turns, and of the tenant {tenant}, {} ahead of it.", jobs(ahead))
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
            Self::WithWorker { until } => {
                write!(f, "An external worker has it. Without a report, it is free again at {}.", time(until))
            }
            Self::Dead => write!(f, "It is a dead letter, and stays until it is revived or deleted."),
            Self::Ended => write!(f, "It has ended."),
        }
    }
}

/// The dead letters of one type that have one [cause](crate::JobInfo::cause).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeadLetterGroup {
    /// Their type.
    pub job_type: JobType,
    /// Their cause.
    pub cause: String,
    /// How many there are.
    pub count: Count,
    /// When the last of them died. If the count is an estimate, this is the last of those that were sampled.
    pub latest_at: DateTime<Utc>,
}
