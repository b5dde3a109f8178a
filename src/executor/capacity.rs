//! How many jobs an instance may take now.
//!
//! It takes what its workers can start at once, plus what they will get through in a moment. Quick jobs therefore
//! fill the queue, and slow ones stay in the table for whichever instance is free first.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::Doorbell;
use super::handler::Crew;
use crate::config::ExecutorConfig;

/// How long a job should expect to wait in the queue, at most.
const LOOK_AHEAD: Duration = Duration::from_millis(100);
/// Any run this long means "slow". Counting more of it would only delay learning that jobs are quick again.
const SLOW: Duration = Duration::from_secs(10);
/// Acquisition pauses when more outcomes than this, or than the queue holds, wait to be saved.
const UNSAVED_OUTCOMES: usize = 1000;

/// Which of an executor's one or two feeds.
pub(super) type Seat = usize;

pub(super) struct Capacity {
    queue_size: usize,
    /// Jobs in the queue, and room that a claim under way has reserved.
    queued: AtomicUsize,
    unsaved: AtomicUsize,
    loads: [Load; 2],
    last_served: Mutex<Seat>,
    doorbells: Vec<Arc<Doorbell>>,
}

#[derive(Default)]
struct Load {
    workers: usize,
    /// Reserved, queued or running.
    in_hand: AtomicUsize,
    /// How many more than `workers` may be in hand.
    backlog: AtomicUsize,
    mean_run_time: Mutex<Option<Duration>>,
    /// For each seat, the batch size of an acquisition thread that waits for room here, or 0.
    demand: [AtomicUsize; 2],
}

/// Room for one claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Room {
    pub crew: Crew,
    pub jobs: usize,
}

impl Capacity {
    pub fn new(config: &ExecutorConfig, doorbells: Vec<Arc<Doorbell>>) -> Self {
        Self {
            queue_size: config.queue_size,
            queued: 0.into(),
            unsaved: 0.into(),
            loads: [config.max_threads, config.max_async_handlers]
                .map(|workers| Load { workers, ..Load::default() }),
            last_served: Mutex::new(0),
            doorbells,
        }
    }

    /// Reserves room in the first of these crews that has any. Otherwise the seat's bell rings when one may have.
    pub fn reserve(&self, seat: Seat, crews: &[Crew], batch: usize) -> Option<Room> {
        let mut last_served = self.last_served.lock();
        // Demand is posted before room is looked at, so a worker that frees some meanwhile sees it.
        self.post_demand(seat, crews, batch);
        let rival = 1 - seat;
        let room = crews.iter().map(|&crew| Room { crew, jobs: self.room(crew, batch) }).find(|room| {
            let rival_waits_here = self.loads[room.crew as usize].demand[rival].load(SeqCst) > 0;
            room.jobs > 0 && !(rival_waits_here && *last_served == seat)
        });
        if let Some(room) = room {
            self.post_demand(seat, &[], 0);
            self.take(room);
            *last_served = seat;
        }
        self.wake(rival);
        room
    }

    /// Reserves whatever room there is, unless an acquisition thread waits for it.
    pub fn reserve_spare(&self, crew: Crew, most: usize) -> Option<Room> {
        let _one_at_a_time = self.last_served.lock();
        let is_wanted = self.loads[crew as usize].demand.iter().any(|demand| demand.load(SeqCst) > 0);
        let room = Room { crew, jobs: self.free(crew).min(most) };
        Some(room).filter(|room| room.jobs > 0 && !is_wanted).inspect(|&room| self.take(room))
    }

    fn take(&self, room: Room) {
        self.queued.fetch_add(room.jobs, SeqCst);
        self.loads[room.crew as usize].in_hand.fetch_add(room.jobs, SeqCst);
    }

    /// Stops waiting for room, and lets the other seat have this one's turn.
    pub fn withdraw(&self, seat: Seat) {
        self.reserve(seat, &[], 0);
    }

    /// Gives back the part of a reservation that its claim did not fill.
    pub fn unreserve(&self, room: Room) {
        self.queued.fetch_sub(room.jobs, SeqCst);
        self.loads[room.crew as usize].in_hand.fetch_sub(room.jobs, SeqCst);
        self.wake_all();
    }

