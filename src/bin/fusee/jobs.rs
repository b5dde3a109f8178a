//! `fusee jobs`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use chrono::{DateTime, Utc};
use clap::{Args, Subcommand};
use fusee::{
    Action, Bookmark, Client, Error, JobDetail, JobFilter, JobId, JobInfo, JobKey, JobState, JobType, Jobs,
    QueueName, Reason, Settings, StepInfo, TenantName, parse_instant,
};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::output::{Output, listing, row, table, time};
use crate::{BadInput, workflows};

const PAGE: u32 = 100;
const MOST_REASONS: usize = 10;

#[derive(Subcommand)]
pub enum Command {
    /// List jobs in the order of enqueueing, or by due time with --state (the default)
    List(Search),
    /// Show a job with its payload, errors and steps, and why it has not run
    Show {
        id: JobId,
        /// The most steps of a workflow to list
        #[arg(long, default_value_t = PAGE)]
        limit: u32,
    },
    /// Wait until a job that keeps its result has ended, and print that
    Wait {
        id: JobId,
        /// Give up after this long
        #[arg(long, value_name = "DURATION", value_parser = fusee::parse_duration)]
        timeout: Option<Duration>,
    },
    /// Have a workflow start again from the top, or go on from one of its steps
    Restart {
        id: JobId,
        /// Forget this step and all that came after it
        #[arg(long, value_name = "STEP")]
        from: Option<String>,
        /// Which of the steps with that name [default: the last]
        #[arg(long, value_name = "N", requires = "from")]
        occurrence: Option<u32>,
    },
    /// Make scheduled jobs due now
    RunNow(Target),
    /// Give jobs that have not started another due time
    Reschedule {
        /// Such as 2040-01-31T09:00:00Z or 2040-01-31T09:00:00[Europe/Berlin]
        #[arg(long, value_name = "TIME", value_parser = parse_instant)]
        at: DateTime<Utc>,
        #[command(flatten)]
        target: Target,
    },
    /// Change the priority of unfinished jobs
    SetPriority {
        #[arg(long, allow_negative_numbers = true)]
        to: i32,
        #[command(flatten)]
        target: Target,
    },
    /// Set how many attempts count as spent
    SetAttempts {
        #[arg(long)]
        to: u32,
        #[command(flatten)]
        target: Target,
    },
    /// End unfinished jobs, tell running handlers to stop, and have workflows compensate
    Cancel(ConfirmedTarget),
    /// End jobs that are not running at once, with no compensation
    Terminate(ConfirmedTarget),
    /// Hold back jobs that have not started
    Suspend(Target),
    /// Let suspended jobs run again
    Resume(Target),
    /// Run dead letters again
    Revive(Target),
    /// Throw away dead letters or history
    Delete(ConfirmedTarget),
    /// Group the dead letters by their errors, largest group first
    Dead {
        /// The most groups to list
        #[arg(long, default_value_t = PAGE)]
        limit: u32,
    },
}

#[derive(Args, Default)]
pub struct Search {
    #[command(flatten)]
    conditions: Conditions,
    #[command(flatten)]
    paging: Paging,
}

#[derive(Args, Default)]
pub struct Paging {
    /// Continue after this bookmark, which the previous page printed
    #[arg(long, value_name = "BOOKMARK")]
    pub after: Option<Bookmark>,
    /// The most to list [default: 100]
    #[arg(long)]
    limit: Option<u32>,
}

impl Paging {
    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(PAGE)
    }

    /// Logs how to get the next page, if this one is full.
    pub fn mention_next(&self, page: impl Iterator<Item = Bookmark>) {
        if let Some(last) = page.skip((self.limit() as usize).saturating_sub(1)).last() {
            log::info!("there may be more; go on with --after {last}");
        }
    }
}

/// The jobs that an action applies to. An id, a condition or `--all` is required, so that a forgotten argument cannot
/// select every job.
#[derive(Args)]
pub struct Target {
    /// One job
    #[arg(required_unless_present_any = ["Conditions", "all"], conflicts_with_all = ["Conditions", "all"])]
    id: Option<JobId>,
    #[command(flatten)]
    conditions: Conditions,
    /// Every job that the action fits
    #[arg(long)]
    all: bool,
}

