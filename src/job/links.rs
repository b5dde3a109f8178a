//! What ties a job to others. A job with none of this takes the plain paths, and pays for none of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{JobId, JobKey, ValidJob};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Links {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive: Option<JobKey>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_strict: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique: Option<JobKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub business: Option<JobKey>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_join: bool,
    /// The job that had started when this one took its unique key. This one is a join that waits for it to end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predecessor: Option<JobId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow_up: Option<Box<ValidJob>>,
    /// The workflow that waits for this job's result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow: Option<JobId>,
    /// For a debounced job that has a longest wait: how much later than its due time an update may still make it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leeway: Option<Duration>,
    /// These four matter only as the job is enqueued.
    #[serde(skip)]
    pub replaces: bool,
    /// Whether it replaces only a job that has never been tried. A failed firing would otherwise lose its retries.
    #[serde(skip)]
    pub spares_tried: bool,
    /// The job whose handler enqueues this one.
    #[serde(skip)]
    pub parent: Option<JobId>,
    #[serde(skip)]
    pub members: Vec<JobId>,
}

impl Links {
    /// Whether the job has rows of its own in the keys table.
    pub fn has_keys(&self) -> bool {
        self.unique.is_some() || self.business.is_some()
    }

    /// These links with the business key, the follow-up and the kind of order that a replacement names, if any.
    pub fn replaced_by(&self, new: &Self) -> Self {
        Self {
            is_strict: if new.exclusive.is_some() { new.is_strict } else { self.is_strict },
            business: new.business.as_ref().or(self.business.as_ref()).cloned(),
            follow_up: new.follow_up.as_ref().or(self.follow_up.as_ref()).cloned(),
            ..self.clone()
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data")
    }

    /// Text that cannot be read counts as no links, so that it cannot fail the batch around it.
    pub fn from_column(json: Option<String>) -> Option<Box<Self>> {
        serde_json::from_str(&json?).ok()
    }
}
