//! The timed workloads.

use std::time::{Duration, Instant};

use anyhow::ensure;
use fusee::{DatabaseKind, NewJob};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::fleet::Fleet;
use super::instance::Probe;
use super::report::Report;
use super::{Bench, Workload, bank, ledger, serial, tuned};

pub(super) const STOPPED_QUEUE: &str = "stopped";
const JOBS_PER_CALL: u64 = 1000;
const LOG_POSITION: &str = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint AS n";
const SINGLE_CALLERS: u64 = 8;
/// Longer than any workload waits for its first job.
const QUIET_SPELL: Duration = Duration::from_secs(5);
/// Longer than the default lock time.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn drain(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    let database = bank::open(bench.client.clone(), &bench.prefix);
    if bench.options.workload == Workload::Recovery {
        // No instance would hoard this many jobs, so the locks of the dead are written by hand.
        database.execute(&format!("UPDATE {}jobs SET locked_until = due_at, version = 1", bench.prefix))?;
    }
    let fleet = Fleet::launch(bench, bench.sources.clone(), 0)?;
    let log_position = || match bench.client.database_kind() {
        DatabaseKind::Postgres => {
            database.numbers(LOG_POSITION).map(|mut bytes| bytes.pop().map(i64::cast_unsigned))
        }
        _ => Ok(None),
    };
    let before = log_position()?;
    let elapsed = work_off(bench, fleet, report)?;
    report.record_time(elapsed);
    report.wal_bytes_per_job =
        before.zip(log_position()?).map(|(before, after)| (after - before) / bench.jobs);
    Ok(())
}

pub(super) fn enqueue(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let bar = bench.progress_bar("enqueueing");
    let runtime = tokio::runtime::Runtime::new()?;
    let began = Instant::now();
    match bench.options.workload {
        Workload::EnqueueBulk => enqueue_in_bulk(bench, &bar)?,
        _ => runtime.block_on(enqueue_singly(bench, &bar))?,
    }
    report.record_time(began.elapsed());
    // Running the jobs is not timed. It shows that each one was stored.
    work_off(bench, Fleet::launch(bench, tuned(&bench.sources), 0)?, report).map(drop)
}

pub(super) fn lateness(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    work_off(bench, Fleet::launch(bench, bench.sources.clone(), bench.jobs)?, report).map(drop)
}

/// Stores the jobs that the workload is to leave alone.
pub(super) fn store_bystanders(bench: &Bench<'_>) -> anyhow::Result<()> {
    let probe = || NewJob::new(&Probe { n: u64::MAX, t: 0.0 });
    let unknown = || NewJob::from_json("unknown", "{}");
    let timers =
        (0..bench.options.future_timers).map(|n| probe().after(Duration::from_secs(365 * 86_400 + n)));
    // The first of them takes the key, and no instance has its handler.
    let blocked = (0..bench.options.blocked).map(|n| match n % 3 {
        _ if n == 0 => unknown().exclusive("held"),
        0 => probe().exclusive("held"),
        1 => probe().queue(STOPPED_QUEUE),
        _ => unknown(),
    });
    let mut jobs = timers.chain(blocked);
    while !bench.client.enqueue_many(jobs.by_ref().take(JOBS_PER_CALL as usize))?.is_empty() {
        bench.check_interrupt()?;
    }
    Ok(())
}

fn enqueue_in_bulk(bench: &Bench<'_>, bar: &ProgressBar) -> anyhow::Result<()> {
    let job = |n| match (NewJob::new(&Probe { n, t: 0.0 }), bench.options.workload) {
        (job, Workload::Serial) => job.exclusive((n % serial::KEYS).to_string()),
        (job, _) => job,
    };
    let has_join = bench.options.workload == Workload::Join;
    let (end, mut ids) = (bench.jobs - u64::from(has_join), Vec::new());
    for first in (0..end).step_by(JOBS_PER_CALL as usize) {
        bench.check_interrupt()?;
        ids.extend(bench.client.enqueue_many((first..end.min(first + JOBS_PER_CALL)).map(job))?);
        bar.set_position(ids.len() as u64);
    }
    if has_join {
        bench.client.enqueue(job(end).after_all(ids))?;
    }
    bar.finish_and_clear();
    Ok(())
}

async fn enqueue_singly(bench: &Bench<'_>, bar: &ProgressBar) -> anyhow::Result<()> {
    let mut callers = JoinSet::new();
    for caller in 0..SINGLE_CALLERS {
        let (client, interrupt, bar, jobs) =
            (bench.client.clone(), bench.interrupt.clone(), bar.clone(), bench.jobs);
        callers.spawn(async move {
            for n in (caller..jobs).step_by(SINGLE_CALLERS as usize).take_while(|_| !interrupt.has_come()) {
                client.enqueue_async(Probe { n, t: 0.0 }).await?;
                bar.inc(1);
            }
            fusee::Result::Ok(())
        });
    }
    callers.join_all().await.into_iter().collect::<fusee::Result<()>>()?;
    bar.finish_and_clear();
    bench.check_interrupt()
}

/// Starts the instances, and returns the time until the database shows no unfinished job.
fn work_off(bench: &Bench<'_>, mut fleet: Fleet<'_>, report: &mut Report) -> anyhow::Result<Duration> {
    let bar = bench.progress_bar("running");
    let began = Instant::now();
    let mut heard_at = began;
    fleet.start();
    loop {
        if fleet.listen(Duration::from_millis(100)) {
            heard_at = Instant::now();
        }
        fleet.check_alive()?;
        bar.set_position(fleet.finished());
        // The database is asked only when the end seems to have come, so that asking adds no load.
        let seems_over = fleet.finished() >= bench.jobs || heard_at.elapsed() >= QUIET_SPELL;
        if seems_over && is_drained(bench)? {
            break;
        }
        ensure!(heard_at.elapsed() < PATIENCE, "no job has run for {PATIENCE:?}, and some are left");
    }
    let elapsed = began.elapsed();
    bar.finish_and_clear();
    let runs = fleet.finish(report);
    report.record_account(runs.numbers.len(), &ledger::account(0..bench.jobs, &runs.numbers));
    report.out_of_turn = match bench.options.workload {
        Workload::Serial => Some(serial::out_of_turn(&runs.spans)),
        Workload::Join => Some(serial::ended_after_start_of(bench.jobs - 1, &runs.spans)),
        _ => None,
    };
    report.record_lateness(runs.lateness_ms);
    Ok(elapsed)
}

/// `Client::status` would count the future timers too, which takes longer than the drain that is being timed.
fn is_drained(bench: &Bench<'_>) -> fusee::Result<bool> {
    if bench.options.future_timers == 0 {
        return Ok(bench.client.status()?.jobs.total() == bench.options.blocked);
    }
    let soon = (chrono::Utc::now() + Duration::from_secs(86_400)).timestamp_micros();
    let first = |state| {
        let lane = format!("state = {state} AND queue = 'default' AND job_type = 'noop' AND priority = 0");
        let sql =
            format!("SELECT due_at AS n FROM {}jobs WHERE {lane} ORDER BY due_at LIMIT 1", bench.prefix);
        bank::open(bench.client.clone(), &bench.prefix).numbers(&sql)
    };
    Ok([first(0)?, first(1)?].concat().iter().all(|&due| due > soon))
}
