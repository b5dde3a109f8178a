//! The HTTP API: Camunda 7's external tasks for workers, and a small API for producers.

mod failure;
mod jobs;
mod variables;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use headers::authorization::{Basic, Bearer};
use headers::{Authorization, ContentLength, HeaderMapExt};
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

use self::failure::{Answer, Failure};
use crate::engine::{Client, Engine};
use crate::error::Result;
use crate::executor::ExternalWorkers;
use crate::job::JobId;

/// It has room for a payload or a result of 8 MiB, which may be sent inside a JSON string.
const MOST_BODY_BYTES: usize = 16 << 20;
/// How many fetches and waits for a result can be open at once.
const MOST_WAITING: usize = 1000;
/// The longest wait of one request, as in Camunda.
const LONGEST_WAIT: Duration = Duration::from_secs(1800);

/// An engine's HTTP API, for programs in other languages.
///
/// `/engine-rest` is the external task API of Camunda 7, which hands out the jobs of the types that have
/// `fusee.handler.TYPE.external=true`. `/api` enqueues, reads, awaits, cancels and signals jobs.
///
/// ```
/// fn routes(engine: &fusee::Engine) -> fusee::Result<axum::Router> {
///     Ok(axum::Router::new().nest("/fusee", fusee::Api::new(engine)?.into_router()))
/// }
/// ```
#[must_use]
pub struct Api {
    client: Client,
    workers: ExternalWorkers,
    password: String,
    waiting: Semaphore,
}

impl Api {
    /// It is an error if `fusee.api.password` is not set, or if the engine has not started.
    pub fn new(engine: &Engine) -> Result<Self> {
        let (workers, password) = engine.serve_workers()?;
        Ok(Self { client: engine.client().clone(), workers, password, waiting: Semaphore::new(MOST_WAITING) })
    }

    /// Builds the router, which checks the password itself. Passwords travel as plain text, so serve it over TLS.
    pub fn into_router(self) -> Router {
        let api = Arc::new(self);
        let part = |routes: Router<Arc<Self>>| {
            routes
                .fallback(async || Failure::new(StatusCode::NOT_FOUND, "the API has no such path"))
                .layer(DefaultBodyLimit::max(MOST_BODY_BYTES))
                .layer(from_fn_with_state(api.clone(), guard))
        };
        Router::new()
            .nest("/engine-rest", part(workers::routes()))
            .nest("/api", part(jobs::routes()))
            .with_state(api)
    }

    /// Takes a place among the requests that wait. One that does not wait needs none.
    fn begin_wait(&self, name: &str, wait: Duration) -> Answer<Option<SemaphorePermit<'_>>> {
        if wait > LONGEST_WAIT {
            return Err(Failure::invalid(format!("{name} is over the limit of 30 minutes")));
        }
        (!wait.is_zero()).then(|| self.waiting.try_acquire()).transpose().map_err(|_| {
            let message = format!("{MOST_WAITING} requests are waiting on this instance, which is the limit");
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }

    fn has_password(&self, headers: &HeaderMap) -> bool {
        let is_right = |given: &str| given.as_bytes().ct_eq(self.password.as_bytes()).into();
        headers.typed_get::<Authorization<Basic>>().is_some_and(|basic| is_right(basic.password()))
            || headers.typed_get::<Authorization<Bearer>>().is_some_and(|bearer| is_right(bearer.token()))
    }
}

async fn guard(State(api): State<Arc<Api>>, request: Request, next: Next) -> Answer<Response> {
    let headers = request.headers();
    if !api.has_password(headers) {
        let message = "send fusee.api.password as a Basic password or a Bearer token";
        return Err(Failure::new(StatusCode::UNAUTHORIZED, message));
    }
    // A browser that knows the password from the dashboard would add it to a form that another site has forged.
    if headers.contains_key(header::ORIGIN) {
        return Err(Failure::new(StatusCode::FORBIDDEN, "the API takes no requests from web pages"));
    }
    if headers.typed_get().is_some_and(|ContentLength(length)| length > MOST_BODY_BYTES as u64) {
        return Err(too_large());
    }
    Ok(next.run(request).await)
}

fn too_large() -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 16 MiB")
}

/// A request's body, whatever its `Content-Type` says.
struct Body(Bytes);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Answer<Self> {
        Bytes::from_request(request, state).await.map(Self).map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => too_large(),
            status => Failure::new(status, rejection.body_text()),
        })
    }
}

impl Body {
    /// An empty body counts as an empty object.
    fn json<T: DeserializeOwned>(&self) -> Answer<T> {
        serde_json::from_slice(if self.0.is_empty() { b"{}" } else { &self.0 })
            .map_err(|error| Failure::invalid(format!("the body is refused: {error}")))
    }
}

/// Text that is no id names no job.
fn job_id(text: &str) -> Answer<JobId> {
    text.parse().map_err(|_| Failure::new(StatusCode::NOT_FOUND, format!("there is no job {text:?}")))
}
