//! The threads that let jobs into the line: those that wait for a key or a join, and those in the inbox.

use std::time::{Duration, Instant};

use super::core::Core;
use super::wakeups::Doorbell;
use crate::error::Result;
use crate::model::{WakeHints, WakeTopic};
use crate::store::InboxPass;

pub(super) fn run(core: &Core, doorbell: &Doorbell) {
    while !core.stopping.is_open() {
        match core.gatekeeping.attempt(|| round(core)) {
            Ok(pause) => drop(doorbell.bell.wait_until(Instant::now() + pause)),
            Err(_) => drop(core.stopping.wait(core.gatekeeping.pause())),
        }
    }
}

/// Makes a pass through the inbox whenever it is woken. A pass can be long, so it has a thread of its own.
pub(super) fn empty_inbox(core: &Core, doorbell: &Doorbell) {
    while !core.stopping.is_open() {
        doorbell.bell.wait();
        let mut pass = InboxPass::default();
        loop {
            match core.inbox.watch(|| core.store.take_from_inbox(&mut pass)) {
                _ if core.stopping.is_open() => break,
                Ok(true) => core.wakeups.follow_up(WakeHints { has_rechecks: true, has_released: true }),
                Ok(false) => break core.inbox.succeeded(),
                Err(_) => {
                    core.stopping.wait(core.inbox.pause());
                    pass = InboxPass::default();
                }
            }
        }
    }
}

/// Returns how long to sleep, unless woken.
fn round(core: &Core) -> Result<Duration> {
    let round = core.store.resolve()?;
    core.wakeups.follow_up(round.wake_hints);
    if round.inbox_has_rows {
        core.wakeups.new_jobs(WakeTopic::Inbox);
    }
    if core.wakeups.take_released() {
        // Polling covers for an announcement that fails.
        let _ = core.store.announce(WakeTopic::Async);
    }
    let wait_time = core.config.async_jobs.wait_time;
    Ok(round.again_in.map_or(wait_time, |again_in| again_in.min(wait_time)))
}
