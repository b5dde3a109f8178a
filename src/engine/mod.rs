//! The public face: opens, starts and stops the parts.

mod announcer;
mod assembly;
mod asynchronous;
mod batch;
mod builder;
mod client;
mod context;
mod declarations;
mod enqueuer;
mod handler;
mod hook;
mod jobs;
mod local_timers;
mod ports;
mod results;
mod table_set;
mod tables;
mod tasks;
mod tenants;
#[cfg(feature = "test-kit")]
mod test_kit;
mod timers;
mod tuning;

use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use crossbeam_channel::RecvTimeoutError;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

pub use self::asynchronous::{
    AsyncJobs, AsyncLocalTimers, AsyncPorts, AsyncSessions, AsyncTasks, AsyncTenants, AsyncTimers,
    AsyncTopics, AsyncWithin,
};
pub use self::batch::BatchJob;
pub use self::builder::EngineBuilder;
pub use self::client::{Client, Within};
pub use self::context::Context;
use self::declarations::Declarations;
pub use self::handler::Handler;
pub(crate) use self::handler::decode;
#[cfg(feature = "test-kit")]
pub use self::hook::CrashPoint;
pub use self::hook::Hook;
pub use self::jobs::Jobs;
pub use self::local_timers::{LocalTimers, Session, Sessions};
pub use self::ports::{Ports, Topics};
pub use self::tables::Tables;
pub use self::tasks::{TaskInfo, Tasks};
pub use self::tenants::Tenants;
#[cfg(feature = "test-kit")]
pub use self::test_kit::{TestEngine, TestRun};
pub use self::timers::{TimerInfo, Timers};
pub use self::tuning::Advice;
use crate::blocking::off_the_runtime;
use crate::config::Settings;
use crate::error::Result;
use crate::executor::{ExecutorSpec, Executors, Health, Progress, ShutdownReport, Stats};
use crate::job::InstanceId;
use crate::timers::SessionWatch;

/// How long a runtime gets to show that it runs tasks while the dropping thread is blocked.
const PROBE_LIMIT: Duration = Duration::from_secs(1);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// One instance: it takes the jobs that it has handlers for, and runs them until it is shut down or dropped.
///
/// Dropping it shuts it down and waits, as [`Engine::shutdown`] does. On a tokio runtime with no other thread to run
/// tasks, that wait would stop the handlers it waits for, so there the shutdown goes on in the background.
pub struct Engine {
    client: Client,
    /// What [`Engine::start`] works from.
    unstarted: Mutex<Option<(Vec<ExecutorSpec>, Declarations)>>,
    started: OnceLock<Result<Executors>>,
}

impl Engine {
    /// Begins an engine with these settings.
    pub fn builder(settings: &Settings) -> EngineBuilder {
        EngineBuilder::new(settings)
    }

    /// Enqueues and looks up jobs. Clone it to keep it: it goes on working after the engine has stopped.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The identity of this start, which its locks carry.
    pub fn id(&self) -> InstanceId {
        self.client.store().instance()
    }

