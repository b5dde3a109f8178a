//! The jobs that the workloads enqueue, with their handlers and queues.

pub mod bank;
pub mod flows;
pub mod http_worker;
pub mod shape;
pub mod transfers;
