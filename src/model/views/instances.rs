//! The instances and workers, as users are shown them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::job::{InstanceId, JobType, QueueFilter, QueueName, TaskName};

/// An instance that is running jobs, as far as its heartbeats show.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstanceInfo {
    /// The identity of this start.
    pub id: InstanceId,
    /// Its `fusee.instanceName`.
    pub name: String,
    /// The types that it has handlers for.
    pub job_types: Vec<JobType>,
    /// The queues that it takes jobs from, as names and patterns with `*`. `None` is all of them.
    pub queues: Option<Vec<QueueName>>,
    /// The queues of the schedulers whose timers it fires.
    pub scheduler_queues: Vec<QueueName>,
    /// Its job pool, as of its last heartbeat.
    pub load: Load,
    /// The tasks that it declares.
    pub tasks: Vec<TaskName>,
    /// When it registered.
    pub started_at: DateTime<Utc>,
    /// Its last heartbeat.
    pub seen_at: DateTime<Utc>,
    #[serde(skip)]
    pub(crate) queue_filter: QueueFilter,
}

/// A worker that fetches jobs over HTTP.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// Its `workerId`.
    pub name: String,
    /// The types that it last asked for.
    pub job_types: Vec<JobType>,
    /// When it last had a fetch open, to within half a minute.
    pub seen_at: DateTime<Utc>,
}

/// How full an instance's job pool is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// Threads in the pool.
    pub threads: usize,
    /// `asyncJobExecutor.maxPoolSize`.
    pub max_threads: usize,
    /// `fusee.maxAsyncHandlers`.
    pub max_async_handlers: usize,
    /// Jobs that wait in the queue.
    pub queued: usize,
    /// `asyncJobExecutor.queueSize`.
    pub queue_size: usize,
    /// Jobs whose locks it holds.
    pub held: usize,
}

impl Load {
    /// The most locks that the instance can hold. The queue counts twice, because as many outcomes may wait to be saved
    /// as jobs may wait to start.
    pub(crate) fn most_held(&self) -> usize {
        self.max_threads + self.max_async_handlers + 2 * self.queue_size
    }
}

impl InstanceInfo {
    pub(crate) fn declares(&self, task: &TaskName) -> bool {
        task.is_among(&self.tasks)
    }

    pub(crate) fn takes(&self, queue: &QueueName, job_type: &JobType) -> bool {
        let serves = match queue.scheduler() {
            Some(_) => self.scheduler_queues.contains(queue),
            None => self.queue_filter.matches(queue),
        };
        serves && self.job_types.contains(job_type)
    }
}
