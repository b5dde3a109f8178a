//! The operations that engines and clients run as they work.

pub(super) mod acquire;
pub(super) mod announcements;
pub(super) mod enqueue;
#[cfg(feature = "api")]
pub(super) mod external;
mod fence;
pub(super) mod history;
pub(super) mod inbox;
mod once;
pub(super) mod owned;
pub(super) mod poll;
pub(super) mod resolver;
pub(super) mod results;
pub(super) mod sessions;
pub(super) mod timers;
pub(super) mod transaction;
mod turns;
pub(super) mod workflows;
