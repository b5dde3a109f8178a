//! A handler as the executor sees it: untyped, and with its options settled.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::config::{DatabaseKind, Timeout};
use crate::executor::policy::PoolKind;
use crate::executor::state::{Attempt, ExecutorState};
use crate::job::{JobError, JobResult, JobType, RetryPolicy};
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
    /// Whether several of its jobs may run in one transaction.
    pub shares_commits: bool,
    /// Whether workers fetch its jobs over HTTP. Its runner then gets only the firings of timers.
    pub is_external: bool,
    /// Set for a batch handler.
    pub batching: Option<Batching>,
}

/// How a batch handler's jobs are gathered.
#[derive(Clone, Copy)]
pub(crate) struct Batching {
    pub most: usize,
    /// How long the first job of a batch waits for more.
    pub wait: Duration,
}

/// What one call of a handler has made of its jobs.
pub(crate) struct BatchResult {
    /// For each job, the outcome that it was given by itself.
    pub own: Vec<Option<Returned>>,
    /// The outcome of the others.
    pub rest: JobResult,
}

/// Each job's payload, with its attempt.
pub(crate) type Inputs = Vec<(String, Attempt)>;

/// What a handler returns: its value as JSON, if anyone may want that.
pub(crate) type Returned = JobResult<Option<Arc<str>>>;

type BlockingFn = dyn Fn(String, Attempt) -> Returned + Send + Sync;
pub(crate) type TransactionalFn = dyn Fn(Inputs, &mut Transaction<'_>) -> BatchResult + Send + Sync;
type AsyncFn = dyn Fn(String, Attempt) -> BoxFuture<'static, Returned> + Send + Sync;
pub(crate) type BlockingBatchFn = dyn Fn(Inputs) -> BatchResult + Send + Sync;
pub(crate) type AsyncBatchFn = dyn Fn(Inputs) -> BoxFuture<'static, BatchResult> + Send + Sync;
type WorkflowFn = dyn Fn(String, WorkflowRun) -> BoxFuture<'static, RunOutcome> + Send + Sync;

/// Each takes the payload as JSON text.
pub(crate) enum Runner {
    Blocking(Box<BlockingFn>),
    BlockingBatch(Box<BlockingBatchFn>),
    /// Unless it is a batch handler, it is given one job at a time.
    Transactional(Box<TransactionalFn>),
    Async(Box<AsyncFn>),
    AsyncBatch(Box<AsyncBatchFn>),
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

impl BatchResult {
    /// The result of a call that has failed as a whole.
    pub fn failed(jobs: usize, error: JobError) -> Self {
        Self { own: vec![None; jobs], rest: Err(error) }
    }

    pub fn has_failure(&self) -> bool {
        self.rest.is_err() || self.own.iter().flatten().any(Result::is_err)
    }
}

impl Registered {
    /// The most jobs that one call takes.
    pub fn batch_size(&self) -> usize {
        self.batching.map_or(1, |batching| batching.most)
    }

    pub fn pool(&self) -> PoolKind {
        match self.runner {
            Runner::Blocking(_) | Runner::BlockingBatch(_) | Runner::Transactional(_) => PoolKind::Threads,
            Runner::Async(_) | Runner::AsyncBatch(_) | Runner::Workflow(_) => PoolKind::Tasks,
        }
    }
}
