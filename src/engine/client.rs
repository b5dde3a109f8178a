//! Enqueues and looks up jobs, with or without an engine running.

use std::sync::Arc;

use super::enqueuer::Enqueuer;
use crate::config::{Config, DataSourceConfig, DatabaseKind, Settings};
use crate::error::{Error, Result};
use crate::executor::Wakeups;
use crate::job::{JobId, NewJob, ValidJob};
use crate::store::{ApplicationPool, AsConnection, Connection, JobInfo, Status, Store};

/// A handle on the jobs in a database. Clones share its connections.
///
/// Methods without `_async` in their names block, so on tokio call them through `spawn_blocking`.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    store: Arc<Store>,
    wakeups: Arc<Wakeups>,
    enqueuer: Enqueuer,
}

impl Client {
    /// Connects to tables that an engine or [`Tables::migrate`](crate::Tables::migrate) has created. It creates
    /// nothing itself.
    pub fn connect(settings: &Settings) -> Result<Self> {
        let config = &settings.config;
        Self::open(config, &DataSourceConfig { create_tables: false, ..config.data_source.clone() }, None)
    }

    pub(super) fn open(
        config: &Config,
        source: &DataSourceConfig,
        pool: Option<ApplicationPool>,
    ) -> Result<Self> {
        let store = Arc::new(Store::connect(source, pool, config.executor.shortest_lock_time())?);
        store.prepare_tables()?;
        let wakeups = Arc::<Wakeups>::default();
        let enqueuer = Enqueuer::start(store.clone(), wakeups.clone())?;
        Ok(Self(Arc::new(Shared { store, wakeups, enqueuer })))
    }

    /// Stores a job, and returns its id once that has committed. Concurrent calls share commits.
    pub fn enqueue(&self, job: impl Into<NewJob>) -> Result<JobId> {
        Ok(self.enqueue_many([job])?[0])
    }

    /// Stores all of the jobs or none, and returns their ids in order.
    pub fn enqueue_many(&self, jobs: impl IntoIterator<Item: Into<NewJob>>) -> Result<Vec<JobId>> {
        let (ids, jobs) = validate(jobs)?;
        self.0.store.check_not_writing()?;
        self.0.enqueuer.enqueue(jobs).map(|()| ids)
    }

    /// [`Client::enqueue`] for async code. Once it has been polled, dropping it does not withdraw the job.
    pub async fn enqueue_async(&self, job: impl Into<NewJob>) -> Result<JobId> {
        Ok(self.enqueue_many_async([job]).await?[0])
    }

    /// [`Client::enqueue_many`] for async code.
    pub async fn enqueue_many_async(
        &self,
        jobs: impl IntoIterator<Item: Into<NewJob>>,
    ) -> Result<Vec<JobId>> {
        let (ids, jobs) = validate(jobs)?;
        self.0.enqueuer.enqueue_async(jobs).await.map(|()| ids)
    }

    /// Works on the caller's connection to the same database, so that jobs commit or roll back with its transaction.
    pub fn within<'a>(&'a self, connection: &'a mut impl AsConnection) -> Within<'a> {
        Within { client: self, connection }
    }

    /// Runs `work` in a READ COMMITTED transaction on one of the engine's connections, and commits if it returns `Ok`.
    ///
    /// It is for applications with no pool of their own. On SQLite it takes its turn with the engine's writes.
    pub fn transaction<C: Connection, T, E>(&self, work: impl FnOnce(&mut C) -> Result<T, E>) -> Result<T, E>
    where
        E: From<Error>,
    {
        self.0.store.check_kind(C::KIND)?;
        self.0.store.client_transaction(|transaction| work(transaction.connection()))
    }

    /// The kind of database, which decides the connection type.
    pub fn database_kind(&self) -> DatabaseKind {
        self.0.store.kind()
    }

    /// Counts the jobs by state and queue, and lists the running instances.
    pub fn status(&self) -> Result<Status> {
        self.0.store.status()
    }

    /// A job with its errors, or `None` if it has finished or never existed.
    pub fn job(&self, id: JobId) -> Result<Option<JobInfo>> {
        self.0.store.job(id)
    }

    /// The ids of the latest dead letters, newest first.
    pub fn dead_letters(&self, limit: u32) -> Result<Vec<JobId>> {
        self.0.store.dead_letters(limit)
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        &self.0.store
    }

    pub(super) fn wakeups(&self) -> &Arc<Wakeups> {
        &self.0.wakeups
    }
}

/// A [`Client`] that works on the caller's connection. [`Client::within`] makes one.
///
/// A job that is refused never reaches the database, so it leaves the transaction usable.
pub struct Within<'a> {
    client: &'a Client,
    connection: &'a mut dyn AsConnection,
}

impl Within<'_> {
    /// Stores a job. It can start once the caller's transaction commits.
    pub fn enqueue(&mut self, job: impl Into<NewJob>) -> Result<JobId> {
        Ok(self.enqueue_many([job])?[0])
    }

    /// Stores all of the jobs or none, and returns their ids in order.
    pub fn enqueue_many(&mut self, jobs: impl IntoIterator<Item: Into<NewJob>>) -> Result<Vec<JobId>> {
        let (ids, jobs) = validate(jobs)?;
        self.client.0.enqueuer.enqueue_on(self.connection, &jobs).map(|()| ids)
    }
}

fn validate(jobs: impl IntoIterator<Item: Into<NewJob>>) -> Result<(Vec<JobId>, Vec<ValidJob>)> {
    let jobs = jobs.into_iter().map(|job| job.into().into_valid()).collect::<Result<Vec<_>>>()?;
    Ok((jobs.iter().map(|job| job.id).collect(), jobs))
}
