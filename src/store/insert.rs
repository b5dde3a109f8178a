//! Writes new jobs.

use diesel::QueryResult;

use super::session::Session;
use super::sql::values;
use super::{Kind, State};
use crate::job::{Due, ValidJob};
use crate::time::{DbTime, micros};

/// Keeps a statement well inside every server's limit on one message. A single job may be larger.
const STATEMENT_BYTES: usize = 4 << 20;
/// More than a row's names and numbers can take.
const ROW_BYTES: usize = 500;

/// Splits jobs into runs that one statement each can insert.
pub(super) fn runs<'a>(session: &Session<'_>, mut jobs: &'a [ValidJob]) -> Vec<&'a [ValidJob]> {
    let mut runs = Vec::new();
    while !jobs.is_empty() {
        let mut bytes = 0;
        let fitting = jobs[..session.dialect.jobs_per_insert(jobs.len())].iter().take_while(|job| {
            bytes += ROW_BYTES
                + job.payload.len()
                + job.retry.iter().chain(&job.series).map(String::len).sum::<usize>();
            bytes <= STATEMENT_BYTES
        });
        let (run, rest) = jobs.split_at(session.dialect.jobs_per_insert(fitting.count().max(1)));
        runs.push(run);
        jobs = rest;
    }
    runs
}

pub(super) fn all(session: &mut Session<'_>, runs: &[&[ValidJob]]) -> QueryResult<()> {
    runs.iter().try_for_each(|run| session.dialect.insert(session, run))
}

pub(super) fn with_values(session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
    let mut sql = session.sql(
        "INSERT INTO {jobs} (id, state, queue, job_type, priority, due_at, retry, series, payload) VALUES",
        [],
    );
    for (index, job) in jobs.iter().enumerate() {
        let due = due_time(job.due);
        sql = sql.push(if index == 0 { " " } else { ", " }, []).push(
            "(?, ?, ?, ?, ?, ? + ? * {now}, ?, ?, ?)",
            values![
                job.id,
                State::from(Kind::of(job)),
                job.queue.as_str(),
                job.job_type.as_str(),
                job.priority,
                due.micros,
                i64::from(due.from_now),
                job.retry.as_deref(),
                job.series.as_deref(),
                job.payload.as_str(),
            ],
        );
    }
    session.execute(sql).map(drop)
}

/// A due time in a form that needs no branch in SQL: `micros + from_now * now`.
pub(super) struct DueTime {
    pub micros: i64,
    pub from_now: bool,
}

pub(super) fn due_time(due: Due) -> DueTime {
    match due {
        Due::Now => DueTime { micros: 0, from_now: true },
        Due::After(delay) => DueTime { micros: micros(delay), from_now: true },
        Due::At(time) => DueTime { micros: DbTime::at_or_after(time).0, from_now: false },
    }
}
