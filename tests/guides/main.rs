//! Runs the Rust examples of the guides. The last test fails if a page has an example that is missing from this folder.

#[cfg(all(feature = "sqlx", feature = "tracing"))]
mod async_rust;
mod workflows;

use std::time::Duration;

use axum::Router;
use diesel::connection::SimpleConnection;
use diesel::prelude::*;
use fusee::*;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

type Checked = std::result::Result<(), Box<dyn std::error::Error>>;

const HOUR: Duration = Duration::from_secs(3600);

macro_rules! jobs {
    ($($name:ident { $($field:ident)? })*) => {$(
        #[derive(Serialize, Deserialize)]
        struct $name { $($field: i32)? }

        impl Job for $name {
            const TYPE: &str = stringify!($name);
        }
    )*};
}

jobs! {
    SendReceipt { order } Remind { order } Step { order } Pack { order } BookCarrier { order } Ship { order }
    Apologise { order } Place { order } Expire { order } Digest { team } Report {}
    Summarise { order }
}

diesel::table! {
    /// The application's own table.
    orders {
        /// An order's number.
        id -> Integer
    }
}

fn succeeding<J: Job>() -> Handler {
    Handler::blocking(|_: J, _| Ok(()))
}

fn with_handlers(handlers: impl IntoIterator<Item = Handler>) -> TestEngine {
    TestEngine::new(|engine| handlers.into_iter().fold(engine, EngineBuilder::handler))
}

fn finished(runs: &[TestRun]) -> Vec<&str> {
    runs.iter().filter(|run| run.outcome == Outcome::Finished).map(|run| run.job_type.as_str()).collect()
}

fn in_new_folder() -> (tempfile::TempDir, Settings) {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/guides.db", folder.path().display());
    (folder, Settings::builder().file("/dev/null").set("fusee.dataSource.url", url).build().unwrap())
}

