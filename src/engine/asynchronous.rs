//! The async forms of the client's operations. Each is declared by its signature alone, and runs the blocking form.
//!
//! tests/layers.rs checks that no operation is missing here.

use std::time::Duration;

use chrono::{DateTime, Utc};

#[cfg(doc)]
use super::Within;
use super::{
    Client, Context, Jobs, LocalTimers, Ports, Session, Sessions, Tables, TaskInfo, Tasks, Tenants,
    TimerInfo, Timers, Topics,
};
use crate::blocking::off_the_runtime;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::job::{
    InstanceId, IntoJob, JobId, JobKey, JobType, ListenerPort, NewTimer, Recipient, Signal, SubscriptionInfo,
    TenantLimits,
};
use crate::model::{
    Action, Bookmark, Count, DeadLetterGroup, InboxGroup, InstanceInfo, JobDetail, JobFilter, JobInfo,
    JobState, Period, PortInfo, Reason, Status, StepInfo, TenantInfo, WorkerInfo,
};
use crate::schedule::Schedule;
use crate::store::{AsAsyncConnection, DatabaseConnection, Migration, Via};
use crate::timers::Ownership;

/// A client, with the caller's connection if it has given one.
struct Route<'a> {
    client: &'a Client,
    connection: Option<&'a mut dyn AsAsyncConnection>,
}

impl Route<'_> {
    async fn run<T, F>(&mut self, call: F) -> T
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a Client, Via<'a>) -> T + Send + 'static,
    {
        let (store, client) = (self.client.store(), self.client.clone());
        match &mut self.connection {
            Some(connection) => store.relay(*connection, move |it| call(&client, Via::Caller(it))).await,
            None => off_the_runtime(move || call(&client, Via::Engine)).await,
        }
    }
}

/// An argument that can be taken to another thread, and given to the blocking form there.
trait Argument {
    type Owned: Send + 'static;
    type Lent<'a>;

    fn own(self) -> Self::Owned;
    fn lend(owned: &Self::Owned) -> Self::Lent<'_>;
}

impl<T: ToOwned<Owned: Send> + ?Sized + 'static> Argument for &T {
    type Owned = T::Owned;
    type Lent<'a> = &'a T;

    fn own(self) -> T::Owned {
        self.to_owned()
    }

    fn lend(owned: &T::Owned) -> &T {
        std::borrow::Borrow::borrow(owned)
    }
}

impl<T: Argument> Argument for Option<T> {
    type Owned = Option<T::Owned>;
    type Lent<'a> = Option<T::Lent<'a>>;

    fn own(self) -> Self::Owned {
        self.map(T::own)
    }

    fn lend(owned: &Self::Owned) -> Self::Lent<'_> {
        owned.as_ref().map(T::lend)
    }
}

macro_rules! passed_by_value {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            type Owned = Self;
            type Lent<'a> = Self;

            fn own(self) -> Self {
                self
            }

            fn lend(owned: &Self) -> Self {
                owned.clone()
            }
        }
    )*};
}

passed_by_value!(
    bool,
    u32,
    u64,
    Action,
    Bookmark,
    InstanceId,
    JobId,
    JobState,
    ListenerPort,
    NewTimer,
    Schedule,
    TenantLimits
);

/// Declares the async form of a handle, with the client's method that gives it. `$open` makes the blocking handle.
macro_rules! handles {
    ($($name:ident of $blocking:ident from $getter:ident = $open:expr; {
        $(fn $method:ident($($argument:ident: $type:ty),*) -> $value:ty;)*
    })*) => {$(
        #[doc = concat!("[`", stringify!($blocking), "`] for async code. [`Client::", stringify!($getter), "`] gives it.")]
        pub struct $name<'a>(Route<'a>);

        impl Client {
            #[doc = concat!("[`", stringify!($blocking), "`] for async code.")]
            pub fn $getter(&self) -> $name<'_> {
                $name(self.route())
            }
        }

        impl $name<'_> {$(
            #[doc = concat!("[`", stringify!($blocking), "::", stringify!($method), "`] for async code.")]
            pub async fn $method(&mut self, $($argument: $type),*) -> Result<$value> {
                let open: for<'a> fn(&'a Client, Via<'a>) -> $blocking<'a> = $open;
                $(let $argument = Argument::own($argument);)*
                self.0.run(move |client, via| open(client, via).$method($(<$type>::lend(&$argument)),*)).await
            }
        )*}
    )*};
}

