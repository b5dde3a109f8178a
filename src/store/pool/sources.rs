//! Where connections come from: the engine's own r2d2 pool, or the application's.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use diesel::r2d2::{ConnectionManager, Pool, PooledConnection};
use parking_lot::Mutex;
use scheduled_thread_pool::{OnPoolDropBehavior, ScheduledThreadPool};

use crate::config::DatabaseKind;
use crate::error::{Error, Result, on_one_line};
use crate::store::conn::backend::{Backend, SessionMark};
use crate::store::conn::endpoint::Endpoint;
use crate::store::conn::{Conn, Scope};
use crate::store::pool::checkout::Checkout;
use crate::store::sql::driver::{DatabaseConnection, Driver};

/// A connection that was in use this recently is not tested first. The default polls keep one within it.
const TRUSTED_FOR: Duration = Duration::from_millis(1200);

type Work<'a> = &'a mut dyn FnMut(&mut Conn<'_>) -> Result<()>;

pub(crate) trait Source: Send + Sync {
    fn lend(&self, scope: &Scope, timeout: Duration, checkout: &Arc<Checkout>) -> Result<Box<dyn Loan>>;

    /// Runs `work` on a connection for which no permit was taken.
    fn with_spare_connection(&self, scope: &Scope, timeout: Duration, work: Work<'_>) -> Result<()> {
        let mut loan = self.lend(scope, timeout, &Checkout::new(Vec::new(), 0).into())?;
        work(&mut loan.conn(scope)).map(|()| loan.give_back())
    }

    /// Has every idle connection replaced before its next use. One connection has gone silent or broken, so the others
    /// may have too.
    fn distrust_idle(&self) {}
}

/// A connection on loan. Unless it is given back it is closed, because it may be dead or have turned read-only.
pub(crate) trait Loan: Send {
    fn conn<'a>(&'a mut self, scope: &'a Scope) -> Conn<'a>;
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
    fn lend(&self, scope: &Scope, timeout: Duration, checkout: &Arc<Checkout>) -> Result<Box<dyn Loan>> {
        let connection = self.get_timeout(timeout).map_err(|error| Error::Connect {
            database: format!("{} through the application's pool", C::KIND),
            cause: crate::config::without_passwords(&on_one_line(&error)),
        })?;
        let mut loan =
            Borrowed { connection, mark: None, undo: None, is_fit: false, checkout: checkout.clone() };
        loan.mark = match PooledConnection::extensions(&loan.connection).get::<Option<SessionMark>>() {
            Some(known) => known.clone(),
            // Nothing tells whether a pooler stands behind the application's pool.
            None => loan.conn(scope).mark_on_server(false)?,
        };
        PooledConnection::extensions_mut(&mut loan.connection).insert(loan.mark.clone());
        checkout.mark.lock().clone_from(&loan.mark);
        let conn = &mut loan.conn(scope);
        loan.undo = conn.backend.borrow(conn, timeout)?;
        Ok(Box::new(loan))
    }
}

struct Borrowed<C: DatabaseConnection> {
    connection: PooledConnection<ConnectionManager<C>>,
    mark: Option<SessionMark>,
    /// The SQL that restores the session's settings.
    undo: Option<String>,
    is_fit: bool,
    checkout: Arc<Checkout>,
}

impl<C: DatabaseConnection> Loan for Borrowed<C> {
    fn conn<'a>(&'a mut self, scope: &'a Scope) -> Conn<'a> {
        Conn::new((*self.connection).driver().0, scope).marked(self.mark.as_ref())
    }

    fn give_back(mut self: Box<Self>) {
        let is_restored = self.undo.take().is_none_or(|undo| self.connection.batch_execute(&undo).is_ok());
        self.is_fit = is_restored && !self.checkout.is_abandoned();
    }
}

impl<C: DatabaseConnection> Drop for Borrowed<C> {
    /// Makes the application's pool close this connection, by opening a transaction on it. diesel's manager closes a
    /// connection that comes back inside one, and offers no other way to ask for that.
    fn drop(&mut self) {
        let driver = (*self.connection).driver().0;
        if !self.is_fit && !driver.is_unfinished() {
            let _ = driver.batch_execute("ROLLBACK");
            let _ = driver.begin(None);
        }
    }
}

pub(super) struct OwnPool {
    slots: Pool<Slots>,
    backend: &'static dyn Backend,
    endpoint: Arc<Endpoint>,
    distrusted_before: Mutex<Instant>,
}

/// r2d2 connects in the background and reports a failure only after its whole timeout. So it pools empty slots, and
/// the borrower connects, which gives it the real error at once.
pub(super) struct Slots;

pub(super) type PooledSlot = r2d2::PooledConnection<Slots>;

pub(super) struct OwnConnection {
    driver: Box<dyn Driver>,
    mark: Option<SessionMark>,
    used_at: Instant,
    /// The endpoint's count of failovers when it was made.
    failovers: u64,
}

impl r2d2::ManageConnection for Slots {
    type Connection = Option<OwnConnection>;
    type Error = Infallible;

    fn connect(&self) -> Result<Self::Connection, Infallible> {
        Ok(None)
    }

    fn is_valid(&self, _: &mut Self::Connection) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, slot: &mut Self::Connection) -> bool {
        slot.is_none()
    }
}

