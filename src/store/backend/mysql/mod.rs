//! MySQL and MariaDB, on InnoDB.

mod cluster;
mod server;

use std::time::Duration;

use diesel::QueryResult;
use diesel::deserialize::{self, FromSql};
use diesel::mariadb::Mariadb;
use diesel::mysql::Mysql;
use diesel::mysql_like::MysqlValue;
use diesel::query_builder::AstPass;
use diesel::result::Error as DieselError;
use diesel::sql_types::{BigInt, Binary, Nullable, Text};

use crate::error::Result;
use crate::model::{
    Claim, ClaimRequest, ClaimedJob, LARGE_CLAIM, LockToken, Pick, State, SuccessorRequest, Successors,
};
use crate::store::conn::backend::{
    Abort, Backend, EMPTY_WRITE, Purpose, ServerTraits, SessionEnd, SessionMark, Shortcut,
};
use crate::store::conn::endpoint::Endpoint;
use crate::store::conn::{Conn, Scope};
use crate::store::ops::{acquire, owned};
use crate::store::rows::read;
use crate::store::rules::trails;
use crate::store::sql::driver::Driver;
use crate::store::sql::fault::Fault;
use crate::store::sql::syntax::{Fragment, Syntax, usual_fragment};
use crate::store::sql::{Codec, Sql, Value, list, values};

/// Each row that a claim skips takes memory in the server until the commit, and MariaDB aborts if that fills its buffers.
/// So only the claim that has the turn may skip many, however many instances there are.
const MOST_MISSED: usize = 10_000;
const MOST_MISSED_OUT_OF_TURN: usize = 500;

/// The shortest lists of keys, which the default batch size makes, are bound so that their statements are cached.
const MOST_BOUND: usize = 4;

/// Makes a `DELETE` fail instead of waiting for a row. Only MariaDB has this, so only it has fast paths to finish jobs.
const NO_WAIT: &str = "SET STATEMENT innodb_lock_wait_timeout = 0 FOR ";

/// Fails outside a transaction, where a savepoint is gone as soon as it is set. MySQL has no variable that would tell.
const TRANSACTION_PROBE: &str = "SAVEPOINT no_transaction_is_open; RELEASE SAVEPOINT no_transaction_is_open";

/// Has a Galera node first apply what the others have committed. It would otherwise miss a job that a moment ago was
/// enqueued or claimed elsewhere, and could number a new job below an older one. Inside a transaction it does nothing.
const CATCH_UP: &str = "wsrep_sync_wait = 7, wsrep_dirty_reads = 0";

/// Fails a statement, by giving a variable an impossible value, if its transaction is gone. MariaDB reports no error when Galera
/// rolls a transaction back just as a statement is being prepared. The statements after that would each commit by
/// themselves, and the `COMMIT` would succeed without those before.
const STILL_OPEN: &str = "wsrep_dirty_reads = 2 - 2 * @@in_transaction";

pub(super) struct MysqlBackend;

