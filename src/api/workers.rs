//! The external task API of Camunda 7. A task is a job, and a topic is a job type.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::failure::{Answer, Failure};
use super::variables::{self, Variables};
use super::{Api, Body, job_id};
use crate::executor::external::{Fetch, Refusal, Task, Verb, WorkerId};
use crate::job::{JobId, JobKey, JobType, Metadata, TenantName};
use crate::time::LONGEST_DELAY;

const MOST_TASKS: usize = 1000;
const MOST_TOPICS: usize = 1000;
const MOST_NAME_BYTES: usize = 255;
/// Between the message of a failure and its details, in the job's error.
const BEFORE_DETAILS: &str = "\n\n";

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/external-task/fetchAndLock", post(fetch_and_lock))
        .route("/external-task/{id}/{verb}", post(reply))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FetchRequest {
    worker_id: String,
    max_tasks: usize,
    async_response_timeout: Option<u64>,
    topics: Option<Vec<TopicRequest>>,
    /// Priority always decides.
    #[serde(rename = "usePriority")]
    _use_priority: Option<bool>,
    #[serde(flatten)]
    unsupported: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopicRequest {
    topic_name: String,
    lock_duration: u64,
    /// The variables to send. `None` is all of them.
    variables: Option<Vec<String>>,
    include_extension_properties: Option<bool>,
    /// All of a job's variables are its own, and none is a serialized Java object, so these two change nothing.
    #[serde(rename = "localVariables")]
    _local_variables: Option<bool>,
    #[serde(rename = "deserializeValues")]
    _deserialize_values: Option<bool>,
    #[serde(flatten)]
    unsupported: BTreeMap<String, Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LockedTask<'a> {
    id: JobId,
    topic_name: JobType,
    worker_id: &'a str,
    variables: Variables,
    priority: i32,
    lock_expiration_time: String,
    retries: Option<u32>,
    error_message: Option<String>,
    error_details: Option<String>,
    business_key: Option<JobKey>,
    tenant_id: Option<TenantName>,
    /// The workflow that waits for the job, or else the job itself. Clients use these three in their logs.
    process_instance_id: JobId,
    execution_id: JobId,
    activity_id: JobType,
    /// The idempotency key.
    activity_instance_id: Uuid,
    extension_properties: Metadata,
}

/// The body of any call about one task.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReplyRequest {
    worker_id: Option<String>,
    variables: Option<Variables>,
    local_variables: Option<Variables>,
    error_code: Option<String>,
    error_message: Option<String>,
    error_details: Option<String>,
    retries: Option<u32>,
    retry_timeout: Option<u64>,
    #[serde(alias = "lockDuration")]
    new_duration: Option<u64>,
}

async fn fetch_and_lock(State(api): State<Arc<Api>>, body: Body) -> Answer<Response> {
    let request: FetchRequest = body.json()?;
    let topics = request.topics.unwrap_or_default();
    refuse_unsupported(&request.unsupported)?;
    for (name, count, limit) in
        [("maxTasks", request.max_tasks, MOST_TASKS), ("topics", topics.len(), MOST_TOPICS)]
    {
        if count > limit {
            return Err(Failure::invalid(format!("{name} is over the limit of {limit}")));
        }
    }
    let wait = Duration::from_millis(request.async_response_timeout.unwrap_or(0));
    let _place = api.begin_wait("asyncResponseTimeout", wait)?;
    let wanted = topics.iter().map(|topic| {
        refuse_unsupported(&topic.unsupported)?;
        let name = &topic.topic_name;
        let id = api.workers.topic(name).ok_or_else(|| {
            Failure::invalid(format!(
                "there is no topic {name:?}; fusee.handler.TYPE.external=true makes one"
            ))
        })?;
        Ok((id, lock_time("lockDuration", Some(topic.lock_duration))?))
    });
    let (worker, wanted) = (worker_id(&request.worker_id)?, wanted.collect::<Answer<Vec<_>>>()?);
    let tasks = match wanted.is_empty() || request.max_tasks == 0 {
        true => Vec::new(),
        false => {
            let worker_name = request.worker_id.clone();
            let fetch = Fetch { worker, worker_name, topics: wanted.clone(), most: request.max_tasks, wait };
            api.workers.fetch(fetch).await.map_err(|refusal| failure_of(refusal, ""))?
        }
    };
    let locked = tasks.into_iter().map(|task| {
        let asked = wanted.iter().position(|&(topic, _)| topic == task.topic).expect("it was asked for");
        locked_task(task, &topics[asked], &request.worker_id)
    });
    Ok(Json(Vec::from_iter(locked)).into_response())
}

