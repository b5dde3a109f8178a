//! What an executor's threads share, and how a job leaves the workers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use crate::config::ExecutorConfig;
use crate::executor::policy::{
    Budget, Capacity, Charge, Liveness, PoolKind, Quarantine, Ranking, SourceId, StartRule,
};
use crate::executor::signal::{AsyncRuntime, AtomicInstant, Latch, SourceSignal, Threads, Wakeups};
use crate::executor::state::{
    Gathering, JobSource, Lease, Leases, Observers, Outbox, Pool, Registered, ServiceHealth, SharingQueue,
    Sizes, StepEnding, StopSignal, TransactionalStep, Watcher,
};
use crate::job::{QueueName, Tally};
use crate::model::{Lane, Load, RunOutcome};
use crate::store::{Registration, Store};
use crate::time::DbTime;

/// The job pool's first source.
pub(crate) const ASYNC_SOURCE: SourceId = 0;
const WORKFLOW_READS: usize = 4;

/// Everything that an executor is made from.
pub(crate) struct ExecutorSpec {
    pub config: ExecutorConfig,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    pub listens: bool,
    pub registration: Arc<Registration>,
    /// Sorted by job type.
    pub handlers: Arc<[Registered]>,
    pub watchers: Vec<Watcher>,
    /// The one or two sources of its jobs. Any that reads rows reads them from `store`.
    pub sources: Vec<JobSource>,
    /// Wakes the thread that releases jobs waiting for keys and joins. Only the job pool's executor has that thread.
    pub resolver_signal: Option<Arc<SourceSignal>>,
    pub runtime: Arc<AsyncRuntime>,
    /// Opens as shutdown begins. An engine's executors share it.
    pub stopping: Arc<Latch>,
}

/// A claimed job on its way through the queue.
pub(crate) struct QueuedJob {
    pub lease: Arc<Lease>,
    pub start_rule: StartRule,
    /// `None` while it is still in the database, and again once the handler has it.
    pub payload: Option<String>,
    pub charge: Charge,
    /// Whether it takes a worker's place by itself. The jobs of a batch share one.
    pub has_place: bool,
    /// The other jobs of its batch, if it is the first.
    pub followers: Vec<QueuedJob>,
}

impl QueuedJob {
    /// Itself and its followers.
    pub fn into_batch(mut self) -> impl Iterator<Item = Self> {
        let followers = std::mem::take(&mut self.followers);
        [self].into_iter().chain(followers)
    }
}

pub(crate) struct ExecutorState {
    pub config: ExecutorConfig,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    /// Sorted by job type.
    pub handlers: Arc<[Registered]>,
    pub sources: Vec<JobSource>,
    pub resolver_signal: Option<Arc<SourceSignal>>,
    pub registration: Arc<Registration>,

    pub capacity: Capacity,
    pub ranking: Arc<Ranking>,
    pub budget: Budget,
    /// Whether the last claim came back full, and its thread has not slept since.
    pub is_claiming: AtomicBool,
    /// Set while the async acquisition thread sleeps with nothing to claim: the database's clock and this machine's
    /// at its last poll. Only then may new jobs be claimed inline.
    pub idle_since_poll: Mutex<Option<(DbTime, Instant)>>,
    /// Read-locked by each inline claim, so that taking the write lock waits for all of them.
    pub inline_claims: RwLock<()>,
    /// For each source, whether a statement that locks jobs has failed in a way that may still have committed.
    pub unconfirmed: [AtomicBool; 2],
    pub pools: [Arc<Pool<QueuedJob>>; 2],
    pub gathering: Gathering,
    /// Until then, sharing commits is paused.
    pub shares_commits_from: AtomicInstant,
    /// These have left the job pool's queue, and still count as queued.
    pub sharing_jobs: SharingQueue<QueuedJob>,
    pub sharing_steps: SharingQueue<Box<dyn TransactionalStep>>,
    pub quarantine: Quarantine,
    pub outbox: Outbox,
    /// Many workflows can wake at once, and must not each take a thread to wait for a connection.
    pub workflow_reads: Semaphore,
    pub leases: Arc<Leases>,
    pub liveness: Arc<Liveness>,

    pub threads: Threads,
    pub runtime: Arc<AsyncRuntime>,
    pub stopping: Arc<Latch>,
    pub stop_signal: Arc<StopSignal>,

