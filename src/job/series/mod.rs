//! A timer's progress through its schedule. Persistent timers store it as JSON, and timers in memory keep it as it is.

mod cursor;
mod task;
#[cfg(test)]
mod tests;

use std::str::FromStr;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use self::cursor::Cursor;
pub use self::task::LastRun;
use self::task::NextAttempt;
pub(crate) use self::task::TaskState;
use super::{Failure, TaskName};
use crate::error::{Error, Result};
use crate::schedule::Schedule;
use crate::time::DbTime;

/// What a timer does about the firings that came due while it could not run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Missed {
    /// Fires once, for the latest of them, and stays on its grid.
    #[default]
    Last,
    /// Fires each in turn.
    All,
    /// Drops them. A firing is missed once the next is due too, or it is later than `fusee.timerService.lateThreshold`.
    None,
}

impl FromStr for Missed {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_value(text.to_lowercase().into())
            .map_err(|_| Error::Invalid(format!("{text:?} is not last, all or none")))
    }
}

/// One firing of a timer, as its handler sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Firing {
    /// The time on the schedule. It stays the same when the firing is retried.
    pub scheduled_at: DateTime<Utc>,
    /// When this attempt began.
    pub fired_at: DateTime<Utc>,
    /// How many firings are still to come, or `None` if the schedule has no end. Cron that ends with its year field
    /// gives a number for the last 1,000.
    pub remaining: Option<u64>,
    /// How many were dropped since the last firing. For cron, the count stops at a million.
    pub missed: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Series {
    #[serde(flatten)]
    cursor: Cursor,
    pub task: Option<Box<TaskState>>,
}

/// What one start of a timer's job is to do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FiringPlan {
    /// `None` if there is nothing to fire, and the timer only moves on.
    pub firing: Option<Firing>,
    /// Whether it is a run that an operator asked for, outside the schedule.
    is_extra: bool,
    /// How many attempts a task's firing had spent. An edit during the firing can overwrite the row's own count.
    pub attempts: u32,
    /// The cursor's `next` and `dropped` once the plan is carried out, and the edition of the cursor that they are for.
    next: Option<DbTime>,
    dropped: u32,
    edition: u32,
}

/// Where a timer's job belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Due(DbTime),
    /// The firing that has just been attempted runs again after this delay.
    Retry(Duration),
    Disabled,
    /// A task with no firing left. Its row stays, because declaring the task again would otherwise start it again.
    Spent,
    Over,
}

impl Series {
    pub fn start(schedule: Schedule, missed: Missed, now: DbTime) -> Self {
        Self { cursor: Cursor::new(schedule.first(now), schedule, missed, now), task: None }
    }

    /// Starts a plain timer again from now, on this schedule.
    pub fn restart(&mut self, schedule: Schedule, now: DbTime) {
        self.cursor.replace(Cursor::new(schedule.first(now), schedule, self.missed(), now));
    }

    /// Leaves it no firing after the one under way.
    pub fn end(&mut self) {
        self.cursor.move_to(None);
    }

    pub fn schedule(&self) -> &Schedule {
        &self.cursor.schedule
    }

    pub fn missed(&self) -> Missed {
        self.cursor.missed
    }

    pub fn edition(&self) -> u32 {
        self.cursor.edition
    }

    pub fn task_name(&self) -> Option<&TaskName> {
        self.task.as_ref().map(|task| &task.name)
    }

    pub fn is_enabled(&self) -> bool {
        self.task.as_ref().is_none_or(|task| task.enabled.unwrap_or(task.declared_enabled))
    }

    /// Why the stored schedule is refused here, if it is. Such a series must not plan a firing on its schedule: it would
    /// find no next occurrence, and end.
    pub fn fault(&self) -> Option<&str> {
        self.schedule().fault().or(self.current().schedule.fault())
    }

    pub fn next_at(&self) -> Option<DateTime<Utc>> {
        match self.placement() {
            Placement::Due(time) if self.fault().is_none() || self.is_extra_next() => Some(time.to_utc()),
            _ => None,
        }
    }

    /// The scheduled time of the next firing, if that has been attempted before.
    pub fn retry_of(&self) -> Option<DbTime> {
        match self.next_extra() {
            Some(extra) => Some(extra.scheduled_at).filter(|&asked_at| extra.due_at > asked_at),
            None => self.current().next.filter(|_| self.current().is_retrying && self.is_enabled()),
        }
    }

    /// How many attempts a task's next firing has spent. The row's own count is overwritten whenever an extra run and
    /// a scheduled firing alternate, so it is set from this.
    pub fn failed_attempts(&self) -> u32 {
        self.next_extra().or_else(|| self.task.as_ref()?.retry).map_or(0, |next| next.attempts)
    }

