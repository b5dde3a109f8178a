//! Whether a port admits jobs, as a pure decision.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{PortLimits, Rate};
use crate::time::{DbTime, micros};

/// A rate limit lets unused starts add up for this long, because claims do not come exactly on time.
pub(super) const BURST: Duration = Duration::from_millis(20);
/// How soon a full port is asked again, in case another instance has freed a slot.
pub(super) const FULL_RECHECK: Duration = Duration::from_millis(100);

/// What a port remembers between claims.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Throttle {
    pub is_blocked: bool,
    pub failures_in_a_row: u32,
    pub total: u64,
    pub errors: u64,
    pub times_blocked: u64,
    pub reset_at: DbTime,
    next_by_rate: DbTime,
    pub next_trial: DbTime,
}

/// The outcomes of a port's jobs on one instance, since it last reported any.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    errors: u32,
    has_succeeded: bool,
    errors_since_success: u32,
}

impl Tally {
    pub fn add(&mut self, has_failed: bool) {
        self.errors += u32::from(has_failed);
        self.has_succeeded |= !has_failed;
        self.errors_since_success = if has_failed { self.errors_since_success + 1 } else { 0 };
    }
}

impl Rate {
    /// How many jobs may start now, or else how long to wait. `next` is when the next may start, and after a lull this
    /// brings it up to date.
    pub(super) fn allowance(self, next: &mut DbTime, now: DbTime) -> Result<usize, Duration> {
        if now.since(*next) > BURST {
            // Only whole starts add up, or the second job after a lull would come early.
            *next = DbTime(now.0 - micros(BURST) / self.spacing() * self.spacing());
        }
        if now < *next {
            return Err(next.since(now));
        }
        Ok(1 + ((now.0 - next.0) / self.spacing()) as usize)
    }
}

impl Throttle {
    pub fn is_paused(&self, limits: &PortLimits) -> bool {
        limits.stop_after_failures.is_some_and(|most| self.failures_in_a_row >= most)
    }

    pub fn is_blocking(&self, limits: &PortLimits, in_flight: usize) -> bool {
        let Some(high) = limits.max_sessions else { return false };
        in_flight >= high as usize
            || self.is_blocked && in_flight > limits.low_threshold.unwrap_or(high / 2) as usize
    }

    /// How many jobs may be admitted now, or else how long to wait before asking again.
    pub fn allowance(
        &mut self,
        limits: &PortLimits,
        in_flight: usize,
        now: DbTime,
    ) -> Result<usize, Duration> {
        self.is_blocked = self.is_blocking(limits, in_flight);
        let mut allowed =
            limits.max_sessions.map_or(usize::MAX, |high| (high as usize).saturating_sub(in_flight));
        if self.is_paused(limits) {
            allowed = usize::from(in_flight == 0 && now >= self.next_trial);
        }
        if self.is_blocked || allowed == 0 {
            return Err(FULL_RECHECK);
        }
        let Some(rate) = limits.rate_limit else { return Ok(allowed) };
        Ok(allowed.min(rate.allowance(&mut self.next_by_rate, now)?))
    }

    /// Shortens the waits that other limits have begun, or a port would stay shut for as long as those demanded.
    pub fn adapt_to(&mut self, limits: &PortLimits, now: DbTime) {
        self.next_trial = self.next_trial.min(now + limits.trial_interval);
        self.next_by_rate = self.next_by_rate.min(DbTime(now.0 + limits.rate_limit.map_or(0, Rate::spacing)));
    }

    pub fn admit(&mut self, limits: &PortLimits, jobs: usize, in_flight: usize, now: DbTime) {
        if jobs == 0 {
            return;
        }
        self.total += jobs as u64;
        self.next_trial = now + limits.trial_interval;
        self.next_by_rate.0 += limits.rate_limit.map_or(0, Rate::spacing) * jobs as i64;
        self.is_blocked = self.is_blocking(limits, in_flight + jobs);
        self.times_blocked += u64::from(self.is_blocked);
    }

    pub fn record(&mut self, limits: &PortLimits, tally: Tally, now: DbTime) {
        self.errors += u64::from(tally.errors);
        self.failures_in_a_row = tally.errors_since_success.saturating_add(if tally.has_succeeded {
            0
        } else {
            self.failures_in_a_row
        });
        if tally.errors > 0 {
            self.next_trial = now + limits.trial_interval;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::job::ListenerPort;

    fn port() -> ListenerPort {
        ListenerPort::new("p", "q")
    }

    fn take(throttle: &mut Throttle, limits: &PortLimits, in_flight: usize, millis: i64) -> usize {
        let now = DbTime(1_000_000_000 + millis * 1000);
        let jobs = throttle.allowance(limits, in_flight, now).unwrap_or(0).min(1000);
        throttle.admit(limits, jobs, in_flight, now);
        jobs
    }

    #[test]
    fn a_full_port_admits_nothing_until_it_has_fallen_to_the_low_threshold() {
        for (port, expected) in [(port(), [8, 0, 0, 0, 4]), (port().low_threshold(8), [8, 1, 2, 3, 4])] {
            let (limits, mut throttle) = (port.max_sessions(8).limits, Throttle::default());
            assert_eq!([0, 7, 6, 5, 4].map(|in_flight| take(&mut throttle, &limits, in_flight, 0)), expected);
        }
    }

    #[test]
    fn failures_in_a_row_pause_it_until_a_trial_succeeds() {
        let (limits, mut throttle) = (
            port().stop_after_failures(2).trial_interval(Duration::from_secs(1)).limits,
            Throttle::default(),
        );
        let mut report = |outcomes: &[bool], millis: [i64; 2]| {
            let mut tally = Tally::default();
            outcomes.iter().for_each(|&has_failed| tally.add(has_failed));
            throttle.record(&limits, tally, DbTime(1_000_000_000 + millis[0] * 1000));
            millis.map(|millis| take(&mut throttle, &limits, 0, millis))
        };
        assert_eq!(report(&[true, false, true], [0, 0]), [1000; 2]);
        assert_eq!(report(&[true], [10, 1010]), [0, 1]);
        assert_eq!(report(&[false], [1020, 1020]), [1000; 2]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn a_rate_limit_holds_in_every_window(rate in 1..2000_u32, gaps in prop::collection::vec(0..300_i64, 1..60)) {
            let (limits, mut throttle) = (port().rate_limit(format!("{rate}/s").parse().unwrap()).limits, Throttle::default());
            let times = gaps.iter().scan(0_i64, |now, gap| Some(std::mem::replace(now, *now + gap)));
            let admitted: Vec<_> = times.map(|millis: i64| (millis, take(&mut throttle, &limits, 0, millis))).collect();
            for &(start, _) in &admitted {
                let in_window: usize = admitted.iter().filter(|(at, _)| (start..start + 1000).contains(at)).map(|(_, jobs)| jobs).sum();
                prop_assert!(in_window as f64 <= f64::from(rate) * 1.02 + 1.0);
            }
        }
    }
}
