//! Awkward text, large numbers and large tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::SqliteConnection;
use diesel::r2d2::{ConnectionManager, CustomizeConnection, Pool};
use diesel::sqlite::ProgressDecision;
use fusee::{JobState, NewJob, RetryPolicy};

use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        awkward_text_round_trips_or_is_refused_before_the_database_sees_it,
        large_counts_and_far_dates_neither_overflow_nor_shift,
        a_claim_reads_little_although_the_statistics_say_the_table_is_empty,
        a_backlog_of_the_largest_payloads_takes_bounded_memory,
        programs_with_the_largest_payloads_stay_within_the_stated_memory,
    ],
    postgres: [a_database_that_cannot_hold_all_text_is_refused],
}

fn awkward_text_round_trips_or_is_refused_before_the_database_sees_it(db: &Db) {
    let name = "😀 '\"\\ %_ ? {jobs}; DROP TABLE x --";
    let text = format!("{name} \0 \u{1e} \u{ffff} \n");
    let mut connection = db.connect();
    db.client();
    connection.begin();
    for job in
        [blocking(0, &[]).queue("a\0b"), NewJob::from_json("a\0b", "1"), NewJob::from_json("t", "\"\0\"")]
    {
        connection.enqueue(db.client(), vec![job]).unwrap_err();
    }
    let failing = |message: String| {
        blocking(0, &[Step::Fail(9, message)]).queue(name).retry(RetryPolicy::fixed(4, Duration::ZERO))
    };
    let jobs =
        vec![failing(text.clone()), failing("€\u{1}".repeat(50_000)), NewJob::from_json(name, r#""\ud800""#)];
    let ids = connection.enqueue(db.client(), jobs).unwrap();
    connection.end(true);

    let _engine = db.engine(&[]);
    let (short, long, unknown) = (db.await_dead(ids[0]), db.await_dead(ids[1]), db.job(ids[2]));
    assert_eq!(
        (short.queue.as_str(), unknown.job_type.as_str(), &*unknown.payload),
        (name, name, r#""\ud800""#)
    );
    assert_eq!(short.failures[3].message, text.replace(['\0', '\u{1e}'], "\u{fffd}"));
    let last = long.failures.last().unwrap();
    assert_eq!((last.attempt, last.message.len()), (4, 64 << 10));
}

fn large_counts_and_far_dates_neither_overflow_nor_shift(db: &Db) {
    let veteran =
        db.enqueue(blocking(0, &[fail(u32::MAX)]).retry(RetryPolicy::forever(Duration::from_secs(3600))));
    let spent = db.enqueue(blocking(1, &[fail(u32::MAX)]));
    db.sql("UPDATE {}jobs SET attempts = 9999");
    // The second would be 02:30 on a day when the servers' zone skips that hour.
    let dates = [
        "2040-01-01T00:00:00.000001Z",
        "2040-03-11T02:30:00Z",
        "2040-03-11T07:30:00Z",
        "9999-12-31T23:59:59Z",
    ];
    let dates = dates.map(|date| date.parse::<DateTime<Utc>>().unwrap());
    let timers = db.enqueue_many(dates.map(|date| blocking(2, &[]).at(date)));
    db.enqueue(blocking(3, &[]).at(DateTime::<Utc>::MIN_UTC));
    assert_eq!(db.enqueue_many((0..100_000).map(|_| Blank)).len(), 100_000);
    assert_eq!(db.counts().ready, 100_003);

    db.engine(&[(BATCH, "2000"), (QUEUE, "6000")]).wait_until_idle().unwrap();
    assert_eq!(
        [veteran, spent].map(|id| db.job(id)).map(|job| (job.attempts, job.state)),
        [(10_000, JobState::Scheduled), (10_000, JobState::Dead)]
    );
    assert_eq!(timers.iter().map(|&id| db.job(id).due_at).collect::<Vec<_>>(), dates);
    db.journal.assert_each_started_once([0, 1, 3]);
}

/// Counts the steps of SQLite's virtual machine, which are several for each row that it reads.
#[derive(Debug)]
struct CountSteps(Arc<AtomicI64>);

impl CustomizeConnection<SqliteConnection, diesel::r2d2::Error> for CountSteps {
    fn on_acquire(&self, connection: &mut SqliteConnection) -> Result<(), diesel::r2d2::Error> {
        let steps = self.0.clone();
        connection.on_progress(10.try_into().unwrap(), move || {
            steps.fetch_add(1, Relaxed);
            ProgressDecision::Continue
        });
        Ok(())
    }
}

/// Inserts 300,000 jobs (at full size, a million), half of them of a type that nobody handles.
fn insert_a_backlog(db: &Db) {
    let thousands = size(300, 1_000);
    let id = match db.flavor {
        Flavor::Sqlite => "unhex(printf('%032x', a.n * 1000 + b.n))",
        Flavor::Postgres => "lpad(to_hex(a.n * 1000 + b.n), 32, '0')::uuid",
        _ => "UNHEX(LPAD(HEX(a.n * 1000 + b.n), 32, '0'))",
    };
    db.sql(&format!(
        "INSERT INTO {{}}jobs (id, state, queue, job_type, priority, due_at, payload)
         WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < 999)
         SELECT {id}, 0, 'default', CASE WHEN a.n < 500 THEN 'unknown' ELSE 'blocking' END, 0, 1,
             '{{\"n\":1,\"steps\":[\"Gate\"]}}'
         FROM numbers a CROSS JOIN numbers b WHERE b.n < {thousands} ORDER BY a.n, b.n"
    ));
}

fn a_claim_reads_little_although_the_statistics_say_the_table_is_empty(db: &Db) {
    let db = &db.on_own_server();
    let steps = Arc::<AtomicI64>::default();
    let mut builder = db.builder(
        "a",
        &[(MAX, "30"), NO_POLLING[0], NO_POLLING[1], (SHUTDOWN_WAIT, "PT0S"), (RETRY, "R2/PT0S")],
    );
    let (freeze_statistics, rows_read) = match db.flavor {
        Flavor::Sqlite => {
            let pool = Pool::builder().connection_customizer(Box::new(CountSteps(steps.clone())));
            builder = builder.pool(pool.build(ConnectionManager::new(&db.url)).unwrap());
            ("ANALYZE", "SELECT 0 AS n")
        }
        Flavor::Postgres => (
            "ALTER TABLE {}jobs SET (autovacuum_enabled = false); ANALYZE {}jobs",
            "SELECT ((SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes))::bigint AS n",
        ),
        flavor => (
            "ALTER TABLE {}jobs STATS_AUTO_RECALC = 0; ANALYZE TABLE {}jobs",
            if flavor == Flavor::Mysql {
                "SELECT CAST(SUM(variable_value) AS SIGNED) AS n FROM performance_schema.global_status WHERE variable_name LIKE 'Handler_read%'"
            } else {
                "SELECT CAST(SUM(variable_value) AS SIGNED) AS n FROM information_schema.global_status WHERE variable_name LIKE 'Handler_read%'"
            },
        ),
    };
    let cost = || db.numbers(rows_read)[0] + steps.load(Relaxed);
    db.sql(freeze_statistics);
    let engine = builder.open().unwrap();
    // The statements get their plans while the table is small. These jobs need none of the threads.
    let exercise = |first: u32| {
        let finished = engine.stats().finished;
        // With two priorities they go through acquisition, which then finds the backlog too.
        let jobs = (first..first + 12).map(|n| asynchronous(n, &[fail(1)]).priority((n % 2) as i32));
        engine.client().enqueue_many(jobs).unwrap();
        wait_until("the exercise", || engine.stats().finished == finished + 12);
    };
    exercise(100);
    insert_a_backlog(db);
    let before = cost();
    exercise(200);
    wait_until("the threads to be busy", || db.journal.starts_of(1).len() >= 30);
    engine.shutdown();
    if db.flavor.postgres() {
        wait_until("the statistics", || {
            db.numbers("SELECT n_tup_del AS n FROM pg_stat_user_tables WHERE relname = '{}jobs'") == [24]
        });
    }
    let cost = cost() - before;
    assert!((1..100_000).contains(&cost), "it read {cost} rows");
}

fn a_backlog_of_the_largest_payloads_takes_bounded_memory(db: &Db) {
    const JOBS: u32 = 32;
    let steps = [Step::Gate, Step::Carry("x".repeat((8 << 20) - 50))];
    let jobs = [asynchronous(0, &steps), blocking(0, &steps)];
    jobs.iter().cycle().take(JOBS as usize).for_each(|job| _ = db.enqueue(job.clone()));
    let instance = Process::instance(db, "a", &[(BATCH, "100"), ("fusee.maxAsyncHandlers", "1000")]);
    db.journal.await_starts(10);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.journal.order().len(), JOBS as usize);
    assert_within_the_stated_memory(&instance);
}

fn assert_within_the_stated_memory(process: &Process) {
    // The process's code and libraries are resident too, and are no payload.
    let peak = process.status("VmHWM") - process.status("RssFile");
    assert!(peak < 192 << 10, "{peak} KiB");
}

fn programs_with_the_largest_payloads_stay_within_the_stated_memory(db: &Db) {
    let job = NewJob::from_json("job", format!("\"{}\"", "x".repeat((8 << 20) - 2)));
    (0..32).for_each(|_| _ = db.enqueue(job.clone()));
    // The program reads nothing, so the engine holds its payload for as long as it runs.
    let command = "sh -c 'echo >> starts; until test -e gate; do sleep 0.1; done'";
    let engine = Process::spawn(db, "run", fusee(db, &[(crate::cli::COMMAND, command)]).arg("run"));
    wait_until("the budget to fill", || crate::cli::read(db, "starts").len() >= 10);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_within_the_stated_memory(&engine);
}

fn a_database_that_cannot_hold_all_text_is_refused(db: &Db) {
    db.server()
        .admin()
        .run(&db.expand("CREATE DATABASE {}latin OWNER app ENCODING 'LATIN1' TEMPLATE template0"));
    let url = format!("{}{}latin", db.url.strip_suffix("app").unwrap(), db.prefix);
    assert_mentions(db.builder("a", &[(URL, &url)]).open().err().unwrap(), &["LATIN1", "UTF8"]);
}
