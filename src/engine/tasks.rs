//! Scheduled tasks: declaring them, and what an operator can do to them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::table_set::{TableSet, TableSets};
use super::{Client, TimerInfo};
use crate::error::{Error, Result};
use crate::job::{JobId, LastRun, ScheduledTask, Series, TaskName, TaskState};
use crate::model::{Reason, WakeTopic};
use crate::schedule::Schedule;
use crate::store::{Search, TimerRow, Via};
use crate::time::DbTime;
use crate::timers::task;

/// The tasks of every scheduler. [`Client::tasks`] gives it.
///
/// Running instances follow a change at once or within the timer wait time. It outlasts restarts and changed
/// declarations until [`Tasks::reset`]. Changing a task that does not exist gives [`Error::NotFound`].
pub struct Tasks<'a>(pub(super) &'a Client);

/// A task as it stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskInfo {
    /// Its name.
    pub name: TaskName,
    /// Its type, its schedule in force and its next time.
    #[serde(flatten)]
    pub timer: TimerInfo,
    /// Whether it fires on its schedule.
    pub enabled: bool,
    /// Whether an operator's change stands over its declaration.
    pub overridden: bool,
    /// Its latest attempt.
    pub last_run: Option<LastRun>,
    /// Whether neither a running instance nor this client's settings declare it. A task fires on its schedule only
    /// while a running instance declares it.
    pub leftover: bool,
    /// If it is due and other firings hold its scheduler's threads, the [`Reason::ThreadsBusy`] that names them.
    pub blocked: Option<Reason>,
}

impl Tasks<'_> {
    /// Every task, by name.
    pub fn list(&self) -> Result<Vec<TaskInfo>> {
        let declared = self.declared()?;
        let all = Search { tasks: Some(true), limit: u32::MAX as usize, ..Search::default() };
        let mut tasks = self.find(&all, &declared)?;
        // A search reads one state after another, so it can miss a task whose state changes meanwhile.
        for &id in &declared {
            if !tasks.iter().any(|task| task.timer.id == id) {
                tasks.extend(self.find(&Search::series(id, true), &declared)?);
            }
        }
        tasks.sort_by(|a, b| a.name.cmp(&b.name));
        tasks.dedup_by_key(|task| task.timer.id);
        Ok(tasks)
    }

    /// One task.
    pub fn get(&self, name: &str) -> Result<Option<TaskInfo>> {
        Ok(self.find(&Search::series(task::id_of(&name.parse()?), true), &self.declared()?)?.pop())
    }

    /// Puts another schedule over the declared one. A firing that is already due still runs.
    ///
    /// A schedule with no time left gives [`Error::Invalid`].
    pub fn reschedule(&self, name: &str, schedule: Schedule) -> Result<()> {
        self.try_edit(name, "rescheduled", move |series, now| series.override_schedule(schedule.clone(), now))
    }

    /// Disables or enables it. What came due while it was disabled is not caught up.
    ///
    /// Disabling withdraws the runs that [`Tasks::run_now`] has asked for, with their retries. An attempt under way goes on.
    pub fn set_enabled(&self, name: &str, enabled: bool) -> Result<()> {
        let action = if enabled { "enabled" } else { "disabled" };
        self.edit(name, action, move |series, now| series.override_enabled(enabled, now))
    }

    /// Has it fire once more as soon as possible, even if it is disabled or a leftover. Its schedule stays as it is,
    /// and so does a retry that it waits for.
    pub fn run_now(&self, name: &str) -> Result<()> {
        self.edit(name, "asked to run now", Series::request_extra_run)
    }

    /// Goes back to its declaration, and withdraws extra runs as disabling does. Declared times that have passed do not fire again.
    pub fn reset(&self, name: &str) -> Result<()> {
        self.edit(name, "reset", Series::reset)
    }

    /// Removes a leftover. A task that is still declared gives [`Error::Conflict`].
    pub fn remove(&self, name: &str) -> Result<()> {
        self.0.check_write(&Via::Engine)?;
        let task = self.get(name)?.ok_or_else(|| Error::undeclared("task", name))?;
        if !task.leftover {
            return Err(Error::Conflict(format!(
                "the task {name} is still declared; disable it, or remove its declaration first"
            )));
        }
        self.0.table_sets().all()?.iter().try_for_each(|tables| {
            tables.store.delete_timer(&mut Via::Engine, task.timer.id, true).map(drop)
        })?;
        log::info!("the task {name} was removed");
        Ok(())
    }

    /// The tasks that a running instance or this client's settings declare.
    fn declared(&self) -> Result<BTreeSet<JobId>> {
        let mut names: Vec<_> = self.0.table_sets().config.tasks.keys().cloned().collect();
        for tables in self.0.table_sets().all()? {
            names.extend(tables.store.instances()?.into_iter().flat_map(|instance| instance.tasks));
        }
        Ok(names.iter().map(task::id_of).collect())
    }

    fn find(&self, search: &Search, declared: &BTreeSet<JobId>) -> Result<Vec<TaskInfo>> {
        let mut tasks = Vec::new();
        for tables in self.0.table_sets().all()? {
            let now = tables.store.clock(&mut Via::Engine)?.to_utc();
            for found in tables.store.find_timers(&mut Via::Engine, search.clone())? {
                let Some(state) = found.0.series.task.clone() else { continue };
                let (enabled, overridden) = (found.0.series.is_enabled(), state.is_overridden());
                let (TaskState { name, last_run, .. }, timer) = (*state, TimerInfo::new(found));
                let is_due = timer.next_at.is_some_and(|next_at| next_at <= now);
                let blocked = if is_due { self.blocked(&tables, timer.id)? } else { None };
                let leftover = !declared.contains(&timer.id);
                tasks.push(TaskInfo { name, timer, enabled, overridden, last_run, leftover, blocked });
            }
        }
        Ok(tasks)
    }

    fn blocked(&self, tables: &TableSet, id: JobId) -> Result<Option<Reason>> {
        let reason = super::jobs::explain_on(self.0, tables, &mut Via::Engine, id)?;
        Ok(reason.filter(|reason| matches!(reason, Reason::ThreadsBusy { .. })))
    }

    fn edit(
        &self,
        name: &str,
        action: &str,
        edit: impl Fn(&mut Series, DbTime) + Clone + Send + 'static,
    ) -> Result<()> {
        self.try_edit(name, action, move |series, now| {
            edit(series, now);
            Ok(())
        })
    }

    fn try_edit(
        &self,
        name: &str,
        action: &str,
        edit: impl Fn(&mut Series, DbTime) -> Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        let id = task::id_of(&name.parse()?);
        self.0.check_write(&Via::Engine)?;
        for tables in self.0.table_sets().all()? {
            let edit = edit.clone();
            let edit_row = move |row: &mut TimerRow, now| edit(&mut row.series, now);
            if tables.store.edit_timer(&mut Via::Engine, id, edit_row)?.is_some() {
                tables.enqueuer.announce(&Via::Engine, WakeTopic::Service);
                log::info!("the task {name} was {action}");
                return Ok(());
            }
        }
        Err(Error::undeclared("task", name))
    }
}

