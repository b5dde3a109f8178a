//! Warns when timers are due and cannot fire, because slow firings hold all of their scheduler's threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::executor::policy::PoolKind;
use crate::executor::state::{ExecutorState, JobSource, Lease};
use crate::model::{JobKind, PollRequest};

/// A task that is slow at every firing would fill the log if each firing were reported.
const WARNING_INTERVAL: Duration = Duration::from_secs(300);
/// A timer that has been due for less than this is not yet counted as waiting.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct BusyThreads {
    /// The firings that were running at the last check. Only one that spans two checks counts as slow.
    running: Vec<Arc<Lease>>,
    /// The holders that the last warning named, and when it was logged.
    warned: Option<(String, Instant)>,
}

impl BusyThreads {
    pub fn check(&mut self, state: &ExecutorState) {
        if state.sources.iter().any(|source| source.kind != JobKind::Service) {
            return;
        }
        let running = state.leases.unsettled().into_iter().filter(|lease| lease.is_running());
        let mut slow = std::mem::replace(&mut self.running, running.collect());
        slow.retain(|lease| lease.is_running());
        for pool in PoolKind::ALL {
            let holders = slow.iter().filter(|lease| state.handlers[lease.handler].pool() == pool);
            let holders: Vec<_> = holders.map(|lease| lease.timer_label()).collect();
            if holders.len() >= state.config.max_threads {
                self.warn_if_others_wait(state, pool, holders.join(", "));
            }
        }
    }

    fn warn_if_others_wait(&mut self, state: &ExecutorState, pool: PoolKind, holders: String) {
        let is_reported =
            |(named, at): &(String, Instant)| *named == holders && at.elapsed() < WARNING_INTERVAL;
        if self.warned.as_ref().is_some_and(is_reported)
            || !state.sources.iter().any(|source| has_waiting_timer(state, source, pool))
        {
            return;
        }
        let of_scheduler =
            state.sources[0].queues.entries().and_then(|queues| queues.first()?.threads_setting());
        let setting = of_scheduler.as_deref().unwrap_or("fusee.timerService.nonPersistent.threads");
        log::warn!("timers are due and wait for a thread, held by {holders}; raise {setting} for more");
        self.warned = Some((holders, Instant::now()));
    }
}

/// A failed poll counts as nothing waiting, because the acquisition thread reports the outage.
fn has_waiting_timer(state: &ExecutorState, source: &JobSource, pool: PoolKind) -> bool {
    let (kind, job_types) = (source.kind, source.job_types.clone());
    let request = PollRequest { kind, job_types, take_expired: false, depth: 2, horizon: Duration::ZERO };
    source.poll(request).is_ok_and(|poll| {
        poll.heads.iter().any(|(lane, head)| {
            let needs_pool =
                state.handler_of(lane).is_some_and(|handler| state.handlers[handler].pool() == pool);
            needs_pool && source.serves(&lane.queue) && head.due_at + PATIENCE <= poll.now
        })
    })
}