impl Syntax for MysqlBackend {
    fn fragment(&self, name: &str) -> Option<Fragment> {
        // Left to itself, the optimizer scans a table that it believes small, and waits for every locked row in it.
        Some(Fragment::Text(match name {
            "now" => "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
            "by_lane" => "FORCE INDEX (lane)",
            "by_key" => "FORCE INDEX (PRIMARY)",
            "by_turn" => "FORCE INDEX (turn)",
            "by_tenant" => "FORCE INDEX (tenant)",
            "by_due" => "FORCE INDEX (due)",
            "by_expiry" => "FORCE INDEX (expiry)",
            "by_job" => "FORCE INDEX (job_id)",
            // MariaDB scans even a forced index if that holds every column named.
            "uncovered" => "unindexed = 0 AND",
            // `sql_safe_updates` refuses a condition that names no key.
            "no_row" => "id = 0",
            "latest" => "FOR UPDATE",
            "touch" => "touches = 1 - touches",
            "unless_taken" => "ON DUPLICATE KEY UPDATE job_id = job_id",
            "nobody" => "0x00000000000000000000000000000000",
            "integer" => "SIGNED",
            "listed_names" => {
                "JSON_TABLE(?, '$[*]' COLUMNS (value VARCHAR(200) CHARACTER SET utf8mb4 PATH '$')) n"
            }
            "latest_error" => "SUBSTRING_INDEX(errors, _utf8mb4 x'1e', 2)",
            "listed_name" => "CAST(n.value AS BINARY)",
            "update_changed" => {
                "UPDATE JSON_TABLE(?, '$[*]' COLUMNS (
                    changed_seq BIGINT PATH '$.seq', new_state BIGINT PATH '$.new_state',
                    new_due_at BIGINT PATH '$.new_due_at',
                    new_attempts BIGINT PATH '$.new_attempts', new_crashes BIGINT PATH '$.new_crashes',
                    new_error MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.new_error',
                    new_cause VARCHAR(200) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.new_cause',
                    new_series MEDIUMTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.new_series',
                    new_progress TEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$.new_progress'
                 )) AS changes STRAIGHT_JOIN {jobs} {by_key} ON seq = changed_seq"
            }
            "from_changes" => "",
            _ => return usual_fragment(name),
        }))
    }

    fn delete_from(&self, table: &str, index: &str) -> String {
        format!("DELETE {table} FROM {table} {index}")
    }

    fn keys_per_statement(&self) -> usize {
        // From 1000 values on, MariaDB turns a list into a subquery, which may scan.
        999
    }

    fn push_keys<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a> {
        push_seqs(sql, tokens.iter().map(|token| token.seq).collect())
    }

    fn push_keys_to_write<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a> {
        push_ranges(sql, tokens.iter().map(|token| token.seq).collect())
    }

    fn push_lanes_up_to<'a>(
        &self,
        sql: Sql<'a>,
        queue: &'a str,
        job_type: &'a str,
        priority: i64,
    ) -> Sql<'a> {
        // A row comparison gets no index range here.
        sql.push(
            "(queue < ? OR (queue = ? AND (job_type < ? OR (job_type = ? AND priority <= ?))))",
            values![queue, queue, job_type, job_type, priority],
        )
    }
}

impl Backend for MysqlBackend {
    fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Driver>> {
        endpoint.connect(server::connect)
    }

    fn borrow(&self, conn: &mut Conn<'_>, _: Duration) -> QueryResult<Option<String>> {
        let sql = conn.sql(
            "SELECT CAST(@@wait_timeout AS SIGNED), CAST(@@innodb_lock_wait_timeout AS SIGNED),
                CAST(@@autocommit AS SIGNED)",
            [],
        );
        let (idle, lock_wait, autocommit) =
            conn.row(sql, |row| Ok((row.int(0)?, row.int(1)?, row.int(2)?)))?;
        if autocommit == 0 {
            conn.run_script("SET autocommit = 1")?;
        }
        Ok(Some(format!(
            "SET wait_timeout = {idle}, innodb_lock_wait_timeout = {lock_wait}, autocommit = {autocommit}"
        )))
    }

    fn check_server(&self, conn: &mut Conn<'_>) -> Result<ServerTraits> {
        server::check(conn)
    }

    fn with_code(&self, error: DieselError, driver: &mut dyn Driver, scope: &Scope) -> DieselError {
        server::with_code(error, driver, scope)
    }

    fn is_in_transaction(&self, conn: &mut Conn<'_>) -> QueryResult<bool> {
        match conn.run_script(TRANSACTION_PROBE) {
            Err(error) if Fault::of(&error) == Fault::Refused => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn mark_session(&self, conn: &mut Conn<'_>, _: bool) -> QueryResult<Option<SessionMark>> {
        server::mark_session(conn).map(Some)
    }

    fn end_session(&self, conn: &mut Conn<'_>, mark: &SessionMark) -> QueryResult<SessionEnd> {
        server::end_session(conn, mark)
    }

    /// `sql_safe_updates` refuses a statement whose plan scans a table, even a table of three rows.
    /// `innodb_snapshot_isolation` rolls back a caller's transaction that locks a row which is newer than its snapshot.
    fn adapt<'a>(&self, sql: Sql<'a>, server: ServerTraits, is_in_transaction: bool) -> Sql<'a> {
        // A read that waits for locks can fail between two rows, and libmariadb hangs if that statement is run again.
        // Galera can do the same to any read in a transaction.
        let may_be_aborted = server.is_galera && is_in_transaction;
        let may_fail_midway =
            sql.text().ends_with("FOR UPDATE") || may_be_aborted && sql.text().starts_with("SELECT");
        let sql = if may_fail_midway { sql.reusable(false) } else { sql };
        const SET_STATEMENT: &str = "SET STATEMENT ";
        let settings = [
            Some("sql_safe_updates = 0"),
            server.has_snapshot_isolation.then_some("innodb_snapshot_isolation = 0"),
            server.is_galera.then_some(if may_be_aborted { STILL_OPEN } else { CATCH_UP }),
        ];
        let settings = Vec::from_iter(settings.into_iter().flatten()).join(", ");
        let is_one_of = |verbs: &[&str]| verbs.iter().any(|verb| sql.text().starts_with(verb));
        if !server.is_mariadb && is_one_of(&["UPDATE", "DELETE"]) {
            sql.insert("UPDATE".len(), " /*+ SET_VAR(sql_safe_updates = 0) */")
        } else if server.is_mariadb && is_one_of(&["SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE"]) {
            sql.insert(0, &format!("{SET_STATEMENT}{settings} FOR "))
        } else if is_one_of(&[SET_STATEMENT]) {
            sql.insert(SET_STATEMENT.len(), &format!("{settings}, "))
        } else {
            sql
        }
    }

