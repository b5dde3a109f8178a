//! Instances that are slow, frozen, killed, stopped or of another release.

use std::path::PathBuf;
use std::time::Duration;

use chrono::Utc;
use fusee::{Engine, RetryPolicy, Tables};
use rustix::process::Signal;

use crate::support::journal::Mark;
use crate::support::process::{Process, fusee, instance_command};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_job_that_takes_two_lock_times_runs_once,
        a_transaction_that_outlasts_its_lock_time_runs_once,
        a_frozen_instance_is_taken_over_and_then_refused,
        transfers_take_effect_once_under_kills_freezes_and_database_crashes,
        a_job_that_kills_its_process_dies_and_its_neighbours_finish,
        a_crash_makes_a_started_at_most_once_job_a_dead_letter,
        a_shutdown_that_runs_out_of_time_spends_no_attempt,
        instances_start_together_after_one_died_while_migrating,
        tables_of_a_later_release_are_used_only_if_they_allow_it,
        jobs_of_a_new_type_wait_untouched_for_the_new_release,
    ],
    servers: [wrong_clocks_cause_no_takeover_and_no_early_timer, a_frozen_transaction_does_not_hold_its_rows_for_ever],
}

fn with_short_locks<'a>(more: &[Setting<'a>]) -> Vec<Setting<'a>> {
    [&SHORT_LOCKS, more].concat()
}

fn a_job_that_takes_two_lock_times_runs_once(db: &Db) {
    // The long wait time keeps the queued jobs in the queue, where their locks need renewing too.
    let first = db.engine(&[&STEADY_LOCKS[..], &[(MAX, "1"), (BATCH, "20"), (WAIT, "3600000")]].concat());
    first.client().enqueue_many((0..200).map(|_| Blank)).unwrap();
    db.await_jobs_left(0);
    let long = blocking(0, &[Step::Sleep(2 * STEADY_LOCK_TIME.as_millis() as u64)]);
    first.client().enqueue_many([long].into_iter().chain(many(blocking, 1..10, &[]))).unwrap();
    wait_until("the queue to fill", || first.stats().queued > 0);
    let _second = Process::instance(db, "b", &STEADY_LOCKS);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..10);
    assert!(db.journal.events().iter().all(|event| event.instance == "a"));
}

fn a_transaction_that_outlasts_its_lock_time_runs_once(db: &Db) {
    db.enqueue_many(one_of_each(&[Step::Sleep(STEADY_LOCK_TIME.as_millis() as u64 * 9 / 8)]));
    let _instances =
        ["a", "b"].map(|name| Process::instance(db, name, &[&STEADY_LOCKS[..], &[(BATCH, "9")]].concat()));
    db.await_jobs_left(0);
    assert_eq!((db.journal.starts_of(2).len(), db.effects()), (1, vec![2]));
}

fn a_frozen_instance_is_taken_over_and_then_refused(db: &Db) {
    let mut stale =
        Process::instance(db, "a", &with_short_locks(&[(MAX, "3"), (BATCH, "20"), (WAIT, "2000")]));
    db.warm_up();
    let writer = if db.flavor.sqlite() { blocking } else { transactional };
    let running = [
        blocking(0, &[Step::StubbornGate]),
        blocking(1, &[Step::StubbornGate, Step::GiveUp]),
        writer(2, &[Step::StubbornGate]),
    ];
    let ids = db.enqueue_many(running.into_iter().map(|job| job.priority(1)).chain(many(
        blocking,
        3..8,
        &[Step::Gate],
    )));
    db.journal.await_starts(3);
    wait_until("the queue to fill", || db.counts().running == 8);
    stale.freeze(db);

    let _successor = Process::instance(db, "b", &STEADY_LOCKS);
    db.journal.await_starts(3 + 8);
    db.journal.open_gate_for("a");
    stale.signal(Signal::CONT);
    db.journal.await_marks(Mark::Ended, 3);
    stale.drop_engine();
    assert_eq!((db.counts().running, db.effects(), db.job(ids[1]).attempts), (8, vec![], 0));
    assert_eq!(db.journal.marked(Mark::Started).iter().filter(|start| start.instance == "a").count(), 3);

    db.journal.open_gate();
    db.await_dead(ids[1]);
    db.await_jobs_left(1);
    assert_eq!(db.effects(), if db.flavor.sqlite() { vec![] } else { vec![2] });
}

