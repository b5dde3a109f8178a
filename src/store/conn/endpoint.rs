//! Where a data source's connections go.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::url::{Host, ServerUrl};
use crate::config::{DataSourceConfig, DatabaseUrl, without_passwords};
use crate::error::{Error, Result, on_one_line};

/// The most that one host gets to accept a connection, unless the URL has a `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time for the statements that follow a handshake.
const SETUP_TIME: Duration = Duration::from_secs(3);

pub(crate) struct Endpoint {
    pub config: DataSourceConfig,
    /// The host that answered last is tried first. Otherwise every connection would wait for the silent ones again.
    first_host: AtomicUsize,
    /// The newest primary that has been seen, if the URL has several hosts.
    primary: Mutex<Option<Primary>>,
    failovers: AtomicU64,
}

/// A server that takes writes. Each promotion of a standby gives its cluster a higher timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Primary {
    pub cluster: i64,
    pub timeline: u32,
}

impl Primary {
    fn has_replaced(self, other: Self) -> bool {
        self.cluster == other.cluster && self.timeline > other.timeline
    }
}

impl Endpoint {
    pub fn new(config: DataSourceConfig) -> Self {
        Self { config, first_host: 0.into(), primary: None.into(), failovers: 0.into() }
    }

    /// Tries the URL's hosts in turn, until one gives a connection.
    pub fn connect<T, E: ToString>(&self, open: impl Fn(&ServerUrl, &Host) -> Result<T, E>) -> Result<T> {
        let url = self.server().expect("only a server's backend asks for hosts");
        let (hosts, mut causes) = (url.hosts.iter().enumerate().cycle(), Vec::new());
        for (place, host) in hosts.skip(self.first_host.load(Relaxed)).take(url.hosts.len()) {
            match open(url, host) {
                Ok(connection) => {
                    self.first_host.store(place, Relaxed);
                    return Ok(connection);
                }
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        Err(self.error(causes.join("; ")))
    }

    /// Notes the primary that a connection has reached, or refuses it. One that has been replaced may still take writes,
    /// which would all be lost.
    pub fn admit(&self, found: Primary) -> Result<(), String> {
        let mut primary = self.primary.lock();
        match *primary {
            Some(known) if known.has_replaced(found) => {
                return Err(format!(
                    "a server on timeline {} takes writes, but has been replaced by one on timeline {}",
                    found.timeline, known.timeline
                ));
            }
            Some(known) if known != found => {
                log::warn!("{} has a new primary, on timeline {}", self.config.url, found.timeline);
                self.failovers.fetch_add(1, Relaxed);
            }
            _ => {}
        }
        *primary = Some(found);
        Ok(())
    }

    /// Moves to the host at this place, if the primary that was found there has replaced the known one.
    pub fn follow(&self, place: usize, found: Primary) {
        let known = *self.primary.lock();
        if known.is_some_and(|known| found.has_replaced(known)) && self.admit(found).is_ok() {
            self.first_host.store(place, Relaxed);
        }
    }

    /// How often the primary has changed. A connection that was made at a lower count leads to a former one.
    pub fn failovers(&self) -> u64 {
        self.failovers.load(Relaxed)
    }

    /// Opens a connection, and returns it with its count of failovers. One that was opened during a failover could lead to
    /// either primary, and is opened again.
    pub fn with_failovers<T>(&self, open: impl Fn() -> Result<T>) -> Result<(T, u64)> {
        loop {
            let (before, connection) = (self.failovers(), open()?);
            if self.failovers() == before {
                return Ok((connection, before));
            }
        }
    }

    /// The place in the URL of the host that answered last.
    pub fn current_host(&self) -> usize {
        self.first_host.load(Relaxed)
    }

    /// The time for one host's handshake.
    pub fn connect_timeout(&self) -> Duration {
        let given = self.server().and_then(|url| url.options.get("connect_timeout")?.expose().parse().ok());
        given
            .filter(|&seconds| seconds > 0)
            .map_or(CONNECT_TIMEOUT.min(self.config.timeout), |seconds: u32| {
                Duration::from_secs(seconds.into())
            })
    }

    /// The time within which an unreachable server is reported, whatever the timeout for later calls.
    pub fn contact_limit(&self) -> Duration {
        self.connect_timeout() * self.server().map_or(1, |url| url.hosts.len() as u32) + SETUP_TIME
    }

    pub fn error(&self, cause: impl ToString) -> Error {
        Error::Connect {
            database: self.config.url.to_string(),
            cause: without_passwords(&on_one_line(&cause)),
        }
    }

    pub fn server(&self) -> Option<&ServerUrl> {
        match &self.config.url {
            DatabaseUrl::Server(url) => Some(url),
            DatabaseUrl::Sqlite(_) => None,
        }
    }
}
