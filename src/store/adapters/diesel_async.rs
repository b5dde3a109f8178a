//! diesel-async, on each database whose feature is on.

use std::marker::PhantomData;

use diesel::QueryResult;
use diesel::result::Error::DatabaseError;
use diesel_async::{AsyncConnection, AsyncConnectionCore, SimpleAsyncConnection, TransactionManager};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};

use super::{Adapter, AdapterRef, Answer, AsAsyncConnection, Request};
use crate::config::DatabaseKind;
use crate::store::sql::DieselRow;
use crate::store::sql::fault::Fault;

struct DieselAsync<'a, C: AsyncConnection> {
    connection: &'a mut C,
    has_begun: bool,
}

/// diesel-async cannot queue a rollback. So the transaction is marked as broken, which makes the caller's commit fail
/// and has a pool close the connection.
impl<C: AsyncConnection> Drop for DieselAsync<'_, C> {
    fn drop(&mut self) {
        // On SQLite, diesel-async panics if a statement is dropped on a current-thread runtime, and would again here.
        if self.has_begun && !std::thread::panicking() {
            C::TransactionManager::transaction_manager_status_mut(self.connection).set_in_error();
        }
    }
}

impl<C: AsyncConnection> DieselAsync<'_, C> {
    async fn begin(&mut self) -> QueryResult<()> {
        self.has_begun = true;
        C::TransactionManager::begin_transaction(self.connection)
            .await
            .inspect_err(|_| self.has_begun = false)
    }

    async fn end(&mut self, commits: bool) -> QueryResult<()> {
        let ended = match commits {
            true => C::TransactionManager::commit_transaction(self.connection).await,
            false => C::TransactionManager::rollback_transaction(self.connection).await,
        };
        self.has_begun = false;
        ended
    }
}

/// Every error of a server's has a code. One without is the driver's own, about the connection.
fn with_code(error: diesel::result::Error, kind: DatabaseKind) -> diesel::result::Error {
    match &error {
        DatabaseError(_, cause) if cause.sqlstate().is_none() && kind != DatabaseKind::Sqlite => {
            Fault::ConnectionLost.assign(error, None)
        }
        _ => error,
    }
}

/// Only SQLite is begun with SQL of the store's own, which takes the write lock at once.
#[cfg(feature = "sqlite")]
async fn begin_on_sqlite(adapter: &mut DieselAsync<'_, AsyncSqlite>, sql: String) -> QueryResult<()> {
    let begin = move |it: &mut _| diesel::connection::AnsiTransactionManager::begin_transaction_sql(it, &sql);
    adapter.has_begun = true;
    adapter.connection.spawn_blocking(begin).await.inspect_err(|_| adapter.has_begun = false)
}

#[cfg(feature = "sqlite")]
type AsyncSqlite = diesel_async::sync_connection_wrapper::SyncConnectionWrapper<diesel::SqliteConnection>;

#[cfg(any(feature = "postgres", feature = "mysql"))]
async fn begin_on_server<C: AsyncConnection>(adapter: &mut DieselAsync<'_, C>, _: String) -> QueryResult<()> {
    adapter.begin().await
}

macro_rules! connections {
    ($($feature:literal: $type:ty => $kind:ident, $begin_with:ident;)*) => {$(
        #[cfg(feature = $feature)]
        impl AsAsyncConnection for $type {
            fn adapter(&mut self) -> AdapterRef<'_> {
                AdapterRef(Box::new(DieselAsync { connection: self, has_begun: false }))
            }
        }

        #[cfg(feature = $feature)]
        impl Adapter for DieselAsync<'_, $type> {
            fn kind(&self) -> DatabaseKind {
                DatabaseKind::$kind
            }

            fn is_in_transaction(&mut self) -> bool {
                let status = <$type as AsyncConnection>::TransactionManager::transaction_manager_status_mut;
                !matches!(status(self.connection).transaction_depth(), Ok(None))
            }

            fn send(&mut self, request: Request) -> BoxFuture<'_, QueryResult<Answer>> {
                let answer = async move {
                    match request {
                        Request::Execute(statement) => {
                            let changed = self.connection.execute_returning_count(statement).await?;
                            return Ok(Answer::changed(changed as u64));
                        }
                        Request::Fetch(statement) => {
                            let rows: Vec<_> = self.connection.load(statement).await?.try_collect().await?;
                            let row = |row| DieselRow::<_, <$type as AsyncConnectionCore>::Backend>(row, PhantomData);
                            return Ok(Answer::of(rows.into_iter().map(row)));
                        }
                        Request::Script(script) => self.connection.batch_execute(&script).await?,
                        Request::Begin(Some(sql)) => $begin_with(self, sql).await?,
                        Request::Begin(None) => self.begin().await?,
                        Request::Commit => self.end(true).await?,
                        Request::Rollback => self.end(false).await?,
                    }
                    Ok(Answer::default())
                };
                Box::pin(answer.map(|answer| answer.map_err(|error| with_code(error, DatabaseKind::$kind))))
            }
        }
    )*};
}

connections! {
    "sqlite": AsyncSqlite => Sqlite, begin_on_sqlite;
    "postgres": diesel_async::AsyncPgConnection => Postgres, begin_on_server;
    "mysql": diesel_async::AsyncMysqlConnection => Mysql, begin_on_server;
    "mysql": diesel_async::AsyncMariadbConnection => Mariadb, begin_on_server;
}
