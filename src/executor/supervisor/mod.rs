//! Starts an engine's executors, watches over their services, and shuts them down.

#[cfg(feature = "test-kit")]
pub(super) mod manual;
pub(super) mod supervision;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::config::DatabaseKind;
use crate::error::Result;
use crate::executor::policy::PoolKind;
use crate::executor::services::acquisition::Acquisition;
use crate::executor::services::arrivals::ArrivalWatch;
use crate::executor::services::batching::BatchClosing;
use crate::executor::services::completion::Completion;
use crate::executor::services::listener::Listener;
use crate::executor::services::monitor::Monitor;
use crate::executor::services::notices::Notices;
use crate::executor::services::pruning::Pruning;
use crate::executor::services::renewal::Renewal;
use crate::executor::services::resolver::{Inbox, Resolver};
use crate::executor::services::vacuum::Vacuum;
use crate::executor::services::{Service, renewal};
use crate::executor::state::{
    Counters, ExecutorSpec, ExecutorState, Health, Lease, Progress, RunningJob, ServiceHealth,
};
use crate::executor::worker;
use crate::job::JobId;
use crate::model::{JobKind, WakeTopic};

/// After the shutdown wait: the time for handlers to stop and for their jobs to be released.
const GRACE: Duration = Duration::from_secs(2);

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
#[derive(Clone)]
pub(crate) struct Executors {
    pub(super) all: Vec<Arc<ExecutorState>>,
    /// For each service, the part of the health in which its panics show.
    panics: Vec<(Part, Arc<ServiceHealth>)>,
}

/// A field of [`Health`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Acquisition,
    Renewal,
    Completion,
}

/// When a service ends.
#[derive(Clone, Copy)]
enum Until {
    ShutdownBegins,
    /// The jobs that are still running at shutdown need the service, so it ends when the last lease is settled.
    Drained,
}

impl Executors {
    /// Starts the executors, and the service that replicates sessions if there is one. On an error, nothing is left running.
    pub fn start(specs: Vec<ExecutorSpec>, replication: Option<impl Service>) -> Result<Self> {
        let mut executors = Self { all: Vec::new(), panics: Vec::new() };
        let started = specs.into_iter().try_for_each(|spec| executors.add(spec)).and_then(|()| {
            let main = executors.all[0].clone();
            replication.map_or(Ok(()), |service| {
                executors.spawn(&main, "replication", Part::Renewal, Until::ShutdownBegins, service)
            })
        });
        started.inspect_err(|_| drop(executors.shutdown())).map(|()| executors)
    }

    /// Starts one executor's threads. Acquisition comes last, so that no job is claimed unless it can be renewed and saved.
    fn add(&mut self, spec: ExecutorSpec) -> Result<()> {
        use Until::{Drained, ShutdownBegins};

        let leader = self.all.iter().find(|state| Arc::ptr_eq(&state.store, &spec.store));
        let (is_leader, listens) = (leader.is_none(), spec.listens);
        let state = &Arc::new(ExecutorState::new(spec, leader.map(|state| &**state)));
        let renewal = Renewal { state: state.clone(), leader: leader.map(|leader| leader.leases.guard()) };
        // Their lease guards must exist before any service starts, or it would find the executor drained.
        let acquisitions = Vec::from_iter(
            (0..state.sources.len()).map(|source_id| Acquisition::new(state.clone(), source_id)),
        );
        self.all.push(state.clone());
        if is_leader {
            // Others may count on this instance as soon as it has started. If this fails, the renewal thread tries again.
            let _ = state.renewal.attempt(|| renewal::beat(state));
        }
        self.spawn(state, "renewal", Part::Renewal, Drained, renewal)?;
        self.spawn(state, "complete", Part::Completion, Drained, Completion::new(state.clone()))?;
        self.spawn(state, "monitor", Part::Renewal, Drained, Monitor::new(state.clone()))?;
        let signal = state.wakeups.subscribe(WakeTopic::Notice);
        self.spawn(state, "notices", Part::Renewal, Drained, Notices { state: state.clone(), signal })?;
        if let Some(signal) = state.resolver_signal.clone() {
            state.wakeups.job_pool.get_or_init(|| Arc::<ExecutorState>::downgrade(state));
            let resolver = Resolver { state: state.clone(), signal };
            let signal = state.wakeups.subscribe(WakeTopic::Inbox);
            let inbox = Inbox { state: state.clone(), signal, pass: Default::default() };
            self.spawn(state, "resolver", Part::Acquisition, ShutdownBegins, resolver)?;
            self.spawn(state, "inbox", Part::Acquisition, ShutdownBegins, inbox)?;
        }
        if state.handlers.iter().any(|handler| handler.batching.is_some()) {
            self.spawn(state, "batching", Part::Acquisition, ShutdownBegins, BatchClosing(state.clone()))?;
        }
        if is_leader {
            self.spawn(state, "pruning", Part::Completion, ShutdownBegins, Pruning::new(state.clone()))?;
        }
        if is_leader && state.store.kind() == DatabaseKind::Postgres {
            self.spawn(
                state,
                "vacuum",
                Part::Completion,
                ShutdownBegins,
                Vacuum { state: state.clone(), finished: 0 },
            )?;
        }
        if is_leader && !state.store.has_announcements() {
            self.spawn(
                state,
                "arrivals",
                Part::Acquisition,
                ShutdownBegins,
                ArrivalWatch::new(state.clone()),
            )?;
        } else if is_leader && listens {
            self.spawn(state, "listener", Part::Acquisition, ShutdownBegins, Listener::new(state.clone()))?;
        }
        for worker in state.pools[PoolKind::Threads as usize].core_workers() {
            worker::spawn(state, PoolKind::Threads, worker);
        }
        acquisitions.into_iter().zip(&state.sources).try_for_each(|(acquisition, source)| {
            self.spawn(state, source.name(), Part::Acquisition, ShutdownBegins, acquisition)
        })
    }

