//! The engine inside an application: its transactions, its pool and its tokio runtime.

use std::sync::Arc;
use std::time::Duration;

use diesel::Connection;
use diesel::r2d2::{ConnectionManager, Pool};
use fusee::{Engine, Error, Handler, NewJob, RetryPolicy};

use crate::support::connection::{AnyConnection, with_connection_type};
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        one_bad_job_refuses_the_whole_call,
        concurrent_enqueues_each_get_their_own_job,
        no_wake_up_is_lost,
        the_applications_pool_comes_back_as_it_was,
        thousands_of_async_handlers_wait_on_one_thread,
        async_jobs_outlive_the_runtime_that_the_engine_was_opened_in,
        a_dropped_engine_leaves_no_thread_or_connection,
    ],
    sqlite: [a_write_that_would_wait_for_its_own_transaction_is_refused, two_handlers_for_one_type_are_refused],
    postgres: [another_process_is_woken, a_stricter_default_isolation_changes_nothing],
    servers: [a_handler_for_another_database_is_refused],
}

fn one_bad_job_refuses_the_whole_call(db: &Db) {
    let bad_jobs = [
        (NewJob::from_json("t", "{oops"), "not JSON"),
        (NewJob::from_json("t", "[".repeat(129) + &"]".repeat(129)), "128 levels"),
        (NewJob::from_json("t".repeat(201), "1"), "201 bytes"),
        (NewJob::from_json("", "1"), "empty"),
        (blocking(0, &[]).queue("é".repeat(101)), "queue name"),
        (blocking(0, &[]).after(Duration::MAX), "1000 years"),
    ];
    for (job, cause) in bad_jobs {
        let error = db.client().enqueue_many([blocking(0, &[]), job]).unwrap_err();
        assert!(matches!(error, Error::Invalid(_)));
        assert_mentions(error, &[cause]);
    }
    assert_eq!(db.counts().total(), 0);
}

fn concurrent_enqueues_each_get_their_own_job(db: &Db) {
    let enqueue = |n| {
        let client = db.client().clone();
        async move { (n, client.enqueue_async(NewJob::from_json("t", format!("{n}"))).await.unwrap()) }
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let jobs = runtime
        .block_on(async { (0..200).map(enqueue).collect::<tokio::task::JoinSet<_>>().join_all().await });
    assert!(jobs.iter().all(|(n, id)| db.job(*id).payload == n.to_string()));
    assert_eq!(db.counts().ready, 200);
}

/// Each job is enqueued just as the engine goes idle after the last, and nothing polls.
fn no_wake_up_is_lost(db: &Db) {
    let (done, finished) = crossbeam_channel::unbounded();
    let settings = db.settings(&[
        NO_POLLING[0],
        NO_POLLING[1],
        (CORE, "0"),
        (MAX, "2"),
        ("asyncJobExecutor.keepAliveTime", "1"),
    ]);
    let engine = Engine::builder(&settings)
        .handler(Handler::blocking(move |Blank, _| Ok(done.send(())?)))
        .open()
        .unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..400 {
        let jobs = random.usize(1..4);
        for _ in 0..jobs {
            let job = NewJob::new(&Blank).priority(random.i32(0..2));
            engine
                .client()
                .enqueue(if random.bool() {
                    job.after(Duration::from_micros(random.u64(..2000)))
                } else {
                    job
                })
                .unwrap();
        }
        (0..jobs).for_each(|_| {
            finished.recv_timeout(Duration::from_secs(60)).unwrap_or_else(|_| panic!("round {round}"))
        });
    }
}

fn the_applications_pool_comes_back_as_it_was(db: &Db) {
    let state_of = match db.flavor {
        Flavor::Sqlite => "SELECT timeout AS n FROM pragma_busy_timeout",
        Flavor::Postgres => {
            "SELECT (SELECT count(*) FROM pg_settings WHERE source = 'session') + (SELECT count(*) FROM pg_listening_channels()) AS n"
        }
        _ => "SELECT CAST(@@wait_timeout + @@innodb_lock_wait_timeout + @@autocommit AS SIGNED) AS n",
    };
    with_connection_type!(db.url, C => {
        let pool = Pool::builder().max_size(8).build(ConnectionManager::<C>::new(&db.url)).unwrap();
        let states = || (0..8).map(|_| pool.get().unwrap()).collect::<Vec<_>>().iter_mut().map(|it| it.numbers(state_of)).collect::<Vec<_>>();
        let before = states();
        let jobs = many(transactional, 0..20, &[Step::Gate, fail(1)]);
        pool.get().unwrap().transaction(|connection| db.client().within(connection).enqueue_many(jobs)).unwrap();
        let engine = db.builder("a", &[(URL, "sqlite://unused/unused.db"), (RETRY, "R2/PT0S")]).pool(pool.clone()).open().unwrap();
        db.journal.await_starts(1);
        pool.get().expect("handlers leave the application a connection");
        db.journal.open_gate();
        db.await_jobs_left(0);
        engine.shutdown();
        assert_eq!((states(), db.effects()), (before, (0..20).collect()));
    })
}

fn thousands_of_async_handlers_wait_on_one_thread(db: &Db) {
    const JOBS: usize = 3000;
    let (together, thread) = (Arc::new(tokio::sync::Barrier::new(JOBS + 1)), std::thread::current().id());
    let barrier = together.clone();
    let handler = Handler::asynchronous(move |Blank, _| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            if std::thread::current().id() == thread { Ok(()) } else { Err("on another runtime".into()) }
        }
    });
    let settings =
        db.settings(&[("fusee.maxAsyncHandlers", "3000"), (BATCH, "200"), (SHUTDOWN_WAIT, "PT60S")]);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let engine = Engine::builder(&settings).handler(handler).open_async().await.unwrap();
        engine.client().enqueue_many_async((0..JOBS).map(|_| Blank)).await.unwrap();
        tokio::time::timeout(Duration::from_secs(60), together.wait()).await.unwrap();
        assert_eq!(engine.stats().threads, 10);
        assert!(engine.shutdown_async().await.is_clean());
    });
    assert_eq!(db.counts().total(), 0);
}

