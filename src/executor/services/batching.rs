//! The thread that closes the batches which have waited long enough for more jobs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::services::{Next, Service};
use crate::executor::signal::Latch;
use crate::executor::state::ExecutorState;
use crate::executor::worker::dispatch;
use crate::time::LONGEST_DELAY;

pub(crate) struct BatchClosing(pub Arc<ExecutorState>);

impl Service for BatchClosing {
    fn step(&mut self) -> Next {
        let (state, now) = (&self.0, Instant::now());
        state.gathering.take(Some(now)).into_iter().for_each(|batch| dispatch::queue_batch(state, batch));
        Next::Within(
            state.gathering.next_close().map_or(LONGEST_DELAY, |at| at.saturating_duration_since(now)),
        )
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        self.0.gathering.notifier.wait_unless(stop, limit);
    }
}
