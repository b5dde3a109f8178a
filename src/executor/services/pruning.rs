//! The thread that deletes history once it is older than `fusee.history.keep`, and other rows that nobody needs.

use std::sync::Arc;
use std::time::Duration;

use crate::executor::services::{Next, Service};
use crate::executor::state::{ExecutorState, ServiceHealth};

const RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Pruning {
    state: Arc<ExecutorState>,
    health: ServiceHealth,
    /// Caps the first pause, so that history which an instance declares as it starts beside this one is not left unpruned.
    first_pause: Option<Duration>,
}

impl Pruning {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        let first_pause = Some(state.config.async_jobs.wait_time);
        Self { health: ServiceHealth::new("pruning history", &state.config), first_pause, state }
    }
}

impl Service for Pruning {
    fn step(&mut self) -> Next {
        // The monitor sweeps this instance's slots sooner. This sweep is for those of instances that have died.
        let prune = || self.state.store.sweep_slots().and_then(|()| self.state.store.prune());
        let pause = self.health.attempt(prune).unwrap_or(RETRY);
        Next::After(self.first_pause.take().map_or(pause, |first| first.min(pause)))
    }
}
