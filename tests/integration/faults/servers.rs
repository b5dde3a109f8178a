//! Servers' options, deadlocks and full disks, and transactions that diesel does not see.
//!
//! The shared servers run with strict options, so the rest of the suite covers most of those.

use fusee::{Action, JobFilter};
use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::connection::AnyConnection;
use crate::support::process::{Process, fusee, instance_command};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_transaction_that_was_begun_with_plain_sql_is_joined_and_left_open,
        long_errors_are_cut_between_characters,
        until_idle_serves_any_number_of_queue_names_and_patterns,
    ],
    servers: [the_engine_repeats_a_transaction_that_loses_a_deadlock],
    mysql_like: [a_callers_old_snapshot_is_not_rolled_back],
    mariadb: [many_tuned_instances_cannot_exhaust_the_memory_for_locks],
    sqlite: [a_full_disk_is_named_and_logged_once],
}

fn a_transaction_that_was_begun_with_plain_sql_is_joined_and_left_open(db: &Db) {
    let (client, mut connection) = (db.client(), db.connect());
    let earlier = db.enqueue(Blank);
    for (end, jobs, effects) in [("ROLLBACK", 1, 0), ("COMMIT", 3, 1)] {
        connection.run(&db.expand("BEGIN; INSERT INTO {}effects VALUES (1)"));
        // A plain job is one statement. The others take several, which must be all or nothing.
        for job in [blocking(0, &[]), blocking(1, &[]).unique("u"), blocking(2, &[]).exclusive("e")] {
            connection.enqueue(client, vec![job]).unwrap();
        }
        assert!(connection.within(client).jobs().cancel(earlier).unwrap());
        assert_eq!((db.counts().total(), db.effects().len()), (1, 0));
        connection.run(end);
        assert_eq!((db.counts().total(), db.effects().len()), (jobs, effects));
    }
    connection.enqueue(client, vec![blocking(3, &[]).unique("outside")]).unwrap();
    assert_eq!(db.counts().total(), 4);
}

/// The shared PostgreSQL database is SQL_ASCII, where text functions count bytes.
fn long_errors_are_cut_between_characters(db: &Db) {
    let _engine = db.engine(&[(RETRY, "R8/PT0S")]);
    let failing = |padding| blocking(0, &[Step::Fail(8, "x".repeat(padding) + &"€".repeat(20_000))]);
    for id in db.enqueue_many((0..3).map(failing)) {
        let failures = db.await_dead(id).failures;
        assert!((2..8).contains(&failures.len()) && failures.iter().all(|it| it.message.ends_with('€')));
    }
}

/// There are more names than SQLite takes bound values in one statement, and than PostgreSQL or MySQL do.
fn until_idle_serves_any_number_of_queue_names_and_patterns(db: &Db) {
    let names = Vec::from_iter((0..70_000).map(|n| format!("q{n}"))).join(",");
    let settings = format!("fusee.queues={names},bureau-*\nfusee.handler.blank.command=sleep 0.1");
    std::fs::write(db.folder().join("system.properties"), settings).unwrap();
    for queue in ["q69999", "bureau-7", "other"] {
        db.enqueue_many([(); 3].map(|()| fusee::NewJob::new(&Blank).queue(queue).exclusive(queue)));
    }
    assert!(Process::spawn(db, "run", fusee(db, &[]).args(["run", "--until-idle"])).await_exit().success());
    assert_eq!(
        Vec::from_iter(db.client().status().unwrap().queues.keys().map(ToString::to_string)),
        ["other"]
    );
}

fn the_engine_repeats_a_transaction_that_loses_a_deadlock(db: &Db) {
    let db = &db.on_own_server();
    let mut admin = db.server().admin();
    let set_patience = |admin: &mut dyn AnyConnection, time: &str| {
        if db.flavor.postgres() {
            admin.run(&format!("ALTER ROLE app SET deadlock_timeout = '{time}'"));
        }
    };
    set_patience(&mut *admin, "1h");
    let mut outsider = db.connect();
    set_patience(&mut *admin, "3s");
    db.enqueue_many([Blank, Blank]);
    // The victim is the lighter transaction on MySQL, and on PostgreSQL the first to look for a deadlock.
    let rows = Vec::from_iter((0..100).map(|n| format!("({n})"))).join(",");
    outsider.run(&db.expand(&format!("BEGIN; INSERT INTO {{}}effects VALUES {rows}")));
    let lock = |seq: u32| db.expand(&format!("SELECT 1 FROM {{}}jobs WHERE seq = {seq} FOR UPDATE"));
    let waiting = match db.flavor {
        Flavor::Postgres => "SELECT count(*) AS n FROM pg_locks WHERE NOT granted",
        Flavor::Mysql => "SELECT COUNT(*) AS n FROM performance_schema.data_lock_waits",
        _ => {
            "SELECT CAST(variable_value AS SIGNED) AS n FROM information_schema.global_status
             WHERE variable_name = 'Innodb_row_lock_current_waits'"
        }
    };
    outsider.run(&lock(2));
    std::thread::scope(|scope| {
        let engine = scope.spawn(|| db.client().jobs().apply_all(&JobFilter::default(), Action::Suspend));
        wait_until("the engine to wait", || admin.numbers(waiting) != [0]);
        outsider.run(&lock(1));
        outsider.run("COMMIT");
        assert_eq!(engine.join().unwrap().unwrap(), 2);
    });
}

