//! Enqueues and looks up jobs, with or without an engine running.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::local_timers::Local;
use super::results::{ResultWatcher, value_of};
use super::table_set::TableSets;
use super::{Hook, Jobs, LocalTimers, Ports, Sessions, Tasks, Tenants, Timers, Topics, enqueuer};
use crate::blocking::off_the_runtime;
use crate::config::{DatabaseKind, Settings};
use crate::error::{Error, Result};
use crate::executor::{Attempt, Lease, OwnTransaction};
use crate::job::{Identity, IntoJob, JobId, Missed, NewJob, Recipient, Signal, ValidJob};
use crate::model::{InboxGroup, InstanceInfo, Period, Status, WakeTopic, WorkerInfo};
use crate::store::{AsConnection, DatabaseConnection, Store, Via};
use crate::trace::JobSpan;

/// A handle on the jobs in a database. Clones share its connections.
///
/// Methods without `_async` in their names block, and each has an async form that blocks no thread of the runtime.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// Set in the client that a transactional handler gets.
    transaction: Option<OwnTransaction>,
    /// Set in the client that any handler gets.
    lease: Option<Arc<Lease>>,
    /// Set by [`Client::detached`].
    is_detached: bool,
}

struct Shared {
    table_sets: TableSets,
    results: Arc<ResultWatcher>,
    local: OnceLock<Local>,
    hooks: Vec<Arc<dyn Hook>>,
}

impl Client {
    /// Connects to tables that an engine or [`Tables::migrate`](crate::Tables::migrate) has created. It creates
    /// nothing itself.
    pub fn connect(settings: &Settings) -> Result<Self> {
        TableSets::open(&settings.config, None, Some(false))
            .map(|table_sets| Self::new(table_sets, Vec::new()))
    }

    pub(super) fn new(table_sets: TableSets, hooks: Vec<Arc<dyn Hook>>) -> Self {
        Self {
            shared: Shared {
                results: ResultWatcher::new(&table_sets.main),
                table_sets,
                local: OnceLock::new(),
                hooks,
            }
            .into(),
            transaction: None,
            lease: None,
            is_detached: false,
        }
    }

    /// Stores a job, and returns its id once that has committed. Concurrent calls share commits.
    pub fn enqueue<M>(&self, job: impl IntoJob<M>) -> Result<JobId> {
        Ok(self.enqueue_many([job])?[0])
    }

    /// Stores all of the jobs or none, and returns their ids in order.
    pub fn enqueue_many<M>(&self, jobs: impl IntoIterator<Item: IntoJob<M>>) -> Result<Vec<JobId>> {
        self.enqueue_via(&mut Via::Engine, self.validate(jobs)?)
    }

    /// [`Client::enqueue`] for async code. Once it has been polled, dropping it does not withdraw the job.
    pub async fn enqueue_async<M>(&self, job: impl IntoJob<M>) -> Result<JobId> {
        Ok(self.enqueue_many_async([job]).await?[0])
    }

    /// [`Client::enqueue_many`] for async code.
    pub async fn enqueue_many_async<M>(
        &self,
        jobs: impl IntoIterator<Item: IntoJob<M>>,
    ) -> Result<Vec<JobId>> {
        self.check_write(&Via::Engine)?;
        let jobs = self.validate(jobs)?;
        if enqueuer::must_go_alone(&jobs) {
            let client = self.clone();
            return off_the_runtime(move || client.enqueue_via(&mut Via::Engine, jobs)).await;
        }
        self.table_sets().main.enqueuer.enqueue_async(jobs).await
    }

