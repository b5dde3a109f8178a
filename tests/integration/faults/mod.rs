//! The ways in which job executors fail, each with its right result. `docs/guarantees.md` lists them.

mod api;
mod cancelling;
mod connections;
mod data;
mod dead_letters;
mod executor;
mod failover;
mod history;
mod inbox;
mod instances;
mod joins;
mod listing;
mod outages;
mod replacing;
mod servers;
mod side_tables;
mod transactions;
mod writes;

pub const TESTS: [&[crate::Test]; 18] = [
    connections::TESTS,
    failover::TESTS,
    servers::TESTS,
    inbox::TESTS,
    instances::TESTS,
    outages::TESTS,
    transactions::TESTS,
    data::TESTS,
    api::TESTS,
    executor::TESTS,
    cancelling::TESTS,
    dead_letters::TESTS,
    history::TESTS,
    joins::TESTS,
    listing::TESTS,
    replacing::TESTS,
    side_tables::TESTS,
    writes::TESTS,
];
