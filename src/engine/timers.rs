//! Persistent timers.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::Client;
use super::table_set::TableSet;
use crate::error::{Error, Result};
use crate::job::{JobId, JobType, Missed, NewTimer, Placement, Series, ValidJob};
use crate::model::{Bookmark, JobFilter, WakeTopic};
use crate::schedule::Schedule;
use crate::store::{Search, TimerRow, Via};
use crate::time::DbTime;

/// Timers that survive restarts and fire once in the cluster, on any instance.
///
/// [`Client::timers`] commits each call by itself, and [`Within::timers`](crate::Within::timers) with the caller's
/// transaction. There, a scheduler on another data source gives [`Error::OtherDataSource`].
pub struct Timers<'a> {
    pub(super) client: &'a Client,
    pub(super) via: Via<'a>,
}

/// A persistent timer that has firings to come.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TimerInfo {
    /// Its identity, which is also each firing's job id.
    pub id: JobId,
    /// The scheduler that fires it.
    pub scheduler: String,
    /// The type of its handler.
    pub job_type: JobType,
    /// Its payload, as JSON text.
    pub payload: String,
    /// Its schedule.
    pub schedule: Schedule,
    /// What it does about missed firings.
    pub missed: Missed,
    /// The scheduled time of its next firing or of the one under way, or the time of the retry that it waits for.
    /// `None` if it is faulty, and for a disabled or spent task.
    pub next_at: Option<DateTime<Utc>>,
    /// If `next_at` is the time of a retry, the scheduled time of the firing that is retried.
    pub retry_of: Option<DateTime<Utc>>,
    /// Why its stored schedule is refused, if it is. It then stays, and does not fire until it gets another schedule.
    pub fault: Option<String>,
    /// Whether [`Action::Suspend`](crate::Action::Suspend), or for a task disabling it, keeps it from firing.
    pub suspended: bool,
    /// Its place in a list.
    pub bookmark: Bookmark,
}

impl TimerInfo {
    pub(super) fn new((row, bookmark, suspended): (TimerRow, Bookmark, bool)) -> Self {
        let TimerRow { id, queue, job_type, payload, series, .. } = row;
        let (next_at, retry_of) = (series.next_at(), series.retry_of().map(DbTime::to_utc));
        Self {
            id,
            scheduler: queue.scheduler().unwrap_or_default().to_owned(),
            job_type,
            payload,
            next_at: next_at
                .map(|next_at| if retry_of.is_some() { bookmark.position.due_at.to_utc() } else { next_at }),
            retry_of: next_at.and(retry_of),
            fault: series.fault().map(String::from),
            missed: series.missed(),
            schedule: series.schedule().clone(),
            suspended,
            bookmark,
        }
    }
}

