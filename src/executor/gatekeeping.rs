//! The threads that let jobs into the line: those that wait for a key or a join, and those in the inbox.

use std::time::{Duration, Instant};

use super::core::Core;
use super::health::Activity;
use super::wakeups::Doorbell;
use crate::error::Result;
use crate::store::{Aftermath, Kind};

pub(super) fn run(core: &Core, doorbell: &Doorbell) {
    while !core.stopping.is_open() {
        match core.gatekeeping.attempt(|| round(core)) {
            Ok(pause) => drop(doorbell.bell.wait_until(Instant::now() + pause)),
            Err(_) => drop(core.stopping.wait(core.gatekeeping.pause())),
        }
    }
}

/// It has a thread of its own, because a unique key may have to wait for someone's open transaction.
pub(super) fn empty_inbox(core: &Core, doorbell: &Doorbell) {
    let activity = Activity::new("taking jobs from the inbox", &core.config);
    let take =
        || !core.stopping.is_open() && activity.attempt(|| core.store.take_from_inbox()).unwrap_or(false);
    while !core.stopping.is_open() {
        doorbell.bell.wait();
        while take() {
            core.wakeups.follow_up(Aftermath { has_nudged: true, has_released: true });
        }
    }
}

/// Returns how long to sleep, unless woken.
fn round(core: &Core) -> Result<Duration> {
    let round = core.store.keep_gate()?;
    core.wakeups.follow_up(round.aftermath);
    if round.has_mail {
        core.wakeups.new_jobs(Kind::Inbox);
    }
    if core.wakeups.take_released() {
        // Polling covers for an announcement that fails.
        let _ = core.store.announce(Kind::Async);
    }
    let wait_time = core.config.async_jobs.wait_time;
    Ok(round.again_in.map_or(wait_time, |again_in| again_in.min(wait_time)))
}
