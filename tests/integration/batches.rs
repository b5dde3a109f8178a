//! Handlers that take several jobs in one call.

use std::sync::Arc;
use std::time::Duration;

use diesel::connection::SimpleConnection;
use fusee::{Action, BatchJob, Engine, Handler, Job, JobError, JobResult, JobState, NewJob, RetryPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::support::connection::with_connection_type;
use crate::support::*;

crate::tests! {
    all: [
        a_backlog_fills_batches_even_with_one_worker,
        a_batch_that_does_not_fill_runs_when_its_wait_is_over,
        each_job_gets_its_own_outcome_and_none_suffers_for_another,
        shutdown_releases_the_jobs_of_an_open_batch,
        a_job_that_runs_at_most_once_is_in_one_call_only,
    ],
    servers: [a_transaction_is_repeated_without_a_job_that_was_cancelled_during_it],
    sqlite: [a_batch_size_out_of_range_is_refused, an_async_batch_that_times_out_keeps_the_outcomes_that_it_has_given],
}

const HOUR: Duration = Duration::from_secs(3600);
const MOMENT: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Item(i64);

impl Job for Item {
    const TYPE: &str = "item";
}

type Calls = Arc<Mutex<Vec<Vec<i64>>>>;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Blocking,
    Async,
    Transactional,
}

const KINDS: [Kind; 3] = [Kind::Blocking, Kind::Async, Kind::Transactional];

/// A handler that records its calls. The transactional one first writes each job's number to the `effects` table.
fn handler(
    db: &Db,
    (kind, most, wait): (Kind, usize, Duration),
    work: impl Fn(&[BatchJob<Item>]) -> JobResult + Send + Sync + 'static,
) -> (Handler, Calls) {
    let (calls, insert) = (Calls::default(), db.expand("INSERT INTO {}effects VALUES "));
    let recorded = calls.clone();
    let call = move |jobs: Vec<BatchJob<Item>>| {
        recorded.lock().push(jobs.iter().map(|job| job.payload.0).collect());
        work(&jobs)
    };
    let handler = match kind {
        Kind::Blocking => Handler::batch(most, wait, call),
        Kind::Async => Handler::asynchronous_batch(most, wait, move |jobs| std::future::ready(call(jobs))),
        Kind::Transactional => with_connection_type!(db.url, C => {
            Handler::transactional_batch(most, wait, move |jobs: Vec<BatchJob<Item>>, connection: &mut C| {
                let rows = Vec::from_iter(jobs.iter().map(|job| format!("({})", job.payload.0)));
                connection.batch_execute(&(insert.clone() + &rows.join(",")))?;
                call(jobs)
            })
        }),
    };
    (handler.retry("R1/PT1S".parse::<RetryPolicy>().unwrap()), calls)
}

