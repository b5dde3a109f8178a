//! Runs the store's blocking code on an async connection.
//!
//! The code runs on one of tokio's blocking threads, against a driver that hands each statement to the caller's task. So
//! every operation is written once, and the connection never leaves that task.

use std::sync::mpsc;

use diesel::QueryResult;
use diesel::connection::SimpleConnection;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Adapter, Answer, AsAsyncConnection, Request};
use crate::blocking::off_the_runtime;
use crate::config::DatabaseKind;
use crate::error::Result;
use crate::job::ValidJob;
use crate::store::handle::Store;
use crate::store::sql::driver::{AsConnection, Driver, DriverRef};
use crate::store::sql::fault::connection_lost;
use crate::store::sql::{Row, Statement};

struct Relay {
    kind: DatabaseKind,
    /// How many transactions and savepoints are open.
    depth: usize,
    requests: UnboundedSender<Request>,
    /// `None` if the code needs no answer, so that its statements can be sent after it has returned.
    answers: Option<mpsc::Receiver<QueryResult<Answer>>>,
}

impl Store {
    /// Runs `work` on the caller's async connection.
    pub async fn relay<T: Send + 'static>(
        &self,
        connection: &mut dyn AsAsyncConnection,
        work: impl FnOnce(&mut dyn AsConnection) -> T + Send + 'static,
    ) -> T {
        let (mut adapter, (answer, answers)) = (connection.adapter().0, mpsc::channel());
        let (mut relay, mut requests) = Relay::new(self.kind, &mut *adapter, Some(answers));
        let serve = async move {
            while let Some(request) = requests.recv().await {
                _ = answer.send(adapter.send(request).await);
            }
        };
        tokio::join!(off_the_runtime(move || work(&mut relay)), serve).0
    }

    /// As [`Store::relay`], for `work` that stores these jobs.
    ///
    /// Plain jobs take one statement, and inside a transaction its answer decides nothing. So `work` can run right here,
    /// which spares the most common call four changes of thread.
    pub async fn relay_enqueue<T: Send + 'static>(
        &self,
        connection: &mut dyn AsAsyncConnection,
        jobs: Vec<ValidJob>,
        work: impl FnOnce(&mut dyn AsConnection, Vec<ValidJob>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut adapter = connection.adapter().0;
        if !adapter.is_in_transaction() || !self.is_bare_insert(&jobs) {
            drop(adapter);
            return self.relay(connection, |connection| work(connection, jobs)).await;
        }
        let (mut relay, mut requests) = Relay::new(self.kind, &mut *adapter, None);
        let value = work(&mut relay, jobs)?;
        while let Ok(request) = requests.try_recv() {
            adapter.send(request).await?;
        }
        Ok(value)
    }
}

impl Relay {
    fn new(
        engines: DatabaseKind,
        adapter: &mut dyn Adapter,
        answers: Option<mpsc::Receiver<QueryResult<Answer>>>,
    ) -> (Self, UnboundedReceiver<Request>) {
        // An async driver for MySQL is used for MariaDB too, and the other way round.
        let is_mysql = |kind| matches!(kind, DatabaseKind::Mysql | DatabaseKind::Mariadb);
        let kind = if is_mysql(engines) && is_mysql(adapter.kind()) { engines } else { adapter.kind() };
        let (requests, receiver) = unbounded_channel();
        (Self { kind, depth: adapter.is_in_transaction().into(), requests, answers }, receiver)
    }

    fn ask(&mut self, request: Request) -> QueryResult<Answer> {
        debug_assert!(self.answers.is_some() || matches!(request, Request::Execute(_)), "it needs an answer");
        _ = self.requests.send(request);
        let answer = self.answers.as_ref().map_or(Ok(Ok(Answer::default())), mpsc::Receiver::recv);
        answer.unwrap_or_else(|_| Err(connection_lost("the call was dropped")))
    }

    fn end(&mut self, request: Request) -> QueryResult<()> {
        self.depth -= 1;
        self.ask(request).map(drop)
    }
}

impl AsConnection for Relay {
    fn driver(&mut self) -> DriverRef<'_> {
        DriverRef(self)
    }
}

impl SimpleConnection for Relay {
    fn batch_execute(&mut self, script: &str) -> QueryResult<()> {
        self.ask(Request::Script(script.to_owned())).map(drop)
    }
}

impl Driver for Relay {
    fn kind(&self) -> DatabaseKind {
        self.kind
    }

    fn execute(&mut self, statement: Statement<'_>) -> QueryResult<usize> {
        Ok(self.ask(Request::Execute(statement.into_owned()))?.changed_rows)
    }

    fn each_row(
        &mut self,
        statement: Statement<'_>,
        visit: &mut dyn FnMut(&dyn Row) -> QueryResult<()>,
    ) -> QueryResult<()> {
        self.ask(Request::Fetch(statement.into_owned()))?.rows.iter().try_for_each(|row| visit(&**row))
    }

    fn begin(&mut self, sql: Option<&str>) -> QueryResult<()> {
        self.ask(Request::Begin(sql.map(str::to_owned))).map(|_| self.depth += 1)
    }

    fn commit(&mut self) -> QueryResult<()> {
        self.end(Request::Commit)
    }

    fn rollback(&mut self) -> QueryResult<()> {
        self.end(Request::Rollback)
    }

    fn is_unfinished(&mut self) -> bool {
        self.depth > 0
    }
}
