//! Periodic checks: queued jobs that have stopped moving, cancelled jobs, timers that lack a thread, and statistics.

mod busy_threads;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use metrics::{counter, gauge};
use uuid::Uuid;

use self::busy_threads::BusyThreads;
use super::core::Core;
use super::handler::Crew;
use super::lease::Lease;

/// This is several times the wait that a queued job should expect. A shorter period would give back healthy queues.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run(core: &Arc<Core>) {
    let (period, reporter) = (core.config.async_jobs.wait_time.max(SHORTEST_PERIOD), Uuid::now_v7());
    let (mut expected_starts, mut held_before) = ([0; 2], Vec::new());
    let (mut check_at, mut busy_threads) = (Instant::now() + period, BusyThreads::default());
    while !core.leases.drained.wait(REPORT_INTERVAL.min(check_at.saturating_duration_since(Instant::now()))) {
        if Instant::now() >= check_at {
            release_stuck(core, &mut expected_starts);
            notice_cancellations(core, std::mem::replace(&mut held_before, core.leases.unsettled()));
            check_at = Instant::now() + period;
        }
        busy_threads.check(core);
        report(core, reporter);
    }
    report(core, reporter);
}

/// Gives back a queue that has stopped moving. The queue fills while jobs are quick, and if slow ones follow, they
/// would wait here while other instances are idle.
///
/// `expected_starts` holds, for each crew, the count of starts at which all jobs queued at the last check have left.
fn release_stuck(core: &Core, expected_starts: &mut [u64; 2]) {
    for crew in Crew::ALL {
        let started = core.counters.started[crew as usize].load(Relaxed);
        if started < expected_starts[crew as usize] {
            core.capacity.forget_run_times(crew);
            core.release_queued(crew);
        }
        expected_starts[crew as usize] = started + core.pools[crew as usize].queued() as u64;
    }
}

/// Statistics that cannot be written are dropped without a message, because the renewal thread reports the outage.
fn report(core: &Core, reporter: Uuid) {
    let _ = core.report_to_ports();
    core.observers.take_news().into_iter().for_each(|news| drop(core.store.report_activity(reporter, news)));
    if core.gate.is_some() {
        let load = core.load();
        gauge!("fusee_pool_threads").set(load.threads as f64);
        gauge!("fusee_queued_jobs").set(load.queued as f64);
        gauge!("fusee_held_jobs").set(load.held as f64);
        counter!("fusee_claims_total").absolute(core.counters.claims.load(Relaxed));
        counter!("fusee_conflicts_total").absolute(core.counters.conflicts.load(Relaxed));
    }
}

/// Only jobs that have been here for a whole period are asked about, so short ones cost nothing.
fn notice_cancellations(core: &Core, mut leases: Vec<Arc<Lease>>) {
    leases.retain(|lease| !lease.signs.settled.load(SeqCst) && core.feeds[lease.seat].memory.is_none());
    if leases.is_empty() {
        return;
    }
    let Ok(cancelled) = core.store.cancelled(leases.iter().map(|lease| lease.token).collect()) else {
        return;
    };
    for (lease, _) in leases.iter().zip(cancelled).filter(|(_, is_cancelled)| *is_cancelled) {
        lease.signs.cancelled.store(true, SeqCst);
        core.alarm.sound();
    }
}
