//! Decides which executors an engine has: one for jobs, one for each scheduler, and maybe one for timers in memory.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::site::{Site, Sites};
use crate::config::{AcquisitionConfig, ExecutorConfig};
use crate::error::Result;
use crate::executor::{AsyncRuntime, Blueprint, Feed, Registered, Watcher};
use crate::job::{JobType, QueueFilter};
use crate::model::{JobKind, WakeTopic};
use crate::store::Registration;
use crate::time::LONGEST_DELAY;
use crate::timers::MemoryTimers;

/// The handlers' types that can run with a site's connections.
pub(super) fn job_types(handlers: &[Registered], site: &Site) -> Arc<[JobType]> {
    let fitting =
        handlers.iter().filter(|handler| handler.database.is_none_or(|kind| kind == site.store.kind()));
    fitting.map(|handler| handler.job_type.clone()).collect()
}

/// The job pool's blueprint comes first. The first executor on each site writes the instance's heartbeat there.
pub(super) fn blueprints(
    sites: &Sites,
    handlers: &Arc<[Registered]>,
    watchers: Vec<Watcher>,
    memory: Option<&Arc<MemoryTimers>>,
    registration: Registration,
) -> Result<Vec<Blueprint>> {
    let config = &sites.config;
    let (runtime, registration) =
        (Arc::new(AsyncRuntime::new(Handle::try_current().ok())), Arc::new(registration));
    let blueprint = |site: &Site, config: ExecutorConfig, feeds| Blueprint {
        config,
        store: site.store.clone(),
        wakeups: site.wakeups.clone(),
        listens: site.is_first_on_source,
        registration: registration.clone(),
        handlers: handlers.clone(),
        watchers: watchers.clone(),
        feeds,
        gate: None,
        runtime: runtime.clone(),
    };
    let feed = |site: &Site, kind, config, queues: QueueFilter| Feed {
        kind,
        config,
        job_types: job_types(handlers, site),
        queues,
        store: site.store.clone(),
        is_foreign: site.data_source.is_some(),
        main_store: sites.main.store.clone(),
        memory: None,
        retry: None,
        doorbell: site.wakeups.subscribe(kind.into()),
    };
    let with_threads = |threads| ExecutorConfig {
        core_threads: 1,
        max_threads: threads,
        max_async_handlers: threads,
        ..config.executor.clone()
    };
    let ExecutorConfig { async_jobs, timer_jobs, .. } = config.executor;
    let main = &*sites.main;
    let jobs = [(JobKind::Async, async_jobs), (JobKind::Timer, timer_jobs)]
        .map(|(kind, acquisition)| feed(main, kind, acquisition, config.queues.clone()));
    let gate = Some(main.wakeups.subscribe(WakeTopic::Recheck));
    let mut blueprints = vec![Blueprint { gate, ..blueprint(main, config.executor.clone(), jobs.into()) }];

    let mut in_memory = memory.map(|memory| Feed {
        kind: JobKind::Service,
        config: AcquisitionConfig { lock_time: LONGEST_DELAY, ..timer_jobs },
        job_types: job_types(handlers, main),
        queues: QueueFilter::default(),
        store: main.store.clone(),
        is_foreign: false,
        main_store: main.store.clone(),
        memory: Some(memory.clone()),
        retry: Some(config.in_memory.retry()),
        doorbell: memory.doorbell.clone(),
    });
    if let Some(feed) = in_memory.take_if(|_| config.in_memory.has_own_pool) {
        blueprints.push(blueprint(main, with_threads(config.in_memory.threads), vec![feed]));
    }
    for scheduler in config.running_schedulers() {
        let site = sites.of(scheduler)?;
        let acquisition =
            AcquisitionConfig { wait_time: timer_jobs.wait_time.min(scheduler.poll_interval), ..timer_jobs };
        let mut feeds = vec![feed(
            &site,
            JobKind::Service,
            acquisition,
            QueueFilter::exactly(config.queues_of(scheduler)),
        )];
        feeds.extend(in_memory.take_if(|_| scheduler.name == config.default_scheduler));
        blueprints.push(blueprint(&site, with_threads(scheduler.threads), feeds));
    }
    Ok(blueprints)
}
