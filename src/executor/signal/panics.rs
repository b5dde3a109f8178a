//! Turns a panic in the application's code into an error.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;

use crate::job::{JobError, JobResult};

pub(crate) fn catch_panic<T>(handler: impl FnOnce() -> JobResult<T>) -> JobResult<T> {
    catch_unwind(AssertUnwindSafe(handler)).unwrap_or_else(|panic| Err(panic_error(&*panic)))
}

pub(crate) async fn catch_panic_async<T>(handler: impl Future<Output = JobResult<T>>) -> JobResult<T> {
    let mut handler = std::pin::pin!(handler);
    std::future::poll_fn(|context| {
        let poll = catch_unwind(AssertUnwindSafe(|| handler.as_mut().poll(context)));
        poll.unwrap_or_else(|panic| Poll::Ready(Err(panic_error(&*panic))))
    })
    .await
}

fn panic_error(panic: &(dyn Any + Send)) -> JobError {
    format!("the handler panicked: {}", panic_text(panic)).into()
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("no message")
}