    /// Starts running jobs, if `jobExecutorStarter.startOnSystemStartup` or an earlier call has not.
    ///
    /// After an error from the database it can be called again. If a thread could not be started, the engine stays
    /// stopped and every later call gives that error.
    pub fn start(&self) -> Result<()> {
        let mut unstarted = self.unstarted.lock();
        unstarted.iter().try_for_each(|(_, declarations)| declarations.store(&self.client))?;
        if let Some((specs, _)) = unstarted.take() {
            let replication = self.client.local().get().and_then(|local| local.replication.clone());
            let watch = replication.map(|replication| SessionWatch::new(replication, &specs[0]));
            self.started.get_or_init(|| Executors::start(specs, watch));
        }
        self.started
            .get()
            .and_then(|started| started.as_ref().err())
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Starts the threads that serve HTTP workers, and returns them with the API's password.
    #[cfg(feature = "api")]
    pub(crate) fn serve_workers(&self) -> Result<(crate::executor::ExternalWorkers, String)> {
        use crate::error::Error;
        let password = self.client.table_sets().config.api_password.clone().filter(|it| !it.is_empty());
        let password = password.ok_or_else(|| {
            Error::Settings(
                "the HTTP API needs a value in fusee.api.password or fusee.api.passwordFile".to_owned(),
            )
        })?;
        let executors = self.executors().ok_or_else(|| {
            Error::Conflict(
                "the HTTP API needs an engine that has started, and jobExecutorStarter.startOnSystemStartup is false"
                    .to_owned(),
            )
        })?;
        Ok((executors.serve_workers()?, password))
    }

    fn executors(&self) -> Option<&Executors> {
        self.started.get()?.as_ref().ok()
    }

    /// Whether no job or persistent timer that this engine could run is due or locked, by any instance. An engine that has not been
    /// started could run none.
    pub fn is_idle(&self) -> Result<bool> {
        self.executors().map_or(Ok(true), Executors::is_idle)
    }

    /// Blocks until [`Engine::is_idle`].
    ///
    /// If that blocks the application's tokio runtime, async handlers start on the engine's own meanwhile. It is an
    /// error if some are already under way on the calling thread's current-thread runtime, where they could not finish.
    pub fn wait_until_idle(&self) -> Result<()> {
        while !self.is_idle()? {
            self.executors().into_iter().try_for_each(Executors::prepare_for_blocking)?;
            std::thread::sleep(IDLE_CHECK_INTERVAL);
        }
        Ok(())
    }

    /// [`Engine::wait_until_idle`] for async code.
    pub async fn wait_until_idle_async(&self) -> Result<()> {
        while let Some(executors) = self.executors().cloned()
            && !off_the_runtime(move || executors.is_idle()).await?
        {
            // The caller's runtime may have no timers.
            off_the_runtime(|| std::thread::sleep(IDLE_CHECK_INTERVAL)).await;
        }
        Ok(())
    }

    /// What this engine is doing.
    pub fn stats(&self) -> Stats {
        self.executors().map(Executors::stats).unwrap_or_default()
    }

    /// Whether this engine is making progress.
    pub fn health(&self) -> Health {
        self.executors().map(Executors::health).unwrap_or(Health {
            acquisition: Progress::Stopped,
            renewal: Progress::Stopped,
            completion: Progress::Stopped,
            last_error: None,
            overdue: Vec::new(),
        })
    }

    /// Stops taking jobs, frees the queued ones, and gives the running ones `fusee.shutdownWait` to finish.
    ///
    /// After that, programs and async handlers are ended and blocking handlers are told to stop, and this returns
    /// within 2 more seconds. No job spends an attempt on it.
    ///
    /// Async handlers on the calling thread's current-thread runtime cannot go on while this blocks, so they are ended
    /// at once. [`Engine::shutdown_async`] lets them finish.
    pub fn shutdown(mut self) -> ShutdownReport {
        self.take_stopper()()
    }

    /// [`Engine::shutdown`] for async code.
    pub async fn shutdown_async(self) -> ShutdownReport {
        off_the_runtime(|| self.shutdown()).await
    }

    fn take_stopper(&mut self) -> impl FnOnce() -> ShutdownReport + Send + use<> {
        let (executors, memory) = (
            self.started.take().and_then(Result::ok),
            self.client.local().get().and_then(|local| local.memory.clone()),
        );
        move || {
            let report = executors.as_ref().map(stop).unwrap_or_default();
            memory.iter().for_each(|memory| memory.close());
            report
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let (is_running, stop) = (self.executors().is_some(), self.take_stopper());
        let Some(runtime) = Handle::try_current().ok().filter(|_| is_running) else { return drop(stop()) };
        // `block_in_place` is not used, because it panics in a `LocalSet` and tokio cannot say whether this is one.
        if runs_while_this_thread_blocks(&runtime) { drop(stop()) } else { drop(std::thread::spawn(stop)) }
    }
}

/// Whether the runtime's tasks make progress while the calling thread is blocked.
fn runs_while_this_thread_blocks(runtime: &Handle) -> bool {
    if runtime.runtime_flavor() != RuntimeFlavor::MultiThread {
        return false;
    }
    // Outside any task, the calling thread is not one of the workers.
    if tokio::task::try_id().is_none() {
        return true;
    }
    let (probe, has_run) = crossbeam_channel::bounded(1);
    runtime.spawn(async move { probe.send(()) });
    // A worker keeps the task that it woke last where no other can steal it. This empty task takes that place.
    runtime.spawn(async {});
    has_run.recv_timeout(PROBE_LIMIT) != Err(RecvTimeoutError::Timeout)
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("id", &self.id()).field("client", &self.client).finish_non_exhaustive()
    }
}

fn stop(executors: &Executors) -> ShutdownReport {
    let report = executors.shutdown();
    for job in &report.still_running {
        log::warn!("job {} ({}) is still running, and keeps its lock until it returns", job.id, job.job_type);
    }
    for id in &report.unsaved_ids {
        log::warn!("job {id} could not be saved or freed, and will run again once its lock has expired");
    }
    report
}
