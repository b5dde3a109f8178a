//! Debouncing, against a direct calculation of when each run is due.

use std::sync::Arc;
use std::time::Duration;

use fusee::{Handler, NewJob, TestEngine};
use parking_lot::Mutex;

use crate::Order;

const QUIET: u32 = 10;
const SECOND: Duration = Duration::from_secs(1);

/// The second of each run, with the second of the update whose payload it has.
fn expected_runs(updates: &[u32], longest_wait: Option<u32>) -> Vec<(u32, u32)> {
    let (mut runs, mut first_of_burst) = (Vec::<(u32, u32)>::new(), 0);
    for &update in updates {
        if runs.pop_if(|(due, _)| *due > update).is_none() {
            first_of_burst = update;
        }
        runs.push((
            (update + QUIET).min(longest_wait.map_or(u32::MAX, |wait| first_of_burst + wait)),
            update,
        ));
    }
    runs
}

#[test]
fn a_burst_runs_once_when_it_pauses_or_has_waited_longest() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let longest_wait = [None, Some(QUIET), Some(random.u32(QUIET..50))][seed as usize % 3];
        let runs = Arc::new(Mutex::new(Vec::new()));
        let recorded = runs.clone();
        let record = Handler::blocking(move |Order(update), context| {
            recorded.lock().push((context.now(), update));
            Ok(())
        });
        let mut test = TestEngine::new(|engine| engine.handler(record));
        let (began, mut updates) = (test.now(), Vec::new());
        for _ in 0..40 {
            test.advance(SECOND * random.u32(0..QUIET + 3));
            let second = (test.now() - began).num_seconds() as u32;
            let job = NewJob::new(Order(second)).debounce(
                "key",
                SECOND * QUIET,
                longest_wait.map(|wait| SECOND * wait),
            );
            test.client().enqueue(job).unwrap();
            updates.push(second);
        }
        test.advance(SECOND * QUIET);

        let expected = expected_runs(&updates, longest_wait).into_iter();
        let expected = Vec::from_iter(expected.map(|(due, update)| (began + SECOND * due, update)));
        assert_eq!(*runs.lock(), expected, "seed {seed}");
    }
}
