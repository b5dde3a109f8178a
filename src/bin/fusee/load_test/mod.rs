//! `fusee load-test`: separate processes on scratch tables, through the public API alone.

mod bank;
mod chaos;
mod company;
mod fleet;
pub mod instance;
mod ledger;
mod pages;
mod report;
mod serial;
mod shape;
mod steady;
mod workloads;

use std::time::Duration;

use anyhow::ensure;
use chrono::{DateTime, Utc};
use clap::ValueEnum;
use fusee::{Client, Settings, Tables};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use self::report::Report;
use crate::Sources;
use crate::interrupt::Interrupt;
use crate::output::Output;

const EXAMPLE_SETTINGS: &str = include_str!("../../../../system.properties.example");

/// Keys that would have a load test run the application's tasks, or use and then remove its schedulers' tables.
const BEYOND_SCRATCH: [&str; 8] = [
    "fusee.listenerPort.",
    "fusee.subscription.",
    "fusee.task.",
    "fusee.handler.",
    "fusee.scheduler.",
    "fusee.timerService.scheduler",
    "fusee.timerService.dataSource",
    "fusee.timerService.tablePrefix",
];

#[derive(clap::Args)]
pub struct Options {
    workload: Workload,
    /// How many jobs [default: the workload's own number]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    jobs: Option<u32>,
    /// How many processes run jobs
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    instances: u16,
    /// Add the high-throughput block of system.properties.example
    #[arg(long)]
    tuned: bool,
    /// Store this many jobs first that cannot run: behind a held key, in a stopped queue or of an unknown type
    #[arg(long, default_value_t = 0, value_name = "N")]
    blocked: u64,
    /// Store this many timers for next year first, to see what they cost
    #[arg(long, default_value_t = 0, value_name = "N")]
    future_timers: u64,
    /// Keep a REPEATABLE READ transaction open meanwhile
    #[arg(long)]
    open_transaction: bool,
    /// Keep the dashboard's overview open meanwhile
    #[arg(long)]
    dashboard: bool,
    /// For latency: enqueue from another process
    #[arg(long)]
    remote: bool,
    /// For steady: how long to go on
    #[arg(long, default_value = "10m", value_parser = fusee::parse_duration)]
    duration: Duration,
    /// For steady: the jobs to enqueue each second [default: as many as get done]
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// For chaos: the least number of kills and freezes
    #[arg(long, default_value_t = 10)]
    faults: u32,
    /// For chaos: decides the faults and the transfers
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    shape: shape::Shape,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Workload {
    /// Work off 200,000 stored jobs
    Drain,
    /// Work off 200,000 jobs whose locks have expired
    Recovery,
    /// Work off 20,000 jobs dealt over 1,000 exclusive keys, and check their order
    Serial,
    /// Work off 100,000 jobs, the last of which is a join on all the others
    Join,
    /// Enqueue 100,000 jobs, 1,000 a call
    EnqueueBulk,
    /// Enqueue 20,000 jobs, one a call, from 8 callers
    EnqueueSingle,
    /// Enqueue 20,000 jobs, each in a transaction of its own, from 8 callers
    EnqueueWithin,
    /// Time 300 jobs, 10 ms apart, from the enqueue call to the handler
    Latency,
    /// Time how late 2,000 timers fire, due evenly over 5 s
    Timers,
    /// Work off 100,000 timer jobs that are due at one instant
    Burst,
    /// Enqueue and work off jobs together, and report on each tenth of the time
    Steady,
    /// Time the status, a look-up and each page of the dashboard, with 50,000 jobs stored
    Pages,
    /// Move money in 20,000 transactional jobs while instances are killed and frozen, and audit the tables
    Chaos,
}

impl Workload {
    fn usual_jobs(self) -> u32 {
        match self {
            Self::Drain | Self::Recovery => 200_000,
            Self::Join | Self::Burst | Self::EnqueueBulk => 100_000,
            Self::Pages => 50_000,
            Self::Steady => 0,
            Self::Serial | Self::EnqueueSingle | Self::EnqueueWithin | Self::Chaos => 20_000,
            Self::Latency => 300,
            Self::Timers => 2_000,
        }
    }
}

/// What a workload runs on.
struct Bench<'a> {
    options: &'a Options,
    jobs: u64,
    prefix: String,
    sources: Sources,
    client: Client,
    interrupt: Interrupt,
    /// By the database's clock. The bystanders were stored before it.
    began: DateTime<Utc>,
}

pub fn run(sources: &Sources, options: &Options, output: Output) -> anyhow::Result<()> {
    let prefix = format!("fusee_load_{:08x}_", fastrand::u32(..));
    let mut sources = if options.tuned { tuned(sources) } else { sources.clone() };
    if options.workload == Workload::Chaos {
        sources.set.splice(..0, chaos::SETTINGS.map(String::from));
    }
    sources.set.extend([format!("fusee.dataSource.tablePrefix={prefix}"), "fusee.queues=*".to_owned()]);
    sources.ignore = BEYOND_SCRATCH.map(String::from).into();
    let settings = sources.load()?;
    let interrupt = Interrupt::watch()?;
    let tables = Tables::new(&settings);
    tables.migrate()?;
    let report = measure(&settings, |client| {
        let jobs = options.jobs.unwrap_or(options.workload.usual_jobs()).into();
        Bench { options, jobs, prefix, sources, client, interrupt, began: DateTime::default() }
    });
    let removal = tables.remove();
    let report = report?;
    output.show(&report, || report.to_text())?;
    removal?;
    ensure!(report.is_sound(), "the account of the jobs does not add up");
    Ok(())
}

fn measure<'a>(settings: &Settings, bench: impl FnOnce(Client) -> Bench<'a>) -> anyhow::Result<Report> {
    let mut bench = bench(Client::connect(settings)?);
    let mut report = Report::new(&bench, settings);
    workloads::store_bystanders(&bench)?;
    bench.began = bench.client.now()?;
    let (bench, bank) = (&bench, bench.bank());
    let result = bank.create().map_err(Into::into).and_then(|()| {
        use Workload::*;
        match bench.options.workload {
            Drain | Recovery | Serial | Join | Burst => workloads::drain(bench, &mut report),
            EnqueueBulk | EnqueueSingle | EnqueueWithin => workloads::enqueue(bench, &mut report),
            Latency | Timers => workloads::lateness(bench, &mut report),
            Steady => steady::run(bench, &mut report),
            Pages => pages::run(bench, &mut report),
            Chaos => chaos::run(bench, &mut report),
        }
    });
    result.and(chaos::patiently(bench, || bank.remove())).map(|()| report)
}

/// The block goes over the file and under `--set`.
fn tuned(sources: &Sources) -> Sources {
    let block = EXAMPLE_SETTINGS.lines().skip_while(|line| !line.contains("High throughput"));
    let pairs =
        block.filter_map(|line| line.strip_prefix('#')).filter(|line| line.starts_with(char::is_alphabetic));
    Sources { set: pairs.map(String::from).chain(sources.set.clone()).collect(), ..sources.clone() }
}

impl Bench<'_> {
    fn bank(&self) -> Box<dyn bank::Bank> {
        bank::open(self.client.clone(), &self.prefix)
    }

    fn progress_bar(&self, phase: &'static str) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg:10} {wide_bar} {human_pos}/{human_len} {elapsed:>4}");
        ProgressBar::new(self.jobs).with_style(style.expect("a valid template")).with_message(phase)
    }

    fn check_interrupt(&self) -> anyhow::Result<()> {
        ensure!(!self.interrupt.has_come(), "interrupted");
        Ok(())
    }
}
