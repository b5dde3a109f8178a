//! Databases and networks that fail.

use std::time::{Duration, Instant};

use fusee::{Engine, Progress};

use crate::support::journal::Mark;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::script::*;
use crate::support::server::pgbouncer;
use crate::support::*;

const CALL_TIMEOUT: Setting<'_> = ("fusee.dataSource.timeout", "PT2S");

crate::tests! {
    servers: [
        held_outcomes_outlive_a_crash_ended_sessions_and_a_read_only_spell,
        an_outage_longer_than_the_lock_time_logs_little_and_reruns_nothing,
        swallowed_traffic_shows_in_health_and_holds_up_no_shutdown,
        a_claim_whose_answer_is_lost_is_taken_up_again,
        a_job_that_was_locked_by_its_unconfirmed_enqueue_is_taken_up,
        a_transaction_on_a_silent_connection_is_given_up,
        a_cut_off_instance_stops_its_handlers,
    ],
    postgres: [jobs_and_migration_work_behind_pgbouncer],
    sqlite: [a_write_lock_held_past_the_lock_time_reruns_nothing],
}

pub fn end_sessions(db: &Db) {
    let mut admin = db.server().admin();
    if db.flavor.postgres() {
        return admin.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'");
    }
    // MySQL's older list fails while any session runs a statement with binary values.
    let schema = if db.flavor == Flavor::Mysql { "performance" } else { "information" };
    for id in admin.numbers(&format!(
        "SELECT CAST(id AS SIGNED) AS n FROM {schema}_schema.processlist WHERE user = 'app'"
    )) {
        let _ = admin.batch_execute(&format!("KILL {id}"));
    }
}

fn set_read_only(db: &Db, setting: &str) {
    let mut admin = db.server().admin();
    match db.flavor {
        // Turning off `read_only` turns off both.
        Flavor::Mysql if setting == "on" => return admin.run("SET GLOBAL super_read_only = on"),
        Flavor::Mysql | Flavor::Mariadb => return admin.run(&format!("SET GLOBAL read_only = {setting}")),
        _ => {}
    }
    admin.run("SET default_transaction_read_only = off");
    admin.run(&format!("ALTER SYSTEM SET default_transaction_read_only = {setting}"));
    admin.run("SELECT pg_reload_conf()");
    let is_in_force =
        format!("SELECT count(*) AS n WHERE current_setting('transaction_read_only') = '{setting}'");
    wait_until("the reload", || db.numbers(&is_in_force) == [1]);
}

fn held_outcomes_outlive_a_crash_ended_sessions_and_a_read_only_spell(db: &Db) {
    let db = &db.on_own_server();
    let engine = db.engine(&[(RETRY, "R1/PT0S")]);
    type Fault = (fn(&Db), Option<fn(&Db)>);
    let faults: [Fault; 3] = [
        (|db| db.server().crash(), Some(|db| db.server().start())),
        (end_sessions, None),
        (|db| set_read_only(db, "on"), Some(|db| set_read_only(db, "off"))),
    ];
    for (first, (cause, cure)) in (0..).step_by(10).zip(faults) {
        let jobs = (first..first + 3).zip(EACH_KIND).map(|(n, make)| make(n, &[Step::Gate]));
        let ends = db.journal.marked(Mark::Ended).len();
        db.enqueue_many(jobs);
        db.journal.await_starts(ends + 3);
        cause(db);
        if db.flavor.postgres() && first == 0 {
            // The sessions of a killed server may finish what they are doing before they notice.
            wait_until("the sessions to end", || engine.health().acquisition == Progress::Failing);
        }
        db.journal.open_gate();
        db.journal.await_marks(Mark::Ended, ends + 3);
        if let Some(cure) = cure {
            wait_until("health to show it", || engine.health().completion == Progress::Failing);
            assert!(engine.health().last_error.is_some());
            cure(db);
        }
        db.await_jobs_left(0);
        wait_until("health to recover", || engine.health().is_ok());
        assert_eq!([first, first + 1].map(|n| db.journal.starts_of(n).len()), [1, 1]);
        db.journal.close_gate();
    }
    assert_eq!(db.effects(), [2, 12, 22]);
}

