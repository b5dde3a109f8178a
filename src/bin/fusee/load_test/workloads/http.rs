//! Workers that fetch and complete jobs over HTTP, on loopback. They share this process with the engine, and have a thread
//! of their own, as the server has.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, ensure};
use axum::body::Bytes;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use fusee::{Api, Engine, EngineBuilder, JobId, Settings};
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;

use super::timed::{self, STALL_LIMIT};
use crate::load_test::audit::ledger;
use crate::load_test::audit::report::{Report, rounded};
use crate::load_test::jobs::shape::{Runs, unix_millis};
use crate::load_test::options::{Bench, Workload};
use crate::load_test::process::instance;

const CONNECTIONS: usize = 32;
const TASKS_PER_FETCH: usize = 100;
/// A fetch waits this long, so that a worker soon notices when the others have done the last jobs.
const WAIT_MILLIS: u64 = 100;

#[derive(Deserialize)]
struct Task {
    id: JobId,
    variables: Variables,
}

#[derive(Deserialize)]
struct Variables {
    n: Variable<u64>,
    t: Variable<f64>,
}

#[derive(Deserialize)]
struct Variable<T> {
    value: T,
}

/// One worker's connection.
struct Worker {
    name: String,
    sender: SendRequest<Full<Bytes>>,
    authorization: String,
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let (options, password) = (bench.options, format!("{:032x}", fastrand::u128(..)));
    ensure!(options.instances == 1, "the HTTP workloads have one instance");
    let is_latency = options.workload == Workload::HttpLatency;
    if !is_latency {
        timed::enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    }
    let builder = Engine::builder(&settings(bench, &password)?).without_programs();
    let engine = options.shape.ports().fold(builder, EngineBuilder::port).open()?;
    let router =
        Api::new(&engine)?.into_router().route("/empty", post(async |_: Bytes| StatusCode::NO_CONTENT));
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let listener = server.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    server.spawn(axum::serve(listener, router).into_future());

    let (runtime, runs) = (Builder::new_current_thread().enable_all().build()?, Mutex::default());
    let connect = |number| Worker::connect(address, number, &password);
    let mut workers =
        runtime.block_on(try_join_all((0..if is_latency { 1 } else { CONNECTIONS }).map(connect)))?;
    if !is_latency {
        let (began, each) = (Instant::now(), bench.jobs.div_ceil(CONNECTIONS as u64));
        runtime.block_on(try_join_all(workers.iter_mut().map(|worker| worker.call_empty_route(each))))?;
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
            runtime.block_on(try_join_all(workers.iter_mut().map(|worker| worker.work(bench, &runs))));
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

/// It reads the handlers' settings, which other workloads ignore, because its own type is declared there.
fn settings(bench: &Bench<'_>, password: &str) -> anyhow::Result<Settings> {
    let mut sources = bench.sources.clone();
    sources.ignore.retain(|prefix| prefix != "fusee.handler.");
    sources
        .set
        .extend([format!("fusee.api.password={password}"), "fusee.handler.noop.external=true".to_owned()]);
    sources.load()
}

impl Worker {
    async fn connect(address: SocketAddr, number: usize, password: &str) -> anyhow::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self { name: format!("worker-{number}"), sender, authorization: format!("Bearer {password}") })
    }

    async fn post(&mut self, path: &str, mut body: serde_json::Value) -> anyhow::Result<Bytes> {
        body["workerId"] = self.name.as_str().into();
        let request =
            Request::post(path).header("host", "localhost").header("authorization", &self.authorization);
        self.sender.ready().await?;
        let answer = self.sender.send_request(request.body(body.to_string().into())?).await?;
        let (status, body) = (answer.status(), answer.collect().await?.to_bytes());
        ensure!(status.is_success(), "{path} has answered {status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    async fn call_empty_route(&mut self, calls: u64) -> anyhow::Result<()> {
        for _ in 0..calls {
            self.post("/empty", json!({})).await?;
        }
        Ok(())
    }

    /// Returns when it completed its last job.
    async fn work(&mut self, bench: &Bench<'_>, runs: &Mutex<Runs>) -> anyhow::Result<Instant> {
        let topics = [json!({ "topicName": "noop", "lockDuration": STALL_LIMIT.as_millis() as u64 })];
        let fetch =
            json!({ "maxTasks": TASKS_PER_FETCH, "asyncResponseTimeout": WAIT_MILLIS, "topics": topics });
        let mut last_job_at = Instant::now();
        while (runs.lock().numbers.len() as u64) < bench.jobs {
            bench.check_interrupt()?;
            ensure!(last_job_at.elapsed() < STALL_LIMIT, "a worker has had no job for {STALL_LIMIT:?}");
            let answer = self.post("/engine-rest/external-task/fetchAndLock", fetch.clone()).await?;
            let (tasks, now) =
                (serde_json::from_slice::<Vec<Task>>(&answer).context("a task")?, unix_millis());
            for Task { id, variables: Variables { n, t } } in tasks {
                self.post(&format!("/engine-rest/external-task/{id}/complete"), json!({})).await?;
                let mut runs = runs.lock();
                runs.numbers.push(n.value);
                runs.lateness_ms.extend((t.value > 0.0).then_some(now - t.value));
                last_job_at = Instant::now();
            }
        }
        Ok(last_job_at)
    }
}
