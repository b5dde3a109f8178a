//! The small signalling tools that the executor's threads share.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Wakes one waiter. A notification is kept until someone waits, and many count as one.
pub(crate) struct Notifier(Sender<()>, Receiver<()>);

impl Default for Notifier {
    fn default() -> Self {
        let (notify, notifications) = crossbeam_channel::bounded(1);
        Self(notify, notifications)
    }
}

impl Notifier {
    pub fn notify(&self) {
        let _ = self.0.try_send(());
    }

    pub fn wait(&self) {
        let _ = self.1.recv();
    }

    /// Waits for a notification, for `stop` to open or for the limit.
    pub fn wait_unless(&self, stop: &Latch, limit: Duration) {
        self.wait_unless_either([stop, stop], limit);
    }

    pub fn wait_unless_either(&self, [first, second]: [&Latch; 2], limit: Duration) {
        crossbeam_channel::select! {
            recv(self.1) -> _ => {}
            recv(first.opened) -> _ => {}
            recv(second.opened) -> _ => {}
            default(limit) => {}
        }
    }

    /// Whether a notification came before the deadline.
    pub fn wait_until(&self, deadline: Instant) -> bool {
        self.1.recv_deadline(deadline).is_ok()
    }
}

/// Opens once, for every waiter.
pub(crate) struct Latch {
    is_open: AtomicBool,
    hold: Mutex<Option<Sender<()>>>,
    /// Never gets a message, and disconnects when the latch opens.
    pub opened: Receiver<()>,
}

impl Default for Latch {
    fn default() -> Self {
        let (hold, opened) = crossbeam_channel::bounded(0);
        Self { is_open: AtomicBool::new(false), hold: Mutex::new(Some(hold)), opened }
    }
}

impl Latch {
    pub fn open(&self) {
        self.is_open.store(true, SeqCst);
        self.hold.lock().take();
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    /// Whether it opened within the limit.
    pub fn wait(&self, limit: Duration) -> bool {
        self.opened.recv_timeout(limit) == Err(RecvTimeoutError::Disconnected)
    }
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// An optional `Instant`, to the microsecond, that threads share without a lock.
#[derive(Default)]
pub(crate) struct AtomicInstant(AtomicU64);

impl AtomicInstant {
    pub fn new(instant: Instant) -> Self {
        Self(Self::encode(instant).into())
    }

    pub fn set(&self, instant: Option<Instant>) {
        self.0.store(instant.map_or(0, Self::encode), SeqCst);
    }

    pub fn get(&self) -> Option<Instant> {
        self.0.load(SeqCst).checked_sub(1).map(|micros| *EPOCH + Duration::from_micros(micros))
    }

    pub fn has_passed(&self, now: Instant) -> bool {
        (1..=Self::encode(now)).contains(&self.0.load(SeqCst))
    }

    fn encode(instant: Instant) -> u64 {
        instant.saturating_duration_since(*EPOCH).as_micros() as u64 + 1
    }
}

/// The threads that one executor has started.
#[derive(Default)]
pub(crate) struct Threads(Mutex<Vec<JoinHandle<()>>>);

impl Threads {
    pub fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut handles = self.0.lock();
        handles.retain(|handle| !handle.is_finished());
        handles.push(
            std::thread::Builder::new().name(format!("fusee-{name}")).spawn(body).map_err(Error::thread)?,
        );
        Ok(())
    }

    /// Joins the threads that end by the deadline, and lets the rest go on by themselves.
    pub fn join_until(&self, deadline: Instant) {
        while let Some(handle) = { self.0.lock().pop() } {
            while !handle.is_finished() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            if handle.is_finished() {
                let _ = handle.join();
            }
        }
    }
}
