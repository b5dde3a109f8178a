//! The workloads that time a fixed number of jobs: draining, enqueueing and latency.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fusee::{DatabaseKind, JobFilter, JobId, JobState, ListenerPort, NewJob};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::background;
use crate::load_test::audit::report::{Report, rounded};
use crate::load_test::audit::{ledger, serial};
use crate::load_test::jobs::shape::{LARGEST_TENANT, Probe};
use crate::load_test::options::{Bench, Options, Workload, tuned};
use crate::load_test::process::fleet::Fleet;
use crate::load_test::process::instance;

/// The queue in which `--blocked` stores jobs behind a stopped port.
const STOPPED_QUEUE: &str = "stopped";
pub const JOBS_PER_CALL: u64 = 1000;
const BYTES_PER_CALL: u64 = 16 << 20;
const LOG_POSITION: &str = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint AS n";
pub const SINGLE_CALLERS: u64 = 8;
/// After this long without progress, the database is asked whether any job is left. Every workload starts its first job
/// sooner.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// The test fails after this long without progress. It exceeds the default lock time, so that expired locks can be
/// taken over first.
pub const STALL_LIMIT: Duration = Duration::from_secs(120);
/// A workload's own jobs are due within this long of its beginning. The rows that only fill the table are not.
const WINDOW: Duration = Duration::from_secs(86_400);

pub fn drain(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    let database = bench.bank();
    if bench.options.workload == Workload::Recovery {
        // Write the expired locks with SQL, because no real instance would lock this many jobs before it died.
        let (prefix, due_from) = (&bench.prefix, bench.began.timestamp_micros());
        let due_before = (bench.began + WINDOW).timestamp_micros();
        database.execute(&format!(
            "UPDATE {prefix}jobs SET locked_until = due_at, lock_version = 1 WHERE due_at >= {due_from} AND due_at < {due_before}"
        ))?;
    }
    let fleet = Fleet::launch(bench, bench.sources.clone(), 0)?;
    let log_position = || match bench.client.database_kind() {
        DatabaseKind::Postgres => {
            database.numbers(LOG_POSITION).map(|mut bytes| bytes.pop().map(i64::cast_unsigned))
        }
        _ => Ok(None),
    };
    let before = log_position()?;
    let elapsed = background::during(bench, || run_jobs(bench, fleet, report))?;
    report.record_time(elapsed);
    report.wal_bytes_per_job =
        before.zip(log_position()?).map(|(before, after)| (after - before) / bench.jobs);
    Ok(())
}

pub fn enqueue(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let bar = bench.progress_bar("enqueueing");
    let runtime = tokio::runtime::Runtime::new()?;
    let in_transactions = |job: &(dyn Fn(u64) -> Option<NewJob> + Sync)| match bench.options.workload {
        #[cfg(feature = "sqlx")]
        Workload::EnqueueSqlx => runtime.block_on(super::sqlx::insert_in_transactions(bench, job)),
        Workload::EnqueueWithin => insert_in_transactions(bench, job),
        _ => bail!("this build has no sqlx; build it with --features sqlx"),
    };
    let has_baseline = matches!(bench.options.workload, Workload::EnqueueWithin | Workload::EnqueueSqlx);
    if has_baseline {
        let began = Instant::now();
        in_transactions(&|_| None)?;
        report.bare_per_s = Some(rounded(bench.jobs as f64 / began.elapsed().as_secs_f64()));
    }
    let began = Instant::now();
    match bench.options.workload {
        _ if has_baseline => in_transactions(&|n| Some(bench.options.shape.job(n, 0.0)))?,
        Workload::EnqueueBulk => enqueue_in_bulk(bench, &bar)?,
        _ => runtime.block_on(enqueue_singly(bench, &bar))?,
    }
    report.record_time(began.elapsed());
    // Running the jobs is not timed. It shows that each one was stored.
    run_jobs(bench, Fleet::launch(bench, tuned(&bench.sources), 0)?, report).map(drop)
}

pub fn lateness(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let Options { remote, workload, ref shape, .. } = *bench.options;
    let (in_parent, in_instance) = if remote { (bench.jobs, 0) } else { (0, bench.jobs) };
    let fleet = Fleet::launch(bench, bench.sources.clone(), in_instance)?;
    std::thread::scope(|scope| {
        let producer = scope.spawn(|| instance::produce(&bench.client, workload, shape, in_parent));
        run_jobs(bench, fleet, report).and(producer.join().expect("the producer does not panic"))
    })
}

/// Stores the jobs of `--future-timers` and `--blocked`, which fill the table and must never run.
pub fn store_unrunnable_jobs(bench: &Bench<'_>) -> anyhow::Result<()> {
    let probe = || NewJob::new(&Probe { n: u64::MAX, ..Probe::default() });
    let unknown = || NewJob::from_json("unknown", "{}");
    let timers = (0..bench.options.future_timers).map(|n| {
        let timer = probe().after(Duration::from_secs(365 * 86_400 + n));
        if bench.options.timer_queues { timer.queue(format!("timers-{n}")) } else { timer }
    });
    if bench.options.blocked > 0 {
        bench.client.ports().declare(ListenerPort::new(STOPPED_QUEUE, STOPPED_QUEUE).initially_stopped())?;
    }
    // The first blocked job takes the key and never releases it, because no instance has its handler.
    let blocked = (0..bench.options.blocked).map(|n| match n % 3 {
        _ if n == 0 => unknown().exclusive("held"),
        0 => probe().exclusive("held"),
        1 => probe().queue(STOPPED_QUEUE),
        _ => unknown(),
    });
    enqueue_all(bench, timers.chain(blocked)).map(drop)
}

