//! A job's life: its order, its outcomes and its retries.

use std::time::Duration;

use chrono::Utc;
use fusee::{Engine, JobFilter, JobState, NewJob, RetryPolicy};

use crate::support::journal::Mark;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_job_for_an_idle_instance_is_locked_as_it_is_inserted_and_jumps_no_line,
        each_kind_of_handler_runs_its_jobs_once,
        higher_priorities_start_first_and_then_older_jobs,
        a_timer_fires_when_it_is_due_and_never_before,
        a_backlog_does_not_hold_up_a_timer,
        a_retry_keeps_the_id_and_a_dead_letter_keeps_the_errors,
        the_nearest_retry_policy_wins,
        snoozing_spends_no_attempt_and_giving_up_spends_all,
        a_panic_or_a_bad_payload_affects_that_job_alone,
        a_timeout_fails_the_attempt,
        a_handler_that_will_not_stop_keeps_its_lock_and_is_named,
        transactional_writes_commit_only_with_the_job,
        an_at_most_once_job_is_not_retried,
        status_counts_each_state,
        the_largest_payload_arrives_whole,
        slow_jobs_spread_to_an_idle_peer,
        queued_jobs_go_back_when_quick_ones_turn_slow,
        jobs_that_large_claims_have_passed_keep_their_place,
        another_clients_jobs_start_before_the_next_poll,
    ],
}

fn each_kind_of_handler_runs_its_jobs_once(db: &Db) {
    let engines = ["a", "b"].map(|name| db.builder(name, &[(BATCH, "7")]).open().unwrap());
    let ids = engines[0].client().enqueue_many((0..300).map(|n| EACH_KIND[n as usize % 3](n, &[]))).unwrap();
    engines[0].wait_until_idle().unwrap();
    db.journal.assert_each_started_once(0..300);
    assert!(db.journal.events().iter().all(|event| event.id == ids[event.n as usize] && event.attempt == 1));
    assert_eq!(db.effects(), (2..300).step_by(3).collect::<Vec<_>>());
    assert_eq!(db.counts().total(), 0);
    assert!(engines.map(Engine::shutdown).iter().all(|report| report.is_clean()));
}

fn higher_priorities_start_first_and_then_older_jobs(db: &Db) {
    let priorities = [0, i32::MIN, 5, 0, i32::MAX, 5, -3, 0];
    let jobs = (0..)
        .zip(priorities)
        .map(|(n, priority)| [blocking, transactional][usize::from(priority < 0)](n, &[]).priority(priority));
    db.enqueue_many(jobs);
    db.enqueue_many((100..140).map(|n| blocking(n, &[]).priority(n as i32)));
    db.engine(&[(MAX, "1")]).wait_until_idle().unwrap();
    let expected: Vec<_> = [4].into_iter().chain((100..140).rev()).chain([2, 5, 0, 3, 7, 6, 1]).collect();
    assert_eq!(db.journal.order(), expected);
}

fn a_timer_fires_when_it_is_due_and_never_before(db: &Db) {
    let engine = db.engine(&NO_POLLING);
    let now = Utc::now();
    let delay = |n: u32| Duration::from_micros(200_000 + u64::from(n) * 10_001);
    let timer = |n| {
        if n % 2 == 0 { blocking(n, &[]).at(now + delay(n)) } else { asynchronous(n, &[]).after(delay(n)) }
    };
    let far = blocking(99, &[]).after(Duration::from_secs(3600)).priority(9);
    engine.client().enqueue_many((0..30).map(timer).chain([far])).unwrap();
    for start in db.journal.await_starts(30) {
        assert!(start.at >= start.scheduled_at && start.scheduled_at >= now + delay(start.n), "{start:?}");
    }
    db.await_jobs_left(1);
    db.journal.assert_each_started_once(0..30);
}

fn a_backlog_does_not_hold_up_a_timer(db: &Db) {
    db.enqueue_many(many(blocking, 1..5000, &[Step::Sleep(200)]));
    let engine = db.engine(&[(MAX, "2"), (QUEUE, "4")]);
    db.journal.await_starts(10);
    engine.client().enqueue(blocking(0, &[]).after(Duration::ZERO)).unwrap();
    let started = db.journal.order().len();
    let place = wait_for("the timer", || db.journal.order().iter().position(|&n| n == 0));
    // The four queued jobs may go first, and so may those that are claimed while the timer is being found.
    assert!(place <= started + 40, "{} jobs went first", place - started);
}

