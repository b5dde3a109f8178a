//! Where connections come from: the engine's own r2d2 pool, or the application's.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use diesel::r2d2::{ConnectionManager, Pool};
use scheduled_thread_pool::{OnPoolDropBehavior, ScheduledThreadPool};

use crate::config::{DataSourceConfig, DatabaseKind};
use crate::error::{Error, Result};
use crate::store::dialect::Dialect;
use crate::store::driver::{Connection, Driver};
use crate::store::session::{Scope, Session};

/// A connection that was in use this recently is not tested first.
const TRUSTED_FOR: Duration = Duration::from_millis(500);
/// Room for connections that are stuck in abandoned calls. The gate holds the live ones to the setting.
const SPARE_SLOTS: u32 = 1000;

/// Works on a connection, and says whether it is fit to be used again.
pub(super) type Use<'a> = &'a mut dyn FnMut(&mut Session<'_>) -> bool;

pub(crate) trait Source: Send + Sync {
    fn lend(&self, scope: &Scope, timeout: Duration, work: Use<'_>) -> Result<()>;
}

/// An application's r2d2 pool.
pub(crate) struct ApplicationPool {
    pub kind: DatabaseKind,
    pub size: usize,
    pub source: Arc<dyn Source>,
}

impl ApplicationPool {
    pub fn new<C: Connection>(pool: Pool<ConnectionManager<C>>) -> Self {
        Self { kind: C::KIND, size: pool.max_size() as usize, source: Arc::new(pool) }
    }
}

impl<C: Connection> Source for Pool<ConnectionManager<C>> {
    fn lend(&self, scope: &Scope, timeout: Duration, work: Use<'_>) -> Result<()> {
        let mut connection = self.get_timeout(timeout).map_err(|error| Error::Connect {
            database: format!("{} through the application's pool", C::KIND),
            cause: crate::config::without_passwords(&error.to_string()),
        })?;
        let session = &mut Session::new((*connection).driver().0, scope);
        let undo = session.dialect.borrow(session, timeout)?;
        let is_fit = work(session) && undo.is_none_or(|undo| session.run_script(&undo).is_ok());
        if !is_fit {
            // diesel's manager closes a connection that comes back inside a transaction. It has no other way to ask.
            let _ = session.driver.begin(None);
        }
        Ok(())
    }
}

pub(super) struct OwnPool {
    slots: Pool<Slots>,
    dialect: &'static dyn Dialect,
    config: DataSourceConfig,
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
        Self { slots, dialect, config }
    }
}

impl Source for OwnPool {
    fn lend(&self, scope: &Scope, timeout: Duration, work: Use<'_>) -> Result<()> {
        let mut slot = self.slots.get_timeout(timeout).map_err(|_| Error::Busy(timeout))?;
        let alive = slot.take().and_then(|(mut driver, used_at)| {
            (used_at.elapsed() < TRUSTED_FOR || driver.answers()).then_some(driver)
        });
        let mut driver = alive.map_or_else(|| self.dialect.connect(&self.config), Ok)?;
        if work(&mut Session::new(&mut *driver, scope)) && !driver.is_unfinished() {
            *slot = Some((driver, Instant::now()));
        }
        Ok(())
    }
}
