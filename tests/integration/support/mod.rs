//! What the tests are built from.

#[path = "../../../src/bin/fusee/load_test/audit/invariants.rs"]
pub mod audit;
pub mod connection;
mod db;
pub mod journal;
pub mod process;
pub mod proxy;
pub mod saga;
pub mod script;
pub mod server;
pub mod web;

use std::time::{Duration, Instant};

pub use self::db::{Db, settings};
pub use self::server::Flavor;

/// Far longer than anything should take. It only bounds a test that has already failed.
const PATIENCE: Duration = Duration::from_secs(90);

/// The size of a long run: small enough for every commit, unless `FUSEE_TEST_FULL_SIZE` is set.
pub fn size<T>(usual: T, full: T) -> T {
    if std::env::var_os("FUSEE_TEST_FULL_SIZE").is_some() { full } else { usual }
}

/// Waits for something to exist, and returns it.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        // Looking often through a long wait would take the processor from what is being waited for.
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(100)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} does not mention all of {parts:?}");
}

pub type Setting<'a> = (&'a str, &'a str);

pub const CORE: &str = "asyncJobExecutor.corePoolSize";
pub const MAX: &str = "asyncJobExecutor.maxPoolSize";
pub const QUEUE: &str = "asyncJobExecutor.queueSize";
pub const BATCH: &str = "asyncJobExecutor.maxAsyncJobsDuePerAcquisition";
pub const TIMER_BATCH: &str = "asyncJobExecutor.maxTimerJobsPerAcquisition";
pub const WAIT: &str = "asyncJobExecutor.defaultAsyncJobAcquireWaitTimeInMillis";
pub const TIMER_WAIT: &str = "asyncJobExecutor.defaultTimerJobAcquireWaitTimeInMillis";
pub const LOCK: &str = "asyncJobExecutor.asyncJobLockTimeInMillis";
pub const TIMER_LOCK: &str = "asyncJobExecutor.timerLockTimeInMillis";
pub const URL: &str = "fusee.dataSource.url";
pub const PREFIX: &str = "fusee.dataSource.tablePrefix";
pub const RETRY: &str = "fusee.retry";
pub const HISTORY: &str = "fusee.history.keep";
pub const SHUTDOWN_WAIT: &str = "fusee.shutdownWait";

pub const LOCK_TIME: Duration = Duration::from_millis(1500);
pub const SHORT_LOCKS: [Setting<'_>; 4] =
    [(LOCK, "1500"), (TIMER_LOCK, "1500"), (WAIT, "100"), (TIMER_WAIT, "100")];
/// For tests in which no lock may lapse. On a busy machine, a renewal can be too late for a short one.
pub const STEADY_LOCK_TIME: Duration = Duration::from_secs(5);
pub const STEADY_LOCKS: [Setting<'_>; 4] =
    [(LOCK, "5000"), (TIMER_LOCK, "5000"), (WAIT, "100"), (TIMER_WAIT, "100")];
pub const QUICK_POLLS: [Setting<'_>; 2] = [(WAIT, "50"), (TIMER_WAIT, "50")];
/// With these, a job that starts at all was announced.
pub const NO_POLLING: [Setting<'_>; 2] = [(WAIT, "3600000"), (TIMER_WAIT, "3600000")];
