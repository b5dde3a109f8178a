//! `fusee schedule`, `fusee tasks` and `fusee timers`.

use anyhow::Context;
use chrono::{DateTime, Utc};
use clap::{Args, Subcommand};
use fusee::{Client, JobId, JobType, Schedule, Settings, TaskInfo, TimerInfo, parse_instant};
use serde_json::json;

use crate::jobs::Paging;
use crate::output::{Output, listing, row, table, time};

#[derive(Subcommand)]
pub enum ScheduleCommand {
    /// Print the next times of an expression
    Next {
        #[command(flatten)]
        schedule: Expression,
        /// Start from this time [default: now]
        #[arg(long, value_name = "TIME", value_parser = parse_instant)]
        after: Option<DateTime<Utc>>,
        /// How many to print
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
        count: u32,
    },
}

#[derive(Args)]
pub struct Expression {
    /// Cron such as "0 30 9 ? * MON-FRI", "unix:30 9 * * 1-5" or @daily, ISO 8601 such as R/PT5M, or "1months 2days"
    #[arg(value_name = "EXPR")]
    expression: String,
    /// An IANA time zone [default: UTC, or that of the task or timer]
    #[arg(long)]
    zone: Option<String>,
}

#[derive(Subcommand)]
pub enum TasksCommand {
    /// List the tasks with their last result and next time (the default)
    List,
    /// Show one task
    Show { name: String },
    /// Override a task's declared schedule
    Schedule {
        name: String,
        #[command(flatten)]
        schedule: Expression,
    },
    /// Stop a task from firing
    Disable { name: String },
    /// Let a task fire again
    Enable { name: String },
    /// Fire a task once more, now
    Run { name: String },
    /// Undo all changes to a task, and return to its declaration
    Reset { name: String },
    /// Remove a task that nothing declares any more
    Remove {
        #[arg(required_unless_present = "leftovers")]
        name: Option<String>,
        /// Remove every task that is no longer declared
        #[arg(long, conflicts_with = "name")]
        leftovers: bool,
    },
}

#[derive(Subcommand)]
pub enum TimersCommand {
    /// List persistent timers, soonest first (the default)
    List(TimerSearch),
    /// Show a persistent timer with its payload
    Show { id: JobId },
    /// Give a persistent timer another schedule, which starts now
    Schedule {
        id: JobId,
        #[command(flatten)]
        schedule: Expression,
    },
    /// Cancel a persistent timer
    Cancel { id: JobId },
}

#[derive(Args, Default)]
pub struct TimerSearch {
    /// Only timers of this type
    #[arg(long = "type", value_name = "TYPE")]
    job_type: Option<JobType>,
    #[command(flatten)]
    paging: Paging,
}

impl Expression {
    fn read(&self, default_zone: &str) -> fusee::Result<Schedule> {
        self.expression.parse::<Schedule>()?.in_zone(self.zone.as_deref().unwrap_or(default_zone))
    }
}

pub fn schedule(
    ScheduleCommand::Next { schedule, after, count }: ScheduleCommand,
    output: Output,
) -> anyhow::Result<()> {
    let schedule = schedule.read("UTC")?;
    let times = schedule.occurrences(after.unwrap_or_else(Utc::now)).take(count as usize);
    let times: Vec<_> = times.map(|time| time.to_rfc3339()).collect();
    if times.is_empty() {
        log::info!("it never fires again");
    }
    output.show(&times, || times.iter().map(|time| format!("{time}\n")).collect())
}

pub fn tasks(settings: &Settings, command: Option<TasksCommand>, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let tasks = client.tasks();
    let get = |name: &str| tasks.get(name)?.with_context(|| format!("there is no task named {name}"));
    let changed = match command.unwrap_or(TasksCommand::List) {
        TasksCommand::List => return show_tasks(&tasks.list()?, output),
        TasksCommand::Remove { name, .. } => {
            let leftovers =
                tasks.list()?.into_iter().filter(|task| task.leftover).map(|task| task.name.to_string());
            let names = name.map_or_else(|| leftovers.collect(), |name| vec![name]);
            names.iter().try_for_each(|name| tasks.remove(name))?;
            return output.show(&json!({ "removed": names }), || format!("{} removed\n", names.len()));
        }
        TasksCommand::Schedule { name, schedule } => {
            tasks.reschedule(&name, schedule.read(get(&name)?.timer.schedule.zone())?).map(|()| name)
        }
        TasksCommand::Show { name } => Ok(name),
        TasksCommand::Disable { name } => tasks.set_enabled(&name, false).map(|()| name),
        TasksCommand::Enable { name } => tasks.set_enabled(&name, true).map(|()| name),
        TasksCommand::Run { name } => tasks.run_now(&name).map(|()| name),
        TasksCommand::Reset { name } => tasks.reset(&name).map(|()| name),
    }?;
    show_tasks(&[get(&changed)?], output)
}

