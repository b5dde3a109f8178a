//! A step that runs the application's code.

use std::fmt;
use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Awaited, Shared};
use super::history::{Call, Turn};
use super::trial::Trial;
use crate::config::Timeout;
use crate::engine::Context;
use crate::job::{JobError, JobResult, RetryPolicy, payload};
use crate::model::{StepKey, StepKind};
use crate::store::Transaction;
use crate::time::LONGEST_DELAY;

/// A step's value as JSON.
pub(super) type Value = JobResult<Arc<str>>;
pub(super) type BlockingFn = dyn Fn(&Context) -> Value + Send + Sync;
pub(super) type TransactionalFn = dyn Fn(&mut Transaction<'_>, &Context) -> Value + Send + Sync;

pub(super) enum Body<'a> {
    Async(Box<dyn FnMut(Context) -> BoxFuture<'a, Value> + Send + 'a>),
    Blocking(Arc<BlockingFn>),
    Transactional(Arc<TransactionalFn>),
}

/// A step of a [`Workflow`](crate::Workflow). It runs when it is awaited, and gives its value once that is committed.
///
/// Once it is out of attempts, it gives an error. That is recorded too, so the code can handle it like any other result.
#[must_use = "a step does nothing unless it is awaited, or passed to `Workflow::compensate`"]
pub struct Step<'a, T> {
    plan: Option<Plan<'a>>,
    running: Option<BoxFuture<'a, JobResult<T>>>,
}

pub(super) struct Plan<'a> {
    pub shared: Arc<Shared>,
    /// `None` if asking for the step has halted the workflow.
    key: Option<StepKey>,
    pub kind: StepKind,
    body: Body<'a>,
    pub retry: Option<RetryPolicy>,
    pub timeout: Option<Timeout>,
}

impl<'a, T> Step<'a, T> {
    pub(super) fn new(shared: &Arc<Shared>, name: &str, kind: StepKind, body: Body<'a>) -> Self {
        let (shared, key) = (shared.clone(), shared.next_key(name));
        Self { plan: Some(Plan { shared, key, kind, body, retry: None, timeout: None }), running: None }
    }

    /// Replaces the workflow's retry policy, for this step.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.plan_mut().retry = Some(policy);
        self
    }

    /// Replaces the workflow's timeout, the limit on one attempt, for this step. `None` is no limit.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.plan_mut().timeout = Some(limit.into().map(|limit| limit.min(LONGEST_DELAY)));
        self
    }

    fn plan_mut(&mut self) -> &mut Plan<'a> {
        self.plan.as_mut().expect("a step cannot be changed once it has been polled")
    }
}

impl<T: DeserializeOwned + Send + 'static> Step<'static, T> {
    /// Registers the step as a compensation, and returns the future that runs it.
    pub(super) fn into_compensation(mut self) -> Option<BoxFuture<'static, JobResult>> {
        self.plan_mut().kind = StepKind::Compensation;
        let plan = self.plan.take()?;
        let awaited = plan.claim()?;
        Some(Box::pin(async move {
            awaited.shared.history.lock().schedule(&awaited.key);
            plan.run::<serde::de::IgnoredAny>(Some(awaited)).await.map(drop)
        }))
    }
}

impl<'a, T: DeserializeOwned + Send + 'a> Future for Step<'a, T> {
    type Output = JobResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<JobResult<T>> {
        if let Some(plan) = self.plan.take() {
            let awaited = plan.claim();
            self.running = Some(Box::pin(plan.run(awaited)));
        }
        self.running.as_mut().expect("set as the plan was taken").as_mut().poll(context)
    }
}

impl<T> fmt::Debug for Step<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").finish_non_exhaustive()
    }
}

/// Encodes a step's value. One that could not be read back is refused now, or it would halt its workflow for good.
pub(super) fn encode<T: Serialize + DeserializeOwned>(result: JobResult<T>) -> Value {
    let json = payload::encode_value(&result?)?;
    let check =
        payload::decode::<T>(&json).map_err(|error| JobError::give_up(payload::about_a_value(&error)));
    check.map(|_| json)
}

impl Plan<'_> {
    fn claim(&self) -> Option<Awaited> {
        Some(Awaited::claim(self.shared.clone(), self.key.clone()?, Call::new(self.kind)))
    }

    async fn run<T: DeserializeOwned>(mut self, awaited: Option<Awaited>) -> JobResult<T> {
        let Some(mut awaited) = awaited else { return pending().await };
        loop {
            let trial = match awaited.turn().await {
                Turn::Ended(entry) => return self.shared.value_of(entry).await,
                Turn::Start(number) => Trial::new(&self, &awaited.key, number),
            };
            match &mut self.body {
                Body::Async(body) => trial.run_async(body).await,
                Body::Blocking(body) => trial.run_blocking(body.clone()),
                Body::Transactional(body) => trial.transact(body.clone()),
            }
        }
    }
}
