//! The child processes that run the jobs: `instance` is the child's side, and `fleet` is the parent's.

pub mod fleet;
pub mod instance;
