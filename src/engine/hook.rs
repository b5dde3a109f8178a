//! The application's code around each job.

use std::sync::Arc;
use std::time::Duration;

use super::{Client, Context};
use crate::executor::{Outcome, Watcher};
use crate::job::{JobType, Metadata};

/// Watches every job of an engine, for tracing, auditing or alerts. [`EngineBuilder::hook`](crate::EngineBuilder::hook) adds one.
///
/// `before` and `after` run on the handler's thread or task, so they should be quick and, for async handlers, must
/// not block. A panic in them is logged, and changes nothing for the job.
#[expect(unused_variables)]
pub trait Hook: Send + Sync + 'static {
    /// Adds to the metadata of a job that this engine's client is about to enqueue, on the caller's thread.
    fn enqueueing(&self, job_type: &JobType, metadata: &mut Metadata) {}

    /// The handler is about to start.
    fn before(&self, context: &Context) {}

    /// The run has ended. A transactional handler has committed by now; other outcomes are saved next.
    ///
    /// It comes without `before` for a job that is given up unstarted, because it kept crashing.
    fn after(&self, context: &Context, outcome: &Outcome, run_time: Duration) {}
}

pub(super) fn watcher(hook: Arc<dyn Hook>, client: Client) -> Watcher {
    Arc::new(move |attempt, ending| match (Context::new(attempt, &client), ending) {
        (context, None) => hook.before(&context),
        (context, Some((outcome, run_time))) => hook.after(&context, outcome, run_time),
    })
}
