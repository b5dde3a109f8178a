//! The timed workloads.

use std::time::{Duration, Instant};

use anyhow::ensure;
use fusee::{DatabaseKind, JobFilter, NewJob};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::fleet::Fleet;
use super::report::{Report, rounded};
use super::shape::Probe;
use super::{Bench, Options, Workload, company, instance, ledger, serial, tuned};

pub(super) const STOPPED_QUEUE: &str = "stopped";
const JOBS_PER_CALL: u64 = 1000;
const BYTES_PER_CALL: u64 = 16 << 20;
const LOG_POSITION: &str = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint AS n";
const SINGLE_CALLERS: u64 = 8;
/// Longer than any workload waits for its first job.
const QUIET_SPELL: Duration = Duration::from_secs(5);
/// Longer than the default lock time.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn drain(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    let database = bench.bank();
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
    let elapsed = company::beside(bench, || work_off(bench, fleet, report))?;
    report.record_time(elapsed);
    report.wal_bytes_per_job =
        before.zip(log_position()?).map(|(before, after)| (after - before) / bench.jobs);
    Ok(())
}

pub(super) fn enqueue(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let bar = bench.progress_bar("enqueueing");
    let runtime = tokio::runtime::Runtime::new()?;
    if bench.options.workload == Workload::EnqueueWithin {
        let began = Instant::now();
        insert_in_transactions(bench, |_| None)?;
        report.bare_per_s = Some(rounded(bench.jobs as f64 / began.elapsed().as_secs_f64()));
    }
    let began = Instant::now();
    match bench.options.workload {
        Workload::EnqueueWithin => insert_in_transactions(bench, |n| Some(bench.options.shape.job(n, 0.0)))?,
        Workload::EnqueueBulk => enqueue_in_bulk(bench, &bar)?,
        _ => runtime.block_on(enqueue_singly(bench, &bar))?,
    }
    report.record_time(began.elapsed());
    // Running the jobs is not timed. It shows that each one was stored.
    work_off(bench, Fleet::launch(bench, tuned(&bench.sources), 0)?, report).map(drop)
}

pub(super) fn lateness(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let Options { remote, workload, ref shape, .. } = *bench.options;
    let (here, there) = if remote { (bench.jobs, 0) } else { (0, bench.jobs) };
    let fleet = Fleet::launch(bench, bench.sources.clone(), there)?;
    std::thread::scope(|scope| {
        let producer = scope.spawn(|| instance::produce(&bench.client, workload, shape, here));
        work_off(bench, fleet, report).and(producer.join().expect("the producer does not panic"))
    })
}

/// Stores the jobs that the workload is to leave alone.
pub(super) fn store_bystanders(bench: &Bench<'_>) -> anyhow::Result<()> {
    let probe = || NewJob::new(&Probe { n: u64::MAX, ..Probe::default() });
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
    let job = |n| match (bench.options.shape.job(n, 0.0), bench.options.workload) {
        (job, Workload::Serial) => job.exclusive((n % serial::KEYS).to_string()),
        (job, Workload::Burst) => job.at(bench.began),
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
            for n in (caller..jobs).step_by(SINGLE_CALLERS as usize).take_while(|_| !interrupt.has_come()) {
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
fn work_off(bench: &Bench<'_>, mut fleet: Fleet<'_>, report: &mut Report) -> anyhow::Result<Duration> {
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

pub(super) fn await_end(bench: &Bench<'_>, fleet: &mut Fleet<'_>, jobs: u64) -> anyhow::Result<()> {
    let (bar, mut heard_at) = (bench.progress_bar("running"), Instant::now());
    loop {
        if fleet.listen(Duration::from_millis(100)) {
            heard_at = Instant::now();
        }
        fleet.check_alive()?;
        bar.set_position(fleet.finished());
        // The database is asked only when the end seems to have come, so that asking adds no load.
        let seems_over = fleet.finished() >= jobs || heard_at.elapsed() >= QUIET_SPELL;
        if seems_over && is_drained(bench)? {
            break;
        }
        ensure!(heard_at.elapsed() < PATIENCE, "no job has run for {PATIENCE:?}, and some are left");
    }
    bar.finish_and_clear();
    Ok(())
}

/// `Client::status` would count the bystanders too, which takes longer than the drain that is being timed.
fn is_drained(bench: &Bench<'_>) -> fusee::Result<bool> {
    let filter = JobFilter {
        due_from: Some(bench.began),
        due_before: Some(bench.began + Duration::from_secs(86_400)),
        ..JobFilter::default()
    };
    Ok(bench.client.jobs().count(&filter, 1)?.number() == 0)
}
