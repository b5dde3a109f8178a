//! Unique keys, which the primary key of the keys table enforces.

use std::collections::{BTreeMap, HashMap, HashSet};

use diesel::QueryResult;

use crate::job::{Identity, JobId, Links, ValidJob};
use crate::model::{Event, Flags, JobRow, KeyKind, transition};
use crate::store::conn::Conn;
use crate::store::rows::jobs::Locking;
use crate::store::rows::{jobs, keys};
use crate::store::rules::{apply, arrival};
use crate::store::sql::{IDS_PER_STATEMENT, values};

/// Inserts the jobs whose unique keys are free. For each job, it returns the id of the one that stands for it.
pub(crate) fn enqueue(conn: &mut Conn<'_>, jobs: &[ValidJob]) -> QueryResult<Vec<JobId>> {
    let key_of = |job: &ValidJob| job.unique_key().map(str::to_owned);
    // Of two jobs with one key in one call, the first asks for the key.
    let wanted: BTreeMap<_, _> = jobs.iter().rev().filter_map(|job| Some((key_of(job)?, job.id))).collect();
    let parent = jobs.iter().find_map(|job| job.links.as_ref()?.parent);
    let (mut holders, displaced) = find_holders(conn, wanted, parent)?;

    let is_new = |job: &&ValidJob| key_of(job).is_none_or(|key| holders[&key] == job.id);
    let as_stored = |job: &ValidJob| match &displaced {
        Some(parent) if job.unique_key() == parent.unique_key() && !is_kept_behind(job, parent) => {
            successor_of(parent.token.id, job)
        }
        _ => job.clone(),
    };
    arrival::insert(conn, &jobs.iter().filter(is_new).map(as_stored).collect::<Vec<_>>())?;
    let stand_in = |job: &ValidJob| {
        let Some(key) = key_of(job) else { return Ok(job.id) };
        let holder = holders.get_mut(&key).expect("every key has a holder");
        if *holder != job.id && job.links.as_ref().is_some_and(|links| links.replaces) {
            *holder = replace(conn, *holder, &key, job)?;
        }
        // A workflow's child is refused if its key is taken, and so has no use for the holder's result.
        if job.keeps_result && job.links.as_ref().is_some_and(|links| links.workflow.is_none()) {
            *holder = with_result(conn, *holder, &key, job)?;
        }
        Ok(*holder)
    };
    jobs.iter().map(stand_in).collect()
}

/// Makes sure that a job which stands for a new one keeps its result, and returns that job. A holder's row is locked only
/// if it does not keep its result yet. If it has ended without one meanwhile, the new job asks for the key again.
fn with_result(conn: &mut Conn<'_>, mut holder: JobId, key: &str, job: &ValidJob) -> QueryResult<JobId> {
    let keeps_result = |row: JobRow| row.flags.contains(Flags::KEEPS_RESULT);
    while holder != job.id && !jobs::by_id(conn, holder, Locking::None)?.is_some_and(keeps_result) {
        if let Some(row) = jobs::by_id(conn, holder, Locking::Wait)?
            && apply::to_one(conn, &row, Event::ResultWanted)?
        {
            break;
        }
        holder = take_over(conn, key, holder, job.clone())?;
    }
    Ok(holder)
}

/// The job that holds a key, without a lock.
pub(crate) fn holder(conn: &mut Conn<'_>, key: &str) -> QueryResult<Option<JobId>> {
    Ok(holders(conn, &[key], "")?.pop().map(|(_, job)| job))
}

/// Asks for keys, and returns the job that stands for each new one, with the `parent` if it has given up its key.
///
/// Two holders must not stand for a new job, which would be lost as they end: one that is cancelled, and the `parent`
/// whose own handler asks for a successor. Their keys are freed and asked for again. So is the key of a holder that has
/// ended since the key was read, because it may have ended as cancelled.
fn find_holders(
    conn: &mut Conn<'_>,
    mut wanted: BTreeMap<String, JobId>,
    parent: Option<JobId>,
) -> QueryResult<(HashMap<String, JobId>, Option<JobRow>)> {
    let (mut holders, mut examined, mut displaced) = (HashMap::new(), HashSet::new(), None);
    while !wanted.is_empty() {
        holders.extend(take(conn, wanted.clone())?);
        // A holder that a caller's old snapshot does not show comes back each time, and then stands.
        wanted.retain(|key, job| holders[key] != *job && examined.insert(holders[key]));
        let rivals = jobs::by_ids(conn, &Vec::from_iter(wanted.keys().map(|key| holders[key])))?;
        let active = rivals.iter().filter(|row| !row.visible_state().has_ended());
        let (leaving, staying): (Vec<_>, Vec<_>) =
            active.partition(|row| row.is_cancelled() || Some(row.token.id) == parent);
        for row in leaving {
            free(conn, row.unique_key().unwrap_or_default(), row.token.id)?;
            if Some(row.token.id) == parent {
                displaced = Some(row.clone());
            }
        }
        let staying: HashSet<_> = staying.iter().map(|row| row.token.id).collect();
        wanted.retain(|key, _| !staying.contains(&holders[key]));
    }
    Ok((holders, displaced))
}

