//! Reads the results of jobs, and deletes those that have expired.

use std::collections::BTreeSet;

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::job::JobId;
use crate::model::{Ending, Flags, Ordinal, RecheckKind, State};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::rechecks::Rechecks;
use crate::store::rows::{jobs, results, steps};

/// Each may take a whole history with it.
const PRUNED_PER_ROUND: usize = 900;

impl Store {
    /// A job's result, or `None` if it has yet to end. It is an error if the job will never have one.
    pub fn result(&self, id: JobId) -> Result<Option<Ending>> {
        self.call(Caller::Client, Access::Read, move |conn| {
            // The job is read first. If it has ended by then, its result is there.
            let row = jobs::by_id(conn, id, Locking::None)?;
            let refusal = match row.map(|row| (row.flags.contains(Flags::KEEPS_RESULT), row.state)) {
                Some((false, _)) => format!("the job {id} was not enqueued to keep its result"),
                Some((true, State::Dead | State::Finished | State::Cancelled)) => {
                    format!("the result of the job {id} is older than fusee.results.keep")
                }
                Some((true, _)) => return Ok(Ok(None)),
                None => format!("there is no job {id}, and no result has been kept for it"),
            };
            Ok(results::of(conn, &[id])?
                .pop()
                .map(|(_, ending)| Some(ending))
                .ok_or(Error::NotFound(refusal)))
        })?
    }

    /// The results of those of these jobs that have one.
    pub fn results(&self, ids: Vec<JobId>) -> Result<Vec<(JobId, Ending)>> {
        self.call(Caller::Client, Access::Read, move |conn| results::of(conn, &ids))
    }
}

/// Deletes some expired results with their workflows' histories, and says whether more may be left.
pub(crate) fn prune(conn: &mut Conn<'_>) -> QueryResult<bool> {
    let expired = conn.reading(|conn| results::expired(conn, PRUNED_PER_ROUND))?;
    if expired.is_empty() {
        return Ok(false);
    }
    conn.transaction(|conn| {
        let now = conn.now()?;
        results::delete(conn, &expired, now)?;
        // A history stays as long as its job's row does. That row may be going now, so the resolver looks again.
        let (mut gone, mut later) =
            (BTreeSet::from_iter(results::lacking(conn, &expired)?), Rechecks::default());
        for row in jobs::by_ids(conn, &expired)? {
            gone.remove(&row.token.id);
            row.has_history().then(|| later.now(RecheckKind::Mail, row.token.id));
        }
        steps::delete_from(conn, &Vec::from_iter(gone), Ordinal::default())?;
        later.save(conn)
    })?;
    Ok(expired.len() == PRUNED_PER_ROUND)
}
