//! A handler as the executor sees it: untyped, and with its options settled.

use std::pin::Pin;

use crate::config::{DatabaseKind, Timeout};
use crate::executor::policy::PoolKind;
use crate::executor::state::Attempt;
use crate::job::{JobResult, JobType, RetryPolicy};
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

pub(crate) type JobFuture = Pin<Box<dyn Future<Output = JobResult> + Send>>;
type BlockingFn = dyn Fn(String, Attempt) -> JobResult + Send + Sync;
pub(crate) type TransactionalFn = dyn Fn(String, &mut Transaction<'_>, Attempt) -> JobResult + Send + Sync;
type AsyncFn = dyn Fn(String, Attempt) -> JobFuture + Send + Sync;

/// Each takes the payload as JSON text.
pub(crate) enum Runner {
    Blocking(Box<BlockingFn>),
    Transactional(Box<TransactionalFn>),
    Async(Box<AsyncFn>),
}

impl Registered {
    pub fn pool(&self) -> PoolKind {
        match self.runner {
            Runner::Blocking(_) | Runner::Transactional(_) => PoolKind::Threads,
            Runner::Async(_) => PoolKind::Tasks,
        }
    }
}
