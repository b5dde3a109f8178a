//! The threads that let jobs into the line: those that wait for a key or a join, and those in the inbox.

use std::time::{Duration, Instant};

use super::core::Core;
use super::health::Activity;
use super::wakeups::Doorbell;
use crate::error::Result;
use crate::store::{Aftermath, Kind};

const LONGEST_PRUNING_GAP: Duration = Duration::from_secs(60);

pub(super) fn run(core: &Core, doorbell: &Doorbell) {
    let mut prune_at = Instant::now();
    while !core.stopping.is_open() {
        match core.gatekeeping.attempt(|| round(core, &mut prune_at)) {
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

/// Also prunes history. Returns how long to sleep, unless woken.
fn round(core: &Core, prune_at: &mut Instant) -> Result<Duration> {
    let round = core.store.keep_gate()?;
    core.wakeups.follow_up(round.aftermath);
    if round.has_mail {
        core.wakeups.new_jobs(Kind::Inbox);
    }
    if core.wakeups.take_released() {
        // Polling covers for an announcement that fails.
        let _ = core.store.announce(Kind::Async);
    }
    let keep = core.config.history;
    if !keep.is_zero() && Instant::now() >= *prune_at {
        if core.store.prune_history(keep)? {
            return Ok(Duration::ZERO);
        }
        *prune_at = Instant::now() + keep.min(LONGEST_PRUNING_GAP);
    }
    let wait_time = core.config.async_jobs.wait_time;
    Ok(round.again_in.map_or(wait_time, |again_in| again_in.min(wait_time)))
}
