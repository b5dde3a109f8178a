//! Holds the fetches that wait for a job, and answers each as soon as it has one. The oldest goes first.
//!
//! A waiting fetch is only an entry in a list. While there is none, the database is not polled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use tokio::sync::oneshot;

use super::tasks::Delivery;
use super::topics::Topics;
use super::{Fetch, Refusal, Shared, sightings};
use crate::error::Result;
use crate::executor::services::{Next, Service};
use crate::executor::signal::Latch;
use crate::executor::state::ServiceHealth;
use crate::time::LONGEST_DELAY;

/// A fetch that is not full after this many claims is answered with what it has, so that it holds up no other for long.
const CLAIMS_PER_TURN: usize = 16;

pub(super) struct Waiter {
    fetch: Fetch,
    arrived_at: Instant,
    /// When the worker was last reported as fetching.
    sighted_at: Option<Instant>,
    answer: oneshot::Sender<Result<Delivery, Refusal>>,
}

impl Waiter {
    pub fn new(fetch: Fetch, answer: oneshot::Sender<Result<Delivery, Refusal>>) -> Self {
        Self { fetch, arrived_at: Instant::now(), sighted_at: None, answer }
    }

    fn report_sighting(&mut self, shared: &Shared) {
        if self.sighted_at.is_none_or(|at| at.elapsed() >= sightings::INTERVAL) {
            self.sighted_at = Some(Instant::now());
            let topics = self.fetch.topics.iter().map(|&(topic, _)| topic).collect();
            _ = shared.sightings.try_send((self.fetch.worker_name.clone(), topics));
        }
    }

    fn deadline(&self) -> Instant {
        self.arrived_at + self.fetch.wait
    }
}

pub(super) struct Fetching {
    shared: Arc<Shared>,
    arrivals: Receiver<Waiter>,
    waiters: Vec<Waiter>,
    topics: Topics,
    /// When the last poll that succeeded began.
    polled_at: Option<Instant>,
    health: ServiceHealth,
}

impl Service for Fetching {
    fn step(&mut self) -> Next {
        let known = self.waiters.len();
        self.waiters.extend(self.arrivals.try_iter());
        if self.shared.state.stopping.is_open() {
            return Next::Never;
        }
        if self.shared.signal.take_news() | (self.waiters.len() > known) {
            self.topics.schedule.heard_news();
        }
        self.waiters.retain(|waiter| !waiter.answer.is_closed());
        self.waiters.iter_mut().for_each(|waiter| waiter.report_sighting(&self.shared));
        if self.waiters.is_empty() {
            return Next::Within(LONGEST_DELAY);
        }
        match self.serve_all() {
            Ok(next) => {
                self.health.succeeded();
                Next::Within(next.saturating_duration_since(Instant::now()))
            }
            Err(error) => {
                self.health.failed(&error);
                self.waiters.drain(..).for_each(|it| _ = it.answer.send(Err(Refusal::Failed(error.clone()))));
                self.recover();
                Next::After(self.health.pause())
            }
        }
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        self.shared.signal.notifier.wait_unless_either([stop, &self.shared.state.stopping], limit);
    }

    fn recover(&mut self) {
        (self.topics, self.polled_at) = (Topics::new(self.shared.state.clone()), None);
    }

    /// A worker that is told of no job simply asks again, and a load balancer then takes it to another instance.
    fn finish(&mut self) {
        for Waiter { fetch, answer, .. } in self.waiters.drain(..).chain(self.arrivals.try_iter()) {
            _ = answer.send(Ok(Delivery::new(&self.shared, fetch.worker)));
        }
    }
}

impl Fetching {
    pub fn new(shared: Arc<Shared>, arrivals: Receiver<Waiter>) -> Self {
        Self {
            topics: Topics::new(shared.state.clone()),
            health: ServiceHealth::new("fetching jobs for workers", &shared.state.config),
            waiters: Vec::new(),
            polled_at: None,
            arrivals,
            shared,
        }
    }

    fn has_work(&self, waiter: &Waiter) -> bool {
        waiter.fetch.topics.iter().any(|&(topic, _)| self.topics.has_work(topic))
    }

    /// A fetch is told that there is no job only by a poll that began after it came. A job that was committed before the
    /// fetch was sent could otherwise be missed.
    fn has_been_polled_for(&self, waiter: &Waiter) -> bool {
        self.polled_at >= Some(waiter.arrived_at)
    }

    fn next_poll(&self, now: Instant) -> Instant {
        let has_work = self.waiters.iter().any(|waiter| self.has_work(waiter));
        let unpolled = self.waiters.iter().filter(|it| !self.has_been_polled_for(it) && !self.has_work(it));
        unpolled.map(Waiter::deadline).fold(self.topics.schedule.next_poll(now, has_work), Instant::min)
    }

    /// Returns when to go on, unless something wakes the thread first.
    fn serve_all(&mut self) -> Result<Instant> {
        let now = Instant::now();
        if self.next_poll(now) <= now {
            self.topics.poll()?;
            self.polled_at = Some(now);
        }
        self.topics.catch_up(&Vec::from_iter(self.shared.signal.take_freed()));
        let mut place = 0;
        while let Some(waiter) = self.waiters.get(place) {
            let mut delivery = Delivery::new(&self.shared, waiter.fetch.worker);
            let is_over = waiter.deadline() <= now && self.has_been_polled_for(waiter);
            if self.has_work(waiter) && !waiter.answer.is_closed() {
                self.fill(place, &mut delivery)?;
            }
            match delivery.count() > 0 || is_over {
                true => _ = self.waiters.remove(place).answer.send(Ok(delivery)),
                false => place += 1,
            }
        }
        let now = Instant::now();
        let next_due = self.topics.catch_up(&[]);
        let wanted =
            self.waiters.iter().map(|waiter| if self.has_work(waiter) { now } else { waiter.deadline() });
        Ok(wanted.chain(next_due).fold(self.next_poll(now), Instant::min))
    }

    fn fill(&mut self, place: usize, delivery: &mut Delivery) -> Result<()> {
        let Fetch { worker, topics, most, .. } = &self.waiters[place].fetch;
        for _ in 0..CLAIMS_PER_TURN {
            let (wanted, locked_at) = (most - delivery.count(), self.topics.now());
            if wanted == 0 || delivery.is_full() {
                break;
            }
            let Some(locked) = self.topics.claim(*worker, topics, wanted)? else { break };
            delivery.add(locked, locked_at)?;
        }
        Ok(())
    }
}
