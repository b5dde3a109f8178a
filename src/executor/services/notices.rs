//! Tells handlers that their jobs have been cancelled, and workflows that they have mail. It asks when it is woken,
//! and otherwise once a wait time.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::error::Result;
use crate::executor::services::{Next, Service};
use crate::executor::signal::{Latch, SourceSignal};
use crate::executor::state::{ExecutorState, Lease};
use crate::model::Flags;

/// A wait time can be a millisecond, and each check is a query about every job held.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Notices {
    pub state: Arc<ExecutorState>,
    pub signal: Arc<SourceSignal>,
}

impl Service for Notices {
    fn step(&mut self) -> Next {
        // The renewal thread reports an outage, and the next check makes up for this one.
        let _ = self.check();
        Next::Within(self.state.config.async_jobs.wait_time.max(SHORTEST_PERIOD))
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        self.signal.notifier.wait_unless(stop, limit);
    }
}

impl Notices {
    /// An instance that holds no job makes no query.
    fn check(&self) -> Result<()> {
        let (state, mut leases) = (&self.state, self.state.leases.unsettled());
        let tokens = |leases: &[Arc<Lease>]| leases.iter().map(|lease| lease.token).collect();
        leases.retain(|lease| state.sources[lease.source_id].memory.is_none());
        if !leases.is_empty() {
            let notices = state.store.notices(tokens(&leases))?;
            for (lease, flags) in leases.iter().zip(&notices).filter(|(_, flags)| !flags.is_empty()) {
                lease.flags.cancelled.fetch_or(flags.contains(Flags::CANCELLED), SeqCst);
                lease.flags.notified.store(true, SeqCst);
            }
            if notices.iter().any(|flags| !flags.is_empty()) {
                state.stop_signal.raise();
            }
        }
        // `Timers::cancel` ends the row at once and leaves no flag to find.
        leases.retain(|lease| lease.timer.is_some());
        if !leases.is_empty() {
            for (lease, _) in
                leases.iter().zip(state.store.still_owned(tokens(&leases))?).filter(|(_, is)| !is)
            {
                lease.flags.lost.store(true, SeqCst);
                state.stop_signal.raise();
            }
        }
        Ok(())
    }
}
