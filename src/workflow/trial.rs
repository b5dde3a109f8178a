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
use super::step::{BlockingFn, Plan, TransactionalFn, Value};
use super::wakeup::count_while_unpolled;
use crate::config::Timeout;
use crate::engine::Context;
use crate::executor::{
    Attempt, OwnCommit, OwnTransaction, OwnWrite, StepAttempt, StepEnding, StopReason, TransactionalStep,
    WorkflowRun, catch_panic, catch_panic_async,
};
use crate::job::{ErrorKind, Failure, JobError, JobResult};
use crate::model::{Checkpoint, Entry, RunOutcome, StepKey, StepKind, Write};
use crate::store::Transaction;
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
        self.run.note_progress();
        match crashes_at(&self.shared, [&entry].into_iter(), true) {
            true => self.leave(self.run.crashed()),
            false => Verdict::Committed(entry),
        }
    }

    pub fn run_blocking(self, body: Arc<BlockingFn>) {
        self.shared.history.lock().runs_on_pool(&self.step);
        self.run.clone().on_pool(move || {
            let call = |(context, _)| self.verdict(catch_panic(|| body(&context)));
            self.end_on_pool(
                self.span.in_scope(|| self.begin(self.attempt()).map_or(Verdict::Undecided, call)),
            );
        });
    }

    pub fn transact(self, body: Arc<TransactionalFn>) {
        self.shared.history.lock().runs_on_pool(&self.step);
        self.run.clone().transact(Box::new(Transactional { trial: self, body, entry: None }));
    }

    /// The wake-up comes under the lock, or the driver could find nothing running and take the workflow for idle.
    fn end_on_pool(&self, verdict: Verdict) {
        let mut history = self.shared.history.lock();
        history.end_attempt(&self.step.key, verdict);
        self.shared.wakeup.wake_by_ref();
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

struct Transactional {
    trial: Trial,
    body: Arc<TransactionalFn>,
    /// What the last call has prepared to write. It holds a place in the history.
    entry: Option<Entry>,
}

impl TransactionalStep for Transactional {
    fn run(&self) -> &WorkflowRun {
        &self.trial.run
    }

    fn timeout(&self) -> Timeout {
        self.trial.timeout
    }

    fn call(&mut self, transaction: &mut Transaction<'_>) -> JobResult<Option<Checkpoint>> {
        let (trial, own) = (&self.trial, Some(OwnTransaction { is_foreign: false }));
        let Some((context, _)) = trial.begin(Attempt { transaction: own, ..trial.attempt() }) else {
            return Ok(None);
        };
        let value = trial.span.in_scope(|| catch_panic(|| (self.body)(transaction, &context)))?;
        if trial.step.is_withdrawn() {
            return Ok(None);
        }
        let checkpoint = trial.shared.history.lock().prepare_commit(&trial.step.key, value);
        let entry = &checkpoint.records[0].entry;
        if crashes_at(&trial.shared, [entry].into_iter(), false) {
            trial.leave(trial.run.crashed());
            return Ok(None);
        }
        self.entry = Some(entry.clone());
        Ok(Some(trial.run.with_progress(checkpoint)))
    }

    /// Endings that the step's place has held back may now be delivered, and one of them may withdraw the step.
    fn reset(&mut self) {
        self.trial.step.time_out_at(None);
        if let Some(entry) = self.entry.take() {
            let mut history = self.trial.shared.history.lock();
            history.release_place(&entry);
            self.trial.shared.wakeup.wake_by_ref();
        }
    }

    fn end(mut self: Box<Self>, ending: StepEnding) {
        let verdict = match ending {
            StepEnding::Committed => {
                self.trial.committed(self.entry.take().expect("its checkpoint is written"))
            }
            StepEnding::Withheld => Verdict::Undecided,
            StepEnding::Failed(error) => {
                self.entry.as_ref().inspect(|entry| self.trial.shared.history.lock().release_place(entry));
                self.trial.span.in_scope(|| self.trial.verdict(Err(error)))
            }
            StepEnding::Leave(outcome) => self.trial.leave(outcome),
        };
        self.trial.end_on_pool(verdict);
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
