//! The timer service: what it adds to the executor, which acquires and runs its firings as it does any job.

mod memory;
mod ownership;
mod replication;
pub(crate) mod task;

pub(crate) use self::memory::MemoryTimers;
pub use self::ownership::Ownership;
pub(crate) use self::replication::{AdoptionHook, Replication, SessionWatch};
