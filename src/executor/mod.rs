//! Runs jobs: acquisition, the queue and its pools, lock renewal and completion.
//!
//! `docs/architecture.md` follows a job through these parts.

mod acquisition;
mod allocator;
mod attempt;
mod budget;
mod capacity;
mod completion;
mod core;
mod feed;
mod gatekeeping;
mod handler;
mod health;
mod lanes;
mod lease;
#[cfg(feature = "test-kit")]
mod manual;
mod observers;
mod opening;
mod outcome;
mod pace;
mod patrol;
mod pool;
pub(crate) mod program;
mod pruning;
mod renewal;
mod run;
mod runtime;
mod shield;
mod suspects;
mod sync;
mod task;
mod wakeups;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use serde::Serialize;

use self::acquisition::Acquisition;
pub use self::attempt::StopReason;
pub(crate) use self::attempt::{Attempt, OwnTransaction};
use self::core::{Core, Counters};
pub(crate) use self::feed::{Feed, InMemory};
use self::handler::Crew;
pub(crate) use self::handler::{Registered, Runner};
pub(crate) use self::health::Activity;
pub use self::health::{Health, LastError, Progress, RunningJob};
use self::lease::Lease;
#[cfg(feature = "test-kit")]
pub(crate) use self::manual::ManualExecutors;
pub use self::observers::Outcome;
pub(crate) use self::observers::Watcher;
pub(crate) use self::runtime::AsyncRuntime;
pub(crate) use self::shield::shielded;
pub(crate) use self::sync::Latch;
pub(crate) use self::wakeups::{Doorbell, Wakeups};
use crate::config::ExecutorConfig;
use crate::error::Result;
use crate::job::JobId;
use crate::model::{JobKind, WakeTopic};
use crate::store::{Registration, Store};

/// After the shutdown wait: the time for handlers to stop and for their jobs to be released.
const GRACE: Duration = Duration::from_secs(2);

/// Everything that an executor is made from.
pub(crate) struct Blueprint {
    pub config: ExecutorConfig,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    pub listens: bool,
    pub registration: Arc<Registration>,
    /// Sorted by job type.
    pub handlers: Arc<[Registered]>,
    pub watchers: Vec<Watcher>,
    /// The one or two sources of its jobs. Any that reads rows reads them from `store`.
    pub feeds: Vec<Feed>,
    /// Wakes the thread that releases jobs waiting for keys and joins. Only the job pool's executor has that thread.
    pub gate: Option<Arc<Doorbell>>,
    pub runtime: Arc<AsyncRuntime>,
}

/// What one engine is doing, and has done since it started. Asking costs no query.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Threads in the job pool.
    pub threads: usize,
    /// Jobs that wait in the queue.
    pub queued: usize,
    /// Jobs whose locks it holds: queued, running, or with an outcome on its way to the database.
    pub held: usize,
    /// Jobs and firings that it has finished.
    pub finished: u64,
    /// Statements with which it has tried to lock jobs.
    pub claims: u64,
    /// Locks and outcomes that were refused because the job had another version by then.
    pub conflicts: u64,
    /// Firings that began later than `fusee.timerService.lateThreshold`.
    pub late_firings: u64,
}

/// What a shutdown left undone.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Handlers that were told to stop and have not returned. Each keeps its lock until it does or the process exits.
    pub still_running: Vec<RunningJob>,
    /// How many jobs [`unsaved_ids`](Self::unsaved_ids) names.
    pub unsaved: usize,
    /// Jobs whose outcome or release has not reached the database. Unless it does, they run again.
    pub unsaved_ids: Vec<JobId>,
}

impl ShutdownReport {
    /// Whether every handler has returned and every outcome is saved.
    pub fn is_clean(&self) -> bool {
        self.still_running.is_empty() && self.unsaved == 0
    }
}

/// An engine's executors, each with a pool of its own. The first runs the jobs.
pub(crate) struct Executors(Vec<Arc<Core>>);

