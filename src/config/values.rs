//! The settings as typed values. Their defaults are in the table of keys.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use super::DatabaseUrl;
use crate::error::{Error, Result};
use crate::job::{
    JobType, ListenerPort, Missed, NewTimer, PortName, QueueFilter, QueueName, RetryPolicy, ScheduledTask,
    SubscriptionInfo, TaskName,
};
use crate::schedule::Schedule;
use crate::time::Clock;

pub(crate) const INTERNAL: &str = "internal";

#[derive(Default)]
pub(crate) struct Config {
    pub start_on_open: bool,
    pub instance_name: String,
    pub executor: ExecutorConfig,
    pub retry: RetryPolicy,
    pub timeout: Timeout,
    pub data_source: DataSourceConfig,
    /// The additional data sources. This map, the schedulers and the aliases are keyed by name in lower case.
    pub data_sources: BTreeMap<String, DataSourceConfig>,
    pub schedulers: BTreeMap<String, SchedulerConfig>,
    pub default_scheduler: String,
    pub in_memory: InMemoryConfig,
    pub tasks: BTreeMap<TaskName, TaskConfig>,
    /// Maps each task's name in lower case to its name in `tasks`, because a task's other keys may spell the name in
    /// any case.
    pub task_names: HashMap<String, TaskName>,
    pub queues: QueueFilter,
    pub ports: BTreeMap<String, ListenerPort>,
    /// The name of the port that governs each queue.
    pub port_names: HashMap<QueueName, PortName>,
    pub subscriptions: BTreeMap<String, SubscriptionInfo>,
    pub dashboard_password: Option<String>,
    pub api_password: Option<String>,
    pub auth_aliases: BTreeMap<String, AuthAlias>,
    pub handlers: BTreeMap<JobType, HandlerConfig>,
}

impl Config {
    /// Returns the scheduler with this lower-case name, or the default scheduler for `None`.
    pub fn scheduler(&self, name: Option<&str>) -> Result<&SchedulerConfig> {
        let name = name.filter(|&name| name != INTERNAL).unwrap_or(&self.default_scheduler);
        self.schedulers
            .get(name)
            .ok_or_else(|| Error::Invalid(format!("no fusee.scheduler.{name}.* key declares that scheduler")))
    }

    /// The scheduler's data source, with the scheduler's own table prefix if it has one.
    pub fn data_source_of(&self, scheduler: &SchedulerConfig) -> DataSourceConfig {
        let source =
            scheduler.data_source.as_ref().map_or(&self.data_source, |name| &self.data_sources[name]);
        DataSourceConfig {
            table_prefix: scheduler.table_prefix.clone().unwrap_or(source.table_prefix.clone()),
            ..source.clone()
        }
    }

    /// The queues whose timers a scheduler fires. A scheduler that replaces the internal one in the engine's tables
    /// also gets the internal queue, whose timers would otherwise never fire.
    pub fn queues_of(&self, scheduler: &SchedulerConfig) -> Vec<QueueName> {
        let is_heir = scheduler.name == self.default_scheduler
            && scheduler.name != INTERNAL
            && scheduler.data_source.is_none()
            && self.data_source_of(scheduler).table_prefix == self.data_source.table_prefix;
        [scheduler.queue()].into_iter().chain(is_heir.then(|| QueueName::of_scheduler(INTERNAL))).collect()
    }

    /// The schedulers that have threads in this instance.
    pub fn running_schedulers(&self) -> impl Iterator<Item = &SchedulerConfig> {
        self.schedulers.values().filter(|scheduler| scheduler.threads > 0)
    }

    pub fn in_memory_threads(&self) -> usize {
        if self.in_memory.has_own_pool {
            self.in_memory.threads
        } else {
            self.schedulers[&self.default_scheduler].threads
        }
    }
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
    pub late_threshold: Duration,
    /// How long ended jobs are kept.
    pub history: Option<Duration>,
    /// How long a job's result is kept, if it was enqueued to keep one.
    pub results_time: Duration,
    pub clock: Clock,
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
    /// Whether SQLite runs with `synchronous = NORMAL`, and so does not sync each commit.
    pub skips_sync: bool,
    pub timeout: Duration,
}

#[derive(Default)]
pub(crate) struct AuthAlias {
    pub user: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
}

/// The options for one job type, from the settings or from code. A field that is `None` falls back to the next source.
#[derive(Clone, Default)]
pub(crate) struct HandlerConfig {
    pub command: Option<Vec<String>>,
    pub retry: Option<RetryPolicy>,
    pub timeout: Option<Timeout>,
    pub at_most_once: Option<bool>,
    /// Whether workers fetch its jobs over HTTP.
    pub is_external: bool,
}

/// How long one attempt may take. `None` is no limit.
pub(crate) type Timeout = Option<Duration>;

pub(crate) struct SchedulerConfig {
    pub name: String,
    pub data_source: Option<String>,
    pub table_prefix: Option<String>,
    pub poll_interval: Duration,
    pub threads: usize,
}

impl SchedulerConfig {
    /// The queue that holds this scheduler's timers.
    pub fn queue(&self) -> QueueName {
        QueueName::of_scheduler(&self.name)
    }
}

#[derive(Default)]
pub(crate) struct InMemoryConfig {
    /// How often a failed firing is retried. `None` means no limit.
    pub max_retries: Option<u32>,
    pub retry_interval: Duration,
    pub has_own_pool: bool,
    pub threads: usize,
}

impl InMemoryConfig {
    pub fn retry(&self) -> RetryPolicy {
        RetryPolicy::eager(self.max_retries, self.retry_interval)
    }
}

#[derive(Default)]
pub(crate) struct TaskConfig {
    pub schedule: Option<Schedule>,
    pub job_type: Option<JobType>,
    pub payload: Option<String>,
    pub missed: Missed,
    pub retry: Option<RetryPolicy>,
    pub scheduler: Option<String>,
    pub is_disabled: bool,
}

impl TaskConfig {
    pub fn to_task(&self, name: &TaskName) -> Option<ScheduledTask> {
        let job_type = self.job_type.as_ref().map_or(name.to_string(), JobType::to_string);
        let mut timer =
            NewTimer::from_json(job_type, self.payload.as_deref().unwrap_or("{}"), self.schedule.clone()?)
                .missed(self.missed);
        timer = self.retry.clone().into_iter().fold(timer, NewTimer::retry);
        timer = self.scheduler.iter().fold(timer, |timer, scheduler| timer.scheduler(scheduler));
        Some(ScheduledTask::new(name, timer).enabled(!self.is_disabled))
    }
}
