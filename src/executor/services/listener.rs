//! Passes on other instances' announcements, where the database carries any.

use std::sync::Arc;

use crate::executor::services::{Next, Service};
use crate::executor::state::{ExecutorState, ServiceHealth};
use crate::model::WakeTopic;

pub(crate) struct Listener {
    state: Arc<ExecutorState>,
    health: ServiceHealth,
    /// A step lasts as long as its connection. The first after a panic returns at once, or health would stay bad.
    has_panicked: bool,
}

impl Listener {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        Self {
            health: ServiceHealth::new("listening for wake-ups", &state.config),
            has_panicked: false,
            state,
        }
    }
}

impl Service for Listener {
    fn step(&mut self) -> Next {
        if std::mem::take(&mut self.has_panicked) {
            return Next::Now;
        }
        let (state, mut is_first) = (&self.state, true);
        let result = state.store.listen(&mut |topic| {
            if std::mem::take(&mut is_first) {
                self.health.succeeded();
                // Anything may have been announced while nobody listened.
                WakeTopic::ALL.into_iter().for_each(|topic| state.wakeups.new_jobs(topic));
            }
            topic.into_iter().for_each(|topic| state.wakeups.new_jobs(topic));
            !state.stopping.is_open()
        });
        let Err(error) = result else { return Next::Never };
        self.health.failed(&error);
        Next::After(self.health.pause())
    }

    fn recover(&mut self) {
        self.has_panicked = true;
    }
}