impl Timers<'_> {
    /// Stores a timer, whose schedule starts now by the database's clock.
    pub fn create(&mut self, timer: NewTimer) -> Result<JobId> {
        let job = self.client.through_hooks(timer.job.into_valid()?)?;
        let scheduler = self.client.table_sets().scheduler(timer.scheduler.as_deref())?;
        let tables = self.client.table_sets().of(scheduler)?;
        self.check(&tables).and(check_write(self.client, &tables, &self.via))?;
        let series = Series::start(timer.schedule, timer.missed, tables.store.clock(&mut self.via)?);
        check_fires(&series)?;
        let row = TimerRow {
            id: job.id,
            queue: scheduler.queue(),
            job_type: job.job_type,
            payload: job.payload,
            retry: job.retry,
            series,
        };
        tables
            .enqueuer
            .enqueue_via(
                &mut self.via,
                vec![ValidJob { links: job.links, metadata: job.metadata, ..row.into_job() }],
            )
            .map(|_| job.id)
    }

    /// False if there is no such timer. A firing that an instance has taken can no longer commit, and is told to stop,
    /// unless it is the one whose transaction cancels the timer.
    pub fn cancel(&mut self, id: JobId) -> Result<bool> {
        if self.client.own_job(&self.via) == Some(id) {
            let end = |row: &mut TimerRow, _| {
                refuse_task(row)?;
                row.series.end();
                Ok(())
            };
            return self
                .on_timer(id, |tables, via| tables.store.edit_timer(via, id, end))
                .map(|found| found.is_some());
        }
        let client = self.client;
        let cancelled = self.on_timer(id, |tables, via| {
            check_write(client, tables, via)?;
            let is_deleted = tables.store.delete_timer(via, id, false)?;
            Ok(is_deleted.then(|| tables.enqueuer.announce(via, WakeTopic::Notice)))
        });
        cancelled.map(|found| found.is_some())
    }

    /// Gives a timer a new schedule, which starts now. A firing that an instance has taken still runs.
    /// False if there is no such timer.
    pub fn reschedule(&mut self, id: JobId, schedule: Schedule) -> Result<bool> {
        let client = self.client;
        let edited = self.on_timer(id, |tables, via| {
            check_write(client, tables, via)?;
            let schedule = schedule.clone();
            let edited = tables.store.edit_timer(via, id, move |row, now| {
                refuse_task(row)?;
                row.series.restart(schedule.clone(), now);
                check_fires(&row.series)
            })?;
            tables.enqueuer.announce(via, WakeTopic::Service);
            Ok(edited)
        });
        edited.map(|found| found.is_some())
    }

    /// A timer with its next time, or `None` once it has ended.
    pub fn get(&mut self, id: JobId) -> Result<Option<TimerInfo>> {
        self.on_timer(id, |tables, via| {
            Ok(tables.store.find_timers(via, Search::series(id, false))?.pop().map(TimerInfo::new))
        })
    }

    /// Up to `limit` timers, of one type or of all, soonest first. For the next page, pass the last one's bookmark.
    pub fn find(
        &mut self,
        job_type: Option<&JobType>,
        after: Option<Bookmark>,
        limit: u32,
    ) -> Result<Vec<TimerInfo>> {
        self.client.check_reach(&self.via)?;
        let filter = JobFilter { job_type: job_type.cloned(), ..JobFilter::default() };
        let (search, mut timers) =
            (Search { filter, tasks: Some(false), after, limit: limit as usize }, Vec::new());
        for tables in self.client.table_sets().all()? {
            let via = if tables.data_source.is_none() { &mut self.via } else { &mut Via::Engine };
            timers.extend(tables.store.find_timers(via, search.clone())?.into_iter().map(TimerInfo::new));
        }
        timers.sort_by_key(|timer| timer.bookmark);
        timers.truncate(search.limit);
        Ok(timers)
    }

    /// An id does not say which scheduler has the timer, so each is asked in turn.
    fn on_timer<T>(
        &mut self,
        id: JobId,
        act: impl Fn(&TableSet, &mut Via<'_>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for tables in self.client.table_sets().all()? {
            match self.check(&tables) {
                Ok(()) => {
                    if let Some(found) = act(&tables, &mut self.via)? {
                        return Ok(Some(found));
                    }
                }
                Err(refusal)
                    if self.client.check_reach(&self.via).is_err()
                        || !tables
                            .store
                            .find_timers(&mut Via::Engine, Search::series(id, false))?
                            .is_empty() =>
                {
                    return Err(refusal);
                }
                Err(_) => {}
            }
        }
        Ok(None)
    }

    fn check(&self, tables: &Arc<TableSet>) -> Result<()> {
        match self.via {
            Via::Engine => Ok(()),
            Via::Caller(_) => self.client.check_reach(&self.via).and(tables.check_reachable_by_caller()),
        }
    }
}

/// A handler's transaction cannot reach a scheduler on another data source, so a change there may commit by itself.
fn check_write(client: &Client, tables: &TableSet, via: &Via<'_>) -> Result<()> {
    if tables.data_source.is_none() { client.check_write(via) } else { Ok(()) }
}

fn check_fires(series: &Series) -> Result<()> {
    if series.placement() == Placement::Over { Err(Error::never_fires(series.schedule())) } else { Ok(()) }
}

fn refuse_task(row: &TimerRow) -> Result<()> {
    match row.series.task {
        Some(_) => Err(Error::Invalid(format!("{} is a task, which is changed by its name", row.id))),
        None => Ok(()),
    }
}
