//! Gives queued jobs back when they have stopped moving.
//!
//! The queue fills only while jobs are quick. If slow ones follow, they would sit here while other instances idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::core::Core;
use super::handler::Crew;

/// Several times the wait that a queued job should expect.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);

pub(super) fn run(core: &Arc<Core>) {
    let period = core.config.async_jobs.wait_time.max(SHORTEST_PERIOD);
    // For each crew, the count of starts at which everything queued at the last look will have left.
    let mut expected_starts = [0; 2];
    while !core.stopping.wait(period) {
        for crew in Crew::ALL {
            let started = core.counters.started[crew as usize].load(Relaxed);
            if started < expected_starts[crew as usize] {
                core.capacity.forget_run_times(crew);
                core.release_queued(crew);
            }
            expected_starts[crew as usize] = started + core.pools[crew as usize].queued() as u64;
        }
    }
}
