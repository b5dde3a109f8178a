//! The operations of a game. Each is made on the store and on the model, and checks what the store answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chrono::Utc;

use super::expected::{End, Job, Lock, PORT_QUEUE, Spec};
use super::workflows::expected::NEVER;
use super::{Claimed, Game, OWNERS, SCHEDULER_QUEUE, follow_up};
use crate::job::{Failure, JobId, JobType, Missed, NewJob, QueueName, Series};
use crate::model::{
    Action, ClaimedJob, JobFilter, JobKind, LARGE_CLAIM, LockToken, RunOutcome, State, SuccessorRequest,
    Write,
};
use crate::store::pool::{Access, Caller};
use crate::store::{NotCommitted, TimerRow, Via};
use crate::time::{DbTime, micros};

pub const HOUR: Duration = Duration::from_secs(3600);
pub const TENANTS: [&str; 3] = ["s", "t", "t2"];
pub const HANDLED: [&str; 2] = ["a", "b"];

pub fn new_job(spec: &Spec) -> NewJob {
    let mut job =
        NewJob::from_json(spec.job_type, &spec.payload).queue(spec.queue.clone()).priority(spec.priority);
    job = spec.tenant.into_iter().fold(job, NewJob::tenant);
    job = spec.delay.into_iter().fold(job, |job, hours| job.after(HOUR * hours));
    job = spec.members.iter().fold(job, |job, members| job.after_all(members.clone()));
    job = match spec.exclusive.clone() {
        Some((key, true)) => job.exclusive_in_strict_order(key),
        Some((key, false)) => job.exclusive(key),
        None => job,
    };
    job = match spec.unique.clone() {
        Some((key, true)) if spec.has_longest_wait => {
            let quiet = HOUR * spec.delay.unwrap_or(0);
            job.debounce(key, quiet, quiet)
        }
        Some((key, true)) => job.unique_replacing(key),
        Some((key, false)) => job.unique(key).business_key("order"),
        None => job,
    };
    job = if spec.keeps_result { job.keep_result() } else { job };
    if spec.has_follow_up { job.on_dead(new_job(&follow_up())) } else { job }
}

pub fn handled_types() -> Vec<JobType> {
    HANDLED.iter().map(|name| name.parse().unwrap()).collect()
}

impl Game {
    pub(super) fn one_in(&mut self, chances: u8) -> bool {
        self.random.u8(..chances) == 0
    }

