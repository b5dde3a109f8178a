//! Persistent timers and tasks. Each is one row of the jobs table, which moves to its next firing instead of ending.

use diesel::QueryResult;

use super::changes::{self, Change};
use super::links::{self, Ending, Linked};
use super::session::Session;
use super::sql::{Row, values};
use super::{Access, Bookmark, Caller, Fired, Search, State, Store, Unlock, Via, acquire, insert};
use crate::config::INTERNAL;
use crate::error::Result;
use crate::job::{JobId, JobType, Placement, QueueName, Series, ValidJob};
use crate::time::DbTime;

/// Finds one timer or task by its id.
const FROM_TIMER: &str = " FROM {jobs} WHERE id = ? AND series IS NOT NULL
    AND state IN ({State::Suspended}, {State::Service}, {State::Spent})";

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
        self.read(via, move |session| {
            let columns = "queue, job_type, payload, retry, series, state";
            let read = |row: &dyn Row, bookmark| {
                Ok(Some((read(row)?, bookmark, row.int(6)? == State::Suspended as i64)))
            };
            search.load(session, |select| select.push(columns, []), read)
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
        self.run(via, Access::Write, move |session| edit(session, id, &change))?.transpose()
    }

    pub fn delete_timer(&self, via: &mut Via<'_>, id: JobId, is_task: bool) -> Result<bool> {
        if !self.may_exist(via, id)? {
            return Ok(false);
        }
        self.run(via, Access::Write, move |session| {
            let select = session.sql(Linked::COLUMNS, []).push(FROM_TIMER, values![id]);
            let sql = select.push(" AND priority = ? {for_update}", values![priority(is_task)]);
            let row = session.optional_row(sql, Linked::read)?;
            let ending = if is_task { Ending::Discarded } else { Ending::Cancelled };
            links::end(session, &Vec::from_iter(&row), ending).map(|()| row.is_some())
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
        self.call(Caller::Client, Access::Write, move |session| {
            session.dialect.with_schema_lock(session, &mut |session| {
                let update = |stored: &mut TimerRow, now| {
                    merge(stored, declared(now), now);
                    Ok(())
                };
                if let Some(Ok(row)) = edit(session, id, &update)? {
                    // While no instance declared the task, its row was postponed beyond the firing that is due.
                    let (_, due_at) = place(row.series.placement());
                    let bring_forward = "UPDATE {jobs} SET due_at = ? WHERE id = ? AND due_at > ?";
                    return session
                        .execute(session.sql(bring_forward, values![due_at, id, due_at]))
                        .map(drop);
                }
                let row = declared(acquire::clock(session)?);
                let (state, _) = place(row.series.placement());
                insert::all(session, &[row.into_job()])?;
                session
                    .execute(session.sql("UPDATE {jobs} SET state = ? WHERE id = ?", values![state, id]))
                    .map(drop)
            })
        })
    }
}

/// Tasks have a lane of their own, so that listing them reads no other timer's row.
fn priority(is_task: bool) -> i32 {
    is_task.into()
}

fn read(row: &dyn Row) -> QueryResult<TimerRow> {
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

/// Changes a timer, in a transaction. Its lock and version stay, so a firing under way ends before the next begins.
fn edit(
    session: &mut Session<'_>,
    id: JobId,
    edit: &dyn Fn(&mut TimerRow, DbTime) -> Result<()>,
) -> QueryResult<Option<Result<TimerRow>>> {
    let select = session.sql("SELECT id, queue, job_type, payload, retry, series", []);
    let sql = select.push(FROM_TIMER, values![id]).push(" {for_update}", []);
    let Some(before) = session.optional_row(sql, read)? else { return Ok(None) };
    let mut row = before.clone();
    if let Err(refusal) = edit(&mut row, acquire::clock(session)?) {
        return Ok(Some(Err(refusal)));
    }
    if row != before {
        let series = row.series.to_json();
        let mut sql = session.sql(
            "UPDATE {jobs} SET queue = ?, job_type = ?, payload = ?, retry = ?, series = ?",
            values![
                row.queue.as_str(),
                row.job_type.as_str(),
                row.payload.as_str(),
                row.retry.as_deref(),
                series.as_str()
            ],
        );
        let next_firing = |series: &Series| (series.placement(), series.failed_attempts());
        if next_firing(&row.series) != next_firing(&before.series) {
            let (state, due_at) = place(row.series.placement());
            // A plain timer's suspension is recorded only in its state, so that must stay. A task's is in its series.
            sql = sql.push(
                ", state = CASE WHEN state = {State::Suspended} AND priority = 0 THEN state ELSE ? END,
                 due_at = ?, attempts = ?",
                values![state, due_at, row.series.failed_attempts()],
            );
        }
        session.execute(sql.push(" WHERE id = ?", values![id]))?;
    }
    Ok(Some(Ok(row)))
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

impl Bookmark {
    /// The due time that the row had when it was listed.
    pub(crate) fn due_at(self) -> DbTime {
        self.0.due_at
    }
}

impl TimerRow {
    pub fn into_job(self) -> ValidJob {
        let Self { id, queue, job_type, payload, retry, series } = self;
        let due = crate::job::Due::At(place(series.placement()).1.to_utc());
        ValidJob {
            id,
            job_type,
            queue,
            priority: priority(series.task.is_some()),
            due,
            retry,
            payload,
            metadata: None,
            series: Some(series.to_json()),
            links: None,
        }
    }
}

fn place(placement: Placement) -> (State, DbTime) {
    match placement {
        Placement::Due(time) => (State::Service, time),
        Placement::Retry(_) => (State::Service, DbTime::default()),
        Placement::Disabled => (State::Suspended, DbTime::default()),
        Placement::Spent | Placement::Over => (State::Spent, DbTime::default()),
    }
}

/// Moves timers on from the firings that have ended. Their rows are fenced and held.
pub(super) fn advance(session: &mut Session<'_>, firings: &[(&Linked, &Fired)]) -> QueryResult<()> {
    let tickets: Vec<_> = firings.iter().map(|(row, _)| row.ticket).collect();
    let mut stored = std::collections::HashMap::new();
    for chunk in tickets.chunks(session.dialect.keys_per_statement()) {
        let select = session.sql("SELECT id, series, errors IS NOT NULL FROM {jobs} {by_key} WHERE ", []);
        let sql = session.dialect.push_keys(select, chunk);
        stored.extend(session.rows(sql, |row| Ok((JobId(row.id(0)?), (row.text(1), row.int(2)? != 0))))?);
    }
    // Only a retry needs the time, so firings that succeed do not pay for the query.
    let has_setback = firings.iter().any(|(_, fired)| fired.setback.is_some());
    let now = if has_setback { acquire::clock(session)? } else { DbTime::default() };
    let (mut changes, mut over, mut dead, mut cleared) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for &(row, Fired { turn, setback }) in firings {
        let ticket = row.ticket;
        let (series, has_errors) = &stored[&ticket.id];
        let fresh = Unlock { next: None, attempts: 0, crashes: 0, failure: None };
        // A later release has rewritten the series during the firing. The row is only unlocked, for that one to move on.
        let Ok(mut series) = Series::from_json(series) else {
            changes.push(Change::new(&ticket, &fresh));
            continue;
        };
        let is_dead = setback.as_ref().is_some_and(Unlock::is_dead);
        let failure = setback.as_ref().and_then(|setback| setback.failure.clone());
        let (again_in, attempts) = setback.as_ref().map_or((None, 0), |it| (it.again_in(), it.attempts));
        let placement = series.conclude(turn, again_in, attempts, failure.as_ref(), now);
        let change = match (placement, setback) {
            (Placement::Over, Some(setback)) if is_dead => Change::new(&ticket, setback),
            (Placement::Over, _) => {
                over.push(row);
                continue;
            }
            (Placement::Retry(delay), Some(setback)) => {
                Change::new(&ticket, &Unlock { next: Some((State::Service, delay)), ..setback.clone() })
            }
            _ => {
                dead.extend(setback.as_ref().filter(|_| is_dead).map(|setback| (ticket, setback.attempts)));
                let has_stale_errors = (*has_errors || failure.is_some()) && !series.has_pending_retry();
                cleared.extend(has_stale_errors.then_some(ticket));
                Change::new(&ticket, &Unlock { failure, attempts: series.failed_attempts(), ..fresh })
                    .placed(place(placement))
            }
        };
        changes.push(change.with_series(series.to_json()));
    }
    changes::unlock(session, &changes)?;
    // A firing that is out of attempts becomes a dead letter of its own, and the series goes on. It keeps the
    // scheduler's queue, because the job pool may not read these tables.
    for (ticket, attempts) in dead {
        session.execute(session.sql(
            "INSERT INTO {jobs}
                (id, state, queue, job_type, priority, due_at, attempts, retry, payload, cause, errors)
             SELECT ?, ?, queue, job_type, 0, {now}, ?, retry, payload, cause, errors
             FROM {jobs} timer WHERE timer.id = ?",
            values![JobId::generate(), State::Dead, attempts, ticket.id],
        ))?;
    }
    session.execute_on(&cleared, |session| {
        session.sql("UPDATE {jobs} {by_key} SET cause = NULL, errors = NULL WHERE ", [])
    })?;
    links::end(session, &over, Ending::Finished)
}
