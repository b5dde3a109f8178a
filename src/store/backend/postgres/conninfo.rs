//! Builds libpq's connection strings from a parsed URL.

use crate::config::url::{Host, ServerUrl, TlsMode};
use crate::error::Result;
use crate::store::conn::endpoint::Endpoint;

/// libpq's own defaults wait for hours on a host that has gone silent.
const DEFAULTS: [(&str, &str); 4] = [
    ("keepalives_idle", "30"),
    ("keepalives_interval", "10"),
    ("keepalives_count", "3"),
    ("fallback_application_name", "fusee"),
];

/// Calls `open` with the connection string of each host in turn, until it succeeds.
pub(super) fn connect<T, E: ToString>(endpoint: &Endpoint, open: impl Fn(&str) -> Result<T, E>) -> Result<T> {
    endpoint.connect(|url, host| open(&conninfo(url, host, endpoint.connect_timeout().as_secs())))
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
