//! Where connections come from: the engine's own r2d2 pool, or the application's.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use diesel::r2d2::{ConnectionManager, Pool, PooledConnection};
use parking_lot::Mutex;
use scheduled_thread_pool::{OnPoolDropBehavior, ScheduledThreadPool};

use crate::config::{DataSourceConfig, DatabaseKind};
use crate::error::{Error, Result};
use crate::store::dialect::Dialect;
use crate::store::driver::{DatabaseConnection, Driver};
use crate::store::session::{Scope, Session};

/// A connection that was in use this recently is not tested first. The default polls keep one within it.
const TRUSTED_FOR: Duration = Duration::from_millis(1200);
/// Room for connections that are stuck in abandoned calls. The gate holds the live ones to the setting.
const SPARE_SLOTS: u32 = 1000;

pub(crate) trait Source: Send + Sync {
    fn lend(&self, scope: &Scope, timeout: Duration) -> Result<Box<dyn Loan>>;

    /// One connection has gone silent, so the idle ones may have too.
    fn distrust_idle(&self) {}
}

/// A connection on loan. Unless it is given back it is closed, because it may be dead or have turned read-only.
pub(crate) trait Loan: Send {
    fn driver(&mut self) -> &mut dyn Driver;
    fn give_back(self: Box<Self>);
}

/// An application's r2d2 pool.
pub(crate) struct ApplicationPool {
    pub kind: DatabaseKind,
    pub size: usize,
    pub source: Arc<dyn Source>,
}

impl ApplicationPool {
    pub fn new<C: DatabaseConnection>(pool: Pool<ConnectionManager<C>>) -> Self {
        Self { kind: C::KIND, size: pool.max_size() as usize, source: Arc::new(pool) }
    }
}

impl<C: DatabaseConnection> Source for Pool<ConnectionManager<C>> {
    fn lend(&self, scope: &Scope, timeout: Duration) -> Result<Box<dyn Loan>> {
        let connection = self.get_timeout(timeout).map_err(|error| Error::Connect {
            database: format!("{} through the application's pool", C::KIND),
            cause: crate::config::without_passwords(&error.to_string()),
        })?;
        let mut loan = Box::new(Borrowed { connection, undo: None, is_fit: false });
        let session = &mut Session::new(loan.driver(), scope);
        loan.undo = session.dialect.borrow(session, timeout)?;
        Ok(loan)
    }
}

struct Borrowed<C: DatabaseConnection> {
    connection: PooledConnection<ConnectionManager<C>>,
    undo: Option<String>,
    is_fit: bool,
}

impl<C: DatabaseConnection> Loan for Borrowed<C> {
    fn driver(&mut self) -> &mut dyn Driver {
        (*self.connection).driver().0
    }

    fn give_back(mut self: Box<Self>) {
        self.is_fit = self.undo.take().is_none_or(|undo| self.driver().batch_execute(&undo).is_ok());
    }
}

impl<C: DatabaseConnection> Drop for Borrowed<C> {
    /// diesel's manager closes a connection that comes back inside a transaction. It has no other way to be asked.
    fn drop(&mut self) {
        if !self.is_fit && !self.driver().is_unfinished() {
            let _ = self.driver().batch_execute("ROLLBACK");
            let _ = self.driver().begin(None);
        }
    }
}

pub(super) struct OwnPool {
    slots: Pool<Slots>,
    dialect: &'static dyn Dialect,
    config: DataSourceConfig,
    distrusted_before: Mutex<Instant>,
}

/// r2d2 connects in the background and reports a failure only after its whole timeout. So it pools empty slots, and
/// the borrower connects, which gives it the real error at once.
struct Slots;

type Slot = Option<(Box<dyn Driver>, Instant)>;

impl r2d2::ManageConnection for Slots {
    type Connection = Slot;
    type Error = Infallible;

    fn connect(&self) -> Result<Slot, Infallible> {
        Ok(None)
    }

    fn is_valid(&self, _: &mut Slot) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, slot: &mut Slot) -> bool {
        slot.is_none()
    }
}

impl OwnPool {
    pub fn new(dialect: &'static dyn Dialect, config: DataSourceConfig) -> Self {
        let housekeeper = ScheduledThreadPool::builder()
            .num_threads(1)
            .thread_name_pattern("fusee-r2d2")
            .on_drop_behavior(OnPoolDropBehavior::DiscardPendingScheduled);
        let slots = Pool::builder()
            .max_size(config.max_connections as u32 + SPARE_SLOTS)
            .min_idle(Some(0))
            .thread_pool(Arc::new(housekeeper.build()))
            .build_unchecked(Slots);
        Self { slots, dialect, config, distrusted_before: Mutex::new(Instant::now()) }
    }
}

impl Source for OwnPool {
    fn lend(&self, _: &Scope, timeout: Duration) -> Result<Box<dyn Loan>> {
        let mut slot = self.slots.get_timeout(timeout).map_err(|_| Error::Busy(timeout))?;
        let distrusted_before = *self.distrusted_before.lock();
        let alive = slot.take().and_then(|(mut driver, used_at)| {
            (used_at >= distrusted_before && (used_at.elapsed() < TRUSTED_FOR || driver.answers()))
                .then_some(driver)
        });
        let driver = alive.map_or_else(|| self.dialect.connect(&self.config), Ok)?;
        Ok(Box::new(Own { driver, slot }))
    }

    fn distrust_idle(&self) {
        *self.distrusted_before.lock() = Instant::now();
    }
}

struct Own {
    driver: Box<dyn Driver>,
    slot: r2d2::PooledConnection<Slots>,
}

impl Loan for Own {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut *self.driver
    }

    fn give_back(mut self: Box<Self>) {
        if !self.driver.is_unfinished() {
            *self.slot = Some((self.driver, Instant::now()));
        }
    }
}