    /// Waits until a job that [keeps its result](NewJob::keep_result) has ended, and returns its value. Any process can
    /// ask, before or after the job ends. `None` as the timeout waits for ever, and zero only looks.
    ///
    /// Without a value, the error is [`Error::JobFailed`], [`Error::JobCancelled`] or [`Error::JobUnfinished`].
    pub fn wait_for<T: DeserializeOwned>(
        &self,
        id: JobId,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<T> {
        value_of(id, self.shared.results.wait(id, timeout.into())?)
    }

    /// [`Client::wait_for`] for async code. It holds no thread and no connection while it waits.
    pub async fn wait_for_async<T: DeserializeOwned>(
        &self,
        id: JobId,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<T> {
        value_of(id, self.shared.results.wait_async(id, timeout.into()).await?)
    }

    /// Sends a signal to a workflow, which gets it even if it is not waiting for it yet. False if the signal was dropped
    /// as a [repeat](Signal::once).
    ///
    /// [`Error::NotFound`] and [`Error::WrongState`] mean that the workflow has ended or been cancelled.
    pub fn signal(&self, to: impl Into<Recipient>, signal: Signal) -> Result<bool> {
        self.signal_via(&mut Via::Engine, to.into(), signal)
    }

    /// Works on the caller's connection to the same database, so that jobs commit or roll back with its transaction.
    pub fn within<'a>(&'a self, connection: &'a mut impl AsConnection) -> Within<'a> {
        Within { client: self, connection }
    }

    /// A client whose changes commit by themselves, even if the transactional handler that makes them then fails.
    ///
    /// Such a handler's own client refuses them, because they are usually a forgotten [`Client::within`]. SQLite has one
    /// writer, so it refuses them from this client too.
    #[must_use]
    pub fn detached(&self) -> Self {
        Self { is_detached: true, ..self.clone() }
    }

    /// Runs `work` in a READ COMMITTED transaction on one of the engine's connections, and commits if it returns `Ok`.
    ///
    /// It is for applications with no pool of their own. On SQLite it takes its turn with the engine's writes.
    pub fn transaction<C: DatabaseConnection, T, E>(
        &self,
        work: impl FnOnce(&mut C) -> Result<T, E>,
    ) -> Result<T, E>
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

    /// Counts the jobs and persistent timers by state and queue, and lists the running instances. In a large table,
    /// the counts that [`Counts::estimated`](crate::Counts::estimated) names are estimates.
    pub fn status(&self) -> Result<Status> {
        let status = Status { instances: self.instances()?, ..Status::default() };
        self.table_sets().all()?.iter().try_fold(status, |status, tables| tables.store.count_into(status))
    }

    /// The running instances, oldest first.
    pub fn instances(&self) -> Result<Vec<InstanceInfo>> {
        self.store().instances()
    }

    /// The instances whose heartbeats have stopped in the last hour without a shutdown, oldest first.
    pub fn silent_instances(&self) -> Result<Vec<InstanceInfo>> {
        self.store().silent_instances()
    }

    /// Up to 1,000 workers that have fetched over HTTP in the last hour, the latest first.
    pub fn workers(&self) -> Result<Vec<WorkerInfo>> {
        self.store().workers()
    }

    /// The rows in the inbox table, which no instance has made into jobs yet.
    pub fn inbox(&self) -> Result<Vec<InboxGroup>> {
        self.store().inbox()
    }

    /// What the instances have done in the last `count` periods of this length, oldest first. The last is under way.
    ///
    /// The length is rounded up to a multiple of 10 seconds, and the periods reach back a day at most.
    pub fn activity(&self, length: Duration, count: usize) -> Result<Vec<Period>> {
        let now = self.store().clock(&mut Via::Engine)?;
        let mut periods = self.store().activity(now, length, count)?;
        for tables in &self.table_sets().all()?[1..] {
            periods
                .iter_mut()
                .zip(tables.store.activity(now, length, count)?)
                .for_each(|(sum, more)| sum.merge(more));
        }
        Ok(periods)
    }

    /// The database's clock, which decides what is due. It is also the cheapest way to see that the database answers.
    pub fn now(&self) -> Result<chrono::DateTime<chrono::Utc>> {
        Ok(self.store().clock(&mut Via::Engine)?.to_utc())
    }

    /// Finds and changes stored jobs.
    pub fn jobs(&self) -> Jobs<'_> {
        Jobs { client: self, via: Via::Engine }
    }

    /// Listener ports.
    pub fn ports(&self) -> Ports<'_> {
        Ports(self)
    }

