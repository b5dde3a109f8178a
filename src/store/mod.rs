//! Every statement, behind operations in the executor's own words. Only this module knows which database it is.

// With no database compiled in, only `Store::open`'s refusal is reachable. With one, some of the seams are spare.
#![cfg_attr(not(all(feature = "sqlite", feature = "postgres")), allow(dead_code, unused_imports))]

mod acquire;
mod connections;
mod dialect;
mod driver;
mod insert;
mod inspect;
mod instances;
mod model;
#[cfg(test)]
mod model_test;
mod owned;
mod schema;
mod session;
mod sessions;
mod sql;
mod timers;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use diesel::QueryResult;

pub(crate) use self::connections::ApplicationPool;
use self::connections::{Access, Caller, Connections};
use self::dialect::Dialect;
pub use self::driver::{AsConnection, Connection};
pub use self::inspect::{Counts, JobInfo, JobState, Status};
pub use self::instances::InstanceStatus;
pub(crate) use self::instances::Registration;
pub(crate) use self::model::*;
pub use self::schema::Migration;
use self::session::{Scope, Session};
pub(crate) use self::sessions::{Peer, Replica, SessionChange, SessionRecord};
pub(crate) use self::timers::{TimerQuery, TimerRow};
pub(crate) use self::transaction::{Transaction, Undone};
use crate::config::{DataSourceConfig, DatabaseKind};
use crate::error::{Error, Result};
use crate::job::{InstanceId, JobId, JobType, QueueName, ValidJob};
use crate::time::DbTime;

