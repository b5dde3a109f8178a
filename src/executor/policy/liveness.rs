//! Decides when this instance may take over locks that have expired.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::ExecutorConfig;

const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A lock's time is divided into this many renewal intervals, and it is renewed once the first has passed.
pub(crate) const INTERVALS_PER_LOCK: u32 = 4;

/// Whether this instance has been in touch with the database lately.
///
/// What stalled it may have stalled the others, whose locks have then expired although they live. So after a stall
/// it leaves them one renewal interval to catch up.
pub(crate) struct Liveness {
    pub interval: Duration,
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
        // The instance may have started just as an outage ended, so it takes over no lock while the others may still
        // be backing off.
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

    pub fn beat(&self, now: Instant) {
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

/// The longest back-off. After an outage, other instances wait a quarter of the lock time before they take over
/// locks, so this instance must retry several times within that.
pub(crate) fn longest_pause(config: &ExecutorConfig) -> Duration {
    LONGEST_PAUSE.min(config.shortest_lock_time() / 16)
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
