//! Writes enqueued jobs on a thread of its own, so that concurrent calls share a commit and async ones block nothing.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::announcer::Announcer;
use crate::error::{Error, Result};
use crate::executor::Wakeups;
use crate::job::ValidJob;
use crate::store::{AsConnection, Kind, Store};

/// A group takes no further call once it has this many jobs.
const GROUP_JOBS: usize = 10_000;

pub(super) struct Enqueuer {
    writer: Arc<Writer>,
    requests: Option<Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

struct Writer {
    store: Arc<Store>,
    wakeups: Arc<Wakeups>,
    announcers: [Mutex<Announcer>; 2],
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
        let writer = Arc::new(Writer { store, wakeups, announcers: Default::default() });
        let (requests, inbox) = crossbeam_channel::unbounded();
        let owned = writer.clone();
        let thread =
            std::thread::Builder::new().name("fusee-enqueue".to_owned()).spawn(move || owned.run(&inbox));
        Ok(Self { writer, requests: Some(requests), thread: Some(thread.map_err(Error::thread)?) })
    }

    pub fn enqueue(&self, jobs: Vec<ValidJob>) -> Result<()> {
        let (reply, answer) = crossbeam_channel::bounded(1);
        self.send(Request::Insert(jobs, Reply::Blocking(reply)));
        answer.recv().expect("the writer answers every request")
    }

    pub async fn enqueue_async(&self, jobs: Vec<ValidJob>) -> Result<()> {
        let (reply, answer) = tokio::sync::oneshot::channel();
        self.send(Request::Insert(jobs, Reply::Async(reply)));
        answer.await.expect("the writer answers every request")
    }

    pub fn enqueue_on(&self, connection: &mut dyn AsConnection, jobs: &[ValidJob]) -> Result<()> {
        let (mut with_commit, mut is_sooner) = (Vec::new(), false);
        for kind in kinds_of(jobs) {
            let mut announcer = self.writer.announcers[kind as usize].lock();
            let before = announcer.next_due();
            let can_ride = self.writer.store.has_announcements();
            with_commit.extend(announcer.uncommitted(Instant::now(), can_ride).then_some(kind));
            is_sooner |= announcer.next_due() != before;
        }
        if is_sooner {
            self.send(Request::Reconsider);
        }
        self.writer.store.insert_on(connection, jobs, &with_commit)
    }

    fn send(&self, request: Request) {
        let _ = self.requests.as_ref().expect("taken only on drop").send(request);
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
        loop {
            let next_due = self.announcers.iter().filter_map(|announcer| announcer.lock().next_due()).min();
            let request = match next_due {
                Some(deadline) => inbox.recv_deadline(deadline),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match request {
                Ok(first) => self.insert_group([first].into_iter().chain(inbox.try_iter())),
                Err(RecvTimeoutError::Timeout) => {}
                // A short-lived producer must not take its last announcement with it.
                Err(RecvTimeoutError::Disconnected) => {
                    return self.announce(|announcer| announcer.next_due().is_some());
                }
            }
            self.announce(|announcer| announcer.take_due(Instant::now()));
        }
    }

    fn insert_group(&self, requests: impl Iterator<Item = Request>) {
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
        let result = if group.is_empty() { Ok(()) } else { self.store.insert(group) };
        for kind in kinds.into_iter().filter(|_| result.is_ok()) {
            self.wakeups.new_jobs(kind);
            if self.store.has_announcements() {
                self.announcers[kind as usize].lock().committed(Instant::now());
            }
        }
        for reply in replies {
            match reply {
                Reply::Blocking(reply) => drop(reply.send(result.clone())),
                Reply::Async(reply) => drop(reply.send(result.clone())),
            }
        }
    }

    fn announce(&self, is_due: impl Fn(&mut Announcer) -> bool) {
        for kind in Kind::ALL.into_iter().filter(|&kind| is_due(&mut self.announcers[kind as usize].lock())) {
            self.wakeups.new_jobs(kind);
            // Polling covers for an announcement that fails.
            let _ = self.store.announce(kind);
        }
    }
}

fn kinds_of(jobs: &[ValidJob]) -> Vec<Kind> {
    Kind::ALL.into_iter().filter(|&kind| jobs.iter().any(|job| Kind::of(job.due) == kind)).collect()
}
