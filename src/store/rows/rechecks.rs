//! Rechecks: requests that the resolver look at an exclusive key, a join, a workflow's mail or a child to cancel.
//!
//! A recheck is a new row in the commit that causes it, so leaving one never waits for another transaction. Most are
//! due at once, and share rows in the table `nudges`. A keyed job that is due later has a row of its own in `due_keys`,
//! so that the row can be deleted if the job is cancelled first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use crate::job::{Due, JobId};
use crate::model::{NAMES_PER_RECHECK, RecheckKind};
use crate::store::conn::Conn;
use crate::store::rows::insert;
use crate::store::rows::insert::DueTime;
use crate::store::sql::{IDS_PER_STATEMENT, Row, list, values};
use crate::time::DbTime;

/// How long the resolver leaves a row alone that another transaction holds.
pub(crate) const HELD_RETRY: Duration = Duration::from_millis(20);
const ROWS_PER_ROUND: usize = 500;

/// When the first recheck is due, or NULL. Kinds from a later release are left for that release.
pub(crate) const FIRST_DUE: &str = "(SELECT MIN(first_due) FROM (
    SELECT (SELECT n.due_at FROM {nudges} n WHERE n.kind BETWEEN 0 AND {LAST_RECHECK_KIND}
        ORDER BY n.due_at LIMIT 1) AS first_due
    UNION ALL SELECT MIN(d.due_at) FROM {due_keys} d) rechecks)";

/// The rechecks that one batch leaves, each once.
#[derive(Default)]
pub(crate) struct Rechecks {
    soon: BTreeMap<(RecheckKind, Duration, Option<String>), BTreeSet<String>>,
    due_keys: Vec<(JobId, String, DueTime)>,
}

/// One row that is due.
pub(crate) struct Recheck {
    pub kind: RecheckKind,
    names: String,
    pub note: Option<String>,
}

impl Rechecks {
    pub fn key(&mut self, key: &str) {
        self.now(RecheckKind::Key, key);
    }

    pub fn now(&mut self, kind: RecheckKind, name: impl ToString) {
        self.add(kind, name, Duration::ZERO, None);
    }

    /// Rechecks a waiting job's key when the job comes due.
    pub fn key_when_due(&mut self, job: JobId, key: &str, due: Due) {
        match due {
            Due::Now => self.key(key),
            _ => self.due_keys.push((job, key.to_owned(), insert::due_time(due))),
        }
    }

    pub fn add(&mut self, kind: RecheckKind, name: impl ToString, delay: Duration, note: Option<String>) {
        self.soon.entry((kind, delay, note)).or_default().insert(name.to_string());
    }

    /// Stores the rechecks. It must follow the statements that set the jobs' due times, or a recheck could come due
    /// before its job and find nothing to start.
    pub fn save(self, conn: &mut Conn<'_>) -> QueryResult<()> {
        conn.wake_hints.has_rechecks |= !self.soon.is_empty() || !self.due_keys.is_empty();
        let mut rows = Vec::new();
        for (occasion, names) in &self.soon {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            rows.extend(names.chunks(NAMES_PER_RECHECK).map(|names| (occasion, names.join("\n"))));
        }
        let rows = rows.iter().map(|((kind, delay, note), names)| {
            values![*kind as i64, names.as_str(), *delay, note.as_deref()]
        });
        conn.insert_rows("{nudges} (kind, names, due_at, note)", "(?, ?, ? + {now}, ?)", rows, "")?;
        let rows = self
            .due_keys
            .iter()
            .map(|(job, key, due)| values![*job, key.as_str(), due.micros, i64::from(due.from_now)]);
        conn.insert_rows(
            "{due_keys} (job_id, name, due_at)",
            "(?, ?, ? + ? * {now})",
            rows,
            " {unless_taken}",
        )
    }
}

impl Recheck {
    /// The keys or the ids of jobs. No key holds a line break.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.split('\n')
    }
}

