//! Writes enqueued jobs on a thread of its own, so that concurrent calls share a commit and async ones block nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::announcer::Announcer;
use crate::error::{Error, Result};
use crate::executor::Wakeups;
use crate::job::{JobId, ValidJob};
use crate::model::WakeTopic;
use crate::store::{Store, Via};

/// A group takes no further call once it has this many jobs.
const GROUP_JOBS: usize = 10_000;
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

pub(super) struct Enqueuer {
    writer: Arc<Writer>,
    /// `None` in the test kit, where each caller writes for itself.
    requests: Option<Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

struct Writer {
    store: Arc<Store>,
    wakeups: Arc<Wakeups>,
    announcers: [Mutex<Announcer>; WakeTopic::ALL.len()],
    /// How many calls wait for their commit.
    calls: AtomicUsize,
}

enum Request {
    Insert(Vec<ValidJob>, Reply),
    /// An announcement is due sooner than the thread knew when it went to sleep.
    Reconsider,
}

enum Reply {
    Blocking(Sender<Result<()>>),
    Async(tokio::sync::oneshot::Sender<Result<()>>),
}

impl Enqueuer {
    pub fn start(store: Arc<Store>, wakeups: Arc<Wakeups>) -> Result<Self> {
        let writer = Arc::new(Writer { store, wakeups, announcers: Default::default(), calls: 0.into() });
        let (requests, inbox) = crossbeam_channel::unbounded();
        if writer.store.has_stopped_clock() {
            return Ok(Self { writer, requests: None, thread: None });
        }
        let owned = writer.clone();
        let thread =
            std::thread::Builder::new().name("fusee-enqueue".to_owned()).spawn(move || owned.run(&inbox));
        Ok(Self { writer, requests: Some(requests), thread: Some(thread.map_err(Error::thread)?) })
    }

    /// Returns the id that stands for each job.
    pub fn enqueue_via(&self, via: &mut Via<'_>, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        let (store, mut kinds) = (&self.writer.store, kinds_of(&jobs));
        match via {
            Via::Caller(connection) => {
                kinds.retain(|&kind| {
                    self.with_announcer(kind, |announcer| {
                        announcer.uncommitted(Instant::now(), store.has_announcements())
                    })
                });
                store.insert_on(*connection, &jobs, &kinds)
            }
            Via::Engine if must_go_alone(&jobs) => {
                store.insert(jobs).inspect(|_| kinds.into_iter().for_each(|kind| self.announce(via, kind)))
            }
            Via::Engine => {
                store.check_not_writing()?;
                let (ids, (reply, answer)) = (ValidJob::ids_of(&jobs), crossbeam_channel::bounded(1));
                let request = Request::Insert(jobs, Reply::Blocking(reply));
                // A lone caller writes for itself. It has nobody to share a commit with, so going through the thread
                // would only take longer.
                if self.writer.calls.fetch_add(1, SeqCst) > 0 {
                    self.send(request);
                } else {
                    self.writer.insert_group([request].into_iter());
                    if self.writer.next_due().is_some() {
                        self.send(Request::Reconsider);
                    }
                }
                for_caller(answer.recv().expect("the writer answers every request"), ids)
            }
        }
    }

    /// Enqueues jobs that may share a commit. See [`must_go_alone`].
    pub async fn enqueue_async(&self, jobs: Vec<ValidJob>) -> Result<Vec<JobId>> {
        let (ids, (reply, answer)) = (ValidJob::ids_of(&jobs), tokio::sync::oneshot::channel());
        self.writer.calls.fetch_add(1, SeqCst);
        self.send(Request::Insert(jobs, Reply::Async(reply)));
        for_caller(answer.await.expect("the writer answers every request"), ids)
    }

    /// Wakes the acquisition threads after a change that may have made jobs of this kind due.
    pub fn announce(&self, via: &Via<'_>, kind: WakeTopic) {
        self.with_announcer(kind, |announcer| match via {
            Via::Engine => announcer.committed(Instant::now()),
            Via::Caller(_) => _ = announcer.uncommitted(Instant::now(), false),
        });
    }

    fn with_announcer<T>(&self, kind: WakeTopic, tell: impl FnOnce(&mut Announcer) -> T) -> T {
        let mut announcer = self.writer.announcers[kind as usize].lock();
        let (before, result) = (announcer.next_due(), tell(&mut announcer));
        if announcer.next_due() != before {
            self.send(Request::Reconsider);
        }
        result
    }

