//! The thread that deletes history once it is older than `fusee.history.keep`, and other rows that nobody needs.

use std::time::Duration;

use super::core::Core;
use super::health::Activity;

pub(super) fn run(core: &Core) {
    let activity = Activity::new("pruning history", &core.config);
    let prune = || core.store.sweep_slots().and_then(|()| core.store.prune());
    while !core.stopping.wait(activity.attempt(prune).unwrap_or(Duration::from_secs(60))) {}
}
