//! The actions on jobs. One that asks first is applied only to the jobs that the question counted.

use askama::Template;
use axum::response::Response;

use super::visit::{CONFIRMED, Question, Visit, done_at, render};
use super::{filter, workflow};
use crate::{Action, Count, Error, JobFilter, JobId, JobState, Result};

/// A question carries the ids of up to this many jobs. Beyond that it carries its own time.
const MOST_LISTED: u32 = 10_000;
const MOST_COUNTED: u32 = 100_000;
const MOST_REASONS: usize = 100;

/// An action that needs no value, with its name in a form and its label.
pub(super) type Button = (&'static str, &'static str, Action);

const BUTTONS: [Button; 6] = [
    ("run-now", "Run now", Action::RunNow),
    ("suspend", "Suspend", Action::Suspend),
    ("resume", "Resume", Action::Resume),
    ("revive", "Revive", Action::Revive),
    ("cancel", "Cancel", Action::Cancel),
    ("delete", "Delete", Action::Delete),
];

#[derive(Template)]
#[template(path = "skipped.html")]
struct Skipped<'a> {
    visit: &'a Visit,
    changed: u64,
    refusals: Vec<Error>,
    back: String,
}

pub(super) fn buttons(state: Option<JobState>) -> Vec<Button> {
    let fits = |(.., action): &Button| state.is_none_or(|state| action.states().contains(&state));
    BUTTONS.into_iter().filter(fits).collect()
}

pub(super) fn on_one(visit: &Visit) -> Result<Response> {
    let id: JobId = visit.required("id")?;
    let action = match visit.text("action") {
        "signal" => return workflow::signal(visit, id),
        "restart" => return workflow::restart(visit, id),
        "reschedule" => Action::Reschedule(
            visit.time("at")?.ok_or_else(|| Error::Invalid("the time is missing".to_owned()))?,
        ),
        "set-priority" => Action::SetPriority(visit.required("priority")?),
        "set-attempts" => Action::SetAttempts(visit.required("attempts")?),
        _ => button(visit)?.2,
    };
    if is_final(action)
        && let Some(job) = visit.client().jobs().get(id)?
    {
        let facts = vec![("Type", job.job_type.to_string()), ("State", job.state.to_string())];
        if let Some(question) = visit.unconfirmed(button(visit)?.1, format!("the job {}", id.short()), facts)
        {
            return question;
        }
    }
    visit.client().jobs().apply(id, action)?;
    visit.done(1)
}

/// Applies an action to the ticked jobs, or to all that match the filter. It asks first, unless the action is on ticked
/// jobs and can be undone.
pub(super) fn on_many(visit: &Visit) -> Result<Response> {
    let ((_, verb, action), is_confirmed) = (button(visit)?, visit.has_field(CONFIRMED));
    if visit.text("scope") == "all" {
        let filter = filter::read(visit)?;
        return if is_confirmed {
            apply_to_counted(visit, filter, action).inspect(|_| visit.dashboard.grouping.lock().outdate())
        } else {
            ask_about_all(visit, filter)
        };
    }
    let ticked = visit.form.iter().filter(|(name, _)| name == "id").map(|(_, id)| id.parse());
    let ids: Vec<JobId> = ticked.collect::<Result<_>>()?;
    if ids.is_empty() {
        return Err(Error::Invalid("no job is ticked".to_owned()));
    }
    if is_final(action) && !is_confirmed {
        let (subject, facts) =
            (jobs_text(Count::Exactly(ids.len() as u64)), ids.iter().map(|id| ("Job", id.short())));
        return visit.ask(Question {
            verb,
            subject,
            facts: facts.collect(),
            added: Vec::new(),
            back: back(visit),
        });
    }
    apply_to_each(visit, &ids, None, action)
}

fn ask_about_all(visit: &Visit, filter: JobFilter) -> Result<Response> {
    let ((_, verb, action), mut jobs) = (button(visit)?, visit.client().jobs());
    let ids = jobs.select(&filter, action, MOST_LISTED + 1)?;
    let (count, added) = match ids.len() > MOST_LISTED as usize {
        true => {
            let count = jobs.preview(&as_of(filter, action, visit.now), action, MOST_COUNTED)?;
            (count, ("asked-at", visit.now.to_rfc3339()))
        }
        false => {
            let text = Vec::from_iter(ids.iter().map(JobId::to_string)).join(" ");
            (Count::Exactly(ids.len() as u64), ("ids", text))
        }
    };
    let mut facts = filter::describe(visit);
    if facts.is_empty() {
        facts.push(("Filter", "None, so these are the jobs of every queue and type".to_owned()));
    }
    facts.push((
        "Applies to",
        Vec::from_iter(action.states().iter().map(JobState::to_string)).join(", ") + " jobs",
    ));
    visit.ask(Question { verb, subject: jobs_text(count), facts, added: vec![added], back: back(visit) })
}

fn apply_to_counted(visit: &Visit, filter: JobFilter, action: Action) -> Result<Response> {
    match visit.optional("asked-at")?.filter(|_| visit.has_field("asked-at")) {
        Some(asked_at) => {
            done_at(&back(visit), visit.client().jobs().apply_all(&as_of(filter, action, asked_at), action)?)
        }
        None => {
            let ids: Vec<_> = visit.text("ids").split_whitespace().map(str::parse).collect::<Result<_>>()?;
            apply_to_each(visit, &ids, filter.state, action)
        }
    }
}

/// Leaves out the jobs that were enqueued after this time, and those that have died, ended or come due since.
fn as_of(filter: JobFilter, action: Action, time: chrono::DateTime<chrono::Utc>) -> JobFilter {
    let came_by_time =
        filter.state == Some(JobState::Ready) || action.states().iter().all(|state| state.has_ended());
    let due_before = filter.due_before.into_iter().chain(came_by_time.then_some(time)).min();
    JobFilter { enqueued_before: Some(time), due_before, ..filter }
}

fn apply_to_each(visit: &Visit, ids: &[JobId], state: Option<JobState>, action: Action) -> Result<Response> {
    let refusals = visit.client().jobs().apply_each(ids, state, action)?;
    let changed = (ids.len() - refusals.len()) as u64;
    match refusals.is_empty() {
        true => done_at(&back(visit), changed),
        false => render(Skipped { visit, changed, refusals, back: back(visit) }),
    }
}

fn is_final(action: Action) -> bool {
    matches!(action, Action::Cancel | Action::Delete)
}

fn back(visit: &Visit) -> String {
    if visit.page == "jobs" { filter::address_of_list(visit) } else { visit.here() }
}

fn jobs_text(count: Count) -> String {
    format!("{count} job{}", if count.number() == 1 { "" } else { "s" })
}

fn button(visit: &Visit) -> Result<Button> {
    BUTTONS.into_iter().find(|(name, ..)| *name == visit.text("action")).ok_or_else(|| visit.unknown_action())
}
