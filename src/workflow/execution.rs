//! One workflow's function with its history, and the way from its start to the outcome that ends its lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::Workflow;
use super::cache::Cache;
use super::call::Shared;
use super::driver::{Code, Driver, Progress, crashes_at};
use super::history::{Exit, History, Stop};
use crate::engine::Client;
use crate::executor::WorkflowRun;
use crate::job::{ErrorKind, JobError};
use crate::model::{Ordinal, RunOutcome};

pub(super) struct Execution {
    shared: Arc<Shared>,
    /// `None` once it has returned or been dropped.
    function: Option<Code>,
}

/// Why the function has stopped, with the failed step that it has named.
struct Cause(Stop, Option<Ordinal>);

impl Execution {
    /// Runs a workflow until it ends or has to wait.
    pub async fn run(
        run: WorkflowRun,
        client: Client,
        cache: &Cache,
        payload_bytes: usize,
        start: impl FnOnce(Workflow) -> Code,
    ) -> RunOutcome {
        let Some(mut execution) = Self::restore(&run, client, cache, start).await else {
            return run.lease().release();
        };
        *execution.shared.run.lock() = Some(run.clone());
        let mut driver = Driver::new(run, &execution.shared);
        let outcome = match execution.go_forward(&mut driver).await {
            Ok(outcome) => outcome,
            Err(cause) => execution.roll_back(&mut driver, cause).await,
        };
        // A step that is still running belongs to this lock, and cannot go into the cache.
        if !matches!(outcome, RunOutcome::Parked(_)) || execution.shared.history.lock().running > 0 {
            execution.function = None;
        }
        driver.wind_down().await;
        let (exit, steps, bytes) = {
            let history = execution.shared.history.lock();
            (history.exit.clone(), history.steps, history.weight())
        };
        match exit {
            Some(Exit::Abort(outcome)) => return outcome,
            _ if crashes_at(&execution.shared, [].into_iter(), false) => return driver.run.crashed(),
            None if execution.function.is_some() => {
                execution.shared.run.lock().take();
                cache.put(execution.shared.id, execution, steps, bytes + payload_bytes);
            }
            _ => {}
        }
        outcome
    }

    /// Takes the execution from the cache, or begins a replay. `None` if the workflow must stop first.
    async fn restore(
        run: &WorkflowRun,
        client: Client,
        cache: &Cache,
        start: impl FnOnce(Workflow) -> Code,
    ) -> Option<Self> {
        let token = run.lease().token;
        let entries_after = |after| async move {
            match run.lease().has_history() {
                true => run.clone().read(move |store| store.history(token.id, after)).await,
                false => Some(Vec::new()),
            }
        };
        if let Some(cached) = run.lease().has_history().then(|| cache.take(token.id)).flatten() {
            let last = cached.shared.history.lock().last();
            let entries = entries_after(last).await?;
            if cached.shared.history.lock().resume(token, entries) {
                return Some(cached);
            }
        }
        let mut history = History::default();
        history.resume(token, entries_after(Ordinal::default()).await?);
        let tenant = run.lease().tenant.clone();
        let (run, compensations, wakeup) = Default::default();
        let shared = Arc::new(Shared {
            id: token.id,
            tenant,
            client,
            history: Mutex::new(history),
            run,
            compensations,
            wakeup,
        });
        Some(Self { function: Some(start(Workflow(shared.clone()))), shared })
    }

    /// Runs the function. It is an error if the workflow must compensate.
    async fn go_forward(&mut self, driver: &mut Driver) -> Result<RunOutcome, Cause> {
        let returned = loop {
            match driver.advance(self.function.as_mut()).await {
                Progress::Returned(result) => break result,
                Progress::Aborted(outcome) => return Ok(outcome),
                Progress::Idle => {}
            }
            let mut history = self.shared.history.lock();
            match (&history.exit, &history.stop) {
                (Some(Exit::With(outcome)), _) => return Ok(outcome.clone()),
                (None, Some(stop)) => return Err(Cause(stop.clone(), None)),
                _ if history.is_waiting() => return Ok(RunOutcome::Parked(history.wake_at())),
                _ => {}
            }
            if !history.take_back_withdrawals() {
                history.halt(
                    "its code awaits something that is not one of its steps; put that inside a step"
                        .to_owned(),
                );
            }
        };
        self.function = None;
        let stop = self.shared.history.lock().stop.clone();
        match (returned, stop) {
            (_, Some(stop)) => Err(Cause(stop, None)),
            (Ok(value), None) => Ok(RunOutcome::Finished(Some(value))),
            (Err(JobError(ErrorKind::Snooze(delay))), None) => Ok(RunOutcome::Snoozed(delay)),
            (Err(JobError(ErrorKind::Step(error, ordinal))), None) => {
                Err(Cause(Stop::Failed(error.into()), Some(Ordinal(ordinal))))
            }
            (Err(error), None) => Err(Cause(Stop::Failed(error.to_string().into()), None)),
        }
    }

