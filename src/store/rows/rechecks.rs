//! Rechecks: requests that the resolver look at an exclusive key or a join.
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
use crate::store::rows::insert::DueTime;
use crate::store::rows::{insert, keys};
use crate::store::sql::{IDS_PER_STATEMENT, list, values};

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
        self.add(RecheckKind::Key, key, Duration::ZERO, None);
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
    /// The keys or the ids of joins. No key holds a line break.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.split('\n')
    }
}

/// Deletes the rechecks that these jobs left for their due times.
///
/// They are read first, so that the deletion can name their whole keys. Otherwise MySQL would lock the gaps beside them,
/// and a caller's open transaction would hold up other enqueues.
pub(crate) fn withdraw(conn: &mut Conn<'_>, jobs: &[JobId]) -> QueryResult<()> {
    for chunk in jobs.chunks(IDS_PER_STATEMENT) {
        let select =
            keys::with_jobs(conn.sql("SELECT job_id, due_at FROM {due_keys} {by_key} WHERE TRUE", []), chunk);
        let rows = conn.rows(select, |row| Ok((JobId(row.id(0)?), row.time(1)?)))?;
        for some in rows.chunks(100) {
            let delete = conn.delete_from("{due_keys}", "{by_key}").push_varying("{uncovered} (", []);
            let sql = some.iter().enumerate().fold(delete, |sql, (index, &(job, due_at))| {
                sql.push(if index == 0 { "" } else { " OR " }, [])
                    .push("job_id = ? AND due_at = ?", values![job, due_at])
            });
            conn.execute(sql.push(")", []))?;
        }
    }
    Ok(())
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

/// A caller's open transaction may be withdrawing a row, and the resolver must not wait for that. So the rows are read
/// first, and then locked by their key where that is possible at once.
fn take_due_keys(conn: &mut Conn<'_>) -> QueryResult<Vec<Recheck>> {
    let due = "SELECT job_id, due_at FROM {due_keys} WHERE due_at <= {now} ORDER BY due_at LIMIT ?";
    let due =
        conn.rows(conn.sql(due, values![IDS_PER_STATEMENT]), |row| Ok((JobId(row.id(0)?), row.time(1)?)))?;
    let Some(&(_, last)) = due.last() else { return Ok(Vec::new()) };
    let select = conn
        .sql("SELECT job_id, name FROM {due_keys} {by_key} WHERE {uncovered} due_at + 0 <= ?", values![last]);
    let sql =
        select.push_list(" AND job_id", due.iter().map(|&(job, _)| job.into())).push(" {skip_locked}", []);
    let (jobs, names): (Vec<_>, Vec<_>) =
        conn.rows(sql, |row| Ok((JobId(row.id(0)?), row.text(1))))?.into_iter().unzip();
    keys::for_jobs(conn, &jobs, |conn| {
        conn.delete_from("{due_keys}", "{by_key}").push("{uncovered} due_at + 0 <= ?", values![last])
    })?;
    Ok(names.into_iter().map(|names| Recheck { kind: RecheckKind::Key, names, note: None }).collect())
}
