//! What a declaration and an operator's commands do to a task. The operator's changes stay in force until a reset.
//!
//! Every change of schedule follows two rules: a firing that is due is kept, and one that has passed is not repeated.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::{FiringPlan, Missed, Series};
use crate::error::{Error, Result};
use crate::job::{Failure, TaskName};
use crate::schedule::Schedule;
use crate::time::DbTime;

const LAST_ERROR_BYTES: usize = 1000;

/// How a task's latest attempt went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastRun {
    /// When it began.
    pub at: DateTime<Utc>,
    /// The start of its error, or `None` if it succeeded.
    pub error: Option<String>,
}

/// What a task has beyond a plain timer: its declaration, and what an operator has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskState {
    pub name: TaskName,
    #[serde(deserialize_with = "Schedule::deserialize_stored")]
    declared_schedule: Schedule,
    pub(super) declared_enabled: bool,
    is_rescheduled: bool,
    pub(super) enabled: Option<bool>,
    /// When an extra run was asked for, until its first attempt has ended.
    pub(super) run_now: Option<DbTime>,
    pub last_run: Option<LastRun>,
    /// Where the declared schedule stood when an operator replaced it. A reset goes on from there, because starting it
    /// afresh would repeat a delay or a counted repetition that has already fired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    declared_cursor: Option<Cursor>,
    /// The firings that were due when their schedule was replaced, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) overdue: Vec<Overdue>,
    /// The retry of the next scheduled firing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) retry: Option<NextAttempt>,
    /// The extra runs that wait for a retry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) extra_retries: Vec<NextAttempt>,
    /// An operator has withdrawn the extra runs. One that is under way then gets no retry.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_withdrawn_extras: bool,
}

/// A replaced schedule, which still fires for its occurrences up to the time of the replacement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Overdue {
    pub cursor: Cursor,
    pub until: DbTime,
}

/// The next attempt at one firing. A task's row has one due time and one count of attempts, but extra runs and a
/// scheduled firing can all be waiting at once. So each keeps its own here.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct NextAttempt {
    pub scheduled_at: DbTime,
    pub due_at: DbTime,
    /// How many attempts the firing has spent.
    pub attempts: u32,
}

impl LastRun {
    pub(super) fn new(at: DateTime<Utc>, failure: Option<&Failure>) -> Self {
        let start = |message: &str| message[..message.floor_char_boundary(LAST_ERROR_BYTES)].to_owned();
        Self { at, error: failure.map(|failure| start(&failure.message)) }
    }
}

impl TaskState {
    /// Whether an operator's change stands over the declaration.
    pub fn is_overridden(&self) -> bool {
        self.is_rescheduled || self.enabled.is_some()
    }

    /// The extra run that goes before a scheduled firing with this due time, if one does. A first attempt goes before
    /// everything else, and retries go in the order of their due times.
    pub(super) fn next_extra(&self, scheduled_due: Option<DbTime>) -> Option<NextAttempt> {
        let first_attempt = self.run_now.map(|at| NextAttempt { scheduled_at: at, due_at: at, attempts: 0 });
        let retry = self.extra_retries.iter().copied().min_by_key(|retry| retry.due_at);
        first_attempt.or(retry.filter(|retry| scheduled_due.is_none_or(|due| retry.due_at <= due)))
    }

    pub(super) fn conclude_extra(&mut self, scheduled_at: DbTime, retry: Option<NextAttempt>) {
        if self.run_now.take_if(|asked_at| *asked_at == scheduled_at).is_none() {
            self.extra_retries.retain(|retry| retry.scheduled_at != scheduled_at);
        }
        self.extra_retries.extend(retry.filter(|_| !self.has_withdrawn_extras));
    }

    fn withdraw_extras(&mut self) {
        self.has_withdrawn_extras |= self.run_now.take().is_some() || !self.extra_retries.is_empty();
        self.extra_retries.clear();
    }

    /// The plan's cursor is among the overdue ones if the schedule was replaced meanwhile. False if it is gone.
    pub(super) fn conclude_scheduled(
        &mut self,
        cursor: &mut Cursor,
        plan: &FiringPlan,
        retry: Option<NextAttempt>,
    ) -> bool {
        let overdue = self.overdue.iter_mut().map(|overdue| &mut overdue.cursor);
        let is_current = overdue.chain([cursor]).any(|cursor| cursor.conclude(plan, retry.is_some()));
        if is_current {
            self.retry = retry;
            self.overdue.retain(|Overdue { cursor, until }| cursor.is_retrying || cursor.is_due(*until));
        }
        is_current
    }
}

impl Series {
    /// A task as it is first declared.
    pub fn declare(name: TaskName, schedule: Schedule, missed: Missed, enabled: bool, now: DbTime) -> Self {
        let task = TaskState {
            name,
            declared_schedule: schedule.clone(),
            declared_enabled: enabled,
            is_rescheduled: false,
            enabled: None,
            run_now: None,
            last_run: None,
            declared_cursor: None,
            overdue: Vec::new(),
            retry: None,
            extra_retries: Vec::new(),
            has_withdrawn_extras: false,
        };
        Self { cursor: starting(schedule, missed, now), task: Some(task.into()) }
    }

