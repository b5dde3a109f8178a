//! The public types that show users what is stored.

mod activity;
mod filter;
mod instances;
mod jobs;
mod ports;
mod reason;
mod status;
mod steps;
mod tenants;

pub use self::activity::Period;
pub use self::filter::{Bookmark, JobFilter};
pub use self::instances::{InstanceInfo, Load, WorkerInfo};
pub use self::jobs::{JobDetail, JobInfo};
pub use self::ports::{PortInfo, PortState};
pub use self::reason::{DeadLetterGroup, Reason};
pub use self::status::{Count, Counts, InboxGroup, Status};
pub use self::steps::{StepInfo, StepState};
pub use self::tenants::TenantInfo;
