//! What a database error means to the engine.
//!
//! Messages change with the server's language and version, so errors are told apart by their SQLSTATE alone.
//! PostgreSQL's codes are the reference. Each other backend gives its errors the matching code as they arise.

use diesel::result::Error::{BrokenTransactionManager, DatabaseError, RollbackErrorOnCommit};
use diesel::result::{DatabaseErrorInformation, Error, SqlState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The transaction was rolled back for another's sake, and may well succeed if it is repeated.
    Deadlock,
    /// The statement gave up waiting for a lock.
    LockTimeout,
    /// The database takes no writes at present.
    ReadOnly,
    DiskFull,
    /// No answer came, so a commit that was under way may or may not have happened.
    ConnectionLost,
    /// The database refused this statement, and would refuse it again.
    Refused,
}

impl Fault {
    pub fn of(error: &Error) -> Self {
        let code = match error {
            DatabaseError(_, information) => information.sqlstate(),
            BrokenTransactionManager | RollbackErrorOnCommit { .. } => return Self::ConnectionLost,
            _ => None,
        };
        match code.as_ref().map_or("", SqlState::as_str) {
            "40001" | "40P01" => Self::Deadlock,
            "55P03" => Self::LockTimeout,
            "25006" => Self::ReadOnly,
            "53100" => Self::DiskFull,
            // The last two are for a session that the server has ended.
            code if code.starts_with("08") || code.starts_with("57P") || code == "25P03" => {
                Self::ConnectionLost
            }
            _ => Self::Refused,
        }
    }

    /// Whether another transaction was in the way.
    pub fn is_contention(self) -> bool {
        matches!(self, Self::Deadlock | Self::LockTimeout)
    }

    /// Whether one row may be the cause, so that the same statement could succeed without it.
    pub fn is_about_a_row(self) -> bool {
        self.is_contention() || self == Self::Refused
    }

    /// Gives an error this fault's code, and adds the cause to its message if there is one.
    pub(crate) fn assign(self, error: Error, cause: Option<&str>) -> Error {
        let code = match self {
            Self::Deadlock => b"40001",
            Self::LockTimeout => b"55P03",
            Self::ReadOnly => b"25006",
            Self::DiskFull => b"53100",
            Self::ConnectionLost => b"08006",
            Self::Refused => b"HY000",
        };
        let DatabaseError(kind, original) = error else { return error };
        let message =
            original.message().to_owned() + &cause.map_or(String::new(), |cause| format!(": {cause}"));
        DatabaseError(kind, Box::new(Coded { message, code: SqlState::new(*code) }))
    }
}

/// Another driver's error, in the form that diesel would have given it.
#[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
pub(crate) fn database_error(message: &str, sqlstate: Option<&str>) -> Error {
    let (message, code) = (message.to_owned(), sqlstate.and_then(|code| code.parse().ok()));
    DatabaseError(diesel::result::DatabaseErrorKind::Unknown, Box::new(Coded { message, code }))
}

/// The error of a connection that has broken.
pub(crate) fn connection_lost(cause: impl ToString) -> Error {
    let kind = diesel::result::DatabaseErrorKind::ClosedConnection;
    Fault::ConnectionLost.assign(DatabaseError(kind, Box::new(cause.to_string())), None)
}

struct Coded {
    message: String,
    code: Option<SqlState>,
}

impl DatabaseErrorInformation for Coded {
    fn message(&self) -> &str {
        &self.message
    }

    fn sqlstate(&self) -> Option<SqlState> {
        self.code
    }

    fn details(&self) -> Option<&str> {
        None
    }

    fn hint(&self) -> Option<&str> {
        None
    }

    fn table_name(&self) -> Option<&str> {
        None
    }

    fn column_name(&self) -> Option<&str> {
        None
    }

    fn constraint_name(&self) -> Option<&str> {
        None
    }

    fn statement_position(&self) -> Option<i32> {
        None
    }
}
