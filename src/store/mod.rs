//! Every statement, behind operations in the executor's own words. Only this module knows which database it is.

// With no database compiled in, only `Store::open`'s refusal is reachable. With one, some of the seams are spare.
#![cfg_attr(not(all(feature = "sqlite", feature = "postgres")), allow(dead_code, unused_imports))]

mod acquire;
mod activity;
mod announcements;
mod census;
mod changes;
mod connections;
mod constants;
mod dialect;
mod driver;
mod endpoint;
mod enqueue;
mod explain;
mod fault;
mod gatekeeper;
mod history;
mod inbox;
mod insert;
mod inspect;
mod instances;
mod joins;
mod links;
mod locks;
mod manage;
mod model;
#[cfg(test)]
mod model_test;
mod nudges;
mod owned;
mod parts;
mod ports;
mod schema;
mod search;
mod session;
mod sessions;
mod sql;
mod status;
mod subject;
mod subscriptions;
mod timers;
mod transaction;
mod turns;
mod unique;

use std::sync::Arc;
use std::time::Duration;

use diesel::QueryResult;

pub use self::activity::Period;
pub(crate) use self::connections::ApplicationPool;
use self::connections::{Access, Caller, Connections};
use self::dialect::Dialect;
pub use self::driver::{AsConnection, DatabaseConnection};
pub use self::explain::{DeadLetterGroup, Reason};
pub(crate) use self::inbox::InboxPass;
pub use self::inspect::{JobDetail, JobInfo, JobState};
pub(crate) use self::instances::Registration;
pub use self::instances::{InstanceInfo, Load};
pub(crate) use self::model::*;
pub(crate) use self::ports::PortRow;
pub use self::ports::{PortInfo, PortState};
pub use self::schema::Migration;
pub(crate) use self::search::Search;
pub use self::search::{Bookmark, JobFilter};
use self::session::{Scope, Session};
pub(crate) use self::sessions::{Peer, Replica, SessionChange, SessionRecord};
pub use self::status::{Count, Counts, Status};
pub use self::subject::Action;
pub(crate) use self::timers::TimerRow;
pub(crate) use self::transaction::{Transaction, Undone};
use crate::config::{DataSourceConfig, DatabaseKind, ExecutorConfig};
use crate::error::{Error, Result};
use crate::job::{InstanceId, JobId};
use crate::time::DbTime;

pub(crate) struct Store {
    connections: Connections,
    dialect: &'static dyn Dialect,
    kind: DatabaseKind,
    /// Its name, for people.
    database: String,
}

/// Whose connection a call runs on.
pub(crate) enum Via<'a> {
    /// One of the engine's, and it commits by itself.
    Engine,
    Caller(&'a mut dyn AsConnection),
}

impl Store {
    /// Connects and checks the server.
    pub fn connect(
        config: &DataSourceConfig,
        pool: Option<ApplicationPool>,
        executor: &ExecutorConfig,
        instance: InstanceId,
    ) -> Result<Self> {
        let (kind, database) = match &pool {
            Some(pool) => (pool.kind, format!("the application's {} database", pool.kind)),
            None => (config.url.kind(), config.url.to_string()),
        };
        let dialect = dialect::of(kind)?;
        let scope = Scope {
            prefix: config.table_prefix.clone(),
            instance,
            lock_time: executor.shortest_lock_time(),
            keeps_history: !executor.history.is_zero(),
            clock: executor.clock.clone(),
            has_sessions: true,
            server: Default::default(),
        };
        let mut connections = Connections::new(dialect, config.clone(), pool, scope)?;
        let limit = connections.endpoint.contact_limit();
        let server = connections.detect_pooler(dialect).and_then(|()| {
            connections
                .call(Caller::Client, Access::Read, limit, |session| session.dialect.check_server(session))
        });
        Arc::make_mut(&mut connections.scope).server = match server {
            Err(error @ Error::Timeout(_)) => {
                return Err(Error::Connect { database, cause: error.to_string() });
            }
            server => server?,
        };
        Ok(Self { connections, dialect, kind, database })
    }

    /// Other tables on the same connections.
    pub fn with_prefix(&self, prefix: &str) -> Self {
        Self { connections: self.connections.with_prefix(prefix), database: self.database.clone(), ..*self }
    }

    pub fn place(&self) -> String {
        format!("with the prefix {} in {}", self.connections.scope.prefix, self.database)
    }

