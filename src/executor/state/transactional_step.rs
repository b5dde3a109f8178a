//! A workflow's transactional step, as the executor sees it.

use crate::config::Timeout;
use crate::executor::state::WorkflowRun;
use crate::job::{JobError, JobResult};
use crate::model::{Checkpoint, RunOutcome};
use crate::store::Transaction;

/// One attempt of a step that runs in the transaction which writes its checkpoint.
pub(crate) trait TransactionalStep: Send {
    fn run(&self) -> &WorkflowRun;

    fn timeout(&self) -> Timeout;

    /// Runs the step's code, and returns its checkpoint unless it must not commit.
    fn call(&mut self, transaction: &mut Transaction<'_>) -> JobResult<Option<Checkpoint>>;

    /// Forgets a call whose writes have been rolled back, so that it can be called again.
    fn reset(&mut self);

    fn end(self: Box<Self>, ending: StepEnding);
}

/// What has become of a [`TransactionalStep`].
pub(crate) enum StepEnding {
    Committed,
    /// It has not started, or has said that it must not commit.
    Withheld,
    Failed(JobError),
    /// The workflow must give up its lock with this outcome.
    Leave(RunOutcome),
}
