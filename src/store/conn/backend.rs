//! What a database does in its own way, beyond the text of statements.

use std::time::Duration;

use diesel::QueryResult;
use diesel::result::Error as DieselError;

use crate::config::url::Host;
use crate::error::Result;
use crate::job::{JobId, QueueName, ValidJob};
use crate::model::{
    Candidate, Claim, ClaimRequest, ClaimedJob, Lane, LaneHeads, LockToken, Pick, PollPage, PollRequest,
    Scan, Shares, SuccessorRequest, Successors, Write,
};
use crate::store::conn::endpoint::{Endpoint, Primary};
use crate::store::conn::{Conn, Scope};
use crate::store::sql::Sql;
use crate::store::sql::driver::Driver;
use crate::store::sql::syntax::Syntax;

/// A write that changes nothing. It fails in a read-only session before a handler starts, so that the handler does
/// not spend an attempt on that. The locks table is the quickest to plan for.
pub(crate) const EMPTY_WRITE: &str = "DELETE FROM {locks} WHERE {no_row}";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The engine's own statements, which never wait long for a row.
    Engine,
    /// The application's statements.
    Application,
    /// Reads that all see the tables as they were at one moment.
    Snapshot,
}

/// What the check of a server has found out. The URL's scheme does not tell, because MySQL's and MariaDB's reach both.
#[derive(Clone, Copy, Default)]
pub(crate) struct ServerTraits {
    pub is_mariadb: bool,
    /// Whether it has the variable `innodb_snapshot_isolation`.
    pub has_snapshot_isolation: bool,
    /// Whether it is a node of a Galera cluster. A row's lock then counts on this node alone. Transactions on different nodes
    /// keep each other out only if both change one row, and the later to commit then fails as if from a deadlock.
    pub is_galera: bool,
}

/// How a server's session is found from another connection.
#[derive(Clone)]
pub(crate) enum SessionMark {
    /// The server's id for it. Ids come round again after a restart, so `since` names the start of the session or the server.
    Id { id: i64, since: String },
    /// A comment that each of its statements starts with. Behind a pooler, the session changes between transactions.
    Comment(String),
}

/// What has come of trying to end a session.
pub(crate) enum SessionEnd {
    Gone,
    /// It was still there, and has been told to end.
    Ending,
    /// It was left alone, because its commit waits for a standby. Ending it would show everyone a commit that a failover
    /// can still undo.
    AwaitsStandby,
}

/// Why an application's transaction on Galera has ended before its commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Abort {
    /// Another node has changed one of its rows first.
    Conflict,
    /// That is the likely cause, but its own DDL looks the same and would end each further try too.
    Unexplained,
}

/// The result of a backend's own way to do something, or `None` if it has none.
pub(crate) type Shortcut<T> = Option<QueryResult<T>>;

/// One row of the table that an update of many jobs joins on. A column whose value is `None` stays as it is.
#[derive(serde::Serialize)]
pub(crate) struct RowValues {
    #[serde(skip)]
    pub id: JobId,
    pub seq: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_state: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_due_at: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_attempts: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_crashes: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_series: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_progress: Option<String>,
}

/// Is told each wake-up message, or `None` after a quiet moment, and says whether to go on listening.
pub(crate) type Hear<'a> = &'a mut dyn FnMut(Option<&str>) -> bool;

pub(crate) trait Backend: Syntax {
    // Connections

    /// Whether it runs in this process, with one writer at a time and no network to fail.
    fn is_embedded(&self) -> bool {
        false
    }

    /// Opens a connection. An embedded database's file is created only if the config allows tables to be.
    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>>;

    /// The primary at one of the URL's hosts, if there is one.
    fn primary_at(&self, _endpoint: &Endpoint, _host: &Host) -> Option<Primary> {
        None
    }

    /// Readies a connection of the application's pool, and returns the SQL that undoes what the engine may set.
    fn borrow(&self, _conn: &mut Conn<'_>, _timeout: Duration) -> QueryResult<Option<String>> {
        Ok(None)
    }

