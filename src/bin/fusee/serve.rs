//! The dashboard, the HTTP API, `/metrics` and `/health`, for `fusee serve` and `fusee run --listen`.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use fusee::{Access, Api, Client, Dashboard, Engine, Permission, Progress, Settings};
use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::RwLock;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;

use crate::interrupt::Interrupt;
use crate::{BadInput, prometheus};

const DEFAULT_ADDRESS: &str = "127.0.0.1:8080";
/// How long `/health` waits for the database. The data source's own timeout is longer than a health probe waits.
const HEALTH_LIMIT: Duration = Duration::from_secs(3);
/// How often histogram samples are sorted into their buckets. Without that, they would accumulate in memory between
/// scrapes.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// Serve the dashboard, /metrics and /health on this address, and with fusee.api.password the HTTP API. On any but
    /// a loopback address, the dashboard needs fusee.dashboard.password
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    /// A host name that the dashboard accepts, besides localhost and IP addresses. It needs fusee.dashboard.password
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Forbid all changes through the dashboard
    #[arg(long)]
    read_only: bool,
    /// Show no payloads in the dashboard
    #[arg(long)]
    hide_payloads: bool,
}

/// A server that has bound its address but is not serving yet. It is created before the engine opens, because the
/// engine's metrics need the recorder, and because no job should start if the address is in use.
pub struct Server<'a> {
    options: &'a Options,
    listener: TcpListener,
    access: Access,
    has_api: bool,
    metrics: PrometheusHandle,
}

pub fn serve(settings: &Settings, options: &Options) -> anyhow::Result<()> {
    let interrupt = Interrupt::watch()?;
    let address = options.listen.unwrap_or(DEFAULT_ADDRESS.parse()?);
    let server = Server::bind(settings, options, address)?;
    // The workers' jobs need an engine, to pass their keys on, end their joins and fire their timers.
    let engine = server.has_api.then(|| Engine::builder(settings).without_programs().open()).transpose()?;
    let client =
        engine.as_ref().map_or_else(|| Client::connect(settings), |engine| Ok(engine.client().clone()))?;
    let engine = Arc::new(RwLock::new(engine));
    let serving = server.start(client, engine.clone())?;
    interrupt.wait_or(|| false);
    let engine = engine.write().take();
    engine.map(Engine::shutdown);
    serving.shutdown_background();
    Ok(())
}

impl<'a> Server<'a> {
    pub fn bind(settings: &Settings, options: &'a Options, address: SocketAddr) -> anyhow::Result<Self> {
        let has_api = match settings.api_password() {
            Some("") => Err(BadInput(
                "fusee.api.password is empty; give it a value, or remove it to serve no API".to_owned(),
            ))?,
            password => password.is_some(),
        };
        if !has_api && has_external_types(settings) {
            log::warn!(
                "no worker can fetch the jobs of the external types here, because fusee.api.password is not set"
            );
        }
        let access = match settings.dashboard_password() {
            Some("") => Err(BadInput(
                "fusee.dashboard.password is empty; give it a value, or remove it to serve without one"
                    .to_owned(),
            ))?,
            Some(password) => Access::password(password),
            None if has_api && !address.ip().is_loopback() => {
                log::info!(
                    "the dashboard and /metrics are closed, because fusee.dashboard.password is not set"
                );
                Access::check(|_| Permission::Denied)
            }
            None if !address.ip().is_loopback() => {
                Err(needs_password(&format!("{address} is not a loopback address")))?
            }
            None if !options.host.is_empty() => {
                Err(needs_password("--host is for those who come through a proxy"))?
            }
            None => Access::unchecked(),
        };
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let metrics = prometheus::install()?;
        Ok(Self { options, listener, access, has_api, metrics })
    }

    /// Starts serving. The server stops when the returned runtime is dropped.
    pub fn start(self, client: Client, engine: Arc<RwLock<Option<Engine>>>) -> anyhow::Result<Runtime> {
        let Self { options, listener, access, has_api, metrics } = self;
        let api = engine.read().as_ref().filter(|_| has_api).map(Api::new).transpose()?;
        let scrape = {
            let (client, metrics) = (client.clone(), metrics.clone());
            async move || scrape(client, metrics).await
        };
        let mut dashboard = Dashboard::new(client.clone(), access).route("/metrics", get(scrape));
        dashboard = options.host.iter().fold(dashboard, |dashboard, name| dashboard.host(name));
        if options.read_only {
            dashboard = dashboard.read_only();
        }
        if options.hide_payloads {
            dashboard = dashboard.redact(|_, _| "(hidden)".to_owned());
        }
        // `/health` is outside the dashboard's access check, because probes carry no password.
        let router = dashboard.into_router().merge(api.map(Api::into_router).unwrap_or_default()).route(
            "/health",
            get(async move || {
                let is_working = engine.read().iter().all(is_working);
                health(client, is_working).await
            }),
        );

        log::info!("the dashboard is at http://{}/", listener.local_addr()?);
        if has_api {
            log::info!("the workers' API is at http://{}/engine-rest", listener.local_addr()?);
        }
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        runtime.spawn(axum::serve(listener, router).into_future());
        runtime.spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                metrics.run_upkeep();
            }
        });
        Ok(runtime)
    }
}

pub fn has_external_types(settings: &Settings) -> bool {
    let is_external =
        |it: &fusee::Setting| it.key.ends_with(".external") && it.value.eq_ignore_ascii_case("true");
    settings.in_force().iter().any(is_external)
}

fn needs_password(cause: &str) -> BadInput {
    BadInput(format!(
        "{cause}, so it takes a password; set fusee.dashboard.password or fusee.dashboard.passwordFile"
    ))
}

/// Whether the engine makes progress. One that was never started counts as working, since it is meant to run nothing.
fn is_working(engine: &Engine) -> bool {
    let health = engine.health();
    health.is_ok() || health.acquisition == Progress::Stopped
}

async fn health(client: Client, is_working: bool) -> (StatusCode, &'static str) {
    let ask = move || {
        client.now().inspect_err(|error| log::warn!("cannot reach the database for /health: {error}"))
    };
    let answer = tokio::time::timeout(HEALTH_LIMIT, spawn_blocking(ask)).await;
    match (answer, is_working) {
        (Ok(Ok(Ok(_))), false) => (StatusCode::SERVICE_UNAVAILABLE, "the executor makes no progress\n"),
        (Ok(Ok(Ok(_))), _) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the database does not answer\n"),
    }
}

/// Renders `/metrics`. The cluster's gauges use a new recorder for each scrape, so that a queue that has emptied does
/// not keep reporting its last value.
async fn scrape(client: Client, process: PrometheusHandle) -> impl axum::response::IntoResponse {
    let render = move || {
        let status =
            client.status().inspect_err(|error| log::warn!("cannot count the jobs for /metrics: {error}"));
        let cluster = prometheus::render(|| {
            metrics::gauge!("fusee_database_up").set(u8::from(status.is_ok()));
            status.iter().for_each(fusee::Status::record_metrics);
        });
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], process.render() + &cluster)
    };
    spawn_blocking(render).await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or("give an address and a port, such as 127.0.0.1:8080")
}
