//! The pages about jobs and dead letters.

use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use chrono::{DateTime, NaiveDateTime, Utc};

use super::view;
use super::visit::{Visit, render};
use crate::{
    Action, Count, DeadLetterGroup, Error, JobDetail, JobFilter, JobId, JobInfo, JobState, Reason, Result,
};

pub(super) const PAGE: u32 = 50;
const MOST_COUNTED: u32 = 10_000;

/// An action that needs no value, with its name in a form and its label.
type Button = (&'static str, &'static str, Action);

const BUTTONS: [Button; 6] = [
    ("run-now", "Run now", Action::RunNow),
    ("suspend", "Suspend", Action::Suspend),
    ("resume", "Resume", Action::Resume),
    ("revive", "Revive", Action::Revive),
    ("cancel", "Cancel", Action::Cancel),
    ("delete", "Delete", Action::Delete),
];

#[derive(Template)]
#[template(path = "jobs.html")]
struct List<'a> {
    visit: &'a Visit,
    jobs: Vec<JobInfo>,
    buttons: Vec<Button>,
}

#[derive(Template)]
#[template(path = "job.html")]
struct Detail<'a> {
    visit: &'a Visit,
    job: JobDetail,
    reason: Reason,
    buttons: Vec<Button>,
}

#[derive(Template)]
#[template(path = "dead.html")]
struct Dead<'a> {
    visit: &'a Visit,
    groups: Vec<DeadLetterGroup>,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct Confirmation<'a> {
    visit: &'a Visit,
    verb: &'a str,
    count: Count,
}

pub(super) fn list(visit: &Visit) -> Result<Response> {
    let filter = filter(visit)?;
    let jobs = visit.client().jobs().find(&filter, visit.optional("after")?, PAGE)?;
    render(List { visit, jobs, buttons: buttons(filter.state) })
}

pub(super) fn detail(visit: &Visit) -> Result<Response> {
    let (mut jobs, id) = (visit.client().jobs(), visit.required::<JobId>("id")?);
    let missing = || Error::NotFound(format!("there is no job {id}; it may have finished"));
    match jobs.get(id)?.zip(jobs.explain(id)?) {
        Some((job, reason)) => render(Detail { visit, buttons: buttons(Some(job.state)), job, reason }),
        // The job is gone because the operator's action just ended it, so show the list instead of an error.
        None if visit.changed().is_some() => Ok(Redirect::to("jobs?changed=1").into_response()),
        None => Err(missing()),
    }
}

pub(super) fn dead_letters(visit: &Visit) -> Result<Response> {
    let groups = visit.client().jobs().largest_dead_letter_groups(4 * PAGE)?;
    render(Dead { visit, groups })
}

pub(super) fn act_on_one(visit: &Visit) -> Result<Response> {
    let action = match visit.text("action") {
        "reschedule" => Action::Reschedule(
            time(visit, "at")?.ok_or_else(|| Error::Invalid("the time is missing".to_owned()))?,
        ),
        "set-priority" => Action::SetPriority(visit.required("priority")?),
        "set-attempts" => Action::SetAttempts(visit.required("attempts")?),
        _ => button(visit)?.2,
    };
    visit.client().jobs().apply(visit.required("id")?, action)?;
    visit.done(1)
}

/// Applies an action to the ticked jobs, or to all that match the filter. It asks for confirmation first, unless the
/// action is on ticked jobs and can be undone.
pub(super) fn act_on_many(visit: &Visit) -> Result<Response> {
    let ((_, verb, action), mut jobs) = (button(visit)?, visit.client().jobs());
    let is_all = visit.text("scope") == "all";
    let ticked = visit
        .form
        .iter()
        .filter(|(name, _)| name == "id")
        .map(|(_, id)| Ok(JobFilter { id: Some(id.parse()?), ..JobFilter::default() }));
    let filters = if is_all { vec![filter(visit)?] } else { ticked.collect::<Result<_>>()? };
    if filters.is_empty() {
        return Err(Error::Invalid("no job is ticked".to_owned()));
    }
    if (is_all || matches!(action, Action::Cancel | Action::Delete)) && !visit.has_field("confirmed") {
        let mut count = Count::Exactly(0);
        for filter in &filters {
            count = count + jobs.preview(filter, action, MOST_COUNTED)?;
        }
        return render(Confirmation { visit, verb, count });
    }
    visit.done(filters.iter().map(|filter| jobs.apply_all(filter, action)).sum::<Result<_>>()?)
}

fn filter(visit: &Visit) -> Result<JobFilter> {
    // The search text is a job id only if such a job exists, because a business key can be a UUID too.
    let id = match visit.text("key").parse() {
        Ok(id) => visit.client().jobs().get(id)?.map(|job| job.id),
        Err(_) => None,
    };
    let is_by_cause = visit.has_field("cause") || !visit.text("cause").is_empty();
    Ok(JobFilter {
        id,
        state: visit.optional("state")?,
        job_type: visit.optional("type")?,
        queue: visit.optional("queue")?,
        tenant: visit.optional("tenant")?,
        business_key: visit.optional("key")?.filter(|_| id.is_none()),
        cause: is_by_cause.then(|| visit.text("cause").to_owned()),
        due_from: time(visit, "from")?,
        due_before: time(visit, "before")?,
    })
}

/// Parses a date and time field as UTC, which the pages ask for. Browsers send no zone, and omit the seconds if they
/// are zero.
fn time(visit: &Visit, name: &str) -> Result<Option<DateTime<Utc>>> {
    let read = |text: String| {
        let time = text.parse().or_else(|_| NaiveDateTime::parse_from_str(&text, "%Y-%m-%dT%H:%M"));
        time.map(|time| time.and_utc())
            .map_err(|_| Error::Invalid(format!("{text:?} is not a time such as 2040-01-31T09:00")))
    };
    visit.optional(name)?.map(read).transpose()
}

fn button(visit: &Visit) -> Result<Button> {
    BUTTONS.into_iter().find(|(name, ..)| *name == visit.text("action")).ok_or_else(|| visit.unknown_action())
}

fn buttons(state: Option<JobState>) -> Vec<Button> {
    BUTTONS
        .into_iter()
        .filter(|(.., action)| state.is_none_or(|state| action.states().contains(&state)))
        .collect()
}
