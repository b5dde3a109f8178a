//! The thread that deletes history once it is older than `fusee.history.keep`.

use std::time::Duration;

use super::core::Core;
use super::health::Activity;

const LONGEST_GAP: Duration = Duration::from_secs(60);

pub(super) fn run(core: &Core) {
    let (keep, activity) = (core.config.history, Activity::new("pruning history", &core.config));
    let pause = || match activity.attempt(|| core.store.prune_history(keep)) {
        Ok(true) => Duration::ZERO,
        _ => keep.min(LONGEST_GAP),
    };
    while !core.stopping.wait(pause()) {}
}
