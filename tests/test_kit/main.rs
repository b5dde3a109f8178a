//! The test kit, used as an application would.

mod debounce;
mod tenants;
mod workflows;

use std::time::Duration;

use diesel::SqliteConnection;
use fusee::{
    Context, EngineBuilder, Handler, Job, ListenerPort, NewJob, NewTimer, Outcome, Schedule, ScheduledTask,
    Settings, TestEngine,
};
use serde::{Deserialize, Serialize};

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order(u32);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Expire(u32);

#[derive(Serialize, Deserialize)]
struct Flaky;

impl Job for Order {
    const TYPE: &str = "order";
}

impl Job for Expire {
    const TYPE: &str = "expire";
}

impl Job for Flaky {
    const TYPE: &str = "flaky";
}

fn shop(engine: EngineBuilder) -> EngineBuilder {
    let thread = std::thread::current().id();
    let order = move |Order(n), connection: &mut SqliteConnection, context: &Context| {
        assert_eq!(std::thread::current().id(), thread);
        context
            .client()
            .within(connection)
            .enqueue(NewJob::new(Expire(n)).after(30 * DAY).exclusive("stock"))?;
        Ok(())
    };
    let flaky = async |Flaky, context: Context| {
        tokio::task::yield_now().await;
        if context.attempt() < 3 { Err("not yet".into()) } else { Ok(()) }
    };
    engine
        .handler(Handler::transactional(order))
        .handler(Handler::blocking(|Expire(_), _| Ok(())).at_most_once())
        .handler(Handler::asynchronous(flaky).retry("PT1M,PT1H".parse().unwrap()))
}

#[test]
fn a_deadline_of_thirty_days_fires_to_the_microsecond() {
    let mut test = TestEngine::new(shop);
    let began = test.now();
    test.client().enqueue_many([Order(1), Order(2)]).unwrap();
    assert_eq!(test.run_due().len(), 2);
    assert_eq!(test.enqueued::<Expire>(), [Expire(1), Expire(2)]);
    assert_eq!(test.assert_enqueued(Expire(2)).due_at, began + 30 * DAY);
    assert_eq!(test.advance(30 * DAY - Duration::from_micros(1)), []);
    assert_eq!(Vec::from_iter(test.advance(DAY).iter().map(|run| run.at)), [began + 30 * DAY; 2]);
    test.assert_none_enqueued::<Expire>();
}

#[tokio::test]
async fn retries_come_at_their_times_inside_a_runtime_too() {
    let mut test = TestEngine::new(shop);
    let began = test.now();
    test.client().enqueue_async(Flaky).await.unwrap();
    let runs = test
        .advance(DAY)
        .into_iter()
        .map(|run| ((run.at - began).num_seconds(), run.outcome == Outcome::Finished));
    assert_eq!(Vec::from_iter(runs), [(0, false), (60, false), (3660, true)]);
}

#[test]
fn tasks_and_timers_fire_on_the_way_and_are_missed_in_a_jump() {
    let nightly = || NewTimer::new(Expire(0), "0 0 3 * * ?".parse().unwrap());
    let settings =
        Settings::builder().set("fusee.dataSource.url", "postgres://nobody@127.0.0.1:1/production");
    let mut test = TestEngine::starting_at("2040-01-01T00:00:00Z".parse().unwrap(), settings, |engine| {
        shop(engine).task(ScheduledTask::new("nightly", nightly()))
    });
    test.client().local_timers().arm(NewTimer::new(Expire(1), Schedule::after(DAY))).unwrap();
    let times = test.advance(2 * DAY).into_iter().map(|run| run.at.to_rfc3339()[8..13].to_owned());
    assert_eq!(Vec::from_iter(times), ["01T03", "02T00", "02T03"]);
    test.set_clock(test.now() + 10 * DAY);
    assert_eq!(test.run_due().len(), 1);
}

#[test]
fn joins_and_rate_limits_follow_the_clock() {
    let mut test = TestEngine::new(|engine| {
        shop(engine).port(ListenerPort::new("p", "q").rate_limit("1/h".parse().unwrap()))
    });
    let began = test.now();
    let members = test.client().enqueue_many((0..3).map(|n| NewJob::new(Expire(n)).queue("q"))).unwrap();
    test.client().enqueue(NewJob::new(Expire(9)).after_all(members)).unwrap();
    assert_eq!(
        Vec::from_iter(test.advance(DAY).iter().map(|run| (run.at - began).num_minutes())),
        [0, 60, 120, 120]
    );
}

#[test]
fn a_follow_up_names_its_dead_letter_and_a_late_cancel_says_so_with_history_on() {
    let mut test = TestEngine::starting_at(
        chrono::Utc::now(),
        Settings::builder().set("fusee.history.keep", "P1D"),
        shop,
    );
    let doomed =
        NewJob::new(&Flaky).retry("R1/PT0S".parse().unwrap()).on_dead(NewJob::new(Expire(1)).after(DAY));
    let ids = test.client().enqueue_many([doomed, Order(2).into()]).unwrap();
    test.run_due();
    assert_eq!(test.assert_enqueued(Expire(1)).metadata["dead_job"], ids[0].to_string());
    assert!(ids.iter().all(|&id| !test.client().jobs().cancel(id).unwrap()));
}

#[test]
#[should_panic = "no order job has the payload 2; there are [1]"]
fn a_failed_assertion_shows_what_was_enqueued() {
    let test = TestEngine::new(shop);
    test.client().enqueue(Order(1)).unwrap();
    test.assert_enqueued(Order(2));
}

#[test]
fn an_external_type_takes_a_handler_in_a_test() {
    let settings = Settings::builder().set("fusee.handler.expire.external", true);
    let with_handler = |engine: EngineBuilder| engine.handler(Handler::blocking(|Expire(_), _| Ok(())));
    let mut test = TestEngine::starting_at(chrono::Utc::now(), settings, with_handler);
    test.client().enqueue_many([3, 1].map(|days| NewJob::new(Expire(days)).after(days * DAY))).unwrap();
    assert_eq!(test.enqueued::<Expire>(), [Expire(1), Expire(3)]);
    assert_eq!(test.advance(3 * DAY).len(), 2);
}
