//! The test kit on a server.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::r2d2::{ConnectionManager, Pool};
use fusee::{
    EngineBuilder, Handler, Job, JobResult, ListenerPort, NewJob, NewTimer, Outcome, Settings, TestEngine,
    Workflow,
};

use crate::support::Db;
use crate::support::connection::with_connection_type;
use crate::support::script::Blank;

crate::tests! {
    servers: [parallel_tests_each_have_their_own_clock_and_tables, the_applications_pool_gets_the_clock_too],
}

const DAY: Duration = Duration::from_secs(86_400);

#[derive(serde::Serialize, serde::Deserialize)]
struct Trial;

impl Job for Trial {
    const TYPE: &str = "trial";
}

async fn trial(_: Trial, flow: Workflow) -> JobResult {
    flow.sleep("trial period", 30 * DAY).await?;
    flow.run("charge", NewJob::new(Blank).tenant("acme").exclusive("key").after(DAY)).await
}

fn set_up(engine: EngineBuilder) -> EngineBuilder {
    let once_more =
        |Blank, context: &fusee::Context| if context.attempt() == 1 { Err("no".into()) } else { Ok(()) };
    let blank = Handler::blocking(once_more).retry("R2/P2D".parse().unwrap());
    engine.handler(Handler::workflow(trial)).handler(blank).port(ListenerPort::new("port", "default"))
}

/// Plays sleeps, delays, retries and a timer of the timer service, and checks the day of each finished run.
fn play(db: &Db, mut test: TestEngine) {
    let (start, jobs) = (test.now(), format!("{}jobs", test.table_prefix()));
    assert_eq!(test.client().now().unwrap(), start);
    test.client().enqueue(Trial).unwrap();
    test.client().timers().create(NewTimer::new(Blank, "P10D".parse().unwrap())).unwrap();
    let runs = test.advance(40 * DAY).into_iter().filter(|run| run.outcome == Outcome::Finished);
    let days = Vec::from_iter(runs.map(|run| format!("{} {}", run.job_type, (run.at - start).num_days())));
    assert_eq!(days, ["blank 12", "blank 33", "trial 33"]);
    assert!(db.connect().has_table(&jobs));
    drop(test);
    assert!(!db.connect().has_table(&jobs));
}

fn parallel_tests_each_have_their_own_clock_and_tables(db: &Db) {
    std::thread::scope(|scope| {
        for start in ["1999-01-01T00:00:00Z", "2090-06-01T12:00:00Z"] {
            let start: DateTime<Utc> = start.parse().unwrap();
            scope.spawn(move || play(db, TestEngine::on_server(&db.url, start, Settings::builder(), set_up)));
        }
    });
}

fn the_applications_pool_gets_the_clock_too(db: &Db) {
    let with_pool = |engine: EngineBuilder| with_connection_type!(db.url, C => engine.pool(Pool::builder().max_size(3).build(ConnectionManager::<C>::new(&db.url)).unwrap()));
    play(db, TestEngine::new(|engine| set_up(with_pool(engine))));
}
