//! What operators and developers see: reasons, estimates, hooks, metadata and jobs from plain SQL.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use fusee::{
    Action, Context, Count, Hook, JobFilter, JobState, JobType, Metadata, NewJob, Outcome, PortState, Reason,
};
use parking_lot::Mutex;

use crate::cli::{exits_with, json_of};
use crate::support::process::fusee;
use crate::support::script::*;
use crate::support::server::find;
use crate::support::*;

crate::tests! {
    all: [
        every_job_says_why_it_has_not_run,
        a_large_table_is_estimated_and_its_short_lanes_are_exact,
        hooks_see_each_outcome_and_carry_metadata,
        the_databases_own_client_enqueues_with_plain_sql,
    ],
    sqlite: [a_bulk_delete_is_counted_and_needs_a_yes],
}

const HOUR: Duration = Duration::from_secs(3600);

fn every_job_says_why_it_has_not_run(db: &Db) {
    let stopped =
        [("fusee.listenerPort.p.destination", "q"), ("fusee.listenerPort.p.initialState", "stopped")];
    let engine =
        db.engine(&[&stopped[..], &[(CORE, "1"), (MAX, "1"), ("fusee.instanceName", "alpha")]].concat());
    let holder = db.enqueue(blocking(0, &[Step::Gate]).exclusive("order"));
    db.journal.await_starts(1);
    let job = || blocking(1, &[]);
    let ids = db.enqueue_many([
        job().after(HOUR),
        job().exclusive("order"),
        job().after_all([holder]),
        job().queue("q"),
        NewJob::from_json("unknown", "{}"),
        job(),
        job(),
        job(),
        job().priority(1),
    ]);
    db.client().jobs().apply(ids[5], Action::Suspend).unwrap();
    let reason = |id| db.client().jobs().explain(id).unwrap().unwrap();
    let expected = [
        Reason::NotDue { due_at: db.job(ids[0]).due_at },
        Reason::KeyHeld { key: "order".parse().unwrap(), holder },
        Reason::JoinIncomplete { members: Count::Exactly(1) },
        Reason::PortClosed { port: "p".parse().unwrap(), state: PortState::Stopped },
        Reason::NoInstance { job_type: "unknown".parse().unwrap(), queue: Default::default() },
        Reason::Suspended,
        Reason::InLine { ahead: Count::Exactly(1) },
        Reason::InLine { ahead: Count::Exactly(2) },
        Reason::InLine { ahead: Count::Exactly(0) },
    ];
    assert_eq!(Vec::from_iter(ids.iter().copied().map(reason)), expected);
    assert!(
        matches!(reason(holder), Reason::Locked { instance, name: Some(name), .. } if instance == engine.id() && name == "alpha")
    );
    let shown = exits_with(0, fusee(db, &[]).args(["jobs", "show", &ids[1].to_string()])).0;
    assert_mentions(shown, &[&format!("is held by the job {holder}")]);
    assert_eq!(
        db.client()
            .jobs()
            .count(&JobFilter { state: Some(JobState::Running), ..Default::default() }, 9)
            .unwrap(),
        Count::Exactly(1)
    );
    db.journal.open_gate();
}

fn a_large_table_is_estimated_and_its_short_lanes_are_exact(db: &Db) {
    db.enqueue_many((0..3).map(|_| blocking(0, &[]).after(HOUR)));
    // Finished jobs leave such gaps.
    if !db.flavor.postgres() {
        db.enqueue(Blank);
        db.sql("UPDATE {}jobs SET seq = 900000000 WHERE state = 0");
        db.sql(if db.flavor.sqlite() {
            "UPDATE sqlite_sequence SET seq = 900000000"
        } else {
            "ALTER TABLE {}jobs AUTO_INCREMENT = 900000001"
        });
    }
    for queue in ["a", "b", "b", "b"].repeat(10) {
        db.enqueue_many((0..10_000).map(|_| NewJob::new(&Blank).queue(queue)));
    }
    let status = json_of(fusee(db, &[]).arg("status"));
    assert_eq!((&status["scheduled"], &status["estimated"]), (&3.into(), &serde_json::json!(["ready"])));
    for (queue, jobs) in [("a", 100_000), ("b", 300_000)] {
        assert!(status["queues"][queue]["ready"].as_u64().unwrap().abs_diff(jobs) < 40_000, "{status}");
    }
    assert_mentions(exits_with(0, fusee(db, &[]).arg("status")).0, &["~", "estimate"]);
    assert_eq!(db.client().jobs().count(&JobFilter::default(), 1000).unwrap(), Count::AtLeast(1000));
}

#[derive(Clone, Default)]
struct Tracer(Arc<Mutex<Vec<String>>>);

impl Hook for Tracer {
    fn enqueueing(&self, job_type: &JobType, metadata: &mut Metadata) {
        metadata.insert("trace".into(), format!("{job_type}\0é"));
    }

    fn before(&self, context: &Context) {
        self.0.lock().push(format!("{:?}", context.metadata()));
        std::panic::resume_unwind(Box::new("a hook's own bug"));
    }

    fn after(&self, _: &Context, outcome: &Outcome, _: Duration) {
        self.0.lock().push(serde_json::to_value(outcome).unwrap()["kind"].as_str().unwrap().to_owned());
    }
}

