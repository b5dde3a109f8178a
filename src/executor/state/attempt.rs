//! One run of a handler, and how it learns that it should stop.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::task::coop::unconstrained;

use crate::executor::signal::{AtomicInstant, Latch, TimeDriver};
use crate::executor::state::{Lease, OwnCommit};
use crate::model::{Ordinal, StepKey};
use crate::time::LONGEST_DELAY;

/// How often a lapsed lock is looked at again, in case it has been renewed or lost.
const LAPSED_RECHECK: Duration = Duration::from_millis(50);

/// Why a handler is told to stop. Returning it, or any other error, ends the attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StopReason {
    /// The attempt's time is up. It counts as failed.
    #[error("the attempt's time is up")]
    TimedOut,
    /// Shutdown has waited as long as it may. The job runs again, and no attempt is spent.
    #[error("the engine is shutting down")]
    Shutdown,
    /// The lock has lapsed or been taken, so another instance may be running the job. No attempt is spent.
    #[error("the job's lock is lost")]
    LockLost,
    /// The job was cancelled. It does not run again, whatever the handler returns.
    #[error("the job was cancelled")]
    Cancelled,
}

/// Wakes every waiting handler when any has to stop. That is rare, and it spares each job a signal of its own.
pub(crate) struct StopSignal {
    /// Opens as shutdown begins, which is `fusee.shutdownWait` before handlers are told to stop.
    shutdown_began: Arc<Latch>,
    out_of_time: AtomicBool,
    /// Whether a lapsed lock stops its handler. On a server, others can take that lock without this instance hearing
    /// of it. On SQLite they cannot: whatever holds up the renewal, such as the handler's own transaction, holds up
    /// their claims too.
    is_on_server: bool,
    threads: (Mutex<()>, Condvar),
    tasks: Notify,
    /// Started by the first async handler that has to wait.
    time_driver: LazyLock<TimeDriver>,
}

impl StopSignal {
    pub fn new(shutdown_began: Arc<Latch>, is_on_server: bool) -> Self {
        Self {
            shutdown_began,
            out_of_time: false.into(),
            is_on_server,
            threads: Default::default(),
            tasks: Notify::new(),
            time_driver: LazyLock::new(TimeDriver::start),
        }
    }

    pub fn raise(&self) {
        drop(self.threads.0.lock());
        self.threads.1.notify_all();
        self.tasks.notify_waiters();
    }

    pub fn raise_for_shutdown(&self) {
        self.out_of_time.store(true, SeqCst);
        self.raise();
    }

    pub fn is_out_of_time(&self) -> bool {
        self.out_of_time.load(SeqCst)
    }

    /// A cancelled workflow is not told to stop as a whole, because it has yet to compensate.
    pub fn reason_for(&self, lease: &Lease) -> Option<StopReason> {
        let now = Instant::now();
        if lease.flags.cancelled.load(SeqCst) && !lease.is_workflow {
            Some(StopReason::Cancelled)
        } else if lease.flags.timeout_at.has_passed(now) {
            Some(StopReason::TimedOut)
        } else if self.is_out_of_time() {
            Some(StopReason::Shutdown)
        } else if lease.flags.lost.load(SeqCst) || self.is_on_server && !lease.is_valid(now) {
            Some(StopReason::LockLost)
        } else {
            None
        }
    }

    /// Limits a future, on any runtime.
    pub fn timeout_at<F: Future>(&self, deadline: Instant, future: F) -> tokio::time::Timeout<F> {
        self.time_driver.timeout_at(deadline, future)
    }
}

/// The transaction of a transactional handler. Its last statement is fenced on the job's row, so nothing before that
/// may take the row away.
#[derive(Clone, Copy)]
pub(crate) struct OwnTransaction {
    /// Whether it is on another data source than the engine's jobs.
    pub is_foreign: bool,
}

#[derive(Clone)]
pub(crate) struct Attempt {
    pub lease: Arc<Lease>,
    pub transaction: Option<OwnTransaction>,
    /// Whether a failure would make the job a dead letter.
    pub is_last: bool,
    pub stop_signal: Arc<StopSignal>,
    /// Set if this is an attempt of one of a workflow's steps.
    pub step: Option<Arc<StepAttempt>>,
    /// Set if it may complete itself in an async driver's transaction.
    pub own_commit: Option<Arc<OwnCommit>>,
}

