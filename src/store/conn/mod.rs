//! One connection together with the tables that it works on.

pub(crate) mod backend;
pub(crate) mod endpoint;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use diesel::QueryResult;

use crate::job::{InstanceId, JobId};
use crate::model::{LockToken, WakeHints};
use crate::store::conn::backend::{Backend, Purpose, ServerTraits, SessionMark, Shortcut};
use crate::store::sql::driver::Driver;
use crate::store::sql::fault::Fault;
use crate::store::sql::{IDS_PER_STATEMENT, Row, Sql, Statement, Value};
use crate::time::{Clock, DbTime};

/// How often a call that loses a deadlock is repeated before its caller hears of it. Between Galera's nodes, any two
/// transactions that change one row end like this, so a busy row can take many tries.
const DEADLOCK_RETRIES: u64 = 100;
const ROWS_PER_INSERT: usize = 1000;
/// An insert takes no further row once it has this much text. With the largest row, that fits every server's limit.
const TEXT_BYTES_PER_INSERT: usize = 4 << 20;

/// Which tables a store uses, and as whom.
#[derive(Clone)]
pub(crate) struct Scope {
    pub backend: &'static dyn Backend,
    pub prefix: String,
    pub instance: InstanceId,
    /// The shortest lock time. A server also ends an engine's transaction that idles this long, which frees the rows
    /// of a frozen process.
    pub lock_time: Duration,
    /// How long the results that this process writes are kept.
    pub results_time: Duration,
    /// Whether the tables kept history when that was last read. It only spares a fast path that would be refused.
    pub seems_to_keep_history: Arc<AtomicBool>,
    /// Only tests turn these off. The model test compares them with the portable code.
    pub uses_fast_paths: bool,
    pub clock: Clock,
    /// Whether connections keep their sessions from one transaction to the next, as they do unless a pooler is between.
    pub has_sessions: bool,
    pub server: ServerTraits,
}

pub(crate) struct Conn<'a> {
    pub driver: &'a mut dyn Driver,
    pub backend: &'static dyn Backend,
    pub scope: &'a Scope,
    pub wake_hints: WakeHints,
    /// Whether all reads see the tables as they were at one moment.
    pub has_snapshot: bool,
    /// Goes before each statement, where the server can find this session by nothing else.
    comment: &'a str,
    /// Whether the caller has a transaction open that diesel does not know of.
    is_in_foreign_transaction: bool,
    /// Whether the session is the application's, whose settings must stay as they are.
    pub is_callers: bool,
    /// Whether it writes for any owner, whose lock is known by its version alone. The fast paths name one owner, and are off.
    pub is_for_any_owner: bool,
}

impl<'a> Conn<'a> {
    pub fn new(driver: &'a mut dyn Driver, scope: &'a Scope) -> Self {
        let (backend, wake_hints) = (scope.backend, WakeHints::default());
        Self {
            backend,
            driver,
            scope,
            wake_hints,
            has_snapshot: false,
            comment: "",
            is_in_foreign_transaction: false,
            is_callers: false,
            is_for_any_owner: false,
        }
    }

    pub fn marked(self, mark: Option<&'a SessionMark>) -> Self {
        match mark {
            Some(SessionMark::Comment(comment)) => Self { comment, ..self },
            _ => self,
        }
    }

    /// How another connection can find this session, in order to end it. `is_direct` rules out a pooler.
    pub fn mark_on_server(&mut self, is_direct: bool) -> QueryResult<Option<SessionMark>> {
        self.backend.mark_session(self, is_direct)
    }

