//! Counts the jobs by queue and state: one by one in a small table, and from a sample in a large one.

use std::collections::HashMap;

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{JobType, QueueName, TenantName};
use crate::model::{Count, InboxGroup, JobState, Lane, State, Status};
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::lanes::Part;
use crate::store::rows::{lanes, read};
use crate::store::sql::{Row, Sql, values};
use crate::time::DbTime;

pub(crate) const COUNTED_EXACTLY: i64 = 300_000;
/// In a large table, the lanes share this many rows to count from their fronts. So short lanes are still exact.
const FRONT_ROWS: usize = 15_000;
const SHORTEST_FRONT: usize = 100;
const STRATA: i64 = 100;
const ROWS_PER_STRATUM: usize = 40;

/// How many of the table's rows each kind of sampled row stands for.
#[derive(Default)]
pub(super) struct Sample {
    by_lane: HashMap<(i64, Lane, JobState), f64>,
    pub by_tenant: HashMap<(TenantName, JobState), f64>,
}

type SampledRow = ((i64, Lane, JobState), Option<TenantName>);

impl Sample {
    /// Appends what [`Sample::read`] reads.
    pub fn columns(select: Sql<'_>, now: DbTime) -> Sql<'_> {
        read::push_visible_state(select.push("state, queue, job_type, priority, tenant, ", []), now)
    }

    pub fn read(row: &dyn Row) -> QueryResult<SampledRow> {
        Ok(((row.int(0)?, read::lane(row, 1)?, read::visible_state(row, 5)?), read::tenant(row, 4)))
    }

    pub fn add(&mut self, rows: impl IntoIterator<Item = SampledRow>, weight: f64) {
        for (kind, tenant) in rows {
            tenant.into_iter().for_each(|it| *self.by_tenant.entry((it, kind.2)).or_default() += weight);
            *self.by_lane.entry(kind).or_default() += weight;
        }
    }

    /// Whether the table has too many rows to count them.
    pub fn is_of_large_table(&self) -> bool {
        self.by_lane.values().sum::<f64>() > COUNTED_EXACTLY as f64
    }

    fn estimate(&self, state: State, lane: &Lane, visible: JobState) -> u64 {
        self.by_lane.get(&(state as i64, lane.clone(), visible)).map_or(0, |&rows| rows as u64)
    }
}

impl Store {
    pub fn count_into(&self, status: Status) -> Result<Status> {
        self.call(Caller::Client, Access::Read, move |conn| count(conn, status.clone()))
    }

