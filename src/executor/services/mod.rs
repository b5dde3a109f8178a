//! An executor's long-lived threads, and their contract with the loop that supervises them.

pub(super) mod acquisition;
pub(super) mod arrivals;
pub(super) mod batching;
pub(super) mod busy_threads;
pub(super) mod completion;
pub(super) mod listener;
pub(super) mod monitor;
pub(super) mod notices;
pub(super) mod pruning;
pub(super) mod renewal;
pub(super) mod resolver;
pub(super) mod vacuum;

use std::time::Duration;

use crate::executor::signal::Latch;

/// When a service wants its next step.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    Now,
    /// After exactly this long. A back-off uses it, so that wake-ups cannot hammer a database that is failing.
    After(Duration),
    /// When the service is woken, or after this long.
    Within(Duration),
    Never,
}

/// Recurring work with a thread of its own.
///
/// The supervisor calls `step` again after a panic, so whatever must not be lost belongs in `self` and not in a local.
pub(crate) trait Service: Send + 'static {
    /// When to take the first step.
    fn first(&self) -> Next {
        Next::Now
    }

    fn step(&mut self) -> Next;

    /// Blocks until the service is woken, `stop` opens or the limit has passed.
    fn wait(&mut self, stop: &Latch, limit: Duration) {
        stop.wait(limit);
    }

    /// Repairs what a step that panicked may have left half done.
    fn recover(&mut self) {}

    /// Runs once, as the thread ends.
    fn finish(&mut self) {}
}
