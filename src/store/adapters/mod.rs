//! The connections of async drivers, on which the store runs its own statements.
//!
//! An adapter only sends what it is given. `relay` lets the store's blocking code give it statements.

#[cfg(feature = "diesel-async")]
mod diesel_async;
mod relay;
#[cfg(feature = "sqlx")]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

use diesel::QueryResult;
use futures_util::future::BoxFuture;

use crate::config::DatabaseKind;
use crate::store::sql::{Row, Statement};

/// A connection or a transaction of an async driver. Each driver needs its feature, and that of its database.
///
/// | Feature | Types |
/// |---|---|
/// | `sqlx` | `Transaction`, `PoolConnection`, `PgConnection`, `MySqlConnection`, `SqliteConnection` |
/// | `tokio-postgres` | `Transaction`, `Client` |
/// | `diesel-async` | `AsyncPgConnection`, `AsyncMysqlConnection`, `AsyncMariadbConnection`, `SyncConnectionWrapper<SqliteConnection>` |
#[diagnostic::on_unimplemented(
    note = "turn on fusee's features for the driver and for the database",
    note = "for a reference or a pool's wrapper, pass what is behind it, as in `&mut **connection`"
)]
pub trait AsAsyncConnection: Send {
    #[doc(hidden)]
    fn adapter(&mut self) -> AdapterRef<'_>;
}

/// Has no public constructor, which seals the trait above.
pub struct AdapterRef<'a>(Box<dyn Adapter + 'a>);

/// One call's use of a connection.
///
/// The call can be dropped at any await. So an adapter that is dropped between [`Request::Begin`] and its end must keep
/// the caller from committing the statements in between, which are only a part of one change.
trait Adapter: Send {
    fn kind(&self) -> DatabaseKind;

    /// Whether the driver sees an open transaction.
    fn is_in_transaction(&mut self) -> bool;

    fn send(&mut self, request: Request) -> BoxFuture<'_, QueryResult<Answer>>;
}

#[cfg_attr(
    not(any(feature = "sqlx", feature = "tokio-postgres", feature = "diesel-async")),
    expect(dead_code)
)]
enum Request {
    Execute(Statement<'static>),
    Fetch(Statement<'static>),
    /// Statements that bind nothing.
    Script(String),
    /// Begins with this SQL. Without any, it begins a plain transaction, or a savepoint inside one.
    Begin(Option<String>),
    Commit,
    Rollback,
}

#[derive(Default)]
struct Answer {
    changed_rows: usize,
    rows: Vec<Box<dyn Row + Send>>,
}

#[cfg(any(feature = "sqlx", feature = "tokio-postgres", feature = "diesel-async"))]
impl Answer {
    fn changed(rows: u64) -> Self {
        Self { changed_rows: rows as usize, ..Self::default() }
    }

    fn of<R: Row + Send + 'static>(rows: impl IntoIterator<Item = R>) -> Self {
        Self { rows: rows.into_iter().map(|row| Box::new(row) as _).collect(), ..Self::default() }
    }
}
