//! Typed handlers, as applications write them.

use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::Serialize;

use super::{Client, Context};
use crate::config::{DatabaseKind, HandlerConfig};
use crate::error::Result;
use crate::executor::{Attempt, BatchResult, Batching, Lease, Returned, Runner, catch_panic, program};
use crate::job::{Job, JobResult, JobType, RetryPolicy, payload};
use crate::store::DatabaseConnection;
use crate::time::LONGEST_DELAY;

/// The code for one job type, with its options.
///
/// A handler returns `Ok(())` to finish its job. An error or a panic fails the attempt, and [`JobError`] can also
/// snooze the job or give it up. The `fusee.handler.TYPE.*` settings override the options given here.
///
/// [`JobError`]: crate::JobError
#[must_use]
pub struct Handler {
    pub(super) job_type: Result<JobType>,
    pub(super) options: HandlerConfig,
    /// The database whose connection type it takes, if it takes one.
    pub(super) database: Option<DatabaseKind>,
    pub(super) batching: Option<Batching>,
    pub(super) shares_commits: bool,
    /// Makes the runner. That waits until the engine is open, because each [`Context`] needs the engine's client.
    pub(super) bind: Box<dyn FnOnce(Client) -> Runner + Send>,
}

impl Handler {
    /// Runs on a pool thread, where it may block. Nothing can end it, so a long one should watch its [`Context`].
    pub fn blocking<J: Job>(handler: impl Fn(J, &Context) -> JobResult + Send + Sync + 'static) -> Self {
        Self::blocking_with_result(handler)
    }

    /// As [`Handler::blocking`], with a value for whoever [waits for the job](Client::wait_for).
    pub fn blocking_with_result<J: Job, T: Serialize>(
        handler: impl Fn(J, &Context) -> JobResult<T> + Send + Sync + 'static,
    ) -> Self {
        Self::new(JobType::new(J::TYPE), |client| {
            Runner::Blocking(Box::new(move |json, attempt| {
                encoder(&attempt.lease)(handler(decode(json)?, &Context::new(attempt, &client)))
            }))
        })
    }

