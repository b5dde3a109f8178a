//! Hands jobs to workers outside the process, and takes their outcomes. It knows nothing of HTTP.
//!
//! A worker is the owner of its locks, under an id that is made from its name. All else about a lock is in the job's row,
//! so any instance can take the worker's next call.
//!
//! | File | Job |
//! |---|---|
//! | `fetching` | One thread that holds all waiting fetches, and answers them |
//! | `topics` | Which lanes a fetch claims from |
//! | `tasks` | Which claimed jobs go to the worker, and what it learns of them |
//! | `replies` | One thread that saves the workers' replies in groups |
//! | `sightings` | One thread that records which workers are fetching |

mod fetching;
mod replies;
mod sightings;
mod tasks;
mod topics;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::fetching::{Fetching, Waiter};
pub(crate) use self::replies::{Refusal, Verb};
use self::replies::{Replies, Reply};
use self::sightings::{Sighting, Sightings};
pub(crate) use self::tasks::Task;
use crate::error::{Error, Result};
use crate::executor::services::Service;
use crate::executor::signal::{Latch, SourceSignal};
use crate::executor::state::{ExecutorState, ServiceHealth};
use crate::executor::supervisor::Executors;
use crate::executor::supervisor::supervision::supervise;
use crate::job::{InstanceId, JobId};

/// While the database is slow, sightings past this many are dropped. A worker that goes on fetching is seen again.
const MOST_SIGHTINGS: usize = 10_000;

/// Serves workers until it is dropped. Once the engine's shutdown has begun it hands out no job, but still takes replies.
pub(crate) struct ExternalWorkers {
    shared: Arc<Shared>,
    fetches: Sender<Waiter>,
    stop: Arc<Latch>,
}

/// What the threads share.
struct Shared {
    state: Arc<ExecutorState>,
    /// Wakes the thread that fetches.
    signal: Arc<SourceSignal>,
    replies: Sender<Reply>,
    sightings: Sender<Sighting>,
    /// The suspect that each worker has in hand, and until when. It gets no other meanwhile, so a crash points at one job.
    suspects: Mutex<HashMap<InstanceId, (JobId, Instant)>>,
}

/// The owner of a worker's locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WorkerId(InstanceId);

impl WorkerId {
    pub fn of(name: &str) -> Self {
        Self(InstanceId::of_worker(name))
    }
}

/// An external job type, as an index into the executor's handlers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TopicId(usize);

pub(crate) struct Fetch {
    pub worker: WorkerId,
    pub worker_name: String,
    /// Each with the time for which its jobs are locked.
    pub topics: Vec<(TopicId, Duration)>,
    pub most: usize,
    /// How long to wait for a first job.
    pub wait: Duration,
}

impl Executors {
    pub fn serve_workers(&self) -> Result<ExternalWorkers> {
        let (state, signal) = (self.all[0].clone(), Arc::<SourceSignal>::default());
        state.wakeups.fetchers.write().push(Arc::downgrade(&signal));
        let ((fetches, waiters), (replies, inbox)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let (sightings, seen) = crossbeam_channel::bounded(MOST_SIGHTINGS);
        let shared = Arc::new(Shared { state, signal, replies, sightings, suspects: Mutex::default() });
        let workers = ExternalWorkers { shared: shared.clone(), fetches, stop: Arc::default() };
        workers.spawn("fetches", Fetching::new(shared.clone(), waiters))?;
        workers.spawn("sightings", Sightings::new(shared.clone(), seen))?;
        workers.spawn("replies", Replies::new(shared, inbox))?;
        Ok(workers)
    }
}

impl ExternalWorkers {
    fn spawn(&self, name: &str, service: impl Service) -> Result<()> {
        let panics = ServiceHealth::new(format!("the thread for workers' {name}"), &self.shared.state.config);
        let stop = self.stop.clone();
        let thread = std::thread::Builder::new().name(format!("fusee-{name}"));
        thread.spawn(move || supervise(service, &stop, &panics)).map(drop).map_err(Error::thread)
    }

    pub fn topic(&self, name: &str) -> Option<TopicId> {
        let handlers = &self.shared.state.handlers;
        let index = handlers.binary_search_by(|handler| handler.job_type.as_str().cmp(name)).ok()?;
        handlers[index].is_external.then_some(TopicId(index))
    }

    /// Locks jobs for a worker. If this is dropped, as when the worker hangs up, they are given back.
    pub async fn fetch(&self, fetch: Fetch) -> Result<Vec<Task>, Refusal> {
        let (answer, answered) = oneshot::channel();
        self.fetches.send(Waiter::new(fetch, answer)).map_err(|_| Refusal::ShuttingDown)?;
        self.shared.signal.notifier.notify();
        Ok(answered.await.map_err(|_| Refusal::ShuttingDown)??.deliver())
    }

    /// Returns once the reply is committed. Only an unlock may come without its worker's id.
    pub async fn reply(&self, id: JobId, worker: Option<WorkerId>, verb: Verb) -> Result<(), Refusal> {
        let (answer, answered) = oneshot::channel();
        _ = self.shared.replies.send(Reply::new(id, worker, verb, Some(answer)));
        answered.await.unwrap_or(Err(Refusal::ShuttingDown))
    }
}

impl Drop for ExternalWorkers {
    fn drop(&mut self) {
        self.stop.open();
    }
}
