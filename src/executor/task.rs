//! A claimed job on its way through the queue.

use std::sync::Arc;

use super::budget::Charge;
use super::lease::Lease;
use super::suspects::Standing;

pub(super) struct Task {
    pub lease: Arc<Lease>,
    /// An index into the executor's handlers.
    pub handler: usize,
    pub standing: Standing,
    /// `None` while it is still in the database, and again once the handler has it.
    pub payload: Option<String>,
    pub charge: Charge,
}

impl Task {
    pub fn new(lease: Arc<Lease>, handler: usize, standing: Standing, payload: Option<String>) -> Self {
        let charge = Charge::Inline(payload.as_ref().map_or(0, String::len));
        Self { lease, handler, standing, payload, charge }
    }
}
