//! sqlx, on each database whose feature is on.

use diesel::QueryResult;
use diesel::result::Error::{DeserializationError, SerializationError};
use futures_util::future::BoxFuture;
use sqlx::error::BoxDynError;
use sqlx::pool::PoolConnection;
use sqlx::{Arguments, AssertSqlSafe, Database, Executor, IntoArguments, SqlSafeStr, Transaction};
// sqlx's own guard rolls the caller's whole transaction back if it is dropped while it sets its savepoint, and the
// caller's commit then succeeds. The manager behind the guard has no such fault.
use sqlx_core::transaction::TransactionManager;

use super::{Adapter, AdapterRef, Answer, AsAsyncConnection, Request};
use crate::config::DatabaseKind;
use crate::store::sql::fault::{connection_lost, database_error};
use crate::store::sql::{Row, Statement, Value};

/// How one of sqlx's databases binds and reads the few types that the store uses.
trait Codec: Database<Arguments: IntoArguments<Self>> {
    const KIND: DatabaseKind;

    fn bind(arguments: &mut Self::Arguments, value: Value<'_>) -> Result<(), BoxDynError>;
    fn changed_rows(result: Self::QueryResult) -> u64;
    fn int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;
    fn bytes(row: &Self::Row, column: usize) -> Option<&[u8]>;
}

struct Sqlx<'a, DB: Database> {
    connection: &'a mut DB::Connection,
    /// How many transactions and savepoints the caller has open.
    callers_depth: usize,
    in_flight: InFlight,
}

/// What the request that has not been answered does to the transaction.
#[derive(Clone, Copy)]
enum InFlight {
    Nothing,
    Begin,
    End,
}

impl<'a, DB: Database> Sqlx<'a, DB> {
    fn new(connection: &'a mut DB::Connection) -> Self {
        let callers_depth = DB::TransactionManager::get_transaction_depth(connection);
        Self { connection, callers_depth, in_flight: InFlight::Nothing }
    }
}

impl<DB: Database> Drop for Sqlx<'_, DB> {
    fn drop(&mut self) {
        let must_roll_back = match (self.in_flight, DB::NAME == "SQLite") {
            // SQLite's worker thread undoes a begin that nobody awaits, so a rollback would hit the caller's transaction.
            (InFlight::Begin, true) => false,
            // After an end that nobody awaits, that thread ignores the next rollback, which must not be the caller's.
            (InFlight::End, true) => true,
            _ => DB::TransactionManager::get_transaction_depth(self.connection) > self.callers_depth,
        };
        if must_roll_back {
            DB::TransactionManager::start_rollback(self.connection);
        }
    }
}

impl<DB: Codec> Adapter for Sqlx<'_, DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    fn kind(&self) -> DatabaseKind {
        DB::KIND
    }

    fn is_in_transaction(&mut self) -> bool {
        self.callers_depth > 0
    }

    fn send(&mut self, request: Request) -> BoxFuture<'_, QueryResult<Answer>> {
        let Self { connection, in_flight, .. } = self;
        Box::pin(async move {
            *in_flight = match request {
                Request::Begin(_) => InFlight::Begin,
                Request::Commit | Request::Rollback => InFlight::End,
                _ => InFlight::Nothing,
            };
            let connection = &mut **connection;
            let ended = match request {
                Request::Execute(statement) => {
                    let result = connection.execute(query::<DB>(statement)?).await;
                    return Ok(Answer::changed(DB::changed_rows(result.map_err(error_of)?)));
                }
                Request::Fetch(statement) => {
                    let rows = connection.fetch_all(query::<DB>(statement)?).await.map_err(error_of)?;
                    return Ok(Answer::of(rows.into_iter().map(SqlxRow::<DB>)));
                }
                Request::Script(script) => connection.execute(AssertSqlSafe(script)).await.map(drop),
                Request::Begin(sql) => {
                    let sql = sql.map(|sql| AssertSqlSafe(sql).into_sql_str());
                    DB::TransactionManager::begin(connection, sql).await
                }
                Request::Commit => DB::TransactionManager::commit(connection).await,
                Request::Rollback => DB::TransactionManager::rollback(connection).await,
            };
            *in_flight = InFlight::Nothing;
            ended.map(|()| Answer::default()).map_err(error_of)
        })
    }
}

