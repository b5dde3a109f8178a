//! The `pages` workload: times the status and each dashboard page, on a table with jobs in every state.

use std::time::{Duration, Instant};

use anyhow::ensure;
use axum::Router;
use axum::body::Body;
use axum::http::Request;
use fusee::{
    Access, Dashboard, Engine, EngineBuilder, Handler, Job, JobFilter, JobState, NewJob, NewTimer, Schedule,
};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;
use tower::ServiceExt;

use crate::load_test::audit::report::{Report, rounded};
use crate::load_test::options::Bench;

const JOBS_PER_CALL: u64 = 5000;
const TYPES: [&str; 3] = ["charge-card", "send-receipt", "ship"];
const TIMERS: u64 = 200;
const REPEATS: usize = 9;

pub struct Pages(Router, Runtime);

impl Pages {
    pub fn new(bench: &Bench<'_>) -> anyhow::Result<Self> {
        let router = Dashboard::new(bench.client.clone(), Access::unchecked()).into_router();
        Ok(Self(router, tokio::runtime::Builder::new_current_thread().build()?))
    }

    pub fn load(&self, page: &str) -> anyhow::Result<()> {
        let request = Request::get(format!("/{page}")).header("host", "localhost").body(Body::empty())?;
        let status = self.1.block_on(self.0.clone().oneshot(request))?.status();
        ensure!(status.is_success(), "the page {page} gave {status}");
        Ok(())
    }
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    store(bench)?;
    let (pages, client) = (Pages::new(bench)?, &bench.client);
    let mut time = |name: &str, call: &dyn Fn() -> anyhow::Result<()>| {
        let once = |_| Some(Instant::now()).map(|began| call().map(|()| began.elapsed()));
        let mut times = (0..REPEATS).filter_map(once).collect::<anyhow::Result<Vec<_>>>()?;
        times.sort();
        report.median_ms.insert(name.to_owned(), rounded(times[REPEATS / 2].as_secs_f64() * 1e3));
        anyhow::Ok(())
    };
    let by_key = JobFilter { business_key: Some("order-0".parse()?), ..JobFilter::default() };
    time("status", &|| Ok(client.status().map(drop)?))?;
    time("look-up by key", &|| Ok(client.jobs().find(&by_key, None, 50).map(drop)?))?;
    // The newest job is the slowest to explain, because it has the most jobs ahead of it to count.
    let last = client.enqueue(NewJob::from_json(TYPES[0], "{}"))?;
    let _engine = busy_engine(bench)?;
    time("job", &|| pages.load(&format!("job?id={last}")))?;
    let fixed =
        "overview jobs jobs?key=order-0 jobs?type=ship&queue=mail dead tasks timers ports tenants instances";
    let lists: Vec<_> = JobState::ALL.iter().map(|state| format!("jobs?state={state}")).collect();
    fixed
        .split(' ')
        .chain(lists.iter().map(String::as_str))
        .try_for_each(|page| time(page, &|| pages.load(page)))
}

/// Fills the table. Of every ten batches, four are ready jobs, two are scheduled, two are history, one is dead letters
/// and one waits on an exclusive key.
fn store(bench: &Bench<'_>) -> anyhow::Result<()> {
    let (bar, bank) = (bench.progress_bar("loading"), bench.bank());
    for (call, first) in (0..).zip((0..bench.jobs).step_by(JOBS_PER_CALL as usize)) {
        bench.check_interrupt()?;
        let job = |n: u64| {
            let job = NewJob::from_json(TYPES[n as usize % 3], format!(r#"{{"order":{n}}}"#));
            let job = if n.is_multiple_of(20) { job.business_key(format!("order-{n}")) } else { job };
            match call % 10 {
                0..2 => job,
                2..4 => job.queue("mail"),
                4..6 => job.after(Duration::from_secs(86_400 + n)),
                6 => job.exclusive("busy"),
                _ => job.queue("passing"),
            }
        };
        bar.inc(
            bench.client.enqueue_many((first..bench.jobs.min(first + JOBS_PER_CALL)).map(job))?.len() as u64
        );
        // Set the final state with SQL, because running the jobs would take far longer than storing them.
        let end = ["state = 4, cause = 'timed out after #'", "state = 8"][usize::from(call % 10 > 7)];
        if call % 10 > 6 {
            bank.execute(&format!(
                "UPDATE {}jobs SET {end}, queue = 'default' WHERE state = 0 AND queue = 'passing'",
                bench.prefix
            ))?;
        }
    }
    for n in 0..TIMERS {
        bench.client.timers().create(NewTimer::from_json(
            "remind",
            "{}",
            Schedule::after(Duration::from_secs(86_400 + n)),
        ))?;
    }
    bar.finish_and_clear();
    Ok(())
}

/// Opens an engine that handles the stored types but whose only thread is blocked. The pages then show a live instance,
/// and the backlog stays.
fn busy_engine(bench: &Bench<'_>) -> anyhow::Result<Engine> {
    let mut sources = bench.sources.clone();
    let one_thread =
        ["asyncJobExecutor.corePoolSize=1", "asyncJobExecutor.maxPoolSize=1", "fusee.shutdownWait=PT0S"];
    sources.set.extend(one_thread.map(String::from));
    let handler =
        |name| Handler::blocking(|_: Anything, context| Ok(context.sleep(Duration::MAX)?)).for_type(name);
    Ok(TYPES
        .map(handler)
        .into_iter()
        .fold(Engine::builder(&sources.load()?), EngineBuilder::handler)
        .open()?)
}

#[derive(Serialize, Deserialize)]
struct Anything {}

impl Job for Anything {
    const TYPE: &str = "anything";
}
