//! Producers order transfers while instances are killed and frozen. Then the tables are audited.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::ensure;
use fusee::{Action, Client, JobFilter, JobId, JobState, NewTimer, Schedule};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::timed::STALL_LIMIT;
use crate::load_test::audit::invariants::{self, Dialect};
use crate::load_test::audit::rates;
use crate::load_test::audit::report::{ChaosReport, Report};
use crate::load_test::audit::transfers::{KnownOutcomes, audit};
use crate::load_test::jobs::bank::{self, Bank};
use crate::load_test::jobs::transfers::{
    PORT_QUEUE, PORT_SESSIONS, RECEIPT_QUEUE, REJECTED, TENANT_QUEUE, TENANT_SESSIONS, Tick, Transfer,
};
use crate::load_test::options::Bench;
use crate::load_test::process::fleet::Fleet;

/// The locks are short, so that a freeze can outlast them and a killed instance's jobs are soon taken over.
pub const SETTINGS: [&str; 2] =
    ["asyncJobExecutor.asyncJobLockTimeInMillis=1500", "asyncJobExecutor.timerLockTimeInMillis=1500"];
const FREEZE_MILLIS: Range<u64> = 200..3500;
const FAULT_GAP_MILLIS: Range<u64> = 100..1500;
const PRODUCERS: usize = 3;
const TRANSFERS_PER_ORDER: u64 = 50;
/// One order in this many is rolled back.
const ROLLBACK_ODDS: u32 = 10;
/// In jobs, of which a receipt counts as a twentieth.
const BACKLOG: u64 = 2000;
const TICK: Duration = Duration::from_millis(50);
const SAMPLE_GAP: Duration = Duration::from_millis(200);
const AUDIT_GAP: Duration = Duration::from_secs(5);
const FIRING_GAP: Duration = Duration::from_millis(100);

/// The progress and the quota that the producers share.
#[derive(Default)]
struct Production {
    next_number: AtomicU64,
    /// The number of transfers that have committed or are being ordered.
    reserved: AtomicU64,
    allowed: AtomicU64,
    faults: AtomicU64,
    is_over: AtomicBool,
    known: Mutex<KnownOutcomes>,
}

impl Production {
    fn committed(&self) -> u64 {
        self.known.lock().committed.len() as u64
    }
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let (bank, seed) = (&*bench.bank(), bench.options.seed);
    let connect = |number| Ok(Client::connect(&bench.options.on_node(&bench.sources, number).load()?)?);
    let clients = (0..PRODUCERS).map(connect).collect::<anyhow::Result<Vec<_>>>()?;
    let timer = bench.client.timers().create(NewTimer::new(Tick, Schedule::every(FIRING_GAP)))?;
    let mut fleet = Fleet::launch(bench, bench.sources.clone(), 0)?;
    let (production, began) = (&Production::default(), Instant::now());
    fleet.start();
    let mut chaos = std::thread::scope(|scope| {
        clients.iter().for_each(|client| _ = scope.spawn(move || produce(bench, client, production)));
        let watcher = scope.spawn(|| {
            let watched = watch(bench, bank, production);
            production.is_over.store(true, SeqCst);
            watched
        });
        let injected = inject_faults(bench, &mut fleet, production);
        production.is_over.store(true, SeqCst);
        // After an interrupt, a producer may be waiting for a lock that a frozen instance holds.
        (0..bench.options.instances.into()).for_each(|slot| fleet.signal(slot, Signal::CONT));
        let watched = watcher.join().expect("the watcher does not panic")?;
        injected.map(|(kills, freezes)| ChaosReport { seed, kills, freezes, ..watched })
    })?;
    report.record_time(began.elapsed());
    retry_during_outage(bench, || bench.client.timers().cancel(timer))?;
    chaos.breaches += rates::starts_over_rate(&fleet.finish(report).spans);
    chaos.violations.extend(retry_during_outage(bench, || violations(bench, bank))?);

    let (state, known) = (retry_during_outage(bench, || bank.state())?, production.known.lock());
    let findings = audit(&state, &known, seed, bench.options.receipts);
    report.record_account(state.effects.len() as u64, &findings.account);
    report.chaos = Some(ChaosReport {
        rolled_back: known.rolled_back.len() as u64,
        cancelled: known.cancellations.values().filter(|&&in_time| in_time == Some(true)).count() as u64,
        wrong_balances: findings.wrong_balances,
        jobs_and_steps: findings.jobs_and_steps,
        compensated: findings.compensated,
        firings: findings.firings,
        receipts: findings.receipts,
        ..chaos
    });
    Ok(())
}

