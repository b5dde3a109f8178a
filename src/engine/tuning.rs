//! Sizing advice, and what stands in its way in the settings.

use std::time::Duration;

use serde::Serialize;

use super::Client;
use crate::config::Settings;
use crate::model::JOBS_PER_SHARED_CLAIM;

/// Sizes that keep every thread busy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// For a listener port: two jobs for each thread in the cluster.
    pub max_sessions: u64,
    /// For each instance: a connection for each thread and each listener.
    pub connection_pool: u64,
    /// For each instance: a transaction for each thread.
    pub session_pool: u64,
    /// Where the settings in force, or the server, fall short.
    pub findings: Vec<String>,
}

impl Advice {
    /// For the most instances that will run. `threads` defaults to `maxPoolSize`, and `listeners` to the declared ports.
    ///
    /// It asks the database for its connection limit and times a few commits, and says so if it cannot.
    pub fn new(settings: &Settings, instances: u32, threads: Option<u32>, listeners: Option<u32>) -> Self {
        let config = &settings.config;
        let (instances, threads) =
            (u64::from(instances), threads.map_or(config.executor.max_threads as u64, u64::from));
        let connection_pool = threads + listeners.map_or(config.ports.len() as u64, u64::from);
        let (connections, batch) =
            (config.data_source.max_connections as u64, config.executor.async_jobs.batch_size as u64);
        let max_sessions = (2 * instances).saturating_mul(threads);
        let mut findings = Vec::new();
        if (config.executor.max_threads as u64) < threads {
            findings.push(format!(
                "asyncJobExecutor.maxPoolSize is {}, fewer than {threads} threads",
                config.executor.max_threads
            ));
        }
        if connections < connection_pool {
            findings.push(format!(
                "fusee.dataSource.maxConnections is {connections}, so transactional handlers will wait \
                 for connections; give them {connection_pool}, and 6 more for the engine and enqueues"
            ));
        }
        for (name, port) in &config.ports {
            if let Some(most) = port.limits.max_sessions.filter(|&most| u64::from(most) < max_sessions) {
                findings
                    .push(format!("the port {name} has maxSessions {most}, so it may leave threads idle"));
            }
        }
        let probe = Client::connect(settings).and_then(|client| client.store().probe());
        if let Ok((Some(limit), ..)) = probe
            && instances * connections > limit
        {
            findings.push(format!(
                "{instances} instances may open {} connections, and the server allows {limit}; lower \
                 fusee.dataSource.maxConnections, or raise the server's max_connections",
                instances * connections
            ));
        }
        if batch < threads {
            let ceiling = probe
                .as_ref()
                .map_or(String::new(), |&(_, commit, query)| ceiling(batch, threads, commit, query));
            findings.push(format!(
                "the batch size, asyncJobExecutor.maxAsyncJobsDuePerAcquisition, is {batch}, and is what \
                 limits throughput for short jobs{ceiling}; \
                 see the high-throughput block of system.properties.example"
            ));
        }
        findings.extend(probe.err().map(|error| format!("the database was not checked: {error}")));
        Self { max_sessions, connection_pool, session_pool: threads, findings }
    }
}

/// Small claims share a commit, but each is a query of its own.
fn ceiling(batch: u64, threads: u64, commit: Duration, query: Duration) -> String {
    let jobs = batch.max(JOBS_PER_SHARED_CLAIM as u64) as f64;
    let time = commit + query.mul_f64(jobs / batch as f64 - 1.0);
    let (rate, break_even) = (jobs / time.as_secs_f64(), time.mul_f64(threads as f64 / jobs));
    format!(
        ": at {commit:.1?} a commit and {query:.1?} a query, an instance starts at most {rate:.0} a second, \
         which binds for jobs under {break_even:.0?}"
    )
}
