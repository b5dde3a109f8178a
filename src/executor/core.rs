//! What an executor's threads share, and the two ways by which jobs move between them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::attempt::Alarm;
use super::budget::Budget;
use super::capacity::{Capacity, Seat};
use super::completion::Outbox;
use super::handler::{Crew, Registered};
use super::health::Activity;
use super::lease::{Claimant, Lease, Leases};
use super::observers::Observers;
use super::pool::{Pool, Sizes};
use super::renewal::Liveness;
use super::runtime::AsyncRuntime;
use super::suspects::Quarantine;
use super::sync::{Latch, Threads};
use super::task::Task;
use super::{Blueprint, Doorbell, Feed, Wakeups, worker};
use crate::config::ExecutorConfig;
use crate::job::{QueueName, Tally};
use crate::model::{Lane, Load, RunOutcome};
use crate::store::{Registration, Store};
use crate::time::DbTime;

/// The job pool's first feed.
pub(super) const ASYNC_SEAT: Seat = 0;

pub(super) struct Core {
    pub config: ExecutorConfig,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    /// Sorted by job type.
    pub handlers: Arc<[Registered]>,
    pub feeds: Vec<Feed>,
    pub gate: Option<Arc<Doorbell>>,
    /// For a follower, until its renewal thread takes it: what keeps its leader from ending.
    pub leader: Mutex<Option<Claimant>>,
    pub registration: Arc<Registration>,

    pub capacity: Capacity,
    pub budget: Budget,
    /// Whether the last claim came back full, and its thread has not slept since.
    pub is_claiming: AtomicBool,
    /// While the async thread sleeps with no job in sight: the database's clock and this machine's at its last poll.
    pub idle_since_poll: Mutex<Option<(DbTime, Instant)>>,
    /// Read-locked by each opening that is under way.
    pub openings: RwLock<()>,
    /// By seat: a statement that locks jobs has failed in a way that may still have committed.
    pub unconfirmed: [AtomicBool; 2],
    pub pools: [Arc<Pool<Task>>; 2],
    pub quarantine: Quarantine,
    pub outbox: Outbox,
    pub leases: Arc<Leases>,
    pub liveness: Arc<Liveness>,

    pub threads: Threads,
    pub runtime: Arc<AsyncRuntime>,
    pub stopping: Latch,
    pub alarm: Arc<Alarm>,

    pub acquisition: Vec<Activity>,
    pub renewal: Activity,
    pub completion: Activity,
    pub starting: Activity,
    pub hiring: Activity,
    pub gatekeeping: Activity,
    pub inbox: Activity,
    /// By queue, the outcomes that their ports have not heard of.
    tallies: Mutex<HashMap<QueueName, Tally>>,
    pub counters: Counters,
    pub observers: Observers,
}

#[derive(Default)]
pub(super) struct Counters {
    pub claims: AtomicU64,
    pub conflicts: AtomicU64,
    pub finished: AtomicU64,
    pub late_firings: AtomicU64,
    /// For each crew, the jobs that workers have taken from the queue.
    pub started: [AtomicU64; 2],
}

impl Core {
    pub fn new(blueprint: Blueprint, leader: Option<&Self>) -> Self {
        let Blueprint {
            config, store, wakeups, registration, handlers, watchers, feeds, gate, runtime, ..
        } = blueprint;
        let threads =
            Sizes { core: config.core_threads, max: config.max_threads, keep_alive: config.keep_alive };
        let tasks = Sizes { core: 0, max: config.max_async_handlers, keep_alive: Duration::ZERO };
        Self {
            observers: Observers::new(watchers, &handlers),
            handlers,
            registration,
            leader: Mutex::new(leader.map(|leader| leader.leases.claimant())),
            capacity: Capacity::new(&config, feeds.iter().map(|feed| feed.doorbell.clone()).collect()),
            budget: Budget::default(),
            is_claiming: false.into(),
            idle_since_poll: Mutex::default(),
            openings: RwLock::default(),
            unconfirmed: Default::default(),
            pools: [threads, tasks].map(|sizes| Pool::new(sizes, config.queue_size)),
            quarantine: Quarantine::default(),
            outbox: Outbox::default(),
            leases: Arc::default(),
            liveness: leader.map_or_else(|| Liveness::new(&config).into(), |leader| leader.liveness.clone()),
            threads: Threads::default(),
            runtime,
            stopping: Latch::default(),
            alarm: Alarm::new(!store.is_embedded()).into(),
            acquisition: feeds
                .iter()
                .map(|feed| Activity::new(format!("acquiring {} jobs", feed.name()), &config))
                .collect(),
            renewal: Activity::new("renewing locks", &config),
            completion: Activity::new("saving outcomes", &config),
            starting: Activity::new("starting jobs", &config),
            hiring: Activity::new("growing the pool", &config),
            gatekeeping: Activity::new("releasing waiting jobs", &config),
            inbox: Activity::new("taking jobs from the inbox", &config),
            tallies: Mutex::default(),
            counters: Counters::default(),
            config,
            store,
            wakeups,
            feeds,
            gate,
        }
    }

