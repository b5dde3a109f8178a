//! What happened in a stretch of time, as users are shown it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;

/// What all instances did in one stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Period {
    /// When it began.
    pub start: DateTime<Utc>,
    /// Jobs and firings that finished.
    pub finished: u64,
    /// Attempts that failed.
    pub failed: u64,
    /// The longest that a job which an instance could take had been ready.
    #[serde(with = "crate::time::duration_as_text")]
    pub backlog_age: Duration,
}

impl Period {
    pub(crate) fn merge(&mut self, other: Self) {
        self.finished += other.finished;
        self.failed += other.failed;
        self.backlog_age = self.backlog_age.max(other.backlog_age);
    }
}