/// Kills and freezes instances while transfers remain to be ordered, and returns the count of each once the test is over.
///
/// It makes no call to the database. A frozen instance may hold a lock there, and only this thread can thaw it.
fn inject_faults(
    bench: &Bench<'_>,
    fleet: &mut Fleet<'_>,
    production: &Production,
) -> anyhow::Result<(u32, u32)> {
    let mut random = fastrand::Rng::with_seed(bench.options.seed);
    let mut thaw_at = vec![None; bench.options.instances.into()];
    let mut next_fault = Instant::now() + Duration::from_millis(random.u64(FAULT_GAP_MILLIS));
    let (mut kills, mut freezes) = (0, 0);
    while !production.is_over.load(SeqCst) || thaw_at.iter().any(Option::is_some) {
        std::thread::sleep(TICK);
        bench.check_interrupt()?;
        fleet.receive(Duration::ZERO);
        fleet.replace_ended()?;
        let now = Instant::now();
        // The faults and the orders keep pace with each other, so that both last for the whole test.
        let earned = (production.committed() * u64::from(bench.options.faults + 1)).div_ceil(bench.jobs);
        if now >= next_fault && u64::from(kills + freezes) < earned.min(bench.options.faults.into()) {
            next_fault = now + Duration::from_millis(random.u64(FAULT_GAP_MILLIS));
            let (slot, freeze) =
                (random.usize(..thaw_at.len()), Duration::from_millis(random.u64(FREEZE_MILLIS)));
            if random.bool() && thaw_at[slot].is_none() {
                fleet.signal(slot, Signal::STOP);
                (thaw_at[slot], freezes) = (Some(now + freeze), freezes + 1);
            } else {
                fleet.signal(slot, Signal::KILL);
                (thaw_at[slot], kills) = (None, kills + 1);
            }
            production.faults.fetch_add(1, SeqCst);
        }
        for (slot, thaw_at) in thaw_at.iter_mut().enumerate() {
            thaw_at.take_if(|at| *at <= now).into_iter().for_each(|_| fleet.signal(slot, Signal::CONT));
        }
    }
    Ok((kills, freezes))
}

/// Paces the producers, samples the tables and disposes of dead letters, until every transfer has ended.
fn watch(bench: &Bench<'_>, bank: &dyn Bank, production: &Production) -> anyhow::Result<ChaosReport> {
    let (bar, options, mut chaos) = (bench.progress_bar("chaos"), bench.options, ChaosReport::default());
    let (mut progressed_at, mut audited_at, mut least_left) = (Instant::now(), Instant::now(), u64::MAX);
    while !production.is_over.load(SeqCst) {
        std::thread::sleep(SAMPLE_GAP);
        ensure!(progressed_at.elapsed() < STALL_LIMIT, "no job has finished for {STALL_LIMIT:?}");
        let committed = production.committed();
        // The database may be down: that is part of the test.
        let Ok(status) = bench.client.status() else { continue };
        if let Ok(is_breached) = is_breached(bank, &bench.prefix) {
            (chaos.samples, chaos.breaches) = (chaos.samples + 1, chaos.breaches + u64::from(is_breached));
        }
        if audited_at.elapsed() > AUDIT_GAP
            && let Ok(violations) = violations(bench, bank)
        {
            chaos.violations.extend(violations);
            (chaos.audits, audited_at) = (chaos.audits + 1, Instant::now());
        }
        if status.jobs.dead > 0 {
            let _ = act_on_dead_letters(&bench.client, REJECTED, Action::Delete);
            chaos.dead_letters += act_on_dead_letters(&bench.client, "crashed", Action::Revive).unwrap_or(0);
        }
        // The timer stays too.
        let left = status
            .jobs
            .total()
            .saturating_sub(1 + options.future_timers + options.blocked + options.sleeping);
        if committed >= bench.jobs && left == 0 {
            break;
        }
        if committed > bar.position() || left < least_left {
            (progressed_at, least_left) = (Instant::now(), left);
            bar.set_position(committed);
        }
        let receipts = status.queues.iter().find(|(queue, _)| queue.as_str() == RECEIPT_QUEUE);
        let backlog = left.saturating_sub(receipts.map_or(0, |(_, jobs)| jobs.total()) * 19 / 20);
        let share = bench.jobs * (production.faults.load(SeqCst) + 1) / u64::from(options.faults + 1);
        production
            .allowed
            .store(share.min(bench.jobs).min(committed + BACKLOG.saturating_sub(backlog)), SeqCst);
    }
    bar.finish_and_clear();
    Ok(chaos)
}

