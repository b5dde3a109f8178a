//! Room for jobs that one of this instance's own writes makes ready, so that the same commit can lock them.
//!
//! That saves each a claim. It uses only room that no acquisition thread waits for, so it starves no stored job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::RwLockReadGuard;

use super::capacity::Room;
use super::core::{ASYNC_SEAT, Core};
use super::handler::Crew;
use super::lease::Claimant;
use super::task::Delivery;
use crate::error::Result;
use crate::job::{QueueName, ValidJob};
use crate::model::{
    ClaimRequest, JobKind, Lane, Position, Slice, State, SuccessorRequest, Successors, initial_state,
};
use crate::time::DbTime;

/// More than this at once are a backlog, which the other instances should get their share of.
const MOST_INSERTED_LOCKED: usize = 16;
/// Larger ones may need a statement each.
const LARGEST_INSERTED_LOCKED: usize = 64 << 10;

pub(super) struct Opening<'a> {
    core: &'a Arc<Core>,
    room: Room,
    claimant: Claimant,
    began: Instant,
    is_filled: bool,
    _in_progress: RwLockReadGuard<'a, ()>,
}

impl<'a> Opening<'a> {
    pub fn reserve(core: &'a Arc<Core>, crew: Crew, most: usize) -> Option<Self> {
        let _in_progress = core.openings.try_read().filter(|_| !core.stopping.is_open())?;
        let (claimant, room) = (core.leases.late_claimant()?, core.capacity.reserve_spare(crew, most)?);
        Some(Self { core, room, claimant, began: Instant::now(), is_filled: false, _in_progress })
    }

    /// An instance that takes only some queues offers for those of the finished jobs, where their successors usually are.
    pub fn offer<'q>(&self, finished_in: impl Iterator<Item = &'q QueueName>) -> SuccessorRequest {
        let (core, feed) = (self.core, &self.core.feeds[ASYNC_SEAT]);
        let handlers = core.handlers.iter().filter(|handler| handler.crew() == self.room.crew);
        SuccessorRequest {
            most: self.room.jobs,
            lock_time: feed.config.lock_time,
            inline_bytes: core.budget.inline_limit(self.room.jobs),
            job_types: handlers
                .map(|handler| handler.job_type.clone())
                .filter(|it| feed.job_types.contains(it))
                .collect(),
            queues: feed
                .queues
                .entries()
                .map(|_| BTreeSet::from_iter(finished_in).into_iter().cloned().collect()),
        }
    }

    pub fn fill(mut self, Successors { lanes, jobs }: Successors) {
        self.is_filled = true;
        self.room.jobs -= jobs.len();
        let Self { core, room: Room { crew, .. }, began, .. } = self;
        let lanes: Vec<_> =
            lanes.into_iter().map(|lane| (core.handler_of(&lane).expect("offered"), lane)).collect();
        let clocks = (DbTime::default(), began);
        Delivery { seat: ASYNC_SEAT, crew, asked_at: began, clocks, lanes }.dispatch(
            core,
            &self.claimant,
            jobs,
        );
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.core.capacity.unreserve(self.room);
        // The write failed, in a way that may still have committed.
        if !self.is_filled {
            self.core.unconfirmed[ASYNC_SEAT].store(true, SeqCst);
            self.core.feeds[ASYNC_SEAT].doorbell.new_jobs();
        }
    }
}

/// Inserts plain jobs of one lane and locks them in the same commit, if the job pool is idle enough to take them. It
/// says whether it got all of them, or else gives the jobs back untouched.
pub(super) fn insert_and_run(core: &Arc<Core>, jobs: Vec<ValidJob>) -> Result<Result<bool>, Vec<ValidJob>> {
    let Some((opening, slice)) = opening_for(core, &jobs) else { return Err(jobs) };
    let (most, lanes) = (jobs.len(), vec![slice.lane.clone()]);
    let request = ClaimRequest {
        kind: JobKind::Async,
        slices: vec![slice],
        most,
        lock_time: core.feeds[ASYNC_SEAT].config.lock_time,
        expired_by: DbTime::default(),
        spare_own: false,
        inline_bytes: core.budget.inline_limit(most),
    };
    let newest = jobs[most - 1].id;
    Ok(core.store.insert_and_claim(jobs, request).map(|claim| {
        let has_all = claim.jobs.len() == most && claim.jobs.iter().any(|job| job.token.id == newest);
        opening.fill(Successors { lanes, jobs: claim.jobs });
        has_all
    }))
}

fn opening_for<'a>(core: &'a Arc<Core>, jobs: &[ValidJob]) -> Option<(Opening<'a>, Slice)> {
    let (first, feed) =
        (jobs.first().filter(|_| jobs.len() <= MOST_INSERTED_LOCKED)?, &core.feeds[ASYNC_SEAT]);
    let is_alike = |job: &ValidJob| {
        (&job.queue, &job.job_type, job.priority) == (&first.queue, &first.job_type, first.priority)
            && initial_state(job) == State::Async
            && job.links.is_none()
            && job.payload.len() <= LARGEST_INSERTED_LOCKED
    };
    // With anything else to take, these would jump the line.
    let clocks = core.idle_since_poll.lock().filter(|_| !feed.doorbell.has_news())?;
    if !(jobs.iter().all(is_alike) && feed.serves(&first.queue) && feed.job_types.contains(&first.job_type)) {
        return None;
    }
    let lane = Lane {
        queue: first.queue.clone(),
        job_type: first.job_type.clone(),
        priority: first.priority,
        has_port: false,
    };
    let opening = Opening::reserve(core, core.handlers[core.handler_of(&lane)?].crew(), jobs.len())?;
    if opening.room.jobs < jobs.len() {
        opening.fill(Successors::default());
        return None;
    }
    let from = Position { due_at: core.config.clock.going_on_from(clocks), seq: 0 };
    Some((opening, Slice { lane: lane.into(), from, limit: jobs.len(), may_skip: false }))
}