/// An unreachable server is reported within this time, whatever the timeout for later calls.
const FIRST_CONTACT: Duration = Duration::from_secs(8);
/// An insert gets the timeout once more for each of these.
const BYTES_PER_TIMEOUT: usize = 16 << 20;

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
    /// Connects and checks the server. `lock_time` is the shortest life that the engine gives a lock.
    pub fn connect(
        config: &DataSourceConfig,
        pool: Option<ApplicationPool>,
        lock_time: Duration,
        instance: InstanceId,
    ) -> Result<Self> {
        let (kind, database) = match &pool {
            Some(pool) => (pool.kind, format!("the application's {} database", pool.kind)),
            None => (config.url.kind(), config.url.to_string()),
        };
        let dialect = dialect::of(kind)?;
        let scope = Scope { prefix: config.table_prefix.clone(), instance, lock_time };
        let connections = Connections::new(dialect, config.clone(), pool, scope)?;
        let limit = FIRST_CONTACT.min(config.timeout);
        match connections
            .call(Caller::Client, Access::Read, limit, |session| session.dialect.check_server(session))
        {
            Err(error @ Error::Timeout(_)) => {
                return Err(Error::Connect { database, cause: error.to_string() });
            }
            result => result?,
        }
        Ok(Self { connections, dialect, kind, database })
    }

    /// Other tables on the same connections.
    pub fn with_prefix(&self, prefix: &str) -> Self {
        Self { connections: self.connections.with_prefix(prefix), database: self.database.clone(), ..*self }
    }

    fn place(&self) -> String {
        format!("with the prefix {} in {}", self.connections.scope.prefix, self.database)
    }

    /// Checks the tables, after creating or upgrading them if the settings allow it.
    pub fn prepare_tables(&self) -> Result<Migration> {
        let DataSourceConfig { create_tables, timeout, .. } = self.connections.config;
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

    pub fn has_announcements(&self) -> bool {
        self.dialect.channel().is_some()
    }

    pub fn check_not_writing(&self) -> Result<()> {
        self.connections.check_not_writing()
    }

    /// Inserts all of the jobs or none, in a transaction of its own.
    pub fn insert(&self, jobs: Vec<ValidJob>) -> Result<()> {
        let bytes: usize = jobs.iter().map(|job| job.payload.len() + 200).sum();
        let limit = self.connections.config.timeout * (1 + bytes / BYTES_PER_TIMEOUT) as u32;
        self.connections.call(Caller::Client, Access::Write, limit, move |session| {
            let runs = insert::runs(session, &jobs);
            // SQLite reads the clock as a statement is built, which must be after any wait for the write lock.
            let is_one_statement = runs.len() == 1 && !session.dialect.is_embedded();
            Ok(session.retrying(|session| match is_one_statement {
                true => insert::all(session, &runs),
                false => session.transaction(|session| insert::all(session, &runs)),
            })?)
        })
    }

    /// Inserts all of the jobs or none on the caller's connection, and announces these kinds with its commit.
    pub fn insert_on(
        &self,
        connection: &mut dyn AsConnection,
        jobs: &[ValidJob],
        announce: &[Kind],
    ) -> Result<()> {
        let session = &mut Session::new(connection.driver().0, &self.connections.scope);
        self.check_kind(session.driver.kind())?;
        let runs = insert::runs(session, jobs);
        match runs.len() > 1 {
            true => session.atomically(|session| insert::all(session, &runs))?,
            false => insert::all(session, &runs)?,
        }
        if let Some(channel) = self.dialect.channel() {
            announce.iter().try_for_each(|kind| channel.send(session, kind.name()))?;
        }
        Ok(())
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

    pub fn survey(&self, request: SurveyRequest) -> Result<Survey> {
        self.call(Caller::Engine, Access::Read, move |session| session.dialect.survey(session, &request))
    }

    pub fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        self.call(Caller::Engine, Access::Write, move |session| session.dialect.claim(session, &request))
    }

    /// One verdict for each write, in order.
    pub fn write(&self, writes: Vec<(Ticket, Write)>) -> Result<Vec<Verdict>> {
        self.call(Caller::Engine, Access::Write, move |session| owned::write(session, &writes))
    }

    /// As [`Store::write`], but it gives up on a silent connection while there is time to try another.
    pub fn renew(&self, writes: Vec<(Ticket, Write)>) -> Result<Vec<Verdict>> {
        self.call_urgently(move |session| owned::write(session, &writes))
    }

    pub fn payload(&self, ticket: Ticket) -> Result<Option<String>> {
        self.call(Caller::Client, Access::Read, move |session| owned::payload(session, ticket))
    }

    pub fn locked_here(&self, kind: Kind) -> Result<Vec<(QueueName, Ticket, Write)>> {
        self.call(Caller::Engine, Access::Read, move |session| owned::locked_here(session, kind))
    }

    pub fn heartbeat(&self, registration: Arc<Registration>) -> Result<()> {
        self.call_urgently(move |session| instances::heartbeat(session, &registration))
    }

    pub fn deregister(&self) -> Result<()> {
        self.call(Caller::Engine, Access::Write, instances::deregister)
    }

    /// Tells the other instances that there are new jobs of a kind, where the database can.
    pub fn announce(&self, kind: Kind) -> Result<()> {
        let Some(channel) = self.dialect.channel() else { return Ok(()) };
        let message = format!("{} {}", kind.name(), self.instance());
        self.call(Caller::Client, Access::Write, move |session| channel.send(session, &message))
    }

    /// Passes on others' announcements, and `None` now and then, until `hear` returns false or nothing can be heard.
    pub fn listen(&self, hear: &mut dyn FnMut(Option<Kind>) -> bool) -> Result<()> {
        let Some(channel) = self.dialect.channel() else { return Ok(()) };
        let own = self.instance().to_string();
        self.connections.listen(channel, &mut |message| {
            let message = message.filter(|message| !message.ends_with(&own));
            hear(
                message
                    .and_then(|message| Kind::ALL.into_iter().find(|kind| message.starts_with(kind.name()))),
            )
        })
    }

    pub fn instances(&self) -> Result<Vec<InstanceStatus>> {
        self.call(Caller::Client, Access::Read, instances::living)
    }

    pub fn count_into(&self, status: Status) -> Result<Status> {
        self.call(Caller::Client, Access::Read, move |session| inspect::count(session, status.clone()))
    }

    pub fn clock(&self, via: &mut Via<'_>) -> Result<DbTime> {
        self.run(via, Access::Read, acquire::clock)
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobInfo>> {
        self.call(Caller::Client, Access::Read, move |session| inspect::job(session, id))
    }

    pub fn dead_letters(&self, limit: u32) -> Result<Vec<JobId>> {
        self.call(Caller::Client, Access::Read, move |session| inspect::dead_letters(session, limit))
    }

    pub fn has_due_jobs(
        &self,
        kind: Kind,
        job_types: Arc<[JobType]>,
        queues: Option<Arc<[QueueName]>>,
    ) -> Result<bool> {
        self.call(Caller::Client, Access::Read, move |session| {
            inspect::has_due_jobs(session, kind, &job_types, queues.as_deref())
        })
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

    fn call_urgently<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        let limit = (self.connections.scope.lock_time / 4)
            .max(Duration::from_secs(1))
            .min(self.connections.config.timeout);
        self.connections.call(Caller::Engine, Access::Write, limit, |session| Ok(session.retrying(work)?))
    }

    fn call<T: Send + 'static>(
        &self,
        caller: Caller,
        access: Access,
        work: impl Fn(&mut Session<'_>) -> QueryResult<T> + Send + 'static,
    ) -> Result<T> {
        self.connections
            .call(caller, access, self.connections.config.timeout, |session| Ok(session.retrying(work)?))
    }
}
