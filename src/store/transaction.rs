//! Transactions that run the application's code on one of the engine's connections.

use std::any::Any;
use std::time::{Duration, Instant};

use super::dialect::{EMPTY_WRITE, Purpose};
use super::session::Session;
use super::{Connection, Store, Ticket, owned};
use crate::error::{Error, Result};

/// For code with no timeout of its own. Without any limit, a frozen process would hold its rows for ever.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// An open transaction. It commits if the code that it was given to returns `Ok`.
pub(crate) struct Transaction<'a, 'b>(&'a mut Session<'b>);

/// How a transaction that began has ended.
pub(crate) struct Ended<T, E> {
    /// What the code returned, or else the commit's error.
    pub result: Result<T, E>,
    /// The connection died or turned read-only, so an error may be the database's fault, and a commit may have gone through.
    pub cut_off: bool,
}

impl Transaction<'_, '_> {
    /// The connection, whose type [`Store::check_kind`] must have accepted.
    pub fn connection<C: Connection>(&mut self) -> &mut C {
        (self.0.driver as &mut dyn Any).downcast_mut().expect("the kind was checked")
    }

    /// Deletes the job, to commit with the rest. False if its lock is lost.
    pub fn finish(&mut self, ticket: Ticket) -> Result<bool> {
        Ok(owned::finish_in_transaction(self.0, ticket)?)
    }
}

impl Store {
    /// Runs `work` in a transaction.
    ///
    /// An error means that `work` never ran, and `None` that `give_up` said so before a connection was free.
    pub fn transaction<T, E: From<diesel::result::Error>>(
        &self,
        timeout: Option<Duration>,
        give_up: &dyn Fn() -> bool,
        work: impl FnOnce(&mut Transaction<'_, '_>) -> Result<T, E>,
    ) -> Result<Option<Ended<T, E>>> {
        self.connections.lend_for_transaction(give_up, |session| {
            // The margin lets a handler that is told to stop at its timeout roll back by itself.
            let idle_limit = timeout.unwrap_or(IDLE_LIMIT) + session.scope.idle_limit;
            session.begin(Purpose::Application, idle_limit)?;
            let result = work(&mut Transaction(session));
            let result = session.end(result);
            let cut_off =
                result.is_err() && !session.dialect.is_embedded() && session.run_script(EMPTY_WRITE).is_err();
            Ok(Ended { result, cut_off })
        })
    }

    /// As [`Store::transaction`], for a caller that waits for a connection no longer than the timeout.
    pub fn client_transaction<T, E: From<diesel::result::Error> + From<Error>>(
        &self,
        work: impl FnOnce(&mut Transaction<'_, '_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (asked, timeout) = (Instant::now(), self.connections.config.timeout);
        self.transaction(None, &|| asked.elapsed() >= timeout, work)?.ok_or(Error::Busy(timeout))?.result
    }
}
