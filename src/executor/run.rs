//! One job in a worker's hands: the checks before it starts, its handler, and the hand-over of its outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::attempt::{Attempt, OwnTransaction};
use super::core::Core;
use super::feed::Feed;
use super::handler::{JobFuture, Runner, TransactionalFn};
use super::observers::Outcome;
use super::shield::{shielded, shielded_async};
use super::suspects::{Company, Standing};
use super::task::Task;
use super::{completion, outcome};
use crate::job::{JobResult, Placement, Series, TaskName};
use crate::model::RunOutcome;
use crate::store::NotCommitted;

/// A faulty timer is postponed and not put aside for good, because another instance may know its zone or its syntax.
const FAULTY_RECHECK: Duration = Duration::from_secs(600);
/// A task that nobody declares is looked at again after this many timer wait times. A new declaration brings it forward
/// at once, so this only bounds the delay when an instance comes back from a stall or registers a moment too late.
const UNDECLARED_RECHECK_WAITS: u32 = 5;

/// A job that has left the queue. Dropping it hands over its outcome, so that no path can lose one.
pub(super) struct Run {
    core: Arc<Core>,
    pub task: Task,
    began: Instant,
    ending: Ending,
    is_in_quarantine: bool,
}

enum Ending {
    NotStarted,
    /// The handler has not returned. A run is dropped in this state only if the runtime shuts down under it.
    Started,
    Outcome(RunOutcome),
    /// The job's own transaction has dealt with its row.
    Settled,
}

impl Run {
    pub fn new(core: &Arc<Core>, task: Task) -> Self {
        core.capacity.left_queue();
        core.counters.started[core.handlers[task.lease.handler].crew() as usize].fetch_add(1, Relaxed);
        Self {
            core: core.clone(),
            task,
            began: Instant::now(),
            ending: Ending::NotStarted,
            is_in_quarantine: false,
        }
    }

    pub fn needs_database(&self) -> bool {
        self.task.payload.is_none()
            || self.start_to_record().is_some()
            || self.task_declared_elsewhere().is_some()
    }

    /// The task whose scheduled firing this is, if this instance does not declare it and must ask whether another does.
    fn task_declared_elsewhere(&self) -> Option<&TaskName> {
        let series = self.task.lease.series().filter(|series| !series.is_extra_next())?;
        series.task_name().filter(|name| !name.is_among(&self.core.registration.tasks))
    }

    fn crashes_if_started(&self) -> Option<u32> {
        match self.task.standing {
            Standing::MayStart { record, .. } => record,
            Standing::Condemned(_) => None,
        }
    }

    /// The count of crashes to record with the start, if the start must be recorded at all.
    fn start_to_record(&self) -> Option<u32> {
        let lease = &self.task.lease;
        self.crashes_if_started().or(lease.records_start.then_some(lease.crashes))
    }

    fn may_start(&self) -> bool {
        let lease = &self.task.lease;
        !self.core.stopping.is_open() && lease.is_valid(Instant::now()) && !lease.signs.cancelled.load(SeqCst)
    }

    /// Fetches the payload and records the start, where those are needed. `None` if the job must not start.
    pub fn prepare(mut self) -> Option<Self> {
        // A cancelled job is not started. Dropping it releases the lock, and the store ends the job at that write.
        if self.task.lease.signs.cancelled.load(SeqCst) {
            return None;
        }
        let refusal = self.decide_turn().or_else(|| match self.task.standing {
            Standing::Condemned(reason) => Some(outcome::fail(&self.task.lease, None, reason)),
            Standing::MayStart { company: Company::Any, .. } => None,
            Standing::MayStart { company, .. } => {
                self.is_in_quarantine = self.core.quarantine.enter(company);
                (!self.is_in_quarantine).then(|| outcome::put_off())
            }
        });
        if let Some(write) = refusal {
            self.ending = Ending::Outcome(write);
            return None;
        }
        if self.task.payload.is_none() {
            let (payload, charge) = self.core.budget.fetch(&|| !self.may_start(), || self.fetch_payload())?;
            (self.task.payload, self.task.charge) = (Some(payload), charge);
        }
        if let Some(crashes) = self.start_to_record()
            && !(self.may_start() && completion::record_start(&self.core, &self.task.lease, crashes))
        {
            return None;
        }
        self.may_start().then_some(self)
    }