    fn fail_if_keys_are_held(&self, conn: &mut Conn<'_>, keys: &[&str]) -> QueryResult<()> {
        let select = "SELECT name FROM {keys} {by_key} WHERE {uncovered} kind = {KeyKind::Unique}";
        let sql = conn.sql(select, []).push_list(" AND name", keys.iter().map(|&key| key.into()));
        conn.rows(sql.push(" FOR UPDATE NOWAIT", []), |_| Ok(())).map(drop)
    }

    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../../migrations/mysql/0001_jobs.sql"),
            include_str!("../../../../migrations/mysql/0002_upgrade.sql"),
        ]
    }

    fn has_table(&self, conn: &mut Conn<'_>, name: &str) -> QueryResult<bool> {
        let sql = conn.sql(
            "SELECT COUNT(*) FROM information_schema.tables
             WHERE table_schema = DATABASE() AND table_name = ?",
            values![name],
        );
        conn.row(sql, |row| Ok(row.int(0)? > 0))
    }

    fn with_schema_lock(
        &self,
        conn: &mut Conn<'_>,
        work: &mut dyn FnMut(&mut Conn<'_>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        // Each DDL statement ends the transaction, so the lock belongs to the session. Its name is server-wide.
        const NAME: &str = "RIGHT(CONCAT(DATABASE(), '.{migrations}'), 64)";
        let lock = || format!("SELECT GET_LOCK({NAME}, 60)");
        while conn.row(conn.sql(&lock(), []), |row| row.int(0))? == 0 {}
        let result = conn.transaction(work);
        conn.run_script(&format!("DO RELEASE_LOCK({NAME})")).and(result)
    }

    fn begin(&self, purpose: Purpose, idle_limit: Duration, server: ServerTraits) -> String {
        let (settings, first_statements) = match purpose {
            Purpose::Engine | Purpose::Snapshot => ("innodb_lock_wait_timeout = 1", String::new()),
            // A deadlock rolls the transaction back. With autocommit, a handler that went on would commit each write.
            Purpose::Application => (
                "innodb_lock_wait_timeout = DEFAULT, autocommit = 0",
                format!("; {EMPTY_WRITE}; SAVEPOINT lost_to_a_deadlock_or_ddl"),
            ),
        };
        let isolation = if purpose == Purpose::Snapshot { "REPEATABLE READ" } else { "READ COMMITTED" };
        let catch_up =
            if server.is_galera { format!("SET STATEMENT {CATCH_UP} FOR ") } else { String::new() };
        format!(
            "SET wait_timeout = {}, {settings};
             SET TRANSACTION ISOLATION LEVEL {isolation}; {catch_up}START TRANSACTION{first_statements}",
            wait_timeout(idle_limit)
        )
    }

    fn set_savepoint(&self, conn: &mut Conn<'_>, statement: &str) -> QueryResult<()> {
        // diesel makes three round trips of a script on MariaDB, and one of a prepared statement. MySQL cannot prepare it.
        match conn.scope.server.is_mariadb {
            true => conn.execute(conn.sql(statement, [])).map(drop),
            false => conn.run_script(statement),
        }
    }

    fn abort(&self, conn: &mut Conn<'_>) -> Option<Abort> {
        server::abort(conn)
    }

    fn after_application(&self, conn: &mut Conn<'_>) -> QueryResult<()> {
        conn.execute(conn.sql("SET autocommit = 1", [])).map(drop)
    }

    fn connection_limit(&self) -> Option<&'static str> {
        Some("SELECT CAST(@@max_connections AS SIGNED)")
    }

    fn finish(
        &self,
        conn: &mut Conn<'_>,
        tokens: &[LockToken],
        _: &SuccessorRequest,
        _: &mut Successors,
    ) -> Shortcut<Vec<usize>> {
        conn.scope.server.is_mariadb.then(|| owned::finish_unread(conn, tokens, NO_WAIT))
    }

    fn finish_in_transaction(&self, conn: &mut Conn<'_>, token: LockToken) -> Shortcut<bool> {
        conn.scope.server.is_mariadb.then(|| {
            conn.before_commit()?;
            let delete =
                owned::delete_plain(conn, NO_WAIT, token.version).push("id = ? AND ", values![token.id]);
            match conn.execute(self.push_keys(delete, &[token])) {
                // With `innodb_rollback_on_timeout` the handler's writes are gone too, and the job must not finish.
                Err(error) if Fault::of(&error) == Fault::LockTimeout => {
                    let is_open =
                        conn.row(conn.sql("SELECT CAST(@@in_transaction AS SIGNED)", []), |row| row.int(0))?;
                    if is_open == 1 { Ok(false) } else { Err(error) }
                }
                result => result.map(|deleted| deleted == 1),
            }
        })
    }

    fn pick(&self, conn: &mut Conn<'_>, wanted: &Pick<'_>) -> Shortcut<Vec<ClaimedJob>> {
        Some(pick(conn, wanted))
    }

    fn locks_gaps(&self) -> bool {
        true
    }

    fn before_commit(&self, idle_limit: Duration, is_callers: bool) -> Option<String> {
        if is_callers {
            return Some(TRANSACTION_PROBE.to_owned());
        }
        // A deadlock or DDL ends the transaction and takes the savepoint with it, even if the handler saw no error.
        Some(format!(
            "RELEASE SAVEPOINT lost_to_a_deadlock_or_ddl; SET wait_timeout = {}",
            wait_timeout(idle_limit)
        ))
    }

    fn claim(&self, conn: &mut Conn<'_>, request: &ClaimRequest) -> Shortcut<Claim> {
        request.is_large().then(|| conn.transaction(|conn| claim_in_turn(conn, request)))
    }
}

