//! One job in a worker's hands: the checks before it starts, its handler, and the hand-over of its outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::executor::policy::{Isolation, StartRule, suspects};
use crate::executor::signal::catch_panic_async;
use crate::executor::state::{
    Attempt, ExecutorState, JobSource, Outcome, OwnCommit, OwnTransaction, OwnWrite, QueuedJob, Registered,
    Returned, Runner, WorkflowRun,
};
use crate::executor::worker::outcome;
use crate::job::{Placement, Series, TaskName};
use crate::model::{RunOutcome, WakeHints};

/// A faulty timer is postponed and not put aside for good, because another instance may know its zone or its syntax.
const FAULTY_RECHECK: Duration = Duration::from_secs(600);
/// A task that nobody declares is looked at again after this many timer wait times. A new declaration brings it forward
/// at once, so this only bounds the delay when an instance comes back from a stall or registers a moment too late.
const UNDECLARED_RECHECK_WAITS: u32 = 5;

/// A job that has left the queue. Dropping it hands over its outcome, so that no path can lose one.
pub(crate) struct Run {
    pub state: Arc<ExecutorState>,
    pub job: QueuedJob,
    began: Instant,
    pub ending: Ending,
    is_in_quarantine: bool,
}

pub(crate) enum Ending {
    NotStarted,
    /// The handler has not returned. A run is dropped in this state only if the runtime shuts down under it.
    Started,
    Outcome(RunOutcome),
    /// The job's own transaction has dealt with its row.
    Settled,
}

impl Run {
    pub fn new(state: &Arc<ExecutorState>, job: QueuedJob) -> Self {
        state.capacity.left_queue();
        state.counters.started[state.handlers[job.lease.handler].pool() as usize].fetch_add(1, Relaxed);
        Self {
            state: state.clone(),
            job,
            began: Instant::now(),
            ending: Ending::NotStarted,
            is_in_quarantine: false,
        }
    }

    pub fn needs_database(&self) -> bool {
        self.job.payload.is_none()
            || self.start_to_record().is_some()
            || self.task_declared_elsewhere().is_some()
    }

    /// The task whose scheduled firing this is, if this instance does not declare it and must ask whether another does.
    fn task_declared_elsewhere(&self) -> Option<&TaskName> {
        let series = self.job.lease.series().filter(|series| !series.is_extra_next())?;
        series.task_name().filter(|name| !name.is_among(&self.state.registration.tasks))
    }

    pub fn crashes_if_started(&self) -> Option<u32> {
        match self.job.start_rule {
            StartRule::MayStart { record, .. } => record,
            StartRule::GiveUp(_) => None,
        }
    }

    fn start_to_record(&self) -> Option<u32> {
        let lease = &self.job.lease;
        suspects::start_to_record(self.crashes_if_started(), lease.stored_flags, lease.crashes)
    }

    pub fn may_start(&self) -> bool {
        !self.state.stopping.is_open() && self.job.lease.is_valid(Instant::now()) && !self.is_cancelled()
    }

    /// A workflow that has a history starts even when it is cancelled, in order to compensate.
    fn is_cancelled(&self) -> bool {
        self.job.lease.flags.cancelled.load(SeqCst) && !self.job.lease.has_history()
    }

    /// Fetches the payload and records the start, where those are needed. `None` if the job must not start.
    pub fn prepare(mut self) -> Option<Self> {
        // A cancelled job is not started. Dropping it releases the lock, and the store ends the job at that write.
        if self.is_cancelled() {
            return None;
        }
        let refusal = self.plan_firing().or_else(|| match self.job.start_rule {
            StartRule::GiveUp(reason) => Some(outcome::fail(&self.job.lease, None, reason)),
            _ if self.job.lease.has_history() && !self.job.lease.is_workflow => Some(outcome::fail(
                &self.job.lease,
                None,
                "it began as a workflow, and its handler is no longer one",
            )),
            StartRule::MayStart { isolation: Isolation::Any, .. } => None,
            StartRule::MayStart { isolation, .. } => {
                self.is_in_quarantine =
                    self.state.quarantine.enter(self.job.lease.token.id, isolation, Instant::now());
                (!self.is_in_quarantine).then(|| outcome::deferred(self.state.quarantine.suspects()))
            }
        });
        if let Some(write) = refusal {
            self.ending = Ending::Outcome(write);
            return None;
        }
        if self.job.payload.is_none() {
            let (payload, charge) =
                self.state.budget.fetch(&|| !self.may_start(), || self.fetch_payload())?;
            (self.job.payload, self.job.charge) = (Some(payload), charge);
        }
        if let Some(crashes) = self.start_to_record()
            && !(self.may_start() && self.state.record_start(&self.job.lease, crashes))
        {
            return None;
        }
        self.may_start().then_some(self)
    }