    /// Cancels the children and waits for their ends, and then runs the compensations. A workflow that has merely failed
    /// and has no compensation keeps its children, because a revival goes on with them.
    async fn roll_back(&mut self, driver: &mut Driver, Cause(stop, failed_step): Cause) -> RunOutcome {
        let must_unwind = {
            let mut history = self.shared.history.lock();
            if history.has_compensations() {
                history.begin_rollback(&stop);
            } else {
                history.mark_fatal(failed_step);
            }
            history.has_compensations() || history.stop.is_some()
        };
        if !must_unwind {
            return Self::compensated(&driver.run, &stop);
        }
        self.shared.history.lock().stop(stop.clone());
        // A child may finish in spite of its cancellation, and the function then registers its compensation.
        let mut progress = driver.advance(self.function.as_mut()).await;
        if let Progress::Returned(_) = progress {
            self.function = None;
            progress = driver.advance(None).await;
        }
        if let Some(outcome) = self.unfinished(progress, History::has_open_children) {
            return outcome;
        }
        let missing = self.shared.history.lock().missing_compensation().cloned();
        if let Some(key) = missing {
            return driver
                .run
                .halted(&format!("its code no longer reaches the compensation {key}, which must run"));
        }
        if let Some(key) = self.shared.history.lock().unheard_ending() {
            let id = self.shared.id;
            log::warn!(
                "job {id} is not polling the branch of its step {key}, so that registers no compensation"
            );
        }
        self.function = None;
        let mut compensations = std::mem::take(&mut *self.shared.compensations.lock());
        if !compensations.is_empty() {
            self.shared.history.lock().begin_rollback(&stop);
        }
        let mut code: Code = Box::pin(async move {
            while let Some(compensation) = compensations.pop() {
                compensation.await?;
            }
            Ok("".into())
        });
        match driver.advance(Some(&mut code)).await {
            Progress::Returned(Ok(_)) => Self::compensated(&driver.run, &stop),
            Progress::Returned(Err(error)) => {
                let failed =
                    if let ErrorKind::Step(_, ordinal) = error.0 { Some(Ordinal(ordinal)) } else { None };
                self.shared.history.lock().mark_fatal(failed);
                driver.run.failed(&format!("a compensation is left undone, because {error}"))
            }
            progress => self.unfinished(progress, |_| true).expect("it must wait"),
        }
    }

    /// The outcome of a rollback that cannot go on under this lock, if it cannot.
    fn unfinished(&self, progress: Progress, must_wait: fn(&History) -> bool) -> Option<RunOutcome> {
        let history = self.shared.history.lock();
        match (progress, &history.exit) {
            (Progress::Aborted(outcome), _) => Some(outcome),
            (_, Some(Exit::With(outcome))) => Some(outcome.clone()),
            _ => must_wait(&history).then(|| RunOutcome::Parked(history.wake_at())),
        }
    }

    fn compensated(run: &WorkflowRun, stop: &Stop) -> RunOutcome {
        match stop {
            Stop::Failed(error) if !run.lease().flags.cancelled.load(SeqCst) => {
                RunOutcome::Compensated(run.failed(error).failure().cloned().map(Box::new))
            }
            _ => RunOutcome::Compensated(None),
        }
    }
}

/// The compensations and the run both lead back to what holds them, and would never be freed.
impl Drop for Execution {
    fn drop(&mut self) {
        let compensations = std::mem::take(&mut *self.shared.compensations.lock());
        drop((self.function.take(), compensations));
        self.shared.run.lock().take();
    }
}
