//! Rechecks: requests that the resolver look at an exclusive key, a join, a workflow's mail or a child to cancel.
//!
//! A recheck is a new row in the commit that causes it, so leaving one never waits for another transaction. They share
//! rows in the table `nudges`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use crate::model::{NAMES_PER_RECHECK, RecheckKind};
use crate::store::conn::Conn;
use crate::store::sql::{list, values};

/// How long the resolver leaves a row alone that another transaction holds.
pub(crate) const HELD_RETRY: Duration = Duration::from_millis(20);
const ROWS_PER_ROUND: usize = 500;

/// When the resolver next has work, or NULL. Kinds from a later release are left for that release.
pub(crate) const FIRST_DUE: &str = "(SELECT MIN(first_due) FROM (
    SELECT (SELECT n.due_at FROM {nudges} n WHERE n.kind BETWEEN 0 AND {LAST_RECHECK_KIND}
        ORDER BY n.due_at LIMIT 1) AS first_due
    UNION ALL SELECT {first_key_timer} UNION ALL SELECT {first_tenant_timer}) rechecks)";

/// The rechecks that one batch leaves, each once.
#[derive(Default)]
pub(crate) struct Rechecks {
    soon: BTreeMap<(RecheckKind, Duration, Option<String>), BTreeSet<String>>,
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

    pub fn add(&mut self, kind: RecheckKind, name: impl ToString, delay: Duration, note: Option<String>) {
        self.soon.entry((kind, delay, note)).or_default().insert(name.to_string());
    }

    pub fn save(self, conn: &mut Conn<'_>) -> QueryResult<()> {
        conn.wake_hints.has_rechecks |= !self.soon.is_empty();
        let mut rows = Vec::new();
        for (occasion, names) in &self.soon {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            rows.extend(names.chunks(NAMES_PER_RECHECK).map(|names| (occasion, names.join("\n"))));
        }
        let rows = rows.iter().map(|((kind, delay, note), names)| {
            values![*kind as i64, names.as_str(), *delay, note.as_deref()]
        });
        conn.insert_rows("{nudges} (kind, names, due_at, note)", "(?, ?, ? + {now}, ?)", rows, "")
    }
}

impl Recheck {
    /// The keys or the ids of jobs. No key holds a line break.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.split('\n')
    }
}

/// Reads and deletes the first of those that are due. It runs in the resolver's transaction.
pub(crate) fn take_due(conn: &mut Conn<'_>) -> QueryResult<Vec<Recheck>> {
    let due = "SELECT seq, kind, names, note FROM {nudges}
        WHERE due_at <= {now} AND kind BETWEEN 0 AND {LAST_RECHECK_KIND} ORDER BY due_at LIMIT ?";
    let rows = conn.rows(conn.sql(due, values![ROWS_PER_ROUND]), |row| {
        let kind = RecheckKind::ALL[row.count(1)? as usize];
        Ok((row.int(0)?, Recheck { kind, names: row.text(2), note: row.optional_text(3) }))
    })?;
    let (seqs, rechecks): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    if !seqs.is_empty() {
        let delete = conn.delete_from("{nudges}", "{by_key}");
        conn.execute(delete.push_varying(&format!("kind >= 0 AND seq IN ({})", list(seqs)), []))?;
    }
    Ok(rechecks)
}
