//! Keeps this instance's locks and its entry in the registry alive, until its last job is settled.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::executor::policy::INTERVALS_PER_LOCK;
use crate::executor::services::{Next, Service};
use crate::executor::state::{ExecutorState, Lease, LeaseGuard};
use crate::model::{Write, WriteResult};

/// The first executor on a set of tables is the leader: it writes the heartbeats for all of them.
pub(crate) struct Renewal {
    pub state: Arc<ExecutorState>,
    /// Set for a follower. It keeps the leader from draining, which would deregister an instance that still holds locks.
    pub leader: Option<LeaseGuard>,
}

impl Renewal {
    fn tick(&self) -> Duration {
        (self.state.liveness.interval / 2).min(self.state.config.instance_timeout / 3)
    }
}

impl Service for Renewal {
    fn first(&self) -> Next {
        Next::After(self.tick())
    }

    fn step(&mut self) -> Next {
        let (state, began) = (&self.state, Instant::now());
        let round = || {
            let has_missed = renew(state)?;
            if self.leader.is_none() { beat(state) } else { Ok(()) }.map(|()| has_missed)
        };
        match state.renewal.attempt(round) {
            // A busy workflow's row is held for much of the time, by its own checkpoints. A few tries would not do.
            Ok(true) => Next::After(self.tick() / 10),
            Ok(false) => Next::After(self.tick().saturating_sub(began.elapsed())),
            Err(_) => Next::After(state.renewal.pause()),
        }
    }

    fn finish(&mut self) {
        if self.leader.is_none() {
            // An entry that stays behind expires by itself.
            let _ = self.state.store.deregister();
        }
    }
}

pub(crate) fn beat(state: &ExecutorState) -> Result<()> {
    state.heartbeat().map(|()| state.liveness.beat(Instant::now()))
}

/// Says whether it has missed a row that another transaction held.
fn renew(state: &ExecutorState) -> Result<bool> {
    let began = Instant::now();
    let lock_time = |lease: &Lease| state.sources[lease.source_id].config.lock_time;
    let is_due = |lease: &Arc<Lease>| {
        let life = lock_time(lease);
        !lease.flags.lost.load(SeqCst)
            && lease.valid_until.has_passed(began + life - life / INTERVALS_PER_LOCK)
    };
    let leases: Vec<_> = state.leases.unsettled().into_iter().filter(is_due).collect();
    if leases.is_empty() {
        return Ok(false);
    }
    let write_results = state
        .store
        .renew(leases.iter().map(|lease| (lease.token, Write::Renew(lock_time(lease)))).collect())?;
    for (lease, write_result) in leases.iter().zip(&write_results) {
        match write_result {
            WriteResult::Written | WriteResult::WrittenAndCancelled => {
                lease.valid_until.set(Some(began + lock_time(lease)))
            }
            WriteResult::Lost => lease.flags.lost.store(true, SeqCst),
            WriteResult::Busy | WriteResult::Refused(_) => {}
        }
    }
    if write_results.contains(&WriteResult::Lost) {
        state.stop_signal.raise();
    }
    Ok(write_results.contains(&WriteResult::Busy))
}
