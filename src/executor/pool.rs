//! The bounded queue, and the elastic set of workers that drains it. A worker is a thread or a tokio task.
//!
//! Workers never block on the channel: each send would then wake one, which costs more than a short job. Instead one
//! worker at a time is summoned, and one that takes a job and sees more waiting summons the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, MutexGuard};

use super::sync::Bell;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub core: usize,
    pub max: usize,
    pub keep_alive: Duration,
}

pub(super) struct Pool<T> {
    sizes: Sizes,
    sender: Sender<T>,
    queue: Receiver<T>,
    roster: Mutex<Roster>,
    /// [`Roster::can_summon`], for a look without the lock.
    can_summon: AtomicBool,
}

#[derive(Default)]
struct Roster {
    workers: usize,
    /// The last to arrive is summoned first, so that the others get to idle for their whole keep-alive.
    idle: Vec<Arc<Bell>>,
    /// A worker is on its way to the queue, and will summon another if there is work for two.
    summoning: bool,
    closed: bool,
}

impl Roster {
    fn can_summon(&self, sizes: Sizes) -> bool {
        !self.summoning && !self.closed && (!self.idle.is_empty() || self.workers < sizes.max)
    }
}

/// A place in the pool. Dropping it, on any path, gives the place up.
pub(super) struct Worker<T> {
    pool: Arc<Pool<T>>,
    bell: Arc<Bell>,
    state: WorkerState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerState {
    Idle,
    Summoned,
    Working,
    Retired,
}

/// Gives a new worker its thread or task.
pub(super) type Hire<'a, T> = &'a (dyn Fn(Worker<T>) + Sync);

impl<T> Pool<T> {
    pub fn new(sizes: Sizes, queue_size: usize) -> Arc<Self> {
        let (sender, queue) = crossbeam_channel::bounded(queue_size);
        Arc::new(Self { sizes, sender, queue, roster: Mutex::default(), can_summon: AtomicBool::new(true) })
    }

    /// The core workers, which count as idle from now on.
    pub fn core_workers(self: &Arc<Self>) -> Vec<Worker<T>> {
        let mut roster = self.roster.lock();
        let workers: Vec<_> =
            (0..self.sizes.core).map(|_| self.enrol(&mut roster, WorkerState::Idle)).collect();
        roster.idle.extend(workers.iter().map(|worker| worker.bell.clone()));
        workers
    }

    /// The caller has made sure of room in the queue.
    pub fn push(self: &Arc<Self>, jobs: impl IntoIterator<Item = T>, hire: Hire<'_, T>) {
        for job in jobs {
            assert!(self.sender.try_send(job).is_ok(), "room was reserved");
        }
        self.summon(hire);
    }

    /// Sends for a worker if jobs wait and none is on its way.
    pub fn summon(self: &Arc<Self>, hire: Hire<'_, T>) {
        let mut roster = self.roster.lock();
        if self.queue.is_empty() || !roster.can_summon(self.sizes) {
            return;
        }
        roster.summoning = true;
        if let Some(bell) = roster.idle.pop() {
            self.publish(roster);
            bell.ring();
        } else {
            let worker = self.enrol(&mut roster, WorkerState::Summoned);
            self.publish(roster);
            hire(worker);
        }
    }

    pub fn take_queued(&self) -> Vec<T> {
        self.queue.try_iter().collect()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn workers(&self) -> usize {
        self.roster.lock().workers
    }

    /// Each worker ends when it next finds the queue empty.
    pub fn close(&self) {
        let mut roster = self.roster.lock();
        roster.closed = true;
        roster.idle.drain(..).for_each(|bell| bell.ring());
        self.publish(roster);
    }

    fn enrol(self: &Arc<Self>, roster: &mut Roster, state: WorkerState) -> Worker<T> {
        roster.workers += 1;
        Worker { pool: self.clone(), bell: Arc::default(), state }
    }

    fn publish(&self, roster: MutexGuard<'_, Roster>) {
        self.can_summon.store(roster.can_summon(self.sizes), SeqCst);
    }
}

impl<T> Worker<T> {
    /// The next job, or `None` when this worker should end. With no core and no keep-alive it never blocks.
    pub fn next(&mut self, hire: Hire<'_, T>) -> Option<T> {
        loop {
            match self.state {
                WorkerState::Idle => self.rest(),
                WorkerState::Summoned => {
                    let mut roster = self.pool.roster.lock();
                    roster.summoning = false;
                    self.pool.publish(roster);
                    self.state = WorkerState::Working;
                }
                WorkerState::Working => match self.pool.queue.try_recv() {
                    Ok(job) => {
                        if self.pool.can_summon.load(SeqCst) && !self.pool.queue.is_empty() {
                            self.pool.summon(hire);
                        }
                        return Some(job);
                    }
                    Err(_) => self.stand_down(),
                },
                WorkerState::Retired => return None,
            }
        }
    }

