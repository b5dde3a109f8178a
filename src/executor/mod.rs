//! Runs jobs: acquisition, the queue and its pools, lock renewal and completion.
//!
//! `docs/architecture.md` follows a job through these parts.

mod acquisition;
mod attempt;
mod budget;
mod capacity;
mod completion;
mod core;
mod handler;
mod health;
mod hoarding;
mod lanes;
mod lease;
mod outcome;
mod pace;
mod pool;
pub(crate) mod program;
mod renewal;
mod runtime;
mod suspects;
mod sync;
mod task;
mod wakeups;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use serde::Serialize;

use self::acquisition::Acquisition;
pub(crate) use self::attempt::Attempt;
pub use self::attempt::StopReason;
use self::core::Core;
use self::handler::Crew;
pub(crate) use self::handler::{Registered, Runner};
pub use self::health::{Health, LastError, Progress, RunningJob};
use self::lease::Lease;
pub(crate) use self::wakeups::Wakeups;
use crate::config::ExecutorConfig;
use crate::error::Result;
use crate::job::JobType;
use crate::store::{Kind, Store};

/// After the shutdown wait: the time for handlers to stop and for their jobs to be released.
const GRACE: Duration = Duration::from_secs(2);

/// Everything that an executor is made from.
pub(crate) struct Blueprint {
    pub config: ExecutorConfig,
    pub instance_name: String,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    pub handlers: Vec<Registered>,
    pub runtime: Option<tokio::runtime::Handle>,
}

/// What one engine is doing, and has done since it started. Asking costs no query.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Threads in the pool.
    pub threads: usize,
    /// Jobs that wait in the queue.
    pub queued: usize,
    /// Jobs whose locks it holds: queued, running, or with an outcome on its way to the database.
    pub held: usize,
    /// Jobs that it has finished.
    pub finished: u64,
    /// Statements with which it has tried to lock jobs.
    pub claims: u64,
    /// Locks and outcomes that were refused because the job had another version by then.
    pub conflicts: u64,
}

/// What a shutdown left undone.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Handlers that were told to stop and have not returned. Each keeps its lock until it does or the process exits.
    pub still_running: Vec<RunningJob>,
    /// Jobs whose outcome or release has not reached the database. Unless it does, they run again.
    pub unsaved: usize,
}

impl ShutdownReport {
    /// Whether the engine holds no job any more.
    pub fn is_clean(&self) -> bool {
        self.still_running.is_empty() && self.unsaved == 0
    }
}

pub(crate) struct Executor(Arc<Core>);

impl Executor {
    pub fn start(blueprint: Blueprint) -> Result<Self> {
        let executor = Self(Arc::new(Core::new(blueprint)));
        match executor.spawn_threads() {
            Ok(()) => Ok(executor),
            Err(error) => {
                executor.shutdown();
                Err(error)
            }
        }
    }

    /// Acquisition comes last, so that no job is claimed unless everything that serves it is there.
    fn spawn_threads(&self) -> Result<()> {
        let core = &self.0;
        let acquisitions = Kind::ALL.map(|kind| (kind, Acquisition::new(core.clone(), kind)));
        let spawn = |name, body: fn(&Arc<Core>)| {
            let owned = core.clone();
            core.threads.spawn(name, move || body(&owned))
        };
        spawn("renewal", |core| renewal::run(core))?;
        spawn("complete", |core| completion::run(core))?;
        spawn("listener", |core| wakeups::listen(core))?;
        spawn("hoarding", hoarding::run)?;
        for worker in core.pools[Crew::Threads as usize].core_workers() {
            worker::hire(core, Crew::Threads, worker);
        }
        acquisitions
            .into_iter()
            .try_for_each(|(kind, acquisition)| core.threads.spawn(kind.name(), || acquisition.run()))
    }

    pub fn shutdown(&self) -> ShutdownReport {
        let core = &self.0;
        core.stopping.open();
        Kind::ALL.into_iter().for_each(|kind| core.wakeups.bell(kind).ring());
        core.pools.iter().for_each(|pool| pool.close());
        Crew::ALL.into_iter().for_each(|crew| core.release_queued(crew));
        if !core.leases.drained.wait(core.config.shutdown_wait) {
            core.alarm.sound_for_shutdown();
        }
        let deadline = Instant::now() + GRACE;
        core.leases.drained.wait(GRACE);
        if let Some(runtime) = core.runtime.take_own() {
            let _ = core.threads.spawn("async-end", || drop(runtime));
        }
        core.threads.join_until(deadline);
        let (running, unsaved): (Vec<_>, Vec<_>) =
            core.leases.unsettled().into_iter().partition(|lease| lease.signs.running.load(SeqCst));
        ShutdownReport {
            still_running: running.iter().map(|lease| describe(lease)).collect(),
            unsaved: unsaved.len(),
        }
    }

    pub fn job_types(&self) -> Arc<[JobType]> {
        self.0.job_types.clone()
    }

    pub fn stats(&self) -> Stats {
        let core = &self.0;
        Stats {
            threads: core.pools[Crew::Threads as usize].workers(),
            queued: core.pools.iter().map(|pool| pool.queued()).sum(),
            held: core.leases.unsettled().len(),
            finished: core.counters.finished.load(Relaxed),
            claims: core.counters.claims.load(Relaxed),
            conflicts: core.counters.conflicts.load(Relaxed),
        }
    }

    pub fn health(&self) -> Health {
        let core = &self.0;
        let [async_jobs, timer_jobs] = &core.acquisition;
        let activities = [async_jobs, timer_jobs, &core.renewal, &core.completion];
        let is_overdue =
            |lease: &&Arc<Lease>| lease.signs.running.load(SeqCst) && core.alarm.reason_for(lease).is_some();
        Health {
            acquisition: async_jobs.progress().max(timer_jobs.progress()),
            renewal: core.renewal.progress(),
            completion: core.completion.progress(),
            last_error: activities
                .iter()
                .filter_map(|activity| activity.last_error())
                .max_by_key(|error| error.at),
            overdue: core.leases.unsettled().iter().filter(is_overdue).map(|lease| describe(lease)).collect(),
        }
    }
}

fn describe(lease: &Lease) -> RunningJob {
    RunningJob { id: lease.ticket.id, job_type: lease.lane.job_type.clone() }
}
