//! What the HTTP API needs of the store. A worker owns its locks as an instance does, but keeps no tokens, so each of its
//! calls begins by reading the job's lock.

use std::collections::HashMap;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{Failure, InstanceId, JobId, Links};
use crate::model::{Flags, Lane, LockToken, State, SuccessorRequest, Write, Written};
use crate::store::conn::Scope;
use crate::store::handle::Store;
use crate::store::ops::owned;
use crate::store::pool::{Access, Caller};
use crate::store::rows::read;
use crate::store::sql::{IDS_PER_STATEMENT, Row};

/// A job's lock as it stands, with what is needed to decide its outcome.
pub(crate) struct StoredLock {
    pub token: LockToken,
    /// `None` if it has no lock. One that has expired stays its owner's until it is taken over.
    pub owner: Option<InstanceId>,
    pub state: State,
    pub flags: Flags,
    pub attempts: u32,
    pub crashes: u32,
    pub retry: Option<String>,
    pub lane: Lane,
}

/// The parts of a job that a claim does not read.
#[derive(Default)]
pub(crate) struct JobNotes {
    pub links: Option<Box<Links>>,
    pub progress: Option<String>,
    /// Its message is cut to 4,000 characters.
    pub last_failure: Option<Failure>,
}

impl Store {
    /// The same tables, for claims and writes in a worker's name.
    pub fn as_owner(&self, instance: InstanceId) -> Self {
        self.with_scope(Scope { instance, ..(*self.connections.scope).clone() })
    }

    pub fn locks(&self, ids: Vec<JobId>) -> Result<HashMap<JobId, StoredLock>> {
        let columns = "seq, lock_version, locked_until, owner, state, flags, attempts, crashes, retry,
            queue, job_type, priority, (SELECT COUNT(*) FROM {ports} p WHERE p.queue = j.queue)";
        self.by_id(ids, columns, |row| {
            Ok(StoredLock {
                token: read::token(row, 0)?,
                owner: (row.int(3)? > 0).then_some(InstanceId(row.id(4)?)),
                state: read::state(row, 5)?,
                flags: read::flags(row, 6)?,
                attempts: row.count(7)?,
                crashes: row.count(8)?,
                retry: row.optional_text(9),
                lane: Lane { has_port: row.int(13)? > 0, ..read::lane(row, 10)? },
            })
        })
    }

    pub fn notes(&self, ids: Vec<JobId>) -> Result<HashMap<JobId, JobNotes>> {
        self.by_id(ids, "links, progress, {raw}SUBSTR(errors, 1, 4000){/raw}", |row| {
            Ok(JobNotes {
                links: Links::from_column(row.optional_text(1)),
                progress: row.optional_text(2),
                last_failure: Failure::parse_log(&row.text(3)).pop(),
            })
        })
    }

    /// Reads these columns, which follow the id.
    fn by_id<T: Send + 'static>(
        &self,
        ids: Vec<JobId>,
        columns: &'static str,
        read: fn(&dyn Row) -> QueryResult<T>,
    ) -> Result<HashMap<JobId, T>> {
        if ids.is_empty() {
            return Ok(HashMap::new());
        }
        self.call(Caller::Engine, Access::Read, move |conn| {
            let mut found = HashMap::new();
            for chunk in ids.chunks(IDS_PER_STATEMENT) {
                let sql = conn.sql("SELECT id, ", []).push(columns, []).push(" FROM {jobs} j", []);
                let sql = sql.push_list(" WHERE id", chunk.iter().map(|&id| id.into()));
                found.extend(conn.rows(sql, |row| Ok((JobId(row.id(0)?), read(row)?)))?);
            }
            Ok(found)
        })
    }

    /// As [`Store::write`], in one commit for the locks of any owners. Each token must come from [`Store::locks`], and
    /// its version then proves that the owner is still the same.
    pub fn write_for_workers(&self, writes: Vec<(LockToken, Write)>) -> Result<Written> {
        self.connections.call(Caller::Engine, Access::Write, self.connections.timeout, move |conn| {
            conn.is_for_any_owner = true;
            Ok(owned::write(conn, &writes, &SuccessorRequest::default())?)
        })
    }
}
