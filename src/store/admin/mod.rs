//! The operations that people run: looking at jobs, acting on them, and setting up the tables.

pub(super) mod activity;
pub(super) mod counts;
pub(super) mod explain;
pub(super) mod inspect;
pub(super) mod manage;
pub(super) mod ports;
pub(super) mod schema;
pub(super) mod subscriptions;
mod tenants;
mod workflows;
