//! How threads wake and stop each other.

pub(super) mod panics;
pub(super) mod runtime;
pub(super) mod sync;
pub(super) mod wakeups;

pub(super) use self::panics::{catch_panic, catch_panic_async, panic_text};
pub(super) use self::runtime::{AsyncRuntime, TimeDriver};
pub(super) use self::sync::{AtomicInstant, Latch, Notifier, Threads};
pub(super) use self::wakeups::{JobPool, SourceSignal, Wakeups};