fn query<DB: Codec>(statement: Statement<'_>) -> QueryResult<impl sqlx::Execute<'static, DB> + use<DB>> {
    let is_postgres = DB::KIND == DatabaseKind::Postgres;
    // PostgreSQL would keep a prepared statement's plan from when its table was small.
    let is_kept = statement.reusable.unwrap_or(!is_postgres);
    let ((text, values), mut arguments) = (statement.with_placeholders(is_postgres), Default::default());
    values.into_iter().try_for_each(|value| DB::bind(&mut arguments, value)).map_err(SerializationError)?;
    Ok(Query::<DB> { text, arguments: Some(arguments), is_kept })
}

struct Query<DB: Database> {
    text: String,
    arguments: Option<DB::Arguments>,
    is_kept: bool,
}

impl<DB: Database> sqlx::Execute<'static, DB> for Query<DB> {
    fn sql(self) -> sqlx::SqlStr {
        AssertSqlSafe(self.text).into_sql_str()
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, BoxDynError> {
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.is_kept
    }
}

fn error_of(error: sqlx::Error) -> diesel::result::Error {
    match error {
        sqlx::Error::Database(error) => database_error(error.message(), error.code().as_deref()),
        error => connection_lost(error),
    }
}

struct SqlxRow<DB: Database>(DB::Row);

impl<DB: Codec> Row for SqlxRow<DB> {
    fn int(&self, column: usize) -> QueryResult<i64> {
        DB::int(&self.0, column).map(Option::unwrap_or_default).map_err(|it| DeserializationError(it.into()))
    }

    fn bytes(&self, column: usize, read: &mut dyn FnMut(&[u8])) {
        DB::bytes(&self.0, column).map(read);
    }
}

macro_rules! databases {
    ($($feature:literal: $database:ty, $connection:ty => $kind:ident, $bind:expr, $int:expr;)*) => {$(
        #[cfg(feature = $feature)]
        impl Codec for $database {
            const KIND: DatabaseKind = DatabaseKind::$kind;

            fn bind(arguments: &mut Self::Arguments, value: Value<'_>) -> Result<(), BoxDynError> {
                match value {
                    Value::Int(int) => arguments.add(int),
                    Value::Text(text) => arguments.add(text.map(String::from)),
                    Value::Id(id) => arguments.add(id),
                    #[cfg(feature = "postgres")]
                    Value::Postgres(value) => $bind(arguments, value),
                }
            }

            fn changed_rows(result: Self::QueryResult) -> u64 {
                result.rows_affected()
            }

            fn int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
                $int(row, column)
            }

            fn bytes(row: &Self::Row, column: usize) -> Option<&[u8]> {
                sqlx::Row::try_get_unchecked(row, column).ok()?
            }
        }

        #[cfg(feature = $feature)]
        impl AsAsyncConnection for $connection {
            fn adapter(&mut self) -> AdapterRef<'_> {
                AdapterRef(Box::new(Sqlx::<$database>::new(self)))
            }
        }
    )*};
}

databases! {
    "sqlite": sqlx::Sqlite, sqlx::SqliteConnection => Sqlite, only_for_postgres, sqlx::Row::try_get_unchecked;
    "mysql": sqlx::MySql, sqlx::MySqlConnection => Mysql, only_for_postgres, sqlx::Row::try_get_unchecked;
    "postgres": sqlx::Postgres, sqlx::PgConnection => Postgres, postgres::bind, postgres::int;
}

#[cfg(all(feature = "postgres", any(feature = "sqlite", feature = "mysql")))]
fn only_for_postgres<A, V>(_: A, _: V) -> Result<(), BoxDynError> {
    unreachable!("only PostgreSQL's backend makes these")
}

#[cfg(feature = "postgres")]
mod postgres {
    use sqlx::postgres::{PgArguments, PgRow};

    use super::*;
    use crate::store::sql::postgres::{Value, read_int};

    pub fn bind(arguments: &mut PgArguments, value: Value<'_>) -> Result<(), BoxDynError> {
        match value {
            Value::Bool(flag) => arguments.add(flag),
            Value::Ints(ints) => arguments.add(ints),
            Value::Texts(texts) => arguments.add(texts),
            Value::Ids(ids) => arguments.add(ids),
            Value::Addresses(_) => unreachable!("only the engine's own connections finish jobs in groups"),
        }
    }

    pub fn int(row: &PgRow, column: usize) -> sqlx::Result<Option<i64>> {
        Ok(sqlx::Postgres::bytes(row, column).map(read_int))
    }
}

impl<DB: Database<Connection: AsAsyncConnection>> AsAsyncConnection for Transaction<'_, DB> {
    fn adapter(&mut self) -> AdapterRef<'_> {
        (**self).adapter()
    }
}

impl<DB: Database<Connection: AsAsyncConnection>> AsAsyncConnection for PoolConnection<DB> {
    fn adapter(&mut self) -> AdapterRef<'_> {
        (**self).adapter()
    }
}
