//! Transactions that run the application's code on one of the engine's connections.
//!
//! The code runs on the calling thread. The statements before and after it have the usual time limit.

use std::any::Any;
use std::time::{Duration, Instant};

use diesel::QueryResult;

use super::dialect::{EMPTY_WRITE, Purpose};
use super::driver::Driver;
use super::fault::Fault;
use super::session::Session;
use super::{Aftermath, DatabaseConnection, Store, Ticket, Write, owned};
use crate::error::{Error, Result};

/// For code with no timeout of its own. Without any limit, a frozen process would hold its rows for ever.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// An open transaction. It commits if the code that it was given to returns `Ok`.
pub(crate) struct Transaction<'a>(&'a mut dyn Driver);

impl Transaction<'_> {
    /// The connection, whose type [`Store::check_kind`] must have accepted.
    pub fn connection<C: DatabaseConnection>(&mut self) -> &mut C {
        (self.0 as &mut dyn Any).downcast_mut().expect("the kind was checked")
    }
}

pub(crate) struct Committed<T> {
    value: T,
    pub aftermath: Aftermath,
}

/// Why a transaction is not known to have committed.
///
/// With `cut_off`, its connection died or turned read-only. The error may then be the database's fault, and a commit
/// may have gone through.
pub(crate) enum Undone<E> {
    Work { error: E, cut_off: bool },
    Commit { error: Error, cut_off: bool },
    LockLost,
}

impl Store {
    /// Runs `work` in a transaction, which ends with the given write to its job.
    ///
    /// The outer error means that `work` never ran, and `None` that `give_up` said so before a connection was free.
    pub fn transaction<T, E>(
        &self,
        timeout: Option<Duration>,
        give_up: &dyn Fn() -> bool,
        finish: Option<(Ticket, Write)>,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<Option<Result<Committed<T>, Undone<E>>>> {
        let limit = self.connections.timeout;
        let Some(turn) = self.connections.transaction_turn(give_up)? else { return Ok(None) };
        let mut loan = self.connections.borrow(&turn.checkout, limit, move |mut loan, scope| {
            // The margin lets a handler that is told to stop at its timeout roll back by itself.
            let idle_limit = timeout.unwrap_or(IDLE_LIMIT) + scope.lock_time;
            loan.session(scope).begin(Purpose::Application, idle_limit)?;
            Ok(loan)
        })?;
        let result = work(&mut Transaction(loan.session(&self.connections.scope).driver));
        let wants_commit = result.is_ok();
        let ending = self.connections.limited(&turn.checkout, limit, move |scope| {
            let session = &mut loan.session(scope);
            let is_committed = if wants_commit { commit(session, finish) } else { Ok(false) };
            let is_fit = tidy_up(session, matches!(is_committed, Ok(true))).is_ok();
            let aftermath = session.aftermath;
            if is_fit {
                loan.give_back();
            }
            // The database may be writable again when the connection is tested, so the error counts as evidence too.
            let cut_off =
                !is_fit || is_committed.as_ref().is_err_and(|error| Fault::of(error) == Fault::ReadOnly);
            Ok((is_committed.map_err(Error::from), cut_off, aftermath))
        });
        let (is_committed, cut_off, aftermath) =
            ending.unwrap_or_else(|error| (Err(error), true, Aftermath::default()));
        Ok(Some(match (result, is_committed) {
            (Ok(value), Ok(true)) => Ok(Committed { value, aftermath }),
            (Ok(_), Ok(false)) => Err(Undone::LockLost),
            (Ok(_), Err(error)) => Err(Undone::Commit { error, cut_off }),
            (Err(error), _) => Err(Undone::Work { error, cut_off }),
        }))
    }

    /// As [`Store::transaction`], for a caller that waits for a connection no longer than the timeout.
    pub fn client_transaction<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (asked, timeout) = (Instant::now(), self.connections.timeout);
        let result = self
            .transaction(None, &|| asked.elapsed() >= timeout, None, work)?
            .ok_or(Error::Busy(timeout))?;
        result.map(|committed| committed.value).map_err(|undone| match undone {
            Undone::Work { error, .. } => error,
            Undone::Commit { error, .. } => super::enqueue::in_doubt(error, Vec::new()).into(),
            Undone::LockLost => unreachable!("it names no job"),
        })
    }
}

/// False, with the transaction still open, if the job's lock is lost.
fn commit(session: &mut Session<'_>, finish: Option<(Ticket, Write)>) -> QueryResult<bool> {
    match finish {
        Some(ending) => {
            if !owned::finish_in_transaction(session, ending)? {
                return Ok(false);
            }
        }
        None => session.before_commit()?,
    }
    session.commit().map(|()| true)
}

/// Rolls back what is open, and fails if the connection is no longer fit to write.
fn tidy_up(session: &mut Session<'_>, is_committed: bool) -> QueryResult<()> {
    // A panic in the application's code can leave its savepoints open too.
    while session.driver.is_unfinished() {
        session.driver.rollback()?;
    }
    session.dialect.after_application(session)?;
    if is_committed || session.dialect.is_embedded() { Ok(()) } else { session.run_script(EMPTY_WRITE) }
}
