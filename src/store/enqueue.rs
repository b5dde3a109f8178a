//! Stores new jobs, all or none, in the engine's commit or the caller's.

use diesel::QueryResult;

use super::fault::Fault;
use super::session::Session;
use super::{Access, AsConnection, Caller, Claim, ClaimRequest, Kind, Store, insert, unique};
use crate::error::{Error, Result};
use crate::job::{JobId, ValidJob};

/// An insert gets the timeout once more for each of these.
const BYTES_PER_TIMEOUT: usize = 16 << 20;

impl Store {
    /// Inserts all of the jobs or none, in a transaction of its own, and returns the id that stands for each.
    pub fn insert(&self, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        let size = |job: &ValidJob| {
            job.payload.len() + 200 * (1 + job.links.as_ref().map_or(0, |links| links.members.len()))
        };
        let limit =
            self.connections.timeout * (1 + jobs.iter().map(size).sum::<usize>() / BYTES_PER_TIMEOUT) as u32;
        let ids = ids_of(&jobs);
        let stored = self.connections.call(Caller::Client, Access::Write, limit, move |session| {
            // SQLite reads the clock as a statement is built, which must be after any wait for the write lock.
            let is_one_statement = insert::is_one_statement(session, &jobs) && !session.dialect.is_embedded();
            let began = std::time::Instant::now();
            loop {
                let result = session.retrying(|session| match is_one_statement {
                    true => insert_any(session, &jobs),
                    false => session.transaction(|session| insert_any(session, &jobs)),
                });
                // Those who want one unique key wait for each other, and on MySQL deadlock if the first rolls back.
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
        let ids = ids_of(&jobs);
        self.call(Caller::Client, Access::Write, move |session| {
            session.dialect.insert_and_claim(session, &jobs, &request)
        })
        .map_err(|error| in_doubt(error, ids))
    }

    /// As [`Store::insert`] on the caller's connection. It announces these kinds with the caller's commit.
    pub fn insert_on(
        &self,
        connection: &mut dyn AsConnection,
        jobs: &[ValidJob],
        announce: &[Kind],
    ) -> Result<Vec<JobId>> {
        let session = &mut Session::new(connection.driver().0, &self.connections.scope);
        self.check_kind(session.driver.kind())?;
        let commits_by_itself = !session.is_in_transaction();
        let stored = match insert::is_one_statement(session, jobs) {
            true => insert_any(session, jobs),
            false => session.atomically(|session| insert_any(session, jobs)),
        };
        let ids = match stored {
            Err(error) if commits_by_itself => return Err(in_doubt(error.into(), ids_of(jobs))),
            stored => stored?,
        };
        if let Some(channel) = self.dialect.channel() {
            announce.iter().try_for_each(|kind| channel.send(session, kind.name()))?;
        }
        Ok(ids)
    }
}

pub(super) fn insert_any(session: &mut Session<'_>, jobs: &[ValidJob]) -> QueryResult<Vec<JobId>> {
    if jobs.iter().any(ValidJob::has_unique_key) {
        return unique::insert(session, jobs);
    }
    insert::all(session, jobs).map(|()| ids_of(jobs))
}

fn ids_of(jobs: &[ValidJob]) -> Vec<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

/// Turns an error after which the commit may have happened into [`Error::OutcomeUnknown`].
pub(super) fn in_doubt(error: Error, ids: Vec<JobId>) -> Error {
    match &error {
        Error::Database(cause) if Fault::of(cause) != Fault::ConnectionLost => error,
        Error::Database(_) | Error::Timeout(_) => Error::OutcomeUnknown { ids, cause: error.into() },
        _ => error,
    }
}
