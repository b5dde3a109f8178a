//! Jobs as plain data: what is enqueued, how it is retried and what a handler reports.

mod cause;
mod failure;
mod finite;
mod identity;
mod links;
mod names;
mod new_job;
mod new_timer;
mod outcome;
pub(crate) mod payload;
mod port;
mod queue_filter;
mod retry;
mod series;
mod signal;
mod subscription;
mod tenant;
mod throttle;

pub use failure::Failure;
pub(crate) use identity::Identity;
pub(crate) use links::Links;
pub(crate) use names::checked_name;
pub use names::{
    InstanceId, JobId, JobKey, JobType, PortName, QueueName, SessionName, SubscriptionName, TaskName,
    TenantName, TopicName,
};
pub(crate) use new_job::{Due, ValidJob, read_metadata};
pub use new_job::{IntoJob, Metadata, NewJob};
pub use new_timer::{NewTimer, ScheduledTask};
pub(crate) use outcome::ErrorKind;
pub use outcome::{JobError, JobResult};
pub use port::{ListenerPort, PortLimits, Rate};
pub(crate) use queue_filter::QueueFilter;
pub use retry::RetryPolicy;
pub use series::{Firing, LastRun, Missed};
pub(crate) use series::{FiringPlan, Placement, Series, TaskState};
pub(crate) use signal::{Address, ValidSignal};
pub use signal::{Recipient, Signal};
pub use subscription::{Subscription, SubscriptionInfo};
pub(crate) use tenant::TenantThrottle;
pub use tenant::{TenantLimits, TenantSettings};
pub(crate) use throttle::{Tally, Throttle};

/// A type whose values are the payloads of one job type. They are stored as JSON, so a value that holds NaN or
/// infinity is refused.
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

/// A payload of the type `J`, by value or by reference.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a job", note = "implement `fusee::Job` for it")]
pub trait AsJob<J> {
    /// The payload.
    fn as_job(&self) -> &J;
}

impl<J: Job> AsJob<J> for J {
    fn as_job(&self) -> &J {
        self
    }
}

impl<J: Job> AsJob<J> for &J {
    fn as_job(&self) -> &J {
        self
    }
}