/// Whether a strict exclusive key keeps a job waiting until this running one has finished. As a join, it would lose its
/// place on that key.
fn is_kept_behind(job: &ValidJob, running: &JobRow) -> bool {
    job.links
        .as_ref()
        .is_some_and(|new| running.is_linked(|links| links.is_strict && links.exclusive == new.exclusive))
}

/// The job as one that waits for the former holder of its key to end. Otherwise the two could run at the same time.
fn successor_of(predecessor: JobId, job: &ValidJob) -> ValidJob {
    let mut successor = job.clone();
    let links = successor.links.get_or_insert_default();
    (links.is_join, links.predecessor) = (true, Some(predecessor));
    successor
}

/// Makes sure that a new job's payload runs, and returns the job that will run it. That is the key's holder if it has
/// not started. Otherwise the new job takes the key, and waits for the holder to end.
fn replace(conn: &mut Conn<'_>, mut holder: JobId, key: &str, job: &ValidJob) -> QueryResult<JobId> {
    while holder != job.id && !replace_in_place(conn, holder, job)? {
        holder = take_over(conn, key, holder, successor_of(holder, job))?;
    }
    Ok(holder)
}

/// Frees a key, and stores a job under it unless another gets there first. It returns the key's new holder.
fn take_over(conn: &mut Conn<'_>, key: &str, former: JobId, job: ValidJob) -> QueryResult<JobId> {
    free(conn, key, former)?;
    let holder = take(conn, [(key.to_owned(), job.id)].into())?[key];
    if holder == job.id {
        arrival::insert(conn, &[job])?;
    }
    Ok(holder)
}

/// Gives a job that has not started the definition of a new one.
fn replace_in_place(conn: &mut Conn<'_>, id: JobId, job: &ValidJob) -> QueryResult<bool> {
    // A lock on a running job's row would keep its owner from renewing and finishing it, so the first look takes none.
    let is_refused = |row: JobRow| transition(&row, Event::Replace(job)).refusal.is_some();
    if jobs::by_id(conn, id, Locking::None)?.is_some_and(is_refused) {
        return Ok(false);
    }
    let Some(row) = jobs::by_id(conn, id, Locking::Wait)? else { return Ok(false) };
    if !apply::to_one(conn, &row, Event::Replace(job))? {
        return Ok(false);
    }
    let ValidJob { job_type, queue, retry, metadata, payload, .. } = job;
    // A service that has seen an attempt with the old payload would drop the new one as a repeat.
    let identity = Identity { job: id, ..Identity::of(job.id, metadata.as_deref()) };
    let needs_identity = row.token.version > 0 || identity.scheduled_at.is_some();
    let metadata = needs_identity.then(|| identity.add_to(metadata.as_deref())).or(metadata.clone());
    let sql = conn.sql(
        "UPDATE {jobs} SET job_type = ?, queue = ?, tenant = ?, retry = ?, metadata = ?, payload = ? WHERE id = ?",
        values![
            job_type.as_str(),
            queue.as_str(),
            job.tenant(),
            retry.as_deref(),
            metadata.as_deref(),
            payload.as_str(),
            id
        ],
    );
    conn.execute(sql)?;
    job.links.iter().try_for_each(|links| replace_links(conn, &row, links)).map(|()| true)
}

/// Stores the links that a replacement names. Without this, the follow-up of an old payload would run for the new one.
fn replace_links(conn: &mut Conn<'_>, row: &JobRow, new: &Links) -> QueryResult<()> {
    let (id, old) = (row.token.id, row.links.clone().unwrap_or_default());
    if old.replaced_by(new) == *old {
        return Ok(());
    }
    // The replacement may have changed the leeway since the row was read.
    let stored = jobs::by_id(conn, id, Locking::Wait)?.and_then(|row| row.links).unwrap_or_default();
    jobs::set_links(conn, id, &stored.replaced_by(new))?;
    if let Some(key) = new.business.as_ref().filter(|&key| Some(key) != old.business.as_ref()) {
        old.business
            .iter()
            .try_for_each(|old| keys::delete_one(conn, KeyKind::Business, old.as_str(), id))?;
        keys::insert(conn, &[(KeyKind::Business, key.to_string(), id)])?;
    }
    Ok(())
}

