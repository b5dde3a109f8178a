//! Runs a workflow's transactional steps on the job pool, alone or in company with those of other workflows.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use crate::executor::state::{ExecutorState, StepEnding, TransactionalStep, WorkflowRun};
use crate::executor::worker::sharing::{self, Company};
use crate::job::JobError;
use crate::model::{Checkpoint, Write};
use crate::store::{Committed, NotCommitted, Transaction};

type Step = Box<dyn TransactionalStep>;
type SharedSteps = Company<Step, Arc<Checkpoint>>;
/// `None` if the workflow had to stop before there was a connection. [`NotCommitted::Work`] has no error if the step was
/// withheld, or if another step is at fault.
type Ended = Option<Result<Committed<Arc<Checkpoint>>, NotCommitted<Option<JobError>>>>;

impl WorkflowRun {
    /// Queues an attempt of one of this workflow's steps.
    pub fn transact(&self, step: Step) {
        let (state, lease) = (self.state.clone(), self.lease());
        // A workflow that has crashed may be the cause, and must not take others with it.
        let may_share = lease.crashes == 0 && !state.handlers[lease.handler].at_most_once;
        if !(may_share && sharing::is_allowed(&state, lease)) {
            return self.on_pool(|| call(step, false));
        }
        state.sharing_steps.push(step);
        // Shutdown may have emptied the queue just before this push.
        if state.stopping.is_open() {
            return state.release_unstarted();
        }
        self.on_pool(move || state.sharing_steps.take_turn(|step| call(step, true)));
    }
}

fn call(mut first: Step, takes_company: bool) {
    let (run, company) = (first.run().clone(), RefCell::new(SharedSteps::new()));
    let ended = transact(&run, &mut first, takes_company.then_some(&company));
    let company = company.into_inner();
    if company.is_empty() {
        return first.end(ending(&run, ended));
    }
    let call_alone = |mut step: Step| {
        step.reset();
        step.run().clone().on_pool(|| call(step, false));
    };
    for step in [first].into_iter().chain(company.done.into_iter().map(|(step, _)| step)) {
        match &ended {
            Some(Ok(_)) => step.end(StepEnding::Committed),
            Some(Err(NotCommitted::Commit { cut_off: true, .. })) => {
                let outcome = step.run().crashed();
                step.end(StepEnding::Leave(outcome));
            }
            _ => call_alone(step),
        }
    }
    company.failed.into_iter().for_each(call_alone);
}

fn transact(run: &WorkflowRun, first: &mut Step, company: Option<&RefCell<SharedSteps>>) -> Ended {
    let (state, timeout) = (&run.state, first.timeout());
    let ended = state.persist(
        || run.may_go_on(),
        || {
            let work = |transaction: &mut Transaction<'_>| {
                let began = Instant::now();
                let checkpoint = first.call(transaction).map_err(Some)?.ok_or(None)?;
                let may_commit = company.is_none_or(|company| {
                    let next = |joined: &[_]| next_to_join(state, &**first, joined);
                    let call = |step: &mut Step, it: &mut Transaction<'_>| Some(step.call(it).ok()??.into());
                    company.borrow_mut().gather(state, began, transaction, next, call)
                });
                may_commit.then(|| Arc::new(checkpoint)).ok_or(None)
            };
            let finish = |checkpoint: &Arc<Checkpoint>| {
                let write = |run: &WorkflowRun, it: &Arc<Checkpoint>| {
                    (run.lease().token, Write::Checkpoint(it.clone()))
                };
                let mut writes = vec![write(run, checkpoint)];
                if let Some(company) = company {
                    writes.extend(company.borrow().done.iter().map(|(step, it)| write(step.run(), it)));
                }
                writes
            };
            state.store.transaction(timeout, &|| !run.may_go_on(), work, finish)
        },
    );
    ended.flatten().inspect(|result| result.iter().for_each(|it| state.wakeups.follow_up(it.wake_hints)))
}

/// A transaction takes one step of a workflow at most, because each write is decided on the job's row as it was before.
/// The timeouts must agree, because the first step's sets how long the server lets the transaction idle.
fn next_to_join(
    state: &ExecutorState,
    first: &dyn TransactionalStep,
    joined: &[(Step, Arc<Checkpoint>)],
) -> Option<Step> {
    let workflow_of = |step: &dyn TransactionalStep| step.run().lease().token.id;
    let fits = |next: &Step| {
        let mut members = joined.iter().map(|(step, _)| &**step).chain([first]);
        next.timeout() == first.timeout()
            && members.all(|member| workflow_of(member) != workflow_of(&**next))
            && sharing::is_allowed(state, next.run().lease())
    };
    state.sharing_steps.take_if(fits).ok()?
}

/// The ending of a step that was alone in its transaction.
fn ending(run: &WorkflowRun, ended: Ended) -> StepEnding {
    match ended {
        Some(Ok(_)) => StepEnding::Committed,
        None | Some(Err(NotCommitted::Work { error: None, .. })) => StepEnding::Withheld,
        Some(Err(NotCommitted::LockLost(_) | NotCommitted::RowHeld(_) | NotCommitted::Conflict(_))) => {
            StepEnding::Leave(run.lease().release())
        }
        // The commit may have gone through, which only a replay can tell.
        Some(Err(NotCommitted::Work { cut_off: true, .. } | NotCommitted::Commit { cut_off: true, .. })) => {
            StepEnding::Leave(run.crashed())
        }
        Some(Err(NotCommitted::Work { error: Some(error), .. })) => StepEnding::Failed(error),
        Some(Err(NotCommitted::Commit { error, .. })) => {
            StepEnding::Failed(format!("the commit failed: {error}").into())
        }
    }
}
