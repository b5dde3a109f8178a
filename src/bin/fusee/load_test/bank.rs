//! The application beside the jobs: accounts, and transfers between them, in SQL that every database takes.

// A build with no database has no bank to open.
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

pub(super) const ACCOUNTS: u32 = 10_000;
/// One attempt in this many fails after its writes.
const FAILURE_ODDS: u32 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Transfer {
    pub n: u64,
    pub from: u32,
    pub to: u32,
    pub amount: u32,
}

impl Job for Transfer {
    const TYPE: &str = "transfer";
}

/// The tables as they stand.
pub(super) struct Books {
    /// The transfers whose producer's transaction committed.
    pub ordered: Vec<u64>,
    /// One entry for each time that a handler's transaction committed.
    pub effects: Vec<u64>,
    /// By account. Each began at 0.
    pub balances: Vec<i64>,
}

type Rest = Box<dyn Fn(&Probe, &Context) -> JobResult + Send + Sync>;

pub(super) trait Bank: Sync {
    fn create(&self) -> fusee::Result<()>;
    fn remove(&self) -> fusee::Result<()>;
    /// Records and enqueues transfers in one transaction, which it then commits or rolls back.
    fn order(&self, transfers: &[Transfer], commit: bool) -> fusee::Result<()>;
    fn handler(&self) -> Handler;
    /// Inserts a row for each job, and then runs `rest`.
    fn probe_handler(&self, rest: Rest) -> Handler;
    /// A transaction with one job in it, or else one bare row.
    fn insert_one(&self, n: u64, job: Option<NewJob>) -> fusee::Result<()>;
    /// Keeps a snapshot open while `wait` runs.
    fn hold_snapshot(&self, wait: &mut dyn FnMut()) -> fusee::Result<()>;
    /// The size of the jobs table with its indexes, or on SQLite of the database.
    fn table_bytes(&self) -> fusee::Result<i64>;
    fn books(&self) -> fusee::Result<Books>;
    fn execute(&self, sql: &str) -> fusee::Result<()>;
    /// The values of a query's one column, named `n`.
    fn numbers(&self, sql: &str) -> fusee::Result<Vec<i64>>;
}

pub(super) fn open(client: Client, prefix: &str) -> Box<dyn Bank> {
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
    fn define(&self, sql: &str) -> fusee::Result<()> {
        self.define_then(sql, &mut || {})
    }

    /// For statements that end the transaction around them, as DDL does on MySQL, which then reports that it was lost.
    fn define_then(&self, sql: &str, then: &mut dyn FnMut()) -> fusee::Result<()> {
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
        // `n` is no key of `effects`, so that a second effect would show instead of failing. MySQL may require some key.
        let is_mysql = matches!(C::KIND, DatabaseKind::Mysql | DatabaseKind::Mariadb);
        let key = if is_mysql { ", id BIGINT AUTO_INCREMENT PRIMARY KEY" } else { "" };
        self.define(&format!(
            "CREATE TABLE {prefix}accounts (id INTEGER PRIMARY KEY, balance BIGINT NOT NULL);
             CREATE TABLE {prefix}orders (n BIGINT PRIMARY KEY);
             CREATE TABLE {prefix}effects (n BIGINT NOT NULL{key})"
        ))?;
        self.execute(&format!("INSERT INTO {prefix}accounts VALUES {}", accounts.join(",")))
    }

    fn remove(&self) -> fusee::Result<()> {
        self.define(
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
            self.client.within(connection).enqueue_many(transfers.iter().map(super::chaos::job))?;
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

    fn probe_handler(&self, rest: Rest) -> Handler {
        let prefix = self.prefix.clone();
        Handler::transactional(move |probe: Probe, connection: &mut C, context| {
            connection.batch_execute(&format!("INSERT INTO {prefix}effects (n) VALUES ({})", probe.n))?;
            rest(&probe, context)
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
        self.define_then(&format!("COMMIT; {begin}; SELECT COUNT(*) FROM {}orders", self.prefix), wait)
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

    fn books(&self) -> fusee::Result<Books> {
        let prefix = &self.prefix;
        let identities = |table| -> fusee::Result<_> {
            Ok(self
                .numbers(&format!("SELECT n FROM {prefix}{table}"))?
                .into_iter()
                .map(i64::cast_unsigned)
                .collect())
        };
        Ok(Books {
            ordered: identities("orders")?,
            effects: identities("effects")?,
            balances: self.numbers(&format!("SELECT balance AS n FROM {prefix}accounts ORDER BY id"))?,
        })
    }
}

fn apply(connection: &mut impl DatabaseConnection, prefix: &str, transfer: Transfer) -> QueryResult<()> {
    let amount = i64::from(transfer.amount);
    let mut changes = [(transfer.from, -amount), (transfer.to, amount)];
    // In the order of the accounts, so that two transfers cannot deadlock.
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
