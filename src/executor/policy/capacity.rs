//! How many jobs an instance may take now.
//!
//! It takes what its workers can start at once, plus what they will get through in a moment. Quick jobs therefore
//! fill the queue, and slow ones stay in the table for whichever instance is free first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::ExecutorConfig;
use crate::executor::signal::SourceSignal;

/// How long a job should expect to wait in the queue, at most.
const LOOK_AHEAD: Duration = Duration::from_millis(100);
/// The same once tenants take turns. The queue is first in, first out, so a quiet tenant's job waits this long behind
/// another's backlog.
const LOOK_AHEAD_WITH_TENANTS: Duration = Duration::from_millis(15);
/// Longer runs count as this long. Counting them in full would only delay learning that jobs are quick again.
const SLOW: Duration = Duration::from_secs(10);
/// Acquisition pauses when more outcomes than this, or than the queue holds, wait to be saved.
const UNSAVED_OUTCOMES: usize = 1000;

/// The index of one of an executor's sources of jobs. It has one or two.
pub(crate) type SourceId = usize;

/// Which of the two pools runs a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PoolKind {
    Threads,
    Tasks,
}

impl PoolKind {
    pub const ALL: [Self; 2] = [Self::Threads, Self::Tasks];
}

pub(crate) struct Capacity {
    queue_size: usize,
    /// Jobs in the queue, and room that a claim under way has reserved.
    queued: AtomicUsize,
    unsaved: AtomicUsize,
    loads: [Load; 2],
    has_tenants: AtomicBool,
    last_served: Mutex<SourceId>,
    signals: Vec<Arc<SourceSignal>>,
}

#[derive(Default)]
struct Load {
    workers: usize,
    /// Reserved, queued or running.
    in_hand: AtomicUsize,
    /// How many more than `workers` may be in hand.
    backlog: AtomicUsize,
    mean_run_time: Mutex<Option<Duration>>,
    /// For each source, the batch size of an acquisition thread that waits for room here, or 0.
    demand: [AtomicUsize; 2],
}

/// Reservation for one claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reservation {
    pub pool: PoolKind,
    pub jobs: usize,
}

impl Capacity {
    pub fn new(config: &ExecutorConfig, signals: Vec<Arc<SourceSignal>>) -> Self {
        Self {
            queue_size: config.queue_size,
            queued: 0.into(),
            unsaved: 0.into(),
            loads: [config.max_threads, config.max_async_handlers]
                .map(|workers| Load { workers, ..Load::default() }),
            has_tenants: false.into(),
            last_served: Mutex::new(0),
            signals,
        }
    }

    /// Reserves room in the first of these pools that has any. If none has, the source is woken once one may. When
    /// both sources wait for the same pool they alternate, so that neither starves.
    pub fn reserve(&self, source_id: SourceId, pools: &[PoolKind], batch: usize) -> Option<Reservation> {
        let mut last_served = self.last_served.lock();
        // Demand is posted before room is looked at, so a worker that frees some meanwhile sees it.
        self.post_demand(source_id, pools, batch);
        let other = 1 - source_id;
        let room =
            pools.iter().map(|&pool| Reservation { pool, jobs: self.room(pool, batch) }).find(|room| {
                let other_waits_here = self.loads[room.pool as usize].demand[other].load(SeqCst) > 0;
                room.jobs > 0 && !(other_waits_here && *last_served == source_id)
            });
        if let Some(room) = room {
            self.post_demand(source_id, &[], 0);
            self.take(room);
            *last_served = source_id;
        }
        self.wake(other);
        room
    }

    /// Reserves whatever room there is, unless an acquisition thread waits for it.
    pub fn reserve_spare(&self, pool: PoolKind, most: usize) -> Option<Reservation> {
        let _one_at_a_time = self.last_served.lock();
        let is_wanted = self.loads[pool as usize].demand.iter().any(|demand| demand.load(SeqCst) > 0);
        let room = Reservation { pool, jobs: self.free(pool).min(most) };
        Some(room).filter(|room| room.jobs > 0 && !is_wanted).inspect(|&room| self.take(room))
    }

    /// Takes room, whether or not there is any.
    pub fn take(&self, room: Reservation) {
        self.queued.fetch_add(room.jobs, SeqCst);
        self.loads[room.pool as usize].in_hand.fetch_add(room.jobs, SeqCst);
    }

    /// Stops a source waiting for room. The other source would otherwise keep leaving room for it.
    pub fn withdraw(&self, source_id: SourceId) {
        self.reserve(source_id, &[], 0);
    }

    /// Gives back the part of a reservation that its claim did not fill.
    pub fn unreserve(&self, room: Reservation) {
        self.queued.fetch_sub(room.jobs, SeqCst);
        self.loads[room.pool as usize].in_hand.fetch_sub(room.jobs, SeqCst);
        self.wake_all();
    }

