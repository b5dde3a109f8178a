//! Reads and writes of single tables, which decide nothing.

pub(super) mod changes;
pub(super) mod insert;
pub(super) mod instances;
pub(super) mod jobs;
pub(super) mod keys;
pub(super) mod lanes;
pub(super) mod locks;
pub(super) mod messages;
pub(super) mod read;
pub(super) mod rechecks;
pub(super) mod results;
pub(super) mod search;
pub(super) mod steps;
pub(super) mod tenants;
pub(super) mod workers;
