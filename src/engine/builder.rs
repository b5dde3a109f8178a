//! Puts an engine together from settings, handlers and a database.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use diesel::r2d2::{ConnectionManager, Pool};
use parking_lot::Mutex;

use super::batch::LARGEST_BATCH;
use super::declarations::Declarations;
use super::local_timers::{self, Local};
use super::table_set::TableSets;
use super::{Client, Engine, Handler, Hook, assembly, hook};
use crate::blocking::off_the_runtime;
use crate::config::{Config, HandlerConfig, Settings};
use crate::error::{Error, Result};
use crate::executor::{Registered, Runner};
use crate::job::{JobResult, JobType, ListenerPort, ScheduledTask, Subscription};
use crate::store::{ApplicationPool, DatabaseConnection, Registration};
use crate::timers::{AdoptionHook, MemoryTimers, Ownership, Replication};

/// Collects an engine's handlers. [`Engine::builder`] makes one.
#[must_use]
pub struct EngineBuilder {
    pub(super) settings: Settings,
    handlers: Vec<Handler>,
    hooks: Vec<Arc<dyn Hook>>,
    declarations: Declarations,
    adoption_hook: Option<AdoptionHook>,
    pub(super) pool: Option<ApplicationPool>,
    runs_programs: bool,
}

impl EngineBuilder {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            settings: settings.clone(),
            handlers: Vec::new(),
            hooks: Vec::new(),
            declarations: Declarations::default(),
            adoption_hook: None,
            pool: None,
            runs_programs: true,
        }
    }

    /// Adds the handler for one job type. The programs named in the settings are added by themselves.
    pub fn handler(mut self, handler: Handler) -> Self {
        self.handlers.push(handler);
        self
    }

    /// Leaves the programs that the settings name to other instances.
    pub fn without_programs(self) -> Self {
        Self { runs_programs: false, ..self }
    }

    /// Adds a hook around every job. Of several, the first is the outermost.
    pub fn hook(mut self, hook: impl Hook) -> Self {
        self.hooks.push(Arc::new(hook));
        self
    }

    /// Declares a task, when the engine starts. One of the same name in the settings replaces it.
    pub fn task(mut self, task: ScheduledTask) -> Self {
        self.declarations.tasks.push(task);
        self
    }

    /// Declares a listener port, when the engine starts. One of the same name or queue in the settings replaces it.
    pub fn port(mut self, port: ListenerPort) -> Self {
        self.declarations.ports.push(port);
        self
    }

    /// Declares a durable subscription, when the engine opens. One of the same name in the settings replaces it.
    pub fn subscription(mut self, subscription: Subscription) -> Self {
        self.declarations.subscriptions.push(subscription);
        self
    }

    /// Makes this instance take part in replicating sessions.
    ///
    /// The hook runs when a session has become this instance's, by adoption or by a transfer, and before any of its
    /// timers fires here. It should load the session's state. After an error it is called again.
    pub fn on_adoption(mut self, hook: impl Fn(&Ownership) -> JobResult + Send + Sync + 'static) -> Self {
        self.adoption_hook = Some(Box::new(hook));
        self
    }

    /// Uses the application's pool in place of `fusee.dataSource.url`. It needs room for 2 connections or more.
    ///
    /// The engine takes at most `fusee.dataSource.maxConnections` of them, and returns each as it found it.
    pub fn pool<C: DatabaseConnection>(mut self, pool: Pool<ConnectionManager<C>>) -> Self {
        self.pool = Some(ApplicationPool::new(pool));
        self
    }

    /// Connects, creates or checks the tables, and starts running jobs unless the settings say not to.
    ///
    /// Async handlers run on the tokio runtime that this is called in, or on the engine's own if there is none.
    pub fn open(self) -> Result<Engine> {
        let config = &self.settings.config;
        let (handlers, declarations) =
            (by_job_type(self.handlers, config, self.runs_programs)?, self.declarations.under(config)?);
        let client = Client::new(TableSets::open(config, self.pool, None)?, self.hooks.clone());
        let options = options_by_lower_case(config);
        let handlers = handlers
            .into_iter()
            .map(|(job_type, handler)| register(job_type, handler, config, &options, &client));
        let handlers: Arc<[_]> = handlers.collect::<Result<_>>()?;

        let (store, job_types) =
            (client.store(), assembly::job_types(handlers.iter(), &client.table_sets().main));
        let memory =
            (config.in_memory_threads() > 0).then(|| Arc::new(MemoryTimers::new(job_types, store.clone())));
        let replication = self.adoption_hook.map(|hook| {
            let memory = memory.clone().ok_or_else(local_timers::no_thread)?;
            Result::<_>::Ok(Arc::new(Replication::new(
                store.clone(),
                memory,
                hook,
                config.executor.instance_timeout,
            )))
        });
        let local = client.local().get_or_init({
            let replication = replication.transpose()?;
            || Local { memory, replication }
        });
        let registration = Registration {
            name: config.instance_name.clone(),
            queues: config.queues.clone(),
            schedulers: config
                .running_schedulers()
                .flat_map(|scheduler| config.queues_of(scheduler))
                .collect(),
            job_types: handlers.iter().map(|handler| handler.job_type.clone()).collect(),
            tasks: declarations.tasks.iter().filter_map(|task| task.name.clone().ok()).collect(),
            adopts: local.replication.is_some(),
            timeout: config.executor.instance_timeout,
        };
        declarations.subscribe(&client)?;
        let watchers = self.hooks.into_iter().map(|hook| hook::watcher(hook, client.clone())).collect();
        let specs =
            assembly::specs(client.table_sets(), &handlers, watchers, local.memory.as_ref(), registration)?;
        let engine =
            Engine { client, unstarted: Mutex::new(Some((specs, declarations))), started: OnceLock::new() };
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

fn by_job_type(
    in_code: Vec<Handler>,
    config: &Config,
    runs_programs: bool,
) -> Result<BTreeMap<JobType, Handler>> {
    let programs = config
        .handlers
        .iter()
        .filter(|_| runs_programs)
        .filter_map(|(job_type, options)| Some(Handler::program(job_type, options.command.clone()?)));
    let externals = config.handlers.iter().filter(|(_, options)| options.is_external);
    let mut handlers = BTreeMap::new();
    for handler in
        in_code.into_iter().chain(programs).chain(externals.map(|(name, _)| Handler::external(name)))
    {
        let job_type = handler.job_type.clone()?;
        if handlers.insert(job_type.clone(), handler).is_some() {
            return Err(Error::Invalid(format!(
                "the job type {job_type} has two handlers, in code or in the settings"
            )));
        }
    }
    let handled: HashSet<_> = handlers.keys().map(lower_case).collect();
    let unused =
        config.handlers.iter().filter(|(_, options)| options.command.is_none()).map(|(named, _)| named);
    for named in unused.filter(|named| !handled.contains(&lower_case(named))) {
        log::warn!(
            "fusee.handler.{named} has options but no command, and this engine has no handler for {named}"
        );
    }
    Ok(handlers)
}

/// The settings' handler options that apply to a job type in any letter case.
type OptionsByLowerCase<'a> = HashMap<String, Vec<&'a HandlerConfig>>;

/// A spelling that has a command or is external is a job type of its own, so its options apply to no other spelling.
fn options_by_lower_case(config: &Config) -> OptionsByLowerCase<'_> {
    let mut index = OptionsByLowerCase::new();
    for (named, options) in config.handlers.iter().filter(|(_, it)| it.command.is_none() && !it.is_external) {
        index.entry(lower_case(named)).or_default().push(options);
    }
    index
}

