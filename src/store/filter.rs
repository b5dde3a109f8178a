//! Conditions on jobs.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::inspect::{JobState, push_visible_state};
use super::sql::{Sql, Value, values};
use crate::job::{JobId, JobKey, JobType, QueueName};
use crate::time::DbTime;

/// Which jobs to find or act on. Every condition that is set must hold, and the default is all jobs.
#[derive(Clone, Debug, Default, Serialize)]
#[expect(missing_docs, reason = "each field is the condition of its name")]
pub struct JobFilter {
    pub id: Option<JobId>,
    pub state: Option<JobState>,
    pub job_type: Option<JobType>,
    pub queue: Option<QueueName>,
    pub business_key: Option<JobKey>,
    /// Included.
    pub due_from: Option<DateTime<Utc>>,
    /// Not included.
    pub due_before: Option<DateTime<Utc>>,
}

impl JobFilter {
    pub(crate) fn id(id: JobId) -> Self {
        Self { id: Some(id), ..Self::default() }
    }

    /// Appends the table, the conditions and the page.
    pub(super) fn narrow<'a>(
        &'a self,
        select: Sql<'a>,
        now: DbTime,
        after: Option<JobId>,
        limit: u32,
    ) -> Sql<'a> {
        let time = |time| Value::from(DbTime::at_or_after(time));
        let conditions = [
            (" AND id = ?", self.id.map(Value::from)),
            (" AND id > ?", after.map(Value::from)),
            (" AND job_type = ?", self.job_type.as_ref().map(|name| name.as_str().into())),
            (" AND queue = ?", self.queue.as_ref().map(|name| name.as_str().into())),
            (
                " AND id IN (SELECT job_id FROM {keys} WHERE kind = 1 AND name = ?)",
                self.business_key.as_ref().map(|key| key.as_str().into()),
            ),
            (" AND due_at >= ?", self.due_from.map(time)),
            (" AND due_at < ?", self.due_before.map(time)),
        ];
        let set = conditions.into_iter().filter_map(|(condition, value)| Some((condition, value?)));
        let mut sql = set
            .fold(select.push(" FROM {jobs} WHERE state <> 6", []), |sql, (condition, value)| {
                sql.push(condition, [value])
            });
        if let Some(state) = self.state {
            sql =
                push_visible_state(sql.push(&format!(" AND state IN ({}) AND ", state.stored_as()), []), now)
                    .push(" = ?", values![state as i64]);
        }
        sql.push_varying(" ORDER BY id LIMIT ?", values![limit])
    }
}

/// The conditions that are set.
impl fmt::Display for JobFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut conditions = serde_json::to_value(self).unwrap_or_default();
        conditions
            .as_object_mut()
            .into_iter()
            .for_each(|conditions| conditions.retain(|_, value| !value.is_null()));
        conditions.fmt(f)
    }
}
