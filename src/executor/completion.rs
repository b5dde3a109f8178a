//! Saves outcomes in groups: each write takes whatever gathered while the last was under way.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, select};
use parking_lot::Mutex;

use super::core::Core;
use super::handler::Crew;
use super::lease::Lease;
use super::opening::Opening;
use crate::error::{Error, Result};
use crate::job::JobId;
use crate::model::{WakeTopic, Write, WriteResult, Written};

/// How often a row that another transaction holds is tried again.
const BUSY_RETRY: Duration = Duration::from_millis(100);

const LARGE_GROUP: usize = 64;
const GATHERING: Duration = Duration::from_millis(8);

/// The outcomes that are on their way to the database.
pub(super) struct Outbox {
    sender: Sender<Report>,
    receiver: Receiver<Report>,
    /// The jobs whose outcomes were given up at shutdown. Their leases are settled, so only this list can tell the
    /// shutdown's report that they will run again.
    abandoned: Mutex<Vec<JobId>>,
}

struct Report {
    lease: Arc<Lease>,
    write: Write,
    /// Set if the write records a start. It tells the waiting worker whether its handler may run.
    waiter: Option<Sender<bool>>,
    run: Option<(Crew, Duration)>,
}

impl Default for Outbox {
    fn default() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Self { sender, receiver, abandoned: Mutex::default() }
    }
}

impl Outbox {
    pub fn post(&self, lease: &Arc<Lease>, write: Write, run: Option<(Crew, Duration)>) {
        let _ = self.sender.send(Report { lease: lease.clone(), write, waiter: None, run });
    }

    pub fn abandoned(&self) -> Vec<JobId> {
        self.abandoned.lock().clone()
    }
}

/// Records that a job starts, and waits for the commit. It returns false if the start will never be recorded.
pub(super) fn record_start(core: &Arc<Core>, lease: &Arc<Lease>, crashes: u32) -> bool {
    let (waiter, answer) = crossbeam_channel::bounded(1);
    let _ = core.outbox.sender.send(Report {
        lease: lease.clone(),
        write: Write::Start { crashes },
        waiter: Some(waiter),
        run: None,
    });
    if core.config.clock.is_stopped() {
        let _ = flush(core);
    }
    answer.recv().unwrap_or(false)
}

/// Saves the waiting outcomes on the calling thread, for the test kit, which has no completion thread.
pub(super) fn flush(core: &Arc<Core>) -> Result<()> {
    save(core, &mut core.outbox.receiver.try_iter().collect(), &mut Vec::new())
}

/// The completion thread's loop. It ends when the last lease is settled.
pub(super) fn run(core: &Arc<Core>) {
    let (inbox, drained) = (&core.outbox.receiver, &core.leases.drained);
    let (mut group, mut busy) = (Vec::new(), Vec::new());
    let mut retry_busy_at = Instant::now();
    while !drained.is_open() {
        if group.is_empty() {
            let retry = if busy.is_empty() {
                crossbeam_channel::never()
            } else {
                crossbeam_channel::at(retry_busy_at)
            };
            select! {
                recv(inbox) -> report => group.extend(report),
                recv(retry) -> _ => {}
                recv(drained.opened) -> _ => {}
            }
        }
        group.extend(inbox.try_iter().take(inbox.len()));
        if can_wait(core, &group) {
            std::thread::sleep(GATHERING);
            group.extend(inbox.try_iter().take(inbox.len()));
        }
        learn_run_times(core, &mut group);
        let mut result = save_in_halves(core, &mut group, &mut busy);
        // Rows that another transaction holds are retried apart, for a fifth of the time at most. Finding that one is
        // still held can be slow, and would otherwise delay every other outcome.
        if result.is_ok() && !busy.is_empty() && Instant::now() >= retry_busy_at {
            let began = Instant::now();
            std::mem::swap(&mut group, &mut busy);
            result = save(core, &mut group, &mut busy);
            retry_busy_at = Instant::now() + BUSY_RETRY.max(began.elapsed() * 4);
        }
        if result.is_err() {
            drained.wait(core.completion.pause());
        }
        if core.alarm.is_out_of_time() {
            // After shutdown, an outcome is tried for as long as its lock could still be this instance's.
            for reports in [&mut group, &mut busy] {
                let lapsed = reports.extract_if(.., |report| !report.lease.is_valid(Instant::now()));
                for report in lapsed {
                    core.outbox.abandoned.lock().push(report.lease.token.id);
                    close(core, report, false);
                }
            }
        }
    }
}