    /// Refuses a server that cannot keep the engine's promises.
    fn check_server(&self, conn: &mut Conn<'_>) -> Result<ServerTraits>;

    /// Gives an error that has just happened the SQLSTATE that [`Fault::of`](crate::store::sql::fault::Fault::of) expects.
    fn with_code(&self, error: DieselError, driver: &mut dyn Driver, scope: &Scope) -> DieselError;

    /// Asks the database whether a transaction is open, whoever began it.
    fn is_in_transaction(&self, conn: &mut Conn<'_>) -> QueryResult<bool>;

    /// Finds out how another connection can identify this session. It is `None` for a database whose calls are never
    /// given up.
    fn mark_session(&self, _conn: &mut Conn<'_>, _is_direct: bool) -> QueryResult<Option<SessionMark>> {
        Ok(None)
    }

    /// Has the server end another session.
    fn end_session(&self, _conn: &mut Conn<'_>, _mark: &SessionMark) -> QueryResult<SessionEnd> {
        Ok(SessionEnd::Gone)
    }

    /// False behind a pooler, where neither a named statement nor `LISTEN` stays with its connection.
    fn has_sessions(&self, _endpoint: &Endpoint) -> Result<bool> {
        Ok(true)
    }

    /// Makes the lasting choices for a database that the engine opened by its URL.
    fn configure(&self, _conn: &mut Conn<'_>, _timeout: Duration) -> QueryResult<()> {
        Ok(())
    }

    // Schema

    /// The SQL of each schema version, from 1 up.
    fn migrations(&self) -> &'static [&'static str];

    fn has_table(&self, conn: &mut Conn<'_>, name: &str) -> QueryResult<bool>;

    /// Runs `work` in a transaction, while no other instance changes these tables.
    fn with_schema_lock(
        &self,
        conn: &mut Conn<'_>,
        work: &mut dyn FnMut(&mut Conn<'_>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        conn.transaction(work)
    }

    // Transactions

    /// Begins a transaction that the server ends if it idles this long. Unless it is a snapshot, it is READ COMMITTED.
    fn begin(&self, purpose: Purpose, idle_limit: Duration, server: ServerTraits) -> String;

    /// Runs a `SAVEPOINT` statement in the quickest way.
    fn set_savepoint(&self, conn: &mut Conn<'_>, statement: &str) -> QueryResult<()> {
        conn.run_script(statement)
    }

    /// After an error in an application's transaction, whether the cluster has ended that.
    fn abort(&self, _conn: &mut Conn<'_>) -> Option<Abort> {
        None
    }

    /// Follows an application's statements. It fails if the transaction was lost on the way, and shortens the idle
    /// limit so that a frozen process cannot sit on a job's row. In a caller's session, it sets nothing that would
    /// outlast the transaction.
    fn before_commit(&self, _idle_limit: Duration, _is_callers: bool) -> Option<String> {
        None
    }

    /// Keeps statements on their indexes for the rest of a transaction, where they cannot name one. The engine's own
    /// transactions begin with it.
    fn plan_pins(&self) -> Option<&'static str> {
        None
    }

    /// Undoes what [`Backend::begin`] set for an application's transaction, once that has ended.
    fn after_application(&self, _conn: &mut Conn<'_>) -> QueryResult<()> {
        Ok(())
    }

    /// Whether locking a row that does not exist, in a caller's transaction, would keep others from inserting.
    fn locks_gaps(&self) -> bool {
        false
    }

    /// False if no other transaction is waiting for this one. MySQL tells only users with the `PROCESS` privilege.
    fn may_block_others(&self, _conn: &mut Conn<'_>) -> QueryResult<bool> {
        Ok(true)
    }

    /// Adapts a finished statement, as by switching off the session's options that would break it.
    fn adapt<'a>(&self, sql: Sql<'a>, _server: ServerTraits, _is_in_transaction: bool) -> Sql<'a> {
        sql
    }

    /// Makes the rest of a transaction fail quickly, and not wait, if another transaction holds one of these unique keys.
    fn fail_if_keys_are_held(&self, _conn: &mut Conn<'_>, _keys: &[&str]) -> QueryResult<()> {
        Ok(())
    }

