//! The record of the workers that fetch over HTTP. It is only for operators to see, and no lock depends on it.

use crate::error::Result;
use crate::model::WorkerInfo;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::instances::{self, REMEMBERED_FOR};
use crate::store::sql::values;

const MOST_LISTED: usize = 1000;

impl Store {
    /// Records that these workers, each with its name and job types, are fetching now.
    #[cfg(feature = "api")]
    pub fn saw_workers(&self, workers: Vec<(String, Vec<crate::job::JobType>)>) -> Result<()> {
        self.call(Caller::Engine, Access::Write, move |conn| {
            for (name, job_types) in &workers {
                let (id, job_types) =
                    (crate::job::InstanceId::of_worker(name), instances::to_json(job_types));
                let update = "UPDATE {workers} SET seen_at = {now}, job_types = ? WHERE id = ?";
                if conn.execute(conn.sql(update, values![job_types.as_str(), id]))? == 0 {
                    let insert =
                        "INSERT INTO {workers} (id, name, job_types, seen_at) VALUES (?, ?, ?, {now})";
                    // PostgreSQL refuses NUL, and the other workers' records would be lost with this one.
                    let name = name.replace('\0', "\u{fffd}");
                    conn.execute(conn.sql(insert, values![id, name.as_str(), job_types.as_str()]))?;
                }
            }
            let forget = "DELETE FROM {workers} WHERE seen_at + ? < {now}";
            conn.execute(conn.sql(forget, values![REMEMBERED_FOR])).map(drop)
        })
    }

    pub fn workers(&self) -> Result<Vec<WorkerInfo>> {
        self.call(Caller::Client, Access::Read, |conn| {
            let select = "SELECT name, job_types, seen_at FROM {workers}
                WHERE seen_at + ? >= {now} ORDER BY seen_at DESC LIMIT ?";
            conn.rows(conn.sql(select, values![REMEMBERED_FOR, MOST_LISTED]), |row| {
                let (name, job_types) = (row.text(0), instances::read_json(row, 1));
                Ok(WorkerInfo { name, job_types, seen_at: row.time(2)?.to_utc() })
            })
        })
    }
}
