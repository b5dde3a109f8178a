//! Timers that live in this instance's memory.

mod source;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use slotmap::{DefaultKey as Key, Key as _, KeyData, SlotMap};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::executor::SourceSignal;
use crate::job::{JobId, JobType, Placement, Series, SessionName, ValidJob};
use crate::schedule::Schedule;
use crate::store::Store;
use crate::time::DbTime;

/// The due time of a timer that the executor has taken.
const TAKEN: DbTime = DbTime(i64::MAX);

pub(crate) struct MemoryTimers {
    /// Sorted. Each has a heap.
    job_types: Arc<[JobType]>,
    /// The upper half of every local timer's id, whose lower half is its key.
    salt: u64,
    table: Mutex<Table>,
    pub signal: Arc<SourceSignal>,
    store: Arc<Store>,
    /// Replicas' progress that has not reached the database, with their epochs.
    unsaved: Mutex<HashMap<JobId, (i64, Option<String>)>>,
    /// Keeps an older progress from being written after a newer one.
    saving: Mutex<()>,
}

#[derive(Default)]
struct Table {
    timers: SlotMap<Key, Timer>,
    /// A cancelled or moved timer's entry stays until it comes to the top, or such entries outnumber the others.
    heaps: Vec<BinaryHeap<(Reverse<DbTime>, Key)>>,
    replicated: HashMap<JobId, Key>,
    is_closed: bool,
}

struct Timer {
    due: DbTime,
    series: Series,
    payload: Box<str>,
    metadata: Option<Box<str>>,
    heap: u32,
    attempts: u32,
    replica: Option<Box<ReplicaOf>>,
}

#[derive(Clone)]
pub(super) struct ReplicaOf {
    pub id: JobId,
    pub session: SessionName,
    pub epoch: i64,
}

impl MemoryTimers {
    pub fn new(job_types: Arc<[JobType]>, store: Arc<Store>) -> Self {
        let table = Table { heaps: vec![BinaryHeap::new(); job_types.len()], ..Table::default() };
        Self {
            job_types,
            salt: fastrand::u64(..),
            table: Mutex::new(table),
            signal: Arc::default(),
            store,
            unsaved: Mutex::default(),
            saving: Mutex::default(),
        }
    }

    pub fn now(&self) -> DbTime {
        self.store.local_time()
    }

    pub fn arm(&self, job: ValidJob, series: Series) -> Result<JobId> {
        self.insert(&job.job_type, job.payload, job.metadata, series, None)
    }

    /// A replica that is already here stays as it is.
    pub(super) fn arm_replica(
        &self,
        job_type: &JobType,
        payload: String,
        series: Series,
        replica: Option<ReplicaOf>,
    ) -> Result<JobId> {
        self.insert(job_type, payload, None, series, replica)
    }

    fn insert(
        &self,
        job_type: &JobType,
        payload: String,
        metadata: Option<String>,
        series: Series,
        replica: Option<ReplicaOf>,
    ) -> Result<JobId> {
        let (heap, due) = (self.heap_of(job_type)?, first_due(&series)?);
        let mut table = self.table.lock();
        if table.is_closed {
            return Err(Error::Invalid(
                "the engine has shut down, so a timer in memory would never fire".to_owned(),
            ));
        }
        let replica_id = replica.as_ref().map(|replica| replica.id);
        if let Some(id) =
            replica_id.filter(|id| table.replicated.contains_key(id) || self.unsaved.lock().contains_key(id))
        {
            return Ok(id);
        }
        let timer = Timer {
            due,
            series,
            // A copy, because shrinking in place leaves gaps that the next payload does not fit.
            payload: payload.as_str().into(),
            metadata: metadata.map(String::into_boxed_str),
            heap: heap as u32,
            attempts: 0,
            replica: replica.map(Box::new),
        };
        let key = table.timers.insert(timer);
        table.replicated.extend(replica_id.map(|id| (id, key)));
        self.set_due(&mut table, key, due);
        Ok(replica_id.unwrap_or_else(|| self.local_id(key)))
    }

    pub(super) fn heap_of(&self, job_type: &JobType) -> Result<usize> {
        let refuse = |_| {
            Error::Invalid(format!(
                "this engine has no handler for {job_type}, so a timer in memory would never fire"
            ))
        };
        self.job_types.binary_search(job_type).map_err(refuse)
    }

    /// Any instance can cancel a replicated timer: its owner finds out before it fires.
    pub fn cancel(&self, id: JobId) -> Result<bool> {
        let has_replica = self.local_key(id).is_none() && self.store.delete_replica(id)?;
        let mut table = self.table.lock();
        let was_here = self.key_of(&table, id).and_then(|key| table.remove(key)).is_some();
        Ok(if self.local_key(id).is_some() { was_here } else { has_replica })
    }

