//! Workers that fetch and complete jobs over HTTP, on loopback. They share this process with the engine, and have a thread
//! of their own, as the server has.

use std::time::Instant;

use anyhow::ensure;
use fusee::{Engine, EngineBuilder, Job};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::runtime::Builder;

use super::timed::{self, STALL_LIMIT};
use crate::load_test::audit::ledger;
use crate::load_test::audit::report::{Report, rounded};
use crate::load_test::jobs::http_worker::{self, Server, Task, Worker};
use crate::load_test::jobs::shape::{Probe, Runs, unix_millis};
use crate::load_test::options::{Bench, Workload};
use crate::load_test::process::instance;

const CONNECTIONS: usize = 32;

#[derive(Deserialize)]
struct Variables {
    n: Variable<u64>,
    t: Variable<f64>,
}

#[derive(Deserialize)]
struct Variable<T> {
    value: T,
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let (options, mut sources) = (bench.options, bench.sources.clone());
    let password = http_worker::declare(&mut sources, Probe::TYPE);
    let is_latency = options.workload == Workload::HttpLatency;
    if !is_latency {
        timed::enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    }
    let builder = Engine::builder(&sources.load()?).without_programs();
    let engine = options.shape.ports().fold(builder, EngineBuilder::port).open()?;
    let server = Server::start(&engine, password)?;

    let (runtime, runs) = (Builder::new_current_thread().enable_all().build()?, Mutex::default());
    let connect = |number| server.connect(number);
    let mut workers =
        runtime.block_on(try_join_all((0..if is_latency { 1 } else { CONNECTIONS }).map(connect)))?;
    if !is_latency {
        let (began, each) = (Instant::now(), bench.jobs.div_ceil(CONNECTIONS as u64));
        runtime.block_on(try_join_all(workers.iter_mut().map(|worker| call_empty_route(worker, each))))?;
        report.empty_route_per_s =
            Some(rounded((each * CONNECTIONS as u64) as f64 / began.elapsed().as_secs_f64()));
    }
    let began = Instant::now();
    let ended = std::thread::scope(|scope| {
        let (producer, jobs) = (if options.remote { &bench.client } else { engine.client() }, bench.jobs);
        let producer = is_latency.then(|| {
            scope.spawn(move || instance::produce(producer, Workload::Latency, &options.shape, jobs))
        });
        let ended =
            runtime.block_on(try_join_all(workers.iter_mut().map(|worker| work(worker, bench, &runs))));
        producer.map(|it| it.join().expect("the producer does not panic")).transpose().and(ended)
    })?;

    let Runs { numbers, lateness_ms, .. } = runs.into_inner();
    report.record_account(numbers.len() as u64, &ledger::account(0..bench.jobs, &numbers));
    report.shares = vec![engine.stats().finished];
    match is_latency {
        true => report.record_lateness(lateness_ms),
        false => report.record_time(ended.into_iter().max().unwrap_or(began) - began),
    }
    Ok(())
}

async fn call_empty_route(worker: &mut Worker, calls: u64) -> anyhow::Result<()> {
    for _ in 0..calls {
        worker.post("/empty", json!({})).await?;
    }
    Ok(())
}

/// Returns when it completed its last job.
async fn work(worker: &mut Worker, bench: &Bench<'_>, runs: &Mutex<Runs>) -> anyhow::Result<Instant> {
    let mut last_job_at = Instant::now();
    while (runs.lock().numbers.len() as u64) < bench.jobs {
        bench.check_interrupt()?;
        ensure!(last_job_at.elapsed() < STALL_LIMIT, "a worker has had no job for {STALL_LIMIT:?}");
        let (tasks, now) = (worker.fetch(Probe::TYPE, STALL_LIMIT).await?, unix_millis());
        for Task { id, variables: Variables { n, t } } in tasks {
            worker.complete(id, json!({})).await?;
            let mut runs = runs.lock();
            runs.numbers.push(n.value);
            runs.lateness_ms.extend((t.value > 0.0).then_some(now - t.value));
            last_job_at = Instant::now();
        }
    }
    Ok(last_job_at)
}