fn start(db: &Db, handler: Handler, settings: &[Setting<'_>]) -> Engine {
    db.builder("a", settings).handler(handler).open().unwrap()
}

fn a_backlog_fills_batches_even_with_one_worker(db: &Db) {
    for kind in KINDS {
        db.enqueue_many((0..900).map(|n| NewJob::new(Item(n)).tenant((n % 7).to_string())));
        db.enqueue_many((900..1200).map(Item));
        let (handler, calls) = handler(db, (kind, 300, HOUR), |_| Ok(()));
        let _engine = start(db, handler, &[(CORE, "1"), (MAX, "1"), (QUEUE, "1")]);
        db.await_jobs_left(0);
        assert_eq!(Vec::from_iter(calls.lock().iter().map(Vec::len)), [300; 4]);
    }
    assert_eq!(db.effects(), Vec::from_iter(0..1200));
}

fn a_batch_that_does_not_fill_runs_when_its_wait_is_over(db: &Db) {
    let (handler, calls) = handler(db, (Kind::Blocking, 100, 6 * MOMENT), |_| Ok(()));
    let (engine, began) = (start(db, handler, &NO_POLLING), std::time::Instant::now());
    engine.client().enqueue_many([Item(1), Item(2)]).unwrap();
    db.await_jobs_left(0);
    assert!(began.elapsed() >= 6 * MOMENT);
    assert_eq!(*calls.lock(), [[1, 2]]);
}

fn each_job_gets_its_own_outcome_and_none_suffers_for_another(db: &Db) {
    let work = |jobs: &[BatchJob<Item>]| {
        for job in jobs {
            match job.payload.0 {
                1 => job.fail("its own fault"),
                2 => job.fail(JobError::snooze(HOUR)),
                3 => job.finish("its own value"),
                5 => return Err("the whole call's fault".into()),
                8 => std::panic::resume_unwind(Box::new("kaboom")),
                _ => {}
            }
        }
        Ok(())
    };
    for kind in KINDS {
        let item = |n| NewJob::new(Item(n)).exclusive(format!("key {n}")).keep_result();
        let ids = db.enqueue_many((0..10).map(item).chain([NewJob::from_json("item", "\"no number\"")]));
        let _engine = start(db, handler(db, (kind, 11, HOUR), work).0, &[]);
        for (place, error) in [(1, "its own fault"), (5, "whole call"), (8, "kaboom"), (10, "payload")] {
            let dead = db.await_dead(ids[place]);
            assert_mentions(&dead.failures[0].message, &[error]);
            assert_eq!(dead.failures.len(), 1);
        }
        assert_eq!(db.client().wait_for::<String>(ids[3], None).unwrap(), "its own value");
        [0, 4, 6, 7, 9].into_iter().for_each(|place| db.client().wait_for::<()>(ids[place], None).unwrap());
        wait_until("the snooze", || db.state(ids[2]) == Some(JobState::Scheduled));
        db.client().jobs().apply(ids[2], Action::Cancel).unwrap();
    }
    assert_eq!(db.effects(), [0, 3, 4, 6, 7, 9]);
}

fn a_transaction_is_repeated_without_a_job_that_was_cancelled_during_it(db: &Db) {
    let ids = db.enqueue_many((0..200).map(Item));
    let (cancelled, client) = (ids[7], db.client().clone());
    let work =
        move |jobs: &[BatchJob<Item>]| Ok(_ = (jobs.len() == 200).then(|| client.jobs().cancel(cancelled)));
    let (handler, calls) = handler(db, (Kind::Transactional, 200, HOUR), work);
    let _engine = start(db, handler, &[]);
    db.await_jobs_left(0);
    assert_eq!(Vec::from_iter(calls.lock().iter().map(Vec::len)), [200, 199]);
    assert_eq!(db.effects(), Vec::from_iter((0..200).filter(|&n| n != 7)));
}

fn shutdown_releases_the_jobs_of_an_open_batch(db: &Db) {
    let (handler, calls) = handler(db, (Kind::Blocking, 100, HOUR), |_| Ok(()));
    let engine = start(db, handler, &[]);
    db.enqueue_many((0..5).map(Item));
    wait_until("the claim", || db.counts().running == 5);
    assert!(engine.shutdown().is_clean());
    assert_eq!((db.counts().ready, calls.lock().len()), (5, 0));
}

fn a_job_that_runs_at_most_once_is_in_one_call_only(db: &Db) {
    let ids = db.enqueue_many((0..4).map(Item));
    let (handler, calls) = handler(db, (Kind::Blocking, 4, HOUR), |_| Err("no luck".into()));
    let _engine = start(db, handler.at_most_once(), &[]);
    ids.into_iter().for_each(|id| drop(db.await_dead(id)));
    assert_eq!(*calls.lock(), [[0, 1, 2, 3]]);
}

fn an_async_batch_that_times_out_keeps_the_outcomes_that_it_has_given(db: &Db) {
    let ids = db.enqueue_many([0, 1].map(|n| NewJob::new(Item(n)).keep_result()));
    let hanging = Handler::asynchronous_batch(2, HOUR, |jobs: Vec<BatchJob<Item>>| {
        jobs[0].finish("in time");
        std::future::pending()
    });
    let _engine = start(db, hanging.timeout(MOMENT).at_most_once(), &[]);
    assert_eq!(db.client().wait_for::<String>(ids[0], None).unwrap(), "in time");
    assert_mentions(&db.await_dead(ids[1]).failures[0].message, &["timed out"]);
}

fn a_batch_size_out_of_range_is_refused(db: &Db) {
    for most in [0, 10_001] {
        let refused =
            db.builder("a", &[]).handler(handler(db, (Kind::Blocking, most, HOUR), |_| Ok(())).0).open();
        assert_mentions(refused.unwrap_err(), &["item", "1 to 10000"]);
    }
}