handles! {
    AsyncJobs of Jobs from jobs_async = |client, via| Jobs { client, via }; {
        fn get(id: JobId) -> Option<JobDetail>;
        fn expand_id(short: &str) -> Option<JobId>;
        fn explain(id: JobId) -> Option<Reason>;
        fn steps(id: JobId, after: Option<&StepInfo>, limit: u32) -> Vec<StepInfo>;
        fn latest_steps(id: JobId, before: Option<u64>, limit: u32) -> Vec<StepInfo>;
        fn restart(id: JobId) -> ();
        fn restart_from(id: JobId, step: &str, occurrence: Option<u32>) -> ();
        fn find(filter: &JobFilter, after: Option<Bookmark>, limit: u32) -> Vec<JobInfo>;
        fn count(filter: &JobFilter, limit: u32) -> Count;
        fn dead_letters() -> Vec<DeadLetterGroup>;
        fn largest_dead_letter_groups(limit: u32) -> Vec<DeadLetterGroup>;
        fn apply(id: JobId, action: Action) -> ();
        fn cancel(id: JobId) -> bool;
        fn apply_all(filter: &JobFilter, action: Action) -> u64;
        fn preview(filter: &JobFilter, action: Action, limit: u32) -> Count;
        fn select(filter: &JobFilter, action: Action, limit: u32) -> Vec<JobId>;
        fn apply_each(ids: &[JobId], state: Option<JobState>, action: Action) -> Vec<Error>;
    }
    AsyncTimers of Timers from timers_async = |client, via| Timers { client, via }; {
        fn create(timer: NewTimer) -> JobId;
        fn cancel(id: JobId) -> bool;
        fn reschedule(id: JobId, schedule: Schedule) -> bool;
        fn get(id: JobId) -> Option<TimerInfo>;
        fn find(job_type: Option<&JobType>, after: Option<Bookmark>, limit: u32) -> Vec<TimerInfo>;
    }
    AsyncTopics of Topics from topics_async = |client, via| Topics { client, via }; {
        fn subscriptions() -> Vec<SubscriptionInfo>;
        fn unsubscribe(name: &str) -> ();
    }
    AsyncPorts of Ports from ports_async = |client, _| client.ports(); {
        fn list() -> Vec<PortInfo>;
        fn get(name: &str) -> Option<PortInfo>;
        fn declare(port: ListenerPort) -> ();
        fn stop(name: &str) -> ();
        fn start(name: &str) -> ();
        fn reset(name: &str) -> ();
        fn remove(name: &str) -> ();
    }
    AsyncTenants of Tenants from tenants_async = |client, _| client.tenants(); {
        fn list(limit: u32) -> Vec<TenantInfo>;
        fn get(tenant: &str) -> TenantInfo;
        fn set_weight(tenant: &str, weight: u32) -> ();
        fn set_limits(tenant: &str, port: &str, limits: TenantLimits) -> ();
        fn stop(tenant: &str) -> ();
        fn start(tenant: &str) -> ();
        fn reset(tenant: &str) -> ();
    }
    AsyncTasks of Tasks from tasks_async = |client, _| client.tasks(); {
        fn list() -> Vec<TaskInfo>;
        fn get(name: &str) -> Option<TaskInfo>;
        fn reschedule(name: &str, schedule: Schedule) -> ();
        fn set_enabled(name: &str, enabled: bool) -> ();
        fn run_now(name: &str) -> ();
        fn reset(name: &str) -> ();
        fn remove(name: &str) -> ();
    }
    AsyncLocalTimers of LocalTimers from local_timers_async = |client, _| client.local_timers(); {
        fn arm(timer: NewTimer) -> JobId;
        fn cancel(id: JobId) -> bool;
        fn reschedule(id: JobId, schedule: Schedule) -> bool;
    }
    AsyncSessions of Sessions from sessions_async = |client, _| client.sessions(); {
        fn claim(session: &str) -> Ownership;
        fn get(session: &str) -> Option<Ownership>;
        fn transfer(ownership: &Ownership, to: Option<InstanceId>) -> Ownership;
        fn end(ownership: &Ownership) -> ();
    }
}

impl AsyncTopics<'_> {
    /// [`Topics::publish`] for async code.
    pub async fn publish<M>(&mut self, topic: &str, message: impl IntoJob<M>) -> Result<Vec<JobId>> {
        let (topic, message) = (topic.to_owned(), message.into_job());
        self.0.run(move |client, via| Topics { client, via }.publish(&topic, message)).await
    }
}

impl AsyncLocalTimers<'_> {
    /// [`LocalTimers::arm_for`] for async code.
    pub async fn arm_for(&mut self, session: Session<'_>, factor: i32, timer: NewTimer) -> Result<JobId> {
        let replicated =
            if let Session::Replicated(ownership) = session { Some(ownership.cloned()) } else { None };
        let arm = move |client: &Client, _: Via<'_>| {
            let session = replicated.as_ref().map_or(Session::Local, |it| Session::Replicated(it.as_ref()));
            client.local_timers().arm_for(session, factor, timer)
        };
        self.0.run(arm).await
    }
}

