//! A position in one schedule, and the policy for missed firings that moves it on.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Firing, FiringPlan, Missed};
use crate::schedule::Schedule;
use crate::time::DbTime;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    #[serde(deserialize_with = "Schedule::deserialize_stored")]
    pub schedule: Schedule,
    pub missed: Missed,
    /// When the schedule was set. Delays and intervals count from here.
    pub origin: DbTime,
    /// The earliest firing that has not ended.
    pub next: Option<DbTime>,
    /// Whether `next` has been attempted. It then keeps its scheduled time, even if later firings have come due.
    pub is_retrying: bool,
    /// How many firings were dropped since the last one ran.
    pub dropped: u32,
    /// Raised by each edit of `next`. Without it, the end of a firing that was under way would undo the edit.
    pub edition: u32,
}

impl Cursor {
    pub fn new(next: Option<DbTime>, schedule: Schedule, missed: Missed, origin: DbTime) -> Self {
        Self { schedule, missed, origin, next, is_retrying: false, dropped: 0, edition: 0 }
    }

    /// Puts another cursor in this one's place, as its next edition, and returns this one.
    pub fn replace(&mut self, new: Self) -> Self {
        let edition = self.edition.wrapping_add(1);
        std::mem::replace(self, Self { edition, ..new })
    }

    pub fn move_to(&mut self, next: Option<DbTime>) {
        (self.next, self.is_retrying, self.edition) = (next, false, self.edition.wrapping_add(1));
    }

    pub fn is_due(&self, now: DbTime) -> bool {
        self.next.is_some_and(|next| next <= now)
    }

    /// Moves a stored `next` to the occurrence that it stands for. A time that is no longer on the schedule would fire
    /// early, or in addition to the right one.
    pub fn align(&mut self) {
        if !self.is_retrying {
            self.next = self.next.map(|next| self.schedule.align(self.origin, next));
        }
    }

    /// A plan that fires nothing and leaves the cursor where it is.
    pub fn idle_plan(&self) -> FiringPlan {
        FiringPlan {
            firing: None,
            is_extra: false,
            attempts: 0,
            next: self.next,
            dropped: self.dropped,
            edition: self.edition,
        }
    }

    pub fn firing(&self, scheduled_at: DbTime, now: DbTime, missed: u64) -> Firing {
        let remaining = self.schedule.remaining(self.origin, scheduled_at);
        Firing { scheduled_at: scheduled_at.to_utc(), fired_at: now.to_utc(), remaining, missed }
    }

    /// Decides which of the firings up to `until` runs now.
    pub fn plan(&self, until: DbTime, now: DbTime, late_threshold: Duration) -> FiringPlan {
        let (Self { schedule, origin, .. }, idle) = (self, self.idle_plan());
        let Some(due) = self.next.filter(|&next| next <= until) else { return idle };
        let is_taken_singly = self.is_retrying || self.missed == Missed::All;
        let passed = schedule.passed(*origin, due, if is_taken_singly { due } else { until });
        let (next, dropped) = (schedule.next(*origin, passed.last), u64::from(self.dropped) + passed.count);
        let is_missed = passed.count > 1 || now.since(due) > late_threshold;
        if self.missed == Missed::None && !self.is_retrying && is_missed {
            return FiringPlan { next, dropped: dropped.try_into().unwrap_or(u32::MAX), ..idle };
        }
        FiringPlan { firing: Some(self.firing(passed.last, now, dropped - 1)), next, dropped: 0, ..idle }
    }

    /// Moves past a plan, or stays on its firing if that is to be retried. False if the plan was for another edition.
    pub fn conclude(&mut self, plan: &FiringPlan, is_retried: bool) -> bool {
        if plan.edition != self.edition {
            return false;
        }
        (self.next, self.is_retrying, self.dropped) = match plan.firing.filter(|_| is_retried) {
            Some(Firing { scheduled_at, missed, .. }) => {
                (Some(DbTime::at_or_after(scheduled_at)), true, missed.try_into().unwrap_or(u32::MAX))
            }
            None => (plan.next, false, plan.dropped),
        };
        true
    }
}