pub(crate) struct StepAttempt {
    pub key: StepKey,
    /// The place of the workflow's latest restart.
    pub generation: Ordinal,
    pub number: u32,
    /// A compensation goes on after its workflow's cancellation, and any other step is told to stop.
    pub is_compensation: bool,
    /// Whether the workflow has stopped waiting for the step.
    is_withdrawn: AtomicBool,
    timeout_at: AtomicInstant,
    stop_signal: Arc<StopSignal>,
}

impl StepAttempt {
    pub fn new(
        workflow: &Attempt,
        key: StepKey,
        generation: Ordinal,
        number: u32,
        is_compensation: bool,
    ) -> Self {
        let ((is_withdrawn, timeout_at), stop_signal) = (Default::default(), workflow.stop_signal.clone());
        Self { key, generation, number, is_compensation, is_withdrawn, timeout_at, stop_signal }
    }

    pub fn time_out_at(&self, deadline: Option<Instant>) {
        self.timeout_at.set(deadline);
    }

    /// Tells the step's code to stop.
    pub fn withdraw(&self) {
        self.is_withdrawn.store(true, SeqCst);
        self.stop_signal.raise();
    }

    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(SeqCst)
    }
}

impl Attempt {
    pub fn number(&self) -> u32 {
        self.step.as_ref().map_or(self.lease.attempts.saturating_add(1), |step| step.number)
    }

    /// Why the whole run must stop, whichever step this is.
    pub fn interruption(&self) -> Option<StopReason> {
        self.stop_signal.reason_for(&self.lease)
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        let reason = self.interruption().or_else(|| {
            let step = self.step.as_ref()?;
            let is_cancelled = self.lease.flags.cancelled.load(SeqCst) && !step.is_compensation;
            match is_cancelled || step.is_withdrawn() {
                true => Some(StopReason::Cancelled),
                false => step.timeout_at.has_passed(Instant::now()).then_some(StopReason::TimedOut),
            }
        })?;
        if reason != StopReason::TimedOut {
            self.lease.flags.interrupted.store(true, SeqCst);
        }
        Some(reason)
    }

    /// Waits this long for a shutdown to begin. If one does or has, a failure of this run spends no attempt.
    pub fn excuse_if_shutdown_begins(&self, within: Duration) -> bool {
        let has_begun = self.stop_signal.shutdown_began.wait(within);
        self.lease.flags.interrupted.fetch_or(has_begun, SeqCst);
        has_begun
    }

    pub fn sleep(&self, duration: Duration) -> Result<(), StopReason> {
        let end = Instant::now() + duration.min(LONGEST_DELAY);
        let (lock, raised) = &self.stop_signal.threads;
        let mut guard = lock.lock();
        loop {
            if let Some(reason) = self.stop_reason() {
                return Err(reason);
            }
            if Instant::now() >= end {
                return Ok(());
            }
            raised.wait_until(&mut guard, end.min(self.next_check()));
        }
    }

    pub async fn stopped(&self) -> StopReason {
        self.until(|| self.stop_reason()).await
    }

    /// Waits until `look` finds something. It is called whenever the signal is raised or one of the times has passed.
    pub async fn until<T>(&self, look: impl Fn() -> Option<T>) -> T {
        loop {
            let raised = self.stop_signal.tasks.notified();
            if let Some(found) = look() {
                return found;
            }
            // A handler that uses up its task's budget on every poll must not keep this timer from firing.
            let _ = unconstrained(self.stop_signal.timeout_at(self.next_check(), raised)).await;
        }
    }

    /// When the timeout passes or the lock lapses. Nobody raises the signal for those, so a waiter must wake by
    /// itself.
    fn next_check(&self) -> Instant {
        let now = Instant::now();
        let lapse = self.lease.valid_until.get().filter(|&lapse| lapse > now).unwrap_or(now + LAPSED_RECHECK);
        let timeout_at = self.step.as_ref().map_or(&self.lease.flags.timeout_at, |step| &step.timeout_at);
        timeout_at.get().map_or(lapse, |timeout| timeout.min(lapse))
    }
}
