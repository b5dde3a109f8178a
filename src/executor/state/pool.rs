//! The bounded queue, and the elastic set of workers that drains it. A worker is a thread or a tokio task.
//!
//! Workers never block on the channel, because each send would then wake one, and that costs more than a short job.
//! Queuing jobs wakes one worker. If that worker takes a job and more remain, it wakes or starts another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, MutexGuard};

use crate::executor::signal::Notifier;

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub core: usize,
    pub max: usize,
    pub keep_alive: Duration,
}

pub(crate) type BlockingStep = Box<dyn FnOnce() + Send>;

pub(crate) struct Pool<T> {
    sizes: Sizes,
    sender: Sender<T>,
    queue: Receiver<T>,
    /// The workflows' blocking steps. They need no bound of their own, because each has a workflow that waits for it.
    steps: (Sender<BlockingStep>, Receiver<BlockingStep>),
    set: Mutex<WorkerSet>,
    /// [`WorkerSet::can_wake`], for a look without the lock.
    can_wake: AtomicBool,
}

#[derive(Default)]
struct WorkerSet {
    workers: usize,
    /// The idle workers. The one that became idle last is woken first, so that the others can reach their keep-alive
    /// and end.
    idle: Vec<Arc<Notifier>>,
    /// Whether a worker has been woken and has not reached the queue yet. No other is woken meanwhile, because that
    /// one will do it.
    is_waking: bool,
    closed: bool,
}

impl WorkerSet {
    fn can_wake(&self, sizes: Sizes) -> bool {
        !self.is_waking && !self.closed && (!self.idle.is_empty() || self.workers < sizes.max)
    }
}

/// A place in the pool. Dropping it, on any path, gives the place up.
pub(crate) struct Worker<T> {
    pool: Arc<Pool<T>>,
    notifier: Arc<Notifier>,
    state: WorkerState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerState {
    Idle,
    Woken,
    Working,
    Retired,
}

/// Gives a new worker its thread or task.
pub(crate) type Spawn<'a, T> = &'a (dyn Fn(Worker<T>) + Sync);

impl<T> Pool<T> {
    pub fn new(sizes: Sizes, queue_size: usize) -> Arc<Self> {
        let (sender, queue) = crossbeam_channel::bounded(queue_size);
        let steps = crossbeam_channel::unbounded();
        Arc::new(Self { sizes, sender, queue, steps, set: Mutex::default(), can_wake: AtomicBool::new(true) })
    }

    /// The core workers, which count as idle from now on.
    pub fn core_workers(self: &Arc<Self>) -> Vec<Worker<T>> {
        let mut set = self.set.lock();
        let workers: Vec<_> =
            (0..self.sizes.core).map(|_| self.add_worker(&mut set, WorkerState::Idle)).collect();
        set.idle.extend(workers.iter().map(|worker| worker.notifier.clone()));
        workers
    }

    /// The caller has made sure of room in the queue.
    pub fn push(self: &Arc<Self>, jobs: impl IntoIterator<Item = T>, spawn: Spawn<'_, T>) {
        for job in jobs {
            assert!(self.sender.try_send(job).is_ok(), "room was reserved");
        }
        self.wake(spawn);
    }

    /// Queues a step, or gives it back if the pool is closed. Under the lock, no worker can end without having seen it.
    pub fn push_step(self: &Arc<Self>, step: BlockingStep, spawn: Spawn<'_, T>) -> Result<(), BlockingStep> {
        let set = self.set.lock();
        if set.closed {
            return Err(step);
        }
        let _ = self.steps.0.send(step);
        self.wake_under(set, spawn);
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.steps.1.is_empty()
    }

    /// Wakes or starts a worker, if jobs wait and none has been woken for them.
    pub fn wake(self: &Arc<Self>, spawn: Spawn<'_, T>) {
        self.wake_under(self.set.lock(), spawn);
    }

    fn wake_under(self: &Arc<Self>, mut set: MutexGuard<'_, WorkerSet>, spawn: Spawn<'_, T>) {
        if self.is_empty() || !set.can_wake(self.sizes) {
            return;
        }
        set.is_waking = true;
        if let Some(notifier) = set.idle.pop() {
            self.publish(set);
            notifier.notify();
        } else {
            let worker = self.add_worker(&mut set, WorkerState::Woken);
            self.publish(set);
            spawn(worker);
        }
    }

    /// The next job, for a worker that is already at work.
    pub fn take_one(&self) -> Option<T> {
        self.queue.try_recv().ok()
    }

