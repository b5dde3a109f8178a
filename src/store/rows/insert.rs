//! Writes new jobs.

use std::cmp::Reverse;

use diesel::QueryResult;

use crate::job::{Due, ValidJob};
use crate::model::{LARGE_CLAIM, initial_flags, initial_state};
use crate::store::conn::Conn;
use crate::store::conn::backend::Backend;
use crate::store::sql::values;
use crate::time::{DbTime, micros};

/// Keeps a statement well inside every server's limit on one message. A single job may be larger.
const STATEMENT_BYTES: usize = 6 << 20;
/// More than a row's names and numbers can take.
const ROW_BYTES: usize = 1200;

/// Splits jobs into runs that one statement each can insert.
fn runs<'a, 'j>(backend: &dyn Backend, mut jobs: &'a [&'j ValidJob]) -> Vec<&'a [&'j ValidJob]> {
    let mut runs = Vec::new();
    while !jobs.is_empty() {
        let mut bytes = 0;
        let fitting = jobs[..backend.jobs_per_insert(jobs.len())].iter().take_while(|job| {
            bytes += ROW_BYTES
                + job.payload.len()
                + job
                    .links
                    .as_ref()
                    .filter(|links| links.follow_up.is_some())
                    .map_or(0, |links| links.to_json().len())
                + job.retry.iter().chain(&job.series).chain(&job.metadata).map(String::len).sum::<usize>();
            bytes <= STATEMENT_BYTES
        });
        let (run, rest) = jobs.split_at(backend.jobs_per_insert(fitting.count().max(1)));
        runs.push(run);
        jobs = rest;
    }
    runs
}

/// Whether storing these jobs takes one statement, and so is atomic by itself.
pub(crate) fn is_one_statement(backend: &dyn Backend, jobs: &[ValidJob]) -> bool {
    jobs.iter().all(|job| job.links.is_none()) && runs(backend, &Vec::from_iter(jobs)).len() <= 1
}

/// Inserts the jobs' own rows, and nothing that goes with them.
///
/// Jobs of one priority are claimed together, so they are stored together. If priorities shared pages, each page would be
/// written again for each of them. Jobs with keys keep their order, which must hold even if their priorities are changed.
pub(crate) fn rows(conn: &mut Conn<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
    let mut jobs = Vec::from_iter(jobs);
    if jobs.len() >= LARGE_CLAIM && jobs.iter().all(|job| exclusive_key(job).is_none()) {
        jobs.sort_by_key(|job| Reverse(job.priority));
    }
    runs(conn.backend, &jobs).into_iter().try_for_each(|run| {
        conn.fast_path(|backend, conn| backend.insert(conn, run)).unwrap_or_else(|| with_values(conn, run))
    })
}

pub(crate) fn exclusive_key(job: &ValidJob) -> Option<&str> {
    job.links.as_ref()?.exclusive.as_ref().map(|key| key.as_str())
}

pub(crate) fn links_as_json(jobs: &[&ValidJob]) -> Vec<Option<String>> {
    jobs.iter().map(|job| job.links.as_ref().map(|links| links.to_json())).collect()
}

fn with_values(conn: &mut Conn<'_>, jobs: &[&ValidJob]) -> QueryResult<()> {
    let links = links_as_json(jobs);
    // Binding a value costs about as much as storing it, so the columns that few jobs use are left out if none does.
    let is_plain = jobs.iter().all(|job| job.is_plain());
    let mut sql = conn.sql("INSERT INTO {jobs} (id, state, queue, job_type, priority, due_at, payload", []);
    sql = sql.push(
        if is_plain {
            ") VALUES ("
        } else {
            ", retry, metadata, series, exclusive_key, links, flags, tenant) VALUES ("
        },
        [],
    );
    for (index, (job, links)) in jobs.iter().zip(&links).enumerate() {
        let due = due_time(job.due);
        sql = sql.push(if index == 0 { "" } else { "), (" }, []).push(
            "?, ?, ?, ?, ?, ? + ? * {now}, ?",
            values![
                job.id,
                initial_state(job),
                job.queue.as_str(),
                job.job_type.as_str(),
                job.priority,
                due.micros,
                i64::from(due.from_now),
                job.payload.as_str()
            ],
        );
        if !is_plain {
            sql = sql.push(
                ", ?, ?, ?, ?, ?, ?, ?",
                values![
                    job.retry.as_deref(),
                    job.metadata.as_deref(),
                    job.series.as_deref(),
                    exclusive_key(job),
                    links.as_deref(),
                    initial_flags(job).bits(),
                    job.tenant()
                ],
            );
        }
    }
    conn.execute(sql.push(")", []).reusable(conn.scope.has_sessions)).map(drop)
}

/// A due time in a form that needs no branch in SQL: `micros + from_now * now`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DueTime {
    pub micros: i64,
    pub from_now: bool,
}

pub(crate) fn due_time(due: Due) -> DueTime {
    match due {
        Due::Now => DueTime { micros: 0, from_now: true },
        Due::After(delay) => DueTime { micros: micros(delay), from_now: true },
        Due::At(time) => DueTime { micros: DbTime::at_or_after(time).0, from_now: false },
    }
}