    /// Works out which firing a timer's job stands for. If there is none to run, it returns the write that ends the job.
    fn decide_turn(&self) -> Option<RunOutcome> {
        let lease = &self.task.lease;
        let timer = lease.timer.as_ref()?;
        let series = match &timer.series {
            Ok(series) => series,
            Err(error) => return Some(self.judgement(Err(error.clone().into()))),
        };
        if let Some(write) = self.hold_back(series) {
            return Some(write);
        }
        let (now, threshold) = (
            self.core.config.clock.going_on_from(timer.clocks).max(lease.due_at),
            self.core.config.late_threshold,
        );
        let turn = timer.turn.get_or_init(|| match self.task.standing {
            Standing::Condemned(_) => series.interrupted_turn(now),
            Standing::MayStart { .. } => series.turn(now, threshold),
        });
        let Some(firing) = turn.firing else {
            return Some(RunOutcome::Finished);
        };
        let lateness = (firing.fired_at - firing.scheduled_at).to_std().unwrap_or_default();
        // Catching up can make thousands of firings late in a row. Logging only the 1st, 2nd, 4th and so on avoids a flood.
        if lease.attempts == 0
            && lateness > threshold
            && (self.core.counters.late_firings.fetch_add(1, Relaxed) + 1).is_power_of_two()
        {
            log::warn!("{} fires {lateness:.0?} late", lease.timer_label());
        }
        None
    }

    /// Returns the write that postpones a timer which must not fire: one with a faulty schedule, or a task that no live
    /// instance declares. The series stays as it is, so that its policy for missed firings applies when it goes on.
    fn hold_back(&self, series: &Series) -> Option<RunOutcome> {
        let (lease, feed) = (&self.task.lease, self.feed());
        if let Some(cause) = series.fault().filter(|_| !series.is_extra_next()) {
            log::warn!("{} does not fire until it gets another schedule: {cause}", lease.timer_label());
            return Some(RunOutcome::Deferred(FAULTY_RECHECK));
        }
        let name = self.task_declared_elsewhere()?;
        match self.persist(|_| is_declared(feed, name)) {
            Some(true) => None,
            Some(false) => {
                // Only the first postponement finds the row at the series' own time, so this is logged once.
                if series.placement() == Placement::Due(lease.due_at) {
                    log::warn!("the task {name} does not fire, because no running instance declares it");
                }
                let recheck = feed.config.wait_time * UNDECLARED_RECHECK_WAITS;
                Some(RunOutcome::Deferred(recheck.min(self.core.config.instance_timeout)))
            }
            None => Some(lease.release()),
        }
    }

    pub fn feed(&self) -> &Feed {
        &self.core.feeds[self.task.lease.seat]
    }

    fn fetch_payload(&self) -> Option<String> {
        self.persist(|run| run.feed().payload(run.task.lease.token)).flatten()
    }

    /// Repeats a call that the job needs before it can start, for as long as it may start.
    fn persist<T>(&self, mut call: impl FnMut(&Self) -> crate::Result<T>) -> Option<T> {
        let activity = &self.core.starting;
        while self.may_start() {
            match activity.attempt(|| call(self)) {
                Ok(value) => return Some(value),
                Err(_) => drop(self.core.stopping.wait(activity.pause())),
            }
        }
        None
    }

    pub fn start(&mut self) -> (String, Attempt) {
        self.ending = Ending::Started;
        (self.task.payload.take().expect("prepared"), self.begin_attempt())
    }

    pub async fn await_handler(&mut self) {
        let (payload, attempt) = self.start();
        let Runner::Async(handler) = &self.core.handlers[self.task.lease.handler].runner else {
            unreachable!("this crew has only async handlers")
        };

        let until_stopped = async {
            let future: JobFuture = handler(payload, attempt.clone());
            tokio::select! {
                biased;
                result = future => result,
                reason = attempt.stopped() => Err(reason.into()),
            }
        };
        let result = shielded_async(until_stopped).await;
        self.judge(result);
    }

    fn begin_attempt(&self) -> Attempt {
        let (lease, timeout) = (&self.task.lease, self.core.handlers[self.task.lease.handler].timeout);
        lease.signs.timeout_at.set(timeout.map(|timeout| Instant::now() + timeout));
        lease.signs.running.store(true, Relaxed);
        let attempt = self.attempt();
        self.core.observers.starting(&attempt);
        attempt
    }

