//! Jobs as plain data: what is enqueued, how it is retried and what a handler reports.

mod duration;
mod failure;
mod names;
mod new_job;
mod outcome;
pub(crate) mod payload;
mod retry;

pub use duration::parse_duration;
pub(crate) use duration::{LONGEST_DELAY, format_duration};
pub use failure::Failure;
pub(crate) use names::checked_name;
pub use names::{InstanceId, JobId, JobType, QueueName};
pub use new_job::NewJob;
pub(crate) use new_job::{Due, ValidJob};
pub(crate) use outcome::Setback;
pub use outcome::{JobError, JobResult};
pub use retry::RetryPolicy;

/// A type whose values are the payloads of one job type. They are stored as JSON.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct SendReceipt {
///     order: u64,
/// }
///
/// impl fusee::Job for SendReceipt {
///     const TYPE: &str = "send-receipt";
/// }
/// ```
pub trait Job: serde::Serialize + serde::de::DeserializeOwned + Send + 'static {
    /// The name stored with each job. Keep it when you rename the Rust type.
    const TYPE: &'static str;
}
