//! The tokio runtime that async handlers run on: the application's while it works, and else the engine's own.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::time::Timeout;

use crate::error::{Error, Result};

/// While a caller blocks, a task that the application's runtime has not started for this long moves to the engine's.
const START_LIMIT: Duration = Duration::from_millis(200);

type BoxedFuture = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(crate) struct AsyncRuntime {
    application: Option<Arc<ApplicationRuntime>>,
    own: Mutex<Option<Runtime>>,
}

struct ApplicationRuntime {
    handle: Handle,
    has_shut_down: AtomicBool,
    tasks: Mutex<SlotMap<DefaultKey, Arc<Task>>>,
}

/// A task on the application's runtime. The engine can take its future back, because a caller that blocks that
/// runtime's only thread would otherwise wait for ever for a handler that cannot run.
struct Task {
    future: Mutex<Option<BoxedFuture>>,
    spawned_at: Instant,
    started_on: OnceLock<ThreadId>,
}

/// The future that the application's runtime polls for a [`Task`].
struct Spawned {
    runtime: Arc<ApplicationRuntime>,
    key: DefaultKey,
    task: Arc<Task>,
}

impl Future for Spawned {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut slot = self.task.future.lock();
        let Some(future) = &mut *slot else { return Poll::Ready(()) };
        self.task.started_on.get_or_init(|| std::thread::current().id());
        future.as_mut().poll(context).map(|()| *slot = None)
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        self.runtime.tasks.lock().remove(self.key);
        // A runtime that shuts down drops its tasks unfinished, and has no other way of saying so.
        let unfinished = self.task.future.lock().take();
        self.runtime.has_shut_down.fetch_or(unfinished.is_some(), SeqCst);
    }
}

impl AsyncRuntime {
    pub fn new(application: Option<Handle>) -> Self {
        let application = application.map(|handle| {
            ApplicationRuntime { handle, has_shut_down: false.into(), tasks: Mutex::default() }.into()
        });
        Self { application, own: Mutex::default() }
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let Some(runtime) = self.application.as_ref().filter(|runtime| !runtime.has_shut_down.load(SeqCst))
        else {
            return self.spawn_on_own(future);
        };
        let future = Mutex::new(Some(Box::pin(future) as BoxedFuture));
        let task = Arc::new(Task { future, spawned_at: Instant::now(), started_on: OnceLock::new() });
        let key = runtime.tasks.lock().insert(task.clone());
        runtime.handle.spawn(Spawned { runtime: runtime.clone(), key, task });
        Ok(())
    }

    fn spawn_on_own(&self, future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let mut own = self.own.lock();
        let runtime = match &mut *own {
            Some(runtime) => runtime,
            None => own.insert(
                Builder::new_multi_thread()
                    .enable_all()
                    .thread_name("fusee-async")
                    .build()
                    .map_err(Error::thread)?,
            ),
        };
        runtime.spawn(future);
        Ok(())
    }

    /// Moves the tasks that the application's runtime does not start to the engine's own.
    ///
    /// A task that has started cannot move, because its timers and sockets belong to the application's runtime. If
    /// only the calling thread could run one, this is an error.
    pub fn prepare_for_blocking(&self) -> Result<()> {
        if !self.tasks_of_this_thread().is_empty() {
            return Err(Error::Conflict(
                "waiting here would block the current-thread runtime on which async handlers are under way; \
                 wait through spawn_blocking"
                    .to_owned(),
            ));
        }
        let is_overdue =
            |task: &Task| task.started_on.get().is_none() && task.spawned_at.elapsed() > START_LIMIT;
        for task in self.tasks_where(is_overdue) {
            // The task may have started since, so it is checked again under the lock that polling takes.
            let future =
                task.future.try_lock().filter(|_| is_overdue(&task)).and_then(|mut slot| slot.take());
            future.into_iter().try_for_each(|future| self.spawn_on_own(future))?;
        }
        Ok(())
    }

    /// Drops the tasks that only the calling thread could run, which frees their jobs. A shutdown on that thread
    /// would otherwise wait out its whole time for them, and then leave their jobs locked.
    pub fn drop_tasks_of_this_thread(&self) {
        let _context = self.application.as_ref().map(|runtime| runtime.handle.enter());
        for task in self.tasks_of_this_thread() {
            drop(task.future.try_lock().and_then(|mut slot| slot.take()));
        }
    }

    /// The tasks that a current-thread runtime has started on the calling thread.
    fn tasks_of_this_thread(&self) -> Vec<Arc<Task>> {
        let flavor = self.application.as_ref().map(|runtime| runtime.handle.runtime_flavor());
        let thread = std::thread::current().id();
        self.tasks_where(|task| {
            flavor == Some(RuntimeFlavor::CurrentThread) && task.started_on.get() == Some(&thread)
        })
    }

    fn tasks_where(&self, is_wanted: impl Fn(&Task) -> bool) -> Vec<Arc<Task>> {
        let Some(runtime) = &self.application else { return Vec::new() };
        runtime.tasks.lock().values().filter(|task| is_wanted(task)).cloned().collect()
    }

    /// Takes the engine's own runtime. Dropping that blocks, so the caller must do it on a thread outside any runtime.
    pub fn take_own(&self) -> Option<Runtime> {
        self.own.lock().take()
    }
}

/// A thread that fires the engine's own async timeouts. The application's runtime may have no time driver, and tokio
/// panics when a timer is made on such a runtime.
pub(crate) struct TimeDriver(Option<Runtime>);

impl TimeDriver {
    pub fn start() -> Self {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).enable_time().thread_name("fusee-timeouts").build();
        Self(Some(runtime.expect("a runtime without I/O opens nothing that could fail")))
    }

    /// Limits a future, which any runtime may then poll.
    pub fn timeout_at<F: Future>(&self, deadline: Instant, future: F) -> Timeout<F> {
        let _context = self.0.as_ref().map(Runtime::enter);
        tokio::time::timeout_at(deadline.into(), future)
    }
}

impl Drop for TimeDriver {
    fn drop(&mut self) {
        // The last owner may be an async task, where tokio's blocking drop would panic.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