pub fn enqueue_all(bench: &Bench<'_>, mut jobs: impl Iterator<Item = NewJob>) -> anyhow::Result<Vec<JobId>> {
    let mut ids = Vec::new();
    loop {
        bench.check_interrupt()?;
        match bench.client.enqueue_many(jobs.by_ref().take(JOBS_PER_CALL as usize))? {
            more if more.is_empty() => return Ok(ids),
            more => ids.extend(more),
        }
    }
}

pub fn enqueue_in_bulk(bench: &Bench<'_>, bar: &ProgressBar) -> anyhow::Result<()> {
    let job = |n| match (bench.options.shape.job(n, 0.0), bench.options.workload) {
        (job, Workload::Serial) => job.exclusive((n % serial::KEYS).to_string()),
        (job, Workload::Burst) => job.at(bench.began),
        (job, Workload::Fairness) => job.tenant(LARGEST_TENANT),
        (job, _) => job,
    };
    let has_join = bench.options.workload == Workload::Join;
    let (end, mut ids) = (bench.jobs - u64::from(has_join), Vec::new());
    let per_call = JOBS_PER_CALL.min(BYTES_PER_CALL.div_ceil(bench.options.shape.payload_bytes as u64 + 1));
    for first in (0..end).step_by(per_call as usize) {
        bench.check_interrupt()?;
        ids.extend(bench.client.enqueue_many((first..end.min(first + per_call)).map(job))?);
        bar.set_position(ids.len() as u64);
    }
    if has_join {
        bench.client.enqueue(job(end).after_all(ids))?;
    }
    bar.finish_and_clear();
    Ok(())
}

fn insert_in_transactions(
    bench: &Bench<'_>,
    job: impl Fn(u64) -> Option<NewJob> + Sync,
) -> anyhow::Result<()> {
    let (bank, job) = (&*bench.bank(), &job);
    let call = move |caller| {
        (caller..bench.jobs)
            .step_by(SINGLE_CALLERS as usize)
            .try_for_each(|n| bench.check_interrupt().and(Ok(bank.insert_one(n, job(n))?)))
    };
    std::thread::scope(|scope| {
        let callers: Vec<_> = (0..SINGLE_CALLERS).map(|caller| scope.spawn(move || call(caller))).collect();
        callers.into_iter().try_for_each(|caller| caller.join().expect("a caller does not panic"))
    })
}

async fn enqueue_singly(bench: &Bench<'_>, bar: &ProgressBar) -> anyhow::Result<()> {
    let mut callers = JoinSet::new();
    for caller in 0..SINGLE_CALLERS {
        let (client, interrupt, bar, jobs) =
            (bench.client.clone(), bench.interrupt.clone(), bar.clone(), bench.jobs);
        let shape = bench.options.shape.clone();
        callers.spawn(async move {
            for n in (caller..jobs).step_by(SINGLE_CALLERS as usize).take_while(|_| !interrupt.is_requested())
            {
                client.enqueue_async(shape.job(n, 0.0)).await?;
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
fn run_jobs(bench: &Bench<'_>, mut fleet: Fleet<'_>, report: &mut Report) -> anyhow::Result<Duration> {
    let began = Instant::now();
    fleet.start();
    await_end(bench, &mut fleet, bench.jobs)?;
    let elapsed = began.elapsed();

    let runs = fleet.finish(report);
    report.record_account(runs.numbers.len() as u64, &ledger::account(0..bench.jobs, &runs.numbers));
    report.out_of_turn = match bench.options.workload {
        Workload::Serial => Some(serial::out_of_turn(&runs.spans)),
        Workload::Join => Some(serial::ended_after_start_of(bench.jobs - 1, &runs.spans)),
        _ => None,
    };
    report.record_lateness(runs.lateness_ms);
    Ok(elapsed)
}

pub fn await_end(bench: &Bench<'_>, fleet: &mut Fleet<'_>, jobs: u64) -> anyhow::Result<()> {
    let (bar, mut last_progress) = (bench.progress_bar("running"), Instant::now());
    loop {
        if fleet.receive(Duration::from_millis(100)) {
            last_progress = Instant::now();
        }
        fleet.check_alive()?;
        bar.set_position(fleet.finished());
        // The database is asked only when the end seems to have come, so that asking adds no load.
        let all_reported = fleet.finished() >= jobs;
        if (all_reported || last_progress.elapsed() >= QUIET_PERIOD) && is_drained(bench, all_reported)? {
            break;
        }
        ensure!(
            last_progress.elapsed() < STALL_LIMIT,
            "no job has run for {STALL_LIMIT:?}, and some are left"
        );
    }
    bar.finish_and_clear();
    Ok(())
}

/// Whether all of the workload's jobs have ended. `Client::status` would also count the blocked jobs and future timers,
/// which can take longer than the drain being timed.
fn is_drained(bench: &Bench<'_>, all_reported: bool) -> fusee::Result<bool> {
    let filter = |state| JobFilter {
        state,
        due_from: Some(bench.began),
        due_before: Some(bench.began + WINDOW),
        ..JobFilter::default()
    };
    let has_any = |state| bench.client.jobs().count(&filter(state), 1).map(|count| count.number() > 0);
    if !has_any(None)? {
        return Ok(true);
    }
    // With `fusee.history.keep`, finished jobs stay in the table, so the test would never see it empty.
    Ok(all_reported && has_any(Some(JobState::Finished))? && !has_any(Some(JobState::Running))?)
}
