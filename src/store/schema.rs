//! Creates, upgrades, checks and removes the tables under one prefix.

use std::fmt;

use diesel::QueryResult;

use super::dialect::Dialect;
use super::session::Session;
use super::sql::Sql;
use crate::error::{Error, Result};
use crate::time::Clock;

const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// For each schema version, the oldest release that can run on it.
const OLDEST_RELEASES: [&str; 2] = ["0.1.0", "0.1.0"];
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

/// Makes sure that this release can use the tables. `place` names them in errors.
pub(super) fn ensure(session: &mut Session<'_>, may_change: bool, place: &str) -> Result<Migration> {
    let latest = session.dialect.migrations().len();
    let mut migration = Migration::UpToDate;
    let mut found = installed(session)?;
    if may_change && found.version < latest {
        session.dialect.with_schema_lock(session, &mut |session| {
            // Another instance may have done it while this one waited for the lock.
            let from = installed(session)?.version;
            if from < latest {
                let script = script(session.dialect, &session.scope.prefix, from);
                session.driver.batch_execute(&script)?;
                migration = if from == 0 { Migration::Created } else { Migration::Upgraded };
            }
            found = installed(session)?;
            Ok(())
        })?;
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
pub(super) fn script(dialect: &'static dyn Dialect, prefix: &str, from: usize) -> String {
    let mut sql = Sql::new(dialect, prefix, &Clock::System).push(VERSIONS_TABLE, []);
    for (index, (migration, release)) in
        dialect.migrations().iter().zip(OLDEST_RELEASES).enumerate().skip(from)
    {
        let record = format!("\nINSERT INTO {{migrations}} VALUES ({}, '{release}');\n", index + 1);
        sql = sql.push("\n", []).push(migration, []).push(&record, []);
    }
    sql.into_text()
}

/// Drops whatever the migrations create. The versions table goes first, so that half a removal is no installation.
pub(super) fn remove(session: &mut Session<'_>) -> QueryResult<()> {
    let mut script = String::new();
    for statement in [VERSIONS_TABLE].iter().chain(session.dialect.migrations()).flat_map(|sql| sql.lines()) {
        let created = statement.strip_prefix("CREATE ").and_then(|rest| rest.split_once(' '));
        if let Some((kind @ ("TABLE" | "FUNCTION"), rest)) = created {
            let name = rest.split(['{', '}']).nth(1).expect("a prefixed name");
            script += &format!("DROP {kind} IF EXISTS {{{name}}};");
        }
    }
    session.dialect.with_schema_lock(session, &mut |session| session.run_script(&script))
}

fn installed(session: &mut Session<'_>) -> QueryResult<Installed> {
    let nothing = Installed { version: 0, oldest_release: String::new() };
    if !session.dialect.has_table(session, &format!("{}migrations", session.scope.prefix))? {
        return Ok(nothing);
    }
    let sql =
        session.sql("SELECT version, oldest_release FROM {migrations} ORDER BY version DESC LIMIT 1", []);
    let read = |row: &dyn super::sql::Row| {
        Ok(Installed { version: row.int(0)? as usize, oldest_release: row.text(1) })
    };
    Ok(session.optional_row(sql, read)?.unwrap_or(nothing))
}

fn release_numbers(release: &str) -> Vec<u64> {
    release.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}
