//! `fusee run` and `fusee migrate`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fusee::{Engine, Progress, Settings, Tables};
use parking_lot::RwLock;
use serde_json::json;

use crate::interrupt::Interrupt;
use crate::output::Output;
use crate::serve::{self, Server};

/// While the check for idleness keeps failing, its error is logged this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
/// `--until-idle` gives up if the check fails for this long while other queries succeed. That is not an outage, so
/// waiting would not help.
const REFUSAL_LIMIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("dashboard").args(["host", "read_only", "hide_payloads"]).multiple(true).requires("listen"))]
pub struct Options {
    /// End when no job that this instance could run is due, or locked by any instance
    #[arg(long)]
    until_idle: bool,
    #[command(flatten)]
    serving: serve::Options,
}

/// The repeated check of `--until-idle`.
#[derive(Default)]
struct IdleCheck {
    logged_at: Option<Instant>,
    refused_since: Option<Instant>,
}

impl IdleCheck {
    /// During an outage this logs the error and answers "not idle". It fails only if waiting would not help.
    fn is_idle(&mut self, engine: &Engine) -> anyhow::Result<bool> {
        const PROBLEM: &str = "cannot tell whether the instance is idle";
        let error = match engine.is_idle() {
            Ok(is_idle) => {
                self.refused_since = None;
                return Ok(is_idle);
            }
            Err(error) => error,
        };
        if self.logged_at.is_none_or(|at| at.elapsed() >= REMINDER_INTERVAL) {
            self.logged_at = Some(Instant::now());
            log::warn!("{PROBLEM}: {error}; it keeps trying");
        }
        let is_refusal = matches!(error, fusee::Error::Database(_)) && engine.client().now().is_ok();
        self.refused_since = is_refusal.then(|| self.refused_since.unwrap_or_else(Instant::now));
        match self.refused_since {
            Some(since) if since.elapsed() >= REFUSAL_LIMIT => Err(error).context(PROBLEM),
            _ => Ok(false),
        }
    }
}

pub fn run(settings: &Settings, options: &Options) -> anyhow::Result<()> {
    let interrupt = Interrupt::watch()?;
    let server = options
        .serving
        .listen
        .map(|address| Server::bind(settings, &options.serving, address))
        .transpose()?;
    let engine = Engine::builder(settings).open()?;

    log::info!("instance {} is on the tables {}", engine.id(), Tables::new(settings));
    if engine.health().acquisition == Progress::Stopped {
        log::warn!("jobExecutorStarter.startOnSystemStartup is false, so it runs nothing");
    } else if !settings.in_force().iter().any(|setting| setting.key.ends_with(".command"))
        && !serve::has_external_types(settings)
    {
        log::warn!("it has no handlers, so it runs nothing; name a program with fusee.handler.TYPE.command");
    }
    let (client, engine) = (engine.client().clone(), Arc::new(RwLock::new(Some(engine))));
    let serving = server.map(|server| server.start(client, engine.clone())).transpose()?;

    let (mut check, mut is_idle) = (IdleCheck::default(), Ok(false));
    interrupt.wait_or(|| {
        if let Some(engine) = engine.read().as_ref().filter(|_| options.until_idle) {
            is_idle = check.is_idle(engine);
        }
        !matches!(is_idle, Ok(false))
    });
    log::info!("shutting down");
    // The server outlives the engine, so that a failing health probe does not get the process killed while jobs finish.
    let engine = engine.write().take();
    let report = engine.map(Engine::shutdown).unwrap_or_default();
    serving.into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    let held = report.still_running.iter().map(|job| job.id).chain(report.unsaved_ids.iter().copied());
    let held: Vec<_> = held.map(|id| id.to_string()).collect();
    ensure!(
        report.is_clean(),
        "these jobs were still held at shutdown, and will run again: {}",
        held.join(", ")
    );
    is_idle.map(drop)
}

pub fn print_migration(settings: &Settings, from: usize, output: Output) -> anyhow::Result<()> {
    let sql = Tables::new(settings).upgrade_sql(from)?;
    output.show(&json!({ "sql": sql }), || sql.clone())
}

pub fn migrate(settings: &Settings, output: Output) -> anyhow::Result<()> {
    let tables = Tables::new(settings);
    let result = tables.migrate()?.to_string();
    output
        .show(&json!({ "tables": tables.to_string(), "result": result }), || format!("{tables}: {result}\n"))
}
