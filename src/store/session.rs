//! One connection together with the tables that it works on.

use std::time::Duration;

use diesel::QueryResult;
use diesel::result::DatabaseErrorKind;
use diesel::result::Error::DatabaseError;

use super::dialect::{Dialect, Purpose};
use super::driver::Driver;
use super::sql::{Row, Sql, Value};
use super::{Aftermath, Ticket};
use crate::job::InstanceId;
use crate::time::Clock;

/// Which tables a store uses, and as whom.
#[derive(Clone)]
pub(crate) struct Scope {
    pub prefix: String,
    pub instance: InstanceId,
    /// Also how long a server lets one of the engine's transactions idle, which frees the rows of a frozen process.
    pub lock_time: Duration,
    pub keeps_history: bool,
    pub clock: Clock,
    /// Whether connections keep their sessions from one transaction to the next, as they do unless a pooler is between.
    pub has_sessions: bool,
}

pub(crate) struct Session<'a> {
    pub driver: &'a mut dyn Driver,
    pub dialect: &'static dyn Dialect,
    pub scope: &'a Scope,
    pub aftermath: Aftermath,
}

impl<'a> Session<'a> {
    pub fn new(driver: &'a mut dyn Driver, scope: &'a Scope) -> Self {
        Self { dialect: driver.dialect(), driver, scope, aftermath: Aftermath::default() }
    }

    pub fn sql<'v>(&self, template: &str, values: impl IntoIterator<Item = Value<'v>>) -> Sql<'v>
    where
        'a: 'v,
    {
        Sql::new(self.dialect, &self.scope.prefix, &self.scope.clock).push(template, values)
    }

    /// A `DELETE` that finds its rows through this index, up to where its condition goes.
    pub fn delete_from<'v>(&self, table: &str, index: &str) -> Sql<'v>
    where
        'a: 'v,
    {
        self.sql(&self.dialect.delete_from(table, index), []).push(" WHERE ", [])
    }

    pub fn execute(&mut self, sql: Sql<'_>) -> QueryResult<usize> {
        self.driver.execute(&sql)
    }

    /// Runs a statement on these tickets' rows. Its text ends where their condition goes.
    pub fn execute_on<'v>(
        &mut self,
        tickets: &[Ticket],
        start: impl Fn(&Self) -> Sql<'v>,
    ) -> QueryResult<usize> {
        let chunks = tickets.chunks(self.dialect.keys_per_statement());
        chunks.map(|chunk| self.execute(self.dialect.push_keys(start(self), chunk))).sum()
    }

    /// Inserts any number of rows of one shape into a table with its columns.
    pub fn insert_rows<'v, const N: usize>(
        &mut self,
        table: &str,
        shape: &str,
        mut rows: impl Iterator<Item = [Value<'v>; N]>,
        suffix: &str,
    ) -> QueryResult<()>
    where
        'a: 'v,
    {
        while let Some(first) = rows.next() {
            let sql = self.sql("INSERT INTO ", []).push(table, []).push(" VALUES ", []).push(shape, first);
            let sql =
                rows.by_ref().take(999).fold(sql, |sql, row| sql.push_varying(", ", []).push(shape, row));
            self.execute(sql.push(suffix, []))?;
        }
        Ok(())
    }

    /// Runs statements that bind nothing, in one round trip.
    pub fn run_script(&mut self, template: &str) -> QueryResult<()> {
        let script = self.sql(template, []).into_text();
        self.driver.batch_execute(&script)
    }

    pub fn rows<T>(
        &mut self,
        sql: Sql<'_>,
        mut read: impl FnMut(&dyn Row) -> QueryResult<T>,
    ) -> QueryResult<Vec<T>> {
        let mut rows = Vec::new();
        self.driver.each_row(&sql, &mut |row| read(row).map(|value| rows.push(value)))?;
        Ok(rows)
    }

    pub fn optional_row<T>(
        &mut self,
        sql: Sql<'_>,
        read: impl FnMut(&dyn Row) -> QueryResult<T>,
    ) -> QueryResult<Option<T>> {
        Ok(self.rows(sql, read)?.pop())
    }

    pub fn row<T>(&mut self, sql: Sql<'_>, read: impl FnMut(&dyn Row) -> QueryResult<T>) -> QueryResult<T> {
        self.optional_row(sql, read)?.ok_or(diesel::result::Error::NotFound)
    }

    /// One of the engine's own short transactions, or a part of the one that is open.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        if self.driver.is_unfinished() {
            return work(self);
        }
        self.begin(Purpose::Engine, self.scope.lock_time)?;
        let result = work(self);
        self.end(result)
    }

    /// Reads through indexes, whatever the statistics say. It takes no lock.
    pub fn reading<T>(&mut self, work: impl FnOnce(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        if self.dialect.plan_pins().is_some() { self.transaction(work) } else { work(self) }
    }

    /// Single statements run at the server's default isolation. If that is stricter than READ COMMITTED and refuses
    /// them, or if they lose a deadlock, they are repeated in a transaction of the engine's.
    pub fn retrying<T>(&mut self, mut work: impl FnMut(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        match work(self) {
            Err(DatabaseError(DatabaseErrorKind::SerializationFailure, _))
                if !self.driver.is_unfinished() =>
            {
                self.transaction(work)
            }
            result => result,
        }
    }

    /// Whether a transaction was undone for another's sake, and may well succeed if it is repeated.
    pub fn lost_a_race(&self, error: &diesel::result::Error) -> bool {
        self.dialect.is_lock_timeout(error)
            || matches!(error, DatabaseError(DatabaseErrorKind::SerializationFailure, _))
    }

    /// All or nothing, inside or outside a transaction of the caller's.
    pub fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        // SQLite must take its write lock before it reads, or it fails if another has written meanwhile.
        match self.dialect.is_embedded() && !self.driver.is_unfinished() {
            true => self.begin(Purpose::Engine, self.scope.lock_time)?,
            false => self.driver.begin(None)?,
        }
        let result = work(self);
        self.end(result)
    }

    pub fn begin(&mut self, purpose: Purpose, idle_limit: Duration) -> QueryResult<()> {
        let begin = self.sql(&self.dialect.begin(purpose, idle_limit), []).into_text();
        self.driver.begin(Some(&begin))
    }

    pub fn before_commit(&mut self) -> QueryResult<()> {
        self.dialect.before_commit(self.scope.lock_time).map_or(Ok(()), |script| self.run_script(&script))
    }

    /// Commits on success. Otherwise it rolls back, and keeps the first error even if that fails too.
    pub fn end<T>(&mut self, result: QueryResult<T>) -> QueryResult<T> {
        match result {
            Ok(value) => self.driver.commit().map(|()| value),
            Err(error) => {
                let _ = self.driver.rollback();
                Err(error)
            }
        }
    }
}
