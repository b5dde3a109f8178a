//! A server for the HTTP API on loopback, and its workers' connections.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;
use axum::body::Bytes;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use fusee::{Api, Engine, JobId};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

use crate::Sources;

const TASKS_PER_FETCH: usize = 100;
/// A fetch waits this long, so that a worker soon notices when the others have done the last jobs.
const WAIT_MILLIS: u64 = 100;

#[derive(Deserialize)]
pub struct Task<V> {
    pub id: JobId,
    pub variables: V,
}

/// It serves on a thread of its own until it is dropped. Its route `/empty` does nothing.
pub struct Server {
    pub runtime: Runtime,
    address: SocketAddr,
    password: String,
}

/// One worker's connection.
pub struct Worker {
    name: String,
    sender: SendRequest<Full<Bytes>>,
    authorization: String,
}

/// Gives a job type to HTTP workers, and returns their password. The handlers' settings are then read, so the engine
/// must be built without programs.
pub fn declare(sources: &mut Sources, job_type: &str) -> String {
    let password = format!("{:032x}", fastrand::u128(..));
    sources.ignore.retain(|prefix| prefix != "fusee.handler.");
    sources.set.extend([
        format!("fusee.api.password={password}"),
        format!("fusee.handler.{job_type}.external=true"),
    ]);
    password
}

impl Server {
    pub fn start(engine: &Engine, password: String) -> anyhow::Result<Self> {
        let router =
            Api::new(engine)?.into_router().route("/empty", post(async |_: Bytes| StatusCode::NO_CONTENT));
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let address = listener.local_addr()?;
        runtime.spawn(axum::serve(listener, router).into_future());
        Ok(Self { runtime, address, password })
    }

    pub async fn connect(&self, number: usize) -> anyhow::Result<Worker> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let name = format!("worker-{}-{number}", std::process::id());
        Ok(Worker { name, sender, authorization: format!("Bearer {}", self.password) })
    }
}

impl Worker {
    pub async fn post(&mut self, path: &str, mut body: Value) -> anyhow::Result<Bytes> {
        body["workerId"] = self.name.as_str().into();
        let request =
            Request::post(path).header("host", "localhost").header("authorization", &self.authorization);
        self.sender.ready().await?;
        let answer = self.sender.send_request(request.body(body.to_string().into())?).await?;
        let (status, body) = (answer.status(), answer.collect().await?.to_bytes());
        ensure!(status.is_success(), "{path} has answered {status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    pub async fn fetch<V: DeserializeOwned>(
        &mut self,
        job_type: &str,
        lock_time: Duration,
    ) -> anyhow::Result<Vec<Task<V>>> {
        let topics = [json!({ "topicName": job_type, "lockDuration": lock_time.as_millis() as u64 })];
        let fetch =
            json!({ "maxTasks": TASKS_PER_FETCH, "asyncResponseTimeout": WAIT_MILLIS, "topics": topics });
        Ok(serde_json::from_slice(&self.post("/engine-rest/external-task/fetchAndLock", fetch).await?)?)
    }

    pub async fn complete(&mut self, id: JobId, body: Value) -> anyhow::Result<()> {
        self.post(&format!("/engine-rest/external-task/{id}/complete"), body).await.map(drop)
    }

    /// Completes each task with its own variables, for ever. Calls fail while the database is down, and their jobs then come back.
    pub async fn echo(mut self, job_type: &str, lock_time: Duration) {
        loop {
            let Ok(tasks) = self.fetch::<Value>(job_type, lock_time).await else {
                tokio::time::sleep(Duration::from_millis(WAIT_MILLIS)).await;
                continue;
            };
            for Task { id, variables } in tasks {
                let _ = self.complete(id, json!({ "variables": variables })).await;
            }
        }
    }
}
