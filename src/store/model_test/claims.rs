//! A game's polls and claims, which must take exactly the jobs that the model says are free.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::expected::{Job, Lock, PORT_QUEUE};
use super::moves::{HANDLED, HOUR, TENANTS, handled_types};
use super::{Claimed, Game, OWNERS, PORT_SESSIONS, TENANT_SESSIONS};
use crate::model::{Claim, ClaimRequest, ClaimedJob, Flags, JobKind, Lane, PollRequest, Rotation, Slice};
use crate::time::DbTime;

fn is_in(job: &Job, lane: &Lane) -> bool {
    (job.spec.queue.as_str(), job.spec.job_type, job.spec.priority)
        == (lane.queue.as_str(), lane.job_type.as_str(), lane.priority)
}

impl Game {
    pub(super) fn poll_and_claim(&mut self) {
        let kind =
            self.pick([JobKind::Async, JobKind::Async, JobKind::Async, JobKind::Timer, JobKind::Service]);
        let (owner, most) = (self.random.usize(..OWNERS), self.random.usize(1..6));
        self.claim(owner, kind, most, |_| true);
    }

    pub(super) fn claim(&mut self, owner: usize, kind: JobKind, most: usize, is_wanted: fn(&Lane) -> bool) {
        let (hour, take_expired, spare_own) = (self.expected.hour, !self.one_in(3), self.one_in(4));
        let is_expired = move |lock: Lock| take_expired && lock.ends <= hour;
        let may_take = move |lock: Lock| is_expired(lock) && !(spare_own && lock.owner == owner);
        let request = PollRequest {
            kind,
            job_types: handled_types().into(),
            take_expired,
            depth: 8,
            horizon: HOUR * 999,
        };
        let mut poll = self.stores[owner].poll(request).unwrap();
        let lanes = self.expected.jobs.values().filter(|job| {
            kind.states().contains(&job.state)
                && job.lock.is_none_or(is_expired)
                && HANDLED.contains(&job.spec.job_type)
        });
        let name = |lane: &Lane| {
            (lane.queue.to_string(), lane.job_type.to_string(), lane.priority, lane.has_tenants)
        };
        assert_eq!(
            BTreeSet::from_iter(poll.heads.iter().map(|(lane, _)| name(lane))),
            lanes
                .map(|job| (
                    job.spec.queue.clone(),
                    job.spec.job_type.to_owned(),
                    job.spec.priority,
                    job.spec.tenant.is_some()
                ))
                .collect()
        );
        poll.heads.retain(|(lane, _)| is_wanted(lane));
        poll.heads.sort_by_key(|(lane, _)| name(lane));
        self.random.shuffle(&mut poll.heads);
        let Some((first @ Lane { has_port, has_tenants, .. }, _)) = poll.heads.first().cloned() else {
            return;
        };
        let mut rotation = Rotation::default();
        let twin = Lane { has_tenants: false, ..first.clone() };
        rotation.without_tenant = poll.heads.iter().find(|(lane, _)| *lane == twin).map(|&(_, head)| head);
        poll.heads.retain(|(lane, _)| {
            if has_tenants { *lane == first } else { lane.has_port == has_port && !lane.has_tenants }
        });
        let slice =
            |(lane, from)| Slice { may_skip: true, lane: Arc::new(lane), from, limit: most.max(4) - 1 };
        let (slices, lock_hours): (Vec<_>, _) =
            (poll.heads.into_iter().map(slice).collect(), self.random.u32(1..3));

        let (mut room, has_jobs_without_tenant) = (most, rotation.without_tenant.is_some());
        if has_port {
            let in_port = self.expected.jobs.values_mut().filter(|job| job.spec.queue == PORT_QUEUE);
            let (revoked, in_flight): (Vec<_>, Vec<_>) =
                in_port.filter(|job| job.lock.is_some()).partition(|job| job.lock.is_some_and(may_take));
            room = room.min(PORT_SESSIONS - in_flight.len());
            for job in revoked {
                job.take_lock_away();
                *self.seen.entry("revoked").or_default() += 1;
            }
        }
        let expired_by = if take_expired { poll.now } else { DbTime::default() };
        let (lock_time, inline_bytes) = (HOUR * lock_hours, 99);
        let request = ClaimRequest {
            kind,
            slices: slices.clone(),
            rotation,
            most,
            per_query: if self.one_in(3) { self.random.usize(1..=most) } else { most },
            lock_time,
            expired_by,
            spare_own,
            inline_bytes,
        };
        let Claim { jobs: claimed, allowance, .. } = self.stores[owner].claim(request).unwrap();
        if has_tenants {
            self.check_turns(&first, &claimed, (room, has_jobs_without_tenant), may_take);
        } else {
            room = room.min(self.allowance(&first, None));
        }
        assert_eq!(allowance.map(|it| it.unwrap_or(0)), has_port.then_some(room), "the port's allowance");
        for (index, slice) in slices.iter().enumerate().filter(|_| !has_tenants) {
            let mut free = Vec::from_iter(self.expected.jobs.iter().filter(|(_, job)| {
                job.state == kind.into()
                    && is_in(job, &slice.lane)
                    && job.due.0 <= hour
                    && job.lock.is_none_or(may_take)
            }));
            free.sort_by_key(|(_, job)| job.due);
            let taken: Vec<_> =
                claimed.iter().filter(|job| job.slice == index).map(|job| job.token.id).collect();
            assert!(
                taken.iter().all(|id| free.iter().any(|(free, _)| *free == id)),
                "a claim took a job that was not free"
            );
            assert_eq!(taken.len(), free.len().min(slice.limit).min(room), "a claim left jobs behind");
            let is_in_order =
                taken.iter().all(|id| self.expected.jobs[id].due <= free[taken.len() - 1].1.due);
            assert!(is_in_order || kind == JobKind::Service, "a claim passed over an earlier job");
            room -= taken.len();
        }
        for job in &claimed {
            let expected = self.expected.jobs.get_mut(&job.token.id).unwrap();
            let has_started = expected.has_started;
            expected.take_lock_away();
            expected.has_started = has_started;
            self.record_claim(owner, job, lock_hours);
        }
    }

