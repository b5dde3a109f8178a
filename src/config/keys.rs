//! The table of all settings: each key's spelling, its default, and how its value is parsed and stored.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::placeholder::DashDefault;
use super::readers::*;
use super::{Config, INTERNAL};
use crate::error::Result;
use crate::job::{Subscription, checked_name, payload};
use crate::time::{LONGEST_DELAY, parse_duration};

pub(super) const CORE_POOL_SIZE: &str = "asyncJobExecutor.corePoolSize";
pub(super) const MAX_POOL_SIZE: &str = "asyncJobExecutor.maxPoolSize";
const MAX_RETRIES: &str = "fusee.timerService.nonPersistent.maxRetries";

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);
const WAIT_MILLIS: RangeInclusive<u64> = 1..=86_400_000;
const LOCK_MILLIS: RangeInclusive<u64> = 100..=31_536_000_000;
const POLL_SECONDS: RangeInclusive<u64> = 3..=1800;
const TIMER_THREADS: RangeInclusive<usize> = 0..=500;
const CONNECTIONS: RangeInclusive<usize> = 2..=10_000;

pub(super) struct Key {
    /// The key's spelling. A `*` stands for a name that the user chooses, as in `fusee.task.*.zone`.
    pub pattern: &'static str,
    pub default: Fallback,
    pub apply: Apply,
}

/// Parses a value (the third argument) and stores it. The second argument is the name that the `*` matched.
type Apply = fn(&mut Config, &str, &str) -> Result<()>;

