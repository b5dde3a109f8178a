//! One run of a handler, and how it learns that it should stop.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;
use tokio::task::coop::unconstrained;

use super::lease::Lease;
use super::runtime::TimeDriver;
use super::sync::Latch;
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
pub(super) struct Alarm {
    /// Opens as shutdown begins, which is `fusee.shutdownWait` before handlers are told to stop.
    pub shutdown_began: Latch,
    out_of_time: AtomicBool,
    /// Whether others can take a lock that has lapsed here without this instance ever hearing of it. On SQLite they
    /// cannot: whatever holds up a renewal holds up their claims too, and it may be the handler's own transaction.
    is_on_server: bool,
    threads: (Mutex<()>, Condvar),
    tasks: Notify,
    /// Started by the first async handler that has to wait.
    time_driver: LazyLock<TimeDriver>,
}

impl Alarm {
    pub fn new(is_on_server: bool) -> Self {
        Self {
            shutdown_began: Latch::default(),
            out_of_time: false.into(),
            is_on_server,
            threads: Default::default(),
            tasks: Notify::new(),
            time_driver: LazyLock::new(TimeDriver::start),
        }
    }

    pub fn sound(&self) {
        drop(self.threads.0.lock());
        self.threads.1.notify_all();
        self.tasks.notify_waiters();
    }

    pub fn sound_for_shutdown(&self) {
        self.out_of_time.store(true, SeqCst);
        self.sound();
    }

    pub fn is_out_of_time(&self) -> bool {
        self.out_of_time.load(SeqCst)
    }

    pub fn reason_for(&self, lease: &Lease) -> Option<StopReason> {
        let now = Instant::now();

        if lease.signs.cancelled.load(SeqCst) {
            Some(StopReason::Cancelled)
        } else if lease.signs.timeout_at.has_passed(now) {
            Some(StopReason::TimedOut)
        } else if self.is_out_of_time() {
            Some(StopReason::Shutdown)
        } else if lease.signs.lost.load(SeqCst) || self.is_on_server && !lease.is_valid(now) {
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
    pub(super) alarm: Arc<Alarm>,
}

impl Attempt {
    pub fn number(&self) -> u32 {
        self.lease.attempts.saturating_add(1)
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        let reason = self.alarm.reason_for(&self.lease)?;
        if reason != StopReason::TimedOut {
            self.lease.signs.interrupted.store(true, SeqCst);
        }
        Some(reason)
    }

    /// Waits this long for a shutdown to begin. If one does or has, a failure of this run spends no attempt.
    pub(super) fn excuse_if_shutdown_begins(&self, within: Duration) -> bool {
        let has_begun = self.alarm.shutdown_began.wait(within);
        self.lease.signs.interrupted.fetch_or(has_begun, SeqCst);
        has_begun
    }

    pub fn sleep(&self, duration: Duration) -> Result<(), StopReason> {
        let end = Instant::now() + duration.min(LONGEST_DELAY);
        let (lock, sounded) = &self.alarm.threads;
        let mut guard = lock.lock();
        loop {
            if let Some(reason) = self.stop_reason() {
                return Err(reason);
            }
            if Instant::now() >= end {
                return Ok(());
            }
            sounded.wait_until(&mut guard, end.min(self.next_check()));
        }
    }

    pub async fn stopped(&self) -> StopReason {
        loop {
            let sounded = self.alarm.tasks.notified();
            if let Some(reason) = self.stop_reason() {
                return reason;
            }
            // A handler that uses up its task's budget on every poll must not keep this timer from firing.
            let _ = unconstrained(self.alarm.time_driver.timeout_at(self.next_check(), sounded)).await;
        }
    }

    /// When a reason may next arise without the alarm.
    fn next_check(&self) -> Instant {
        let now = Instant::now();
        let lapse = self.lease.valid_until.get().filter(|&lapse| lapse > now).unwrap_or(now + LAPSED_RECHECK);
        self.lease.signs.timeout_at.get().map_or(lapse, |timeout| timeout.min(lapse))
    }
}
