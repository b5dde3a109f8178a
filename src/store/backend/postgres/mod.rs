//! PostgreSQL.

mod conninfo;
mod functions;
mod listener;

use std::ops::RangeInclusive;
use std::time::Duration;

use diesel::result::Error as DieselError;
use diesel::{PgConnection, QueryResult};

use self::listener::Notifications;
use crate::config::url::Host;
use crate::error::{Error, Result};
use crate::job::{JobId, QueueName, ValidJob};
use crate::model::{
    Candidate, Claim, ClaimRequest, ClaimedJob, Lane, LaneHeads, LockToken, PollPage, PollRequest, Scan,
    Shares, SuccessorRequest, Successors, Write,
};
use crate::store::conn::backend::{
    Backend, Channel, EMPTY_WRITE, Purpose, RowValues, ServerTraits, SessionEnd, SessionMark, Shortcut,
};
use crate::store::conn::endpoint::{Endpoint, Primary};
use crate::store::conn::{Conn, Scope};
use crate::store::sql::driver::Driver;
use crate::store::sql::fault::Fault;
use crate::store::sql::syntax::{Fragment, Syntax, usual_fragment};
use crate::store::sql::{Row, Sql, postgres, values};

const OLDEST_VERSION: i64 = 13;
/// The most that fit, at the table's fill factor.
const ROWS_PER_PAGE: i64 = 30;
const SAMPLED_PAGES: i64 = 400;
/// How many dead rows make the engine vacuum the jobs table. A job leaves two.
const VACUUMED_ROWS: RangeInclusive<i64> = 400_000..=10_000_000;
/// Tells a session from every other that has had its process id.
const SESSION_START: &str = "extract(epoch FROM backend_start)::text";

const PIN_PLANS: &str =
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off";

pub(super) struct PostgresBackend;

impl Syntax for PostgresBackend {
    fn fragment(&self, name: &str) -> Option<Fragment> {
        Some(Fragment::Text(match name {
            "now" => "(extract(epoch FROM statement_timestamp()) * 1000000)::bigint",
            "key" => "id",
            "last_lane_first" => "{lane}(queue, job_type) DESC, priority DESC",
            "nobody" => "DEFAULT",
            "integer" => "bigint",
            "listed_names" => "json_array_elements_text(?::json) n",
            "raw" => "convert_to(",
            "/raw" => ", 'SQL_ASCII')",
            // In a SQL_ASCII database `left` counts bytes and may cut a character, so the entry that it cuts goes whole.
            "error_log" => {
                "CASE WHEN length(concat(new_error, errors)) <= {Failure::LOG_LENGTH} THEN concat(new_error, errors)
                 ELSE left(concat(new_error, errors), {Failure::LOG_LENGTH}
                    - strpos(reverse(left(concat(new_error, errors), {Failure::LOG_LENGTH})), chr(30))) END"
            }
            "latest_error" => "split_part(errors, chr(30), 2)",
            // In a SQL_ASCII database `left` may cut a character, which the server would refuse to send as text.
            "shortened_body" => "{raw}left(body, 1000){/raw}",
            "from_changes" => {
                "FROM (
                    SELECT unnest(?) AS id, unnest(?) AS new_state,
                        unnest(?) AS new_due_at, unnest(?) AS new_attempts, unnest(?) AS new_crashes,
                        unnest(?) AS new_error, unnest(?) AS new_cause, unnest(?) AS new_series,
                        unnest(?) AS new_progress
                 ) changes WHERE {jobs}.id = changes.id"
            }
            _ => return usual_fragment(name),
        }))
    }

    fn push_keys<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a> {
        sql.push(
            "id = ANY (?)",
            values![postgres::Value::Ids(tokens.iter().map(|token| token.id.0).collect())],
        )
    }

    fn push_job_ids<'a>(&self, sql: Sql<'a>, jobs: &[JobId]) -> Sql<'a> {
        sql.push("job_id = ANY (?)", values![postgres::Value::Ids(jobs.iter().map(|id| id.0).collect())])
    }

    fn read_key(&self, row: &dyn Row, column: usize) -> QueryResult<Option<LockToken>> {
        Ok(Some(row.id(column)?).filter(|id| !id.is_nil()).map(|id| LockToken::new(id.into(), 0, 0)))
    }

    fn push_lane<'a>(&self, sql: Sql<'a>, queue: &'a str, job_type: &'a str) -> Sql<'a> {
        sql.push(
            "{lane}(queue, job_type) = {lane}(?, ?) AND queue = ? AND job_type = ?",
            values![queue, job_type, queue, job_type],
        )
    }

    fn push_lanes_up_to<'a>(
        &self,
        sql: Sql<'a>,
        queue: &'a str,
        job_type: &'a str,
        priority: i64,
    ) -> Sql<'a> {
        sql.push(
            "({lane}(queue, job_type), priority) <= ({lane}(?, ?), ?)",
            values![queue, job_type, priority],
        )
    }
}

