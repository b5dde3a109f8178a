//! A handler as the executor sees it: untyped, and with its options settled.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::config::{DatabaseKind, Timeout};
use crate::executor::policy::PoolKind;
use crate::executor::state::{Attempt, ExecutorState};
use crate::job::{JobResult, JobType, RetryPolicy};
use crate::model::RunOutcome;
use crate::store::Transaction;

pub(crate) struct Registered {
    pub job_type: JobType,
    pub runner: Runner,
    /// The database whose connection type it takes, if it takes one.
    pub database: Option<DatabaseKind>,
    pub retry: RetryPolicy,
    pub timeout: Timeout,
    pub at_most_once: bool,
}

/// What a handler returns: its value as JSON, if anyone may want that.
pub(crate) type Returned = JobResult<Option<Arc<str>>>;

type BlockingFn = dyn Fn(String, Attempt) -> Returned + Send + Sync;
pub(crate) type TransactionalFn = dyn Fn(String, &mut Transaction<'_>, Attempt) -> Returned + Send + Sync;
type AsyncFn = dyn Fn(String, Attempt) -> BoxFuture<'static, Returned> + Send + Sync;
type WorkflowFn = dyn Fn(String, WorkflowRun) -> BoxFuture<'static, RunOutcome> + Send + Sync;

/// Each takes the payload as JSON text.
pub(crate) enum Runner {
    Blocking(Box<BlockingFn>),
    Transactional(Box<TransactionalFn>),
    Async(Box<AsyncFn>),
    /// It looks after its steps' timeouts and its own cancellation, and so chooses its outcome itself.
    Workflow(Box<WorkflowFn>),
}

/// A workflow under one lock. `worker/workflow.rs` has what it can do.
#[derive(Clone)]
pub(crate) struct WorkflowRun {
    pub(in crate::executor) state: Arc<ExecutorState>,
    /// The count of crashes that was recorded as it started, if one was.
    pub(in crate::executor) recorded_crashes: Option<u32>,
    pub attempt: Attempt,
}

impl Registered {
    pub fn pool(&self) -> PoolKind {
        match self.runner {
            Runner::Blocking(_) | Runner::Transactional(_) => PoolKind::Threads,
            Runner::Async(_) | Runner::Workflow(_) => PoolKind::Tasks,
        }
    }
}
