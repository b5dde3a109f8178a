//! What a load test found.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clap::ValueEnum;
use fusee::{Origin, Settings};
use indicatif::HumanCount;
use serde::Serialize;

use super::ledger::Account;
use crate::load_test::options::{Bench, Workload};
use crate::output::{row, table};

#[derive(Default, Serialize)]
pub struct Report {
    peer: &'static str,
    version: &'static str,
    workload: String,
    database: String,
    pub jobs: u64,
    instances: u16,
    jobs_per_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps_per_s: Option<f64>,
    seconds: Option<f64>,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    min_ms: Option<f64>,
    /// The peak memory of the instance that used the most.
    pub peak_rss_mb: Option<f64>,
    /// The memory of an instance once it has put the workflows of `--sleeping` to sleep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleeping_rss_mb: Option<f64>,
    pub worker_cpu_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wal_bytes_per_job: Option<u64>,
    handled: u64,
    lost: u64,
    duplicated: u64,
    unexpected: u64,
    /// Jobs that overlapped or swapped with one that a key or a join puts before them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_turn: Option<u64>,
    /// How often a workflow's function ran from the top after its first time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replays: Option<u64>,
    /// For `fairness`: how many of the large tenant's jobs were left when the last quiet one had run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backlog_left: Option<u64>,
    pub conflicts: u64,
    /// The jobs that each instance finished.
    pub shares: Vec<u64>,
    #[serde(flatten)]
    pub chaos: Option<ChaosReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<Stage>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub median_ms: BTreeMap<String, f64>,
    /// The baseline for `enqueue-within` and `enqueue-sqlx`: the rate of the same transactions with a plain INSERT in place of the
    /// enqueue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bare_per_s: Option<f64>,
    /// The baseline for `http`: the rate of the same client's requests to a route that does nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_route_per_s: Option<f64>,
    /// The settings that were given explicitly.
    settings: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
pub struct ChaosReport {
    pub seed: u64,
    pub kills: u32,
    pub freezes: u32,
    pub rolled_back: u64,
    /// Jobs that became dead letters because five faults in a row hit them. The test revives them, as an operator
    /// would.
    pub dead_letters: u64,
    pub wrong_balances: u64,
    /// Those of the transfers that succeeded.
    pub jobs_and_steps: u64,
    /// The cancellations that came in time.
    pub cancelled: u64,
    pub compensated: u64,
    pub firings: u64,
    pub receipts: u64,
    /// How often the tables' invariants were checked, and those that were found broken.
    pub audits: u64,
    pub violations: BTreeSet<String>,
    /// How many times the locks were sampled. `breaches` counts the samples that showed a key held twice, or a port or
    /// a tenant over its limit, and the starts that exceeded a tenant's rate.
    pub samples: u64,
    pub breaches: u64,
}

/// The measurements for one tenth of a `steady` run.
#[derive(Serialize)]
pub struct Stage {
    pub jobs_per_s: f64,
    /// The backlog at the end of the stage. The two sizes below are taken at the same time.
    pub backlog: u64,
    pub rss_mb: Option<f64>,
    pub table_mb: f64,
}

impl Report {
    pub fn new(bench: &Bench<'_>, settings: &Settings) -> Self {
        let changed = settings.in_force().iter().filter(|setting| setting.origin != Origin::Default);
        Self {
            peer: "fusee",
            version: env!("CARGO_PKG_VERSION"),
            workload: Workload::to_possible_value(&bench.options.workload)
                .expect("not hidden")
                .get_name()
                .to_owned(),
            database: bench.client.database_kind().to_string(),
            jobs: bench.jobs,
            instances: bench.options.instances,
            settings: changed.map(|setting| (setting.key.clone(), setting.value.clone())).collect(),
            ..Self::default()
        }
    }

    pub fn record_time(&mut self, elapsed: Duration) {
        self.seconds = Some(rounded(elapsed.as_secs_f64()));
        self.jobs_per_s = Some(rounded(self.jobs as f64 / elapsed.as_secs_f64()));
    }

    pub fn record_lateness(&mut self, mut millis: Vec<f64>) {
        millis.sort_by(f64::total_cmp);
        let percentile =
            |p: usize| millis.get((millis.len() * p).div_ceil(100).saturating_sub(1)).copied().map(rounded);
        (self.min_ms, self.p50_ms, self.p99_ms) = (percentile(0), percentile(50), percentile(99));
    }

