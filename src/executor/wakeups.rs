//! Wakes the acquisition threads. A wake-up only shortens a wait, so losing one loses no job.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::RwLock;

use super::core::Core;
use super::health::Activity;
use super::opening;
use super::sync::Bell;
use crate::error::Result;
use crate::job::ValidJob;
use crate::model::{WakeHints, WakeTopic};

/// The acquisition threads on one set of tables.
#[derive(Default)]
pub(crate) struct Wakeups {
    doorbells: RwLock<Vec<(WakeTopic, Arc<Doorbell>)>>,
    /// Jobs were released that may be for another instance. The resolver's thread announces them, many at a time.
    has_released: AtomicBool,
    /// The running job pool, if these tables are its own.
    pub(super) job_pool: OnceLock<Weak<Core>>,
}

/// One acquisition thread's. Its bell also rings when there is room in the queue.
#[derive(Default)]
pub(crate) struct Doorbell {
    pub(super) bell: Bell,
    has_news: AtomicBool,
    has_free_slot: AtomicBool,
}

impl Wakeups {
    pub fn subscribe(&self, kind: WakeTopic) -> Arc<Doorbell> {
        let doorbell = Arc::<Doorbell>::default();
        self.doorbells.write().push((kind, doorbell.clone()));
        doorbell
    }

    /// Wakes whoever has work after a commit.
    pub(super) fn follow_up(&self, WakeHints { has_rechecks, has_released }: WakeHints) {
        if has_released {
            self.has_released.store(true, SeqCst);
            [WakeTopic::Async, WakeTopic::Timer].into_iter().for_each(|kind| self.new_jobs(kind));
        }
        if has_rechecks || has_released {
            self.new_jobs(WakeTopic::Recheck);
        }
    }

    /// Where the job pool can take them at once, it inserts the jobs and says whether it got them all. Otherwise they come back.
    pub fn insert_and_run(&self, jobs: Vec<ValidJob>) -> Result<Result<bool>, Vec<ValidJob>> {
        match self.job_pool.get().and_then(Weak::upgrade) {
            Some(core) => opening::insert_and_run(&core, jobs),
            None => Err(jobs),
        }
    }

    pub(super) fn take_released(&self) -> bool {
        self.has_released.swap(false, SeqCst)
    }

    pub fn new_jobs(&self, kind: WakeTopic) {
        self.doorbells
            .read()
            .iter()
            .filter(|(wanted, _)| *wanted == kind)
            .for_each(|(_, doorbell)| doorbell.new_jobs());
    }
}

impl Doorbell {
    /// Says that there may be jobs that the last poll did not see.
    pub fn new_jobs(&self) {
        self.has_news.store(true, SeqCst);
        self.bell.ring();
    }

    pub(super) fn slot_freed(&self) {
        self.has_free_slot.store(true, SeqCst);
        self.bell.ring();
    }

    pub(super) fn take_free_slot(&self) -> bool {
        self.has_free_slot.swap(false, SeqCst)
    }

    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(SeqCst)
    }

    pub(super) fn take_news(&self) -> bool {
        self.has_news.swap(false, SeqCst)
    }
}

/// Passes on other instances' announcements until shutdown, where the database has any.
pub(super) fn listen(core: &Core) {
    let activity = Activity::new("listening for wake-ups", &core.config);
    let mut is_first = true;
    let hear = |kind: Option<WakeTopic>, is_first: &mut bool| {
        if std::mem::take(is_first) {
            activity.succeeded();
            // Whatever was announced while nobody listened.
            WakeTopic::ALL.into_iter().for_each(|kind| core.wakeups.new_jobs(kind));
        }
        kind.into_iter().for_each(|kind| core.wakeups.new_jobs(kind));
        !core.stopping.is_open()
    };
    while let Err(error) = core.store.listen(&mut |kind| hear(kind, &mut is_first)) {
        activity.failed(&error);
        is_first = true;
        if core.stopping.wait(activity.pause()) {
            break;
        }
    }
}
