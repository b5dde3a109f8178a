//! The jobs of the timed workloads, their handlers, and the options that vary both.

use std::time::Duration;

use chrono::Utc;
use clap::value_parser;
use fusee::{BatchJob, Context, Handler, Job, JobResult, ListenerPort, NewJob, QueueName, Rate, RetryPolicy};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::bank::Bank;
use super::transfers::PORT_SESSIONS;

pub const BATCH_WAIT: Duration = Duration::from_millis(10);
pub const LARGEST_TENANT: &str = "largest";

pub static RUNS: Mutex<Runs> =
    Mutex::new(Runs { numbers: Vec::new(), lateness_ms: Vec::new(), spans: Vec::new(), starts: 0 });

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Varying the jobs")]
pub struct Shape {
    /// Deal the jobs over this many queues
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u64).range(1..=100_000))]
    queues: u64,
    /// Give each of those queues a listener port
    #[arg(long)]
    ports: bool,
    /// Deal the jobs over this many tenants
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    tenants: Option<u64>,
    /// Give this percentage of the jobs to one more tenant
    #[arg(long, default_value_t = 0, value_name = "PERCENT", requires = "tenants", value_parser = value_parser!(u64).range(..=100))]
    largest_tenant: u64,
    /// Give each queue a port that allows each tenant this many jobs in flight
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    tenant_sessions: Option<u32>,
    /// Give each queue a port that admits each tenant at this rate
    #[arg(long, value_name = "RATE")]
    tenant_rate: Option<Rate>,
    /// Deal the jobs over this many types
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u64).range(1..=10_000))]
    pub types: u64,
    /// Deal the jobs over this many priorities
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000))]
    priorities: u64,
    /// Add this many bytes of random text to each payload
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub payload_bytes: usize,
    /// The kind of handler or step. A transactional one inserts a row [default: blocking handlers, async steps]
    #[arg(long, value_enum)]
    pub handler: Option<Kind>,
    /// Have the handler take up to this many jobs in one call
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=10_000))]
    batch: Option<u16>,
    /// Give each transactional job or step a commit of its own, which otherwise --tuned lets them share
    #[arg(long)]
    pub own_commits: bool,
    /// Have each run take this long
    #[arg(long, value_name = "DURATION", value_parser = fusee::parse_duration)]
    sleep: Option<Duration>,
    /// Have each job fail its first attempt, and be retried at once
    #[arg(long)]
    fail_once: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Kind {
    Blocking,
    Async,
    Transactional,
}

/// The job of the timed workloads. `n` identifies it. `t` is the Unix time in milliseconds from which its lateness is
/// measured, or 0 if it is not measured.
#[derive(Default, Serialize, Deserialize)]
pub struct Probe {
    pub n: u64,
    pub t: f64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
}

impl Job for Probe {
    const TYPE: &str = "noop";
}

/// One run of a handler, in nanoseconds on the monotonic clock that the machine's processes share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub n: u64,
    pub start: u64,
    pub end: u64,
}

/// What the handlers have recorded about their runs.
#[derive(Default, Serialize, Deserialize)]
pub struct Runs {
    pub numbers: Vec<u64>,
    pub lateness_ms: Vec<f64>,
    pub spans: Vec<Span>,
    /// How often a workflow's function has run from the top.
    pub starts: u64,
}

impl Runs {
    pub fn append(&mut self, mut more: Self) {
        self.numbers.append(&mut more.numbers);
        self.lateness_ms.append(&mut more.lateness_ms);
        self.spans.append(&mut more.spans);
        self.starts += more.starts;
    }
}

impl Shape {
    pub fn job(&self, n: u64, t: f64) -> NewJob {
        let probe = Probe {
            n,
            t,
            text: std::iter::repeat_with(fastrand::alphanumeric).take(self.payload_bytes).collect(),
        };
        let job = match n % self.types {
            0 => NewJob::new(&probe),
            number => {
                NewJob::from_json(type_name(number), serde_json::to_string(&probe).expect("plain data"))
            }
        };
        let tenant = self.tenants.map(|tenants| match n % 100 < self.largest_tenant {
            true => LARGEST_TENANT.to_owned(),
            false => tenant_name(n % tenants),
        });
        tenant
            .iter()
            .fold(job, NewJob::tenant)
            .priority((n % self.priorities) as i32)
            .queue(queue_name(n % self.queues))
    }