fn a_retry_keeps_the_id_and_a_dead_letter_keeps_the_errors(db: &Db) {
    let engine = db.engine(&[NO_POLLING[0], NO_POLLING[1], (RETRY, "R3/PT0.1S")]);
    let doomed = engine.client().enqueue_many(one_of_each(&[fail(99)])).unwrap();
    engine.client().enqueue(blocking(7, &[fail(2)])).unwrap();
    for (n, &id) in (0..).zip(&doomed) {
        let job = db.await_dead(id);
        let failures: Vec<_> =
            job.failures.iter().map(|failure| (failure.attempt, failure.message.as_str())).collect();
        assert_eq!((job.attempts, failures), (3, vec![(1, "boom"), (2, "boom"), (3, "boom")]));
        let starts = db.journal.starts_of(n);
        assert_eq!(
            starts.iter().map(|start| (start.id, start.attempt)).collect::<Vec<_>>(),
            [(id, 1), (id, 2), (id, 3)]
        );
        assert!(starts.windows(2).all(|pair| pair[1].at >= pair[0].at + Duration::from_millis(100)));
    }
    db.await_jobs_left(3);
    let mut dead = db.dead_letters();
    dead.sort();
    assert_eq!((dead, db.journal.starts_of(7).len()), (doomed, 3));
}

fn the_nearest_retry_policy_wins(db: &Db) {
    let policy = |attempts| RetryPolicy::fixed(attempts, Duration::ZERO);
    let mut jobs = one_of_each(&[fail(99)]);
    jobs.push(blocking(3, &[fail(99)]).retry(policy(5)));
    let ids = db.enqueue_many(jobs);
    let settings = db.settings(&[(RETRY, "R2/PT0S"), ("FUSEE.handler.BLOCKING.Retry", "R4/PT0S")]);
    let mut handlers = db.stage("a").handlers().into_iter();
    let mut next = || handlers.next().unwrap();
    let builder = Engine::builder(&settings)
        .handler(next().retry(policy(3)))
        .handler(next().retry(policy(3)))
        .handler(next());
    let _engine = builder.open().unwrap();
    assert_eq!(ids.iter().map(|&id| db.await_dead(id).attempts).collect::<Vec<_>>(), [4, 3, 2, 5]);
}

fn snoozing_spends_no_attempt_and_giving_up_spends_all(db: &Db) {
    db.enqueue_many(one_of_each(&[Step::Snooze(200)]).into_iter().map(|job| job.retry(RetryPolicy::never())));
    let hopeless = db.enqueue(blocking(9, &[Step::GiveUp]));
    let _engine = db.engine(&NO_POLLING);
    assert_eq!(db.await_dead(hopeless).failures[0].message, "hopeless");
    db.await_jobs_left(1);
    for starts in (0..3).map(|n| db.journal.starts_of(n)) {
        assert_eq!(starts.iter().map(|start| start.attempt).collect::<Vec<_>>(), [1, 1]);
        assert!(starts[1].at >= starts[0].at + Duration::from_millis(200));
    }
    assert_eq!((db.effects(), db.journal.starts_of(9).len()), (vec![2], 1));
}

fn a_panic_or_a_bad_payload_affects_that_job_alone(db: &Db) {
    let panicking = db.enqueue_many(one_of_each(&[Step::Panic]));
    let garbled = db.enqueue_many(
        ["blocking", "async", "transactional"].map(|job_type| NewJob::from_json(job_type, "[1]")),
    );
    db.enqueue_many((10..40).map(|n| EACH_KIND[n as usize % 3](n, &[])));
    db.engine(&[(RETRY, "R1/PT0S"), (MAX, "1"), (BATCH, "50")]).wait_until_idle().unwrap();
    panicking
        .iter()
        .for_each(|&id| assert_mentions(&db.job(id).failures[0].message, &["panicked", "kaboom"]));
    garbled.iter().for_each(|&id| assert_mentions(&db.job(id).failures[0].message, &["cannot be decoded"]));
    assert_eq!((db.counts().total(), db.counts().dead, db.effects().len()), (6, 6, 10));
}

fn a_timeout_fails_the_attempt(db: &Db) {
    let ids = db.enqueue_many(one_of_each(&[Step::Gate]).into_iter().chain([asynchronous(3, &[Step::Spin])]));
    let _engine = db.engine(&[(RETRY, "R2/PT0S"), ("fusee.timeout", "PT0.2S")]);
    for id in ids {
        let job = db.await_dead(id);
        assert_eq!(job.attempts, 2);
        assert_mentions(&job.failures[1].message, &["timed out after PT0.2S"]);
    }
    assert_eq!((db.journal.marked(Mark::Ended).len(), db.effects()), (8, vec![]));
}