    /// Whether a task has a firing that waits for its retry.
    pub fn has_pending_retry(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.retry.is_some() || !task.extra_retries.is_empty())
    }

    /// Whether the next firing is a run that an operator asked for.
    pub fn is_extra_next(&self) -> bool {
        self.next_extra().is_some()
    }

    pub fn placement(&self) -> Placement {
        match self.next_extra().map(|extra| extra.due_at).or(self.scheduled_due()) {
            Some(due) => Placement::Due(due),
            None if !self.is_enabled() => Placement::Disabled,
            None if self.task.is_some() => Placement::Spent,
            None => Placement::Over,
        }
    }

    pub fn plan(&self, now: DbTime, late_threshold: Duration) -> FiringPlan {
        self.plan_of(self.current(), now, late_threshold)
    }

    /// The plan for the firing that was under way when its process died, however late that is by now.
    pub fn interrupted_plan(&self, now: DbTime) -> FiringPlan {
        self.plan_of(&Cursor { is_retrying: true, ..self.current().clone() }, now, Duration::MAX)
    }

    /// Records how a firing ended. The series may have been edited since its plan was made.
    ///
    /// `again_in` is the delay until the firing's next attempt, if it gets one, and `attempts` is how many it has spent.
    pub fn conclude(
        &mut self,
        plan: &FiringPlan,
        again_in: Option<Duration>,
        attempts: u32,
        failure: Option<&Failure>,
        now: DbTime,
    ) -> Placement {
        let is_snoozed = again_in.is_some() && failure.is_none();
        if let (Some(task), Some(firing), false) = (&mut self.task, plan.firing, is_snoozed) {
            task.last_run = Some(LastRun::new(firing.fired_at, failure));
        }
        let scheduled_at = plan.firing.map(|firing| DbTime::at_or_after(firing.scheduled_at));
        let retry = scheduled_at.zip(again_in);
        let retry =
            retry.map(|(scheduled_at, delay)| NextAttempt { scheduled_at, due_at: now + delay, attempts });
        let is_retried_next = match (&mut self.task, scheduled_at) {
            (Some(task), Some(scheduled_at)) if plan.is_extra => {
                task.conclude_extra(scheduled_at, retry);
                self.next_extra() == retry
            }
            (Some(task), _) => {
                task.conclude_scheduled(&mut self.cursor, plan, retry)
                    && self.is_enabled()
                    && !self.is_extra_next()
            }
            (None, _) => self.cursor.conclude(plan, retry.is_some()),
        };
        again_in
            .filter(|_| retry.is_some() && is_retried_next)
            .map_or_else(|| self.placement(), Placement::Retry)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data")
    }

    pub fn from_json(json: &str) -> Result<Self> {
        let mut series: Self = serde_json::from_str(json).map_err(|error| {
            Error::Incompatible(format!("the timer's schedule cannot be read here: {error}"))
        })?;
        series.cursor.align();
        Ok(series)
    }

    /// The cursor that has the next scheduled firing. Firings that are left from an earlier schedule come first.
    fn current(&self) -> &Cursor {
        self.task
            .as_ref()
            .and_then(|task| task.overdue.first())
            .map_or(&self.cursor, |overdue| &overdue.cursor)
    }

    /// When the next scheduled firing, or a task's retry of it, is due.
    fn scheduled_due(&self) -> Option<DbTime> {
        let retry = self.task.as_ref().and_then(|task| task.retry);
        self.current().next.filter(|_| self.is_enabled()).map(|next| retry.map_or(next, |retry| retry.due_at))
    }

    fn next_extra(&self) -> Option<NextAttempt> {
        // A faulty schedule never fires, so no retry may wait behind its due time.
        self.task.as_ref()?.next_extra(self.scheduled_due().filter(|_| self.fault().is_none()))
    }

    fn plan_of(&self, cursor: &Cursor, now: DbTime, late_threshold: Duration) -> FiringPlan {
        if let Some(extra) = self.next_extra() {
            let firing = Some(self.cursor.firing(extra.scheduled_at, now, 0));
            return FiringPlan { firing, is_extra: true, attempts: extra.attempts, ..cursor.idle_plan() };
        }
        let overdue = self.task.as_ref().and_then(|task| task.overdue.first());
        let until = overdue.map_or(now, |overdue| overdue.until.min(now));
        let plan =
            if self.is_enabled() { cursor.plan(until, now, late_threshold) } else { cursor.idle_plan() };
        FiringPlan { attempts: self.failed_attempts(), ..plan }
    }
}
