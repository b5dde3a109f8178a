//! The loops of the two kinds of worker: a thread, and a tokio task.

use std::sync::Arc;

use super::core::Core;
use super::handler::{Crew, Runner};
use super::pool::Worker;
use super::run::Run;
use super::shield::shielded;
use super::task::Task;

pub(super) fn hire(core: &Arc<Core>, crew: Crew, worker: Worker<Task>) {
    let owned = core.clone();
    let hired = match crew {
        Crew::Threads => core.threads.spawn("worker", move || work_on_thread(&owned, worker)),
        Crew::Tasks => core.runtime.spawn(work_on_runtime(owned, worker)),
    };
    // If no worker can be started, the jobs stay queued for the others, and the patrol thread tries again later.
    match hired {
        Ok(()) => core.hiring.succeeded(),
        Err(error) => core.hiring.failed(&error),
    }
}

fn work_on_thread(core: &Arc<Core>, mut worker: Worker<Task>) {
    while let Some(task) = worker.next(&|colleague| hire(core, Crew::Threads, colleague)) {
        run_blocking(core, task);
    }
}

fn run_blocking(core: &Arc<Core>, task: Task) {
    let Some(mut run) = Run::new(core, task).prepare() else { return };
    match &core.handlers[run.task.lease.handler].runner {
        Runner::Blocking(handler) => {
            let (payload, attempt) = run.start();
            run.judge(shielded(|| handler(payload, attempt)));
        }
        Runner::Transactional(handler) => run.transact(handler),
        Runner::Async(_) => unreachable!("async handlers have a crew of their own"),
    }
}

/// Runs a job of either crew to its end.
#[cfg(feature = "test-kit")]
pub(super) fn run_here(core: &Arc<Core>, task: Task) -> crate::Result<()> {
    if core.handlers[task.lease.handler].crew() == Crew::Threads {
        run_blocking(core, task);
        return Ok(());
    }
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(crate::Error::thread)?;
        Run::new(core, task).prepare().iter_mut().for_each(|run| runtime.block_on(run.await_handler()));
        Ok(())
    };
    // A thread that is inside a runtime cannot block on another.
    match tokio::runtime::Handle::try_current() {
        Ok(_) => std::thread::scope(|scope| scope.spawn(run).join().expect("the handler is shielded")),
        Err(_) => run(),
    }
}

async fn work_on_runtime(core: Arc<Core>, mut worker: Worker<Task>) {
    let hire_colleague = |colleague| hire(&core, Crew::Tasks, colleague);
    while let Some(task) = worker.next(&hire_colleague) {
        let prepared = match Run::new(&core, task) {
            run if run.needs_database() => tokio::task::spawn_blocking(|| run.prepare()).await.ok().flatten(),
            run => run.prepare(),
        };
        let Some(mut run) = prepared else { continue };
        run.await_handler().await;
        match run.feed().memory {
            // Dropping a replicated timer's run writes to the database, which must not block a tokio worker.
            Some(_) => drop(tokio::task::spawn_blocking(|| drop(run)).await),
            None => drop(run),
        }
        // Handlers that never wait would otherwise keep the runtime's thread to themselves.
        tokio::task::coop::consume_budget().await;
    }
}
