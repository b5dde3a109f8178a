//! Checks that every job ran once and in the right order, and reports the result.

pub mod invariants;
pub mod ledger;
pub mod rates;
pub mod report;
pub mod serial;
pub mod transfers;
