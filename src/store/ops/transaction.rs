//! Transactions that run the application's code on one of the engine's connections.
//!
//! The code runs on the calling thread. The statements before and after it have the usual time limit.

use std::any::Any;
use std::time::{Duration, Instant};

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::model::{LockToken, WakeHints, Write};
use crate::store::conn::Conn;
use crate::store::conn::backend::{Abort, EMPTY_WRITE, Purpose};
use crate::store::handle::Store;
use crate::store::ops::enqueue;
use crate::store::ops::fence::{self, Fence};
use crate::store::sql::driver::{AsConnection, DatabaseConnection, DriverRef};
use crate::store::sql::fault::Fault;

/// How long a transaction may idle if its handler has no timeout. Without any limit, a frozen process would hold its
/// rows for ever.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// How long a shared transaction waits for a job's row that another holds. Waiting longer would hold up its other jobs.
const SHARED_WAIT: Duration = Duration::from_millis(5);

/// An open transaction. It commits if the code that it was given to returns `Ok`.
pub(crate) struct Transaction<'a> {
    conn: Conn<'a>,
    is_shared: bool,
}

impl Transaction<'_> {
    /// The connection, whose type [`Store::check_kind`] must have accepted.
    pub fn connection<C: DatabaseConnection>(&mut self) -> &mut C {
        (self.conn.driver as &mut dyn Any).downcast_mut().expect("the kind was checked")
    }

    /// Lets another job or step join. The savepoint is never released, which would cost a round trip. A later one hides it.
    pub fn set_savepoint(&mut self) -> QueryResult<()> {
        self.is_shared = true;
        self.conn.backend.set_savepoint(&mut self.conn, "SAVEPOINT fusee_job")
    }

    pub fn roll_back_to_savepoint(&mut self) -> QueryResult<()> {
        self.conn.run_script("ROLLBACK TO SAVEPOINT fusee_job")
    }
}

impl AsConnection for Transaction<'_> {
    fn driver(&mut self) -> DriverRef<'_> {
        DriverRef(self.conn.driver)
    }
}

pub(crate) struct Committed<T> {
    pub value: T,
    pub wake_hints: WakeHints,
}

/// Why a transaction is not known to have committed.
///
/// With `cut_off`, its connection died or turned read-only, or a cluster ended it. The error may then be the database's
/// fault, and a commit may have gone through.
pub(crate) enum NotCommitted<E> {
    Work {
        error: E,
        cut_off: bool,
    },
    Commit {
        error: Error,
        cut_off: bool,
    },
    /// The jobs at these places are no longer this instance's, or are cancelled.
    LockLost(Vec<usize>),
    /// Another transaction has held the rows of the jobs at these places for too long, and may be waiting for this one.
    RowHeld(Vec<usize>),
    /// Another node of a Galera cluster has changed one of its rows first. It has the code's error if that has noticed.
    Conflict(Option<E>),
}

impl Store {
    /// Runs `work` in a transaction, which ends with the writes to its jobs that `finish` makes of its value.
    ///
    /// The outer error means that `work` never ran, and `None` that `give_up` said so before a connection was free.
    pub fn transaction<T, E, W: IntoIterator<Item = (LockToken, Write)>>(
        &self,
        timeout: Option<Duration>,
        give_up: &dyn Fn() -> bool,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
        finish: impl FnOnce(&T) -> W,
    ) -> Result<Option<Result<Committed<T>, NotCommitted<E>>>> {
        let limit = self.connections.timeout;
        let Some(turn) = self.connections.transaction_permit(give_up)? else { return Ok(None) };
        let mut loan = self.connections.borrow(&turn.checkout, limit, move |mut loan, scope| {
            // The margin lets a handler that is told to stop at its timeout roll back by itself.
            let idle_limit = timeout.unwrap_or(IDLE_LIMIT) + scope.lock_time;
            loan.conn(scope).begin(Purpose::Application, idle_limit)?;
            Ok(loan)
        })?;
        let mut transaction = Transaction { conn: loan.conn(&self.connections.scope), is_shared: false };
        let result = work(&mut transaction);
        let longest_wait = if transaction.is_shared { SHARED_WAIT } else { limit / 2 };
        let writes = result.as_ref().ok().map(|value| Vec::from_iter(finish(value)));
        let closing = self.connections.limited(&turn.checkout, limit, move |scope| {
            let closing = close(&mut loan.conn(scope), writes.as_deref(), longest_wait);
            if closing.is_reusable {
                loan.give_back();
            }
            Ok(closing)
        });
        Ok(Some(closing.unwrap_or_else(Closing::abandoned).with_result(result)))
    }

    /// Makes an owner's write in the caller's open transaction, and returns whom to wake once that has committed. `None`
    /// means that the lock is lost, the job is cancelled, or another transaction has its row.
    pub fn write_on(
        &self,
        connection: &mut dyn AsConnection,
        token: LockToken,
        write: Write,
    ) -> Result<Option<WakeHints>> {
        let conn = &mut Conn::new(connection.driver().0, &self.connections.scope);
        self.check_kind(conn.driver.kind())?;
        conn.is_callers = true;
        if !conn.is_in_transaction() && !conn.backend.is_in_transaction(conn)? {
            return Err(Error::Invalid(
                "the connection has no open transaction that its driver has begun".to_owned(),
            ));
        }
        let (writes, longest_wait) = ([(token, write)], self.connections.timeout / 2);
        match conn.atomically(|conn| fence::finish_in_transaction(conn, &writes, longest_wait)) {
            Err(error) if conn.scope.server.is_galera && Fault::of(&error) == Fault::Deadlock => Ok(None),
            fence => Ok(matches!(fence?, Fence::Passed).then_some(conn.wake_hints)),
        }
    }

