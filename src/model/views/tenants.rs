//! Tenants, as users are shown them.

use serde::Serialize;

use crate::job::{TenantName, TenantSettings};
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
    /// What operators have set for it.
    #[serde(flatten)]
    pub settings: TenantSettings,
}
