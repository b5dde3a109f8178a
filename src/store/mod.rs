//! Every statement, behind operations in the executor's own words. Only this module knows which database it is.
//!
//! It is built in layers, and each imports only from those before it: `sql`, `conn`, `pool`, `handle`, `rows`, `rules`,
//! `ops`, `admin`, `backend` and `adapters`. tests/layers.rs checks that.

// With no database compiled in, only `Store::connect`'s refusal is reachable. With one, some of the seams are spare.
#![cfg_attr(not(all(feature = "sqlite", feature = "postgres")), allow(dead_code, unused_imports))]

mod adapters;
mod admin;
mod backend;
mod conn;
mod handle;
#[cfg(test)]
mod model_test;
mod ops;
mod pool;
mod rows;
mod rules;
mod sql;
#[cfg(test)]
mod stored_json_test;

use std::sync::Arc;

pub use self::adapters::AsAsyncConnection;
pub use self::admin::schema::Migration;
pub(crate) use self::handle::{Store, Via};
#[cfg(feature = "api")]
pub(crate) use self::ops::external::{JobNotes, StoredLock};
pub(crate) use self::ops::inbox::InboxPass;
pub(crate) use self::ops::sessions::{Peer, Replica, SessionChange, SessionRecord};
pub(crate) use self::ops::timers::TimerRow;
pub(crate) use self::ops::transaction::{Committed, NotCommitted, Transaction};
pub(crate) use self::pool::ApplicationPool;
pub(crate) use self::rows::instances::Registration;
pub(crate) use self::rows::search::Search;
pub(crate) use self::rules::ports::PortRow;
pub use self::sql::driver::{AsConnection, DatabaseConnection};
use crate::config::{DataSourceConfig, DatabaseKind, ExecutorConfig};
use crate::error::{Error, Result};
use crate::job::InstanceId;
use crate::store::admin::schema;
use crate::store::conn::Scope;
use crate::store::pool::{Access, Caller, Connections};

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
        let backend = backend::of(kind)?;
        let scope = Scope {
            backend,
            prefix: config.table_prefix.clone(),
            instance,
            lock_time: executor.shortest_lock_time(),
            results_time: executor.results_time,
            seems_to_keep_history: Arc::default(),
            // PostgreSQL's functions read the server's clock, and would ignore a test's.
            uses_fast_paths: backend.is_embedded() || !executor.clock.is_stopped(),
            clock: executor.clock.clone(),
            has_sessions: true,
            server: Default::default(),
        };
        let mut connections = Connections::new(backend, config.clone(), pool, scope)?;
        let limit = connections.endpoint.contact_limit();
        let server = connections.explore(backend).and_then(|()| {
            let check = || {
                connections.call(Caller::Client, Access::Read, limit, |conn| conn.backend.check_server(conn))
            };
            // The first look at the other hosts may only now have shown that this one is a former primary.
            check().or_else(|error| if connections.endpoint.failovers() > 0 { check() } else { Err(error) })
        });
        Arc::make_mut(&mut connections.scope).server = match server {
            Err(error @ Error::Timeout(_)) => {
                return Err(Error::Connect { database, cause: error.to_string() });
            }
            server => server?,
        };
        let hosts = connections
            .endpoint
            .server()
            .filter(|_| !connections.is_applications)
            .map_or(0, |url| url.hosts.len());
        if hosts > 1 && kind != DatabaseKind::Postgres && !connections.scope.server.is_galera {
            return Err(Error::Incompatible(format!(
                "{database} is not a Galera cluster, so instances on two of its hosts could run the same job; name one host"
            )));
        }
        Ok(Self { connections, backend, kind, database })
    }

    pub fn migration_script(config: &DataSourceConfig, from: usize) -> Result<String> {
        let backend = backend::of(config.url.kind())?;
        match backend.migrations().len() {
            latest if from > latest => {
                Err(Error::Invalid(format!("the latest schema version is {latest}, not {from}")))
            }
            _ => Ok(schema::script(backend, &config.table_prefix, from)),
        }
    }
}