    pub fn inbox(&self) -> Result<Vec<InboxGroup>> {
        self.call(Caller::Client, Access::Read, inbox)
    }
}

/// Adds these tables' jobs to a status that has its instances.
pub(crate) fn count(conn: &mut Conn<'_>, mut status: Status) -> QueryResult<Status> {
    let now = conn.now()?;
    status.at = now.to_utc();
    let sample = sample(conn, now)?;
    if sample.is_of_large_table() {
        conn.reading(|conn| estimate(conn, &mut status, &sample, now))?;
    } else {
        let sql = read::push_visible_state(conn.sql("SELECT queue, job_type, ", []), now).push(
            ", COUNT(*), MIN(due_at) FROM {jobs}
             WHERE state + 0 NOT IN ({State::Spent}, {State::Finished}, {State::Cancelled}) GROUP BY 1, 2, 3",
            [],
        );
        count_groups(conn, sql, &mut status)?;
    }
    for InboxGroup { queue, job_type, state, count } in inbox(conn)? {
        add(&mut status, (&queue, &job_type), state, count, DbTime::default());
    }
    Ok(status)
}

fn inbox(conn: &mut Conn<'_>) -> QueryResult<Vec<InboxGroup>> {
    let sql = conn.sql(
        "SELECT {raw}queue{/raw}, {raw}job_type{/raw},
            CASE WHEN due_at * 1000000 > {now} THEN {JobState::Scheduled} ELSE {JobState::Ready} END, COUNT(*)
         FROM {inbox} GROUP BY 1, 2, 3",
        [],
    );
    conn.rows(sql, read_group)
}

fn read_group(row: &dyn Row) -> QueryResult<InboxGroup> {
    Ok(InboxGroup {
        queue: QueueName::stored(row.text(0)),
        job_type: JobType::stored(row.text(1)),
        state: read::visible_state(row, 2)?,
        count: Count::Exactly(row.int(3)?.cast_unsigned()),
    })
}

fn count_groups(conn: &mut Conn<'_>, sql: Sql<'_>, status: &mut Status) -> QueryResult<()> {
    let add_group = |row: &dyn Row| {
        let InboxGroup { queue, job_type, state, count } = read_group(row)?;
        add(status, (&queue, &job_type), state, count, row.time(4)?);
        Ok(())
    };
    conn.rows(sql, add_group).map(drop)
}

fn estimate(conn: &mut Conn<'_>, status: &mut Status, sample: &Sample, now: DbTime) -> QueryResult<()> {
    // The order in which they lie in a lane.
    use JobState::*;
    const FRONT_TO_BACK: [JobState; 6] = [Running, Ready, Waiting, Scheduled, Suspended, Dead];

    let parts = lanes::parts(conn, &State::UNFINISHED, |_| true)?;
    let front = (FRONT_ROWS / parts.len().max(1)).max(SHORTEST_FRONT);
    for part in &parts {
        let Part::Lane(state, lane) = part else {
            for ((_, lane, visible), &rows) in
                sample.by_lane.iter().filter(|(key, _)| part.state().is_some_and(|it| it as i64 == key.0))
            {
                add(
                    status,
                    (&lane.queue, &lane.job_type),
                    *visible,
                    Count::About(rows as u64),
                    DbTime::default(),
                );
            }
            continue;
        };
        let select = read::push_visible_state(conn.sql("SELECT ", []), now)
            .push(", COUNT(*), MIN(due_at) FROM (SELECT state, due_at, locked_until", []);
        let sql = part.narrow(select).push(" ORDER BY due_at, seq LIMIT ?) front GROUP BY 1", values![front]);
        let seen = conn
            .rows(sql, |row| Ok((read::visible_state(row, 0)?, row.int(1)?.cast_unsigned(), row.time(2)?)))?;
        let is_whole = seen.iter().map(|(_, jobs, _)| jobs).sum::<u64>() < front as u64;
        let last_seen = FRONT_TO_BACK.iter().rposition(|visible| seen.iter().any(|(it, ..)| it == visible));
        for (place, visible) in FRONT_TO_BACK.into_iter().enumerate() {
            let (_, jobs, first_due) = seen.iter().copied().find(|(it, ..)| *it == visible).unwrap_or((
                visible,
                0,
                DbTime::default(),
            ));
            // Workflows that wait without a time limit lie at the very back, and tenants' turns take jobs from anywhere.
            let lies_in_front = Some(place) < last_seen && visible != Waiting && *state != State::TenantAsync;
            let count = match is_whole || lies_in_front {
                true => Count::Exactly(jobs),
                false => Count::About(sample.estimate(*state, lane, visible).max(jobs)),
            };
            add(status, (&lane.queue, &lane.job_type), visible, count, first_due);
        }
    }
    Ok(())
}

/// The default time stands for an unknown one.
fn add(
    status: &mut Status,
    (queue, job_type): (&QueueName, &JobType),
    state: JobState,
    count: Count,
    first_due: DbTime,
) {
    if count.number() == 0 {
        return;
    }
    let first_due = (first_due != DbTime::default()).then(|| first_due.to_utc());
    status.jobs.add(state, count, first_due);
    status.queues.entry(queue.clone()).or_default().add(state, count, first_due);
    if state == JobState::Ready && !status.instances.iter().any(|instance| instance.takes(queue, job_type)) {
        status.unhandled.entry(job_type.clone()).and_modify(|jobs| *jobs = *jobs + count).or_insert(count);
    }
}

/// Some rows from all over the jobs table, or none if it is surely small.
pub(super) fn sample(conn: &mut Conn<'_>, now: DbTime) -> QueryResult<Sample> {
    let Some(share) = conn.backend.table_sample(conn, COUNTED_EXACTLY).transpose()? else {
        return sample_by_seq(conn, now);
    };
    let mut sample = Sample::default();
    if let Some((clause, weight)) = share {
        let sql =
            Sample::columns(conn.sql("SELECT ", []), now).push(" FROM {jobs} ", []).push_varying(&clause, []);
        sample.add(conn.rows(sql, Sample::read)?, weight);
    }
    Ok(sample)
}

/// Samples a table whose rows lie in the order of `seq`, or nothing if it is surely small.
///
/// The first rows of each stretch stand for all of it, by how densely they lie. The stretches leave out the gaps that
/// finished jobs have left.
fn sample_by_seq(conn: &mut Conn<'_>, now: DbTime) -> QueryResult<Sample> {
    let ends = conn.sql("SELECT (SELECT MIN(seq) FROM {jobs}), (SELECT MAX(seq) FROM {jobs})", []);
    let (mut from, end) = conn.row(ends, |row| Ok((row.int(0)?, row.int(1)?)))?;
    let (mut sample, strata) = (Sample::default(), if end - from > COUNTED_EXACTLY { STRATA } else { 0 });
    for strata_left in (1..=strata).rev() {
        let sql = Sample::columns(conn.sql("SELECT ", []), now).push(
            ", seq FROM {jobs} {by_key} WHERE seq >= ? ORDER BY seq LIMIT ?",
            values![from, ROWS_PER_STRATUM],
        );
        let (rows, seqs): (Vec<_>, Vec<_>) =
            conn.rows(sql, |row| Ok((Sample::read(row)?, row.int(6)?)))?.into_iter().unzip();
        let (Some(&first), Some(&last_read)) = (seqs.first(), seqs.last()) else { break };
        let sql = conn
            .sql("SELECT MAX(seq) FROM {jobs} WHERE seq <= ?", values![first + (end - first) / strata_left]);
        let last = conn.row(sql, |row| row.int(0))?.max(last_read);
        sample.add(rows, (last - first + 1) as f64 / (last_read - first + 1) as f64);
        from = last + 1;
    }
    Ok(sample)
}
