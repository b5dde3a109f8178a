//! Lends connections: in turn, within the budget, and with a time limit.

mod courier;
mod gate;
mod pool;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use self::courier::Couriers;
pub(super) use self::gate::Caller;
use self::gate::{Gate, Limits, Permit};
pub(crate) use self::pool::ApplicationPool;
use self::pool::{OwnPool, Source};
use super::dialect::{Channel, Dialect, Hear};
use super::session::{Scope, Session};
use crate::config::DataSourceConfig;
use crate::error::{Error, Result};

thread_local! {
    /// The connections whose one place for a writer this thread holds, for the application's code.
    static WRITING_TO: Cell<*const Connections> = const { Cell::new(std::ptr::null()) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

pub(super) struct Connections {
    pub scope: Arc<Scope>,
    pub config: DataSourceConfig,
    pub is_applications: bool,
    source: Arc<dyn Source>,
    gate: Gate,
    /// An embedded database has one writer at a time. Queueing here is fairer and quicker than its own retries.
    writer: Option<Gate>,
    couriers: Couriers,
}

impl Connections {
    pub fn new(
        dialect: &'static dyn Dialect,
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
        Ok(Self {
            scope: scope.into(),
            is_applications: pool.is_some(),
            source: pool
                .map_or_else(|| Arc::new(OwnPool::new(dialect, config.clone())) as _, |pool| pool.source),
            config,
            gate: Gate::new(Limits::of_pool(size)),
            writer: dialect.is_embedded().then(|| Gate::new(Limits::ONE_AT_A_TIME)),
            couriers: Couriers::default(),
        })
    }

    /// Runs the store's own statements, and gives up on a server that has not answered within `limit`.
    pub fn call<T: Send + 'static>(
        &self,
        caller: Caller,
        access: Access,
        limit: Duration,
        work: impl FnOnce(&mut Session<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (asked, timeout) = (Instant::now(), self.config.timeout);
        let _permits =
            self.enter(caller, access, &|| asked.elapsed() >= timeout)?.ok_or(Error::Busy(timeout))?;
        let (source, scope) = (self.source.clone(), self.scope.clone());
        let run = move |abandoned: &AtomicBool| {
            lend(&*source, &scope, timeout, |session| match abandoned.load(Ordering::SeqCst) {
                true => Err(Error::Timeout(limit)),
                false => work(session),
            })
        };
        match self.writer {
            Some(_) => run(&AtomicBool::new(false)),
            None => self.couriers.run(limit, run),
        }
    }

    /// Runs the application's code on this thread. `None` if `give_up` said so before its turn came.
    pub fn lend_for_transaction<T>(
        &self,
        give_up: &dyn Fn() -> bool,
        work: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        struct Restore(*const Connections);
        impl Drop for Restore {
            fn drop(&mut self) {
                WRITING_TO.set(self.0);
            }
        }
        let Some(_permits) = self.enter(Caller::Transaction, Access::Write, give_up)? else {
            return Ok(None);
        };
        let _restore = self.writer.is_some().then(|| Restore(WRITING_TO.replace(self)));
        lend(&*self.source, &self.scope, self.config.timeout, work).map(Some)
    }

    /// Refuses a write that would wait for this very thread's transaction to end.
    pub fn check_not_writing(&self) -> Result<()> {
        match std::ptr::eq(WRITING_TO.get(), self) {
            true => Err(Error::Invalid(
                "SQLite has one writer, and that is this thread's open transaction; use `Client::within` with its \
                 connection"
                    .to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// Listens until `hear` has had enough. It returns at once if no connection can be spared for it.
    pub fn listen(&self, channel: &dyn Channel, hear: Hear<'_>) -> Result<()> {
        if !self.gate.limits.can_spare_a_listener() {
            return Ok(());
        }
        let _permit = self.gate.enter(Caller::Engine, &|| false);
        match self.is_applications {
            true => lend(&*self.source, &self.scope, self.config.timeout, |session| {
                Ok(channel.listen_on(session, hear)?)
            }),
            false => channel.listen(&self.config, hear),
        }
    }

    fn enter(
        &self,
        caller: Caller,
        access: Access,
        give_up: &dyn Fn() -> bool,
    ) -> Result<Option<Vec<Permit<'_>>>> {
        let writer = self.writer.as_ref().filter(|_| access == Access::Write);
        if writer.is_some() {
            self.check_not_writing()?;
        }
        let permits: Option<Vec<_>> =
            writer.into_iter().chain([&self.gate]).map(|gate| gate.enter(caller, give_up)).collect();
        Ok(permits)
    }
}

/// A connection that gave an error is closed, because it may be dead or have turned read-only.
fn lend<T>(
    source: &dyn Source,
    scope: &Scope,
    timeout: Duration,
    work: impl FnOnce(&mut Session<'_>) -> Result<T>,
) -> Result<T> {
    let (mut work, mut result) = (Some(work), None);
    source.lend(scope, timeout, &mut |session| {
        result.insert(work.take().expect("lent once")(session)).is_ok()
    })?;
    result.expect("lent once")
}
