//! The async drivers. Each test runs with every driver that its database has.

pub mod calls;
pub mod completing;

use std::time::Duration;

use diesel_async::sync_connection_wrapper::SyncConnectionWrapper;
use diesel_async::{
    AsyncConnection, AsyncMariadbConnection, AsyncMysqlConnection, AsyncPgConnection, TransactionManager,
};
use fusee::{AsyncWithin, Client, Context, JobResult};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, Database, Executor};

use crate::support::{Db, Flavor};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Sqlx,
    DieselAsync,
    TokioPostgres,
}

/// One driver on one test's tables. It is leaked, so that closures can copy the reference.
struct Driver {
    kind: Kind,
    flavor: Flavor,
    url: String,
    prefix: String,
}

/// A connection of any driver, in a transaction unless it was opened without one.
trait Session: Send {
    fn run(&mut self, sql: String) -> BoxFuture<'_, JobResult>;
    fn end(self: Box<Self>, commits: bool) -> BoxFuture<'static, JobResult>;
    fn within<'a>(&'a mut self, client: &'a Client) -> AsyncWithin<'a>;
    fn complete<'a>(&'a mut self, context: &'a Context, value: u32) -> BoxFuture<'a, JobResult<u32>>;
}

/// Runs a test once for each driver, on tables that are empty again. A runtime is entered, for the engines and the connections.
fn with_each_driver(db: &Db, test: impl AsyncFn(&Db, &'static Driver)) {
    let kinds = [Kind::Sqlx, Kind::DieselAsync, Kind::TokioPostgres];
    for kind in kinds.into_iter().filter(|&kind| kind != Kind::TokioPostgres || db.flavor.postgres()) {
        let db = &Db::new(db.flavor);
        db.client();
        let driver = Driver { kind, flavor: db.flavor, url: db.url.clone(), prefix: db.prefix.clone() };
        let _name = NameOnPanic(kind);
        tokio::runtime::Runtime::new().unwrap().block_on(test(db, Box::leak(Box::new(driver))));
    }
}

struct NameOnPanic(Kind);

impl Drop for NameOnPanic {
    fn drop(&mut self) {
        std::thread::panicking().then(|| eprintln!("the driver was {:?}", self.0));
    }
}

impl Driver {
    async fn begin(&self) -> Box<dyn Session> {
        self.open(true).await
    }

    /// A transaction that has written this number to the `effects` table.
    async fn begin_with_effect(&self, n: u32) -> Box<dyn Session> {
        let mut session = self.begin().await;
        session.run(format!("INSERT INTO {}effects (n) VALUES ({n})", self.prefix)).await.unwrap();
        session
    }

    async fn open(&self, begins: bool) -> Box<dyn Session> {
        let url = &self.url;
        match (self.kind, self.flavor) {
            (Kind::Sqlx, Flavor::Sqlite) => open_sqlx::<sqlx::Sqlite>(url, begins, "BEGIN IMMEDIATE").await,
            (Kind::Sqlx, Flavor::Postgres) => open_sqlx::<sqlx::Postgres>(url, begins, "BEGIN").await,
            (Kind::Sqlx, _) => open_sqlx::<sqlx::MySql>(url, begins, "BEGIN").await,
            (Kind::DieselAsync, Flavor::Sqlite) => {
                // A write as the first statement takes the write lock, as BEGIN IMMEDIATE would.
                let first =
                    format!("PRAGMA busy_timeout = 30000; DELETE FROM {}effects WHERE FALSE", self.prefix);
                let path = url.trim_start_matches("sqlite://");
                let mut session =
                    open_diesel::<SyncConnectionWrapper<diesel::SqliteConnection>>(path, begins).await;
                session.run(first).await.unwrap();
                session
            }
            (Kind::DieselAsync, Flavor::Postgres) => open_diesel::<AsyncPgConnection>(url, begins).await,
            (Kind::DieselAsync, Flavor::Mariadb) => open_diesel::<AsyncMariadbConnection>(url, begins).await,
            (Kind::DieselAsync, Flavor::Mysql) => open_diesel::<AsyncMysqlConnection>(url, begins).await,
            (Kind::TokioPostgres, _) => {
                let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
                tokio::spawn(connection);
                if begins {
                    Box::new(Box::leak(Box::new(client)).transaction().await.unwrap())
                } else {
                    Box::new(client)
                }
            }
        }
    }
}

async fn open_sqlx<DB>(url: &str, begins: bool, begin: &'static str) -> Box<dyn Session>
where
    DB: Database,
    sqlx::Transaction<'static, DB>: Session,
    sqlx::pool::PoolConnection<DB>: Session,
{
    let pool = sqlx::Pool::<DB>::connect(url).await.unwrap();
    if begins {
        Box::new(pool.begin_with(begin).await.unwrap())
    } else {
        Box::new(pool.acquire().await.unwrap())
    }
}

async fn open_diesel<C: AsyncConnection + Session + 'static>(url: &str, begins: bool) -> Box<dyn Session> {
    let mut connection = C::establish(url).await.unwrap();
    if begins {
        C::TransactionManager::begin_transaction(&mut connection).await.unwrap();
    }
    Box::new(connection)
}

async fn end_diesel<C: AsyncConnection>(mut connection: C, commits: bool) -> diesel::QueryResult<()> {
    match commits {
        true => C::TransactionManager::commit_transaction(&mut connection).await,
        false => C::TransactionManager::rollback_transaction(&mut connection).await,
    }
}

macro_rules! sessions {
    ($([$($type:ty),*] runs $run:expr, ends $end:expr;)*) => {$($(
        impl Session for $type {
            fn run(&mut self, sql: String) -> BoxFuture<'_, JobResult> {
                let run: for<'a> fn(&'a mut Self, String) -> BoxFuture<'a, JobResult> = $run;
                run(self, sql)
            }

            fn end(self: Box<Self>, commits: bool) -> BoxFuture<'static, JobResult> {
                let end: fn(Self, bool) -> BoxFuture<'static, JobResult> = $end;
                end(*self, commits)
            }

            fn within<'a>(&'a mut self, client: &'a Client) -> AsyncWithin<'a> {
                client.within_async(self)
            }

            fn complete<'a>(&'a mut self, context: &'a Context, value: u32) -> BoxFuture<'a, JobResult<u32>> {
                context.complete_in(self, value).boxed()
            }
        }
    )*)*};
}

