//! Enqueues that an idempotency key keeps from happening twice, even after their job has ended.

use diesel::QueryResult;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::job::{JobId, ValidJob};
use crate::model::Ending;
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::ops::enqueue;
use crate::store::pool::Access;
use crate::store::rows::results;
use crate::store::rules::arrival;

/// What an idempotency key stands for. It is kept as a result, under an id that is made from the key.
#[derive(Serialize, Deserialize)]
struct KeyUse {
    job: JobId,
    request: Uuid,
}

impl Store {
    /// Stores a job unless its idempotency key is in use, and returns the key's job and whether that is new.
    pub fn insert_once(&self, key: &str, request: &[u8], job: ValidJob) -> Result<(JobId, bool)> {
        let [key_id, request] =
            [key.as_bytes(), request].map(|text| Uuid::new_v5(&Uuid::NAMESPACE_URL, text));
        let stored = self.run(&mut Via::Engine, Access::Write, move |conn| {
            let own = KeyUse { job: job.id, request };
            let first = take_key(conn, JobId(key_id), &own)?;
            if first.job != job.id {
                return Ok((first, false));
            }
            // With a unique key, the job that stands for this one may be another.
            let own = KeyUse { job: arrival::enqueue(conn, std::slice::from_ref(&job))?[0], ..own };
            if own.job != job.id {
                results::delete(conn, &[JobId(key_id)], crate::time::DbTime::NEVER)?;
                take_key(conn, JobId(key_id), &own)?;
            }
            Ok((own, true))
        });
        match stored.map_err(|error| enqueue::in_doubt(error, Vec::new()))? {
            (first, is_new) if first.request == request => Ok((first.job, is_new)),
            (first, _) => Err(Error::Conflict(format!(
                "the idempotency key was used for another request, which enqueued the job {}",
                first.job
            ))),
        }
    }
}

/// Returns the key's first use, which is this one unless there has been another. It waits for one that is under way.
fn take_key(conn: &mut Conn<'_>, key: JobId, own: &KeyUse) -> QueryResult<KeyUse> {
    let (now, json) = (conn.now()?, serde_json::to_string(own).expect("plain data"));
    results::insert(conn, &[(key, &Ending::Finished(json.into()))], now)?;
    let body = conn.sql("SELECT body FROM {results} WHERE job_id = ?", [key.into()]);
    let unreadable = |error: serde_json::Error| diesel::result::Error::DeserializationError(error.into());
    conn.row(body, |row| serde_json::from_str(&row.text(0)).map_err(unreadable))
}
