//! The services that make jobs runnable: those that wait for a key, a join or mail, and those in the inbox.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::executor::services::{Next, Service};
use crate::executor::signal::{Latch, SourceSignal};
use crate::executor::state::ExecutorState;
use crate::model::{WakeHints, WakeTopic};
use crate::store::InboxPass;
use crate::time::LONGEST_DELAY;

/// Acts on the rechecks that are due.
pub(crate) struct Resolver {
    pub state: Arc<ExecutorState>,
    pub signal: Arc<SourceSignal>,
}

impl Service for Resolver {
    fn step(&mut self) -> Next {
        let health = &self.state.resolving;
        health.attempt(|| round(&self.state)).map_or_else(|_| Next::After(health.pause()), Next::Within)
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        self.signal.notifier.wait_unless(stop, limit);
    }
}

/// Makes a pass through the inbox whenever it is woken. A pass can be long, and would hold up the resolver's thread.
pub(crate) struct Inbox {
    pub state: Arc<ExecutorState>,
    pub signal: Arc<SourceSignal>,
    pub pass: InboxPass,
}

impl Service for Inbox {
    fn first(&self) -> Next {
        Next::Within(LONGEST_DELAY)
    }

    fn step(&mut self) -> Next {
        let (state, mut pass) = (&self.state, std::mem::take(&mut self.pass));
        match state.inbox.watch(|| state.store.take_from_inbox(&mut pass)) {
            Ok(true) => {
                state.wakeups.follow_up(WakeHints {
                    has_rechecks: true,
                    has_released: true,
                    ..WakeHints::default()
                });
                self.pass = pass;
                Next::Now
            }
            Ok(false) => {
                state.inbox.succeeded();
                self.first()
            }
            Err(_) => Next::After(state.inbox.pause()),
        }
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        self.signal.notifier.wait_unless(stop, limit);
    }
}

/// Returns how long to sleep, unless woken.
fn round(state: &ExecutorState) -> Result<Duration> {
    let round = state.store.resolve()?;
    state.wakeups.follow_up(round.wake_hints);
    if round.inbox_has_rows {
        state.wakeups.new_jobs(WakeTopic::Inbox);
    }
    for topic in state.wakeups.take_unannounced() {
        // Polling covers for an announcement that fails.
        let _ = state.store.announce(topic);
    }
    let wait_time = state.config.async_jobs.wait_time;
    Ok(round.again_in.map_or(wait_time, |again_in| again_in.min(wait_time)))
}
