//! Connects to the primary among a URL's hosts, with libpq's connection strings.

use diesel::sql_types::Text;
use diesel::{Connection, PgConnection, RunQueryDsl};

use crate::config::url::{Host, ServerUrl, TlsMode};
use crate::error::Result;
use crate::store::conn::endpoint::{Endpoint, Primary};

/// libpq's own defaults wait for hours on a host that has gone silent.
const DEFAULTS: [(&str, &str); 4] = [
    ("keepalives_idle", "30"),
    ("keepalives_interval", "10"),
    ("keepalives_count", "3"),
    ("fallback_application_name", "fusee"),
];

/// It names the cluster, and the timeline in hexadecimal. Any role may ask.
const PRIMARY: &str = "SELECT system_identifier || ' ' || left(pg_walfile_name(pg_current_wal_lsn()), 8) FROM pg_control_system()";

/// A connection of diesel's or a bare one.
pub(super) trait Link: Sized {
    fn open(conninfo: &str) -> Result<Self, String>;

    /// The text that a query returns. `None` if the query fails.
    fn ask(&mut self, query: &str) -> Option<String>;
}

impl Link for PgConnection {
    fn open(conninfo: &str) -> Result<Self, String> {
        Self::establish(conninfo).map_err(|error| error.to_string())
    }

    fn ask(&mut self, query: &str) -> Option<String> {
        diesel::dsl::sql::<Text>(query).get_result(self).ok()
    }
}

/// Tries each host in turn. Among several, it passes over a primary that has been replaced.
pub(super) fn connect<L: Link>(endpoint: &Endpoint) -> Result<L> {
    endpoint.connect(|url, host| {
        let mut link = open(endpoint, url, host)?;
        let primary = (url.hosts.len() > 1).then(|| primary_of(&mut link)).flatten();
        primary.map_or(Ok(()), |found| endpoint.admit(found)).map(|()| link)
    })
}

pub(super) fn primary_at(endpoint: &Endpoint, host: &Host) -> Option<Primary> {
    primary_of(&mut open::<PgConnection>(endpoint, endpoint.server()?, host).ok()?)
}

fn open<L: Link>(endpoint: &Endpoint, url: &ServerUrl, host: &Host) -> Result<L, String> {
    L::open(&conninfo(url, host, endpoint.connect_timeout().as_secs()))
}

/// `None` for a standby, and for a service that keeps its log in a way of its own.
fn primary_of(link: &mut impl Link) -> Option<Primary> {
    let answer = link.ask(PRIMARY)?;
    let (cluster, timeline) = answer.split_once(' ')?;
    Some(Primary { cluster: cluster.parse().ok()?, timeline: u32::from_str_radix(timeline, 16).ok()? })
}

fn conninfo(url: &ServerUrl, host: &Host, timeout_seconds: u64) -> String {
    let (timeout, port) = (timeout_seconds.to_string(), host.port.map(|port| port.to_string()));
    let typed = [
        ("connect_timeout", Some(timeout.as_str())),
        // Among several hosts, the engine needs the one that takes writes.
        ("target_session_attrs", (url.hosts.len() > 1).then_some("read-write")),
        ("host", host.name.as_deref()),
        ("hostaddr", host.address.as_deref()),
        ("port", port.as_deref()),
        ("dbname", url.database.as_deref()),
        ("user", url.user.as_deref()),
        ("password", url.password.as_ref().map(|password| password.expose())),
        ("sslmode", url.tls.mode.map(sslmode)),
        ("sslrootcert", url.tls.authority.as_deref()),
        ("sslcert", url.tls.certificate.as_deref()),
        ("sslkey", url.tls.key.as_deref()),
    ];
    let typed = typed.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let options = url.options.iter().map(|(&name, value)| (name, value.expose()));
    // Of two values for one name, libpq takes the later.
    let pairs = DEFAULTS.into_iter().chain(typed).chain(options);
    pairs
        .map(|(name, value)| format!("{name}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'")))
        .collect()
}

fn sslmode(mode: TlsMode) -> &'static str {
    match mode {
        TlsMode::Disabled => "disable",
        TlsMode::Allowed => "allow",
        TlsMode::Preferred => "prefer",
        TlsMode::Required => "require",
        TlsMode::VerifyAuthority => "verify-ca",
        TlsMode::VerifyHost => "verify-full",
    }
}
