//! When a producer announces new jobs of one kind.
//!
//! PostgreSQL serialises the commits that hold a `NOTIFY`, so a busy producer sends few, each after its commit, and
//! always a last one. A caller's transaction gives no sign of its commit. So unless the message can be sent inside
//! it, the message is repeated at growing intervals.

use std::time::{Duration, Instant};

const SPACING: Duration = Duration::from_millis(5);
/// A producer that has enqueued nothing in its callers' transactions for this long can afford a message in the next.
const QUIET: Duration = Duration::from_millis(50);
const FIRST_ECHO: Duration = Duration::from_millis(1);
/// Repeats stop after this long, because the next poll is then about to find the jobs.
const LAST_ECHO: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Announcer {
    due: Option<Instant>,
    sent_at: Option<Instant>,
    uncommitted_at: Option<Instant>,
    /// When the last job whose commit nothing will announce was inserted.
    echoing_since: Option<Instant>,
}

impl Announcer {
    pub fn committed(&mut self, now: Instant) {
        self.schedule(now);
    }

    /// Notes jobs in a caller's transaction, and says whether that should carry the announcement.
    pub fn uncommitted(&mut self, now: Instant, can_ride: bool) -> bool {
        let is_quiet = self.uncommitted_at.replace(now).is_none_or(|last| now >= last + QUIET);
        if !(is_quiet && can_ride) {
            self.echoing_since = Some(now);
            self.schedule(now + FIRST_ECHO);
        }
        is_quiet && can_ride
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether to announce now.
    pub fn take_due(&mut self, now: Instant) -> bool {
        if self.due.take_if(|due| *due <= now).is_none() {
            return false;
        }
        self.sent_at = Some(now);
        if let Some(waited) = self.echoing_since.map(|since| now - since).filter(|&waited| waited < LAST_ECHO)
        {
            self.schedule(now + waited);
        }
        true
    }

    fn schedule(&mut self, wanted: Instant) {
        let allowed = self.sent_at.map_or(wanted, |sent| wanted.max(sent + SPACING));
        self.due = Some(self.due.map_or(allowed, |due| due.min(allowed)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which announcements go out, when `enqueue` is called at each of the given ones.
    fn announcements(enqueues: &[u64], enqueue: fn(&mut Announcer, Instant)) -> Vec<u64> {
        let (mut announcer, start) = (Announcer::default(), Instant::now());
        let is_sent = |millis: &u64| {
            let now = start + Duration::from_millis(*millis);
            if enqueues.contains(millis) {
                enqueue(&mut announcer, now);
            }
            announcer.take_due(now)
        };
        (0..5000).filter(is_sent).collect()
    }

    #[test]
    fn a_burst_is_announced_at_its_start_and_after_its_end() {
        assert_eq!(announcements(&[0, 1, 2, 3, 6, 100], Announcer::committed), [0, 5, 10, 100]);
    }

    #[test]
    fn an_unseen_commit_is_echoed_at_doubling_intervals() {
        let sent = announcements(&[0], |announcer, now| assert!(!announcer.uncommitted(now, false)));
        assert_eq!(sent, [1, 6, 12, 24, 48, 96, 192, 384, 768]);
    }

    #[test]
    fn only_a_quiet_producer_pays_inside_its_transaction() {
        let (mut announcer, start) = (Announcer::default(), Instant::now());
        let rides =
            [0, 10, 20, 100].map(|millis| announcer.uncommitted(start + Duration::from_millis(millis), true));
        assert_eq!(rides, [true, false, false, true]);
    }
}
