//! The tokio runtime that async handlers run on: the application's while it lives, and else the engine's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Error, Result};

pub(crate) struct AsyncRuntime {
    applications: Option<Handle>,
    has_shut_down: Arc<AtomicBool>,
    own: Mutex<Option<Runtime>>,
}

/// A runtime that shuts down drops its tasks unfinished, and has no other way of saying so.
struct Witness(Option<Arc<AtomicBool>>);

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.iter().for_each(|has_shut_down| has_shut_down.store(true, SeqCst));
    }
}

impl AsyncRuntime {
    pub fn new(applications: Option<Handle>) -> Self {
        Self { applications, has_shut_down: Arc::default(), own: Mutex::default() }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        if let Some(handle) = self.applications.as_ref().filter(|_| !self.has_shut_down.load(SeqCst)) {
            let mut witness = Witness(Some(self.has_shut_down.clone()));
            handle.spawn(async move {
                task.await;
                witness.0.take();
                drop(witness);
            });
            return Ok(());
        }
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
        runtime.spawn(task);
        Ok(())
    }

    /// Dropping it blocks, so that is for a thread outside any runtime.
    pub fn take_own(&self) -> Option<Runtime> {
        self.own.lock().take()
    }
}