#[tokio::test]
#[rustfmt::skip]
async fn enqueueing() -> Checked {
    let (folder, settings) = in_new_folder();
    Tables::new(&settings).migrate()?;
    let (client, numbers) = (Client::connect(&settings)?, 1..4);
    let mut connection = SqliteConnection::establish(&format!("{}/guides.db", folder.path().display()))?;
    connection.batch_execute("CREATE TABLE orders (id INTEGER PRIMARY KEY)")?;

    client.enqueue(SendReceipt { order: 7 })?;
    client.enqueue(NewJob::new(&Remind { order: 7 }).after(Duration::from_secs(3600)).queue("mail").priority(5))?;
    client.enqueue_many(numbers.map(|order| SendReceipt { order }))?;  // all or nothing
    client.enqueue_async(SendReceipt { order: 7 }).await?;

    // The order and its job commit together.
    connection.transaction(|connection| {
        diesel::insert_into(orders::table).values(orders::id.eq(8)).execute(connection)?;
        client.within(connection).enqueue(SendReceipt { order: 8 })
    })?;

    let counts = client.status()?.jobs;
    assert_eq!((counts.ready, counts.scheduled), (6, 1));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn the_kinds_of_handler() -> Checked {
    fn pack(job: Pack, context: &Context) -> JobResult {
        println!("packing order {}, attempt {}", job.order, context.attempt());
        Ok(())
    }

    fn place(job: Place, connection: &mut SqliteConnection, context: &Context) -> JobResult {
        diesel::insert_into(orders::table).values(orders::id.eq(job.order)).execute(connection)?;
        context.client().within(connection).enqueue(Pack { order: job.order })?;
        Ok(())
    }

    async fn remind(job: Remind, context: Context) -> JobResult {
        context.client().enqueue_async(SendReceipt { order: job.order }).await?;
        Ok(())
    }

    let handler = Handler::transactional(place).share_commits();
    let mut test = with_handlers([Handler::blocking(pack), handler, Handler::asynchronous(remind)]);
    test.client().transaction(|db: &mut SqliteConnection| db.batch_execute("CREATE TABLE orders (id INTEGER)").map_err(Error::from))?;
    test.client().enqueue_many([NewJob::new(&Place { order: 7 }), NewJob::new(&Remind { order: 7 }).after(HOUR)])?;
    assert_eq!(finished(&test.advance(HOUR)), ["Place", "Pack", "Remind"]);
    test.assert_enqueued(&SendReceipt { order: 7 });
    Ok(())
}

#[test]
#[rustfmt::skip]
fn keys_and_joins() -> Checked {
    let mut test = with_handlers([succeeding::<Step>(), succeeding::<Pack>(), succeeding::<BookCarrier>(), succeeding::<Ship>()]);
    let (client, order) = (test.client().clone(), 7);

    client.enqueue(NewJob::new(&Step { order }).exclusive(format!("order {order}")))?;
    assert_eq!(finished(&test.run_due()), ["Step"]);

    let (quiet, longest_wait) = (Duration::from_secs(5), Duration::from_secs(60));
    client.enqueue(NewJob::new(&Summarise { order }).debounce(format!("summary {order}"), quiet, longest_wait))?;
    assert_eq!(test.assert_enqueued(&Summarise { order }).info.due_at, test.now() + Duration::from_secs(5));

    let branches = client.enqueue_many([NewJob::new(&Pack { order }), NewJob::new(&BookCarrier { order })])?;
    client.enqueue(NewJob::new(&Ship { order }).after_all(branches).on_dead(Apologise { order }))?;
    assert_eq!(finished(&test.run_due())[2..], ["Ship"]);

    let first = client.enqueue(NewJob::new(&Remind { order }).unique(format!("remind {order}")))?;
    let second = client.enqueue(NewJob::new(&Remind { order }).unique(format!("remind {order}")))?;
    assert_eq!(first, second);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn tenants() -> Checked {
    let port = ListenerPort::new("mail", "mail").max_sessions_per_tenant(4).rate_limit_per_tenant("100/PT1M".parse()?);
    let mut test = TestEngine::new(|engine| engine.port(port).handler(succeeding::<SendReceipt>()));
    let (client, order) = (test.client().clone(), 7);
    client.enqueue(NewJob::new(&SendReceipt { order }).tenant("acme"))?;
    client.tenants().set_weight("acme", 3)?;
    client.tenants().set_limits("acme", "mail", TenantLimits::default().max_sessions(20))?;
    client.tenants().stop("globex")?;
    client.enqueue(NewJob::new(&SendReceipt { order }).tenant("globex"))?;
    assert_eq!((test.run_due().len(), client.tenants().get("globex")?.jobs.ready), (1, 1));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn batches() -> Checked {
    fn place_all(jobs: Vec<BatchJob<Place>>, connection: &mut SqliteConnection) -> JobResult {
        let (valid, invalid): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.payload.order > 0);
        invalid.iter().for_each(|job| job.fail(JobError::give_up("no such order")));
        let rows: Vec<_> = valid.iter().map(|job| orders::id.eq(job.payload.order)).collect();
        diesel::insert_into(orders::table).values(rows).execute(connection)?;
        Ok(())
    }

    let handler = Handler::transactional_batch(500, Duration::from_millis(20), place_all);
    let mut test = with_handlers([handler]);
    let create = "CREATE TABLE orders (id INTEGER PRIMARY KEY)";
    test.client().transaction(|connection: &mut SqliteConnection| Ok::<_, Error>(connection.batch_execute(create)?))?;
    test.client().enqueue_many([1, -1, 2].map(|order| Place { order }))?;
    assert_eq!((finished(&test.run_due()).len(), test.client().status()?.jobs.dead), (2, 1));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn finding_and_cancelling() -> Checked {
    let test = with_handlers([]);
    let client = test.client();
    let deadline = client.enqueue(NewJob::new(&Expire { order: 7 }).after(HOUR).business_key("4711"))?;

    let filter = JobFilter { business_key: Some("4711".parse()?), ..JobFilter::default() };
    let first_page = client.jobs().find(&filter, None, 50)?;
    assert_eq!(first_page[0].id, deadline);

    client.transaction(|connection: &mut SqliteConnection| {
        if client.within(connection).jobs().cancel(deadline)? {
            // In time. If the deadline's transactional handler is running, its writes are refused.
        } else {
            // Too late: the deadline has fired, or somebody has cancelled it already.
        }
        Ok::<_, Error>(())
    })?;
    test.assert_none_enqueued::<Expire>();
    Ok(())
}

#[test]
#[rustfmt::skip]
fn ports_and_topics() -> Checked {
    let (_folder, settings) = in_new_folder();
    let (builder, write_invoice) = (Engine::builder(&settings), |_: Place, _: &Context| Ok(()));

    let builder = builder.port(ListenerPort::new("mail", "mail").max_sessions(8).rate_limit("100/PT1M".parse()?));

    let builder = builder
        .subscription(Subscription::new("invoicing", "orders").job_type("write-invoice"))
        .handler(Handler::blocking(write_invoice).for_type("write-invoice"));

    let engine = builder.open()?;
    engine.client().topics().publish("orders", Place { order: 7 })?;
    engine.wait_until_idle()?;
    assert_eq!((engine.stats().finished, engine.client().ports().list()?.len()), (1, 1));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_persistent_timer() -> Checked {
    let mut test = with_handlers([Handler::blocking(digest)]);
    let client = test.client().clone();

    let schedule = "0 30 9 ? * MON-FRI".parse::<Schedule>()?.in_zone("Europe/Berlin")?;
    let id = client.timers().create(NewTimer::new(&Digest { team: 4 }, schedule).missed(Missed::None))?;

    fn digest(job: Digest, context: &Context) -> JobResult {
        let firing = context.firing().ok_or("not a timer")?;  // scheduled_at, fired_at, remaining, missed
        println!("the digest of team {} for {}", job.team, firing.scheduled_at);
        Ok(())
    }

    test.set_clock(client.timers().get(id)?.and_then(|timer| timer.next_at).ok_or("no firing")?);
    assert_eq!(finished(&test.advance(6 * 24 * HOUR + 12 * HOUR)).len(), 5);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_task_in_code() -> Checked {
    let ((_folder, settings), handler) = (in_new_folder(), succeeding::<Report>());

    let nightly = NewTimer::new(&Report {}, "0 0 3 * * ?".parse()?);
    let engine = Engine::builder(&settings).handler(handler).task(ScheduledTask::new("nightly", nightly)).open()?;
    engine.client().tasks().run_now("nightly")?;  // also list, get, reschedule, set_enabled, reset and remove

    engine.wait_until_idle()?;
    assert!(engine.client().tasks().get("nightly")?.ok_or("no task")?.last_run.is_some());
    Ok(())
}

#[test]
#[rustfmt::skip]
fn replicated_and_in_memory_timers() -> Checked {
    let ((_folder, settings), bill) = (in_new_folder(), succeeding::<Report>());
    let timer = NewTimer::new(&Report {}, Schedule::after(HOUR));
    let load_call = |_: &SessionName| Ok(());

    let engine = Engine::builder(&settings).handler(bill).on_adoption(move |call| load_call(call.session())).open()?;

    let ownership = engine.client().sessions().claim("call-42")?;
    let id = engine.client().local_timers().arm_for(Session::Replicated(Some(&ownership)), 1, timer)?;

    assert!(engine.client().local_timers().next_at(id).is_some());

    let timer = NewTimer::new(&Report {}, Schedule::every(Duration::from_secs(30)));
    let id = engine.client().local_timers().arm(timer)?;
    assert!(engine.client().local_timers().next_at(id).is_some());
    Ok(())
}

#[tokio::test]
#[rustfmt::skip]
async fn a_nested_dashboard() -> Checked {
    let (test, password) = (with_handlers([]), "secret");
    let client = test.client().clone();

    let dashboard = Dashboard::new(client, Access::password(password)).host("ops.example.com");
    let routes = Router::new().nest_service("/admin/jobs", dashboard.into_router());

    let request = axum::http::Request::get("http://ops.example.com/admin/jobs/overview").body(String::new())?;
    assert_eq!(tower::ServiceExt::oneshot(routes, request).await?.status(), 401);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_hook_audits_jobs() -> Checked {
    struct Audit;
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    fn current_user() -> String { "ada".to_owned() }
    fn record(_: JobId, user: Option<&String>, outcome: &Outcome) { LINES.lock().push(format!("{user:?} {outcome:?}")) }
    let (_folder, settings) = in_new_folder();
    let builder = Engine::builder(&settings).handler(succeeding::<Report>());

    impl Hook for Audit {
        fn enqueueing(&self, _: &JobType, metadata: &mut Metadata) {
            metadata.insert("user".into(), current_user());
        }
        fn after(&self, context: &Context, outcome: &Outcome, _: Duration) {
            record(context.id(), context.metadata().get("user"), outcome);
        }
    }

    let engine = builder.hook(Audit).open()?;

    engine.client().enqueue(Report {})?;
    engine.wait_until_idle()?;
    assert_eq!(*LINES.lock(), [r#"Some("ada") Finished"#]);
    Ok(())
}

fn place(Place { order }: Place, context: &Context) -> JobResult {
    Ok(context.client().enqueue(NewJob::new(&Expire { order }).after(30 * 24 * HOUR)).map(drop)?)
}

fn expire(_: Expire, _: &Context) -> JobResult {
    Ok(())
}

#[rustfmt::skip]
#[test]
fn an_unpaid_order_expires_after_thirty_days() {
    let mut test = TestEngine::new(|engine| engine.handler(Handler::blocking(place)).handler(Handler::blocking(expire)));
    test.client().enqueue(Place { order: 7 }).unwrap();
    test.run_due();
    test.assert_enqueued(&Expire { order: 7 });

    let runs = test.advance(Duration::from_secs(30 * 86_400));
    assert_eq!(runs[0].outcome, Outcome::Finished);
    test.assert_none_enqueued::<Expire>();
}

/// The README's program is the crate's first example, which rustdoc runs.
#[test]
fn every_example_in_the_docs_is_run() -> Checked {
    let squeezed = |code: &str| code.replace(char::is_whitespace, "").replace(",}", "}");
    let first_example = include_str!("../../src/lib.rs").lines().filter_map(|line| line.strip_prefix("//!"));
    let first_example: String = first_example.filter(|line| !line.starts_with(" # ")).collect();
    let run = [
        include_str!("main.rs"),
        include_str!("workflows.rs"),
        include_str!("async_rust.rs"),
        include_str!("../../examples/checkout.rs"),
        &first_example,
    ]
    .map(squeezed)
    .concat();
    let guides = std::fs::read_dir("docs")?.map(|entry| entry.unwrap().path());
    for page in
        guides.filter(|path| path.extension().is_some_and(|it| it == "md")).chain(["README.md".into()])
    {
        for block in std::fs::read_to_string(&page)?.split("```rust").skip(1) {
            let code = block.split("```").next().unwrap_or_default();
            assert!(run.contains(&squeezed(code)), "{} has code that no test runs:{code}", page.display());
        }
    }
    Ok(())
}
