//! PostgreSQL.

pub(crate) mod codec;
mod conninfo;
mod functions;
mod listener;

use std::time::Duration;

use diesel::result::Error as DieselError;
use diesel::{Connection, PgConnection, QueryResult};

use self::codec::{Value, ints, optional_ints, sparse_texts};
use self::listener::Notifications;
use super::{Channel, Dialect, EMPTY_WRITE, Fragment, Purpose, ServerTraits, SessionMark, usual_fragment};
use crate::error::{Error, Result};
use crate::job::ValidJob;
use crate::store::census::{self, Sample};
use crate::store::changes::Change;
use crate::store::driver::Driver;
use crate::store::endpoint::Endpoint;
use crate::store::fault::Fault;
use crate::store::session::{Scope, Session};
use crate::store::sql::{Row, Sql, values};
use crate::store::{Claim, ClaimRequest, Offer, Survey, SurveyRequest, Taken, Ticket, insert};
use crate::time::DbTime;

const OLDEST_VERSION: i64 = 13;
/// The most that fit, at the table's fill factor.
const ROWS_PER_PAGE: i64 = 30;
const SAMPLED_PAGES: i64 = 400;
/// Tells a session from every other that has had its process id.
const SESSION_START: &str = "extract(epoch FROM backend_start)::text";

const PIN_PLANS: &str =
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off";

pub(super) struct PostgresDialect;

impl Dialect for PostgresDialect {
    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>> {
        Ok(Box::new(conninfo::connect(endpoint, PgConnection::establish)?))
    }

