//! The results table, which says how jobs have ended for `fusee.results.keep`.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::Ending;
use crate::store::conn::Conn;
use crate::store::rows::read;
use crate::store::sql::{IDS_PER_STATEMENT, values};
use crate::time::DbTime;

pub(crate) fn insert(conn: &mut Conn<'_>, endings: &[(JobId, &Ending)], now: DbTime) -> QueryResult<()> {
    let expires_at = now + conn.scope.results_time;
    let rows = endings.iter().map(|&(job, ending)| {
        let (state, body) = ending.to_columns();
        values![job, expires_at, state, body]
    });
    conn.insert_rows("{results} (job_id, expires_at, state, body)", "(?, ?, ?, ?)", rows, " {unless_taken}")
}

pub(crate) fn of(conn: &mut Conn<'_>, jobs: &[JobId]) -> QueryResult<Vec<(JobId, Ending)>> {
    let mut results = Vec::new();
    for chunk in jobs.chunks(IDS_PER_STATEMENT) {
        let sql = conn.sql("SELECT job_id, state, body FROM {results} WHERE TRUE", []).push_jobs(chunk);
        results.extend(conn.rows(sql, |row| {
            Ok((JobId(row.id(0)?), Ending::from_columns(read::state(row, 1)?, row.text(2))))
        })?);
    }
    Ok(results)
}

/// Those of these jobs that have no result.
pub(crate) fn lacking(conn: &mut Conn<'_>, jobs: &[JobId]) -> QueryResult<Vec<JobId>> {
    let mut lacking = std::collections::BTreeSet::from_iter(jobs.iter().copied());
    for chunk in jobs.chunks(IDS_PER_STATEMENT) {
        let sql = conn.sql("SELECT job_id FROM {results} WHERE TRUE", []).push_jobs(chunk);
        conn.rows(sql, |row| Ok(lacking.remove(&JobId(row.id(0)?))))?;
    }
    Ok(Vec::from_iter(lacking))
}

/// The first results that have expired.
pub(crate) fn expired(conn: &mut Conn<'_>, most: usize) -> QueryResult<Vec<JobId>> {
    let select = "SELECT job_id FROM {results} WHERE expires_at <= {now} ORDER BY expires_at LIMIT ?";
    conn.rows(conn.sql(select, values![most]), |row| Ok(JobId(row.id(0)?)))
}

/// Deletes those of these results that expire by this time.
pub(crate) fn delete(conn: &mut Conn<'_>, jobs: &[JobId], by: DbTime) -> QueryResult<()> {
    conn.execute_for(jobs, |conn| {
        conn.delete_from("{results}", "{by_key}").push("expires_at + 0 <= ?", values![by])
    })
}
