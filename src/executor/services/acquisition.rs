//! The loop of an acquisition thread: poll the table, reserve room, claim, and hand the jobs to the queue.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::executor::policy::lanes;
use crate::executor::policy::{ClaimSize, Lanes, PollSchedule, Reservation, SourceId, Target};
use crate::executor::services::{Next, Service};
use crate::executor::signal::Latch;
use crate::executor::state::{ExecutorState, JobSource, LeaseGuard};
use crate::executor::worker::dispatch::ClaimedBatch;
use crate::model::{ClaimRequest, JobKind, Lane, LockToken, PollRequest, Position, SuccessorRequest};
use crate::time::DbTime;

pub(crate) struct Acquisition {
    state: Arc<ExecutorState>,
    guard: LeaseGuard,
    source_id: SourceId,
    source: JobSource,
    lanes: Lanes,
    schedule: PollSchedule,
    /// The database's clock at the last poll, and this machine's when its answer came.
    clocks: (DbTime, Instant),
    expired_by: DbTime,
    spare_own: bool,
    /// When the tenants' cursors were last rewound. That costs a walk over their finished jobs, and the cheapest poll
    /// says nothing of how long it is, so it is done once each wait time.
    tenants_rewound_at: Instant,
    size: ClaimSize,
    /// The room that the claim under way has reserved, which a panic must give back.
    reserved: Option<Reservation>,
}

impl Service for Acquisition {
    fn step(&mut self) -> Next {
        match self.try_step() {
            Ok(None) => Next::Now,
            Ok(Some(deadline)) => Next::Within(deadline.saturating_duration_since(Instant::now())),
            Err(_) => {
                self.reset();
                Next::After(self.state.acquisition[self.source_id].pause())
            }
        }
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        let is_idle =
            self.source.kind == JobKind::Async && !self.schedule.is_stale() && !self.lanes.has_due_jobs();
        let tell = |clocks| is_idle.then(|| *self.state.idle_since_poll.lock() = clocks);
        self.state.is_claiming.store(false, Relaxed);
        tell(Some(self.clocks));
        self.source.signal.notifier.wait_unless(stop, limit);
        tell(None);
    }

    fn recover(&mut self) {
        self.reset();
        self.state.unconfirmed[self.source_id].store(true, SeqCst);
    }
}

impl Acquisition {
    pub fn new(state: Arc<ExecutorState>, source_id: SourceId) -> Self {
        let source = state.sources[source_id].clone();
        Self {
            guard: state.leases.guard(),
            lanes: Lanes::new(state.ranking.clone(), source_id),
            state,
            source_id,
            schedule: PollSchedule::new(source.config.wait_time),
            source,
            clocks: (DbTime::default(), Instant::now()),
            expired_by: DbTime::default(),
            spare_own: false,
            tenants_rewound_at: Instant::now(),
            size: ClaimSize::new(),
            reserved: None,
        }
    }

    /// Forgets what may be out of date after a failure, and stops holding up the other thread.
    fn reset(&mut self) {
        self.reserved.take().into_iter().for_each(|room| self.state.capacity.unreserve(room));
        self.state.capacity.withdraw(self.source_id);
        self.lanes.rewind([], self.due_by());
        self.exchange_ranks();
        self.schedule.heard_news();
        self.expired_by = DbTime::default();
    }

    fn exchange_ranks(&mut self) {
        if self.lanes.exchange() {
            self.state.sources[1 - self.source_id].signal.notifier.notify();
        }
    }

    /// Polls, and tells the other source's thread what is due here.
    #[cfg(feature = "test-kit")]
    pub fn refresh(&mut self) -> Result<()> {
        self.poll().map(|()| self.exchange_ranks())
    }

    /// Polls, and then claims until some jobs are queued or none is left.
    #[cfg(feature = "test-kit")]
    pub fn claim_once(&mut self) -> Result<()> {
        // Rests go by the real clock, so here each port is asked again.
        self.lanes.rests().for_each(|(queue, _)| self.source.signal.slot_freed(queue));
        self.lanes.rewind_tenants();
        self.size = ClaimSize::new();
        self.poll()?;
        while self.state.load().queued == 0 && self.try_step()?.is_none() {}
        Ok(())
    }