/// The jobs for an action that cannot be undone, which asks for confirmation before it acts on several.
#[derive(Args)]
pub struct ConfirmedTarget {
    #[command(flatten)]
    target: Target,
    /// Do not count the jobs and ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(Args, Clone, Default)]
struct Conditions {
    /// ready, running, scheduled, waiting, suspended, dead, finished or cancelled
    #[arg(long)]
    state: Option<JobState>,
    /// Only jobs of this type
    #[arg(long = "type", value_name = "TYPE")]
    job_type: Option<JobType>,
    /// Only jobs in this queue
    #[arg(long)]
    queue: Option<QueueName>,
    /// Only jobs of this tenant
    #[arg(long, value_name = "KEY")]
    tenant: Option<TenantName>,
    /// Only jobs with this business key
    #[arg(long, value_name = "KEY")]
    business_key: Option<JobKey>,
    /// Only jobs whose latest error is this one, as `fusee jobs dead` shows it
    #[arg(long)]
    cause: Option<String>,
    /// Only jobs whose latest error contains this text
    #[arg(long = "error", value_name = "TEXT")]
    error_text: Option<String>,
    /// Only jobs that this join waits for
    #[arg(long, value_name = "ID")]
    member_of: Option<JobId>,
    /// Only jobs due at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse_instant)]
    due_from: Option<DateTime<Utc>>,
    /// Only jobs due before this time
    #[arg(long, value_name = "TIME", value_parser = parse_instant)]
    due_before: Option<DateTime<Utc>>,
}

impl From<Conditions> for JobFilter {
    fn from(given: Conditions) -> Self {
        Self {
            state: given.state,
            job_type: given.job_type,
            queue: given.queue,
            tenant: given.tenant,
            business_key: given.business_key,
            cause: given.cause,
            error_text: given.error_text,
            member_of: given.member_of,
            due_from: given.due_from,
            due_before: given.due_before,
            ..Self::default()
        }
    }
}

pub fn jobs(settings: &Settings, command: Option<Command>, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let mut jobs = client.jobs();
    let (target, action) = match command.unwrap_or(Command::List(Search::default())) {
        Command::List(Search { conditions, paging }) => {
            let found = jobs.find(&conditions.into(), paging.after, paging.limit())?;
            paging.mention_next(found.iter().map(|job| job.bookmark));
            return output.show(&found, || list(&found));
        }
        Command::Show { id, limit } => return show(&client, id, limit, output),
        Command::Wait { id, timeout } => return workflows::wait(&client, id, timeout, output),
        Command::Restart { id, from, occurrence } => {
            match from {
                Some(step) => jobs.restart_from(id, &step, occurrence),
                None => jobs.restart(id),
            }?;
            return report(1, output);
        }
        Command::Dead { limit } => {
            let mut groups = jobs.largest_dead_letter_groups(limit.saturating_add(1))?;
            if groups.len() > limit as usize {
                groups.pop();
                log::info!("there are more groups; raise --limit to see them");
            }
            let rows = groups
                .iter()
                .map(|group| row![group.count, group.job_type, time(Some(group.latest_at)), group.cause]);
            return output.show(&groups, || listing(row!["JOBS", "TYPE", "LATEST", "CAUSE"], rows));
        }
        Command::RunNow(target) => (target, Action::RunNow),
        Command::Reschedule { at, target } => (target, Action::Reschedule(at)),
        Command::SetPriority { to, target } => (target, Action::SetPriority(to)),
        Command::SetAttempts { to, target } => (target, Action::SetAttempts(to)),
        Command::Cancel(target) => return confirm(&mut jobs, target, Action::Cancel, output),
        Command::Terminate(target) => return confirm(&mut jobs, target, Action::Terminate, output),
        Command::Suspend(target) => (target, Action::Suspend),
        Command::Resume(target) => (target, Action::Resume),
        Command::Revive(target) => (target, Action::Revive),
        Command::Delete(target) => return confirm(&mut jobs, target, Action::Delete, output),
    };
    act(&mut jobs, target, action, output)
}

fn act(jobs: &mut Jobs<'_>, target: Target, action: Action, output: Output) -> anyhow::Result<()> {
    let changed = match target.id {
        Some(id) => jobs.apply(id, action).map(|()| 1),
        None => jobs.apply_all(&target.conditions.into(), action),
    };
    report(changed?, output)
}

/// Asks first, and then acts only on the jobs that it counted for the question.
fn confirm(
    jobs: &mut Jobs<'_>,
    ConfirmedTarget { target, yes }: ConfirmedTarget,
    action: Action,
    output: Output,
) -> anyhow::Result<()> {
    if target.id.is_some() || yes {
        return act(jobs, target, action, output);
    }
    let filter = JobFilter::from(target.conditions);
    let ids = jobs.select(&filter, action, u32::MAX)?;
    if !ids.is_empty() {
        let warning = format!("this would {action:?} {} of the jobs for good", ids.len()).to_lowercase();
        ensure!(io::stdin().is_terminal(), BadInput(format!("{warning}; add --yes to go ahead")));
        write!(io::stderr(), "{warning}; go ahead? [y/N] ")?;
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    }
    let refusals = jobs.apply_each(&ids, filter.state, action)?;
    refusals.iter().take(MOST_REASONS).for_each(|refusal| log::warn!("left alone: {refusal}"));
    if refusals.len() > MOST_REASONS {
        log::warn!("{} more were left alone", refusals.len() - MOST_REASONS);
    }
    report((ids.len() - refusals.len()) as u64, output)
}

fn report(changed: u64, output: Output) -> anyhow::Result<()> {
    output.show(&json!({ "changed": changed }), || format!("{changed} changed\n"))
}

fn list(jobs: &[JobInfo]) -> String {
    let rows = jobs.iter().map(|job| {
        let business_key = job.business_key.as_ref().map_or("", JobKey::as_str);
        row![
            job.id,
            job.job_type,
            job.queue,
            job.state,
            time(Some(job.due_at)),
            job.attempts,
            business_key,
            job.tenant.as_ref().map_or("", TenantName::as_str)
        ]
    });
    listing(row!["ID", "TYPE", "QUEUE", "STATE", "DUE", "FAILED", "BUSINESS KEY", "TENANT"], rows)
}

#[derive(serde::Serialize)]
struct Shown {
    /// `None` if only the job's result is left.
    #[serde(flatten)]
    job: Option<JobDetail>,
    reason: Reason,
    why: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    steps: Vec<StepInfo>,
}

fn show(client: &Client, id: JobId, limit: u32, output: Output) -> anyhow::Result<()> {
    let mut jobs = client.jobs();
    let (job, reason) = (jobs.get(id)?, jobs.explain(id)?.unwrap_or(Reason::Ended));
    let why = match job {
        Some(_) => reason.to_string(),
        None => match client.wait_for::<IgnoredAny>(id, Duration::ZERO) {
            Ok(_) => "It has finished, and `fusee jobs wait` prints its result.".to_owned(),
            Err(ending @ (Error::JobFailed { .. } | Error::JobCancelled(_))) => {
                format!("It has ended: {ending}.")
            }
            Err(Error::NotFound(_)) => bail!("there is no job {id}; it may have finished"),
            Err(error) => return Err(error.into()),
        },
    };
    let mut steps = jobs.steps(id, None, limit.saturating_add(1))?;
    if steps.len() > limit as usize {
        steps.pop();
        log::info!("there are more steps; raise --limit to see them");
    }
    let shown = Shown { job, reason, why, steps };
    output.show(&shown, || {
        let Shown { job, why, steps, .. } = &shown;
        let head =
            job.as_ref().map_or_else(|| table([row!["id", id], row!["why", why]]), |job| details(job, why));
        if steps.is_empty() { head } else { head + "\n" + &workflows::list_steps(steps) }
    })
}

fn details(job: &JobDetail, why: &str) -> String {
    let mut rows = vec![
        row!["id", job.id],
        row!["type", job.job_type],
        row!["queue", job.queue],
        row!["priority", job.priority],
        row!["state", job.state],
        row!["why", why],
        row!["due", time(Some(job.due_at))],
        row!["failed attempts", job.attempts],
    ];
    rows.extend(job.tenant.iter().map(|tenant| row!["tenant", tenant]));
    let keys = [
        ("exclusive key", &job.exclusive_key),
        ("unique key", &job.unique_key),
        ("business key", &job.business_key),
    ];
    rows.extend(keys.into_iter().filter_map(|(label, key)| Some(row![label, key.as_ref()?])));
    rows.extend(job.metadata.iter().map(|(name, value)| row!["metadata", format!("{name}={value}")]));
    rows.push(row!["payload", job.payload]);
    rows.extend(job.progress.iter().map(|progress| row!["progress", progress]));
    rows.extend(job.failures.iter().map(|failure| row![time(Some(failure.at)), failure.message]));
    table(rows)
}