    pub fn record_account(&mut self, handled: u64, account: &Account) {
        self.handled = handled;
        (self.lost, self.duplicated, self.unexpected) =
            (account.lost, account.duplicated, account.unexpected);
    }

    pub fn is_sound(&self) -> bool {
        self.lost
            + self.duplicated
            + self.unexpected
            + self.out_of_turn.unwrap_or(0)
            + self
                .chaos
                .as_ref()
                .map_or(0, |chaos| chaos.wrong_balances + chaos.breaches + chaos.violations.len() as u64)
            == 0
    }

    pub fn to_text(&self) -> String {
        let Self { workload, database, instances, lost, duplicated, unexpected, .. } = self;
        let mut rows =
            vec![row!["workload", format!("{workload}: {} jobs on {database}", HumanCount(self.jobs))]];
        if let (Some(rate), Some(seconds)) = (self.jobs_per_s, self.seconds) {
            rows.push(row!["throughput", format!("{} jobs/s ({seconds} s)", HumanCount(rate as u64))]);
        }
        rows.extend(self.steps_per_s.map(|rate| row!["steps", format!("{}/s", HumanCount(rate as u64))]));
        rows.extend(self.backlog_left.map(|jobs| row!["backlog left", HumanCount(jobs)]));
        rows.extend(self.replays.map(|replays| row!["replays", replays]));
        rows.extend(self.sleeping_rss_mb.map(|rss| row!["with the sleepers", format!("{rss} MiB")]));
        if let (Some(min), Some(p50), Some(p99)) = (self.min_ms, self.p50_ms, self.p99_ms) {
            rows.push(row!["delay", format!("least {min} ms, median {p50} ms, p99 {p99} ms")]);
        }
        rows.extend(
            self.bare_per_s.map(|rate| row!["bare INSERT", format!("{}/s", HumanCount(rate as u64))]),
        );
        rows.extend(
            self.empty_route_per_s.map(|rate| row!["empty route", format!("{}/s", HumanCount(rate as u64))]),
        );
        rows.extend(self.median_ms.iter().map(|(name, millis)| row![name, format!("{millis} ms")]));
        for (number, Stage { jobs_per_s, backlog, rss_mb, table_mb }) in (1..).zip(&self.stages) {
            let sizes = format!("memory {:.0} MiB, table {table_mb:.0} MiB", rss_mb.unwrap_or(f64::NAN));
            rows.push(row![
                format!("stage {number}"),
                format!("{jobs_per_s:.0} jobs/s, backlog {backlog}, {sizes}")
            ]);
        }
        let shares: Vec<_> = self.shares.iter().map(|&jobs| HumanCount(jobs).to_string()).collect();
        rows.push(row!["instances", format!("{instances}, which finished {}", shares.join(" + "))]);
        rows.extend(
            self.peak_rss_mb.map(|peak| row!["peak memory", format!("{peak} MiB in the largest instance")]),
        );
        rows.push(row!["conflicts", self.conflicts]);
        rows.extend(self.out_of_turn.map(|jobs| row!["out of turn", jobs]));
        rows.extend(self.chaos.iter().flat_map(ChaosReport::rows));
        rows.push(row!["account", format!("{lost} lost, {duplicated} duplicated, {unexpected} unexpected")]);
        table(rows)
    }
}

impl ChaosReport {
    fn rows(&self) -> Vec<Vec<String>> {
        let Self { seed, kills, freezes, rolled_back, dead_letters, cancelled, compensated, .. } = self;
        let mut rows = vec![
            row!["faults", format!("{kills} kills and {freezes} freezes, with seed {seed}")],
            row![
                "work",
                format!(
                    "{} jobs and steps, {} receipts, {} firings",
                    HumanCount(self.jobs_and_steps),
                    HumanCount(self.receipts),
                    self.firings
                )
            ],
            row![
                "transfers",
                format!(
                    "{rolled_back} rolled back, {cancelled} cancelled, {compensated} compensated, {dead_letters} revived"
                )
            ],
            row!["limits", format!("{} breaches in {} samples", self.breaches, self.samples)],
            row!["invariants", format!("{} broken in {} audits", self.violations.len(), self.audits)],
            row!["balances", format!("{} wrong", self.wrong_balances)],
        ];
        rows.extend(self.violations.iter().map(|violation| row!["broken", violation]));
        rows
    }
}

pub fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
