//! Lends connections in order of urgency, within `maxConnections`, and with a time limit.

mod canceller;
mod checkout;
mod deadline_thread;
mod failover_watch;
mod limiter;
mod sources;
mod test_pool;

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use self::canceller::Canceller;
use self::checkout::Checkout;
use self::deadline_thread::DeadlineThreads;
use self::failover_watch::FailoverWatch;
pub(crate) use self::limiter::Caller;
use self::limiter::{ConnectionLimiter, Limits};
pub(crate) use self::sources::ApplicationPool;
use self::sources::{Loan, OwnPool, Source};
use self::test_pool::TestPool;
use crate::config::DataSourceConfig;
use crate::error::{Error, Result};
use crate::store::conn::backend::{Backend, Channel, Hear};
use crate::store::conn::endpoint::Endpoint;
use crate::store::conn::{Conn, Scope};
use crate::store::sql::fault::Fault;

thread_local! {
    /// The embedded database whose write lock this thread holds for the application's code. A second write to it from
    /// this thread would wait for ever, so it is refused.
    static WRITING_TO: Cell<*const Shared> = const { Cell::new(std::ptr::null()) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A data source's connections, as used for one set of tables.
pub(crate) struct Connections {
    pub scope: Arc<Scope>,
    shared: Arc<Shared>,
}

impl std::ops::Deref for Connections {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

pub(crate) struct Shared {
    pub endpoint: Arc<Endpoint>,
    /// How long a call may wait for a connection, and then for its answer.
    pub timeout: Duration,
    pub is_applications: bool,
    source: Arc<dyn Source>,
    limiter: Arc<ConnectionLimiter>,
    /// An embedded database has one writer at a time. Queueing here is fairer and quicker than its own retries.
    writer: Option<Arc<ConnectionLimiter>>,
    deadline_threads: DeadlineThreads,
    canceller: Arc<Canceller>,
    failover_watch: OnceLock<FailoverWatch>,
}

impl Connections {
    pub fn new(
        backend: &'static dyn Backend,
        config: DataSourceConfig,
        pool: Option<ApplicationPool>,
        scope: Scope,
    ) -> Result<Self> {
        let size = config.max_connections.min(pool.as_ref().map_or(usize::MAX, |pool| pool.size));
        if size < 2 {
            return Err(Error::Invalid(
                "the application's pool must have room for at least 2 connections".to_owned(),
            ));
        }
        let (limits, is_applications) = (Limits::of_pool(size, !backend.is_embedded()), pool.is_some());
        let endpoint = Arc::new(Endpoint::new(config));
        let source = match pool {
            Some(pool) => pool.source,
            None if scope.clock.is_stopped() && backend.is_embedded() => {
                Arc::new(TestPool::new(backend, endpoint.clone()))
            }
            None => Arc::new(OwnPool::new(backend, endpoint.clone(), limits.all)),
        };
        let shared = Shared {
            timeout: endpoint.config.timeout,
            is_applications,
            limiter: ConnectionLimiter::new(limits),
            writer: backend.is_embedded().then(|| ConnectionLimiter::new(Limits::ONE_AT_A_TIME)),
            deadline_threads: DeadlineThreads::default(),
            canceller: Canceller::new(source.clone(), endpoint.contact_limit()).into(),
            failover_watch: OnceLock::new(),
            source,
            endpoint,
        };
        Ok(Self { scope: scope.into(), shared: shared.into() })
    }

    /// The same connections and budget, for other tables or another owner.
    pub fn with_scope(&self, scope: Scope) -> Self {
        Self { scope: scope.into(), shared: self.shared.clone() }
    }

    /// Runs the store's own statements, and gives up on a server that has not answered within `limit`.
    pub fn call<T: Send + 'static>(
        &self,
        caller: Caller,
        access: Access,
        limit: Duration,
        work: impl FnOnce(&mut Conn<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (asked, timeout) = (Instant::now(), self.timeout);
        let checkout =
            self.check_out(caller, access, &|| asked.elapsed() >= timeout)?.ok_or(Error::Busy(timeout))?;
        self.borrow(&checkout, limit, |mut loan, scope| {
            let result = work(&mut loan.conn(scope));
            if result.as_ref().err().is_none_or(leaves_connection_fit) {
                loan.give_back();
            }
            result
        })
    }

    pub fn most_transactions(&self) -> usize {
        self.writer.as_ref().unwrap_or(&self.limiter).limits.transactions
    }

    /// Waits for a turn at a transaction of the application's. `None` if `give_up` said so first.
    pub fn transaction_permit(&self, give_up: &dyn Fn() -> bool) -> Result<Option<TransactionPermit>> {
        let checkout = self.check_out(Caller::Transaction, Access::Write, give_up)?;
        Ok(checkout.map(|checkout| TransactionPermit {
            checkout,
            outer: self.writer.is_some().then(|| WRITING_TO.replace(&*self.shared)),
        }))
    }

    /// Gets a connection and hands it to `work`, all within the limit.
    pub fn borrow<T: Send + 'static>(
        &self,
        checkout: &Arc<Checkout>,
        limit: Duration,
        work: impl FnOnce(Box<dyn Loan>, &Scope) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (source, timeout, own) = (self.source.clone(), self.timeout, checkout.clone());
        self.limited(checkout, limit, move |scope| match source.lend(scope, timeout, &own)? {
            // Nobody waits for the work any more, so it must not begin.
            _ if own.is_abandoned() => Err(Error::Timeout(limit)),
            loan => work(loan, scope),
        })
    }

    /// Runs statements, and has them cancelled on the server if they outlast the limit. An embedded database has no
    /// network that could fall silent, so there they simply run.
    pub fn limited<T: Send + 'static>(
        &self,
        checkout: &Arc<Checkout>,
        limit: Duration,
        work: impl FnOnce(&Scope) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.writer.is_some() {
            return work(&self.scope);
        }
        let scope = self.scope.clone();
        let has_lost_its_primary = || checkout.failovers.load(Relaxed) != self.endpoint.failovers();
        let result = self.deadline_threads.run_unless(limit, &has_lost_its_primary, move || work(&scope));
        if matches!(result, Err(Error::Timeout(_))) {
            self.source.distrust_idle();
            self.canceller.cancel(checkout, &self.scope);
        } else if matches!(&result, Err(Error::Database(error)) if Fault::of(error) == Fault::ConnectionLost)
        {
            self.source.distrust_idle();
        }
        result
    }

    /// Learns whether a pooler stands before the server, and begins to watch for failovers. An application's pool is set up
    /// for its own statements and hosts, and so for the engine's.
    pub fn explore(&mut self, backend: &'static dyn Backend) -> Result<()> {
        if !self.is_applications && !backend.is_embedded() {
            let endpoint = self.endpoint.clone();
            let has_sessions = self
                .deadline_threads
                .run(endpoint.contact_limit(), move || backend.has_sessions(&endpoint))?;
            Arc::make_mut(&mut self.scope).has_sessions = has_sessions;
            let _ = self.failover_watch.set(FailoverWatch::start(backend, &self.endpoint)?);
        }
        Ok(())
    }

    /// Refuses a write that would wait for this very thread's transaction to end.
    pub fn check_not_writing(&self) -> Result<()> {
        match std::ptr::eq(WRITING_TO.get(), &*self.shared) {
            true => Err(Error::Invalid(
                "SQLite has one writer, and that is this thread's open transaction; \
                 use `Client::within` with its connection"
                    .to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// Listens until `hear` returns false. It returns at once if no connection can be spared for it.
    pub fn listen(&self, channel: &dyn Channel, hear: Hear<'_>) -> Result<()> {
        if !self.scope.has_sessions {
            log::info!("the database is behind a pooler, so other instances' jobs are found by polling");
        }
        if !self.scope.has_sessions || !self.limiter.limits.can_spare_a_listener() {
            return Ok(());
        }
        let Some(checkout) = self.check_out(Caller::Engine, Access::Read, &|| false)? else { return Ok(()) };
        let mut loan = self.source.lend(&self.scope, self.timeout, &checkout)?;
        if !self.is_applications {
            // The listener's own connection takes the place of the pooled one.
            drop(loan);
            return channel.listen(&self.endpoint, hear);
        }
        channel.listen_on(&mut loan.conn(&self.scope), hear)?;
        loan.give_back();
        Ok(())
    }

    fn check_out(
        &self,
        caller: Caller,
        access: Access,
        give_up: &dyn Fn() -> bool,
    ) -> Result<Option<Arc<Checkout>>> {
        let writer = self.writer.as_ref().filter(|_| access == Access::Write);
        if writer.is_some() {
            self.check_not_writing()?;
        }
        let permits: Option<_> =
            writer.into_iter().chain([&self.limiter]).map(|limiter| limiter.enter(caller, give_up)).collect();
        Ok(permits.map(|permits| Checkout::new(permits, self.endpoint.failovers()).into()))
    }
}

/// Whether a connection can be used again after this error. If not, it is closed, because a new one may reach a
/// server that works.
fn leaves_connection_fit(error: &Error) -> bool {
    matches!(error, Error::Database(error) if Fault::of(error).is_contention())
}

/// The right to keep a connection for the application's code on this thread.
pub(crate) struct TransactionPermit {
    pub checkout: Arc<Checkout>,
    /// What this thread was writing to before.
    outer: Option<*const Shared>,
}

impl Drop for TransactionPermit {
    fn drop(&mut self) {
        self.outer.into_iter().for_each(|outer| WRITING_TO.set(outer));
    }
}
