//! Has the database reclaim finished jobs' space sooner than it would by itself.
//!
//! PostgreSQL's autovacuum looks once a minute by default. At full speed the table grows by gigabytes in that time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::executor::services::{Next, Service};
use crate::executor::state::ExecutorState;

const PERIOD: Duration = Duration::from_secs(1);
/// The server is asked only after this instance has finished this many jobs, so a quiet one makes no query.
const JOBS_PER_LOOK: u64 = 20_000;
/// Beside an open snapshot a vacuum frees nothing, and without a rest it would run all the time.
const REST_PER_WORK: u32 = 2;

pub(crate) struct Vacuum {
    pub state: Arc<ExecutorState>,
    /// The count of finished jobs at the last look.
    pub finished: u64,
}

impl Service for Vacuum {
    fn step(&mut self) -> Next {
        let (finished, began) = (self.state.counters.finished.load(Relaxed), Instant::now());
        if finished >= self.finished + JOBS_PER_LOOK {
            self.finished = finished;
            if let Err(error) = self.state.store.vacuum() {
                log::debug!("the jobs table is left to autovacuum: {error}");
            }
        }
        Next::After(PERIOD.max(began.elapsed() * REST_PER_WORK))
    }
}
