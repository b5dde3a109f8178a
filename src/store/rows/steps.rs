//! The steps table, which holds the workflows' histories.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::{Entry, Ordinal, Stage, StepKey, StepKind};
use crate::store::conn::Conn;
use crate::store::rows::read;
use crate::store::sql::{IDS_PER_STATEMENT, Row, Sql, list, values};
use crate::time::DbTime;

/// The most workflows whose entries one statement picks by their ordinals.
const JOBS_PER_STATEMENT: usize = 100;

pub(crate) fn insert(conn: &mut Conn<'_>, entries: &[(JobId, &Entry)], now: DbTime) -> QueryResult<()> {
    let details: Vec<_> = entries.iter().map(|(_, entry)| entry.detail.to_column()).collect();
    let rows = entries.iter().zip(&details).map(|(&(job, entry), detail)| {
        let Entry { ordinal, key, kind, stage, text, .. } = entry;
        let (kind, stage) = (*kind as i64, *stage as i64);
        values![
            job,
            ordinal.0,
            now,
            key.occurrence,
            kind,
            stage,
            &*key.name,
            detail.as_deref(),
            text.as_deref()
        ]
    });
    let table = "{steps} (job_id, ordinal, recorded_at, occurrence, kind, stage, name, detail, body)";
    conn.insert_rows(table, "(?, ?, ?, ?, ?, ?, ?, ?, ?)", rows, "")
}

/// Begins a query for a workflow's entries after a place, which conditions may follow. `text` is what to read of the
/// `body` column.
pub(crate) fn select<'s>(conn: &Conn<'s>, text: &str, job: JobId, after: Ordinal) -> Sql<'s> {
    conn.sql("SELECT ordinal, name, occurrence, kind, stage, detail, recorded_at, ", [])
        .push(text, [])
        .push(" FROM {steps} WHERE job_id = ? AND ordinal > ?", values![job, after.0])
}

/// Reads what [`select`] selects: an entry, and when it was written.
pub(crate) fn read(row: &dyn Row) -> QueryResult<(Entry, DbTime)> {
    let detail = row.optional_text(5).map(|json| serde_json::from_str(&json)).transpose();
    let entry = Entry {
        ordinal: Ordinal(row.int(0)?),
        key: StepKey { name: row.text(1).into(), occurrence: row.count(2)? },
        kind: read::one_of(&StepKind::ALL, row, 3)?,
        stage: read::one_of(&Stage::ALL, row, 4)?,
        text: row.optional_text(7).map(Into::into),
        detail: detail
            .map_err(|error| diesel::result::Error::DeserializationError(error.into()))?
            .unwrap_or_default(),
    };
    Ok((entry, row.time(6)?))
}

/// A workflow's entries after a place that meet a condition, in order and without their text.
pub(crate) fn matching(
    conn: &mut Conn<'_>,
    job: JobId,
    after: Ordinal,
    condition: &str,
) -> QueryResult<Vec<Entry>> {
    let sql =
        select(conn, "NULL", job, after).push(" AND ", []).push(condition, []).push(" ORDER BY ordinal", []);
    conn.rows(sql, |row| Ok(read(row)?.0))
}

pub(crate) fn exists(conn: &mut Conn<'_>, job: JobId, ordinal: Ordinal) -> QueryResult<bool> {
    let count =
        conn.sql("SELECT COUNT(*) FROM {steps} WHERE job_id = ? AND ordinal = ?", values![job, ordinal.0]);
    conn.row(count, |row| Ok(row.int(0)? > 0))
}

/// The children that these workflows still wait for.
pub(crate) fn open_children(conn: &mut Conn<'_>, jobs: &[JobId], from: Ordinal) -> QueryResult<Vec<JobId>> {
    let mut children = Vec::new();
    for chunk in jobs.chunks(IDS_PER_STATEMENT) {
        let select = "SELECT ordinal, name, occurrence, kind, stage, detail, recorded_at, NULL FROM {steps}
            WHERE ordinal >= ? AND kind = {StepKind::Job} AND stage = {Stage::Open}";
        let sql = conn.sql(select, values![from.0]).push_jobs(chunk);
        children.extend(conn.rows(sql, |row| Ok(read(row)?.0.detail.child))?.into_iter().flatten());
    }
    Ok(children)
}

pub(crate) fn delete(conn: &mut Conn<'_>, entries: &[(JobId, Ordinal)]) -> QueryResult<()> {
    execute_on(conn, entries, |conn| conn.delete_from("{steps}", "{by_key}"))
}

pub(crate) fn mark_fatal(conn: &mut Conn<'_>, entries: &[(JobId, Ordinal)]) -> QueryResult<()> {
    execute_on(conn, entries, |conn| {
        conn.sql("UPDATE {steps} {by_key} SET stage = {Stage::Fatal} WHERE ", [])
    })
}

/// Deletes these workflows' entries from a place on.
pub(crate) fn delete_from(conn: &mut Conn<'_>, jobs: &[JobId], from: Ordinal) -> QueryResult<()> {
    conn.execute_for(jobs, |conn| {
        conn.delete_from("{steps}", "{by_key}").push("ordinal >= ?", values![from.0])
    })
}

/// Runs a statement on some entries. Its text ends where their condition goes.
fn execute_on<'s>(
    conn: &mut Conn<'s>,
    entries: &[(JobId, Ordinal)],
    start: impl Fn(&Conn<'s>) -> Sql<'s>,
) -> QueryResult<()> {
    let by_job: Vec<_> =
        entries.chunk_by(|a, b| a.0 == b.0).flat_map(|of_job| of_job.chunks(IDS_PER_STATEMENT)).collect();
    by_job.chunks(JOBS_PER_STATEMENT).try_for_each(|some| {
        let sql = some.iter().enumerate().fold(start(conn), |sql, (index, of_job)| {
            let ordinals = list(of_job.iter().map(|(_, ordinal)| ordinal.0));
            let condition = format!("job_id = ? AND ordinal IN ({ordinals})");
            sql.push(if index == 0 { "" } else { " OR " }, []).push_varying(&condition, values![of_job[0].0])
        });
        conn.execute(sql).map(drop)
    })
}
