//! Notes for the gatekeeper that a key or a join deserves a look.
//!
//! A nudge is a new row in the commit that causes it, so leaving one never waits for anybody.

use std::collections::{BTreeMap, BTreeSet};

use diesel::QueryResult;

use super::insert::{DueTime, due_time};
use super::session::Session;
use super::sql::{list, values};
use crate::job::Due;

/// How many keys or joins share a row. PostgreSQL's `pass_on` function packs as many.
const NAMES_PER_ROW: usize = 100;
const ROWS_PER_ROUND: usize = 500;

/// The `kind` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NudgeKind {
    /// An exclusive key may be free, with a job due.
    Key,
    /// A join's members must be marked. The note, if any, is the first that may not be yet.
    Unmarked,
    MemberGone,
    /// The note is the join's error.
    MemberDead,
}

/// The nudges that one batch leaves, each once.
#[derive(Default)]
pub(super) struct Nudges(BTreeMap<(NudgeKind, DueTime, Option<String>), BTreeSet<String>>);

/// One row that is due.
pub(super) struct Nudge {
    seq: i64,
    pub kind: NudgeKind,
    names: String,
    pub note: Option<String>,
}

impl Nudges {
    pub fn key(&mut self, key: &str, due: Due) {
        self.add(NudgeKind::Key, key, due, None);
    }

    /// A keyed job that is put off gives its key up, and asks for it again when it is due.
    pub fn step_aside(&mut self, key: &str, until: Due) {
        self.key(key, Due::Now);
        self.key(key, until);
    }

    pub fn add(&mut self, kind: NudgeKind, name: impl ToString, due: Due, note: Option<String>) {
        self.0.entry((kind, due_time(due), note)).or_default().insert(name.to_string());
    }

    /// Goes after the statements whose due times it follows, so that none of its own is earlier.
    pub fn leave(self, session: &mut Session<'_>) -> QueryResult<()> {
        session.aftermath.has_nudged |= !self.0.is_empty();
        let mut rows = Vec::new();
        for (occasion, names) in &self.0 {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            rows.extend(names.chunks(NAMES_PER_ROW).map(|names| (occasion, names.join("\n"))));
        }
        let rows = rows.iter().map(|((kind, due, note), names)| {
            values![*kind as i64, names.as_str(), due.micros, i64::from(due.from_now), note.as_deref()]
        });
        session.insert_rows("{nudges} (kind, names, due_at, note)", "(?, ?, ? + ? * {now}, ?)", rows, "")
    }
}

impl Nudge {
    /// No key holds a line break.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.split('\n')
    }
}

/// Reads and deletes the first of those that are due. It runs in the gatekeeper's transaction.
pub(super) fn take_due(session: &mut Session<'_>) -> QueryResult<Vec<Nudge>> {
    use NudgeKind::*;
    let sql = session.sql(
        "SELECT seq, kind, names, note FROM {nudges} WHERE due_at <= {now} ORDER BY due_at LIMIT ?",
        values![ROWS_PER_ROUND],
    );
    let nudges = session.rows(sql, |row| {
        let kind = [Key, Unmarked, MemberGone, MemberDead][row.count(1)?.min(3) as usize];
        Ok(Nudge { seq: row.int(0)?, kind, names: row.text(2), note: row.optional_text(3) })
    })?;
    if !nudges.is_empty() {
        let seqs = list(nudges.iter().map(|nudge| nudge.seq));
        let delete = session.delete_from("{nudges}", "{by_key}");
        session.execute(delete.push_varying(&format!("kind >= 0 AND seq IN ({seqs})"), []))?;
    }
    Ok(nudges)
}
