//! Saves what workers report, in groups: each commit takes whatever has come while the last was under way.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, select};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Shared, WorkerId};
use crate::error::{Error, Result};
use crate::executor::services::{Next, Service};
use crate::executor::signal::Latch;
use crate::executor::state::{ASYNC_SOURCE, Outcome, ServiceHealth};
use crate::executor::worker::outcome;
use crate::job::JobId;
use crate::model::{Flags, LockToken, RunOutcome, State, WakeTopic, Write, WriteResult};
use crate::store::StoredLock;
use crate::time::LONGEST_DELAY;

const LARGEST_GROUP: usize = 900;
/// How soon a reply is tried again whose job's row another transaction holds, and for how long.
const BUSY_RETRY: Duration = Duration::from_millis(5);
const BUSY_LIMIT: Duration = Duration::from_secs(30);

/// What a worker says of a job.
pub(crate) enum Verb {
    /// With its value as JSON, if it has one.
    Complete(Option<Arc<str>>),
    /// Without a number of `retries`, the job's retry policy decides, and gives a missing delay. With one, that is zero.
    Fail {
        error: String,
        retries: Option<u32>,
        delay: Option<Duration>,
    },
    Extend(Duration),
    Unlock,
    /// The job was locked for the worker at this version, and has not reached it.
    Undelivered(i64, RunOutcome),
}

/// Why a worker's call has changed nothing.
pub(crate) enum Refusal {
    /// There is no such job, or it has ended or been cancelled.
    Gone,
    NotOwner,
    /// An unlock has found no lock, which is no error.
    NotLocked,
    /// An unlock names no worker, and may come from an earlier owner.
    UnknownOwner,
    ShuttingDown,
    Failed(Error),
}

/// The count that a worker has given with a failure, which the next must be told. It is kept as the job's progress.
#[derive(Serialize, Deserialize)]
pub(super) struct RetriesLeft {
    pub retries: u32,
    pub after_attempt: u32,
}

pub(super) struct Reply {
    id: JobId,
    worker: Option<WorkerId>,
    verb: Verb,
    answer: Option<oneshot::Sender<Result<(), Refusal>>>,
    arrived_at: Instant,
}

impl Reply {
    pub fn new(
        id: JobId,
        worker: Option<WorkerId>,
        verb: Verb,
        answer: Option<oneshot::Sender<Result<(), Refusal>>>,
    ) -> Self {
        Self { id, worker, verb, answer, arrived_at: Instant::now() }
    }

    fn answer(self, answer: Result<(), Refusal>) {
        self.answer.map(|sender| sender.send(answer));
    }
}

pub(super) struct Replies {
    shared: Arc<Shared>,
    inbox: Receiver<Reply>,
    /// Those for the next group.
    pending: Vec<Reply>,
    health: ServiceHealth,
}

/// A reply that its job's lock allows, with its write.
struct Decided {
    reply: Reply,
    lock: StoredLock,
    handler: usize,
    write: Write,
}

impl Service for Replies {
    fn step(&mut self) -> Next {
        self.pending.extend(self.inbox.try_iter().take(LARGEST_GROUP));
        // Two replies for one job would both be decided on the same row, so the second waits for the next group.
        let mut ids = HashSet::new();
        let mut group: Vec<_> = self.pending.extract_if(.., |reply| ids.insert(reply.id)).collect();
        if !group.is_empty() {
            match self.save(&mut group) {
                Ok(()) => self.health.succeeded(),
                Err(error) => {
                    self.health.failed(&error);
                    // A worker can repeat its reply, but nobody else would give an undelivered job back.
                    self.pending.extend(group.extract_if(.., |reply| reply.answer.is_none()));
                    group.into_iter().for_each(|reply| reply.answer(Err(Refusal::Failed(error.clone()))));
                    if !self.pending.is_empty() {
                        return Next::Within(self.health.pause());
                    }
                }
            }
        }
        Next::Within(if self.pending.is_empty() { LONGEST_DELAY } else { BUSY_RETRY })
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        select! {
            recv(self.inbox) -> reply => self.pending.extend(reply),
            recv(stop.opened) -> _ => {}
            default(limit) => {}
        }
    }

    fn finish(&mut self) {
        self.step();
    }
}

impl Replies {
    pub fn new(shared: Arc<Shared>, inbox: Receiver<Reply>) -> Self {
        let health = ServiceHealth::new("saving workers' replies", &shared.state.config);
        Self { shared, inbox, pending: Vec::new(), health }
    }

