//! Decides which executors an engine has: one for jobs, one for each scheduler, and maybe one for timers in memory.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::table_set::{TableSet, TableSets};
use crate::config::{AcquisitionConfig, ExecutorConfig};
use crate::error::Result;
use crate::executor::{AsyncRuntime, ExecutorSpec, JobSource, Registered, Watcher};
use crate::job::{JobType, QueueFilter};
use crate::model::{JobKind, WakeTopic};
use crate::store::Registration;
use crate::time::LONGEST_DELAY;
use crate::timers::MemoryTimers;

/// The handlers' types that can run with a set of tables's connections.
pub(super) fn job_types<'a>(
    handlers: impl Iterator<Item = &'a Registered>,
    tables: &TableSet,
) -> Arc<[JobType]> {
    let fitting = handlers.filter(|handler| handler.database.is_none_or(|kind| kind == tables.store.kind()));
    fitting.map(|handler| handler.job_type.clone()).collect()
}

/// The job pool's spec comes first. The first executor on each set of tables writes the instance's heartbeat there.
pub(super) fn specs(
    table_sets: &TableSets,
    handlers: &Arc<[Registered]>,
    watchers: Vec<Watcher>,
    memory: Option<&Arc<MemoryTimers>>,
    registration: Registration,
) -> Result<Vec<ExecutorSpec>> {
    let config = &table_sets.config;
    let (runtime, registration) =
        (Arc::new(AsyncRuntime::new(Handle::try_current().ok())), Arc::new(registration));
    let stopping = Arc::default();
    let spec = |tables: &TableSet, config: ExecutorConfig, sources| ExecutorSpec {
        config,
        store: tables.store.clone(),
        wakeups: tables.wakeups.clone(),
        listens: tables.is_first_on_source,
        registration: registration.clone(),
        handlers: handlers.clone(),
        watchers: watchers.clone(),
        sources,
        resolver_signal: None,
        runtime: runtime.clone(),
        stopping: Arc::clone(&stopping),
    };
    let source = |tables: &TableSet, kind, config, queues: QueueFilter| JobSource {
        kind,
        config,
        job_types: job_types(handlers.iter(), tables),
        queues,
        store: tables.store.clone(),
        is_foreign: tables.data_source.is_some(),
        main_store: table_sets.main.store.clone(),
        memory: None,
        retry: None,
        signal: tables.wakeups.subscribe(kind.into()),
    };
    let with_threads = |threads| ExecutorConfig {
        core_threads: 1,
        max_threads: threads,
        max_async_handlers: threads,
        ..config.executor.clone()
    };
    let ExecutorConfig { async_jobs, timer_jobs, .. } = config.executor;
    let main = &*table_sets.main;
    let own_types = job_types(handlers.iter().filter(|handler| !handler.is_external), main);
    let jobs = [(JobKind::Async, async_jobs), (JobKind::Timer, timer_jobs)].map(|(kind, acquisition)| {
        JobSource { job_types: own_types.clone(), ..source(main, kind, acquisition, config.queues.clone()) }
    });
    let resolver_signal = Some(main.wakeups.subscribe(WakeTopic::Recheck));
    let mut specs =
        vec![ExecutorSpec { resolver_signal, ..spec(main, config.executor.clone(), jobs.into()) }];

    let mut in_memory = memory.map(|memory| JobSource {
        kind: JobKind::Service,
        config: AcquisitionConfig { lock_time: LONGEST_DELAY, ..timer_jobs },
        job_types: job_types(handlers.iter(), main),
        queues: QueueFilter::default(),
        store: main.store.clone(),
        is_foreign: false,
        main_store: main.store.clone(),
        memory: Some(memory.clone()),
        retry: Some(config.in_memory.retry()),
        signal: memory.signal.clone(),
    });
    if let Some(source) = in_memory.take_if(|_| config.in_memory.has_own_pool) {
        specs.push(spec(main, with_threads(config.in_memory.threads), vec![source]));
    }
    for scheduler in config.running_schedulers() {
        let tables = table_sets.of(scheduler)?;
        let acquisition =
            AcquisitionConfig { wait_time: timer_jobs.wait_time.min(scheduler.poll_interval), ..timer_jobs };
        let mut sources = vec![source(
            &tables,
            JobKind::Service,
            acquisition,
            QueueFilter::exactly(config.queues_of(scheduler)),
        )];
        sources.extend(in_memory.take_if(|_| scheduler.name == config.default_scheduler));
        specs.push(spec(&tables, with_threads(scheduler.threads), sources));
    }
    Ok(specs)
}