/// Large claims take turns. Side by side, each would try the lock of every row that the others are taking.
///
/// One that has waited for a second in vain takes nothing if others have had their turns meanwhile, and is made again.
/// Otherwise the holder of the turn may be frozen, so it goes ahead as a small claim.
fn claim_in_turn(conn: &mut Conn<'_>, request: &ClaimRequest) -> QueryResult<Claim> {
    let kind = || values![State::from(request.kind)];
    match take_turn(conn, request, " FOR UPDATE") {
        Ok(_) => {
            conn.execute(conn.sql("UPDATE {locks} SET touched_at = {now} WHERE id = 10 + ?", kind()))?;
            trails::follow(conn, request, acquire::lock_jobs)
        }
        Err(error) if Fault::of(&error) == Fault::LockTimeout => {
            let last_turn =
                conn.sql("SELECT touched_at > {now} - 1000000 FROM {locks} WHERE id = 10 + ?", kind());
            let most = if conn.row(last_turn, |row| row.int(0))? == 1 { 0 } else { LARGE_CLAIM - 1 };
            let claim = acquire::lock_jobs(conn, &ClaimRequest { most, ..request.clone() })?;
            Ok(Claim { allowance: Some(Ok(most)), ..claim })
        }
        Err(error) => Err(error),
    }
}

/// Holds the turn for this kind of job until the transaction ends. False if `locking` has skipped it.
fn take_turn(conn: &mut Conn<'_>, request: &ClaimRequest, locking: &str) -> QueryResult<bool> {
    let turn = conn.sql("SELECT 1 FROM {locks} WHERE id = 10 + ?", values![State::from(request.kind)]);
    Ok(conn.optional_row(turn.push(locking, []), |_| Ok(()))?.is_some())
}

