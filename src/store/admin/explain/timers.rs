//! The reasons for waiting that only timers and tasks have.

use diesel::QueryResult;

use crate::job::{InstanceId, JobId, Series};
use crate::model::{InstanceInfo, JobFilter, JobInfo, JobState, Reason};
use crate::store::conn::Conn;
use crate::store::rows::search::Search;
use crate::store::sql::values;

/// More holders than this are not named.
const MOST_HOLDERS: usize = 500;

/// Why a timer does not fire even when it is due, if there is such a reason.
pub(crate) fn held_back<'a>(
    series: &Series,
    mut living: impl Iterator<Item = &'a InstanceInfo>,
) -> Option<Reason> {
    if series.is_extra_next() {
        return None;
    }
    if let Some(cause) = series.fault() {
        return Some(Reason::FaultySchedule { cause: cause.to_owned() });
    }
    let task = series.task_name().filter(|task| !living.any(|instance| instance.declares(task)))?;
    Some(Reason::Undeclared { task: task.clone() })
}

/// Names the firings that a due timer waits behind, if each instance that could fire it is running some.
pub(crate) fn threads_busy(
    conn: &mut Conn<'_>,
    job: &JobInfo,
    living: &[InstanceInfo],
) -> QueryResult<Option<Reason>> {
    let Some(setting) = job.queue.threads_setting() else { return Ok(None) };
    let filter =
        JobFilter { state: Some(JobState::Running), queue: Some(job.queue.clone()), ..JobFilter::default() };
    let running = Search { filter, limit: MOST_HOLDERS, ..Search::default() }.load(
        conn,
        |select| select.push("owner, series", values![]),
        |row, _| Ok(Some((JobId(row.id(0)?), InstanceId(row.id(1)?), Series::from_json(&row.text(2)).ok()))),
    )?;
    let (mut tasks, mut timers) = (Vec::new(), Vec::new());
    for instance in living.iter().filter(|instance| instance.takes(&job.queue, &job.job_type)) {
        let mut holders = running.iter().filter(|(_, owner, _)| *owner == instance.id).peekable();
        if holders.peek().is_none() {
            return Ok(None);
        }
        for (id, _, series) in holders {
            match series.as_ref().and_then(Series::task_name) {
                Some(name) => tasks.push(name.clone()),
                None => timers.push(*id),
            }
        }
    }
    Ok(Some(Reason::ThreadsBusy { tasks, timers, setting }))
}
