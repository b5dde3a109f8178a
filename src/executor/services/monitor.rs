//! Periodic checks: queued jobs that have stopped moving, ports' stale slots, timers that lack a thread, progress
//! and statistics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use metrics::{counter, gauge};
use uuid::Uuid;

use crate::executor::policy::PoolKind;
use crate::executor::services::busy_threads::BusyThreads;
use crate::executor::services::{Next, Service};
use crate::executor::state::ExecutorState;
use crate::model::{Write, WriteResult};

/// This is several times the wait that a queued job should expect. A shorter period would give back healthy queues.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Monitor {
    state: Arc<ExecutorState>,
    reporter: Uuid,
    check_at: Instant,
    progress_at: Instant,
    expected_starts: [u64; 2],
    busy_threads: BusyThreads,
}

impl Monitor {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        let (check_at, (expected_starts, busy_threads)) = (next_check(&state), Default::default());
        Self {
            state,
            reporter: Uuid::now_v7(),
            check_at,
            progress_at: Instant::now(),
            expected_starts,
            busy_threads,
        }
    }
}

impl Service for Monitor {
    fn first(&self) -> Next {
        Next::After(REPORT_INTERVAL.min(self.check_at.saturating_duration_since(Instant::now())))
    }

    fn step(&mut self) -> Next {
        if Instant::now() >= self.check_at {
            release_stuck(&self.state, &mut self.expected_starts);
            sweep_slots(&self.state, SHORTEST_PERIOD / 2);
            self.check_at = next_check(&self.state);
        }
        if Instant::now() >= self.progress_at {
            self.progress_at = Instant::now() + REPORT_INTERVAL;
            save_progress(&self.state);
        }
        self.busy_threads.check(&self.state);
        report(&self.state, self.reporter);
        self.first()
    }

    fn finish(&mut self) {
        sweep_slots(&self.state, Duration::ZERO);
        report(&self.state, self.reporter);
    }
}

fn next_check(state: &ExecutorState) -> Instant {
    Instant::now() + state.config.async_jobs.wait_time.max(SHORTEST_PERIOD)
}

/// Writes what the handlers have reported since the last call. A report that is not written waits for the next.
fn save_progress(state: &ExecutorState) {
    let mut leases = state.leases.unsettled();
    leases.retain(|lease| state.sources[lease.source_id].memory.is_none());
    let reports: Vec<_> =
        leases.iter().filter_map(|lease| Some((lease, lease.flags.progress.lock().take()?))).collect();
    if reports.is_empty() {
        return;
    }
    let writes = reports.iter().map(|(lease, json)| (lease.token, Write::Progress(json.clone()))).collect();
    let results = state
        .store
        .write(writes, Default::default())
        .map(|written| written.write_results)
        .unwrap_or_default();
    for (place, (lease, json)) in reports.into_iter().enumerate() {
        if results.get(place).is_none_or(|result| *result == WriteResult::Busy) {
            lease.flags.progress.lock().get_or_insert(json);
        }
    }
}

/// Deletes the slots of a port's last jobs, which no claim has followed within this long to do it. An idle instance
/// makes no query, and a busy port's claims are not held up. The pruning thread makes up for a sweep that fails.
fn sweep_slots(state: &ExecutorState, grace: Duration) {
    if state.stale_slots.lock().extract_if(|_, since| since.elapsed() >= grace).count() > 0 {
        let _ = state.store.sweep_slots();
    }
}

/// Gives back a queue that has stopped moving. The queue fills while jobs are quick, and if slow ones follow, they
/// would wait here while other instances are idle.
///
/// `expected_starts` holds, for each pool, the count of starts at which all jobs queued at the last check have left.
fn release_stuck(state: &ExecutorState, expected_starts: &mut [u64; 2]) {
    for pool in PoolKind::ALL {
        let started = state.counters.started[pool as usize].load(Relaxed);
        if started < expected_starts[pool as usize] {
            state.capacity.forget_run_times(pool);
            state.release_queued(pool);
        }
        expected_starts[pool as usize] = started + state.queued(pool) as u64;
    }
}

/// Statistics that cannot be written are dropped without a message, because the renewal thread reports the outage.
fn report(state: &ExecutorState, reporter: Uuid) {
    let _ = state.report_to_ports();
    state
        .observers
        .take_news()
        .into_iter()
        .for_each(|news| drop(state.store.report_activity(reporter, news)));
    if state.resolver_signal.is_some() {
        let load = state.load();
        gauge!("fusee_pool_threads").set(load.threads as f64);
        gauge!("fusee_queued_jobs").set(load.queued as f64);
        gauge!("fusee_held_jobs").set(load.held as f64);
        counter!("fusee_claims_total").absolute(state.counters.claims.load(Relaxed));
        counter!("fusee_conflicts_total").absolute(state.counters.conflicts.load(Relaxed));
    }
}
