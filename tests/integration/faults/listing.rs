//! Lists of jobs that move while the pages are read.

use std::time::Duration;

use fusee::{JobFilter, JobId, RetryPolicy};

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [a_filter_without_a_state_lists_jobs_by_id, jobs_that_retry_between_pages_are_listed_once],
}

const JOBS: u32 = 20;

/// Lists all jobs in small pages. It stops at twice the number of jobs, because a list that repeats may never end.
fn list(db: &Db, mut between_pages: impl FnMut()) -> Vec<JobId> {
    let (mut ids, mut after) = (Vec::new(), None);
    while ids.len() < 2 * JOBS as usize {
        let page = db.client().jobs().find(&JobFilter::default(), after, 6).unwrap();
        let Some(last) = page.last() else { break };
        after = Some(last.bookmark);
        ids.extend(page.iter().map(|job| job.id));
        between_pages();
    }
    ids
}

fn a_filter_without_a_state_lists_jobs_by_id(db: &Db) {
    let mut ids = db.enqueue_many((0..JOBS).map(|n| match n % 4 {
        0 => blocking(n, &[]).after(Duration::from_secs(u64::from(3600 - n))),
        1 => blocking(n, &[]).exclusive("order"),
        2 => asynchronous(n, &[]).queue("mail").priority(1),
        _ => blocking(n, &[]),
    }));
    ids.sort();
    assert_eq!(list(db, || ()), ids);
}

fn jobs_that_retry_between_pages_are_listed_once(db: &Db) {
    let endless = RetryPolicy::forever(Duration::from_millis(50));
    let mut ids = db.enqueue_many((0..JOBS).map(|n| blocking(n, &[fail(u32::MAX)]).retry(endless.clone())));
    ids.sort();
    let engine = db.engine(&[QUICK_POLLS[0], QUICK_POLLS[1], (BATCH, "20"), (TIMER_BATCH, "20")]);
    let await_retries = || {
        db.journal.await_starts(db.journal.order().len() + JOBS as usize);
    };
    assert_eq!(list(db, await_retries), ids);
    for _ in 0..20 {
        assert_eq!(list(db, || ()), ids);
    }
    engine.shutdown();
}
