//! Connecting to MySQL or MariaDB, checking the server, and reading its errors.

use diesel::mariadb::MariadbConnection;
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel::{Connection, MysqlConnection, QueryResult};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::cluster::{self, Variables};
use crate::config::DatabaseKind;
use crate::config::url::{Host, ServerUrl, TlsMode};
use crate::error::{Error, Result};
use crate::store::conn::backend::{Abort, ServerTraits, SessionEnd, SessionMark};
use crate::store::conn::{Conn, Scope};
use crate::store::sql::Sql;
use crate::store::sql::driver::Driver;
use crate::store::sql::fault::Fault;

/// The largest statement is one payload at its limit, with room for the rest of its row.
const NEEDED_PACKET_BYTES: i64 = 9 << 20;
/// diesel does not decode a database's name, so the characters that are usual in one stay as they are.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b'$');
/// The server's id and the second at which it started, which `UUID_SHORT` begins with. Ids start again at each restart.
const SERVER_RUN: &str = "CONCAT(@@hostname, ' ', UUID_SHORT() >> 24)";

pub(super) fn connect(url: &ServerUrl, host: &Host) -> Result<Box<dyn Driver>, String> {
    let text = diesel_url(url, host);
    let connection = match url.kind {
        DatabaseKind::Mariadb => MariadbConnection::establish(&text).map(|opened| Box::new(opened) as _),
        _ => MysqlConnection::establish(&text).map(|opened| Box::new(opened) as _),
    };
    let mut connection: Box<dyn Driver> = connection.map_err(|error| {
        // libmariadb cannot require TLS without verifying, which surprises those who know MySQL's own client.
        let lacks_authority = url.tls.is_required() && url.tls.authority.is_none();
        let hint = " (the URL requires TLS; for a private certificate authority, name its file with ssl_ca)";
        format!("{error}{}", if lacks_authority { hint } else { "" })
    })?;
    // A server may turn autocommit off for new sessions, and single statements would then never commit. A Galera
    // node that is cut off from its cluster takes connections too, and shows itself by refusing `DO`.
    connection.batch_execute("SET autocommit = 1; DO 0").map_err(|error| error.to_string())?;
    Ok(connection)
}

fn diesel_url(url: &ServerUrl, host: &Host) -> String {
    let escape = |text: Option<&str>| utf8_percent_encode(text.unwrap_or_default(), ESCAPED).to_string();
    let needs_tcp =
        (host.port.is_some() || url.tls.is_required()) && !url.options.contains_key("unix_socket");
    let name = match host.name.as_deref().unwrap_or("localhost") {
        // For exactly "localhost" the client ignores the port and uses the default socket, which may be another server's.
        "localhost" if needs_tcp => "LOCALHOST".to_owned(),
        ipv6 if ipv6.contains(':') => format!("[{ipv6}]"),
        name => escape(Some(name)),
    };
    let tls = [
        ("ssl_mode", url.tls.mode.map(ssl_mode)),
        ("ssl_ca", url.tls.authority.as_deref().filter(|&file| file != "system")),
        ("ssl_cert", url.tls.certificate.as_deref()),
        ("ssl_key", url.tls.key.as_deref()),
    ];
    let options = url.options.iter().map(|(&name, value)| (name, Some(value.expose())));
    let given = tls.into_iter().chain(options).filter(|(_, value)| value.is_some());
    format!(
        "{}://{}:{}@{name}{}/{}?{}",
        url.kind.scheme(),
        escape(url.user.as_deref()),
        escape(url.password.as_ref().map(|password| password.expose())),
        host.port.map_or(String::new(), |port| format!(":{port}")),
        escape(url.database.as_deref()),
        given.map(|(name, value)| format!("{name}={}&", escape(value))).collect::<String>()
    )
}

fn ssl_mode(mode: TlsMode) -> &'static str {
    match mode {
        TlsMode::Disabled => "disabled",
        TlsMode::Allowed | TlsMode::Preferred => "preferred",
        TlsMode::Required => "required",
        TlsMode::VerifyAuthority => "verify_ca",
        TlsMode::VerifyHost => "verify_identity",
    }
}

pub(super) fn check(conn: &mut Conn<'_>) -> Result<ServerTraits> {
    let sql = conn.sql("SELECT VERSION(), DATABASE(), CAST(@@max_allowed_packet AS SIGNED)", []);
    let (version, database, packet) =
        conn.row(sql, |row| Ok((row.text(0), row.optional_text(1), row.int(2)?)))?;
    check_version(&version)?;
    if database.is_none() {
        return Err(Error::Settings(
            "the URL names no database, as in mysql://user@host/database".to_owned(),
        ));
    }
    if packet < NEEDED_PACKET_BYTES {
        return Err(Error::Incompatible(format!(
            "the server's max_allowed_packet is {packet} bytes, \
             too small for a payload of 8 MiB; raise it to 16M"
        )));
    }
    let names =
        "SHOW VARIABLES WHERE Variable_name RLIKE '^(innodb_snapshot_isolation|wsrep_|group_replication_)'";
    let variables = conn.rows(conn.sql(names, []), |row| Ok((row.text(0).to_lowercase(), row.text(1))))?;
    let (variables, is_mariadb) = (Variables::from_iter(variables), version.contains("MariaDB"));
    Ok(ServerTraits {
        is_mariadb,
        has_snapshot_isolation: variables.contains_key("innodb_snapshot_isolation"),
        is_galera: cluster::check(&variables, is_mariadb)?,
    })
}