    /// On an error, the group holds the replies that have not been answered.
    fn save(&mut self, group: &mut Vec<Reply>) -> Result<()> {
        let state = self.shared.state.clone();
        let (mut locks, mut decided) =
            (state.store.locks(group.iter().map(|it| it.id).collect())?, Vec::new());
        for reply in group.drain(..) {
            match self.check(&reply, locks.remove(&reply.id)) {
                Ok((lock, handler)) => decided.push(Decided {
                    write: self.write_for(&reply, &lock, handler),
                    reply,
                    lock,
                    handler,
                }),
                Err(refusal) => reply.answer(Err(refusal)),
            }
        }
        let write_all =
            |writes: Vec<_>| (!writes.is_empty()).then(|| state.store.write_for_workers(writes)).transpose();
        let written = write_all(decided.iter().filter_map(note_of_retries).collect())
            .and_then(|_| write_all(decided.iter().map(|it| (it.lock.token, it.write.clone())).collect()));
        let written = written.inspect_err(|_| group.extend(decided.drain(..).map(|it| it.reply)))?;
        let Some(written) = written else { return Ok(()) };
        state.wakeups.follow_up(written.wake_hints);
        let mut topics = HashSet::new();
        for (decided, result) in decided.into_iter().zip(written.write_results) {
            match result {
                WriteResult::Refused(message) => {
                    decided.reply.answer(Err(Refusal::Failed(Error::Conflict(message.into()))))
                }
                WriteResult::Busy
                    if decided.reply.answer.is_some() && decided.reply.arrived_at.elapsed() > BUSY_LIMIT =>
                {
                    decided.reply.answer(Err(Refusal::Failed(Error::Busy(BUSY_LIMIT))));
                }
                // The next look at a lock that has just been lost says how.
                WriteResult::Busy | WriteResult::Lost => self.pending.push(decided.reply),
                WriteResult::Written | WriteResult::WrittenAndCancelled => {
                    topics.extend(self.conclude(decided, result == WriteResult::WrittenAndCancelled))
                }
            }
        }
        for topic in topics {
            state.wakeups.new_jobs(topic);
            // Polling covers for an announcement that fails.
            _ = state.store.announce(topic);
        }
        Ok(())
    }

    /// Returns the job's lock with the index of its handler, if the reply may use it.
    fn check(&self, reply: &Reply, lock: Option<StoredLock>) -> Result<(StoredLock, usize), Refusal> {
        let state = &self.shared.state;
        let lock =
            lock.filter(|it| !matches!(it.state, State::Finished | State::Cancelled)).ok_or(Refusal::Gone)?;
        let handler =
            state.handler_of(&lock.lane).filter(|&it| state.handlers[it].is_external).ok_or(Refusal::Gone)?;
        // An instance that runs a timer's firing has a lock on a row of this type too.
        let owner = lock.owner.filter(|_| lock.lane.queue.scheduler().is_none());
        match (&reply.verb, reply.worker, owner) {
            (Verb::Extend(_), ..) if lock.flags.contains(Flags::CANCELLED) => Err(Refusal::Gone),
            (Verb::Undelivered(version, _), ..) if *version != lock.token.version => Err(Refusal::NotOwner),
            (_, Some(worker), Some(owner)) if worker.0 == owner => Ok((lock, handler)),
            (_, None, Some(_)) if lock.crashes == 0 && lock.attempts == 0 => Ok((lock, handler)),
            (_, None, Some(_)) => Err(Refusal::UnknownOwner),
            (Verb::Unlock, _, None) => Err(Refusal::NotLocked),
            _ => Err(Refusal::NotOwner),
        }
    }

    fn write_for(&self, reply: &Reply, lock: &StoredLock, handler: usize) -> Write {
        let (state, attempt) = (&self.shared.state, lock.attempts.saturating_add(1));
        let handler = &state.handlers[handler];
        let outcome = match &reply.verb {
            &Verb::Extend(lock_time) => return Write::Renew(lock_time),
            Verb::Complete(value) => {
                RunOutcome::Finished(value.clone().filter(|_| lock.flags.may_be_awaited()))
            }
            Verb::Fail { error, retries, delay } => {
                let by_policy = outcome::delay_after(
                    attempt,
                    lock.retry.as_deref(),
                    handler,
                    &state.sources[ASYNC_SOURCE],
                );
                let retry_in = match retries {
                    Some(0) => None,
                    Some(_) => (!handler.at_most_once).then(|| delay.unwrap_or_default()),
                    None => by_policy.map(|by_policy| delay.unwrap_or(by_policy)),
                };
                outcome::failed(lock.attempts, retry_in, error)
            }
            // A worker that answers has not crashed. But a job that runs at most once must keep the record of its start.
            Verb::Unlock => {
                RunOutcome::Released { crashes: if handler.at_most_once { lock.crashes } else { 0 } }
            }
            Verb::Undelivered(_, outcome) => outcome.clone(),
        };
        Write::End(outcome, None)
    }

    /// Answers a reply that has been committed, and returns whom to tell that its job may be free again.
    fn conclude(
        &self,
        Decided { reply, lock, handler, write }: Decided,
        is_cancelled: bool,
    ) -> Option<WakeTopic> {
        let state = &self.shared.state;
        if let Some(outcome) = write.outcome() {
            self.shared.suspects.lock().retain(|_, (suspect, _)| *suspect != reply.id);
            if !is_cancelled {
                outcome::log_failure(reply.id, &lock.lane.job_type, outcome);
                state.tally(&lock.lane, Some(outcome));
                state.observers.count(handler, &Outcome::of(Some(outcome)));
                state.counters.finished.fetch_add(write.is_success().into(), Relaxed);
            }
            state.free_slot(&lock.lane);
        }
        reply.answer(if is_cancelled { Err(Refusal::Gone) } else { Ok(()) });
        match write.outcome()? {
            outcome if outcome.is_release() => Some(WakeTopic::Async),
            outcome => outcome.delay().map(|_| WakeTopic::Timer),
        }
    }
}

fn note_of_retries(Decided { reply, lock, write, .. }: &Decided) -> Option<(LockToken, Write)> {
    let (&Verb::Fail { retries: Some(retries), .. }, Some(RunOutcome::Retry(failure, _))) =
        (&reply.verb, write.outcome())
    else {
        return None;
    };
    let note =
        serde_json::to_string(&RetriesLeft { retries, after_attempt: failure.attempt }).expect("numbers");
    Some((lock.token, Write::Progress(note.into())))
}
