//! The keys table, which holds unique keys, business keys and the members of joins.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::KeyKind;
use crate::store::conn::Conn;
use crate::store::sql::list;

/// Deletes these jobs' rows of these kinds.
pub(crate) fn delete(
    conn: &mut Conn<'_>,
    jobs: &[JobId],
    kinds: impl Iterator<Item = KeyKind>,
) -> QueryResult<()> {
    let condition = format!("{{uncovered}} kind IN ({})", list(kinds.map(|kind| kind as i64)));
    conn.execute_for(jobs, |conn| conn.delete_from("{keys}", "{by_job}").push(&condition, []))
}