    /// When a lane's first job comes due, or a port is to be asked again.
    #[cfg(feature = "test-kit")]
    pub fn next_due(&self, now: DbTime) -> Option<DbTime> {
        self.lanes.next_due_after(now).into_iter().chain(self.lanes.rests().map(|(_, rest)| now + rest)).min()
    }

    /// Makes one claim if it can. Otherwise it returns the time to sleep until.
    fn try_step(&mut self) -> Result<Option<Instant>> {
        let is_unconfirmed = &self.state.unconfirmed[self.source_id];
        if is_unconfirmed.swap(false, SeqCst) {
            self.release_unconfirmed().inspect_err(|_| is_unconfirmed.store(true, SeqCst))?;
        }
        let now = Instant::now();
        let has_news = self.source.signal.take_news();
        if has_news {
            self.schedule.heard_news();
        }
        self.lanes.catch_up(self.due_by());
        let has_work = !self.lanes.pools_with_work().is_empty();
        if self.schedule.next_poll(now, has_work) <= now {
            self.poll()?;
        } else if has_news {
            self.lanes.reopen();
        }
        let now = Instant::now();
        let rest_ends = self.lanes.end_rests(now, self.source.signal.take_freed());
        let due_by = self.due_by();
        self.lanes.catch_up(due_by);
        self.exchange_ranks();
        let pools = self.lanes.pools_with_work();
        let batch = self.state.budget.fitting(self.source.config.batch_size);
        let wanted = self.state.budget.fitting(self.size.next(batch));
        if let Some(room) = self.state.capacity.reserve(self.source_id, &pools, wanted) {
            return self.claim(room, batch).map(|()| None);
        }
        let next_poll = self.schedule.next_poll(now, !pools.is_empty());
        let next_timer = self
            .lanes
            .next_due_after(due_by)
            .map(|due| now + due.since(due_by).min(self.source.config.wait_time));
        Ok([Some(next_poll), next_timer, rest_ends].into_iter().flatten().min())
    }

    /// The time up to which jobs count as due. It never runs ahead of the database's clock, or a claim would find
    /// nothing and close the lane. Async jobs are always due.
    fn due_by(&self) -> DbTime {
        match self.source.kind {
            JobKind::Async => DbTime(i64::MAX),
            _ => self.state.config.clock.going_on_from(self.clocks),
        }
    }

    fn poll(&mut self) -> Result<()> {
        let (state, source, began) = (&self.state, &self.source, Instant::now());
        let (take_expired, wait_time) = (state.liveness.may_take_expired(), source.config.wait_time);
        let depth = source.config.batch_size.clamp(8, 256) + 2 * self.lanes.held();
        let (kind, job_types) = (source.kind, source.job_types.clone());
        let request = PollRequest { kind, job_types, take_expired, depth, horizon: 2 * wait_time };
        let poll = self.attempt(|| source.poll(request))?;
        self.clocks = (poll.now, Instant::now());
        self.schedule.polled(began, self.clocks.1);
        // Claims take over only the locks that had expired at this poll. A claim that is held up by a stall could
        // otherwise take locks whose live owners were held up by the same stall.
        self.expired_by =
            if take_expired && state.liveness.may_take_expired() { poll.now } else { DbTime::default() };
        self.spare_own = state.leases.any_has_lapsed();
        let with_target = |(lane, head): (Lane, Position)| {
            let handler = state.handler_of(&lane)?;
            let (pool, batch_size) = (state.handlers[handler].pool(), state.handlers[handler].batch_size());
            Some((lane, head, Target { handler, pool, batch_size }))
        };
        let mut heads: Vec<_> = poll
            .heads
            .into_iter()
            .filter(|(lane, _)| self.source.serves(&lane.queue))
            .filter_map(with_target)
            .collect();
        state.observers.polled(poll.now, heads.iter().map(|(_, head, _)| head.due_at).min());
        lanes::keep_highest(&mut heads, depth, poll.now);
        self.lanes.rewind(heads, self.due_by());
        if began >= self.tenants_rewound_at + wait_time {
            self.lanes.rewind_tenants();
            self.tenants_rewound_at = began;
        }
        Ok(())
    }