    /// How many more jobs a tenant may have locked in a lane's queue.
    fn allowance(&self, lane: &Lane, tenant: Option<&str>) -> usize {
        let is_in_flight =
            |job: &&Job| job.lock.is_some() && job.spec.queue == PORT_QUEUE && job.spec.tenant == tenant;
        match lane.has_port {
            _ if tenant.is_some_and(|it| self.expected.stopped_tenants.contains(it)) => 0,
            true => TENANT_SESSIONS - self.expected.jobs.values().filter(is_in_flight).count(),
            false => usize::MAX,
        }
    }

    /// Each tenant must get its first free jobs, within its limits, and none a second before each has had one.
    fn check_turns(
        &mut self,
        lane: &Lane,
        claimed: &[ClaimedJob],
        (mut room, has_jobs_without_tenant): (usize, bool),
        may_take: impl Fn(Lock) -> bool,
    ) {
        let (mut able, mut served, mut taken_in_all) = (0, 0, 0);
        for tenant in TENANTS.map(Some).into_iter().chain([None]) {
            let is_free = |job: &Job| job.state.is_async() && job.lock.is_none_or(&may_take);
            let own = self
                .expected
                .jobs
                .iter()
                .filter(|(_, job)| job.spec.tenant == tenant && is_in(job, lane) && is_free(job));
            let (taken, left): (Vec<_>, Vec<_>) =
                own.partition(|(id, _)| claimed.iter().any(|job| job.token.id == **id));
            let allowed = self.allowance(lane, tenant);
            assert!(taken.len() <= allowed, "{tenant:?} got more than its limit");
            assert!(taken.iter().all(|(_, job)| left.iter().all(|(_, later)| job.due <= later.due)));
            // These get their turn on the poll's word, even if all that it saw were locks which the claim must spare.
            if tenant.is_none() && has_jobs_without_tenant && allowed > 0 && taken.len() + left.len() == 0 {
                room = room.saturating_sub(1);
            }
            able += usize::from(allowed > 0 && taken.len() + left.len() > 0);
            (served, taken_in_all) = (served + usize::from(!taken.is_empty()), taken_in_all + taken.len());
            let notes = [("turn", !taken.is_empty()), ("held", allowed == 0 && !left.is_empty())];
            notes.into_iter().filter(|&(_, has_happened)| has_happened).for_each(|(what, _)| self.note(what));
        }
        assert_eq!(taken_in_all, claimed.len(), "a claim took a job that was not free");
        assert!(claimed.len() <= room);
        assert_eq!(served, able.min(room), "a tenant missed its turn");
    }

    pub(super) fn record_claim(&mut self, owner: usize, claimed: &ClaimedJob, lock_hours: u32) {
        let ClaimedJob { token, attempts, crashes, flags, .. } = *claimed;
        let job = self.expected.jobs.get_mut(&token.id).unwrap();
        job.lock = Some(Lock { owner, ends: self.expected.hour + lock_hours });
        assert_eq!((token.version, attempts, crashes), (job.version, job.attempts, job.crashes));
        assert_eq!(
            (flags.contains(Flags::CANCELLED), flags.contains(Flags::RECORDS_START)),
            (job.is_cancelled, job.records_start)
        );
        assert_eq!(
            (claimed.payload.as_ref(), claimed.series.is_some()),
            (Some(&job.spec.payload), job.spec.firings.is_some())
        );
        assert_eq!(claimed.tenant.as_ref().map(|it| it.as_str()), job.spec.tenant);
        let plan = claimed.series.as_deref().map(|series| series.as_ref().unwrap().plan(DbTime::now(), HOUR));
        self.claims.push(Claimed { owner, token, crashes, plan });
    }
}
