//! The API for producers. Its OpenAPI document is generated from the types and comments here.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoParams, OpenApi, ToSchema};
use uuid::Uuid;

use super::failure::{Answer, Failure};
use super::{Api, Body, job_id};
use crate::blocking::off_the_runtime;
use crate::error::Error;
use crate::job::{JobId, JobKey, Metadata, NewJob, Signal};
use crate::model::JobState;
use crate::time::parse_duration;

#[derive(OpenApi)]
#[openapi(
    info(title = "fusee", description = "Enqueues, reads, awaits, cancels and signals jobs."),
    servers((url = ".")),
    security(("bearer" = []), ("basic" = [])),
    paths(enqueue, read, wait, cancel, signal)
)]
struct Document;

pub(super) fn routes() -> Router<Arc<Api>> {
    let mut document = Document::openapi();
    let schemes = [("bearer", HttpAuthScheme::Bearer), ("basic", HttpAuthScheme::Basic)];
    let schemes = schemes.map(|(name, scheme)| (name, SecurityScheme::Http(Http::new(scheme))));
    document.components.get_or_insert_default().add_security_schemes_from_iter(schemes);
    Router::new()
        .route("/openapi.json", get(Json(document)))
        .route("/jobs", post(enqueue))
        .route("/jobs/{id}", get(read))
        .route("/jobs/{id}/result", get(wait))
        .route("/jobs/{id}/cancel", post(cancel))
        .route("/jobs/{id}/signals/{name}", post(signal))
}

/// A job to enqueue.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JobRequest {
    /// The job's type.
    r#type: String,
    /// Any JSON of up to 8 MiB. The default is `{}`.
    #[serde(default, deserialize_with = "even_null")]
    #[schema(value_type = Value, required = false)]
    payload: Option<Box<RawValue>>,
    queue: Option<String>,
    /// A higher one goes first within its queue.
    priority: Option<i32>,
    tenant: Option<String>,
    /// A delay, such as `PT5M` or `5m`.
    after: Option<String>,
    /// A due time.
    at: Option<DateTime<Utc>>,
    /// A retry policy, such as `R3/PT10S`.
    retry: Option<String>,
    /// Jobs with the same key run one at a time, in order.
    exclusive_key: Option<String>,
    /// While a job with this key is unfinished, that one stands for this.
    unique_key: Option<String>,
    /// A name to find the job by.
    business_key: Option<String>,
    /// Whether its result can be read afterwards. The default is true.
    keep_result: Option<bool>,
    #[serde(default)]
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    metadata: Metadata,
}

fn even_null<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

/// The job that stands for a request.
#[derive(Serialize, ToSchema)]
struct Enqueued {
    id: Uuid,
}

/// Where a job stands. Once it has ended and no history is kept, only its state and its result or error are known.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct JobAnswer {
    id: Uuid,
    /// `ready`, `scheduled`, `waiting`, `running`, `suspended`, `finished`, `dead` or `cancelled`.
    state: String,
    /// What its handler returned, if it has finished and keeps its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    result: Option<Box<RawValue>>,
    /// Its last error.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<StoredJob>,
}

/// A job that is still in the database.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct StoredJob {
    r#type: String,
    #[schema(value_type = Value)]
    payload: Box<RawValue>,
    queue: String,
    priority: i32,
    tenant: Option<String>,
    business_key: Option<String>,
    due_at: DateTime<Utc>,
    /// How many attempts have failed.
    attempts: u32,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct WaitRequest {
    /// How long to wait, such as `PT30S` or `30s`, up to 30 minutes. The default is 30 seconds.
    wait: Option<String>,
}

/// Whether a call has had an effect.
#[derive(Serialize, ToSchema)]
struct Effect {
    /// False for a job that had ended before its cancellation, and for a signal that repeats a key.
    applied: bool,
}