fn async_jobs_outlive_the_runtime_that_the_engine_was_opened_in(db: &Db) {
    db.enqueue_many(
        many(asynchronous, 0..3, &[Step::Gate]).into_iter().map(|job| job.retry(RetryPolicy::never())),
    );
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _engine = runtime.block_on(db.builder("a", &[]).open_async()).unwrap();
    db.journal.await_starts(3);
    drop(runtime);
    db.journal.await_starts(6);
    db.journal.open_gate();
    db.await_jobs_left(0);
}

fn a_dropped_engine_leaves_no_thread_or_connection(db: &Db) {
    db.enqueue_many((0..90).map(|n| EACH_KIND[n as usize % 3](n, &[Step::Sleep(5), Step::Child(1000 + n)])));
    let mut instance = Process::instance(db, "a", &[]);
    db.await_jobs_left(0);
    assert_eq!(instance.drop_engine(), 0);
    wait_until("the threads to end", || instance.status("Threads") == 1);
}

fn a_write_that_would_wait_for_its_own_transaction_is_refused(db: &Db) {
    let id = db.enqueue(transactional(0, &[Step::DetachedChild(1)]));
    let _engine = db.engine(&[(RETRY, "R1/PT0S")]);
    assert_mentions(&db.await_dead(id).failures[0].message, &["Client::within"]);
}

fn two_handlers_for_one_type_are_refused(db: &Db) {
    assert_mentions(
        db.builder("a", &[("fusee.handler.blank.command", "true")]).open().err().unwrap(),
        &["blank", "two handlers"],
    );
}

fn another_process_is_woken(db: &Db) {
    let _instance = Process::instance(db, "a", &NO_POLLING);
    db.await_instances(1);
    for n in 0..20 {
        db.enqueue(if n % 2 == 0 {
            blocking(n, &[])
        } else {
            blocking(n, &[]).after(Duration::from_millis(5))
        });
        db.journal.await_starts(n as usize + 1);
    }
}

fn a_stricter_default_isolation_changes_nothing(db: &Db) {
    let url = format!("{}?options=-c%20default_transaction_isolation%3Dserializable", db.url);
    db.enqueue_many(many(blocking, 0..1000, &[]));
    let engines = ["a", "b", "c"].map(|name| db.builder(name, &[(URL, &url)]).open().unwrap());
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..1000);
    let errors: Vec<_> = engines.iter().filter_map(|engine| engine.health().last_error).collect();
    assert!(errors.is_empty(), "{errors:?}");
}

fn a_handler_for_another_database_is_refused(db: &Db) {
    let handler = Handler::transactional(|Blank, _: &mut diesel::SqliteConnection, _| Ok(()));
    assert_mentions(
        Engine::builder(&db.settings(&[])).handler(handler).open().err().unwrap(),
        &["blank", "SQLite"],
    );
}
