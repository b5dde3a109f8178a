//! Acts on rechecks: hands free exclusive keys to their next jobs, starts or fails joins, and wakes workflows. It also
//! moves the timers of tenants and keys into line.
//!
//! One instance at a time runs it. It reads a key's state after it has seen the recheck, so no hand-over is missed. It
//! never waits for a job's row.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::JobId;
use crate::model::{RecheckKind, WakeHints};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::locks::Lock;
use crate::store::rows::rechecks::{FIRST_DUE, HELD_RETRY, Rechecks};
use crate::store::rows::{locks, rechecks};
use crate::store::rules::{exclusive, joins, promotion, workflows};

/// What one round did.
#[derive(Default)]
pub(crate) struct Resolved {
    pub wake_hints: WakeHints,
    /// `None` if no recheck is left.
    pub again_in: Option<Duration>,
    /// Whether the inbox has rows. Asking here spares an idle instance a query.
    pub inbox_has_rows: bool,
}

impl Store {
    /// Acts on the rechecks that are due. When there are none, that takes one read.
    pub fn resolve(&self) -> Result<Resolved> {
        let (again_in, inbox_has_rows) = self.call(Caller::Engine, Access::Read, |conn| {
            let first =
                "SELECT due_at IS NOT NULL, due_at, {now}, (SELECT MIN(seq) FROM {inbox}) FROM (SELECT ";
            conn.row(conn.sql(first, []).push(FIRST_DUE, []).push(" AS due_at) recheck", []), |row| {
                Ok(((row.int(0)? != 0).then_some(row.time(1)?.since(row.time(2)?)), row.int(3)? != 0))
            })
        })?;
        let round = match again_in {
            Some(Duration::ZERO) => {
                self.call(Caller::Engine, Access::Write, |conn| conn.transaction(round))?
            }
            again_in => Resolved { again_in, ..Resolved::default() },
        };
        Ok(Resolved { inbox_has_rows, ..round })
    }
}

fn round(conn: &mut Conn<'_>) -> QueryResult<Resolved> {
    // Timers are moved first, so that the rechecks which they leave are acted on in the same round.
    let (has_promoted, due) = match locks::try_hold(conn, Lock::Resolver)? {
        true => (promotion::promote_due(conn)?, rechecks::take_due(conn)?),
        false => (false, Vec::new()),
    };
    // Another instance is the resolver at present, or a caller's transaction holds the rows that are due.
    if due.is_empty() && !has_promoted {
        return Ok(Resolved { again_in: Some(HELD_RETRY), ..Resolved::default() });
    }
    let (mut keys, mut news) = (BTreeSet::new(), BTreeMap::<JobId, joins::News>::new());
    let (mut with_mail, mut abandoned) = (BTreeSet::new(), BTreeSet::new());
    for recheck in &due {
        let ids = recheck.names().flat_map(str::parse::<JobId>);
        match recheck.kind {
            RecheckKind::Key => keys.extend(recheck.names()),
            RecheckKind::Mail => with_mail.extend(ids),
            RecheckKind::Abandoned => abandoned.extend(ids),
            _ => ids.for_each(|id| news.entry(id).or_default().add(recheck)),
        }
    }
    let mut later = Rechecks::default();
    for key in exclusive::grant_next(conn, &keys)?.contended {
        later.add(RecheckKind::Key, key, HELD_RETRY, None);
    }
    news.into_iter().try_for_each(|(id, news)| joins::settle(conn, id, news, &mut later))?;
    workflows::cancel_children(conn, &abandoned, &mut later)?;
    workflows::deliver_mail(conn, &with_mail, &mut later)?;
    later.save(conn)?;
    Ok(Resolved { wake_hints: conn.wake_hints, again_in: Some(Duration::ZERO), inbox_has_rows: false })
}
