//! Chooses diesel's connection type at run time, for the commands that open a transaction of their own.

/// Evaluates `$body` with `$name` as the connection type of an open client's [`fusee::DatabaseKind`].
macro_rules! with_connection_type {
    ($kind:expr, $name:ident => $body:expr) => {
        match $kind {
            #[cfg(feature = "sqlite")]
            fusee::DatabaseKind::Sqlite => {
                type $name = diesel::SqliteConnection;
                $body
            }
            #[cfg(feature = "postgres")]
            fusee::DatabaseKind::Postgres => {
                type $name = diesel::PgConnection;
                $body
            }
            #[cfg(feature = "mysql")]
            fusee::DatabaseKind::Mysql => {
                type $name = diesel::MysqlConnection;
                $body
            }
            #[cfg(feature = "mysql")]
            fusee::DatabaseKind::Mariadb => {
                type $name = diesel::mariadb::MariadbConnection;
                $body
            }
            kind => unreachable!("a client is open on {kind}, so its feature is on"),
        }
    };
}
pub(crate) use with_connection_type;