    pub fn left_queue(&self) {
        self.queued.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    /// Counts a batch that joins the queue. Its jobs count towards the queue's size, and together take one place.
    pub fn queue_batch(&self, pool: PoolKind, jobs: usize) {
        self.queued.fetch_add(jobs, SeqCst);
        self.loads[pool as usize].in_hand.fetch_add(1, SeqCst);
    }

    /// It wakes nobody, so a call of [`Capacity::ended`] or [`Capacity::observe`] must follow.
    pub fn free_place(&self, pool: PoolKind) {
        self.loads[pool as usize].in_hand.fetch_sub(1, SeqCst);
    }

    pub fn ended(&self) {
        self.unsaved.fetch_add(1, SeqCst);
        self.wake_all();
    }

    pub fn saved(&self) {
        self.unsaved.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    /// Learns from some jobs' run times how many may wait. One round of the workers weighs as much as all before.
    pub fn observe(&self, pool: PoolKind, jobs: usize, total_run_time: Duration) {
        let load = &self.loads[pool as usize];
        let mut mean = load.mean_run_time.lock();
        let weight = mean.map_or(0, |_| load.workers);
        let total = mean.unwrap_or_default().mul_f64(weight as f64) + total_run_time.min(SLOW * jobs as u32);
        let mean = mean.insert(total.div_f64((weight + jobs) as f64));
        let look_ahead = if self.has_tenants.load(SeqCst) { LOOK_AHEAD_WITH_TENANTS } else { LOOK_AHEAD };
        let backlog = load.workers as f64 * look_ahead.div_duration_f64(*mean);
        load.backlog.store((backlog as usize).min(self.queue_size), SeqCst);
        self.wake_all();
    }

    /// Keeps the queue short from now on.
    pub fn expect_tenants(&self) {
        self.has_tenants.store(true, SeqCst);
    }

    /// Takes the jobs to be slow again, until some finish.
    pub fn forget_run_times(&self, pool: PoolKind) {
        let load = &self.loads[pool as usize];
        *load.mean_run_time.lock() = None;
        load.backlog.store(0, SeqCst);
    }

    /// The room for a claim, or zero until half of the backlog is free. Claiming each place as it frees would cost a
    /// commit for every job.
    fn room(&self, pool: PoolKind, batch: usize) -> usize {
        let room = self.free(pool).min(batch);
        let is_worthwhile = room >= batch.min(self.loads[pool as usize].backlog.load(SeqCst) / 2);
        let is_saving_in_step = || self.unsaved.load(SeqCst) <= self.queue_size.max(UNSAVED_OUTCOMES);
        if is_worthwhile && is_saving_in_step() { room } else { 0 }
    }

    fn free(&self, pool: PoolKind) -> usize {
        let load = &self.loads[pool as usize];
        let in_queue = self.queue_size.saturating_sub(self.queued.load(SeqCst));
        (load.workers + load.backlog.load(SeqCst)).saturating_sub(load.in_hand.load(SeqCst)).min(in_queue)
    }

    fn post_demand(&self, source_id: SourceId, pools: &[PoolKind], batch: usize) {
        for pool in PoolKind::ALL {
            let demand = if pools.contains(&pool) { batch } else { 0 };
            self.loads[pool as usize].demand[source_id].store(demand, SeqCst);
        }
    }

    fn wake_all(&self) {
        (0..self.signals.len()).for_each(|source_id| self.wake(source_id));
    }

    fn wake(&self, source_id: SourceId) {
        let has_room = |pool: PoolKind| match self.loads[pool as usize].demand[source_id].load(SeqCst) {
            0 => false,
            batch => self.room(pool, batch) > 0,
        };
        if PoolKind::ALL.into_iter().any(has_room) {
            self.signals[source_id].notifier.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    const FIRST: SourceId = 0;
    const SECOND: SourceId = 1;
    const THREADS: &[PoolKind] = &[PoolKind::Threads];

    fn capacity(max_threads: usize, queue_size: usize) -> Capacity {
        let config =
            ExecutorConfig { max_threads, max_async_handlers: 5, queue_size, ..ExecutorConfig::default() };
        Capacity::new(&config, vec![Arc::default(), Arc::default()])
    }

    fn take(capacity: &Capacity, source_id: SourceId, batch: usize) -> usize {
        capacity.reserve(source_id, THREADS, batch).map_or(0, |room| room.jobs)
    }

    #[test]
    fn slow_jobs_are_taken_only_for_free_workers_and_quick_ones_fill_the_queue() {
        for (run_time_millis, expected) in [(60_000, 10), (100, 20), (1, 200)] {
            let capacity = capacity(10, 200);
            capacity.observe(PoolKind::Threads, 1, Duration::from_millis(run_time_millis));
            assert_eq!(take(&capacity, FIRST, 1000), expected);
            assert_eq!(take(&capacity, FIRST, 1000), 0);
        }
    }

    #[test]
    fn a_full_pool_does_not_hold_up_the_other() {
        let capacity = capacity(2, 200);
        assert_eq!(take(&capacity, FIRST, 9), 2);
        assert_eq!(
            capacity.reserve(FIRST, &PoolKind::ALL, 9),
            Some(Reservation { pool: PoolKind::Tasks, jobs: 5 })
        );
    }

    #[test]
    fn the_sources_alternate_when_both_wait() {
        let capacity = capacity(1, 200);
        assert_eq!(take(&capacity, FIRST, 2), 1);
        assert_eq!((take(&capacity, SECOND, 2), take(&capacity, FIRST, 2)), (0, 0));
        for (next, other) in [(SECOND, FIRST), (FIRST, SECOND)] {
            capacity.left_queue();
            capacity.free_place(PoolKind::Threads);
            capacity.ended();
            assert!(capacity.signals[next].notifier.wait_until(Instant::now()));
            assert_eq!((take(&capacity, other, 2), take(&capacity, next, 2)), (0, 1));
            assert_eq!(take(&capacity, next, 2), 0);
        }
    }
}
