//! Rows in the inbox that are awkward to take in. Each holds up only itself.

use fusee::{NewJob, Progress};

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        the_deepest_payload_passes_and_bad_json_does_not,
        a_row_that_cannot_be_taken_shows_in_health_and_stops_no_other,
    ],
    sqlite: [bytes_that_are_not_utf8_make_a_dead_letter],
    postgres: [bytes_that_are_not_utf8_make_a_dead_letter],
    servers: [a_row_whose_unique_key_is_held_stops_no_other],
}

fn insert(db: &Db, values: &str) {
    db.client();
    db.sql(&format!("INSERT INTO {{}}inbox (job_type, payload, unique_key) VALUES {values}"));
}

fn in_inbox(db: &Db) -> i64 {
    db.numbers("SELECT COUNT(*) AS n FROM {}inbox")[0]
}

fn the_deepest_payload_passes_and_bad_json_does_not(db: &Db) {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    for depth in [31, 32, 101, 128, 129] {
        insert(db, &format!("('unhandled', '{}', NULL)", nested(depth)));
    }
    let bad = db.expand("INSERT INTO {}inbox (job_type, payload) VALUES ('unhandled', '[1')");
    assert!(db.connect().batch_execute(&bad).is_err());
    let _engine = db.engine(&[]);
    wait_until("the inbox to empty", || in_inbox(db) == 0);
    assert_eq!((db.counts().ready, db.counts().dead), (4, 1));
    assert_mentions(&db.job(db.dead_letters()[0]).failures[0].message, &["128 levels"]);
}

/// MySQL and MariaDB refuse such bytes at the insert.
fn bytes_that_are_not_utf8_make_a_dead_letter(db: &Db) {
    let bad =
        if db.flavor.sqlite() { "CAST(x'22e922' AS TEXT)" } else { "convert_from('\\x22e922', 'SQL_ASCII')" };
    insert(db, &format!("({bad}, '1', NULL), ('blank', '1', {bad}), ('blank', 'null', NULL)"));
    assert_eq!(db.counts().ready, 3);
    let _engine = db.engine(&[]);
    db.await_jobs_left(2);
    let causes = db.dead_letters().into_iter().map(|id| db.job(id).failures.remove(0).message);
    assert_eq!(causes.filter(|cause| cause.contains("not UTF-8")).count(), 2);
}

fn a_row_that_cannot_be_taken_shows_in_health_and_stops_no_other(db: &Db) {
    insert(db, &["('blank', 'null', NULL)"; 9].join(","));
    let third = db.numbers("SELECT seq AS n FROM {}inbox ORDER BY seq")[2];
    let refer = match db.flavor {
        Flavor::Sqlite => {
            "CREATE TRIGGER {}refer BEFORE DELETE ON {}inbox WHEN OLD.seq = THIRD BEGIN SELECT RAISE(ABORT, 'kept'); END"
        }
        _ => {
            "CREATE TABLE {}refer (seq BIGINT PRIMARY KEY, FOREIGN KEY (seq) REFERENCES {}inbox (seq));
             INSERT INTO {}refer VALUES (THIRD)"
        }
    };
    db.sql(&refer.replace("THIRD", &third.to_string()));
    let engine = db.engine(&[]);
    wait_until("the other rows", || engine.stats().finished == 8);
    wait_until("bad health", || engine.health().acquisition == Progress::Failing);
    assert_mentions(engine.health().last_error.unwrap().message, &["inbox", &format!("seq {third}")]);
    db.sql(if db.flavor.sqlite() { "DROP TRIGGER {}refer" } else { "DELETE FROM {}refer" });
    db.await_jobs_left(0);
    wait_until("health to recover", || engine.health().is_ok());
}

fn a_row_whose_unique_key_is_held_stops_no_other(db: &Db) {
    db.keep_to_one_node();
    let mut caller = db.connect();
    caller.begin();
    caller.enqueue(db.client(), vec![NewJob::new(&Blank).unique("7")]).unwrap();
    insert(db, &Vec::from_iter((0..200).map(|n| format!("('blank', 'null', '{n}')"))).join(","));
    let engine = db.engine(&[]);
    wait_until("the other rows", || engine.stats().finished == 199);
    assert_eq!((in_inbox(db), engine.health().last_error.map(|it| format!("{it:?}"))), (1, None));
    caller.end(false);
    wait_until("the held row", || engine.stats().finished == 200);
}
