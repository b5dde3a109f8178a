//! Databases as released schema versions left them still open, whole, and run to their ends.

use std::sync::Arc;

use fusee::{Action, Engine, Handler, Job, JobFilter, JobState, PortState, Schedule};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::support::*;

crate::tests! {
    all: [version_1_opens_and_runs_to_the_end],
}

/// Its name, which is also its business key.
#[derive(Serialize, Deserialize)]
struct Step(String);

impl Job for Step {
    const TYPE: &str = "step";
}

fn version_1_opens_and_runs_to_the_end(db: &Db) {
    let dump = match db.flavor {
        Flavor::Sqlite => include_str!("../dumps/v1/sqlite.sql"),
        Flavor::Postgres => include_str!("../dumps/v1/postgres.sql"),
        _ => include_str!("../dumps/v1/mysql.sql"),
    };
    db.connect().run(&dump.replace("v1_", &db.prefix));
    let (client, mut jobs) = (db.client(), db.client().jobs());
    let named = |name: &str| {
        let filter = JobFilter { business_key: name.parse().ok(), ..JobFilter::default() };
        db.job(client.jobs().find(&filter, None, 1).unwrap()[0].id)
    };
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
    let _engine = Engine::builder(&db.settings(&SHORT_LOCKS)).handler(handler).open().unwrap();
    db.await_jobs_left(1);

    let mut ran = ran.lock().clone();
    let place = |name| ran.iter().position(|it| it == name);
    assert!(place("running") < place("waiting") && place("waiting") < place("join"), "{ran:?}");
    ran.sort();
    // The task may also have missed its last firing.
    ran.dedup_by(|a, b| a == b && a == "task");
    assert_eq!(
        ran.join(" "),
        "dead inbox join published ready retrying running scheduled suspended task timer waiting"
    );
}
