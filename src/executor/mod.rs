//! Runs jobs: acquisition, the queue and its pools, lock renewal and completion.
//!
//! It is built in layers, and each imports only from those before it: `signal`, `policy`, `state`, `worker`, `services`,
//! `supervisor` and `external`. `docs/architecture.md` follows a job through them.

#[cfg(feature = "api")]
pub(crate) mod external;
mod policy;
mod services;
mod signal;
mod state;
mod supervisor;
mod worker;

#[cfg(feature = "api")]
pub(crate) use self::external::ExternalWorkers;
pub(crate) use self::services::{Next, Service};
pub(crate) use self::signal::panics::{catch_panic, catch_panic_async};
pub(crate) use self::signal::runtime::{AsyncRuntime, TimeDriver};
pub(crate) use self::signal::sync::Latch;
pub(crate) use self::signal::wakeups::{SourceSignal, Wakeups};
pub use self::state::attempt::StopReason;
pub(crate) use self::state::attempt::{Attempt, OwnTransaction, StepAttempt};
pub(crate) use self::state::executor::ExecutorSpec;
pub(crate) use self::state::handler::{
    BatchResult, Batching, Inputs, Registered, Returned, Runner, WorkflowRun,
};
pub(crate) use self::state::health::ServiceHealth;
pub use self::state::health::{Health, LastError, Progress, RunningJob};
pub(crate) use self::state::lease::Lease;
pub use self::state::observers::Outcome;
pub(crate) use self::state::observers::Watcher;
pub(crate) use self::state::own_commit::{OwnCommit, OwnWrite};
pub(crate) use self::state::source::{InMemory, JobSource};
pub(crate) use self::state::transactional_step::{StepEnding, TransactionalStep};
pub(crate) use self::supervisor::Executors;
#[cfg(feature = "test-kit")]
pub(crate) use self::supervisor::manual::ManualExecutors;
pub use self::supervisor::{ShutdownReport, Stats};
pub(crate) use self::worker::program;
