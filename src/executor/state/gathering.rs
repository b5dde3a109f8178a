//! The jobs that wait for their batches to fill.
//!
//! They are locked and renewed like any others, but take no place in the queue and no worker. A batch takes one worker's
//! place when it closes, so a pool of one thread can fill batches of any size.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use crate::executor::signal::Notifier;
use crate::executor::state::QueuedJob;
use crate::executor::state::handler::Batching;

#[derive(Default)]
pub(crate) struct Gathering {
    /// By handler, the batch that is open and the time at which it closes.
    open: Mutex<HashMap<usize, (Vec<QueuedJob>, Instant)>>,
    /// Wakes the thread that closes batches on time.
    pub notifier: Notifier,
}

impl Gathering {
    /// Adds a job to its handler's open batch, and returns that if it is now full.
    pub fn add(&self, job: QueuedJob, Batching { most, wait }: Batching) -> Option<Vec<QueuedJob>> {
        let (mut open, handler) = (self.open.lock(), job.lease.handler);
        let (jobs, _) = open.entry(handler).or_insert_with(|| {
            self.notifier.notify();
            (Vec::new(), Instant::now() + wait)
        });
        jobs.push(job);
        (jobs.len() >= most).then(|| open.remove(&handler)).flatten().map(|(jobs, _)| jobs)
    }

    /// Takes the batches whose time is over by then, or all of them.
    pub fn take(&self, over_by: Option<Instant>) -> Vec<Vec<QueuedJob>> {
        let mut open = self.open.lock();
        let over = open.extract_if(|_, (_, closes_at)| over_by.is_none_or(|time| *closes_at <= time));
        over.map(|(_, (jobs, _))| jobs).collect()
    }

    pub fn next_close(&self) -> Option<Instant> {
        self.open.lock().values().map(|&(_, closes_at)| closes_at).min()
    }
}
