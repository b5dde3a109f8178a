//! Stores new jobs together with their keys, their members and their first rechecks.

use diesel::QueryResult;

use crate::job::{JobId, ValidJob};
use crate::model::{KeyKind, RecheckKind, State, initial_state};
use crate::store::conn::Conn;
use crate::store::rows::rechecks::Rechecks;
use crate::store::rows::{insert, keys};
use crate::store::rules::unique;
use crate::store::sql::IDS_PER_STATEMENT;

/// Stores jobs, and returns the id that stands for each. That is another job's if a unique key is taken.
pub(crate) fn enqueue(conn: &mut Conn<'_>, jobs: &[ValidJob]) -> QueryResult<Vec<JobId>> {
    if jobs.iter().any(ValidJob::has_unique_key) {
        return unique::enqueue(conn, jobs);
    }
    insert(conn, jobs).map(|()| ValidJob::ids_of(jobs))
}

/// As [`enqueue`], for the engine's own threads. It fails, and does not wait, if a transaction holds one of the unique keys.
pub(crate) fn enqueue_at_once(conn: &mut Conn<'_>, jobs: &[ValidJob]) -> QueryResult<Vec<JobId>> {
    let keys: Vec<_> = jobs.iter().filter_map(ValidJob::unique_key).collect();
    keys.chunks(IDS_PER_STATEMENT).try_for_each(|keys| conn.backend.fail_if_keys_are_held(conn, keys))?;
    enqueue(conn, jobs)
}

/// Stores jobs that have no unique key, or have taken theirs already.
pub(crate) fn insert(conn: &mut Conn<'_>, jobs: &[ValidJob]) -> QueryResult<()> {
    insert::rows(conn, jobs)?;
    conn.wake_hints.has_rechecks |= jobs.iter().any(|job| State::PROMOTED.contains(&initial_state(job)));
    let (mut rows, mut later) = (Vec::new(), Rechecks::default());
    for (job, links) in jobs.iter().filter_map(|job| Some((job, job.links.as_ref()?))) {
        rows.extend(links.business.iter().map(|key| (KeyKind::Business, key.to_string(), job.id)));
        rows.extend(links.members.iter().map(|&member| (KeyKind::Member, job.id.to_string(), member)));
        rows.extend(links.predecessor.map(|running| (KeyKind::Predecessor, job.id.to_string(), running)));
        match (initial_state(job), &links.exclusive) {
            (State::Joining, _) => later.now(RecheckKind::Unmarked, job.id),
            (State::Waiting, Some(key)) => later.key(key.as_str()),
            _ => {}
        }
    }
    keys::insert(conn, &rows)?;
    later.save(conn)
}