    fn claim(&mut self, room: Reservation, batch: usize) -> Result<()> {
        let state = self.state.clone();
        self.reserved = Some(room);
        let mut plan = self.lanes.plan(room.pool, room.jobs, state.store.lanes_per_claim());
        plan.most = state.budget.fitting(plan.most);
        let per_query = batch.max(plan.targets[0].batch_size);
        if plan.slices[0].lane.has_tenants {
            plan.most =
                plan.most.min(per_query).min(plan.rotation.largest_claim().max(plan.targets[0].batch_size));
            state.capacity.expect_tenants();
        }
        state.before_claim(&plan.slices[0].lane);
        let request = ClaimRequest {
            kind: self.source.kind,
            slices: plan.slices.clone(),
            rotation: std::mem::take(&mut plan.rotation),
            most: plan.most,
            per_query,
            lock_time: self.source.config.lock_time,
            expired_by: self.expired_by,
            spare_own: self.spare_own,
            inline_bytes: state.budget.inline_limit(plan.most),
        };
        let asked_at = Instant::now();
        let claim = self.attempt(|| self.source.claim(request));
        self.reserved = None;
        let locked = claim.as_ref().map_or(0, |claim| claim.jobs.len());
        self.size.record(locked, asked_at.elapsed());
        state.capacity.take(Reservation { jobs: locked.saturating_sub(room.jobs), ..room });
        state.capacity.unreserve(Reservation { jobs: room.jobs.saturating_sub(locked), ..room });
        state.unconfirmed[self.source_id]
            .fetch_or(matches!(claim, Err(Error::Database(_) | Error::Timeout(_))), SeqCst);
        let mut claim = claim?;
        state.counters.claims.fetch_add(1 + claim.further_queries as u64, Relaxed);
        state.counters.conflicts.fetch_add(claim.conflicts as u64, Relaxed);

        let Some(needs_poll) = self.lanes.take_in(&mut plan, &mut claim) else { return Ok(()) };
        state.is_claiming.store(claim.jobs.len() >= batch, Relaxed);
        self.schedule.claimed(claim.jobs.len(), needs_poll);
        let lanes = plan
            .targets
            .iter()
            .zip(plan.slices)
            .map(|(target, slice)| (target.handler, slice.lane))
            .collect();
        let batch =
            ClaimedBatch { source_id: self.source_id, pool: room.pool, asked_at, clocks: self.clocks, lanes };
        batch.dispatch(&state, &self.guard, claim.jobs);
        Ok(())
    }

    /// Frees the jobs that a failed claim may have locked all the same. No lease covers them, so they would otherwise
    /// wait until their locks expire.
    fn release_unconfirmed(&self) -> Result<()> {
        let state = &self.state;
        self.attempt(|| {
            let locked = state.store.locked_here(self.source.kind)?.into_iter();
            // Wait for the inline claims under way. Their jobs have no leases yet, and would be freed by mistake.
            drop(state.inline_claims.write());
            let leases = state.leases.unsettled();
            let known: HashSet<_> =
                leases.iter().map(|lease| (lease.token.id, lease.token.version)).collect();
            let is_unknown = |token: &LockToken| !known.contains(&(token.id, token.version));
            let unconfirmed =
                locked.filter(|(queue, token, _)| self.source.serves(queue) && is_unknown(token));
            let releases = unconfirmed.map(|(_, token, release)| (token, release)).collect();
            // The heartbeat is written even if there is nothing to free, because only a write shows that the outage
            // is over.
            state.store.write(releases, SuccessorRequest::default()).and_then(|_| state.heartbeat())
        })
    }

    fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.state.acquisition[self.source_id].attempt(call)
    }
}