/// A locking read through the lane index would keep the index entries of the rows that it skips, and deadlock
/// with their owners. So it reads without locks, and then locks by primary key alone.
fn pick(conn: &mut Conn<'_>, pick: &Pick<'_>) -> QueryResult<Vec<ClaimedJob>> {
    let (mut jobs, mut from) = (Vec::new(), pick.slice.from);
    let (mut missed, mut has_turn) = (0, false);
    while jobs.len() < pick.limit && missed < MOST_MISSED {
        if missed > MOST_MISSED_OUT_OF_TURN && !has_turn {
            has_turn = take_turn(conn, pick.request, " {skip_locked}")?;
            if !has_turn {
                break;
            }
        }
        let wanted = (pick.limit - jobs.len()).min(conn.backend.keys_per_statement());
        // The index alone is several times quicker to read, and will do until it shows jobs that are not to be had.
        // From then on it takes long strides, or a small claim would fall behind the large ones for ever.
        let select = conn.sql("SELECT due_at, seq", []);
        let (candidates, stride) = match missed {
            0 => (pick.among_due_jobs(select, pick.index_name()), wanted),
            _ => (
                pick.among_free_jobs(select, pick.index_name(), conn.scope.instance),
                conn.backend.keys_per_statement(),
            ),
        };
        let sql = candidates.push(
            "(due_at > ? OR (due_at = ? AND seq >= ?)) ORDER BY due_at, seq LIMIT ?",
            values![from.due_at, from.due_at, from.seq, stride],
        );
        let mut seen = conn.rows(sql, read::position)?;
        let is_the_end = seen.len() < stride && seen.len() <= wanted;
        // Rows are locked in the order of `seq`, so the limit takes the first jobs only as far as that is theirs too.
        let in_order = seen.chunk_by(|a, b| a.seq < b.seq).next().map_or(0, <[_]>::len);
        seen.truncate(in_order.max(wanted));
        let Some(&last) = seen.last() else { break };
        let select =
            pick.among_free_jobs(pick.columns(conn.sql("SELECT ", [])), "{by_key}", conn.scope.instance);
        let sql = push_seqs(select, seen.iter().map(|position| position.seq).collect())
            .push(" ORDER BY seq LIMIT ? {skip_locked}", values![wanted]);
        let locked = conn.rows(sql, acquire::read_claimed)?;
        if locked.len() < wanted {
            missed += seen.len() - locked.len();
        }
        jobs.extend(locked);
        if is_the_end {
            break;
        }
        from = last.next();
    }
    Ok(jobs)
}

fn push_seqs<'a>(sql: Sql<'a>, seqs: Vec<i64>) -> Sql<'a> {
    match seqs.len() {
        ..=MOST_BOUND => {
            sql.push(&format!("seq IN (?{})", ", ?".repeat(seqs.len() - 1)), seqs.into_iter().map(Value::Int))
        }
        _ => sql.push_varying(&format!("seq IN ({})", list(seqs)), []),
    }
}

/// As [`push_seqs`], with ranges, which are far quicker than a list. They must not be used with `SKIP LOCKED`, which goes on
/// past a range's end for as long as it finds locked rows.
fn push_ranges<'a>(sql: Sql<'a>, mut seqs: Vec<i64>) -> Sql<'a> {
    if seqs.len() <= MOST_BOUND {
        return push_seqs(sql, seqs);
    }
    seqs.sort_unstable();
    let (mut ranges, mut singles) = (String::new(), Vec::new());
    for run in seqs.chunk_by(|a, b| a + 1 == *b) {
        match run {
            // A range locks the row after its end. So that row is ours too.
            [first, _, .., before_last, last] => {
                ranges += &format!("seq BETWEEN {first} AND {before_last} OR ");
                singles.push(*last);
            }
            _ => singles.extend(run),
        }
    }
    sql.push_varying(&format!("({ranges}seq IN ({}))", list(singles)), [])
}

/// Whole seconds, within the range that the variable takes.
fn wait_timeout(idle_limit: Duration) -> u128 {
    idle_limit.as_millis().div_ceil(1000).clamp(1, 2_000_000)
}

macro_rules! codec {
    ($($backend:ty),*) => {$(
        impl Codec for $backend {
            const CACHES_STATEMENTS: bool = true;

            fn bind<'b>(value: &'b Value<'_>, out: &mut AstPass<'_, 'b, Self>) -> QueryResult<()> {
                match value {
                    Value::Int(int) => out.push_bind_param::<BigInt, _>(int),
                    Value::Text(text) => out.push_bind_param::<Nullable<Text>, _>(text),
                    Value::Id(id) => out.push_bind_param::<Binary, [u8]>(id.as_bytes()),
                    #[cfg(feature = "postgres")]
                    Value::Postgres(_) => unreachable!("only PostgreSQL's backend makes these"),
                }
            }

            fn int(raw: MysqlValue<'_>) -> deserialize::Result<i64> {
                FromSql::<BigInt, Self>::from_sql(raw)
            }

            fn bytes<T>(raw: MysqlValue<'_>, read: impl FnOnce(&[u8]) -> T) -> T {
                read(raw.as_bytes())
            }
        }
    )*};
}

codec!(Mysql, Mariadb);
