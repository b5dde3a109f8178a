//! Durable workflows: async functions whose steps are recorded, so that they can be replayed after a crash or a wait.
//!
//! | File | Job |
//! |---|---|
//! | `handle`, `step`, `call` | What the function calls, and the futures that it gets |
//! | `trial` | One attempt of a step |
//! | `history` | Decides what each of those futures does next. It does no I/O |
//! | `driver`, `wakeup` | Polls the function, and does the I/O that the history asks for |
//! | `execution` | One function with its history, from its start to its outcome |
//! | `cache` | Keeps long executions while they wait, so that they need no replay |

mod cache;
mod call;
mod driver;
mod execution;
mod handle;
mod history;
mod step;
mod trial;
mod wakeup;

use std::sync::Arc;

use serde::Serialize;

use self::cache::Cache;
pub use self::call::Wait;
use self::execution::Execution;
pub use self::handle::Workflow;
pub use self::step::Step;
use crate::blocking::off_the_runtime;
use crate::engine::{Handler, decode};
use crate::executor::Runner;
use crate::job::{Job, JobResult, JobType, payload};
use crate::model::RunOutcome;

impl Handler {
    /// Runs a job as a durable [`Workflow`]. Its retry policy and its timeout are the defaults for its steps.
    ///
    /// Each firing of a timer or a task of this type enqueues a workflow, which starts once the last has ended. Firings
    /// that come meanwhile are merged into one, unless the timer's policy is [`Missed::All`](crate::Missed::All).
    pub fn workflow<J: Job, T: Serialize, F>(
        function: impl Fn(J, Workflow) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = JobResult<T>> + Send + 'static,
    {
        let (function, cache) = (Arc::new(function), Arc::new(Cache::default()));
        Self::new(JobType::new(J::TYPE), move |client| {
            Runner::Workflow(Box::new(move |json, run| {
                let (function, cache, client) = (function.clone(), cache.clone(), client.clone());
                // A timer's row is used again for each firing and may be in other tables, so it cannot hold a history.
                // Nor can a revived firing, which is in the same tables.
                if run.lease().firing().is_some() || run.lease().lane.queue.scheduler().is_some() {
                    return Box::pin(off_the_runtime(move || {
                        match client.enqueue_for_firing(run.lease(), json) {
                            Ok(()) => RunOutcome::Finished(None),
                            Err(error) => run.halted(&error.to_string()),
                        }
                    }));
                }
                let payload_bytes = json.len();
                let code = move |flow| -> driver::Code {
                    Box::pin(async move {
                        let job = match decode(json) {
                            Ok(job) => job,
                            Err(error) => return Workflow::halt(&flow, error.to_string()).await,
                        };
                        payload::encode_value(&function(job, flow).await?)
                    })
                };
                Box::pin(async move { Execution::run(run, client, &cache, payload_bytes, code).await })
            }))
        })
    }
}
