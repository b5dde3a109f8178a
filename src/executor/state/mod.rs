//! What an executor's threads share.

pub(super) mod attempt;
pub(super) mod executor;
pub(super) mod gathering;
pub(super) mod handler;
pub(super) mod health;
pub(super) mod lease;
pub(super) mod observers;
pub(super) mod outbox;
pub(super) mod own_commit;
pub(super) mod pool;
pub(super) mod sharing_queue;
pub(super) mod source;
pub(super) mod transactional_step;

pub(super) use self::attempt::{Attempt, OwnTransaction, StopReason, StopSignal};
pub(super) use self::executor::{ASYNC_SOURCE, Counters, ExecutorSpec, ExecutorState, QueuedJob};
pub(super) use self::gathering::Gathering;
pub(super) use self::handler::{
    AsyncBatchFn, BatchResult, BlockingBatchFn, Inputs, Registered, Returned, Runner, TransactionalFn,
    WorkflowRun,
};
pub(super) use self::health::{Health, Progress, RunningJob, ServiceHealth};
pub(super) use self::lease::{Lease, LeaseFlags, LeaseGuard, Leases, TimerLease};
pub(super) use self::observers::{Observers, Outcome, Watcher};
pub(super) use self::outbox::{Outbox, Report};
pub(super) use self::own_commit::{OwnCommit, OwnWrite};
pub(super) use self::pool::{BlockingStep, Pool, Sizes, Worker};
pub(super) use self::sharing_queue::SharingQueue;
pub(super) use self::source::JobSource;
pub(super) use self::transactional_step::{StepEnding, TransactionalStep};
