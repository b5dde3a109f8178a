//! The part of a job's page that shows a workflow's steps, and the actions that only workflows have.

use std::time::Duration;

use axum::response::Response;

use super::visit::{PAGE, Visit, cut_to};
use crate::{JobId, Result, Signal, StepInfo};

/// One page of a history, the latest step first.
pub(super) struct Timeline {
    /// Each with the time since the history's entry before it. In code that runs one step at a time, that is its duration.
    pub steps: Vec<(StepInfo, Option<Duration>)>,
    /// Where the page of earlier steps starts, if there is one.
    pub next: Option<u64>,
}

impl Timeline {
    pub fn read(visit: &Visit, id: JobId) -> Result<Self> {
        let found = visit.client().jobs().latest_steps(id, visit.optional("after")?, PAGE + 1)?;
        let earlier = found.iter().skip(1).map(|step| Some(step.at)).chain([None]);
        let with_time = |(step, earlier): (&StepInfo, Option<_>)| {
            (step.clone(), earlier.and_then(|at: chrono::DateTime<chrono::Utc>| (step.at - at).to_std().ok()))
        };
        let mut steps: Vec<_> = found.iter().zip(earlier).map(with_time).collect();
        Ok(Self { next: cut_to(&mut steps, PAGE).then(|| steps[steps.len() - 1].0.place()), steps })
    }
}

pub(super) fn signal(visit: &Visit, id: JobId) -> Result<Response> {
    let json = visit.optional("payload")?.unwrap_or_else(|| "null".to_owned());
    visit.client().signal(id, Signal::from_json(visit.required::<String>("name")?, json))?;
    visit.done(1)
}

pub(super) fn restart(visit: &Visit, id: JobId) -> Result<Response> {
    let (step, occurrence): (_, u32) = (visit.text("step"), visit.required("occurrence")?);
    let facts = vec![
        ("From the step", format!("{step} ({occurrence})")),
        ("Effect", "This step and all later ones are forgotten, and run again".to_owned()),
    ];
    visit.unconfirmed("Restart", format!("the workflow {}", id.short()), facts).unwrap_or_else(|| {
        visit.client().jobs().restart_from(id, step, Some(occurrence))?;
        visit.done(1)
    })
}
