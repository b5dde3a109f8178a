//! Databases as released schema versions left them still open, whole, and run to their ends.

use std::sync::Arc;

use fusee::{
    Action, Engine, Handler, Job, JobFilter, JobId, JobState, Migration, PortState, Schedule, Tables,
    Workflow,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::cli::exits_with;
use crate::support::process::fusee;
use crate::support::*;

crate::tests! {
    all: [
        version_1_opens_and_runs_to_the_end,
        version_2_opens_and_runs_to_the_end,
        the_printed_upgrade_can_be_applied_by_hand,
        an_upgrade_can_be_cut_off_after_any_statement,
        an_upgrade_stops_the_statements_of_the_first_release,
    ],
}

/// Its name, which is also its business key.
#[derive(Serialize, Deserialize)]
struct Step(String);

impl Job for Step {
    const TYPE: &str = "step";
}

/// A workflow that adds a signal to the value of its first step, after a child if it is true.
#[derive(Serialize, Deserialize)]
struct Sum(bool);

impl Job for Sum {
    const TYPE: &str = "sum";
}

/// In the dumps, the first step has given 41.
fn sum(first: u32) -> Handler {
    Handler::workflow(move |Sum(has_child), flow: Workflow| async move {
        let first: u32 = flow.step("first", |_| async { Ok(first) }).await?;
        if has_child {
            flow.run::<()>("child", Step("child".into())).await?;
        }
        Ok(first + flow.signal::<u32>("number").await?)
    })
}

fn load(db: &Db, version: u32) {
    let name = if db.flavor.mysql_like() { "mysql" } else { db.flavor.name() };
    let dump = std::fs::read_to_string(format!("tests/dumps/v{version}/{name}.sql")).unwrap();
    db.connect().run(&dump.replace(&format!("v{version}_"), &db.prefix));
}

fn id_of(db: &Db, name: &str) -> JobId {
    let filter = JobFilter { business_key: name.parse().ok(), ..JobFilter::default() };
    db.client().jobs().find(&filter, None, 1).unwrap()[0].id
}

fn version_1_opens_and_runs_to_the_end(db: &Db) {
    load(db, 1);
    run_to_the_end(db, &[]);
}

/// It has the jobs of version 1, and what only version 2 can hold.
fn version_2_opens_and_runs_to_the_end(db: &Db) {
    load(db, 2);
    let (client, parked) = (db.client(), id_of(db, "parked"));
    let result = |id| client.wait_for::<u32>(id, None).unwrap();
    assert_eq!(result(id_of(db, "summed")), 43);
    assert_eq!(client.tenants().get("acme").unwrap().settings.weight, 3);
    run_to_the_end(db, &["child", "key-timer", "tenant"]);
    assert_eq!(result(parked), 42);
}

fn the_printed_upgrade_can_be_applied_by_hand(db: &Db) {
    load(db, 1);
    let print =
        |from, status| exits_with(status, fusee(db, &[]).args(["migrate", "--print", "--from", from]));
    assert_mentions(print("3", 2).1, &["the latest schema version is 2"]);
    let unsafe_updates = if db.flavor.mysql_like() { "SET sql_safe_updates = 0;\n" } else { "" };
    db.connect().run(&format!("{unsafe_updates}{}", print("1", 0).0));
    assert_eq!(Tables::new(&db.settings(&[])).migrate().unwrap(), Migration::UpToDate);
    run_to_the_end(db, &[]);
}

/// MySQL commits each statement by itself. So each attempt starts from what the one before has left, and gets one further.
fn an_upgrade_can_be_cut_off_after_any_statement(db: &Db) {
    load(db, 1);
    let script = Tables::new(&db.settings(&[])).creation_sql().unwrap();
    let upgrade =
        script.split_once("VALUES (1, '0.1.0');").unwrap().1.split_once("migrations VALUES (2").unwrap().0;
    let ends = upgrade.match_indices(";\n").map(|(at, _)| at + 1);
    let is_outside_function = |&end: &usize| upgrade[..end].matches("$$").count().is_multiple_of(2);
    for end in ends.filter(is_outside_function) {
        let mut dying = db.connect();
        dying.run(if db.flavor.sqlite() { "BEGIN IMMEDIATE" } else { "BEGIN" });
        dying.run(&if db.flavor.mysql_like() {
            format!("SET sql_safe_updates = 0; {}", &upgrade[..end])
        } else {
            upgrade[..end].to_owned()
        });
    }
    run_to_the_end(db, &[]);
}

fn an_upgrade_stops_the_statements_of_the_first_release(db: &Db) {
    load(db, 1);
    let id = if db.flavor.postgres() { "gen_random_uuid()" } else { "x'0123456789abcdef0123456789abcdef'" };
    let registration = format!(
        "INSERT INTO {{}}instances (id, name, job_types, tasks, queues, schedulers, workload, adopts, started_at, seen_at, expires_at)
         VALUES ({id}, 'old', '', '', '', '', '', 0, 0, 0, 0)"
    );
    let statements = ["SELECT version FROM {}jobs", "SELECT throttle FROM {}ports", &registration];
    let run_all =
        || statements.map(|sql| db.connect().batch_execute(&db.expand(sql)).map_err(|it| it.to_string()));
    assert_eq!(run_all(), [Ok(()), Ok(()), Ok(())]);
    db.client();
    let [_, _, registration] = run_all().map(Result::unwrap_err);
    assert_mentions(registration, &["need fusee 0.2.0 or later, stop this instance"]);
    if db.flavor.postgres() {
        let poll = db.connect().batch_execute(&db.expand("SELECT * FROM {}survey(0, NULL, true, 0)"));
        assert_mentions(poll.unwrap_err(), &["stop this instance"]);
    }
    assert_eq!(db.numbers("SELECT id AS n FROM {}locks WHERE id IN (1, 3)"), [0; 0]);
}

/// Checks the jobs of version 1, and runs them together with the named others.
fn run_to_the_end(db: &Db, others: &[&str]) {
    let (client, mut jobs) = (db.client(), db.client().jobs());
    let named = |name| db.job(id_of(db, name));
    {
        use JobState::*;
        let names = ["ready", "scheduled", "waiting", "join", "suspended", "dead", "finished", "cancelled"];
        assert_eq!(
            names.map(|name| named(name).state),
            [Ready, Scheduled, Waiting, Waiting, Suspended, Dead, Finished, Cancelled]
        );
    }
    assert_eq!((&*named("ready").metadata["trace"], named("ready").priority), ("é", 3));
    assert_eq!(named("dead").failures[0].message, "order 7 is gone");
    let (port, task) = ("mail", "task");
    assert_eq!(
        client.ports().get(port).unwrap().map(|port| (port.state, port.limits.max_sessions)).unwrap(),
        (PortState::Stopped, Some(8))
    );
    assert_eq!(client.tasks().get(task).unwrap().unwrap().timer.schedule.zone(), "Europe/Paris");
    assert_eq!(client.tasks().get("spent").unwrap().unwrap().timer.next_at, None);
    assert_eq!(
        client.enqueue(fusee::NewJob::new(Step("again".into())).unique("once")).unwrap(),
        named("ready").id
    );

    client.ports().start(port).unwrap();
    client.tasks().run_now(task).unwrap();
    client.timers().reschedule(named("timer").id, Schedule::after(Default::default())).unwrap();
    client.topics().publish("orders", Step("published".into())).unwrap();
    for action in [Action::Resume, Action::Revive, Action::RunNow] {
        jobs.apply_all(&JobFilter::default(), action).unwrap();
    }
    let ran = Arc::<Mutex<Vec<_>>>::default();
    let journal = ran.clone();
    let handler = Handler::blocking(move |Step(name), _| {
        journal.lock().push(name);
        Ok(())
    });
    let _engine =
        Engine::builder(&db.settings(&SHORT_LOCKS)).handler(handler).handler(sum(0)).open().unwrap();
    db.await_jobs_left(1);

    let mut ran = ran.lock().clone();
    let place = |name| ran.iter().position(|it| it == name);
    assert!(place("running") < place("waiting") && place("waiting") < place("join"), "{ran:?}");
    ran.sort();
    // The task may also have missed its last firing.
    ran.dedup_by(|a, b| a == b && a == "task");
    let first = "dead inbox join published ready retrying running scheduled suspended task timer waiting";
    let mut expected = Vec::from_iter(first.split(' ').chain(others.iter().copied()));
    expected.sort_unstable();
    assert_eq!(ran, expected);
}