/// A filter that is ignored would give a worker jobs that it has ruled out. Clients send those that they do not use as
/// null, false or empty.
fn refuse_unsupported(members: &BTreeMap<String, Value>) -> Answer<()> {
    let is_set = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        _ => true,
    };
    match members.iter().find(|(_, value)| is_set(value)) {
        Some((name, _)) => {
            Err(Failure::invalid(format!("{name:?} is not supported; jobs are chosen by topic alone")))
        }
        None => Ok(()),
    }
}

fn locked_task<'a>(task: Task, asked: &TopicRequest, worker_id: &'a str) -> LockedTask<'a> {
    let mut variables = variables::of_payload(&task.payload);
    variables.retain(|name, _| asked.variables.as_ref().is_none_or(|names| names.contains(name)));
    let mut error =
        task.last_error.iter().flat_map(|error| error.splitn(2, BEFORE_DETAILS)).map(str::to_owned);
    let locked_until = task.locked_until.to_utc().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
    LockedTask {
        id: task.id,
        topic_name: task.lane.job_type.clone(),
        worker_id,
        variables,
        priority: task.lane.priority,
        lock_expiration_time: locked_until.replace('Z', "+0000"),
        retries: task.retries,
        error_message: error.next(),
        error_details: error.next(),
        business_key: task.business_key,
        tenant_id: task.tenant,
        process_instance_id: task.workflow.unwrap_or(task.id),
        execution_id: task.id,
        activity_id: task.lane.job_type.clone(),
        activity_instance_id: task.idempotency_key,
        extension_properties: match asked.include_extension_properties {
            Some(true) => task.metadata,
            _ => Metadata::new(),
        },
    }
}

async fn reply(
    State(api): State<Arc<Api>>,
    Path((id, verb)): Path<(String, String)>,
    body: Body,
) -> Answer<StatusCode> {
    let request: ReplyRequest = body.json()?;
    let variables =
        variables::to_json([request.variables, request.local_variables].into_iter().flatten().flatten())?;
    let error = |message: String| {
        let details = request.error_details.iter().map(String::as_str).chain(variables.as_deref());
        details.fold(message, |error, details| error + BEFORE_DETAILS + details)
    };
    let verb = match verb.as_str() {
        "complete" => Verb::Complete(variables),
        "failure" => Verb::Fail {
            error: error(request.error_message.unwrap_or_else(|| "the worker gave no reason".to_owned())),
            retries: request.retries,
            delay: request.retry_timeout.map(|millis| Duration::from_millis(millis).min(LONGEST_DELAY)),
        },
        "bpmnError" => {
            let code = request.error_code.ok_or_else(|| Failure::invalid("errorCode is missing"))?;
            let message =
                request.error_message.iter().fold(code, |code, message| format!("{code}: {message}"));
            Verb::Fail { error: error(message), retries: Some(0), delay: None }
        }
        "extendLock" => Verb::Extend(lock_time("newDuration", request.new_duration)?),
        "lock" => Verb::Extend(lock_time("lockDuration", request.new_duration)?),
        "unlock" => Verb::Unlock,
        _ => return Err(Failure::new(StatusCode::NOT_FOUND, format!("the call {verb:?} is not supported"))),
    };
    let worker = match (&request.worker_id, &verb) {
        (None, Verb::Unlock) => None,
        (name, _) => Some(worker_id(name.as_deref().unwrap_or_default())?),
    };
    match api.workers.reply(job_id(&id)?, worker, verb).await {
        Ok(()) | Err(Refusal::NotLocked) => Ok(StatusCode::NO_CONTENT),
        Err(refusal) => Err(failure_of(refusal, &id)),
    }
}

fn worker_id(name: &str) -> Answer<WorkerId> {
    match name.len() {
        1..=MOST_NAME_BYTES => Ok(WorkerId::of(name)),
        _ => Err(Failure::invalid(format!("workerId must have 1 to {MOST_NAME_BYTES} bytes"))),
    }
}

fn lock_time(name: &str, millis: Option<u64>) -> Answer<Duration> {
    let time =
        millis.filter(|&millis| millis > 0).map(|millis| Duration::from_millis(millis).min(LONGEST_DELAY));
    time.ok_or_else(|| Failure::invalid(format!("{name} must be a number of milliseconds above 0")))
}

fn failure_of(refusal: Refusal, id: &str) -> Failure {
    match refusal {
        Refusal::Gone => Failure::new(
            StatusCode::NOT_FOUND,
            format!("there is no task {id}; it may have ended or been cancelled"),
        ),
        Refusal::NotOwner | Refusal::NotLocked => {
            Failure::invalid(format!("the task {id} is not locked by this worker"))
        }
        Refusal::UnknownOwner => Failure::invalid(format!(
            "the task {id} has had other owners or runs at most once, so an unlock must name its workerId"
        )),
        Refusal::ShuttingDown => Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the engine is shutting down"),
        Refusal::Failed(error) => Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}
