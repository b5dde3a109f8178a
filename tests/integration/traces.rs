//! Traces, as OpenTelemetry's in-memory exporter gets them in two processes.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use fusee::{
    BatchJob, Context, Engine, Handler, Job, JobError, JobResult, NewJob, NewTimer, Schedule, Workflow,
};
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use serde::{Deserialize, Serialize};
use tracing::{Instrument, info_span};
use tracing_subscriber::layer::SubscriberExt;

use crate::support::process::Process;
use crate::support::{Db, QUICK_POLLS, wait_until};

crate::tests! {
    all: [one_trace_runs_from_a_request_through_all_that_follows_from_it],
}

const ORDERS: &str = "FUSEE_TEST_TRACED";
/// So many requests overlap that a span which leaked from one task to another would show.
const REQUESTS: u32 = 20;
const MOMENT: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
struct Request(u32);

impl Job for Request {
    const TYPE: &str = "order";
}

#[derive(Debug, Serialize, Deserialize)]
struct Exported {
    name: String,
    trace: String,
    id: String,
    parent: String,
    has_failed: bool,
    /// The request that the application's code was working on.
    request: Option<String>,
}

fn job(job_type: &str, n: u32) -> NewJob {
    NewJob::from_json(job_type, n.to_string())
}

fn work(Request(n): Request, _: &Context) -> JobResult {
    info_span!("work", request = n).in_scope(|| Ok(()))
}

async fn work_async(n: u32) -> JobResult {
    tokio::time::sleep(MOMENT).await;
    tokio::time::sleep(MOMENT).instrument(info_span!("work", request = n)).await;
    Ok(())
}

async fn order(Request(n): Request, flow: Workflow) -> JobResult {
    flow.step("async step", |_| work_async(n)).await?;
    flow.sleep("pause", MOMENT).await?;
    flow.blocking_step("blocking step", move |context| work(Request(n), context)).await?;
    flow.run("child", job("child", n)).await
}

async fn child(Request(n): Request, context: Context) -> JobResult {
    let client = context.client().clone();
    let timer = NewTimer::from_json("timer", n.to_string(), Schedule::after(MOMENT));
    client.timers_async().create(timer.clone()).await?;
    client.local_timers().arm(timer)?;
    let members = [job("doomed", n).on_dead(job("follow-up", n)), job("batch", n)];
    let members = client.enqueue_many_async(members).await?;
    // A spawned task is in no span.
    tokio::spawn(async move { client.enqueue_async(job("join", n).after_all([members[1]])).await }).await??;
    work_async(n).await
}

fn batch(jobs: Vec<BatchJob<Request>>) -> JobResult {
    jobs.into_iter().try_for_each(|job| job.context.span().in_scope(|| work(job.payload, &job.context)))
}

/// If this process was started to be traced, it runs its half of the handlers, and prints its spans once its input closes.
pub fn serve_if_traced() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let (is_front, pairs): (bool, Vec<(String, String)>) = serde_json::from_str(&orders).unwrap();
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();
    let handlers = match is_front {
        true => {
            vec![Handler::asynchronous(child).for_type("child"), Handler::blocking(work).for_type("timer")]
        }
        false => vec![
            Handler::workflow(order),
            Handler::blocking(|Request(_), _| Err(JobError::give_up("doomed"))).for_type("doomed"),
            Handler::blocking(work).for_type("follow-up"),
            Handler::blocking(work).for_type("join"),
            Handler::batch(10, MOMENT, batch).for_type("batch"),
        ],
    };
    let builder = Engine::builder(&crate::support::settings(&pairs));
    let engine =
        handlers.into_iter().fold(builder, |builder, handler| builder.handler(handler)).open().unwrap();
    for n in (0..REQUESTS).filter(|_| is_front) {
        info_span!("request", request = n).in_scope(|| engine.client().enqueue(Request(n)).unwrap());
    }
    println!("ready");
    std::io::stdin().lines().count();
    // Each request has a child and two timers here, and the one in memory shows in no table.
    wait_until("the timers in memory", || !is_front || engine.stats().finished >= 3 * u64::from(REQUESTS));
    engine.shutdown();
    let exported = exporter.get_finished_spans().unwrap().into_iter().map(|span| Exported {
        trace: span.span_context.trace_id().to_string(),
        id: span.span_context.span_id().to_string(),
        parent: span.parent_span_id.to_string(),
        has_failed: matches!(span.status, Status::Error { .. }),
        request: span
            .attributes
            .iter()
            .find(|it| it.key.as_str() == "request")
            .map(|it| it.value.to_string()),
        name: span.name.into_owned(),
    });
    println!("{}", serde_json::to_string(&Vec::from_iter(exported)).unwrap());
    std::process::exit(0);
}

fn one_trace_runs_from_a_request_through_all_that_follows_from_it(db: &Db) {
    db.client();
    let mut processes = [true, false].map(|is_front| {
        let orders = serde_json::to_string(&(is_front, db.pairs(&QUICK_POLLS))).unwrap();
        let mut process =
            Process::spawn(db, "traced", Command::new(std::env::current_exe().unwrap()).env(ORDERS, orders));
        assert_eq!(process.read_line(), "ready");
        process
    });
    wait_until("the jobs and timers", || [db.counts().dead, db.counts().total()] == [u64::from(REQUESTS); 2]);
    let spans = processes.each_mut().map(|process| {
        drop(process.take_input());
        serde_json::from_str::<Vec<Exported>>(&process.read_line()).unwrap()
    });
    let by_id: HashMap<_, _> = spans.iter().flatten().map(|span| (&span.id, span)).collect();
    let mut paths = HashMap::<_, Vec<_>>::new();
    for span in spans.iter().flatten().filter(|span| span.name == "work" || span.has_failed) {
        let ancestors =
            Vec::from_iter(std::iter::successors(Some(span), |it| by_id.get(&it.parent).copied()));
        let root = ancestors.last().unwrap();
        assert!(ancestors.iter().all(|it| it.trace == root.trace), "{ancestors:?}");
        assert!(span.request.is_none() || span.request == root.request, "{ancestors:?}");
        let names = Vec::from_iter(ancestors.iter().rev().map(|it| it.name.as_str()));
        paths.entry(&root.trace).or_default().push(names.join(" > "));
    }
    let expected = [
        "async step > work",
        "blocking step > work",
        "child > batch > work",
        "child > doomed",
        "child > follow-up > work",
        "child > join > work",
        "child > timer > work",
        "child > timer > work",
        "child > work",
    ];
    assert_eq!(paths.len(), REQUESTS as usize);
    for mut paths in paths.into_values() {
        paths.sort();
        assert_eq!(paths, expected.map(|path| format!("request > order > {path}")));
    }
}
