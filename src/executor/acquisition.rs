//! The loop of an acquisition thread: poll the table, reserve room, claim, and hand the jobs to the queue.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use crossbeam_channel::Receiver;

use super::capacity::{Room, Seat};
use super::core::Core;
use super::feed::Feed;
use super::lanes::{self, Lanes, Target};
use super::lease::Claimant;
use super::pace::Pace;
use super::task::Delivery;
use crate::error::{Error, Result};
use crate::model::{
    ClaimRequest, JobKind, Lane, LaneHeads, LockToken, PollRequest, Position, SuccessorRequest,
};
use crate::time::DbTime;

pub(super) struct Acquisition {
    core: Arc<Core>,
    claimant: Claimant,
    seat: Seat,
    feed: Feed,
    lanes: Lanes,
    pace: Pace,
    /// The database's clock at the last poll, and this machine's when its answer came.
    clocks: (DbTime, Instant),
    expired_by: DbTime,
    spare_own: bool,
    poll_under_way: Option<Receiver<Look>>,
}

struct Look {
    poll: Result<LaneHeads>,
    take_expired: bool,
    began: Instant,
    ended: Instant,
}

impl Acquisition {
    pub fn new(core: Arc<Core>, seat: Seat) -> Self {
        let feed = core.feeds[seat].clone();
        Self {
            claimant: core.leases.claimant(),
            core,
            seat,
            lanes: Lanes::default(),
            pace: Pace::new(feed.config.wait_time),
            feed,
            clocks: (DbTime::default(), Instant::now()),
            expired_by: DbTime::default(),
            spare_own: false,
            poll_under_way: None,
        }
    }

    pub fn run(mut self) {
        let core = self.core.clone();
        let activity = &core.acquisition[self.seat];
        while !core.stopping.is_open() {
            match self.step() {
                Ok(None) => {}
                Ok(Some(deadline)) => self.sleep_until(deadline),
                Err(_) => {
                    core.capacity.withdraw(self.seat);
                    self.pace.heard_news();
                    self.poll_under_way = None;
                    self.expired_by = DbTime::default();
                    core.stopping.wait(activity.pause());
                }
            }
        }
    }

    fn sleep_until(&self, deadline: Instant) {
        let is_idle = self.feed.kind == JobKind::Async
            && !self.pace.is_stale()
            && self.lanes.crews_with_work(self.due_by()).is_empty();
        let tell = |clocks| is_idle.then(|| *self.core.idle_since_poll.lock() = clocks);
        self.core.is_claiming.store(false, Relaxed);
        tell(Some(self.clocks));
        self.feed.doorbell.bell.wait_until(deadline);
        tell(None);
    }

    /// Looks afresh, and claims until it has some jobs or there are none to be had.
    #[cfg(feature = "test-kit")]
    pub fn claim_once(&mut self) -> Result<()> {
        self.feed.doorbell.slot_freed();
        self.poll()?;
        while self.core.load().queued == 0 && self.step()?.is_none() {}
        Ok(())
    }

    /// When a lane's first job comes due, or a port is to be asked again.
    #[cfg(feature = "test-kit")]
    pub fn next_due(&self, now: DbTime) -> Option<DbTime> {
        self.lanes
            .next_due_after(now)
            .into_iter()
            .chain(self.lanes.shortest_rest().map(|rest| now + rest))
            .min()
    }

    /// Makes one claim if it can. Otherwise it returns the time to sleep until.
    fn step(&mut self) -> Result<Option<Instant>> {
        let is_unconfirmed = &self.core.unconfirmed[self.seat];
        if is_unconfirmed.swap(false, SeqCst) {
            self.release_unconfirmed().inspect_err(|_| is_unconfirmed.store(true, SeqCst))?;
        }
        let now = Instant::now();
        let has_news = self.feed.doorbell.take_news();
        if has_news {
            self.pace.heard_news();
        }
        let has_work = !self.lanes.crews_with_work(self.due_by()).is_empty();
        if self.poll_under_way.as_ref().is_some_and(|poll| !poll.is_empty()) {
            self.await_poll()?;
        } else if self.poll_under_way.is_none() && self.pace.next_poll(now, has_work) <= now {
            if has_work
                && self.core.is_claiming.load(Relaxed)
                && !self.pace.is_stale()
                && !self.core.config.clock.is_stopped()
            {
                self.poll_aside()
            } else {
                self.poll()
            }?;
        } else if has_news {
            self.lanes.reopen();
        }
        let now = Instant::now();
        let rest_ends = self.lanes.end_rests(now, self.feed.doorbell.take_free_slot());
        let due_by = self.due_by();
        let crews = self.lanes.crews_with_work(due_by);
        let batch = self.core.budget.fitting(self.feed.config.batch_size);
        if let Some(room) = self.core.capacity.reserve(self.seat, &crews, batch) {
            return self.claim(room, batch, due_by).map(|()| None);
        }
        if self.poll_under_way.is_some() {
            return self.await_poll().map(|()| None);
        }
        let next_poll = self.pace.next_poll(now, !crews.is_empty());
        let next_timer = self
            .lanes
            .next_due_after(due_by)
            .map(|due| now + due.since(due_by).min(self.feed.config.wait_time));
        Ok([Some(next_poll), next_timer, rest_ends].into_iter().flatten().min())
    }

    /// Never ahead of the database's clock, which has the last word in the claim. Async jobs are always due.
    fn due_by(&self) -> DbTime {
        match self.feed.kind {
            JobKind::Async => DbTime(i64::MAX),
            _ => self.core.config.clock.going_on_from(self.clocks),
        }
    }

    fn poll(&mut self) -> Result<()> {
        let look = self.begin_poll();
        self.take_in(look())
    }

