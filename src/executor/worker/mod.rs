//! The loops of the two kinds of worker: a thread, and a tokio task.

pub(super) mod batch;
pub(super) mod inline_claim;
pub(super) mod outcome;
pub(crate) mod program;
pub(super) mod run;
mod workflow;

use std::sync::Arc;

use crate::executor::policy::PoolKind;
use crate::executor::signal::catch_panic;
use crate::executor::state::{ExecutorState, QueuedJob, Runner, Worker};
use crate::executor::worker::run::Run;

pub(crate) fn spawn(state: &Arc<ExecutorState>, pool: PoolKind, worker: Worker<QueuedJob>) {
    let owned = state.clone();
    let spawned = match pool {
        PoolKind::Threads => state.threads.spawn("worker", move || work_on_thread(&owned, worker)),
        PoolKind::Tasks => state.runtime.spawn(work_on_runtime(owned, worker)),
    };
    // If no worker can be started, the jobs stay queued for the other workers, and the monitor gives them back if
    // none takes them.
    match spawned {
        Ok(()) => state.spawning.succeeded(),
        Err(error) => state.spawning.failed(&error),
    }
}

fn work_on_thread(state: &Arc<ExecutorState>, mut worker: Worker<QueuedJob>) {
    while let Some(job) = worker.next(&|another| spawn(state, PoolKind::Threads, another)) {
        run_blocking(state, job);
    }
}

fn run_blocking(state: &Arc<ExecutorState>, job: QueuedJob) {
    let Some(mut run) = Run::new(state, job).prepare() else { return };
    match &state.handlers[run.job.lease.handler].runner {
        Runner::Blocking(handler) => {
            let (payload, attempt) = run.start();
            run.end_with(catch_panic(|| handler(payload, attempt)));
        }
        Runner::Transactional(handler) => run.transact(handler),
        Runner::Async(_) | Runner::Workflow(_) => unreachable!("async handlers have a pool of their own"),
    }
}

/// Runs a job of either pool to its end.
#[cfg(feature = "test-kit")]
pub(crate) fn run_here(state: &Arc<ExecutorState>, job: QueuedJob) -> crate::Result<()> {
    if state.handlers[job.lease.handler].pool() == PoolKind::Threads {
        run_blocking(state, job);
        return Ok(());
    }
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(crate::Error::thread)?;
        Run::new(state, job).prepare().iter_mut().for_each(|run| runtime.block_on(run.await_handler()));
        Ok(())
    };
    // A thread that is inside a runtime cannot block on another.
    match tokio::runtime::Handle::try_current() {
        Ok(_) => std::thread::scope(|scope| scope.spawn(run).join().expect("a handler's panic is caught")),
        Err(_) => run(),
    }
}

async fn work_on_runtime(state: Arc<ExecutorState>, mut worker: Worker<QueuedJob>) {
    let spawn_another = |another| spawn(&state, PoolKind::Tasks, another);
    while let Some(job) = worker.next(&spawn_another) {
        let prepared = match Run::new(&state, job) {
            run if run.needs_database() => tokio::task::spawn_blocking(|| run.prepare()).await.ok().flatten(),
            run => run.prepare(),
        };
        let Some(mut run) = prepared else { continue };
        run.await_handler().await;
        match run.source().memory {
            // Dropping a replicated timer's run writes to the database, which must not block a tokio worker.
            Some(_) => drop(tokio::task::spawn_blocking(|| drop(run)).await),
            None => drop(run),
        }
        // Handlers that never wait would otherwise keep the runtime's thread to themselves.
        tokio::task::coop::consume_budget().await;
    }
}
