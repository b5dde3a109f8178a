//! Listener ports, as users are shown them.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::job::{PortLimits, PortName, QueueName};

/// Whether a port is admitting jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PortState {
    /// It admits jobs.
    Started,
    /// It has reached its high threshold, and has not fallen to the low one.
    Blocked,
    /// Failures in a row have paused it, and it admits only trials.
    Paused,
    /// An operator has stopped it.
    Stopped,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A port with its statistics.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its name.
    pub name: PortName,
    /// The queue that it governs.
    pub destination: QueueName,
    /// Whether it is admitting jobs.
    pub state: PortState,
    /// What it allows.
    pub limits: PortLimits,
    /// Jobs that hold a live lock, queued or running.
    pub in_flight: u64,
    /// Jobs admitted since the reset.
    pub total: u64,
    /// Failed attempts since the reset.
    pub errors: u64,
    /// How often it has reached its high threshold since the reset.
    pub times_blocked: u64,
    /// When the statistics were last reset.
    pub reset_at: DateTime<Utc>,
}
