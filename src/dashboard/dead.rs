//! The page about dead letters. Grouping many of them takes too long for a page, so that is done in the background.

use std::sync::Arc;
use std::time::Instant;

use askama::Template;
use axum::response::Response;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::visit::{Visit, cut_to, render};
use crate::{Count, DeadLetterGroup, JobFilter, JobState, Result};

const MOST_GROUPS: u32 = 200;
/// Fewer dead letters than this are grouped while the page waits.
const FEW: u32 = 10_000;
/// An open page keeps the database busy with grouping for about a twentieth of the time at most.
const REST_PER_WORK: u32 = 20;

/// The last grouping that was made in the background.
#[derive(Default)]
pub(super) struct Grouping {
    /// With the time at which it began.
    latest: Option<(DateTime<Utc>, Result<Vec<DeadLetterGroup>>)>,
    is_running: bool,
    rests_until: Option<Instant>,
}

#[derive(Template)]
#[template(path = "dead.html")]
struct Dead<'a> {
    visit: &'a Visit,
    groups: Vec<DeadLetterGroup>,
    has_more: bool,
    freshness: Freshness,
}

enum Freshness {
    Current,
    AsOf(DateTime<Utc>),
    Pending,
}

pub(super) fn list(visit: &Visit) -> Result<Response> {
    let (mut jobs, dead) =
        (visit.client().jobs(), JobFilter { state: Some(JobState::Dead), ..JobFilter::default() });
    let (freshness, mut groups) = match jobs.count(&dead, FEW)? {
        Count::Exactly(_) => (Freshness::Current, jobs.largest_dead_letter_groups(MOST_GROUPS + 1)?),
        _ => match latest_grouping(visit, &visit.dashboard.grouping) {
            Some((time, groups)) => (Freshness::AsOf(time), groups?),
            None => (Freshness::Pending, Vec::new()),
        },
    };
    render(Dead { visit, has_more: cut_to(&mut groups, MOST_GROUPS), groups, freshness })
}

/// It also starts the next grouping, once the rest is over.
fn latest_grouping(
    visit: &Visit,
    shared: &Arc<Mutex<Grouping>>,
) -> Option<(DateTime<Utc>, Result<Vec<DeadLetterGroup>>)> {
    let (mut grouping, began) = (shared.lock(), Instant::now());
    if !grouping.is_running && grouping.rests_until.is_none_or(|until| until <= began) {
        grouping.is_running = true;
        let (shared, client, time) = (shared.clone(), visit.client().clone(), visit.now);
        tokio::task::spawn_blocking(move || {
            let groups = client.jobs().largest_dead_letter_groups(MOST_GROUPS + 1);
            let rests_until = groups.is_ok().then(|| Instant::now() + began.elapsed() * REST_PER_WORK);
            *shared.lock() = Grouping { latest: Some((time, groups)), is_running: false, rests_until };
        });
    }
    grouping.latest.clone()
}

impl Grouping {
    /// Has the next view of the page start a new grouping.
    pub fn outdate(&mut self) {
        self.rests_until = None;
    }
}

impl Dead<'_> {
    /// The field, with its value, by which a list or an action selects a group's cause.
    fn selector(&self, group: &DeadLetterGroup) -> (&'static str, String) {
        match self.visit.hides_errors() || group.cause.is_empty() {
            true => ("group", self.visit.token_of(&group.cause)),
            false => ("cause", group.cause.clone()),
        }
    }
}