    /// Decides which firing a timer's job stands for. If there is none to run, it returns the outcome that ends the
    /// lock.
    fn plan_firing(&self) -> Option<RunOutcome> {
        let lease = &self.job.lease;
        let timer = lease.timer.as_ref()?;
        let series = match &timer.series {
            Ok(series) => series,
            Err(error) => return Some(self.outcome_of(Err(error.clone().into()))),
        };
        if let Some(write) = self.hold_back(series) {
            return Some(write);
        }
        let (now, threshold) = (
            self.state.config.clock.going_on_from(timer.clocks).max(lease.due_at),
            self.state.config.late_threshold,
        );
        let plan = timer.plan.get_or_init(|| match lease.crashes {
            0 => series.plan(now, threshold),
            _ => series.interrupted_plan(now),
        });
        let Some(firing) = plan.firing else {
            return Some(RunOutcome::Finished(None));
        };
        let lateness = (firing.fired_at - firing.scheduled_at).to_std().unwrap_or_default();
        // Catching up can make thousands of firings late in a row. Logging only the 1st, 2nd, 4th and so on avoids a flood.
        if lease.attempts == 0
            && lateness > threshold
            && (self.state.counters.late_firings.fetch_add(1, Relaxed) + 1).is_power_of_two()
        {
            log::warn!("{} fires {lateness:.0?} late", lease.timer_label());
        }
        None
    }

    /// Returns the outcome that postpones a timer which must not fire: one with a faulty schedule, or a task that no
    /// live instance declares. The series stays as it is, so that its policy for missed firings applies when it goes
    /// on.
    fn hold_back(&self, series: &Series) -> Option<RunOutcome> {
        let (lease, source) = (&self.job.lease, self.source());
        if let Some(cause) = series.fault().filter(|_| !series.is_extra_next()) {
            log::warn!("{} does not fire until it gets another schedule: {cause}", lease.timer_label());
            return Some(RunOutcome::Deferred(FAULTY_RECHECK));
        }
        let name = self.task_declared_elsewhere()?;
        match self.persist(|| is_declared(source, name)) {
            Some(true) => None,
            Some(false) => {
                // Only the first postponement finds the row at the series' own time, so this is logged once.
                if series.placement() == Placement::Due(lease.due_at) {
                    log::warn!("the task {name} does not fire, because no running instance declares it");
                }
                let recheck = source.config.wait_time * UNDECLARED_RECHECK_WAITS;
                Some(RunOutcome::Deferred(recheck.min(self.state.config.instance_timeout)))
            }
            None => Some(lease.release()),
        }
    }

    pub fn source(&self) -> &JobSource {
        &self.state.sources[self.job.lease.source_id]
    }

    fn fetch_payload(&self) -> Option<String> {
        self.persist(|| self.source().payload(self.job.lease.token)).flatten()
    }

    fn persist<T>(&self, call: impl FnMut() -> crate::Result<T>) -> Option<T> {
        self.state.persist(|| self.may_start(), call)
    }

    pub fn start(&mut self) -> (String, Attempt) {
        self.ending = Ending::Started;
        (self.job.payload.take().expect("prepared"), self.begin_attempt())
    }

    pub async fn await_handler(&mut self) {
        let ((payload, attempt), span) = (self.start(), self.job.lease.span.get());
        let handler = match &self.handler().runner {
            Runner::Async(handler) => handler,
            Runner::Workflow(workflow) => {
                let run = WorkflowRun {
                    state: self.state.clone(),
                    recorded_crashes: self.crashes_if_started(),
                    attempt,
                };
                let outcome =
                    span.around(catch_panic_async(async { Ok(workflow(payload, run.clone()).await) })).await;
                self.ending = Ending::Outcome(outcome.unwrap_or_else(|panic| run.halted(&panic.to_string())));
                return;
            }
            _ => unreachable!("this pool has only async handlers"),
        };
        let attempt = Attempt { own_commit: self.own_commit(), ..attempt };
        let until_stopped = async {
            let future = handler(payload, attempt.clone());
            tokio::select! {
                biased;
                result = future => result,
                reason = attempt.stopped() => Err(reason.into()),
            }
        };
        let result = span.around(catch_panic_async(until_stopped)).await;
        match attempt.own_commit.and_then(|own_commit| own_commit.close()) {
            Some(OwnWrite::Made(_, wake_hints)) => self.end_after_own_write(result, wake_hints).await,
            Some(OwnWrite::Refused) => self.give_way(),
            Some(OwnWrite::Begun | OwnWrite::Failed(_)) => {
                self.end_with(result.and(Err(OwnCommit::NOT_COMMITTED.into())))
            }
            None => self.end_with(result),
        }
    }

