//! One attempt of a step: it runs the code, and gives the history its verdict.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, poll_immediate};

use super::call::{Shared, as_code_of};
use super::driver::crashes_at;
use super::history::{Exit, Verdict};
use super::step::{Plan, TransactionalFn, Value};
use super::wakeup::count_while_unpolled;
use crate::config::Timeout;
use crate::engine::Context;
use crate::executor::{
    Attempt, OwnCommit, OwnTransaction, OwnWrite, StepAttempt, StopReason, WorkflowRun, catch_panic,
    catch_panic_async,
};
use crate::job::{ErrorKind, Failure, JobError};
use crate::model::{Entry, RunOutcome, StepKey, StepKind, Write};
use crate::time::{LONGEST_DELAY, format_duration};
use crate::trace::Span;

pub(super) struct Trial {
    shared: Arc<Shared>,
    run: WorkflowRun,
    step: Arc<StepAttempt>,
    /// The delay until the next attempt, should this one fail.
    retry_in: Option<Duration>,
    timeout: Timeout,
    span: Span,
}

impl Trial {
    pub fn new(plan: &Plan<'_>, key: &StepKey, number: u32) -> Self {
        let run = plan.shared.run.lock().clone().expect("a workflow is polled only under a lock");
        let (generation, is_compensation) =
            (plan.shared.history.lock().generation, plan.kind == StepKind::Compensation);
        Self {
            step: StepAttempt::new(&run.attempt, key.clone(), generation, number, is_compensation).into(),
            span: run.lease().span.get().step(&key.name, number),
            shared: plan.shared.clone(),
            retry_in: run.step_retry_delay(plan.retry.as_ref(), number),
            timeout: plan.timeout.unwrap_or_else(|| run.step_timeout()),
            run,
        }
    }

    fn attempt(&self) -> Attempt {
        Attempt {
            step: Some(self.step.clone()),
            is_last: self.retry_in.is_none(),
            ..self.run.attempt.clone()
        }
    }

    /// Starts the attempt's time, and returns its context and its deadline. `None` if it must not start after all.
    fn begin(&self, attempt: Attempt) -> Option<(Context, Option<Instant>)> {
        if !self.run.may_go_on() || attempt.stop_reason().is_some() {
            return None;
        }
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        self.step.time_out_at(deadline);
        Some((Context::new(attempt, &self.shared.client), deadline))
    }

