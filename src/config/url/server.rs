//! The URL of a database server, as typed values.

use std::collections::BTreeMap;
use std::fmt;

use super::credentials::{self, Secret, decode};
use super::tls::Tls;
use super::{DatabaseKind, parameters, refuse};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct ServerUrl {
    pub kind: DatabaseKind,
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// The hosts to try. There is at least one.
    pub hosts: Vec<Host>,
    pub database: Option<String>,
    pub tls: Tls,
    /// Whether the URL declares a connection pooler, such as PgBouncer.
    pub is_pooled: bool,
    /// The remaining parameters, under the driver's names. All are kept as secrets, because some of libpq's are
    /// passwords.
    pub options: BTreeMap<&'static str, Secret>,
    /// The hosts, database and parameters as they were written, with `***` for each secret.
    shown_location: String,
}

/// One address of the server. The driver's default applies to each field that is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Host {
    /// A host name, an IP address, or the folder of PostgreSQL's socket.
    pub name: Option<String>,
    pub port: Option<u16>,
    /// libpq's `hostaddr`, which saves looking up the name.
    pub address: Option<String>,
}

impl ServerUrl {
    /// Reads what follows `://`.
    pub(super) fn parse(kind: DatabaseKind, rest: &str) -> Result<Self> {
        let credentials::Parts { user, password, location } = credentials::split(rest)?;
        let (place, query) = location.split_once('?').unwrap_or((location, ""));
        if place.contains(|c: char| c.is_whitespace() || "#;&=".contains(c)) {
            return refuse(
                "the host or database holds a space, #, ;, & or =; parameters follow a ?, \
                 and a comment needs a line of its own",
            );
        }
        let (hosts, database) = place.split_once('/').unwrap_or((place, ""));
        let mut url = Self {
            kind,
            user: unless_empty(user),
            password: password.and_then(unless_empty).map(Secret::new),
            hosts: hosts.split(',').map(Host::parse).collect::<Result<_>>()?,
            database: unless_empty(database),
            tls: Tls::default(),
            is_pooled: false,
            options: BTreeMap::new(),
            shown_location: String::new(),
        };
        url.shown_location = format!("{place}{}", parameters::apply(&mut url, query)?);
        url.tls.settle()?;
        url.check_hosts()?;
        Ok(url)
    }

    fn check_hosts(&self) -> Result<()> {
        if self.kind == DatabaseKind::Postgres {
            return Ok(());
        }
        match (&self.hosts[..], self.options.contains_key("unix_socket")) {
            ([_, _, ..], true) => refuse("unix_socket is for one host, not a list"),
            ([host], true) if host.name.as_deref().is_some_and(|name| name != "localhost") => {
                refuse("unix_socket is for the host localhost; give a socket or another host, not both")
            }
            (_, true) if self.tls.is_required() => refuse("TLS needs a host and a port, not unix_socket"),
            _ => Ok(()),
        }
    }

    /// Replaces the user, and the password if one is given.
    pub fn sign_in_as(&mut self, user: Option<String>, password: Option<String>) {
        self.user = user;
        self.password = password.map(Secret::new).or(self.password.take());
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self> {
        let (name, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((ipv6, port)) => (ipv6, port.strip_prefix(':').unwrap_or(port)),
            None => text.split_once(':').unwrap_or((text, "")),
        };
        Ok(Self { name: unless_empty(name), port: parse_port(port)?, address: None })
    }
}

pub(super) fn parse_port(text: &str) -> Result<Option<u16>> {
    match text.parse() {
        _ if text.is_empty() => Ok(None),
        Ok(port @ 1..) => Ok(Some(port)),
        _ => refuse("the port is not a number from 1 to 65535, or the password has no @host after it"),
    }
}

fn unless_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| decode(text))
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.kind.scheme())?;
        match (self.user.as_deref(), self.password.is_some()) {
            (user, true) => write!(f, "{}:***@", user.unwrap_or_default())?,
            (Some(user), false) => write!(f, "{user}@")?,
            (None, false) => {}
        }
        f.write_str(&self.shown_location)
    }
}
