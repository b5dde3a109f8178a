//! Keeps each replicated session with a live owner and a live backup, and its timers in the owner's memory.
//!
//! A backup holds no timers itself: they are in the database, under its name, until it adopts the session.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::memory::{MemoryTimers, ReplicaOf, first_due};
use super::ownership::{Ownership, handed_to, in_touch, is_live, mended, with_backup};
use crate::error::{Error, Result};
use crate::executor::{ExecutorSpec, Latch, Next, Service, ServiceHealth};
use crate::job::{InstanceId, JobId, JobResult, JobType, Series, SessionName};
use crate::store::{Peer, Replica, SessionChange, SessionRecord, Store};

const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A session that has had neither owner nor backup for this many instance timeouts is removed.
const TIMEOUTS_PER_SWEEP: u32 = 20;

pub(crate) type AdoptionHook = Box<dyn Fn(&Ownership) -> JobResult + Send + Sync>;

pub(crate) struct Replication {
    store: Arc<Store>,
    memory: Arc<MemoryTimers>,
    hook: AdoptionHook,
    instance_timeout: Duration,
    /// The epoch of each session whose state and timers are here.
    loaded: Mutex<HashMap<SessionName, i64>>,
    /// Write-locked while the database is compared with memory, and read-locked by calls that change both. Without
    /// it, a reconciliation could drop a timer that has just been armed.
    in_step: RwLock<()>,
    /// When the registry was last read, and until when the deaths that it shows are in doubt.
    outlook: Mutex<(Instant, Instant)>,
}

impl Replication {
    pub fn new(
        store: Arc<Store>,
        memory: Arc<MemoryTimers>,
        hook: AdoptionHook,
        instance_timeout: Duration,
    ) -> Self {
        Self {
            store,
            memory,
            hook,
            instance_timeout,
            loaded: Mutex::default(),
            in_step: RwLock::default(),
            outlook: Mutex::new((Instant::now(), Instant::now())),
        }
    }

    pub fn get(&self, id: SessionName) -> Result<Option<Ownership>> {
        Ok(self.store.session_record(id)?.map(Ownership))
    }

    pub fn claim(&self, id: SessionName) -> Result<Ownership> {
        let (me, epoch, _in_step) = (self.store.instance(), fastrand::i64(..), self.in_step.read());
        let (is_wary, patience) = (self.is_wary(), self.instance_timeout / 2);
        let new = SessionRecord { id: id.clone(), owner: Some(me), backup: None, epoch };
        let record = self.store.change_session(id.clone(), move |current, peers| {
            let (record, forget_timers) = match current {
                Some(current) if current.owner == Some(me) => (current.clone(), false),
                Some(SessionRecord { id, owner: Some(owner), .. }) if is_live(Some(*owner), peers) => {
                    return Err(Error::Conflict(format!(
                        "the session {id} is owned by the instance {owner}"
                    )));
                }
                Some(SessionRecord { id, owner: Some(_), .. })
                    if is_wary || in_touch(me, peers, patience).is_none() =>
                {
                    return Err(Error::Conflict(format!(
                        "after an outage, it is too soon to tell whether the owner \
                         of the session {id} is gone"
                    )));
                }
                Some(current) if is_live(current.backup, peers) => (handed_to(Some(me), current), false),
                // The session is new, or its owner and backup are both gone. Its old timers are dropped, because
                // their state is lost.
                _ => (new.clone(), true),
            };
            Ok(SessionChange { record: Some(with_backup(record, peers)), forget_timers, add_timer: None })
        })?;
        let record = record.expect("it was just written");
        if record.epoch == epoch {
            self.loaded.lock().insert(id, epoch);
        }
        Ok(Ownership(record))
    }

    pub fn transfer(&self, ownership: &Ownership, to: Option<InstanceId>) -> Result<Ownership> {
        let expected = ownership.clone();
        let record = self.store.change_session(ownership.0.id.clone(), move |current, peers| {
            if let Some(to) = to.filter(|&to| !is_live(Some(to), peers)) {
                return Err(Error::Conflict(format!(
                    "the instance {to} is not running, or has no adoption hook"
                )));
            }
            let current = expected.check(current)?;
            let mut record = with_backup(handed_to(to, &current), peers);
            record.backup = record.backup.or(current.owner.filter(|_| to.is_none()));
            Ok(SessionChange { record: Some(record), ..SessionChange::default() })
        })?;
        self.forget(ownership);
        Ok(Ownership(record.expect("it was just written")))
    }

    pub fn end(&self, ownership: &Ownership) -> Result<()> {
        let expected = ownership.clone();
        self.store.change_session(ownership.0.id.clone(), move |current, _| {
            expected.check(current).map(|_| SessionChange::default())
        })?;
        self.forget(ownership);
        Ok(())
    }

    pub fn arm(
        &self,
        ownership: &Ownership,
        job_type: &JobType,
        payload: String,
        series: Series,
    ) -> Result<JobId> {
        let SessionRecord { id: session, owner, epoch, .. } = ownership.0.clone();
        if owner != Some(self.store.instance()) {
            return Err(Error::Conflict(format!(
                "only the owner of the session {session} can arm its timers"
            )));
        }
        self.memory.heap_of(job_type).and(first_due(&series))?;
        let (id, expected, _in_step) = (JobId::generate(), ownership.clone(), self.in_step.read());
        let replica =
            Replica { id, job_type: job_type.clone(), payload: payload.clone(), series: series.to_json() };
        self.store.change_session(session.clone(), move |current, peers| {
            let record = Some(with_backup(expected.check(current)?, peers));
            Ok(SessionChange { record, forget_timers: false, add_timer: Some(replica.clone()) })
        })?;
        self.memory.arm_replica(job_type, payload, series, Some(ReplicaOf { id, session, epoch }))
    }

