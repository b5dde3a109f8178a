//! The cursor that large claims of all instances share, on SQLite and MySQL. PostgreSQL's `claim` function keeps its own.
//!
//! A lane's trail is the stretch that such claims have gone through. A claim that starts on it goes on from its end, instead
//! of stepping over every job that the other instances hold. It does not if a free job stands right at its start: a poll has
//! found one that was left behind, and the trail then ends where this claim does.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use diesel::QueryResult;

use crate::model::{Claim, ClaimRequest, LARGE_CLAIM, Position, Slice, State};
use crate::store::conn::Conn;
use crate::store::rows::{lanes, read};
use crate::store::sql::values;

/// Lanes share this many rows by their hash, so the table needs no pruning. A lane that loses its row only loses time.
const SLOTS: i64 = 4096;

impl ClaimRequest {
    /// Whether it takes turns with others like it, and follows their trail. A port's claims take turns anyway.
    pub(crate) fn is_large(&self) -> bool {
        self.most >= LARGE_CLAIM && !self.slices[0].lane.has_port
    }
}

/// Makes a large claim with `lock`, while no other of its kind runs.
pub(crate) fn follow(
    conn: &mut Conn<'_>,
    request: &ClaimRequest,
    lock: impl FnOnce(&mut Conn<'_>, &ClaimRequest) -> QueryResult<Claim>,
) -> QueryResult<Claim> {
    let (mut shortened, mut starts) = (request.clone(), Vec::new());
    for (index, slice) in shortened.slices.iter_mut().enumerate().filter(|(_, it)| it.limit >= LARGE_CLAIM) {
        let trail = read(conn, lane_hash(request, slice))?;
        let trail = trail.filter(|(start, end)| (start..=end).contains(&&slice.from));
        starts.push((index, trail.map_or(slice.from, |(start, _)| start)));
        if let Some((_, end)) = trail
            && end > slice.from
            && slice.may_skip
            && !starts_with_a_free_job(conn, request, slice)?
        {
            slice.from = end;
        }
    }
    let claim = lock(conn, &shortened)?;
    for (index, start) in starts {
        let taken =
            Vec::from_iter(claim.jobs.iter().filter(|job| job.slice == index).map(|job| job.position()));
        if let Some(end) = taken.iter().max().filter(|_| taken.len() >= LARGE_CLAIM).map(|last| last.next()) {
            let lane = lane_hash(request, &request.slices[index]);
            conn.execute(conn.sql(
                "REPLACE INTO {trails} VALUES (?, ?, ?, ?, ?, ?)",
                values![lane.rem_euclid(SLOTS), lane, start.due_at, start.seq, end.due_at, end.seq],
            ))?;
        }
    }
    Ok(claim)
}

/// Builds whose hashes differ do not share trails, which does no harm.
fn lane_hash(request: &ClaimRequest, slice: &Slice) -> i64 {
    let lane = (State::from(request.kind) as i64, &slice.lane);
    BuildHasherDefault::<DefaultHasher>::new().hash_one(lane).cast_signed()
}

fn read(conn: &mut Conn<'_>, lane: i64) -> QueryResult<Option<(Position, Position)>> {
    let select =
        "SELECT start_due_at, start_seq, end_due_at, end_seq FROM {trails} WHERE slot = ? AND lane = ?";
    conn.optional_row(conn.sql(select, values![lane.rem_euclid(SLOTS), lane]), |row| {
        Ok((read::position(row)?, Position { due_at: row.time(2)?, seq: row.int(3)? }))
    })
}

fn starts_with_a_free_job(conn: &mut Conn<'_>, request: &ClaimRequest, slice: &Slice) -> QueryResult<bool> {
    let sql = lanes::in_lane(conn.sql("SELECT 1", []), "{by_lane}", request.kind.into(), &slice.lane).push(
        " AND due_at = ? AND seq = ? AND locked_until <= ?",
        values![slice.from.due_at, slice.from.seq, request.expired_by],
    );
    Ok(conn.optional_row(sql, |_| Ok(()))?.is_some())
}
