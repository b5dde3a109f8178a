//! The rows that jobs have in other tables. They go with their jobs, and those of a later release stay.

use std::time::Duration;

use fusee::JobState;

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        cancelled_jobs_leave_no_rechecks_for_their_due_times,
        the_finished_jobs_of_a_port_leave_no_slots,
        rechecks_of_an_unknown_kind_stay_and_stop_nothing,
    ],
}

#[track_caller]
fn await_empty_side_tables(db: &Db) {
    let mut connection = db.connect();
    for table in ["nudges", "keys", "slots", "admissions"].map(|name| format!("{}{name}", db.prefix)) {
        if connection.has_table(&table) {
            let count = format!("SELECT count(*) AS n FROM {table}");
            wait_until(&format!("{table} to be empty"), || connection.numbers(&count) == [0]);
        }
    }
}

fn cancelled_jobs_leave_no_rechecks_for_their_due_times(db: &Db) {
    let _engine = db.engine(&QUICK_POLLS);
    let ids = db.enqueue_many((0..6).map(|n| {
        let job = blocking(n, &[]).after(Duration::from_secs(3600 + u64::from(n / 2)));
        job.exclusive(format!("order {}", n % 3)).unique(n.to_string()).business_key("7")
    }));
    db.let_instances_look();
    assert!(ids.into_iter().all(|id| db.client().jobs().cancel(id).unwrap()));
    await_empty_side_tables(db);
}

fn the_finished_jobs_of_a_port_leave_no_slots(db: &Db) {
    let port = [("fusee.listenerPort.p.destination", "q"), ("fusee.listenerPort.p.maxSessions", "4")];
    let _engine = db.engine(&[QUICK_POLLS, port].concat());
    db.enqueue_many((0..9).map(|n| EACH_KIND[n as usize % 3](n, &[]).queue("q")));
    db.await_jobs_left(0);
    await_empty_side_tables(db);
}

fn rechecks_of_an_unknown_kind_stay_and_stop_nothing(db: &Db) {
    // So many rows would fill a whole round of rechecks, and they are due before any other.
    const UNKNOWN: usize = 600;
    let member = db.enqueue(blocking(0, &[Step::Gate]).exclusive("order"));
    let join = db.enqueue(blocking(1, &[]).after_all([member]).exclusive("order"));
    let rows = vec![format!("(99, '{join}', 1, 'from a later release')"); UNKNOWN].join(", ");
    db.sql(&format!("INSERT INTO {{}}nudges (kind, names, due_at, note) VALUES {rows}"));
    let engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(1);
    assert_eq!(db.state(join), Some(JobState::Waiting));
    db.journal.open_gate();
    db.await_jobs_left(0);
    wait_until("the engine to be idle", || engine.is_idle().unwrap());
    assert_eq!(db.journal.order(), [0, 1]);
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}nudges WHERE kind = 99"), [UNKNOWN as i64]);
    assert!(engine.health().last_error.is_none(), "{:?}", engine.health());
}