/// Declares async forms beside their blocking ones, for a type that is cheap to clone.
macro_rules! methods {
    ($($owner:ident { $(fn $name:ident = $method:ident($($argument:ident: $type:ty),*) -> $value:ty;)* })*) => {$(
        impl $owner {$(
            #[doc = concat!("[`", stringify!($owner), "::", stringify!($method), "`] for async code.")]
            pub async fn $name(&self, $($argument: $type),*) -> Result<$value> {
                let this = self.clone();
                off_the_runtime(move || this.$method($($argument),*)).await
            }
        )*}
    )*};
}

methods! {
    Client {
        fn status_async = status() -> Status;
        fn instances_async = instances() -> Vec<InstanceInfo>;
        fn silent_instances_async = silent_instances() -> Vec<InstanceInfo>;
        fn workers_async = workers() -> Vec<WorkerInfo>;
        fn inbox_async = inbox() -> Vec<InboxGroup>;
        fn activity_async = activity(length: Duration, count: usize) -> Vec<Period>;
        fn now_async = now() -> DateTime<Utc>;
    }
    Context {
        fn business_key_async = business_key() -> Option<JobKey>;
    }
    Tables {
        fn migrate_async = migrate() -> Migration;
        fn remove_async = remove() -> ();
    }
}

impl Client {
    /// [`Client::connect`] for async code.
    pub async fn connect_async(settings: &Settings) -> Result<Self> {
        let settings = settings.clone();
        off_the_runtime(move || Self::connect(&settings)).await
    }

    /// [`Client::signal`] for async code.
    pub async fn signal_async(&self, to: impl Into<Recipient>, signal: Signal) -> Result<bool> {
        AsyncWithin(self.route()).signal(to, signal).await
    }

    /// [`Client::transaction`] for async code. `work` runs on one of tokio's blocking threads.
    pub async fn transaction_async<C: DatabaseConnection, T: Send + 'static, E>(
        &self,
        work: impl FnOnce(&mut C) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        E: From<Error> + Send + 'static,
    {
        self.route().run(|client, _| client.transaction(work)).await
    }

    /// [`Client::within`] for a connection or a transaction of sqlx, tokio-postgres or diesel-async.
    pub fn within_async<'a>(&'a self, connection: &'a mut impl AsAsyncConnection) -> AsyncWithin<'a> {
        AsyncWithin(Route { client: self, connection: Some(connection) })
    }

    fn route(&self) -> Route<'_> {
        Route { client: self, connection: None }
    }
}

/// [`Within`] for an async driver's connection. [`Client::within_async`] makes one.
///
/// A call that is dropped unfinished takes effect whole or not at all, but it may make the transaction fail.
pub struct AsyncWithin<'a>(Route<'a>);

impl AsyncWithin<'_> {
    /// [`Within::enqueue`] for async code.
    pub async fn enqueue<M>(&mut self, job: impl IntoJob<M>) -> Result<JobId> {
        Ok(self.enqueue_many([job]).await?[0])
    }

    /// [`Within::enqueue_many`] for async code.
    pub async fn enqueue_many<M>(&mut self, jobs: impl IntoIterator<Item: IntoJob<M>>) -> Result<Vec<JobId>> {
        let Route { client, connection } = &mut self.0;
        let (jobs, connection, owned) = (
            client.validate(jobs)?,
            connection.as_deref_mut().expect("it was made with one"),
            client.clone(),
        );
        client
            .store()
            .relay_enqueue(connection, jobs, move |it, jobs| owned.enqueue_via(&mut Via::Caller(it), jobs))
            .await
    }

    /// [`Within::signal`] for async code.
    pub async fn signal(&mut self, to: impl Into<Recipient>, signal: Signal) -> Result<bool> {
        let to = to.into();
        self.0.run(move |client, mut via| client.signal_via(&mut via, to, signal)).await
    }

    /// [`Within::jobs`] for async code.
    pub fn jobs(&mut self) -> AsyncJobs<'_> {
        AsyncJobs(self.route())
    }

    /// [`Within::topics`] for async code.
    pub fn topics(&mut self) -> AsyncTopics<'_> {
        AsyncTopics(self.route())
    }

    /// [`Within::timers`] for async code.
    pub fn timers(&mut self) -> AsyncTimers<'_> {
        AsyncTimers(self.route())
    }

    fn route(&mut self) -> Route<'_> {
        Route { client: self.0.client, connection: self.0.connection.as_deref_mut().map(|it| it as _) }
    }
}
