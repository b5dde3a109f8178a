//! Warns when timers are due and cannot fire, because slow firings hold all of their scheduler's threads.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::executor::core::Core;
use crate::executor::feed::Feed;
use crate::executor::handler::Crew;
use crate::executor::lease::Lease;
use crate::model::{JobKind, PollRequest};

/// A task that is slow at every firing would fill the log if each firing were reported.
const WARNING_INTERVAL: Duration = Duration::from_secs(300);
/// A timer that has been due for less than this is not yet counted as waiting.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct BusyThreads {
    /// The firings that were running at the last check. Only one that spans two checks counts as slow.
    running: Vec<Arc<Lease>>,
    /// The holders that the last warning named, and when it was logged.
    warned: Option<(String, Instant)>,
}

impl BusyThreads {
    pub fn check(&mut self, core: &Core) {
        if core.feeds.iter().any(|feed| feed.kind != JobKind::Service) {
            return;
        }
        let running = core.leases.unsettled().into_iter().filter(|lease| lease.signs.running.load(SeqCst));
        let mut slow = std::mem::replace(&mut self.running, running.collect());
        slow.retain(|lease| lease.signs.running.load(SeqCst));
        for crew in Crew::ALL {
            let holders = slow.iter().filter(|lease| core.handlers[lease.handler].crew() == crew);
            let holders: Vec<_> = holders.map(|lease| lease.timer_label()).collect();
            if holders.len() >= core.config.max_threads {
                self.warn_if_others_wait(core, crew, holders.join(", "));
            }
        }
    }

    fn warn_if_others_wait(&mut self, core: &Core, crew: Crew, holders: String) {
        let is_reported =
            |(named, at): &(String, Instant)| *named == holders && at.elapsed() < WARNING_INTERVAL;
        if self.warned.as_ref().is_some_and(is_reported)
            || !core.feeds.iter().any(|feed| has_waiting_timer(core, feed, crew))
        {
            return;
        }
        let of_scheduler =
            core.feeds[0].queues.entries().and_then(|queues| queues.first()?.threads_setting());
        let setting = of_scheduler.as_deref().unwrap_or("fusee.timerService.nonPersistent.threads");
        log::warn!("timers are due and wait for a thread, held by {holders}; raise {setting} for more");
        self.warned = Some((holders, Instant::now()));
    }
}

/// A failed poll counts as nothing waiting, because the acquisition thread reports the outage.
fn has_waiting_timer(core: &Core, feed: &Feed, crew: Crew) -> bool {
    let request =
        PollRequest { kind: feed.kind, job_types: feed.job_types.clone(), take_expired: false, depth: 2 };
    feed.poll(request).is_ok_and(|poll| {
        poll.heads.iter().any(|(lane, head)| {
            let needs_crew =
                core.handler_of(lane).is_some_and(|handler| core.handlers[handler].crew() == crew);
            needs_crew && feed.serves(&lane.queue) && head.due_at + PATIENCE <= poll.now
        })
    })
}
