//! How many jobs there are, as people are told.

use std::collections::BTreeMap;
use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::job::{JobType, QueueName};
use crate::model::{InstanceInfo, JobState};

/// A number of jobs. Large ones are not counted to the end, so that asking stays quick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Count {
    /// Every one was counted.
    Exactly(u64),
    /// Estimated from a sample.
    About(u64),
    /// Counting stopped here.
    AtLeast(u64),
}

/// How many unfinished jobs are in each [`JobState`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each number is for the state of its name")]
pub struct Counts {
    pub ready: u64,
    pub running: u64,
    pub scheduled: u64,
    pub waiting: u64,
    pub suspended: u64,
    pub dead: u64,
    /// The states whose numbers are estimates. There are none until the tables hold some 300,000 jobs.
    pub estimated: Vec<JobState>,
    /// When the job that has been ready for longest came due.
    pub ready_since: Option<DateTime<Utc>>,
}

/// The jobs and instances on one set of tables.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// All jobs.
    #[serde(flatten)]
    pub jobs: Counts,
    /// The jobs of each queue that has any.
    pub queues: BTreeMap<QueueName, Counts>,
    /// The running instances, oldest first.
    pub instances: Vec<InstanceInfo>,
    /// For each type that no running instance takes, how many of its jobs are ready.
    pub unhandled: BTreeMap<JobType, Count>,
    /// The database's clock.
    pub at: DateTime<Utc>,
}

/// Rows in the inbox table that are about to become jobs of one queue, type and state. A [`Status`] counts them
/// among the jobs, but no search finds them until an instance has taken them in.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the type describes its fields")]
pub struct InboxGroup {
    pub queue: QueueName,
    pub job_type: JobType,
    pub state: JobState,
    pub count: Count,
}

impl Count {
    pub(crate) fn up_to(jobs: usize, limit: usize) -> Self {
        if jobs < limit { Self::Exactly(jobs as u64) } else { Self::AtLeast(limit as u64) }
    }

    /// The number, however it was found.
    pub fn number(self) -> u64 {
        let (Self::Exactly(jobs) | Self::About(jobs) | Self::AtLeast(jobs)) = self;
        jobs
    }
}

impl std::ops::Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let sum = self.number() + other.number();
        match (self, other) {
            (Self::AtLeast(_), _) | (_, Self::AtLeast(_)) => Self::AtLeast(sum),
            (Self::About(_), _) | (_, Self::About(_)) => Self::About(sum),
            _ => Self::Exactly(sum),
        }
    }
}

/// As `1,234`, `~1,200` or `1,000+`.
impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use thousands::Separable;
        f.pad(&match *self {
            Self::Exactly(jobs) => jobs.separate_with_commas(),
            Self::AtLeast(jobs) => jobs.separate_with_commas() + "+",
            Self::About(jobs) => {
                let unit = 10_u64.pow(jobs.max(10).ilog10() - 1);
                format!("~{}", ((jobs + unit / 2) / unit * unit).separate_with_commas())
            }
        })
    }
}

impl Counts {
    /// The jobs in every state together.
    pub fn total(&self) -> u64 {
        self.by_state().map(|(_, count)| count.number()).sum()
    }

    /// Each state of an unfinished job, with its number.
    pub fn by_state(&self) -> impl Iterator<Item = (JobState, Count)> {
        let numbers = [self.ready, self.running, self.scheduled, self.waiting, self.suspended, self.dead];
        let count = |state, jobs| {
            if self.estimated.contains(&state) { Count::About(jobs) } else { Count::Exactly(jobs) }
        };
        JobState::ALL.iter().copied().zip(numbers).map(move |(state, jobs)| (state, count(state, jobs)))
    }

    pub(crate) fn add(&mut self, state: JobState, count: Count, first_due: Option<DateTime<Utc>>) {
        *match state {
            JobState::Finished | JobState::Cancelled => return,
            JobState::Ready => &mut self.ready,
            JobState::Running => &mut self.running,
            JobState::Scheduled => &mut self.scheduled,
            JobState::Waiting => &mut self.waiting,
            JobState::Suspended => &mut self.suspended,
            JobState::Dead => &mut self.dead,
        } += count.number();
        if !matches!(count, Count::Exactly(_)) && !self.estimated.contains(&state) {
            self.estimated.push(state);
        }
        if state == JobState::Ready {
            self.ready_since = self.ready_since.into_iter().chain(first_due).min();
        }
    }
}

impl Status {
    /// Sets the gauges `fusee_jobs`, `fusee_backlog_age_seconds` and `fusee_instances` through the `metrics` facade.
    pub fn record_metrics(&self) {
        metrics::gauge!("fusee_instances").set(self.instances.len() as f64);
        let usual = (!self.queues.contains_key(&QueueName::default())).then(Default::default);
        for (queue, counts) in self.queues.iter().chain(usual.as_ref().map(|(queue, counts)| (queue, counts)))
        {
            let age = counts.ready_since.map_or(0.0, |since| (self.at - since).as_seconds_f64().max(0.0));
            metrics::gauge!("fusee_backlog_age_seconds", "queue" => queue.to_string()).set(age);
            for (state, count) in counts.by_state() {
                let labels = [("queue", queue.to_string()), ("state", state.to_string())];
                metrics::gauge!("fusee_jobs", &labels).set(count.number() as f64);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Count::*;

    #[test]
    fn a_count_shows_how_sure_it_is() {
        let counts = [Exactly(1234), About(1_254_321), About(7), Exactly(5) + AtLeast(1000)];
        assert_eq!(counts.map(|count| count.to_string()), ["1,234", "~1,300,000", "~7", "1,005+"]);
    }
}
