//! What a running workflow reads, and the signals that others send it.

use std::collections::HashMap;
use std::sync::Arc;

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::job::{Address, JobId, ValidSignal};
use crate::model::{Entry, JobRow, JobState, MOST_UNREAD_SIGNALS, Mail, Ordinal, RecheckKind, State};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::messages::Outgoing;
use crate::store::rows::rechecks::Rechecks;
use crate::store::rows::{jobs, messages, steps};
use crate::store::rules::unique;
use crate::time::DbTime;

const FEW_NAMES: usize = 3;

impl Store {
    /// A workflow's entries after a place, in order.
    pub fn history(&self, job: JobId, after: Ordinal) -> Result<Vec<Entry>> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let sql = steps::select(conn, "body", job, after).push(" ORDER BY ordinal", []);
            conn.rows(sql, |row| Ok(steps::read(row)?.0))
        })
    }

    pub fn has_entry(&self, job: JobId, ordinal: Ordinal) -> Result<bool> {
        self.call(Caller::Client, Access::Read, move |conn| steps::exists(conn, job, ordinal))
    }

    /// The database's clock, and then a workflow's first messages of these names. In that order, a wait that has timed
    /// out by the clock has seen every signal that was committed in time.
    pub fn mail(&self, job: JobId, names: Vec<Arc<str>>) -> Result<(DbTime, HashMap<Arc<str>, Mail>)> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let now = conn.now()?;
            // With many names, one query finds those that need one of their own.
            let unread = (names.len() > FEW_NAMES).then(|| messages::signal_names(conn, job)).transpose()?;
            let mail = names.iter().map(|name| match &unread {
                Some(unread) if !name.is_empty() && !unread.contains(&**name) => {
                    Ok((name.clone(), Mail::default()))
                }
                _ => Ok((name.clone(), messages::first(conn, job, name)?)),
            });
            Ok((now, mail.collect::<QueryResult<_>>()?))
        })
    }

    /// Stores a signal, and says whether it was the first with its key.
    pub fn signal(&self, via: &mut Via<'_>, to: Address, signal: ValidSignal) -> Result<bool> {
        // MySQL's snapshot may be too old to show the workflow, and nobody else sees what the caller has just enqueued.
        let known = match self.backend.locks_gaps() && matches!(via, Via::Caller(_)) {
            true => self.run(&mut Via::Engine, Access::Read, {
                let to = to.clone();
                move |conn| find(conn, &to)
            })?,
            false => None,
        };
        self.run(via, Access::Write, move |conn| {
            let row = known.clone().map_or_else(|| find(conn, &to), |row| Ok(Some(row)))?;
            match recipient(row, &to) {
                Ok(id) => send(conn, id, &signal),
                Err(refusal) => Ok(Err(refusal)),
            }
        })?
    }
}

fn find(conn: &mut Conn<'_>, address: &Address) -> QueryResult<Option<JobRow>> {
    let id = match address {
        Address::Id(id) => Some(*id),
        Address::UniqueKey(key) => unique::holder(conn, key.as_str())?,
    };
    id.map_or(Ok(None), |id| jobs::by_id(conn, id, Locking::None))
}

fn recipient(row: Option<JobRow>, address: &Address) -> Result<JobId> {
    let row = row.filter(|row| row.series.is_none()).ok_or_else(|| {
        Error::NotFound(match address {
            Address::Id(id) => format!("there is no workflow {id}; it may have ended"),
            Address::UniqueKey(key) => format!("no workflow has the unique key {key}; it may have ended"),
        })
    })?;
    match (row.token.id, row.visible_state()) {
        (id, state) if state.has_ended() => Err(Error::WrongState { id, state }),
        (id, _) if row.is_cancelled() => Err(Error::WrongState { id, state: JobState::Cancelled }),
        (id, _) => Ok(id),
    }
}

fn send(conn: &mut Conn<'_>, to: JobId, signal: &ValidSignal) -> QueryResult<Result<bool>> {
    if messages::unread_signals(conn, to, MOST_UNREAD_SIGNALS)? == MOST_UNREAD_SIGNALS {
        let refusal =
            format!("the workflow {to} has {MOST_UNREAD_SIGNALS} unread signals, which is the limit");
        return Ok(Err(Error::Conflict(refusal)));
    }
    let is_first = signal.key.as_ref().map_or(Ok(true), |key| messages::take_key(conn, to, key.as_str()))?;
    let message =
        Outgoing { to, name: &signal.name, child: JobId::NONE, ending: (State::Finished, &signal.payload) };
    messages::insert(conn, is_first.then_some(message).into_iter())?;
    // A repeat leaves a recheck too. If the workflow ends meanwhile, its key is locked here and must be deleted later.
    let mut later = Rechecks::default();
    later.now(RecheckKind::Mail, to);
    later.save(conn).map(|()| Ok(is_first))
}
