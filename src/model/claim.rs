//! What an instance asks for when it polls and claims, and what it gets.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::job::{InstanceId, JobId, JobType, QueueName, Series, TenantName};
use crate::model::{Flags, JobKind, Rotation};
use crate::time::DbTime;

/// The jobs of one queue, type and priority. They lie together in the index in due order, so a claim that names its
/// lanes reads no job that it cannot take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub queue: QueueName,
    pub job_type: JobType,
    pub priority: i32,
    /// Whether a listener port governs the queue.
    pub has_port: bool,
    /// Whether it is the lane of the jobs that have tenants. A claim takes those in turns, and not in due order.
    pub has_tenants: bool,
}

impl Lane {
    pub fn new(queue: QueueName, job_type: JobType, priority: i32) -> Self {
        Self { queue, job_type, priority, has_port: false, has_tenants: false }
    }
}

/// A place in a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub due_at: DbTime,
    pub seq: i64,
}

impl Position {
    /// Before every job.
    pub const START: Self = Self { due_at: DbTime(i64::MIN), seq: 0 };

    /// The first place after this one.
    pub fn next(self) -> Self {
        Self { seq: self.seq + 1, ..self }
    }
}

/// The first free job of each lane that has one.
pub(crate) struct LaneHeads {
    pub now: DbTime,
    pub heads: Vec<(Lane, Position)>,
}

pub(crate) struct PollRequest {
    pub kind: JobKind,
    pub job_types: Arc<[JobType]>,
    pub take_expired: bool,
    /// The most due lanes to report for one queue and type, highest priority first.
    pub depth: usize,
    /// The poll may leave out a lane whose first job is due later than this from now.
    pub horizon: Duration,
}

/// One part of a poll.
pub(crate) struct PollPage {
    /// The lane to start with, unless this is the first page.
    pub from: Option<Lane>,
    pub most_lanes: usize,
}

/// Claims of at least this many jobs run one at a time on a server. PostgreSQL's `claim` function has the same number.
pub(crate) const LARGE_CLAIM: usize = 100;

/// Under a backlog, claims that are smaller than this share a commit, up to this many jobs in all. With a commit each,
/// the default batch size would limit an instance to two jobs for each sync of the disk.
pub(crate) const JOBS_PER_SHARED_CLAIM: usize = 64;

/// Up to `limit` jobs of one lane, from a position on.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub lane: Arc<Lane>,
    pub from: Position,
    pub limit: usize,
    /// Whether the claim may skip to the end of the lane's shared cursor. That is wrong after a small claim, which
    /// may have left free jobs before that point.
    pub may_skip: bool,
}

#[derive(Clone)]
pub(crate) struct ClaimRequest {
    pub kind: JobKind,
    /// The slices are claimed in order, until `most` jobs are locked. If one has a port, all are of its queue. One
    /// that has tenants is the only one.
    pub slices: Vec<Slice>,
    /// For a lane that has tenants, whose turn it is.
    pub rotation: Rotation,
    pub most: usize,
    /// The most jobs that one query locks. It does not bind a lane that has tenants.
    pub per_query: usize,
    pub lock_time: Duration,
    /// Locks that ended by this time are taken over. The default takes none.
    pub expired_by: DbTime,
    /// Leaves this instance's own expired locks alone, because it may still be working on them.
    pub spare_own: bool,
    /// A larger payload stays in the database until its job starts.
    pub inline_bytes: usize,
}

impl ClaimRequest {
    /// The owner whose expired locks the claim leaves alone. If there is none, it is an id that no instance has.
    pub(crate) fn spared_owner(&self, claimant: InstanceId) -> InstanceId {
        if self.spare_own { claimant } else { InstanceId(uuid::Uuid::max()) }
    }
}

#[derive(Default)]
pub(crate) struct Claim {
    pub jobs: Vec<ClaimedJob>,
    /// Candidates whose version changed between reading and locking.
    pub conflicts: usize,
    /// How many queries it has made beyond the first.
    pub further_queries: usize,
    /// Set if the claim was limited, for example by its queue's port: either how many jobs it was allowed, or how
    /// long to wait before the next.
    pub allowance: Option<Result<usize, Duration>>,
    /// Set if the lanes have nothing left but jobs that their tenants' limits hold back: how long to leave them alone.
    pub held_for: Option<Duration>,
    /// For a lane that has tenants, whose turn is next, and whether it has run dry.
    pub rotation: Option<(Rotation, bool)>,
}

pub(crate) struct ClaimedJob {
    /// The index of the slice that it came from.
    pub slice: usize,
    pub token: LockToken,
    pub due_at: DbTime,
    pub attempts: u32,
    pub crashes: u32,
    pub retry: Option<String>,
    pub payload: Option<String>,
    pub metadata: Option<String>,
    pub series: Option<Box<Result<Series>>>,
    /// Its flags. It may have been cancelled while an instance that has since died was running it.
    pub flags: Flags,
    /// Whether it has an exclusive key.
    pub is_keyed: bool,
    pub tenant: Option<TenantName>,
}

impl ClaimedJob {
    pub fn position(&self) -> Position {
        Position { due_at: self.due_at, seq: self.token.seq }
    }
}

/// Names one version of a job's row. An owner's write names the token of its claim, so a stale owner changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockToken {
    pub id: JobId,
    pub seq: i64,
    pub version: i64,
    /// Where PostgreSQL stored the row at the claim. The row may have moved since, so this is only a shortcut.
    pub address: i64,
    /// Whether the job had no key and no flag at the claim. It may have gained a flag since, so this is only a hint.
    pub seems_plain: bool,
}

impl LockToken {
    pub fn new(id: JobId, seq: i64, version: i64) -> Self {
        Self { id, seq, version, address: 0, seems_plain: false }
    }
}

/// The jobs that an instance would take, should a write of its own make them ready.
#[derive(Clone, Default)]
pub(crate) struct SuccessorRequest {
    pub most: usize,
    pub lock_time: Duration,
    pub inline_bytes: usize,
    pub job_types: Vec<JobType>,
    /// `None` is every queue.
    pub queues: Option<Arc<[QueueName]>>,
}

/// The jobs that were locked for a [`SuccessorRequest`]. Each one's `slice` is an index into `lanes`.
#[derive(Default)]
pub(crate) struct Successors {
    pub lanes: Vec<Arc<Lane>>,
    pub jobs: Vec<ClaimedJob>,
}

impl Successors {
    pub(crate) fn add(&mut self, lane: Lane, job: ClaimedJob) {
        if self.lanes.last().is_none_or(|last| **last != lane) {
            self.lanes.push(lane.into());
        }
        self.jobs.push(ClaimedJob { slice: self.lanes.len() - 1, ..job });
    }
}

/// The search for up to `limit` candidates in one slice of a claim.
pub(crate) struct Pick<'a> {
    pub request: &'a ClaimRequest,
    /// The slice's place in the request.
    pub index: usize,
    pub slice: &'a Slice,
    /// In a lane that has tenants, the one whose jobs are wanted.
    pub tenant: Option<&'a TenantName>,
    pub limit: usize,
}
