//! Writes that the database refuses or holds up.

use chrono::Utc;

use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [an_outcome_that_cannot_be_saved_shows_in_health_and_stops_no_other],
    sqlite: [a_write_lock_held_past_the_lock_time_revokes_no_lock_in_a_port],
}

fn an_outcome_that_cannot_be_saved_shows_in_health_and_stops_no_other(db: &Db) {
    // Its priority tells the SQL below which job to refer to.
    let stuck = db.enqueue(blocking(0, &[Step::Gate]).priority(1));
    db.enqueue_many(many(blocking, 1..5, &[Step::Gate]));
    db.sql(&if db.flavor.sqlite() {
        "CREATE TRIGGER {}refer BEFORE DELETE ON {}jobs WHEN OLD.priority = 1 BEGIN SELECT RAISE(ABORT, 'kept'); END"
            .to_owned()
    } else {
        let id_type = if db.flavor.postgres() { "uuid" } else { "BINARY(16)" };
        format!(
            "CREATE TABLE {{}}refer (id {id_type} PRIMARY KEY, FOREIGN KEY (id) REFERENCES {{}}jobs (id));
             INSERT INTO {{}}refer SELECT id FROM {{}}jobs WHERE priority = 1"
        )
    });
    let engine = db.engine(&[QUICK_POLLS[0], QUICK_POLLS[1], (LOCK, "5000")]);
    db.journal.await_starts(5);
    db.journal.open_gate();
    wait_until("an error", || engine.health().last_error.is_some());
    db.enqueue_many(many(blocking, 5..20, &[]));
    db.await_jobs_left(1);
    assert!(db.state(stuck).is_some() && (1..20).all(|n| db.journal.starts_of(n).len() == 1));
    wait_until("health to name the job", || {
        engine.health().last_error.is_some_and(|error| error.message.contains(&stuck.to_string()))
    });

    db.sql(if db.flavor.sqlite() { "DROP TRIGGER {}refer" } else { "DELETE FROM {}refer" });
    db.await_jobs_left(0);
    wait_until("health to recover", || engine.health().is_ok());
}

fn a_write_lock_held_past_the_lock_time_revokes_no_lock_in_a_port(db: &Db) {
    let port = [("fusee.listenerPort.p.destination", "q"), ("fusee.listenerPort.p.maxSessions", "3")];
    let settings = [&STEADY_LOCKS[..], &port].concat();
    let job = |n| blocking(n, &[Step::Gate]).queue("q");
    let member = db.enqueue(Blank);
    db.enqueue_many([job(0), job(1).exclusive("order"), job(2).after_all([member])]);
    let _owner = Process::instance(db, "a", &settings);
    db.journal.await_starts(3);
    // These jobs keep every instance asking the full port, so that claims race the owner's renewal.
    db.enqueue_many([job(3), job(4).exclusive("order"), job(5)]);
    let _peers = ["b", "c"].map(|name| Process::instance(db, name, &settings));
    db.await_instances(3);
    let mut hog = db.connect();
    for _ in 0..2 {
        hog.run("BEGIN IMMEDIATE");
        let release_at = Utc::now() + STEADY_LOCK_TIME * 9 / 8;
        wait_until("the locks to expire", || Utc::now() > release_at);
        hog.run("COMMIT");
        let renewed_past = (release_at + STEADY_LOCK_TIME * 11 / 8).timestamp_micros();
        wait_until("renewals past the peers' grace", || {
            assert_eq!(db.journal.events().len(), 3, "a job was stopped or let in: {:?}", db.journal.order());
            db.numbers("SELECT min(locked_until) AS n FROM {}jobs WHERE locked_until > 0")[0] > renewed_past
        });
    }
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..6);
}
