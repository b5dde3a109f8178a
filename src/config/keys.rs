//! The one table of keys: each one's spelling, default and meaning as a typed value.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Config, HandlerConfig, Timeout};
use crate::error::{Error, Result};
use crate::job::{checked_name, format_duration, parse_duration};

const PREFIXES: [&str; 3] = ["jobExecutorStarter.", "asyncJobExecutor.", "fusee."];
pub(super) const CORE_POOL_SIZE: &str = "asyncJobExecutor.corePoolSize";
pub(super) const MAX_POOL_SIZE: &str = "asyncJobExecutor.maxPoolSize";
pub(super) const AUTH_ALIAS: &str = "fusee.dataSource.authAlias";

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);
const WAIT_MILLIS: RangeInclusive<u64> = 1..=86_400_000;
const LOCK_MILLIS: RangeInclusive<u64> = 100..=31_536_000_000;

pub(super) struct Key {
    /// A `*` stands for a name of the user's choice.
    pub pattern: &'static str,
    pub default: Fallback,
    pub apply: Apply,
}

/// Stores a value. The second argument is what the `*` stood for.
type Apply = fn(&mut Config, &str, &str) -> Result<()>;

#[derive(Clone, Copy)]
pub(super) enum Fallback {
    Unset,
    Text(&'static str),
    /// Worked out from the machine, or from keys higher in the table.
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
    "fusee.maxAsyncHandlers", Derived(|c| c.executor.max_threads.to_string()),
        |c, _, v| c.executor.max_async_handlers = number(v, 1..=1_000_000)?;

    "fusee.dataSource.url", Text("sqlite://fusee.db"),
        |c, _, v| c.data_source.url = v.parse()?;
    "fusee.dataSource.tablePrefix", Text("fusee_"),
        |c, _, v| c.data_source.table_prefix = table_prefix(v)?;
    "fusee.dataSource.createTables", Text("true"),
        |c, _, v| c.data_source.create_tables = boolean(v)?;
    "fusee.dataSource.maxConnections", Text("20"),
        |c, _, v| c.data_source.max_connections = number(v, 2..=10_000)?;
    "fusee.dataSource.timeout", Text("PT30S"),
        |c, _, v| c.data_source.timeout = duration(v, SECOND..=DAY)?;
    AUTH_ALIAS, Unset,
        |c, _, v| c.data_source.auth_alias = Some(v.to_owned()).filter(|alias| !alias.is_empty());
    "fusee.authAlias.*.user", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().user = Some(v.to_owned());
    "fusee.authAlias.*.password", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().password = Some(v.to_owned());
    "fusee.authAlias.*.passwordFile", Unset,
        |c, name, v| c.auth_aliases.entry(name.to_lowercase()).or_default().password_file = Some(v.into());

    "fusee.handler.*.command", Unset,
        |c, name, v| handler(c, name)?.command = Some(command(v)?);
    "fusee.handler.*.retry", Unset,
        |c, name, v| handler(c, name)?.retry = Some(v.parse()?);
    "fusee.handler.*.timeout", Unset,
        |c, name, v| handler(c, name)?.timeout = Some(timeout(v)?);
    "fusee.handler.*.atMostOnce", Unset,
        |c, name, v| handler(c, name)?.at_most_once = Some(boolean(v)?);
}

impl Key {
    /// If `key` is this key in any letter case: what its `*` stands for, or else nothing.
    pub fn name_in<'a>(&self, key: &'a str) -> Option<&'a str> {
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

    /// A password is taken exactly as written, and never shown.
    pub fn is_password(&self) -> bool {
        self.pattern.ends_with(".password")
    }
}

pub(super) fn has_our_prefix(key: &str) -> bool {
    PREFIXES
        .iter()
        .any(|prefix| key.get(..prefix.len()).is_some_and(|head| head.eq_ignore_ascii_case(prefix)))
}

/// The known key that an unknown one was probably meant to be.
pub(super) fn resembling(key: &str) -> Option<String> {
    let lower = key.to_lowercase();
    let ours = has_our_prefix(key);
    let parts: Vec<_> = key.split('.').collect();
    let name = parts.get(2..parts.len() - 1).unwrap_or_default().join(".");
    let closeness = |known: String| {
        let known_lower = known.to_lowercase();
        let last = known_lower.rsplit('.').next().unwrap_or_default();
        // A foreign key must be a near miss. Under our prefixes, longer names earn more slack.
        let slack = if ours { (last.len() / 4).max(2) } else { 2 };
        if lower.len().abs_diff(known.len()) <= slack {
            let distance = strsim::osa_distance(&lower, &known_lower);
            if distance <= slack {
                return Some((distance, known));
            }
        }
        let under_wrong_prefix = ours && parts.len() == 2 && parts[1].eq_ignore_ascii_case(last);
        under_wrong_prefix.then_some((known.len(), known))
    };
    let candidates = KEYS.iter().filter(|known| !(name.is_empty() && known.pattern.contains('*')));
    candidates.filter_map(|known| closeness(known.spelt_with(&name))).min().map(|(_, known)| known)
}

fn handler<'a>(config: &'a mut Config, job_type: &str) -> Result<&'a mut HandlerConfig> {
    Ok(config.handlers.entry(job_type.parse()?).or_default())
}

fn refuse<T>(value: &str, expected: impl std::fmt::Display) -> Result<T> {
    Err(Error::Invalid(format!("{value:?} is not {expected}")))
}

fn boolean(value: &str) -> Result<bool> {
    value.to_lowercase().parse().or_else(|_| refuse(value, "true or false"))
}

fn number<T>(value: &str, range: RangeInclusive<T>) -> Result<T>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    match value.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => refuse(value, format_args!("a whole number from {} to {}", range.start(), range.end())),
    }
}

fn millis(value: &str, range: RangeInclusive<u64>) -> Result<Duration> {
    number(value, range).map(Duration::from_millis)
}

fn duration(value: &str, range: RangeInclusive<Duration>) -> Result<Duration> {
    match parse_duration(value)? {
        duration if range.contains(&duration) => Ok(duration),
        _ => refuse(
            value,
            format!("from {} to {}", format_duration(*range.start()), format_duration(*range.end())),
        ),
    }
}

fn timeout(value: &str) -> Result<Timeout> {
    if ["off", "none", "0"].contains(&value.to_lowercase().as_str()) {
        return Ok(None);
    }
    let limit =
        parse_duration(value).map_err(|error| Error::Invalid(format!("{error}; `off` sets no limit")))?;
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}

/// The prefix becomes part of SQL text, so it is held to plain identifier characters. It is folded to lower case
/// because PostgreSQL folds it anyway, and one prefix must mean the same tables on every database.
fn table_prefix(value: &str) -> Result<String> {
    let plain = value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if plain && value.len() <= 40 && value.starts_with(|first: char| !first.is_ascii_digit()) {
        return Ok(value.to_ascii_lowercase());
    }
    refuse(value, "a table prefix: use 1 to 40 letters, digits and underscores, and no digit first")
}

fn command(value: &str) -> Result<Vec<String>> {
    match shlex::split(value) {
        Some(words) if !words.is_empty() => Ok(words),
        Some(_) => Err(Error::Invalid("the command is empty".to_owned())),
        None => Err(Error::Invalid("the command has an unclosed quote".to_owned())),
    }
}
