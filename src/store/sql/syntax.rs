//! The pieces of SQL text that differ between databases. Nothing here needs a connection.

use diesel::QueryResult;

use crate::job::JobId;
use crate::model::LockToken;
use crate::store::sql::{Row, Sql, Value};

pub(crate) enum Fragment {
    Text(&'static str),
    /// This process's clock, for a database that runs inside it.
    LocalClock,
}

/// The fragments, as most databases write them. A backend overrides those that it writes otherwise.
pub(crate) fn usual_fragment(name: &str) -> Option<Fragment> {
    Some(Fragment::Text(match name {
        // After a table's name, these pin its index.
        "by_key" | "by_lane" | "by_turn" | "by_job" | "by_tenant" | "by_due" | "by_expiry" => "",
        // The column that `push_keys` picks rows by.
        "key" => "seq",
        "last_lane_first" => "queue DESC, job_type DESC, priority DESC",
        // A claim may take a job that has no lock, or whose lock ended by the first value and whose owner is not the
        // second. Ports revoke locks by the same rule, so that they never take one that a claim would respect.
        "is_free" => "locked_until <= ? AND owner <> ?",
        // The `crashes` column as a claim leaves it.
        "crashes_after_claim" => {
            "CASE WHEN locked_until > 0 AND crashes < {TAKEOVERS_COUNTED} THEN crashes + 1 ELSE crashes END"
        }
        // How long the cluster keeps history, or NULL if nobody has said.
        "history_time" => "(SELECT s.number FROM {settings} s WHERE s.name = 'history.keep')",
        // When the first job in each of `State::PROMOTED` is due, or NULL.
        "first_key_timer" => {
            "(SELECT d.due_at FROM {jobs} d {by_due} WHERE d.state = {State::KeyTimer} ORDER BY d.due_at LIMIT 1)"
        }
        "first_tenant_timer" => {
            "(SELECT d.due_at FROM {jobs} d {by_due} WHERE d.state = {State::TenantTimer} ORDER BY d.due_at LIMIT 1)"
        }
        // An assignment that makes a row's lock count throughout a cluster, where that takes a change to the row.
        "touch" => "lock_version = lock_version",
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
        // The first entry of the `errors` column. Each begins with the character 30.
        "latest_error" => "SUBSTR(errors, 1, INSTR(SUBSTR(errors, 2) || CHAR(30), CHAR(30)))",
        "shortened_body" => "SUBSTR(body, 1, 1000)",
        _ => return None,
    }))
}

/// How one database writes the statements that all of them share.
pub(crate) trait Syntax: Sync {
    /// The text for `{name}` in a template, unless that is a table.
    fn fragment(&self, name: &str) -> Option<Fragment>;

    /// The start of a `DELETE` that finds its rows through this index.
    fn delete_from(&self, table: &str, _index: &str) -> String {
        format!("DELETE FROM {table}")
    }

    /// The most tokens for one [`Backend::push_keys`].
    fn keys_per_statement(&self) -> usize {
        usize::MAX
    }

    /// Appends a condition that picks these tokens' rows through an index.
    fn push_keys<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a>;

    /// As [`Syntax::push_keys`], for a statement that skips no locked row.
    fn push_keys_to_write<'a>(&self, sql: Sql<'a>, tokens: &[LockToken]) -> Sql<'a> {
        self.push_keys(sql, tokens)
    }

    /// Appends a test of whether the column `job_id` holds one of these ids.
    fn push_job_ids<'a>(&self, sql: Sql<'a>, jobs: &[JobId]) -> Sql<'a> {
        sql.push_list("job_id", jobs.iter().map(|&id| id.into()))
    }

    /// Reads a `{key}` as a token that is good for [`Backend::push_keys`] alone.
    fn read_key(&self, row: &dyn Row, column: usize) -> QueryResult<Option<LockToken>> {
        Ok(Some(row.int(column)?).filter(|&seq| seq > 0).map(|seq| LockToken::new(JobId::NONE, seq, 0)))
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
}