#[derive(Clone, Copy)]
pub(super) enum Fallback {
    Unset,
    Text(&'static str),
    /// The default is computed from the machine, or from keys earlier in the table.
    Derived(fn(&Config) -> String),
}

use Fallback::{Derived, Text, Unset};

macro_rules! keys {
    ($($pattern:expr, $default:expr, |$config:ident, $name:pat_param, $value:ident| $apply:expr;)*) => {
        pub(super) const KEYS: &[Key] = &[$(Key {
            pattern: $pattern,
            default: $default,
            apply: |$config, $name, $value| {
                $apply;
                Ok(())
            },
        }),*];
    };
}

// Keys are applied in this order, so each may rely on those above it.
keys! {
    "jobExecutorStarter.startOnSystemStartup", Text("true"),
        |c, _, v| c.start_on_open = boolean(v)?;
    CORE_POOL_SIZE, Text("10"),
        |c, _, v| c.executor.core_threads = number(v, 0..=10_000)?;
    MAX_POOL_SIZE, Text("50"),
        |c, _, v| c.executor.max_threads = number(v, 1..=10_000)?;
    "asyncJobExecutor.keepAliveTime", Text("3000"),
        |c, _, v| c.executor.keep_alive = millis(v, 0..=86_400_000)?;
    "asyncJobExecutor.queueSize", Text("200"),
        |c, _, v| c.executor.queue_size = number(v, 1..=1_000_000)?;
    "asyncJobExecutor.maxTimerJobsPerAcquisition", Text("2"),
        |c, _, v| c.executor.timer_jobs.batch_size = number(v, 1..=100_000)?;
    "asyncJobExecutor.maxAsyncJobsDuePerAcquisition", Text("2"),
        |c, _, v| c.executor.async_jobs.batch_size = number(v, 1..=100_000)?;
    "asyncJobExecutor.defaultAsyncJobAcquireWaitTimeInMillis", Text("1000"),
        |c, _, v| c.executor.async_jobs.wait_time = millis(v, WAIT_MILLIS)?;
    "asyncJobExecutor.defaultTimerJobAcquireWaitTimeInMillis", Text("1000"),
        |c, _, v| c.executor.timer_jobs.wait_time = millis(v, WAIT_MILLIS)?;
    "asyncJobExecutor.timerLockTimeInMillis", Text("60000"),
        |c, _, v| c.executor.timer_jobs.lock_time = millis(v, LOCK_MILLIS)?;
    "asyncJobExecutor.asyncJobLockTimeInMillis", Text("60000"),
        |c, _, v| c.executor.async_jobs.lock_time = millis(v, LOCK_MILLIS)?;

    "fusee.instanceName", Derived(|_| gethostname::gethostname().to_string_lossy().into_owned()),
        |c, _, v| c.instance_name = checked_name("instance name", v)?.to_owned();
    "fusee.instanceTimeout", Text("PT15S"),
        |c, _, v| c.executor.instance_timeout = duration(v, SECOND..=DAY)?;
    "fusee.retry", Text("exponential"),
        |c, _, v| c.retry = v.parse()?;
    "fusee.timeout", Text("PT1H"),
        |c, _, v| c.timeout = timeout(v)?;
    "fusee.shutdownWait", Text("PT60S"),
        |c, _, v| c.executor.shutdown_wait = parse_duration(v)?;
    "fusee.history.keep", Unset,
        |c, _, v| c.executor.history = Some(parse_duration(v)?);
    "fusee.results.keep", Text("P1D"),
        |c, _, v| c.executor.results_time = duration(v, SECOND..=LONGEST_DELAY)?;
    "fusee.queues", Text("*"),
        |c, _, v| c.queues = queues(v)?;
    "fusee.maxAsyncHandlers", Derived(|c| c.executor.max_threads.to_string()),
        |c, _, v| c.executor.max_async_handlers = number(v, 1..=1_000_000)?;

    "fusee.dashboard.password", Unset,
        |c, _, v| c.dashboard_password = Some(v.to_owned());
    "fusee.dashboard.passwordFile", Unset,
        |c, _, v| c.dashboard_password = Some(password_from_file(&c.dashboard_password, "dashboard", v)?);
    "fusee.api.password", Unset,
        |c, _, v| c.api_password = Some(v.to_owned());
    "fusee.api.passwordFile", Unset,
        |c, _, v| c.api_password = Some(password_from_file(&c.api_password, "api", v)?);

    "fusee.authAlias.*.user", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().user = Some(v.to_owned());
    "fusee.authAlias.*.password", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().password = Some(v.to_owned());
    "fusee.authAlias.*.passwordFile", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().password_file = Some(v.into());

    "fusee.dataSource.url", Text("sqlite://fusee.db"),
        |c, _, v| c.data_source.url = v.parse()?;
    "fusee.dataSource.tablePrefix", Text("fusee_"),
        |c, _, v| c.data_source.table_prefix = table_prefix(v)?;
    "fusee.dataSource.createTables", Text("true"),
        |c, _, v| c.data_source.create_tables = boolean(v)?;
    "fusee.dataSource.maxConnections", Text("20"),
        |c, _, v| c.data_source.max_connections = number(v, CONNECTIONS)?;
    "fusee.dataSource.timeout", Text("PT30S"),
        |c, _, v| c.data_source.timeout = duration(v, SECOND..=DAY)?;
    "fusee.dataSource.sqliteSynchronous", Text("full"),
        |c, _, v| c.data_source.skips_sync = either(v, "normal", "full")?;
    "fusee.dataSource.authAlias", Unset,
        |c, _, v| c.data_source.url = with_alias(&c.data_source.url, v, c)?;
    "fusee.dataSources.*.url", Unset,
        |c, name, v| add_data_source(c, name, v)?;
    "fusee.dataSources.*.tablePrefix", Unset,
        |c, name, v| data_source(c, name)?.table_prefix = table_prefix(v)?;
    "fusee.dataSources.*.createTables", Unset,
        |c, name, v| data_source(c, name)?.create_tables = boolean(v)?;
    "fusee.dataSources.*.maxConnections", Unset,
        |c, name, v| data_source(c, name)?.max_connections = number(v, CONNECTIONS)?;
    "fusee.dataSources.*.timeout", Unset,
        |c, name, v| data_source(c, name)?.timeout = duration(v, SECOND..=DAY)?;
    "fusee.dataSources.*.sqliteSynchronous", Unset,
        |c, name, v| data_source(c, name)?.skips_sync = either(v, "normal", "full")?;
    "fusee.dataSources.*.authAlias", Unset,
        |c, name, v| data_source(c, name)?.url = with_alias(&data_source(c, name)?.url.clone(), v, c)?;

    "fusee.timerService.dataSource", Unset,
        |c, _, v| scheduler(c, INTERNAL)?.data_source = data_source_name(c, v)?;
    "fusee.timerService.tablePrefix", Unset,
        |c, _, v| scheduler(c, INTERNAL)?.table_prefix = Some(table_prefix(v)?);
    "fusee.timerService.pollInterval", Text("300"),
        |c, _, v| scheduler(c, INTERNAL)?.poll_interval = seconds(v, POLL_SECONDS)?;
    "fusee.timerService.threads", Text("1"),
        |c, _, v| scheduler(c, INTERNAL)?.threads = number(v, TIMER_THREADS)?;
    "fusee.scheduler.*.dataSource", Unset,
        |c, name, v| scheduler(c, name)?.data_source = data_source_name(c, v)?;
    "fusee.scheduler.*.tablePrefix", Unset,
        |c, name, v| scheduler(c, name)?.table_prefix = Some(table_prefix(v)?);
    "fusee.scheduler.*.pollInterval", Unset,
        |c, name, v| scheduler(c, name)?.poll_interval = seconds(v, POLL_SECONDS)?;
    "fusee.scheduler.*.threads", Unset,
        |c, name, v| scheduler(c, name)?.threads = number(v, TIMER_THREADS)?;
    "fusee.timerService.scheduler", Text(INTERNAL),
        |c, _, v| choose_scheduler(c, &v.to_lowercase())?;
    "fusee.timerService.lateThreshold", Text("PT5M"),
        |c, _, v| c.executor.late_threshold = parse_duration(v)?;
    MAX_RETRIES, Text("-1"),
        |c, _, v| c.in_memory.max_retries = number(v, -1..=i32::MAX)?.try_into().ok();
    "fusee.timerService.nonPersistent.retryInterval", Text("300"),
        |c, _, v| c.in_memory.retry_interval = seconds(v, 0..=u32::MAX.into())?;
    "fusee.timerService.nonPersistent.threadPool", Text("shared"),
        |c, _, v| c.in_memory.has_own_pool = either(v, "separate", "shared")?;
    "fusee.timerService.nonPersistent.threads", Text("1"),
        |c, _, v| c.in_memory.threads = number(v, TIMER_THREADS)?;

    "fusee.task.*.schedule", Unset,
        |c, name, v| add_task(c, name, v)?;
    "fusee.task.*.zone", Unset,
        |c, name, v| move_to_zone(task(c, name)?, v)?;
    "fusee.task.*.type", Unset,
        |c, name, v| task(c, name)?.job_type = Some(v.parse()?);
    "fusee.task.*.payload", Unset,
        |c, name, v| task(c, name)?.payload = Some(payload::check(v).map(|()| v.to_owned())?);
    "fusee.task.*.missed", Unset,
        |c, name, v| task(c, name)?.missed = v.parse()?;
    "fusee.task.*.retry", Unset,
        |c, name, v| task(c, name)?.retry = Some(v.parse()?);
    "fusee.task.*.scheduler", Unset,
        |c, name, v| task(c, name)?.scheduler = Some(c.scheduler(Some(&v.to_lowercase()))?.name.clone());
    "fusee.task.*.enabled", Unset,
        |c, name, v| task(c, name)?.is_disabled = !boolean(v)?;

    "fusee.listenerPort.*.destination", Unset,
        |c, name, v| add_port(c, name, v)?;
    "fusee.listenerPort.*.maxSessions", Unset,
        |c, name, v| port(c, name)?.limits.max_sessions = Some(number(v, 1..=1_000_000)?);
    "fusee.listenerPort.*.lowThreshold", Unset,
        |c, name, v| port(c, name)?.limits.low_threshold = Some(low_threshold(port(c, name)?, v)?);
    "fusee.listenerPort.*.rateLimit", Unset,
        |c, name, v| port(c, name)?.limits.rate_limit = Some(v.parse()?);
    "fusee.listenerPort.*.maxSessionsPerTenant", Unset,
        |c, name, v| port(c, name)?.limits.per_tenant.max_sessions = Some(number(v, 1..=1_000_000)?);
    "fusee.listenerPort.*.rateLimitPerTenant", Unset,
        |c, name, v| port(c, name)?.limits.per_tenant.rate_limit = Some(v.parse()?);
    "fusee.listenerPort.*.stopAfterFailures", Unset,
        |c, name, v| port(c, name)?.limits.stop_after_failures = Some(number(v, 1..=u32::MAX)?);
    "fusee.listenerPort.*.trialInterval", Unset,
        |c, name, v| port(c, name)?.limits.trial_interval = trial_interval(port(c, name)?, v)?;
    "fusee.listenerPort.*.initialState", Unset,
        |c, name, v| port(c, name)?.starts_stopped = either(v, "stopped", "started")?;
    "fusee.subscription.*.topic", Unset,
        |c, name, v| c.subscriptions.insert(name.to_lowercase(), Subscription::new(name, v).0?);
    "fusee.subscription.*.queue", Unset,
        |c, name, v| subscription(c, name)?.queue = v.parse()?;
    "fusee.subscription.*.type", Unset,
        |c, name, v| subscription(c, name)?.job_type = v.parse()?;

    "fusee.handler.*.command", Unset,
        |c, name, v| handler(c, name)?.command = Some(command(v)?);
    "fusee.handler.*.retry", Unset,
        |c, name, v| handler(c, name)?.retry = Some(v.parse()?);
    "fusee.handler.*.timeout", Unset,
        |c, name, v| handler(c, name)?.timeout = Some(timeout(v)?);
    "fusee.handler.*.atMostOnce", Unset,
        |c, name, v| handler(c, name)?.at_most_once = Some(boolean(v)?);
    "fusee.handler.*.external", Unset,
        |c, name, v| handler(c, name)?.is_external = boolean(v)?;
}

/// Returns the index of the key's row in the table, and the name that its `*` matched.
pub(super) fn find(key: &str) -> Option<(usize, &str)> {
    KEYS.iter().enumerate().find_map(|(row, known)| Some((row, known.name_in(key)?)))
}

impl Key {
    /// If `key` matches this pattern in any letter case, returns the name that the `*` matched. The name is empty for a
    /// pattern without a `*`.
    fn name_in<'a>(&self, key: &'a str) -> Option<&'a str> {
        let Some((before, after)) = self.pattern.split_once('*') else {
            return key.eq_ignore_ascii_case(self.pattern).then_some("");
        };
        let (head, rest) = key.split_at_checked(before.len())?;
        let (name, tail) = rest.split_at_checked(rest.len().checked_sub(after.len())?)?;
        (head.eq_ignore_ascii_case(before) && tail.eq_ignore_ascii_case(after) && !name.is_empty())
            .then_some(name)
    }

    pub fn spelt_with(&self, name: &str) -> String {
        self.pattern.replace('*', name)
    }

    /// Whether the value is a password, which is used exactly as written and never shown.
    pub fn is_password(&self) -> bool {
        self.pattern.ends_with(".password")
    }

    /// Whether the value is a command or a payload. These have a syntax of their own, with quotes, `#` and `$` in it.
    pub fn has_own_syntax(&self) -> bool {
        self.pattern.ends_with(".command") || self.pattern.ends_with(".payload")
    }

    pub fn dash_default(&self) -> DashDefault {
        match self.pattern {
            MAX_RETRIES => DashDefault::ShellUnlessMinusOne,
            _ if self.has_own_syntax() => DashDefault::Ambiguous,
            _ => DashDefault::Shell,
        }
    }
}
