//! Enqueues and looks up jobs, with or without an engine running.

use std::sync::{Arc, OnceLock};

use super::local_timers::Local;
use super::site::Sites;
use super::{LocalTimers, Sessions, Tasks, Timers};
use crate::config::{DatabaseKind, Settings};
use crate::error::{Error, Result};
use crate::executor::OwnTransaction;
use crate::job::{JobId, NewJob, ValidJob};
use crate::store::{AsConnection, Connection, JobInfo, Status, Store, Via};

/// A handle on the jobs in a database. Clones share its connections.
///
/// Methods without `_async` in their names block, so on tokio call them through `spawn_blocking`.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// Set in the client that a transactional handler gets.
    transaction: Option<OwnTransaction>,
}

struct Shared {
    sites: Sites,
    local: OnceLock<Local>,
}

impl Client {
    /// Connects to tables that an engine or [`Tables::migrate`](crate::Tables::migrate) has created. It creates
    /// nothing itself.
    pub fn connect(settings: &Settings) -> Result<Self> {
        Sites::open(&settings.config, None, Some(false)).map(Self::new)
    }

    pub(super) fn new(sites: Sites) -> Self {
        Self { shared: Shared { sites, local: OnceLock::new() }.into(), transaction: None }
    }

    /// Stores a job, and returns its id once that has committed. Concurrent calls share commits.
    pub fn enqueue(&self, job: impl Into<NewJob>) -> Result<JobId> {
        Ok(self.enqueue_many([job])?[0])
    }

    /// Stores all of the jobs or none, and returns their ids in order.
    pub fn enqueue_many(&self, jobs: impl IntoIterator<Item: Into<NewJob>>) -> Result<Vec<JobId>> {
        let (ids, jobs) = validate(jobs)?;
        self.sites().main.enqueuer.enqueue_via(&mut Via::Engine, jobs).map(|()| ids)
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
        self.sites().main.enqueuer.enqueue_async(jobs).await.map(|()| ids)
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
        self.store().check_kind(C::KIND)?;
        self.store().client_transaction(|transaction| work(transaction.connection()))
    }

    /// The kind of database, which decides the connection type.
    pub fn database_kind(&self) -> DatabaseKind {
        self.store().kind()
    }

    /// Counts the jobs and persistent timers by state and queue, and lists the running instances.
    pub fn status(&self) -> Result<Status> {
        let status = Status { instances: self.store().instances()?, ..Status::default() };
        self.sites().all()?.iter().try_fold(status, |status, site| site.store.count_into(status))
    }

    /// A job with its errors, or `None` if it has finished or never existed.
    pub fn job(&self, id: JobId) -> Result<Option<JobInfo>> {
        self.sites().all()?.iter().find_map(|site| site.store.job(id).transpose()).transpose()
    }

    /// The ids of the latest dead letters, newest first.
    pub fn dead_letters(&self, limit: u32) -> Result<Vec<JobId>> {
        let lists = self
            .sites()
            .all()?
            .iter()
            .map(|site| site.store.dead_letters(limit))
            .collect::<Result<Vec<_>>>()?;
        Ok(lists.into_iter().flatten().take(limit as usize).collect())
    }

    /// Persistent timers.
    pub fn timers(&self) -> Timers<'_> {
        Timers { client: self, via: Via::Engine }
    }

    /// Scheduled tasks.
    pub fn tasks(&self) -> Tasks<'_> {
        Tasks(self)
    }

    /// Timers in the memory of this client's engine.
    pub fn local_timers(&self) -> LocalTimers<'_> {
        LocalTimers(self.local().get())
    }

    /// The owners of replicated sessions.
    pub fn sessions(&self) -> Sessions<'_> {
        Sessions(self.local().get())
    }

    pub(super) fn sites(&self) -> &Sites {
        &self.shared.sites
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        &self.sites().main.store
    }

    pub(super) fn local(&self) -> &OnceLock<Local> {
        &self.shared.local
    }

    pub(super) fn for_handler(&self, transaction: Option<OwnTransaction>) -> Self {
        Self { shared: self.shared.clone(), transaction }
    }

    /// The job whose handler's transaction this is, if it is one.
    pub(super) fn own_job(&self, via: &Via<'_>) -> Option<JobId> {
        self.transaction.filter(|_| matches!(via, Via::Caller(_))).map(|transaction| transaction.job)
    }

    pub(super) fn check_own_source(&self) -> Result<()> {
        if self.transaction.is_some_and(|transaction| transaction.is_foreign) {
            Err(Error::OtherDataSource("of this timer's scheduler".to_owned()))
        } else {
            Ok(())
        }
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
        self.client.check_own_source()?;
        self.client.sites().main.enqueuer.enqueue_via(&mut Via::Caller(self.connection), jobs).map(|()| ids)
    }

    /// Persistent timers, created and cancelled with the caller's transaction.
    pub fn timers(&mut self) -> Timers<'_> {
        Timers { client: self.client, via: Via::Caller(self.connection) }
    }
}

fn validate(jobs: impl IntoIterator<Item: Into<NewJob>>) -> Result<(Vec<JobId>, Vec<ValidJob>)> {
    let jobs = jobs.into_iter().map(|job| job.into().into_valid()).collect::<Result<Vec<_>>>()?;
    Ok((jobs.iter().map(|job| job.id).collect(), jobs))
}