    fn send(&self, request: Request) {
        match &self.requests {
            Some(requests) => drop(requests.send(request)),
            None => _ = self.writer.insert_group([request].into_iter()),
        }
    }
}

impl Drop for Enqueuer {
    fn drop(&mut self) {
        self.requests.take();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Writer {
    fn run(&self, inbox: &Receiver<Request>) {
        let (mut callers, mut back_by) = (0, Instant::now());
        loop {
            let request = match self.next_due() {
                Some(deadline) => inbox.recv_deadline(deadline),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match request {
                Ok(first) => {
                    // Callers that shared the last commit tend to come straight back. Starting with the first of them would leave
                    // the others waiting for a whole commit, so they get half of that time to arrive.
                    let returning = (1..callers).map_while(|_| inbox.recv_deadline(back_by).ok());
                    let mut began = Instant::now();
                    // The requests are taken lazily, so those that do not fit this group stay in the channel.
                    let waiting = std::iter::once_with(|| {
                        began = Instant::now();
                        inbox.try_iter()
                    });
                    callers =
                        self.insert_group([first].into_iter().chain(returning).chain(waiting.flatten()));
                    back_by = Instant::now() + (began.elapsed() / 2).min(LONGEST_GATHERING);
                }
                Err(RecvTimeoutError::Timeout) => {}
                // Send what is still due, or the last jobs of a short-lived producer would wait for a poll.
                Err(RecvTimeoutError::Disconnected) => {
                    return self.announce(|announcer| announcer.next_due().is_some());
                }
            }
            self.announce(|announcer| announcer.take_due(Instant::now()));
        }
    }

    fn next_due(&self) -> Option<Instant> {
        self.announcers.iter().filter_map(|announcer| announcer.lock().next_due()).min()
    }

    /// Returns how many calls were under way as it committed.
    fn insert_group(&self, requests: impl Iterator<Item = Request>) -> usize {
        let (mut group, mut replies) = (Vec::new(), Vec::new());
        for request in requests {
            if let Request::Insert(mut jobs, reply) = request {
                if group.is_empty() {
                    group = jobs
                } else {
                    group.append(&mut jobs)
                }
                replies.push(reply);
            }
            if group.len() >= GROUP_JOBS {
                break;
            }
        }
        let kinds = kinds_of(&group);
        let are_running = match self.wakeups.insert_and_run(group) {
            Ok(result) => result,
            Err(group) if group.is_empty() => Ok(false),
            Err(group) => self.store.insert(group).map(|_| false),
        };
        let callers = self.calls.fetch_sub(replies.len(), SeqCst);
        for kind in kinds.into_iter().filter(|_| matches!(are_running, Ok(false))) {
            self.wakeups.new_jobs(kind);
            if self.store.has_announcements() {
                self.announcers[kind as usize].lock().committed(Instant::now());
            }
        }
        let result = are_running.map(drop);
        for reply in replies {
            match reply {
                Reply::Blocking(reply) => drop(reply.send(result.clone())),
                Reply::Async(reply) => drop(reply.send(result.clone())),
            }
        }
        callers
    }

    fn announce(&self, is_due: impl Fn(&mut Announcer) -> bool) {
        for kind in
            WakeTopic::ALL.into_iter().filter(|&kind| is_due(&mut self.announcers[kind as usize].lock()))
        {
            self.wakeups.new_jobs(kind);
            // Polling covers for an announcement that fails.
            let _ = self.store.announce(kind);
        }
    }
}

fn kinds_of(jobs: &[ValidJob]) -> Vec<WakeTopic> {
    WakeTopic::ALL
        .into_iter()
        .filter(|&kind| {
            jobs.iter().any(|job| {
                let replaces = job.links.as_ref().is_some_and(|links| links.replaces);
                // It may turn out to be its handler's successor, which the resolver must start.
                let may_follow =
                    job.links.as_ref().is_some_and(|links| links.parent.and(links.unique.as_ref()).is_some());
                WakeTopic::of(job) == kind
                    || may_follow && kind == WakeTopic::Recheck
                    || replaces && !matches!(kind, WakeTopic::Notice | WakeTopic::Result)
            })
        })
        .collect()
}

/// A shared commit's error names the jobs of all its callers. Each hears only of its own.
fn for_caller(result: Result<()>, ids: Vec<JobId>) -> Result<Vec<JobId>> {
    match result {
        Err(Error::OutcomeUnknown { cause, .. }) => Err(Error::OutcomeUnknown { ids, cause }),
        result => result.map(|()| ids),
    }
}

/// A unique key may have to wait for someone's open transaction, which must not hold up a shared commit.
pub(super) fn must_go_alone(jobs: &[ValidJob]) -> bool {
    jobs.iter().any(ValidJob::has_unique_key)
}