fn a_handler_that_will_not_stop_keeps_its_lock_and_is_named(db: &Db) {
    let id = db.enqueue(blocking(0, &[Step::StubbornGate]));
    let engine =
        db.engine(&[&STEADY_LOCKS[..], &[("fusee.timeout", "PT0.1S"), (SHUTDOWN_WAIT, "PT0S")]].concat());
    assert_eq!(wait_for("an overdue job", || engine.health().overdue.pop()).id, id);
    let _peer = db.builder("b", &STEADY_LOCKS).open().unwrap();
    assert_eq!(engine.shutdown().still_running[0].id, id);
    let locked_until = || db.numbers("SELECT locked_until AS n FROM {}jobs")[0];
    let after_shutdown = locked_until();
    wait_until("a lock time of renewals", || {
        locked_until() > after_shutdown + STEADY_LOCK_TIME.as_micros() as i64
    });
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0]);
}

fn transactional_writes_commit_only_with_the_job(db: &Db) {
    let engine = db.engine(&[NO_POLLING[0], NO_POLLING[1], (RETRY, "R3/PT0S")]);
    engine.client().enqueue(transactional(1, &[Step::Child(11), fail(2)])).unwrap();
    let doomed = engine.client().enqueue(transactional(2, &[Step::Child(12), fail(99)])).unwrap();
    db.await_dead(doomed);
    db.await_jobs_left(1);
    assert_eq!(db.effects(), [1]);
    assert_eq!([1, 11, 12].map(|n| db.journal.starts_of(n).len()), [3, 1, 0]);
}

fn an_at_most_once_job_is_not_retried(db: &Db) {
    let [failing, cut_off, _] =
        db.enqueue_many([at_most_once(0, &[fail(1)]), at_most_once(1, &[Step::Gate]), at_most_once(2, &[])])
            [..]
    else {
        unreachable!()
    };
    let engine = db.engine(&[(SHUTDOWN_WAIT, "PT0S")]);
    db.journal.await_starts(3);
    db.await_dead(failing);
    assert!(engine.shutdown().is_clean());
    assert_mentions(&db.await_dead(cut_off).failures[0].message, &["outcome unknown"]);
    assert_eq!(db.counts().total(), 2);
}

fn status_counts_each_state(db: &Db) {
    let dead = db.enqueue(blocking(0, &[Step::GiveUp]));
    let running = db.enqueue_many(many(blocking, 1..3, &[Step::Gate]))[0];
    let scheduled =
        db.enqueue_many((0..3).map(|n| blocking(n, &[]).after(Duration::from_secs(3600)).queue("Later")))[0];
    let ready = db.enqueue_many((0..4).map(|_| NewJob::from_json("unknown", "null").queue("later")))[0];
    let engine = db.engine(&[("fusee.instanceName", "north")]);
    db.await_dead(dead);
    db.journal.await_starts(3);
    db.await_instances(1);
    let status = db.client().status().unwrap();
    assert_eq!(
        [status.jobs.dead, status.jobs.running, status.jobs.scheduled, status.jobs.ready],
        [1, 2, 3, 4]
    );
    let totals: Vec<_> = status.queues.iter().map(|(queue, jobs)| (queue.as_str(), jobs.total())).collect();
    assert_eq!(totals, [("Later", 3), ("default", 3), ("later", 4)]);
    assert_eq!((status.instances[0].id, status.instances[0].name.as_str()), (engine.id(), "north"));
    assert_eq!(status.unhandled, [("unknown".parse().unwrap(), fusee::Count::Exactly(4))].into());
    assert_eq!(
        [running, scheduled, ready].map(|id| db.job(id).state),
        [JobState::Running, JobState::Scheduled, JobState::Ready]
    );
    db.journal.open_gate();
    engine.shutdown();
    db.await_instances(0);
}

fn the_largest_payload_arrives_whole(db: &Db) {
    let padded = |bytes: usize| blocking(0, &[Step::Carry("x".repeat(bytes)), Step::GiveUp]);
    let envelope = r#"{"n":0,"steps":[{"Carry":""},"GiveUp"]}"#.len();
    let largest = padded((8 << 20) - envelope);
    assert_mentions(db.client().enqueue(padded((8 << 20) - envelope + 1)).unwrap_err(), &["8 MiB"]);
    let ids = db.enqueue_many([largest.clone(), largest.clone(), largest]);
    // With this batch size the payloads are too large to come with the claim.
    let _engine = db.engine(&[(BATCH, "50")]);
    for job in ids.into_iter().map(|id| db.await_dead(id)) {
        assert_eq!((job.payload.len(), job.failures[0].message.as_str()), (8 << 20, "hopeless"));
    }
}

