//! The effect of each of the executor's settings.

use std::time::{Duration, Instant};

use chrono::Utc;
use fusee::{Client, Engine, Error, JobState, Migration, Progress, Tables};

use crate::support::connection::AnyConnection;
use crate::support::journal::Mark;
use crate::support::script::*;
use crate::support::*;

const KEEP_ALIVE: &str = "asyncJobExecutor.keepAliveTime";

crate::tests! {
    all: [
        by_default_fifty_run_at_once_and_the_pool_shrinks_back_to_ten,
        an_engine_that_does_not_start_on_open_runs_nothing_until_told,
        the_pool_stays_between_its_core_and_its_maximum,
        the_keep_alive_decides_when_extra_threads_end,
        the_queue_size_bounds_the_jobs_that_wait,
        the_batch_sizes_bound_each_claim,
        the_wait_times_decide_when_unannounced_jobs_are_found,
        the_lock_times_decide_how_long_a_lock_lasts,
        async_handlers_have_a_limit_of_their_own,
        without_create_tables_the_engine_only_checks,
        the_printed_sql_makes_usable_tables,
        prefixes_share_nothing,
    ],
    sqlite: [commits_are_synced_unless_the_setting_says_not],
    postgres: [an_auth_alias_signs_in],
}

fn by_default_fifty_run_at_once_and_the_pool_shrinks_back_to_ten(db: &Db) {
    let engine = db.engine(&[]);
    assert_eq!(engine.stats().threads, 10);
    engine.client().enqueue_many(many(blocking, 0..100, &[Step::Gate, Step::Sleep(1000)])).unwrap();
    db.journal.await_starts(50);
    db.journal.open_gate();
    // The threads of the last ten jobs may be the ones that stay.
    let last_end = db.journal.await_marks(Mark::Ended, 100)[89].at;
    assert_eq!((db.journal.most_at_once(), engine.stats().threads), (50, 50));
    wait_until("the pool to shrink", || engine.stats().threads == 10);
    assert!(Utc::now() >= last_end + Duration::from_secs(2));
    db.journal.assert_each_started_once(0..100);
}

fn an_engine_that_does_not_start_on_open_runs_nothing_until_told(db: &Db) {
    let engine = db.engine(&[("jobExecutorStarter.startOnSystemStartup", "false")]);
    engine.client().enqueue(blocking(0, &[])).unwrap();
    let status = engine.client().status().unwrap();
    assert_eq!((status.jobs.ready, status.instances.len(), engine.stats().threads), (1, 0, 0));
    assert_eq!(engine.health().acquisition, Progress::Stopped);
    engine.start().unwrap();
    db.await_jobs_left(0);
    assert!(engine.health().is_ok());
}

fn the_pool_stays_between_its_core_and_its_maximum(db: &Db) {
    let engine = db.engine(&[(CORE, "3"), (MAX, "5"), (KEEP_ALIVE, "0")]);
    engine.client().enqueue_many(many(blocking, 0..2, &[Step::Gate])).unwrap();
    db.journal.await_starts(2);
    assert_eq!(engine.stats().threads, 3);
    engine.client().enqueue_many(many(blocking, 2..20, &[Step::Gate])).unwrap();
    db.journal.await_starts(5);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.journal.most_at_once(), 5);
    wait_until("the pool to shrink", || engine.stats().threads == 3);
}

fn the_keep_alive_decides_when_extra_threads_end(db: &Db) {
    db.enqueue_many(many(blocking, 0..8, &[Step::Gate]));
    let [brief, lasting] =
        ["300", "3600000"].map(|keep_alive| db.engine(&[(CORE, "1"), (MAX, "4"), (KEEP_ALIVE, keep_alive)]));
    db.journal.await_starts(8);
    let opened = Instant::now();
    db.journal.open_gate();
    wait_until("the pool to shrink", || brief.stats().threads == 1);
    assert!(opened.elapsed() >= Duration::from_millis(300));
    assert_eq!(lasting.stats().threads, 4);
}

fn the_queue_size_bounds_the_jobs_that_wait(db: &Db) {
    let engine = db.engine(&[(MAX, "2"), (QUEUE, "5"), (BATCH, "100"), (WAIT, "3600000")]);
    engine.client().enqueue_many((0..200).map(|_| Blank)).unwrap();
    db.await_jobs_left(0);
    engine.client().enqueue_many(many(blocking, 0..50, &[Step::Gate])).unwrap();
    db.journal.await_starts(2);
    // It refills the queue only when half of it is free.
    wait_until("the queue to fill", || engine.stats().queued >= 4);
    assert!(db.counts().running <= 7);
    db.journal.open_gate();
    db.await_jobs_left(0);
}

fn the_batch_sizes_bound_each_claim(db: &Db) {
    for (key, is_timer) in [(BATCH, false), (TIMER_BATCH, true)] {
        for (batch, claims) in [("3", 10), ("15", 2)] {
            let jobs = many(blocking, 0..30, &[Step::Gate]);
            db.enqueue_many(
                jobs.into_iter().map(|job| if is_timer { job.after(Duration::ZERO) } else { job }),
            );
            let engine = db.engine(&[(key, batch), (MAX, "30"), (SHUTDOWN_WAIT, "PT0S")]);
            wait_until("all to be claimed", || engine.stats().held == 30);
            assert_eq!(engine.stats().claims, claims, "{key}={batch}");
            engine.shutdown();
            db.sql("DELETE FROM {}jobs");
        }
    }
}