    /// A timer in memory has no row to complete.
    fn own_commit(&self) -> Option<Arc<OwnCommit>> {
        let (lease, source) = (&self.job.lease, Some(self.source()).filter(|it| it.memory.is_none())?);
        let owned = lease.clone();
        OwnCommit::new(&source.store, lease.token, move |value| {
            let flags = owned.stored_flags;
            let is_wanted = flags.is_awaited() || flags.may_be_awaited() && &*value != "null";
            owned.ending(RunOutcome::Finished(is_wanted.then_some(value)))
        })
    }

    /// Nobody else can end a lock before it lapses. So if it is gone by then, the handler's transaction has committed.
    async fn end_after_own_write(&mut self, result: Returned, wake_hints: WakeHints) {
        let lease = self.job.lease.clone();
        if self.state.is_still_held(&lease).await {
            return self.end_with(result.and(Err(OwnCommit::NOT_COMMITTED.into())));
        }
        self.state.wakeups.follow_up(wake_hints);
        if lease.valid_until.has_passed(Instant::now()) {
            return self.ending = Ending::Outcome(lease.release());
        }
        if let Err(error) = result {
            log::warn!(
                "job {} is finished, but its handler failed after the commit: {error}",
                lease.token.id
            );
        }
        self.end_as_committed();
    }

    /// Ends a job that its handler's transaction has finished.
    pub fn end_as_committed(&mut self) {
        self.state.counters.finished.fetch_add(1, Relaxed);
        if self.job.lease.timer.is_some() {
            self.source().signal.new_jobs();
        }
        self.ending = Ending::Settled;
    }

    /// Ends a job whose transaction was rolled back through no fault of its own, which uses no attempt.
    pub fn give_way(&mut self) {
        self.ending = Ending::Outcome(outcome::interrupted(&self.job.lease, self.handler()));
    }

    pub fn handler(&self) -> &Registered {
        &self.state.handlers[self.job.lease.handler]
    }

    /// A job of a batch can be given to its handler several times in one attempt. Each call has the full timeout, and
    /// the hooks hear only of the first.
    pub fn begin_attempt(&self) -> Attempt {
        let (lease, timeout) = (&self.job.lease, self.handler().timeout);
        // A workflow's timeout is for each of its steps.
        lease
            .flags
            .timeout_at
            .set(timeout.filter(|_| !lease.is_workflow).map(|timeout| Instant::now() + timeout));
        let attempt = self.attempt();
        if !lease.flags.running.swap(true, Relaxed) {
            lease.open_span();
            lease.span.get().in_scope(|| self.state.observers.starting(&attempt));
        }
        attempt
    }

    fn attempt(&self) -> Attempt {
        let (lease, source, handler) = (&self.job.lease, self.source(), self.handler());
        Attempt {
            lease: lease.clone(),
            transaction: handler.database.map(|_| OwnTransaction { is_foreign: source.is_foreign }),
            is_last: outcome::retry_delay(lease, handler, source).is_none(),
            stop_signal: self.state.stop_signal.clone(),
            step: None,
            own_commit: None,
        }
    }

    pub fn end_with(&mut self, result: Returned) {
        self.ending = Ending::Outcome(self.outcome_of(result));
    }

    fn outcome_of(&self, result: Returned) -> RunOutcome {
        outcome::outcome_of(&self.job.lease, self.handler(), self.source(), result)
    }
}

/// An instance registers in a scheduler's own tables only if it has threads for it, so both registries are read.
fn is_declared(source: &JobSource, job: &TaskName) -> crate::Result<bool> {
    let mut instances = source.store.instances()?;
    if !Arc::ptr_eq(&source.store, &source.main_store) {
        instances.extend(source.main_store.instances()?);
    }
    Ok(instances.iter().any(|instance| instance.declares(job)))
}

impl Drop for Run {
    fn drop(&mut self) {
        let lease = &self.job.lease;
        let has_run = lease.flags.running.swap(false, SeqCst);
        let write = match std::mem::replace(&mut self.ending, Ending::Settled) {
            Ending::NotStarted => Some(lease.release()),
            Ending::Started => Some(outcome::interrupted(lease, self.handler())),
            Ending::Outcome(write) => Some(write),
            Ending::Settled => None,
        };
        if self.is_in_quarantine {
            self.state.quarantine.leave();
        }
        let (outcome, run_time) = (Outcome::of(write.as_ref()), self.began.elapsed());
        if has_run || outcome.is_failure() {
            lease
                .span
                .get()
                .in_scope(|| self.state.observers.ended(lease, || self.attempt(), &outcome, run_time));
            lease.span.close(outcome.label(), outcome.error());
        }
        self.state.conclude(&self.job, write, has_run.then_some(run_time));
    }
}
