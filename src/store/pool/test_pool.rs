//! The test kit's connections. An r2d2 pool would need a thread, and a temporary database needs no durability.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Result;
use crate::store::conn::backend::Backend;
use crate::store::conn::endpoint::Endpoint;
use crate::store::conn::{Conn, Scope};
use crate::store::pool::checkout::Checkout;
use crate::store::pool::sources::{Loan, Source};
use crate::store::sql::driver::Driver;

type Idle = Arc<Mutex<Vec<Box<dyn Driver>>>>;

pub(super) struct TestPool {
    idle: Idle,
    backend: &'static dyn Backend,
    endpoint: Arc<Endpoint>,
}

impl TestPool {
    pub fn new(backend: &'static dyn Backend, endpoint: Arc<Endpoint>) -> Self {
        Self { idle: Idle::default(), backend, endpoint }
    }

    fn connect(&self) -> Result<Box<dyn Driver>> {
        let mut driver = self.backend.connect(&self.endpoint)?;
        driver.batch_execute("PRAGMA synchronous = OFF")?;
        Ok(driver)
    }
}

impl Source for TestPool {
    fn lend(&self, _: &Scope, _: Duration, _: &Arc<Checkout>) -> Result<Box<dyn Loan>> {
        let driver = self.idle.lock().pop().map_or_else(|| self.connect(), Ok)?;
        Ok(Box::new((driver, self.idle.clone())))
    }
}

impl Loan for (Box<dyn Driver>, Idle) {
    fn conn<'a>(&'a mut self, scope: &'a Scope) -> Conn<'a> {
        Conn::new(&mut *self.0, scope)
    }

    fn give_back(self: Box<Self>) {
        self.1.lock().push(self.0);
    }
}
