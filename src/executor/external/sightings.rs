//! Records which workers are fetching, for operators to see. It has a thread of its own, so that no fetch waits for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::{Shared, TopicId};
use crate::executor::services::{Next, Service};

/// A worker's record is written at most this often, however often it fetches.
pub(super) const INTERVAL: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(500);

/// A worker's name, and what it asks for.
pub(super) type Sighting = (String, Vec<TopicId>);

pub(super) struct Sightings {
    shared: Arc<Shared>,
    inbox: Receiver<Sighting>,
    recorded_at: BTreeMap<String, Instant>,
}

impl Sightings {
    pub fn new(shared: Arc<Shared>, inbox: Receiver<Sighting>) -> Self {
        Self { shared, inbox, recorded_at: BTreeMap::new() }
    }
}

impl Service for Sightings {
    fn step(&mut self) -> Next {
        self.recorded_at.retain(|_, at| at.elapsed() < INTERVAL);
        // All instances write in the order of the names, so that two cannot deadlock.
        let news: BTreeMap<_, _> =
            self.inbox.try_iter().filter(|(name, _)| !self.recorded_at.contains_key(name)).collect();
        if !news.is_empty() {
            let (state, now) = (&self.shared.state, Instant::now());
            let type_of = |topic: &TopicId| state.handlers[topic.0].job_type.clone();
            let workers =
                news.iter().map(|(name, topics)| (name.clone(), topics.iter().map(type_of).collect()));
            match state.store.saw_workers(workers.collect()) {
                Ok(()) => self.recorded_at.extend(news.into_keys().map(|name| (name, now))),
                Err(error) => log::debug!("the workers were not recorded: {error}"),
            }
        }
        Next::After(PAUSE)
    }
}