fn an_outage_longer_than_the_lock_time_logs_little_and_reruns_nothing(db: &Db) {
    let db = &db.on_own_server();
    db.enqueue_many(many(blocking, 0..5, &[Step::StubbornGate]));
    let settings = [(LOCK, "8000"), (WAIT, "50"), (TIMER_WAIT, "50")];
    let owner = Process::instance(db, "a", &settings);
    db.journal.await_starts(5);
    let _peer = Process::instance(db, "b", &settings);
    db.await_instances(2);
    let locked_until = || db.numbers("SELECT min(locked_until) AS n FROM {}jobs")[0];
    db.server().crash();
    let expiry = chrono::Utc::now() + Duration::from_secs(8);
    wait_until("the locks to expire", || chrono::Utc::now() > expiry);
    db.server().start();
    wait_until("renewals past the peer's grace", || {
        locked_until() > (expiry + Duration::from_secs(11)).timestamp_micros()
    });
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..5);
    assert_mentions(owner.log(), &["renewing locks failed", "renewing locks works again"]);
    // Each part of the engine says once that it fails, and once that it works again.
    let log = owner.log();
    let parts: Vec<_> =
        log.lines().filter_map(|line| Some(line.split_once("] ")?.1.split_once(" failed: ")?.0)).collect();
    assert_eq!(std::collections::BTreeSet::from_iter(&parts).len(), parts.len(), "{log}");
    assert!(log.lines().filter(|line| line.starts_with('[')).count() <= 2 * parts.len(), "{log}");
}

fn swallowed_traffic_shows_in_health_and_holds_up_no_shutdown(db: &Db) {
    let proxy = Proxy::to(db);
    let engine = db.engine(&[(URL, &proxy.url), CALL_TIMEOUT, (WAIT, "100"), (SHUTDOWN_WAIT, "PT1S")]);
    let start_and_swallow = |n: u32| {
        db.enqueue(blocking(n, &[Step::Gate]));
        db.journal.await_starts(n as usize + 1);
        proxy.swallow(true);
        db.journal.open_gate();
        wait_until("health to turn bad", || {
            engine.health().completion != Progress::Working && !engine.health().is_ok()
        });
    };
    start_and_swallow(0);
    assert!(engine.client().status().is_err());
    proxy.swallow(false);
    db.await_jobs_left(0);
    wait_until("health to recover", || engine.health().is_ok());

    db.journal.close_gate();
    start_and_swallow(1);
    let began = Instant::now();
    assert_eq!(engine.shutdown().unsaved, 1);
    // The wait and the grace are 3 s. Waiting on the silent connections would take for ever.
    assert!(began.elapsed() < Duration::from_secs(10));
    db.journal.assert_each_started_once(0..2);
}

fn a_claim_whose_answer_is_lost_is_taken_up_again(db: &Db) {
    let proxy = Proxy::to(db);
    let _engine = db.engine(&[(URL, &proxy.url), CALL_TIMEOUT, (LOCK, "3600000")]);
    match db.flavor.postgres() {
        // Only a claim names the queue.
        true => proxy.fall_silent_after("faraway"),
        // Other services commit too, but only a claim sets this column first.
        false => proxy.fall_silent_after_both("SET crashes", "\x03COMMIT"),
    }
    db.enqueue(blocking(0, &[Step::Gate]).queue("faraway"));
    db.journal.await_starts(1);
    // Claimed unseen, released, and claimed again.
    assert_eq!(db.numbers("SELECT lock_version AS n FROM {}jobs"), [3]);
    assert!(proxy.has_fallen_silent());
    db.journal.open_gate();
    db.await_jobs_left(0);
}

fn a_job_that_was_locked_by_its_unconfirmed_enqueue_is_taken_up(db: &Db) {
    let proxy = Proxy::to(db);
    let engine = db.engine(&[(URL, &proxy.url), CALL_TIMEOUT, (LOCK, "3600000")]);
    // A poll can deny the enqueue its shortcut, and another service's commit can be the one that goes unanswered.
    let error = wait_for("an enqueue whose commit goes unanswered", || {
        db.await_jobs_left(0);
        db.await_shortcut(&engine);
        proxy.fall_silent_after(if db.flavor.postgres() { "faraway" } else { "\x03COMMIT" });
        engine.client().enqueue(blocking(0, &[]).queue("faraway")).err()
    });
    let fusee::Error::OutcomeUnknown { ids, .. } = &error else { panic!("{error:?}") };
    wait_until("its start", || db.journal.starts_of(0).iter().any(|start| *ids == [start.id]));
    db.await_jobs_left(0);
}