impl Executors {
    pub fn start(blueprints: Vec<Blueprint>) -> Result<Self> {
        let mut executors = Self(Vec::new());
        for blueprint in blueprints {
            let leader = executors.0.iter().find(|core| Arc::ptr_eq(&core.store, &blueprint.store));
            let (is_leader, listens) = (leader.is_none(), blueprint.listens);
            let core = Arc::new(Core::new(blueprint, leader.map(|core| &**core)));
            executors.0.push(core.clone());
            if let Err(error) = spawn_threads(&core, is_leader, is_leader && listens) {
                executors.shutdown();
                return Err(error);
            }
        }
        Ok(executors)
    }

    /// Runs `body` on a thread that should end when its latch opens, at shutdown.
    pub fn spawn_service(
        &self,
        name: &'static str,
        body: impl FnOnce(&Activity, &Latch) + Send + 'static,
    ) -> Result<()> {
        let core = self.0[0].clone();
        self.0[0].threads.spawn(name, move || body(&Activity::new(name, &core.config), &core.stopping))
    }

    pub fn shutdown(&self) -> ShutdownReport {
        for core in &self.0 {
            core.stopping.open();
            core.alarm.shutdown_began.open();
            core.feeds
                .iter()
                .map(|feed| &feed.doorbell)
                .chain(&core.gate)
                .for_each(|doorbell| doorbell.bell.ring());
            core.wakeups.new_jobs(WakeTopic::Inbox);
            core.pools.iter().for_each(|pool| pool.close());
            Crew::ALL.into_iter().for_each(|crew| core.release_queued(crew));
        }
        let drain_by = |deadline: Instant| {
            self.0
                .iter()
                .all(|core| core.leases.drained.wait(deadline.saturating_duration_since(Instant::now())))
        };
        let main = &self.0[0];
        main.runtime.drop_tasks_of_this_thread();
        if !drain_by(Instant::now() + main.config.shutdown_wait) {
            self.0.iter().for_each(|core| core.alarm.sound_for_shutdown());
        }
        let deadline = Instant::now() + GRACE;
        drain_by(deadline);
        if let Some(runtime) = main.runtime.take_own() {
            let _ = main.threads.spawn("async-end", || drop(runtime));
        }
        self.0.iter().for_each(|core| core.threads.join_until(deadline));
        let leases = self.0.iter().flat_map(|core| core.leases.unsettled());
        let (running, unsaved): (Vec<_>, Vec<_>) = leases.partition(|lease| lease.signs.running.load(SeqCst));
        // An outcome can be abandoned at any moment. Reading that list after the leases finds its job in one or both.
        let abandoned = self.0.iter().flat_map(|core| core.outbox.abandoned());
        let unsaved: BTreeSet<_> = unsaved.iter().map(|lease| lease.token.id).chain(abandoned).collect();
        ShutdownReport {
            still_running: running.iter().map(|lease| describe(lease)).collect(),
            unsaved: unsaved.len(),
            unsaved_ids: unsaved.into_iter().collect(),
        }
    }

    /// Keeps async handlers going for a caller that blocks until they are done, or fails if that is impossible.
    pub fn prepare_for_blocking(&self) -> Result<()> {
        self.0[0].runtime.prepare_for_blocking()
    }

    /// Whether nothing is held here, and no stored job that could run here is due or locked by anyone.
    pub fn is_idle(&self) -> Result<bool> {
        let before = self.stats();
        if before.held > 0 {
            return Ok(false);
        }
        // The async feed answers for the timer feed too. It is asked last, because a firing may enqueue a job.
        for feed in
            self.0.iter().rev().flat_map(|core| &core.feeds).filter(|feed| feed.kind != JobKind::Timer)
        {
            if feed.has_due_jobs()? {
                return Ok(false);
            }
        }
        let after = self.stats();
        Ok(after.held == 0 && after.finished == before.finished)
    }