/// Older servers lack `SKIP LOCKED` or `JSON_TABLE`.
fn check_version(version: &str) -> Result<()> {
    let (product, oldest) =
        if version.contains("MariaDB") { ("MariaDB", [10, 6]) } else { ("MySQL", [8, 0]) };
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    if numbers[..] >= oldest[..] {
        return Ok(());
    }
    let [major, minor] = oldest;
    Err(Error::Incompatible(format!(
        "the server is {product} {version}; fusee needs {major}.{minor} or later"
    )))
}

/// Most errors have the SQLSTATE HY000, and diesel does not pass on their numbers. So the server is asked for the number.
pub(super) fn with_code(error: DieselError, driver: &mut dyn Driver, scope: &Scope) -> DieselError {
    let DieselError::DatabaseError(DatabaseErrorKind::Unknown, cause) = &error else { return error };
    let is_galera = scope.server.is_galera;
    let is_vague =
        |state: &str| ["HY000", "40001", "70100"].contains(&state) || is_galera && state == "42000";
    if !cause.sqlstate().is_some_and(|state| is_vague(state.as_str())) {
        return error;
    }
    let fault = match last_error_number(driver, scope) {
        Err(_) => Fault::ConnectionLost,
        // A deadlock, or a row that is newer than the snapshot.
        Ok(1213 | 1020) => Fault::Deadlock,
        // A statement has found its transaction gone.
        Ok(1231) if is_galera => Fault::Deadlock,
        // The wait timed out, or was not allowed.
        Ok(1205 | 3572) => Fault::LockTimeout,
        // `read_only`, `super_read_only` or a read-only storage engine.
        Ok(1290 | 1836 | 1036) => Fault::ReadOnly,
        // diesel rolls back after a failed commit, which clears the number. Only the server's state can fail a commit.
        Ok(0) if Fault::of(&error) == Fault::Refused => Fault::ReadOnly,
        // Galera has lost its cluster during a commit, which the other nodes may still make.
        Ok(1180) => Fault::ConnectionLost,
        Ok(1021 | 1114) => Fault::DiskFull,
        Ok(_) => return error,
    };
    fault.assign(error, None)
}

/// Reads the session's last error. Galera reports a conflict as a deadlock, if it reports one.
pub(super) fn abort(conn: &mut Conn<'_>) -> Option<Abort> {
    match conn.scope.server.is_galera.then(|| last_error_number(conn.driver, conn.scope))? {
        Ok(1213 | 1231) => Some(Abort::Conflict),
        // A savepoint is gone.
        Ok(1305) => Some(Abort::Unexplained),
        _ => None,
    }
}

/// It uses the driver directly, because a failure here must not ask for a number in its turn.
fn last_error_number(driver: &mut dyn Driver, scope: &Scope) -> QueryResult<i64> {
    driver.batch_execute(
        "GET DIAGNOSTICS @fusee_last = NUMBER; GET DIAGNOSTICS CONDITION @fusee_last @fusee_error = MYSQL_ERRNO;
         GET DIAGNOSTICS CONDITION 1 @fusee_first = MYSQL_ERRNO",
    )?;
    let sql = Sql::new(scope.backend, &scope.prefix, &scope.clock);
    let mut number = 0;
    // The error is the last condition, unless MySQL has added its general "error from the storage engine" after it.
    let select = "SELECT CAST(IF(@fusee_error = 1030, @fusee_first, @fusee_error) AS SIGNED)";
    driver
        .each_row(sql.push_varying(select, []).statement, &mut |row| row.int(0).map(|read| number = read))?;
    driver.batch_execute("SET @fusee_first = NULL, @fusee_last = NULL, @fusee_error = NULL").map(|()| number)
}

pub(super) fn mark_session(conn: &mut Conn<'_>) -> QueryResult<SessionMark> {
    let sql = conn.sql("SELECT CAST(CONNECTION_ID() AS SIGNED), ", []).push_varying(SERVER_RUN, []);
    conn.row(sql, |row| Ok(SessionMark::Id { id: row.int(0)?, since: row.text(1) }))
}

pub(super) fn end_session(conn: &mut Conn<'_>, mark: &SessionMark) -> QueryResult<SessionEnd> {
    let this_run = conn.row(conn.sql("SELECT ", []).push(SERVER_RUN, []), |row| Ok(row.text(0)))?;
    match mark {
        SessionMark::Id { id, since } if *since == this_run => {
            match conn.run_script(&format!("KILL {id}")) {
                // There is no such session any more.
                Err(error) if Fault::of(&error) == Fault::Refused => Ok(SessionEnd::Gone),
                result => result.map(|()| SessionEnd::Ending),
            }
        }
        _ => Ok(SessionEnd::Gone),
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn old_servers_are_refused_by_name() {
        for version in
            ["8.0.36", "9.7.0", "10.6.0-MariaDB", "10.11.19-MariaDB-0+deb12u1", "11.4.2-MariaDB-log"]
        {
            check_version(version).unwrap();
        }
        assert!(check_version("5.7.44-log").unwrap_err().to_string().contains("needs 8.0"));
        assert!(check_version("10.5.27-MariaDB").unwrap_err().to_string().contains("needs 10.6"));
    }
}