/// Takes a dead letter's unique key again. If another job has it, it returns that job.
pub(crate) fn retake(conn: &mut Conn<'_>, row: &JobRow) -> QueryResult<Option<JobId>> {
    let wanted = row.unique_key().map(|key| (key.to_owned(), row.token.id));
    Ok(take(conn, wanted.into_iter().collect())?.into_values().find(|&holder| holder != row.token.id))
}

/// Frees the keys of running jobs that are cancelled, at once, because an enqueue's snapshot may not show that they are.
///
/// Waiting for a key that the job's own transaction is passing on would be a deadlock. MySQL waits all the same: any
/// enqueue locks a key there, and a deadlock is broken at once.
pub(crate) fn give_up(conn: &mut Conn<'_>, cancelled: &[&JobRow]) -> QueryResult<()> {
    let locking = if conn.backend.locks_gaps() { " {for_update}" } else { " {skip_locked}" };
    for chunk in cancelled.chunks(IDS_PER_STATEMENT) {
        let keys: Vec<_> = chunk.iter().filter_map(|row| row.unique_key()).collect();
        for (key, holder) in holders(conn, &keys, locking)? {
            if chunk.iter().any(|row| row.token.id == holder) {
                free(conn, &key, holder)?;
            }
        }
    }
    Ok(())
}

/// Frees a key if this job has it. It names the whole primary key, for the reason that [`holders`] gives.
fn free(conn: &mut Conn<'_>, key: &str, holder: JobId) -> QueryResult<()> {
    let condition = "{uncovered} name = ? AND kind = {KeyKind::Unique} AND slot = ? AND job_id = ?";
    conn.execute(conn.delete_from("{keys}", "{by_key}").push(condition, values![key, JobId::NONE, holder]))
        .map(drop)
}

/// Asks for keys, in their order so that two callers cannot deadlock, and returns who has each.
fn take(conn: &mut Conn<'_>, mut wanted: BTreeMap<String, JobId>) -> QueryResult<HashMap<String, JobId>> {
    let mut holders = HashMap::new();
    // A holder may finish between the two statements.
    while !wanted.is_empty() {
        let rows =
            wanted.iter().map(|(key, &job)| values![KeyKind::Unique as i64, key.as_str(), JobId::NONE, job]);
        conn.insert_rows("{keys} (kind, name, slot, job_id)", "(?, ?, ?, ?)", rows, " {unless_taken}")?;
        for keys in wanted.keys().map(String::as_str).collect::<Vec<_>>().chunks(IDS_PER_STATEMENT) {
            holders.extend(self::holders(conn, keys, " {latest}")?);
        }
        wanted.retain(|key, _| !holders.contains_key(key));
    }
    Ok(holders)
}

/// The jobs whose unique keys another transaction has locked, by passing them to a successor or, on MySQL, by merely
/// asking for them. Ending such a job would wait for that transaction, and hold up every other outcome.
pub(crate) fn held_by_others<'a>(
    conn: &mut Conn<'_>,
    rows: impl Iterator<Item = &'a JobRow>,
) -> QueryResult<HashSet<JobId>> {
    let is_embedded = conn.backend.is_embedded();
    let keys: Vec<_> = rows.take_while(|_| !is_embedded).filter_map(JobRow::unique_key).collect();
    let mut held = HashSet::new();
    for keys in keys.chunks(IDS_PER_STATEMENT) {
        held.extend(holders(conn, keys, "")?.into_iter().map(|(_, job)| job));
        holders(conn, keys, " {skip_locked}")?.iter().for_each(|(_, job)| _ = held.remove(job));
    }
    Ok(held)
}

fn holders(conn: &mut Conn<'_>, keys: &[&str], locking: &str) -> QueryResult<Vec<(String, JobId)>> {
    // The condition names the whole primary key. Otherwise MySQL would lock the gaps beside each key too, and a
    // caller's open transaction would hold up the enqueues of other keys.
    let select = "SELECT name, job_id FROM {keys} {by_key} WHERE {uncovered} kind = ? AND slot = ?";
    let sql = conn
        .sql(select, values![KeyKind::Unique as i64, JobId::NONE])
        .push_list(" AND name", keys.iter().map(|&key| key.into()));
    conn.rows(sql.push(locking, []), |row| Ok((row.text(0), JobId(row.id(1)?))))
}
