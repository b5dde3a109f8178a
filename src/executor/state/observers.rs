//! Tells the log, the metrics, the dashboard's charts and the application's hooks about each run.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use metrics::{Counter, Histogram, counter, histogram};
use serde::Serialize;

use crate::executor::signal::catch_panic;
use crate::executor::state::{Attempt, Lease, Registered};
use crate::model::{Period, RunOutcome};
use crate::time::{DbTime, micros};

/// How one run of a job ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The handler succeeded.
    Finished,
    /// The attempt failed, and there will be another.
    Failed {
        /// What went wrong.
        error: String,
        /// The delay until the next.
        #[serde(with = "crate::time::duration_as_text")]
        retry_in: Duration,
    },
    /// The attempt failed, and the job is a dead letter.
    Dead {
        /// What went wrong.
        error: String,
    },
    /// The handler asked to run again later, or the workflow starts afresh.
    Snoozed {
        /// How much later.
        #[serde(with = "crate::time::duration_as_text")]
        delay: Duration,
    },
    /// The workflow waits, and has given up its lock meanwhile.
    Waiting,
    /// A shutdown, a cancellation, a lost lock or a lost connection cut it off. No attempt is spent.
    Interrupted,
}

const OUTCOME_LABELS: [&str; 6] = ["finished", "failed", "dead", "snoozed", "interrupted", "waiting"];

impl Outcome {
    /// With no outcome, the job's own transaction has finished it.
    pub(crate) fn of(outcome: Option<&RunOutcome>) -> Self {
        match outcome {
            None | Some(RunOutcome::Finished(_)) => Self::Finished,
            Some(RunOutcome::Retry(failure, delay)) => {
                Self::Failed { error: failure.message.clone(), retry_in: *delay }
            }
            Some(RunOutcome::Dead(failure) | RunOutcome::Compensated(Some(failure))) => {
                Self::Dead { error: failure.message.clone() }
            }
            Some(&RunOutcome::Snoozed(delay)) => Self::Snoozed { delay },
            Some(RunOutcome::Afresh(_)) => Self::Snoozed { delay: Duration::ZERO },
            Some(RunOutcome::Parked(_)) => Self::Waiting,
            Some(
                RunOutcome::Compensated(None)
                | RunOutcome::Deferred(_)
                | RunOutcome::Released { .. }
                | RunOutcome::ConnectionLost { .. },
            ) => Self::Interrupted,
        }
    }

    pub(crate) fn is_failure(&self) -> bool {
        self.error().is_some()
    }

    pub(crate) fn error(&self) -> Option<&str> {
        if let Self::Failed { error, .. } | Self::Dead { error } = self { Some(error) } else { None }
    }

    pub(crate) fn label(&self) -> &'static str {
        OUTCOME_LABELS[self.index()]
    }

    fn index(&self) -> usize {
        match self {
            Self::Finished => 0,
            Self::Failed { .. } => 1,
            Self::Dead { .. } => 2,
            Self::Snoozed { .. } => 3,
            Self::Interrupted => 4,
            Self::Waiting => 5,
        }
    }
}

/// One of the application's hooks. With no outcome, the run is about to start.
pub(crate) type Watcher = Arc<dyn Fn(Attempt, Option<(&Outcome, Duration)>) + Send + Sync>;

pub(crate) struct Observers {
    watchers: Vec<Watcher>,
    /// By handler.
    meters: Vec<Meters>,
    /// How far the database's clock is ahead of this machine's.
    skew: AtomicI64,
    finished: AtomicU64,
    failed: AtomicU64,
    backlog_age: AtomicI64,
}

/// Looked up once, because that costs far more than a short job.
struct Meters {
    runs: [Counter; OUTCOME_LABELS.len()],
    duration: Histogram,
    delay: Histogram,
}

impl Observers {
    pub fn new(watchers: Vec<Watcher>, handlers: &[Registered]) -> Self {
        let meters = handlers.iter().map(|handler| {
            let name = || handler.job_type.to_string();
            Meters {
                runs: OUTCOME_LABELS
                    .map(|outcome| counter!("fusee_runs_total", "type" => name(), "outcome" => outcome)),
                duration: histogram!("fusee_run_duration_seconds", "type" => name()),
                delay: histogram!("fusee_start_delay_seconds", "type" => name()),
            }
        });
        let (skew, finished, failed, backlog_age) = Default::default();
        Self { watchers, meters: meters.collect(), skew, finished, failed, backlog_age }
    }

    pub fn polled(&self, now: DbTime, oldest_free: Option<DbTime>) {
        self.skew.store(now.0 - DbTime::now().0, Relaxed);
        self.backlog_age.fetch_max(oldest_free.map_or(0, |due_at| micros(now.since(due_at))), Relaxed);
    }

    pub fn starting(&self, attempt: &Attempt) {
        let lease = &attempt.lease;
        log::debug!("job {} ({}) starts attempt {}", lease.token.id, lease.lane.job_type, attempt.number());
        self.meters[lease.handler]
            .delay
            .record(DbTime(DbTime::now().0 + self.skew.load(Relaxed)).since(lease.due_at));
        self.watchers.iter().for_each(|watcher| watch(lease, || watcher(attempt.clone(), None)));
    }

    pub fn ended(&self, lease: &Lease, attempt: impl Fn() -> Attempt, outcome: &Outcome, run_time: Duration) {
        let label = outcome.label();
        log::debug!("job {} ({}) ends after {run_time:.1?}: {label}", lease.token.id, lease.lane.job_type);
        self.count(lease.handler, outcome);
        self.meters[lease.handler].duration.record(run_time);
        self.watchers
            .iter()
            .rev()
            .for_each(|watcher| watch(lease, || watcher(attempt(), Some((outcome, run_time)))));
    }

    pub fn count(&self, handler: usize, outcome: &Outcome) {
        self.meters[handler].runs[outcome.index()].increment(1);
        if *outcome == Outcome::Finished {
            self.finished.fetch_add(1, Relaxed);
        } else if outcome.is_failure() {
            self.failed.fetch_add(1, Relaxed);
        }
    }

    /// What has happened since the last call, if anything has.
    pub fn take_news(&self) -> Option<Period> {
        let news = Period {
            finished: self.finished.swap(0, Relaxed),
            failed: self.failed.swap(0, Relaxed),
            backlog_age: DbTime(self.backlog_age.swap(0, Relaxed)).since(DbTime::default()),
            ..Period::default()
        };
        (news != Period::default()).then_some(news)
    }
}

fn watch(lease: &Lease, call: impl FnOnce()) {
    let call = || {
        call();
        Ok(())
    };
    if catch_panic(call).is_err() {
        log::error!("a hook panicked on job {}, which goes on without it", lease.token.id);
    }
}
