//! The store's handle, and the ways in which an operation gets a connection.

use std::time::Duration;

use diesel::QueryResult;

use crate::config::DatabaseKind;
use crate::error::{Error, Result};
use crate::job::{InstanceId, JobId};
use crate::store::conn::backend::Backend;
use crate::store::conn::{Conn, Scope};
use crate::store::pool::{Access, Caller, Connections};
use crate::store::sql::driver::AsConnection;
use crate::time::DbTime;

/// One set of tables, with the connections that reach it. Each operation is a method, in the file of its subject.
pub(crate) struct Store {
    pub(super) connections: Connections,
    pub(super) backend: &'static dyn Backend,
    pub(super) kind: DatabaseKind,
    /// The database's name, for messages.
    pub(super) database: String,
}

/// Whose connection a call runs on.
pub(crate) enum Via<'a> {
    /// One of the engine's, and it commits by itself.
    Engine,
    Caller(&'a mut dyn AsConnection),
}

impl Store {
    /// Other tables on the same connections.
    pub fn with_prefix(&self, prefix: &str) -> Self {
        let scope = (*self.connections.scope).clone();
        self.with_scope(Scope {
            prefix: prefix.to_owned(),
            seems_to_keep_history: Default::default(),
            ..scope
        })
    }

    pub(super) fn with_scope(&self, scope: Scope) -> Self {
        Self { connections: self.connections.with_scope(scope), database: self.database.clone(), ..*self }
    }

    pub fn place(&self) -> String {
        format!("with the prefix {} in {}", self.connections.scope.prefix, self.database)
    }

    pub fn instance(&self) -> InstanceId {
        self.connections.scope.instance
    }

    pub fn kind(&self) -> DatabaseKind {
        self.kind
    }

    /// Whether the database runs in this process. It then has one writer at a time, and this instance cannot be cut
    /// off from it while others go on.
    pub fn is_embedded(&self) -> bool {
        self.backend.is_embedded()
    }

    /// How many transactions of the application's can be open at once.
    pub fn most_transactions(&self) -> usize {
        self.connections.most_transactions()
    }

    /// What counts as the time for timers in memory.
    pub fn local_time(&self) -> DbTime {
        self.connections.scope.clock.now()
    }

    pub fn has_stopped_clock(&self) -> bool {
        self.connections.scope.clock.is_stopped()
    }

    pub fn check_not_writing(&self) -> Result<()> {
        self.connections.check_not_writing()
    }

    /// Refuses a connection type that is not this database's.
    pub fn check_kind(&self, kind: DatabaseKind) -> Result<()> {
        match kind == self.kind {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the connection type is {kind}'s, but the engine is on {}",
                self.kind
            ))),
        }
    }

    pub fn clock(&self, via: &mut Via<'_>) -> Result<DbTime> {
        self.run(via, Access::Read, |conn| conn.now())
    }

    /// Checks without a lock whether a job may exist. On MySQL, locking a missing row in a caller's transaction locks
    /// a gap, which would hold up every enqueue.
    pub(super) fn may_exist(&self, via: &mut Via<'_>, id: JobId) -> Result<bool> {
        let look = move |conn: &mut Conn<'_>| {
            conn.row(conn.sql("SELECT COUNT(*) FROM {jobs} WHERE id = ?", [id.into()]), |row| {
                Ok(row.int(0)? > 0)
            })
        };
        // The caller's snapshot may be too old to show it, and nobody else sees what the caller has just enqueued.
        Ok(matches!(via, Via::Engine)
            || !self.backend.locks_gaps()
            || self.run(&mut Via::Engine, Access::Read, look)?
            || self.run(via, Access::Read, look)?)
    }

    /// Runs statements on either kind of connection. Those that write are all or nothing.
    pub(super) fn run<T: Send + 'static>(
        &self,
        via: &mut Via<'_>,
        access: Access,
        work: impl Fn(&mut Conn<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let Via::Caller(connection) = via else {
            return self.call(Caller::Client, access, move |conn| {
                if access == Access::Write { conn.transaction(&work) } else { work(conn) }
            });
        };
        let conn = &mut Conn::new(connection.driver().0, &self.connections.scope);
        self.check_kind(conn.driver.kind())?;
        Ok(if access == Access::Write { conn.atomically(work) } else { work(conn) }?)
    }

    /// As [`Store::run`], for reads that must keep to their indexes.
    pub(super) fn read<T: Send + 'static>(
        &self,
        via: &mut Via<'_>,
        work: impl Fn(&mut Conn<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let is_own = matches!(via, Via::Engine);
        self.run(via, Access::Read, move |conn| if is_own { conn.reading(&work) } else { work(conn) })
    }

    pub(super) fn call_urgently<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Conn<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let limit =
            (self.connections.scope.lock_time / 4).max(Duration::from_secs(1)).min(self.connections.timeout);
        self.connections.call(Caller::Renewal, Access::Write, limit, |conn| Ok(conn.retrying(work)?))
    }

    pub(super) fn call<T: Send + 'static>(
        &self,
        caller: Caller,
        access: Access,
        work: impl Fn(&mut Conn<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        self.connections.call(caller, access, self.connections.timeout, |conn| Ok(conn.retrying(work)?))
    }
}