    pub fn ports(&self) -> impl Iterator<Item = ListenerPort> {
        let Self { ports, tenant_sessions, tenant_rate, .. } = *self;
        let has_ports = ports || tenant_sessions.is_some() || tenant_rate.is_some();
        (0..if has_ports { self.queues } else { 0 }).map(queue_name).map(move |queue| {
            let port = ListenerPort::new(&queue, &queue);
            let port = if ports { port.max_sessions(PORT_SESSIONS) } else { port };
            let port = tenant_sessions.into_iter().fold(port, ListenerPort::max_sessions_per_tenant);
            tenant_rate.into_iter().fold(port, ListenerPort::rate_limit_per_tenant)
        })
    }

    pub fn handlers(&self, bank: &dyn Bank, takes_spans: bool) -> Vec<Handler> {
        let Self { sleep, fail_once, .. } = *self;
        let record = move |probe: &Probe, context: &Context| match fail_once && context.attempt() == 1 {
            true => Err("a planned failure".into()),
            false => record(probe, takes_spans),
        };
        let blocking = move |probe: &Probe, context: &Context| {
            sleep.into_iter().for_each(std::thread::sleep);
            record(probe, context)
        };
        let handler = || match self.handler.unwrap_or(Kind::Blocking) {
            Kind::Blocking => Handler::blocking(move |probe, context| blocking(&probe, context)),
            Kind::Transactional if self.own_commits => bank.probe_handler(Box::new(blocking)),
            Kind::Transactional => bank.probe_handler(Box::new(blocking)).share_commits(),
            Kind::Async => Handler::asynchronous(move |probe, context| async move {
                pause(sleep).await;
                record(&probe, &context)
            }),
        };
        let is_transactional = self.handler == Some(Kind::Transactional);
        let record_all = move |jobs: &[BatchJob<Probe>]| {
            // A transactional batch is called again without the jobs that fail, so the others must not count yet.
            let failing: Vec<_> = jobs.iter().filter(|job| fail_once && job.context.attempt() == 1).collect();
            failing.iter().for_each(|job| job.fail("a planned failure"));
            let is_rolled_back = is_transactional && !failing.is_empty();
            jobs.iter().filter(|_| !is_rolled_back).for_each(|job| _ = record(&job.payload, &job.context));
            Ok(())
        };
        let blocking_batch = move |jobs: &[BatchJob<Probe>]| {
            sleep.into_iter().for_each(std::thread::sleep);
            record_all(jobs)
        };
        let batch_handler = |most: u16| match self.handler.unwrap_or(Kind::Blocking) {
            Kind::Blocking => Handler::batch(most.into(), BATCH_WAIT, move |jobs| blocking_batch(&jobs)),
            Kind::Transactional => bank.probe_batch_handler(most.into(), Box::new(blocking_batch)),
            Kind::Async => Handler::asynchronous_batch(most.into(), BATCH_WAIT, move |jobs| async move {
                pause(sleep).await;
                record_all(&jobs)
            }),
        };
        let handler = || self.batch.map_or_else(handler, batch_handler);
        let at_once = || RetryPolicy::forever(Duration::ZERO);
        (0..self.types).map(|number| handler().for_type(type_name(number)).retry(at_once())).collect()
    }
}

async fn pause(length: Option<Duration>) {
    if let Some(length) = length {
        tokio::time::sleep(length).await;
    }
}

fn queue_name(number: u64) -> String {
    if number == 0 { QueueName::default().to_string() } else { format!("queue-{number}") }
}

/// The names do not sort in the order of the numbers, as real ones do not in the order in which their jobs arrive. If
/// they did, tenants' turns would read the table in order, and seem cheaper than they are.
pub fn tenant_name(number: u64) -> String {
    format!("{:016x}", fastrand::Rng::with_seed(number).u64(..))
}

fn type_name(number: u64) -> String {
    if number == 0 { Probe::TYPE.to_owned() } else { format!("{}-{number}", Probe::TYPE) }
}

fn record(probe: &Probe, takes_span: bool) -> JobResult {
    let (start, lateness) = (takes_span.then(nanos), (probe.t > 0.0).then(|| unix_millis() - probe.t));
    let mut runs = RUNS.lock();
    runs.numbers.push(probe.n);
    runs.lateness_ms.extend(lateness);
    runs.spans.extend(start.map(|start| Span { n: probe.n, start, end: nanos() }));
    Ok(())
}

pub fn nanos() -> u64 {
    clock(ClockId::Monotonic).as_nanos() as u64
}

pub fn unix_millis() -> f64 {
    Utc::now().timestamp_micros() as f64 / 1e3
}

pub fn clock(id: ClockId) -> Duration {
    clock_gettime(id).try_into().unwrap_or_default()
}
