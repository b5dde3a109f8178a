//! A step that runs the application's code, and each attempt of it.

use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll, Wake};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, poll_immediate};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Awaited, Shared, as_code_of};
use super::driver::crashes_at;
use super::history::{Call, Exit, Turn, Verdict};
use super::wakeup::count_while_unpolled;
use crate::config::Timeout;
use crate::engine::Context;
use crate::executor::{
    Attempt, OwnTransaction, StepAttempt, StopReason, WorkflowRun, catch_panic, catch_panic_async,
};
use crate::job::{ErrorKind, Failure, JobError, JobResult, RetryPolicy, payload};
use crate::model::{StepKey, StepKind};
use crate::store::Transaction;
use crate::time::{LONGEST_DELAY, format_duration};

/// A step's value as JSON.
type Value = JobResult<Arc<str>>;
type TransactionalFn = dyn Fn(&mut Transaction<'_>, &Context) -> Value + Send + Sync;

pub(super) enum Body<'a> {
    Async(Box<dyn FnMut(Context) -> BoxFuture<'a, Value> + Send + 'a>),
    Blocking(Arc<dyn Fn(&Context) -> Value + Send + Sync>),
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

struct Plan<'a> {
    shared: Arc<Shared>,
    /// `None` if asking for the step has halted the workflow.
    key: Option<StepKey>,
    kind: StepKind,
    body: Body<'a>,
    retry: Option<RetryPolicy>,
    timeout: Option<Timeout>,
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
                Turn::Start(number) => self.trial(&awaited.key, number),
            };
            match &mut self.body {
                Body::Async(body) => trial.run_async(body).await,
                Body::Blocking(body) => {
                    let body = body.clone();
                    trial.on_pool(move |trial| trial.run_blocking(&*body));
                }
                Body::Transactional(body) => {
                    let body = body.clone();
                    trial.on_pool(move |trial| trial.transact(&*body));
                }
            }
        }
    }

    fn trial(&self, key: &StepKey, number: u32) -> Trial {
        let run = self.shared.run.lock().clone().expect("a workflow is polled only under a lock");
        let (generation, is_compensation) =
            (self.shared.history.lock().generation, self.kind == StepKind::Compensation);
        Trial {
            step: StepAttempt::new(&run.attempt, key.clone(), generation, number, is_compensation).into(),
            shared: self.shared.clone(),
            retry_in: run.step_retry_delay(self.retry.as_ref(), number),
            timeout: self.timeout.unwrap_or_else(|| run.step_timeout()),
            run,
        }
    }
}

/// One attempt of a step.
struct Trial {
    shared: Arc<Shared>,
    run: WorkflowRun,
    step: Arc<StepAttempt>,
    /// The delay until the next attempt, should this one fail.
    retry_in: Option<Duration>,
    timeout: Timeout,
}

impl Trial {
    fn attempt(&self) -> Attempt {
        Attempt {
            step: Some(self.step.clone()),
            is_last: self.retry_in.is_none(),
            ..self.run.attempt.clone()
        }
    }

    /// Starts the attempt's time, and returns its context and its deadline. `None` if it must not start after all.
    fn begin(&self, transaction: Option<OwnTransaction>) -> Option<(Context, Option<Instant>)> {
        let attempt = Attempt { transaction, ..self.attempt() };
        if !self.run.may_go_on() || attempt.stop_reason().is_some() {
            return None;
        }
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        self.step.time_out_at(deadline);
        Some((Context::new(attempt, &self.shared.client), deadline))
    }

