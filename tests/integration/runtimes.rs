//! The client and the engine on each kind of tokio runtime.

use std::sync::Arc;
use std::time::Duration;

use fusee::{Client, Engine, Error, Handler, JobState, RetryPolicy};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_blocking, spawn_local};

use crate::support::script::Blank;
use crate::support::*;

crate::tests! {
    sqlite: [
        async_handlers_finish_and_time_out_on_any_runtime,
        blocking_until_idle_works_on_any_runtime,
        async_calls_leave_any_runtime_free_while_they_wait,
        an_engine_can_be_dropped_on_any_runtime,
        a_drop_in_a_task_waits_for_the_handlers,
        blocking_the_thread_of_a_running_handler_does_not_hang,
    ],
}

/// None of them has a time driver or an I/O driver.
fn runtimes() -> [Runtime; 3] {
    let multi_thread = |workers| Builder::new_multi_thread().worker_threads(workers).build();
    [Builder::new_current_thread().build(), multi_thread(1), multi_thread(2)].map(Result::unwrap)
}

/// Runs the test on each runtime: directly, in a `LocalSet`, and in a task of a `LocalSet`.
fn on_every_runtime(db: &Db, test: impl AsyncFn(&Db) + Copy + 'static) {
    for runtime in runtimes() {
        runtime.block_on(test(db));
        LocalSet::new().block_on(&runtime, test(db));
        let db = db.on_own_server();
        LocalSet::new()
            .block_on(&runtime, async { spawn_local(async move { test(&db).await }).await.unwrap() });
    }
}

/// An engine whose async handler gives a permit to `started`, and then takes one from `gate`.
struct Gated {
    engine: Engine,
    started: Arc<Semaphore>,
    gate: Arc<Semaphore>,
}

impl Gated {
    fn open(db: &Db, timeout: Option<Duration>) -> Self {
        let [started, gate] = [0; 2].map(Semaphore::new).map(Arc::new);
        let semaphores = (started.clone(), gate.clone());
        let handler = Handler::asynchronous(move |Blank, _| {
            let (started, gate) = semaphores.clone();
            async move {
                started.add_permits(1);
                gate.acquire().await?.forget();
                Ok(())
            }
        });
        db.client();
        let settings = db.settings(&[(SHUTDOWN_WAIT, "PT1H")]);
        let handler = handler.timeout(timeout).retry(RetryPolicy::never());
        Self { engine: Engine::builder(&settings).handler(handler).open().unwrap(), started, gate }
    }

    async fn start_job(&self) -> fusee::JobId {
        let id = self.engine.client().enqueue_async(Blank).await.unwrap();
        self.started.acquire().await.unwrap().forget();
        id
    }
}

fn async_handlers_finish_and_time_out_on_any_runtime(db: &Db) {
    on_every_runtime(db, async |db| {
        let gated = Gated::open(db, Some(Duration::from_millis(20)));
        let stuck = gated.start_job().await;
        assert!(gated.engine.shutdown_async().await.is_clean());
        assert_mentions(&db.job(stuck).failures[0].message, &["timed out"]);

        let gated = Gated::open(db, None);
        let finishing = gated.start_job().await;
        gated.gate.add_permits(1);
        assert!(gated.engine.shutdown_async().await.is_clean());
        assert!(db.client().jobs().get(finishing).unwrap().is_none());
    });
}

fn blocking_until_idle_works_on_any_runtime(db: &Db) {
    on_every_runtime(db, async |db| {
        let Gated { engine, gate, .. } = Gated::open(db, None);
        gate.add_permits(3);
        engine.client().enqueue_many([Blank, Blank, Blank]).unwrap();
        engine.wait_until_idle().unwrap();
        assert!(engine.shutdown().is_clean());
        assert_eq!(db.counts().total(), 0);
    });
}

fn an_engine_can_be_dropped_on_any_runtime(db: &Db) {
    on_every_runtime(db, async |db| {
        let gated = Gated::open(db, None);
        gated.start_job().await;
        let client = gated.engine.client().clone();
        gated.gate.add_permits(1);
        drop(gated);
        let has_ended =
            move || client.status().is_ok_and(|it| it.jobs.total() == 0 && it.instances.is_empty());
        spawn_blocking(move || wait_until("the shutdown", has_ended)).await.unwrap();
    });
}

fn a_drop_in_a_task_waits_for_the_handlers(db: &Db) {
    let [.., runtime] = runtimes();
    let gated = runtime.block_on(async { Gated::open(db, None) });
    let task = runtime.spawn(async move {
        gated.start_job().await;
        gated.gate.add_permits(1);
        drop(gated);
    });
    runtime.block_on(task).unwrap();
    assert_eq!(db.counts().total(), 0);
}

fn blocking_the_thread_of_a_running_handler_does_not_hang(db: &Db) {
    let [current_thread, ..] = runtimes();
    current_thread.block_on(async {
        let gated = Gated::open(db, None);
        let id = gated.start_job().await;
        assert!(matches!(gated.engine.wait_until_idle(), Err(Error::Conflict(_))));
        assert!(gated.engine.shutdown().is_clean());
        assert_eq!((db.job(id).state, db.job(id).attempts), (JobState::Ready, 0));
    });
}

/// The call waits for a write lock that only another future on the same thread releases.
fn async_calls_leave_any_runtime_free_while_they_wait(db: &Db) {
    on_every_runtime(db, async |db| {
        let (client, mut writer) = (db.client(), db.connect());
        let id = client.enqueue_async(Blank).await.unwrap();
        writer.run("BEGIN IMMEDIATE");
        let release = async {
            assert_eq!(client.status_async().await.unwrap().jobs.ready, 1);
            writer.run("COMMIT");
        };
        let mut jobs = client.jobs_async();
        assert!(tokio::join!(biased; jobs.cancel(id), release).0.unwrap());

        client.tenants_async().set_weight("acme", 3).await.unwrap();
        assert_eq!(client.tenants_async().get("acme").await.unwrap().settings.weight, 3);
        let engine = db.builder("a", &[]).open_async().await.unwrap();
        let other = Client::connect_async(&db.settings(&[])).await.unwrap();
        for commits in [false, true] {
            let within = other.clone();
            let work = move |connection: &mut diesel::SqliteConnection| {
                let id = within.within(connection).enqueue(Blank)?;
                commits.then_some(id).ok_or(Error::Invalid("it is rolled back".to_owned()))
            };
            assert_eq!(other.transaction_async(work).await.is_ok(), commits);
        }
        engine.wait_until_idle_async().await.unwrap();
        assert_eq!(engine.stats().finished, 1);
        engine.shutdown_async().await;
    });
}
