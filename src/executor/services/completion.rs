//! Saves outcomes and checkpoints in groups: each write takes whatever gathered while the last was under way.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::select;

use crate::error::{Error, Result};
use crate::executor::policy::PoolKind;
use crate::executor::services::{Next, Service};
use crate::executor::signal::Latch;
use crate::executor::state::{ExecutorState, Report};
use crate::executor::worker::inline_claim::InlineClaim;
use crate::model::{RunOutcome, WakeTopic, Write, WriteResult, Written};
use crate::time::{DbTime, LONGEST_DELAY};

/// The first and the longest pause before a row that another transaction holds is tried again. The resolver holds a row
/// for one commit to deliver mail, so a long first pause would stall every workflow that gets many signals.
const FIRST_BUSY_RETRY: Duration = Duration::from_micros(500);
const LONGEST_BUSY_RETRY: Duration = Duration::from_millis(100);
/// How often an outcome that the database has refused is tried again. Someone has to remove the cause first.
const REFUSED_RETRY: Duration = Duration::from_secs(1);
/// The most refused jobs that the health's message names.
const MOST_NAMED: usize = 10;

const LARGE_GROUP: usize = 64;
const GATHERING: Duration = Duration::from_millis(8);

/// The outcomes that one connection saves.
#[derive(Default)]
struct Batch {
    group: Vec<Report>,
    /// Those whose rows another transaction holds.
    busy: Vec<Report>,
    /// Those that the database has refused, with its message.
    refused: Vec<(Report, Box<str>)>,
}

pub(crate) struct Completion {
    state: Arc<ExecutorState>,
    own: Batch,
    /// The half of a large group that a second connection saves.
    half: Batch,
    /// The next try of the held rows comes `busy_pause` after this.
    busy_rested_at: Instant,
    busy_pause: Duration,
    retry_refused_at: Instant,
    has_refusals: bool,
}

/// Saves the waiting outcomes on the calling thread, for the test kit, which has no completion thread.
#[cfg(feature = "test-kit")]
pub(crate) fn flush(state: &Arc<ExecutorState>) -> Result<()> {
    save(state, &mut Batch { group: state.outbox.receiver.try_iter().collect(), ..Batch::default() })
}

impl Service for Completion {
    fn step(&mut self) -> Next {
        let (state, group) = (&self.state, &mut self.own.group);
        let inbox = &state.outbox.receiver;
        group.extend(inbox.try_iter().take(inbox.len()));
        if !group.is_empty() && can_wait(state, group) {
            std::thread::sleep(GATHERING);
            group.extend(inbox.try_iter().take(inbox.len()));
        }
        learn_run_times(state, group);
        let busy_before = self.own.busy.len();
        let saved = self.save_in_halves();
        if self.own.busy.len() > busy_before {
            self.busy_pause = FIRST_BUSY_RETRY;
        }
        let result = saved.and_then(|()| self.retry_apart());
        if self.state.stop_signal.is_out_of_time() {
            self.abandon_hopeless();
        }
        let retries = [
            (self.own.busy.len(), self.busy_rested_at + self.busy_pause),
            (self.own.refused.len(), self.retry_refused_at),
        ];
        let retry_at = retries.into_iter().filter(|&(reports, _)| reports > 0).map(|(_, at)| at).min();
        match result {
            Ok(()) => Next::Within(
                retry_at.map_or(LONGEST_DELAY, |at| at.saturating_duration_since(Instant::now())),
            ),
            Err(_) => Next::After(self.state.completion.pause()),
        }
    }

    fn wait(&mut self, stop: &Latch, limit: Duration) {
        select! {
            recv(self.state.outbox.receiver) -> report => self.own.group.extend(report),
            recv(stop.opened) -> _ => {}
            default(limit) => {}
        }
    }

    fn recover(&mut self) {
        self.merge_halves();
    }
}

