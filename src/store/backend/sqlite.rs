//! SQLite: one writer at a time, so a write transaction is all the row locking there is.

use std::any::Any;
use std::ffi::CStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use diesel::query_builder::AstPass;
use diesel::result::Error as DieselError;
use diesel::sql_types::{BigInt, Binary, Nullable, Text};
use diesel::sqlite::{BusyDecision, Sqlite, SqliteValue};
use diesel::{Connection, QueryResult, SqliteConnection, deserialize};
use libsqlite3_sys as ffi;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use crate::config::DatabaseUrl;
use crate::error::{Error, Result};
use crate::job::ValidJob;
use crate::model::{Claim, ClaimRequest, LockToken, SuccessorRequest, Successors, initial_state};
use crate::store::conn::backend::{Backend, Purpose, ServerTraits, Shortcut};
use crate::store::conn::endpoint::Endpoint;
use crate::store::conn::{Conn, Scope};
use crate::store::ops::{acquire, owned};
use crate::store::rows::insert;
use crate::store::rules::trails;
use crate::store::sql::driver::Driver;
use crate::store::sql::fault::Fault;
use crate::store::sql::syntax::{Fragment, Syntax, usual_fragment};
use crate::store::sql::{Codec, Sql, Value, list, values};

pub(super) struct SqliteBackend;

impl Syntax for SqliteBackend {
    fn fragment(&self, name: &str) -> Option<Fragment> {
        Some(Fragment::Text(match name {
            "now" => return Some(Fragment::LocalClock),
            "by_lane" => "INDEXED BY {jobs_lane}",
            "by_turn" => "INDEXED BY {jobs_turn}",
            "by_tenant" => "INDEXED BY {jobs_tenant}",
            "by_due" => "INDEXED BY {jobs_due}",
            "skip_locked" | "for_update" => "",
            "nobody" => "zeroblob(16)",
            "integer" => "INTEGER",
            "listed_names" => "json_each(?) n",
            "from_changes" => {
                "FROM (
                    SELECT value ->> 'seq' AS changed_seq, value ->> 'new_state' AS new_state,
                        value ->> 'new_due_at' AS new_due_at,
                        value ->> 'new_attempts' AS new_attempts, value ->> 'new_crashes' AS new_crashes,
                        value ->> 'new_error' AS new_error, value ->> 'new_cause' AS new_cause,
                        value ->> 'new_series' AS new_series, value ->> 'new_progress' AS new_progress
                    FROM json_each(?)
                 ) WHERE seq = changed_seq"
            }
            _ => return usual_fragment(name),
        }))
    }

    fn push_keys<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a> {
        let mut seqs: Vec<_> = tokens.iter().map(|token| token.seq).collect();
        seqs.sort_unstable();
        match seqs[..] {
            // A batch is usually one unbroken run, which needs one seek instead of one for each row.
            [first, .., last] | [first @ last] if seqs.windows(2).all(|pair| pair[0] + 1 == pair[1]) => {
                sql.push("seq BETWEEN ? AND ?", values![first, last])
            }
            _ => sql.push_varying(&format!("seq IN ({})", list(seqs)), []),
        }
    }
}

