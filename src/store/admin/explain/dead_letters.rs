//! Groups the dead letters by their causes.

use diesel::QueryResult;

use crate::error::Result;
use crate::job::JobType;
use crate::model::{Count, DeadLetterGroup, State};
use crate::store::admin::counts::COUNTED_EXACTLY;
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::rows::lanes::Part;
use crate::store::sql::values;

/// About this many dead letters are grouped when there are too many to group them all.
const SAMPLE_SIZE: i64 = 100_000;
/// A group with fewer sampled rows is not scaled up, or an error that occurred once would show as dozens.
const FEWEST_TO_ESTIMATE: i64 = 10;
/// A row is sampled by `seq * MULTIPLIER % MODULUS`. The modulus is prime and the multiplier divides it in the golden
/// ratio, which spreads the sample evenly. Taking every nth row would miss a cause that alternates with another.
const MODULUS: i64 = 1_000_003;
const MULTIPLIER: i64 = 618_036;

impl Store {
    /// The `limit` largest groups, largest first.
    pub fn dead_letters(&self, via: &mut Via<'_>, limit: u32) -> Result<Vec<DeadLetterGroup>> {
        self.read(via, move |conn| largest_groups(conn, limit))
    }
}

/// No index holds the cause, so grouping must read and sort whole rows. Counting and sampling need only the index, so
/// the number of rows that are grouped stays bounded however many dead letters there are.
fn largest_groups(conn: &mut Conn<'_>, limit: u32) -> QueryResult<Vec<DeadLetterGroup>> {
    let dead = Part::State(State::Dead);
    let total = conn.row(dead.narrow(conn.sql("SELECT COUNT(*)", [])), |row| row.int(0))?;
    let sampled_share = (total > COUNTED_EXACTLY).then(|| (MODULUS * SAMPLE_SIZE / total).max(1));
    let mut sql = dead.narrow(conn.sql("SELECT job_type, cause, COUNT(*), MAX(due_at)", []));
    if let Some(share) = sampled_share {
        sql = sql.push(&format!(" AND seq % {MODULUS} * {MULTIPLIER} % {MODULUS} < ?"), values![share]);
    }
    conn.rows(sql.push(" GROUP BY 1, 2 ORDER BY 3 DESC, 4 DESC LIMIT ?", values![limit]), |row| {
        let jobs = row.int(2)?;
        Ok(DeadLetterGroup {
            job_type: JobType::stored(row.text(0)),
            cause: row.text(1),
            count: match sampled_share {
                Some(_) if jobs < FEWEST_TO_ESTIMATE => Count::AtLeast(jobs.cast_unsigned()),
                Some(share) => Count::About((jobs * MODULUS / share).cast_unsigned()),
                None => Count::Exactly(jobs.cast_unsigned()),
            },
            latest_at: row.time(3)?.to_utc(),
        })
    })
}
