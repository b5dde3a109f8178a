//! A small banking application that stands in for the user's own tables, in SQL that every database accepts.

// Without a database feature, `open` creates no `SqlBank`, so the after_insert of this file is unused.
#![cfg_attr(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")), allow(unused))]

use std::marker::PhantomData;
use std::time::Duration;

use diesel::query_dsl::LoadQuery;
use diesel::sql_types::BigInt;
use diesel::{QueryResult, QueryableByName, RunQueryDsl, sql_query};
use fusee::{
    Client, Context, DatabaseConnection, DatabaseKind, Handler, Job, JobResult, NewJob, RetryPolicy,
};
use serde::{Deserialize, Serialize};

use super::shape::Probe;

pub const ACCOUNTS: u32 = 10_000;
/// One transfer attempt in this many fails after its writes, to test that they are rolled back.
const FAILURE_ODDS: u32 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Transfer {
    pub n: u64,
    pub from: u32,
    pub to: u32,
    pub amount: u32,
}

impl Job for Transfer {
    const TYPE: &str = "transfer";
}

/// The contents of the bank's tables, for the audit.
pub struct BankState {
    /// The transfers whose producer's transaction committed.
    pub ordered: Vec<u64>,
    /// One entry for each time that a handler's transaction committed.
    pub effects: Vec<u64>,
    /// The balance of each account, in the order of their ids. Every balance starts at 0.
    pub balances: Vec<i64>,
}

type AfterInsert = Box<dyn Fn(&Probe, &Context) -> JobResult + Send + Sync>;

pub trait Bank: Sync {
    fn create(&self) -> fusee::Result<()>;
    fn remove(&self) -> fusee::Result<()>;
    /// Records and enqueues transfers in one transaction, which it then commits or rolls back.
    fn order(&self, transfers: &[Transfer], commit: bool) -> fusee::Result<()>;
    fn handler(&self) -> Handler;
    /// A transactional handler that inserts a row for each job and then calls `after_insert`.
    fn probe_handler(&self, after_insert: AfterInsert) -> Handler;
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
}

pub fn open(client: Client, prefix: &str) -> Box<dyn Bank> {
    crate::connection::with_connection_type!(client.database_kind(), C => {
        Box::new(SqlBank::<C> { client, prefix: prefix.to_owned(), connection: PhantomData })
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

impl<C: DatabaseConnection> SqlBank<C> {
    fn run_ddl(&self, sql: &str) -> fusee::Result<()> {
        self.run_ddl_then(sql, &mut || {})
    }

    /// Runs SQL that ends the enclosing transaction, as DDL does on MySQL, and then calls `then`. On MySQL the client
    /// reports the transaction as lost. That error is expected, and is ignored if the SQL ran.
    fn run_ddl_then(&self, sql: &str, then: &mut dyn FnMut()) -> fusee::Result<()> {
        let mut has_run = false;
        let result = self.client.transaction(|connection: &mut C| {
            Ok(connection.batch_execute(sql).map(|()| {
                has_run = true;
                then()
            })?)
        });
        if has_run && matches!(C::KIND, DatabaseKind::Mysql | DatabaseKind::Mariadb) {
            Ok(())
        } else {
            result
        }
    }
}

impl<C: DatabaseConnection> Bank for SqlBank<C>
where
    diesel::query_builder::SqlQuery: LoadQuery<'static, C, Number>,
{
    fn numbers(&self, sql: &str) -> fusee::Result<Vec<i64>> {
        self.client.transaction(|connection: &mut C| {
            Ok(sql_query(sql).load(connection)?.iter().map(|row: &Number| row.n).collect())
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

    fn order(&self, transfers: &[Transfer], commit: bool) -> fusee::Result<()> {
        let rows: Vec<_> = transfers.iter().map(|transfer| format!("({})", transfer.n)).collect();
        let mut is_complete = false;
        let result = self.client.transaction(|connection: &mut C| {
            connection.batch_execute(&format!(
                "INSERT INTO {}orders VALUES {}",
                self.prefix,
                rows.join(",")
            ))?;
            self.client.within(connection).enqueue_many(transfers.iter().map(super::transfer_job))?;
            is_complete = true;
            if commit { Ok(()) } else { Err(diesel::result::Error::RollbackTransaction.into()) }
        });
        if is_complete && !commit { Ok(()) } else { result }
    }

    fn handler(&self) -> Handler {
        let prefix = self.prefix.clone();
        let handler = move |transfer: Transfer, connection: &mut C, _: &Context| -> JobResult {
            apply(connection, &prefix, transfer)?;
            if fastrand::u32(..FAILURE_ODDS) == 0 { Err("a planned failure".into()) } else { Ok(()) }
        };
        Handler::transactional(handler).retry(RetryPolicy::forever(Duration::from_millis(50)))
    }

    fn probe_handler(&self, after_insert: AfterInsert) -> Handler {
        let prefix = self.prefix.clone();
        Handler::transactional(move |probe: Probe, connection: &mut C, context| {
            connection.batch_execute(&format!("INSERT INTO {prefix}effects (n) VALUES ({})", probe.n))?;
            after_insert(&probe, context)
        })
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
        self.run_ddl_then(&format!("COMMIT; {begin}; SELECT COUNT(*) FROM {}orders", self.prefix), wait)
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

fn apply(connection: &mut impl DatabaseConnection, prefix: &str, transfer: Transfer) -> QueryResult<()> {
    let amount = i64::from(transfer.amount);
    let mut changes = [(transfer.from, -amount), (transfer.to, amount)];
    // Update the accounts in the order of their ids, so that two transfers cannot deadlock.
    changes.sort_unstable();
    let updates = changes.map(|(id, change)| {
        format!("UPDATE {prefix}accounts SET balance = balance + {change} WHERE id = {id};")
    });
    connection.batch_execute(&format!(
        "{} INSERT INTO {prefix}effects (n) VALUES ({})",
        updates.concat(),
        transfer.n
    ))
}
