//! The thread that releases jobs which wait for a key or a join, and prunes history.

use std::time::{Duration, Instant};

use super::core::Core;
use super::wakeups::Doorbell;
use crate::error::Result;
use crate::store::Kind;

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

/// Returns how long to sleep, unless woken.
fn round(core: &Core, prune_at: &mut Instant) -> Result<Duration> {
    let round = core.store.keep_gate()?;
    core.wakeups.follow_up(round.aftermath);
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
