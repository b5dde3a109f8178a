//! How a workflow's function and its async steps are woken.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

/// The waker of a workflow's function. It notes that the function can go on, and wakes whichever task drives it now.
#[derive(Default)]
pub(super) struct Wakeup {
    pub is_woken: AtomicBool,
    pub driver: AtomicWaker,
    /// How many async steps have been woken and not polled since.
    pub unpolled: Mutex<usize>,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.driver.wake();
    }
}

/// Polls a step's future, and counts it in [`Wakeup::unpolled`] from each wake-up to the next poll.
///
/// A step runs only while the function polls it, and a stream of branches is not polled during the body of the loop that
/// reads it. A workflow that must stop there would otherwise wait for such steps for ever.
pub(super) async fn count_while_unpolled<T>(wakeup: &Arc<Wakeup>, step: impl Future<Output = T>) -> T {
    struct StepWaker {
        wakeup: Arc<Wakeup>,
        code: AtomicWaker,
        is_counted: AtomicBool,
    }
    impl StepWaker {
        /// Once the step is over, it stays marked as counted, so that a late wake-up does not count it again.
        fn uncount(&self, is_over: bool) {
            let mut unpolled = self.wakeup.unpolled.lock();
            *unpolled -= usize::from(self.is_counted.swap(is_over, SeqCst));
        }
    }
    impl Wake for StepWaker {
        fn wake(self: Arc<Self>) {
            // Under the lock, the driver cannot see the count without the wake-up that may yet bring it down.
            let mut unpolled = self.wakeup.unpolled.lock();
            *unpolled += usize::from(!self.is_counted.swap(true, SeqCst));
            self.code.wake();
            self.wakeup.wake_by_ref();
        }
    }
    struct UntilOver(Arc<StepWaker>);
    impl Drop for UntilOver {
        fn drop(&mut self) {
            self.0.uncount(true);
        }
    }

    let own = UntilOver(
        StepWaker { wakeup: wakeup.clone(), code: AtomicWaker::new(), is_counted: false.into() }.into(),
    );
    let (waker, mut step) = (Waker::from(own.0.clone()), pin!(step));
    poll_fn(|context| {
        own.0.code.register(context.waker());
        own.0.uncount(false);
        step.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await
}