/// Whether the group should wait for more outcomes. While small claims follow each other, a commit for every few
/// outcomes would take half of the database's commits from them.
fn can_wait(core: &Core, group: &[Report]) -> bool {
    let holds_up_nothing = |report: &Report| {
        report.write.is_plain_finish() && !report.lease.is_keyed && !report.lease.lane.has_port
    };
    core.is_claiming.load(Relaxed) && group.len() < LARGE_GROUP && group.iter().all(holds_up_nothing)
}

fn learn_run_times(core: &Core, group: &mut [Report]) {
    let mut totals = [(0, Duration::ZERO); 2];
    for (crew, run_time) in group.iter_mut().filter_map(|report| report.run.take()) {
        let (jobs, total) = &mut totals[crew as usize];
        *jobs += 1;
        *total += run_time;
    }
    for (crew, (jobs, total)) in Crew::ALL.into_iter().zip(totals).filter(|(_, (jobs, _))| *jobs > 0) {
        core.capacity.observe(crew, jobs, total);
    }
}

/// Saves a large group on two connections if it passes on many keys or schedules many retries. On one, that work would
/// be limited by a single server process.
fn save_in_halves(core: &Arc<Core>, group: &mut Vec<Report>, busy: &mut Vec<Report>) -> Result<()> {
    if core.store.is_embedded()
        || group.iter().filter(|report| report.lease.is_keyed || !report.write.is_plain_finish()).count()
            < LARGE_GROUP
    {
        return save(core, group, busy);
    }
    let (mut half, mut half_busy) = (group.split_off(group.len() / 2), Vec::new());
    let result = std::thread::scope(|scope| {
        let helper =
            std::thread::Builder::new().spawn_scoped(scope, || save(core, &mut half, &mut half_busy));
        let own = save(core, group, busy);
        helper
            .map_err(Error::thread)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .and(own)
    });
    group.append(&mut half);
    busy.append(&mut half_busy);
    result
}

/// Writes a group of outcomes, and moves those whose rows are held to `busy`.
///
/// On an error the group is kept whole. Repeating it is safe, because a write that did commit has changed the version.
fn save(core: &Arc<Core>, group: &mut Vec<Report>, busy: &mut Vec<Report>) -> Result<()> {
    if group.is_empty() {
        return Ok(());
    }
    let writes = group.iter().map(|report| (report.lease.token, report.write.clone())).collect();
    let opening = opening_for_successors(core, group);
    let offer = opening
        .as_ref()
        .map(|opening| opening.offer(group.iter().map(|report| &report.lease.lane.queue)))
        .unwrap_or_default();
    let Written { write_results, wake_hints, taken } =
        core.completion.attempt(|| core.store.write(writes, offer))?;
    if let Some(opening) = opening {
        opening.fill(taken);
    }
    let (mut rescheduled, mut released) = ([false; WakeTopic::ALL.len()], [false; WakeTopic::ALL.len()]);
    core.wakeups.follow_up(wake_hints);
    for (report, write_result) in group.drain(..).zip(write_results) {
        let topic = WakeTopic::from(core.feeds[report.lease.seat].kind);
        match (&write_result, &report.write) {
            (WriteResult::Busy | WriteResult::Refused(_), _) => {
                busy.push(report);
                continue;
            }
            (WriteResult::Lost, Write::End(..)) => core.note_lost(&report.lease),
            (WriteResult::Written, write @ Write::End(outcome, _)) => {
                core.counters.finished.fetch_add(write.is_success().into(), Relaxed);
                match topic {
                    _ if outcome.is_release() => released[topic as usize] = true,
                    _ if write.is_plain_finish() => {}
                    WakeTopic::Service => rescheduled[topic as usize] = true,
                    _ => rescheduled[WakeTopic::Timer as usize] = true,
                }
            }
            _ => {}
        }
        close(core, report, write_result == WriteResult::Written);
    }
    for topic in
        WakeTopic::ALL.into_iter().filter(|&topic| released[topic as usize] || rescheduled[topic as usize])
    {
        core.wakeups.new_jobs(topic);
        if released[topic as usize] {
            // Polling covers for an announcement that fails.
            let _ = core.store.announce(topic);
        }
    }
    Ok(())
}

/// Reserves room for the jobs that follow the group's finished ones under their exclusive keys. It uses the first one's
/// pool, since a key's next job most likely has the same kind of handler.
fn opening_for_successors<'a>(core: &'a Arc<Core>, group: &[Report]) -> Option<Opening<'a>> {
    let mut keyed = group.iter().filter(|report| report.lease.is_keyed && report.write.is_plain_finish());
    let crew = core.handlers[keyed.next()?.lease.handler].crew();
    Opening::reserve(core, crew, 1 + keyed.count())
}

fn close(core: &Core, report: Report, is_written: bool) {
    match report.waiter {
        Some(waiter) => drop(waiter.send(is_written)),
        None => core.settle(&report.lease),
    }
}