    /// Tenants: their backlogs, weights and limits.
    pub fn tenants(&self) -> Tenants<'_> {
        Tenants(self)
    }

    /// Topics and their subscriptions.
    pub fn topics(&self) -> Topics<'_> {
        Topics { client: self, via: Via::Engine }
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
        LocalTimers(self)
    }

    /// The owners of replicated sessions.
    pub fn sessions(&self) -> Sessions<'_> {
        Sessions(self.local().get())
    }

    pub(super) fn signal_via(&self, via: &mut Via<'_>, to: Recipient, signal: Signal) -> Result<bool> {
        self.check_reach(via).and(self.check_write(via))?;
        let is_first = self.store().signal(via, to.0?, signal.0?)?;
        self.table_sets().main.enqueuer.announce(via, WakeTopic::Recheck);
        Ok(is_first)
    }

    #[cfg(feature = "test-kit")]
    pub(crate) fn hooks(&self) -> &[Arc<dyn Hook>] {
        &self.shared.hooks
    }

    pub(super) fn validate<M>(&self, jobs: impl IntoIterator<Item: IntoJob<M>>) -> Result<Vec<ValidJob>> {
        let validate = |job: NewJob| {
            let mut job = job.into_valid()?;
            job.links.iter_mut().for_each(|links| links.parent = self.job());
            self.through_hooks(self.with_tenant(job))
        };
        jobs.into_iter().map(IntoJob::into_job).map(validate).collect()
    }

    /// Passes the tenant of the handler's job on to a job that it enqueues.
    pub(super) fn with_tenant(&self, mut job: ValidJob) -> ValidJob {
        job.inherit(self.lease.as_ref().and_then(|lease| lease.tenant.as_ref()));
        job
    }

    /// Adds the trace context, and lets the hooks add, to the metadata of a job and of its follow-up. The store
    /// enqueues that when the job dies, on any instance, so this is the hooks' only chance to see it.
    pub(crate) fn through_hooks(&self, mut job: ValidJob) -> Result<ValidJob> {
        if let Some(links) = &mut job.links
            && let Some(follow_up) = links.follow_up.take()
        {
            links.follow_up = Some(self.through_hooks(*follow_up)?.into());
        }
        let job = JobSpan::pass_on(self.lease.as_ref().map(|lease| &lease.span), job)?;
        self.shared.hooks.iter().try_fold(job, |job, hook| {
            job.with_metadata(|job_type, metadata| hook.enqueueing(job_type, metadata))
        })
    }

    pub(crate) fn enqueue_via(&self, via: &mut Via<'_>, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        self.check_reach(via).and(self.check_write(via))?;
        self.table_sets().main.enqueuer.enqueue_via(via, jobs)
    }

    /// Enqueues a job in place of a timer's firing. It starts once the last such job has ended. Firings that come meanwhile
    /// are merged into one, unless the timer catches up on all. A firing that is repeated after a crash enqueues nothing,
    /// even if its job has ended.
    pub(crate) fn enqueue_for_firing(&self, lease: &Lease, json: String) -> Result<()> {
        let identity = lease.identity();
        let job = NewJob::from_json(&lease.lane.job_type, json)
            .unique_replacing(format!("timer {}", identity.origin));
        // A join never takes the place of the job that waits, and lines up behind it.
        let may_merge = lease.series().is_some_and(|series| series.missed() != Missed::All);
        let mut job = if may_merge { job } else { job.after_all([]) }.into_valid()?;
        job.links.iter_mut().for_each(|links| links.spares_tried = true);
        (job.retry, job.metadata) = (lease.retry.clone(), lease.metadata.clone());
        let mut job = self.through_hooks(job)?;
        job.metadata = Some(Identity { job: job.id, ..identity }.add_to(job.metadata.as_deref()));
        self.insert_once(&format!("firing {}", identity.idempotency_key()), &[], job).map(drop)
    }

    /// Enqueues a job unless this key has been used within `fusee.results.keep`, and returns the id of the job that stands
    /// for the key, and whether that is new. `request` tells a repeat from another use of the key, which is a conflict.
    #[cfg(feature = "api")]
    pub(crate) fn enqueue_once(&self, key: &str, request: &[u8], job: NewJob) -> Result<(JobId, bool)> {
        self.insert_once(key, request, self.validate([job])?.remove(0))
    }

    fn insert_once(&self, key: &str, request: &[u8], job: ValidJob) -> Result<(JobId, bool)> {
        let topic = WakeTopic::of(&job);
        let stored = self.store().insert_once(key, request, job)?;
        self.table_sets().main.enqueuer.announce(&Via::Engine, topic);
        Ok(stored)
    }

    pub(super) fn table_sets(&self) -> &TableSets {
        &self.shared.table_sets
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.table_sets().main.store
    }

    pub(super) fn local(&self) -> &OnceLock<Local> {
        &self.shared.local
    }

    pub(super) fn for_handler(&self, Attempt { lease, transaction, .. }: &Attempt) -> Self {
        Self {
            shared: self.shared.clone(),
            transaction: *transaction,
            lease: Some(lease.clone()),
            is_detached: false,
        }
    }

    fn job(&self) -> Option<JobId> {
        self.lease.as_ref().map(|lease| lease.token.id)
    }

    /// Refuses a change that a transactional handler makes beside its open transaction, because it would survive a
    /// rollback. A handler on another data source has no other way to make one, so it may.
    pub(super) fn check_write(&self, via: &Via<'_>) -> Result<()> {
        let could_join = self.transaction.is_some_and(|transaction| !transaction.is_foreign)
            && self.lease.as_ref().is_some_and(|lease| lease.is_running());
        if could_join && matches!(via, Via::Engine) && !self.is_detached {
            return Err(Error::Invalid(
                "this change would not be part of the handler's transaction; use `Client::within` with its connection \
                 to commit them together, or on a server `Client::detached` to keep it even if the handler fails"
                    .to_owned(),
            ));
        }
        Ok(())
    }

    /// The job whose handler's transaction this is, if it is one.
    pub(super) fn own_job(&self, via: &Via<'_>) -> Option<JobId> {
        self.job().filter(|_| self.transaction.is_some() && matches!(via, Via::Caller(_)))
    }

    /// Refuses the connection of a handler whose transaction is on another data source.
    pub(super) fn check_reach(&self, via: &Via<'_>) -> Result<()> {
        if matches!(via, Via::Caller(_)) && self.transaction.is_some_and(|transaction| transaction.is_foreign)
        {
            Err(Error::OtherDataSource("of this timer's scheduler".to_owned()))
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("tables", &self.store().place()).finish_non_exhaustive()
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
    pub fn enqueue<M>(&mut self, job: impl IntoJob<M>) -> Result<JobId> {
        Ok(self.enqueue_many([job])?[0])
    }

    /// Stores all of the jobs or none, and returns their ids in order.
    pub fn enqueue_many<M>(&mut self, jobs: impl IntoIterator<Item: IntoJob<M>>) -> Result<Vec<JobId>> {
        self.client.enqueue_via(&mut Via::Caller(self.connection), self.client.validate(jobs)?)
    }

    /// Sends a signal, as [`Client::signal`] does. The workflow gets it once the caller's transaction commits.
    pub fn signal(&mut self, to: impl Into<Recipient>, signal: Signal) -> Result<bool> {
        self.client.signal_via(&mut Via::Caller(self.connection), to.into(), signal)
    }

    /// Finds and changes jobs in the caller's transaction.
    pub fn jobs(&mut self) -> Jobs<'_> {
        Jobs { client: self.client, via: Via::Caller(self.connection) }
    }

    /// Publishes in the caller's transaction.
    pub fn topics(&mut self) -> Topics<'_> {
        Topics { client: self.client, via: Via::Caller(self.connection) }
    }

    /// Persistent timers, created and cancelled with the caller's transaction.
    pub fn timers(&mut self) -> Timers<'_> {
        Timers { client: self.client, via: Via::Caller(self.connection) }
    }
}