    pub acquisition: Vec<ServiceHealth>,
    pub renewal: ServiceHealth,
    pub completion: ServiceHealth,
    pub refusals: ServiceHealth,
    pub starting: ServiceHealth,
    pub spawning: ServiceHealth,
    pub resolving: ServiceHealth,
    pub inbox: ServiceHealth,
    /// By queue, the outcomes that their ports have not heard of.
    tallies: Mutex<HashMap<QueueName, Tally>>,
    /// The ports' queues in which a job has settled since their last claim or sweep, and when the first did.
    pub stale_slots: Mutex<HashMap<QueueName, Instant>>,
    pub counters: Counters,
    pub observers: Observers,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub claims: AtomicU64,
    pub conflicts: AtomicU64,
    pub finished: AtomicU64,
    pub late_firings: AtomicU64,
    /// For each pool, the jobs that workers have taken from the queue.
    pub started: [AtomicU64; 2],
}

impl ExecutorState {
    pub fn new(spec: ExecutorSpec, leader: Option<&Self>) -> Self {
        let ExecutorSpec {
            config,
            store,
            wakeups,
            registration,
            handlers,
            watchers,
            sources,
            resolver_signal,
            runtime,
            stopping,
            ..
        } = spec;
        let threads =
            Sizes { core: config.core_threads, max: config.max_threads, keep_alive: config.keep_alive };
        let async_tasks = Sizes { core: 0, max: config.max_async_handlers, keep_alive: Duration::ZERO };
        // Beyond the room that it has reserved, each source's claim may bring one batch's worth of jobs that must run
        // alone, and close a batch of each handler.
        let batch_sizes = handlers.iter().filter_map(|handler| Some(handler.batching?.most));
        let places = config.queue_size + 2 * (batch_sizes.clone().max().unwrap_or(0) + batch_sizes.count());
        Self {
            observers: Observers::new(watchers, &handlers),
            handlers,
            registration,
            capacity: Capacity::new(&config, sources.iter().map(|source| source.signal.clone()).collect()),
            ranking: Ranking::new(sources.len()).into(),
            budget: Budget::default(),
            is_claiming: false.into(),
            idle_since_poll: Mutex::default(),
            inline_claims: RwLock::default(),
            unconfirmed: Default::default(),
            pools: [threads, async_tasks].map(|sizes| Pool::new(sizes, places)),
            gathering: Gathering::default(),
            sharing_jobs: SharingQueue::new(store.most_transactions()),
            sharing_steps: SharingQueue::new(store.most_transactions()),
            shares_commits_from: AtomicInstant::new(Instant::now()),
            quarantine: Quarantine::default(),
            outbox: Outbox::default(),
            workflow_reads: Semaphore::new(WORKFLOW_READS),
            leases: Arc::default(),
            liveness: leader.map_or_else(|| Liveness::new(&config).into(), |leader| leader.liveness.clone()),
            threads: Threads::default(),
            runtime,
            stop_signal: StopSignal::new(stopping.clone(), !store.is_embedded()).into(),
            stopping,
            acquisition: sources
                .iter()
                .map(|source| ServiceHealth::new(format!("acquiring {} jobs", source.name()), &config))
                .collect(),
            renewal: ServiceHealth::new("renewing locks", &config),
            completion: ServiceHealth::new("saving outcomes", &config),
            refusals: ServiceHealth::new("saving an outcome", &config),
            starting: ServiceHealth::new("starting jobs", &config),
            spawning: ServiceHealth::new("growing the pool", &config),
            resolving: ServiceHealth::new("releasing waiting jobs", &config),
            inbox: ServiceHealth::new("taking jobs from the inbox", &config),
            tallies: Mutex::default(),
            stale_slots: Mutex::default(),
            counters: Counters::default(),
            config,
            store,
            wakeups,
            sources,
            resolver_signal,
        }
    }

    pub fn load(&self) -> Load {
        let ExecutorConfig { max_threads, max_async_handlers, queue_size, .. } = self.config;
        let (threads, queued) = (
            self.pools[PoolKind::Threads as usize].workers(),
            PoolKind::ALL.into_iter().map(|pool| self.queued(pool)).sum(),
        );
        Load { threads, max_threads, max_async_handlers, queued, queue_size, held: self.leases.count() }
    }

    pub fn queued(&self, pool: PoolKind) -> usize {
        self.pools[pool as usize].queued()
            + if pool == PoolKind::Threads { self.sharing_jobs.len() } else { 0 }
    }