fn a_frozen_transaction_does_not_hold_its_rows_for_ever(db: &Db) {
    db.enqueue(transactional(0, &[Step::Gate]));
    // The key makes the successor's write wait for the frozen one's.
    db.sql("CREATE UNIQUE INDEX {}one_effect ON {}effects (n)");
    let frozen = Process::instance(db, "a", &with_short_locks(&[("fusee.timeout", "PT3S")]));
    db.journal.await_starts(1);
    frozen.freeze(db);
    db.journal.open_gate();
    let _successor = Process::instance(db, "b", &SHORT_LOCKS);
    db.await_jobs_left(0);
    assert_eq!(db.effects(), [0]);
}

fn transfers_take_effect_once_under_kills_freezes_and_database_crashes(db: &Db) {
    let db = &db.on_own_server();
    let arguments = "--json load-test chaos --jobs 2000 --instances 3 --faults 8";
    let mut chaos = Process::spawn(db, "chaos", fusee(db, &[]).args(arguments.split(' ')));
    if db.flavor.servers() {
        let prefix = wait_for("the scratch tables", || {
            Some(chaos.log().split_once("prefix ")?.1.split_once(' ')?.0.to_owned())
        });
        for effects in [200, 800] {
            let reached = format!("SELECT 1 FROM {prefix}effects LIMIT 1");
            wait_until("the effects table", || db.connect().batch_execute(&reached).is_ok());
            wait_until("some effects", || {
                db.numbers(&format!("SELECT count(*) AS n FROM {prefix}effects"))[0] >= effects
            });
            db.server().crash();
            db.server().start();
        }
    }
    let report: serde_json::Value = serde_json::from_str(&chaos.read_line()).unwrap();
    assert!(chaos.await_exit().success(), "{report}");
    let count = |field: &str| report[field].as_u64().unwrap();
    assert!(
        count("handled") >= 2000 && count("kills") + count("freezes") >= 8 && count("rolled_back") > 0,
        "{report}"
    );
}

fn a_job_that_kills_its_process_dies_and_its_neighbours_finish(db: &Db) {
    let once = |job: fusee::NewJob| job.retry(RetryPolicy::never());
    let killer = db.enqueue(once(blocking(0, &[Step::Sleep(100), Step::Abort])));
    db.enqueue_many(
        [blocking, asynchronous, blocking]
            .into_iter()
            .zip(1..)
            .map(|(make, n)| once(make(n, &[Step::Sleep(400)]))),
    );
    let settings = with_short_locks(&[(BATCH, "10")]);
    let mut instance = Process::instance(db, "a", &settings);
    wait_until("only the killer to be left, dead", || {
        if instance.has_ended() {
            instance = Process::instance(db, "a", &settings);
        }
        let counts = db.counts();
        counts.total() == counts.dead
    });
    assert_eq!(db.dead_letters(), [killer]);
    assert_mentions(&db.job(killer).failures[0].message, &["crashed"]);
    assert_eq!(db.journal.starts_of(0).len(), 5);
}

fn a_crash_makes_a_started_at_most_once_job_a_dead_letter(db: &Db) {
    let victim = Process::instance(db, "a", &with_short_locks(&[(MAX, "1"), (BATCH, "10"), (WAIT, "2000")]));
    db.warm_up();
    let started = db.enqueue_many(many(at_most_once, 0..4, &[Step::Gate]))[0];
    db.journal.await_starts(1);
    assert_eq!(db.counts().running, 4);
    drop(victim);
    db.journal.open_gate();
    let _successor = db.engine(&SHORT_LOCKS);
    assert_mentions(&db.await_dead(started).failures[0].message, &["outcome unknown"]);
    db.await_jobs_left(1);
    db.journal.assert_each_started_once(0..4);
}

fn a_shutdown_that_runs_out_of_time_spends_no_attempt(db: &Db) {
    let settings =
        [(MAX, "2"), (BATCH, "100"), (WAIT, "3600000"), (RETRY, "R1/PT0S"), (SHUTDOWN_WAIT, "PT3S")];
    let engine = db.engine(&settings);
    engine.client().enqueue_many((0..200).map(|_| Blank)).unwrap();
    db.await_jobs_left(0);
    engine.client().enqueue_many(many(blocking, 0..52, &[Step::Gate])).unwrap();
    db.journal.await_starts(2);
    wait_until("the queue to fill", || engine.stats().queued > 0);

    let shutdown = std::thread::spawn(|| engine.shutdown());
    wait_until("the queued jobs to be free", || db.counts().ready == 50);
    assert_eq!((db.counts().running, db.journal.marked(Mark::Ended).len()), (2, 0));
    db.journal.open_gate_for("b");
    let _peer = db.builder("b", &[(RETRY, "R1/PT0S")]).open().unwrap();
    assert!(shutdown.join().unwrap().is_clean());
    db.await_jobs_left(0);
    for n in 0..2 {
        let events: Vec<_> = db
            .journal
            .events()
            .into_iter()
            .filter(|event| event.n == n)
            .map(|event| (event.mark, event.attempt))
            .collect();
        assert_eq!(events, [(Mark::Started, 1), (Mark::Ended, 1), (Mark::Started, 1), (Mark::Ended, 1)]);
    }
}

