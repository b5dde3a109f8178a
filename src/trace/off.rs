//! Spans for a build without the feature `tracing`. `on.rs` says what each function is for.

use super::JobFields;
use crate::error::Result;
use crate::job::ValidJob;

pub(crate) struct Span;

#[derive(Default)]
pub(crate) struct JobSpan {}

impl Span {
    pub fn current() -> Self {
        Self
    }

    pub fn step(&self, _name: &str, _attempt: u32) -> Self {
        Self
    }

    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    pub fn around<F: Future>(&self, future: F) -> F {
        future
    }

    pub fn record_error(&self, _message: &str) {}
}

impl JobSpan {
    pub fn open(&self, _job: JobFields<'_>) {}

    pub fn get(&self) -> Span {
        Span
    }

    pub fn close(&self, _outcome: &str, _error: Option<&str>) {}

    pub fn pass_on(_handlers: Option<&Self>, job: ValidJob) -> Result<ValidJob> {
        Ok(job)
    }
}