    pub(super) fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.usize(..N)]
    }

    /// Mostly a job that exists, and sometimes a recent one that may be gone.
    pub(super) fn some_id(&mut self) -> Option<JobId> {
        if self.one_in(5) {
            return self.random.choice(&self.ids[self.ids.len().saturating_sub(40)..]).copied();
        }
        self.random.choice(self.expected.jobs.keys()).copied()
    }

    /// Mostly jobs that are about to run. With members of any kind, nearly every join would die.
    fn some_members(&mut self) -> BTreeSet<JobId> {
        let ready = self.expected.jobs.iter().filter(|(_, job)| job.state.is_async());
        let count = self.random.usize(1..3);
        let mut members = BTreeSet::from_iter(self.random.choose_multiple(ready.map(|(&id, _)| id), count));
        members.extend(self.one_in(5).then(|| self.some_id()).flatten());
        members
    }

    pub(super) fn some_spec(&mut self, place: usize) -> Spec {
        let members = self.one_in(4).then(|| self.some_members());
        let tenant = self.one_in(2).then(|| self.pick(TENANTS));
        Spec {
            tenant,
            follow_ups_tenant: tenant,
            job_type: if self.one_in(20) { "never handled" } else { self.pick(["a", "a", "b"]) },
            queue: self.pick(["p", "p", PORT_QUEUE]).to_owned(),
            priority: self.pick([0, 0, 0, -1]),
            delay: self.one_in(4).then(|| self.random.u32(..3)),
            payload: format!("[{}, {place}]", self.expected.step),
            exclusive: self.one_in(2).then(|| (self.pick(["k", "l", "m"]).to_owned(), self.one_in(3))),
            unique: self.one_in(3).then(|| (self.pick(["u", "v", "w", "x"]).to_owned(), !self.one_in(4))),
            members: members.map(Vec::from_iter).filter(|members| !members.is_empty()),
            has_follow_up: self.one_in(4),
            keeps_result: self.one_in(4),
            ..Spec::default()
        }
    }

    pub(super) fn enqueue(&mut self) {
        let mut specs: Vec<_> = (0..self.random.usize(1..5)).map(|place| self.some_spec(place)).collect();
        // A replacement that finds its holder locked is rare by chance alone.
        let locked = self.expected.unique_keys.iter().find(|(_, id)| self.expected.jobs[id].lock.is_some());
        specs[0].unique = locked.map(|(key, _)| (key.clone(), true)).or(specs[0].unique.take());
        for spec in specs.iter_mut().filter(|spec| matches!(spec.unique, Some((_, true)))) {
            spec.has_longest_wait = self.one_in(2);
            spec.delay = spec.delay.or(spec.has_longest_wait.then_some(0));
        }
        // A successor is stored after the other jobs of its call, so those that may make one go last.
        specs.sort_by_key(|spec| {
            spec.unique.as_ref().is_some_and(|(key, _)| self.expected.unique_keys.contains_key(key))
        });
        let successors = self.seen.get("successor").copied();
        self.enqueue_all(specs);
        // Left to chance, the running job would nearly always end before the resolver looked at its successor.
        if self.seen.get("successor").copied() != successors && !self.one_in(3) {
            self.resolve_fully();
        }
    }

    fn enqueue_all(&mut self, specs: Vec<Spec>) {
        let mut jobs: Vec<_> = specs.iter().map(|spec| new_job(spec).into_valid().unwrap()).collect();
        jobs.iter_mut().for_each(|job| job.inherit(None));
        let stand_ins = self.stores[self.random.usize(..OWNERS)].insert(jobs.clone()).unwrap();
        for ((job, spec), stand_in) in jobs.iter().zip(specs).zip(stand_ins) {
            let replaces = spec
                .unique
                .as_ref()
                .is_some_and(|(key, it)| *it && self.expected.unique_keys.contains_key(key));
            assert_eq!(stand_in, self.expected.enqueue(job.id, spec));
            self.ids.push(stand_in);
            if replaces {
                self.note(if stand_in == job.id { "successor" } else { "replaced" });
            }
        }
    }

    /// Starts a timer or a task whose firings are all overdue, so that a jump of the clock need not move its series.
    pub(super) fn start_series(&mut self) {
        let (id, firings, is_task) = (JobId::generate(), self.random.u32(1..4), self.one_in(3));
        let schedule = format!("R{firings}/2001-01-01T00:00:00Z/PT1M").parse().unwrap();
        let before_the_first = DbTime::at_or_after("2000-01-01T00:00:00Z".parse().unwrap());
        let series = match is_task {
            true => Series::declare("task".parse().unwrap(), schedule, Missed::All, true, before_the_first),
            false => Series::start(schedule, Missed::All, before_the_first),
        };
        let (queue, payload) = (SCHEDULER_QUEUE.to_owned(), format!("[{}]", self.expected.step));
        let job_type = "a".parse().unwrap();
        let timer = TimerRow {
            id,
            queue: QueueName::stored(queue.clone()),
            job_type,
            payload: payload.clone(),
            retry: None,
            series,
        };
        match is_task {
            true => self.stores[0].declare_task(id, move |_| timer.clone(), |_, _, _| {}).unwrap(),
            false => drop(self.stores[0].insert(vec![timer.into_job()]).unwrap()),
        }
        let (priority, firings) = (is_task.into(), Some(firings));
        self.expected.insert(
            id,
            Spec { job_type: "a", queue, priority, payload, firings, is_task, ..Spec::default() },
            None,
        );
        self.ids.push(id);
    }

    pub(super) fn end_series(&mut self) {
        let series = self.expected.jobs.iter().filter(|(_, job)| job.spec.firings.is_some());
        let Some((&id, job)) = self.random.choice(series.collect::<Vec<_>>()) else { return };
        let (is_task, is_over) = (job.spec.is_task, job.is_over());
        let has_ended = self.stores[0].delete_timer(&mut Via::Engine, id, is_task).unwrap();
        if is_task {
            self.expected.delete(id);
        }
        assert_eq!(has_ended, is_task || !is_over && self.expected.cancel_at_once(id));
    }

    /// Mostly a current claim, and sometimes a stale one or one in another owner's hands.
    pub(super) fn some_claim(&mut self) -> Option<Claimed> {
        let recent = &self.claims[self.claims.len().saturating_sub(20)..];
        let wants_current = self.random.u8(..4) > 0;
        let fitting: Vec<_> =
            recent.iter().filter(|it| !wants_current || self.is_current(it.owner, it.token)).collect();
        let claim = *self.random.choice(fitting)?;
        Some(Claimed {
            owner: if self.one_in(10) { self.random.usize(..OWNERS) } else { claim.owner },
            ..claim
        })
    }

    pub(super) fn is_current(&self, owner: usize, token: LockToken) -> bool {
        let job = self.expected.jobs.get(&token.id);
        job.is_some_and(|job| {
            job.version == token.version && job.lock.is_some_and(|lock| lock.owner == owner)
        })
    }

    pub(super) fn write(&mut self) {
        let Some(Claimed { owner, .. }) = self.some_claim() else { return };
        let claims: BTreeMap<_, _> =
            (0..4).filter_map(|_| self.some_claim()).map(|it| (it.token.id, it)).collect();
        let writes = claims.into_values().map(|claim| (claim.token, self.some_write(claim))).collect();
        self.write_all(owner, writes);
    }

    fn some_write(&mut self, claim: Claimed) -> (Write, Option<End>) {
        let job = self.expected.jobs.get(&claim.token.id);
        let failure = Box::new(Failure::new(job.map_or(0, |job| job.attempts) + 1, "no luck"));
        let (has_history, may_be_workflow) =
            (job.is_some_and(|job| job.flow.has_history), self.may_be_workflow(&claim));
        let hours = self.pick([0, 0, 1]);
        let (outcome, end) = match self.random.u8(..if has_history {
            24
        } else if may_be_workflow {
            17
        } else {
            15
        }) {
            0..3 => (RunOutcome::Finished(None), End::Finish),
            3..5 => (RunOutcome::Finished(Some("7".into())), End::Finish),
            14 => return (Write::Progress("1".into()), None),
            15..17 => return (Write::Checkpoint(self.plain_checkpoint(claim.token).into()), None),
            17..20 => (RunOutcome::Parked(DbTime::NEVER), End::Park(NEVER)),
            20..22 => (RunOutcome::Parked(DbTime::now() + HOUR * hours), End::Park(hours)),
            22 => (RunOutcome::Compensated(Some(failure)), End::Compensated { has_failed: true }),
            23 => (RunOutcome::Compensated(None), End::Compensated { has_failed: false }),
            5 => return (Write::Renew(HOUR * self.random.u32(1..3)), None),
            6 | 7 => return (Write::Start { crashes: self.random.u32(..6) }, None),
            8 => (RunOutcome::Retry(failure, HOUR * hours), End::Retry(hours)),
            9 => (RunOutcome::Snoozed(HOUR * hours), End::Snooze(hours)),
            10 => (RunOutcome::Deferred(HOUR * hours), End::Defer(hours)),
            11 if self.one_in(2) => {
                (RunOutcome::ConnectionLost { crashes: 4 }, End::Release { crashes: 4, is_a_crash: true })
            }
            11 => {
                let crashes = claim.crashes;
                (RunOutcome::Released { crashes }, End::Release { crashes, is_a_crash: false })
            }
            _ => (RunOutcome::Dead(failure), End::Die),
        };
        (Write::End(outcome, claim.plan.map(Box::new)), Some(end))
    }

    pub(super) fn write_all(&mut self, owner: usize, writes: Vec<(LockToken, (Write, Option<End>))>) {
        let (most, job_types) = (self.random.usize(..3), handled_types());
        let request = SuccessorRequest { most, lock_time: HOUR, inline_bytes: 99, job_types, queues: None };
        let sent = writes.iter().map(|(token, (write, _))| (*token, write.clone())).collect();
        let written = self.stores[owner].write(sent, request).unwrap();
        let mut writes: Vec<_> = writes.into_iter().zip(written.write_results).collect();
        // A fast path finishes jobs, and passes their keys on, before the other writes of the group are made.
        let has_taken = !written.taken.jobs.is_empty();
        writes.sort_by_key(|((_, (write, _)), _)| !write.is_plain_finish());
        let mut taken = has_taken.then_some(written.taken.jobs);
        for ((token, (write, end)), result) in writes {
            if !write.is_plain_finish() {
                self.take_successors(owner, taken.take());
            }
            assert_eq!(result, self.expected_result(owner, token, &write), "{write:?}");
            let is_valid = result.is_written();
            self.note(if is_valid { "written" } else { "lost" });
            let hour = self.expected.hour;
            let Some(job) = self.expected.jobs.get_mut(&token.id).filter(|_| is_valid) else { continue };
            match write {
                Write::Renew(time) => {
                    job.lock = Some(Lock { owner, ends: hour + time.div_duration_f32(HOUR) as u32 })
                }
                Write::Progress(_) => {}
                Write::Checkpoint(_) => self.expected.append(token.id, None),
                Write::Start { crashes } => (job.crashes, job.has_started) = (crashes, true),
                Write::End(_, plan) => {
                    self.expected.end_lock(token.id, end.unwrap());
                    plan.into_iter().for_each(|_| self.note("fired"));
                }
            }
        }
        self.take_successors(owner, taken);
    }

    fn take_successors(&mut self, owner: usize, taken: Option<Vec<ClaimedJob>>) {
        for job in taken.into_iter().flatten() {
            assert_ne!(
                self.expected.jobs[&job.token.id].spec.queue, PORT_QUEUE,
                "a job slipped past its port"
            );
            self.expected.grant(job.token.id);
            self.record_claim(owner, &job, 1);
            self.note("taken with the key");
        }
    }

    /// Finishes one job or a batch. The transaction commits only if it can finish all of them.
    pub(super) fn finish_in_transaction(&mut self) {
        let Some(first @ Claimed { owner, .. }) = self.some_claim() else { return };
        let mut batch = BTreeMap::from([(first.token.id, first)]);
        let others: Vec<_> = (0..self.pick([0, 0, 6])).filter_map(|_| self.some_claim()).collect();
        batch.extend(others.into_iter().filter(|it| it.owner == owner).map(|it| (it.token.id, it)));
        let finish = |it: &Claimed| (it.token, Write::End(RunOutcome::Finished(None), it.plan.map(Box::new)));
        let ended = self.stores[owner].transaction(
            None,
            &|| false,
            |_| Ok::<_, ()>(()),
            |()| batch.values().map(finish),
        );
        let is_lost =
            |it: &Claimed| !self.is_current(owner, it.token) || self.expected.jobs[&it.token.id].is_cancelled;
        let lost =
            Vec::from_iter(batch.values().enumerate().filter(|(_, it)| is_lost(it)).map(|(place, _)| place));
        match ended.unwrap().unwrap() {
            Err(NotCommitted::LockLost(places)) => assert_eq!(places, lost),
            ended => {
                assert!(ended.is_ok() && lost.is_empty());
                batch.keys().for_each(|&id| self.expected.end_lock(id, End::Finish));
                self.note(if batch.len() > 1 { "batch" } else { "transaction" });
            }
        }
    }

    /// Tries actions until one fits, so that rare states get their share.
    pub(super) fn act(&mut self) {
        let Some(id) = self.some_id() else { return };
        let (hours, priority, attempts) =
            (self.random.u32(..3), self.random.i32(-1..1), self.random.u32(..3));
        let mut actions = [
            Action::RunNow,
            Action::Reschedule(Utc::now() + HOUR * hours),
            Action::SetPriority(priority),
            Action::SetAttempts(attempts),
            Action::Cancel,
            Action::Terminate,
            Action::Suspend,
            Action::Resume,
            Action::Revive,
            Action::Revive,
            Action::Delete,
        ];
        self.random.shuffle(&mut actions);
        actions.into_iter().take(3).any(|action| self.apply(id, action, hours));
    }

    fn apply(&mut self, id: JobId, action: Action, hours: u32) -> bool {
        let store = &self.stores[self.random.usize(..OWNERS)];
        let (changed, refusal) = store.apply(&mut Via::Engine, &JobFilter::id(id), action, None).unwrap();
        let before = self.expected.jobs.get(&id).cloned();
        assert_eq!(
            changed == 1,
            self.expected.act(id, action, hours),
            "{action:?} on {before:?}: {refusal:?}"
        );
        changed == 1
    }

    /// Gets rid of a few jobs, so that the table stays small enough for its jobs to meet.
    pub(super) fn clear_up(&mut self) {
        for id in self.random.choose_multiple(self.expected.jobs.keys().copied(), 3) {
            let job = self.expected.jobs.get(&id);
            let unfinished =
                if job.is_some_and(|job| job.is_cancelled) { Action::Terminate } else { Action::Cancel };
            self.apply(id, if job.is_some_and(Job::is_over) { Action::Delete } else { unfinished }, 0);
        }
    }

    /// Makes one round, and says whether another is due.
    pub(super) fn resolve(&mut self) -> bool {
        self.hold_back_mail();
        self.stores[self.random.usize(..OWNERS)]
            .resolve()
            .unwrap()
            .again_in
            .is_some_and(|delay| delay < HOUR / 2)
    }

    pub(super) fn resolve_fully(&mut self) {
        while self.resolve() {
            self.compare();
        }
        self.expected.assert_settled();
    }

    pub(super) fn stop_or_start_a_tenant(&mut self) {
        let (tenant, is_stopped) = (self.pick(TENANTS), self.one_in(3));
        self.stores[0].edit_tenant(tenant.parse().unwrap(), move |it| it.is_stopped = is_stopped).unwrap();
        self.expected.stopped_tenants.remove(tenant);
        self.expected.stopped_tenants.extend(is_stopped.then_some(tenant));
    }

    pub(super) fn jump(&mut self) {
        self.expected.hour += 1;
        self.shift_times(1);
    }

    pub(super) fn shift_times(&self, hours: u32) {
        let by = micros(HOUR * hours);
        let lock = format!(
            ", locked_until = CASE WHEN locked_until > 0 THEN locked_until - {by} ELSE locked_until END"
        );
        for (table, more) in [("{jobs}", lock.as_str()), ("{nudges}", "")] {
            self.execute(format!(
                "UPDATE {table} SET due_at = due_at - {by}{more} WHERE due_at NOT IN (0, {{NEVER}})"
            ));
        }
    }

    pub(super) fn execute(&self, statement: String) {
        self.stores[0]
            .call(Caller::Client, Access::Write, move |conn| conn.execute(conn.sql(&statement, [])))
            .unwrap();
    }

    pub(super) fn change_and_prune_history(&mut self) {
        let (hours, hour) = (self.pick([0, 0, 1, 2]), self.expected.hour);
        self.stores[0].declare_history(HOUR * hours, true).unwrap();
        self.expected.history_hours = hours;
        let expires_results = self.one_in(3);
        if expires_results {
            self.execute("UPDATE {results} SET expires_at = 1 WHERE expires_at > 1".to_owned());
        }
        self.stores[1].prune().unwrap();
        let old = self
            .expected
            .jobs
            .iter()
            .filter(|(_, job)| State::ENDED.contains(&job.state) && job.due.0 + hours <= hour);
        for id in Vec::from_iter(old.map(|(&id, _)| id)) {
            self.expected.delete(id);
            self.note("pruned");
        }
        if expires_results {
            self.expected.expire_results();
        }
    }

    /// Large claims and large groups of outcomes have fast paths of their own. One job is cancelled while it is locked,
    /// in half of the batches, so that those paths must also back out.
    pub(super) fn drain_a_large_batch(&mut self) {
        if self.expected.history_hours > 0 {
            return;
        }
        let spec =
            Spec { job_type: "b", queue: "large".to_owned(), payload: "0".to_owned(), ..Spec::default() };
        let (size, owner, first) = (LARGE_CLAIM + 10, self.random.usize(..OWNERS), self.claims.len());
        self.enqueue_all(vec![spec; size]);
        self.ids.truncate(self.ids.len() - size);
        self.claim(owner, JobKind::Async, size + 1, |lane| lane.queue.as_str() == "large");
        let claims = self.claims.split_off(first);
        if self.one_in(2) {
            self.apply(claims[size / 2].token.id, Action::Cancel, 0);
        }
        let finish = (Write::End(RunOutcome::Finished(None), None), Some(End::Finish));
        self.write_all(owner, claims.iter().map(|claim| (claim.token, finish.clone())).collect());
        self.note("large");
    }
}
