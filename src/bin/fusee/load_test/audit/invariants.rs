//! The invariants of the tables, as SQL. The model test and the integration tests include this file too, so it imports nothing.
//!
//! Each invariant is one statement, which sees one snapshot, so the audit may run while engines do.
//!
//! | Column | Numbers |
//! |---|---|
//! | `jobs.state` | 0 async, 1 timer, 2 waiting, 3 suspended, 4 dead, 5 service, 6 spent, 7 joining, 8 finished, 9 cancelled, 10 a tenant's async, 11 a tenant's timer, 12 a key's timer |
//! | `jobs.flags` | The bit 2 marks a join's member, and 256 a workflow with a history |
//! | `keys.kind` | 0 unique, 2 member, 3 lost member, 4 predecessor |
//! | `nudges.kind` | 0 rechecks an exclusive key, 1 to 3 a join, and 4 a workflow's mail |

/// Each invariant, with a statement that selects whatever breaks it as a column named `text`.
///
/// `{prefix}` stands for the tables' prefix. [`Dialect::expand`] explains the other placeholders.
pub const INVARIANTS: [(&str, &str); 8] = [
    (
        "a job has an owner exactly when it has a lock",
        "SELECT {id} AS text FROM {prefix}jobs j WHERE (j.owner = {nobody}) <> (j.locked_until <= 0)",
    ),
    (
        "only a runnable job, or a series that was edited during its firing, has an owner",
        "SELECT {id} AS text FROM {prefix}jobs j
         WHERE j.owner <> {nobody} AND j.state NOT IN (0, 1, 5, 10)
           AND NOT (j.series IS NOT NULL AND j.state IN (3, 6))",
    ),
    (
        "a series is in a scheduler's queue, and is never async, a timer job, waiting or joining",
        "SELECT {id} AS text FROM {prefix}jobs j
         WHERE j.series IS NOT NULL AND (j.queue NOT LIKE 'scheduler:%' OR j.state IN (0, 1, 2, 7, 10, 11, 12))",
    ),
    (
        "at most one job holds an exclusive key",
        "SELECT CAST(j.exclusive_key AS {text}) AS text FROM {prefix}jobs j
         WHERE j.exclusive_key IS NOT NULL AND j.state IN (0, 1, 4, 10, 11)
         GROUP BY j.exclusive_key HAVING COUNT(*) > 1",
    ),
    (
        "an exclusive key with a waiting job has a holder, a pending recheck or a timer that is due",
        "SELECT CAST(w.name AS {text}) AS text
         FROM (SELECT DISTINCT exclusive_key AS name FROM {prefix}jobs WHERE state = 2) w
         WHERE NOT EXISTS (SELECT 1 FROM {prefix}jobs h WHERE h.exclusive_key = w.name AND h.state IN (0, 1, 4, 10, 11))
           AND NOT EXISTS (SELECT 1 FROM {prefix}nudges n
               WHERE n.kind = 0 AND {position}(CONCAT('\n', n.names, '\n'), CONCAT('\n', w.name, '\n')) > 0)
           AND NOT EXISTS (SELECT 1 FROM {prefix}jobs t WHERE t.exclusive_key = w.name AND t.state = 12 AND t.due_at <= {now} + 1000)",
    ),
    (
        "a unique key names a job that exists and has not ended or died",
        "SELECT CAST(k.name AS {text}) AS text FROM {prefix}keys k LEFT JOIN {prefix}jobs j ON j.id = k.job_id
         WHERE k.kind = 0 AND (j.id IS NULL OR j.state IN (4, 8, 9))",
    ),
    (
        "a join with no pending recheck has members left, which are all flagged and neither dead nor ended",
        "SELECT {id} AS text FROM {prefix}jobs j
         WHERE j.state = 7
           AND NOT EXISTS (SELECT 1 FROM {prefix}nudges n WHERE n.kind BETWEEN 1 AND 3 AND {position}(n.names, {id}) > 0)
           AND (NOT EXISTS (SELECT 1 FROM {prefix}keys k WHERE k.name = {id} AND k.kind IN (2, 4))
               OR EXISTS (SELECT 1 FROM {prefix}keys k LEFT JOIN {prefix}jobs m ON m.id = k.job_id
                   WHERE k.name = {id} AND k.kind IN (2, 3, 4)
                     AND (m.id IS NULL OR (m.flags & 2) = 0 OR m.state IN (4, 8, 9))))",
    ),
    (
        "a live lock in a port's queue has a slot",
        "SELECT {id} AS text FROM {prefix}jobs j JOIN {prefix}ports p ON p.queue = j.queue
         WHERE j.locked_until > {now}
           AND NOT EXISTS (SELECT 1 FROM {prefix}slots s WHERE s.queue = j.queue AND s.job_id = j.id)",
    ),
];

