//! One call's share of `maxConnections`.
//!
//! A call that is given up still has its session on the server. So its checkout lasts until the call has really ended or
//! the server has ended that session. Otherwise each timeout would add a connection.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::store::conn::backend::SessionMark;
use crate::store::pool::limiter::Permit;
use crate::store::pool::sources::PooledSlot;

pub(crate) struct Checkout {
    /// The call's slot in the engine's own pool. It must be returned before the permits are, or the next holder of a
    /// permit would find the pool empty.
    pub(super) slot: Mutex<Option<PooledSlot>>,
    permits: Mutex<Vec<Permit>>,
    /// How the server knows the call's session, once the call has a connection.
    pub(super) mark: Mutex<Option<SessionMark>>,
    /// The endpoint's count of failovers when the call's connection was made.
    pub(super) failovers: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Checkout {
    pub(super) fn new(permits: Vec<Permit>, failovers: u64) -> Self {
        Self {
            slot: None.into(),
            permits: permits.into(),
            mark: None.into(),
            failovers: failovers.into(),
            is_abandoned: false.into(),
        }
    }

    /// The session is about to be ended, so its connection must not go back to a pool.
    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(SeqCst)
    }

    /// Lets another call have the share.
    pub(super) fn release(&self) {
        if let Some(mut slot) = self.slot.lock().take().filter(|_| self.is_abandoned()) {
            slot.take();
        }
        self.permits.lock().clear();
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.release();
    }
}
