//! Tenants: their turns, their limits, and what operators see of them.

pub mod limits;
pub mod turns;

use fusee::NewJob;

use crate::support::Db;
use crate::support::script::*;

/// Jobs of one tenant. The hundreds of their numbers tell the tenants apart.
fn jobs_of(tenant: &str, numbers: std::ops::Range<u32>, steps: &[Step]) -> Vec<NewJob> {
    numbers.map(|n| asynchronous(n, steps).tenant(tenant)).collect()
}

/// The hundreds of the jobs' numbers, in the order of their starts.
fn tenants_in_order(db: &Db) -> Vec<u32> {
    db.journal.order().into_iter().map(|n| n / 100).collect()
}