    pub fn left_queue(&self) {
        self.queued.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    pub fn ended(&self, crew: Crew) {
        self.unsaved.fetch_add(1, SeqCst);
        self.loads[crew as usize].in_hand.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    pub fn saved(&self) {
        self.unsaved.fetch_sub(1, SeqCst);
        self.wake_all();
    }

    /// Learns from some jobs' run times how many may wait. One round of the workers weighs as much as all before.
    pub fn observe(&self, crew: Crew, jobs: usize, total_run_time: Duration) {
        let load = &self.loads[crew as usize];
        let mut mean = load.mean_run_time.lock();
        let weight = mean.map_or(0, |_| load.workers);
        let total = mean.unwrap_or_default().mul_f64(weight as f64) + total_run_time.min(SLOW * jobs as u32);
        let mean = mean.insert(total.div_f64((weight + jobs) as f64));
        let backlog = load.workers as f64 * LOOK_AHEAD.div_duration_f64(*mean);
        load.backlog.store((backlog as usize).min(self.queue_size), SeqCst);
        self.wake_all();
    }

    /// Takes the jobs to be slow again, until some finish.
    pub fn forget_run_times(&self, crew: Crew) {
        let load = &self.loads[crew as usize];
        *load.mean_run_time.lock() = None;
        load.backlog.store(0, SeqCst);
    }

    /// Zero until there is enough for a worthwhile claim, which is half of what may wait.
    fn room(&self, crew: Crew, batch: usize) -> usize {
        let room = self.free(crew).min(batch);
        let is_worthwhile = room >= batch.min(self.loads[crew as usize].backlog.load(SeqCst) / 2);
        let is_saving_in_step = || self.unsaved.load(SeqCst) <= self.queue_size.max(UNSAVED_OUTCOMES);
        if is_worthwhile && is_saving_in_step() { room } else { 0 }
    }

    fn free(&self, crew: Crew) -> usize {
        let load = &self.loads[crew as usize];
        let in_queue = self.queue_size.saturating_sub(self.queued.load(SeqCst));
        (load.workers + load.backlog.load(SeqCst)).saturating_sub(load.in_hand.load(SeqCst)).min(in_queue)
    }

    fn post_demand(&self, seat: Seat, crews: &[Crew], batch: usize) {
        for crew in Crew::ALL {
            let demand = if crews.contains(&crew) { batch } else { 0 };
            self.loads[crew as usize].demand[seat].store(demand, SeqCst);
        }
    }

    fn wake_all(&self) {
        (0..self.doorbells.len()).for_each(|seat| self.wake(seat));
    }

    fn wake(&self, seat: Seat) {
        let has_room = |crew: Crew| match self.loads[crew as usize].demand[seat].load(SeqCst) {
            0 => false,
            batch => self.room(crew, batch) > 0,
        };
        if Crew::ALL.into_iter().any(has_room) {
            self.doorbells[seat].bell.ring();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    const FIRST: Seat = 0;
    const SECOND: Seat = 1;
    const THREADS: &[Crew] = &[Crew::Threads];

    fn capacity(max_threads: usize, queue_size: usize) -> Capacity {
        let config =
            ExecutorConfig { max_threads, max_async_handlers: 5, queue_size, ..ExecutorConfig::default() };
        Capacity::new(&config, vec![Arc::default(), Arc::default()])
    }

    fn take(capacity: &Capacity, seat: Seat, batch: usize) -> usize {
        capacity.reserve(seat, THREADS, batch).map_or(0, |room| room.jobs)
    }

    #[test]
    fn slow_jobs_are_taken_only_for_free_workers_and_quick_ones_fill_the_queue() {
        for (run_time_millis, expected) in [(60_000, 10), (100, 20), (1, 200)] {
            let capacity = capacity(10, 200);
            capacity.observe(Crew::Threads, 1, Duration::from_millis(run_time_millis));
            assert_eq!(take(&capacity, FIRST, 1000), expected);
            assert_eq!(take(&capacity, FIRST, 1000), 0);
        }
    }

    #[test]
    fn a_full_crew_does_not_hold_up_the_other() {
        let capacity = capacity(2, 200);
        assert_eq!(take(&capacity, FIRST, 9), 2);
        assert_eq!(capacity.reserve(FIRST, &Crew::ALL, 9), Some(Room { crew: Crew::Tasks, jobs: 5 }));
    }

    #[test]
    fn the_seats_take_turns_when_both_wait() {
        let capacity = capacity(1, 200);
        assert_eq!(take(&capacity, FIRST, 2), 1);
        assert_eq!((take(&capacity, SECOND, 2), take(&capacity, FIRST, 2)), (0, 0));
        for (next, other) in [(SECOND, FIRST), (FIRST, SECOND)] {
            capacity.left_queue();
            capacity.ended(Crew::Threads);
            assert!(capacity.doorbells[next].bell.wait_until(Instant::now()));
            assert_eq!((take(&capacity, other, 2), take(&capacity, next, 2)), (0, 1));
            assert_eq!(take(&capacity, next, 2), 0);
        }
    }
}
