//! A job on its way into the database.

use std::borrow::Cow;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Job, JobId, JobType, QueueName, RetryPolicy, payload};
use crate::error::{Error, Result};
use crate::time::LONGEST_DELAY;

/// A job with its options. Any [`Job`] converts into one that runs as soon as possible.
///
/// A bad payload or option is reported by the call that enqueues the job, or by [`NewJob::check`].
///
/// ```
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Remind { order: u64 }
/// # impl fusee::Job for Remind { const TYPE: &str = "remind"; }
/// use std::time::Duration;
///
/// let job = fusee::NewJob::new(&Remind { order: 7 }).after(Duration::from_secs(3600)).queue("mail");
/// assert!(job.check().is_ok());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NewJob(Result<ValidJob>);

/// A job that every database will accept.
#[derive(Clone, Debug)]
pub(crate) struct ValidJob {
    /// Nil until the job is enqueued, so that each clone of a [`NewJob`] is a job of its own.
    pub id: JobId,
    pub job_type: JobType,
    pub queue: QueueName,
    pub priority: i32,
    pub due: Due,
    pub retry: Option<String>,
    pub payload: String,
    /// A timer of the timer service has one.
    pub series: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Now,
    /// Counted by the database's clock.
    After(Duration),
    At(DateTime<Utc>),
}

impl NewJob {
    /// A job of `J`'s type with this payload.
    pub fn new<J: Job>(job: &J) -> Self {
        Self::with_payload(J::TYPE.into(), payload::encode(job))
    }

    /// A job whose type has no Rust type here, such as one that a program handles.
    pub fn from_json(job_type: impl Into<Cow<'static, str>>, json: impl Into<String>) -> Self {
        let json = json.into();
        Self::with_payload(job_type.into(), payload::check(&json).map(|()| json))
    }

    fn with_payload(job_type: Cow<'static, str>, payload: Result<String>) -> Self {
        Self(JobType::new(job_type).and_then(|job_type| {
            Ok(ValidJob {
                id: JobId(uuid::Uuid::nil()),
                job_type,
                queue: QueueName::default(),
                priority: 0,
                due: Due::Now,
                retry: None,
                payload: payload?,
                series: None,
            })
        }))
    }

    /// Makes it a timer job, due at this time by the database's clock.
    pub fn at(self, due: DateTime<Utc>) -> Self {
        self.change(|job| job.due = Due::At(due))
    }

    /// Makes it a timer job, due this long after it is inserted. The limit is 1000 years.
    pub fn after(self, delay: Duration) -> Self {
        if delay > LONGEST_DELAY {
            return Self(Err(Error::Invalid("the delay is more than 1000 years".to_owned())));
        }
        self.change(|job| job.due = Due::After(delay))
    }

    /// Within a queue, higher priorities start first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.change(|job| job.priority = priority)
    }

    /// Puts it in a queue other than `default`. Queues take turns, so one's backlog starves no other.
    pub fn queue(self, queue: impl Into<Cow<'static, str>>) -> Self {
        match QueueName::new(queue) {
            Ok(queue) => self.change(|job| job.queue = queue),
            Err(error) => Self(Err(error)),
        }
    }

    /// Replaces the retry policy of the job's type, for this job.
    pub fn retry(self, policy: &RetryPolicy) -> Self {
        self.change(|job| job.retry = Some(policy.to_string()))
    }

    /// The error that enqueueing this job would give, found without a database.
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().map(drop).map_err(Error::clone)
    }

    fn change(mut self, change: impl FnOnce(&mut ValidJob)) -> Self {
        if let Ok(job) = &mut self.0 {
            change(job);
        }
        self
    }

    pub(crate) fn into_unnumbered(self) -> Result<ValidJob> {
        self.0
    }

    pub(crate) fn into_valid(self) -> Result<ValidJob> {
        self.0.map(|job| ValidJob { id: JobId::generate(), ..job })
    }
}

impl<J: Job> From<J> for NewJob {
    fn from(job: J) -> Self {
        Self::new(&job)
    }
}
