//! Async jobs, timers and durable workflows that an application runs from its own database.
//!
//! A job is a serde struct, and its handler is a function. Any number of engines can share one database.
//!
//! ```
//! use fusee::{Context, Engine, Handler, Job, JobResult, Settings};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Greet {
//!     name: String,
//! }
//!
//! impl Job for Greet {
//!     const TYPE: &str = "greet";
//! }
//!
//! fn greet(job: Greet, _: &Context) -> JobResult {
//!     println!("Hello, {}", job.name);
//!     Ok(())
//! }
//!
//! fn main() -> fusee::Result<()> {
//! #   let folder = tempfile::tempdir().unwrap();
//! #   std::env::set_current_dir(&folder).unwrap();
//!     let engine = Engine::builder(&Settings::load()?).handler(Handler::blocking(greet)).open()?;
//!     engine.client().enqueue(Greet { name: "world".into() })?;
//!     engine.wait_until_idle()
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Read `system.properties` | [`Settings`] |
//! | Run jobs | [`Engine`], with a [`Handler`] for each type |
//! | Enqueue, also in your own transaction | [`Client`], [`Client::within`] |
//! | Handle many jobs in one call or one commit | [`Handler::batch`], [`Handler::transactional_batch`] |
//! | Set a due time, priority or queue | [`NewJob`] |
//! | Fail, snooze or give up | [`JobError`], [`RetryPolicy`] |
//! | Wait for a job's value | [`NewJob::keep_result`], [`Client::wait_for`] |
//! | Write a process that outlives restarts | [`Workflow`], [`Handler::workflow`], [`Client::signal`] |
//! | Fire on a [`Schedule`] | [`Timers`], [`LocalTimers`], [`ScheduledTask`] |
//! | Order, deduplicate or join jobs | [`NewJob::exclusive`], [`NewJob::unique`], [`NewJob::after_all`] |
//! | Find, cancel, suspend or revive jobs | [`Jobs`] |
//! | Throttle a queue, or publish to a topic | [`ListenerPort`], [`Topics`] |
//! | Share the workers fairly among customers | [`NewJob::tenant`], [`Tenants`] |
//! | See what is going on | [`Client::status`], [`Engine::health`], [`Engine::stats`] |
//! | Learn why a job has not run | [`Jobs::explain`] |
//! | Enqueue or complete in an sqlx, tokio-postgres or diesel-async transaction | [`Client::within_async`], [`Context::complete_in`] |
//! | Audit every job | [`Hook`], [`NewJob::metadata`] |
//! | Follow a request through its jobs | The feature `tracing` |
//! | Run jobs in other languages, over HTTP | `Api`, with the feature `api` |
//! | Give operators a web page | `Dashboard`, with the feature `dashboard` |
//! | Test with a clock that you set | `TestEngine`, with the feature `test-kit` |
//!
//! The features `sqlite` (default), `postgres` and `mysql` choose the databases. `cli` (default) builds the `fusee`
//! command; a library user turns it off with `default-features = false`.

// The tests' support files name the crate as its users do.
#[cfg(test)]
extern crate self as fusee;

#[cfg(feature = "api")]
mod api;
mod blocking;
mod config;
#[cfg(feature = "dashboard")]
mod dashboard;
mod engine;
mod error;
mod executor;
mod job;
mod model;
mod schedule;
mod store;
#[cfg(test)]
mod testing;
mod time;
mod timers;
mod trace;
mod workflow;

#[cfg(feature = "api")]
pub use self::api::Api;
pub use self::config::{DatabaseKind, Origin, Setting, Settings, SettingsBuilder};
#[cfg(feature = "dashboard")]
pub use self::dashboard::{Access, Dashboard, Permission};
pub use self::engine::{
    Advice, AsyncJobs, AsyncLocalTimers, AsyncPorts, AsyncSessions, AsyncTasks, AsyncTenants, AsyncTimers,
    AsyncTopics, AsyncWithin, BatchJob, Client, Context, Engine, EngineBuilder, Handler, Hook, Jobs,
    LocalTimers, Ports, Session, Sessions, Tables, TaskInfo, Tasks, Tenants, TimerInfo, Timers, Topics,
    Within,
};
#[cfg(feature = "test-kit")]
pub use self::engine::{CrashPoint, TestEngine, TestRun};
pub use self::error::{Error, Result};
pub use self::executor::{
    Health, LastError, Outcome, Progress, RunningJob, ShutdownReport, Stats, StopReason,
};
pub use self::job::{
    AsJob, Failure, Firing, InstanceId, IntoJob, Job, JobError, JobId, JobKey, JobResult, JobType, LastRun,
    ListenerPort, Metadata, Missed, NewJob, NewTimer, PortLimits, PortName, QueueName, Rate, Recipient,
    RetryPolicy, ScheduledTask, SessionName, Signal, Subscription, SubscriptionInfo, SubscriptionName,
    TaskName, TenantLimits, TenantName, TenantSettings, TopicName,
};
pub use self::model::{
    Action, Bookmark, Count, Counts, DeadLetterGroup, InboxGroup, InstanceInfo, JobDetail, JobFilter,
    JobInfo, JobState, Load, Period, PortInfo, PortState, Reason, Status, StepInfo, StepKind, StepState,
    TenantInfo, WorkerInfo,
};
pub use self::schedule::{Schedule, parse_instant};
pub use self::store::{AsAsyncConnection, AsConnection, DatabaseConnection, Migration};
pub use self::time::parse_duration;
pub use self::timers::Ownership;
pub use self::workflow::{Step, Wait, Workflow};
