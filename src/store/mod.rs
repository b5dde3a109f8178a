//! Every statement, behind operations in the executor's own words. Only this module knows which database it is.

// With no database compiled in, only `Store::open`'s refusal is reachable. With one, some of the seams are spare.
#![cfg_attr(not(all(feature = "sqlite", feature = "postgres")), allow(dead_code, unused_imports))]

mod acquire;
mod activity;
mod census;
mod connections;
mod dialect;
mod driver;
mod explain;
mod gatekeeper;
mod inbox;
mod insert;
mod inspect;
mod instances;
mod joins;
mod links;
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
pub use self::driver::{AsConnection, Connection};
pub use self::explain::{DeadLetters, Reason};
pub use self::inspect::{JobDetail, JobInfo, JobState};
pub(crate) use self::instances::Registration;
pub use self::instances::{InstanceStatus, Load};
pub use self::manage::Action;
pub(crate) use self::model::*;
pub(crate) use self::ports::PortRow;
pub use self::ports::{PortInfo, PortState};
pub use self::schema::Migration;
pub(crate) use self::search::Search;
pub use self::search::{Bookmark, JobFilter};
use self::session::{Scope, Session};
pub(crate) use self::sessions::{Peer, Replica, SessionChange, SessionRecord};
pub use self::status::{Count, Counts, Status};
pub(crate) use self::timers::TimerRow;
pub(crate) use self::transaction::{Transaction, Undone};
use crate::config::{DataSourceConfig, DatabaseKind, ExecutorConfig};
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
        };
        let mut connections = Connections::new(dialect, config.clone(), pool, scope)?;
        let limit = FIRST_CONTACT.min(config.timeout);
        match connections
            .call(Caller::Client, Access::Read, limit, |session| session.dialect.check_server(session))
        {
            Err(error @ Error::Timeout(_)) => {
                return Err(Error::Connect { database, cause: error.to_string() });
            }
            result => result?,
        }
        // An application's pool has been set up for its own statements, and so for ours.
        if !connections.is_applications {
            let config = config.clone();
            let has_sessions = connections.limited(limit, move |_| dialect.has_sessions(&config))?;
            Arc::make_mut(&mut connections.scope).has_sessions = has_sessions;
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

    /// What counts as the time for timers in memory.
    pub fn local_time(&self) -> DbTime {
        self.connections.scope.clock.now()
    }

    pub fn has_stopped_clock(&self) -> bool {
        self.connections.scope.clock.is_stopped()
    }

    /// On a server, each lane costs a claim as much as dozens of jobs do. SQLite pays by the page, which lanes share.
    pub fn lanes_per_claim(&self) -> usize {
        if self.dialect.is_embedded() { usize::MAX } else { 8 }
    }

    pub fn has_one_writer(&self) -> bool {
        self.dialect.is_embedded()
    }

    pub fn has_announcements(&self) -> bool {
        self.dialect.channel().is_some()
    }

    pub fn check_not_writing(&self) -> Result<()> {
        self.connections.check_not_writing()
    }

    /// Inserts all of the jobs or none, in a transaction of its own, and returns the id that stands for each.
    pub fn insert(&self, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        let size = |job: &ValidJob| {
            job.payload.len() + 200 * (1 + job.links.as_ref().map_or(0, |links| links.members.len()))
        };
        let limit = self.connections.config.timeout
            * (1 + jobs.iter().map(size).sum::<usize>() / BYTES_PER_TIMEOUT) as u32;
        self.connections.call(Caller::Client, Access::Write, limit, move |session| {
            // SQLite reads the clock as a statement is built, which must be after any wait for the write lock.
            let is_one_statement = insert::is_one_statement(session, &jobs) && !session.dialect.is_embedded();
            let began = std::time::Instant::now();
            loop {
                let result = session.retrying(|session| match is_one_statement {
                    true => insert_any(session, &jobs),
                    false => session.transaction(|session| insert_any(session, &jobs)),
                });
                // Those who want one unique key wait for each other, and on MySQL deadlock if the first rolls back.
                match result {
                    Err(error) if session.lost_a_race(&error) && began.elapsed() < limit / 2 => {}
                    result => return Ok(result?),
                }
            }
        })
    }

    /// As [`Store::insert`] for a few plain jobs, with a claim in the same commit.
    pub fn insert_and_claim(&self, jobs: Vec<ValidJob>, request: ClaimRequest) -> Result<Claim> {
        self.call(Caller::Client, Access::Write, move |session| {
            session.dialect.insert_and_claim(session, &jobs, &request)
        })
    }

    /// As [`Store::insert`] on the caller's connection. It announces these kinds with the caller's commit.
    pub fn insert_on(
        &self,
        connection: &mut dyn AsConnection,
        jobs: &[ValidJob],
        announce: &[Kind],
    ) -> Result<Vec<JobId>> {
        let session = &mut Session::new(connection.driver().0, &self.connections.scope);
        self.check_kind(session.driver.kind())?;
        let ids = match insert::is_one_statement(session, jobs) {
            true => insert_any(session, jobs)?,
            false => session.atomically(|session| insert_any(session, jobs))?,
        };
        if let Some(channel) = self.dialect.channel() {
            announce.iter().try_for_each(|kind| channel.send(session, kind.name()))?;
        }
        Ok(ids)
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
        self.call(Caller::Engine, Access::Write, move |session| {
            match request.slices.first().filter(|slice| slice.lane.has_port) {
                Some(slice) => {
                    session.transaction(|session| ports::claim(session, &slice.lane.queue, &request))
                }
                None => session.dialect.claim(session, &request),
            }
        })
    }

    /// Makes an owner's writes. Where the database can, it takes up the offer for the next jobs of their keys.
    pub fn write(&self, writes: Vec<(Ticket, Write)>, offer: Offer) -> Result<Written> {
        self.connections.call(
            Caller::Engine,
            Access::Write,
            self.connections.config.timeout,
            move |session| Ok(owned::write(session, &writes, &offer)?),
        )
    }

    /// For each of these jobs, whether it has been cancelled under this instance's lock.
    pub fn cancelled(&self, tickets: Vec<Ticket>) -> Result<Vec<bool>> {
        self.call(Caller::Engine, Access::Read, move |session| {
            let owned = owned::still_owned(session, &tickets, "")?;
            Ok(tickets
                .iter()
                .map(|ticket| owned.get(ticket).is_some_and(links::Linked::is_cancelled))
                .collect())
        })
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
                session.execute(
                    session.sql("UPDATE {locks} SET touched_at = touched_at + 1 WHERE id = 2", []),
                )?;
                *time = began.elapsed();
            }
            times.sort();
            Ok((limit.transpose()?.map(i64::cast_unsigned), times[times.len() / 2]))
        })
    }

    /// As [`Store::write`], but it gives up on a silent connection while there is time to try another.
    pub fn renew(&self, writes: Vec<(Ticket, Write)>) -> Result<Vec<Verdict>> {
        self.call_urgently(move |session| Ok(owned::write(session, &writes, &Offer::default())?.verdicts))
    }

    pub fn payload(&self, ticket: Ticket) -> Result<Option<String>> {
        self.call(Caller::Client, Access::Read, move |session| owned::payload(session, ticket))
    }

    pub fn locked_here(&self, kind: Kind) -> Result<Vec<(QueueName, Ticket, Write)>> {
        self.call(Caller::Engine, Access::Read, move |session| owned::locked_here(session, kind))
    }

    pub fn heartbeat(&self, registration: Arc<Registration>, load: Load) -> Result<()> {
        self.call_urgently(move |session| instances::heartbeat(session, &registration, load))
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
        self.call(Caller::Client, Access::Read, move |session| census::count(session, status.clone()))
    }

    pub fn clock(&self, via: &mut Via<'_>) -> Result<DbTime> {
        self.run(via, Access::Read, acquire::clock)
    }

    pub fn find_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<Vec<JobInfo>> {
        self.read(via, move |session| inspect::jobs(session, &search))
    }

    pub fn count_jobs(&self, via: &mut Via<'_>, search: Search) -> Result<usize> {
        self.read(via, move |session| search.count(session))
    }

    pub fn job(&self, via: &mut Via<'_>, id: JobId) -> Result<Option<JobDetail>> {
        self.run(via, Access::Read, move |session| inspect::job(session, id))
    }

    pub fn explain(&self, via: &mut Via<'_>, id: JobId) -> Result<Option<Reason>> {
        self.read(via, move |session| {
            inspect::job(session, id)?.map(|job| explain::reason(session, &job)).transpose()
        })
    }

    pub fn dead_letters(&self, via: &mut Via<'_>) -> Result<Vec<DeadLetters>> {
        self.read(via, explain::dead_letters)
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

fn insert_any(session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<Vec<JobId>> {
    if jobs.iter().any(ValidJob::has_unique_key) {
        return unique::insert(session, jobs);
    }
    insert::all(session, jobs).map(|()| jobs.iter().map(|job| job.id).collect())
}
