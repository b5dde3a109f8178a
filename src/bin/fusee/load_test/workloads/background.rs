//! The background activity of `--open-transaction` and `--dashboard`, which runs while a workload is timed.

use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError::Timeout;
use fusee::Client;

use super::pages::Pages;
use crate::load_test::jobs::bank;
use crate::load_test::options::Bench;

/// These two match the refresh timing of the dashboard's `live.js`, so that the load is that of a real browser.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_PER_WORK: u32 = 50;

pub fn during<T>(bench: &Bench<'_>, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    // No message is sent on these channels. Dropping the sender is the signal.
    let ((running, ended), (preparing, prepared)) =
        (crossbeam_channel::bounded::<()>(0), crossbeam_channel::bounded::<()>(0));
    let ended = &ended;
    std::thread::scope(|scope| {
        let transaction = scope.spawn(move || {
            if !bench.options.open_transaction {
                return Ok(());
            }
            let mut preparing = Some(preparing);
            let other_client = bank::open(Client::connect(&bench.sources.load()?)?, &bench.prefix);
            anyhow::Ok(other_client.hold_snapshot(&mut || {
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
