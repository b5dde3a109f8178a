//! What must hold between tables: a job's transitions, and the keys, joins, ports and histories that go with them.

pub(super) mod apply;
pub(super) mod arrival;
pub(super) mod exclusive;
pub(super) mod joins;
pub(super) mod ports;
pub(super) mod promotion;
pub(super) mod tenants;
pub(super) mod trails;
pub(super) mod unique;
pub(super) mod workflows;
