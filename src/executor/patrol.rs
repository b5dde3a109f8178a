//! The checks that need no haste: queued jobs that have stopped moving, cancelled jobs, and the ports' statistics.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::core::Core;
use super::handler::Crew;
use super::lease::Lease;

/// Several times the wait that a queued job should expect.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);

pub(super) fn run(core: &Arc<Core>) {
    let period = core.config.async_jobs.wait_time.max(SHORTEST_PERIOD);
    // For each crew, the count of starts at which everything queued at the last look will have left.
    let mut expected_starts = [0; 2];
    let mut held_before = Vec::new();
    while !core.leases.drained.wait(period) {
        for crew in Crew::ALL {
            // The queue fills only while jobs are quick. If slow ones follow, they would sit here while others idle.
            let started = core.counters.started[crew as usize].load(Relaxed);
            if started < expected_starts[crew as usize] {
                core.capacity.forget_run_times(crew);
                core.release_queued(crew);
            }
            expected_starts[crew as usize] = started + core.pools[crew as usize].queued() as u64;
        }
        // Renewal is what reports an outage.
        let _ = core.report_to_ports();
        notice_cancellations(core, std::mem::replace(&mut held_before, core.leases.unsettled()));
    }
    let _ = core.report_to_ports();
}

/// Only jobs that have been here for a whole period are asked about, so short ones cost nothing.
fn notice_cancellations(core: &Core, mut leases: Vec<Arc<Lease>>) {
    leases.retain(|lease| !lease.signs.settled.load(SeqCst) && core.feeds[lease.seat].memory.is_none());
    if leases.is_empty() {
        return;
    }
    let Ok(cancelled) = core.store.cancelled(leases.iter().map(|lease| lease.ticket).collect()) else {
        return;
    };
    for (lease, _) in leases.iter().zip(cancelled).filter(|(_, is_cancelled)| *is_cancelled) {
        lease.signs.cancelled.store(true, SeqCst);
        core.alarm.sound();
    }
}
