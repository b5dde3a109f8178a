//! The loops of the two kinds of worker: a thread, and a tokio task.

mod calls;
pub(super) mod dispatch;
pub(super) mod inline_claim;
pub(super) mod outcome;
pub(crate) mod program;
pub(super) mod run;
mod shared_jobs;
mod sharing;
mod transactional_step;
mod workflow;

use std::sync::Arc;
use std::time::Instant;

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

/// The worker's place of a batch. No job of the batch stands for it, because any may end while the others still run.
struct BatchPlace<'a>(&'a ExecutorState, PoolKind, Instant);

impl<'a> BatchPlace<'a> {
    fn of(state: &'a ExecutorState, job: &QueuedJob) -> Option<Self> {
        (!job.has_place).then(|| Self(state, state.handlers[job.lease.handler].pool(), Instant::now()))
    }
}

impl Drop for BatchPlace<'_> {
    fn drop(&mut self) {
        let Self(state, pool, began) = *self;
        state.capacity.free_place(pool);
        state.capacity.observe(pool, 1, began.elapsed());
    }
}

fn run_blocking(state: &Arc<ExecutorState>, job: QueuedJob) {
    let _place = BatchPlace::of(state, &job);
    match &state.handlers[job.lease.handler].runner {
        Runner::Blocking(handler) => {
            let Some(mut run) = Run::new(state, job).prepare() else { return };
            let (payload, attempt) = run.start();
            run.end_with(run.job.lease.span.get().in_scope(|| catch_panic(|| handler(payload, attempt))));
        }
        Runner::BlockingBatch(handler) => calls::call_blocking(prepare(runs_of(state, job)), handler),
        Runner::Transactional(_) if shared_jobs::may_share(state, &job) => {
            state.sharing_jobs.push(job);
            state.sharing_jobs.take_turn(|job| {
                Run::new(state, job).prepare().into_iter().for_each(calls::call_with_company)
            });
        }
        Runner::Transactional(handler) => calls::call_in_transaction(prepare(runs_of(state, job)), handler),
        _ => unreachable!("async handlers have a pool of their own"),
    }
}

fn runs_of(state: &Arc<ExecutorState>, job: QueuedJob) -> Vec<Run> {
    job.into_batch().map(|job| Run::new(state, job)).collect()
}

fn prepare(runs: Vec<Run>) -> Vec<Run> {
    runs.into_iter().filter_map(Run::prepare).collect()
}

/// Runs a job of either pool to its end.
#[cfg(feature = "test-kit")]
pub(crate) fn run_here(state: &Arc<ExecutorState>, job: QueuedJob) -> crate::Result<()> {
    use tokio::runtime::{Builder, Handle, RuntimeFlavor};

    if state.handlers[job.lease.handler].pool() == PoolKind::Threads {
        run_blocking(state, job);
        return Ok(());
    }
    let _place = BatchPlace::of(state, &job);
    let work = async {
        match &state.handlers[job.lease.handler].runner {
            Runner::AsyncBatch(handler) => calls::call_async(prepare(runs_of(state, job)), handler).await,
            _ => {
                if let Some(mut run) = Run::new(state, job).prepare() {
                    run.await_handler().await;
                }
            }
        }
    };
    // The application's connections belong to its runtime, so the job runs there if that goes on while this thread waits.
    let current = Handle::try_current().ok();
    let application = current.clone().filter(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
    let run = || {
        match application {
            Some(runtime) => runtime.block_on(work),
            None => Builder::new_current_thread().enable_all().build()?.block_on(work),
        }
        Ok(())
    };
    // A thread that is inside a runtime cannot block on one.
    let ran = match current {
        Some(_) => std::thread::scope(|scope| scope.spawn(run).join().expect("a handler's panic is caught")),
        None => run(),
    };
    ran.map_err(crate::Error::thread)
}

async fn work_on_runtime(state: Arc<ExecutorState>, mut worker: Worker<QueuedJob>) {
    let spawn_another = |another| spawn(&state, PoolKind::Tasks, another);
    while let Some(job) = worker.next(&spawn_another) {
        match &state.handlers[job.lease.handler].runner {
            Runner::AsyncBatch(handler) => {
                let (_place, runs) = (BatchPlace::of(&state, &job), runs_of(&state, job));
                calls::call_async(
                    tokio::task::spawn_blocking(|| prepare(runs)).await.unwrap_or_default(),
                    handler,
                )
                .await;
            }
            _ => run_async(Run::new(&state, job)).await,
        }
        // Handlers that never wait would otherwise keep the runtime's thread to themselves.
        tokio::task::coop::consume_budget().await;
    }
}

async fn run_async(run: Run) {
    let prepared = match run.needs_database() {
        true => tokio::task::spawn_blocking(|| run.prepare()).await.ok().flatten(),
        false => run.prepare(),
    };
    let Some(mut run) = prepared else { return };
    run.await_handler().await;
    match run.source().memory {
        // Dropping a replicated timer's run writes to the database, which must not block a tokio worker.
        Some(_) => drop(tokio::task::spawn_blocking(|| drop(run)).await),
        None => drop(run),
    }
}
