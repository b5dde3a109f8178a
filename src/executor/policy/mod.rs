//! What to claim, when, and how much. These decisions need no database, so tests drive them directly.

pub(super) mod allocator;
pub(super) mod budget;
pub(super) mod capacity;
mod claim_size;
pub(super) mod lanes;
pub(super) mod liveness;
pub(super) mod poll_schedule;
pub(super) mod ranking;
mod rests;
pub(super) mod suspects;

pub(super) use self::budget::{Budget, Charge};
pub(super) use self::capacity::{Capacity, PoolKind, Reservation, SourceId};
pub(crate) use self::claim_size::ClaimSize;
pub(super) use self::lanes::{Lanes, Target};
pub(super) use self::liveness::{INTERVALS_PER_LOCK, Liveness, longest_pause};
pub(super) use self::poll_schedule::PollSchedule;
pub(super) use self::ranking::Ranking;
pub(super) use self::suspects::{Isolation, OUTCOME_UNKNOWN, Quarantine, StartRule};
