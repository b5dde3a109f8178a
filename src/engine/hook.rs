//! The application's code around each job.

use std::sync::Arc;
use std::time::Duration;

use super::{Client, Context};
use crate::executor::{Outcome, Watcher};
use crate::job::{JobType, Metadata};

/// Watches every job of an engine, for auditing or alerts. [`EngineBuilder::hook`](crate::EngineBuilder::hook) adds one.
///
/// `before` and `after` run on the handler's thread or task, so they should be quick and, for async handlers, must
/// not block. A panic in them is logged, and changes nothing for the job.
#[expect(unused_variables)]
pub trait Hook: Send + Sync + 'static {
    /// Adds to the metadata of a job that this engine's client is about to enqueue, or of a timer that is not
    /// replicated. It runs on the caller's thread, except for the async forms of timers and topics.
    fn enqueueing(&self, job_type: &JobType, metadata: &mut Metadata) {}

    /// The handler is about to start.
    fn before(&self, context: &Context) {}

    /// The run has ended. A transactional handler has committed by now; other outcomes are saved next.
    ///
    /// It comes without `before` for a job that is given up unstarted, because it kept crashing.
    fn after(&self, context: &Context, outcome: &Outcome, run_time: Duration) {}

    /// For tests: a workflow is about to commit, or has just committed. True cuts its run off there, as a crash would.
    #[cfg(feature = "test-kit")]
    fn crashes_at(&self, point: &CrashPoint<'_>) -> bool {
        false
    }
}

/// A moment at which [`Hook::crashes_at`] can crash a workflow.
#[cfg(feature = "test-kit")]
#[derive(Debug)]
#[non_exhaustive]
pub struct CrashPoint<'a> {
    /// The workflow.
    pub id: crate::JobId,
    /// The names of the steps whose ends the commit records. One that starts a wait or ends a run has none.
    pub steps: Vec<&'a str>,
    /// Whether the commit has been made.
    pub is_committed: bool,
}

pub(super) fn watcher(hook: Arc<dyn Hook>, client: Client) -> Watcher {
    Arc::new(move |attempt, ending| match (Context::new(attempt, &client), ending) {
        (context, None) => hook.before(&context),
        (context, Some((outcome, run_time))) => hook.after(&context, outcome, run_time),
    })
}
