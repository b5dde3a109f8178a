//! A small banking application that stands in for the user's own tables, in SQL that every database accepts.

// Without a database feature, `open` creates no `SqlBank`, so the rest of this file is unused.
#![cfg_attr(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")), allow(unused))]

use std::marker::PhantomData;
use std::sync::Arc;

use diesel::query_dsl::LoadQuery;
use diesel::sql_types::{BigInt, Text};
use diesel::{QueryableByName, RunQueryDsl, sql_query};
use fusee::{
    BatchJob, Client, Context, DatabaseConnection, DatabaseKind, Handler, JobId, JobResult, NewJob, Step,
    Workflow,
};

use super::shape::{BATCH_WAIT, Probe};
use super::transfers::{self, ACCOUNTS, Transfer};

/// The contents of the bank's tables, for the audit.
pub struct BankState {
    /// The transfers whose producer's transaction committed.
    pub ordered: Vec<u64>,
    /// One entry for each part of a transfer that a handler's transaction committed.
    pub effects: Vec<u64>,
    /// The balance of each account, in the order of their ids. Every balance starts at 0.
    pub balances: Vec<i64>,
}

type AfterInsert = Box<dyn Fn(&Probe, &Context) -> JobResult + Send + Sync>;
type AfterBatch = Box<dyn Fn(&[BatchJob<Probe>]) -> JobResult + Send + Sync>;

pub trait Bank: Send + Sync {
    fn create(&self) -> fusee::Result<()>;
    fn remove(&self) -> fusee::Result<()>;
    /// Records and enqueues transfers in one transaction, which it then commits or rolls back.
    fn order(&self, transfers: &[Transfer], receipts: u8, commit: bool) -> fusee::Result<Vec<JobId>>;
    /// The handlers of the chaos workload.
    fn handlers(&self, shares_commits: bool) -> Vec<Handler>;
    /// A transactional handler that inserts a row for each job and then calls `after_insert`.
    fn probe_handler(&self, after_insert: AfterInsert) -> Handler;
    /// The same for batches, with one statement for each.
    fn probe_batch_handler(&self, most: usize, after_insert: AfterBatch) -> Handler;
    /// The same as a workflow's step.
    fn probe_step(
        &self,
        flow: &Workflow,
        n: u64,
        after_insert: fn(u64) -> JobResult<u64>,
    ) -> Step<'static, u64>;
    /// Commits a transaction that enqueues `job`. Without a job it inserts one plain row, as a baseline.
    fn insert_one(&self, n: u64, job: Option<NewJob>) -> fusee::Result<()>;
    /// Keeps a snapshot open while `wait` runs.
    fn hold_snapshot(&self, wait: &mut dyn FnMut()) -> fusee::Result<()>;
    /// The size of the jobs table with its indexes, or on SQLite of the database.
    fn table_bytes(&self) -> fusee::Result<i64>;
    fn state(&self) -> fusee::Result<BankState>;
    fn execute(&self, sql: &str) -> fusee::Result<()>;
    /// The values of a query's one column, named `n`.
    fn numbers(&self, sql: &str) -> fusee::Result<Vec<i64>>;
    /// The same for a column named `text`.
    fn texts(&self, sql: &str) -> fusee::Result<Vec<String>>;
}

pub fn open(client: Client, prefix: &str) -> Arc<dyn Bank> {
    crate::connection::with_connection_type!(client.database_kind(), C => {
        Arc::new(SqlBank::<C> { client, prefix: prefix.to_owned(), connection: PhantomData })
    })
}

struct SqlBank<C> {
    client: Client,
    prefix: String,
    connection: PhantomData<fn(C)>,
}

#[derive(QueryableByName)]
struct Number {
    #[diesel(sql_type = BigInt)]
    n: i64,
}

#[derive(QueryableByName)]
struct Words {
    #[diesel(sql_type = Text)]
    text: String,
}

impl<C: DatabaseConnection> SqlBank<C> {
    fn run_ddl(&self, sql: &str) -> fusee::Result<()> {
        let ddl_commits = matches!(C::KIND, DatabaseKind::Mysql | DatabaseKind::Mariadb);
        self.run_then(sql, ddl_commits, &mut || {})
    }

    /// Runs SQL in a transaction, and then calls `then`. If the SQL ends that transaction, the client may report it as
    /// lost. That error is expected, and is ignored if the SQL ran.
    fn run_then(&self, sql: &str, ends_transaction: bool, then: &mut dyn FnMut()) -> fusee::Result<()> {
        let mut has_run = false;
        let result = self.client.transaction(|connection: &mut C| {
            Ok(connection.batch_execute(sql).map(|()| {
                has_run = true;
                then()
            })?)
        });
        if has_run && ends_transaction { Ok(()) } else { result }
    }
}

