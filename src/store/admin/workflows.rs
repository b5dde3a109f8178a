//! Lists a workflow's steps, says what it waits for, and restarts it.

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::job::JobId;
use crate::model::{Count, Event, Flags, JobDetail, JobState, Ordinal, Reason, StepInfo, StepKind};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::Access;
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, steps};
use crate::store::rules::apply;
use crate::store::sql::{Row, values};

const MOST_NAMED: usize = 10;
const MOST_COUNTED: usize = 10_000;

impl Store {
    pub fn steps(&self, via: &mut Via<'_>, id: JobId, after: Ordinal, limit: usize) -> Result<Vec<StepInfo>> {
        self.read(via, move |conn| list(conn, id, after, "", limit))
    }

    pub fn latest_steps(
        &self,
        via: &mut Via<'_>,
        id: JobId,
        before: Ordinal,
        limit: usize,
    ) -> Result<Vec<StepInfo>> {
        self.read(via, move |conn| {
            let sql = steps::select(conn, "{shortened_body}", id, Ordinal::default());
            conn.rows(
                sql.push(" AND ordinal < ? ORDER BY ordinal DESC LIMIT ?", values![before.0, limit]),
                read_step,
            )
        })
    }

    /// Has a workflow go on from a step, or from the top. Without an occurrence, the step is the last of its name.
    pub fn restart(&self, id: JobId, from: Option<(String, Option<u32>)>) -> Result<()> {
        self.run(&mut Via::Engine, Access::Write, move |conn| {
            let Some(row) = jobs::by_id(conn, id, Locking::Wait)?.filter(|row| row.has_history()) else {
                return Ok(Err(Error::NotFound(format!("there is no workflow {id} that has made a step"))));
            };
            let start = from.as_ref().map(|(name, occurrence)| place_of(conn, id, name, *occurrence));
            match start.transpose()?.transpose() {
                Ok(start) => {
                    let refusal =
                        apply::events(conn, [(&row, Event::Restart(start.unwrap_or_default()))])?[0];
                    Ok(refusal.map_or(Ok(()), |refusal| Err(refusal.into_error(id))))
                }
                Err(refusal) => Ok(Err(refusal)),
            }
        })?
    }
}

fn list(
    conn: &mut Conn<'_>,
    id: JobId,
    after: Ordinal,
    condition: &str,
    limit: usize,
) -> QueryResult<Vec<StepInfo>> {
    let sql = steps::select(conn, "{shortened_body}", id, after).push(condition, []);
    let sql = sql.push(" ORDER BY ordinal LIMIT ?", values![limit]);
    conn.rows(sql, read_step)
}

fn read_step(row: &dyn Row) -> QueryResult<StepInfo> {
    steps::read(row).map(|(entry, at)| StepInfo::new(entry, at))
}

/// Where a step is in its history, if the workflow may go on from there.
fn place_of(
    conn: &mut Conn<'_>,
    id: JobId,
    name: &str,
    occurrence: Option<u32>,
) -> QueryResult<Result<Ordinal>> {
    let select = "SELECT ordinal, kind FROM {steps} WHERE job_id = ?
        AND (kind = {StepKind::Rollback} OR name = ? AND ? IN (0, occurrence))
        ORDER BY kind = {StepKind::Rollback} DESC, occurrence DESC LIMIT 1";
    let sql = conn.sql(select, values![id, name, occurrence.unwrap_or(0)]);
    Ok(match conn.optional_row(sql, |row| Ok((Ordinal(row.int(0)?), row.int(1)?)))? {
        Some((_, kind)) if kind == StepKind::Rollback as i64 => Err(Error::Conflict(format!(
            "the compensations of the workflow {id} have begun, so it can only finish them or restart from the top"
        ))),
        Some((ordinal, _)) => Ok(ordinal),
        None => Err(Error::NotFound(format!("the workflow {id} has no such step as {name:?}"))),
    })
}

/// Why a workflow that is not due does not go on, if it is one.
pub(super) fn reason(conn: &mut Conn<'_>, job: &JobDetail) -> QueryResult<Option<Reason>> {
    let row = jobs::by_id(conn, job.id, Locking::None)?;
    let Some(row) = row.filter(|row| row.has_history() && row.due_at > row.now) else { return Ok(None) };
    if !matches!(job.state, JobState::Scheduled | JobState::Waiting) {
        return Ok(None);
    }
    if !row.flags.contains(Flags::PARKED) {
        // Its steps count their own attempts, so a workflow spends one only when it halts.
        let failure = job.failures.last().filter(|_| job.attempts > 0);
        return Ok(
            failure.map(|failure| Reason::Halted { cause: failure.message.clone(), retry_at: job.due_at })
        );
    }
    // A compensation has a detail only once it has failed an attempt.
    let waits = " AND stage = {Stage::Open} AND kind <> {StepKind::Deadline}
        AND (detail IS NOT NULL OR kind <> {StepKind::Compensation}) AND COALESCE(detail, '') NOT LIKE '%is_withdrawn%'";
    let mut steps = list(conn, job.id, Ordinal::default(), waits, MOST_COUNTED)?;
    let count = Count::up_to(steps.len(), MOST_COUNTED);
    steps.truncate(MOST_NAMED);
    Ok(Some(Reason::WorkflowWaits { steps, count }))
}