    /// Runs on tokio, and holds no thread while it waits. At a timeout or the shutdown deadline it is dropped.
    pub fn asynchronous<J: Job, F>(handler: impl Fn(J, Context) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = JobResult> + Send + 'static,
    {
        Self::asynchronous_with_result(handler)
    }

    /// As [`Handler::asynchronous`], with a value for whoever [waits for the job](Client::wait_for).
    pub fn asynchronous_with_result<J: Job, T: Serialize + 'static, F>(
        handler: impl Fn(J, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = JobResult<T>> + Send + 'static,
    {
        Self::new(JobType::new(J::TYPE), |client| {
            Runner::Async(Box::new(move |json, attempt| match (decode(json), encoder(&attempt.lease)) {
                (Ok(job), encode) => Box::pin(handler(job, Context::new(attempt, &client)).map(encode)),
                (Err(error), _) => Box::pin(std::future::ready(Err(error.into()))),
            }))
        })
    }

    /// Runs on a pool thread, inside the transaction that finishes its job, so its writes take effect exactly once.
    ///
    /// Anything but `Ok(())` rolls them back. Enqueue further jobs in the same commit with [`Client::within`].
    pub fn transactional<J: Job, C: DatabaseConnection>(
        handler: impl Fn(J, &mut C, &Context) -> JobResult + Send + Sync + 'static,
    ) -> Self {
        Self::transactional_with_result(handler)
    }

    /// As [`Handler::transactional`], with a value for whoever [waits for the job](Client::wait_for).
    pub fn transactional_with_result<J: Job, C: DatabaseConnection, T: Serialize>(
        handler: impl Fn(J, &mut C, &Context) -> JobResult<T> + Send + Sync + 'static,
    ) -> Self {
        let plain = Self::new(JobType::new(J::TYPE), |client| {
            Runner::Transactional(Box::new(move |inputs, transaction| {
                let mut call = |(json, attempt): (String, Attempt)| {
                    let (encode, span) = (encoder(&attempt.lease), attempt.lease.span.get());
                    let context = Context::new(attempt, &client);
                    span.in_scope(|| encode(handler(decode(json)?, transaction.connection(), &context)))
                };
                let own = inputs.into_iter().map(|input| Some(catch_panic(|| call(input)))).collect();
                BatchResult { own, rest: Ok(()) }
            }))
        });
        Self { database: Some(C::KIND), ..plain }
    }

    pub(super) fn program(job_type: &JobType, words: Vec<String>) -> Self {
        Self::new(Ok(job_type.clone()), |_| {
            Runner::Blocking(Box::new(move |json, attempt| program::run(&words, json, &attempt)))
        })
    }

    /// A worker can only lock a job, so each firing of a timer enqueues one.
    pub(super) fn external(job_type: &JobType) -> Self {
        let mut handler = Self::new(Ok(job_type.clone()), |client| {
            Runner::Blocking(Box::new(move |json, attempt| {
                Ok(client.enqueue_for_firing(&attempt.lease, json).map(|()| None)?)
            }))
        });
        handler.options.is_external = true;
        handler
    }

    pub(crate) fn new(
        job_type: Result<JobType>,
        bind: impl FnOnce(Client) -> Runner + Send + 'static,
    ) -> Self {
        Self {
            job_type,
            options: HandlerConfig::default(),
            database: None,
            batching: None,
            shares_commits: false,
            bind: Box::new(bind),
        }
    }

    /// Handles this type in place of its payload's own, as when several subscriptions share a payload.
    pub fn for_type(self, job_type: impl AsRef<str>) -> Self {
        Self { job_type: job_type.as_ref().parse(), ..self }
    }

    /// Replaces `fusee.retry` for this type.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.options.retry = Some(policy);
        self
    }

    /// Replaces `fusee.timeout`, the limit on one attempt, for this type. `None` is no limit. A workflow has no
    /// limit as a whole, and this one is for each of its steps.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.options.timeout = Some(limit.into().map(|limit| limit.min(LONGEST_DELAY)));
        self
    }

    /// Lets a [transactional](Handler::transactional) handler's short jobs share a transaction and its commit, each behind
    /// a savepoint. That is several times faster under load, and each job's writes still take effect exactly once. For a
    /// [workflow](Handler::workflow), it does the same for the transactional steps of different runs.
    ///
    /// What belongs to a transaction is then shared too: its locks, its `SET LOCAL` and its `now()`. A job that fails in
    /// company is called again alone, in the same attempt.
    pub fn share_commits(self) -> Self {
        Self { shares_commits: true, ..self }
    }

    /// Never starts a job twice, unless it snoozes. Each start is committed first, and a failure, a crash or a
    /// shutdown that cuts it off makes the job a dead letter.
    pub fn at_most_once(mut self) -> Self {
        self.options.at_most_once = Some(true);
        self
    }
}

/// Encodes a handler's value, if someone may want it. A value of no size, such as `()`, is worth storing only for
/// someone who is known to wait, and leaving it out keeps a job with a key on the fast paths.
pub(super) fn encoder<T: Serialize>(lease: &Lease) -> impl FnOnce(JobResult<T>) -> Returned + use<T> {
    let flags = lease.stored_flags;
    let is_wanted = if size_of::<T>() == 0 { flags.is_awaited() } else { flags.may_be_awaited() };
    move |result| result.and_then(|value| is_wanted.then(|| payload::encode_value(&value)).transpose())
}

/// Decodes a payload and frees its text before the handler runs.
///
/// A payload is in memory twice meanwhile. Large ones take turns, or together they would double the bound on memory.
pub(crate) fn decode<J: Job>(json: String) -> Result<J> {
    static LARGE_PAYLOAD_TURN: Mutex<()> = Mutex::new(());
    let _turn = (json.len() >= payload::LARGE_BYTES).then(|| LARGE_PAYLOAD_TURN.lock());
    let job = payload::decode(&json);
    drop(json);
    job
}
