//! Handlers that take several jobs of their type in one call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::handler::{decode, encoder};
use super::{Client, Context, Handler};
use crate::executor::{BatchResult, Batching, Inputs, Returned, Runner, catch_panic, catch_panic_async};
use crate::job::{Job, JobError, JobResult, JobType};
use crate::store::DatabaseConnection;
use crate::time::LONGEST_DELAY;

pub(super) const LARGEST_BATCH: usize = 10_000;

/// One job of a batch. Unless it is given an outcome of its own, it gets the one that the handler returns.
pub struct BatchJob<J> {
    /// Its payload.
    pub payload: J,
    /// Its id, attempt and so on.
    pub context: Context,
    outcomes: Outcomes,
    place: usize,
}

/// The outcomes that the jobs of one call have been given by themselves.
#[derive(Clone)]
struct Outcomes(Arc<Mutex<Vec<Option<Returned>>>>);

impl<J> BatchJob<J> {
    /// Fails this job's attempt, or with a [`JobError`] snoozes it or gives it up. The others are not affected.
    pub fn fail(&self, error: impl Into<JobError>) {
        self.end(Err(error.into()));
    }

    /// Finishes this job, with a value for whoever [waits for it](Client::wait_for). Unless the handler is
    /// transactional, that stands even if it then returns an error.
    pub fn finish(&self, value: impl Serialize) {
        self.end(encoder(self.context.lease())(Ok(value)));
    }

    fn end(&self, outcome: Returned) {
        // A job that is kept beyond its handler's return has no place left.
        if let Some(own) = self.outcomes.0.lock().get_mut(self.place) {
            *own = Some(outcome);
        }
    }
}

impl<J: fmt::Debug> fmt::Debug for BatchJob<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchJob").field("payload", &self.payload).field("context", &self.context).finish()
    }
}

impl Outcomes {
    /// Decodes a call's jobs. One whose payload does not fit fails by itself, and is left out.
    fn open<J: Job>(inputs: Inputs, client: &Client) -> (Self, Vec<BatchJob<J>>) {
        let (outcomes, mut jobs) = (Self(Mutex::new(vec![None; inputs.len()]).into()), Vec::new());
        for (place, (json, attempt)) in inputs.into_iter().enumerate() {
            match catch_panic(|| Ok(decode(json)?)) {
                Ok(payload) => {
                    let context = Context::new(attempt, client);
                    jobs.push(BatchJob { payload, context, outcomes: outcomes.clone(), place });
                }
                Err(error) => outcomes.0.lock()[place] = Some(Err(error)),
            }
        }
        (outcomes, jobs)
    }

    fn close(self, rest: JobResult) -> BatchResult {
        BatchResult { own: std::mem::take(&mut self.0.lock()), rest }
    }
}

/// Runs an async handler, and drops it once all of its jobs must stop.
async fn until_all_stop<J, F: Future<Output = JobResult>>(
    jobs: Vec<BatchJob<J>>,
    handler: impl FnOnce(Vec<BatchJob<J>>) -> F,
) -> JobResult {
    let contexts: Vec<_> = jobs.iter().map(|job| job.context.clone()).collect();
    let Some((last, others)) = contexts.split_last() else { return Ok(()) };
    let all_stopped = async {
        for context in others {
            context.stopped().await;
        }
        last.stopped().await
    };
    tokio::select! {
        biased;
        result = handler(jobs) => result,
        reason = all_stopped => Err(reason.into()),
    }
}

impl Handler {
    /// Takes up to `most` jobs in one call, on a pool thread. The first job of a batch waits up to `wait` for more.
    ///
    /// [`BatchJob::fail`] and [`BatchJob::finish`] give a job its own outcome, and the others get the one that is returned.
    /// If that is an error or a panic, the handler is called again with each half of those, until the job at fault is
    /// alone. Only that one spends an attempt. `most` is from 1 to 10,000.
    pub fn batch<J: Job>(
        most: usize,
        wait: Duration,
        handler: impl Fn(Vec<BatchJob<J>>) -> JobResult + Send + Sync + 'static,
    ) -> Self {
        Self::of_batches::<J>(most, wait, |client| {
            Runner::BlockingBatch(Box::new(move |inputs| {
                let (outcomes, jobs) = Outcomes::open(inputs, &client);
                outcomes.close(if jobs.is_empty() { Ok(()) } else { catch_panic(|| handler(jobs)) })
            }))
        })
    }

    /// As [`Handler::batch`], on tokio. It is dropped at its timeout, at the shutdown deadline, or once all of its jobs
    /// are cancelled.
    pub fn asynchronous_batch<J: Job, F>(
        most: usize,
        wait: Duration,
        handler: impl Fn(Vec<BatchJob<J>>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = JobResult> + Send + 'static,
    {
        let handler = Arc::new(handler);
        Self::of_batches::<J>(most, wait, |client| {
            Runner::AsyncBatch(Box::new(move |inputs| {
                let ((outcomes, jobs), handler) = (Outcomes::open(inputs, &client), handler.clone());
                Box::pin(
                    async move { outcomes.close(catch_panic_async(until_all_stop(jobs, &*handler)).await) },
                )
            }))
        })
    }

    /// As [`Handler::batch`], inside one transaction that finishes all of the jobs, so its writes take effect exactly once.
    ///
    /// If any job fails, is cancelled or has lost its lock, all writes are rolled back, and the handler is called again
    /// with the others.
    pub fn transactional_batch<J: Job, C: DatabaseConnection>(
        most: usize,
        wait: Duration,
        handler: impl Fn(Vec<BatchJob<J>>, &mut C) -> JobResult + Send + Sync + 'static,
    ) -> Self {
        let plain = Self::of_batches::<J>(most, wait, |client| {
            Runner::Transactional(Box::new(move |inputs, transaction| {
                let (given, (outcomes, jobs)) = (inputs.len(), Outcomes::open(inputs, &client));
                // After a payload that does not fit, the transaction is rolled back whatever the handler does.
                let call =
                    || if jobs.len() < given { Ok(()) } else { handler(jobs, transaction.connection()) };
                outcomes.close(catch_panic(call))
            }))
        });
        Self { database: Some(C::KIND), ..plain }
    }

    fn of_batches<J: Job>(
        most: usize,
        wait: Duration,
        bind: impl FnOnce(Client) -> Runner + Send + 'static,
    ) -> Self {
        Self {
            batching: Some(Batching { most, wait: wait.min(LONGEST_DELAY) }),
            ..Self::new(JobType::new(J::TYPE), bind)
        }
    }
}