fn the_wait_times_decide_when_unannounced_jobs_are_found(db: &Db) {
    // `found` is the state that the quick thread serves: 0 for async jobs, 1 for timers.
    for (quick, slow, found) in [(WAIT, TIMER_WAIT, 0), (TIMER_WAIT, WAIT, 1)] {
        let hidden = db.enqueue_many(
            (0..41).map(|n| blocking(n, &[]).priority(n as i32).after(Duration::from_secs(7200))),
        );
        let engine = db.engine(&[(quick, "100"), (slow, "3600000")]);
        let reveal = |n: usize, state: u32| {
            db.sql(&format!("UPDATE {{}}jobs SET state = {state}, due_at = 1 WHERE priority = {n}"))
        };
        // An engine wakes its threads a few times as it starts, so the slow one may find its job in the first rounds.
        let is_left_alone = |first: usize| {
            reveal(first, 1 - found);
            for (n, &id) in hidden.iter().enumerate().skip(first + 1).take(3) {
                reveal(n, found);
                wait_until("a poll", || db.state(id).is_none());
            }
            db.state(hidden[first]) == Some(JobState::Ready)
        };
        assert!((0..40).step_by(4).any(is_left_alone), "{slow} had no effect");
        engine.shutdown();
        db.sql("DELETE FROM {}jobs");
    }
}

fn the_lock_times_decide_how_long_a_lock_lasts(db: &Db) {
    db.enqueue_many([blocking(0, &[Step::Gate]), blocking(1, &[Step::Gate]).after(Duration::ZERO)]);
    let _engine = db.engine(&[(LOCK, "3600000"), (TIMER_LOCK, "7200000")]);
    db.journal.await_starts(2);
    let lives = db.numbers("SELECT locked_until - due_at AS n FROM {}jobs ORDER BY state");
    assert_eq!(lives.iter().map(|micros| micros / 60_000_000).collect::<Vec<_>>(), [60, 120]);
    db.journal.open_gate();
}

fn async_handlers_have_a_limit_of_their_own(db: &Db) {
    db.enqueue_many(many(asynchronous, 0..30, &[Step::Gate]));
    let engine = db.engine(&[(MAX, "1"), ("fusee.maxAsyncHandlers", "7")]);
    db.journal.await_starts(7);
    engine.client().enqueue(Blank).unwrap();
    db.await_jobs_left(30);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.journal.most_at_once(), 7);
}

fn without_create_tables_the_engine_only_checks(db: &Db) {
    let settings = db.settings(&[("fusee.dataSource.createTables", "false")]);
    let error = Engine::builder(&settings).open().err().unwrap();
    assert!(matches!(error, Error::NotInstalled(_)), "{error}");
    assert!(!db.folder().join("test.db").exists());
    let tables = Tables::new(&settings);
    assert_eq!(
        [tables.migrate().unwrap(), tables.migrate().unwrap()],
        [Migration::Created, Migration::UpToDate]
    );
    Engine::builder(&settings).open().unwrap();
    tables.remove().unwrap();
    assert_mentions(Client::connect(&settings).err().unwrap(), &["no tables", &db.prefix, "fusee migrate"]);
    assert_eq!(tables.migrate().unwrap(), Migration::Created);
}

fn the_printed_sql_makes_usable_tables(db: &Db) {
    let tables = Tables::new(&db.settings(&[]));
    db.connect().run(&tables.creation_sql().unwrap());
    assert_eq!(tables.migrate().unwrap(), Migration::UpToDate);
    db.enqueue(Blank);
    let _engine = db.engine(&[]);
    db.await_jobs_left(0);
}

fn prefixes_share_nothing(db: &Db) {
    let other = db.builder("other", &[(PREFIX, &format!("{}other_", db.prefix))]).open().unwrap();
    let mut connection = db.connect();
    connection.enqueue(db.client(), vec![blocking(1, &[])]).unwrap();
    connection.enqueue(other.client(), vec![blocking(2, &[])]).unwrap();
    other.wait_until_idle().unwrap();
    assert_eq!((db.journal.order(), db.counts().ready), (vec![2], 1));
}

fn commits_are_synced_unless_the_setting_says_not(db: &Db) {
    for (settings, level) in [(&[][..], 2), (&[("fusee.dataSource.sqliteSynchronous", "normal")], 1)] {
        let ask = |connection: &mut diesel::SqliteConnection| {
            Ok::<_, Error>(connection.numbers("SELECT synchronous AS n FROM pragma_synchronous"))
        };
        assert_eq!(db.engine(settings).client().transaction(ask).unwrap(), [level]);
    }
}

fn an_auth_alias_signs_in(db: &Db) {
    let url = db.url.replace("app@", "nobody@");
    assert_mentions(db.builder("a", &[(URL, &url)]).open().err().unwrap(), &["nobody"]);
    db.engine(&[(URL, &url), ("fusee.dataSource.authAlias", "main"), ("fusee.authAlias.main.user", "app")]);
}