/// The same for the tables that the first release does not have.
pub const LATER_INVARIANTS: [(&str, &str); 4] = [
    (
        "a job that may run is in a tenant's state exactly when it has a tenant",
        "SELECT {id} AS text FROM {prefix}jobs j
         WHERE j.state IN (0, 1, 10, 11) AND (j.state >= 10) <> (j.tenant IS NOT NULL)",
    ),
    (
        "a history belongs to a workflow that is flagged for it, to a result, or to a pending recheck",
        "SELECT {id} AS text FROM (SELECT DISTINCT job_id AS id FROM {prefix}steps) j
         WHERE NOT EXISTS (SELECT 1 FROM {prefix}jobs w WHERE w.id = j.id AND (w.flags & 256) <> 0)
           AND NOT EXISTS (SELECT 1 FROM {prefix}results r WHERE r.job_id = j.id) AND {has_no_mail_recheck}",
    ),
    (
        "a message is for a job that has not ended, or has a pending recheck",
        "SELECT {id} AS text FROM (SELECT DISTINCT job_id AS id FROM {prefix}messages) j
         WHERE NOT EXISTS (SELECT 1 FROM {prefix}jobs w WHERE w.id = j.id AND w.state NOT IN (8, 9)) AND {has_no_mail_recheck}",
    ),
    (
        "a job that has a result has ended or died",
        "SELECT {id} AS text FROM {prefix}jobs j JOIN {prefix}results r ON r.job_id = j.id WHERE j.state NOT IN (4, 8, 9)",
    ),
];

/// How many offenders the audit names for one invariant.
const MOST_NAMED: usize = 10;

/// What the statements must know about a database.
#[derive(Clone, Copy)]
pub struct Dialect {
    nobody: &'static str,
    hex_id: &'static str,
    text: &'static str,
    position: &'static str,
    /// The database's time in microseconds.
    now: &'static str,
}

impl Dialect {
    /// Takes a URL, or its scheme alone.
    pub fn of(url: &str) -> Self {
        let nobody = "x'00000000000000000000000000000000'";
        let (hex_id, position) = ("LOWER(HEX(j.id))", "INSTR");
        if url.starts_with("sqlite") {
            Self { nobody, hex_id, text: "TEXT", position, now: "unixepoch('subsec') * 1000000" }
        } else if url.starts_with("postgres") {
            Self {
                nobody: "'00000000-0000-0000-0000-000000000000'",
                hex_id: "REPLACE(j.id::text, '-', '')",
                text: "text",
                position: "strpos",
                now: "extract(epoch FROM clock_timestamp()) * 1000000",
            }
        } else {
            let now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";
            Self { nobody, hex_id, text: "CHAR", position, now }
        }
    }

    /// Fills in a statement. `{id}` is the id of the job `j` as text.
    pub fn expand(&self, statement: &str, prefix: &str) -> String {
        let groups = [(1, 8), (9, 4), (13, 4), (17, 4), (21, 12)]
            .map(|(from, length)| format!("SUBSTR({}, {from}, {length})", self.hex_id));
        statement
            .replace(
                "{has_no_mail_recheck}",
                "NOT EXISTS (SELECT 1 FROM {prefix}nudges n WHERE n.kind = 4 AND {position}(n.names, {id}) > 0)",
            )
            .replace("{id}", &format!("CONCAT({})", groups.join(", '-', ")))
            .replace("{nobody}", self.nobody)
            .replace("{text}", self.text)
            .replace("{position}", self.position)
            .replace("{now}", self.now)
            .replace("{prefix}", prefix)
    }
}

/// Describes each invariant that the tables break. `select` runs a statement, and returns its column `text`.
pub fn violations<E>(
    dialect: Dialect,
    prefix: &str,
    is_upgraded: bool,
    mut select: impl FnMut(&str) -> Result<Vec<String>, E>,
) -> Result<Vec<String>, E> {
    let check = |(invariant, statement)| {
        let offenders = select(&format!("{} LIMIT {MOST_NAMED}", dialect.expand(statement, prefix)));
        let describe = |offenders: Vec<_>| {
            (!offenders.is_empty()).then(|| format!("{invariant}, but not so for {offenders:?}"))
        };
        offenders.map(describe).transpose()
    };
    INVARIANTS
        .into_iter()
        .chain(LATER_INVARIANTS.into_iter().filter(|_| is_upgraded))
        .filter_map(check)
        .collect()
}
