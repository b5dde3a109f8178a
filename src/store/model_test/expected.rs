//! What the tables should hold, kept in plain maps. It is written from the rules in docs/architecture.md, and must not
//! call `transition`, or it would share that function's mistakes.

use std::collections::{BTreeMap, BTreeSet};

use super::workflows::expected::{Flow, NEVER, SideTables};
use crate::job::JobId;
use crate::model::{JobState, State};

pub const PORT_QUEUE: &str = "port";

/// A job as it is enqueued.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub job_type: &'static str,
    pub queue: String,
    pub tenant: Option<&'static str>,
    pub priority: i32,
    pub delay: Option<u32>,
    pub payload: String,
    /// The key, and whether its order is strict.
    pub exclusive: Option<(String, bool)>,
    /// The key, and whether the job replaces its holder.
    pub unique: Option<(String, bool)>,
    /// Whether it is debounced with a longest wait that equals its delay, so that no such update can put it off.
    pub has_longest_wait: bool,
    pub members: Option<Vec<JobId>>,
    pub has_follow_up: bool,
    /// The tenant of the enqueue that gave the job its follow-up.
    pub follow_ups_tenant: Option<&'static str>,
    /// How many firings a timer or a task has. All of them are overdue.
    pub firings: Option<u32>,
    pub is_task: bool,
    pub keeps_result: bool,
    /// The workflow that waits for it.
    pub parent: Option<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lock {
    pub owner: usize,
    /// The hour from which it counts as expired.
    pub ends: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Join {
    pub unfinished: BTreeSet<JobId>,
    pub has_lost_member: bool,
    /// A member has died or been lost at some time. The resolver may act on that even after the member is revived.
    pub may_die: bool,
    /// The job that this one follows, and whether that has ended at some time.
    pub predecessor: Option<(JobId, bool)>,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub spec: Spec,
    pub state: State,
    /// The hour, and the step at which it was set.
    pub due: (u32, usize),
    pub arrival: usize,
    pub lock: Option<Lock>,
    pub version: i64,
    pub attempts: u32,
    pub crashes: u32,
    pub errors: usize,
    pub has_key: bool,
    pub is_cancelled: bool,
    pub records_start: bool,
    pub has_started: bool,
    pub has_died: bool,
    pub join: Option<Join>,
    pub flow: Flow,
}

/// How a lock ends. Delays are in hours.
#[derive(Clone, Copy, Debug)]
pub enum End {
    Finish,
    Retry(u32),
    Snooze(u32),
    Defer(u32),
    Release {
        crashes: u32,
        is_a_crash: bool,
    },
    Die,
    Park(u32),
    Afresh,
    /// After a failure, or else after a cancellation.
    Compensated {
        has_failed: bool,
    },
}

#[derive(Default)]
pub struct Expected {
    pub jobs: BTreeMap<JobId, Job>,
    pub unique_keys: BTreeMap<String, JobId>,
    pub lost: BTreeSet<JobId>,
    /// Jobs that the store makes by itself, with ids that only it knows, and whether each is a dead letter.
    pub unnamed: Vec<(Spec, Option<(u32, usize)>)>,
    pub side: SideTables,
    /// The jobs whose mail the resolver has yet to look at.
    pub mail_rechecks: BTreeSet<JobId>,
    pub stopped_tenants: BTreeSet<&'static str>,
    pub history_hours: u32,
    pub hour: u32,
    pub step: usize,
    arrivals: usize,
}

impl Job {
    pub fn key(&self) -> Option<&str> {
        self.spec.exclusive.as_ref().map(|(key, _)| key.as_str())
    }

    fn is_strict(&self) -> bool {
        self.spec.exclusive.as_ref().is_some_and(|(_, is_strict)| *is_strict)
    }

    pub fn holds_key(&self) -> bool {
        self.has_key
            && matches!(
                self.state,
                State::Async | State::Timer | State::Dead | State::TenantAsync | State::TenantTimer
            )
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Dead | State::Finished | State::Cancelled)
    }

    pub fn visible(&self, hour: u32) -> JobState {
        match self.state {
            State::Dead => JobState::Dead,
            State::Finished => JobState::Finished,
            State::Cancelled => JobState::Cancelled,
            State::Suspended | State::Spent => JobState::Suspended,
            State::Joining => JobState::Waiting,
            _ if self.lock.is_some_and(|lock| lock.ends > hour) => JobState::Running,
            _ if self.due.0 == NEVER => JobState::Waiting,
            _ if self.due.0 > hour => JobState::Scheduled,
            State::Waiting | State::KeyTimer => JobState::Waiting,
            _ => JobState::Ready,
        }
    }

    /// Ends a lock that its owner has not ended, which counts as a crash twice at most.
    pub fn take_lock_away(&mut self) {
        self.crashes += u32::from(self.lock.is_some() && self.crashes < 2);
        self.unlock();
    }

    pub fn unlock(&mut self) {
        (self.lock, self.has_started, self.version) = (None, false, self.version + 1);
    }

    fn run_again(&mut self, now: (u32, usize)) {
        self.due = now;
        self.state = self.state_in_line(self.holds_key(), now.0);
    }

    /// The state of a job whose join, if it has one, is out of the way.
    fn state_in_line(&self, held_key: bool, hour: u32) -> State {
        match () {
            () if self.spec.queue == super::SCHEDULER_QUEUE => State::Service,
            () if self.key().is_some() && !(held_key && (self.due.0 <= hour || self.is_strict())) => {
                waiting(self.due.0 > hour)
            }
            () => self.spec.free_state(self.due.0 > hour),
        }
    }
}

