//! A test's own diesel connection, of whichever type the URL calls for.

use diesel::connection::{AnsiTransactionManager, SimpleConnection, TransactionManager};
use diesel::query_dsl::LoadQuery;
use diesel::sql_types::{BigInt, Text};
use diesel::{Connection, ConnectionResult, QueryableByName, RunQueryDsl};
use fusee::{Client, JobId, NewJob, Within};

/// Evaluates an expression with a name standing for the URL's connection type.
macro_rules! with_connection_type {
    ($url:expr, $name:ident => $body:expr) => {
        match $url.split(':').next().unwrap() {
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                type $name = diesel::SqliteConnection;
                $body
            }
            #[cfg(feature = "postgres")]
            "postgres" => {
                type $name = diesel::PgConnection;
                $body
            }
            #[cfg(feature = "mysql")]
            "mysql" => {
                type $name = diesel::MysqlConnection;
                $body
            }
            #[cfg(feature = "mysql")]
            "mariadb" => {
                type $name = diesel::mariadb::MariadbConnection;
                $body
            }
            scheme => panic!("the feature for {scheme} is off"),
        }
    };
}
pub(crate) use with_connection_type;

pub trait AnyConnection: SimpleConnection + Send {
    /// The values of a query's one column, which is a 64-bit integer named `n`.
    fn numbers(&mut self, sql: &str) -> Vec<i64>;
    /// The values of a query's one column, which is named `text`.
    fn texts(&mut self, sql: &str) -> Vec<String>;
    fn within<'a>(&'a mut self, client: &'a Client) -> Within<'a>;
    fn begin(&mut self);
    fn end(&mut self, commit: bool);

    /// The first value of a query's one column, named `text`.
    fn text(&mut self, sql: &str) -> String {
        self.texts(sql).remove(0)
    }

    fn has_table(&mut self, name: &str) -> bool {
        self.batch_execute(&format!("SELECT 1 FROM {name} WHERE 1 = 0")).is_ok()
    }

    fn enqueue(&mut self, client: &Client, jobs: Vec<NewJob>) -> fusee::Result<Vec<JobId>> {
        self.within(client).enqueue_many(jobs)
    }

    #[track_caller]
    fn run(&mut self, sql: &str) {
        self.batch_execute(sql).unwrap();
    }
}

#[derive(QueryableByName)]
pub struct Number {
    #[diesel(sql_type = BigInt)]
    n: i64,
}

#[derive(QueryableByName)]
pub struct Words {
    #[diesel(sql_type = Text)]
    text: String,
}

impl<C> AnyConnection for C
where
    C: fusee::DatabaseConnection<TransactionManager = AnsiTransactionManager>,
    diesel::query_builder::SqlQuery: LoadQuery<'static, C, Number> + LoadQuery<'static, C, Words>,
{
    fn numbers(&mut self, sql: &str) -> Vec<i64> {
        diesel::sql_query(sql).load::<Number>(self).unwrap().iter().map(|row| row.n).collect()
    }

    fn texts(&mut self, sql: &str) -> Vec<String> {
        diesel::sql_query(sql).load::<Words>(self).unwrap().into_iter().map(|row| row.text).collect()
    }

    fn within<'a>(&'a mut self, client: &'a Client) -> Within<'a> {
        client.within(self)
    }

    fn begin(&mut self) {
        AnsiTransactionManager::begin_transaction(self).unwrap();
    }

    fn end(&mut self, commit: bool) {
        let end = if commit {
            AnsiTransactionManager::commit_transaction
        } else {
            AnsiTransactionManager::rollback_transaction
        };
        end(self).unwrap();
    }
}

pub fn open(url: &str) -> ConnectionResult<Box<dyn AnyConnection>> {
    let mut connection: Box<dyn AnyConnection> =
        with_connection_type!(url, C => Box::new(C::establish(url)?));
    if url.starts_with("sqlite:") {
        connection.run("PRAGMA busy_timeout = 60000");
    }
    Ok(connection)
}
