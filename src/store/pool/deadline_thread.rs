//! Puts a time limit on calls that have none.
//!
//! A driver waits for ever on a connection that has gone silent without closing, and diesel offers no way to
//! interrupt it. So a call to a server runs on a thread of its own, which its caller can abandon.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use parking_lot::Mutex;

use crate::error::{Error, Result};

const HOPE_CHECK: Duration = Duration::from_millis(200);

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct DeadlineThreads {
    idle: Mutex<Vec<DeadlineThread>>,
}

struct DeadlineThread {
    calls: Sender<Call>,
    thread: JoinHandle<()>,
}

impl DeadlineThreads {
    pub fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_unless(limit, &|| false, work)
    }

    /// Also gives up before the limit, soon after `is_hopeless` says so. An answer that comes by then does not count.
    pub fn run_unless<T: Send + 'static>(
        &self,
        limit: Duration,
        is_hopeless: &dyn Fn() -> bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let idle = self.idle.lock().pop();
        let deadline_thread = idle.map_or_else(DeadlineThread::start, Ok)?;

        let (reply, answer) = crossbeam_channel::bounded(1);

        let _ = deadline_thread.calls.send(Box::new(move || drop(reply.send(work()))));
        let began = Instant::now();
        loop {
            match answer.recv_timeout(limit.saturating_sub(began.elapsed()).min(HOPE_CHECK)) {
                Ok(result) => {
                    self.idle.lock().push(deadline_thread);
                    return if is_hopeless() { Err(Error::Timeout(began.elapsed())) } else { result };
                }
                Err(RecvTimeoutError::Timeout) if began.elapsed() < limit && !is_hopeless() => {}
                // Dropping the deadline thread lets its thread end whenever the call does.
                Err(RecvTimeoutError::Timeout) => return Err(Error::Timeout(began.elapsed().min(limit))),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(diesel::result::Error::BrokenTransactionManager.into());
                }
            }
        }
    }
}

impl DeadlineThread {
    fn start() -> Result<Self> {
        let (calls, inbox) = crossbeam_channel::bounded::<Call>(1);
        let builder = std::thread::Builder::new().name("fusee-call".to_owned());
        let thread =
            builder.spawn(move || inbox.into_iter().for_each(|call| call())).map_err(Error::thread)?;
        Ok(Self { calls, thread })
    }
}

impl Drop for DeadlineThreads {
    fn drop(&mut self) {
        for DeadlineThread { calls, thread } in self.idle.get_mut().drain(..) {
            drop(calls);
            let _ = thread.join();
        }
    }
}
