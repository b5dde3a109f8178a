//! The HTTP API, on `fusee serve` and nested in an application's router.

pub mod clients;
pub mod producers;
pub mod rules;
pub mod workers;

use std::time::Duration;

use fusee::{Api, Engine, EngineBuilder, JobId, NewJob};
use serde_json::{Value, json};

use crate::support::web::send;
use crate::support::{Db, QUICK_POLLS, Setting};

const PASSWORD: Setting<'_> = ("fusee.api.password", "open sesame");
const EXTERNAL: [Setting<'_>; 3] =
    [PASSWORD, ("fusee.handler.resize.external", "true"), ("fusee.handler.crop.external", "true")];
const PATIENCE: Duration = Duration::from_secs(60);
const MINUTE: u64 = 60_000;

/// An application that has nested the API.
struct App {
    remote: Remote,
    engine: Option<Engine>,
    _runtime: tokio::runtime::Runtime,
}

/// Where the API is.
#[derive(Clone)]
struct Remote(String);

impl App {
    fn start(db: &Db, settings: &[Setting<'_>]) -> Self {
        Self::of(db.builder("a", &[&QUICK_POLLS[..], &EXTERNAL, settings].concat()))
    }

    fn of(builder: EngineBuilder) -> Self {
        let (engine, runtime) = (builder.open().unwrap(), tokio::runtime::Runtime::new().unwrap());
        let router = axum::Router::new().nest("/nested", Api::new(&engine).unwrap().into_router());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let remote = Remote(format!("http://{}/nested", listener.local_addr().unwrap()));
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { remote, engine: Some(engine), _runtime: runtime }
    }
}

impl std::ops::Deref for App {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}

impl Remote {
    fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
        let headers = [headers, &[("authorization", "Bearer open sesame")]].concat();
        let reply = send(method, &format!("{}/{path}", self.0), &headers, body);
        (reply.status, serde_json::from_str(&reply.text).unwrap_or_default())
    }

    fn try_fetch(&self, request: Value) -> (u16, Value) {
        self.send("POST", "engine-rest/external-task/fetchAndLock", &[], &request.to_string())
    }

    #[track_caller]
    fn fetch(&self, worker: &str, most: usize, lock_millis: u64, wait_millis: u64) -> Vec<Value> {
        match self.try_fetch(fetch_request(worker, most, lock_millis, wait_millis)) {
            (200, Value::Array(tasks)) => tasks,
            other => panic!("{other:?}"),
        }
    }

    /// Waits for one task.
    #[track_caller]
    fn next(&self, worker: &str, lock_millis: u64) -> Value {
        self.fetch(worker, 1, lock_millis, MINUTE).pop().expect("a task within a minute")
    }

    fn reply(&self, id: JobId, verb: &str, worker: &str, mut body: Value) -> u16 {
        body["workerId"] = worker.into();
        self.send("POST", &format!("engine-rest/external-task/{id}/{verb}"), &[], &body.to_string()).0
    }

    #[track_caller]
    fn complete(&self, id: JobId, worker: &str) {
        assert_eq!(self.reply(id, "complete", worker, json!({})), 204);
    }
}

fn fetch_request(worker: &str, most: usize, lock_millis: u64, wait_millis: u64) -> Value {
    let topics = ["resize", "crop"].map(|name| json!({ "topicName": name, "lockDuration": lock_millis }));
    json!({ "workerId": worker, "maxTasks": most, "asyncResponseTimeout": wait_millis, "topics": topics })
}

fn resize(n: u32) -> NewJob {
    NewJob::from_json("resize", json!({ "n": n }).to_string())
}

fn id_of(task: &Value) -> JobId {
    task["id"].as_str().unwrap().parse().unwrap()
}

fn numbers(tasks: &[Value]) -> Vec<u64> {
    tasks.iter().map(|task| task["variables"]["n"]["value"].as_u64().unwrap()).collect()
}

fn result_of(db: &Db, id: JobId) -> fusee::Result<Value> {
    db.client().wait_for(id, PATIENCE)
}
