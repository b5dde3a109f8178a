//! The ways in which job executors fail, each with its right result. `docs/guarantees.md` lists them.

mod connections;
mod data;
mod inbox;
mod instances;
mod outages;
mod servers;
mod transactions;

pub const TESTS: [&[crate::Test]; 7] = [
    connections::TESTS,
    servers::TESTS,
    inbox::TESTS,
    instances::TESTS,
    outages::TESTS,
    transactions::TESTS,
    data::TESTS,
];
