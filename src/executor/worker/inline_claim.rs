//! Inline claims: a write of this instance's that makes jobs ready locks them in the same commit.
//!
//! That saves a commit for each. An inline claim uses only room that no acquisition thread waits for, so it starves
//! no stored job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::RwLockReadGuard;

use crate::error::Result;
use crate::executor::policy::{PoolKind, Reservation};
use crate::executor::signal::JobPool;
use crate::executor::state::{ASYNC_SOURCE, ExecutorState, LeaseGuard};
use crate::executor::worker::dispatch::ClaimedBatch;
use crate::job::{QueueName, ValidJob};
use crate::model::{
    ClaimRequest, JobKind, Lane, Position, Slice, State, SuccessorRequest, Successors, initial_state,
};
use crate::time::DbTime;

/// A larger enqueue is not claimed inline. It is a backlog, of which the other instances should get their share.
const MOST_INSERTED_LOCKED: usize = 16;
/// A job with a larger payload is not claimed inline, because it may need a statement of its own.
const LARGEST_INSERTED_LOCKED: usize = 64 << 10;

pub(crate) struct InlineClaim<'a> {
    state: &'a Arc<ExecutorState>,
    room: Reservation,
    guard: LeaseGuard,
    began: Instant,
    is_filled: bool,
    _in_progress: RwLockReadGuard<'a, ()>,
}

impl<'a> InlineClaim<'a> {
    pub fn reserve(state: &'a Arc<ExecutorState>, pool: PoolKind, most: usize) -> Option<Self> {
        let _in_progress = state.inline_claims.try_read().filter(|_| !state.stopping.is_open())?;
        let (guard, room) = (state.leases.late_guard()?, state.capacity.reserve_spare(pool, most)?);
        Some(Self { state, room, guard, began: Instant::now(), is_filled: false, _in_progress })
    }

    /// Describes the successors that this instance would take. If it serves only some queues, it asks for those of
    /// the finished jobs, where a key's next job usually is.
    pub fn successor_request<'q>(
        &self,
        finished_in: impl Iterator<Item = &'q QueueName>,
    ) -> SuccessorRequest {
        let (state, source) = (self.state, &self.state.sources[ASYNC_SOURCE]);
        let handlers = state.handlers.iter().filter(|handler| handler.pool() == self.room.pool);
        SuccessorRequest {
            most: self.room.jobs,
            lock_time: source.config.lock_time,
            inline_bytes: state.budget.inline_limit(self.room.jobs),
            job_types: handlers
                .map(|handler| handler.job_type.clone())
                .filter(|it| source.job_types.contains(it))
                .collect(),
            queues: source
                .queues
                .entries()
                .map(|_| BTreeSet::from_iter(finished_in).into_iter().cloned().collect()),
        }
    }

    pub fn fill(mut self, Successors { lanes, jobs }: Successors) {
        self.is_filled = true;
        self.room.jobs -= jobs.len();
        let Self { state, room: Reservation { pool, .. }, began, .. } = self;
        let lanes: Vec<_> = lanes
            .into_iter()
            .map(|lane| (state.handler_of(&lane).expect("only handled types were requested"), lane))
            .collect();
        let clocks = (DbTime::default(), began);
        ClaimedBatch { source_id: ASYNC_SOURCE, pool, asked_at: began, clocks, lanes }.dispatch(
            state,
            &self.guard,
            jobs,
        );
    }
}

impl Drop for InlineClaim<'_> {
    fn drop(&mut self) {
        self.state.capacity.unreserve(self.room);
        // The write failed, in a way that may still have committed.
        if !self.is_filled {
            self.state.unconfirmed[ASYNC_SOURCE].store(true, SeqCst);
            self.state.sources[ASYNC_SOURCE].signal.new_jobs();
        }
    }
}

impl JobPool for ExecutorState {
    fn insert_and_run(self: Arc<Self>, jobs: Vec<ValidJob>) -> Result<Result<bool>, Vec<ValidJob>> {
        let state = &self;
        let Some((inline_claim, slice)) = reserve_for(state, &jobs) else { return Err(jobs) };
        let (most, lanes) = (jobs.len(), vec![slice.lane.clone()]);
        let request = ClaimRequest {
            kind: JobKind::Async,
            slices: vec![slice],
            rotation: Default::default(),
            most,
            per_query: most,
            lock_time: state.sources[ASYNC_SOURCE].config.lock_time,
            expired_by: DbTime::default(),
            spare_own: false,
            inline_bytes: state.budget.inline_limit(most),
        };
        let newest = jobs[most - 1].id;
        Ok(state.store.insert_and_claim(jobs, request).map(|claim| {
            let has_all = claim.jobs.len() == most && claim.jobs.iter().any(|job| job.token.id == newest);
            inline_claim.fill(Successors { lanes, jobs: claim.jobs });
            has_all
        }))
    }
}

/// Reserves room for new jobs, if they are a few plain ones of one lane and the job pool is idle.
fn reserve_for<'a>(state: &'a Arc<ExecutorState>, jobs: &[ValidJob]) -> Option<(InlineClaim<'a>, Slice)> {
    let (first, source) =
        (jobs.first().filter(|_| jobs.len() <= MOST_INSERTED_LOCKED)?, &state.sources[ASYNC_SOURCE]);
    let is_alike = |job: &ValidJob| {
        (&job.queue, &job.job_type, job.priority) == (&first.queue, &first.job_type, first.priority)
            && initial_state(job) == State::Async
            && job.links.is_none()
            && job.payload.len() <= LARGEST_INSERTED_LOCKED
    };
    // The acquisition thread must have nothing to claim, or the new jobs would start ahead of older ones.
    let clocks = state.idle_since_poll.lock().filter(|_| !source.signal.has_news())?;
    if !(jobs.iter().all(is_alike)
        && source.serves(&first.queue)
        && source.job_types.contains(&first.job_type))
    {
        return None;
    }
    let lane = Lane::new(first.queue.clone(), first.job_type.clone(), first.priority);
    let inline_claim =
        InlineClaim::reserve(state, state.handlers[state.handler_of(&lane)?].pool(), jobs.len())?;
    if inline_claim.room.jobs < jobs.len() {
        inline_claim.fill(Successors::default());
        return None;
    }
    let from = Position { due_at: state.config.clock.going_on_from(clocks), seq: 0 };
    Some((inline_claim, Slice { lane: lane.into(), from, limit: jobs.len(), may_skip: false }))
}
