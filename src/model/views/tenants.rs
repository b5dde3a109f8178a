//! Tenants, as users are shown them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::job::{QueueName, TenantName, TenantSettings};
use crate::model::Counts;

/// A tenant with its unfinished jobs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TenantInfo {
    /// Its name.
    pub name: TenantName,
    /// Its jobs, in all queues.
    #[serde(flatten)]
    pub jobs: Counts,
    /// How many of its jobs count against a limit on sessions, in each queue where any do.
    pub in_flight: BTreeMap<QueueName, u64>,
    /// What operators have set for it.
    #[serde(flatten)]
    pub settings: TenantSettings,
}
