//! The test kit's connections. An r2d2 pool would need a thread, and a temporary database needs no durability.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pool::{Loan, Source};
use crate::config::DataSourceConfig;
use crate::error::Result;
use crate::store::dialect::Dialect;
use crate::store::driver::Driver;
use crate::store::session::Scope;

type Idle = Arc<Mutex<Vec<Box<dyn Driver>>>>;

pub(super) struct Shelf {
    idle: Idle,
    dialect: &'static dyn Dialect,
    config: DataSourceConfig,
}

impl Shelf {
    pub fn new(dialect: &'static dyn Dialect, config: DataSourceConfig) -> Self {
        Self { idle: Idle::default(), dialect, config }
    }

    fn connect(&self) -> Result<Box<dyn Driver>> {
        let mut driver = self.dialect.connect(&self.config)?;
        driver.batch_execute("PRAGMA synchronous = OFF")?;
        Ok(driver)
    }
}

impl Source for Shelf {
    fn lend(&self, _: &Scope, _: Duration) -> Result<Box<dyn Loan>> {
        let driver = self.idle.lock().pop().map_or_else(|| self.connect(), Ok)?;
        Ok(Box::new((driver, self.idle.clone())))
    }
}

impl Loan for (Box<dyn Driver>, Idle) {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut *self.0
    }

    fn give_back(self: Box<Self>) {
        self.1.lock().push(self.0);
    }
}
