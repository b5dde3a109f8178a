//! Finds and counts the jobs that meet some conditions, a page at a time.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::{Bookmark, JobFilter, JobState, Lane, LockToken, Position, State, TASK_PRIORITY};
use crate::store::conn::Conn;
use crate::store::rows::lanes::Part;
use crate::store::rows::{instances, lanes, read};
use crate::store::sql::{IDS_PER_STATEMENT, Row, Sql, Value, values};
use crate::time::DbTime;

/// Claims take a lane from its front. So running jobs are looked for this far in, and as far again as the living
/// instances can hold.
const FRONT: usize = 5000;
/// Below this many matches, a list by id is made by reading them all.
const FEW: usize = 2000;

#[derive(Clone, Default)]
pub(crate) struct Search {
    pub filter: JobFilter,
    /// Only the timer service's rows: its tasks, or its other timers.
    pub tasks: Option<bool>,
    pub after: Option<Bookmark>,
    pub limit: usize,
}

/// A search with what it has learnt about the table.
struct Plan<'a> {
    search: &'a Search,
    now: DbTime,
    parts: Vec<Part>,
    /// How many rows of a lane to look at.
    reach: Option<usize>,
    is_by_id: bool,
    /// The name under which the filter's join has its members' keys.
    join_name: Option<String>,
    error_pattern: Option<String>,
}

impl Search {
    /// The timer or task with this id.
    pub fn series(id: JobId, is_task: bool) -> Self {
        Self { filter: JobFilter::id(id), tasks: Some(is_task), after: None, limit: 1 }
    }

    pub(crate) fn run(&self, conn: &mut Conn<'_>) -> QueryResult<Vec<(Bookmark, LockToken)>> {
        if self.filter.state.is_some() || self.tasks.is_some() {
            return self.plan(conn, false)?.find(conn);
        }
        // A list without a state goes by id. A walk through all ids is slow to fill a page if few jobs match, so those
        // few are read through their lanes, and sorted here. That takes several statements, and so needs a snapshot.
        if conn.has_snapshot {
            let mut all = Self { after: None, limit: FEW, ..self.clone() }.plan(conn, false)?.find(conn)?;
            if all.len() < FEW {
                all.retain(|(bookmark, _)| self.after.is_none_or(|after| bookmark.id > after.id));
                all.sort_by_key(|(bookmark, _)| bookmark.id);
                all.truncate(self.limit);
                return Ok(all);
            }
        }
        self.plan(conn, true)?.find(conn)
    }

    /// Counts up to the limit.
    pub(crate) fn count(&self, conn: &mut Conn<'_>) -> QueryResult<usize> {
        let plan = self.plan(conn, false)?;
        plan.parts.iter().try_fold(0, |counted, part| {
            let select = conn.sql("SELECT COUNT(*) FROM (SELECT seq", []);
            let sql = plan.narrow(select, part, self.limit - counted).push(") found", []);
            Ok(counted + conn.row(sql, |row| row.int(0))? as usize)
        })
    }

    /// Reads more columns of what the search finds, in its order. They follow the id. It makes up for rows that have
    /// gone meanwhile or that `read` turns down, so that only the last page is short.
    pub(crate) fn load<'s, T>(
        &self,
        conn: &mut Conn<'s>,
        columns: impl Fn(Sql<'s>) -> Sql<'s>,
        read: impl Fn(&dyn Row, Bookmark) -> QueryResult<Option<T>>,
    ) -> QueryResult<Vec<T>> {
        let (mut loaded, mut rest) = (Vec::new(), self.clone());
        while loaded.len() < self.limit {
            rest.limit = (self.limit - loaded.len()).min(IDS_PER_STATEMENT);
            let (bookmarks, tokens): (Vec<_>, Vec<_>) = rest.run(conn)?.into_iter().unzip();
            let Some(&last) = bookmarks.last() else { break };
            let select = columns(conn.sql("SELECT id, ", [])).push(" FROM {jobs} {by_key} WHERE ", []);
            let mut rows = conn.rows(conn.backend.push_keys(select, &tokens), |row| {
                let id = JobId(row.id(0)?);
                let place = tokens.iter().position(|token| token.id == id).unwrap_or_default();
                Ok((place, read(row, bookmarks[place])?))
            })?;
            rows.sort_by_key(|(place, _)| *place);
            loaded.extend(rows.into_iter().filter_map(|(_, value)| value));
            if tokens.len() < rest.limit {
                break;
            }
            rest.after = Some(last);
        }
        Ok(loaded)
    }

