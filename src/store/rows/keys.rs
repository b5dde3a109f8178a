//! The keys table, which holds unique keys, business keys and the members of joins.

use diesel::QueryResult;

use crate::job::JobId;
use crate::store::conn::Conn;
use crate::store::sql::{IDS_PER_STATEMENT, Sql, Value};

/// Runs a statement on the rows of these jobs, in a table with a `job_id` column. `start` ends with a condition.
pub(crate) fn for_jobs<'v, 's>(
    conn: &mut Conn<'s>,
    jobs: &[JobId],
    start: impl Fn(&Conn<'s>) -> Sql<'v>,
) -> QueryResult<()> {
    jobs.chunks(IDS_PER_STATEMENT).try_for_each(|chunk| conn.execute(with_jobs(start(conn), chunk)).map(drop))
}

pub(crate) fn with_jobs<'a>(sql: Sql<'a>, jobs: &[JobId]) -> Sql<'a> {
    sql.push_list(" AND job_id", jobs.iter().map(|&id| Value::from(id)))
}

/// Deletes those of these jobs' rows that meet a condition on `kind`.
pub(crate) fn delete(conn: &mut Conn<'_>, jobs: &[JobId], kinds: &str) -> QueryResult<()> {
    for_jobs(conn, jobs, |conn| {
        conn.delete_from("{keys}", "{by_job}").push("{uncovered} ", []).push(kinds, [])
    })
}
