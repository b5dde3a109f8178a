//! A claimed job on its way through the queue.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use super::budget::Charge;
use super::capacity::Seat;
use super::core::Core;
use super::handler::Crew;
use super::lease::{Claimant, Lease, Signs, TimerLease};
use super::suspects::{self, Standing};
use super::sync::AtomicInstant;
use crate::model::{ClaimedJob, Flags, Lane};
use crate::time::DbTime;

pub(super) struct Task {
    pub lease: Arc<Lease>,
    pub standing: Standing,
    /// `None` while it is still in the database, and again once the handler has it.
    pub payload: Option<String>,
    pub charge: Charge,
}

/// What the jobs that one statement has locked have in common.
pub(super) struct Delivery {
    pub seat: Seat,
    pub crew: Crew,
    /// A moment before the statement was sent, from which the locks' lives are counted.
    pub asked_at: Instant,
    /// The database's clock and this machine's, at one moment.
    pub clocks: (DbTime, Instant),
    /// Each lane with the index of its handler. A job's `slice` is an index into this.
    pub lanes: Vec<(usize, Arc<Lane>)>,
}

impl Delivery {
    /// Queues jobs for which room is reserved.
    pub fn dispatch(&self, core: &Arc<Core>, claimant: &Claimant, mut jobs: Vec<ClaimedJob>) {
        jobs.sort_by_key(|job| (Reverse(self.lanes[job.slice].1.priority), job.position()));
        core.budget.charge_inline(jobs.iter().filter_map(|job| job.payload.as_ref()));
        let tasks: Vec<_> = jobs.into_iter().map(|job| self.task(core, job)).collect();
        claimant.add(tasks.iter().map(|task| task.lease.clone()));
        core.dispatch(self.crew, tasks);
    }

    fn task(&self, core: &Core, job: ClaimedJob) -> Task {
        let (feed, (handler, lane)) = (&core.feeds[self.seat], self.lanes[job.slice].clone());
        let lease = Lease {
            token: job.token,
            seat: self.seat,
            handler,
            lane,
            due_at: job.due_at,
            attempts: job.attempts,
            crashes: job.crashes,
            is_keyed: job.is_keyed,
            records_start: job.flags.contains(Flags::RECORDS_START),
            retry: job.retry,
            metadata: job.metadata,
            timer: job.series.map(|series| {
                TimerLease { series: *series, clocks: self.clocks, turn: Default::default() }.into()
            }),
            valid_until: AtomicInstant::new(self.asked_at + feed.config.lock_time),
            signs: Signs { cancelled: job.flags.contains(Flags::CANCELLED).into(), ..Signs::default() },
        };
        let handler = &core.handlers[handler];
        // A timer in memory dies with its process, so its starts need no record.
        let at_most_once = handler.at_most_once && feed.memory.is_none();
        let standing = suspects::standing(job.crashes, at_most_once);
        let charge = Charge::Inline(job.payload.as_ref().map_or(0, String::len));
        Task { lease: lease.into(), standing, payload: job.payload, charge }
    }
}
