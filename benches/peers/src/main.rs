//! Repeats the headline comparison on PostgreSQL: fusee in turn with the fastest Rust peer for each workload.
//!
//! docs/performance.md has the commands. The role must be able to create databases, since each run gets its own.

mod apalis_runs;
mod graphile_runs;

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgPool};
use url::Url;

const ROUNDS: usize = 3;
const JOBS_PER_CALL: usize = 1000;

/// The payload of `fusee load-test`.
#[derive(Clone, Serialize, Deserialize)]
struct Probe {
    n: usize,
    t: f64,
}

fn probe(n: usize) -> Probe {
    Probe { n, t: 0.0 }
}

#[derive(Clone, Copy)]
enum Workload {
    Drain,
    Serial,
    EnqueueBulk,
    EnqueueSingle,
}

/// Each with its name in `fusee load-test`, its number of jobs and its peer.
const WORKLOADS: [(Workload, &str, usize, &str); 4] = [
    (Workload::Drain, "drain", 200_000, "graphile_worker"),
    (Workload::Serial, "serial", 20_000, "graphile_worker"),
    (Workload::EnqueueBulk, "enqueue-bulk", 100_000, "apalis-postgres"),
    (Workload::EnqueueSingle, "enqueue-single", 20_000, "apalis-postgres"),
];

#[tokio::main]
async fn main() -> Result<()> {
    let [_, fusee, url] = &Vec::from_iter(std::env::args())[..] else {
        bail!(
            "give the path of a release build of fusee, and a URL such as postgres://me@localhost/postgres"
        );
    };
    let (server, url) = (PgPool::connect(url).await?, Url::parse(url)?);
    println!("{:16}{:>10}{:>10}{:>7}  (jobs a second, medians of {ROUNDS})", "", "fusee", "peer", "ratio");
    for (workload, name, jobs, peer) in WORKLOADS {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            ours.push(
                in_scratch_database(&server, &url, async |url| run_fusee(fusee, url, name, jobs)).await?,
            );
            let run_peer = async |url: &str| match workload {
                Workload::Drain => graphile_runs::work_off(url, jobs, None).await,
                Workload::Serial => graphile_runs::work_off(url, jobs, Some(1000)).await,
                Workload::EnqueueBulk => apalis_runs::enqueue_in_bulk(url, jobs).await,
                Workload::EnqueueSingle => apalis_runs::enqueue_singly(url, jobs).await,
            };
            theirs.push(in_scratch_database(&server, &url, run_peer).await?);
        }
        let [ours, theirs] = [ours, theirs].map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            jobs as f64 / seconds[ROUNDS / 2]
        });
        println!("{name:16}{ours:10.0}{theirs:10.0}{:7.1}  {peer}", ours / theirs);
    }
    Ok(())
}

/// Each run returns the seconds that it took.
async fn in_scratch_database(
    server: &PgPool,
    url: &Url,
    run: impl AsyncFn(&str) -> Result<f64>,
) -> Result<f64> {
    let (name, mut url) = (format!("fusee_peers_{}", std::process::id()), url.clone());
    url.set_path(&name);
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(server).await?;
    let seconds = run(url.as_str()).await;
    sqlx::raw_sql(AssertSqlSafe(format!("DROP DATABASE {name} WITH (FORCE)"))).execute(server).await?;
    seconds
}

fn run_fusee(program: &str, url: &str, workload: &str, jobs: usize) -> Result<f64> {
    let output = Command::new(program)
        .args(["load-test", workload, "--tuned", "--json", "--config=/dev/null", &format!("--jobs={jobs}")])
        .env("SYSTEM_PROPERTIES", serde_json::json!({ "fusee.dataSource.url": url }).to_string())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<serde_json::Value>(&output.stdout)?["seconds"]
        .as_f64()
        .context("the report has no time")
}
