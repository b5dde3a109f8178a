//! Any connection behind one object type, so that nothing above it has a database type parameter.

use std::any::Any;
use std::marker::PhantomData;

use diesel::QueryResult;
use diesel::connection::{AnsiTransactionManager, LoadConnection, SimpleConnection, TransactionManager};
use diesel::expression::QueryMetadata;
use diesel::r2d2::{ConnectionManager, PooledConnection, R2D2Connection};
use diesel::sql_types::Untyped;

use crate::config::DatabaseKind;
use crate::store::sql::{Codec, DieselRow, Row, Statement};

/// The diesel connection of a database that fusee runs on: `SqliteConnection`, `PgConnection`, `MysqlConnection`
/// or `MariadbConnection`, each with its feature.
pub trait DatabaseConnection: AsConnection + R2D2Connection + Send + 'static {
    /// The kind of database that it connects to.
    const KIND: DatabaseKind;
}

/// A [`DatabaseConnection`], or one that is checked out of an r2d2 pool.
pub trait AsConnection {
    #[doc(hidden)]
    fn driver(&mut self) -> DriverRef<'_>;
}

/// Has no public constructor, which seals the traits above.
pub struct DriverRef<'a>(pub(crate) &'a mut dyn Driver);

impl<C: DatabaseConnection> AsConnection for PooledConnection<ConnectionManager<C>> {
    fn driver(&mut self) -> DriverRef<'_> {
        (**self).driver()
    }
}

macro_rules! connections {
    ($($feature:literal: $type:ty => $kind:ident;)*) => {$(
        #[cfg(feature = $feature)]
        impl DatabaseConnection for $type {
            const KIND: DatabaseKind = DatabaseKind::$kind;
        }

        #[cfg(feature = $feature)]
        impl AsConnection for $type {
            fn driver(&mut self) -> DriverRef<'_> {
                DriverRef(self)
            }
        }
    )*};
}

connections! {
    "sqlite": diesel::SqliteConnection => Sqlite;
    "postgres": diesel::PgConnection => Postgres;
    "mysql": diesel::MysqlConnection => Mysql;
    "mysql": diesel::mariadb::MariadbConnection => Mariadb;
}

pub(crate) trait Driver: SimpleConnection + Any + Send {
    fn kind(&self) -> DatabaseKind;
    fn execute(&mut self, statement: Statement<'_>) -> QueryResult<usize>;
    fn each_row(
        &mut self,
        statement: Statement<'_>,
        visit: &mut dyn FnMut(&dyn Row) -> QueryResult<()>,
    ) -> QueryResult<()>;
    /// Begins with this SQL. Without any, it begins a plain transaction, or a savepoint inside one.
    fn begin(&mut self, sql: Option<&str>) -> QueryResult<()>;
    fn commit(&mut self) -> QueryResult<()>;
    fn rollback(&mut self) -> QueryResult<()>;
    /// Whether the driver sees a transaction that is open or has failed to end.
    fn is_unfinished(&mut self) -> bool;

    fn answers(&mut self) -> bool {
        // diesel's own ping is a named statement, which a pooler would leave on a shared session.
        self.batch_execute("SELECT 1").is_ok()
    }
}

impl<C> Driver for C
where
    C: DatabaseConnection<TransactionManager = AnsiTransactionManager> + LoadConnection,
    C::Backend: Codec + QueryMetadata<Untyped>,
{
    fn kind(&self) -> DatabaseKind {
        C::KIND
    }

    fn execute(&mut self, statement: Statement<'_>) -> QueryResult<usize> {
        self.execute_returning_count(&statement)
    }

    fn each_row(
        &mut self,
        statement: Statement<'_>,
        visit: &mut dyn FnMut(&dyn Row) -> QueryResult<()>,
    ) -> QueryResult<()> {
        self.load(statement)?.try_for_each(|row| visit(&DieselRow::<_, C::Backend>(row?, PhantomData)))
    }

    fn begin(&mut self, sql: Option<&str>) -> QueryResult<()> {
        match sql {
            Some(sql) => AnsiTransactionManager::begin_transaction_sql(self, sql),
            None => AnsiTransactionManager::begin_transaction(self),
        }
    }

    fn commit(&mut self) -> QueryResult<()> {
        AnsiTransactionManager::commit_transaction(self)
    }

    fn rollback(&mut self) -> QueryResult<()> {
        AnsiTransactionManager::rollback_transaction(self)
    }

    fn is_unfinished(&mut self) -> bool {
        self.is_broken()
    }
}
