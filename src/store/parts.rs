//! Splits the jobs table into lanes, so that a look at it costs the same however many jobs there are.

use diesel::QueryResult;

use super::session::Session;
use super::sql::{Sql, list};
use super::{Lane, State, acquire};

/// With more lanes than this in a state, one pass over its rows is quicker than a query for each.
const MOST_LANES: usize = 300;

/// Some of the table's rows.
pub(super) enum Part {
    /// The index has these in the order of their due times.
    Lane(State, Lane),
    State(State),
    /// For conditions that bring an index of their own.
    Any(Vec<State>),
}

/// The parts that hold the rows in these states. It leaves out the lanes that are not wanted, where it can.
pub(super) fn of(
    session: &mut Session<'_>,
    states: &[State],
    is_wanted: impl Fn(&Lane) -> bool,
) -> QueryResult<Vec<Part>> {
    let mut parts = Vec::new();
    for &state in states {
        let mut lanes: Vec<Lane> = Vec::new();
        while lanes.len() <= MOST_LANES
            && let Some(lane) =
                acquire::last_lane(session, state, lanes.last().map(|lane| (lane, lane.priority)))?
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
        match self {
            Self::Lane(state, lane) => acquire::in_lane(select, "{by_lane}", *state, lane),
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