    /// Brings a stored task in line with one that has just been declared.
    pub fn redeclare(&mut self, declared: Self, now: DbTime) {
        let (Some(task), Some(new)) = (&mut self.task, declared.task) else { return };
        let cursors = task.overdue.iter_mut().map(|overdue| &mut overdue.cursor).chain([&mut self.cursor]);
        cursors.for_each(|cursor| cursor.missed = declared.cursor.missed);
        task.declared_schedule = new.declared_schedule;
        if !task.is_rescheduled && task.declared_schedule != self.cursor.schedule {
            let cursor = continuing(&self.cursor, task.declared_schedule.clone(), now);
            self.switch_to(cursor, now);
        }
        self.change_enabled(now, |task| task.declared_enabled = new.declared_enabled);
    }

    /// Puts an operator's schedule over the declared one. One with no time left is refused.
    pub fn override_schedule(&mut self, schedule: Schedule, now: DbTime) -> Result<()> {
        let cursor = starting(schedule, self.missed(), now);
        if cursor.next.is_none_or(|first| first < now) {
            return Err(Error::never_fires(&cursor.schedule));
        }
        if let Some(task) = self.task.as_mut().filter(|task| !task.is_rescheduled) {
            (task.is_rescheduled, task.declared_cursor) = (true, Some(self.cursor.clone()));
        }
        self.switch_to(cursor, now);
        Ok(())
    }

    pub fn override_enabled(&mut self, enabled: bool, now: DbTime) {
        self.task.as_deref_mut().filter(|_| !enabled).map(TaskState::withdraw_extras);
        self.change_enabled(now, |task| task.enabled = Some(enabled));
    }

    pub fn request_extra_run(&mut self, now: DbTime) {
        if let Some(task) = &mut self.task {
            (task.run_now, task.has_withdrawn_extras) = (Some(now), false);
        }
    }

    /// Drops an operator's changes and extra runs.
    pub fn reset(&mut self, now: DbTime) {
        self.task.as_deref_mut().map(TaskState::withdraw_extras);
        if let Some(task) = self.task.as_mut().filter(|task| task.is_rescheduled) {
            let declared = task.declared_schedule.clone();
            // If the declared schedule's position is not on record, it counts from the time of the override.
            let unrecorded = || starting(declared.clone(), self.cursor.missed, self.cursor.origin);
            let earlier = Cursor {
                missed: self.cursor.missed,
                ..task.declared_cursor.take().unwrap_or_else(unrecorded)
            };
            task.is_rescheduled = false;
            self.switch_to(continuing(&earlier, declared, now), now);
        }
        self.change_enabled(now, |task| task.enabled = None);
    }

    /// Replaces the cursor, and keeps the old one for as long as it has firings that are already due.
    fn switch_to(&mut self, cursor: Cursor, now: DbTime) {
        let is_enabled = self.is_enabled();
        let old = self.cursor.replace(cursor);
        let Some(task) = &mut self.task else { return };
        task.overdue.push(Overdue { cursor: old, until: now });
        task.overdue.retain(|Overdue { cursor, until }| {
            is_enabled && cursor.is_due(*until) && cursor.schedule.fault().is_none()
        });
        task.retry =
            task.retry.filter(|_| task.overdue.first().is_some_and(|overdue| overdue.cursor.is_retrying));
    }

    /// If the change enables the task, it drops the firings that came due while the task was disabled.
    fn change_enabled(&mut self, now: DbTime, change: impl FnOnce(&mut TaskState)) {
        let was_enabled = self.is_enabled();
        self.task.as_deref_mut().map(change);
        let is_enabled_anew = self.is_enabled() && !was_enabled;
        let Some(task) = self.task.as_mut().filter(|_| is_enabled_anew) else { return };
        (task.overdue, task.retry) = (Vec::new(), None);
        if self.cursor.is_due(now) && self.cursor.schedule.fault().is_none() {
            self.cursor.move_to(self.cursor.schedule.next(self.cursor.origin, now));
        }
    }
}

fn starting(schedule: Schedule, missed: Missed, now: DbTime) -> Cursor {
    Cursor::new(schedule.first_of_task(now), schedule, missed, now)
}

/// The cursor for a declared schedule that follows `earlier`.
///
/// Another expression starts now. The same expression, in whichever zone, keeps its origin and stays finished if it
/// was. Otherwise a change of zone or a reset would repeat the firings that it has had.
fn continuing(earlier: &Cursor, schedule: Schedule, now: DbTime) -> Cursor {
    let Cursor { missed, origin, .. } = *earlier;
    if earlier.schedule.to_string() != schedule.to_string() || earlier.schedule.fault().is_some() {
        return starting(schedule, missed, now);
    }
    let has_time_left = earlier.next.is_some() && earlier.schedule.next(origin, now).is_some();
    Cursor::new(schedule.next(origin, now).filter(|_| has_time_left), schedule, missed, origin)
}