impl Completion {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        let (now, (own, half)) = (Instant::now(), Default::default());
        Self {
            state,
            own,
            half,
            busy_rested_at: now,
            busy_pause: FIRST_BUSY_RETRY,
            retry_refused_at: now,
            has_refusals: false,
        }
    }

    /// Saves a large group on two connections if it passes on many keys or schedules many retries. On one, that work
    /// would be limited by a single server process.
    fn save_in_halves(&mut self) -> Result<()> {
        let Self { state, own, half, .. } = self;
        let is_costly = |report: &&Report| report.lease.is_keyed || !report.write.is_plain_finish();
        if state.store.is_embedded() || own.group.iter().filter(is_costly).count() < LARGE_GROUP {
            return save(state, own);
        }
        half.group = own.group.split_off(own.group.len() / 2);
        let result = std::thread::scope(|scope| {
            let second = std::thread::Builder::new().spawn_scoped(scope, || save(state, half));
            let first = save(state, own);
            second.map_err(Error::thread)?.join().unwrap_or_else(|panic| resume_unwind(panic)).and(first)
        });
        self.merge_halves();
        result
    }

    fn merge_halves(&mut self) {
        self.own.group.append(&mut self.half.group);
        self.own.busy.append(&mut self.half.busy);
        self.own.refused.append(&mut self.half.refused);
    }

    /// Tries the held and the refused rows again, each kind for a fifth of the time at most. Finding that one still
    /// cannot be written can be slow, and in the same group it would delay every other outcome.
    fn retry_apart(&mut self) -> Result<()> {
        let Self { state, own, .. } = self;
        let retry = |own: &mut Batch, interval: Duration| {
            let began = Instant::now();
            save(state, own).map(|()| Instant::now() + interval.max(began.elapsed() * 4))
        };
        if !own.busy.is_empty() && Instant::now() >= self.busy_rested_at + self.busy_pause {
            own.group.append(&mut own.busy);
            self.busy_rested_at = retry(own, Duration::ZERO)?;
            self.busy_pause = LONGEST_BUSY_RETRY.min(self.busy_pause * 2);
        }
        if !own.refused.is_empty() && Instant::now() >= self.retry_refused_at {
            own.group.extend(own.refused.drain(..).map(|(report, _)| report));
            self.retry_refused_at = retry(own, REFUSED_RETRY)?;
        }
        // Refusals have a health of their own, because the success of other outcomes must not hide them.
        match own.refused.as_slice() {
            [] if self.has_refusals => state.refusals.succeeded(),
            [] => {}
            all @ [(_, message), ..] => {
                let ids = all.iter().take(MOST_NAMED).map(|(report, _)| report.lease.token.id.to_string());
                let ids = Vec::from_iter(ids).join(", ");
                state.refusals.failed(&format_args!("the database refuses that of job {ids}: {message}"));
            }
        }
        self.has_refusals = !own.refused.is_empty();
        Ok(())
    }

    /// Once shutdown is out of time, gives up the refused outcomes and those whose locks may have expired. Their jobs
    /// run again. Trying for ever would keep the engine's threads alive.
    fn abandon_hopeless(&mut self) {
        let (now, Batch { group, busy, refused }) = (Instant::now(), &mut self.own);
        let has_lapsed = |report: &mut Report| !report.lease.is_valid(now);
        let lapsed = group.extract_if(.., has_lapsed).chain(busy.extract_if(.., has_lapsed));
        for report in lapsed.chain(refused.drain(..).map(|(report, _)| report)) {
            self.state.outbox.abandoned.lock().push(report.lease.token.id);
            close(&self.state, report, false);
        }
    }
}

/// Whether the group should wait for more outcomes. While small claims follow each other, a commit for every few
/// outcomes would take half of the database's commits from them. A job with a key or a port never waits, because
/// another job waits for it.
fn can_wait(state: &ExecutorState, group: &[Report]) -> bool {
    let holds_up_nothing = |report: &Report| {
        report.write.is_plain_finish() && !report.lease.is_keyed && !report.lease.lane.has_port
    };
    state.is_claiming.load(Relaxed) && group.len() < LARGE_GROUP && group.iter().all(holds_up_nothing)
}