fn act_on_dead_letters(client: &Client, error: &str, action: Action) -> fusee::Result<u64> {
    let filter =
        JobFilter { state: Some(JobState::Dead), error_text: Some(error.to_owned()), ..Default::default() };
    client.jobs().apply_all(&filter, action)
}

fn violations(bench: &Bench<'_>, bank: &dyn Bank) -> fusee::Result<Vec<String>> {
    let dialect = Dialect::of(&bench.client.database_kind().to_string().to_lowercase());
    invariants::violations(dialect, &bench.prefix, true, |sql| bank.texts(sql))
}

/// Whether a key is held twice or a port or a tenant is over its limit. This reads the jobs' own rows, so that a bug in the
/// records that enforce the limits cannot hide a breach.
fn is_breached(bank: &dyn Bank, prefix: &str) -> fusee::Result<bool> {
    let has_group = |condition: &str, column: &str, most: u32| {
        let groups = format!(
            "SELECT COUNT(*) AS n FROM {prefix}jobs WHERE state IN (0, 1, 10) AND {condition}
             GROUP BY {column} HAVING COUNT(*) > {most}"
        );
        bank.numbers(&groups).map(|groups| !groups.is_empty())
    };
    // A port ends an expired lock before it gives its slot to another job, so those count as in flight too.
    let in_queue = |queue| format!("locked_until > 0 AND queue = '{queue}'");
    Ok(has_group("locked_until > 0 AND exclusive_key IS NOT NULL", "exclusive_key", 1)?
        || has_group(&in_queue(PORT_QUEUE), "queue", PORT_SESSIONS)?
        || has_group(&in_queue(TENANT_QUEUE), "tenant", TENANT_SESSIONS)?)
}

fn produce(bench: &Bench<'_>, client: &Client, production: &Production) {
    let (bank, seed) = (bank::open(client.clone(), &bench.prefix), bench.options.seed);
    let mut to_cancel = Vec::<(Instant, u64, JobId)>::new();
    while !production.is_over.load(SeqCst) {
        for (_, n, id) in to_cancel.extract_if(.., |&mut (at, ..)| at <= Instant::now()) {
            let in_time = client.jobs().cancel(id).ok();
            production.known.lock().cancellations.insert(n, in_time);
        }
        let allowed = production.allowed.load(SeqCst);
        let size = |reserved: u64| allowed.saturating_sub(reserved).min(TRANSFERS_PER_ORDER);
        let before =
            production.reserved.try_update(SeqCst, SeqCst, |reserved| Some(reserved + size(reserved)));
        let size = before.map_or(0, size);
        if size == 0 {
            std::thread::sleep(TICK);
            continue;
        }
        let first = production.next_number.fetch_add(size, SeqCst);
        let transfers: Vec<_> = (first..first + size).map(|n| Transfer::new(n, seed)).collect();
        let commit = fastrand::Rng::with_seed(seed ^ !first).u32(..ROLLBACK_ODDS) != 0;
        let result = bank.order(&transfers, bench.options.receipts, commit);
        if result.is_err() || !commit {
            production.reserved.fetch_sub(size, SeqCst);
        }
        match result {
            Ok(ids) if commit => {
                let doomed = transfers.iter().zip(ids).filter(|(transfer, _)| transfer.is_cancelled());
                // The delays differ, so that a cancellation can meet a transfer at any stage.
                let delay = |transfer: &Transfer| Duration::from_millis(transfer.amount.pow(2) / 300);
                to_cancel
                    .extend(doomed.map(|(transfer, id)| (Instant::now() + delay(transfer), transfer.n, id)));
                production.known.lock().committed.extend(first..first + size);
            }
            Ok(_) => production.known.lock().rolled_back.extend(first..first + size),
            Err(_) => std::thread::sleep(TICK),
        }
    }
}

/// Repeats `call` until it succeeds, for up to `STALL_LIMIT`, because the database may be down during the test.
pub fn retry_during_outage<T>(bench: &Bench<'_>, call: impl Fn() -> fusee::Result<T>) -> anyhow::Result<T> {
    let began = Instant::now();
    loop {
        match call() {
            Err(_) if began.elapsed() < STALL_LIMIT && !bench.interrupt.is_requested() => {
                std::thread::sleep(TICK)
            }
            result => return Ok(result?),
        }
    }
}