/// Settles a handler's options. The settings win over the code, so that an operator can change one without a release.
fn register(
    job_type: JobType,
    handler: Handler,
    config: &Config,
    in_any_case: &OptionsByLowerCase<'_>,
    client: &Client,
) -> Result<Registered> {
    let table_sets = client.table_sets().all()?;
    if let Some(kind) =
        handler.database.filter(|&kind| table_sets.iter().all(|tables| tables.store.kind() != kind))
    {
        client
            .store()
            .check_kind(kind)
            .map_err(|error| Error::Invalid(format!("the handler for {job_type}: {error}")))?;
    }
    if let Some(most) = handler.batching.map(|it| it.most).filter(|most| !(1..=LARGEST_BATCH).contains(most))
    {
        return Err(Error::Invalid(format!(
            "the handler for {job_type}: a batch has 1 to {LARGEST_BATCH} jobs, not {most}"
        )));
    }
    let runner = (handler.bind)(client.clone());
    let may_share = matches!(runner, Runner::Transactional(_) | Runner::Workflow(_));
    if handler.shares_commits && (!may_share || handler.batching.is_some()) {
        return Err(Error::Invalid(format!(
            "the handler for {job_type}: only a workflow, or a transactional handler for single jobs, can share commits"
        )));
    }
    let other_spellings = in_any_case.get(&lower_case(&job_type)).into_iter().flatten().copied();
    let in_settings = config.handlers.get(&job_type).into_iter().chain(other_spellings);
    let options: Vec<&HandlerConfig> = in_settings.chain([&handler.options]).collect();
    if handler.options.is_external && options.iter().any(|options| options.timeout.is_some()) {
        return Err(Error::Invalid(format!(
            "fusee.handler.{job_type}.timeout does not apply to an external type, whose workers choose their lockDuration"
        )));
    }
    Ok(Registered {
        is_external: handler.options.is_external,
        retry: options
            .iter()
            .find_map(|options| options.retry.clone())
            .unwrap_or_else(|| config.retry.clone()),
        timeout: options.iter().find_map(|options| options.timeout).unwrap_or(config.timeout),
        at_most_once: options.iter().find_map(|options| options.at_most_once).unwrap_or(false),
        shares_commits: handler.shares_commits,
        database: handler.database,
        batching: handler.batching,
        runner,
        job_type,
    })
}

fn lower_case(job_type: &JobType) -> String {
    job_type.as_str().to_ascii_lowercase()
}
