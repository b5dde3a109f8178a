//! The job state machine, and the plain data that the store and the executor exchange. Nothing here does any I/O.
//!
//! [`transition`] alone decides what becomes of a stored job. docs/architecture.md has its diagram and invariants.

mod action;
#[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only PostgreSQL uses all of a request"))]
mod claim;
mod outcome;
mod rotation;
mod state;
mod transition;
mod views;
mod workflow;

pub use self::action::Action;
pub(crate) use self::claim::*;
pub(crate) use self::outcome::*;
pub(crate) use self::rotation::*;
pub use self::state::JobState;
pub(crate) use self::state::*;
pub(crate) use self::transition::*;
pub use self::views::*;
pub use self::workflow::StepKind;
pub(crate) use self::workflow::*;
