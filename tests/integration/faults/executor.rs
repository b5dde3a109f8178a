//! Faults in the executor's own threads: who goes first, who hears what, and when the engine counts as idle.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use chrono::Utc;
use fusee::{Hook, ListenerPort, Outcome, Progress, Schedule};
use parking_lot::Mutex;

use crate::support::journal::Mark;
use crate::support::script::{Blank, Step, at_most_once, blocking, many, timer};
use crate::support::{
    BATCH, Db, LOCK, MAX, NO_POLLING, TIMER_BATCH, TIMER_LOCK, TIMER_WAIT, WAIT, assert_mentions, wait_until,
};

crate::tests! {
    all: [
        enqueues_beyond_one_group_go_into_the_next,
        a_cancelled_at_most_once_job_is_reported_as_interrupted,
        priority_decides_between_ready_jobs_and_due_timer_jobs,
        an_engine_is_not_idle_while_a_join_is_about_to_start,
        an_engine_is_not_idle_while_suspects_wait,
        suspects_of_a_second_crash_run_in_small_groups,
        a_cancellation_reaches_the_same_instance_without_polling,
        the_slots_of_a_ports_last_jobs_are_swept,
    ],
    servers: [an_outcome_that_is_refused_holds_up_no_other_and_shows_in_health],
    postgres: [a_cancellation_reaches_another_instance_without_polling],
}

#[derive(Clone, Default)]
struct Outcomes(Arc<Mutex<Vec<Outcome>>>);

impl Hook for Outcomes {
    fn after(&self, _: &fusee::Context, outcome: &Outcome, _: Duration) {
        self.0.lock().push(outcome.clone());
    }
}

fn enqueues_beyond_one_group_go_into_the_next(db: &Db) {
    let (client, runtime) = (db.client(), tokio::runtime::Builder::new_current_thread().build().unwrap());
    // The writer waits for as many calls as shared its last commit, so the small calls make it gather the large ones.
    let sizes = [1000, 1, 1, 1, 1, 1, 1, 1, 10_000, 1, 1, 1];
    let jobs = sizes.map(|size| vec![fusee::NewJob::new(&Blank); size]);
    let mut calls = jobs.map(|jobs| Box::pin(client.enqueue_many_async(jobs)));
    let context = &mut Context::from_waker(Waker::noop());
    let is_pending =
        calls.each_mut().map(|call| call.as_mut().poll(context).map(Result::unwrap).is_pending());
    for (call, _) in calls.into_iter().zip(is_pending).filter(|(_, is_pending)| *is_pending) {
        runtime.block_on(call).unwrap();
    }
    assert_eq!(db.numbers("SELECT COUNT(*) AS n FROM {}jobs"), [sizes.iter().sum::<usize>() as i64]);
}

fn a_cancelled_at_most_once_job_is_reported_as_interrupted(db: &Db) {
    let outcomes = Outcomes::default();
    let _engine = db.builder("a", &[(WAIT, "100")]).hook(outcomes.clone()).open().unwrap();
    let id = db.enqueue(at_most_once(0, &[Step::Gate]));
    db.journal.await_starts(1);
    assert!(db.client().jobs().cancel(id).unwrap());
    db.await_jobs_left(0);
    assert_eq!(*outcomes.0.lock(), [Outcome::Interrupted]);
}

fn an_outcome_that_is_refused_holds_up_no_other_and_shows_in_health(db: &Db) {
    let id = db.enqueue(blocking(0, &[]));
    db.sql(
        "CREATE TABLE {}refers AS SELECT id FROM {}jobs WHERE 1 = 0".replace("refers AS", key(db)).as_str(),
    );
    db.sql("ALTER TABLE {}refers ADD FOREIGN KEY (id) REFERENCES {}jobs (id)");
    db.sql("INSERT INTO {}refers SELECT id FROM {}jobs");
    let engine = db.engine(&[(WAIT, "100")]);
    wait_until("bad health", || engine.health().completion == Progress::Failing);
    engine.client().enqueue_many(many(blocking, 1..20, &[])).unwrap();
    db.await_jobs_left(1);
    let health = engine.health();
    assert_eq!(health.completion, Progress::Failing);
    assert_mentions(health.last_error.unwrap().message, &[&id.to_string()]);

    db.sql("DELETE FROM {}refers");
    db.await_jobs_left(0);
    wait_until("good health", || engine.health().is_ok());
    db.journal.assert_each_started_once(0..20);

    /// A strict MySQL server refuses a table that has no primary key.
    fn key(db: &Db) -> &'static str {
        if db.flavor.mysql_like() { "refers (PRIMARY KEY (id)) AS" } else { "refers AS" }
    }
}