fn a_transaction_on_a_silent_connection_is_given_up(db: &Db) {
    let proxy = Proxy::to(db);
    let settings = [(URL, &*proxy.url), CALL_TIMEOUT, (RETRY, "R1/PT0S"), (MAX, "1"), (LOCK, "4000")];
    let _engine = db.engine(&settings);
    // As it finishes its job, and as it begins.
    for (n, statement) in
        (0..).zip([if db.flavor.postgres() { "finish_one(" } else { "RELEASE SAVEPOINT" }, "locks WHERE"])
    {
        proxy.fall_silent_after(statement);
        db.enqueue(transactional(n, &[]));
        db.await_jobs_left(0);
        assert!(proxy.has_fallen_silent());
    }
    assert_eq!(db.effects(), [0, 1]);
}

fn a_cut_off_instance_stops_its_handlers(db: &Db) {
    let proxy = Proxy::to(db);
    db.enqueue_many([blocking(0, &[Step::Gate]), asynchronous(1, &[Step::Gate])]);
    let _cut_off =
        db.engine(&[&SHORT_LOCKS[..], &[(URL, &*proxy.url), CALL_TIMEOUT, (RETRY, "R1/PT0S")]].concat());
    db.journal.await_starts(2);
    proxy.swallow(true);
    db.journal.await_marks(Mark::Ended, 2);
    db.journal.open_gate();
    proxy.swallow(false);
    db.await_jobs_left(0);
    assert!((0..2).all(|n| db.journal.starts_of(n).len() >= 2), "a stopped job never ran again");
    assert!(db.journal.events().iter().all(|event| event.attempt == 1));
}

fn jobs_and_migration_work_behind_pgbouncer(db: &Db) {
    let (_pgbouncer, port) = pgbouncer(db.server(), "app", 4);
    let settings = db.settings(&[
        (URL, &db.server().url_at(port)),
        (WAIT, "200"),
        (TIMER_WAIT, "200"),
        (RETRY, "R2/PT0S"),
    ]);
    let open = |name| {
        db.stage(name)
            .handlers()
            .into_iter()
            .fold(Engine::builder(&settings), |builder, handler| builder.handler(handler))
            .open()
            .unwrap()
    };
    let engines = std::thread::scope(|scope| {
        ["a", "b"].map(|name| scope.spawn(move || open(name))).map(|it| it.join().unwrap())
    });
    db.enqueue_many((0..150).map(|n| EACH_KIND[n as usize % 3](n, &[fail(n % 2)])));
    engines[0].client().enqueue(transactional(150, &[Step::Child(151)])).unwrap();
    db.await_jobs_left(0);
    assert_eq!((db.effects().len(), db.journal.order().len()), (51, 150 + 75 + 2));
    assert!(engines.iter().all(|engine| engine.health().last_error.is_none()));
    let mut pooled = connection::open(&db.server().url_at(port)).unwrap();
    let leftovers = "SELECT (SELECT count(*) FROM pg_listening_channels()) + (SELECT count(*) FROM pg_prepared_statements) AS n";
    assert!((0..8).all(|_| pooled.numbers(leftovers) == [0]));
}

fn a_write_lock_held_past_the_lock_time_reruns_nothing(db: &Db) {
    let brief = many(blocking, 0..3, &[Step::Sleep(300)]);
    db.enqueue_many(
        brief.into_iter().chain([blocking(3, &[Step::StubbornGate]), asynchronous(4, &[Step::Gate])]),
    );
    let _owner = Process::instance(db, "a", &STEADY_LOCKS);
    db.journal.await_starts(5);
    let _peer = Process::instance(db, "b", &STEADY_LOCKS);
    db.await_instances(2);
    let mut hog = db.connect();
    hog.run("BEGIN IMMEDIATE");
    let release_at = chrono::Utc::now() + STEADY_LOCK_TIME * 9 / 8;
    wait_until("the locks to expire", || chrono::Utc::now() > release_at);
    hog.run("COMMIT");
    let renewed_past = (release_at + STEADY_LOCK_TIME * 11 / 8).timestamp_micros();
    wait_until("renewals past the peer's grace", || {
        db.numbers("SELECT min(locked_until) AS n FROM {}jobs")[0] > renewed_past
    });
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..5);
}