    /// After many claims, a poll has to step over every job that they took. So it runs beside the next ones.
    fn poll_aside(&mut self) -> Result<()> {
        let (look, (answer, poll)) = (self.begin_poll(), crossbeam_channel::bounded(1));
        self.poll_under_way = Some(poll);
        self.core.threads.spawn("survey", move || drop(answer.send(look())))
    }

    fn await_poll(&mut self) -> Result<()> {
        let look = self.poll_under_way.take().and_then(|poll| poll.recv().ok());
        look.map_or(Ok(()), |look| self.take_in(look))
    }

    fn begin_poll(&mut self) -> impl FnOnce() -> Look + Send + use<> {
        let (feed, take_expired) = (self.feed.clone(), self.core.liveness.may_take_expired());
        let request = PollRequest {
            kind: feed.kind,
            job_types: feed.job_types.clone(),
            take_expired,
            depth: self.depth(),
        };
        let (core, seat) = (self.core.clone(), self.seat);
        self.pace.polling();
        move || {
            let began = Instant::now();
            let poll = core.acquisition[seat].attempt(|| feed.poll(request));
            Look { poll, take_expired, began, ended: Instant::now() }
        }
    }

    fn depth(&self) -> usize {
        self.feed.config.batch_size.clamp(8, 256)
    }

    fn take_in(&mut self, Look { poll, take_expired, began, ended }: Look) -> Result<()> {
        let (core, poll, depth) = (&self.core, poll?, self.depth());
        self.clocks = (poll.now, ended);
        self.pace.polled(began, ended);
        // Claims take only locks that had expired by now, so one that waits out a stall takes none that expired in it.
        self.expired_by =
            if take_expired && core.liveness.may_take_expired() { poll.now } else { DbTime::default() };
        self.spare_own = core.leases.any_has_lapsed();
        let with_target = |(lane, head): (Lane, Position)| {
            let handler = core.handler_of(&lane)?;
            Some((lane, head, Target { handler, crew: core.handlers[handler].crew() }))
        };
        let mut heads: Vec<_> = poll
            .heads
            .into_iter()
            .filter(|(lane, _)| self.feed.serves(&lane.queue))
            .filter_map(with_target)
            .collect();
        core.observers.polled(poll.now, heads.iter().map(|(_, head, _)| head.due_at).min());
        lanes::keep_highest(&mut heads, depth, poll.now);
        self.lanes.rewind(heads);
        Ok(())
    }

    fn claim(&mut self, room: Room, batch: usize, due_by: DbTime) -> Result<()> {
        let core = self.core.clone();
        let mut plan = self.lanes.plan(room.crew, due_by, room.jobs, core.store.lanes_per_claim());
        let first = plan.slices[0].lane.clone();
        if first.has_port {
            // Failures that should pause the port must reach it before it admits more. The claim reports an outage.
            let _ = core.report_to_ports();
        }
        let request = ClaimRequest {
            kind: self.feed.kind,
            slices: plan.slices.clone(),
            most: room.jobs,
            lock_time: self.feed.config.lock_time,
            expired_by: self.expired_by,
            spare_own: self.spare_own,
            inline_bytes: core.budget.inline_limit(room.jobs),
        };
        let asked_at = Instant::now();
        let claim = self.attempt(|| self.feed.claim(request));
        core.capacity
            .unreserve(Room { jobs: room.jobs - claim.as_ref().map_or(0, |claim| claim.jobs.len()), ..room });
        core.unconfirmed[self.seat]
            .fetch_or(matches!(claim, Err(Error::Database(_) | Error::Timeout(_))), SeqCst);
        let claim = claim?;
        core.counters.claims.fetch_add(1, Relaxed);
        core.counters.conflicts.fetch_add(claim.conflicts as u64, Relaxed);

        match claim.allowance {
            Some(Ok(allowed)) => plan.most = allowed,
            Some(Err(wait)) => {
                self.lanes.rest(first.queue.clone(), wait);
                return Ok(());
            }
            None => {}
        }
        let any_dry = self.lanes.advance(&plan, claim.jobs.iter().map(|job| (job.slice, job.position())));
        core.is_claiming.store(claim.jobs.len() == batch, Relaxed);
        self.pace.claimed(claim.jobs.len(), any_dry);
        let lanes = plan
            .targets
            .iter()
            .zip(plan.slices)
            .map(|(target, slice)| (target.handler, slice.lane))
            .collect();
        let delivery = Delivery { seat: self.seat, crew: room.crew, asked_at, clocks: self.clocks, lanes };
        delivery.dispatch(&core, &self.claimant, claim.jobs);
        Ok(())
    }

    /// Frees the rows that carry this instance's id without its knowing, so that they need not wait to expire.
    fn release_unconfirmed(&self) -> Result<()> {
        let core = &self.core;
        self.attempt(|| {
            let locked = core.store.locked_here(self.feed.kind)?.into_iter();
            // Once the openings under way have ended, each of those rows that has a lease is known.
            drop(core.openings.write());
            let leases = core.leases.unsettled();
            let known: HashSet<_> =
                leases.iter().map(|lease| (lease.token.id, lease.token.version)).collect();
            let is_unknown = |token: &LockToken| !known.contains(&(token.id, token.version));
            let unconfirmed = locked.filter(|(queue, token, _)| self.feed.serves(queue) && is_unknown(token));
            let releases = unconfirmed.map(|(_, token, release)| (token, release)).collect();
            // Even with nothing to free, only a write shows that the outage is over.
            core.store.write(releases, SuccessorRequest::default()).and_then(|_| core.heartbeat())
        })
    }

    fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.core.acquisition[self.seat].attempt(call)
    }
}
