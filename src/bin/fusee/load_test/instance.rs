//! One process of a load test. It takes orders on standard input and reports on standard output, as lines of JSON.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use chrono::{DateTime, Utc};
use crossbeam_channel::RecvTimeoutError;
use fusee::{Client, Engine, EngineBuilder, ListenerPort};
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::shape::{RUNS, Runs, Shape, clock, unix_millis};
use super::workloads::STOPPED_QUEUE;
use super::{Workload, bank, chaos};
use crate::Sources;

const REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// Lets the instances go idle before anything is timed.
const SETTLING_TIME: Duration = Duration::from_millis(1500);

/// The first line of input. The second is the signal to start, and its end the signal to stop.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub sources: Sources,
    pub workload: Workload,
    pub prefix: String,
    pub shape: Shape,
    /// How many jobs this instance is to enqueue itself.
    pub produce: u64,
    pub has_blocked_jobs: bool,
}

/// The first says that the instance is ready. The runs are those since the last; the rest are totals.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Bulletin {
    pub runs: Runs,
    pub finished: u64,
    pub conflicts: u64,
    pub cpu_s: f64,
    pub peak_rss_mb: Option<f64>,
}

pub fn serve() -> anyhow::Result<()> {
    let mut input = io::stdin().lines();
    let mut orders: Orders = serde_json::from_str(&input.next().context("no orders")??)?;
    orders.sources.set.push("jobExecutorStarter.startOnSystemStartup=false".to_owned());
    let settings = orders.sources.load()?;
    let bank = bank::open(Client::connect(&settings)?, &orders.prefix);
    let handlers = match orders.workload {
        Workload::Chaos => vec![bank.handler()],
        workload => orders.shape.handlers(&*bank, matches!(workload, Workload::Serial | Workload::Join)),
    };
    drop(bank);
    let mut builder = handlers.into_iter().fold(Engine::builder(&settings), EngineBuilder::handler);
    if orders.workload == Workload::Chaos {
        builder = builder.port(chaos::port());
    }
    if orders.has_blocked_jobs {
        builder = builder.port(ListenerPort::new(STOPPED_QUEUE, STOPPED_QUEUE).initially_stopped());
    }
    let engine = builder.open()?;
    publish(&Bulletin::default())?;
    input.next().context("no signal to start")??;
    drop(input);

    let cpu_before = cpu_seconds();
    engine.start()?;
    let (failure, end) = crossbeam_channel::bounded(2);
    let (client, input_ended) = (engine.client().clone(), failure.clone());
    std::thread::spawn(move || {
        input_ended.send(io::copy(&mut io::stdin(), &mut io::sink()).map(drop).map_err(Into::into))
    });
    std::thread::spawn(move || {
        produce(&client, orders.workload, &orders.shape, orders.produce)
            .map_err(|error| failure.send(Err(error)))
    });
    let bulletin = |engine: &Engine| {
        let stats = engine.stats();
        let (runs, cpu_s) = (std::mem::take(&mut *RUNS.lock()), cpu_seconds() - cpu_before);
        Bulletin { runs, finished: stats.finished, conflicts: stats.conflicts, cpu_s, peak_rss_mb: None }
    };
    let mut told = 0;
    loop {
        match end.recv_timeout(REPORT_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            ending => break ending??,
        }
        let news = bulletin(&engine);
        if std::mem::replace(&mut told, news.finished) != news.finished || !news.runs.numbers.is_empty() {
            publish(&news)?;
        }
    }
    let mut last = Bulletin { peak_rss_mb: memory_mb(std::process::id(), "VmHWM:"), ..bulletin(&engine) };
    engine.shutdown();
    last.runs.append(std::mem::take(&mut RUNS.lock()));
    publish(&last)
}

pub(super) fn produce(client: &Client, workload: Workload, shape: &Shape, jobs: u64) -> anyhow::Result<()> {
    std::thread::sleep(SETTLING_TIME);
    if workload == Workload::Latency {
        let start = Instant::now();
        for n in 0..jobs {
            std::thread::sleep(
                (start + Duration::from_millis(n * 10)).saturating_duration_since(Instant::now()),
            );
            client.enqueue(shape.job(n, unix_millis()))?;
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

fn publish(bulletin: &Bulletin) -> anyhow::Result<()> {
    Ok(io::stdout().write_all((serde_json::to_string(bulletin)? + "\n").as_bytes())?)
}

fn cpu_seconds() -> f64 {
    clock(ClockId::ProcessCPUTime).as_secs_f64()
}

/// Only Linux tells.
pub(super) fn memory_mb(process: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
