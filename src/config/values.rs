//! The settings as typed values. Their defaults are in the table of keys.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::DatabaseUrl;
use crate::job::{JobType, RetryPolicy};

#[derive(Default)]
pub(crate) struct Config {
    pub start_on_open: bool,
    pub instance_name: String,
    pub executor: ExecutorConfig,
    pub retry: RetryPolicy,
    pub timeout: Timeout,
    pub data_source: DataSourceConfig,
    pub auth_aliases: BTreeMap<String, AuthAlias>,
    pub handlers: BTreeMap<JobType, HandlerConfig>,
}

#[derive(Clone, Default)]
pub(crate) struct ExecutorConfig {
    pub core_threads: usize,
    pub max_threads: usize,
    pub keep_alive: Duration,
    pub queue_size: usize,
    pub max_async_handlers: usize,
    pub async_jobs: AcquisitionConfig,
    pub timer_jobs: AcquisitionConfig,
    pub shutdown_wait: Duration,
    pub instance_timeout: Duration,
}

impl ExecutorConfig {
    pub fn shortest_lock_time(&self) -> Duration {
        self.async_jobs.lock_time.min(self.timer_jobs.lock_time)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct AcquisitionConfig {
    pub batch_size: usize,
    pub wait_time: Duration,
    pub lock_time: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct DataSourceConfig {
    pub url: DatabaseUrl,
    pub table_prefix: String,
    pub create_tables: bool,
    pub max_connections: usize,
    pub timeout: Duration,
    pub auth_alias: Option<String>,
}

#[derive(Default)]
pub(crate) struct AuthAlias {
    pub user: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

/// What the settings or the code say about one job type. `None` leaves the choice to the next source.
#[derive(Clone, Default)]
pub(crate) struct HandlerConfig {
    pub command: Option<Vec<String>>,
    pub retry: Option<RetryPolicy>,
    pub timeout: Option<Timeout>,
    pub at_most_once: Option<bool>,
}

/// How long one attempt may take. `None` is no limit.
pub(crate) type Timeout = Option<Duration>;
