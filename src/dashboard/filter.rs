//! The conditions of the job list, as its form and its address carry them.

use super::visit::{Facts, Visit, address};
use crate::{Error, JobFilter, JobId, Result};

/// Each field's name and label.
const FIELDS: [(&str, &str); 11] = [
    ("state", "State"),
    ("type", "Type"),
    ("queue", "Queue"),
    ("tenant", "Tenant"),
    ("key", "Id or business key"),
    ("error", "Error contains"),
    ("cause", "Cause"),
    ("group", "Group of dead letters"),
    ("join", "Member of the join"),
    ("from", "Due from (UTC)"),
    ("before", "Due before (UTC)"),
];

pub(super) fn read(visit: &Visit) -> Result<JobFilter> {
    let id = job_named(visit, visit.text("key"))?;
    let error_text = visit.optional("error")?;
    let cause = Some(visit.text("cause").to_owned()).filter(|cause| !cause.is_empty());
    if visit.hides_errors() && (error_text.is_some() || cause.is_some()) {
        return Err(Error::Invalid(
            "errors are hidden on this dashboard, so they cannot be searched".to_owned(),
        ));
    }
    Ok(JobFilter {
        id,
        state: visit.optional("state")?,
        job_type: visit.optional("type")?,
        queue: visit.optional("queue")?,
        tenant: visit.optional("tenant")?,
        business_key: visit.optional("key")?.filter(|_| id.is_none()),
        cause: visit.optional("group")?.map(|token| cause_of(visit, token)).transpose()?.or(cause),
        error_text,
        member_of: visit.optional("join")?,
        due_from: visit.time("from")?,
        due_before: visit.time("before")?,
        enqueued_before: None,
    })
}

/// The conditions that are set.
pub(super) fn describe(visit: &Visit) -> Facts {
    let facts = FIELDS.into_iter().map(|(name, label)| (label, visit.text(name).trim().to_owned()));
    facts.filter(|(_, value)| !value.is_empty()).collect()
}

pub(super) fn address_of_list(visit: &Visit) -> String {
    address("jobs", FIELDS.map(|(name, _)| (name, visit.text(name))))
}

/// The search text is a job id only if such a job exists, because a business key can look like one too.
fn job_named(visit: &Visit, text: &str) -> Result<Option<JobId>> {
    let mut jobs = visit.client().jobs();
    match text.parse() {
        Ok(id) => Ok(jobs.get(id)?.map(|job| job.id)),
        Err(_) => jobs.expand_id(text),
    }
}

fn cause_of(visit: &Visit, token: String) -> Result<String> {
    if token == visit.token_of("") {
        return Ok(String::new());
    }
    let mut causes = visit.client().jobs().dead_letters()?.into_iter().map(|group| group.cause);
    let gone = || {
        Error::NotFound(
            "this group is empty, or its link has expired; open the dead letters again".to_owned(),
        )
    };
    causes.find(|cause| visit.token_of(cause) == token).ok_or_else(gone)
}
