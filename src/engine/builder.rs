//! Puts an engine together from settings, handlers and a database.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use diesel::r2d2::{ConnectionManager, Pool};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{Client, Engine, Handler, off_the_runtime};
use crate::config::{Config, HandlerConfig, Settings};
use crate::error::{Error, Result};
use crate::executor::{Blueprint, Registered};
use crate::job::JobType;
use crate::store::{ApplicationPool, Connection};

/// Collects an engine's handlers. [`Engine::builder`] makes one.
#[must_use]
pub struct EngineBuilder {
    settings: Settings,
    handlers: Vec<Handler>,
    pool: Option<ApplicationPool>,
}

impl EngineBuilder {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { settings: settings.clone(), handlers: Vec::new(), pool: None }
    }

    /// Adds the handler for one job type. The programs named in the settings are added by themselves.
    pub fn handler(mut self, handler: Handler) -> Self {
        self.handlers.push(handler);
        self
    }

    /// Uses the application's pool in place of `fusee.dataSource.url`. It needs room for 2 connections or more.
    ///
    /// The engine takes at most `fusee.dataSource.maxConnections` of them, and returns each as it found it.
    pub fn pool<C: Connection>(mut self, pool: Pool<ConnectionManager<C>>) -> Self {
        self.pool = Some(ApplicationPool::new(pool));
        self
    }

    /// Connects, creates or checks the tables, and starts running jobs unless the settings say not to.
    ///
    /// Async handlers run on the tokio runtime that this is called in, or on the engine's own if there is none.
    pub fn open(self) -> Result<Engine> {
        let config = &self.settings.config;
        let handlers = by_job_type(self.handlers, config)?;
        let client = Client::open(config, &config.data_source, self.pool)?;
        let handlers =
            handlers.into_iter().map(|(job_type, handler)| register(job_type, handler, config, &client));
        let blueprint = Blueprint {
            handlers: handlers.collect::<Result<_>>()?,
            config: config.executor.clone(),
            instance_name: config.instance_name.clone(),
            store: client.store().clone(),
            wakeups: client.wakeups().clone(),
            runtime: Handle::try_current().ok(),
        };
        let engine = Engine { client, blueprint: Mutex::new(Some(blueprint)), executor: OnceLock::new() };
        if config.start_on_open {
            engine.start()?;
        }
        Ok(engine)
    }

    /// [`EngineBuilder::open`] for async code.
    pub async fn open_async(self) -> Result<Engine> {
        off_the_runtime(|| self.open()).await
    }
}

fn by_job_type(in_code: Vec<Handler>, config: &Config) -> Result<BTreeMap<JobType, Handler>> {
    let programs = config
        .handlers
        .iter()
        .filter_map(|(job_type, options)| Some(Handler::program(job_type, options.command.clone()?)));
    let mut handlers = BTreeMap::new();
    for handler in in_code.into_iter().chain(programs) {
        let job_type = handler.job_type.clone()?;
        if handlers.insert(job_type.clone(), handler).is_some() {
            return Err(Error::Invalid(format!(
                "the job type {job_type} has two handlers, in code or in the settings"
            )));
        }
    }
    let is_handled = |named: &JobType| handlers.keys().any(|job_type| same_but_for_case(job_type, named));
    for named in config.handlers.keys().filter(|named| !is_handled(named)) {
        log::warn!(
            "fusee.handler.{named} has options but no command, and this engine has no handler for {named}"
        );
    }
    Ok(handlers)
}

/// The settings win over the code, so that an operator can change an option without a release.
fn register(job_type: JobType, handler: Handler, config: &Config, client: &Client) -> Result<Registered> {
    if let Some(kind) = handler.database {
        client
            .store()
            .check_kind(kind)
            .map_err(|error| Error::Invalid(format!("the handler for {job_type}: {error}")))?;
    }
    // Keys match in any letter case, unless the other spelling is a program of its own.
    let other_spellings = config
        .handlers
        .iter()
        .filter(|(named, options)| options.command.is_none() && same_but_for_case(named, &job_type));
    let in_settings =
        config.handlers.get(&job_type).into_iter().chain(other_spellings.map(|(_, options)| options));
    let options: Vec<&HandlerConfig> = in_settings.chain([&handler.options]).collect();
    Ok(Registered {
        retry: options
            .iter()
            .find_map(|options| options.retry.clone())
            .unwrap_or_else(|| config.retry.clone()),
        timeout: options.iter().find_map(|options| options.timeout).unwrap_or(config.timeout),
        at_most_once: options.iter().find_map(|options| options.at_most_once).unwrap_or(false),
        runner: (handler.bind)(client.clone()),
        job_type,
    })
}

fn same_but_for_case(a: &JobType, b: &JobType) -> bool {
    a.as_str().eq_ignore_ascii_case(b.as_str())
}