fn wrong_clocks_cause_no_takeover_and_no_early_timer(db: &Db) {
    let skewed = |name, offset| {
        let mut command = instance_command(db, name, &SHORT_LOCKS);
        command
            .env("LD_PRELOAD", libfaketime())
            .env("FAKETIME", offset)
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        Process::spawn(db, name, &mut command)
    };
    db.enqueue(blocking(0, &[Step::Gate]));
    let _slow = skewed("slow", "-5m");
    assert!(
        db.journal.await_starts(1)[0].at < Utc::now() - Duration::from_secs(290),
        "the clock is not slow"
    );
    let _fast = skewed("fast", "+5m");
    db.await_instances(2);

    let due = Utc::now() + 2 * LOCK_TIME;
    db.enqueue_many(
        (1..20).map(|n| blocking(n, &[]).at(due)).chain([blocking(99, &[]).after(Duration::from_secs(200))]),
    );
    db.journal.await_starts(2);
    assert!(Utc::now() >= due);
    db.await_jobs_left(2);
    db.journal.assert_each_started_once(0..20);
}

fn libfaketime() -> PathBuf {
    let extra = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let system = ["/usr/lib".into(), format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH).into()];
    let mut candidates =
        std::env::split_paths(&extra).chain(system).map(|folder| folder.join("faketime/libfaketimeMT.so.1"));
    candidates.find(|path| path.exists()).expect("libfaketime is not installed; scripts/test gets it")
}

fn instances_start_together_after_one_died_while_migrating(db: &Db) {
    let script = Tables::new(&db.settings(&[])).creation_sql().unwrap();
    let mut dying = db.connect();
    dying.run(if db.flavor.sqlite() { "BEGIN IMMEDIATE" } else { "BEGIN" });
    dying.run(
        &script[..script.find(&db.expand("{}instances")).and_then(|at| script[..at].rfind(';')).unwrap()],
    );
    let mut instances: Vec<_> = ["a", "b", "c", "d", "e", "f", "g"]
        .map(|name| Process::spawn(db, name, &mut instance_command(db, name, &[])))
        .into();
    wait_until("them to be under way", || instances.iter().all(|instance| instance.status("Threads") > 1));
    drop(dying);
    instances.pop();
    wait_until("all six to run", || db.client().status().unwrap().instances.len() >= 6);
    assert!(!instances.iter_mut().any(Process::has_ended));
    assert_eq!(db.numbers("SELECT version AS n FROM {}migrations ORDER BY version"), [1, 2]);
}

fn tables_of_a_later_release_are_used_only_if_they_allow_it(db: &Db) {
    db.client();
    db.sql("INSERT INTO {}migrations VALUES (998, '0.1.0')");
    db.engine(&[]);
    db.sql("INSERT INTO {}migrations VALUES (999, '12.3.0')");
    assert_mentions(db.builder("a", &[]).open().err().unwrap(), &["version 999", "needs fusee 12.3.0"]);
}

fn jobs_of_a_new_type_wait_untouched_for_the_new_release(db: &Db) {
    db.enqueue_many([blocking(0, &[]).priority(9), blocking(1, &[]).after(Duration::ZERO), Blank.into()]);
    let old =
        Engine::builder(&db.settings(&[])).handler(db.stage("old").handlers().pop().unwrap()).open().unwrap();
    old.wait_until_idle().unwrap();
    db.await_instances(1);
    assert_eq!(db.numbers("SELECT lock_version + attempts AS n FROM {}jobs"), [0, 0]);
    assert_eq!(
        db.client().status().unwrap().unhandled,
        [("blocking".parse().unwrap(), fusee::Count::Exactly(2))].into()
    );
    let _new = Process::instance(db, "new", &[]);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..2);
}
