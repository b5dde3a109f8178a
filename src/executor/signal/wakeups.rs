//! Wakes an executor's services. A wake-up only shortens a wait, so losing one loses no job.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use crate::error::Result;
use crate::executor::signal::Notifier;
use crate::job::{QueueName, ValidJob};
use crate::model::{WakeHints, WakeTopic};

/// The services that wait for wake-ups on one set of tables.
#[derive(Default)]
pub(crate) struct Wakeups {
    signals: RwLock<Vec<(WakeTopic, Arc<SourceSignal>)>>,
    /// Jobs were released that may be for another instance. The resolver's thread announces them, many at a time.
    has_released: AtomicBool,
    /// The same for workflows that have been notified, and may be running on another instance.
    has_notices: AtomicBool,
    /// The threads that fetch jobs for HTTP workers. Each hears of all that may give it a job.
    pub fetchers: RwLock<Vec<Weak<SourceSignal>>>,
    /// The running job pool, if these tables are its own.
    pub job_pool: OnceLock<Weak<dyn JobPool>>,
}

/// The executor that runs the jobs, as an enqueuer sees it.
pub(crate) trait JobPool: Send + Sync {
    /// See [`Wakeups::insert_and_run`].
    fn insert_and_run(self: Arc<Self>, jobs: Vec<ValidJob>) -> Result<Result<bool>, Vec<ValidJob>>;
}

/// Wakes one service. An acquisition thread is also woken when there is room in the queue, so the flags say why.
#[derive(Default)]
pub(crate) struct SourceSignal {
    pub notifier: Notifier,
    has_news: AtomicBool,
    /// The queues in whose ports this instance has freed a slot.
    freed: Mutex<HashSet<QueueName>>,
}

impl Wakeups {
    pub fn subscribe(&self, kind: WakeTopic) -> Arc<SourceSignal> {
        let signal = Arc::<SourceSignal>::default();
        self.signals.write().push((kind, signal.clone()));
        signal
    }

    /// Wakes whoever has work after a commit.
    pub fn follow_up(&self, WakeHints { has_rechecks, has_released, has_notices, has_results }: WakeHints) {
        if has_results {
            self.new_jobs(WakeTopic::Result);
        }
        if has_notices {
            self.has_notices.store(true, SeqCst);
            self.new_jobs(WakeTopic::Notice);
        }
        if has_released {
            self.has_released.store(true, SeqCst);
            [WakeTopic::Async, WakeTopic::Timer].into_iter().for_each(|kind| self.new_jobs(kind));
        }
        if has_rechecks || has_released {
            self.new_jobs(WakeTopic::Recheck);
        }
    }

    /// Inserts jobs and claims them inline, if the job pool is idle enough, and says whether it got them all.
    /// Otherwise it returns the jobs untouched.
    pub fn insert_and_run(&self, jobs: Vec<ValidJob>) -> Result<Result<bool>, Vec<ValidJob>> {
        match self.job_pool.get().and_then(Weak::upgrade) {
            Some(pool) => pool.insert_and_run(jobs),
            None => Err(jobs),
        }
    }

    /// What other instances have yet to be told.
    pub fn take_unannounced(&self) -> impl Iterator<Item = WakeTopic> {
        let topics = [(WakeTopic::Async, &self.has_released), (WakeTopic::Notice, &self.has_notices)];
        topics.into_iter().filter(|(_, is_due)| is_due.swap(false, SeqCst)).map(|(topic, _)| topic)
    }

    pub fn new_jobs(&self, kind: WakeTopic) {
        self.signals
            .read()
            .iter()
            .filter(|(wanted, _)| *wanted == kind)
            .for_each(|(_, signal)| signal.new_jobs());
        if matches!(kind, WakeTopic::Async | WakeTopic::Timer) {
            self.fetchers.read().iter().filter_map(Weak::upgrade).for_each(|signal| signal.new_jobs());
        }
    }

    pub fn slot_freed_for_workers(&self, queue: &QueueName) {
        self.fetchers.read().iter().filter_map(Weak::upgrade).for_each(|signal| signal.slot_freed(queue));
    }
}

impl SourceSignal {
    /// Says that there may be jobs that the last poll did not see.
    pub fn new_jobs(&self) {
        self.has_news.store(true, SeqCst);
        self.notifier.notify();
    }

    pub fn slot_freed(&self, queue: &QueueName) {
        self.freed.lock().insert(queue.clone());
        self.notifier.notify();
    }

    pub fn take_freed(&self) -> HashSet<QueueName> {
        std::mem::take(&mut self.freed.lock())
    }

    pub fn has_news(&self) -> bool {
        self.has_news.load(SeqCst)
    }

    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, SeqCst)
    }
}