    fn check_server(&self, session: &mut Session<'_>) -> Result<ServerTraits> {
        let sql = session.sql(
            "SELECT current_setting('server_version_num')::bigint, current_setting('server_encoding')",
            [],
        );
        let (version, encoding) = session.row(sql, |row| Ok((row.int(0)? / 10_000, row.text(1))))?;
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
    fn is_in_transaction(&self, session: &mut Session<'_>) -> QueryResult<bool> {
        let mut began = || session.row(session.sql("SELECT now()", []), |row| row.int(0));
        Ok(began()? == began()?)
    }

    fn mark_session(&self, session: &mut Session<'_>, is_direct: bool) -> QueryResult<Option<SessionMark>> {
        if !is_direct {
            return Ok(Some(SessionMark::Comment(format!("/* {} */ ", uuid::Uuid::now_v7().simple()))));
        }
        let own = format!("SELECT pid, {SESSION_START} FROM pg_stat_get_activity(pg_backend_pid())");
        session.optional_row(session.sql(&own, []), |row| {
            Ok(SessionMark::Id { id: row.int(0)?, since: row.text(1) })
        })
    }

    fn end_session(&self, session: &mut Session<'_>, mark: &SessionMark) -> QueryResult<bool> {
        let end = session.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE ", []);
        let sql = match mark {
            SessionMark::Id { id, since } => {
                end.push(SESSION_START, []).push(" = ? AND pid = ?", values![since.as_str(), *id])
            }
            // An idle session has gone back to the pooler, and may serve another client next.
            SessionMark::Comment(comment) => {
                end.push("state <> 'idle' AND starts_with(query, ?)", values![comment.as_str()])
            }
        };
        Ok(!session.rows(sql, |_| Ok(()))?.is_empty())
    }

    fn has_sessions(&self, endpoint: &Endpoint) -> Result<bool> {
        Ok(!endpoint.server().is_some_and(|url| url.is_pooled) && listener::is_direct(endpoint)?)
    }

    fn fail_if_keys_are_held(&self, session: &mut Session<'_>, _: &[&str]) -> QueryResult<()> {
        session.run_script("SET LOCAL lock_timeout = '10ms'")
    }

    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../../migrations/postgres/0001_jobs.sql"),
            include_str!("../../../../migrations/postgres/0002_upgrade.sql"),
        ]
    }

    fn has_table(&self, session: &mut Session<'_>, name: &str) -> QueryResult<bool> {
        let sql = session.sql(
            "SELECT count(*) FROM pg_class WHERE relname = ?::name AND pg_table_is_visible(oid)",
            values![name],
        );
        session.row(sql, |row| Ok(row.int(0)? > 0))
    }

    fn with_schema_lock(
        &self,
        session: &mut Session<'_>,
        work: &mut dyn FnMut(&mut Session<'_>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        session.transaction(|session| {
            session
                .run_script("SELECT pg_advisory_xact_lock(hashtext('fusee'), hashtext('{migrations}'))")?;
            work(session)
        })
    }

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
            "from_changes" => {
                "FROM (
                    SELECT unnest(?) AS id, unnest(?) AS new_state, unnest(?) AS delay,
                        unnest(?) AS new_due_at, unnest(?) AS new_attempts, unnest(?) AS new_crashes,
                        unnest(?) AS new_error, unnest(?) AS new_cause, unnest(?) AS new_series
                 ) changes WHERE {jobs}.id = changes.id"
            }
            _ => return usual_fragment(name),
        }))
    }

    fn begin(&self, purpose: Purpose, idle_limit: Duration) -> String {
        let first_statements = match purpose {
            Purpose::Engine => PIN_PLANS,
            Purpose::Application => EMPTY_WRITE,
        };
        format!("BEGIN ISOLATION LEVEL READ COMMITTED; {}; {first_statements}", limit_idling(idle_limit))
    }

    fn before_commit(&self, idle_limit: Duration) -> Option<String> {
        Some(limit_idling(idle_limit))
    }

    fn plan_pins(&self) -> Option<&'static str> {
        Some(PIN_PLANS)
    }

    fn push_keys<'a>(&self, sql: Sql<'a>, tickets: &[Ticket]) -> Sql<'a> {
        sql.push("id = ANY (?)", values![Value::Ids(tickets.iter().map(|ticket| ticket.id.0).collect())])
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

    fn insert(&self, session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
        // Arrays pay only from the second job on.
        if jobs.len() == 1 {
            return insert::with_values(session, jobs);
        }
        functions::insert(session, jobs)
    }

    fn read_key(&self, row: &dyn Row, column: usize) -> QueryResult<Option<Ticket>> {
        Ok(Some(row.id(column)?).filter(|id| !id.is_nil()).map(|id| Ticket::new(id.into(), 0, 0)))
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

    fn survey(&self, session: &mut Session<'_>, request: &SurveyRequest) -> QueryResult<Survey> {
        functions::survey(session, request)
    }

    fn claim(&self, session: &mut Session<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
        functions::claim(session, request)
    }

    fn insert_and_claim(
        &self,
        session: &mut Session<'_>,
        jobs: &[ValidJob],
        request: &ClaimRequest,
    ) -> QueryResult<Claim> {
        functions::insert_and_claim(session, jobs, request)
    }

    /// Reading JSON would take the server half as long again as the update itself.
    fn join_changes(&self, session: &mut Session<'_>, template: &str, changes: &[Change]) -> QueryResult<()> {
        let columns = values![
            Value::Ids(changes.iter().map(|change| change.id.0).collect()),
            optional_ints(changes, |change| change.new_state),
            optional_ints(changes, |change| change.delay),
            optional_ints(changes, |change| change.new_due_at.map(|time| time.0)),
            ints(changes, |change| change.new_attempts.into()),
            ints(changes, |change| change.new_crashes.into()),
            sparse_texts(changes, |change| change.new_error.as_deref()),
            sparse_texts(changes, |change| change.new_cause.as_deref()),
            sparse_texts(changes, |change| change.new_series.as_deref()),
        ];
        session.execute(session.sql(template, columns)).map(drop)
    }

    fn finish_plain(&self, session: &mut Session<'_>, ticket: Ticket) -> QueryResult<bool> {
        functions::finish_plain(session, ticket)
    }

    fn finish_quickly(
        &self,
        session: &mut Session<'_>,
        tickets: &[Ticket],
        offer: &Offer,
        taken: &mut Taken,
    ) -> QueryResult<Vec<usize>> {
        functions::finish_quickly(session, tickets, offer, taken)
    }

    fn sample(&self, session: &mut Session<'_>, now: DbTime) -> QueryResult<Sample> {
        let size = "SELECT pg_relation_size('{jobs}') / current_setting('block_size')::bigint";
        let (pages, mut sample) = (session.row(session.sql(size, []), |row| row.int(0))?, Sample::default());
        if pages * ROWS_PER_PAGE > census::COUNTED_EXACTLY {
            let rows = Sample::columns(session.sql("SELECT ", []), now).push(
                " FROM {jobs} TABLESAMPLE SYSTEM (100.0 * ? / ?) REPEATABLE (0)",
                values![SAMPLED_PAGES, pages],
            );
            sample.add(session.rows(rows, Sample::read)?, pages as f64 / SAMPLED_PAGES as f64);
        }
        Ok(sample)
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
