//! The loop of an acquisition thread: survey the table, reserve room, claim, and hand the jobs to the queue.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::capacity::Room;
use super::core::Core;
use super::lanes::{self, Lanes, Plan, Target};
use super::lease::{Claimant, Lease};
use super::pace::Pace;
use super::sync::AtomicInstant;
use super::task::Task;
use crate::config::AcquisitionConfig;
use crate::error::{Error, Result};
use crate::store::{ClaimRequest, ClaimedJob, DbTime, Kind, Lane, Position, SurveyRequest};

pub(super) struct Acquisition {
    core: Arc<Core>,
    claimant: Claimant,
    kind: Kind,
    config: AcquisitionConfig,
    lanes: Lanes,
    pace: Pace,
    /// The database's clock at the last survey, and this machine's when its answer came.
    clocks: (DbTime, Instant),
    expired_by: DbTime,
    spare_own: bool,
    /// A claim failed in a way that may still have committed.
    is_unconfirmed: bool,
}

impl Acquisition {
    pub fn new(core: Arc<Core>, kind: Kind) -> Self {
        let config = core.acquisition_config(kind);
        Self {
            claimant: core.leases.claimant(),
            core,
            kind,
            config,
            lanes: Lanes::default(),
            pace: Pace::new(config.wait_time),
            clocks: (DbTime::default(), Instant::now()),
            expired_by: DbTime::default(),
            spare_own: false,
            is_unconfirmed: false,
        }
    }

    pub fn run(mut self) {
        let core = self.core.clone();
        let activity = &core.acquisition[self.kind as usize];
        while !core.stopping.is_open() {
            match self.step() {
                Ok(None) => {}
                Ok(Some(deadline)) => drop(core.wakeups.bell(self.kind).wait_until(deadline)),
                Err(_) => {
                    core.capacity.withdraw(self.kind);
                    self.pace.heard_news();
                    self.expired_by = DbTime::default();
                    core.stopping.wait(activity.pause());
                }
            }
        }
    }

    /// Makes one claim if it can. Otherwise it returns the time to sleep until.
    fn step(&mut self) -> Result<Option<Instant>> {
        if self.is_unconfirmed {
            self.release_unconfirmed()?;
        }
        let now = Instant::now();
        let has_news = self.core.wakeups.take_news(self.kind);
        if has_news {
            self.pace.heard_news();
        }
        let has_work = !self.lanes.crews_with_work(self.due_by(now)).is_empty();
        if self.pace.next_survey(now, has_work) <= now {
            self.survey()?;
        } else if has_news {
            self.lanes.reopen();
        }
        let now = Instant::now();
        let due_by = self.due_by(now);
        let crews = self.lanes.crews_with_work(due_by);
        if let Some(room) = self.core.capacity.reserve(self.kind, &crews, self.config.batch_size) {
            return self.claim(room, due_by).map(|()| None);
        }
        let next_survey = self.pace.next_survey(now, !crews.is_empty());
        let next_timer =
            self.lanes.next_due_after(due_by).map(|due| now + due.since(due_by).min(self.config.wait_time));
        Ok(Some(next_timer.map_or(next_survey, |timer| timer.min(next_survey))))
    }

    /// Never ahead of the database's clock, which has the last word in the claim. Async jobs are always due.
    fn due_by(&self, now: Instant) -> DbTime {
        let (database, local) = self.clocks;
        match self.kind {
            Kind::Async => DbTime(i64::MAX),
            Kind::Timer => DbTime(database.0 + now.saturating_duration_since(local).as_micros() as i64),
        }
    }

