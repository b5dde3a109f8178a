//! Where a data source's connections go.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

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
}

impl Endpoint {
    pub fn new(config: DataSourceConfig) -> Self {
        Self { config, first_host: 0.into() }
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
