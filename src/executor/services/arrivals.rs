//! Notices other processes' jobs, on a database that carries no announcements. One cheap query stands in for the polls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::services::{Next, Service};
use crate::executor::state::ExecutorState;
use crate::job::JobId;
use crate::model::WakeTopic;

/// The time between two looks, for each second of the wait time. Shorter ones would cost an idle instance over 1% of a core.
const EMBEDDED_GAP: Duration = Duration::from_millis(18);
const SERVER_GAP: Duration = Duration::from_millis(80);
/// A look can be slow while the server keeps many finished jobs for an open snapshot.
const REST_PER_WORK: u32 = 10;

pub(crate) struct ArrivalWatch {
    state: Arc<ExecutorState>,
    newest_job: JobId,
}

impl ArrivalWatch {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        Self { state, newest_job: JobId::NONE }
    }

    fn wait_time(&self) -> Duration {
        self.state.config.async_jobs.wait_time
    }

    fn gap(&self) -> Duration {
        let gap = if self.state.store.is_embedded() { EMBEDDED_GAP } else { SERVER_GAP };
        gap.mul_f64(self.wait_time().as_secs_f64().max(1.0))
    }
}

impl Service for ArrivalWatch {
    /// Polls that are as frequent as the looks leave those nothing to find.
    fn first(&self) -> Next {
        if self.gap() < self.wait_time() { Next::After(self.gap()) } else { Next::Never }
    }

    fn step(&mut self) -> Next {
        let began = Instant::now();
        // The polls report an outage.
        let Ok(arrivals) = self.state.store.arrivals() else { return Next::After(self.wait_time()) };
        let has_jobs = std::mem::replace(&mut self.newest_job, arrivals.newest_job) != arrivals.newest_job
            && arrivals.newest_job != JobId::NONE;
        let news = [
            (WakeTopic::Async, has_jobs),
            (WakeTopic::Timer, has_jobs),
            (WakeTopic::Service, has_jobs),
            (WakeTopic::Inbox, arrivals.has_inbox_rows),
            (WakeTopic::Recheck, arrivals.has_due_rechecks),
        ];
        news.into_iter()
            .filter(|&(_, is_new)| is_new)
            .for_each(|(topic, _)| self.state.wakeups.new_jobs(topic));
        Next::After(self.gap().max(began.elapsed() * REST_PER_WORK).min(self.wait_time()))
    }
}