impl Backend for SqliteBackend {
    fn is_embedded(&self) -> bool {
        true
    }

    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>> {
        let config = &endpoint.config;
        let DatabaseUrl::Sqlite(path) = &config.url else { unreachable!("the backend follows the URL") };
        if path.is_dir() {
            return Err(endpoint.error("that is a folder; name a file in it"));
        }
        if !config.create_tables && !path.exists() {
            return Err(Error::NotInstalled(format!("there is no database at {}", config.url)));
        }
        let uri = format!("file:{}", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC));
        let mut connection = SqliteConnection::establish(&uri).map_err(|error| endpoint.error(error))?;
        connection.on_busy(wait_while_busy(config.timeout));
        let synchronous = if config.skips_sync { "NORMAL" } else { "FULL" };
        // On macOS a plain sync leaves the data in the drive's cache. Elsewhere `fullfsync` changes nothing.
        let pragmas = format!(
            "PRAGMA synchronous = {synchronous}; PRAGMA fullfsync = ON;
             PRAGMA journal_size_limit = 67108864; PRAGMA wal_autocheckpoint = 4000"
        );
        let driver: &mut dyn Driver = &mut connection;
        driver.batch_execute(&pragmas).map_err(|error| endpoint.error(with_code(error, driver)))?;
        Ok(Box::new(connection))
    }

    fn borrow(&self, conn: &mut Conn<'_>, timeout: Duration) -> QueryResult<Option<String>> {
        let mut undo = String::new();
        for (pragma, value) in [("busy_timeout", timeout.as_millis()), ("fullfsync", 1)] {
            // Pragmas act when they are prepared, so a cached one would repeat its first answer.
            let ask = conn.sql("PRAGMA ", []).push_varying(pragma, []);
            if conn.row(ask, |row| row.int(0))? == 0 {
                conn.run_script(&format!("PRAGMA {pragma} = {value}"))?;
                undo += &format!("PRAGMA {pragma} = 0;");
            }
        }
        Ok(Some(undo).filter(|undo| !undo.is_empty()))
    }

    /// The bundled library is fit, but a build can link the system's or SQLCipher in its place.
    fn check_server(&self, conn: &mut Conn<'_>) -> Result<ServerTraits> {
        let version = conn.row(conn.sql("SELECT sqlite_version()", []), |row| Ok(row.text(0)))?;
        check_version(&version).map(|()| ServerTraits::default())
    }

    fn with_code(&self, error: DieselError, driver: &mut dyn Driver, _: &Scope) -> DieselError {
        with_code(error, driver)
    }

    fn is_in_transaction(&self, conn: &mut Conn<'_>) -> QueryResult<bool> {
        Ok(ask_handle(conn.driver, ffi::sqlite3_get_autocommit) == Some(0))
    }

    fn configure(&self, conn: &mut Conn<'_>, timeout: Duration) -> QueryResult<()> {
        // Changing the journal mode can fail as busy without asking the busy handler.
        let mut wait = wait_while_busy(timeout);
        let mut tries = 0..;
        loop {
            match conn.run_script("PRAGMA journal_mode = WAL") {
                Err(error)
                    if Fault::of(&error) == Fault::LockTimeout
                        && wait(tries.next().unwrap_or(1)) == BusyDecision::Retry => {}
                result => return result,
            }
        }
    }

    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../migrations/sqlite/0001_jobs.sql"),
            include_str!("../../../migrations/sqlite/0002_upgrade.sql"),
        ]
    }

    fn has_table(&self, conn: &mut Conn<'_>, name: &str) -> QueryResult<bool> {
        let sql =
            conn.sql("SELECT count(*) FROM sqlite_schema WHERE type = 'table' AND name = ?", values![name]);
        conn.row(sql, |row| Ok(row.int(0)? > 0))
    }

    fn begin(&self, purpose: Purpose, _: Duration, _: ServerTraits) -> String {
        // A deferred transaction that later wants to write fails at once if another has written meanwhile.
        match purpose {
            Purpose::Snapshot => "BEGIN",
            Purpose::Engine => "BEGIN IMMEDIATE",
            Purpose::Application => "BEGIN IMMEDIATE; SAVEPOINT lost_to_a_rollback",
        }
        .to_owned()
    }

    /// `INSERT OR ROLLBACK` and some errors end the transaction and take the savepoint with it. If the handler ignores
    /// that, its job would otherwise finish without its writes.
    fn before_commit(&self, _: Duration, is_callers: bool) -> Option<String> {
        (!is_callers).then(|| "RELEASE SAVEPOINT lost_to_a_rollback".to_owned())
    }

    fn claim(&self, conn: &mut Conn<'_>, request: &ClaimRequest) -> Shortcut<Claim> {
        request.is_large().then(|| conn.transaction(|conn| trails::follow(conn, request, acquire::lock_jobs)))
    }

    fn finish(
        &self,
        conn: &mut Conn<'_>,
        tokens: &[LockToken],
        _: &SuccessorRequest,
        _: &mut Successors,
    ) -> Shortcut<Vec<usize>> {
        Some(owned::finish_unread(conn, tokens, ""))
    }

    /// Binding a value costs as much as storing it, so what the jobs share is bound once.
    fn insert(&self, conn: &mut Conn<'_>, jobs: &[&ValidJob]) -> Shortcut<()> {
        let first = jobs[0];
        if !jobs.iter().all(|job| job.is_plain_like(first)) {
            return None;
        }
        let due = insert::due_time(first.due);
        let shared = conn.sql(
            "INSERT INTO {jobs} (state, queue, job_type, priority, due_at, id, payload)
             SELECT ?, ?, ?, ?, ? + ? * {now}, * FROM (VALUES (?, ?)",
            values![
                initial_state(first),
                first.queue.as_str(),
                first.job_type.as_str(),
                first.priority,
                due.micros,
                i64::from(due.from_now),
                first.id,
                first.payload.as_str()
            ],
        );
        let sql = jobs[1..]
            .iter()
            .fold(shared, |sql, job| sql.push(", (?, ?)", values![job.id, job.payload.as_str()]));
        Some(conn.execute(sql.push(")", [])).map(drop))
    }
}

