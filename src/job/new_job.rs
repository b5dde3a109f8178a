//! A job on its way into the database.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{AsJob, Job, JobId, JobKey, JobType, Links, QueueName, RetryPolicy, TenantName, payload};
use crate::error::{Error, Result};
use crate::time::{DbTime, LONGEST_DELAY};

const MAX_JOIN_MEMBERS: usize = 100_000;
const MAX_METADATA_BYTES: usize = 8 << 10;

/// Text that travels with a job beside its payload, such as a trace context.
pub type Metadata = std::collections::BTreeMap<String, String>;

/// Text that cannot be read counts as none.
pub(crate) fn read_metadata(json: Option<&str>) -> Metadata {
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ValidJob {
    /// Nil until the job is enqueued, so that each clone of a [`NewJob`] is a job of its own.
    pub id: JobId,
    pub job_type: JobType,
    pub queue: QueueName,
    pub priority: i32,
    pub due: Due,
    pub retry: Option<String>,
    pub payload: String,
    /// As JSON, unless it is empty.
    pub metadata: Option<String>,
    /// A timer of the timer service has one.
    pub series: Option<String>,
    pub links: Option<Box<Links>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_result: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<TenantName>,
}

impl ValidJob {
    pub fn with_metadata(self, edit: impl FnOnce(&JobType, &mut Metadata)) -> Result<Self> {
        let mut metadata = read_metadata(self.metadata.as_deref());
        edit(&self.job_type, &mut metadata);
        match (!metadata.is_empty()).then(|| serde_json::to_string(&metadata).expect("strings")) {
            Some(json) if json.len() > MAX_METADATA_BYTES => {
                Err(Error::Invalid("the metadata is over the limit of 8 KiB".to_owned()))
            }
            metadata => Ok(Self { metadata, ..self }),
        }
    }

    /// Whether it has nothing but the usual columns, with the other's values in all but id and payload.
    #[cfg(feature = "sqlite")]
    pub fn is_plain_like(&self, other: &Self) -> bool {
        self.is_plain()
            && (&self.queue, &self.job_type, self.priority, self.due)
                == (&other.queue, &other.job_type, other.priority, other.due)
    }

    pub fn is_plain(&self) -> bool {
        [&self.retry, &self.metadata, &self.series] == [&None; 3]
            && self.links.is_none()
            && self.tenant.is_none()
            && !self.keeps_result
    }

    /// Gives this tenant to a job that names none, and the job's tenant to its follow-up in the same way.
    pub fn inherit(&mut self, tenant: Option<&TenantName>) {
        self.tenant = self.tenant.take().or_else(|| tenant.cloned());
        if let Some(follow_up) = self.links.as_mut().and_then(|links| links.follow_up.as_mut()) {
            follow_up.inherit(self.tenant.as_ref());
        }
    }

    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_ref().map(TenantName::as_str)
    }

    /// A new job from this follow-up. Its metadata names the dead letter, if there is room.
    pub fn following(&self, dead: JobId) -> Self {
        let named = self
            .clone()
            .with_metadata(|_, metadata| _ = metadata.insert("dead_job".to_owned(), dead.to_string()));
        Self { id: JobId::generate(), ..named.unwrap_or_else(|_| self.clone()) }
    }

    pub fn leeway(&self) -> Option<Duration> {
        self.links.as_ref()?.leeway
    }

    pub fn unique_key(&self) -> Option<&str> {
        Some(self.links.as_ref()?.unique.as_ref()?.as_str())
    }

    pub fn has_unique_key(&self) -> bool {
        self.unique_key().is_some()
    }

    pub fn ids_of(jobs: &[Self]) -> Vec<JobId> {
        jobs.iter().map(|job| job.id).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Due {
    Now,
    /// Counted by the database's clock.
    After(Duration),
    At(DateTime<Utc>),
}

impl Due {
    pub fn time(self, now: DbTime) -> DbTime {
        match self {
            Self::Now => now,
            Self::After(delay) => now + delay,
            Self::At(time) => DbTime::at_or_after(time),
        }
    }
}

impl NewJob {
    /// A job of `J`'s type with this payload.
    pub fn new<J: Job>(job: impl AsJob<J>) -> Self {
        Self::with_payload(JobType::new(J::TYPE), payload::encode(job.as_job()))
    }

    /// A job whose type has no Rust type here, such as one that a program handles.
    pub fn from_json(job_type: impl AsRef<str>, json: impl Into<String>) -> Self {
        let json = json.into();
        Self::with_payload(job_type.as_ref().parse(), payload::check(&json).map(|()| json))
    }

    fn with_payload(job_type: Result<JobType>, payload: Result<String>) -> Self {
        Self(job_type.and_then(|job_type| {
            Ok(ValidJob {
                id: JobId::NONE,
                job_type,
                queue: QueueName::default(),
                priority: 0,
                due: Due::Now,
                retry: None,
                payload: payload?,
                metadata: None,
                series: None,
                links: None,
                keeps_result: false,
                tenant: None,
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
    pub fn queue(self, queue: impl AsRef<str>) -> Self {
        match queue.as_ref().parse::<QueueName>() {
            Ok(queue) if queue.scheduler().is_some() => {
                Self(Err(Error::Invalid(format!("the queue name {queue} is kept for a scheduler"))))
            }
            Ok(queue) => self.change(|job| job.queue = queue),
            Err(error) => Self(Err(error)),
        }
    }

    /// Names the tenant that the job is for. Within a queue and a priority, tenants take turns, so one's backlog does
    /// not delay another's jobs. A tenant needs no declaration.
    ///
    /// A job that names none gets the tenant of the handler or workflow that enqueues it.
    pub fn tenant(self, tenant: impl AsRef<str>) -> Self {
        match tenant.as_ref().parse() {
            Ok(tenant) => self.change(|job| job.tenant = Some(tenant)),
            Err(error) => Self(Err(error)),
        }
    }

    /// Replaces the retry policy of the job's type, for this job.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        self.change(|job| job.retry = Some(policy.to_string()))
    }

    /// Adds an entry to what the handler gets from [`Context::metadata`](crate::Context::metadata). The limit is 8 KiB in all.
    pub fn metadata(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self(
            self.0.and_then(|job| {
                job.with_metadata(|_, metadata| _ = metadata.insert(name.into(), value.into()))
            }),
        )
    }

    /// Keeps its value, its last error or its cancellation for `fusee.results.keep`, so that any process can ask for
    /// that with [`Client::wait_for`](crate::Client::wait_for).
    pub fn keep_result(self) -> Self {
        self.change(|job| job.keeps_result = true)
    }

    /// Jobs with one key never run at the same time, and due ones start by priority and then in the order enqueued.
    /// A job that waits for its retry, or is dead, lets the next go.
    pub fn exclusive(self, key: impl AsRef<str>) -> Self {
        self.link(key.as_ref().parse::<JobKey>(), |links, key| links.exclusive = Some(key))
    }

    /// As [`NewJob::exclusive`], but once started, this job keeps the key through its retries and as a dead letter.
    pub fn exclusive_in_strict_order(self, key: impl AsRef<str>) -> Self {
        self.exclusive(key).link(Ok(()), |links, ()| links.is_strict = true)
    }

    /// While a job with this key is unfinished and not dead, enqueueing returns that job's id and stores nothing.
    /// Only that job's own handler can enqueue a successor, which takes the key over and waits for it to end.
    pub fn unique(self, key: impl AsRef<str>) -> Self {
        self.link(key.as_ref().parse::<JobKey>(), |links, key| links.unique = Some(key))
    }

    /// As [`NewJob::unique`], but this job's payload always runs. If the other job has not started, it gets this one's
    /// type, queue, tenant, payload, metadata, priority, retry policy and due time, and starts its attempts afresh. It also
    /// gets this one's business key and follow-up, if there are any. If it has started, or this job is a join or has another
    /// exclusive key, this job takes the key and runs once the other has ended. It does not wait for a job that is cancelled.
    pub fn unique_replacing(self, key: impl AsRef<str>) -> Self {
        self.unique(key).link(Ok(()), |links, ()| links.replaces = true)
    }

    /// Runs the job once its key has been quiet for this long, with the last payload. Each job that is enqueued with the
    /// key [replaces](NewJob::unique_replacing) the one that waits, and starts the quiet time again.
    ///
    /// With a `longest_wait`, the job runs that long after the first of these updates even if they never pause.
    pub fn debounce(
        self,
        key: impl AsRef<str>,
        quiet: Duration,
        longest_wait: impl Into<Option<Duration>>,
    ) -> Self {
        let leeway = longest_wait.into().map(|longest| {
            let too_short = || Error::Invalid("the longest wait is shorter than the quiet time".to_owned());
            longest.min(LONGEST_DELAY).checked_sub(quiet).ok_or_else(too_short)
        });
        self.unique_replacing(key)
            .after(quiet)
            .link(leeway.transpose(), |links, leeway| links.leeway = leeway)
    }

    /// A name to find it by, such as an order number.
    pub fn business_key(self, key: impl AsRef<str>) -> Self {
        self.link(key.as_ref().parse::<JobKey>(), |links, key| links.business = Some(key))
    }

    /// Makes it a join: it starts once all of these jobs, up to 100,000, have finished. If one of them becomes a dead
    /// letter or is cancelled, it becomes a dead letter that says so. A job that no longer exists counts as finished,
    /// unless it was cancelled, or deleted as a dead letter, in the last 30 days.
    pub fn after_all(self, jobs: impl IntoIterator<Item = JobId>) -> Self {
        let mut members = std::collections::BTreeSet::new();
        let fits = jobs.into_iter().all(|job| !members.insert(job) || members.len() <= MAX_JOIN_MEMBERS);
        let members = fits.then_some(members);
        let members = members
            .ok_or_else(|| Error::Invalid(format!("a join can wait for at most {MAX_JOIN_MEMBERS} jobs")));
        self.link(members, |links, members| {
            (links.is_join, links.members) = (true, members.into_iter().collect())
        })
    }

    /// Enqueues another job in the commit that first makes this one a dead letter. That one can have no unique key or
    /// join, and gets this one's id in its metadata as `dead_job`.
    pub fn on_dead<M>(self, follow_up: impl IntoJob<M>) -> Self {
        let follow_up = follow_up.into_job().0.and_then(|job| match &job.links {
            Some(links) if links.unique.is_some() || links.is_join => {
                Err(Error::Invalid("a follow-up can have no unique key and no join".to_owned()))
            }
            _ => Ok(job),
        });
        self.link(follow_up, |links, job| links.follow_up = Some(job.into()))
    }

    fn link<T>(self, value: Result<T>, set: impl FnOnce(&mut Links, T)) -> Self {
        match value {
            Ok(value) => self.change(|job| set(job.links.get_or_insert_default(), value)),
            Err(error) => Self(Err(error)),
        }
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
        let job = self.0?;
        // They share a row, and so one message to the server.
        if job.links.as_ref().is_some_and(|links| {
            links.follow_up.is_some() && job.payload.len() + links.to_json().len() > payload::MAX_BYTES
        }) {
            return Err(Error::Invalid(
                "the job and its follow-up together are over the limit of 8 MiB".to_owned(),
            ));
        }
        Ok(ValidJob { id: JobId::generate(), ..job })
    }
}

impl<J: Job> From<J> for NewJob {
    fn from(job: J) -> Self {
        Self::new(job)
    }
}

/// What can be enqueued: a [`Job`] or a [`NewJob`], by value or by reference.
///
/// The compiler infers `M`. It only keeps the implementations for values and references from overlapping.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a job", note = "implement `fusee::Job` for it")]
pub trait IntoJob<M> {
    /// The job, with default options unless it has its own.
    fn into_job(self) -> NewJob;
}

impl<T: Into<NewJob>> IntoJob<()> for T {
    fn into_job(self) -> NewJob {
        self.into()
    }
}

impl<J: Job> IntoJob<(J,)> for &J {
    fn into_job(self) -> NewJob {
        NewJob::new::<J>(self)
    }
}

impl IntoJob<NewJob> for &NewJob {
    fn into_job(self) -> NewJob {
        self.clone()
    }
}
