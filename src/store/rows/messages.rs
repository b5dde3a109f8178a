//! The workflows' mail: signals, the keys that drop repeated ones, and the ends of children.
//!
//! Rows are read without locks and then deleted by their keys. A delete that went by job would wait, on MySQL, for each
//! sender's open transaction.

use std::collections::HashSet;

use diesel::QueryResult;
use uuid::Uuid;

use crate::job::{JobId, payload};
use crate::model::{Ending, Mail, Message, MessageId, State};
use crate::store::conn::Conn;
use crate::store::rows::read;
use crate::store::sql::{IDS_PER_STATEMENT, Row, list, values};

/// Messages up to this size are read as they are listed.
const SMALL_BYTES: usize = 4 << 10;

/// A message to be stored.
pub(crate) struct Outgoing<'a> {
    pub to: JobId,
    pub name: &'a str,
    pub child: JobId,
    pub ending: (State, &'a str),
}

pub(crate) fn insert<'a, 's: 'a>(
    conn: &mut Conn<'s>,
    messages: impl Iterator<Item = Outgoing<'a>>,
) -> QueryResult<()> {
    let rows =
        messages.map(|Outgoing { to, name, child, ending }| values![to, name, child, ending.0, ending.1]);
    conn.insert_rows(
        "{messages} (job_id, name, child, state, body, sent_at)",
        "(?, ?, ?, ?, ?, {now})",
        rows,
        "",
    )
}

/// A workflow's first messages of one name. It stops once the large ones add up to the limit of one payload.
pub(crate) fn first(conn: &mut Conn<'_>, job: JobId, name: &str) -> QueryResult<Mail> {
    let select = "SELECT seq, sent_at, child, state, CASE WHEN octet_length(body) <= ? THEN body END
        FROM {messages} {by_job} WHERE job_id = ? AND name = ? ORDER BY seq LIMIT ?";
    let read_one = |row: &dyn Row| {
        Ok((
            MessageId(row.int(0)?),
            row.time(1)?,
            JobId(row.id(2)?),
            read::state(row, 3)?,
            row.optional_text(4),
        ))
    };
    let rows = conn.rows(conn.sql(select, values![SMALL_BYTES, job, name, IDS_PER_STATEMENT]), read_one)?;
    let (mut mail, mut bytes) = (Mail { has_more: rows.len() == IDS_PER_STATEMENT, ..Mail::default() }, 0);
    for (id, sent_at, child, state, body) in rows {
        if bytes >= payload::MAX_BYTES {
            return Ok(Mail { has_more: true, ..mail });
        }
        let large = || {
            conn.row(conn.sql("SELECT body FROM {messages} WHERE seq = ?", values![id.0]), |row| {
                Ok(row.text(0))
            })
        };
        let body = body.map_or_else(large, Ok)?;
        bytes += body.len();
        mail.messages.push_back(Message { id, sent_at, child, ending: Ending::from_columns(state, body) });
    }
    Ok(mail)
}

/// How many signals a workflow has not received, up to `most`.
pub(crate) fn unread_signals(conn: &mut Conn<'_>, job: JobId, most: usize) -> QueryResult<usize> {
    let count = "SELECT COUNT(*) FROM (SELECT seq FROM {messages} {by_job} WHERE job_id = ? AND name > '' LIMIT ?) unread";
    conn.row(conn.sql(count, values![job, most]), |row| Ok(row.int(0)? as usize))
}

/// The names of a workflow's unread signals.
pub(crate) fn signal_names(conn: &mut Conn<'_>, job: JobId) -> QueryResult<HashSet<String>> {
    let select = "SELECT DISTINCT name FROM {messages} {by_job} WHERE job_id = ? AND name > ''";
    Ok(HashSet::from_iter(conn.rows(conn.sql(select, values![job]), |row| Ok(row.text(0)))?))
}

/// The children whose ends a workflow has not recorded, each with its message.
pub(crate) fn ended_children(conn: &mut Conn<'_>, job: JobId) -> QueryResult<Vec<(MessageId, JobId)>> {
    let select = "SELECT seq, child FROM {messages} {by_job} WHERE job_id = ? AND name = ''";
    conn.rows(conn.sql(select, values![job]), |row| Ok((MessageId(row.int(0)?), JobId(row.id(1)?))))
}

/// Records that a workflow has been sent a signal with this key, and says whether it is the first.
pub(crate) fn take_key(conn: &mut Conn<'_>, job: JobId, key: &str) -> QueryResult<bool> {
    let token = Uuid::now_v7();
    let row = [values![job, key, token]].into_iter();
    conn.insert_rows("{signal_keys} (job_id, name, token)", "(?, ?, ?)", row, " {unless_taken}")?;
    let select =
        conn.sql("SELECT token FROM {signal_keys} WHERE job_id = ? AND name = ? {latest}", values![job, key]);
    Ok(conn.optional_row(select, |row| row.id(0))? == Some(token))
}

pub(crate) fn delete(conn: &mut Conn<'_>, ids: &[MessageId]) -> QueryResult<()> {
    ids.chunks(IDS_PER_STATEMENT).try_for_each(|chunk| {
        let condition = format!("state >= 0 AND seq IN ({})", list(chunk.iter().map(|id| id.0)));
        conn.execute(conn.delete_from("{messages}", "{by_key}").push_varying(&condition, [])).map(drop)
    })
}

/// Deletes the mail of workflows that have ended. What a sender has not committed yet is left for its own recheck.
pub(crate) fn delete_all(conn: &mut Conn<'_>, jobs: &[JobId]) -> QueryResult<()> {
    for chunk in jobs.chunks(IDS_PER_STATEMENT) {
        let select = conn.sql("SELECT seq FROM {messages} {by_job} WHERE TRUE", []).push_jobs(chunk);
        let ids = conn.rows(select, |row| row.int(0).map(MessageId))?;
        delete(conn, &ids)?;
        let select =
            conn.sql("SELECT job_id, name FROM {signal_keys} {by_key} WHERE TRUE", []).push_jobs(chunk);
        let keys = conn
            .rows(select.push(" ORDER BY job_id {skip_locked}", []), |row| Ok((row.id(0)?, row.text(1))))?;
        for some in keys.chunk_by(|a, b| a.0 == b.0).flat_map(|of_job| of_job.chunks(IDS_PER_STATEMENT)) {
            let delete = conn
                .delete_from("{signal_keys}", "{by_key}")
                .push("token IS NOT NULL AND job_id = ?", values![some[0].0]);
            conn.execute(delete.push_list(" AND name", some.iter().map(|(_, name)| name.as_str().into())))?;
        }
    }
    Ok(())
}
