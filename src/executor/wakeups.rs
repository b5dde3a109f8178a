//! Wakes the acquisition threads. A wake-up only shortens a wait, so losing one loses no job.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::core::Core;
use super::health::Activity;
use super::sync::Bell;
use crate::store::Kind;

#[derive(Default)]
pub(crate) struct Wakeups {
    bells: [Bell; 2],
    news: [AtomicBool; 2],
}

impl Wakeups {
    /// Says that the table may hold jobs that the last survey did not see.
    pub fn new_jobs(&self, kind: Kind) {
        self.news[kind as usize].store(true, SeqCst);
        self.bell(kind).ring();
    }

    pub(super) fn take_news(&self, kind: Kind) -> bool {
        self.news[kind as usize].swap(false, SeqCst)
    }

    pub(super) fn bell(&self, kind: Kind) -> &Bell {
        &self.bells[kind as usize]
    }
}

/// Passes on other instances' announcements until shutdown, where the database has any.
pub(super) fn listen(core: &Core) {
    let activity = Activity::new("listening for wake-ups", &core.config);
    let mut is_first = true;
    let hear = |kind: Option<Kind>, is_first: &mut bool| {
        if std::mem::take(is_first) {
            activity.succeeded();
            // Whatever was announced while nobody listened.
            Kind::ALL.into_iter().for_each(|kind| core.wakeups.new_jobs(kind));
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
