//! The spans that jobs and steps run in, and the trace context that links them to their enqueuers.
//!
//! Without the feature `tracing`, these types have no size and do nothing.

#[cfg_attr(feature = "tracing", path = "on.rs")]
#[cfg_attr(not(feature = "tracing"), path = "off.rs")]
mod spans;

pub(crate) use self::spans::{JobSpan, Span};
use crate::job::{JobId, JobType, QueueName, TenantName};

/// What a job's span says about it.
#[cfg_attr(not(feature = "tracing"), expect(dead_code))]
pub(crate) struct JobFields<'a> {
    pub id: JobId,
    pub job_type: &'a JobType,
    pub queue: &'a QueueName,
    pub tenant: Option<&'a TenantName>,
    pub attempt: u32,
    /// As JSON. It holds the enqueuer's trace context.
    pub metadata: Option<&'a str>,
}
