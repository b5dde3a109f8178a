//! Whether the executor's database work gets through, with back-off and sparing logs when it does not.

use std::fmt::Display;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::Serialize;

use crate::config::ExecutorConfig;
use crate::error::Result;
use crate::executor::policy::longest_pause;
use crate::job::{JobId, JobType};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_CALL: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// Whether an engine's parts are making progress. Asking costs no query.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// Finding and locking jobs.
    pub acquisition: Progress,
    /// Renewing locks.
    pub renewal: Progress,
    /// Saving outcomes.
    pub completion: Progress,
    /// The latest error of those three, even if they have recovered since.
    pub last_error: Option<LastError>,
    /// The jobs whose handlers were told to stop and still run.
    pub overdue: Vec<RunningJob>,
}

impl Health {
    /// Whether acquisition, renewal and completion are all [`Progress::Working`].
    pub fn is_ok(&self) -> bool {
        [self.acquisition, self.renewal, self.completion] == [Progress::Working; 3]
    }
}

/// The state of one part of an engine, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Progress {
    /// Its last call succeeded, or it has had nothing to do.
    Working,
    /// A call has been under way for 5 seconds, or for half the lock time if that is less.
    Stalled,
    /// Its last call failed, one of its threads panicked, or a job's outcome was refused. It tries again with back-off.
    Failing,
    /// The engine has not been started.
    Stopped,
}

/// An error that the engine met by itself.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LastError {
    /// When, by this machine's clock.
    pub at: DateTime<Utc>,
    /// What it was doing, and what went wrong.
    pub message: String,
}

/// A job that a handler is working on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunningJob {
    /// The job's id.
    pub id: JobId,
    /// The job's type.
    pub job_type: JobType,
}

/// The health of one kind of recurring work, with its back-off and its last error.
pub(crate) struct ServiceHealth {
    name: String,
    longest_call: Duration,
    longest_pause: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calling_since: Option<Instant>,
    failures_in_a_row: u32,
    /// The last warning, and when it was logged.
    logged: Option<(Instant, String)>,
    /// Whether that warning is the last thing that the log says about this part.
    is_reported_failing: bool,
    last_error: Option<LastError>,
}

impl ServiceHealth {
    pub fn new(name: impl Into<String>, config: &ExecutorConfig) -> Self {
        let lock_time = config.shortest_lock_time();
        Self {
            name: name.into(),
            longest_call: LONGEST_CALL.min(lock_time / 2),
            longest_pause: longest_pause(config),
            state: Mutex::default(),
        }
    }

    /// Runs a call whose success shows that this part works.
    pub fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.watch(call).inspect(|_| self.succeeded())
    }

    /// Runs a call whose success proves nothing about the last failure, as a read after a failed write does.
    pub fn watch<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.state.lock().calling_since = Some(Instant::now());
        let result = call().inspect_err(|error| self.failed(error));
        self.state.lock().calling_since = None;
        result
    }

    pub fn succeeded(&self) {
        let mut state = self.state.lock();
        state.failures_in_a_row = 0;
        if std::mem::take(&mut state.is_reported_failing) {
            log::info!("{} works again", self.name);
        }
    }

    /// Records a failure. It is logged at most once a minute while the error stays the same, even if it comes and
    /// goes, as on a disk that is nearly full.
    pub fn failed(&self, error: &dyn Display) {
        let message = format!("{} failed: {error}", self.name);
        let mut state = self.state.lock();
        state.failures_in_a_row += 1;
        let is_new =
            !state.is_reported_failing && state.logged.as_ref().is_none_or(|(_, text)| *text != message);
        if is_new || state.logged.as_ref().is_some_and(|(at, _)| at.elapsed() >= REMINDER_INTERVAL) {
            log::warn!("{message}; it keeps trying");
            (state.logged, state.is_reported_failing) = (Some((Instant::now(), message.clone())), true);
        }
        state.last_error = Some(LastError { at: Utc::now(), message });
    }

    /// How long to wait after a failure.
    pub fn pause(&self) -> Duration {
        let doublings = self.state.lock().failures_in_a_row.min(10);
        (FIRST_PAUSE * (1 << doublings)).min(self.longest_pause).mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn progress(&self) -> Progress {
        let state = self.state.lock();
        if state.failures_in_a_row > 0 {
            Progress::Failing
        } else if state.calling_since.is_some_and(|since| since.elapsed() >= self.longest_call) {
            Progress::Stalled
        } else {
            Progress::Working
        }
    }

    pub fn last_error(&self) -> Option<LastError> {
        self.state.lock().last_error.clone()
    }
}
