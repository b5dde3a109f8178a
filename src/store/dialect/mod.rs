//! What differs between databases. The default methods are the portable SQL that SQLite and MySQL share.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
pub(super) mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use diesel::QueryResult;
use diesel::result::Error as DieselError;

use super::census::{self, Sample};
use super::changes::Change;
use super::driver::Driver;
use super::endpoint::Endpoint;
use super::session::{Scope, Session};
use super::sql::{Row, Sql, Value};
use super::{
    Claim, ClaimRequest, ClaimedJob, Offer, Survey, SurveyRequest, Taken, Ticket, acquire, insert, owned,
};
use crate::config::DatabaseKind;
use crate::error::{Error, Result};
use crate::job::{JobId, ValidJob};
use crate::time::DbTime;

/// Fails in a read-only session, so that a handler is not blamed for one. This table is the quickest to plan for.
pub(super) const EMPTY_WRITE: &str = "DELETE FROM {locks} WHERE {no_row}";

pub(crate) enum Fragment {
    Text(&'static str),
    /// This process's clock, for a database that runs inside it.
    LocalClock,
}

/// The fragments, as most databases write them. A dialect overrides those that it writes otherwise.
fn usual_fragment(name: &str) -> Option<Fragment> {
    Some(Fragment::Text(match name {
        // After a table's name, these pin its index.
        "by_key" | "by_lane" | "by_turn" | "by_job" => "",
        // The column that `push_keys` picks rows by.
        "key" => "seq",
        "last_lane_first" => "queue DESC, job_type DESC, priority DESC",
        "no_row" => "FALSE",
        "for_update" => "FOR UPDATE",
        "skip_locked" => "FOR UPDATE SKIP LOCKED",
        // Lets a read see past the snapshot of a caller's transaction.
        "latest" => "",
        // Begins the condition of a locking statement that names only indexed columns.
        "uncovered" => "",
        "unless_taken" => "ON CONFLICT DO NOTHING",
        // One of `{listed_names}`, which is a table made from a JSON array.
        "listed_name" => "n.value",
        "update_changed" => "UPDATE {jobs}",
        // Around a text column, these read it even if it is not UTF-8.
        "raw" | "/raw" => "",
        // The `errors` column with `new_error` before it, cut to its limit.
        "error_log" => "SUBSTR(CONCAT(new_error, COALESCE(errors, '')), 1, {Failure::LOG_LENGTH})",
        _ => return None,
    }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The engine's own statements, which never wait long for a row.
    Engine,
    /// The application's statements.
    Application,
}

/// What the check of a server has found out. The URL's scheme does not tell, because MySQL's and MariaDB's reach both.
#[derive(Clone, Copy, Default)]
pub(crate) struct ServerTraits {
    pub is_mariadb: bool,
    /// Whether it has the variable `innodb_snapshot_isolation`.
    pub has_snapshot_isolation: bool,
}

/// How a server's session is found from another connection.
#[derive(Clone)]
pub(crate) enum SessionMark {
    /// The server's id for it. Ids come round again after a restart, so `since` names the start of the session or the server.
    Id { id: i64, since: String },
    /// A comment that each of its statements starts with. Behind a pooler, the session changes between transactions.
    Comment(String),
}

/// Is told each wake-up message, or `None` after a quiet moment, and says whether to go on listening.
pub(crate) type Hear<'a> = &'a mut dyn FnMut(Option<&str>) -> bool;

pub(crate) trait Dialect: Sync {
    // Connections

    /// Whether it runs in this process, with one writer at a time and no network to fail.
    fn is_embedded(&self) -> bool {
        false
    }

    /// Opens a connection. An embedded database's file is created only if the config allows tables to be.
    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>>;

    /// Readies a connection of the application's pool, and returns the SQL that undoes what the engine may set.
    fn borrow(&self, _session: &mut Session<'_>, _timeout: Duration) -> QueryResult<Option<String>> {
        Ok(None)
    }

    /// Refuses a server that cannot keep the engine's promises.
    fn check_server(&self, session: &mut Session<'_>) -> Result<ServerTraits>;

    /// Gives an error that has just happened the SQLSTATE that [`Fault::of`](super::fault::Fault::of) expects.
    fn with_code(&self, error: DieselError, driver: &mut dyn Driver, scope: &Scope) -> DieselError;

    /// Asks the database whether a transaction is open, whoever began it.
    fn is_in_transaction(&self, session: &mut Session<'_>) -> QueryResult<bool>;

    /// `None` where calls are never given up.
    fn mark_session(&self, _session: &mut Session<'_>, _is_direct: bool) -> QueryResult<Option<SessionMark>> {
        Ok(None)
    }

    /// Has the server end another session, and says whether that was still there.
    fn end_session(&self, _session: &mut Session<'_>, _mark: &SessionMark) -> QueryResult<bool> {
        Ok(false)
    }

    /// False behind a pooler, where neither a named statement nor `LISTEN` stays with its connection.
    fn has_sessions(&self, _endpoint: &Endpoint) -> Result<bool> {
        Ok(true)
    }

    /// Makes the lasting choices for a database that the engine opened by its URL.
    fn configure(&self, _session: &mut Session<'_>, _timeout: Duration) -> QueryResult<()> {
        Ok(())
    }

    // Schema

    /// The SQL of each schema version, from 1 up.
    fn migrations(&self) -> &'static [&'static str];

    fn has_table(&self, session: &mut Session<'_>, name: &str) -> QueryResult<bool>;

    /// Runs `work` in a transaction, while no other instance changes these tables.
    fn with_schema_lock(
        &self,
        session: &mut Session<'_>,
        work: &mut dyn FnMut(&mut Session<'_>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        session.transaction(work)
    }

    // Pieces of statements

    /// The text for `{name}` in a template, unless that is a table.
    fn fragment(&self, name: &str) -> Option<Fragment>;

    /// Begins a READ COMMITTED transaction that may write, and that the server ends if it idles this long.
    fn begin(&self, purpose: Purpose, idle_limit: Duration) -> String;

    /// Follows an application's statements. It fails if the transaction was lost on the way, and shortens the idle
    /// limit so that a frozen process cannot sit on a job's row.
    fn before_commit(&self, _idle_limit: Duration) -> Option<String> {
        None
    }

    /// Keeps statements on their indexes for the rest of a transaction, where they cannot name one. The engine's own
    /// transactions begin with it.
    fn plan_pins(&self) -> Option<&'static str> {
        None
    }

    /// Undoes what [`Dialect::begin`] set for an application's transaction, once that has ended.
    fn after_application(&self, _session: &mut Session<'_>) -> QueryResult<()> {
        Ok(())
    }

    /// Whether locking a row that does not exist, in a caller's transaction, would keep others from inserting.
    fn locks_gaps(&self) -> bool {
        false
    }

    /// Adapts a finished statement, as by switching off the session's options that would break it.
    fn adapt<'a>(&self, sql: Sql<'a>, _server: ServerTraits) -> Sql<'a> {
        sql
    }

    /// Makes the rest of a transaction fail quickly, and not wait, if another transaction holds one of these unique keys.
    fn fail_if_keys_are_held(&self, _session: &mut Session<'_>, _keys: &[&str]) -> QueryResult<()> {
        Ok(())
    }

    /// The start of a `DELETE` that finds its rows through this index.
    fn delete_from(&self, table: &str, _index: &str) -> String {
        format!("DELETE FROM {table}")
    }

    /// The most tickets for one [`Dialect::push_keys`].
    fn keys_per_statement(&self) -> usize {
        usize::MAX
    }

    /// Appends a condition that picks these tickets' rows through an index.
    fn push_keys<'a>(&self, sql: Sql<'a>, tickets: &[Ticket]) -> Sql<'a>;

    /// Reads a `{key}` as a ticket that is good for [`Dialect::push_keys`] alone.
    fn read_key(&self, row: &dyn Row, column: usize) -> QueryResult<Option<Ticket>> {
        Ok(Some(row.int(column)?).filter(|&seq| seq > 0).map(|seq| Ticket::new(JobId::NONE, seq, 0)))
    }

    /// A query for the most connections that the server takes, if it has such a limit.
    fn connection_limit(&self) -> Option<&'static str> {
        None
    }

    /// Appends a condition for the lanes of this queue and type.
    fn push_lane<'a>(&self, sql: Sql<'a>, queue: &'a str, job_type: &'a str) -> Sql<'a> {
        sql.push("queue = ? AND job_type = ?", [queue.into(), job_type.into()])
    }

    /// Appends a condition for the lanes at or before this queue, type and priority, in index order.
    fn push_lanes_up_to<'a>(
        &self,
        sql: Sql<'a>,
        queue: &'a str,
        job_type: &'a str,
        priority: i64,
    ) -> Sql<'a> {
        sql.push(
            "(queue, job_type, priority) <= (?, ?, ?)",
            [queue.into(), job_type.into(), Value::Int(priority)],
        )
    }

    // Operations

    /// Inserts a run of jobs that is small enough for one message to the server.
    fn insert(&self, session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
        insert::with_values(session, jobs)
    }

    /// How many of this many jobs the next [`Dialect::insert`] takes. Few lengths make few cached statements.
    fn jobs_per_insert(&self, available: usize) -> usize {
        [250, 50, 8, 4, 2].into_iter().find(|&length| length <= available).unwrap_or(1)
    }

    fn survey(&self, session: &mut Session<'_>, request: &SurveyRequest) -> QueryResult<Survey> {
        acquire::survey(session, request)
    }

    fn claim(&self, session: &mut Session<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
        session.transaction(|session| acquire::claim(session, request))
    }

    /// Inserts a few jobs and makes a claim for as many, in one commit.
    fn insert_and_claim(
        &self,
        session: &mut Session<'_>,
        jobs: &[ValidJob],
        request: &ClaimRequest,
    ) -> QueryResult<Claim> {
        session
            .transaction(|session| insert::all(session, jobs).and_then(|()| acquire::claim(session, request)))
    }

    /// Reads the portable claim's candidates, in a way that keeps other instances off them.
    fn pick(&self, session: &mut Session<'_>, pick: &acquire::Pick<'_>) -> QueryResult<Vec<ClaimedJob>> {
        acquire::pick(session, pick)
    }

    /// Runs a statement whose `{update_changed}` and `{from_changes}` join the jobs with a table of these.
    fn join_changes(&self, session: &mut Session<'_>, template: &str, changes: &[Change]) -> QueryResult<()> {
        let json = serde_json::to_string(changes).expect("numbers and strings");
        session.execute(session.sql(template, [json.as_str().into()])).map(drop)
    }

    /// Deletes finished jobs in a quicker way than the general one, and returns the indexes of those it left.
    fn finish_quickly(
        &self,
        session: &mut Session<'_>,
        tickets: &[Ticket],
        _offer: &Offer,
        _taken: &mut Taken,
    ) -> QueryResult<Vec<usize>> {
        let Some(no_wait) = self.no_wait(session.scope.server) else {
            return Ok((0..tickets.len()).collect());
        };
        owned::finish_unseen(session, tickets, no_wait)
    }

    /// What goes before a statement so that it fails instead of waiting for a row, if anything can.
    fn no_wait(&self, _server: ServerTraits) -> Option<&'static str> {
        Some("")
    }

    /// Does what [`Dialect::before_commit`] is for, and deletes a job that has no ties. False if it has, or is lost.
    fn finish_plain(&self, session: &mut Session<'_>, ticket: Ticket) -> QueryResult<bool> {
        session.before_commit()?;
        owned::delete_plain(session, ticket)
    }

    /// Some rows from all over the jobs table, or none if it is surely small.
    fn sample(&self, session: &mut Session<'_>, now: DbTime) -> QueryResult<Sample> {
        census::sample_by_seq(session, now)
    }

    /// The database's way to wake other instances, if it has one.
    fn channel(&self) -> Option<&'static dyn Channel> {
        None
    }
}

/// Carries short messages between the instances on one set of tables.
pub(crate) trait Channel: Sync {
    /// Inside a transaction, the message goes out with the commit.
    fn send(&self, session: &mut Session<'_>, message: &str) -> QueryResult<()>;

    /// Listens on a connection of its own.
    fn listen(&self, endpoint: &Endpoint, hear: Hear<'_>) -> Result<()>;

    /// Listens on a connection of the application's pool.
    fn listen_on(&self, session: &mut Session<'_>, hear: Hear<'_>) -> QueryResult<()>;
}

pub(super) fn of(kind: DatabaseKind) -> Result<&'static dyn Dialect> {
    let feature = match kind {
        DatabaseKind::Sqlite => "sqlite",
        DatabaseKind::Postgres => "postgres",
        DatabaseKind::Mysql | DatabaseKind::Mariadb => "mysql",
    };
    match feature {
        #[cfg(feature = "sqlite")]
        "sqlite" => Ok(&sqlite::SqliteDialect),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(&postgres::PostgresDialect),
        #[cfg(feature = "mysql")]
        "mysql" => Ok(&mysql::MysqlDialect),
        _ => Err(Error::Settings(format!(
            "this build of fusee has no {kind} support; build it with `--features {feature}`"
        ))),
    }
}
