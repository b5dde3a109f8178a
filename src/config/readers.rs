//! Parses single values, and looks up the tasks, ports and other named items that keys refer to.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use super::other_syntax::is_quoted;
use super::source::read_at_most;
use super::{
    Config, DataSourceConfig, DatabaseUrl, HandlerConfig, INTERNAL, SchedulerConfig, TaskConfig, Timeout,
};
use crate::error::{Error, Result};
use crate::job::{ListenerPort, QueueFilter, QueueName, SubscriptionInfo, TaskName, checked_name};
use crate::time::{format_duration, parse_duration};

const MAX_PASSWORD_FILE_BYTES: usize = 64 << 10;

pub(super) fn handler<'a>(config: &'a mut Config, job_type: &str) -> Result<&'a mut HandlerConfig> {
    Ok(config.handlers.entry(job_type.parse()?).or_default())
}

fn refuse<T>(value: &str, expected: impl std::fmt::Display) -> Result<T> {
    Err(Error::Invalid(format!("{value:?} is not {expected}")))
}

pub(super) fn boolean(value: &str) -> Result<bool> {
    either(value, "true", "false")
}

pub(super) fn number<T>(value: &str, range: RangeInclusive<T>) -> Result<T>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    match value.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => refuse(value, format_args!("a whole number from {} to {}", range.start(), range.end())),
    }
}

pub(super) fn millis(value: &str, range: RangeInclusive<u64>) -> Result<Duration> {
    number(value, range).map(Duration::from_millis)
}

pub(super) fn duration(value: &str, range: RangeInclusive<Duration>) -> Result<Duration> {
    match parse_duration(value)? {
        duration if range.contains(&duration) => Ok(duration),
        _ => refuse(
            value,
            format!("from {} to {}", format_duration(*range.start()), format_duration(*range.end())),
        ),
    }
}

pub(super) fn timeout(value: &str) -> Result<Timeout> {
    if ["off", "none", "0"].contains(&value.to_lowercase().as_str()) {
        return Ok(None);
    }
    let limit =
        parse_duration(value).map_err(|error| Error::Invalid(format!("{error}; `off` sets no limit")))?;
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}

/// Reads a table prefix. Only identifier characters are allowed, because the prefix is pasted into SQL. It is converted
/// to lower case, as PostgreSQL would convert it, so that it names the same tables on every database.
pub(super) fn table_prefix(value: &str) -> Result<String> {
    let plain = value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if plain && value.len() <= 40 && value.starts_with(|first: char| !first.is_ascii_digit()) {
        return Ok(value.to_ascii_lowercase());
    }
    refuse(value, "a table prefix: use 1 to 40 letters, digits and underscores, and no digit first")
}

pub(super) fn command(value: &str) -> Result<Vec<String>> {
    match shlex::split(value) {
        Some(words) if !words.is_empty() => Ok(words),
        Some(_) => Err(Error::Invalid("the command is empty".to_owned())),
        None => Err(Error::Invalid("the command has an unclosed quote".to_owned())),
    }
}

/// Reads a value that must be one of two words, and returns whether it is the first.
pub(super) fn either(value: &str, first: &str, second: &str) -> Result<bool> {
    match [first, second].map(|word| value.eq_ignore_ascii_case(word)) {
        [false, false] => refuse(value, format_args!("{first} or {second}")),
        [is_first, _] => Ok(is_first),
    }
}

pub(super) fn seconds(value: &str, range: RangeInclusive<u64>) -> Result<Duration> {
    number(value, range).map(Duration::from_secs)
}

/// Declares a further data source. Its other keys default to those of the engine's data source.
pub(super) fn add_data_source(config: &mut Config, name: &str, url: &str) -> Result<()> {
    let source = DataSourceConfig { url: url.parse()?, ..config.data_source.clone() };
    config.data_sources.insert(name.to_lowercase(), source);
    Ok(())
}

pub(super) fn data_source<'a>(config: &'a mut Config, name: &str) -> Result<&'a mut DataSourceConfig> {
    let unset = || Error::Invalid(format!("fusee.dataSources.{name}.url is not set"));
    config.data_sources.get_mut(&name.to_lowercase()).ok_or_else(unset)
}

/// Reads the name of a declared data source. An empty name means the engine's own, and gives `None`.
pub(super) fn data_source_name(config: &mut Config, name: &str) -> Result<Option<String>> {
    if name.is_empty() { Ok(None) } else { data_source(config, name).map(|_| Some(name.to_lowercase())) }
}

pub(super) fn scheduler<'a>(config: &'a mut Config, name: &str) -> Result<&'a mut SchedulerConfig> {
    let name = name.to_lowercase();
    let new = SchedulerConfig {
        name: name.clone(),
        data_source: None,
        table_prefix: None,
        poll_interval: Duration::from_secs(300),
        threads: 1,
    };
    checked_name("scheduler's queue name", new.queue().as_str())?;
    Ok(config.schedulers.entry(name).or_insert(new))
}

/// Sets the default scheduler. A named one replaces the internal scheduler, which then does not run.
pub(super) fn choose_scheduler(config: &mut Config, name: &str) -> Result<()> {
    config.default_scheduler = name.to_owned();
    if name != INTERNAL {
        config.schedulers.remove(INTERNAL);
    }
    config.scheduler(None).map(drop)
}

