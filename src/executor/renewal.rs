//! Keeps this instance's locks and its entry in the registry alive, until its last job is settled.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::core::Core;
use super::health::longest_pause;
use super::lease::Lease;
use crate::config::ExecutorConfig;
use crate::error::Result;
use crate::model::{Write, WriteResult};

/// A lock is renewed once this part of its life has passed: the renewal interval.
const INTERVALS_PER_LOCK: u32 = 4;

/// Whether this instance has been in touch with the database lately.
///
/// What stalled it may have stalled the others, whose locks have then expired although they live. So after a stall
/// it leaves them one renewal interval to catch up.
pub(super) struct Liveness {
    interval: Duration,
    state: Mutex<Beats>,
}

struct Beats {
    last: Instant,
    wary_until: Instant,
}

impl Liveness {
    pub fn new(config: &ExecutorConfig) -> Self {
        let now = Instant::now();
        let interval = config.shortest_lock_time() / INTERVALS_PER_LOCK;
        // It may have started just as an outage ended, so it waits as long as the others may be backing off.
        let wary_until = now + 2 * longest_pause(config);
        Self { interval, state: Mutex::new(Beats { last: now, wary_until }) }
    }

    pub fn may_take_expired(&self) -> bool {
        self.may_take_expired_at(Instant::now())
    }

    fn may_take_expired_at(&self, now: Instant) -> bool {
        let beats = self.state.lock();
        !self.is_stalled(&beats, now) && now >= beats.wary_until
    }

    fn beat(&self, now: Instant) {
        let mut beats = self.state.lock();
        if self.is_stalled(&beats, now) {
            beats.wary_until = now + self.interval;
        }
        beats.last = now;
    }

    /// A healthy lock always has two and a half intervals left, so a shorter stall than this has expired none.
    fn is_stalled(&self, beats: &Beats, now: Instant) -> bool {
        now.saturating_duration_since(beats.last) > self.interval * 2
    }
}

/// The first executor on a set of tables leads: it writes the heartbeats, and stays until its followers are done.
pub(super) fn run(core: &Core) {
    let tick = (core.liveness.interval / 2).min(core.config.instance_timeout / 3);
    let (mut pause, leader) = (tick, core.leader.lock().take());
    while !core.leases.drained.wait(pause) {
        let began = Instant::now();
        let round = core
            .renewal
            .attempt(|| renew(core).and_then(|()| if leader.is_none() { beat(core) } else { Ok(()) }));
        pause = if round.is_ok() { tick.saturating_sub(began.elapsed()) } else { core.renewal.pause() };
    }
    if leader.is_none() {
        // An entry that stays behind expires by itself.
        let _ = core.store.deregister();
    }
}

pub(super) fn beat(core: &Core) -> Result<()> {
    core.heartbeat().map(|()| core.liveness.beat(Instant::now()))
}

fn renew(core: &Core) -> Result<()> {
    let began = Instant::now();
    let lock_time = |lease: &Lease| core.feeds[lease.seat].config.lock_time;
    let is_due = |lease: &Arc<Lease>| {
        let life = lock_time(lease);
        !lease.signs.lost.load(SeqCst)
            && lease.valid_until.has_passed(began + life - life / INTERVALS_PER_LOCK)
    };
    let leases: Vec<_> = core.leases.unsettled().into_iter().filter(is_due).collect();
    if leases.is_empty() {
        return Ok(());
    }
    let write_results = core
        .store
        .renew(leases.iter().map(|lease| (lease.token, Write::Renew(lock_time(lease)))).collect())?;
    for (lease, write_result) in leases.iter().zip(&write_results) {
        match write_result {
            WriteResult::Written => lease.valid_until.set(Some(began + lock_time(lease))),
            WriteResult::Lost => lease.signs.lost.store(true, SeqCst),
            WriteResult::Busy | WriteResult::Refused(_) => {}
        }
    }
    if write_results.contains(&WriteResult::Lost) {
        core.alarm.sound();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_puts_off_takeovers_until_one_interval_after_it() {
        let mut config = ExecutorConfig::default();
        (config.async_jobs.lock_time, config.timer_jobs.lock_time) =
            (Duration::from_secs(60), Duration::from_secs(90));
        let liveness = Liveness::new(&config);
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!liveness.may_take_expired_at(at(1)));
        assert!(liveness.may_take_expired_at(at(29)));
        assert!(!liveness.may_take_expired_at(at(31)));
        liveness.beat(at(100));
        liveness.beat(at(105));
        assert!(!liveness.may_take_expired_at(at(114)));
        assert!(liveness.may_take_expired_at(at(115)));
    }
}