fn show_tasks(tasks: &[TaskInfo], output: Output) -> anyhow::Result<()> {
    let rows = tasks.iter().map(|task| {
        let flags =
            [(!task.enabled, "disabled"), (task.overridden, "overridden"), (task.leftover, "leftover")];
        let flags = flags.into_iter().filter(|(applies, _)| *applies).map(|(_, flag)| flag.to_owned());
        let blocked = task.blocked.as_ref().map(ToString::to_string);
        let notes: Vec<_> = flags.chain(note(&task.timer)).chain(blocked).collect();
        let last_run = task
            .last_run
            .as_ref()
            .map(|run| format!("{} {}", time(Some(run.at)), run.error.as_deref().unwrap_or("ok")));
        let schedule = &task.timer.schedule;
        row![
            task.name,
            schedule,
            schedule.zone(),
            time(task.timer.next_at),
            notes.join(", "),
            last_run.unwrap_or_default()
        ]
    });
    output.show(&tasks, || listing(row!["TASK", "SCHEDULE", "ZONE", "NEXT", "NOTES", "LAST RUN"], rows))
}

pub fn timers(settings: &Settings, command: Option<TimersCommand>, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let get = |id| client.timers().get(id)?.with_context(|| format!("there is no timer {id}"));
    match command.unwrap_or(TimersCommand::List(TimerSearch::default())) {
        TimersCommand::Show { id } => show_timer(&get(id)?, output),
        TimersCommand::Schedule { id, schedule } => {
            let schedule = schedule.read(get(id)?.schedule.zone())?;
            anyhow::ensure!(client.timers().reschedule(id, schedule)?, "there is no timer {id}");
            log::info!("the timer {id} was rescheduled");
            // A timer whose new time is now may have fired and ended already.
            client.timers().get(id)?.map_or(Ok(()), |timer| show_timer(&timer, output))
        }
        TimersCommand::Cancel { id } => {
            anyhow::ensure!(client.timers().cancel(id)?, "there is no timer {id}");
            log::info!("the timer {id} was cancelled");
            output.show(&json!({ "cancelled": id }), String::new)
        }
        TimersCommand::List(TimerSearch { job_type, paging }) => {
            let timers = client.timers().find(job_type.as_ref(), paging.after, paging.limit())?;
            paging.mention_next(timers.iter().map(|timer| timer.bookmark));
            let rows = timers.iter().map(|timer| {
                row![
                    timer.id,
                    timer.job_type,
                    timer.scheduler,
                    timer.schedule,
                    timer.schedule.zone(),
                    time(timer.next_at),
                    note(timer).unwrap_or_default()
                ]
            });
            output.show(&timers, || {
                listing(row!["ID", "TYPE", "SCHEDULER", "SCHEDULE", "ZONE", "NEXT", "NOTES"], rows)
            })
        }
    }
}

fn show_timer(timer: &TimerInfo, output: Output) -> anyhow::Result<()> {
    let rows = [
        row!["id", timer.id],
        row!["type", timer.job_type],
        row!["scheduler", timer.scheduler],
        row!["schedule", timer.schedule],
        row!["zone", timer.schedule.zone()],
        row!["next", time(timer.next_at)],
        row!["suspended", timer.suspended],
        row!["payload", timer.payload],
    ];
    output.show(timer, || table(rows.into_iter().chain(note(timer).map(|note| row!["note", note]))))
}

/// Explains a next time that is missing or is not on the schedule.
fn note(timer: &TimerInfo) -> Option<String> {
    let fault = timer.fault.as_ref().map(|cause| format!("faulty: {cause}"));
    fault.or(timer.retry_of.map(|firing| format!("retry of {}", time(Some(firing)))))
}