fn hooks_see_each_outcome_and_carry_metadata(db: &Db) {
    let tracer = Tracer::default();
    let engine = db.builder("a", &[(RETRY, "R2/PT0S")]).hook(tracer.clone()).open().unwrap();
    for (n, make, steps, name, outcomes) in [
        (0, blocking as Maker, [fail(2)], "blocking", ["failed", "dead"]),
        (1, asynchronous, [Step::Snooze(1)], "async", ["snoozed", "finished"]),
        (2, transactional, [fail(1)], "transactional", ["failed", "finished"]),
    ] {
        engine.client().enqueue(make(n, &steps).metadata("own", "1")).unwrap();
        wait_until("both runs", || tracer.0.lock().len() == 4);
        let metadata = format!(r#"{{"own": "1", "trace": "{name}\0é"}}"#);
        assert_eq!(std::mem::take(&mut *tracer.0.lock()), [&metadata, outcomes[0], &metadata, outcomes[1]]);
    }
    let cancelled = engine.client().enqueue(blocking(3, &[Step::Gate])).unwrap();
    wait_until("its start", || tracer.0.lock().len() == 1);
    assert!(engine.client().jobs().cancel(cancelled).unwrap());
    wait_until("its end", || tracer.0.lock().len() == 2);
    assert_eq!(tracer.0.lock()[1], "interrupted");
    assert_mentions(blocking(0, &[]).metadata("a", "x".repeat(9000)).check().unwrap_err(), &["8 KiB"]);
}

fn sql_client(db: &Db, sql: &str) -> Command {
    let mut command = Command::new(find(["sqlite3", "psql", "mariadb", "mariadb"][db.flavor as usize]));
    match db.flavor {
        Flavor::Sqlite => command.args(["-cmd", ".timeout 60000"]).arg(db.folder().join("test.db")),
        Flavor::Postgres => command.args(["--no-psqlrc", &db.url, "-c"]),
        _ => command
            .args(["--no-defaults", "--default-character-set=utf8mb4", "-h127.0.0.1", "-uapp", "app"])
            .args(["-P", &db.server().port.to_string(), "-e"]),
    };
    command.arg(db.expand(&sql.replace("fusee_", "{}").replace("orders", "{}orders")));
    command
}

/// It runs the statements of docs/sql.md as they stand.
fn the_databases_own_client_enqueues_with_plain_sql(db: &Db) {
    db.client();
    db.sql("CREATE TABLE {}orders (id BIGINT PRIMARY KEY)");
    let section = |title: &str| {
        let (_, rest) = include_str!("../../docs/sql.md").split_once(title).unwrap();
        rest.split("```").nth(1).unwrap().trim_start_matches("sql").to_owned()
    };
    // Where there is a binary log, as on MySQL by default, a trigger takes a right that the application's user lacks.
    if db.flavor == Flavor::Mysql {
        db.server().admin().run("SET GLOBAL log_bin_trust_function_creators = 1");
    }
    let own = ["## SQLite", "## PostgreSQL", "## MySQL", "## MySQL"][db.flavor as usize];
    for sql in [&section("# Enqueueing"), &section(own), "INSERT INTO orders VALUES (8)"] {
        exits_with(0, &mut sql_client(db, sql));
    }
    let insert = |values| {
        sql_client(
            db,
            &format!("INSERT INTO fusee_inbox (job_type, payload, retry, unique_key) VALUES {values}"),
        )
    };
    assert!(!insert("('x', 'not JSON', NULL, NULL)").output().unwrap().status.success());
    exits_with(0, &mut insert("('x', '1', 'often', NULL), ('x', '\"é\"', NULL, 'k'), ('x', '3', NULL, 'k')"));
    assert_eq!((db.counts().ready, db.counts().scheduled), (5, 1));

    let programs = ["send-receipt", "x"].map(|name| format!("fusee.handler.{name}.command"));
    let output = exits_with(
        0,
        fusee(db, &programs.each_ref().map(|key| (key.as_str(), "cat"))).args(["run", "--until-idle"]),
    )
    .0;
    let mut payloads: Vec<_> = output.lines().map(|line| line.replace(' ', "")).collect();
    payloads.sort();
    assert_eq!(payloads, ["\"é\"", r#"{"order":7}"#, r#"{"order":8}"#]);
    let refused = db.job(db.dead_letters()[0]);
    assert_eq!(refused.payload, "1");
    assert_mentions(&refused.failures[0].message, &["inbox", "often"]);
    let by_key = JobFilter { business_key: "7".parse().ok(), ..JobFilter::default() };
    let reminder = db.client().jobs().find(&by_key, None, 9).unwrap().remove(0);
    assert!((55..=60).contains(&(reminder.due_at - chrono::Utc::now()).num_minutes()), "{reminder:?}");
}

fn a_bulk_delete_is_counted_and_needs_a_yes(db: &Db) {
    let engine = db.engine(&[]);
    db.enqueue_many(many(blocking, 0..3, &[Step::GiveUp])).into_iter().for_each(|id| drop(db.await_dead(id)));
    drop(engine);
    db.enqueue(Blank);
    assert_eq!(json_of(fusee(db, &[]).args(["jobs", "dead"]))[0]["count"]["exactly"], 3);
    assert_mentions(
        exits_with(2, fusee(db, &[]).args(["jobs", "delete", "--all"])).1,
        &["delete 3 ", "--yes"],
    );
    assert_eq!(
        json_of(fusee(db, &[]).args(["jobs", "delete", "--cause", "hopeless", "--yes"]))["changed"],
        3
    );
    assert_mentions(
        exits_with(0, fusee(db, &[]).args(["completions", "bash"])).0,
        &["complete ", "--until-idle"],
    );
}
