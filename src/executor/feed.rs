//! Where an acquisition thread gets its jobs: rows of one kind in a store, or timers in memory.

use std::sync::Arc;

use super::wakeups::Doorbell;
use crate::config::AcquisitionConfig;
use crate::error::Result;
use crate::job::{JobType, QueueFilter, QueueName, RetryPolicy};
use crate::model::{Claim, ClaimRequest, JobKind, LaneHeads, LockToken, PollRequest, Write};
use crate::store::Store;

#[derive(Clone)]
pub(crate) struct Feed {
    pub kind: JobKind,
    pub config: AcquisitionConfig,
    /// Sorted.
    pub job_types: Arc<[JobType]>,
    pub queues: QueueFilter,
    /// Holds the rows, if there are any, and lends transactional handlers their connections.
    pub store: Arc<Store>,
    /// Whether that is on another data source than the engine's jobs.
    pub is_foreign: bool,
    /// The engine's own tables, in which every running instance is registered.
    pub main_store: Arc<Store>,
    pub memory: Option<Arc<dyn InMemory>>,
    /// Replaces the handlers' own.
    pub retry: Option<RetryPolicy>,
    pub doorbell: Arc<Doorbell>,
}

/// Jobs with no rows. Their locks never expire, and their outcomes need no grouping.
pub(crate) trait InMemory: Send + Sync {
    fn poll(&self, request: &PollRequest) -> LaneHeads;
    fn claim(&self, request: &ClaimRequest) -> Claim;
    /// `None` if the job must not start after all.
    fn payload(&self, token: LockToken) -> Option<String>;
    fn write(&self, token: LockToken, write: Write);
}

impl Feed {
    pub(super) fn name(&self) -> &'static str {
        if self.memory.is_some() { "memory" } else { self.kind.name() }
    }

    pub(super) fn serves(&self, queue: &QueueName) -> bool {
        self.queues.matches(queue)
    }

    pub(super) fn poll(&self, request: PollRequest) -> Result<LaneHeads> {
        match &self.memory {
            Some(memory) => Ok(memory.poll(&request)),
            None => self.store.poll(request),
        }
    }

    pub(super) fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        match &self.memory {
            Some(memory) => Ok(memory.claim(&request)),
            None => self.store.claim(request),
        }
    }

    pub(super) fn payload(&self, token: LockToken) -> Result<Option<String>> {
        match &self.memory {
            Some(memory) => Ok(memory.payload(token)),
            None => self.store.payload(token),
        }
    }

    /// Whether any of its rows is due, locked or not.
    pub(super) fn has_due_jobs(&self) -> Result<bool> {
        Ok(self.memory.is_none()
            && self.store.has_due_jobs(self.kind, self.job_types.clone(), self.queues.clone())?)
    }
}