    async fn run_async<'a>(self, body: &mut (dyn FnMut(Context) -> BoxFuture<'a, Value> + Send + 'a)) {
        let Some((context, deadline)) = self.begin(None) else { return self.end(Verdict::Undecided) };
        let mut work = pin!(catch_panic_async(async { body(context).await }));
        let mut work = poll_fn(|context| as_code_of(None, || work.as_mut().poll(context)));
        // A timer costs more than a short step does, so only a step that has to wait gets one.
        let result = match poll_immediate(&mut work).await {
            Some(result) => result,
            None => {
                let deadline = deadline.unwrap_or_else(|| Instant::now() + LONGEST_DELAY);
                let limited = self.run.attempt.stop_signal.timeout_at(deadline, work);
                let result = Box::pin(count_while_unpolled(&self.shared.wakeup, limited)).await;
                result.unwrap_or_else(|_| Err(StopReason::TimedOut.into()))
            }
        };
        self.end(self.verdict(result));
    }

    fn on_pool(self, run: impl FnOnce(&Self) -> Verdict + Send + 'static) {
        self.shared.history.lock().runs_on_pool(&self.step);
        self.run.clone().on_pool(move || {
            let verdict = run(&self);
            // The wake-up comes under the lock, or the driver could find nothing running and take the workflow for idle.
            let mut history = self.shared.history.lock();
            history.end_attempt(&self.step.key, verdict);
            self.shared.wakeup.wake_by_ref();
        });
    }

    fn run_blocking(&self, body: &(dyn Fn(&Context) -> Value + Send + Sync)) -> Verdict {
        self.begin(None)
            .map_or(Verdict::Undecided, |(context, _)| self.verdict(catch_panic(|| body(&context))))
    }

    fn transact(&self, body: &TransactionalFn) -> Verdict {
        let (history, mut entry) = (&self.shared.history, None);
        let leave = |outcome| {
            history.lock().exit.get_or_insert(Exit::With(outcome));
            Verdict::Undecided
        };
        let result = self.run.transact(self.timeout, |transaction| {
            let Some((context, _)) = self.begin(Some(OwnTransaction { is_foreign: false })) else {
                return Ok(None);
            };
            let value = catch_panic(|| body(transaction, &context))?;
            if self.step.is_withdrawn() {
                return Ok(None);
            }
            let checkpoint = history.lock().prepare_commit(&self.step.key, value);
            let checkpoint = self.run.with_progress(checkpoint);
            entry = Some(checkpoint.records[0].entry.clone());
            Ok((!crashes_at(&self.shared, entry.iter(), false)).then_some(checkpoint))
        });
        match (result, entry) {
            (Err(outcome), _) => leave(outcome),
            (Ok(None), None) => Verdict::Undecided,
            (Ok(Some(Ok(()))), Some(entry)) if !crashes_at(&self.shared, [&entry].into_iter(), true) => {
                Verdict::Committed(entry)
            }
            (Ok(Some(Err(error))), entry) => {
                entry.iter().for_each(|entry| history.lock().release_place(entry));
                self.verdict(Err(error))
            }
            (Ok(_), _) => leave(self.run.crashed()),
        }
    }

    fn verdict(&self, result: Value) -> Verdict {
        let error = match result {
            Ok(value) => return Verdict::Done(value),
            Err(JobError(error)) => error,
        };
        let (message, retry_in) = match (error, self.attempt().stop_reason()) {
            (ErrorKind::Snooze(delay), _) => return Verdict::Again(delay, None),
            (ErrorKind::GiveUp(message) | ErrorKind::Step(message, _), _) => (message, None),
            (ErrorKind::Fail(message), None) => (message, self.retry_in),
            (ErrorKind::Fail(message), Some(StopReason::TimedOut)) => (
                format!("timed out after {}: {message}", format_duration(self.timeout.unwrap_or_default())),
                self.retry_in,
            ),
            (ErrorKind::Fail(_), Some(_)) => return Verdict::Undecided,
        };
        let failure = Failure::new(self.step.number, &message);
        let (id, key, number, shown) = (self.shared.id, &self.step.key, self.step.number, failure.excerpt());
        match retry_in {
            Some(delay) => {
                log::warn!(
                    "the step {key} of job {id} failed attempt {number}, next in {delay:.1?}: {shown:?}"
                );
                Verdict::Again(delay, Some(failure.message.into()))
            }
            None => {
                log::warn!("the step {key} of job {id} is given up after attempt {number}: {shown:?}");
                Verdict::Failed(failure.message.into())
            }
        }
    }

    fn end(&self, verdict: Verdict) {
        self.shared.history.lock().end_attempt(&self.step.key, verdict);
    }
}