impl<C: DatabaseConnection> Bank for SqlBank<C>
where
    diesel::query_builder::SqlQuery: LoadQuery<'static, C, Number> + LoadQuery<'static, C, Words>,
{
    fn numbers(&self, sql: &str) -> fusee::Result<Vec<i64>> {
        self.client.transaction(|connection: &mut C| {
            Ok(sql_query(sql).load(connection)?.iter().map(|row: &Number| row.n).collect())
        })
    }

    fn texts(&self, sql: &str) -> fusee::Result<Vec<String>> {
        self.client.transaction(|connection: &mut C| {
            Ok(sql_query(sql).load(connection)?.into_iter().map(|row: Words| row.text).collect())
        })
    }

    fn execute(&self, sql: &str) -> fusee::Result<()> {
        self.client.transaction(|connection: &mut C| Ok(connection.batch_execute(sql)?))
    }

    fn create(&self) -> fusee::Result<()> {
        let prefix = &self.prefix;
        let accounts: Vec<_> = (0..ACCOUNTS).map(|id| format!("({id}, 0)")).collect();
        // `effects.n` is not unique, so that a transfer applied twice shows in the audit instead of failing. MySQL may
        // require a primary key, so there the table gets a separate one.
        let is_mysql = matches!(C::KIND, DatabaseKind::Mysql | DatabaseKind::Mariadb);
        let key = if is_mysql { ", id BIGINT AUTO_INCREMENT PRIMARY KEY" } else { "" };
        self.run_ddl(&format!(
            "CREATE TABLE {prefix}accounts (id INTEGER PRIMARY KEY, balance BIGINT NOT NULL);
             CREATE TABLE {prefix}orders (n BIGINT PRIMARY KEY);
             CREATE TABLE {prefix}effects (n BIGINT NOT NULL{key})"
        ))?;
        self.execute(&format!("INSERT INTO {prefix}accounts VALUES {}", accounts.join(",")))
    }

    fn remove(&self) -> fusee::Result<()> {
        self.run_ddl(
            &["accounts", "orders", "effects"]
                .map(|table| format!("DROP TABLE IF EXISTS {}{table};", self.prefix))
                .concat(),
        )
    }

    fn order(&self, transfers: &[Transfer], receipts: u8, commit: bool) -> fusee::Result<Vec<JobId>> {
        let rows = Vec::from_iter(transfers.iter().map(|transfer| format!("({})", transfer.n))).join(",");
        let mut is_complete = false;
        let result = self.client.transaction(|connection: &mut C| {
            connection.batch_execute(&format!("INSERT INTO {}orders VALUES {rows}", self.prefix))?;
            let mut within = self.client.within(connection);
            let ids = within.enqueue_many(transfers.iter().map(|transfer| transfer.job()))?;
            within.enqueue_many(
                transfers.iter().zip(&ids).filter_map(|(transfer, &id)| transfer.decision(id)),
            )?;
            let receipts = transfers.iter().flat_map(|transfer| transfer.receipts(receipts));
            within.enqueue_many(receipts.map(transfers::receipt_job))?;
            is_complete = true;
            if commit { Ok(ids) } else { Err(diesel::result::Error::RollbackTransaction.into()) }
        });
        if is_complete && !commit { Ok(Vec::new()) } else { result }
    }

    fn handlers(&self, shares_commits: bool) -> Vec<Handler> {
        transfers::handlers::<C>(&self.prefix, shares_commits)
    }

    fn probe_step(
        &self,
        flow: &Workflow,
        n: u64,
        after_insert: fn(u64) -> JobResult<u64>,
    ) -> Step<'static, u64> {
        let prefix = self.prefix.clone();
        flow.transactional_step("step", move |connection: &mut C, _| {
            transfers::record(connection, &prefix, [n].into_iter())?;
            after_insert(n)
        })
    }

    fn probe_handler(&self, after_insert: AfterInsert) -> Handler {
        let prefix = self.prefix.clone();
        Handler::transactional(move |probe: Probe, connection: &mut C, context| {
            transfers::record(connection, &prefix, [probe.n].into_iter())?;
            after_insert(&probe, context)
        })
    }

    fn probe_batch_handler(&self, most: usize, after_insert: AfterBatch) -> Handler {
        let prefix = self.prefix.clone();
        Handler::transactional_batch(
            most,
            BATCH_WAIT,
            move |jobs: Vec<BatchJob<Probe>>, connection: &mut C| {
                transfers::record(connection, &prefix, jobs.iter().map(|job| job.payload.n))?;
                after_insert(&jobs)
            },
        )
    }

    fn insert_one(&self, n: u64, job: Option<NewJob>) -> fusee::Result<()> {
        self.client.transaction(|connection: &mut C| match job {
            Some(job) => self.client.within(connection).enqueue(job).map(drop),
            None => Ok(connection.batch_execute(&format!("INSERT INTO {}orders VALUES ({n})", self.prefix))?),
        })
    }

    fn hold_snapshot(&self, wait: &mut dyn FnMut()) -> fusee::Result<()> {
        let begin = match C::KIND {
            DatabaseKind::Sqlite => "BEGIN",
            DatabaseKind::Postgres => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            _ => "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION",
        };
        self.run_then(&format!("COMMIT; {begin}; SELECT COUNT(*) FROM {}orders", self.prefix), true, wait)
    }

    fn table_bytes(&self) -> fusee::Result<i64> {
        let table = format!("'{}jobs'", self.prefix);
        let sql = match C::KIND {
            DatabaseKind::Sqlite => {
                "SELECT page_count * page_size AS n FROM pragma_page_count, pragma_page_size".to_owned()
            }
            DatabaseKind::Postgres => format!("SELECT pg_total_relation_size({table}) AS n"),
            _ => format!(
                "SELECT CAST(data_length + index_length + data_free AS SIGNED) AS n
                 FROM information_schema.tables WHERE table_name = {table}"
            ),
        };
        Ok(self.numbers(&sql)?.iter().sum())
    }

    fn state(&self) -> fusee::Result<BankState> {
        let prefix = &self.prefix;
        let identities = |table| -> fusee::Result<_> {
            Ok(self
                .numbers(&format!("SELECT n FROM {prefix}{table}"))?
                .into_iter()
                .map(i64::cast_unsigned)
                .collect())
        };
        Ok(BankState {
            ordered: identities("orders")?,
            effects: identities("effects")?,
            balances: self.numbers(&format!("SELECT balance AS n FROM {prefix}accounts ORDER BY id"))?,
        })
    }
}