    pub fn reschedule(&self, id: JobId, schedule: Schedule) -> Result<bool> {
        let mut table = self.table.lock();
        let Some(key) = self.key_of(&table, id).filter(|&key| table.timers.contains_key(key)) else {
            return Ok(false);
        };
        let timer = &mut table.timers[key];
        let mut series = timer.series.clone();
        series.restart(schedule, self.now());
        let due = first_due(&series)?;
        (timer.series, timer.attempts) = (series, 0);
        let is_replica = self.note_progress(timer, false);
        if timer.due != TAKEN {
            self.set_due(&mut table, key, due);
        }
        drop(table);
        if is_replica { self.save_progress().map(|()| true) } else { Ok(true) }
    }

    pub fn next_at(&self, id: JobId) -> Option<DateTime<Utc>> {
        let table = self.table.lock();
        table.timers.get(self.key_of(&table, id)?)?.series.next_at()
    }

    /// Ends every timer, and refuses new ones.
    pub fn close(&self) {
        *self.table.lock() = Table {
            is_closed: true,
            heaps: vec![BinaryHeap::new(); self.job_types.len()],
            ..Table::default()
        };
    }

    pub(super) fn retain_replicas(&self, keep: impl Fn(&ReplicaOf) -> bool) {
        let mut table = self.table.lock();
        let keys = table.replicated.values().copied();
        let stale: Vec<_> = keys
            .filter(|&key| table.timers[key].replica.as_ref().is_some_and(|replica| !keep(replica)))
            .collect();
        stale.into_iter().for_each(|key| drop(table.remove(key)));
    }

    /// Writes what is unsaved. After a failure, the rest waits for the next call.
    pub(super) fn save_progress(&self) -> Result<()> {
        let _in_order = self.saving.lock();
        let pending = self.unsaved.lock().clone();
        for (id, progress) in pending {
            self.store.save_replica(id, progress.0, progress.1.clone())?;
            let mut unsaved = self.unsaved.lock();
            if unsaved.get(&id) == Some(&progress) {
                unsaved.remove(&id);
            }
        }
        Ok(())
    }

    /// Whether it has a replica, which [`MemoryTimers::save_progress`] must then bring up to date.
    fn note_progress(&self, timer: &Timer, is_over: bool) -> bool {
        let Some(replica) = &timer.replica else { return false };
        self.unsaved.lock().insert(replica.id, (replica.epoch, (!is_over).then(|| timer.series.to_json())));
        true
    }

    fn set_due(&self, table: &mut Table, key: Key, due: DbTime) {
        let Table { timers, heaps, .. } = table;
        timers[key].due = due;
        let heap = &mut heaps[timers[key].heap as usize];
        if heap.len() > 2 * timers.len() + 1024 {
            heap.retain(|&(Reverse(due), key)| timers.get(key).is_some_and(|timer| timer.due == due));
        }
        if heap.peek().is_none_or(|&(Reverse(first), _)| due < first) {
            self.signal.new_jobs();
        }
        heap.push((Reverse(due), key));
    }

    fn local_id(&self, key: Key) -> JobId {
        JobId(Uuid::from_u64_pair(self.salt, key.data().as_ffi()))
    }

    fn local_key(&self, id: JobId) -> Option<Key> {
        let (salt, key) = id.0.as_u64_pair();
        (salt == self.salt).then(|| KeyData::from_ffi(key).into())
    }

    fn key_of(&self, table: &Table, id: JobId) -> Option<Key> {
        self.local_key(id).or_else(|| table.replicated.get(&id).copied())
    }
}

pub(super) fn first_due(series: &Series) -> Result<DbTime> {
    match (series.fault(), series.placement()) {
        (Some(cause), _) => Err(Error::Invalid(cause.to_owned())),
        (None, Placement::Due(due)) => Ok(due),
        _ => Err(Error::never_fires(series.schedule())),
    }
}

impl Table {
    fn remove(&mut self, key: Key) -> Option<Timer> {
        let timer = self.timers.remove(key)?;
        timer.replica.iter().for_each(|replica| _ = self.replicated.remove(&replica.id));
        Some(timer)
    }

    fn first(&mut self, heap: usize) -> Option<(DbTime, Key)> {
        loop {
            let &(Reverse(due), key) = self.heaps[heap].peek()?;
            if self.timers.get(key).is_some_and(|timer| timer.due == due) {
                return Some((due, key));
            }
            self.heaps[heap].pop();
        }
    }
}
