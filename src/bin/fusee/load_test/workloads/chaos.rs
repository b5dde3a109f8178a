//! Producers order transfers while instances are killed and frozen. Then the tables are audited.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::ensure;
use fusee::{Action, DatabaseKind, JobFilter, JobState};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::load_test::audit::ledger::{self, Account};
use crate::load_test::audit::rates;
use crate::load_test::audit::report::{ChaosReport, Report};
use crate::load_test::jobs::bank::{ACCOUNTS, Bank, BankState, Transfer};
use crate::load_test::jobs::{PORT_QUEUE, PORT_SESSIONS, TENANT_QUEUE, TENANT_SESSIONS};
use crate::load_test::options::Bench;
use crate::load_test::process::fleet::Fleet;

/// The locks are short, so that a freeze can outlast them and a killed instance's jobs are soon taken over.
pub const SETTINGS: [&str; 2] =
    ["asyncJobExecutor.asyncJobLockTimeInMillis=1500", "asyncJobExecutor.timerLockTimeInMillis=1500"];
const FREEZE_MILLIS: Range<u64> = 200..3500;
const FAULT_GAP_MILLIS: Range<u64> = 100..1500;
const PRODUCERS: usize = 2;
const TRANSFERS_PER_ORDER: u64 = 50;
/// One order in this many is rolled back.
const ROLLBACK_ODDS: u32 = 10;
const BACKLOG: u64 = 10_000;
const TICK: Duration = Duration::from_millis(50);
const STALL_LIMIT: Duration = Duration::from_secs(120);

/// The progress and the quota that the producers share.
#[derive(Default)]
struct Production {
    next_number: AtomicU64,
    /// The number of transfers that have committed or are being ordered.
    reserved: AtomicU64,
    allowed: AtomicU64,
    is_over: AtomicBool,
    known: Mutex<KnownOutcomes>,
}

/// The transfers whose outcome the producers know. An order that ended in an error is in neither list, and may have
/// committed.
#[derive(Default)]
struct KnownOutcomes {
    committed: Vec<u64>,
    rolled_back: Vec<u64>,
}

pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    let bank = &*bench.bank();
    let seed = bench.options.seed;
    let mut chaos = ChaosReport { seed, ..ChaosReport::default() };
    let mut fleet = Fleet::launch(bench, bench.sources.clone(), 0)?;
    let production = Production::default();
    let began = Instant::now();
    fleet.start();
    std::thread::scope(|scope| {
        (0..PRODUCERS).for_each(|_| drop(scope.spawn(|| produce(bank, &production, seed))));
        let result = inject_faults(bench, bank, &mut fleet, &production, &mut chaos);
        production.is_over.store(true, SeqCst);
        result
    })?;
    report.record_time(began.elapsed());
    chaos.breaches += rates::starts_over_rate(&fleet.finish(report).spans);

    let (state, known) = (retry_during_outage(bench, || bank.state())?, production.known.into_inner());
    let (account, wrong_balances) = audit(&state, &known, seed);
    report.record_account(state.effects.len() as u64, &account);
    report.chaos = Some(ChaosReport { rolled_back: known.rolled_back.len() as u64, wrong_balances, ..chaos });
    Ok(())
}

