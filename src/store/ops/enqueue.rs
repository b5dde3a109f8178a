//! Stores new jobs, all or none, in the engine's commit or the caller's.

use crate::error::{Error, Result};
use crate::job::{JobId, ValidJob};
use crate::model::{Claim, ClaimRequest, WakeTopic};
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::ops::acquire;
use crate::store::pool::{Access, Caller};
use crate::store::rows::insert;
use crate::store::rules::arrival;
use crate::store::sql::driver::AsConnection;
use crate::store::sql::fault::Fault;

/// An insert's time limit grows by one timeout for each this many bytes.
const BYTES_PER_TIMEOUT: usize = 16 << 20;

impl Store {
    /// Inserts all of the jobs or none, in a transaction of its own, and returns the id that stands for each.
    pub fn insert(&self, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        let size = |job: &ValidJob| {
            job.payload.len() + 200 * (1 + job.links.as_ref().map_or(0, |links| links.members.len()))
        };
        let limit =
            self.connections.timeout * (1 + jobs.iter().map(size).sum::<usize>() / BYTES_PER_TIMEOUT) as u32;
        let ids = ValidJob::ids_of(&jobs);
        let stored = self.connections.call(Caller::Client, Access::Write, limit, move |conn| {
            // SQLite reads the clock as a statement is built, which must be after any wait for the write lock.
            let is_one_statement =
                insert::is_one_statement(conn.backend, &jobs) && !conn.backend.is_embedded();
            let began = std::time::Instant::now();
            loop {
                let result = conn.retrying(|conn| match is_one_statement {
                    true => arrival::enqueue(conn, &jobs),
                    false => conn.transaction(|conn| arrival::enqueue(conn, &jobs)),
                });
                // Enqueues of one unique key wait for each other, and on MySQL deadlock if the first rolls back. So
                // contention is retried.
                match result {
                    Err(error) if Fault::of(&error).is_contention() && began.elapsed() < limit / 2 => {}
                    result => return Ok(result?),
                }
            }
        });
        stored.map_err(|error| in_doubt(error, ids))
    }

    /// As [`Store::insert`] for a few plain jobs, with a claim in the same commit.
    pub fn insert_and_claim(&self, jobs: Vec<ValidJob>, request: ClaimRequest) -> Result<Claim> {
        let ids = ValidJob::ids_of(&jobs);
        self.call(Caller::Client, Access::Write, move |conn| {
            conn.fast_path(|backend, conn| backend.insert_and_claim(conn, &jobs, &request)).unwrap_or_else(
                || {
                    conn.transaction(|conn| {
                        arrival::insert(conn, &jobs).and_then(|()| acquire::lock_jobs(conn, &request))
                    })
                },
            )
        })
        .map_err(|error| in_doubt(error, ids))
    }

    /// Whether these jobs take one statement on a caller's connection, with none before or after it. On Galera, each
    /// statement must know whether it is in a transaction, which takes more.
    pub(in crate::store) fn is_bare_insert(&self, jobs: &[ValidJob]) -> bool {
        insert::is_one_statement(self.backend, jobs) && !self.connections.scope.server.is_galera
    }

    /// As [`Store::insert`] on the caller's connection. It announces these kinds with the caller's commit.
    pub fn insert_on(
        &self,
        connection: &mut dyn AsConnection,
        jobs: &[ValidJob],
        announce: &[WakeTopic],
    ) -> Result<Vec<JobId>> {
        let conn = &mut Conn::new(connection.driver().0, &self.connections.scope);
        self.check_kind(conn.driver.kind())?;
        // An open transaction cannot wait for its Galera node to catch up, so another connection does. A key could otherwise
        // seem to be held by a job that has ended, and its jobs could be numbered out of order.
        if conn.scope.server.is_galera && jobs.iter().any(|job| job.links.is_some()) {
            self.clock(&mut Via::Engine)?;
        }
        let commits_by_itself = !conn.is_in_transaction();
        let stored = match self.is_bare_insert(jobs) {
            true => arrival::enqueue(conn, jobs),
            false => conn.atomically(|conn| arrival::enqueue(conn, jobs)),
        };
        let ids = match stored {
            Err(error) if commits_by_itself => return Err(in_doubt(error.into(), ValidJob::ids_of(jobs))),
            stored => stored?,
        };
        if let Some(channel) = self.backend.channel() {
            announce.iter().try_for_each(|kind| channel.send(conn, kind.name()))?;
        }
        Ok(ids)
    }
}

/// Turns an error after which the commit may have happened into [`Error::OutcomeUnknown`].
pub(crate) fn in_doubt(error: Error, ids: Vec<JobId>) -> Error {
    match &error {
        Error::Database(cause) if Fault::of(cause) != Fault::ConnectionLost => error,
        Error::Database(_) | Error::Timeout(_) => Error::OutcomeUnknown { ids, cause: error.into() },
        _ => error,
    }
}