    fn spawn(
        &mut self,
        state: &Arc<ExecutorState>,
        name: &str,
        part: Part,
        until: Until,
        service: impl Service,
    ) -> Result<()> {
        let (panics, owned) =
            (Arc::new(ServiceHealth::new(format!("the {name} thread"), &state.config)), state.clone());
        self.panics.push((part, panics.clone()));
        state.threads.spawn(name, move || match until {
            Until::ShutdownBegins => supervision::supervise(service, &owned.stopping, &panics),
            Until::Drained => supervision::supervise(service, &owned.leases.drained, &panics),
        })
    }

    pub fn shutdown(&self) -> ShutdownReport {
        for state in &self.all {
            state.stopping.open();
            state.pools.iter().for_each(|pool| pool.close());
            state.release_unstarted();
        }
        let drain_by = |deadline: Instant| {
            self.all
                .iter()
                .all(|state| state.leases.drained.wait(deadline.saturating_duration_since(Instant::now())))
        };
        let main = &self.all[0];
        main.runtime.drop_tasks_of_this_thread();
        if !drain_by(Instant::now() + main.config.shutdown_wait) {
            self.all.iter().for_each(|state| state.stop_signal.raise_for_shutdown());
        }
        let deadline = Instant::now() + GRACE;
        drain_by(deadline);
        if let Some(runtime) = main.runtime.take_own() {
            let _ = main.threads.spawn("async-end", || drop(runtime));
        }
        self.all.iter().for_each(|state| state.threads.join_until(deadline));
        let leases = self.all.iter().flat_map(|state| state.leases.unsettled());
        let (running, unsaved): (Vec<_>, Vec<_>) = leases.partition(|lease| lease.is_running());
        // An outcome can be abandoned at any moment. Reading that list after the leases finds its job in one or both.
        let abandoned = self.all.iter().flat_map(|state| state.outbox.abandoned.lock().clone());
        let unsaved: BTreeSet<_> = unsaved.iter().map(|lease| lease.token.id).chain(abandoned).collect();
        ShutdownReport {
            still_running: running.iter().map(|lease| describe(lease)).collect(),
            unsaved: unsaved.len(),
            unsaved_ids: unsaved.into_iter().collect(),
        }
    }

    /// Keeps async handlers going for a caller that blocks until they are done, or fails if that is impossible.
    pub fn prepare_for_blocking(&self) -> Result<()> {
        self.all[0].runtime.prepare_for_blocking()
    }

    /// Whether nothing is held here, and no stored job that could run here is due or locked by anyone.
    pub fn is_idle(&self) -> Result<bool> {
        let before = self.stats();
        if before.held > 0 {
            return Ok(false);
        }
        // The async source answers for the timer source too. A firing may enqueue a job and a job may create a timer, so
        // the schedulers are asked both before and after it. Otherwise work could slip by as it moves between them.
        let sources =
            self.all.iter().flat_map(|state| &state.sources).filter(|source| source.kind != JobKind::Timer);
        for source in sources.clone().rev().chain(sources.skip(1)) {
            if source.has_due_jobs()? {
                return Ok(false);
            }
        }
        let after = self.stats();
        Ok(after.held == 0 && after.finished == before.finished)
    }

    pub fn stats(&self) -> Stats {
        let total = |counter: fn(&Counters) -> &AtomicU64| {
            self.all.iter().map(|state| counter(&state.counters).load(Relaxed)).sum()
        };
        let loads: Vec<_> = self.all.iter().map(|state| state.load()).collect();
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
        let mut parts = Vec::from_iter(self.panics.iter().map(|(part, health)| (*part, &**health)));
        for state in &self.all {
            let acquiring = state.acquisition.iter().chain([&state.resolving, &state.inbox]);
            parts.extend(acquiring.map(|health| (Part::Acquisition, health)));
            parts.push((Part::Renewal, &state.renewal));
            parts.extend([(Part::Completion, &state.completion), (Part::Completion, &state.refusals)]);
        }
        let worst = |wanted| {
            let of_part = parts.iter().filter(|(part, _)| *part == wanted);
            of_part.map(|(_, health)| health.progress()).max().unwrap_or(Progress::Stopped)
        };
        // An error that still stands comes before any that has passed, so that a refused job stays named.
        let errors = parts.iter().filter_map(|(_, health)| Some((health.progress(), health.last_error()?)));
        let last_error = errors.max_by_key(|(progress, error)| (*progress == Progress::Failing, error.at));
        let overdue = self.all.iter().flat_map(|state| {
            let is_overdue =
                |lease: &Arc<Lease>| lease.is_running() && state.stop_signal.reason_for(lease).is_some();
            state.leases.unsettled().into_iter().filter(is_overdue)
        });
        Health {
            acquisition: worst(Part::Acquisition),
            renewal: worst(Part::Renewal),
            completion: worst(Part::Completion),
            last_error: last_error.map(|(_, error)| error),
            overdue: overdue.map(|lease| describe(&lease)).collect(),
        }
    }
}

fn describe(lease: &Lease) -> RunningJob {
    RunningJob { id: lease.token.id, job_type: lease.lane.job_type.clone() }
}