fn slow_jobs_spread_to_an_idle_peer(db: &Db) {
    db.enqueue_many(many(blocking, 0..8, &[Step::Gate]));
    let settings = [(MAX, "4"), (BATCH, "100")];
    let first = db.engine(&settings);
    db.journal.await_starts(4);
    assert_eq!(first.stats().held, 4);
    let _second = db.builder("b", &settings).open().unwrap();
    assert_eq!(db.journal.await_starts(8).iter().filter(|start| start.instance == "b").count(), 4);
    db.journal.open_gate();
}

fn queued_jobs_go_back_when_quick_ones_turn_slow(db: &Db) {
    let first = db.engine(&[(MAX, "2"), (BATCH, "100")]);
    db.warm_up();
    first.client().enqueue_many(many(blocking, 0..10, &[Step::Gate])).unwrap();
    wait_until("the queue to fill", || {
        db.numbers("SELECT count(*) AS n FROM {}jobs WHERE lock_version > 0") == [10]
    });
    let _second = db.builder("b", &[]).open().unwrap();
    wait_until("all ten to run", || (0..10).all(|n| db.journal.starts_of(n).len() == 1));
    db.journal.open_gate();
}

fn a_job_for_an_idle_instance_is_locked_as_it_is_inserted_and_jumps_no_line(db: &Db) {
    let stopped =
        [("fusee.listenerPort.p.destination", "q"), ("fusee.listenerPort.p.initialState", "stopped")];
    let engine = db.engine(&[&stopped[..], &[(CORE, "1"), (MAX, "1")]].concat());
    db.await_shortcut(&engine);
    engine.client().enqueue(blocking(99, &[]).queue("q")).unwrap();
    engine.client().enqueue_many(many(blocking, 0..20, &[Step::Sleep(3)])).unwrap();
    (20..40).for_each(|n| _ = engine.client().enqueue(blocking(n, &[])).unwrap());
    db.await_jobs_left(1);
    assert_eq!(db.journal.order(), Vec::from_iter(0..40));
}

/// With three lanes to share them, the later claims are too small in each to move its trail.
fn jobs_that_large_claims_have_passed_keep_their_place(db: &Db) {
    let passed = JobFilter { business_key: "passed".parse().ok(), ..JobFilter::default() };
    let job = |n| if n % 5 == 2 { blocking(n, &[]).business_key("passed") } else { blocking(n, &[]) };
    db.enqueue_many((0..1500).map(job));
    assert_eq!(db.client().jobs().apply_all(&passed, fusee::Action::Suspend).unwrap(), 300);
    let engines = ["a", "b"].map(|name| db.builder(name, &[(BATCH, "200"), (MAX, "200")]).open().unwrap());
    db.await_jobs_left(300);
    drop(engines);
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}trails"), [1]);
    db.client().jobs().apply_all(&passed, fusee::Action::Resume).unwrap();
    db.enqueue_many(many(blocking, 1500..1800, &[]));
    db.enqueue_many((0..1000).flat_map(|_| ["one", "two"].map(|queue| NewJob::new(&Blank).queue(queue))));
    let _engine = db.engine(&[(BATCH, "200"), (QUEUE, "600"), (MAX, "1"), NO_POLLING[0]]);
    db.await_jobs_left(0);
    assert!(db.journal.order()[1200..].is_sorted());
    db.journal.assert_each_started_once(0..1800);
}

/// The next poll comes after the test's patience has run out.
fn another_clients_jobs_start_before_the_next_poll(db: &Db) {
    let _engine = db.engine(&[(WAIT, "70000"), (TIMER_WAIT, "70000")]);
    db.await_instances(1);
    db.enqueue(blocking(0, &[]));
    db.await_jobs_left(0);
    // On SQLite, this one gets the sequence number that the first had.
    db.enqueue(blocking(1, &[]).after(Duration::from_millis(1)));
    db.await_jobs_left(0);
    // PostgreSQL has announcements in place of the watch, and plain SQL makes none.
    if !db.flavor.postgres() {
        db.sql(r#"INSERT INTO {}inbox (job_type, payload) VALUES ('blocking', '{"n": 2, "steps": []}')"#);
        db.journal.await_starts(3);
    }
}