    /// A push summons under the same lock, so either it finds this worker gone or this worker finds its job.
    fn stand_down(&mut self) {
        let Sizes { core, keep_alive, .. } = self.pool.sizes;
        let mut roster = self.pool.roster.lock();
        if !self.pool.queue.is_empty() {
            return;
        }
        if roster.closed || roster.workers > core && keep_alive.is_zero() {
            roster.workers -= 1;
            self.state = WorkerState::Retired;
        } else {
            roster.idle.push(self.bell.clone());
            self.state = WorkerState::Idle;
        }
        self.pool.publish(roster);
    }

    fn rest(&mut self) {
        self.state = WorkerState::Summoned;
        if self.bell.wait_until(Instant::now() + self.pool.sizes.keep_alive) {
            return;
        }
        let mut roster = self.pool.roster.lock();
        match roster.idle.iter().position(|bell| Arc::ptr_eq(bell, &self.bell)) {
            Some(place) if roster.workers > self.pool.sizes.core => {
                roster.idle.remove(place);
                roster.workers -= 1;
                self.state = WorkerState::Retired;
                self.pool.publish(roster);
            }
            // A core worker, or one that was summoned at the last moment.
            _ => {
                drop(roster);
                self.bell.wait();
            }
        }
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if self.state == WorkerState::Retired {
            return;
        }
        let mut roster = self.pool.roster.lock();
        let idle_before = roster.idle.len();
        roster.idle.retain(|bell| !Arc::ptr_eq(bell, &self.bell));
        if self.state != WorkerState::Working && roster.idle.len() == idle_before {
            roster.summoning = false;
        }
        roster.workers -= 1;
        self.pool.publish(roster);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Job = Box<dyn FnOnce() + Send>;
    const PATIENCE: Duration = Duration::from_secs(30);

    fn hire(mut worker: Worker<Job>) {
        std::thread::spawn(move || {
            while let Some(job) = worker.next(&hire) {
                job();
            }
        });
    }

    fn start(core: usize, max: usize, keep_alive: Duration) -> Arc<Pool<Job>> {
        let pool = Pool::new(Sizes { core, max, keep_alive }, 8);
        pool.core_workers().into_iter().for_each(hire);
        pool
    }

    fn await_workers(pool: &Pool<Job>, workers: usize) {
        let deadline = Instant::now() + PATIENCE;
        while pool.workers() != workers {
            assert!(Instant::now() < deadline, "{} workers, not {workers}", pool.workers());
            std::thread::yield_now();
        }
    }

    /// Each burst needs all of its jobs to run at once, so one stranded job or lost wake-up hangs it. The keep-alives
    /// are about as long as a burst, so workers retire just as jobs arrive.
    #[test]
    fn no_job_is_stranded_while_workers_come_and_go() {
        let mut random = fastrand::Rng::with_seed(7);
        for (core, keep_alive_micros) in [(0, 0), (0, 30), (1, 0), (2, 100), (4, 1000)] {
            let pool = start(core, 4, Duration::from_micros(keep_alive_micros));
            let (report, done) = crossbeam_channel::unbounded();
            for _ in 0..2000 {
                let burst = random.usize(1..=4);
                let together = Arc::new(std::sync::Barrier::new(burst));
                let job = |_| {
                    let (together, report) = (together.clone(), report.clone());
                    Box::new(move || drop((together.wait(), report.send(())))) as Job
                };
                pool.push((0..burst).map(job), &hire);
                (0..burst).for_each(|_| done.recv_timeout(PATIENCE).expect("a job was stranded"));
                assert!(pool.workers() <= 4);
            }
            await_workers(&pool, core);
            pool.close();
            await_workers(&pool, 0);
        }
    }

    #[test]
    fn a_worker_that_could_not_be_hired_is_summoned_again() {
        let pool = start(0, 1, Duration::ZERO);
        let (report, done) = crossbeam_channel::bounded(1);
        pool.push([Box::new(move || report.send(()).unwrap()) as Job], &drop);
        assert_eq!((pool.workers(), pool.queued()), (0, 1));
        pool.summon(&hire);
        done.recv_timeout(PATIENCE).unwrap();
    }
}
