//! A URL's parameters. Each is applied or rejected, because ignoring one could drop a request for TLS.
//!
//! Tools spell one parameter in many ways, so names match in any letter case, with or without `-` and `_`.

use super::credentials::{Secret, decode};
use super::server::{Host, ServerUrl, parse_port};
use super::tls::TlsMode;
use super::{DatabaseKind, refuse};
use crate::config::placeholder::suggests_secret;
use crate::error::Result;

/// The parameters that go to libpq as they are. A libpq that is too old for one refuses it by name.
const LIBPQ: &str = "application_name channel_binding client_encoding connect_timeout \
    fallback_application_name gssdelegation gssencmode gsslib keepalives keepalives_count keepalives_idle \
    keepalives_interval krbsrvname load_balance_hosts max_protocol_version min_protocol_version \
    oauth_client_id oauth_client_secret oauth_issuer oauth_scope options passfile require_auth requirepeer \
    scram_client_key scram_server_key service ssl_max_protocol_version ssl_min_protocol_version sslcertmode \
    sslcompression sslcrl sslcrldir sslkeylogfile sslnegotiation sslpassword sslsni target_session_attrs \
    tcp_user_timeout";

const NOT_NEEDED: &str = "fusee has no use for it, so remove it";

enum Parameter {
    User,
    Password,
    Database,
    Hosts,
    Ports,
    Addresses,
    TlsMode,
    /// A boolean parameter. `true` requests this TLS mode, and `false` has no effect.
    TlsSwitch(TlsMode),
    TlsAuthority,
    TlsCertificate,
    TlsKey,
    Schema,
    Pooler,
    /// The parameter is passed to the driver under this name.
    Driver(&'static str),
    /// The parameter belongs to another tool, and is rejected. The text says what to do instead.
    Foreign(&'static str),
}

fn find(kind: DatabaseKind, name: &str) -> Option<Parameter> {
    use Parameter::*;
    let name = folded(name);
    Some(match (name.as_str(), kind == DatabaseKind::Postgres) {
        ("user" | "username", _) => User,
        ("password", _) => Password,
        ("dbname" | "database", _) => Database,
        ("host", _) => Hosts,
        ("port", _) => Ports,
        ("sslmode" | "ssl" | "usessl" | "tls", _) => TlsMode,
        ("requiressl", _) => TlsSwitch(self::TlsMode::Required),
        ("verifyservercertificate", _) => TlsSwitch(self::TlsMode::VerifyAuthority),
        ("sslca" | "sslrootcert" | "serversslcert", _) => TlsAuthority,
        ("sslcert", _) => TlsCertificate,
        ("sslkey", _) => TlsKey,
        ("hostaddr", true) => Addresses,
        ("currentschema" | "schema" | "searchpath", true) => Schema,
        ("pgbouncer", true) => Pooler,
        ("unixsocket" | "socket", false) => Driver("unix_socket"),
        ("localinfile", false) => Driver("local_infile"),
        (name, true) if let Some(own) = LIBPQ.split(' ').find(|own| folded(own) == name) => Driver(own),
        ("connectionlimit" | "poolmaxconns" | "poolsize" | "maxpoolsize", _) => {
            Foreign("set fusee.dataSource.maxConnections instead")
        }
        ("pooltimeout" | "connecttimeout" | "sockettimeout" | "timeout" | "readtimeout", _) => {
            Foreign("set fusee.dataSource.timeout instead")
        }
        ("sslaccept" | "sslfactory" | "trustservercertificate", _) => {
            Foreign("use sslmode and ssl_ca instead")
        }
        ("targetservertype", true) => Foreign("use target_session_attrs instead"),
        (
            "charset"
            | "characterencoding"
            | "useunicode"
            | "servertimezone"
            | "parsetime"
            | "loc"
            | "autoreconnect"
            | "allowpublickeyretrieval"
            | "preparethreshold"
            | "statementcachesize",
            _,
        ) => Foreign(NOT_NEEDED),
        _ => return None,
    })
}

/// Whether text before an `=` is surely a parameter's name, and not a part of a password.
pub(super) fn is_known(name: &str) -> bool {
    suggests_secret(name)
        || [DatabaseKind::Postgres, DatabaseKind::Mysql].into_iter().any(|kind| find(kind, name).is_some())
}

fn folded(name: &str) -> String {
    name.to_ascii_lowercase().replace(['-', '_'], "")
}

/// Applies the text after the `?`, and returns that text for display, with secrets masked.
pub(super) fn apply(url: &mut ServerUrl, query: &str) -> Result<String> {
    let (mut shown, mut follows_a_secret) = (String::new(), false);
    for (place, pair) in query.split('&').filter(|pair| !pair.is_empty()).enumerate() {
        let (name, value) = pair.split_once('=').map_or((pair, None), |(name, value)| (name, Some(value)));
        let Some((parameter, value)) = find(url.kind, name).zip(value) else {
            // Text with no `=`, or after a password, may be the rest of a password that holds `?` or `&`.
            return refuse(if follows_a_secret || value.is_none() {
                format!(
                    "parameter number {} is unknown or has no =; in a password, write & as %26",
                    place + 1
                )
            } else {
                format!("{} URLs have no parameter {name:?}", url.kind)
            });
        };
        if let Err(cause) = set(url, parameter, decode(value)) {
            return refuse(format!("the parameter {name} is refused: {cause}"));
        }
        follows_a_secret |= suggests_secret(name);
        let value = if suggests_secret(name) { "***" } else { value };
        shown += &format!("{}{name}={value}", if place == 0 { '?' } else { '&' });
    }
    Ok(shown)
}

fn set(url: &mut ServerUrl, parameter: Parameter, value: String) -> Result<()> {
    let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    match parameter {
        Parameter::User => url.user = given(&value),
        Parameter::Password => url.password = given(&value).map(Secret::new),
        Parameter::Database => url.database = given(&value),
        Parameter::Hosts => hosts_with(url, &value).for_each(|(host, name)| host.name = given(name)),
        Parameter::Addresses => hosts_with(url, &value).for_each(|(host, ip)| host.address = given(ip)),
        Parameter::Ports => {
            for (host, port) in hosts_with(url, &value) {
                host.port = parse_port(port)?;
            }
        }
        Parameter::TlsMode => match TlsMode::named(&folded(&value)) {
            Some(mode) => ask_for_tls(url, mode)?,
            None => return refuse("its values are disable, prefer, require, verify-ca and verify-full"),
        },
        Parameter::TlsSwitch(mode) if is_on(&value)? => ask_for_tls(url, mode)?,
        Parameter::TlsSwitch(_) => {}
        Parameter::TlsAuthority => url.tls.authority = given(&value),
        Parameter::TlsCertificate => url.tls.certificate = given(&value),
        Parameter::TlsKey => url.tls.key = given(&value),
        Parameter::Pooler => url.is_pooled = is_on(&value)?,
        Parameter::Schema => {
            let path = value.replace('\\', "\\\\").replace(' ', "\\ ");
            add_server_options(url, &format!("-c search_path={path}"));
        }
        Parameter::Driver("options") => add_server_options(url, &value),
        Parameter::Driver("target_session_attrs") if value.contains("standby") || value == "read-only" => {
            return refuse("the engine writes, so it needs read-write, primary or any");
        }
        Parameter::Driver(name) => drop(url.options.insert(name, Secret::new(value))),
        Parameter::Foreign(advice) => return refuse(advice),
    }
    Ok(())
}

/// Pairs the hosts with a list's items, as libpq does: a longer list adds hosts, and a single item holds for all.
fn hosts_with<'a>(url: &'a mut ServerUrl, list: &'a str) -> impl Iterator<Item = (&'a mut Host, &'a str)> {
    let last = url.hosts.last().cloned().unwrap_or_default();
    url.hosts.resize(url.hosts.len().max(list.split(',').count()), last);
    url.hosts.iter_mut().zip(list.split(',').cycle())
}

fn ask_for_tls(url: &mut ServerUrl, mode: TlsMode) -> Result<()> {
    if url.tls.ask_for(mode) { Ok(()) } else { refuse("an earlier parameter says otherwise about TLS") }
}

fn is_on(value: &str) -> Result<bool> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => refuse("its values are true and false"),
    }
}

fn add_server_options(url: &mut ServerUrl, more: &str) {
    let earlier = url.options.get("options").map_or("", Secret::expose);
    url.options.insert("options", Secret::new(format!("{earlier} {more}").trim_start().to_owned()));
}
