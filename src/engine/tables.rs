//! Installs and removes the tables, apart from running an engine.

use std::fmt;

use super::table_set::TableSets;
use crate::config::{DataSourceConfig, Settings};
use crate::error::Result;
use crate::job::InstanceId;
use crate::store::{Migration, Store};

/// The tables that the settings name: the engine's, and its schedulers'. It displays as a list of them, without any password.
#[derive(Clone)]
pub struct Tables(Settings);

impl Tables {
    /// Names the tables, and does not connect yet.
    pub fn new(settings: &Settings) -> Self {
        Self(settings.clone())
    }

    /// Creates or upgrades them, whatever `fusee.dataSource.createTables` says. Many processes may do so at
    /// once. It also stores the subscriptions in the settings, so that they miss no message.
    pub fn migrate(&self) -> Result<Migration> {
        let table_sets = TableSets::open(&self.0.config, None, Some(true))?.all()?;
        self.0
            .config
            .subscriptions
            .values()
            .cloned()
            .try_for_each(|declared| table_sets[0].store.subscribe(declared))?;
        Ok(table_sets
            .iter()
            .map(|tables| tables.migration)
            .find(|&done| done != Migration::UpToDate)
            .unwrap_or(Migration::UpToDate))
    }

    /// The SQL that creates them in an empty database, for those who apply it themselves. It needs no connection.
    pub fn creation_sql(&self) -> Result<String> {
        self.upgrade_sql(0)
    }

    /// As [`Tables::creation_sql`], for tables that are at this schema version. The changelog gives each release's.
    pub fn upgrade_sql(&self, from: usize) -> Result<String> {
        let scripts = self.sources().into_iter().map(|source| {
            Ok(format!("-- {}\n{}", describe(&source), Store::migration_script(&source, from)?))
        });
        scripts.collect::<Result<Vec<_>>>().map(|scripts| scripts.join("\n"))
    }

    /// Drops them, with every job in them.
    pub fn remove(&self) -> Result<()> {
        self.sources().into_iter().try_for_each(|source| {
            let source = DataSourceConfig { create_tables: false, ..source };
            Store::connect(&source, None, &self.0.config.executor, InstanceId::generate())?.remove_tables()
        })
    }

    fn sources(&self) -> Vec<DataSourceConfig> {
        let config = &self.0.config;
        let mut sources = vec![config.data_source.clone()];
        for source in config.schedulers.values().map(|scheduler| config.data_source_of(scheduler)) {
            if !sources.iter().any(|known| describe(known) == describe(&source)) {
                sources.push(source);
            }
        }
        sources
    }
}

fn describe(source: &DataSourceConfig) -> String {
    format!("{}* in {}", source.table_prefix, source.url.to_string().escape_debug())
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sources().iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}