    pub fn stats(&self) -> Stats {
        let total = |counter: fn(&Counters) -> &AtomicU64| {
            self.0.iter().map(|core| counter(&core.counters).load(Relaxed)).sum()
        };
        let loads: Vec<_> = self.0.iter().map(|core| core.load()).collect();
        Stats {
            threads: loads[0].threads,
            queued: loads.iter().map(|load| load.queued).sum(),
            held: loads.iter().map(|load| load.held).sum(),
            finished: total(|counters| &counters.finished),
            claims: total(|counters| &counters.claims),
            conflicts: total(|counters| &counters.conflicts),
            late_firings: total(|counters| &counters.late_firings),
        }
    }

    pub fn health(&self) -> Health {
        let acquisition: Vec<_> = self
            .0
            .iter()
            .flat_map(|core| core.acquisition.iter().chain([&core.gatekeeping, &core.inbox]))
            .collect();
        let (renewal, completion): (Vec<_>, Vec<_>) =
            self.0.iter().map(|core| (&core.renewal, &core.completion)).unzip();
        let worst = |activities: &[&Activity]| {
            activities.iter().map(|activity| activity.progress()).max().unwrap_or(Progress::Stopped)
        };
        let activities = acquisition.iter().chain(&renewal).chain(&completion);
        let overdue = self.0.iter().flat_map(|core| {
            let is_overdue = |lease: &Arc<Lease>| {
                lease.signs.running.load(SeqCst) && core.alarm.reason_for(lease).is_some()
            };
            core.leases.unsettled().into_iter().filter(is_overdue)
        });
        Health {
            acquisition: worst(&acquisition),
            renewal: worst(&renewal),
            completion: worst(&completion),
            last_error: activities.filter_map(|activity| activity.last_error()).max_by_key(|error| error.at),
            overdue: overdue.map(|lease| describe(&lease)).collect(),
        }
    }
}

/// Starts an executor's threads. Acquisition comes last, so that no job is claimed unless it can be renewed and saved.
fn spawn_threads(core: &Arc<Core>, is_leader: bool, listens: bool) -> Result<()> {
    let acquisitions: Vec<_> =
        (0..core.feeds.len()).map(|seat| Acquisition::new(core.clone(), seat)).collect();
    let spawn = |name, body: fn(&Arc<Core>)| {
        let owned = core.clone();
        core.threads.spawn(name, move || body(&owned))
    };
    if is_leader {
        // Others may count on this instance as soon as it has started. If this fails, the renewal thread tries again.
        let _ = core.renewal.attempt(|| renewal::beat(core));
    }
    spawn("renewal", |core| renewal::run(core))?;
    spawn("complete", completion::run)?;
    spawn("patrol", patrol::run)?;
    if let Some(doorbell) = core.gate.clone() {
        core.wakeups.job_pool.get_or_init(|| Arc::downgrade(core));
        let owned = core.clone();
        core.threads.spawn("gate", move || gatekeeping::run(&owned, &doorbell))?;
        let (owned, doorbell) = (core.clone(), core.wakeups.subscribe(WakeTopic::Inbox));
        core.threads.spawn("inbox", move || gatekeeping::empty_inbox(&owned, &doorbell))?;
    }
    if is_leader {
        spawn("pruning", |core| pruning::run(core))?;
    }
    if listens {
        spawn("listener", |core| wakeups::listen(core))?;
    }
    for worker in core.pools[Crew::Threads as usize].core_workers() {
        worker::hire(core, Crew::Threads, worker);
    }
    acquisitions
        .into_iter()
        .zip(&core.feeds)
        .try_for_each(|(acquisition, feed)| core.threads.spawn(feed.name(), || acquisition.run()))
}

fn describe(lease: &Lease) -> RunningJob {
    RunningJob { id: lease.token.id, job_type: lease.lane.job_type.clone() }
}
