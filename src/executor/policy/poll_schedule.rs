//! When an acquisition thread polls the table again.
//!
//! Only a poll finds late commits, new lanes and expired locks. It usually takes a fraction of a millisecond, but
//! beside a long-open snapshot it walks over every job finished since, so it gets a tenth of the time at most.

use std::time::{Duration, Instant};

const REST_PER_WORK: u32 = 9;
/// An idle thread does not rest after a poll that is this quick, because the rest would only add latency.
const CHEAP: Duration = Duration::from_millis(2);
const FIRST_BACK_OFF: Duration = Duration::from_millis(1);
const LONGEST_BACK_OFF: Duration = Duration::from_millis(250);

pub(crate) struct PollSchedule {
    wait_time: Duration,
    polled_at: Option<Instant>,
    /// The last two polls' times. The lesser counts, so that one hiccup delays nothing.
    costs: [Duration; 2],
    is_stale: bool,
    /// Grows while polls show jobs that claims cannot get, because another transaction holds their rows.
    back_off: Duration,
}

impl PollSchedule {
    pub fn new(wait_time: Duration) -> Self {
        Self {
            wait_time,
            polled_at: None,
            costs: [Duration::ZERO; 2],
            is_stale: false,
            back_off: Duration::ZERO,
        }
    }

    pub fn polled(&mut self, began: Instant, ended: Instant) {
        self.polled_at = Some(ended);
        self.costs = [ended - began, self.costs[0]];
        self.is_stale = false;
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub fn heard_news(&mut self) {
        self.is_stale = true;
        self.back_off = Duration::ZERO;
    }

    pub fn claimed(&mut self, jobs: usize, any_lane_ran_dry: bool) {
        self.is_stale |= any_lane_ran_dry;
        self.back_off = match jobs {
            0 => (self.back_off * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF),
            _ => Duration::ZERO,
        };
    }

    pub fn next_poll(&self, now: Instant, has_work: bool) -> Instant {
        let cost = self.costs[0].min(self.costs[1]);
        let rest = if has_work || cost > CHEAP { cost * REST_PER_WORK } else { Duration::ZERO };
        let gap = if self.is_stale { rest.max(self.back_off).min(self.wait_time) } else { self.wait_time };
        self.polled_at.map_or(now, |at| at + gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_polls(cost_millis: u64) -> (PollSchedule, Instant) {
        let (mut schedule, began) = (PollSchedule::new(Duration::from_secs(1)), Instant::now());
        let ended = began + Duration::from_millis(cost_millis);
        (0..2).for_each(|_| schedule.polled(began, ended));
        (schedule, ended)
    }

    #[test]
    fn a_wake_up_brings_a_poll_as_soon_as_its_cost_allows() {
        for (cost, has_work, gap) in [(1, false, 0), (1, true, 9), (50, false, 450), (500, false, 1000)] {
            let (mut schedule, now) = after_polls(cost);
            assert_eq!((schedule.next_poll(now, has_work) - now).as_millis(), 1000);
            schedule.heard_news();
            assert_eq!((schedule.next_poll(now, has_work) - now).as_millis(), gap);
        }
    }

    #[test]
    fn a_row_held_by_another_causes_no_busy_loop() {
        let (mut schedule, now) = after_polls(1);
        (0..20).for_each(|_| schedule.claimed(0, true));
        assert_eq!(schedule.next_poll(now, false) - now, LONGEST_BACK_OFF);
    }
}