    /// Rolls back the caller's transaction, if it has one, and begins an empty one for its driver to end.
    pub fn empty_transaction_on(&self, connection: &mut dyn AsConnection) -> Result<()> {
        let conn = &mut Conn::new(connection.driver().0, &self.connections.scope);
        // An async driver cannot say whether plain SQL has begun one on SQLite. Without one, the rollback only fails.
        if conn.is_in_transaction() || conn.backend.is_embedded() || conn.backend.is_in_transaction(conn)? {
            conn.run_script("ROLLBACK; BEGIN")?;
        }
        Ok(())
    }

    /// As [`Store::transaction`], for a caller that waits for a connection no longer than the timeout.
    pub fn client_transaction<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (asked, timeout) = (Instant::now(), self.connections.timeout);
        let result = self
            .transaction(None, &|| asked.elapsed() >= timeout, work, |_| None)?
            .ok_or(Error::Busy(timeout))?;
        result.map(|committed| committed.value).map_err(|not_committed| match not_committed {
            NotCommitted::Work { error, .. } | NotCommitted::Conflict(Some(error)) => error,
            NotCommitted::Conflict(None) => Error::Conflict(
                "the transaction was rolled back, because another node of the cluster changed one of its rows first".to_owned(),
            )
            .into(),
            NotCommitted::Commit { error, .. } => enqueue::in_doubt(error, Vec::new()).into(),
            NotCommitted::LockLost(_) | NotCommitted::RowHeld(_) => unreachable!("it names no job"),
        })
    }
}

/// How a transaction has ended on the server.
struct Closing {
    fence: Result<Fence>,
    abort: Option<Abort>,
    cut_off: bool,
    /// Whether its connection may go back to the pool.
    is_reusable: bool,
    wake_hints: WakeHints,
}

impl Closing {
    /// The server has not answered in time.
    fn abandoned(error: Error) -> Self {
        Self {
            fence: Err(error),
            abort: None,
            cut_off: true,
            is_reusable: false,
            wake_hints: WakeHints::default(),
        }
    }

    fn with_result<T, E>(self, result: Result<T, E>) -> Result<Committed<T>, NotCommitted<E>> {
        let Self { fence, abort, cut_off, wake_hints, .. } = self;
        match (result, fence) {
            (result, _) if abort == Some(Abort::Conflict) && !cut_off => {
                Err(NotCommitted::Conflict(result.err()))
            }
            (Ok(value), Ok(Fence::Passed)) => Ok(Committed { value, wake_hints }),
            (Ok(_), Ok(Fence::Held(places))) => Err(NotCommitted::RowHeld(places)),
            (Ok(_), Ok(Fence::Lost(places))) => Err(NotCommitted::LockLost(places)),
            (Ok(_), Err(error)) => Err(NotCommitted::Commit { error, cut_off }),
            (Err(error), _) => Err(NotCommitted::Work { error, cut_off }),
        }
    }
}

/// Commits with these writes, or rolls back. There are none if the application's code has failed.
fn close(conn: &mut Conn<'_>, writes: Option<&[(LockToken, Write)]>, longest_wait: Duration) -> Closing {
    let has_failed = writes.is_none();
    let fence = writes.map_or(Ok(Fence::Lost(Vec::new())), |writes| commit(conn, writes, longest_wait));
    let fault = fence.as_ref().err().map(Fault::of);
    let abort = match fault {
        Some(Fault::Deadlock) => conn.scope.server.is_galera.then_some(Abort::Conflict),
        None if !has_failed => None,
        _ => conn.backend.abort(conn),
    };
    let is_fit = tidy_up(conn, matches!(fence, Ok(Fence::Passed))).is_ok();
    Closing {
        fence: fence.map_err(Error::from),
        abort,
        // The database may be writable again when the connection is tested, so the error counts as evidence too.
        cut_off: !is_fit || abort == Some(Abort::Unexplained) || fault == Some(Fault::ReadOnly),
        // An abort may have cut one of the application's cached reads short, and libmariadb would hang on its next use.
        is_reusable: is_fit && !(has_failed && abort.is_some()),
        wake_hints: conn.wake_hints,
    }
}

/// Commits, unless a write to a job cannot be made. The transaction is then still open.
fn commit(conn: &mut Conn<'_>, writes: &[(LockToken, Write)], longest_wait: Duration) -> QueryResult<Fence> {
    let fence = fence::finish_in_transaction(conn, writes, longest_wait)?;
    if matches!(fence, Fence::Passed) {
        conn.commit()?;
        // If the application's code has left a nested transaction open, that commit has only ended the nested one.
        if conn.driver.is_unfinished() {
            return Err(diesel::result::Error::AlreadyInTransaction);
        }
    }
    Ok(fence)
}

/// Rolls back what is open, and fails if the connection is no longer fit to write.
fn tidy_up(conn: &mut Conn<'_>, is_committed: bool) -> QueryResult<()> {
    // A panic in the application's code can leave its savepoints open too.
    while conn.driver.is_unfinished() {
        conn.driver.rollback()?;
    }
    conn.backend.after_application(conn)?;
    if is_committed || conn.backend.is_embedded() { Ok(()) } else { conn.run_script(EMPTY_WRITE) }
}
