//! The `steady` workload: a producer and the instances run together for a long time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::background;
use super::timed::{self, JOBS_PER_CALL};
use crate::load_test::audit::ledger::Ledger;
use crate::load_test::audit::report::{Report, Stage, rounded};
use crate::load_test::options::Bench;
use crate::load_test::process::fleet::Fleet;

const STAGES: u32 = 10;
/// Without `--rate`, the producer stays at most this many jobs ahead of the instances.
const LEAD: u64 = 50_000;

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let mut fleet = Fleet::launch(bench, bench.sources.clone(), 0)?;
    let (produced, finished, mut ledger) = (AtomicU64::new(0), AtomicU64::new(0), Ledger::default());
    fleet.start();
    let (began, stage) = (Instant::now(), bench.options.duration / STAGES);
    let mut watch = |stages: std::ops::Range<u32>, report: &mut Report| {
        for number in stages {
            let before = fleet.finished();
            while began.elapsed() < stage * (number + 1) {
                fleet.receive(Duration::from_millis(20));
                fleet.check_alive()?;
                ledger.see(fleet.runs.numbers.drain(..));
                finished.store(fleet.finished(), SeqCst);
            }
            report.stages.push(Stage {
                jobs_per_s: rounded((fleet.finished() - before) as f64 / stage.as_secs_f64()),
                backlog: due(bench, began).unwrap_or(produced.load(SeqCst)).saturating_sub(fleet.finished()),
                rss_mb: fleet.rss_mb(),
                table_mb: rounded(bench.bank().table_bytes()? as f64 / f64::from(1 << 20)),
            });
        }
        anyhow::Ok(())
    };
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let producer = scope.spawn(|| produce(bench, began, &produced, &finished, &is_over));
        // The background activity ends two stages early, so that the report shows the recovery from it.
        let watched = background::during(bench, || watch(0..STAGES - 2, report))
            .and_then(|()| watch(STAGES - 2..STAGES, report));
        is_over.store(true, SeqCst);
        watched.and(producer.join().expect("the producer does not panic"))
    })?;

    report.jobs = produced.into_inner();
    timed::await_end(bench, &mut fleet, report.jobs)?;
    report.record_time(began.elapsed());
    ledger.see(fleet.finish(report).numbers);
    report.record_account(ledger.runs, &ledger.account(0..report.jobs));
    Ok(())
}

/// How many jobs the rate calls for by now. A producer that falls behind shows as backlog too.
fn due(bench: &Bench<'_>, began: Instant) -> Option<u64> {
    bench.options.rate.map(|rate| (began.elapsed().as_secs_f64() * f64::from(rate)) as u64)
}

fn produce(
    bench: &Bench<'_>,
    began: Instant,
    produced: &AtomicU64,
    finished: &AtomicU64,
    is_over: &AtomicBool,
) -> anyhow::Result<()> {
    while !is_over.load(SeqCst) {
        bench.check_interrupt()?;
        let first = produced.load(SeqCst);
        let end =
            due(bench, began).unwrap_or(finished.load(SeqCst) + LEAD).clamp(first, first + JOBS_PER_CALL);
        bench.client.enqueue_many((first..end).map(|n| bench.options.shape.job(n, 0.0)))?;
        produced.store(end, SeqCst);
        if end < first + JOBS_PER_CALL {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}
