//! Splits the jobs table into lanes, so that a look at it costs the same however many jobs there are.

use diesel::QueryResult;

use crate::job::TenantName;
use crate::model::{Lane, State};
use crate::store::conn::Conn;
use crate::store::rows::read;
use crate::store::sql::{Sql, list, values};

/// With more lanes than this in a state, one pass over its rows is quicker than a query for each.
const MOST_LANES: usize = 300;

/// Some of the table's rows.
pub(crate) enum Part {
    /// The index has these in the order of their due times.
    Lane(State, Lane),
    State(State),
    /// All rows in these states, for a search that has another index to use, such as the id's.
    Any(Vec<State>),
}

/// The parts that hold the rows in these states. It leaves out the lanes that are not wanted, where it can.
pub(crate) fn parts(
    conn: &mut Conn<'_>,
    states: &[State],
    is_wanted: impl Fn(&Lane) -> bool,
) -> QueryResult<Vec<Part>> {
    let mut parts = Vec::new();
    for &state in states {
        let mut lanes: Vec<Lane> = Vec::new();
        while lanes.len() <= MOST_LANES
            && let Some(lane) =
                last_lane(conn, state, lanes.last().map(|lane| (lane, i64::from(lane.priority) - 1)))?
        {
            lanes.push(lane);
        }
        match lanes.len() > MOST_LANES {
            true => parts.push(Part::State(state)),
            false => parts.extend(lanes.into_iter().filter(&is_wanted).map(|lane| Part::Lane(state, lane))),
        }
    }
    Ok(parts)
}

impl Part {
    /// Appends the table and a condition, which further ones may follow.
    pub fn narrow<'a>(&'a self, select: Sql<'a>) -> Sql<'a> {
        self.through(select, "{by_lane}")
    }

    /// As [`Part::narrow`], to one tenant's rows if there is one.
    pub fn narrow_to<'a>(&'a self, select: Sql<'a>, tenant: Option<&'a TenantName>) -> Sql<'a> {
        match tenant {
            Some(tenant) => {
                self.through(select, "{by_tenant}").push(" AND tenant = ?", values![tenant.as_str()])
            }
            None => self.narrow(select),
        }
    }

    fn through<'a>(&'a self, select: Sql<'a>, index: &str) -> Sql<'a> {
        match self {
            Self::Lane(state, lane) => in_lane(select, index, *state, lane),
            Self::State(state) => select.push(" FROM {jobs} WHERE state = ?", [(*state).into()]),
            Self::Any(states) => {
                let states = list(states.iter().map(|&state| state as i64));
                select.push(&format!(" FROM {{jobs}} WHERE state + 0 IN ({states})"), [])
            }
        }
    }

    pub fn state(&self) -> Option<State> {
        match self {
            Self::Lane(state, _) | Self::State(state) => Some(*state),
            Self::Any(_) => None,
        }
    }
}

/// The last lane, or the last one at or before a priority of a lane's queue and type.
pub(crate) fn last_lane(
    conn: &mut Conn<'_>,
    state: State,
    up_to: Option<(&Lane, i64)>,
) -> QueryResult<Option<Lane>> {
    let mut sql =
        conn.sql("SELECT queue, job_type, priority FROM {jobs} {by_lane} WHERE state = ?", values![state]);
    if let Some((Lane { queue, job_type, .. }, priority)) = up_to {
        sql =
            conn.backend.push_lanes_up_to(sql.push(" AND ", []), queue.as_str(), job_type.as_str(), priority);
    }
    let sql = sql.push(" ORDER BY {last_lane_first} LIMIT 1", []);
    conn.optional_row(sql, |row| read::lane(row, 0))
}

pub(crate) fn in_lane<'a>(select: Sql<'a>, index: &str, state: State, lane: &'a Lane) -> Sql<'a> {
    let sql = select
        .push(" FROM {jobs} ", [])
        .push(index, [])
        .push(" WHERE state = ? AND priority = ? AND ", values![state, lane.priority]);
    sql.syntax.push_lane(sql, lane.queue.as_str(), lane.job_type.as_str())
}