    fn plan(&self, conn: &mut Conn<'_>, is_by_id: bool) -> QueryResult<Plan<'_>> {
        let JobFilter { id, state, job_type, queue, business_key, member_of, error_text, .. } = &self.filter;
        let states = match (self.tasks, state) {
            (Some(_), _) => vec![State::Suspended, State::Service, State::Spent],
            (None, Some(state)) => state.stored_as().into(),
            (None, None) => [&State::UNFINISHED[..], &State::ENDED].concat(),
        };
        let is_wanted = |lane: &Lane| {
            job_type.as_ref().is_none_or(|wanted| *wanted == lane.job_type)
                && queue.as_ref().is_none_or(|wanted| *wanted == lane.queue)
                && self.tasks.is_none_or(|tasks| {
                    lane.queue.scheduler().is_some() && lane.priority == lane_priority(tasks)
                })
        };
        let parts = match is_by_id || id.is_some() || business_key.is_some() || member_of.is_some() {
            true => vec![Part::Any(states)],
            false => lanes::parts(conn, &states, is_wanted)?,
        };
        let reach = match state {
            Some(JobState::Running) => Some(
                FRONT
                    + instances::living(conn)?
                        .iter()
                        .map(|instance| instance.load.most_held())
                        .sum::<usize>(),
            ),
            _ => None,
        };
        let (join_name, error_pattern) =
            (member_of.map(|id| id.to_string()), error_text.as_deref().map(pattern));
        Ok(Plan { search: self, now: conn.now()?, parts, reach, is_by_id, join_name, error_pattern })
    }
}

/// The `LIKE` pattern for an entry of the error log whose message has this text. The message follows the entry's time,
/// which ends in `Z`. A search for 503 would otherwise find the errors of every 503rd millisecond.
fn pattern(text: &str) -> String {
    format!("%Z %{}%", text.replace('!', "!!").replace('%', "!%").replace('_', "!_"))
}

/// The priority of the timer service's tasks, or of its other timers.
pub(crate) fn lane_priority(is_task: bool) -> i32 {
    if is_task { TASK_PRIORITY } else { 0 }
}

impl Plan<'_> {
    fn find(&self, conn: &mut Conn<'_>) -> QueryResult<Vec<(Bookmark, LockToken)>> {
        let (Search { filter, tasks, limit, .. }, mut found) = (self.search, Vec::new());
        let read_one = |row: &dyn Row| {
            let token = read::token(row, 2)?;
            Ok((Bookmark { position: read::position(row)?, id: token.id }, token))
        };
        for part in &self.parts {
            let select = conn.sql("SELECT due_at, seq, id, seq AS same_seq, lock_version", []);
            found.extend(conn.rows(self.narrow(select, part, *limit), read_one)?);
            found.sort_by(|a, b| if tasks.is_some() { a.0.cmp(&b.0) } else { filter.compare(a.0, b.0) });
            found.truncate(*limit);
        }
        Ok(found)
    }

    /// Appends the table, the conditions, the order and the limit.
    fn narrow<'a>(&'a self, select: Sql<'a>, part: &'a Part, limit: usize) -> Sql<'a> {
        let filter = &self.search.filter;
        let order = match () {
            () if self.is_by_id => " ORDER BY id LIMIT ?",
            () if filter.is_latest_first() => " ORDER BY due_at DESC, seq DESC LIMIT ?",
            () => " ORDER BY due_at, seq LIMIT ?",
        };
        let mut sql = match self.reach.filter(|_| matches!(part, Part::Lane(..))) {
            Some(reach) => {
                let front =
                    select.push(" FROM (SELECT due_at, seq, id, lock_version, state, locked_until", []);
                self.conditions(front, part).push(order, values![reach]).push(") front WHERE TRUE", [])
            }
            None => self.conditions(select, part),
        };
        if let Some(state) = filter.state {
            sql =
                read::push_visible_state(sql.push(" AND ", []), self.now).push(" = ?", values![state as i64]);
        }
        sql.push_varying(order, values![limit])
    }

    fn conditions<'a>(&'a self, select: Sql<'a>, part: &'a Part) -> Sql<'a> {
        let Search { filter, tasks, after, .. } = self.search;
        let time = |time| Value::from(DbTime::at_or_after(time));
        let when = |applies: bool| applies.then_some(Value::from(self.now));
        let goes_by_time = matches!(part.state(), Some(state) if !state.is_async());
        let is_waiting_in = |state| filter.state == Some(JobState::Waiting) && part.state() == Some(state);
        let is_parked = is_waiting_in(State::Timer) || is_waiting_in(State::TenantTimer);
        let conditions = [
            (" AND id = ?", filter.id.map(Value::from)),
            (" AND job_type = ?", filter.job_type.as_ref().map(|name| name.as_str().into())),
            (" AND queue = ?", filter.queue.as_ref().map(|name| name.as_str().into())),
            (
                " AND id IN (SELECT job_id FROM {keys} WHERE kind = {KeyKind::Business} AND name = ?)",
                filter.business_key.as_ref().map(|key| key.as_str().into()),
            ),
            (" AND cause = ?", filter.cause.as_deref().map(Value::from)),
            (
                " AND id IN (SELECT job_id FROM {keys} WHERE kind = {KeyKind::Member} AND name = ?)",
                self.join_name.as_deref().map(Value::from),
            ),
            (
                " AND LOWER({latest_error}) LIKE LOWER(?) ESCAPE '!'",
                self.error_pattern.as_deref().map(Value::from),
            ),
            (" AND id < ?", filter.enqueued_before.map(|time| JobId::first_at(time).into())),
            (" AND due_at >= ?", filter.due_from.map(time)),
            (" AND due_at < ?", filter.due_before.map(time)),
            (" AND series IS NOT NULL AND priority = ?", tasks.map(|tasks| lane_priority(tasks).into())),
            // The state implies these, and the index can use them.
            (" AND due_at > ? AND due_at < {NEVER}", when(filter.state == Some(JobState::Scheduled))),
            (" AND due_at <= ?", when(goes_by_time && filter.state == Some(JobState::Ready))),
            (" AND (due_at <= ? OR due_at = {NEVER})", when(is_waiting_in(State::KeyTimer))),
            (" AND due_at = ?", is_parked.then_some(DbTime::NEVER.into())),
        ];
        let set = conditions.into_iter().filter_map(|(condition, value)| Some((condition, value?)));
        let sql = set.fold(part.narrow_to(select, filter.tenant.as_ref()), |sql, (condition, value)| {
            sql.push(condition, [value])
        });
        let Some(Bookmark { position: Position { due_at, seq }, id }) = *after else { return sql };
        if self.is_by_id {
            return sql.push(" AND id > ?", values![id]);
        }
        let beyond = if filter.is_latest_first() { '<' } else { '>' };
        sql.push(
            &format!(" AND due_at {beyond}= ? AND (due_at {beyond} ? OR seq {beyond} ?)"),
            values![due_at, due_at, seq],
        )
    }
}