    pub fn take_queued(&self) -> Vec<T> {
        self.queue.try_iter().collect()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn workers(&self) -> usize {
        self.set.lock().workers
    }

    /// Each worker ends when it next finds the queue empty.
    pub fn close(&self) {
        let mut set = self.set.lock();
        set.closed = true;
        set.idle.drain(..).for_each(|notifier| notifier.notify());
        self.publish(set);
    }

    fn add_worker(self: &Arc<Self>, set: &mut WorkerSet, state: WorkerState) -> Worker<T> {
        set.workers += 1;
        Worker { pool: self.clone(), notifier: Arc::default(), state }
    }

    fn publish(&self, set: MutexGuard<'_, WorkerSet>) {
        self.can_wake.store(set.can_wake(self.sizes), SeqCst);
    }
}

impl<T> Worker<T> {
    /// The next job, or `None` when this worker should end. With no core and no keep-alive it never blocks.
    ///
    /// Before it takes a job it runs a step, if one waits. So jobs and steps take turns, and neither starves the other.
    pub fn next(&mut self, spawn: Spawn<'_, T>) -> Option<T> {
        loop {
            match self.state {
                WorkerState::Idle => self.rest(),
                WorkerState::Woken => {
                    let mut set = self.pool.set.lock();
                    set.is_waking = false;
                    self.pool.publish(set);
                    self.state = WorkerState::Working;
                }
                WorkerState::Working => {
                    let step = self.pool.steps.1.try_recv().inspect(|_| self.pass_on_wake_up(spawn));
                    let has_run_step = step.map(|step| step()).is_ok();
                    match self.pool.queue.try_recv() {
                        Ok(job) => {
                            self.pass_on_wake_up(spawn);
                            return Some(job);
                        }
                        Err(_) if has_run_step => {}
                        Err(_) => self.become_idle(),
                    }
                }
                WorkerState::Retired => return None,
            }
        }
    }

    fn pass_on_wake_up(&self, spawn: Spawn<'_, T>) {
        if self.pool.can_wake.load(SeqCst) && !self.pool.is_empty() {
            self.pool.wake(spawn);
        }
    }

    /// Makes this worker idle, or ends it. A push wakes workers under the same lock, so either it sees this worker
    /// gone or this worker sees its job. Otherwise a job could be stranded.
    fn become_idle(&mut self) {
        let Sizes { core, keep_alive, .. } = self.pool.sizes;
        let mut set = self.pool.set.lock();
        if !self.pool.is_empty() {
            return;
        }
        if set.closed || set.workers > core && keep_alive.is_zero() {
            set.workers -= 1;
            self.state = WorkerState::Retired;
        } else {
            set.idle.push(self.notifier.clone());
            self.state = WorkerState::Idle;
        }
        self.pool.publish(set);
    }

    fn rest(&mut self) {
        self.state = WorkerState::Woken;
        if self.notifier.wait_until(Instant::now() + self.pool.sizes.keep_alive) {
            return;
        }
        let mut set = self.pool.set.lock();
        match set.idle.iter().position(|notifier| Arc::ptr_eq(notifier, &self.notifier)) {
            Some(place) if set.workers > self.pool.sizes.core => {
                set.idle.remove(place);
                set.workers -= 1;
                self.state = WorkerState::Retired;
                self.pool.publish(set);
            }
            // A core worker, or one that was woken at the last moment.
            _ => {
                drop(set);
                self.notifier.wait();
            }
        }
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if self.state == WorkerState::Retired {
            return;
        }
        let mut set = self.pool.set.lock();
        let idle_before = set.idle.len();
        set.idle.retain(|notifier| !Arc::ptr_eq(notifier, &self.notifier));
        if self.state != WorkerState::Working && set.idle.len() == idle_before {
            set.is_waking = false;
        }
        set.workers -= 1;
        self.pool.publish(set);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Job = Box<dyn FnOnce() + Send>;
    const PATIENCE: Duration = Duration::from_secs(30);

    fn spawn(mut worker: Worker<Job>) {
        std::thread::spawn(move || {
            while let Some(job) = worker.next(&spawn) {
                job();
            }
        });
    }

    fn start(core: usize, max: usize, keep_alive: Duration) -> Arc<Pool<Job>> {
        let pool = Pool::new(Sizes { core, max, keep_alive }, 8);
        pool.core_workers().into_iter().for_each(spawn);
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
                pool.push((0..burst).map(job), &spawn);
                (0..burst).for_each(|_| done.recv_timeout(PATIENCE).expect("a job was stranded"));
                assert!(pool.workers() <= 4);
            }
            await_workers(&pool, core);
            pool.close();
            await_workers(&pool, 0);
        }
    }

    #[test]
    fn a_worker_that_could_not_be_spawned_is_spawned_again() {
        let pool = start(0, 1, Duration::ZERO);
        let (report, done) = crossbeam_channel::bounded(1);
        pool.push([Box::new(move || report.send(()).unwrap()) as Job], &drop);
        assert_eq!((pool.workers(), pool.queued()), (0, 1));
        pool.wake(&spawn);
        done.recv_timeout(PATIENCE).unwrap();
    }
}