    fn survey(&mut self) -> Result<()> {
        let core = &self.core;
        let began = Instant::now();
        let take_expired = core.liveness.may_take_expired();
        let depth = self.config.batch_size.clamp(8, 256);
        let request =
            SurveyRequest { kind: self.kind, job_types: core.job_types.clone(), take_expired, depth };
        let survey = self.attempt(|| core.store.survey(request))?;
        self.clocks = (survey.now, Instant::now());
        self.pace.surveyed(began, self.clocks.1);
        // Claims take only locks that had expired by now, so one that waits out a stall takes none that expired in it.
        self.expired_by =
            if take_expired && core.liveness.may_take_expired() { survey.now } else { DbTime::default() };
        self.spare_own = core.leases.any_has_lapsed();
        let with_target = |(lane, head): (Lane, Position)| {
            let handler = core.job_types.binary_search(&lane.job_type).ok()?;
            Some((lane, head, Target { handler, crew: core.handlers[handler].crew() }))
        };
        let mut heads = survey.heads.into_iter().filter_map(with_target).collect();
        lanes::keep_highest(&mut heads, depth, survey.now);
        self.lanes.rewind(heads);
        Ok(())
    }

    fn claim(&mut self, room: Room, due_by: DbTime) -> Result<()> {
        let core = self.core.clone();
        let plan = self.lanes.plan(room.crew, due_by, room.jobs);
        let request = ClaimRequest {
            kind: self.kind,
            slices: plan.slices.clone(),
            most: room.jobs,
            lock_time: self.config.lock_time,
            expired_by: self.expired_by,
            spare_own: self.spare_own,
            inline_bytes: core.budget.inline_limit(room.jobs),
        };
        let valid_until = Instant::now() + self.config.lock_time;
        let claim = self.attempt(|| core.store.claim(request));
        core.capacity
            .unreserve(Room { jobs: room.jobs - claim.as_ref().map_or(0, |claim| claim.jobs.len()), ..room });
        self.is_unconfirmed = matches!(claim, Err(Error::Database(_) | Error::Timeout(_)));
        let mut claim = claim?;
        core.counters.claims.fetch_add(1, Relaxed);
        core.counters.conflicts.fetch_add(claim.conflicts as u64, Relaxed);

        let position = |job: &ClaimedJob| Position { due_at: job.due_at, seq: job.ticket.seq };
        let any_dry = self.lanes.advance(&plan, claim.jobs.iter().map(|job| (job.slice, position(job))));
        self.pace.claimed(claim.jobs.len(), any_dry);
        claim
            .jobs
            .sort_by_key(|job| (std::cmp::Reverse(plan.slices[job.slice].lane.priority), position(job)));
        core.budget
            .charge_inline(claim.jobs.iter().filter_map(|job| job.payload.as_ref()).map(String::len).sum());
        let tasks: Vec<_> = claim.jobs.into_iter().map(|job| self.task(job, &plan, valid_until)).collect();
        self.claimant.add(tasks.iter().map(|task| task.lease.clone()));
        core.dispatch(room.crew, tasks);
        Ok(())
    }

    fn task(&self, job: ClaimedJob, plan: &Plan, valid_until: Instant) -> Task {
        let lease = Lease {
            ticket: job.ticket,
            kind: self.kind,
            lane: plan.slices[job.slice].lane.clone(),
            due_at: job.due_at,
            attempts: job.attempts,
            crashes: job.crashes,
            retry: job.retry,
            valid_until: AtomicInstant::new(valid_until),
            signs: Default::default(),
        };
        let handler = plan.targets[job.slice].handler;
        let standing = super::suspects::standing(job.crashes, self.core.handlers[handler].at_most_once);
        Task::new(lease.into(), handler, standing, job.payload)
    }

    /// Frees the rows that carry this instance's id without its knowing, so that they need not wait to expire.
    fn release_unconfirmed(&mut self) -> Result<()> {
        let core = &self.core;
        let known: HashSet<_> =
            core.leases.unsettled().iter().map(|lease| (lease.ticket.id, lease.ticket.version)).collect();
        self.attempt(|| {
            let mut releases = core.store.locked_here(self.kind)?;
            releases.retain(|(ticket, _)| !known.contains(&(ticket.id, ticket.version)));
            // Even with nothing to free, only a write shows that the outage is over.
            core.store.write(releases).and_then(|_| core.store.heartbeat(core.registration.clone()))
        })?;
        self.is_unconfirmed = false;
        Ok(())
    }

    fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.core.acquisition[self.kind as usize].attempt(call)
    }
}
