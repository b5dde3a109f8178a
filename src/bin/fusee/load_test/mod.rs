//! `fusee load-test`: runs a workload in separate processes on scratch tables, using only the public API.
//!
//! The layers are `jobs`, `options`, `audit`, `process` and `workloads`. Each imports only from those before it.

mod audit;
mod jobs;
mod options;
mod process;
mod workloads;

use anyhow::ensure;
use chrono::DateTime;
use fusee::{Client, Settings, Tables};

use self::audit::report::Report;
pub use self::options::Options;
use self::options::{Bench, Workload, tuned};
pub use self::process::instance::run as run_instance;
use self::workloads::{chaos, fairness, flows, http, pages, steady, timed};
use crate::Sources;
use crate::interrupt::Interrupt;
use crate::output::Output;

/// The settings that a load test leaves out. With them it would run the application's own tasks and programs, or use
/// its schedulers' tables and then drop them.
const IGNORED_SETTINGS: [&str; 9] = [
    "fusee.api.passwordFile",
    "fusee.listenerPort.",
    "fusee.subscription.",
    "fusee.task.",
    "fusee.handler.",
    "fusee.scheduler.",
    "fusee.timerService.scheduler",
    "fusee.timerService.dataSource",
    "fusee.timerService.tablePrefix",
];

pub fn run(sources: &Sources, options: &Options, output: Output) -> anyhow::Result<()> {
    options.check()?;
    let prefix = format!("fusee_load_{:08x}_", fastrand::u32(..));
    let mut sources = if options.tuned { tuned(sources) } else { sources.clone() };
    if options.workload == Workload::Chaos {
        sources.set.splice(..0, chaos::SETTINGS.map(String::from));
    }
    sources.set.extend([format!("fusee.dataSource.tablePrefix={prefix}"), "fusee.queues=*".to_owned()]);
    sources.ignore = IGNORED_SETTINGS.map(String::from).into();
    let sources = options.on_node(&sources, 0);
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
    timed::store_unrunnable_jobs(&bench)?;
    report.sleeping_rss_mb = flows::put_to_sleep(&bench)?;
    bench.began = bench.client.now()?;
    let (bench, bank) = (&bench, bench.bank());
    let result = bank.create().map_err(Into::into).and_then(|()| {
        use Workload::*;
        match bench.options.workload {
            Drain | Recovery | Serial | Join | Burst => timed::drain(bench, &mut report),
            EnqueueBulk | EnqueueSingle | EnqueueWithin | EnqueueSqlx => timed::enqueue(bench, &mut report),
            Latency | Timers => timed::lateness(bench, &mut report),
            Steps | StepsLatency | FanOut | Replay | Signals => flows::run(bench, &mut report),
            Http | HttpLatency => http::run(bench, &mut report),
            Fairness => fairness::run(bench, &mut report),
            Steady => steady::run(bench, &mut report),
            Pages => pages::run(bench, &mut report),
            Chaos => chaos::run(bench, &mut report),
        }
    });
    result.and(chaos::retry_during_outage(bench, || bank.remove())).map(|()| report)
}