impl Backend for PostgresBackend {
    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>> {
        Ok(Box::new(conninfo::connect::<PgConnection>(endpoint)?))
    }

    fn primary_at(&self, endpoint: &Endpoint, host: &Host) -> Option<Primary> {
        conninfo::primary_at(endpoint, host)
    }

    fn check_server(&self, conn: &mut Conn<'_>) -> Result<ServerTraits> {
        let sql = conn.sql(
            "SELECT current_setting('server_version_num')::bigint, current_setting('server_encoding')",
            [],
        );
        let (version, encoding) = conn.row(sql, |row| Ok((row.int(0)? / 10_000, row.text(1))))?;
        let refuse = |message| Err(Error::Incompatible(message));
        if version < OLDEST_VERSION {
            return refuse(format!(
                "the server is PostgreSQL {version}; fusee needs {OLDEST_VERSION} or later"
            ));
        }
        // Any other encoding refuses some characters, and would abort the transaction that enqueued them.
        if !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            return refuse(format!("the database's encoding is {encoding}; fusee needs UTF8"));
        }
        Ok(ServerTraits::default())
    }

    /// Every error of the server's has a code. One without is libpq's own, about the connection.
    fn with_code(&self, error: DieselError, _: &mut dyn Driver, _: &Scope) -> DieselError {
        match &error {
            DieselError::DatabaseError(_, cause) if cause.sqlstate().is_none() => {
                Fault::ConnectionLost.assign(error, None)
            }
            _ => error,
        }
    }

    /// `now()` stands still inside a transaction. Trying a savepoint would put an error in the server's log.
    fn is_in_transaction(&self, conn: &mut Conn<'_>) -> QueryResult<bool> {
        let mut began = || conn.row(conn.sql("SELECT now()", []), |row| row.int(0));
        Ok(began()? == began()?)
    }

    fn mark_session(&self, conn: &mut Conn<'_>, is_direct: bool) -> QueryResult<Option<SessionMark>> {
        if !is_direct {
            return Ok(Some(SessionMark::Comment(format!("/* {} */ ", uuid::Uuid::now_v7().simple()))));
        }
        let own = format!("SELECT pid, {SESSION_START} FROM pg_stat_get_activity(pg_backend_pid())");
        conn.optional_row(conn.sql(&own, []), |row| {
            Ok(SessionMark::Id { id: row.int(0)?, since: row.text(1) })
        })
    }

    fn end_session(&self, conn: &mut Conn<'_>, mark: &SessionMark) -> QueryResult<SessionEnd> {
        // A session that writes the log is most likely committing, and will wait for a standby next.
        let end = "SELECT CASE WHEN lower(wait_event) IN ('syncrep', 'walwrite', 'walsync') THEN -1
                ELSE pg_terminate_backend(pid)::int END::bigint
            FROM pg_stat_activity WHERE ";
        let end = conn.sql(end, []);
        let sql = match mark {
            SessionMark::Id { id, since } => {
                end.push(SESSION_START, []).push(" = ? AND pid = ?", values![since.as_str(), *id])
            }
            // An idle session has gone back to the pooler, and may serve another client next.
            SessionMark::Comment(comment) => {
                end.push("state <> 'idle' AND starts_with(query, ?)", values![comment.as_str()])
            }
        };
        Ok(match conn.optional_row(sql, |row| row.int(0))? {
            None => SessionEnd::Gone,
            Some(-1) => SessionEnd::AwaitsStandby,
            Some(_) => SessionEnd::Ending,
        })
    }

    fn has_sessions(&self, endpoint: &Endpoint) -> Result<bool> {
        Ok(!endpoint.server().is_some_and(|url| url.is_pooled) && listener::is_direct(endpoint)?)
    }

    fn fail_if_keys_are_held(&self, conn: &mut Conn<'_>, _: &[&str]) -> QueryResult<()> {
        conn.run_script("SET LOCAL lock_timeout = '10ms'")
    }

    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../../migrations/postgres/0001_jobs.sql"),
            include_str!("../../../../migrations/postgres/0002_upgrade.sql"),
        ]
    }

    fn has_table(&self, conn: &mut Conn<'_>, name: &str) -> QueryResult<bool> {
        let sql = conn.sql(
            "SELECT count(*) FROM pg_class WHERE relname = ?::name AND pg_table_is_visible(oid)",
            values![name],
        );
        conn.row(sql, |row| Ok(row.int(0)? > 0))
    }

    fn with_schema_lock(
        &self,
        conn: &mut Conn<'_>,
        work: &mut dyn FnMut(&mut Conn<'_>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        conn.transaction(|conn| {
            conn.run_script("SELECT pg_advisory_xact_lock(hashtext('fusee'), hashtext('{migrations}'))")?;
            work(conn)
        })
    }

    fn begin(&self, purpose: Purpose, idle_limit: Duration, _: ServerTraits) -> String {
        let (isolation, first_statements) = match purpose {
            Purpose::Engine => ("READ COMMITTED", PIN_PLANS),
            Purpose::Application => ("READ COMMITTED", EMPTY_WRITE),
            Purpose::Snapshot => ("REPEATABLE READ", PIN_PLANS),
        };
        format!("BEGIN ISOLATION LEVEL {isolation}; {}; {first_statements}", limit_idling(idle_limit))
    }

    fn before_commit(&self, idle_limit: Duration, _: bool) -> Option<String> {
        Some(limit_idling(idle_limit))
    }

    fn may_block_others(&self, conn: &mut Conn<'_>) -> QueryResult<bool> {
        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        conn.row(conn.sql(waiting, []), |row| Ok(row.int(0)? > 0))
    }

    fn plan_pins(&self) -> Option<&'static str> {
        Some(PIN_PLANS)
    }

    fn connection_limit(&self) -> Option<&'static str> {
        Some(
            "SELECT current_setting('max_connections')::bigint
                - current_setting('superuser_reserved_connections')::bigint",
        )
    }

    fn jobs_per_insert(&self, available: usize) -> usize {
        available.min(10_000)
    }

    /// Reading JSON would take the server half as long again as the update itself.
    fn join_changes(&self, conn: &mut Conn<'_>, template: &str, rows: &[RowValues]) -> QueryResult<()> {
        let columns = values![
            postgres::Value::Ids(rows.iter().map(|row| row.id.0).collect()),
            postgres::optional_ints(rows, |row| row.new_state),
            postgres::optional_ints(rows, |row| row.new_due_at),
            postgres::optional_ints(rows, |row| row.new_attempts),
            postgres::optional_ints(rows, |row| row.new_crashes),
            postgres::sparse_texts(rows, |row| row.new_error.as_deref()),
            postgres::sparse_texts(rows, |row| row.new_cause.as_deref()),
            postgres::sparse_texts(rows, |row| row.new_series.as_deref()),
            postgres::sparse_texts(rows, |row| row.new_progress.as_deref()),
        ];
        conn.execute(conn.sql(template, columns)).map(drop)
    }

    fn table_sample(&self, conn: &mut Conn<'_>, least_rows: i64) -> Shortcut<Option<(String, f64)>> {
        let size = "SELECT pg_relation_size('{jobs}') / current_setting('block_size')::bigint";
        Some(conn.row(conn.sql(size, []), |row| row.int(0)).map(|pages| {
            let weight = pages as f64 / SAMPLED_PAGES as f64;
            let clause = format!("TABLESAMPLE SYSTEM ({}) REPEATABLE (0)", 100.0 / weight);
            (pages * ROWS_PER_PAGE > least_rows).then_some((clause, weight))
        }))
    }

    /// A vacuum reads every index whole. So a table with a large backlog is left to autovacuum, and so is one that has
    /// grown too far for the vacuum to end within a call's time limit.
    fn vacuum(&self, conn: &mut Conn<'_>) -> QueryResult<()> {
        let counts =
            "SELECT pg_stat_get_dead_tuples('{jobs}'::regclass), pg_stat_get_live_tuples('{jobs}'::regclass)";
        let (dead, live) = conn.row(conn.sql(counts, []), |row| Ok((row.int(0)?, row.int(1)?)))?;
        match VACUUMED_ROWS.contains(&dead) && live < *VACUUMED_ROWS.start() {
            true => conn.run_script("VACUUM (SKIP_LOCKED) {jobs}"),
            false => Ok(()),
        }
    }

    /// Arrays pay only from the second job on.
    fn insert(&self, conn: &mut Conn<'_>, jobs: &[&ValidJob]) -> Shortcut<()> {
        (jobs.len() > 1).then(|| functions::insert(conn, jobs))
    }

    fn poll(
        &self,
        conn: &mut Conn<'_>,
        request: &PollRequest,
        page: &PollPage,
    ) -> Shortcut<(LaneHeads, Option<Lane>)> {
        Some(functions::poll(conn, request, page))
    }

    fn scan_tenants(
        &self,
        conn: &mut Conn<'_>,
        request: &ClaimRequest,
        scan: &Scan,
    ) -> Shortcut<Vec<Candidate>> {
        Some(functions::scan_tenants(conn, request, scan))
    }

    fn claim_turns(
        &self,
        conn: &mut Conn<'_>,
        request: &ClaimRequest,
        shares: &Shares<'_>,
    ) -> Shortcut<Vec<ClaimedJob>> {
        Some(functions::claim_turns(conn, request, shares))
    }

    fn claim(&self, conn: &mut Conn<'_>, request: &ClaimRequest) -> Shortcut<Claim> {
        Some(functions::claim(conn, request))
    }

    fn add_slots(&self, conn: &mut Conn<'_>, queue: &QueueName, tokens: &[LockToken]) -> Shortcut<()> {
        let ids = postgres::Value::Ids(tokens.iter().map(|token| token.id.0).collect());
        let insert = "INSERT INTO {slots} (queue, job_id) SELECT ?, unnest(?) {unless_taken}";
        let sql = conn.sql(insert, values![queue.as_str(), ids]).reusable(conn.scope.has_sessions);
        (!tokens.is_empty()).then(|| conn.execute(sql).map(drop))
    }

    fn insert_and_claim(
        &self,
        conn: &mut Conn<'_>,
        jobs: &[ValidJob],
        request: &ClaimRequest,
    ) -> Shortcut<Claim> {
        Some(functions::insert_and_claim(conn, jobs, request))
    }

    fn finish(
        &self,
        conn: &mut Conn<'_>,
        tokens: &[LockToken],
        request: &SuccessorRequest,
        taken: &mut Successors,
    ) -> Shortcut<Vec<usize>> {
        Some(functions::finish(conn, tokens, request, taken))
    }

    fn finish_in_transaction(&self, conn: &mut Conn<'_>, token: LockToken) -> Shortcut<bool> {
        Some(functions::finish_one(conn, token))
    }

    fn checkpoint(
        &self,
        conn: &mut Conn<'_>,
        writes: &[&(LockToken, Write)],
        ends_transaction: bool,
    ) -> Shortcut<Vec<usize>> {
        Some(functions::checkpoint(conn, writes, ends_transaction))
    }

    fn channel(&self) -> Option<&'static dyn Channel> {
        Some(&Notifications)
    }
}

fn limit_idling(limit: Duration) -> String {
    format!("SET LOCAL idle_in_transaction_session_timeout = {}", idle_millis(limit))
}

fn idle_millis(limit: Duration) -> i32 {
    limit.as_millis().clamp(1, i32::MAX as u128) as i32
}
