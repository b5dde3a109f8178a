//! Times the jobs of quiet tenants while the instances work on one tenant's backlog.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::timed::{self, STALL_LIMIT};
use crate::load_test::audit::ledger::{self, Account};
use crate::load_test::audit::report::Report;
use crate::load_test::options::{Bench, Options};
use crate::load_test::process::fleet::Fleet;
use crate::load_test::process::instance::{self, FIRST_QUIET_JOB};

const QUIET_JOBS: u64 = 300;

/// It ends with the last quiet job, because the backlog would take long with slow handlers.
pub fn run(bench: &Bench<'_>, report: &mut Report) -> anyhow::Result<()> {
    timed::enqueue_in_bulk(bench, &bench.progress_bar("loading"))?;
    let Options { remote, workload, ref shape, .. } = *bench.options;
    let (in_parent, in_instance) = if remote { (QUIET_JOBS, 0) } else { (0, QUIET_JOBS) };
    let mut fleet = Fleet::launch(bench, bench.sources.clone(), in_instance)?;
    fleet.start();
    let began = Instant::now();
    instance::produce(&bench.client, workload, shape, in_parent)?;
    while (fleet.runs.lateness_ms.len() as u64) < QUIET_JOBS {
        fleet.receive(Duration::from_millis(100));
        fleet.check_alive()?;
        ensure!(began.elapsed() < STALL_LIMIT, "the quiet tenants' jobs have not run within {STALL_LIMIT:?}");
    }
    report.backlog_left = Some((bench.jobs + QUIET_JOBS).saturating_sub(fleet.finished()));

    let runs = fleet.finish(report);
    // The rest of the backlog is still stored, so its jobs are only checked for running twice.
    let account = ledger::account(FIRST_QUIET_JOB..FIRST_QUIET_JOB + QUIET_JOBS, &runs.numbers);
    report.record_account(runs.numbers.len() as u64, &Account { unexpected: 0, ..account });
    report.record_lateness(runs.lateness_ms);
    Ok(())
}
