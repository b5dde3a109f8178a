//! What the executor does for a workflow while that holds its lock: it saves checkpoints, reads, and lends threads.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::config::Timeout;
use crate::error::Result;
use crate::executor::state::{Attempt, Lease, OwnCommit, Registered, WorkflowRun};
use crate::executor::worker::{outcome, shared_jobs};
use crate::job::RetryPolicy;
use crate::model::{Checkpoint, Ordinal, RunOutcome, WakeHints, Write};
use crate::store::Store;

impl WorkflowRun {
    pub fn lease(&self) -> &Arc<Lease> {
        &self.attempt.lease
    }

    fn handler(&self) -> &Registered {
        &self.state.handlers[self.lease().handler]
    }

    /// The limit on one attempt of a step that has none of its own.
    pub fn step_timeout(&self) -> Timeout {
        self.handler().timeout
    }

    /// The delay after a step's attempt has failed, or `None` if that was its last. Without a policy of its own, a step
    /// has its workflow's.
    pub fn step_retry_delay(&self, own: Option<&RetryPolicy>, attempt: u32) -> Option<Duration> {
        let source = &self.state.sources[self.lease().source_id];
        match own {
            Some(policy) => policy.delay_after(attempt, fastrand::f64()),
            None => outcome::delay_after(attempt, self.lease().retry.as_deref(), self.handler(), source),
        }
    }

    /// Whether a step may start. None does once shutdown has begun or the lock is in doubt.
    pub fn may_go_on(&self) -> bool {
        !self.state.stopping.is_open() && self.lease().is_valid(Instant::now())
    }

    /// Has the first checkpoint after a crash clear the count of crashes. For a type that runs at most once, that count is
    /// the record of its start, and must stay.
    pub fn with_progress(&self, checkpoint: Checkpoint) -> Checkpoint {
        let is_suspect =
            self.lease().crashes > 0 && !self.handler().at_most_once && !checkpoint.records.is_empty();
        Checkpoint {
            resets_crashes: is_suspect && !self.lease().flags.has_progressed.load(SeqCst),
            ..checkpoint
        }
    }

    /// Notes that such a checkpoint has committed. Later ones need not clear the count, and so can take the fast path.
    pub fn note_progress(&self) {
        self.lease().flags.has_progressed.store(true, SeqCst);
    }

    /// Commits a checkpoint together with those of other workflows. False if it will never be written.
    pub fn save(&self, checkpoint: Arc<Checkpoint>) -> impl Future<Output = bool> + Send + use<> {
        self.state.write_async(self.lease(), Write::Checkpoint(checkpoint))
    }

    /// Lets an async step record itself in the application's transaction.
    pub fn own_commit(
        &self,
        prepare: impl FnOnce(Arc<str>) -> Checkpoint + Send + 'static,
    ) -> Option<Arc<OwnCommit>> {
        OwnCommit::new(&self.state.store, self.lease().token, |value| {
            Write::Checkpoint(prepare(value).into())
        })
    }

    /// Whether the application has committed the transaction in which a step wrote this entry. `None` if the workflow must
    /// stop before that is known.
    pub async fn has_committed(&self, ordinal: Ordinal, wake_hints: WakeHints) -> Option<bool> {
        let id = self.lease().token.id;
        let look = || self.clone().read(move |store| store.has_entry(id, ordinal));
        // A commit may still be under way, so a missing entry proves nothing until the job's row is free.
        let is_committed =
            look().await? || self.state.is_still_held(self.lease()).await.then_some(look())?.await?;
        self.state.wakeups.follow_up(wake_hints);
        Some(is_committed)
    }

    /// Reads the database off the runtime, and tries again through an outage. `None` if the workflow must stop first.
    pub async fn read<T: Send + 'static>(
        self,
        call: impl Fn(&Store) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let state = self.state.clone();
        let _turn = state.workflow_reads.acquire().await.ok()?;
        let read = move || self.state.persist(|| self.may_go_on(), || call(&self.state.store));
        tokio::task::spawn_blocking(read).await.ok()?
    }

    /// Runs a blocking step on the job pool. That has no workers in the test kit and during shutdown.
    pub fn on_pool(&self, step: impl FnOnce() + Send + 'static) {
        let Some(step) = shared_jobs::pass_on(&self.state, step) else { return };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(step)),
            // The caller is one of the pool's last workers.
            Err(_) => step(),
        }
    }

    /// The outcome of a workflow that cannot go on until its code is mended. It spends an attempt.
    pub fn halted(&self, cause: &str) -> RunOutcome {
        let delay = self.step_retry_delay(None, self.attempt.number());
        outcome::fail(self.lease(), delay, &format!("the workflow is halted: {cause}"))
    }

    /// The outcome of a workflow that has failed for good.
    pub fn failed(&self, error: &str) -> RunOutcome {
        outcome::fail(self.lease(), None, error)
    }

    /// The outcome of a workflow whose steps were cut off.
    pub fn interrupted(&self) -> RunOutcome {
        outcome::interrupted(self.lease(), self.handler())
    }

    /// The outcome of a workflow that does not know what its last commit did.
    pub fn crashed(&self) -> RunOutcome {
        outcome::cut_off(self.lease(), self.recorded_crashes)
    }

    /// Whether the workflow has been notified of mail or of its cancellation since this was last asked.
    pub fn take_notice(&self) -> bool {
        self.lease().flags.notified.swap(false, SeqCst)
    }

    /// Waits until the workflow is notified, or must stop.
    pub async fn notice(attempt: Attempt) {
        let has_notice = || attempt.lease.flags.notified.load(SeqCst) || attempt.interruption().is_some();
        attempt.until(|| has_notice().then_some(())).await;
    }
}
