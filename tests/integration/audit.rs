//! The audit that ends every test notices each kind of damage.

use std::time::Duration;

use crate::support::audit::{INVARIANTS, LATER_INVARIANTS};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [the_audit_names_each_broken_invariant],
}

fn the_audit_names_each_broken_invariant(db: &Db) {
    // The priorities tell the rows apart.
    let member = db.enqueue(blocking(0, &[]).after(Duration::from_secs(3600)).priority(1));
    db.enqueue_many([
        blocking(0, &[]).exclusive("order").priority(2),
        blocking(0, &[]).exclusive("order").priority(3),
        blocking(0, &[]).unique("invoice").priority(4),
        blocking(0, &[]).after_all([member]).priority(5),
        blocking(0, &[]).queue("q").priority(6),
    ]);
    db.sql(
        "INSERT INTO {}ports (queue, name, is_stopped, limits, throttle_state) VALUES ('q', 'p', 0, '{ }', '{ }')",
    );
    assert_eq!(db.violations(), [""; 0]);

    db.skip_audit();
    let damages = [
        "UPDATE {}jobs SET locked_until = 1 WHERE priority = 1",
        "UPDATE {}jobs SET owner = id, locked_until = 1 WHERE priority = 5",
        "UPDATE {}jobs SET series = '1' WHERE priority = 1",
        "UPDATE {}jobs SET exclusive_key = 'other' WHERE priority IN (1, 4)",
        "DELETE FROM {}nudges WHERE kind = 0",
        "UPDATE {}keys SET job_id = slot WHERE kind = 0",
        "DELETE FROM {}nudges",
        "UPDATE {}jobs SET owner = id, locked_until = 9000000000000000 WHERE priority = 6",
        "UPDATE {}jobs SET tenant = 'a' WHERE priority = 6",
        "INSERT INTO {}steps SELECT id, 1, 1, 1, 0, 1, 'a', NULL, NULL FROM {}jobs WHERE priority = 6",
        "INSERT INTO {}messages (job_id, child, sent_at, state, name, body) SELECT slot, slot, 1, 8, 'a', '0' FROM {}keys",
        "INSERT INTO {}results SELECT id, 1, 8, '0' FROM {}jobs WHERE priority = 1",
    ];
    let invariants = [&INVARIANTS[..], &LATER_INVARIANTS].concat();
    for (broken, damage) in damages.into_iter().enumerate() {
        db.sql(damage);
        let violations = db.violations();
        assert_eq!(violations.len(), broken + 1, "after {damage}: {violations:#?}");
        assert_mentions(&violations[broken], &[invariants[broken].0]);
    }
    assert_mentions(&db.violations()[0], &[&member.to_string()]);
}