pub(super) fn add_task(config: &mut Config, name: &str, schedule: &str) -> Result<()> {
    let task_name: TaskName = name.parse()?;
    let task = TaskConfig { schedule: Some(schedule.parse()?), ..TaskConfig::default() };
    config.task_names.insert(name.to_lowercase(), task_name.clone());
    config.tasks.insert(task_name, task);
    Ok(())
}

pub(super) fn task<'a>(config: &'a mut Config, name: &str) -> Result<&'a mut TaskConfig> {
    let declared = config.task_names.get(&name.to_lowercase());
    declared
        .and_then(|declared| config.tasks.get_mut(declared))
        .ok_or_else(|| Error::Invalid(format!("fusee.task.{name}.schedule is not set")))
}

pub(super) fn move_to_zone(task: &mut TaskConfig, zone: &str) -> Result<()> {
    task.schedule = task.schedule.take().map(|schedule| schedule.in_zone(zone)).transpose()?;
    Ok(())
}

fn password_in(path: &Path) -> Result<String> {
    let unreadable =
        |error| Error::Invalid(format!("cannot read the password file {}: {error}", path.display()));
    let bytes = read_at_most(path, MAX_PASSWORD_FILE_BYTES, "64 KiB").map_err(unreadable)?;
    let text = std::io::read_to_string(&*bytes).map_err(unreadable)?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

/// Reads `fusee.PART.passwordFile`, unless `fusee.PART.password` has been `given`.
pub(super) fn password_from_file(given: &Option<String>, part: &str, path: &str) -> Result<String> {
    match password_in(Path::new(path))? {
        _ if given.as_ref().is_some_and(|password| !password.is_empty()) => {
            Err(Error::Invalid(format!("fusee.{part}.password is set too")))
        }
        password if password.is_empty() => Err(Error::Invalid("the file is empty".to_owned())),
        password => Ok(password),
    }
}

/// Returns the URL with the user and password of the authentication alias `name`.
pub(super) fn with_alias(url: &DatabaseUrl, name: &str, config: &Config) -> Result<DatabaseUrl> {
    let refuse = |cause: String| Err(Error::Invalid(cause));
    if name.is_empty() {
        return Ok(url.clone());
    }
    let Some(alias) = config.auth_aliases.get(&name.to_lowercase()).filter(|alias| alias.user.is_some())
    else {
        return refuse(format!("fusee.authAlias.{name}.user is not set"));
    };
    let password = match (&alias.password, &alias.password_file) {
        (Some(_), Some(_)) => return refuse(format!("alias {name} has both a password and a passwordFile")),
        (None, Some(path)) => Some(password_in(path)?),
        (password, None) => password.clone(),
    };
    let DatabaseUrl::Server(mut url) = url.clone() else {
        return refuse("SQLite has no users, so it takes no alias".to_owned());
    };
    url.sign_in_as(alias.user.clone(), password);
    Ok(DatabaseUrl::Server(url))
}

pub(super) fn queues(value: &str) -> Result<QueueFilter> {
    let entry = |entry: &str| -> Result<QueueName> {
        let is_in_list_syntax = is_quoted(entry) || entry.contains(';') || entry.starts_with(['[', '!']);
        if is_in_list_syntax {
            return refuse(entry, "a queue name or a pattern; list those with only commas between them");
        }
        if entry.contains(' ') {
            log::warn!("fusee.queues takes {entry:?} for one queue; several need commas between them");
        }
        entry.parse()
    };
    value.split(',').map(str::trim).map(entry).collect::<Result<_>>().map(QueueFilter::new)
}

pub(super) fn add_port(config: &mut Config, name: &str, destination: &str) -> Result<()> {
    let port = ListenerPort::new(name, destination);
    let (port_name, queue) = port.check()?.clone();
    if let Some(other) = config.port_names.insert(queue, port_name) {
        return Err(Error::Invalid(format!("the port {other} already governs that queue")));
    }
    config.ports.insert(name.to_lowercase(), port);
    Ok(())
}

pub(super) fn port<'a>(config: &'a mut Config, name: &str) -> Result<&'a mut ListenerPort> {
    config
        .ports
        .get_mut(&name.to_lowercase())
        .ok_or_else(|| Error::Invalid(format!("fusee.listenerPort.{name}.destination is not set")))
}

pub(super) fn low_threshold(port: &ListenerPort, value: &str) -> Result<u32> {
    number(
        value,
        0..=port.limits.max_sessions.ok_or(Error::Invalid("the port has no maxSessions".to_owned()))?,
    )
}

pub(super) fn trial_interval(port: &ListenerPort, value: &str) -> Result<Duration> {
    port.limits.stop_after_failures.ok_or(Error::Invalid("the port has no stopAfterFailures".to_owned()))?;
    parse_duration(value)
}

pub(super) fn subscription<'a>(config: &'a mut Config, name: &str) -> Result<&'a mut SubscriptionInfo> {
    config
        .subscriptions
        .get_mut(&name.to_lowercase())
        .ok_or_else(|| Error::Invalid(format!("fusee.subscription.{name}.topic is not set")))
}
