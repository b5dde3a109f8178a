//! The command's options, and the context that every workload is given.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use chrono::{DateTime, Utc};
use clap::ValueEnum;
use fusee::Client;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::Sources;
use crate::interrupt::Interrupt;
use crate::load_test::jobs::bank::{self, Bank};
use crate::load_test::jobs::shape::Shape;

const EXAMPLE_SETTINGS: &str = include_str!("../../../../system.properties.example");

#[derive(clap::Args)]
pub struct Options {
    pub workload: Workload,
    /// How many jobs [default: the workload's own number]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub jobs: Option<u32>,
    /// How many processes run jobs
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub instances: u16,
    /// The URL of one node of a cluster. Repeat it, and the instances and chaos's producers are dealt over the nodes
    #[arg(long = "node", value_name = "URL")]
    pub nodes: Vec<String>,
    /// Add the high-throughput block of system.properties.example
    #[arg(long)]
    pub tuned: bool,
    /// Store this many jobs first that cannot run: behind a held key, in a stopped queue or of an unknown type
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub blocked: u64,
    /// Store this many timers for next year first, to see what they cost
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub future_timers: u64,
    /// Put each of those timers in a queue of its own
    #[arg(long, requires = "future_timers")]
    pub timer_queues: bool,
    /// Have this many workflows go to sleep for a year first, to see what they cost
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub sleeping: u64,
    /// For drain, recovery, serial, join, burst and steady: keep a REPEATABLE READ transaction open meanwhile
    #[arg(long)]
    pub open_transaction: bool,
    /// For the same workloads: keep the dashboard's overview open meanwhile
    #[arg(long)]
    pub dashboard: bool,
    /// For latency, timers, http-latency and fairness: enqueue from another process
    #[arg(long)]
    pub remote: bool,
    /// For steady: how long to go on
    #[arg(long, default_value = "10m", value_parser = fusee::parse_duration)]
    pub duration: Duration,
    /// For steady: the jobs to enqueue each second [default: as many as get done]
    #[arg(long, value_name = "N")]
    pub rate: Option<u32>,
    /// For chaos: the number of kills and freezes
    #[arg(long, default_value_t = 10)]
    pub faults: u32,
    /// For chaos: how many quick jobs for a batch handler go with each transfer
    #[arg(long, default_value_t = 2, value_name = "N")]
    pub receipts: u8,
    /// For chaos: decides the faults and the transfers
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[command(flatten)]
    pub shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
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
    /// As enqueue-within, in transactions of sqlx. It needs a build with the feature sqlx
    EnqueueSqlx,
    /// Time 300 jobs, 10 ms apart, from the enqueue call to the handler
    Latency,
    /// Have HTTP workers fetch 50,000 jobs, 100 at a time, and complete each by itself, over 32 connections
    Http,
    /// Time 300 jobs, 10 ms apart, from the enqueue call to a waiting HTTP worker
    HttpLatency,
    /// Time 300 jobs of quiet tenants, 10 ms apart, beside one tenant's backlog of 1,000,000
    Fairness,
    /// Time how late 2,000 timers fire, due evenly over 5 s
    Timers,
    /// Work off 100,000 timer jobs that are due at one instant
    Burst,
    /// Enqueue and work off jobs together, and report on each tenth of the time
    Steady,
    /// Time the status, a look-up and each page of the dashboard, with 50,000 jobs stored
    Pages,
    /// Work off 5,000 workflows of 10 steps
    Steps,
    /// Time 200 workflows of 10 steps, one at a time, from the enqueue call to the result
    StepsLatency,
    /// Have one workflow run 10,000 children at once
    FanOut,
    /// Have one workflow make 10,000 steps, and time its replay
    Replay,
    /// Send one workflow 10,000 signals in quick succession, and count its replays
    Signals,
    /// Make 20,000 transfers with jobs, timers, workflows and HTTP workers while instances are killed and frozen, and audit the tables
    Chaos,
}

impl Options {
    /// Refuses an option that the workload would ignore, and whose figures would then mislead.
    pub fn check(&self) -> anyhow::Result<()> {
        use Workload::*;
        let has_background = matches!(self.workload, Drain | Recovery | Serial | Join | Burst | Steady);
        for (option, is_ignored) in [
            ("open-transaction", self.open_transaction && !has_background),
            ("dashboard", self.dashboard && !has_background),
            ("remote", self.remote && !matches!(self.workload, Latency | Timers | HttpLatency | Fairness)),
            ("rate", self.rate.is_some() && self.workload != Steady),
        ] {
            ensure!(!is_ignored, "--{option} does not apply to this workload; --help says where it does");
        }
        if matches!(self.workload, Http | HttpLatency) {
            ensure!(self.instances == 1, "the HTTP workloads have one instance");
            ensure!(self.shape.types == 1, "the HTTP workloads have one job type");
        }
        Ok(())
    }

    /// The settings for the instance or producer with this number.
    pub fn on_node(&self, sources: &Sources, number: usize) -> Sources {
        let url = self.nodes.iter().cycle().nth(number).map(|url| format!("fusee.dataSource.url={url}"));
        Sources { set: sources.set.iter().cloned().chain(url).collect(), ..sources.clone() }
    }
}

impl Workload {
    pub fn usual_jobs(self) -> u32 {
        match self {
            Self::Drain | Self::Recovery => 200_000,
            Self::Join | Self::Burst | Self::EnqueueBulk => 100_000,
            Self::Pages | Self::Http => 50_000,
            Self::Fairness => 1_000_000,
            Self::Steady => 0,
            Self::Serial | Self::EnqueueSingle | Self::EnqueueWithin | Self::EnqueueSqlx | Self::Chaos => {
                20_000
            }
            Self::Latency | Self::HttpLatency => 300,
            Self::Timers => 2_000,
            Self::Steps => 5_000,
            Self::StepsLatency => 200,
            Self::FanOut | Self::Replay | Self::Signals => 10_000,
        }
    }

    pub fn is_of_workflows(self) -> bool {
        matches!(self, Self::Steps | Self::StepsLatency | Self::FanOut | Self::Replay | Self::Signals)
    }
}

/// The options, scratch tables and client with which a workload runs.
pub struct Bench<'a> {
    pub options: &'a Options,
    pub jobs: u64,
    pub prefix: String,
    pub sources: Sources,
    pub client: Client,
    pub interrupt: Interrupt,
    /// When the workload began, by the database's clock. The jobs of `--blocked` and `--future-timers` are stored
    /// before this.
    pub began: DateTime<Utc>,
}

/// Adds the example file's high-throughput block to the settings. The block overrides the settings file, and `--set`
/// overrides the block.
pub fn tuned(sources: &Sources) -> Sources {
    let block = EXAMPLE_SETTINGS.lines().skip_while(|line| !line.contains("High throughput"));
    let pairs =
        block.filter_map(|line| line.strip_prefix('#')).filter(|line| line.starts_with(char::is_alphabetic));
    Sources { set: pairs.map(String::from).chain(sources.set.clone()).collect(), ..sources.clone() }
}

impl Bench<'_> {
    pub fn bank(&self) -> Arc<dyn Bank> {
        bank::open(self.client.clone(), &self.prefix)
    }

    pub fn progress_bar(&self, phase: &'static str) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg:10} {wide_bar} {human_pos}/{human_len} {elapsed:>4}");
        ProgressBar::new(self.jobs).with_style(style.expect("a valid template")).with_message(phase)
    }

    pub fn check_interrupt(&self) -> anyhow::Result<()> {
        ensure!(!self.interrupt.is_requested(), "interrupted");
        Ok(())
    }
}
