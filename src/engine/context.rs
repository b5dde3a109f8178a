//! What a handler knows about the job in its hands.

use std::fmt;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use uuid::Uuid;

use super::Client;
use crate::executor::{Attempt, Lease, StopReason};
use crate::job::{
    Firing, JobId, JobKey, JobResult, JobType, Metadata, QueueName, TenantName, payload, read_metadata,
};
use crate::store::AsAsyncConnection;

const MAX_PROGRESS_BYTES: usize = 4 << 10;

/// The job that a handler is running, and the way to learn that it should stop.
///
/// A workflow's step gets one too, in which the attempt and its timeout are the step's own.
#[derive(Clone)]
pub struct Context {
    attempt: Attempt,
    client: Client,
}

impl Context {
    pub(crate) fn new(attempt: Attempt, client: &Client) -> Self {
        Self { client: client.for_handler(&attempt), attempt }
    }

    pub(super) fn lease(&self) -> &Lease {
        &self.attempt.lease
    }

    /// The job's id. A timer's firings share one, and so do a workflow's steps. See [`Context::idempotency_key`].
    pub fn id(&self) -> JobId {
        self.attempt.lease.token.id
    }

    /// A key for other systems to drop repeats by. It is the same in every attempt, and differs from job to job, from
    /// firing to firing and from step to step. A step gets a new one when its workflow restarts or starts afresh, and a
    /// job when its payload is replaced.
    pub fn idempotency_key(&self) -> Uuid {
        let job = self.lease().identity().idempotency_key();
        self.attempt.step.as_ref().map_or(job, |step| {
            let name = format!("{} {} {}", step.generation.0, step.key.occurrence, step.key.name);
            Uuid::new_v5(&job, name.as_bytes())
        })
    }

    /// Shows how far the job has come, in [`JobDetail::progress`](crate::JobDetail::progress). The latest value is
    /// written once a second, so this is cheap to call and never blocks. The limit is 4 KiB of JSON.
    pub fn report_progress(&self, progress: impl Serialize) -> crate::Result<()> {
        let json = payload::encode(&progress)?;
        if json.len() > MAX_PROGRESS_BYTES {
            return Err(crate::Error::Invalid("the progress is over the limit of 4 KiB".to_owned()));
        }
        *self.attempt.lease.flags.progress.lock() = Some(json.into());
        Ok(())
    }

    /// The number of this attempt, from 1. Only failures raise it: crashes, snoozes and shutdowns do not.
    pub fn attempt(&self) -> u32 {
        self.attempt.number()
    }

    /// Whether a failure of this attempt makes the job, or a timer's firing, a dead letter.
    pub fn is_last_attempt(&self) -> bool {
        self.attempt.is_last
    }

    /// What [`NewJob::business_key`](crate::NewJob::business_key) gave the job.
    ///
    /// For a job with any key, this reads the database and blocks, so an async handler should use
    /// [`Context::business_key_async`].
    /// It gives `None` once the job's row is gone, as in [`Hook::after`](crate::Hook::after) for a transactional handler.
    pub fn business_key(&self) -> crate::Result<Option<JobKey>> {
        if self.attempt.lease.token.seems_plain {
            return Ok(None);
        }
        Ok(self.client.jobs().get(self.id())?.and_then(|job| job.info.business_key))
    }

    /// The job's type.
    pub fn job_type(&self) -> &JobType {
        &self.attempt.lease.lane.job_type
    }

    /// What [`NewJob::metadata`](crate::NewJob::metadata) and the hooks gave the job.
    pub fn metadata(&self) -> Metadata {
        read_metadata(self.attempt.lease.metadata.as_deref())
    }

    /// This machine's time, or in the test kit the test's.
    pub fn now(&self) -> DateTime<Utc> {
        self.client.store().local_time().to_utc()
    }

    /// The job's queue.
    pub fn queue(&self) -> &QueueName {
        &self.attempt.lease.lane.queue
    }

    /// The job's tenant. The jobs that its handler enqueues get it too, unless they name another.
    pub fn tenant(&self) -> Option<&TenantName> {
        self.attempt.lease.tenant.as_ref()
    }

    /// When this attempt was due, by the database's clock. For an async job, that is when it was enqueued.
    pub fn scheduled_at(&self) -> DateTime<Utc> {
        self.attempt.lease.scheduled_at()
    }

    /// Which firing this is, if the job is a timer's or a task's. Its firings share an id, and differ in their time.
    /// A workflow that a firing has started has its time too, and so has a dead firing that is revived. Those two do not
    /// know how many firings remain or were missed.
    pub fn firing(&self) -> Option<Firing> {
        self.attempt.lease.firing().or_else(|| {
            let scheduled_at = self.lease().identity().scheduled_at?;
            Some(Firing { scheduled_at, fired_at: self.now(), remaining: None, missed: 0 })
        })
    }

    /// The engine's client, for enqueueing further jobs. A transactional handler must choose between
    /// [`Client::within`] and [`Client::detached`] for each change.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Completes this job, or this step, with a value in an async driver's open transaction, and gives the value back.
    /// The transaction's writes then take effect exactly once. Call it last, then commit and return.
    ///
    /// It is an error if the job is cancelled or its lock is lost. After any error, all that the transaction has done
    /// is rolled back. An attempt whose transaction does not commit has failed, whatever it returns.
    ///
    /// It is for [`Handler::asynchronous`](crate::Handler::asynchronous) and [`Workflow::step`](crate::Workflow::step).
    pub async fn complete_in<T: Serialize>(
        &self,
        transaction: &mut impl AsAsyncConnection,
        value: T,
    ) -> JobResult<T> {
        let json = payload::encode_value(&value);
        let written = async {
            let own_commit = self.attempt.own_commit.as_ref().ok_or(
                "only an async step, or the async handler of one stored job, can be completed in a transaction",
            )?;
            match own_commit.write(transaction, json?).await? {
                true => Ok(()),
                false => Err(self.attempt.stop_reason().unwrap_or(StopReason::LockLost).into()),
            }
        };
        let written: JobResult = written.await;
        if written.is_err() {
            // A caller that ignores the error and commits must change nothing. If this fails too, so will its commit.
            let store = self.client.store().clone();
            _ = self.client.store().relay(transaction, move |it| store.empty_transaction_on(it)).await;
        }
        written.map(|()| value)
    }

    /// The job's span, which continues its enqueuer's trace. A handler runs in it already, unless it takes a batch.
    #[cfg(feature = "tracing")]
    pub fn span(&self) -> tracing::Span {
        self.attempt.lease.span.get().0
    }

    /// An error if the handler should stop. Call it with `?` between the steps of long work.
    pub fn check(&self) -> Result<(), StopReason> {
        self.attempt.stop_reason().map_or(Ok(()), Err)
    }

    /// Blocks for this long, or until the handler should stop.
    pub fn sleep(&self, duration: Duration) -> Result<(), StopReason> {
        self.attempt.sleep(duration)
    }

    /// Waits until the handler should stop. It is for work that an async handler has spawned, since the handler
    /// itself is dropped.
    pub async fn stopped(&self) -> StopReason {
        self.attempt.stopped().await
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("id", &self.id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
