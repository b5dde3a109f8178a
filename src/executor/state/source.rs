//! Where an acquisition thread gets its jobs: rows of one kind in a store, or timers in memory.

use std::sync::Arc;

use crate::config::AcquisitionConfig;
use crate::error::Result;
use crate::executor::signal::SourceSignal;
use crate::job::{JobType, QueueFilter, QueueName, RetryPolicy};
use crate::model::{Claim, ClaimRequest, JobKind, LaneHeads, LockToken, PollRequest, Write};
use crate::store::Store;

#[derive(Clone)]
pub(crate) struct JobSource {
    pub kind: JobKind,
    pub config: AcquisitionConfig,
    /// Sorted.
    pub job_types: Arc<[JobType]>,
    pub queues: QueueFilter,
    /// Holds the jobs' rows, unless they are in memory, and lends transactional handlers their connections.
    pub store: Arc<Store>,
    /// Whether `store` is on another data source than the engine's jobs.
    pub is_foreign: bool,
    /// The engine's own tables, in which every running instance is registered.
    pub main_store: Arc<Store>,
    pub memory: Option<Arc<dyn InMemory>>,
    /// Replaces the handlers' own retry policies.
    pub retry: Option<RetryPolicy>,
    pub signal: Arc<SourceSignal>,
}

/// Jobs with no rows. Their locks never expire, and their outcomes need no grouping.
pub(crate) trait InMemory: Send + Sync {
    fn poll(&self, request: &PollRequest) -> LaneHeads;
    fn claim(&self, request: &ClaimRequest) -> Claim;
    /// `None` if the job must not start after all.
    fn payload(&self, token: LockToken) -> Option<String>;
    fn write(&self, token: LockToken, write: Write);
}

impl JobSource {
    pub fn name(&self) -> &'static str {
        if self.memory.is_some() { "memory" } else { self.kind.name() }
    }

    pub fn serves(&self, queue: &QueueName) -> bool {
        self.queues.matches(queue)
    }

    pub fn poll(&self, request: PollRequest) -> Result<LaneHeads> {
        match &self.memory {
            Some(memory) => Ok(memory.poll(&request)),
            None => self.store.poll(request),
        }
    }

    pub fn claim(&self, request: ClaimRequest) -> Result<Claim> {
        match &self.memory {
            Some(memory) => Ok(memory.claim(&request)),
            None => self.store.claim(request),
        }
    }

    pub fn payload(&self, token: LockToken) -> Result<Option<String>> {
        match &self.memory {
            Some(memory) => Ok(memory.payload(token)),
            None => self.store.payload(token),
        }
    }

    /// Whether any of its rows is due, locked or not.
    pub fn has_due_jobs(&self) -> Result<bool> {
        Ok(self.memory.is_none()
            && self.store.has_due_jobs(self.kind, self.job_types.clone(), self.queues.clone())?)
    }
}