    pub async fn run_async<'a>(self, body: &mut (dyn FnMut(Context) -> BoxFuture<'a, Value> + Send + 'a)) {
        let (shared, run, step) = (self.shared.clone(), self.run.clone(), self.step.clone());
        let prepare = move |value| run.with_progress(shared.history.lock().prepare_commit(&step.key, value));
        let mut unsettled =
            Unsettled { trial: &self, own_commit: self.run.own_commit(prepare), is_in_doubt: false };
        let attempt = Attempt { own_commit: unsettled.own_commit.clone(), ..self.attempt() };
        let Some((context, deadline)) = self.begin(attempt) else { return self.end(Verdict::Undecided) };
        let result = self.span.around(self.call_async(body, context, deadline)).await;
        let own_write = unsettled.own_commit.take().and_then(|own_commit| own_commit.close());
        unsettled.is_in_doubt = true;
        let verdict = match own_write {
            Some(own_write) => Box::pin(self.verdict_after(own_write, result)).await,
            None => self.verdict(result),
        };
        unsettled.is_in_doubt = false;
        self.end(verdict);
    }

    async fn call_async<'a>(
        &self,
        body: &mut (dyn FnMut(Context) -> BoxFuture<'a, Value> + Send + 'a),
        context: Context,
        deadline: Option<Instant>,
    ) -> Value {
        let mut work = pin!(catch_panic_async(async { body(context).await }));
        let mut work = poll_fn(|context| as_code_of(None, || work.as_mut().poll(context)));
        // A timer costs more than a short step does, so only a step that has to wait gets one.
        match poll_immediate(&mut work).await {
            Some(result) => result,
            None => {
                let deadline = deadline.unwrap_or_else(|| Instant::now() + LONGEST_DELAY);
                let limited = self.run.attempt.stop_signal.timeout_at(deadline, work);
                let result = Box::pin(count_while_unpolled(&self.shared.wakeup, limited)).await;
                result.unwrap_or_else(|_| Err(StopReason::TimedOut.into()))
            }
        }
    }

    /// The verdict on a step that has tried to record itself in the application's transaction.
    async fn verdict_after(&self, own_write: OwnWrite, result: Value) -> Verdict {
        let entry_of =
            |write: &Write| write.checkpoint().expect("a step writes one").records[0].entry.clone();
        let entry = match own_write {
            OwnWrite::Begun => return self.leave(self.run.interrupted()),
            OwnWrite::Refused => return self.leave(self.run.lease().release()),
            OwnWrite::Failed(write) => entry_of(&write),
            OwnWrite::Made(write, wake_hints) => {
                let entry = entry_of(&write);
                match self.run.has_committed(entry.ordinal, wake_hints).await {
                    Some(true) => return self.committed(entry),
                    Some(false) => entry,
                    None => return self.leave(self.run.interrupted()),
                }
            }
        };
        self.shared.history.lock().release_place(&entry);
        self.verdict(result.and(Err(OwnCommit::NOT_COMMITTED.into())))
    }

    /// Has the workflow give up its lock. A place that the step has reserved stays open, and holds back later endings.
    fn leave(&self, outcome: RunOutcome) -> Verdict {
        self.shared.history.lock().exit.get_or_insert(Exit::With(outcome));
        Verdict::Undecided
    }

    fn committed(&self, entry: Entry) -> Verdict {
        match crashes_at(&self.shared, [&entry].into_iter(), true) {
            true => self.leave(self.run.crashed()),
            false => Verdict::Committed(entry),
        }
    }

    pub fn on_pool(self, run: impl FnOnce(&Self) -> Verdict + Send + 'static) {
        self.shared.history.lock().runs_on_pool(&self.step);
        self.run.clone().on_pool(move || {
            let verdict = self.span.in_scope(|| run(&self));
            // The wake-up comes under the lock, or the driver could find nothing running and take the workflow for idle.
            let mut history = self.shared.history.lock();
            history.end_attempt(&self.step.key, verdict);
            self.shared.wakeup.wake_by_ref();
        });
    }

    pub fn run_blocking(&self, body: &(dyn Fn(&Context) -> Value + Send + Sync)) -> Verdict {
        self.begin(self.attempt())
            .map_or(Verdict::Undecided, |(context, _)| self.verdict(catch_panic(|| body(&context))))
    }

    pub fn transact(&self, body: &TransactionalFn) -> Verdict {
        let (history, mut entry) = (&self.shared.history, None);
        let own = Some(OwnTransaction { is_foreign: false });
        let result = self.run.transact(self.timeout, |transaction| {
            let Some((context, _)) = self.begin(Attempt { transaction: own, ..self.attempt() }) else {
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
            (Err(outcome), _) => self.leave(outcome),
            (Ok(None), None) => Verdict::Undecided,
            (Ok(Some(Ok(()))), Some(entry)) => self.committed(entry),
            (Ok(Some(Err(error))), entry) => {
                entry.iter().for_each(|entry| history.lock().release_place(entry));
                self.verdict(Err(error))
            }
            (Ok(_), _) => self.leave(self.run.crashed()),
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
        self.span.record_error(failure.excerpt());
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

/// Guards an async attempt that may record itself. If it is dropped after it has begun to, only a replay can tell whether
/// that has committed, so the workflow must stop at once.
struct Unsettled<'a> {
    trial: &'a Trial,
    own_commit: Option<Arc<OwnCommit>>,
    is_in_doubt: bool,
}

impl Drop for Unsettled<'_> {
    fn drop(&mut self) {
        if self.is_in_doubt || self.own_commit.as_ref().is_some_and(|it| it.close().is_some()) {
            self.trial.shared.history.lock().exit = Some(Exit::Abort(self.trial.run.interrupted()));
        }
    }
}