fn priority_decides_between_ready_jobs_and_due_timer_jobs(db: &Db) {
    let past = Utc::now() - Duration::from_secs(60);
    for (priority, first) in [(3, 0), (2, 10), (1, 20), (0, 30)] {
        let jobs = many(blocking, first..first + 10, &[]).into_iter().map(|job| job.priority(priority));
        db.enqueue_many(jobs.map(|job| if priority % 2 == 1 { job.at(past) } else { job }));
    }
    let _engine = db.engine(&[(MAX, "1"), (BATCH, "4"), (TIMER_BATCH, "4")]);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), Vec::from_iter(0..40));
}

fn an_engine_is_not_idle_while_a_join_is_about_to_start(db: &Db) {
    let engine = db.engine(&[]);
    for n in 0..30 {
        let members = engine.client().enqueue_many((0..5).map(|_| Blank)).unwrap();
        engine.client().enqueue(blocking(n, &[]).after_all(members)).unwrap();
        engine.wait_until_idle().unwrap();
        assert_eq!(db.journal.starts_of(n).len(), 1);
    }
}

fn an_engine_is_not_idle_while_suspects_wait(db: &Db) {
    db.enqueue_many(many(blocking, 0..4, &[Step::Sleep(30)]));
    db.sql("UPDATE {}jobs SET crashes = 3");
    db.engine(&[(BATCH, "10")]).wait_until_idle().unwrap();
    db.journal.assert_each_started_once(0..4);
}

/// Only the jobs in the killer's group are left to run alone after the next crash.
fn suspects_of_a_second_crash_run_in_small_groups(db: &Db) {
    db.enqueue_many(many(blocking, 0..16, &[Step::Gate]));
    db.sql("UPDATE {}jobs SET crashes = 2");
    let _engine = db.engine(&[(MAX, "16"), (BATCH, "16")]);
    db.journal.await_starts(4);
    wait_until("the others to be deferred", || db.counts().scheduled > 0);
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..16);
    assert_eq!(db.journal.most_at_once(), 4);
}

fn a_cancellation_reaches_the_same_instance_without_polling(db: &Db) {
    let engine = db.engine(&[&NO_POLLING[..], &[(LOCK, "3600000"), (TIMER_LOCK, "3600000")]].concat());
    cancel_a_job_and_a_firing(db, engine.client());
}

fn a_cancellation_reaches_another_instance_without_polling(db: &Db) {
    let _engine = db.engine(&[&NO_POLLING[..], &[(LOCK, "3600000"), (TIMER_LOCK, "3600000")]].concat());
    cancel_a_job_and_a_firing(db, db.client());
}

fn cancel_a_job_and_a_firing(db: &Db, client: &fusee::Client) {
    let job = client.enqueue(blocking(0, &[Step::Gate])).unwrap();
    db.journal.await_starts(1);
    assert!(client.jobs().cancel(job).unwrap());
    db.journal.await_marks(Mark::Ended, 1);

    let soon: Schedule = "R1/PT0.01S".parse().unwrap();
    let timer = client.timers().create(timer("blocking", 1, &[Step::Gate], soon)).unwrap();
    db.journal.await_starts(2);
    assert!(client.timers().cancel(timer).unwrap());
    db.journal.await_marks(Mark::Ended, 2);
}

fn the_slots_of_a_ports_last_jobs_are_swept(db: &Db) {
    let port = ListenerPort::new("port", "default").max_sessions(5);
    let engine = db.builder("a", &[(WAIT, "100"), (TIMER_WAIT, "100")]).port(port).open().unwrap();
    // The pruning thread sweeps as the engine starts, so a later round must be swept by something else.
    for _ in 0..2 {
        engine.client().enqueue(blocking(0, &[Step::Sleep(200)]).priority(1)).unwrap();
        db.await_jobs_left(0);
        let began = std::time::Instant::now();
        wait_until("the slots to go", || db.numbers("SELECT COUNT(*) AS n FROM {}slots") == [0]);
        assert!(began.elapsed() < Duration::from_secs(30));
    }
}
