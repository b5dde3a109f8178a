//! What else may go on while a workload is timed: a transaction that stays open, and a dashboard.

use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError::Timeout;
use fusee::Client;

use super::pages::Pages;
use super::{Bench, bank};

/// As the dashboard's own script.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_PER_WORK: u32 = 50;

pub(super) fn beside<T>(bench: &Bench<'_>, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    // Nothing is ever sent on these: the end of a sender is the signal.
    let ((running, ended), (preparing, prepared)) =
        (crossbeam_channel::bounded::<()>(0), crossbeam_channel::bounded::<()>(0));
    let ended = &ended;
    std::thread::scope(|scope| {
        let transaction = scope.spawn(move || {
            if !bench.options.open_transaction {
                return Ok(());
            }
            let mut preparing = Some(preparing);
            let outsider = bank::open(Client::connect(&bench.sources.load()?)?, &bench.prefix);
            anyhow::Ok(outsider.hold_snapshot(&mut || {
                preparing.take();
                let _ = ended.recv();
            })?)
        });
        let dashboard = scope.spawn(move || {
            let (pages, mut pause) = (Pages::new(bench)?, Duration::ZERO);
            while bench.options.dashboard && ended.recv_timeout(pause) == Err(Timeout) {
                let began = Instant::now();
                pages.load("overview")?;
                pause = SHORTEST_PAUSE.max(began.elapsed() * PAUSE_PER_WORK);
            }
            Ok(())
        });
        let _ = prepared.recv();
        let result = work();
        drop(running);
        [transaction, dashboard]
            .into_iter()
            .try_for_each(|thread| thread.join().expect("it does not panic"))?;
        result
    })
}
