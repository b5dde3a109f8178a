//! What an instance knows about the locks it holds.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::capacity::Seat;
use super::sync::{AtomicInstant, Latch};
use crate::error::Result;
use crate::job::{Firing, FiringPlan, Series};
use crate::model::{Lane, LockToken, RunOutcome, Write};
use crate::time::DbTime;

/// One lock, from its claim until its outcome is saved.
pub(crate) struct Lease {
    pub token: LockToken,
    pub(super) seat: Seat,
    /// An index into the executor's handlers.
    pub(super) handler: usize,
    pub lane: Arc<Lane>,
    pub due_at: DbTime,
    /// Failed attempts before this one.
    pub attempts: u32,
    pub crashes: u32,
    pub(super) is_keyed: bool,
    /// Whether the start must be recorded, because a job with the same unique key may replace this one until then.
    pub(super) records_start: bool,
    pub retry: Option<String>,
    pub metadata: Option<String>,
    pub(super) timer: Option<Box<TimerLease>>,
    /// When the lock lapses by this machine's clock. It is counted from before the claim or renewal was sent, so that a
    /// job never starts on a lock that the database already sees as expired.
    pub(super) valid_until: AtomicInstant,
    pub(super) signs: Signs,
}

/// The part of a lease that only a timer of the timer service has.
pub(super) struct TimerLease {
    pub series: Result<Series>,
    /// The database's clock and this machine's, at one moment.
    pub clocks: (DbTime, Instant),
    /// The turn is decided when the job leaves the queue, so that its wait there counts towards missed firings.
    pub turn: OnceLock<FiringPlan>,
}

/// What the threads around a lease tell each other.
#[derive(Default)]
pub(super) struct Signs {
    /// The table shows another version or owner.
    pub lost: AtomicBool,
    pub cancelled: AtomicBool,
    /// The handler was told to stop for a reason that is not the job's fault.
    pub interrupted: AtomicBool,
    pub running: AtomicBool,
    pub timeout_at: AtomicInstant,
    pub settled: AtomicBool,
}

impl Lease {
    pub(super) fn is_valid(&self, now: Instant) -> bool {
        !self.signs.lost.load(SeqCst) && !self.valid_until.has_passed(now)
    }

    pub(super) fn series(&self) -> Option<&Series> {
        self.timer.as_ref()?.series.as_ref().ok()
    }

    /// Names a timer or task in the log.
    pub(super) fn timer_label(&self) -> String {
        match self.series().and_then(Series::task_name) {
            Some(name) => format!("the task {name}"),
            None => format!("the timer {} ({})", self.token.id, self.lane.job_type),
        }
    }

    pub fn firing(&self) -> Option<Firing> {
        self.timer.as_ref()?.turn.get()?.firing
    }

    pub fn scheduled_at(&self) -> DateTime<Utc> {
        self.firing().map_or(self.due_at.to_utc(), |firing| firing.scheduled_at)
    }

    /// The write that ends this lock. For a timer, it names the firing that the outcome is for.
    pub(super) fn ending(&self, outcome: RunOutcome) -> Write {
        Write::End(outcome, self.timer.as_ref().and_then(|timer| timer.turn.get().copied().map(Box::new)))
    }

    /// Gives the job back as it was claimed.
    pub(super) fn release(&self) -> RunOutcome {
        RunOutcome::Released { crashes: self.crashes }
    }
}

/// All of an instance's leases.
#[derive(Default)]
pub(super) struct Leases {
    /// Settled leases stay here until the next sweep, because removing each by itself would cost a search.
    all: Mutex<Vec<Arc<Lease>>>,
    /// The unsettled leases, and the threads that may still add some.
    open: AtomicUsize,
    /// Opens when `open` reaches zero.
    pub drained: Latch,
}

/// The right to add leases.
pub(super) struct Claimant(Arc<Leases>);

impl Leases {
    pub fn claimant(self: &Arc<Self>) -> Claimant {
        self.open.fetch_add(1, SeqCst);
        Claimant(self.clone())
    }

    /// Returns `None` once the executor has drained, because no thread would renew or save a new lease.
    pub fn late_claimant(self: &Arc<Self>) -> Option<Claimant> {
        self.open
            .fetch_update(SeqCst, SeqCst, |open| (open > 0).then_some(open + 1))
            .ok()
            .map(|_| Claimant(self.clone()))
    }

    pub fn unsettled(&self) -> Vec<Arc<Lease>> {
        let mut all = self.all.lock();
        all.retain(|lease| !lease.signs.settled.load(SeqCst));
        all.clone()
    }

    pub fn count(&self) -> usize {
        self.all.lock().iter().filter(|lease| !lease.signs.settled.load(SeqCst)).count()
    }

    pub fn any_has_lapsed(&self) -> bool {
        let now = Instant::now();
        self.all
            .lock()
            .iter()
            .any(|lease| !lease.signs.settled.load(SeqCst) && lease.valid_until.has_passed(now))
    }

    pub fn settle(&self, lease: &Lease) {
        lease.signs.settled.store(true, SeqCst);
        self.close_one();
    }

    fn close_one(&self) {
        if self.open.fetch_sub(1, SeqCst) == 1 {
            self.drained.open();
        }
    }
}

impl Claimant {
    pub fn add(&self, leases: impl ExactSizeIterator<Item = Arc<Lease>>) {
        let open = self.0.open.fetch_add(leases.len(), SeqCst);
        let mut all = self.0.all.lock();
        if all.len() > 2 * open {
            all.retain(|lease| !lease.signs.settled.load(SeqCst));
        }
        all.extend(leases);
    }
}

impl Drop for Claimant {
    fn drop(&mut self) {
        self.0.close_one();
    }
}