    /// A query for the most connections that the server takes, if it has such a limit.
    fn connection_limit(&self) -> Option<&'static str> {
        None
    }

    // Operations

    /// How many of this many jobs the next insert takes. Few lengths make few cached statements.
    fn jobs_per_insert(&self, available: usize) -> usize {
        [250, 50, 8, 4, 2].into_iter().find(|&length| length <= available).unwrap_or(1)
    }

    /// Reads a claim's candidates, if the portable query would not keep other instances off them.
    fn pick(&self, _conn: &mut Conn<'_>, _pick: &Pick<'_>) -> Shortcut<Vec<ClaimedJob>> {
        None
    }

    /// Runs a statement whose `{update_changed}` and `{from_changes}` join the jobs with a table of these values.
    fn join_changes(&self, conn: &mut Conn<'_>, template: &str, rows: &[RowValues]) -> QueryResult<()> {
        let json = serde_json::to_string(rows).expect("numbers and strings");
        conn.execute(conn.sql(template, [json.as_str().into()])).map(drop)
    }

    /// A clause that samples the jobs table, and how many rows each sampled one stands for. The inner `None` says that
    /// the table surely has fewer than `least_rows`.
    fn table_sample(&self, _conn: &mut Conn<'_>, _least_rows: i64) -> Shortcut<Option<(String, f64)>> {
        None
    }

    /// Reclaims the space of finished jobs, if there is much of it and that is quick to do.
    fn vacuum(&self, _conn: &mut Conn<'_>) -> QueryResult<()> {
        Ok(())
    }

    // Fast paths. Each does what the portable code does, and returns `None` to leave the work to that.

    /// Inserts a run of jobs that is small enough for one message to the server.
    fn insert(&self, _conn: &mut Conn<'_>, _jobs: &[&ValidJob]) -> Shortcut<()> {
        None
    }

    /// It also returns the lane that the next page starts with, if any is left.
    fn poll(
        &self,
        _conn: &mut Conn<'_>,
        _request: &PollRequest,
        _page: &PollPage,
    ) -> Shortcut<(LaneHeads, Option<Lane>)> {
        None
    }

    fn scan_tenants(
        &self,
        _conn: &mut Conn<'_>,
        _request: &ClaimRequest,
        _scan: &Scan,
    ) -> Shortcut<Vec<Candidate>> {
        None
    }

    fn claim_turns(
        &self,
        _conn: &mut Conn<'_>,
        _request: &ClaimRequest,
        _shares: &Shares<'_>,
    ) -> Shortcut<Vec<ClaimedJob>> {
        None
    }

    fn claim(&self, _conn: &mut Conn<'_>, _request: &ClaimRequest) -> Shortcut<Claim> {
        None
    }

    fn add_slots(&self, _conn: &mut Conn<'_>, _queue: &QueueName, _tokens: &[LockToken]) -> Shortcut<()> {
        None
    }

    /// Inserts a few jobs and makes a claim for as many, in one commit.
    fn insert_and_claim(
        &self,
        _conn: &mut Conn<'_>,
        _jobs: &[ValidJob],
        _request: &ClaimRequest,
    ) -> Shortcut<Claim> {
        None
    }

    /// Deletes finished jobs that have no flags, unless history is kept, and returns the indexes of those it left.
    fn finish(
        &self,
        _conn: &mut Conn<'_>,
        _tokens: &[LockToken],
        _request: &SuccessorRequest,
        _taken: &mut Successors,
    ) -> Shortcut<Vec<usize>> {
        None
    }

    /// Does what [`Backend::before_commit`] is for, and deletes a job that has no key or flag, without waiting for its
    /// row. False if it left the job.
    fn finish_in_transaction(&self, _conn: &mut Conn<'_>, _token: LockToken) -> Shortcut<bool> {
        None
    }

    /// Makes writes of which [`Write::is_simple`] holds in one statement, and returns the indexes of those it left. At the
    /// end of a handler's transaction, it also does what [`Backend::before_commit`] is for.
    fn checkpoint(
        &self,
        _conn: &mut Conn<'_>,
        _writes: &[&(LockToken, Write)],
        _ends_transaction: bool,
    ) -> Shortcut<Vec<usize>> {
        None
    }

    /// The database's way to wake other instances, if it has one.
    fn channel(&self) -> Option<&'static dyn Channel> {
        None
    }
}

/// Carries short messages between the instances on one set of tables.
pub(crate) trait Channel: Sync {
    /// Inside a transaction, the message goes out with the commit.
    fn send(&self, conn: &mut Conn<'_>, message: &str) -> QueryResult<()>;

    /// Listens on a connection of its own.
    fn listen(&self, endpoint: &Endpoint, hear: Hear<'_>) -> Result<()>;

    /// Listens on a connection of the application's pool.
    fn listen_on(&self, conn: &mut Conn<'_>, hear: Hear<'_>) -> QueryResult<()>;
}
