//! Listener ports as they are declared.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{PortName, QueueName, TenantLimits};
use crate::error::{Error, Result};
use crate::time::{LONGEST_DELAY, format_duration, micros, parse_duration};

/// Governs one queue, on every instance. Of differing declarations, the last instance to start wins.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenerPort {
    pub(crate) names: Result<(PortName, QueueName)>,
    pub(crate) limits: PortLimits,
    pub(crate) starts_stopped: bool,
}

/// What a port allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortLimits {
    /// The high threshold: the most jobs in flight.
    pub max_sessions: Option<u32>,
    /// Once full, the port blocks until this many are left. `None` is half of `max_sessions`.
    pub low_threshold: Option<u32>,
    /// The most jobs admitted over time.
    pub rate_limit: Option<Rate>,
    /// What it allows each tenant, unless an operator has given that one other limits.
    #[serde(default, skip_serializing_if = "TenantLimits::is_empty")]
    pub per_tenant: TenantLimits,
    /// How many failures in a row pause it.
    pub stop_after_failures: Option<u32>,
    /// While it is paused, how often it admits one job as a trial.
    #[serde(with = "crate::time::duration_as_text")]
    pub trial_interval: Duration,
}

/// A number of jobs in a length of time, written as `100/s`, `30/m`, `5/h` or `10/PT30S`. They are spread evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    jobs: u32,
    per: Duration,
}

impl Rate {
    /// The microseconds from one job to the next.
    pub(crate) fn spacing(self) -> i64 {
        micros(self.per / self.jobs).max(1)
    }
}

impl TryFrom<String> for Rate {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        rate.to_string()
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = |(jobs, per): (&str, &str)| {
            let per = parse_duration(per).or_else(|_| parse_duration(&format!("1{}", per.trim()))).ok()?;
            Some(Self { jobs: jobs.trim().parse().ok()?, per }).filter(|rate| rate.jobs > 0 && !per.is_zero())
        };
        text.split_once('/')
            .and_then(read)
            .ok_or_else(|| Error::Invalid(format!("{text:?} is not a rate such as 100/s or 10/PT30S")))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.jobs, format_duration(self.per))
    }
}

impl ListenerPort {
    /// A port for a queue, with no limits yet.
    pub fn new(name: impl AsRef<str>, destination: impl AsRef<str>) -> Self {
        let limits = PortLimits {
            max_sessions: None,
            low_threshold: None,
            rate_limit: None,
            per_tenant: TenantLimits::default(),
            stop_after_failures: None,
            trial_interval: Duration::from_secs(30),
        };
        Self {
            names: name.as_ref().parse().and_then(|name| Ok((name, destination.as_ref().parse()?))),
            limits,
            starts_stopped: false,
        }
    }

    /// The most jobs in flight in the cluster. On reaching it, the port blocks until they fall to the low threshold.
    pub fn max_sessions(mut self, jobs: u32) -> Self {
        self.limits.max_sessions = Some(jobs);
        self
    }

    /// The default is half of `max_sessions`. Equal to it, the port is a plain cap.
    pub fn low_threshold(mut self, jobs: u32) -> Self {
        self.limits.low_threshold = Some(jobs);
        self
    }

    /// Admits jobs no faster than this, in the whole cluster.
    pub fn rate_limit(mut self, rate: Rate) -> Self {
        self.limits.rate_limit = Some(rate);
        self
    }

    /// The most jobs of one tenant in flight in the cluster. The jobs without a tenant count as one tenant's.
    pub fn max_sessions_per_tenant(mut self, jobs: u32) -> Self {
        self.limits.per_tenant.max_sessions = Some(jobs);
        self
    }

    /// Admits each tenant's jobs no faster than this, in the whole cluster.
    pub fn rate_limit_per_tenant(mut self, rate: Rate) -> Self {
        self.limits.per_tenant.rate_limit = Some(rate);
        self
    }

    /// Pauses the port after this many failures in a row, until a trial job succeeds.
    pub fn stop_after_failures(mut self, failures: u32) -> Self {
        self.limits.stop_after_failures = Some(failures);
        self
    }

    /// How often the paused port admits one job as a trial. The default is 30 s.
    pub fn trial_interval(mut self, interval: Duration) -> Self {
        self.limits.trial_interval = interval.min(LONGEST_DELAY);
        self
    }

    /// Creates it stopped. After that it stays as an operator leaves it.
    pub fn initially_stopped(self) -> Self {
        Self { starts_stopped: true, ..self }
    }

    pub(crate) fn check(&self) -> Result<&(PortName, QueueName)> {
        let PortLimits { max_sessions, low_threshold, stop_after_failures, .. } = self.limits;
        if low_threshold > max_sessions || [max_sessions, stop_after_failures].contains(&Some(0)) {
            let rule =
                "maxSessions and stopAfterFailures must be 1 or more, and lowThreshold at most maxSessions";
            return Err(Error::Invalid(rule.to_owned()));
        }
        self.limits.per_tenant.check()?;
        self.names.as_ref().map_err(Error::clone)
    }
}