/// Enqueue a job
///
/// A request that repeats an `Idempotency-Key` within `fusee.results.keep` enqueues nothing, even if the first job has
/// ended. A `traceparent` header goes into the job's metadata.
#[utoipa::path(
    post,
    path = "/jobs",
    params(("Idempotency-Key" = Option<String>, Header)),
    request_body = JobRequest,
    responses(
        (status = 201, description = "The job is committed", body = Enqueued),
        (status = 200, description = "The request is a repeat", body = Enqueued),
        (status = 400, description = "The job is refused", body = Failure),
        (status = 409, description = "The key was used with another body", body = Failure),
        (status = 413, description = "The body is over 16 MiB", body = Failure)
    )
)]
async fn enqueue(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    body: Body,
) -> Answer<(StatusCode, Json<Enqueued>)> {
    let mut request: JobRequest = body.json()?;
    for name in ["traceparent", "tracestate"] {
        request.metadata.extend(header(&headers, name)?.map(|value| (name.to_owned(), value.to_owned())));
    }
    let (job, client) = (request.into_job()?, api.client.clone());
    let (id, is_new) = match idempotency_key(&headers)? {
        Some(key) => off_the_runtime(move || client.enqueue_once(key.as_str(), &body.0, job)).await?,
        None => (client.enqueue_async(job).await?, true),
    };
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(Enqueued { id: id.into() })))
}

impl JobRequest {
    fn into_job(self) -> Answer<NewJob> {
        let mut job = NewJob::from_json(self.r#type, self.payload.as_deref().map_or("{}", RawValue::get));
        job = match (self.after, self.at) {
            (Some(_), Some(_)) => {
                return Err(Failure::invalid("a job takes \"after\" or \"at\", and not both"));
            }
            (Some(delay), None) => job.after(parse_duration(&delay)?),
            (None, at) => at.into_iter().fold(job, NewJob::at),
        };
        job = self.queue.into_iter().fold(job, NewJob::queue);
        job = self.priority.into_iter().fold(job, NewJob::priority);
        job = self.tenant.into_iter().fold(job, NewJob::tenant);
        job = self.retry.map(|policy| policy.parse()).transpose()?.into_iter().fold(job, NewJob::retry);
        job = self.exclusive_key.into_iter().fold(job, NewJob::exclusive);
        job = self.unique_key.into_iter().fold(job, NewJob::unique);
        job = self.business_key.into_iter().fold(job, NewJob::business_key);
        job = self.metadata.into_iter().fold(job, |job, (name, value)| job.metadata(name, value));
        Ok(if self.keep_result == Some(false) { job } else { job.keep_result() })
    }
}

/// Read a job
#[utoipa::path(
    get,
    path = "/jobs/{id}",
    params(("id" = Uuid, Path)),
    responses(
        (status = 200, description = "The job, or its result", body = JobAnswer),
        (status = 404, description = "There is no such job, and no result is kept for it", body = Failure)
    )
)]
async fn read(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Answer<Json<JobAnswer>> {
    describe(&api, job_id(&id)?).await.map(Json)
}

/// The job is read before its result, so that one which ends meanwhile shows in one or the other.
async fn describe(api: &Api, id: JobId) -> Answer<JobAnswer> {
    let Some(job) = api.client.jobs_async().get(id).await? else {
        return ending(api, id, Duration::ZERO).await;
    };
    let ended =
        if job.state == JobState::Finished { ending(api, id, Duration::ZERO).await.ok() } else { None };
    Ok(JobAnswer {
        id: id.into(),
        state: job.state.to_string(),
        result: ended.and_then(|ended| ended.result),
        error: job.failures.last().map(|failure| failure.message.clone()),
        job: Some(StoredJob {
            r#type: job.job_type.to_string(),
            queue: job.queue.to_string(),
            priority: job.priority,
            tenant: job.tenant.as_ref().map(ToString::to_string),
            business_key: job.business_key.as_ref().map(ToString::to_string),
            due_at: job.due_at,
            attempts: job.attempts,
            // A payload that was written from outside may not be JSON.
            payload: serde_json::from_str(&job.payload)
                .or_else(|_| to_raw_value(&job.payload))
                .expect("a string"),
        }),
    })
}

/// Its state is empty if the job has not ended in time.
async fn ending(api: &Api, id: JobId, wait: Duration) -> Answer<JobAnswer> {
    let (state, result, error) = match api.client.wait_for_async(id, wait).await {
        Ok(result) => (Some(JobState::Finished), Some(result), None),
        Err(Error::JobFailed { error, .. }) => (Some(JobState::Dead), None, Some(error)),
        Err(Error::JobCancelled(_)) => (Some(JobState::Cancelled), None, None),
        Err(Error::JobUnfinished(_)) => (None, None, None),
        Err(error) => return Err(error.into()),
    };
    let state = state.map(|state| state.to_string()).unwrap_or_default();
    Ok(JobAnswer { id: id.into(), state, result, error, job: None })
}

/// Wait for a job to end
#[utoipa::path(
    get,
    path = "/jobs/{id}/result",
    params(("id" = Uuid, Path), WaitRequest),
    responses(
        (status = 200, description = "The job has finished, died or been cancelled", body = JobAnswer),
        (status = 202, description = "It has not ended in time; ask again", body = JobAnswer),
        (status = 404, description = "There is no such job, or it does not keep its result", body = Failure),
        (status = 429, description = "Too many requests are waiting", body = Failure)
    )
)]
async fn wait(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    query: Result<Query<WaitRequest>, QueryRejection>,
) -> Answer<(StatusCode, Json<JobAnswer>)> {
    let Query(WaitRequest { wait }) = query.map_err(|rejection| Failure::invalid(rejection.body_text()))?;
    let (id, wait) = (job_id(&id)?, parse_duration(wait.as_deref().unwrap_or("30s"))?);
    let _place = api.begin_wait("wait", wait)?;
    match ending(&api, id, wait).await? {
        ended if !ended.state.is_empty() => Ok((StatusCode::OK, Json(ended))),
        _ => Ok((StatusCode::ACCEPTED, Json(describe(&api, id).await?))),
    }
}

