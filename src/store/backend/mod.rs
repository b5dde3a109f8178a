//! The databases.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use crate::config::DatabaseKind;
use crate::error::{Error, Result};
use crate::store::conn::backend::Backend;

pub(crate) fn of(kind: DatabaseKind) -> Result<&'static dyn Backend> {
    let feature = match kind {
        DatabaseKind::Sqlite => "sqlite",
        DatabaseKind::Postgres => "postgres",
        DatabaseKind::Mysql | DatabaseKind::Mariadb => "mysql",
    };
    match feature {
        #[cfg(feature = "sqlite")]
        "sqlite" => Ok(&sqlite::SqliteBackend),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(&postgres::PostgresBackend),
        #[cfg(feature = "mysql")]
        "mysql" => Ok(&mysql::MysqlBackend),
        _ => Err(Error::Settings(format!(
            "this build of fusee has no {kind} support; build it with `--features {feature}`"
        ))),
    }
}