/// Deletes the rechecks that these jobs left for their due times.
pub(crate) fn withdraw(conn: &mut Conn<'_>, jobs: &[JobId]) -> QueryResult<()> {
    jobs.chunks(IDS_PER_STATEMENT).try_for_each(|chunk| {
        let select = conn.sql("SELECT job_id, due_at FROM {due_keys} {by_key} WHERE TRUE", []);
        let rows = conn.rows(select.push_jobs(chunk), read_due_key)?;
        delete_due_keys(conn, &rows)
    })
}

fn read_due_key(row: &dyn Row) -> QueryResult<(JobId, DbTime)> {
    Ok((JobId(row.id(0)?), row.time(1)?))
}

/// Names each row's whole key. Otherwise MySQL would lock the gaps beside the rows, which holds up other enqueues, and
/// would wait for a job's newer row that an open transaction has inserted.
fn delete_due_keys(conn: &mut Conn<'_>, rows: &[(JobId, DbTime)]) -> QueryResult<()> {
    rows.chunks(100).try_for_each(|some| {
        let delete = conn.delete_from("{due_keys}", "{by_key}").push_varying("{uncovered} (", []);
        let sql = some.iter().enumerate().fold(delete, |sql, (index, &(job, due_at))| {
            sql.push(if index == 0 { "" } else { " OR " }, [])
                .push("job_id = ? AND due_at = ?", values![job, due_at])
        });
        conn.execute(sql.push(")", [])).map(drop)
    })
}

/// Reads and deletes the first of those that are due. It runs in the resolver's transaction.
pub(crate) fn take_due(conn: &mut Conn<'_>) -> QueryResult<Vec<Recheck>> {
    let due = "SELECT seq, kind, names, note FROM {nudges}
        WHERE due_at <= {now} AND kind BETWEEN 0 AND {LAST_RECHECK_KIND} ORDER BY due_at LIMIT ?";
    let rows = conn.rows(conn.sql(due, values![ROWS_PER_ROUND]), |row| {
        let kind = RecheckKind::ALL[row.count(1)? as usize];
        Ok((row.int(0)?, Recheck { kind, names: row.text(2), note: row.optional_text(3) }))
    })?;
    let (seqs, mut rechecks): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    if !seqs.is_empty() {
        let delete = conn.delete_from("{nudges}", "{by_key}");
        conn.execute(delete.push_varying(&format!("kind >= 0 AND seq IN ({})", list(seqs)), []))?;
    }
    rechecks.extend(take_due_keys(conn)?);
    Ok(rechecks)
}

/// A caller's open transaction may be withdrawing rows, and the resolver must not wait for that. So a page of rows is
/// read first, and then locked by key where that is possible at once. If all of them are held, the next page is tried.
fn take_due_keys(conn: &mut Conn<'_>) -> QueryResult<Vec<Recheck>> {
    let (mut held, mut skipped) = (Vec::new(), 0);
    while held.is_empty() {
        let page =
            "SELECT job_id, due_at FROM {due_keys} WHERE due_at <= {now} ORDER BY due_at LIMIT ? OFFSET ?";
        let due = conn.rows(conn.sql(page, values![IDS_PER_STATEMENT, skipped]), read_due_key)?;
        let Some(&(_, last)) = due.last() else { break };
        let select = "SELECT job_id, due_at, name FROM {due_keys} {by_key} WHERE {uncovered} due_at + 0 <= ?";
        let sql =
            conn.sql(select, values![last]).push_list(" AND job_id", due.iter().map(|&(job, _)| job.into()));
        held = conn.rows(sql.push(" {skip_locked}", []), |row| Ok((read_due_key(row)?, row.text(2))))?;
        skipped += due.len();
    }
    let (rows, names): (Vec<_>, Vec<_>) = held.into_iter().unzip();
    delete_due_keys(conn, &rows)?;
    Ok(names.into_iter().map(|names| Recheck { kind: RecheckKind::Key, names, note: None }).collect())
}
