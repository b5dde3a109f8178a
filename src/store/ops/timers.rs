//! Persistent timers and tasks. Each is one row of the jobs table, which moves to its next firing instead of ending.

use diesel::QueryResult;

use crate::config::INTERNAL;
use crate::error::Result;
use crate::job::{JobId, JobType, QueueName, Series, ValidJob};
use crate::model::{Bookmark, Event, JobRow, State, state_of_series};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::search::Search;
use crate::store::rows::{jobs, locks, search};
use crate::store::rules::{apply, arrival};
use crate::store::sql::{Row, values};
use crate::time::DbTime;

#[derive(Clone, PartialEq)]
pub(crate) struct TimerRow {
    pub id: JobId,
    /// The queue of its scheduler.
    pub queue: QueueName,
    pub job_type: JobType,
    pub payload: String,
    pub retry: Option<String>,
    pub series: Series,
}

impl Store {
    /// Returns each timer with its place in the list, and whether it is suspended.
    pub fn find_timers(&self, via: &mut Via<'_>, search: Search) -> Result<Vec<(TimerRow, Bookmark, bool)>> {
        self.read(via, move |conn| {
            let columns = "queue, job_type, payload, retry, series, state";
            let read = |row: &dyn Row, bookmark| {
                Ok(Some((read_timer(row)?, bookmark, row.int(6)? == State::Suspended as i64)))
            };
            search.load(conn, |select| select.push(columns, []), read)
        })
    }

    /// Returns the timer as `change` left it, or `None` if there is none.
    pub fn edit_timer(
        &self,
        via: &mut Via<'_>,
        id: JobId,
        change: impl Fn(&mut TimerRow, DbTime) -> Result<()> + Send + 'static,
    ) -> Result<Option<TimerRow>> {
        if !self.may_exist(via, id)? {
            return Ok(None);
        }
        self.run(via, Access::Write, move |conn| edit(conn, id, &change, false))?.transpose()
    }

    pub fn delete_timer(&self, via: &mut Via<'_>, id: JobId, is_task: bool) -> Result<bool> {
        if !self.may_exist(via, id)? {
            return Ok(false);
        }
        self.run(via, Access::Write, move |conn| {
            let row = lock(conn, id)?.filter(|row| row.is_task == is_task);
            Ok(!apply::to_all(conn, row.as_slice(), Event::EndSeries)?.is_empty())
        })
    }

    /// Inserts the task as declared, or else merges that into the stored one. The schema lock keeps two instances
    /// that start together from both inserting it.
    pub fn declare_task(
        &self,
        id: JobId,
        declared: impl Fn(DbTime) -> TimerRow + Send + 'static,
        merge: fn(&mut TimerRow, TimerRow, DbTime),
    ) -> Result<()> {
        self.call(Caller::Client, Access::Write, move |conn| {
            locks::exclusively(conn, |conn| {
                let update = |stored: &mut TimerRow, now| {
                    merge(stored, declared(now), now);
                    Ok(())
                };
                if edit(conn, id, &update, true)?.is_none() {
                    let task = declared(conn.now()?);
                    arrival::insert(conn, &[task.clone().into_job()])?;
                    // A new task may be disabled or spent from the start.
                    let row = lock(conn, id)?;
                    apply::to_all(conn, row.as_slice(), Event::Declare(&task.series))?;
                }
                Ok(())
            })
        })
    }
}

fn read_timer(row: &dyn Row) -> QueryResult<TimerRow> {
    Ok(TimerRow {
        id: JobId(row.id(0)?),
        queue: QueueName::stored(row.text(1)),
        job_type: JobType::stored(row.text(2)),
        payload: row.text(3),
        retry: row.optional_text(4),
        series: Series::from_json(&row.text(5))
            .map_err(|error| diesel::result::Error::DeserializationError(error.into()))?,
    })
}

/// Locks the row of a timer or a task that has not ended.
fn lock(conn: &mut Conn<'_>, id: JobId) -> QueryResult<Option<JobRow>> {
    let row = jobs::by_id(conn, id, Locking::Wait)?;
    Ok(row.filter(|row| row.series.is_some() && !row.visible_state().has_ended()))
}

/// Changes a timer, in a transaction. The inner error is `change`'s refusal.
fn edit(
    conn: &mut Conn<'_>,
    id: JobId,
    change: &dyn Fn(&mut TimerRow, DbTime) -> Result<()>,
    is_declaration: bool,
) -> QueryResult<Option<Result<TimerRow>>> {
    let Some(row) = lock(conn, id)?.filter(|row| !row.is_cancelled()) else { return Ok(None) };
    let select = "SELECT id, queue, job_type, payload, retry, series FROM {jobs} WHERE id = ? {latest}";
    let before = conn.row(conn.sql(select, values![id]), read_timer)?;
    let mut timer = before.clone();
    if let Err(refusal) = change(&mut timer, conn.now()?) {
        return Ok(Some(Err(refusal)));
    }
    if timer != (TimerRow { series: timer.series.clone(), ..before }) {
        let TimerRow { queue, job_type, payload, retry, .. } = &timer;
        conn.execute(conn.sql(
            "UPDATE {jobs} SET queue = ?, job_type = ?, payload = ?, retry = ? WHERE id = ?",
            values![queue.as_str(), job_type.as_str(), payload.as_str(), retry.as_deref(), id],
        ))?;
    }
    let event = if is_declaration { Event::Declare(&timer.series) } else { Event::EditSeries(&timer.series) };
    apply::to_one(conn, &row, event)?;
    Ok(Some(Ok(timer)))
}

impl QueueName {
    /// For a scheduler's queue, the key that sets how many threads the scheduler has.
    pub(crate) fn threads_setting(&self) -> Option<String> {
        Some(match self.scheduler()? {
            INTERNAL => "fusee.timerService.threads".to_owned(),
            name => format!("fusee.scheduler.{name}.threads"),
        })
    }
}

impl TimerRow {
    pub fn into_job(self) -> ValidJob {
        let Self { id, queue, job_type, payload, retry, series } = self;
        let due = crate::job::Due::At(state_of_series(&series).1.to_utc());
        ValidJob {
            id,
            job_type,
            queue,
            priority: search::lane_priority(series.task.is_some()),
            due,
            retry,
            payload,
            metadata: None,
            series: Some(series.to_json()),
            links: None,
            keeps_result: false,
            tenant: None,
        }
    }
}
