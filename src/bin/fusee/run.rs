//! `fusee run` and `fusee migrate`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::ensure;
use fusee::{Engine, Migration, Progress, Settings, Tables};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::output::Output;

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    /// End when no job that this instance could run is due, or locked by any instance
    #[arg(long)]
    until_idle: bool,
}

/// Whether SIGTERM or Ctrl-C has come. A second one ends the process at once.
#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn watch() -> std::io::Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

pub fn run(settings: &Settings, options: &Options) -> anyhow::Result<()> {
    let interrupt = Interrupt::watch()?;
    let engine = Engine::builder(settings).open()?;
    log::info!("instance {} is on the tables {}", engine.id(), Tables::new(settings));
    if engine.health().acquisition == Progress::Stopped {
        log::warn!("jobExecutorStarter.startOnSystemStartup is false, so it runs nothing");
    } else if !settings.in_force().iter().any(|setting| setting.key.ends_with(".command")) {
        log::warn!("it has no handlers, so it runs nothing; name a program with fusee.handler.TYPE.command");
    }
    // An outage is no reason to end: the engine logs it and carries on.
    while !(interrupt.has_come() || options.until_idle && engine.is_idle().unwrap_or(false)) {
        std::thread::sleep(CHECK_INTERVAL);
    }
    log::info!("shutting down");
    ensure!(engine.shutdown().is_clean(), "some jobs were still held at shutdown");
    Ok(())
}

pub fn migrate(settings: &Settings, print: bool, output: Output) -> anyhow::Result<()> {
    let tables = Tables::new(settings);
    if print {
        let sql = tables.creation_sql()?;
        return output.show(&json!({ "sql": sql }), || sql.clone());
    }
    let result = match tables.migrate()? {
        Migration::Created => "created",
        Migration::Upgraded => "upgraded",
        Migration::UpToDate => "up to date",
    };
    output
        .show(&json!({ "tables": tables.to_string(), "result": result }), || format!("{tables}: {result}\n"))
}