    /// Every call of the driver goes through here, so that each error has a code for [`Fault::of`].
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Driver) -> QueryResult<T>) -> QueryResult<T> {
        call(self.driver).map_err(|error| self.backend.with_code(error, self.driver, self.scope))
    }

    fn adapted<'v>(&mut self, sql: Sql<'v>) -> Statement<'v> {
        self.backend.adapt(sql, self.scope.server, self.is_in_transaction()).insert(0, self.comment).statement
    }

    pub fn sql<'v>(&self, template: &str, values: impl IntoIterator<Item = Value<'v>>) -> Sql<'v>
    where
        'a: 'v,
    {
        Sql::new(self.backend, &self.scope.prefix, &self.scope.clock).push(template, values)
    }

    /// A `DELETE` that finds its rows through this index, up to where its condition goes.
    pub fn delete_from<'v>(&self, table: &str, index: &str) -> Sql<'v>
    where
        'a: 'v,
    {
        self.sql(&self.backend.delete_from(table, index), []).push(" WHERE ", [])
    }

    pub fn execute(&mut self, sql: Sql<'_>) -> QueryResult<usize> {
        let sql = self.adapted(sql);
        self.call(|driver| driver.execute(sql))
    }

    /// Runs a statement on these tokens' rows. Its text ends where their condition goes.
    pub fn execute_on<'v>(
        &mut self,
        tokens: &[LockToken],
        start: impl Fn(&Self) -> Sql<'v>,
    ) -> QueryResult<usize> {
        let chunks = tokens.chunks(self.backend.keys_per_statement());
        chunks.map(|chunk| self.execute(self.backend.push_keys_to_write(start(self), chunk))).sum()
    }

    /// Runs a statement on these jobs' rows in a table with a `job_id` column. Its text ends with a condition.
    pub fn execute_for<'v>(&mut self, jobs: &[JobId], start: impl Fn(&Self) -> Sql<'v>) -> QueryResult<()> {
        jobs.chunks(IDS_PER_STATEMENT)
            .try_for_each(|chunk| self.execute(start(self).push_jobs(chunk)).map(drop))
    }

    /// Makes the lock on one row count on Galera's other nodes too. The row is named by its table and its key's column.
    pub fn extend_lock(&mut self, (table, column): (&str, &str), key: &str) -> QueryResult<()> {
        if self.scope.server.is_galera {
            self.execute(
                self.sql(&format!("UPDATE {table} SET {{touch}} WHERE {column} = ?"), [key.into()]),
            )?;
        }
        Ok(())
    }

    /// Reads these tokens' rows. `start` ends where their condition goes, and `locking` follows that.
    pub fn rows_of<'v, T>(
        &mut self,
        tokens: &[LockToken],
        start: impl Fn(&Self) -> Sql<'v>,
        locking: &str,
        read: impl Fn(&dyn Row) -> QueryResult<T>,
    ) -> QueryResult<Vec<T>> {
        let mut rows = Vec::new();
        for chunk in tokens.chunks(self.backend.keys_per_statement()) {
            rows.extend(self.rows(self.backend.push_keys(start(self), chunk).push(locking, []), &read)?);
        }
        Ok(rows)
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
        let text_bytes = |row: &[Value<'_>]| row.iter().map(Value::text_bytes).sum::<usize>();
        while let Some(first) = rows.next() {
            let (mut count, mut bytes) = (1, text_bytes(&first));
            let mut sql =
                self.sql("INSERT INTO ", []).push(table, []).push(" VALUES ", []).push(shape, first);
            while count < ROWS_PER_INSERT
                && bytes < TEXT_BYTES_PER_INSERT
                && let Some(row) = rows.next()
            {
                (count, bytes) = (count + 1, bytes + text_bytes(&row));
                sql = sql.push_varying(", ", []).push(shape, row);
            }
            self.execute(sql.push(suffix, []))?;
        }
        Ok(())
    }

    /// Runs statements that bind nothing, in one round trip.
    pub fn run_script(&mut self, template: &str) -> QueryResult<()> {
        let script = self.sql(self.comment, []).push(template, []).into_text();
        self.call(|driver| driver.batch_execute(&script))
    }

    pub fn rows<T>(
        &mut self,
        sql: Sql<'_>,
        mut read: impl FnMut(&dyn Row) -> QueryResult<T>,
    ) -> QueryResult<Vec<T>> {
        let (sql, mut rows) = (self.adapted(sql), Vec::new());
        self.call(|driver| driver.each_row(sql, &mut |row| read(row).map(|value| rows.push(value))))?;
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
        if self.is_in_transaction() {
            return work(self);
        }
        self.begin(Purpose::Engine, self.scope.lock_time)?;
        let result = work(self);
        self.end(result)
    }

    /// Reads the tables as they are at one moment, through indexes whatever the statistics say. It takes no lock.
    /// Without the snapshot, reads that go state by state would miss or repeat a job that moves.
    pub fn reading<T>(&mut self, work: impl FnOnce(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        if self.is_in_transaction() {
            return work(self);
        }
        self.begin(Purpose::Snapshot, self.scope.lock_time)?;
        self.has_snapshot = true;
        let result = work(self);
        self.has_snapshot = false;
        self.end(result)
    }

    /// Tries one of the backend's fast paths.
    pub fn fast_path<T>(&mut self, path: impl FnOnce(&dyn Backend, &mut Self) -> Shortcut<T>) -> Shortcut<T> {
        if self.scope.uses_fast_paths && !self.is_for_any_owner { path(self.backend, self) } else { None }
    }

    /// The database's clock.
    pub fn now(&mut self) -> QueryResult<DbTime> {
        self.row(self.sql("SELECT {now}", []), |row| row.time(0))
    }

    pub fn is_in_transaction(&mut self) -> bool {
        self.is_in_foreign_transaction || self.driver.is_unfinished()
    }

    /// Repeats work that loses a deadlock. Single statements run at the server's default isolation, which may refuse
    /// them in the same way, so the repeats are READ COMMITTED transactions.
    pub fn retrying<T>(&mut self, mut work: impl FnMut(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        let mut result = work(self);
        for retries in 0..DEADLOCK_RETRIES {
            if !result.as_ref().is_err_and(|error| Fault::of(error) == Fault::Deadlock)
                || self.is_in_transaction()
            {
                break;
            }
            // The pause is random, or the same calls would meet again.
            std::thread::sleep(Duration::from_millis(fastrand::u64(..=retries)));
            result = self.transaction(&mut work);
        }
        result
    }

    /// All or nothing, on the caller's connection. It never ends a transaction that the caller began.
    pub fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> QueryResult<T>) -> QueryResult<T> {
        if self.driver.is_unfinished() {
            self.call(|driver| driver.begin(None))?;
        } else if self.backend.is_in_transaction(self)? {
            return self.in_foreign_transaction(work);
        } else if self.backend.is_embedded() {
            // SQLite must take its write lock before it reads, or it fails if another has written meanwhile.
            self.begin(Purpose::Engine, self.scope.lock_time)?;
        } else {
            self.call(|driver| driver.begin(None))?;
        }
        let result = work(self);
        self.end(result)
    }

    /// diesel does not see a `BEGIN` that was sent as plain SQL. It would begin again and commit the caller's writes.
    fn in_foreign_transaction<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> QueryResult<T>,
    ) -> QueryResult<T> {
        // Without autocommit, a transaction counts as open only once it has read a table. On Galera each statement checks that.
        let first_read =
            if self.scope.server.is_galera { "DO (SELECT MIN(touched_at) FROM {locks}); " } else { "" };
        self.run_script(&format!("{first_read}SAVEPOINT fusee"))?;
        self.is_in_foreign_transaction = true;
        match work(self) {
            Ok(value) => self.run_script("RELEASE SAVEPOINT fusee").map(|()| value),
            Err(error) => {
                let _ = self.run_script("ROLLBACK TO SAVEPOINT fusee; RELEASE SAVEPOINT fusee");
                Err(error)
            }
        }
    }

    pub fn begin(&mut self, purpose: Purpose, idle_limit: Duration) -> QueryResult<()> {
        let begin = self.backend.begin(purpose, idle_limit, self.scope.server);
        let begin = self.sql(self.comment, []).push(&begin, []).into_text();
        self.call(|driver| driver.begin(Some(&begin)))
    }

    pub fn commit(&mut self) -> QueryResult<()> {
        self.call(|driver| driver.commit())
    }

    pub fn before_commit(&mut self) -> QueryResult<()> {
        let script = self.backend.before_commit(self.scope.lock_time, self.is_callers);
        script.map_or(Ok(()), |script| self.run_script(&script))
    }

    /// Commits on success. Otherwise it rolls back, and keeps the first error even if that fails too.
    pub fn end<T>(&mut self, result: QueryResult<T>) -> QueryResult<T> {
        match result {
            Ok(value) => self.commit().map(|()| value),
            Err(error) => {
                let _ = self.driver.rollback();
                Err(error)
            }
        }
    }
}