/// Kills and freezes instances while transfers remain to be ordered. Returns when every transfer has been applied.
fn inject_faults(
    bench: &Bench<'_>,
    bank: &dyn Bank,
    fleet: &mut Fleet<'_>,
    production: &Production,
    chaos: &mut ChaosReport,
) -> anyhow::Result<()> {
    let bar = bench.progress_bar("chaos");
    let mut random = fastrand::Rng::with_seed(chaos.seed);
    let mut thaw_at = vec![None; bench.options.instances.into()];
    let mut next_fault = Instant::now() + Duration::from_millis(random.u64(FAULT_GAP_MILLIS));
    // Only faults injected while the database was up count towards `--faults`.
    let mut faults = 0;
    let mut progressed_at = Instant::now();
    loop {
        std::thread::sleep(TICK);
        bench.check_interrupt()?;
        fleet.receive(Duration::ZERO);
        fleet.replace_ended()?;
        let (now, committed) = (Instant::now(), production.known.lock().committed.len() as u64);
        let is_fault_due = now >= next_fault && committed < bench.jobs;
        if is_fault_due {
            next_fault = now + Duration::from_millis(random.u64(FAULT_GAP_MILLIS));
            let (slot, freeze) =
                (random.usize(..thaw_at.len()), Duration::from_millis(random.u64(FREEZE_MILLIS)));
            if random.bool() && thaw_at[slot].is_none() {
                fleet.signal(slot, Signal::STOP);
                thaw_at[slot] = Some(now + freeze);
                chaos.freezes += 1;
            } else {
                fleet.signal(slot, Signal::KILL);
                thaw_at[slot] = None;
                chaos.kills += 1;
            }
        }
        for (slot, thaw_at) in thaw_at.iter_mut().enumerate() {
            thaw_at.take_if(|at| *at <= now).into_iter().for_each(|_| fleet.signal(slot, Signal::CONT));
        }
        ensure!(progressed_at.elapsed() < STALL_LIMIT, "no job has finished for {STALL_LIMIT:?}");
        // The database may be down: that is part of the test.
        let Ok(status) = bench.client.status() else { continue };
        faults += u64::from(is_fault_due);
        // A process frozen inside a write keeps SQLite's write lock. Only this thread can thaw it, so writing here
        // would deadlock.
        let may_write =
            bench.client.database_kind() != DatabaseKind::Sqlite || thaw_at.iter().all(Option::is_none);
        if may_write && let Ok(is_breached) = is_breached(bank, &bench.prefix) {
            chaos.samples += 1;
            chaos.breaches += u64::from(is_breached);
        }
        if may_write && status.jobs.dead > 0 {
            chaos.dead_letters += bench
                .client
                .jobs()
                .apply_all(&JobFilter { state: Some(JobState::Dead), ..Default::default() }, Action::Revive)
                .unwrap_or(0);
        }
        let left = status.jobs.total()
            - bench.options.future_timers
            - bench.options.blocked
            - bench.options.sleeping;

        let done = committed.saturating_sub(left);
        if done > bar.position() {
            bar.set_position(done);
            progressed_at = now;
        }
        if committed >= bench.jobs && left == 0 && thaw_at.iter().all(Option::is_none) {
            bar.finish_and_clear();
            return Ok(());
        }
        // The orders are spread out so that they last for the faults that were asked for.
        let share = (bench.jobs * (faults + 1) / u64::from(bench.options.faults + 1)).min(bench.jobs);
        production.allowed.store(share.min(done + BACKLOG), SeqCst);
    }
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

fn produce(bank: &dyn Bank, production: &Production, seed: u64) {
    while !production.is_over.load(SeqCst) {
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
        let transfers: Vec<_> = (first..first + size).map(|n| transfer(n, seed)).collect();
        let commit = fastrand::Rng::with_seed(seed ^ !first).u32(..ROLLBACK_ODDS) != 0;
        let result = bank.order(&transfers, commit);
        if result.is_err() || !commit {
            production.reserved.fetch_sub(size, SeqCst);
        }
        match result {
            Ok(()) if commit => production.known.lock().committed.extend(first..first + size),
            Ok(()) => production.known.lock().rolled_back.extend(first..first + size),
            Err(_) => std::thread::sleep(TICK),
        }
    }
}

/// Derives a transfer from its number and the seed, so that the audit relies on no data that the engine has handled.
fn transfer(n: u64, seed: u64) -> Transfer {
    let mut random = fastrand::Rng::with_seed(seed.rotate_left(32) ^ n);
    Transfer { n, from: random.u32(..ACCOUNTS), to: random.u32(..ACCOUNTS), amount: random.u32(1..1000) }
}

/// Checks that every committed transfer took effect once and that no other did. Also returns the number of wrong
/// balances.
fn audit(state: &BankState, known: &KnownOutcomes, seed: u64) -> (Account, u64) {
    let mut expected: BTreeSet<_> = state.ordered.iter().chain(&known.committed).copied().collect();
    for n in &known.rolled_back {
        expected.remove(n);
    }
    let mut balances = vec![0; ACCOUNTS as usize];
    for Transfer { from, to, amount, .. } in expected.iter().map(|&n| transfer(n, seed)) {
        balances[from as usize] -= i64::from(amount);
        balances[to as usize] += i64::from(amount);
    }
    let wrong =
        balances.iter().enumerate().filter(|&(id, balance)| state.balances.get(id) != Some(balance)).count();
    (ledger::account(expected, &state.effects), wrong as u64)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_audit_sees_each_kind_of_violation() {
        let known = KnownOutcomes { committed: vec![0, 1], rolled_back: vec![2] };
        let audit_of = |effects: &[u64]| {
            let mut balances = vec![0; ACCOUNTS as usize];
            for transfer in effects.iter().map(|&n| transfer(n, 7)) {
                balances[transfer.from as usize] -= i64::from(transfer.amount);
                balances[transfer.to as usize] += i64::from(transfer.amount);
            }
            // Order 3 committed although its producer saw an error.
            audit(&BankState { ordered: vec![0, 1, 3], effects: effects.to_vec(), balances }, &known, 7)
        };
        assert_eq!(audit_of(&[0, 1, 3]), (Account::default(), 0));
        assert_eq!(audit_of(&[0, 1]), (Account { lost: 1, ..Account::default() }, 2));
        assert_eq!(audit_of(&[0, 1, 1, 3]), (Account { duplicated: 1, ..Account::default() }, 2));
        assert_eq!(audit_of(&[0, 1, 2, 3]), (Account { unexpected: 1, ..Account::default() }, 2));
    }
}