    fn attempt(&self) -> Attempt {
        let lease = &self.task.lease;
        let is_transactional = self.core.handlers[self.task.lease.handler].database.is_some();
        let transaction = is_transactional.then(|| OwnTransaction { is_foreign: self.feed().is_foreign });
        Attempt { lease: lease.clone(), transaction, alarm: self.core.alarm.clone() }
    }

    pub fn judge(&mut self, result: JobResult) {
        self.ending = Ending::Outcome(self.judgement(result));
    }

    fn judgement(&self, result: JobResult) -> RunOutcome {
        outcome::judge(&self.task.lease, &self.core.handlers[self.task.lease.handler], self.feed(), result)
    }

    pub fn transact(&mut self, handler: &TransactionalFn) {
        let mut payload = self.task.payload.take();
        let timeout = self.core.handlers[self.task.lease.handler].timeout;
        let lease = self.task.lease.clone();
        let finish = self.feed().memory.is_none().then(|| (lease.token, lease.ending(RunOutcome::Finished)));
        let ended = self.persist(|run| {
            run.feed().store.transaction(timeout, &|| !run.may_start(), finish.clone(), |transaction| {
                // The wait for a connection may have been long. An error with no reason means "never started".
                if !run.may_start() {
                    return Err(None);
                }
                let payload = payload.take().expect("a transaction that began is not repeated");
                shielded(|| handler(payload, transaction, run.begin_attempt())).map_err(Some)
            })
        });
        let Some(Some(result)) = ended else { return };
        let counts_crashes = finish.is_some();
        let has_timed_out = lease.signs.timeout_at.has_passed(Instant::now());
        match result {
            Ok(_) if finish.is_none() => self.judge(Ok(())),
            Ok(committed) => {
                self.core.counters.finished.fetch_add(1, Relaxed);
                self.core.wakeups.follow_up(committed.wake_hints);
                if lease.timer.is_some() {
                    self.feed().doorbell.new_jobs();
                }
                self.ending = Ending::Settled;
            }
            // Dropping the run releases the job. The store refuses that if the lock is lost, and ends a cancelled job.
            Err(NotCommitted::LockLost | NotCommitted::Work { error: None, .. }) => {}
            Err(NotCommitted::RowHeld) => {
                self.ending =
                    Ending::Outcome(outcome::interrupted(&lease, &self.core.handlers[lease.handler]));
            }
            Err(NotCommitted::Work { cut_off: true, .. } | NotCommitted::Commit { cut_off: true, .. })
                if counts_crashes && !has_timed_out =>
            {
                self.ending = Ending::Outcome(outcome::cut_off(&lease, self.crashes_if_started()));
            }
            Err(NotCommitted::Work { error: Some(error), .. }) => self.judge(Err(error)),
            Err(NotCommitted::Commit { error, .. }) => {
                self.judge(Err(format!("the commit failed: {error}").into()))
            }
        }
    }
}

/// An instance registers in a scheduler's own tables only if it has threads for it, so both registries are read.
fn is_declared(feed: &Feed, task: &TaskName) -> crate::Result<bool> {
    let mut instances = feed.store.instances()?;
    if !Arc::ptr_eq(&feed.store, &feed.main_store) {
        instances.extend(feed.main_store.instances()?);
    }
    Ok(instances.iter().any(|instance| instance.declares(task)))
}

impl Drop for Run {
    fn drop(&mut self) {
        let lease = &self.task.lease;
        let has_run = lease.signs.running.swap(false, SeqCst);
        let write = match std::mem::replace(&mut self.ending, Ending::Settled) {
            Ending::NotStarted => Some(lease.release()),
            Ending::Started => {
                Some(outcome::interrupted(lease, &self.core.handlers[self.task.lease.handler]))
            }
            Ending::Outcome(write) => Some(write),
            Ending::Settled => None,
        };
        if self.is_in_quarantine {
            self.core.quarantine.leave();
        }
        let (outcome, run_time) = (Outcome::of(write.as_ref()), self.began.elapsed());
        if has_run || outcome.is_failure() {
            self.core.observers.ended(lease, || self.attempt(), &outcome, run_time);
        }
        self.core.conclude(&self.task, write, has_run.then_some(run_time));
    }
}
