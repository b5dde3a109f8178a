//! The ways in which job executors fail, each with its right result. `docs/guarantees.md` lists them.

mod api;
mod cancelling;
mod connections;
mod data;
mod dead_letters;
mod executor;
mod failover;
mod galera;
mod history;
mod inbox;
mod instances;
mod joins;
mod listing;
mod outages;
mod repeats;
mod replacing;
mod servers;
mod side_tables;
mod transactions;
mod writes;

pub const TESTS: [&[crate::Test]; 20] = [
    connections::TESTS,
    failover::TESTS,
    galera::TESTS,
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
    repeats::TESTS,
    replacing::TESTS,
    side_tables::TESTS,
    writes::TESTS,
];