    /// Marks a session as no longer loaded. Its timers here are dropped at the next reconciliation, or when they come
    /// due and find that they are not owned.
    fn forget(&self, ownership: &Ownership) {
        let mut loaded = self.loaded.lock();
        if loaded.get(&ownership.0.id) == Some(&ownership.0.epoch) {
            loaded.remove(&ownership.0.id);
        }
    }

    fn is_wary(&self) -> bool {
        let (looked_at, wary_until) = *self.outlook.lock();
        looked_at.elapsed() > self.instance_timeout / 2 || Instant::now() < wary_until
    }

    /// Brings the sessions in memory in line with the database. It returns false if some work is left for the next
    /// tick.
    fn reconcile(&self, peers: &[Peer], stopping: &Latch) -> Result<bool> {
        let me = Some(self.store.instance());
        let records = {
            let _in_step = self.in_step.write();
            let records = self.store.own_sessions()?;
            let owned: HashMap<_, _> = records
                .iter()
                .filter(|record| record.owner == me)
                .map(|record| (&record.id, record.epoch))
                .collect();
            self.loaded.lock().retain(|id, epoch| owned.get(id) == Some(epoch));
            self.memory.retain_replicas(|replica| owned.get(&replica.session) == Some(&replica.epoch));
            records
        };
        let mut is_complete = true;
        for mut record in records.into_iter().take_while(|_| !stopping.is_open()) {
            if mended(&record, me, peers) != record {
                let mend = move |current: Option<&SessionRecord>, peers: &[Peer]| {
                    Ok(SessionChange {
                        record: current.map(|current| mended(current, me, peers)),
                        ..SessionChange::default()
                    })
                };
                let Some(current) = self.store.change_session(record.id.clone(), mend)? else { continue };
                record = current;
            }
            if record.owner == me && self.loaded.lock().get(&record.id) != Some(&record.epoch) {
                is_complete &= self.load(record)?;
            }
        }
        Ok(is_complete)
    }

    /// Has the application load a session's state, and then arms its timers.
    fn load(&self, record: SessionRecord) -> Result<bool> {
        let SessionRecord { id: session, epoch, .. } = record.clone();
        if let Err(error) = crate::executor::catch_panic(|| (self.hook)(&Ownership(record))) {
            log::warn!(
                "the adoption hook failed for the session {session}, and will be called again: {:?}",
                error.0
            );
            return Ok(false);
        }
        for Replica { id, job_type, payload, series } in self.store.replicas(session.clone())? {
            let replica = Some(ReplicaOf { id, session: session.clone(), epoch });
            if let Err(error) = Series::from_json(&series)
                .and_then(|series| self.memory.arm_replica(&job_type, payload, series, replica))
            {
                log::error!("the timer {id} of the adopted session {session} cannot be armed here: {error}");
            }
        }
        self.loaded.lock().insert(session, epoch);
        Ok(true)
    }

    /// Removes the sessions that were orphans at the last sweep too, and returns the others.
    fn sweep(&self, earlier: &[SessionRecord]) -> Result<Vec<SessionRecord>> {
        let epochs: HashMap<_, _> = earlier.iter().map(|record| (&record.id, record.epoch)).collect();
        let (gone, new): (Vec<_>, _) = self
            .store
            .orphaned_sessions()?
            .into_iter()
            .partition(|record| epochs.get(&record.id) == Some(&record.epoch));
        for record in gone {
            match self.end(&Ownership(record)) {
                Err(Error::Conflict(_)) => {}
                result => result?,
            }
        }
        Ok(new)
    }
}

/// Reads the registry of instances once a tick, and the sessions only when that shows a change.
pub(crate) struct SessionWatch {
    replication: Arc<Replication>,
    health: ServiceHealth,
    stopping: Arc<Latch>,
    /// The count of changes and the live instances at the last complete reconciliation.
    settled: Option<(Option<i64>, Vec<InstanceId>)>,
    orphans: Vec<SessionRecord>,
    swept_at: Instant,
}

impl SessionWatch {
    pub fn new(replication: Arc<Replication>, main: &ExecutorSpec) -> Self {
        let (health, stopping) = (ServiceHealth::new("replication", &main.config), main.stopping.clone());
        Self { replication, health, stopping, settled: None, orphans: Vec::new(), swept_at: Instant::now() }
    }
}

impl Service for SessionWatch {
    fn first(&self) -> Next {
        Next::After(LONGEST_TICK.min(self.replication.instance_timeout / 6))
    }

    fn step(&mut self) -> Next {
        let Self { replication, health, stopping, settled, orphans, swept_at } = self;
        let (me, timeout) = (replication.store.instance(), replication.instance_timeout);
        let _ = health.attempt(|| {
            let (peers, patience) = (replication.store.peers()?, timeout / 2);
            let own = in_touch(me, &peers, patience);
            // What kept this instance from the database may have kept the others too, and they may well be alive.
            if own.is_none() || replication.outlook.lock().0.elapsed() > patience {
                replication.outlook.lock().1 = Instant::now() + patience;
                *settled = None;
            }
            let result = replication.memory.save_progress().and_then(|()| {
                let view =
                    Some((own.map(|own| own.changes_seen), peers.iter().map(|peer| peer.id).collect()));
                if !replication.is_wary() && view != *settled && replication.reconcile(&peers, stopping)? {
                    *settled = view;
                }
                if !replication.is_wary() && swept_at.elapsed() > timeout * TIMEOUTS_PER_SWEEP {
                    (*orphans, *swept_at) = (replication.sweep(orphans)?, Instant::now());
                }
                Ok(())
            });
            replication.outlook.lock().0 = Instant::now();
            result
        });
        self.first()
    }
}
