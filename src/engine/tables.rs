//! Installs and removes the tables, apart from running an engine.

use std::fmt;

use crate::config::{DataSourceConfig, Settings};
use crate::error::Result;
use crate::store::{Migration, Store};

/// The tables that the settings name: one prefix in one database. It displays as that, without any password.
pub struct Tables(Settings);

impl Tables {
    /// Names the tables, and does not connect yet.
    pub fn new(settings: &Settings) -> Self {
        Self(settings.clone())
    }

    /// Creates or upgrades them, whatever `fusee.dataSource.createTables` says. Many processes may do so at once.
    pub fn migrate(&self) -> Result<Migration> {
        self.connect(true)?.prepare_tables()
    }

    /// The SQL that creates them in an empty database, for those who apply it themselves. It needs no connection.
    pub fn creation_sql(&self) -> Result<String> {
        Store::installation_script(&self.0.config.data_source)
    }

    /// Drops them, with every job in them.
    pub fn remove(&self) -> Result<()> {
        self.connect(false)?.remove_tables()
    }

    fn connect(&self, create_tables: bool) -> Result<Store> {
        let config = &self.0.config;
        let source = DataSourceConfig { create_tables, ..config.data_source.clone() };
        Store::connect(&source, None, source.timeout)
    }
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = &self.0.config.data_source;
        write!(f, "{}* in {}", source.table_prefix, source.url)
    }
}
