//! Other people's transactions, and too few connections.

use std::time::{Duration, Instant};

use diesel::connection::SimpleConnection;
use diesel::r2d2::{ConnectionManager, Pool};
use fusee::JobState;

use crate::support::connection::with_connection_type;
use crate::support::journal::Mark;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [a_job_in_an_open_transaction_starts_after_its_commit_or_never, two_connections_serve_sixteen_handlers],
    servers: [
        a_row_that_an_outsider_holds_stops_nothing_else,
        a_turn_that_is_never_given_up_stops_no_large_claim,
        producers_and_instances_on_a_near_empty_table_do_not_deadlock,
        a_transaction_that_was_lost_on_the_way_commits_nothing,
    ],
}

fn a_job_in_an_open_transaction_starts_after_its_commit_or_never(db: &Db) {
    // PostgreSQL announces the commit. Elsewhere a poll finds it.
    let engine = db.engine(if db.flavor.postgres() { &NO_POLLING } else { &[] });
    let mut connection = db.connect();
    for (n, commit) in [(0, false), (1, true)] {
        connection.begin();
        connection.enqueue(engine.client(), vec![blocking(n, &[])]).unwrap();
        let began = Instant::now();
        if db.flavor.servers() {
            // A later job runs first, so the acquisition thread has moved past the open one's place.
            engine.client().enqueue(blocking(10 + n, &[])).unwrap();
            wait_until("the later job", || !db.journal.starts_of(10 + n).is_empty());
        }
        wait_until("two seconds", || began.elapsed() >= Duration::from_secs(2));
        assert!(db.journal.starts_of(n).is_empty());
        connection.end(commit);
    }
    db.await_jobs_left(0);
    assert_eq!([0, 1].map(|n| db.journal.starts_of(n).len()), [0, 1]);
}

fn two_connections_serve_sixteen_handlers(db: &Db) {
    let settings =
        [&SHORT_LOCKS[..], &[("fusee.dataSource.maxConnections", "2"), (RETRY, "R2/PT0S"), (BATCH, "16")]]
            .concat();
    for (first, has_own_pool) in [(0, true), (16, false)] {
        let builder = db.builder("a", &settings);
        let engine = match has_own_pool {
            true => builder.open(),
            false => with_connection_type!(db.url, C => {
                builder.pool(Pool::builder().max_size(2).build(ConnectionManager::<C>::new(&db.url)).unwrap()).open()
            }),
        };
        let child = |n| if db.flavor.sqlite() { Step::Child(100 + n) } else { Step::DetachedChild(100 + n) };
        // Together they take longer than a lock lasts.
        db.enqueue_many((first..first + 16).map(|n| transactional(n, &[child(n), Step::Sleep(70), fail(1)])));
        db.await_jobs_left(0);
        // Each job was claimed once for each of its attempts, so no lock lapsed.
        assert!((first..first + 16).all(|n| db.journal.starts_of(n).len() == 2));
        assert_eq!(engine.unwrap().stats().conflicts, 0);
    }
    assert_eq!(db.effects(), (0..32).collect::<Vec<_>>());
}

fn a_row_that_an_outsider_holds_stops_nothing_else(db: &Db) {
    db.keep_to_one_node();
    let running = db.enqueue_many(many(blocking, 0..5, &[Step::Gate]));
    let engine = db.engine(&[(MAX, "5"), (WAIT, "100")]);
    db.journal.await_starts(5);
    let ready = db.enqueue_many(many(blocking, 5..100, &[]))[0];
    let mut outsider = db.connect();
    outsider.begin();
    // On MySQL, the second locks only an entry of the index on `id`.
    let share = if db.flavor.postgres() { "FOR SHARE" } else { "LOCK IN SHARE MODE" };
    for (id, lock) in [(running[0], "FOR UPDATE"), (running[1], share), (ready, "FOR UPDATE")] {
        let id = uuid::Uuid::from(id).simple();
        let literal = if db.flavor.postgres() { format!("'{id}'") } else { format!("0x{id}") };
        assert_eq!(
            outsider
                .numbers(&db.expand(&format!("SELECT seq AS n FROM {{}}jobs WHERE id = {literal} {lock}")))
                .len(),
            1
        );
    }
    db.journal.open_gate();
    db.await_jobs_left(3);
    assert_eq!([running[0], ready].map(|id| db.job(id).state), [JobState::Running, JobState::Ready]);
    assert_eq!(db.journal.marked(Mark::Ended).len(), 99);
    assert!(engine.health().last_error.is_none(), "{:?}", engine.health());
    outsider.end(true);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..100);
}

/// MySQL's default is REPEATABLE READ, whose gap locks make deadlocks likeliest when the table is nearly empty.
fn producers_and_instances_on_a_near_empty_table_do_not_deadlock(db: &Db) {
    const JOBS_EACH: u32 = 60;
    let settings = [(WAIT, "5"), (TIMER_WAIT, "5"), (MAX, "4"), (RETRY, "R1/PT0S")];
    let engines = ["a", "b", "c", "d"].map(|name| db.builder(name, &settings).open().unwrap());
    std::thread::scope(|scope| {
        for first in (0..8).map(|producer| producer * JOBS_EACH) {
            scope.spawn(move || {
                let mut connection = db.connect();
                for n in first..first + JOBS_EACH {
                    let job = EACH_KIND[n as usize % 3](n, &[]);
                    connection.begin();
                    connection
                        .enqueue(db.client(), vec![if n % 4 == 0 { job.after(Duration::ZERO) } else { job }])
                        .unwrap();
                    connection.end(true);
                }
            });
        }
    });
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..8 * JOBS_EACH);
    let errors: Vec<_> = engines.iter().filter_map(|engine| engine.health().last_error).collect();
    assert!(errors.is_empty(), "{errors:?}");
}

/// PostgreSQL aborts a transaction at any error. MySQL rolls one back at a deadlock, as this `ROLLBACK` does.
fn a_transaction_that_was_lost_on_the_way_commits_nothing(db: &Db) {
    let mishap = if db.flavor.postgres() { "SELECT 1 / 0" } else { "ROLLBACK" };
    let steps = [mishap.to_owned(), db.expand("INSERT INTO {}effects VALUES (1)")].map(Step::Careless);
    let id = db.enqueue(transactional(0, &steps));
    let _engine = db.engine(&[(RETRY, "R2/PT0S")]);
    // On Galera, a rollback that the server does not explain counts as a crash, and only the last of those uses an attempt.
    assert_eq!((db.await_dead(id).attempts, db.effects()), (if db.is_on_cluster() { 1 } else { 2 }, vec![]));

    let result = with_connection_type!(db.url, C => db.client().transaction(|connection: &mut C| {
        let id = db.client().within(connection).enqueue(Blank);
        let _ = connection.batch_execute(mishap);
        id
    }));
    assert!(result.is_err());
}

fn a_turn_that_is_never_given_up_stops_no_large_claim(db: &Db) {
    db.enqueue_many((0..300).map(|_| Blank));
    let mut frozen = db.connect();
    frozen.begin();
    frozen.run(&db.expand(match db.flavor.postgres() {
        true => "SELECT pg_advisory_xact_lock('{}jobs'::regclass::oid::integer, 0)",
        false => "UPDATE {}locks SET touched_at = 1 WHERE id = 10",
    }));
    let _engine = db.engine(&[(BATCH, "200"), (MAX, "200")]);
    db.await_jobs_left(0);
}
