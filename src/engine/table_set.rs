//! The sets of tables that one client works on: the engine's own, and those of its schedulers.

use std::sync::Arc;

use parking_lot::Mutex;

use super::enqueuer::Enqueuer;
use crate::config::{Config, DataSourceConfig, SchedulerConfig};
use crate::error::{Error, Result};
use crate::executor::Wakeups;
use crate::job::InstanceId;
use crate::store::{ApplicationPool, Migration, Store};

/// One prefix on one data source.
pub(super) struct TableSet {
    /// `None` is the engine's own.
    pub data_source: Option<String>,
    pub prefix: String,
    /// Whether it opened its data source's connections, and so may keep one of them to listen on.
    pub is_first_on_source: bool,
    pub migration: Migration,
    pub store: Arc<Store>,
    pub wakeups: Arc<Wakeups>,
    pub enqueuer: Enqueuer,
}

pub(super) struct TableSets {
    pub config: Arc<Config>,
    pub main: Arc<TableSet>,
    /// Overrides each data source's `createTables`.
    create_tables: Option<bool>,
    /// Opened when first needed, so that a producer of jobs does not depend on the schedulers' databases.
    open: Mutex<Vec<Arc<TableSet>>>,
}

impl TableSets {
    pub fn open(
        config: &Arc<Config>,
        pool: Option<ApplicationPool>,
        create_tables: Option<bool>,
    ) -> Result<Self> {
        let source = DataSourceConfig {
            create_tables: create_tables.unwrap_or(config.data_source.create_tables),
            ..config.data_source.clone()
        };
        let store = Store::connect(&source, pool, &config.executor, InstanceId::generate())?;
        let main = TableSet::open(None, &source.table_prefix, true, store, config)?;
        Ok(Self { config: config.clone(), open: Mutex::new(vec![main.clone()]), main, create_tables })
    }

    /// A scheduler by name, or else the default one.
    pub fn scheduler(&self, name: Option<&str>) -> Result<&SchedulerConfig> {
        self.config.scheduler(name)
    }

    pub fn of(&self, scheduler: &SchedulerConfig) -> Result<Arc<TableSet>> {
        let source = self.config.data_source_of(scheduler);
        let source =
            DataSourceConfig { create_tables: self.create_tables.unwrap_or(source.create_tables), ..source };
        let mut open = self.open.lock();
        let mut on_source = open.iter().filter(|tables| tables.data_source == scheduler.data_source);
        if let Some(tables) = on_source.clone().find(|tables| tables.prefix == source.table_prefix) {
            return Ok(tables.clone());
        }
        let neighbour = on_source.next();
        let store = match neighbour {
            Some(neighbour) => neighbour.store.with_prefix(&source.table_prefix),
            None => Store::connect(&source, None, &self.config.executor, self.main.store.instance())?,
        };
        let tables = TableSet::open(
            scheduler.data_source.clone(),
            &source.table_prefix,
            neighbour.is_none(),
            store,
            &self.config,
        )?;
        open.push(tables.clone());
        Ok(tables)
    }

    /// The engine's own first.
    pub fn all(&self) -> Result<Vec<Arc<TableSet>>> {
        self.config.schedulers.values().try_for_each(|scheduler| self.of(scheduler).map(drop))?;
        Ok(self.open.lock().clone())
    }
}

impl TableSet {
    fn open(
        data_source: Option<String>,
        prefix: &str,
        is_first_on_source: bool,
        store: Store,
        config: &Config,
    ) -> Result<Arc<Self>> {
        let (migration, store, wakeups) =
            (store.prepare_tables()?, Arc::new(store), Arc::<Wakeups>::default());
        config.executor.history.map(|keep| store.declare_history(keep, false)).transpose()?;
        let enqueuer = Enqueuer::start(store.clone(), wakeups.clone())?;
        Ok(Self {
            data_source,
            prefix: prefix.to_owned(),
            is_first_on_source,
            migration,
            store,
            wakeups,
            enqueuer,
        }
        .into())
    }

    /// A caller's connection is to the engine's own data source.
    pub fn check_reachable_by_caller(&self) -> Result<()> {
        self.data_source.clone().map_or(Ok(()), |name| Err(Error::OtherDataSource(name)))
    }
}