fn learn_run_times(state: &ExecutorState, group: &mut [Report]) {
    let mut totals = [(0, Duration::ZERO); 2];
    for (pool, run_time) in group.iter_mut().filter_map(|report| report.run.take()) {
        let (jobs, total) = &mut totals[pool as usize];
        *jobs += 1;
        *total += run_time;
    }
    for (pool, (jobs, total)) in PoolKind::ALL.into_iter().zip(totals).filter(|(_, (jobs, _))| *jobs > 0) {
        state.capacity.observe(pool, jobs, total);
    }
}

/// Writes a group of outcomes, and sets apart those that cannot be written now.
///
/// On an error the group is kept whole. Repeating it is safe, because an outcome that did commit has changed the version,
/// and the store knows a checkpoint that it has written before.
fn save(state: &Arc<ExecutorState>, Batch { group, busy, refused }: &mut Batch) -> Result<()> {
    if group.is_empty() {
        return Ok(());
    }
    let writes = group.iter().map(|report| (report.lease.token, report.write.clone())).collect();
    let inline_claim = reserve_for_successors(state, group);
    let successor_request = inline_claim
        .as_ref()
        .map(|inline_claim| {
            inline_claim.successor_request(group.iter().map(|report| &report.lease.lane.queue))
        })
        .unwrap_or_default();
    let Written { write_results, wake_hints, taken } =
        state.completion.attempt(|| state.store.write(writes, successor_request))?;
    if let Some(inline_claim) = inline_claim {
        inline_claim.fill(taken);
    }
    let (mut rescheduled, mut released) = ([false; WakeTopic::ALL.len()], [false; WakeTopic::ALL.len()]);
    state.wakeups.follow_up(wake_hints);
    for (report, write_result) in group.drain(..).zip(write_results) {
        let topic = WakeTopic::from(state.sources[report.lease.source_id].kind);
        match (&write_result, &report.write) {
            (WriteResult::Refused(message), _) => {
                refused.push((report, message.clone()));
                continue;
            }
            (WriteResult::Busy, _) => {
                busy.push(report);
                continue;
            }
            (WriteResult::Lost, Write::End(..)) => state.note_lost(&report.lease),
            (WriteResult::Written, write @ Write::End(outcome, _)) => {
                state.counters.finished.fetch_add(write.is_success().into(), Relaxed);
                match topic {
                    _ if outcome.is_release() => released[topic as usize] = true,
                    _ if write.is_plain_finish() => {}
                    WakeTopic::Service => rescheduled[topic as usize] = true,
                    _ if matches!(outcome, RunOutcome::Finished(_) | RunOutcome::Parked(DbTime::NEVER)) => {}
                    _ => rescheduled[WakeTopic::Timer as usize] = true,
                }
            }
            (WriteResult::WrittenAndCancelled, _) => report.lease.flags.cancelled.store(true, SeqCst),
            _ => {}
        }
        close(state, report, write_result.is_written());
    }
    for topic in
        WakeTopic::ALL.into_iter().filter(|&topic| released[topic as usize] || rescheduled[topic as usize])
    {
        state.wakeups.new_jobs(topic);
        if released[topic as usize] {
            // Polling covers for an announcement that fails.
            let _ = state.store.announce(topic);
        }
    }
    Ok(())
}

/// Reserves room for the jobs that follow the group's finished ones under their exclusive keys. It uses the first one's
/// pool, since a key's next job most likely has the same kind of handler.
fn reserve_for_successors<'a>(state: &'a Arc<ExecutorState>, group: &[Report]) -> Option<InlineClaim<'a>> {
    let mut keyed = group.iter().filter(|report| report.lease.is_keyed && report.write.is_plain_finish());
    let pool = state.handlers[keyed.next()?.lease.handler].pool();
    InlineClaim::reserve(state, pool, 1 + keyed.count())
}

fn close(state: &ExecutorState, report: Report, is_written: bool) {
    match report.waiter {
        Some(waiter) => waiter(is_written),
        None => state.settle(&report.lease),
    }
}
