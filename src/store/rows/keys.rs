//! The keys table, which holds unique keys, business keys and the members of joins.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::KeyKind;
use crate::store::conn::Conn;
use crate::store::sql::{list, values};

/// Inserts rows of the kinds that have one for each name and job.
pub(crate) fn insert(conn: &mut Conn<'_>, rows: &[(KeyKind, String, JobId)]) -> QueryResult<()> {
    let rows = rows.iter().map(|(kind, name, job)| values![*kind as i64, name.as_str(), *job, *job]);
    conn.insert_rows("{keys} (kind, name, slot, job_id)", "(?, ?, ?, ?)", rows, "")
}

/// Deletes these jobs' rows of these kinds.
pub(crate) fn delete(
    conn: &mut Conn<'_>,
    jobs: &[JobId],
    kinds: impl Iterator<Item = KeyKind>,
) -> QueryResult<()> {
    let condition = format!("{{uncovered}} kind IN ({})", list(kinds.map(|kind| kind as i64)));
    conn.execute_for(jobs, |conn| conn.delete_from("{keys}", "{by_job}").push(&condition, []))
}

/// It names the whole primary key. Otherwise MySQL would lock gaps too, until the caller's transaction ends.
pub(crate) fn delete_one(conn: &mut Conn<'_>, kind: KeyKind, name: &str, job: JobId) -> QueryResult<()> {
    let condition = "{uncovered} name = ? AND kind = ? AND slot = ?";
    conn.execute(conn.delete_from("{keys}", "{by_key}").push(condition, values![name, kind as i64, job]))
        .map(drop)
}
