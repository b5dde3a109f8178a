//! Finds the lanes that have free jobs, in portable SQL. PostgreSQL's `poll` function takes the same steps.

use std::collections::HashSet;
use std::sync::Arc;

use diesel::QueryResult;

use crate::error::Result;
use crate::model::{JobKind, Lane, LaneHeads, PollPage, PollRequest, Position, State};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::{lanes, read};
use crate::store::sql::{Row, values};
use crate::time::DbTime;

/// How many lanes each page of a poll steps through. All later pages have the last size, which any database gets through
/// well within the time limit of one call.
const PAGES: [usize; 3] = [16, 256, 4096];
/// Reading this many timers in due order costs about as much as one step from lane to lane.
const TIMERS_PER_LANE: usize = 16;

impl Store {
    /// Steps from lane to lane, so that its cost does not grow with any lane's length.
    ///
    /// Timers that are far off can fill any number of lanes, and it need not see those. So between pages it tries to read
    /// all timers up to the horizon in due order, with as much effort as the page took. The way that ends first counts.
    pub fn poll(&self, request: PollRequest) -> Result<LaneHeads> {
        let (request, mut from, mut found) = (Arc::new(request), None, None::<LaneHeads>);
        for page in 0.. {
            let (asked, most_lanes) = (request.clone(), PAGES[page.min(PAGES.len() - 1)]);
            let wanted = PollPage { from, most_lanes };
            let (LaneHeads { now, heads }, next) = self.call(Caller::Engine, Access::Read, move |conn| {
                conn.fast_path(|backend, conn| backend.poll(conn, &asked, &wanted))
                    .unwrap_or_else(|| step_through_lanes(conn, &asked, &wanted))
            })?;
            found.get_or_insert(LaneHeads { now, heads: Vec::new() }).heads.extend(heads);
            from = next;
            if from.is_none() {
                break;
            }
            if request.kind == JobKind::Timer && page < PAGES.len() {
                let asked = request.clone();
                let read = move |conn: &mut Conn<'_>| {
                    conn.reading(|conn| first_timers(conn, &asked, most_lanes * TIMERS_PER_LANE))
                };
                if let Some(heads) = self.call(Caller::Engine, Access::Read, read)? {
                    return Ok(heads);
                }
            }
        }
        Ok(found.expect("there is a first page"))
    }
}

impl PollRequest {
    /// The states that are left from this page on.
    pub fn states_from(&self, page: &PollPage) -> &'static [State] {
        &self.kind.states()[usize::from(page.from.as_ref().is_some_and(|lane| lane.has_tenants))..]
    }

    fn expired_by(&self, now: DbTime) -> DbTime {
        if self.take_expired { now } else { DbTime::default() }
    }
}

/// Goes backwards through the index, and returns the lane that the next page starts with, if any is left.
fn step_through_lanes(
    conn: &mut Conn<'_>,
    request: &PollRequest,
    page: &PollPage,
) -> QueryResult<(LaneHeads, Option<Lane>)> {
    let now = conn.now()?;
    let (mut heads, mut steps) = (Vec::new(), 0);
    let mut start = page.from.as_ref().map(|lane| (lane, lane.priority.into()));
    for &state in request.states_from(page) {
        let (mut next, mut found_in_type) = (lanes::last_lane(conn, state, start.take())?, 0);
        while let Some(lane) = next {
            let lane = Lane { has_tenants: state == State::TenantAsync, ..lane };
            if steps == page.most_lanes {
                return Ok((LaneHeads { now, heads }, Some(lane)));
            }
            steps += 1;
            let is_wanted = request.job_types.contains(&lane.job_type);
            if is_wanted && let Some(head) = head(conn, state, &lane, request.expired_by(now))? {
                found_in_type += usize::from(head.1.due_at <= now);
                heads.push(head);
            }
            let priority = if is_wanted && found_in_type < request.depth { lane.priority } else { i32::MIN };
            next = lanes::last_lane(conn, state, Some((&lane, i64::from(priority) - 1)))?;
            if next
                .as_ref()
                .is_some_and(|next| (&next.queue, &next.job_type) != (&lane.queue, &lane.job_type))
            {
                found_in_type = 0;
            }
        }
    }
    Ok((LaneHeads { now, heads }, None))
}

fn head(
    conn: &mut Conn<'_>,
    state: State,
    lane: &Lane,
    expired_by: DbTime,
) -> QueryResult<Option<(Lane, Position)>> {
    let select = conn.sql(
        "SELECT due_at, seq, (SELECT 1 + is_stopped FROM {ports} WHERE queue = ?)",
        values![lane.queue.as_str()],
    );
    let sql = lanes::in_lane(select, "{by_lane}", state, lane)
        .push(" AND locked_until <= ? ORDER BY due_at, seq LIMIT 1", values![expired_by]);
    Ok(conn.optional_row(sql, |row| read_head(row, lane.clone(), 2))?.flatten())
}

/// The heads among the first timers in due order, unless those end before the horizon.
fn first_timers(conn: &mut Conn<'_>, request: &PollRequest, most: usize) -> QueryResult<Option<LaneHeads>> {
    let now = conn.now()?;
    let select = "SELECT due_at, seq, queue, job_type, priority,
            (SELECT 1 + p.is_stopped FROM {ports} p WHERE p.queue = j.queue), locked_until
        FROM {jobs} j {by_due} WHERE state = {State::Timer} ORDER BY due_at LIMIT ?";
    let timers = conn.rows(conn.sql(select, values![most]), |row| {
        let is_free = row.time(6)? <= request.expired_by(now);
        Ok((row.time(0)?, read_head(row, read::lane(row, 2)?, 5)?.filter(|_| is_free)))
    })?;
    if timers.get(most - 1).is_some_and(|&(last_due, _)| last_due <= now + request.horizon) {
        return Ok(None);
    }
    let mut heads: Vec<_> = timers.into_iter().filter_map(|(_, head)| head).collect();
    heads.sort_by_key(|&(_, position)| position);
    let mut seen = HashSet::new();
    heads.retain(|(lane, _)| request.job_types.contains(&lane.job_type) && seen.insert(lane.clone()));
    Ok(Some(LaneHeads { now, heads }))
}

/// The port's column is 0 without a port, 1 with one, and 2 if that is stopped, when the lane is left out.
pub(crate) fn read_head(
    row: &dyn Row,
    lane: Lane,
    port_column: usize,
) -> QueryResult<Option<(Lane, Position)>> {
    let port = row.int(port_column)?;
    Ok((port < 2).then_some((Lane { has_port: port > 0, ..lane }, read::position(row)?)))
}
