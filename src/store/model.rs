//! The words that the store and its callers share.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};

use crate::job::{Due, Failure, InstanceId, JobId, JobType, QueueName};

/// A reading of the database's clock, in microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DbTime(pub i64);

impl DbTime {
    /// Rounds up, so that no timer is early.
    pub fn at_or_after(time: DateTime<Utc>) -> Self {
        Self(time.timestamp_micros() + i64::from(!time.timestamp_subsec_nanos().is_multiple_of(1000)))
    }

    pub fn to_utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }

    /// Zero if `self` is not the later one.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// Which acquisition thread takes a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Async,
    Timer,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Async, Self::Timer];

    pub fn of(due: Due) -> Self {
        if due == Due::Now { Self::Async } else { Self::Timer }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Async => "async",
            Self::Timer => "timer",
        }
    }
}

/// The `state` column. A lock is no state: it is in `locked_until`, which no index holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Async = 0,
    Timer = 1,
    Dead = 4,
}

impl From<Kind> for State {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Async => Self::Async,
            Kind::Timer => Self::Timer,
        }
    }
}

/// One run of the index in which every job is as good to take as the next, so that a claim scans nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub queue: QueueName,
    pub job_type: JobType,
    pub priority: i32,
}

/// A place in a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub due_at: DbTime,
    pub seq: i64,
}

impl Position {
    /// The first place after this one.
    pub fn next(self) -> Self {
        Self { seq: self.seq + 1, ..self }
    }
}

/// The first free job of each lane that has one.
pub(crate) struct Survey {
    pub now: DbTime,
    pub heads: Vec<(Lane, Position)>,
}

pub(crate) struct SurveyRequest {
    pub kind: Kind,
    pub job_types: Arc<[JobType]>,
    pub take_expired: bool,
    /// The most due lanes to report for one queue and type, highest priority first.
    pub depth: usize,
}

/// Up to `limit` jobs of one lane, from a position on.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub lane: Arc<Lane>,
    pub from: Position,
    pub limit: usize,
}

pub(crate) struct ClaimRequest {
    pub kind: Kind,
    /// Taken in order, until `most` jobs are locked.
    pub slices: Vec<Slice>,
    pub most: usize,
    pub lock_time: Duration,
    /// Locks that ended by this time are taken over. The default takes none.
    pub expired_by: DbTime,
    /// Leaves this instance's own expired locks alone, because it may still be working on them.
    pub spare_own: bool,
    /// A larger payload stays in the database until its job starts.
    pub inline_bytes: usize,
}

impl ClaimRequest {
    /// The owner whose rows the claim passes over. Otherwise an id that no instance has.
    pub(super) fn spared_owner(&self, claimant: InstanceId) -> InstanceId {
        if self.spare_own { claimant } else { InstanceId(uuid::Uuid::max()) }
    }
}

#[derive(Default)]
pub(crate) struct Claim {
    pub jobs: Vec<ClaimedJob>,
    /// Candidates whose version changed between reading and locking.
    pub conflicts: usize,
}

pub(crate) struct ClaimedJob {
    /// The index of the slice that it came from.
    pub slice: usize,
    pub ticket: Ticket,
    pub due_at: DbTime,
    pub attempts: u32,
    pub crashes: u32,
    pub retry: Option<String>,
    pub payload: Option<String>,
}

/// Proof of a lock. Every write by the owner names one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub id: JobId,
    pub seq: i64,
    pub version: i64,
    /// Where PostgreSQL last had the row. Only a shortcut, because it goes stale.
    pub address: i64,
}

/// What an owner can do to its job.
#[derive(Clone, Debug)]
pub(crate) enum Write {
    Finish,
    Renew(Duration),
    /// Counts a start as a crash, until an outcome says otherwise.
    Start {
        crashes: u32,
    },
    Unlock(Box<Unlock>),
}

/// Ends a lock, and leaves the job in the table.
#[derive(Clone, Debug)]
pub(crate) struct Unlock {
    /// A new state and the delay until it is due, or `None` to keep its place.
    pub next: Option<(State, Duration)>,
    pub attempts: u32,
    pub crashes: u32,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Written,
    /// The job is gone, or has another version or owner. Nothing was written.
    Lost,
    /// Another transaction holds the row. Nothing was written; try again.
    Busy,
}
