//! One child process of a load test. It reads its instructions from standard input and reports its progress on standard
//! output, as lines of JSON.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use chrono::{DateTime, Utc};
use crossbeam_channel::RecvTimeoutError;
use fusee::{Client, Engine, EngineBuilder, NewJob};
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::Sources;
use crate::load_test::jobs::flows::{Flow, STEPS, value_of};
use crate::load_test::jobs::shape::{Kind, RUNS, Runs, Shape, clock, tenant_name, unix_millis};
use crate::load_test::jobs::transfers::{self, EXTERNAL_TYPE};
use crate::load_test::jobs::{bank, flows, http_worker};
use crate::load_test::options::Workload;

/// For every four instances of the test. More frequent reports from many instances would take a tenth of a small machine.
const REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// The producer waits this long, so that the instances are idle before anything is timed.
const SETTLING_TIME: Duration = Duration::from_millis(1500);
/// In `fairness`, the backlog has the numbers below this.
pub const FIRST_QUIET_JOB: u64 = 1 << 32;

/// What an instance is to do, sent as the first line of its input. A second line tells it to start, and the end of the
/// input tells it to stop.
#[derive(Serialize, Deserialize)]
pub struct InstanceSpec {
    pub sources: Sources,
    pub workload: Workload,
    pub prefix: String,
    pub shape: Shape,
    pub instances: u16,
    /// How many jobs this instance is to enqueue itself.
    pub produce: u64,
    pub has_sleepers: bool,
}

/// A message from an instance to the parent. The first one means that the instance is ready. `runs` holds the runs
/// since the previous message, and the other fields are totals.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    pub runs: Runs,
    pub finished: u64,
    pub conflicts: u64,
    pub cpu_s: f64,
    pub peak_rss_mb: Option<f64>,
}

pub fn run() -> anyhow::Result<()> {
    let mut input = io::stdin().lines();
    let mut spec: InstanceSpec =
        serde_json::from_str(&input.next().context("the parent sent no specification")??)?;
    spec.sources.set.push("jobExecutorStarter.startOnSystemStartup=false".to_owned());
    let is_chaos = spec.workload == Workload::Chaos;
    let password = is_chaos.then(|| http_worker::declare(&mut spec.sources, EXTERNAL_TYPE));
    let settings = spec.sources.load()?;
    let bank = bank::open(Client::connect(&settings)?, &spec.prefix);
    let mut handlers = match spec.workload {
        Workload::Chaos => bank.handlers(!spec.shape.own_commits),
        workload if workload.is_of_workflows() => Vec::new(),
        workload => spec.shape.handlers(&*bank, matches!(workload, Workload::Serial | Workload::Join)),
    };
    if spec.workload.is_of_workflows() || spec.has_sleepers {
        handlers.extend(flows::handlers(
            bank.clone(),
            spec.shape.handler.unwrap_or(Kind::Async),
            !spec.shape.own_commits,
        ));
    }
    drop(bank);
    let mut builder = handlers.into_iter().fold(Engine::builder(&settings), EngineBuilder::handler);
    builder = spec.shape.ports().fold(builder, EngineBuilder::port);
    if is_chaos {
        builder = transfers::ports().into_iter().fold(builder.without_programs(), EngineBuilder::port);
    }
    let engine = builder.open()?;
    publish(&Progress::default())?;
    input.next().context("no signal to start")??;
    drop(input);

    let cpu_before = cpu_seconds();
    engine.start()?;
    let _server = password.map(|password| serve_echoing_workers(&engine, password)).transpose()?;
    let report_interval = REPORT_INTERVAL * u32::from(spec.instances.div_ceil(4));
    let (failure, end) = crossbeam_channel::bounded(2);
    let (client, input_ended) = (engine.client().clone(), failure.clone());
    std::thread::spawn(move || {
        input_ended.send(io::copy(&mut io::stdin(), &mut io::sink()).map(drop).map_err(Into::into))
    });
    std::thread::spawn(move || {
        produce(&client, spec.workload, &spec.shape, spec.produce).map_err(|error| failure.send(Err(error)))
    });
    let progress = |engine: &Engine| {
        let stats = engine.stats();
        let (runs, cpu_s) = (std::mem::take(&mut *RUNS.lock()), cpu_seconds() - cpu_before);
        Progress { runs, finished: stats.finished, conflicts: stats.conflicts, cpu_s, peak_rss_mb: None }
    };
    let mut last_reported = 0;
    loop {
        match end.recv_timeout(report_interval) {
            Err(RecvTimeoutError::Timeout) => {}
            ending => break ending??,
        }
        let update = progress(&engine);
        if std::mem::replace(&mut last_reported, update.finished) != update.finished
            || update.runs.numbers.len() + update.runs.lateness_ms.len() > 0
            || update.runs.starts > 0
            || !update.runs.spans.is_empty()
        {
            publish(&update)?;
        }
    }
    let mut last = Progress { peak_rss_mb: memory_mb(std::process::id(), "VmHWM:"), ..progress(&engine) };
    engine.shutdown();
    last.runs.append(std::mem::take(&mut RUNS.lock()));
    publish(&last)
}

/// Starts HTTP workers inside this process, so that they are killed and frozen with it.
fn serve_echoing_workers(engine: &Engine, password: String) -> anyhow::Result<http_worker::Server> {
    let server = http_worker::Server::start(engine, password)?;
    for number in 0..4 {
        let worker = server.runtime.block_on(server.connect(number))?;
        server.runtime.spawn(worker.echo(EXTERNAL_TYPE, Duration::from_secs(3)));
    }
    Ok(server)
}

pub fn produce(client: &Client, workload: Workload, shape: &Shape, jobs: u64) -> anyhow::Result<()> {
    std::thread::sleep(SETTLING_TIME);
    if workload == Workload::StepsLatency {
        for n in 0..jobs {
            std::thread::sleep(Duration::from_millis(10));
            let began = Instant::now();
            let sum: u64 =
                client.wait_for(client.enqueue(NewJob::new(Flow::Steps(n)).keep_result())?, None)?;
            RUNS.lock().lateness_ms.push(began.elapsed().as_secs_f64() * 1e3);
            anyhow::ensure!(
                sum == (n * STEPS..(n + 1) * STEPS).map(value_of).sum::<u64>(),
                "a result is wrong"
            );
        }
    } else if matches!(workload, Workload::Latency | Workload::Fairness) {
        let start = Instant::now();
        for n in 0..jobs {
            std::thread::sleep(
                (start + Duration::from_millis(n * 10)).saturating_duration_since(Instant::now()),
            );
            client.enqueue(match workload {
                Workload::Fairness => shape.job(FIRST_QUIET_JOB + n, unix_millis()).tenant(tenant_name(n)),
                _ => shape.job(n, unix_millis()),
            })?;
        }
    } else {
        let first = Utc::now().timestamp_millis() + 2000;
        client.enqueue_many((0..jobs).map(|n| {
            let due = first + (n * 5000 / jobs) as i64;
            shape.job(n, due as f64).at(DateTime::from_timestamp_millis(due).expect("near now"))
        }))?;
    }
    Ok(())
}

fn publish(progress: &Progress) -> anyhow::Result<()> {
    Ok(io::stdout().write_all((serde_json::to_string(progress)? + "\n").as_bytes())?)
}

fn cpu_seconds() -> f64 {
    clock(ClockId::ProcessCPUTime).as_secs_f64()
}

/// Reads a memory figure from `/proc`. Returns `None` on systems other than Linux.
pub fn memory_mb(process: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
