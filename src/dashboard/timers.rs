//! The pages about tasks and persistent timers.

use askama::Template;
use axum::response::Response;

use super::visit::{PAGE, Visit, cut_to, render};
use crate::{Action, Bookmark, Error, JobId, Result, Schedule, TaskInfo, TimerInfo};

#[derive(Template)]
#[template(path = "tasks.html")]
struct Tasks<'a> {
    visit: &'a Visit,
    /// Each with the reason why it is late, if it is.
    tasks: Vec<(TaskInfo, Option<String>)>,
}

#[derive(Template)]
#[template(path = "timers.html")]
struct Timers<'a> {
    visit: &'a Visit,
    /// Each with the reason why it is late, if it is.
    timers: Vec<(TimerInfo, Option<String>)>,
    next: Option<Bookmark>,
}

pub(super) fn tasks(visit: &Visit) -> Result<Response> {
    let explain = |task: TaskInfo| why_late(visit, &task.timer).map(|why| (task, why));
    render(Tasks {
        visit,
        tasks: visit.client().tasks().list()?.into_iter().map(explain).collect::<Result<_>>()?,
    })
}

pub(super) fn timers(visit: &Visit) -> Result<Response> {
    let mut timers =
        visit.client().timers().find(visit.optional("type")?.as_ref(), visit.optional("after")?, PAGE + 1)?;
    let next = cut_to(&mut timers, PAGE).then(|| timers[timers.len() - 1].bookmark);
    let explain = |timer| why_late(visit, &timer).map(|why| (timer, why));
    render(Timers { visit, timers: timers.into_iter().map(explain).collect::<Result<_>>()?, next })
}

fn why_late(visit: &Visit, timer: &TimerInfo) -> Result<Option<String>> {
    if timer.suspended || timer.next_at.is_none_or(|next_at| next_at > visit.now) {
        return Ok(None);
    }
    Ok(visit.client().jobs().explain(timer.id)?.map(|reason| visit.reason(&timer.job_type, &reason)))
}

pub(super) fn act_on_task(visit: &Visit) -> Result<Response> {
    let (tasks, name) = (visit.client().tasks(), visit.required::<String>("name")?);
    match visit.text("action") {
        "schedule" => tasks.reschedule(&name, schedule(visit)?),
        "disable" => tasks.set_enabled(&name, false),
        "enable" => tasks.set_enabled(&name, true),
        "run" => tasks.run_now(&name),
        "reset" => tasks.reset(&name),
        "remove" => tasks.remove(&name),
        _ => Err(visit.unknown_action()),
    }?;
    visit.done(1)
}

pub(super) fn act_on_timer(visit: &Visit) -> Result<Response> {
    let (client, id) = (visit.client(), visit.required::<JobId>("id")?);
    if visit.text("action") == "cancel"
        && let Some(TimerInfo { job_type, schedule, payload, .. }) = client.timers().get(id)?
    {
        let payload = visit.payload(&job_type, &payload);
        let facts =
            vec![("Type", job_type.to_string()), ("Schedule", schedule.to_string()), ("Payload", payload)];
        if let Some(question) = visit.unconfirmed("Cancel", format!("the timer {}", id.short()), facts) {
            return question;
        }
    }
    match visit.text("action") {
        "schedule" if client.timers().reschedule(id, schedule(visit)?)? => Ok(()),
        "schedule" => Err(Error::NotFound(format!("there is no timer {id}; it may have ended"))),
        "disable" => client.jobs().apply(id, Action::Suspend),
        "enable" => client.jobs().apply(id, Action::Resume),
        "cancel" => client.jobs().apply(id, Action::Cancel),
        _ => Err(visit.unknown_action()),
    }?;
    visit.done(1)
}

/// A time in the past is refused. It would fire at once and end the recurrence, and is most likely a slip.
fn schedule(visit: &Visit) -> Result<Schedule> {
    let schedule = visit.required::<Schedule>("schedule")?.in_zone(&visit.required::<String>("zone")?)?;
    let has_passed = schedule.occurrences(visit.now).next().is_none();
    match has_passed {
        true => Err(Error::Invalid(format!("the schedule {schedule} has no time left; nothing was changed"))),
        false => Ok(schedule),
    }
}