/// Cancel a job
#[utoipa::path(
    post,
    path = "/jobs/{id}/cancel",
    params(("id" = Uuid, Path)),
    responses(
        (status = 200, description = "Whether the cancellation came in time", body = Effect),
        (status = 404, description = "There is no such job, and no result is kept for it", body = Failure)
    )
)]
async fn cancel(State(api): State<Arc<Api>>, Path(id): Path<String>) -> Answer<Json<Effect>> {
    let id = job_id(&id)?;
    let applied = api.client.jobs_async().cancel(id).await?;
    if !applied {
        describe(&api, id).await?;
    }
    Ok(Json(Effect { applied }))
}

/// Send a signal to a workflow
///
/// The body is the signal's payload, and `null` if it is empty. A workflow gets one signal for each `Idempotency-Key`.
#[utoipa::path(
    post,
    path = "/jobs/{id}/signals/{name}",
    params(("id" = Uuid, Path), ("name" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    request_body(content = Option<serde_json::Value>, content_type = "application/json"),
    responses(
        (status = 200, description = "The signal is committed", body = Effect),
        (status = 404, description = "There is no such workflow", body = Failure),
        (status = 409, description = "It has ended or been cancelled, or has too many unread signals", body = Failure)
    )
)]
async fn signal(
    State(api): State<Arc<Api>>,
    Path((id, name)): Path<(String, String)>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<Effect>> {
    let payload: Option<Box<RawValue>> = if body.0.is_empty() { None } else { body.json()? };
    let signal = Signal::from_json(name, payload.as_deref().map_or("null", RawValue::get));
    let signal = idempotency_key(&headers)?.into_iter().fold(signal, Signal::once);
    Ok(Json(Effect { applied: api.client.signal_async(job_id(&id)?, signal).await? }))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Answer<Option<&'a str>> {
    let value = headers.get(name).map(|value| value.to_str()).transpose();
    value.map_err(|_| Failure::invalid(format!("the header {name} is not ASCII")))
}

fn idempotency_key(headers: &HeaderMap) -> Answer<Option<JobKey>> {
    Ok(header(headers, "idempotency-key")?.map(str::parse).transpose()?)
}
