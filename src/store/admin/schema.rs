//! Creates, upgrades, checks and removes the tables under one prefix.

use std::fmt;
use std::time::Duration;

use diesel::QueryResult;

use crate::config::DataSourceConfig;
use crate::error::{Error, Result};
use crate::store::conn::Conn;
use crate::store::conn::backend::Backend;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::locks;
use crate::store::sql::fault::Fault;
use crate::store::sql::{Row, Sql};
use crate::time::Clock;

const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// For each schema version, the oldest release that can run on it.
const OLDEST_RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];
const MIGRATION_TRIES: usize = 20;
const VERSIONS_TABLE: &str = "CREATE TABLE IF NOT EXISTS {migrations} \
    (version BIGINT PRIMARY KEY, oldest_release VARCHAR(40) NOT NULL);\n";

/// What opening the tables found and did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Migration {
    /// The tables were already fit for this release.
    UpToDate,
    /// There were no tables, and now there are.
    Created,
    /// The tables were of an older version.
    Upgraded,
}

impl fmt::Display for Migration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::UpToDate => "up to date",
            Self::Created => "created",
            Self::Upgraded => "upgraded",
        })
    }
}

struct Installed {
    version: usize,
    oldest_release: String,
}

impl Store {
    /// Checks the tables, after creating or upgrading them if the settings allow it.
    pub fn prepare_tables(&self) -> Result<Migration> {
        let DataSourceConfig { create_tables, timeout, .. } = self.connections.endpoint.config;
        let (place, is_applications) = (self.place(), self.connections.is_applications);
        let migration = self.connections.call(Caller::Client, Access::Write, timeout * 10, move |conn| {
            let migration = ensure(conn, create_tables, &place)?;
            if !is_applications {
                conn.backend.configure(conn, timeout)?;
            }
            Ok(migration)
        })?;
        if migration != Migration::UpToDate {
            log::info!("set up the tables {}", self.place());
        }
        Ok(migration)
    }

    pub fn remove_tables(&self) -> Result<()> {
        self.call(Caller::Client, Access::Write, remove)
    }

    /// The server's limit on connections, and the median times of a small commit and of a query.
    pub fn probe(&self) -> Result<(Option<u64>, Duration, Duration)> {
        self.call(Caller::Client, Access::Write, |conn| {
            let limit =
                conn.backend.connection_limit().map(|sql| conn.row(conn.sql(sql, []), |row| row.int(0)));
            let commit = median_time(|| locks::touch(conn, locks::Lock::Probe))?;
            let query = median_time(|| conn.now().map(drop))?;
            Ok((limit.transpose()?.map(i64::cast_unsigned), commit, query))
        })
    }
}

fn median_time(mut call: impl FnMut() -> QueryResult<()>) -> QueryResult<Duration> {
    let mut times = [Duration::ZERO; 9];
    for time in &mut times {
        let began = std::time::Instant::now();
        call()?;
        *time = began.elapsed();
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// Makes sure that this release can use the tables. `place` names them in errors.
pub(crate) fn ensure(conn: &mut Conn<'_>, may_change: bool, place: &str) -> Result<Migration> {
    let latest = conn.backend.migrations().len();
    let mut migration = Migration::UpToDate;
    let mut found = installed(conn)?;
    if may_change && found.version < latest {
        let mut migrate = |conn: &mut Conn<'_>| {
            // Another instance may have done it while this one waited for the lock.
            let from = installed(conn)?.version;
            if from < latest {
                conn.run_script(&script(conn.backend, &conn.scope.prefix, from))?;
                migration = if from == 0 { Migration::Created } else { Migration::Upgraded };
            }
            Ok(())
        };
        // Running instances may be in the way. On Galera the lock is one node's, so another may be making the same changes.
        let is_galera = conn.scope.server.is_galera;
        let may_pass = |fault: Fault| fault.is_contention() || is_galera && fault == Fault::Refused;
        for tries_left in (0..MIGRATION_TRIES).rev() {
            match conn.backend.with_schema_lock(conn, &mut migrate) {
                Err(error) if tries_left > 0 && may_pass(Fault::of(&error)) => {}
                result => {
                    result?;
                    break;
                }
            }
        }
        found = installed(conn)?;
    }
    match found.version {
        0 => Err(Error::NotInstalled(format!("there are no tables {place}"))),
        version if version < latest => {
            Err(Error::NotInstalled(format!("the tables {place} are at version {version}, not {latest}")))
        }
        version if release_numbers(&found.oldest_release) > release_numbers(RELEASE) => {
            Err(Error::Incompatible(format!(
                "the tables {place} are at version {version}, which needs fusee {} or later; \
                 this is {RELEASE}",
                found.oldest_release.escape_debug()
            )))
        }
        _ => Ok(migration),
    }
}

/// The SQL that takes the tables from a version to the latest.
pub(crate) fn script(backend: &'static dyn Backend, prefix: &str, from: usize) -> String {
    let mut sql = Sql::new(backend, prefix, &Clock::System).push(VERSIONS_TABLE, []);
    for (index, (migration, release)) in
        backend.migrations().iter().zip(OLDEST_RELEASES).enumerate().skip(from)
    {
        let record = format!("\nINSERT INTO {{migrations}} VALUES ({}, '{release}');\n", index + 1);
        sql = sql.push("\n", []).push(migration, []).push(&record, []);
    }
    sql.into_text()
}

/// Drops whatever the migrations create. The versions table goes first, so that half a removal is no installation.
pub(crate) fn remove(conn: &mut Conn<'_>) -> QueryResult<()> {
    let mut script = String::new();
    for statement in [VERSIONS_TABLE].iter().chain(conn.backend.migrations()).flat_map(|sql| sql.lines()) {
        let created = statement.strip_prefix("CREATE ").and_then(|rest| rest.split_once(' '));
        if let Some((kind @ ("TABLE" | "FUNCTION"), rest)) = created {
            let name = rest.split(['{', '}']).nth(1).expect("a prefixed name");
            script += &format!("DROP {kind} IF EXISTS {{{name}}};");
        }
    }
    conn.backend.with_schema_lock(conn, &mut |conn| conn.run_script(&script))
}

fn installed(conn: &mut Conn<'_>) -> QueryResult<Installed> {
    let nothing = Installed { version: 0, oldest_release: String::new() };
    if !conn.backend.has_table(conn, &format!("{}migrations", conn.scope.prefix))? {
        return Ok(nothing);
    }
    let sql = conn.sql("SELECT version, oldest_release FROM {migrations} ORDER BY version DESC LIMIT 1", []);
    let read = |row: &dyn Row| Ok(Installed { version: row.int(0)? as usize, oldest_release: row.text(1) });
    Ok(conn.optional_row(sql, read)?.unwrap_or(nothing))
}

fn release_numbers(release: &str) -> Vec<u64> {
    release.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}
