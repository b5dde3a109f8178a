//! The last day's throughput, failures and backlog age, as the instances have reported them.

use std::time::Duration;

use uuid::Uuid;

use crate::error::Result;
use crate::model::Period;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::sql::values;
use crate::time::{DbTime, micros};

/// One row covers this long.
const GRAIN: Duration = Duration::from_secs(10);
const KEPT: Duration = Duration::from_secs(24 * 3600);

impl Store {
    /// Each executor reports under an id of its own, so that none waits for another's row.
    pub fn report_activity(&self, reporter: Uuid, news: Period) -> Result<()> {
        self.call(Caller::Engine, Access::Write, move |conn| {
            let (finished, failed, age) =
                (news.finished.cast_signed(), news.failed.cast_signed(), news.backlog_age);
            let start = floor(conn.now()?, GRAIN);
            let add = conn.sql(
                "UPDATE {activity} SET finished = finished + ?, failed = failed + ?,
                     backlog_age = CASE WHEN backlog_age < ? THEN ? ELSE backlog_age END
                 WHERE started_at = ? AND reporter = ?",
                values![finished, failed, age, age, start, reporter],
            );
            if conn.execute(add)? == 0 {
                let insert = "INSERT INTO {activity} (started_at, reporter, finished, failed, backlog_age)
                    VALUES (?, ?, ?, ?, ?)";
                conn.execute(conn.sql(insert, values![start, reporter, finished, failed, age]))?;
                conn.execute(
                    conn.sql("DELETE FROM {activity} WHERE started_at < ?", values![start.0 - micros(KEPT)]),
                )?;
            }
            Ok(())
        })
    }

    /// The periods of this length, rounded up to whole rows, of which the last has `now` in it.
    pub fn activity(&self, now: DbTime, length: Duration, count: usize) -> Result<Vec<Period>> {
        let length = GRAIN * length.clamp(GRAIN, KEPT).as_secs().div_ceil(GRAIN.as_secs()) as u32;
        let count = count.clamp(1, (KEPT.as_secs() / length.as_secs()) as usize);
        let first = floor(now, length).0 - micros(length) * (count as i64 - 1);
        self.call(Caller::Client, Access::Read, move |conn| {
            let start = |n| DbTime(first + micros(length) * n as i64).to_utc();
            let mut periods: Vec<_> =
                (0..count).map(|n| Period { start: start(n), ..Period::default() }).collect();
            let sql = conn.sql(
                "SELECT started_at - started_at % ?, CAST(SUM(finished) AS {integer}),
                    CAST(SUM(failed) AS {integer}), MAX(backlog_age)
                 FROM {activity} WHERE started_at >= ? GROUP BY 1",
                values![length, first],
            );
            conn.rows(sql, |row| {
                if let Some(period) = periods.get_mut(((row.int(0)? - first) / micros(length)) as usize) {
                    (period.finished, period.failed) =
                        (row.int(1)?.cast_unsigned(), row.int(2)?.cast_unsigned());
                    period.backlog_age = row.time(3)?.since(DbTime::default());
                }
                Ok(())
            })?;
            Ok(periods)
        })
    }
}

fn floor(time: DbTime, length: Duration) -> DbTime {
    DbTime(time.0 - time.0 % micros(length))
}
