//! Waits for the results of jobs. One thread looks for all that a client's callers wait for, in one query.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use slotmap::{DefaultKey, SlotMap};

use super::table_set::TableSet;
use crate::blocking::off_the_runtime;
use crate::error::{Error, Result};
use crate::executor::{SourceSignal, TimeDriver};
use crate::job::{JobId, payload};
use crate::model::{Ending, WakeTopic};
use crate::store::Store;
use crate::time::LONGEST_DELAY;

/// A job that ends in this process wakes the thread. For the others it polls, at an eighth of the time since the last
/// caller came, within these bounds.
const SHORTEST_GAP: Duration = Duration::from_millis(10);
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// The thread ends once nobody has come for this long.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// From this many callers on, the thread spends at most half of its time on queries, however often it is woken.
const MANY: usize = 100;

pub(super) struct ResultWatcher {
    store: Arc<Store>,
    signal: Arc<SourceSignal>,
    waiters: Mutex<Waiters>,
    time_driver: LazyLock<TimeDriver>,
}

type Tell = Box<dyn FnOnce(Ending) + Send>;

#[derive(Default)]
struct Waiters {
    all: SlotMap<DefaultKey, (JobId, Tell)>,
    /// When the last caller came. It is `None` while there is no thread.
    last_arrival: Option<Instant>,
}

/// A caller's place among the waiters, which it gives up on any path.
struct Place<'a>(&'a ResultWatcher, DefaultKey);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.waiters.lock().all.remove(self.1);
    }
}

impl ResultWatcher {
    pub fn new(tables: &TableSet) -> Arc<Self> {
        let (store, signal) = (tables.store.clone(), tables.wakeups.subscribe(WakeTopic::Result));
        Arc::new(Self {
            store,
            signal,
            waiters: Mutex::default(),
            time_driver: LazyLock::new(TimeDriver::start),
        })
    }

    /// `None` if the job has not ended in time.
    pub fn wait(self: &Arc<Self>, id: JobId, timeout: Option<Duration>) -> Result<Option<Ending>> {
        let (deadline, (tell, told)) = (deadline(timeout), crossbeam_channel::bounded(1));
        let _place = self.enter(id, timeout, move |ending| _ = tell.send(ending))?;
        Ok(self.store.result(id)?.or_else(|| told.recv_deadline(deadline).ok()))
    }

    pub async fn wait_async(
        self: &Arc<Self>,
        id: JobId,
        timeout: Option<Duration>,
    ) -> Result<Option<Ending>> {
        let (deadline, (tell, told)) = (deadline(timeout), tokio::sync::oneshot::channel());
        let (_place, store) =
            (self.enter(id, timeout, move |ending| _ = tell.send(ending))?, self.store.clone());
        match off_the_runtime(move || store.result(id)).await? {
            Some(ending) => Ok(Some(ending)),
            None => Ok(self.time_driver.timeout_at(deadline, told).await.ok().and_then(Result::ok)),
        }
    }

    /// A caller enters before its own first look, so that a wake-up after that look is not missed.
    fn enter(
        self: &Arc<Self>,
        id: JobId,
        timeout: Option<Duration>,
        tell: impl FnOnce(Ending) + Send + 'static,
    ) -> Result<Option<Place<'_>>> {
        if timeout == Some(Duration::ZERO) {
            return Ok(None);
        }
        let mut waiters = self.waiters.lock();
        if waiters.last_arrival.is_none() {
            let watcher = Arc::downgrade(self);
            let signal = self.signal.clone();
            // The thread keeps nothing alive while it sleeps, so a client that is dropped closes its connections.
            let run = move || {
                let mut gap = Some(SHORTEST_GAP);
                while let Some(pause) = gap {
                    signal.notifier.wait_until(Instant::now() + pause);
                    gap = watcher.upgrade().and_then(|watcher| watcher.look());
                }
            };
            std::thread::Builder::new().name("fusee-results".to_owned()).spawn(run).map_err(Error::thread)?;
        }
        // After a quiet spell the thread may be in its longest sleep.
        if waiters.last_arrival.replace(Instant::now()).is_some_and(|last| last.elapsed() > SHORTEST_GAP * 8)
        {
            self.signal.notifier.notify();
        }
        Ok(Some(Place(self, waiters.all.insert((id, Box::new(tell))))))
    }

    /// Tells the callers whose jobs have ended, and returns how long to sleep. An outage only makes them wait longer.
    fn look(&self) -> Option<Duration> {
        let began = Instant::now();
        // A caller that comes after the query may have revived its job since, and must not be told of the old ending.
        let (keys, ids): (Vec<_>, Vec<_>) =
            self.waiters.lock().all.iter().map(|(key, (id, _))| (key, *id)).unzip();
        let is_crowded = ids.len() >= MANY;
        let found = if ids.is_empty() { Vec::new() } else { self.store.results(ids).unwrap_or_default() };
        let endings: HashMap<_, _> = found.into_iter().collect();
        let mut waiters = self.waiters.lock();
        let mut ended = keys;
        ended.retain(|&key| waiters.all.get(key).is_some_and(|(id, _)| endings.contains_key(id)));
        ended
            .into_iter()
            .filter_map(|key| waiters.all.remove(key))
            .for_each(|(id, tell)| tell(endings[&id].clone()));
        let quiet = waiters.last_arrival?.elapsed();
        if waiters.all.is_empty() && quiet > KEEP_ALIVE {
            waiters.last_arrival = None;
            return None;
        }
        drop(waiters);
        if is_crowded {
            std::thread::sleep(began.elapsed());
        }
        Some((quiet / 8).clamp(SHORTEST_GAP, LONGEST_GAP))
    }
}

fn deadline(timeout: Option<Duration>) -> Instant {
    Instant::now() + timeout.map_or(LONGEST_DELAY, |timeout| timeout.min(LONGEST_DELAY))
}

pub(super) fn value_of<T: DeserializeOwned>(id: JobId, ending: Option<Ending>) -> Result<T> {
    match ending {
        Some(Ending::Finished(json)) => payload::decode(&json).map_err(|error| {
            Error::Invalid(format!("the job {id} has finished, but {}", payload::about_a_value(&error)))
        }),
        Some(Ending::Dead(error)) => Err(Error::JobFailed { id, error: error.to_string() }),
        Some(Ending::Cancelled) => Err(Error::JobCancelled(id)),
        None => Err(Error::JobUnfinished(id)),
    }
}
