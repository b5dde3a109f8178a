//! A task's identity, and the merge of a new declaration into its stored row.

use uuid::Uuid;

use crate::job::{JobId, TaskName};
use crate::store::TimerRow;
use crate::time::DbTime;

/// The ids of stored tasks are derived from this value. Changing it would create every task a second time.
const NAMESPACE: Uuid = Uuid::from_u128(0x6675_7365_652d_4000_8000_7461_736b_7300);

/// Every instance derives the same id from a name, so the primary key lets a task exist only once in a cluster.
pub(crate) fn id_of(name: &TaskName) -> JobId {
    JobId(Uuid::new_v5(&NAMESPACE, name.folded().as_bytes()))
}

/// Takes the type, payload, retry policy and scheduler from the declaration, and keeps the stored progress.
pub(crate) fn redeclare(stored: &mut TimerRow, declared: TimerRow, now: DbTime) {
    let mut series = stored.series.clone();
    series.redeclare(declared.series.clone(), now);
    *stored = TimerRow { series, ..declared };
}
