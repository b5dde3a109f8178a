//! What an executor's threads share, and the two ways by which jobs move between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::attempt::Alarm;
use super::budget::Budget;
use super::capacity::Capacity;
use super::completion::Outbox;
use super::handler::{Crew, Registered};
use super::health::Activity;
use super::lease::{Lease, Leases};
use super::pool::{Pool, Sizes};
use super::renewal::Liveness;
use super::runtime::AsyncRuntime;
use super::suspects::Quarantine;
use super::sync::{Latch, Threads};
use super::task::Task;
use super::{Blueprint, Wakeups, worker};
use crate::config::{AcquisitionConfig, ExecutorConfig};
use crate::job::JobType;
use crate::store::{Kind, Registration, Store, Write};

pub(super) struct Core {
    pub config: ExecutorConfig,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    /// Sorted by job type, as `job_types` is.
    pub handlers: Vec<Registered>,
    pub job_types: Arc<[JobType]>,
    pub registration: Arc<Registration>,

    pub capacity: Capacity,
    pub budget: Budget,
    pub pools: [Arc<Pool<Task>>; 2],
    pub quarantine: Quarantine,
    pub outbox: Outbox,
    pub leases: Arc<Leases>,
    pub liveness: Liveness,

    pub threads: Threads,
    pub runtime: AsyncRuntime,
    pub stopping: Latch,
    pub alarm: Arc<Alarm>,

    pub acquisition: [Activity; 2],
    pub renewal: Activity,
    pub completion: Activity,
    pub starting: Activity,
    pub hiring: Activity,
    pub counters: Counters,
}

#[derive(Default)]
pub(super) struct Counters {
    pub claims: AtomicU64,
    pub conflicts: AtomicU64,
    pub finished: AtomicU64,
    /// For each crew, the jobs that workers have taken from the queue.
    pub started: [AtomicU64; 2],
}

impl Core {
    pub fn new(blueprint: Blueprint) -> Self {
        let Blueprint { config, instance_name, store, wakeups, mut handlers, runtime } = blueprint;
        handlers.sort_by(|a, b| a.job_type.cmp(&b.job_type));
        let job_types: Vec<_> = handlers.iter().map(|handler| handler.job_type.clone()).collect();
        let threads =
            Sizes { core: config.core_threads, max: config.max_threads, keep_alive: config.keep_alive };
        let tasks = Sizes { core: 0, max: config.max_async_handlers, keep_alive: Duration::ZERO };
        Self {
            handlers,
            job_types: job_types.as_slice().into(),
            registration: Registration { name: instance_name, job_types, timeout: config.instance_timeout }
                .into(),
            capacity: Capacity::new(&config, wakeups.clone()),
            budget: Budget::default(),
            pools: [threads, tasks].map(|sizes| Pool::new(sizes, config.queue_size)),
            quarantine: Quarantine::default(),
            outbox: Outbox::default(),
            leases: Arc::default(),
            liveness: Liveness::new(&config),
            threads: Threads::default(),
            runtime: AsyncRuntime::new(runtime),
            stopping: Latch::default(),
            alarm: Alarm::new(store.can_be_partitioned()).into(),
            acquisition: Kind::ALL
                .map(|kind| Activity::new(format!("acquiring {} jobs", kind.name()), &config)),
            renewal: Activity::new("renewing locks", &config),
            completion: Activity::new("saving outcomes", &config),
            starting: Activity::new("starting jobs", &config),
            hiring: Activity::new("growing the pool", &config),
            counters: Counters::default(),
            config,
            store,
            wakeups,
        }
    }

    pub fn acquisition_config(&self, kind: Kind) -> AcquisitionConfig {
        match kind {
            Kind::Async => self.config.async_jobs,
            Kind::Timer => self.config.timer_jobs,
        }
    }

    /// Queues jobs for which room is reserved.
    pub fn dispatch(self: &Arc<Self>, crew: Crew, tasks: impl IntoIterator<Item = Task>) {
        self.pools[crew as usize].push(tasks, &|worker| worker::hire(self, crew, worker));
        // These may have slipped in behind shutdown's own emptying of the queue.
        if self.stopping.is_open() {
            self.release_queued(crew);
        }
    }

    /// Ends a job's stay with the workers. With no write, its row needs nothing more.
    pub fn conclude(&self, task: &Task, write: Option<Write>, run_time: Option<Duration>) {
        let crew = self.handlers[task.handler].crew();
        self.budget.refund(task.charge);
        self.capacity.ended(crew);
        match write {
            Some(write) => self.outbox.post(&task.lease, write, run_time.map(|time| (crew, time))),
            None => {
                run_time.into_iter().for_each(|time| self.capacity.observe(crew, 1, time));
                self.settle(&task.lease);
            }
        }
    }

    pub fn settle(&self, lease: &Lease) {
        self.capacity.saved();
        self.leases.settle(lease);
    }

    pub fn note_lost(&self, lease: &Lease) {
        self.counters.conflicts.fetch_add(1, Relaxed);
        log::debug!("job {} is no longer this instance's, so its outcome here is dropped", lease.ticket.id);
    }

    pub fn release_queued(&self, crew: Crew) {
        for task in self.pools[crew as usize].take_queued() {
            self.capacity.left_queue();
            self.conclude(&task, Some(task.lease.release()), None);
        }
    }
}
