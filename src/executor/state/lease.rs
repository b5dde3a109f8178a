//! What an instance knows about the locks it holds.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use crate::error::Result;
use crate::executor::policy::SourceId;
use crate::executor::signal::{AtomicInstant, Latch};
use crate::job::{Firing, FiringPlan, Identity, Series, TenantName};
use crate::model::{Flags, Lane, LockToken, RunOutcome, Write};
use crate::time::DbTime;
use crate::trace::{JobFields, JobSpan};

/// One lock, from its claim until its outcome is saved.
pub(crate) struct Lease {
    pub token: LockToken,
    pub source_id: SourceId,
    /// An index into the executor's handlers.
    pub handler: usize,
    pub lane: Arc<Lane>,
    pub due_at: DbTime,
    /// Failed attempts before this one.
    pub attempts: u32,
    pub crashes: u32,
    pub is_keyed: bool,
    pub tenant: Option<TenantName>,
    pub is_workflow: bool,
    /// The row's flags at the claim.
    pub stored_flags: Flags,
    pub retry: Option<String>,
    pub metadata: Option<String>,
    pub timer: Option<Box<TimerLease>>,
    /// When the lock lapses by this machine's clock. It is counted from before the claim or renewal was sent, so that a
    /// job never starts on a lock that the database already sees as expired.
    pub valid_until: AtomicInstant,
    pub flags: LeaseFlags,
    pub span: JobSpan,
}

/// The part of a lease that only a timer of the timer service has.
pub(crate) struct TimerLease {
    pub series: Result<Series>,
    /// The database's clock and this machine's, at one moment.
    pub clocks: (DbTime, Instant),
    /// Which firing to run. It is decided when the job leaves the queue, so that the wait there counts towards missed
    /// firings.
    pub plan: OnceLock<FiringPlan>,
}

/// What the worker, the services and the handler tell each other about a lease.
#[derive(Default)]
pub(crate) struct LeaseFlags {
    /// The table shows another version or owner.
    pub lost: AtomicBool,
    pub cancelled: AtomicBool,
    /// The workflow has mail or has been cancelled, and has not looked since.
    pub notified: AtomicBool,
    /// A checkpoint has cleared the workflow's count of crashes.
    pub has_progressed: AtomicBool,
    /// The handler was told to stop for a reason that is not the job's fault.
    pub interrupted: AtomicBool,
    pub running: AtomicBool,
    pub timeout_at: AtomicInstant,
    pub settled: AtomicBool,
    /// What the handler has reported since its progress was last written.
    pub progress: Mutex<Option<Arc<str>>>,
}

impl Lease {
    pub fn is_valid(&self, now: Instant) -> bool {
        !self.flags.lost.load(SeqCst) && !self.valid_until.has_passed(now)
    }

    pub fn has_history(&self) -> bool {
        self.stored_flags.contains(Flags::HAS_HISTORY)
    }

    /// Whether the handler has started and not returned.
    pub fn is_running(&self) -> bool {
        self.flags.running.load(SeqCst)
    }

    pub fn open_span(&self) {
        self.span.open(JobFields {
            id: self.token.id,
            job_type: &self.lane.job_type,
            queue: &self.lane.queue,
            tenant: self.tenant.as_ref(),
            attempt: self.attempts.saturating_add(1),
            metadata: self.metadata.as_deref(),
        });
    }

    pub fn series(&self) -> Option<&Series> {
        self.timer.as_ref()?.series.as_ref().ok()
    }

    /// Names a timer or task in the log.
    pub fn timer_label(&self) -> String {
        match self.series().and_then(Series::task_name) {
            Some(name) => format!("the task {name}"),
            None => format!("the timer {} ({})", self.token.id, self.lane.job_type),
        }
    }

    pub fn firing(&self) -> Option<Firing> {
        self.timer.as_ref()?.plan.get()?.firing
    }

    pub fn identity(&self) -> Identity {
        match self.firing() {
            Some(firing) => {
                Identity { scheduled_at: Some(firing.scheduled_at), ..Identity::own(self.token.id) }
            }
            None => Identity::of(self.token.id, self.metadata.as_deref()),
        }
    }

    pub fn scheduled_at(&self) -> DateTime<Utc> {
        self.identity().scheduled_at.unwrap_or(self.due_at.to_utc())
    }

    /// The write that ends this lock. For a timer, it names the firing that the outcome is for.
    pub fn ending(&self, outcome: RunOutcome) -> Write {
        Write::End(outcome, self.timer.as_ref().and_then(|timer| timer.plan.get().copied().map(Box::new)))
    }

    /// Gives the job back as it was claimed.
    pub fn release(&self) -> RunOutcome {
        RunOutcome::Released { crashes: self.crashes }
    }
}

/// All of an instance's leases.
#[derive(Default)]
pub(crate) struct Leases {
    /// Settled leases stay here until the next sweep, because removing each by itself would cost a search.
    all: Mutex<Vec<Arc<Lease>>>,
    /// The unsettled leases, and the threads that may still add some.
    open: AtomicUsize,
    unsettled: AtomicUsize,
    /// Opens when `open` reaches zero.
    pub drained: Latch,
}

/// The right to add leases. The executor does not drain while one exists, so a new lease is always renewed and saved.
pub(crate) struct LeaseGuard(Arc<Leases>);

impl Leases {
    pub fn guard(self: &Arc<Self>) -> LeaseGuard {
        self.open.fetch_add(1, SeqCst);
        LeaseGuard(self.clone())
    }

    /// Returns `None` once the executor has drained, because no thread would renew or save a new lease.
    pub fn late_guard(self: &Arc<Self>) -> Option<LeaseGuard> {
        self.open
            .try_update(SeqCst, SeqCst, |open| (open > 0).then_some(open + 1))
            .ok()
            .map(|_| LeaseGuard(self.clone()))
    }

    pub fn unsettled(&self) -> Vec<Arc<Lease>> {
        let mut all = self.all.lock();
        all.retain(|lease| !lease.flags.settled.load(SeqCst));
        all.clone()
    }

    pub fn count(&self) -> usize {
        self.unsettled.load(SeqCst)
    }

    pub fn any_has_lapsed(&self) -> bool {
        let now = Instant::now();
        self.all
            .lock()
            .iter()
            .any(|lease| !lease.flags.settled.load(SeqCst) && lease.valid_until.has_passed(now))
    }

    pub fn settle(&self, lease: &Lease) {
        lease.flags.settled.store(true, SeqCst);
        self.unsettled.fetch_sub(1, SeqCst);
        self.close_one();
    }

    fn close_one(&self) {
        if self.open.fetch_sub(1, SeqCst) == 1 {
            self.drained.open();
        }
    }
}

impl LeaseGuard {
    pub fn add(&self, leases: impl ExactSizeIterator<Item = Arc<Lease>>) {
        let open = self.0.open.fetch_add(leases.len(), SeqCst);
        self.0.unsettled.fetch_add(leases.len(), SeqCst);
        let mut all = self.0.all.lock();
        if all.len() > 2 * open {
            all.retain(|lease| !lease.flags.settled.load(SeqCst));
        }
        all.extend(leases);
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        self.0.close_one();
    }
}