type Transaction<DB> = sqlx::Transaction<'static, DB>;
type Pooled<DB> = sqlx::pool::PoolConnection<DB>;

sessions! {
    [Transaction<sqlx::Sqlite>, Transaction<sqlx::Postgres>, Transaction<sqlx::MySql>]
        runs |it, sql| async move { Ok(it.execute(AssertSqlSafe(sql)).await.map(drop)?) }.boxed(),
        ends |it, commits| async move { Ok(if commits { it.commit().await } else { it.rollback().await }?) }.boxed();
    [Pooled<sqlx::Sqlite>, Pooled<sqlx::Postgres>, Pooled<sqlx::MySql>]
        runs |it, sql| async move { Ok(it.execute(AssertSqlSafe(sql)).await.map(drop)?) }.boxed(),
        ends |_, _| unreachable!();
    [tokio_postgres::Transaction<'static>]
        runs |it, sql| async move { Ok(it.batch_execute(&sql).await?) }.boxed(),
        ends |it, commits| async move { Ok(if commits { it.commit().await } else { it.rollback().await }?) }.boxed();
    [tokio_postgres::Client]
        runs |it, sql| async move { Ok(it.batch_execute(&sql).await?) }.boxed(),
        ends |_, _| unreachable!();
    [SyncConnectionWrapper<diesel::SqliteConnection>, AsyncPgConnection, AsyncMariadbConnection, AsyncMysqlConnection]
        runs |it, sql| async move { Ok(diesel_async::SimpleAsyncConnection::batch_execute(it, &sql).await?) }.boxed(),
        ends |it, commits| async move { Ok(end_diesel(it, commits).await?) }.boxed();
}