/// Refuses the versions with the WAL-reset bug, in which two connections that write can corrupt the file.
fn check_version(version: &str) -> Result<()> {
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    let has_backport = matches!(numbers[..], [3, 50, patch] if patch >= 7)
        || matches!(numbers[..], [3, 44, patch] if patch >= 6);
    if has_backport || numbers[..] >= [3, 51, 3][..] {
        return Ok(());
    }
    Err(Error::Incompatible(format!(
        "this build links SQLite {version}, which can corrupt a database that has several writers; \
         link 3.51.3 or later, as the bundled library is"
    )))
}

/// diesel keeps only the message of an error. For these codes that is SQLite's fixed text, which has no translations.
#[expect(unsafe_code)]
fn with_code(error: DieselError, driver: &mut dyn Driver) -> DieselError {
    // SAFETY: for any code, SQLite returns a static C string.
    let has_code = |code| {
        unsafe { CStr::from_ptr(ffi::sqlite3_errstr(code)) }.to_bytes() == error.to_string().as_bytes()
    };
    if has_code(ffi::SQLITE_BUSY) {
        Fault::LockTimeout.assign(error, None)
    } else if has_code(ffi::SQLITE_READONLY) {
        Fault::ReadOnly.assign(error, None)
    } else if has_code(ffi::SQLITE_FULL) {
        Fault::DiskFull.assign(error, None)
    } else if has_code(ffi::SQLITE_IOERR) || has_code(ffi::SQLITE_CANTOPEN) {
        with_system_error(error, ask_handle(driver, ffi::sqlite3_system_errno).unwrap_or(0))
    } else {
        error
    }
}

/// "disk I/O error" alone does not say that the disk is full. The operating system's error does.
fn with_system_error(error: DieselError, number: i32) -> DieselError {
    let cause = io::Error::from_raw_os_error(number);
    match cause.kind() {
        _ if number == 0 => error,
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            Fault::DiskFull.assign(error, Some(&format!("the disk is full, or a limit is reached: {cause}")))
        }
        _ => Fault::Refused.assign(error, Some(&cause.to_string())),
    }
}

/// Calls one of SQLite's functions that only read a number from the connection's handle. An async driver does not
/// show its handle.
#[expect(unsafe_code)]
fn ask_handle(
    driver: &mut dyn Driver,
    getter: unsafe extern "C" fn(*mut ffi::sqlite3) -> i32,
) -> Option<i32> {
    let connection = (driver as &mut dyn Any).downcast_mut::<SqliteConnection>()?;
    // SAFETY: the handle is open, and a getter neither keeps it nor changes its state.
    Some(unsafe { connection.with_raw_connection(|handle| getter(handle)) })
}

/// SQLite's own handler backs off to 100 ms, which lets a busy neighbour keep the lock for seconds.
fn wait_while_busy(timeout: Duration) -> impl FnMut(i32) -> BusyDecision + Send + 'static {
    let mut since = Instant::now();
    move |tries| {
        if tries == 0 {
            since = Instant::now();
        }
        if since.elapsed() >= timeout {
            return BusyDecision::GiveUp;
        }
        std::thread::sleep(Duration::from_micros(fastrand::u64(200..2000)));
        BusyDecision::Retry
    }
}

impl Codec for Sqlite {
    const CACHES_STATEMENTS: bool = true;

    fn bind<'b>(value: &'b Value<'_>, out: &mut AstPass<'_, 'b, Self>) -> QueryResult<()> {
        match value {
            Value::Int(int) => out.push_bind_param::<BigInt, _>(int),
            Value::Text(text) => out.push_bind_param::<Nullable<Text>, _>(text),
            Value::Id(id) => out.push_bind_param::<Binary, [u8]>(id.as_bytes()),
            #[cfg(feature = "postgres")]
            Value::Postgres(_) => unreachable!("only PostgreSQL's backend makes these"),
        }
    }

    fn int(mut raw: SqliteValue<'_, '_, '_>) -> deserialize::Result<i64> {
        Ok(raw.read_long())
    }

    fn bytes<T>(mut raw: SqliteValue<'_, '_, '_>, read: impl FnOnce(&[u8]) -> T) -> T {
        read(raw.read_blob())
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn versions_with_the_wal_reset_bug_are_refused() {
        let versions = ["3.44.5", "3.44.6", "3.46.0", "3.50.6", "3.50.7", "3.51.2", "3.51.3", "3.54.0"];
        let accepted: Vec<_> =
            versions.into_iter().filter(|version| check_version(version).is_ok()).collect();
        assert_eq!(accepted, ["3.44.6", "3.50.7", "3.51.3", "3.54.0"]);
    }
}
