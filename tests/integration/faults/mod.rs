//! The ways in which job executors fail, each with its right result. `docs/guarantees.md` lists them.

mod data;
mod instances;
mod outages;
mod transactions;

pub const TESTS: [&[crate::Test]; 4] = [instances::TESTS, outages::TESTS, transactions::TESTS, data::TESTS];
