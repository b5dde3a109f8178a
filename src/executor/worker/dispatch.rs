//! Turns the jobs that one statement has locked into leases, and queues them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use crate::executor::policy::suspects;
use crate::executor::policy::{Charge, Isolation, PoolKind, Reservation, SourceId, StartRule};
use crate::executor::signal::AtomicInstant;
use crate::executor::state::{ExecutorState, Lease, LeaseFlags, LeaseGuard, QueuedJob, Runner, TimerLease};
use crate::model::{ClaimedJob, Flags, Lane};
use crate::time::DbTime;

/// What the jobs that one statement has locked have in common.
pub(crate) struct ClaimedBatch {
    pub source_id: SourceId,
    pub pool: PoolKind,
    /// A moment before the statement was sent, from which the locks' lives are counted.
    pub asked_at: Instant,
    /// The database's clock and this machine's, at one moment.
    pub clocks: (DbTime, Instant),
    /// Each lane with the index of its handler. A job's `slice` is an index into this.
    pub lanes: Vec<(usize, Arc<Lane>)>,
}

impl ClaimedBatch {
    /// Queues jobs for which room is reserved.
    pub fn dispatch(&self, state: &Arc<ExecutorState>, guard: &LeaseGuard, mut jobs: Vec<ClaimedJob>) {
        jobs.sort_by_key(|job| (Reverse(self.lanes[job.slice].1.priority), job.position()));
        state.budget.charge_inline(jobs.iter().filter_map(|job| job.payload.as_ref()));
        let jobs: Vec<_> = jobs.into_iter().map(|job| self.queued_job(state, job)).collect();
        guard.add(jobs.iter().map(|queued_job| queued_job.lease.clone()));
        let (gathered, single): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| joins_a_batch(state, job));
        let room = Reservation { pool: self.pool, jobs: gathered.len() };
        for job in gathered {
            let batching = state.handlers[job.lease.handler].batching.expect("it joins a batch");
            let full = state.gathering.add(QueuedJob { has_place: false, ..job }, batching);
            full.into_iter().for_each(|batch| queue_batch(state, batch));
        }
        if room.jobs > 0 {
            state.capacity.unreserve(room);
        }
        queue(state, self.pool, single);
    }

    fn queued_job(&self, state: &ExecutorState, job: ClaimedJob) -> QueuedJob {
        let (source, (handler, lane)) = (&state.sources[self.source_id], self.lanes[job.slice].clone());
        let lease = Lease {
            token: job.token,
            source_id: self.source_id,
            handler,
            lane,
            due_at: job.due_at,
            attempts: job.attempts,
            crashes: job.crashes,
            is_keyed: job.is_keyed,
            tenant: job.tenant,
            is_workflow: matches!(state.handlers[handler].runner, Runner::Workflow(_)),
            stored_flags: job.flags,
            retry: job.retry,
            metadata: job.metadata,
            timer: job.series.map(|series| {
                TimerLease { series: *series, clocks: self.clocks, plan: Default::default() }.into()
            }),
            valid_until: AtomicInstant::new(self.asked_at + source.config.lock_time),
            flags: LeaseFlags {
                cancelled: job.flags.contains(Flags::CANCELLED).into(),
                ..LeaseFlags::default()
            },
            span: Default::default(),
        };
        let handler = &state.handlers[handler];
        // A timer in memory dies with its process, so its starts need no record.
        let at_most_once = handler.at_most_once && source.memory.is_none();
        let start_rule = suspects::start_rule(job.crashes, at_most_once);
        let charge = Charge::Inline(job.payload.as_ref().map_or(0, String::len));
        QueuedJob {
            lease: lease.into(),
            start_rule,
            payload: job.payload,
            charge,
            has_place: true,
            followers: Vec::new(),
        }
    }
}

/// Some of a batch handler's jobs make a batch by themselves: a timer's firing, which has a thread of its scheduler; a
/// suspect that must be told from others; and one whose payload is still to be fetched, because a batch of those could
/// wait for ever for the memory that it holds itself.
fn joins_a_batch(state: &ExecutorState, job: &QueuedJob) -> bool {
    state.handlers[job.lease.handler].batching.is_some()
        && job.lease.timer.is_none()
        && job.payload.is_some()
        && matches!(job.start_rule, StartRule::MayStart { isolation: Isolation::Any | Isolation::Shared, .. })
}

/// Queues a batch that has closed.
pub(crate) fn queue_batch(state: &Arc<ExecutorState>, mut jobs: Vec<QueuedJob>) {
    let pool = state.handlers[jobs[0].lease.handler].pool();
    state.capacity.queue_batch(pool, jobs.len());
    let first = jobs.remove(0);
    queue(state, pool, vec![QueuedJob { followers: jobs, ..first }]);
}

fn queue(state: &Arc<ExecutorState>, pool: PoolKind, jobs: Vec<QueuedJob>) {
    state.pools[pool as usize].push(jobs, &|worker| super::spawn(state, pool, worker));
    // Shutdown may have emptied the queue just before this push, and nothing else would release these jobs.
    if state.stopping.is_open() {
        state.release_unstarted();
    }
}
