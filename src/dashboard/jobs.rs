//! The pages about jobs.

use std::time::Duration;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::actions::{Button, buttons};
use super::visit::{PAGE, Visit, cut_to, render};
use super::workflow::Timeline;
use super::{filter, view};
use crate::{
    Bookmark, Count, Error, InboxGroup, JobDetail, JobFilter, JobId, JobInfo, JobState, JobType, Reason,
    Result, StepState,
};

const MOST_COUNTED: u32 = 10_000;
const MOST_RUNNING: u32 = 500;

#[derive(Template)]
#[template(path = "jobs.html")]
struct List<'a> {
    visit: &'a Visit,
    jobs: Vec<JobInfo>,
    count: Count,
    /// Where the next page starts, if there is one.
    next: Option<Bookmark>,
    inbox: Vec<InboxGroup>,
    buttons: Vec<Button>,
}

#[derive(Template)]
#[template(path = "job.html")]
struct Detail<'a> {
    visit: &'a Visit,
    job: JobDetail,
    reason: Reason,
    result: Option<String>,
    timeline: Timeline,
    buttons: Vec<Button>,
}

#[derive(Template)]
#[template(path = "gone.html")]
struct Gone<'a> {
    visit: &'a Visit,
    id: JobId,
    ending: Option<Ending>,
}

/// How a job that keeps its result has ended.
struct Ending {
    state: JobState,
    /// Its value or its error, redacted.
    text: Option<String>,
}

pub(super) fn list(visit: &Visit) -> Result<Response> {
    let (filter, after, mut client) = (filter::read(visit)?, visit.optional("after")?, visit.client().jobs());
    // Running jobs are slow to find and few, so one search both lists and counts them.
    let is_counted_here = filter.state == Some(JobState::Running) && after.is_none();
    let mut jobs = client.find(&filter, after, if is_counted_here { MOST_RUNNING } else { PAGE + 1 })?;
    let found = jobs.len() as u64;
    let next = cut_to(&mut jobs, PAGE).then(|| jobs[jobs.len() - 1].bookmark);
    let count = match next.or(after) {
        Some(_) if !is_counted_here => client.count(&filter, MOST_COUNTED)?,
        _ if found == u64::from(MOST_RUNNING) => Count::AtLeast(found),
        _ => Count::Exactly(found),
    };
    render(List { visit, jobs, count, next, inbox: inbox(visit, &filter)?, buttons: buttons(filter.state) })
}

/// The overview counts the inbox's rows among the jobs, so a list that it links to must account for them.
fn inbox(visit: &Visit, JobFilter { state, queue, job_type, .. }: &JobFilter) -> Result<Vec<InboxGroup>> {
    let fits = |group: &InboxGroup| {
        state.is_none_or(|state| state == group.state)
            && queue.as_ref().is_none_or(|queue| *queue == group.queue)
            && job_type.as_ref().is_none_or(|job_type| *job_type == group.job_type)
    };
    Ok(visit.client().inbox()?.into_iter().filter(fits).take(PAGE as usize).collect())
}

pub(super) fn detail(visit: &Visit) -> Result<Response> {
    let (mut jobs, id) = (visit.client().jobs(), visit.required::<JobId>("id")?);
    let Some((job, reason)) = jobs.get(id)?.zip(jobs.explain(id)?) else {
        let ending = ending(visit, id, &"unknown".parse()?)?;
        let is_known = ending.is_some() || visit.changed().is_some();
        let status = if is_known { StatusCode::OK } else { StatusCode::NOT_FOUND };
        return Ok((status, render(Gone { visit, id, ending })?).into_response());
    };
    let result = match job.state {
        JobState::Finished => ending(visit, id, &job.job_type)?.and_then(|ending| ending.text),
        _ => None,
    };
    let timeline = Timeline::read(visit, id)?;
    render(Detail { visit, buttons: buttons(Some(job.state)), job, reason, result, timeline })
}

fn ending(visit: &Visit, id: JobId, job_type: &JobType) -> Result<Option<Ending>> {
    let (state, text) = match visit.client().wait_for::<serde_json::Value>(id, Duration::ZERO) {
        Ok(value) => (JobState::Finished, Some(value.to_string())),
        Err(Error::JobFailed { error, .. }) => (JobState::Dead, Some(error)),
        Err(Error::JobCancelled(_)) => (JobState::Cancelled, None),
        Err(Error::NotFound(_) | Error::JobUnfinished(_) | Error::Invalid(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    Ok(Some(Ending { state, text: text.map(|text| visit.private(job_type, &text)) }))
}
