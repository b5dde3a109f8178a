//! What a workflow's futures share with its driver, and how one of them awaits its step.

use std::cell::Cell;
use std::fmt;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::history::{Call, History, Turn};
use super::wakeup::Wakeup;
use crate::engine::Client;
use crate::executor::WorkflowRun;
use crate::job::{ErrorKind, JobError, JobId, JobResult, TenantName, checked_name, payload};
use crate::model::{Entry, Stage, StepKey};

thread_local! {
    /// The workflow whose own code this thread is running. It is null inside that workflow's steps.
    static RUNNING: Cell<*const Shared> = const { Cell::new(std::ptr::null()) };
}

pub(super) struct Shared {
    pub id: JobId,
    pub tenant: Option<TenantName>,
    pub client: Client,
    pub history: Mutex<History>,
    /// The present lock. A workflow in the cache has none.
    pub run: Mutex<Option<WorkflowRun>>,
    /// In the order of their registration.
    pub compensations: Mutex<Vec<BoxFuture<'static, JobResult>>>,
    pub wakeup: Arc<Wakeup>,
}

/// Runs `work` as this workflow's own code, or with `None` as code that may not ask for steps.
pub(super) fn as_code_of<T>(workflow: Option<&Shared>, work: impl FnOnce() -> T) -> T {
    struct Restore(*const Shared);
    impl Drop for Restore {
        fn drop(&mut self) {
            RUNNING.set(self.0);
        }
    }
    let _restore = Restore(RUNNING.replace(workflow.map_or(std::ptr::null(), std::ptr::from_ref)));
    work()
}

impl Shared {
    /// Halts the workflow unless its own code is asking, with a valid name. Any other caller could come at another moment
    /// in a replay, or not at all, and would shift the occurrences of the steps.
    pub fn check_call(&self, name: &str) -> Option<()> {
        let cause = match checked_name("step name", name) {
            Err(error) => error.to_string(),
            Ok(_) if std::ptr::eq(RUNNING.get(), self) => return Some(()),
            Ok(_) => format!(
                "{name:?} was asked for inside a step, or on another task or thread; only the workflow's own code may do that"
            ),
        };
        self.halt(cause);
        None
    }

    pub fn next_key(&self, name: &str) -> Option<StepKey> {
        self.check_call(name).map(|()| self.history.lock().next_key(name))
    }

    pub fn halt(&self, cause: String) {
        self.history.lock().halt(cause);
        self.wakeup.wake_by_ref();
    }

    /// Turns a step's ending into what the code gets. A value that does not decode halts the workflow.
    pub async fn value_of<T: DeserializeOwned>(
        &self,
        Entry { ordinal, key, stage, text, .. }: Entry,
    ) -> JobResult<T> {
        let text = text.as_deref().unwrap_or("null");
        if matches!(stage, Stage::Failed | Stage::Fatal) {
            return Err(JobError(ErrorKind::Step(format!("the step {key} has failed: {text}"), ordinal.0)));
        }
        match payload::decode(text) {
            Ok(value) => return Ok(value),
            Err(error) => self.halt(format!("at the step {key}, {}", payload::about_a_value(&error))),
        }
        pending().await
    }
}

/// A step that the code awaits. Dropping it before it has ended withdraws it.
pub(super) struct Awaited {
    pub shared: Arc<Shared>,
    pub key: StepKey,
    has_ended: bool,
}

impl Awaited {
    pub fn claim(shared: Arc<Shared>, key: StepKey, call: Call) -> Self {
        shared.history.lock().claim(&key, call);
        Self { shared, key, has_ended: false }
    }

    pub async fn turn(&mut self) -> Turn {
        let turn = poll_fn(|context| self.shared.history.lock().poll(&self.key, context.waker())).await;
        self.has_ended = matches!(turn, Turn::Ended(_));
        turn
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        if !self.has_ended {
            self.shared.history.lock().drop_call(&self.key);
        }
    }
}

/// A sleep, a wait for a signal or a job of a [`Workflow`](crate::Workflow). It begins when it is first polled.
///
/// Dropping it unfinished withdraws it: it receives no signal, and its job is cancelled.
#[must_use = "a wait does nothing unless it is awaited"]
pub struct Wait<T>(pub(super) BoxFuture<'static, JobResult<T>>);

impl<T: Send + 'static> Wait<T> {
    /// The code gets `wrap` of the step's value. Without a value `on_timeout`, the step must never have timed out.
    pub(super) fn new<V: DeserializeOwned + Send + 'static>(
        shared: &Arc<Shared>,
        name: &str,
        call: Call,
        wrap: fn(V) -> T,
        on_timeout: Option<T>,
    ) -> Self {
        let (shared, key) = (shared.clone(), shared.next_key(name));
        Self(Box::pin(async move {
            let Some(key) = key else { return pending().await };
            let mut awaited = Awaited::claim(shared, key, call);
            let Turn::Ended(entry) = awaited.turn().await else { unreachable!("a wait has no code to run") };
            match (entry.stage, on_timeout) {
                (Stage::TimedOut, Some(value)) => return Ok(value),
                (Stage::TimedOut, None) => {}
                _ => return awaited.shared.value_of(entry).await.map(wrap),
            }
            awaited.shared.halt(format!(
                "the wait for {} has timed out, and the code now gives it no limit",
                entry.key
            ));
            pending().await
        }))
    }
}

impl<T> Future for Wait<T> {
    type Output = JobResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<JobResult<T>> {
        self.0.as_mut().poll(context)
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").finish_non_exhaustive()
    }
}
