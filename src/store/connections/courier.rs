//! Puts a time limit on calls that have none.
//!
//! A driver waits for ever on a connection that has gone silent without closing, and diesel offers no way to
//! interrupt it. So a call to a server runs on a courier thread, which its caller can walk away from.

use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};
use parking_lot::Mutex;

use crate::error::{Error, Result};

type Errand = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Couriers {
    idle: Mutex<Vec<Courier>>,
}

struct Courier {
    errands: Sender<Errand>,
    thread: JoinHandle<()>,
}

impl Couriers {
    pub fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let idle = self.idle.lock().pop();
        let courier = idle.map_or_else(Courier::start, Ok)?;

        let (reply, answer) = crossbeam_channel::bounded(1);

        let _ = courier.errands.send(Box::new(move || drop(reply.send(work()))));
        match answer.recv_timeout(limit) {
            Ok(result) => {
                self.idle.lock().push(courier);
                result
            }
            // Dropping the courier lets its thread end whenever the call does.
            Err(RecvTimeoutError::Timeout) => Err(Error::Timeout(limit)),
            Err(RecvTimeoutError::Disconnected) => {
                Err(diesel::result::Error::BrokenTransactionManager.into())
            }
        }
    }
}

impl Courier {
    fn start() -> Result<Self> {
        let (errands, inbox) = crossbeam_channel::bounded::<Errand>(1);
        let builder = std::thread::Builder::new().name("fusee-courier".to_owned());
        let thread =
            builder.spawn(move || inbox.into_iter().for_each(|errand| errand())).map_err(Error::thread)?;
        Ok(Self { errands, thread })
    }
}

impl Drop for Couriers {
    fn drop(&mut self) {
        for Courier { errands, thread } in self.idle.get_mut().drain(..) {
            drop(errands);
            let _ = thread.join();
        }
    }
}