impl OwnPool {
    pub fn new(backend: &'static dyn Backend, endpoint: Arc<Endpoint>, size: usize) -> Self {
        let housekeeper = ScheduledThreadPool::builder()
            .num_threads(1)
            .thread_name_pattern("fusee-r2d2")
            .on_drop_behavior(OnPoolDropBehavior::DiscardPendingScheduled);
        let slots = Pool::builder()
            .max_size(size as u32)
            .min_idle(Some(0))
            .thread_pool(Arc::new(housekeeper.build()))
            .build_unchecked(Slots);
        Self { slots, backend, endpoint, distrusted_before: Mutex::new(Instant::now()) }
    }

    fn connect(&self, scope: &Scope) -> Result<OwnConnection> {
        let (mut driver, failovers) =
            self.endpoint.with_failovers(|| self.backend.connect(&self.endpoint))?;
        let mark = Conn::new(&mut *driver, scope).mark_on_server(scope.has_sessions);
        Ok(OwnConnection {
            mark: mark.map_err(|error| self.endpoint.error(error))?,
            driver,
            used_at: Instant::now(),
            failovers,
        })
    }
}

impl Source for OwnPool {
    fn lend(&self, scope: &Scope, timeout: Duration, checkout: &Arc<Checkout>) -> Result<Box<dyn Loan>> {
        let mut slot = self.slots.get_timeout(timeout).map_err(|_| Error::Busy(timeout))?;
        let distrusted_before = *self.distrusted_before.lock();
        let idle = slot
            .take()
            .filter(|idle| idle.used_at >= distrusted_before && idle.failovers == self.endpoint.failovers());
        *checkout.slot.lock() = Some(slot);
        // The session is noted before the idle connection is tested. The test may be what stalls, and it could not be
        // cancelled otherwise.
        *checkout.mark.lock() = idle.as_ref().and_then(|idle| idle.mark.clone());
        let alive = idle.and_then(|mut idle| {
            (idle.used_at.elapsed() < TRUSTED_FOR || idle.driver.answers()).then_some(idle)
        });
        let connection = match alive {
            Some(connection) => connection,
            None => self.connect(scope).inspect(|new| checkout.mark.lock().clone_from(&new.mark))?,
        };
        checkout.failovers.store(connection.failovers, Relaxed);
        Ok(Box::new(Own { connection, checkout: checkout.clone() }))
    }

    fn with_spare_connection(&self, scope: &Scope, _: Duration, work: Work<'_>) -> Result<()> {
        work(&mut Conn::new(&mut *self.backend.connect(&self.endpoint)?, scope))
    }

    fn distrust_idle(&self) {
        *self.distrusted_before.lock() = Instant::now();
    }
}

struct Own {
    connection: OwnConnection,
    checkout: Arc<Checkout>,
}

impl Loan for Own {
    fn conn<'a>(&'a mut self, scope: &'a Scope) -> Conn<'a> {
        Conn::new(&mut *self.connection.driver, scope).marked(self.connection.mark.as_ref())
    }

    fn give_back(mut self: Box<Self>) {
        if let Some(slot) =
            self.checkout.slot.lock().as_mut().filter(|_| !self.connection.driver.is_unfinished())
        {
            **slot = Some(OwnConnection { used_at: Instant::now(), ..self.connection });
        }
    }
}