    /// Checks the tables, after creating or upgrading them if the settings allow it.
    pub fn prepare_tables(&self) -> Result<Migration> {
        let DataSourceConfig { create_tables, timeout, .. } = self.connections.endpoint.config;
        let (place, is_applications) = (self.place(), self.connections.is_applications);
        let migration =
            self.connections.call(Caller::Client, Access::Write, timeout * 10, move |session| {
                let migration = schema::ensure(session, create_tables, &place)?;
                if !is_applications {
                    session.dialect.configure(session, timeout)?;
                }
                Ok(migration)
            })?;
        if migration != Migration::UpToDate {
            log::info!("set up the tables {}", self.place());
        }
        Ok(migration)
    }

    pub fn remove_tables(&self) -> Result<()> {
        self.call(Caller::Client, Access::Write, schema::remove)
    }

    pub fn installation_script(config: &DataSourceConfig) -> Result<String> {
        Ok(schema::script(dialect::of(config.url.kind())?, &config.table_prefix, 0))
    }

    pub fn instance(&self) -> InstanceId {
        self.connections.scope.instance
    }

    pub fn kind(&self) -> DatabaseKind {
        self.kind
    }

    /// Whether this instance can be cut off from the database while others go on using it.
    pub fn can_be_partitioned(&self) -> bool {
        !self.dialect.is_embedded()
    }

    /// What counts as the time for timers in memory.
    pub fn local_time(&self) -> DbTime {
        self.connections.scope.clock.now()
    }

    pub fn has_stopped_clock(&self) -> bool {
        self.connections.scope.clock.is_stopped()
    }

    pub fn has_one_writer(&self) -> bool {
        self.dialect.is_embedded()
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

    /// The server's limit on connections, and the median time of a small commit.
    pub fn probe(&self) -> Result<(Option<u64>, Duration)> {
        self.call(Caller::Client, Access::Write, |session| {
            let limit = session
                .dialect
                .connection_limit()
                .map(|sql| session.row(session.sql(sql, []), |row| row.int(0)));
            let mut times = [Duration::ZERO; 9];
            for time in &mut times {
                let began = std::time::Instant::now();
                locks::touch(session, locks::Lock::Probe)?;
                *time = began.elapsed();
            }
            times.sort();
            Ok((limit.transpose()?.map(i64::cast_unsigned), times[times.len() / 2]))
        })
    }

    pub fn clock(&self, via: &mut Via<'_>) -> Result<DbTime> {
        self.run(via, Access::Read, acquire::clock)
    }

    /// False if there is surely no such job, where looking for it with a lock would hold up every enqueue.
    fn may_exist(&self, via: &mut Via<'_>, id: JobId) -> Result<bool> {
        let look = move |session: &mut Session<'_>| {
            session.row(session.sql("SELECT COUNT(*) FROM {jobs} WHERE id = ?", [id.into()]), |row| {
                Ok(row.int(0)? > 0)
            })
        };
        // The caller's snapshot may be too old to show it, and nobody else sees what the caller has just enqueued.
        Ok(matches!(via, Via::Engine)
            || !self.dialect.locks_gaps()
            || self.run(&mut Via::Engine, Access::Read, look)?
            || self.run(via, Access::Read, look)?)
    }

    /// Runs statements on either kind of connection. Those that write are all or nothing.
    fn run<T: Send + 'static>(
        &self,
        via: &mut Via<'_>,
        access: Access,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let Via::Caller(connection) = via else {
            return self.call(Caller::Client, access, move |session| {
                if access == Access::Write { session.transaction(&work) } else { work(session) }
            });
        };
        let session = &mut Session::new(connection.driver().0, &self.connections.scope);
        self.check_kind(session.driver.kind())?;
        Ok(if access == Access::Write { session.atomically(work) } else { work(session) }?)
    }

    /// As [`Store::run`], for reads that must keep to their indexes.
    fn read<T: Send + 'static>(
        &self,
        via: &mut Via<'_>,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let is_own = matches!(via, Via::Engine);
        self.run(
            via,
            Access::Read,
            move |session| if is_own { session.reading(&work) } else { work(session) },
        )
    }

    fn call_urgently<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let limit =
            (self.connections.scope.lock_time / 4).max(Duration::from_secs(1)).min(self.connections.timeout);
        self.connections.call(Caller::Renewal, Access::Write, limit, |session| Ok(session.retrying(work)?))
    }

    fn call<T: Send + 'static>(
        &self,
        caller: Caller,
        access: Access,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        self.connections.call(caller, access, self.connections.timeout, |session| Ok(session.retrying(work)?))
    }
}
