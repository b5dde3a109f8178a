//! Room for jobs that one of this instance's own writes makes ready, so that the same commit can lock them.
//!
//! That saves each a claim. It uses only room that no acquisition thread waits for, so it starves no stored job.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::RwLockReadGuard;

use super::capacity::Room;
use super::core::{ASYNC_SEAT, Core};
use super::handler::Crew;
use super::lease::Claimant;
use super::task::Delivery;
use crate::store::{Offer, Taken};
use crate::time::DbTime;

pub(super) struct Opening<'a> {
    core: &'a Arc<Core>,
    room: Room,
    claimant: Claimant,
    began: Instant,
    is_filled: bool,
    _in_progress: RwLockReadGuard<'a, ()>,
}

impl<'a> Opening<'a> {
    /// The caller holds an unsettled lease, so the executor cannot end meanwhile.
    pub fn reserve(core: &'a Arc<Core>, crew: Crew, most: usize) -> Option<Self> {
        let _in_progress = core.openings.try_read().filter(|_| !core.stopping.is_open())?;
        let room = core.capacity.reserve_spare(crew, most)?;
        let claimant = core.leases.claimant();
        Some(Self { core, room, claimant, began: Instant::now(), is_filled: false, _in_progress })
    }

    pub fn offer(&self) -> Offer {
        let (core, feed) = (self.core, &self.core.feeds[ASYNC_SEAT]);
        let handlers = core.handlers.iter().filter(|handler| handler.crew() == self.room.crew);
        Offer {
            most: self.room.jobs,
            lock_time: feed.config.lock_time,
            inline_bytes: core.budget.inline_limit(self.room.jobs),
            job_types: handlers
                .map(|handler| handler.job_type.clone())
                .filter(|it| feed.job_types.contains(it))
                .collect(),
            queues: feed.queues.clone(),
        }
    }

    pub fn fill(mut self, Taken { lanes, jobs }: Taken) {
        self.is_filled = true;
        self.room.jobs -= jobs.len();
        let Self { core, room: Room { crew, .. }, began, .. } = self;
        let lanes: Vec<_> =
            lanes.into_iter().map(|lane| (core.handler_of(&lane).expect("offered"), lane)).collect();
        let clocks = (DbTime::default(), began);
        Delivery { seat: ASYNC_SEAT, crew, asked_at: began, clocks, lanes }.dispatch(
            core,
            &self.claimant,
            jobs,
        );
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.core.capacity.unreserve(self.room);
        // The write failed, in a way that may still have committed.
        if !self.is_filled {
            self.core.unconfirmed[ASYNC_SEAT].store(true, SeqCst);
            self.core.feeds[ASYNC_SEAT].doorbell.new_jobs();
        }
    }
}
