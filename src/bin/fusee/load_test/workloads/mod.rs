//! The workloads. Each stores jobs, starts the instances that it needs and fills in the report.

mod background;
pub mod chaos;
pub mod fairness;
pub mod flows;
pub mod http;
pub mod pages;
#[cfg(feature = "sqlx")]
mod sqlx;
pub mod steady;
pub mod timed;
