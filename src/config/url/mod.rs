//! Database URLs. Each is parsed once, here, into a value that cannot show its password.
//!
//! A driver never sees the text that the user wrote: its connection string is built from the parsed value. Otherwise a
//! driver could read the text differently, quote a password in an error or ignore a parameter.

mod credentials;
mod mask;
mod parameters;
mod server;
#[cfg(test)]
mod tests;
mod tls;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

pub(crate) use self::mask::without_passwords;
pub(crate) use self::server::{Host, ServerUrl};
#[cfg(any(feature = "postgres", feature = "mysql", test))]
pub(crate) use self::tls::TlsMode;
use crate::error::{Error, Result};

/// A kind of database, and so the type of its diesel connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DatabaseKind {
    /// `sqlite://`, with `SqliteConnection`.
    Sqlite,
    /// `postgres://`, with `PgConnection`.
    Postgres,
    /// `mysql://`, with `MysqlConnection`.
    Mysql,
    /// `mariadb://`, with `MariadbConnection`.
    Mariadb,
}

impl DatabaseKind {
    pub(crate) fn scheme(self) -> &'static str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
            Self::Mariadb => "mariadb",
        }
    }
}

impl fmt::Display for DatabaseKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sqlite => "SQLite",
            Self::Postgres => "PostgreSQL",
            Self::Mysql => "MySQL",
            Self::Mariadb => "MariaDB",
        })
    }
}

#[derive(Clone)]
pub(crate) enum DatabaseUrl {
    Sqlite(PathBuf),
    Server(Box<ServerUrl>),
}

impl Default for DatabaseUrl {
    fn default() -> Self {
        Self::Sqlite(PathBuf::new())
    }
}

impl DatabaseUrl {
    pub fn kind(&self) -> DatabaseKind {
        match self {
            Self::Sqlite(_) => DatabaseKind::Sqlite,
            Self::Server(url) => url.kind,
        }
    }
}

impl FromStr for DatabaseUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let server = |kind, rest| ServerUrl::parse(kind, rest).map(|url| Self::Server(url.into()));
        match (scheme.to_lowercase().as_str(), rest.strip_prefix("//")) {
            ("sqlite", path) => sqlite_file(path.unwrap_or(rest)).map(Self::Sqlite),
            ("postgres" | "postgresql", Some(rest)) => server(DatabaseKind::Postgres, rest),
            ("mysql", Some(rest)) => server(DatabaseKind::Mysql, rest),
            ("mariadb", Some(rest)) => server(DatabaseKind::Mariadb, rest),
            ("jdbc", _) => refuse("this is a JDBC URL; leave out `jdbc:`"),
            _ => refuse("the URL must start with sqlite://, postgres://, mysql:// or mariadb://"),
        }
    }
}

fn sqlite_file(path: &str) -> Result<PathBuf> {
    match path {
        "" => refuse("the URL names no file, as in sqlite://fusee.db"),
        ":memory:" | "/:memory:" => {
            refuse("the engine uses several connections, so SQLite needs a file and not :memory:")
        }
        _ if path.contains('?') => refuse("a SQLite URL is a path, and takes no ?parameters"),
        _ => Ok(path.into()),
    }
}

/// Returns the error for a bad URL. `cause` must not quote the URL, because any part of a malformed URL may belong to
/// the password.
fn refuse<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(cause.into()))
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => {
                write!(f, "sqlite://{}", std::path::absolute(path).as_ref().unwrap_or(path).display())
            }
            Self::Server(url) => url.fmt(f),
        }
    }
}
