//! The test kit's connections. An r2d2 pool would need a thread, and a temporary database needs no durability.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::checkout::Checkout;
use super::pool::{Loan, Source};
use crate::error::Result;
use crate::store::dialect::Dialect;
use crate::store::driver::Driver;
use crate::store::endpoint::Endpoint;
use crate::store::session::{Scope, Session};

type Idle = Arc<Mutex<Vec<Box<dyn Driver>>>>;

pub(super) struct Shelf {
    idle: Idle,
    dialect: &'static dyn Dialect,
    endpoint: Arc<Endpoint>,
}

impl Shelf {
    pub fn new(dialect: &'static dyn Dialect, endpoint: Arc<Endpoint>) -> Self {
        Self { idle: Idle::default(), dialect, endpoint }
    }

    fn connect(&self) -> Result<Box<dyn Driver>> {
        let mut driver = self.dialect.connect(&self.endpoint)?;
        driver.batch_execute("PRAGMA synchronous = OFF")?;
        Ok(driver)
    }
}

impl Source for Shelf {
    fn lend(&self, _: &Scope, _: Duration, _: &Arc<Checkout>) -> Result<Box<dyn Loan>> {
        let driver = self.idle.lock().pop().map_or_else(|| self.connect(), Ok)?;
        Ok(Box::new((driver, self.idle.clone())))
    }
}

impl Loan for (Box<dyn Driver>, Idle) {
    fn session<'a>(&'a mut self, scope: &'a Scope) -> Session<'a> {
        Session::new(&mut *self.0, scope)
    }

    fn give_back(self: Box<Self>) {
        self.1.lock().push(self.0);
    }
}
