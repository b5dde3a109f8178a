//! One run of a handler, and how it learns that it should stop.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::task::coop::unconstrained;

use crate::executor::signal::{Latch, TimeDriver};
use crate::executor::state::Lease;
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

    pub fn reason_for(&self, lease: &Lease) -> Option<StopReason> {
        let now = Instant::now();

        if lease.flags.cancelled.load(SeqCst) {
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
}

impl Attempt {
    pub fn number(&self) -> u32 {
        self.lease.attempts.saturating_add(1)
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        let reason = self.stop_signal.reason_for(&self.lease)?;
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
        loop {
            let raised = self.stop_signal.tasks.notified();
            if let Some(reason) = self.stop_reason() {
                return reason;
            }
            // A handler that uses up its task's budget on every poll must not keep this timer from firing.
            let _ = unconstrained(self.stop_signal.time_driver.timeout_at(self.next_check(), raised)).await;
        }
    }

    /// When the timeout passes or the lock lapses. Nobody raises the signal for those, so a waiter must wake by
    /// itself.
    fn next_check(&self) -> Instant {
        let now = Instant::now();
        let lapse = self.lease.valid_until.get().filter(|&lapse| lapse > now).unwrap_or(now + LAPSED_RECHECK);
        self.lease.flags.timeout_at.get().map_or(lapse, |timeout| timeout.min(lapse))
    }
}