/// Creates a task, or updates the one of its name.
pub(super) fn declare(
    table_sets: &TableSets,
    ScheduledTask { name, timer, enabled }: ScheduledTask,
) -> Result<()> {
    let (name, job) = (name?, timer.job.into_valid()?);
    let scheduler = table_sets.scheduler(timer.scheduler.as_deref())?;
    let (id, queue, home) = (task::id_of(&name), scheduler.queue(), table_sets.of(scheduler)?);
    if enabled && timer.schedule.first_of_task(home.store.local_time()).is_none() {
        log::warn!(
            "the task {name} is declared with the schedule {}, which has no time left",
            timer.schedule
        );
    }
    if job.links.as_ref().is_some_and(|links| links.business.is_some()) {
        log::warn!("the business key of the task {name} is ignored; a task is found by its name");
    }
    let as_declared = move |now| {
        let series = Series::declare(name.clone(), timer.schedule.clone(), timer.missed, enabled, now);
        TimerRow {
            id,
            queue: queue.clone(),
            job_type: job.job_type.clone(),
            payload: job.payload.clone(),
            retry: job.retry.clone(),
            series,
        }
    };
    // The task may have had a scheduler with other tables, from which it must move. A row in the new scheduler's queue
    // is its new row, seen through another name for the same tables, and deleting that would lose the task.
    let former_homes = || -> Result<Vec<_>> {
        let mut found = Vec::new();
        for tables in table_sets.all()?.into_iter().filter(|tables| !std::sync::Arc::ptr_eq(tables, &home)) {
            let query = Search::series(id, true);
            let rows = tables.store.find_timers(&mut Via::Engine, query)?.into_iter().map(|(row, ..)| row);
            found.extend(rows.filter(|row| row.queue != scheduler.queue()).map(|row| (tables.clone(), row)));
        }
        Ok(found)
    };
    let former = former_homes()?.pop().map(|(_, row)| row);
    let with_its_past = move |now| {
        let mut row = former.clone().unwrap_or_else(|| as_declared(now));
        task::redeclare(&mut row, as_declared(now), now);
        row
    };
    home.store.declare_task(id, with_its_past, task::redeclare)?;
    home.enqueuer.announce(&Via::Engine, WakeTopic::Service);
    former_homes()?
        .iter()
        .try_for_each(|(tables, _)| tables.store.delete_timer(&mut Via::Engine, id, true).map(drop))
}