    pub fn load(&self) -> Load {
        let ExecutorConfig { max_threads, max_async_handlers, queue_size, .. } = self.config;
        let (threads, queued) =
            (self.pools[Crew::Threads as usize].workers(), self.pools.iter().map(|pool| pool.queued()).sum());
        Load { threads, max_threads, max_async_handlers, queued, queue_size, held: self.leases.count() }
    }

    pub fn heartbeat(&self) -> crate::Result<()> {
        self.store.heartbeat(self.registration.clone(), self.load())
    }

    pub fn handler_of(&self, lane: &Lane) -> Option<usize> {
        self.handlers.binary_search_by_key(&&lane.job_type, |handler| &handler.job_type).ok()
    }

    /// Queues jobs for which room is reserved.
    pub fn dispatch(self: &Arc<Self>, crew: Crew, tasks: impl IntoIterator<Item = Task>) {
        self.pools[crew as usize].push(tasks, &|worker| worker::hire(self, crew, worker));
        // These may have slipped in behind shutdown's own emptying of the queue.
        if self.stopping.is_open() {
            self.release_queued(crew);
        }
    }

    /// Ends a job's stay with the workers. With no outcome, its own transaction has finished it.
    pub fn conclude(&self, task: &Task, outcome: Option<RunOutcome>, run_time: Option<Duration>) {
        let crew = self.handlers[task.lease.handler].crew();
        let has_failed = outcome.as_ref().is_some_and(|outcome| outcome.failure().is_some());
        if task.lease.lane.has_port && (has_failed || matches!(outcome, None | Some(RunOutcome::Finished))) {
            self.tallies.lock().entry(task.lease.lane.queue.clone()).or_default().add(has_failed);
        }
        self.budget.refund(task.charge);
        self.capacity.ended(crew);
        match (outcome.map(|outcome| task.lease.ending(outcome)), &self.feeds[task.lease.seat].memory) {
            (Some(write), None) => {
                return self.outbox.post(&task.lease, write, run_time.map(|time| (crew, time)));
            }
            (Some(write), Some(memory)) => {
                self.counters.finished.fetch_add(write.is_success().into(), Relaxed);
                memory.write(task.lease.token, write);
            }
            (None, _) => {}
        }
        run_time.into_iter().for_each(|time| self.capacity.observe(crew, 1, time));
        self.settle(&task.lease);
    }

    pub fn settle(&self, lease: &Lease) {
        self.capacity.saved();
        self.leases.settle(lease);
        if lease.lane.has_port {
            self.feeds.iter().for_each(|feed| feed.doorbell.slot_freed());
        }
    }

    /// A tally that cannot be written is dropped: it is only statistics, and failures during an outage prove nothing.
    pub fn report_to_ports(&self) -> crate::Result<()> {
        let tallies = std::mem::take(&mut *self.tallies.lock());
        tallies.into_iter().try_for_each(|(queue, tally)| self.store.report_to_port(queue, tally))
    }

    pub fn note_lost(&self, lease: &Lease) {
        self.counters.conflicts.fetch_add(1, Relaxed);
        log::debug!("job {} is no longer this instance's, so its outcome here is dropped", lease.token.id);
    }

    pub fn release_queued(&self, crew: Crew) {
        for task in self.pools[crew as usize].take_queued() {
            self.capacity.left_queue();
            self.conclude(&task, Some(task.lease.release()), None);
        }
    }
}
