//! The jobs on their way to one worker. The checks that come before a handler's start are made here.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use uuid::Uuid;

use super::replies::{Reply, RetriesLeft, Verb};
use super::topics::Locked;
use super::{Shared, TopicId, WorkerId};
use crate::error::Result;
use crate::executor::policy::{Isolation, StartRule, suspects};
use crate::executor::worker::outcome;
use crate::job::{Identity, JobId, JobKey, Metadata, TenantName, read_metadata};
use crate::model::{Flags, Lane, LockToken, RunOutcome, SuccessorRequest, Write};
use crate::store::JobNotes;
use crate::time::DbTime;

/// The most that a delivery's payloads add up to.
const MOST_BYTES: usize = 16 << 20;

/// What a worker learns of a job.
pub(crate) struct Task {
    pub id: JobId,
    pub idempotency_key: Uuid,
    pub topic: TopicId,
    pub lane: Arc<Lane>,
    pub tenant: Option<TenantName>,
    pub payload: String,
    pub metadata: Metadata,
    pub locked_until: DbTime,
    pub business_key: Option<JobKey>,
    /// The workflow that waits for it.
    pub workflow: Option<JobId>,
    /// What the worker of its last failure said was left.
    pub retries: Option<u32>,
    pub last_error: Option<String>,
}

/// Unless it is delivered, it gives its jobs back as it is dropped.
pub(super) struct Delivery {
    shared: Arc<Shared>,
    worker: WorkerId,
    /// Each job that is locked and has not been dealt with, with its count of crashes at the claim.
    held: Vec<(LockToken, u32)>,
    tasks: Vec<Task>,
    bytes: usize,
}

impl Delivery {
    pub fn new(shared: &Arc<Shared>, worker: WorkerId) -> Self {
        Self { shared: shared.clone(), worker, held: Vec::new(), tasks: Vec::new(), bytes: 0 }
    }

    pub fn count(&self) -> usize {
        self.tasks.len()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES
    }

    pub fn deliver(mut self) -> Vec<Task> {
        self.held.clear();
        std::mem::take(&mut self.tasks)
    }

    /// Takes the jobs of one claim, and gives back those that must not start.
    pub fn add(&mut self, mut claimed: Vec<Locked>, locked_at: DbTime) -> Result<()> {
        let (state, mut starts, mut tasks) = (self.shared.state.clone(), Vec::new(), Vec::new());
        state.counters.claims.fetch_add(1, Relaxed);
        claimed.sort_by_key(|it| (Reverse(it.lane.priority), it.job.position()));
        self.held.extend(claimed.iter().map(|it| (it.job.token, it.job.crashes)));
        let store = state.store.as_owner(self.worker.0);
        let has_notes = claimed.iter().filter(|it| it.job.attempts > 0 || !it.job.flags.is_empty());
        let mut notes = store.notes(has_notes.map(|it| it.job.token.id).collect())?;
        for mut locked in claimed {
            let token = locked.job.token;
            match self.admit(&locked) {
                Ok(record) => starts.extend(record.map(|crashes| (token, Write::Start { crashes }))),
                Err(outcome) => {
                    self.end(token, outcome);
                    continue;
                }
            }
            let payload =
                locked.job.payload.take().map_or_else(|| store.payload(token), |it| Ok(Some(it)))?;
            let Some(payload) = payload else { continue };
            self.bytes += payload.len();
            if self.bytes > MOST_BYTES {
                starts.retain(|(other, _)| *other != token);
                self.give_back(token);
                continue;
            }
            tasks.push(task(locked, payload, notes.remove(&token.id).unwrap_or_default(), locked_at));
        }
        if !starts.is_empty() {
            let tokens: Vec<LockToken> = starts.iter().map(|&(token, _)| token).collect();
            let results = store.write(starts, SuccessorRequest::default())?.write_results;
            for (token, _) in tokens.into_iter().zip(results).filter(|(_, result)| !result.is_written()) {
                tasks.retain(|task| task.id != token.id);
                self.give_back(token);
            }
        }
        self.tasks.append(&mut tasks);
        Ok(())
    }

    /// The count of crashes to record before the job goes out, if any, or the outcome that ends its lock instead.
    fn admit(&self, Locked { topic, lock_time, job, .. }: &Locked) -> Result<Option<u32>, RunOutcome> {
        // The store ends a cancelled job at its release.
        if job.flags.contains(Flags::CANCELLED) || self.is_full() {
            return Err(RunOutcome::Released { crashes: job.crashes });
        }
        let (id, now) = (job.token.id, Instant::now());
        let (record, isolation) =
            match suspects::start_rule(job.crashes, self.shared.state.handlers[topic.0].at_most_once) {
                StartRule::MayStart { record, isolation } => (record, isolation),
                StartRule::GiveUp(why) => {
                    return Err(outcome::failed(job.attempts, None, why));
                }
            };
        if matches!(isolation, Isolation::Group | Isolation::Alone) {
            let mut suspects = self.shared.suspects.lock();
            suspects.retain(|_, &mut (suspect, until)| until > now && suspect != id);
            if suspects.entry(self.worker.0).or_insert((id, now + *lock_time)).0 != id {
                return Err(outcome::deferred(1));
            }
        }
        Ok(suspects::start_to_record(record, job.flags, job.crashes))
    }

    fn give_back(&mut self, token: LockToken) {
        if let Some(&(_, crashes)) = self.held.iter().find(|(held, _)| *held == token) {
            self.end(token, RunOutcome::Released { crashes });
        }
    }

    fn end(&mut self, token: LockToken, outcome: RunOutcome) {
        self.held.retain(|&(held, _)| held != token);
        let verb = Verb::Undelivered(token.version, outcome);
        _ = self.shared.replies.send(Reply::new(token.id, Some(self.worker), verb, None));
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        for (token, crashes) in std::mem::take(&mut self.held) {
            self.end(token, RunOutcome::Released { crashes });
        }
    }
}

fn task(
    Locked { topic, lane, lock_time, job }: Locked,
    payload: String,
    notes: JobNotes,
    locked_at: DbTime,
) -> Task {
    // A revival sets the attempts back to zero, and leaves the old errors.
    let has_failed = job.attempts > 0;
    let retries = notes.progress.and_then(|json| serde_json::from_str::<RetriesLeft>(&json).ok());
    let links = notes.links.unwrap_or_default();
    Task {
        id: job.token.id,
        idempotency_key: Identity::of(job.token.id, job.metadata.as_deref()).idempotency_key(),
        topic,
        lane,
        tenant: job.tenant,
        payload,
        metadata: read_metadata(job.metadata.as_deref()),
        locked_until: locked_at + lock_time,
        business_key: links.business,
        workflow: links.workflow,
        retries: retries.filter(|note| note.after_attempt == job.attempts).map(|note| note.retries),
        last_error: notes.last_failure.filter(|_| has_failed).map(|failure| failure.message),
    }
}
