//! What an instance knows about the locks it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use super::sync::{AtomicInstant, Latch};
use crate::store::{DbTime, Kind, Lane, Ticket, Unlock, Write};

/// One lock, from its claim until its outcome is saved.
pub(crate) struct Lease {
    pub ticket: Ticket,
    pub kind: Kind,
    pub lane: Arc<Lane>,
    pub due_at: DbTime,
    /// Failed attempts before this one.
    pub attempts: u32,
    pub crashes: u32,
    pub retry: Option<String>,
    /// Counted from before the claim or renewal was sent, so it is never later than the database's.
    pub(super) valid_until: AtomicInstant,
    pub(super) signs: Signs,
}

/// What the threads around a lease tell each other.
#[derive(Default)]
pub(super) struct Signs {
    /// The table shows another version or owner.
    pub lost: AtomicBool,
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

    /// Gives the job back as it was claimed.
    pub(super) fn release(&self) -> Write {
        Write::Unlock(
            Unlock { next: None, attempts: self.attempts, crashes: self.crashes, failure: None }.into(),
        )
    }
}

/// All of an instance's leases.
#[derive(Default)]
pub(super) struct Leases {
    /// Settled ones are swept out now and then, which is far cheaper than finding each.
    all: Mutex<Vec<Arc<Lease>>>,
    /// The unsettled leases, and the threads that may still add some.
    open: AtomicUsize,
    /// Opens when there are none of either.
    pub drained: Latch,
}

/// The right to add leases.
pub(super) struct Claimant(Arc<Leases>);

impl Leases {
    pub fn claimant(self: &Arc<Self>) -> Claimant {
        self.open.fetch_add(1, SeqCst);
        Claimant(self.clone())
    }

    pub fn unsettled(&self) -> Vec<Arc<Lease>> {
        let mut all = self.all.lock();
        all.retain(|lease| !lease.signs.settled.load(SeqCst));
        all.clone()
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