    pub fn heartbeat(&self) -> crate::Result<()> {
        self.store.heartbeat(self.registration.clone(), self.load())
    }

    /// Repeats a call that a job needs in order to go on, for as long as it may.
    pub fn persist<T>(
        &self,
        may_go_on: impl Fn() -> bool,
        mut call: impl FnMut() -> crate::Result<T>,
    ) -> Option<T> {
        while may_go_on() {
            match self.starting.attempt(&mut call) {
                Ok(value) => return Some(value),
                Err(_) => drop(self.stopping.wait(self.starting.pause())),
            }
        }
        None
    }

    pub fn handler_of(&self, lane: &Lane) -> Option<usize> {
        self.handlers.binary_search_by_key(&&lane.job_type, |handler| &handler.job_type).ok()
    }

    /// Frees a job's place in its pool, and sends its outcome to be saved. `None` means that the job's own
    /// transaction has finished it.
    pub fn conclude(&self, job: &QueuedJob, outcome: Option<RunOutcome>, run_time: Option<Duration>) {
        let pool = self.handlers[job.lease.handler].pool();
        self.tally(&job.lease.lane, outcome.as_ref());
        self.budget.refund(job.charge);
        if job.has_place {
            self.capacity.free_place(pool);
        }
        self.capacity.ended();
        let run_time = run_time.filter(|_| job.has_place);
        match (outcome.map(|outcome| job.lease.ending(outcome)), &self.sources[job.lease.source_id].memory) {
            (Some(write), None) => {
                return self.outbox.post(&job.lease, write, run_time.map(|time| (pool, time)));
            }
            (Some(write), Some(memory)) => {
                self.counters.finished.fetch_add(write.is_success().into(), Relaxed);
                memory.write(job.lease.token, write);
            }
            (None, _) => {}
        }
        run_time.into_iter().for_each(|time| self.capacity.observe(pool, 1, time));
        self.settle(&job.lease);
    }

    pub fn settle(&self, lease: &Lease) {
        self.capacity.saved();
        self.leases.settle(lease);
        self.free_slot(&lease.lane);
    }

    /// Notes an outcome for the lane's port, if it has one. `None` is a job that its own transaction has finished.
    pub fn tally(&self, lane: &Lane, outcome: Option<&RunOutcome>) {
        let has_failed = outcome.is_some_and(|outcome| outcome.failure().is_some());
        if lane.has_port && (has_failed || matches!(outcome, None | Some(RunOutcome::Finished(_)))) {
            self.tallies.lock().entry(lane.queue.clone()).or_default().add(has_failed);
        }
    }

    /// Tells those who wait for the lane's port, if it has one, that a job's lock has ended.
    pub fn free_slot(&self, lane: &Lane) {
        if lane.has_port {
            self.stale_slots.lock().entry(lane.queue.clone()).or_insert_with(Instant::now);
            self.sources.iter().for_each(|source| source.signal.slot_freed(&lane.queue));
            self.wakeups.slot_freed_for_workers(&lane.queue);
        }
    }

    /// Readies a lane's port for a claim. Failures are reported first, or a port that they should pause would admit more
    /// jobs. An error is ignored, because the claim reports the same outage.
    pub fn before_claim(&self, lane: &Lane) {
        if lane.has_port {
            let _ = self.report_to_ports();
            self.stale_slots.lock().remove(&lane.queue);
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

    pub fn release_queued(&self, pool: PoolKind) {
        let sharing = (pool == PoolKind::Threads).then(|| self.sharing_jobs.take_all());
        for first in sharing.into_iter().flatten().chain(self.pools[pool as usize].take_queued()) {
            if !first.has_place {
                self.capacity.free_place(pool);
            }
            for job in first.into_batch() {
                self.capacity.left_queue();
                self.conclude(&job, Some(job.lease.release()), None);
            }
        }
    }

    /// Gives back every job and step that has not reached a worker, as shutdown does.
    pub fn release_unstarted(&self) {
        self.sharing_steps.take_all().into_iter().for_each(|step| step.end(StepEnding::Withheld));
        for job in self.gathering.take(None).into_iter().flatten() {
            self.conclude(&job, Some(job.lease.release()), None);
        }
        PoolKind::ALL.into_iter().for_each(|pool| self.release_queued(pool));
    }
}
