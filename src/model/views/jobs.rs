//! Stored jobs, as users are shown them.

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::job::{Failure, JobId, JobKey, JobType, Metadata, QueueName, TenantName};
use crate::model::{Bookmark, JobState};

/// One stored job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// Its identity.
    pub id: JobId,
    /// Its type.
    pub job_type: JobType,
    /// Its queue.
    pub queue: QueueName,
    /// Its tenant.
    pub tenant: Option<TenantName>,
    /// Its priority.
    pub priority: i32,
    /// Where it stands.
    pub state: JobState,
    /// When it is or was due. For one that is dead or has ended, when that happened. For a workflow that waits without
    /// a time limit, the end of the year 9999.
    pub due_at: DateTime<Utc>,
    /// How many attempts have failed.
    pub attempts: u32,
    /// Its exclusive key.
    pub exclusive_key: Option<JobKey>,
    /// Its unique key.
    pub unique_key: Option<JobKey>,
    /// Its business key.
    pub business_key: Option<JobKey>,
    /// The line that names its latest error, with `#` in place of numbers, ids and e-mail addresses.
    pub cause: Option<String>,
    /// Its place in a list.
    pub bookmark: Bookmark,
}

/// One stored job, with the parts that may be large. It dereferences to its [`JobInfo`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobDetail {
    /// What a list shows of it.
    #[serde(flatten)]
    pub info: JobInfo,
    /// Its payload, as JSON text.
    pub payload: String,
    /// Its metadata.
    pub metadata: Metadata,
    /// Its errors, oldest first. Past 128 Ki characters in all, the oldest are dropped.
    pub failures: Vec<Failure>,
    /// What its handler last gave to [`Context::report_progress`](crate::Context::report_progress), as JSON text.
    pub progress: Option<String>,
    /// Whether it has been cancelled, and its handler or its compensations have yet to end.
    pub is_cancelling: bool,
    /// The workflow that waits for its result.
    pub workflow: Option<JobId>,
}

impl std::ops::Deref for JobDetail {
    type Target = JobInfo;

    fn deref(&self) -> &JobInfo {
        &self.info
    }
}