fn a_callers_old_snapshot_is_not_rolled_back(db: &Db) {
    let (client, mut caller) = (db.client(), db.connect());
    let changed = db.enqueue(Blank);
    caller.begin();
    caller.run(&db.expand("INSERT INTO {}effects VALUES (1); SELECT COUNT(*) FROM {}jobs"));
    client.jobs().apply(changed, Action::SetPriority(1)).unwrap();
    let holder = db.enqueue(blocking(0, &[]).unique("u"));
    assert_eq!(caller.enqueue(client, vec![blocking(1, &[]).unique_replacing("u")]).unwrap(), [holder]);
    assert!(caller.within(client).jobs().cancel(changed).unwrap());
    caller.end(true);
    assert_eq!((db.effects(), db.counts().total()), (vec![1], 1));
}

/// A limit on the size of files stands in for the disk, because it needs no root.
fn a_full_disk_is_named_and_logged_once(db: &Db) {
    db.enqueue_many(many(blocking, 0..3, &[Step::StubbornGate]));
    let own = instance_command(db, "a", &[&SHORT_LOCKS[..], &[(MAX, "2")]].concat());
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$0\""]).arg(own.get_program());
    command.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let instance = Process::spawn(db, "a", &mut command);
    db.journal.await_starts(2);
    let limit = |bytes| {
        prlimit(Some(instance.id()), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap()
    };
    limit(Some(16 << 10));
    db.journal.open_gate();
    let long_expired = chrono::Utc::now() + 3 * LOCK_TIME;
    wait_until("the locks to be long expired", || chrono::Utc::now() > long_expired);
    let log = instance.log();
    assert_mentions(&log, &["saving outcomes failed", "the disk is full"]);
    assert!(!log.contains("works again") && log.lines().count() <= 6, "{log}");
    limit(None);
    db.await_jobs_left(0);
    wait_until("the recovery in the log", || instance.log().contains("saving outcomes works again"));
}

/// MariaDB keeps row locks in its buffer pool, and aborts if they fill that. A claim takes some for each row that it skips, so
/// the worst case is a long run of rows that another transaction holds.
fn many_tuned_instances_cannot_exhaust_the_memory_for_locks(db: &Db) {
    let db = &db.on_own_server();
    let (jobs, mut admin, mut holder) = (size(40_000, 400_000), db.server().admin(), db.connect());
    (0..jobs / 1000).for_each(|_| _ = db.enqueue_many((0..1000).map(|_| Blank)));
    holder.begin();
    holder.numbers(
        &db.expand(&format!("SELECT seq AS n FROM {{}}jobs ORDER BY seq LIMIT {} FOR UPDATE", jobs * 3 / 4)),
    );
    let tuned = [(BATCH, "4000"), (QUEUE, "8000"), (CORE, "1"), ("fusee.dataSource.maxConnections", "6")];
    let engines = Vec::from_iter((0..32).map(|n| db.builder(&n.to_string(), &tuned).open().unwrap()));
    let mut pages = |kind| {
        admin.numbers(&format!(
            "SELECT CAST(variable_value AS SIGNED) AS n FROM information_schema.global_status
             WHERE variable_name = 'Innodb_buffer_pool_pages_{kind}'"
        ))[0]
    };
    let (pool, mut peak) = (pages("total"), 0);
    let mut measure = || peak = peak.max(pages("misc"));
    wait_until("each instance to skip held rows", || {
        measure();
        engines.iter().all(|engine| engine.stats().claims > 0)
    });
    holder.end(false);
    wait_until("the jobs to finish", || {
        measure();
        engines.iter().map(|engine| engine.stats().finished).sum::<u64>() == jobs
    });
    assert!(peak < pool / 2, "locks took {peak} of {pool} pages");
}
