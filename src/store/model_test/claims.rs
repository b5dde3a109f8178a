//! A game's polls and claims, which must take exactly the jobs that the model says are free.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::expected::{Job, Lock, PORT_QUEUE};
use super::moves::{HANDLED, HOUR, handled_types};
use super::{Claimed, Game, OWNERS, PORT_SESSIONS};
use crate::model::{Claim, ClaimRequest, ClaimedJob, Flags, JobKind, Lane, PollRequest, Slice};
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
        let request = PollRequest { kind, job_types: handled_types().into(), take_expired, depth: 8 };
        let mut poll = self.stores[owner].poll(request).unwrap();
        let lanes = self.expected.jobs.values().filter(|job| {
            job.state == kind.into()
                && job.lock.is_none_or(is_expired)
                && HANDLED.contains(&job.spec.job_type)
        });
        let name = |lane: &Lane| (lane.queue.to_string(), lane.job_type.to_string(), lane.priority);
        assert_eq!(
            BTreeSet::from_iter(poll.heads.iter().map(|(lane, _)| name(lane))),
            lanes
                .map(|job| (job.spec.queue.clone(), job.spec.job_type.to_owned(), job.spec.priority))
                .collect()
        );
        poll.heads.retain(|(lane, _)| is_wanted(lane));
        poll.heads.sort_by_key(|(lane, _)| name(lane));
        self.random.shuffle(&mut poll.heads);
        let Some(has_port) = poll.heads.first().map(|(lane, _)| lane.has_port) else { return };
        poll.heads.retain(|(lane, _)| lane.has_port == has_port);
        let slice =
            |(lane, from)| Slice { may_skip: true, lane: Arc::new(lane), from, limit: most.max(4) - 1 };
        let (slices, lock_hours): (Vec<_>, _) =
            (poll.heads.into_iter().map(slice).collect(), self.random.u32(1..3));

        let mut room = most;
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
            most,
            lock_time,
            expired_by,
            spare_own,
            inline_bytes,
        };
        let Claim { jobs: claimed, allowance, .. } = self.stores[owner].claim(request).unwrap();
        assert_eq!(allowance.map(|it| it.unwrap_or(0)), has_port.then_some(room), "the port's allowance");
        for (index, slice) in slices.iter().enumerate() {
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
        let plan = claimed.series.as_deref().map(|series| series.as_ref().unwrap().plan(DbTime::now(), HOUR));
        self.claims.push(Claimed { owner, token, crashes, plan });
    }
}
