//! The loop that every service runs in.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::executor::services::{Next, Service};
use crate::executor::signal::{Latch, panic_text};
use crate::executor::state::ServiceHealth;

/// Takes a service's steps until `stop` opens. A panic is logged, and shows in `panics` until a later step returns.
/// Without this, a thread could die while the engine went on reporting that it works.
pub(crate) fn supervise(mut service: impl Service, stop: &Latch, panics: &ServiceHealth) {
    let (mut next, mut has_panicked) = (service.first(), false);
    loop {
        match next {
            Next::Now => {}
            Next::After(pause) => _ = stop.wait(pause),
            Next::Within(limit) => service.wait(stop, limit),
            Next::Never => break,
        }
        if stop.is_open() {
            break;
        }
        let result = catch_unwind(AssertUnwindSafe(|| {
            if has_panicked {
                service.recover();
            }
            service.step()
        }));
        match &result {
            Ok(_) if has_panicked => panics.succeeded(),
            Ok(_) => {}
            Err(panic) => panics.failed(&format_args!("it panicked: {}", panic_text(&**panic))),
        }
        has_panicked = result.is_err();
        next = result.unwrap_or_else(|_| Next::After(panics.pause()));
    }
    service.finish();
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;
    use crate::config::ExecutorConfig;
    use crate::executor::state::health::Progress;

    /// Panics in its first two steps, and notes the health that each step finds.
    struct Flaky(Arc<ServiceHealth>, Arc<Mutex<Vec<Progress>>>);

    impl Service for Flaky {
        fn step(&mut self) -> Next {
            self.1.lock().push(self.0.progress());
            let steps = self.1.lock().len();
            match steps {
                1 | 2 => std::panic::resume_unwind(Box::new("a bug")),
                3 => Next::Now,
                _ => Next::Never,
            }
        }
    }

    #[test]
    fn a_service_that_panics_is_restarted_and_fails_meanwhile() {
        let (panics, seen) =
            (Arc::new(ServiceHealth::new("a test", &ExecutorConfig::default())), Arc::default());
        supervise(Flaky(panics.clone(), Arc::clone(&seen)), &Latch::default(), &panics);
        assert_eq!(
            *seen.lock(),
            [Progress::Working, Progress::Failing, Progress::Failing, Progress::Working]
        );
        assert_eq!(panics.last_error().unwrap().message, "a test failed: it panicked: a bug");
    }
}
