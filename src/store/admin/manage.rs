//! Applies actions to stored jobs, each decided on its locked row.

use std::collections::HashSet;

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::job::JobId;
use crate::model::{Action, Event, JobFilter, JobRow, JobState, LockToken, Refusal};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::Access;
use crate::store::rows::jobs;
use crate::store::rows::jobs::Locking;
use crate::store::rows::search::Search;
use crate::store::rules::apply;

/// How many jobs of a filter are changed in one step.
const BATCH: usize = 900;

impl Store {
    /// Applies an action to the jobs of a filter, except one. It returns how many it changed, and why it left one alone.
    pub fn apply(
        &self,
        via: &mut Via<'_>,
        filter: &JobFilter,
        action: Action,
        except: Option<JobId>,
    ) -> Result<(u64, Option<Error>)> {
        let (mut changed, mut refusal, mut after) = (0, None, None);
        // A job whose due time moves later, by the action or by failing again, shows on a later page too. This set
        // keeps it from being changed twice.
        let mut moved = HashSet::new();
        loop {
            let look = |via: &mut Via<'_>| {
                let search = Search { filter: filter.clone(), tasks: None, after, limit: BATCH };
                self.read(via, move |conn| search.run(conn))
            };
            let mut found = look(via)?;
            // MySQL's snapshot may be too old to show a job, and a locking search would hold up every enqueue.
            if self.backend.locks_gaps() && matches!(via, Via::Caller(_)) {
                found.extend(look(&mut Via::Engine)?);
                found.sort_by(|a, b| filter.compare(a.0, b.0));
                found.dedup_by_key(|(_, token)| token.id);
                found.truncate(BATCH);
            }
            let is_last = found.len() < BATCH;
            after = found.last().map(|(bookmark, _)| *bookmark);
            let is_new = |token: &LockToken| {
                Some(token.id) != except
                    && (matches!(action, Action::Cancel | Action::Delete) || moved.insert(token.id))
            };
            let tokens: Vec<_> = found.into_iter().map(|(_, token)| token).filter(is_new).collect();
            if !tokens.is_empty() {
                let state = filter.state;
                let results = self.run(via, Access::Write, move |conn| act(conn, &tokens, state, action))?;
                changed += results.iter().filter(|(_, result)| result.is_ok()).count() as u64;
                refusal = refusal.or(results.into_iter().find_map(|(_, result)| result.err()));
            }
            if is_last {
                return Ok((changed, refusal));
            }
        }
    }

    /// Applies an action to these jobs, and returns a result for each that it finds.
    pub fn apply_each(
        &self,
        via: &mut Via<'_>,
        ids: &[JobId],
        wanted: Option<JobState>,
        action: Action,
    ) -> Result<Vec<(JobId, Result<()>)>> {
        let mut results = Vec::new();
        for ids in ids.chunks(BATCH).map(Vec::from) {
            results.extend(self.run(via, Access::Write, move |conn| {
                let tokens: Vec<_> = jobs::by_ids(conn, &ids)?.iter().map(|row| row.token).collect();
                act(conn, &tokens, wanted, action)
            })?);
        }
        Ok(results)
    }
}

/// One result for each row that still exists. One that has left the wanted state is refused.
fn act(
    conn: &mut Conn<'_>,
    tokens: &[LockToken],
    wanted: Option<JobState>,
    action: Action,
) -> QueryResult<Vec<(JobId, Result<()>)>> {
    let is_wanted = |row: &JobRow| wanted.is_none_or(|wanted| wanted == row.visible_state());
    let (rows, moved_on): (Vec<_>, Vec<_>) =
        jobs::by_tokens(conn, tokens, Locking::Wait)?.into_iter().partition(is_wanted);
    let refusals = apply::events(conn, rows.iter().map(|row| (row, Event::Action(action))))?;
    let result = |(row, refusal): (&JobRow, Option<Refusal>)| {
        (row.token.id, refusal.map_or(Ok(()), |it| Err(it.into_error(row.token.id))))
    };
    let moved_on = moved_on.iter().map(|row| (row, Some(Refusal::WrongState(row.visible_state()))));
    Ok(rows.iter().zip(refusals).chain(moved_on).map(result).collect())
}
