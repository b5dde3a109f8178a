//! Which jobs a search is for, and where its next page starts.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::job::{JobId, JobKey, JobType, QueueName, TenantName};
use crate::model::{JobState, Position};
use crate::time::DbTime;

/// Which jobs to find or act on. Every condition that is set must hold, and the default is all jobs.
///
/// Later releases may add conditions, so end a literal with the default:
///
/// ```
/// use fusee::{JobFilter, JobState};
///
/// let dead_mail = JobFilter { state: Some(JobState::Dead), queue: Some("mail".parse()?), ..JobFilter::default() };
/// # Ok::<(), fusee::Error>(())
/// ```
#[derive(Clone, Debug, Default, Serialize)]
#[expect(missing_docs, reason = "each field is the condition of its name")]
pub struct JobFilter {
    pub id: Option<JobId>,
    pub state: Option<JobState>,
    pub job_type: Option<JobType>,
    pub queue: Option<QueueName>,
    pub tenant: Option<TenantName>,
    pub business_key: Option<JobKey>,
    /// The whole of [`JobInfo::cause`](crate::JobInfo::cause).
    pub cause: Option<String>,
    /// Any part of the job's latest error, in either case. No index serves it, so narrow a large search by state or type.
    pub error_text: Option<String>,
    /// The join that waits for the job.
    pub member_of: Option<JobId>,
    /// To the millisecond, by the clock of the process that enqueued the job.
    pub enqueued_before: Option<DateTime<Utc>>,
    /// Included.
    pub due_from: Option<DateTime<Utc>>,
    /// Not included.
    pub due_before: Option<DateTime<Utc>>,
}

/// A job's place in a list, from which the next page goes on. It stays good after the job has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bookmark {
    /// The job's place in due order when it was listed.
    pub(crate) position: Position,
    pub(crate) id: JobId,
}

impl JobFilter {
    pub(crate) fn id(id: JobId) -> Self {
        Self { id: Some(id), ..Self::default() }
    }

    /// The order of a list of jobs. Without a state it is by id, because a job's due time changes as it is retried,
    /// and paging by due time would then miss it or show it twice.
    pub(crate) fn compare(&self, a: Bookmark, b: Bookmark) -> Ordering {
        match self.state {
            None => a.id.cmp(&b.id),
            Some(_) if self.is_latest_first() => b.cmp(&a),
            Some(_) => a.cmp(&b),
        }
    }

    pub(crate) fn is_latest_first(&self) -> bool {
        self.state.is_some_and(JobState::has_ended)
    }
}

/// The conditions that are set.
impl fmt::Display for JobFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut conditions = serde_json::to_value(self).unwrap_or_default();
        conditions
            .as_object_mut()
            .into_iter()
            .for_each(|conditions| conditions.retain(|_, value| !value.is_null()));
        conditions.fmt(f)
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}_{}", self.position.seq, self.position.due_at.0, self.id.0.simple())
    }
}

impl FromStr for Bookmark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = |mut parts: std::str::SplitN<'_, char>| {
            let (seq, due_at) = (parts.next()?.parse().ok()?, DbTime(parts.next()?.parse().ok()?));
            Some(Self { position: Position { due_at, seq }, id: parts.next()?.parse().ok()? })
        };
        let refuse = || Error::Invalid(format!("{text:?} is not a bookmark from an earlier page"));
        read(text.splitn(3, '_')).ok_or_else(refuse)
    }
}

impl Serialize for Bookmark {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
