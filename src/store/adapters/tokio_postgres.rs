//! tokio-postgres.

use std::error::Error as StdError;

use diesel::QueryResult;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{Client, Transaction};

use super::{Adapter, AdapterRef, Answer, AsAsyncConnection, Request};
use crate::config::DatabaseKind;
use crate::store::sql::fault::{connection_lost, database_error};
use crate::store::sql::{Row, Value, postgres};

/// How to begin, commit and roll back.
type Scripts = [&'static str; 3];
const TRANSACTION: Scripts = ["BEGIN", "COMMIT", "ROLLBACK"];
const SAVEPOINT: Scripts = ["SAVEPOINT fusee", "RELEASE fusee", "ROLLBACK TO fusee; RELEASE fusee"];

struct TokioPostgres<'a> {
    client: &'a Client,
    is_in_transaction: bool,
    has_begun: bool,
}

impl AsAsyncConnection for Client {
    fn adapter(&mut self) -> AdapterRef<'_> {
        AdapterRef(Box::new(TokioPostgres { client: self, is_in_transaction: false, has_begun: false }))
    }
}

impl AsAsyncConnection for Transaction<'_> {
    fn adapter(&mut self) -> AdapterRef<'_> {
        let client = self.client();
        AdapterRef(Box::new(TokioPostgres { client, is_in_transaction: true, has_begun: false }))
    }
}

impl TokioPostgres<'_> {
    fn scripts(&self) -> Scripts {
        if self.is_in_transaction { SAVEPOINT } else { TRANSACTION }
    }
}

impl Drop for TokioPostgres<'_> {
    fn drop(&mut self) {
        // The first poll queues the statement, ahead of whatever the caller sends next.
        if let ([.., rollback], true) = (self.scripts(), self.has_begun) {
            self.client.batch_execute(rollback).now_or_never();
        }
    }
}

impl Adapter for TokioPostgres<'_> {
    fn kind(&self) -> DatabaseKind {
        DatabaseKind::Postgres
    }

    fn is_in_transaction(&mut self) -> bool {
        self.is_in_transaction
    }

    fn send(&mut self, request: Request) -> BoxFuture<'_, QueryResult<Answer>> {
        let (client, [begin, commit, rollback]) = (self.client, self.scripts());
        let answer = async move {
            let script = match request {
                Request::Execute(statement) => {
                    let (text, values) = statement.with_placeholders(true);
                    return client.execute_typed(&text, &typed(&values)).await.map(Answer::changed);
                }
                Request::Fetch(statement) => {
                    let (text, values) = statement.with_placeholders(true);
                    return client.query_typed(&text, &typed(&values)).await.map(Answer::of);
                }
                Request::Script(script) => script,
                Request::Begin(sql) => {
                    self.has_begun = true;
                    let begun = client.batch_execute(sql.as_deref().unwrap_or(begin)).await;
                    self.has_begun = begun.is_ok();
                    return begun.map(|()| Answer::default());
                }
                Request::Commit | Request::Rollback => {
                    self.has_begun = false;
                    if matches!(request, Request::Commit) { commit } else { rollback }.to_owned()
                }
            };
            client.batch_execute(&script).await.map(|()| Answer::default())
        };
        Box::pin(answer.map(|answer| answer.map_err(error_of)))
    }
}

fn typed<'a>(values: &'a [Value<'_>]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    let with_type = |value: &'a Value<'_>| -> (&'a (dyn ToSql + Sync), Type) {
        match value {
            Value::Int(int) => (int, Type::INT8),
            Value::Text(text) => (text, Type::TEXT),
            Value::Id(id) => (id, Type::UUID),
            Value::Postgres(postgres::Value::Bool(flag)) => (flag, Type::BOOL),
            Value::Postgres(postgres::Value::Ints(ints)) => (ints, Type::INT8_ARRAY),
            Value::Postgres(postgres::Value::Texts(texts)) => (texts, Type::TEXT_ARRAY),
            Value::Postgres(postgres::Value::Ids(ids)) => (ids, Type::UUID_ARRAY),
            Value::Postgres(postgres::Value::Addresses(_)) => {
                unreachable!("only the engine's own connections finish jobs in groups")
            }
        }
    };
    values.iter().map(with_type).collect()
}

fn error_of(error: tokio_postgres::Error) -> diesel::result::Error {
    match error.as_db_error() {
        Some(error) => database_error(error.message(), Some(error.code().code())),
        None => connection_lost(error),
    }
}

/// A column of any type, as it came from the server.
struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> Result<Self, Box<dyn StdError + Send + Sync>> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl Row for tokio_postgres::Row {
    fn int(&self, column: usize) -> QueryResult<i64> {
        Ok(self.try_get(column).map_or(0, |Raw(bytes)| postgres::read_int(bytes)))
    }

    fn bytes(&self, column: usize, read: &mut dyn FnMut(&[u8])) {
        _ = self.try_get(column).map(|Raw(bytes)| read(bytes));
    }
}
