//! Acts on nudges: hands free exclusive keys to their next jobs, and starts or fails joins.
//!
//! One instance at a time runs it. It reads a key's state after it has seen the nudge, so no hand-over is missed. It
//! never waits for a job's row.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use super::links::{self, Ending};
use super::nudges::{self, NudgeKind, Nudges};
use super::session::Session;
use super::sql::values;
use super::{Access, Aftermath, Caller, State, Store, acquire, joins, turns};
use crate::error::Result;
use crate::job::{Due, JobId};

/// How long to leave a row, or the gatekeeper's place, that another transaction holds.
pub(super) const HELD_RETRY: Duration = Duration::from_millis(20);
const PRUNED_PER_ROUND: usize = 5000;

/// What one round did.
#[derive(Default)]
pub(crate) struct Round {
    pub aftermath: Aftermath,
    /// `None` if no nudge is left.
    pub again_in: Option<Duration>,
    /// Whether the inbox has rows. Asking here spares an idle instance a query.
    pub has_mail: bool,
}

impl Store {
    /// Acts on the nudges that are due. When there are none, that takes one read.
    pub fn keep_gate(&self) -> Result<Round> {
        let (again_in, has_mail) = self.call(Caller::Engine, Access::Read, |session| {
            let first = "SELECT due_at IS NOT NULL, due_at, {now}, (SELECT MIN(seq) FROM {inbox})
                         FROM (SELECT MIN(due_at) AS due_at FROM {nudges}) nudge";
            session.row(session.sql(first, []), |row| {
                Ok(((row.int(0)? != 0).then_some(row.time(1)?.since(row.time(2)?)), row.int(3)? != 0))
            })
        })?;
        let round = match again_in {
            Some(Duration::ZERO) => {
                self.call(Caller::Engine, Access::Write, |session| session.transaction(round))?
            }
            again_in => Round { again_in, ..Round::default() },
        };
        Ok(Round { has_mail, ..round })
    }

    /// Deletes some of the history that is older than `keep`, and says whether more is left.
    pub fn prune_history(&self, keep: Duration) -> Result<bool> {
        self.call(Caller::Engine, Access::Write, move |session| {
            let sql = session.sql(
                "SELECT id, seq, version FROM {jobs} {by_lane} WHERE state IN (?, ?) AND due_at < {now} - ? LIMIT ?",
                values![State::Finished, State::Cancelled, keep, PRUNED_PER_ROUND],
            );
            let old = session.rows(sql, |row| acquire::read_ticket(row, 0))?;
            session.transaction(|session| {
                let held = links::hold(session, &old, "state IN (8, 9)")?;
                links::end(session, &held.iter().collect::<Vec<_>>(), Ending::Discarded).map(|()| held.len() == PRUNED_PER_ROUND)
            })
        })
    }
}

fn round(session: &mut Session<'_>) -> QueryResult<Round> {
    let take_place = session.sql("SELECT id FROM {locks} WHERE id = 1 {skip_locked}", []);
    if session.optional_row(take_place, |_| Ok(()))?.is_none() {
        return Ok(Round { again_in: Some(HELD_RETRY), ..Round::default() });
    }
    let nudges = nudges::take_due(session)?;
    let (mut keys, mut joins) = (BTreeSet::new(), BTreeMap::<JobId, joins::News>::new());
    for nudge in &nudges {
        match nudge.kind {
            NudgeKind::Key => keys.extend(nudge.names()),
            _ => nudge.names().flat_map(str::parse).for_each(|id| joins.entry(id).or_default().add(nudge)),
        }
    }
    let mut later = Nudges::default();
    for key in turns::hand_over(session, &keys)?.contended {
        later.key(&key, Due::After(HELD_RETRY));
    }
    joins.into_iter().try_for_each(|(id, news)| joins::settle(session, id, news, &mut later))?;
    later.leave(session)?;
    Ok(Round { aftermath: session.aftermath, again_in: Some(Duration::ZERO), has_mail: false })
}
