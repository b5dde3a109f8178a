//! Spans of `tracing`, with W3C trace contexts from OpenTelemetry.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use parking_lot::Mutex;
use tracing::field::Empty;
use tracing::instrument::{Instrument, Instrumented};
use tracing::{Level, info_span, span_enabled};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::JobFields;
use crate::error::Result;
use crate::job::{TenantName, ValidJob, read_metadata};

pub(crate) struct Span(pub tracing::Span);

/// The span of a job's attempt. It is closed as the attempt ends, even if the handler has kept its context.
#[derive(Default)]
pub(crate) struct JobSpan(Mutex<Option<tracing::Span>>);

impl Span {
    pub fn current() -> Self {
        Self(tracing::Span::current())
    }

    /// The span for one attempt of a step of this workflow.
    pub fn step(&self, name: &str, attempt: u32) -> Self {
        if self.0.is_none() {
            return Self(tracing::Span::none());
        }
        Self(info_span!(
            target: "fusee",
            parent: &self.0,
            "step",
            name,
            attempt,
            otel.name = name,
            otel.status_description = Empty
        ))
    }

    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.in_scope(work)
    }

    /// Enters the span at each poll of the future, and only then, so that other tasks on its thread stay outside.
    pub fn around<F: Future>(&self, future: F) -> Instrumented<F> {
        future.instrument(self.0.clone())
    }

    pub fn record_error(&self, message: &str) {
        self.0.record("otel.status_description", message);
    }
}

impl JobSpan {
    pub fn open(&self, job: JobFields<'_>) {
        // With no subscriber, `tracing` may be set to write each new span to the log.
        if !span_enabled!(target: "fusee", Level::INFO) {
            return;
        }
        let span = info_span!(
            target: "fusee",
            parent: None,
            "job",
            id = %job.id,
            job_type = job.job_type.as_str(),
            queue = job.queue.as_str(),
            tenant = job.tenant.map(TenantName::as_str),
            attempt = job.attempt,
            outcome = Empty,
            otel.name = job.job_type.as_str(),
            otel.kind = "consumer",
            otel.status_description = Empty
        );
        let carrier: HashMap<_, _> = read_metadata(job.metadata).into_iter().collect();
        // It fails only where no OpenTelemetry layer is installed.
        _ = span
            .set_parent(TraceContextPropagator::new().extract_with_context(&Default::default(), &carrier));
        *self.0.lock() = Some(span);
    }

    pub fn get(&self) -> Span {
        Span(self.0.lock().clone().unwrap_or_else(tracing::Span::none))
    }

    pub fn close(&self, outcome: &str, error: Option<&str>) {
        let Some(span) = self.0.lock().take().map(Span) else { return };
        span.0.record("outcome", outcome);
        error.into_iter().for_each(|error| span.record_error(error));
    }

    /// Puts the current span's trace context into a new job's metadata, unless that has one. A task that a handler has
    /// spawned is in no span, and passes on the handler's.
    pub fn pass_on(handlers: Option<&Self>, job: ValidJob) -> Result<ValidJob> {
        let spans = std::iter::once(Span::current()).chain(handlers.into_iter().map(Self::get));
        let mut contexts = spans.filter(|span| !span.0.is_none()).map(|span| span.0.context());
        let Some(context) = contexts.find(|context| context.span().span_context().is_valid()) else {
            return Ok(job);
        };
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut carrier);
        job.with_metadata(|_, metadata| {
            if !metadata.contains_key("traceparent") {
                metadata.extend(carrier.into_iter().filter(|(_, value)| !value.is_empty()));
            }
        })
    }
}