impl Spec {
    /// The state of a job that nothing holds back but its time.
    fn free_state(&self, is_timer: bool) -> State {
        match (self.tenant, is_timer) {
            (None, false) => State::Async,
            (None, true) => State::Timer,
            (Some(_), false) => State::TenantAsync,
            (Some(_), true) => State::TenantTimer,
        }
    }
}

/// The state of a job that needs its key.
fn waiting(is_timer: bool) -> State {
    if is_timer { State::KeyTimer } else { State::Waiting }
}

impl Expected {
    pub fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).unwrap()
    }

    pub fn in_hours(&self, hours: u32) -> (u32, usize) {
        (self.hour + hours, self.step)
    }

    pub fn insert(&mut self, id: JobId, spec: Spec, predecessor: Option<JobId>) {
        let mut join = (spec.members.is_some() || predecessor.is_some()).then(Join::default);
        if let Some(join) = &mut join {
            join.predecessor = predecessor.map(|id| (id, false));
            for member in spec.members.iter().flatten() {
                let state = self.jobs.get(member).map(|job| job.state);
                join.has_lost_member |=
                    self.lost.contains(member) && state.is_none_or(|it| it == State::Cancelled);
                join.may_die |= join.has_lost_member || state == Some(State::Dead);
                join.unfinished.extend(state.filter(|state| !State::ENDED.contains(state)).map(|_| member));
            }
        }
        let state = match () {
            () if spec.firings.is_some() => State::Service,
            () if join.is_some() => State::Joining,
            () if spec.exclusive.is_some() => waiting(spec.delay.is_some()),
            () => spec.free_state(spec.delay.is_some()),
        };
        self.unique_keys.extend(spec.unique.clone().map(|(key, _)| (key, id)));
        self.arrivals += 1;
        let job = Job {
            state,
            due: self.in_hours(spec.delay.unwrap_or(0)),
            arrival: self.arrivals,
            lock: None,
            version: 0,
            attempts: 0,
            crashes: 0,
            errors: 0,
            has_key: spec.exclusive.is_some(),
            is_cancelled: false,
            records_start: spec.unique.as_ref().is_some_and(|(_, replaces)| *replaces),
            has_started: false,
            has_died: false,
            join,
            flow: Flow { keeps_result: spec.keeps_result, ..Flow::default() },
            spec,
        };
        self.jobs.insert(id, job);
    }

    /// Returns the id that stands for the new job.
    pub fn enqueue(&mut self, id: JobId, spec: Spec) -> JobId {
        let holder =
            spec.unique.as_ref().and_then(|(key, replaces)| Some((*self.unique_keys.get(key)?, *replaces)));
        let (hour, due) = (self.hour, self.in_hours(spec.delay.unwrap_or(0)));
        match holder {
            None => self.insert(id, spec, None),
            Some((holder, false)) => {
                self.job(holder).flow.keeps_result |= spec.keeps_result && spec.parent.is_none();
                return holder;
            }
            Some((holder, true)) => {
                let job = self.job(holder);
                let is_capped = job.spec.has_longest_wait && spec.has_longest_wait && job.attempts == 0;
                let keeps_lock = job.has_started || !job.records_start || is_capped && job.due.0 <= hour;
                let is_running = job.visible(hour) == JobState::Running && keeps_lock;
                let due = if is_capped { due.min(job.due) } else { due };
                let key = |spec: &Spec| spec.exclusive.clone().map(|(key, _)| key);
                let differs =
                    spec.members.is_some() || key(&spec).is_some_and(|new| Some(new) != key(&job.spec));
                if is_running || differs || job.flow.has_history || job.spec.parent.is_some() {
                    self.insert(id, spec, Some(holder));
                    return id;
                }
                job.flow.keeps_result |= spec.keeps_result;
                if spec.has_follow_up {
                    (job.spec.has_follow_up, job.spec.follow_ups_tenant) = (true, spec.follow_ups_tenant);
                    job.has_died = false;
                }
                job.spec.exclusive = spec.exclusive.or(job.spec.exclusive.take());
                let Spec { job_type, queue, tenant, priority, payload, has_longest_wait, .. } = spec;
                job.spec =
                    Spec { job_type, queue, tenant, priority, payload, has_longest_wait, ..job.spec.clone() };
                job.take_lock_away();
                (job.attempts, job.crashes, job.records_start, job.due) = (0, 0, true, due);
                if job.state != State::Suspended {
                    self.place(holder);
                }
                return holder;
            }
        }
        id
    }

    pub fn place(&mut self, id: JobId) {
        let hour = self.hour;
        let job = self.job(id);
        let may_wait =
            matches!(job.state, State::Joining | State::Suspended | State::Dead) && !job.holds_key();
        job.state = if job.join.is_some() && may_wait {
            State::Joining
        } else {
            job.state_in_line(job.holds_key(), hour)
        };
    }

    pub fn end_lock(&mut self, id: JobId, end: End) {
        let (hour, step) = (self.hour, self.step);
        let job = self.job(id);
        job.unlock();
        job.crashes = match end {
            End::Release { crashes, is_a_crash } => crashes.min(job.crashes + u32::from(is_a_crash)),
            End::Defer(_) => job.crashes,
            _ => 0,
        };
        let was_notified = job.flow.is_notified;
        (job.flow.is_parked, job.flow.is_notified) = (false, false);
        let end = match end {
            _ if job.is_cancelled && !job.flow.has_history => return self.remove(id, State::Cancelled),
            End::Compensated { has_failed } if job.is_cancelled || !has_failed => {
                return self.remove(id, State::Cancelled);
            }
            End::Compensated { .. } => End::Die,
            End::Finish | End::Afresh | End::Snooze(_) if job.is_cancelled => {
                return job.run_again((hour, step));
            }
            End::Park(hours) => {
                (job.attempts, job.flow.is_parked) = (0, !was_notified);
                if was_notified {
                    return job.run_again((hour, step));
                }
                End::Snooze(hours)
            }
            End::Afresh => {
                (job.attempts, job.flow.has_history, job.spec.payload) = (0, true, format!("[{step}]"));
                job.run_again((hour, step));
                return self.rewind(id, 0);
            }
            end => end,
        };
        let has_failed = matches!(end, End::Retry(_) | End::Die);
        (job.attempts, job.errors) =
            (job.attempts + u32::from(has_failed), job.errors + usize::from(has_failed));
        match end {
            End::Release { .. } => {}
            End::Park(_) | End::Afresh | End::Compensated { .. } => {
                unreachable!("these are dealt with above")
            }
            End::Finish | End::Die if job.spec.firings.is_some_and(|left| left > 1 || job.spec.is_task) => {
                let copy = Spec { priority: 0, firings: None, is_task: false, ..job.spec.clone() };
                let dead_firing = has_failed.then_some((copy, Some((job.attempts, job.errors))));
                job.spec.firings = job.spec.firings.map(|left| left - 1);
                job.state = if job.spec.firings == Some(0) { State::Spent } else { State::Service };
                (job.attempts, job.errors, job.due) = (0, 0, (hour, step));
                self.unnamed.extend(dead_firing);
            }
            End::Finish => self.remove(id, State::Finished),
            End::Die => {
                let keeps_key = job.is_strict();
                self.die(id, keeps_key);
            }
            End::Retry(hours) | End::Snooze(hours) | End::Defer(hours) => {
                job.due = (hour.saturating_add(hours), step);
                let keeps_key = job.is_strict() || matches!(end, End::Defer(_));
                job.state = match job.state {
                    State::Service => State::Service,
                    _ if job.has_key && !keeps_key => waiting(hours > 0),
                    _ => job.spec.free_state(true),
                };
            }
        }
    }

    fn die(&mut self, id: JobId, keeps_key: bool) {
        let now = self.in_hours(0);
        let job = self.job(id);
        (job.state, job.due, job.has_key) = (State::Dead, now, job.has_key && keeps_key);
        let tenant = job.spec.follow_ups_tenant;
        if job.spec.has_follow_up && !std::mem::replace(&mut job.has_died, true) {
            self.unnamed.push((Spec { tenant, ..super::follow_up() }, None));
        }
        self.tell_joins(id, |join| join.may_die = true);
        self.report(id, State::Dead);
    }

    /// Ends a job for good, as finished or cancelled.
    pub fn remove(&mut self, id: JobId, state: State) {
        let (now, is_kept) = (self.in_hours(0), self.history_hours > 0);
        let job = self.job(id);
        (job.state, job.due, job.has_key, job.is_cancelled) = (state, now, false, false);
        let flow = job.flow;
        job.flow = Flow { keeps_result: flow.keeps_result, has_history: flow.has_history, ..Flow::default() };
        self.report(id, state);
        self.tidy_up(id, flow, !is_kept);
        if state == State::Finished {
            self.tell_joins(id, |join| _ = join.unfinished.remove(&id));
        } else {
            self.lose(id);
        }
        if !is_kept {
            self.jobs.remove(&id);
        }
    }

    pub fn lose(&mut self, id: JobId) {
        self.lost.insert(id);
        self.tell_joins(id, |join| {
            join.unfinished.remove(&id);
            (join.has_lost_member, join.may_die) = (true, true);
        });
    }

    /// Follows any end of a job. That also frees its unique key.
    fn tell_joins(&mut self, id: JobId, tell: impl Fn(&mut Join)) {
        self.unique_keys.retain(|_, holder| *holder != id);
        for join in self.jobs.values_mut().filter_map(|job| job.join.as_mut()) {
            join.predecessor = join.predecessor.map(|(it, has_ended)| (it, has_ended || it == id));
            if join.unfinished.contains(&id) {
                tell(join);
            }
        }
    }

    /// The job that is next on a key, unless the key is held.
    pub fn next_on(&self, key: &str) -> Option<JobId> {
        let on_key = || self.jobs.iter().filter(|(_, job)| job.key() == Some(key));
        let due = on_key().filter(|(_, job)| {
            matches!(job.state, State::Waiting | State::KeyTimer) && job.due.0 <= self.hour
        });
        let first = due.min_by_key(|(_, job)| (-job.spec.priority, job.arrival));
        first.map(|(&id, _)| id).filter(|_| !on_key().any(|(_, job)| job.holds_key()))
    }

    /// Follows the store, which has given this job its key at a moment of its choice.
    pub fn grant(&mut self, id: JobId) {
        assert_eq!(self.next_on(self.jobs[&id].key().unwrap()), Some(id), "a key went to the wrong job");
        let job = self.job(id);
        job.unlock();
        job.state = job.spec.free_state(false);
    }

    /// Follows the store, which has moved this timer into line at a moment of its choice.
    pub fn promote(&mut self, id: JobId) {
        let hour = self.hour;
        let job = self.job(id);
        assert!(job.due.0 <= hour, "a timer was moved into line early");
        job.unlock();
        job.state = if job.state == State::KeyTimer { State::Waiting } else { State::TenantAsync };
    }

    /// Follows the store, which has started or failed this join at a moment of its choice.
    pub fn settle(&mut self, id: JobId, has_died: bool) {
        let hour = self.hour;
        let job = self.job(id);
        job.unlock();
        let join = job.join.as_ref().unwrap();
        if has_died {
            assert!(join.may_die, "a join died without cause: {join:?}");
            job.errors += 1;
            return self.die(id, false);
        }
        let is_free = join.predecessor.is_none_or(|(_, has_ended)| has_ended);
        assert!(
            is_free && join.unfinished.is_empty() && !join.has_lost_member,
            "a join started early: {join:?}"
        );
        job.state = job.state_in_line(false, hour);
    }

    /// Once the resolver is idle, no job may be left waiting that could go on.
    pub fn assert_settled(&self) {
        for (id, job) in &self.jobs {
            assert_eq!(job.key().and_then(|key| self.next_on(key)), None, "a free key was not granted");
            assert!(
                !State::PROMOTED.contains(&job.state) || job.due.0 > self.hour,
                "the timer {id} is stuck"
            );
            let Some(join) = job.join.as_ref().filter(|_| job.state == State::Joining) else { continue };
            let is_active = |id: &JobId| self.jobs.get(id).is_some_and(|job| !job.is_over());
            let waits = !join.unfinished.is_empty() || join.predecessor.is_some_and(|(id, _)| is_active(&id));
            let has_reason = waits && !join.has_lost_member;
            assert!(has_reason && join.unfinished.iter().all(is_active), "the join {id} is stuck: {join:?}");
        }
    }
}
