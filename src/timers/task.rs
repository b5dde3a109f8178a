//! What a declaration and an operator's commands do to a task. The operator's changes stay on top until a reset.

use uuid::Uuid;

use crate::job::{JobId, Series, TaskName, TaskState};
use crate::schedule::Schedule;
use crate::store::TimerRow;
use crate::time::DbTime;

/// Any fixed value would do. Stored tasks depend on it.
const NAMESPACE: Uuid = Uuid::from_u128(0x6675_7365_652d_4000_8000_7461_736b_7300);

/// The primary key is what makes a task exist once in a cluster.
pub(crate) fn id_of(name: &TaskName) -> JobId {
    JobId(Uuid::new_v5(&NAMESPACE, name.as_str().to_lowercase().as_bytes()))
}

/// A task's state when it is first declared.
pub(crate) fn declared(name: TaskName, schedule: Schedule, enabled: bool) -> Box<TaskState> {
    let (declared_schedule, declared_enabled) = (schedule, enabled);
    TaskState {
        name,
        declared_schedule,
        declared_enabled,
        is_rescheduled: false,
        enabled: None,
        run_now: None,
        last_run: None,
    }
    .into()
}

/// Brings a stored task in line with one that has just been declared.
pub(crate) fn redeclare(stored: &mut TimerRow, declared: TimerRow, now: DbTime) {
    let (missed, new) = (declared.series.missed, declared.series.task.clone());
    *stored = TimerRow { series: stored.series.clone(), ..declared };
    stored.series.missed = missed;
    let Some(new) = new else { return };
    change(&mut stored.series, now, |task| {
        (task.declared_schedule, task.declared_enabled) = (new.declared_schedule, new.declared_enabled);
    });
}

pub(crate) fn reschedule(series: &mut Series, schedule: Schedule, now: DbTime) {
    series.task.iter_mut().for_each(|task| task.is_rescheduled = true);
    series.restart(schedule, now);
}

/// Changes the task's state, and then moves the series only as far as that calls for.
pub(crate) fn change(series: &mut Series, now: DbTime, change: impl FnOnce(&mut TaskState)) {
    let was_enabled = series.is_enabled();
    let Some(task) = &mut series.task else { return };
    change(task);
    if !task.is_rescheduled && task.declared_schedule != series.schedule {
        let schedule = task.declared_schedule.clone();
        series.restart(schedule, now);
    } else if series.is_enabled() && !was_enabled {
        series.skip_to(now);
    }
}
