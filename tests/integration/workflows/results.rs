//! The values of jobs, waiting for them, and progress.

use std::time::Instant;

use fusee::{Action, Context, Error, JobError};

use super::*;
use crate::support::connection::with_connection_type;
use crate::support::saga::Double;
use crate::support::script::{Step as Script, blocking, fail};
use crate::support::{HISTORY, NO_POLLING, assert_mentions, wait_for};

crate::tests! {
    all: [
        each_kind_of_handler_returns_its_value,
        a_waiter_is_told_of_every_other_ending,
        other_jobs_keep_nothing,
        a_duplicate_that_is_waited_for_gets_the_result_of_the_running_holder,
        a_history_goes_with_the_later_of_its_result_and_its_row,
        progress_is_written_at_most_once_a_second,
        a_thousand_async_waiters_share_one_thread,
    ],
    sqlite: [a_value_past_the_limit_is_a_dead_letter_at_once],
}

fn each_kind_of_handler_returns_its_value(db: &Db) {
    let transactional = with_connection_type!(db.url, C => Handler::transactional_with_result(|Flow(n), _: &mut C, _| Ok([n])));
    let asynchronous =
        Handler::asynchronous_with_result(async |Flow(n), _| Ok(format!("<{n}é\0>"))).for_type("text");
    let jobs =
        [NewJob::new(Double(4)), NewJob::new(Flow(5)), NewJob::from_json("text", "6"), blocking(0, &[])];
    let ids = db.enqueue_many(jobs.map(NewJob::keep_result));
    assert!(matches!(db.client().wait_for::<u32>(ids[0], MOMENT), Err(Error::JobUnfinished(_))));

    let _engine = db.builder_with(&[], transactional).handler(asynchronous).open().unwrap();
    for _before_and_after_the_end in 0..2 {
        assert_eq!(
            (db.value(ids[0]), db.value(ids[1]), db.value(ids[2]), db.value(ids[3])),
            (8, [5], "<6é\0>".to_owned(), ())
        );
    }
    assert_mentions(
        db.client().wait_for::<String>(ids[0], None).unwrap_err(),
        &["has finished", "expected a string"],
    );
}

fn a_waiter_is_told_of_every_other_ending(db: &Db) {
    let _engine = db.engine(&QUICK_POLLS);
    let dying = db.enqueue(blocking(0, &[fail(1), Script::Gate]).retry(RetryPolicy::never()).keep_result());
    let join = db.enqueue(blocking(1, &[]).after_all([dying]).keep_result());
    assert!(matches!(db.error(dying), Error::JobFailed { error, .. } if error == "boom"));
    assert_mentions(db.error(join), &["is a dead letter"]);
    db.client().jobs().apply(join, Action::Delete).unwrap();
    assert_mentions(db.error(join), &["is a dead letter"]);

    let later = db.enqueue(blocking(2, &[]).after(HOUR).keep_result());
    let running = db.enqueue(blocking(3, &[Script::Gate]).keep_result());
    wait_until("its start", || !db.journal.starts_of(3).is_empty());
    for id in [later, running] {
        assert!(db.client().jobs().cancel(id).unwrap());
        assert!(matches!(db.error(id), Error::JobCancelled(_)));
    }
}

fn other_jobs_keep_nothing(db: &Db) {
    let id = db.enqueue(Double(1));
    assert_mentions(db.error(id), &["not enqueued to keep its result"]);
    let _engine = db.running(async |Flow(_), flow| flow.new_id("id").await);
    db.enqueue(Flow(0));
    db.await_jobs_left(0);
    assert_mentions(db.error(id), &["there is no job"]);
    db.await_empty(&["results", "steps"]);
}

fn a_duplicate_that_is_waited_for_gets_the_result_of_the_running_holder(db: &Db) {
    let log = Log::new();
    let slow = move |Flow(n), _| async move {
        log.add("started");
        log.until("go").await;
        Ok(n)
    };
    let _engine = db.builder_with(&[], Handler::asynchronous_with_result(slow)).open().unwrap();
    let first = db.enqueue(NewJob::new(Flow(1)).unique("key"));
    log.await_line("started");
    assert_eq!(db.enqueue(NewJob::new(Flow(2)).unique("key").keep_result()), first);
    log.add("go");
    assert_eq!(db.value::<u32>(first), 1);
}

fn a_history_goes_with_the_later_of_its_result_and_its_row(db: &Db) {
    let handler = || Handler::workflow(async |Flow(_), flow| flow.new_id("id").await);
    let engine =
        db.builder_with(&[("fusee.results.keep", "PT1S"), (HISTORY, "PT1H")], handler()).open().unwrap();
    let (outlives_result, outlives_row) = (db.start(0), {
        db.await_empty(&["jobs WHERE state < 8", "results"]);
        drop(engine);
        db.start(1)
    });
    assert_mentions(db.error(outlives_result), &["older than fusee.results.keep"]);
    assert_eq!(db.steps(outlives_result).len(), 1);

    let _engine = db.builder_with(&[(HISTORY, "PT1S")], handler()).open().unwrap();
    db.await_empty(&["jobs", "nudges"]);
    assert_eq!((db.steps(outlives_result).len(), db.steps(outlives_row).len()), (0, 1));
    db.sql("UPDATE {}results SET expires_at = 1");
    db.await_empty(&["results", "steps"]);
}

fn progress_is_written_at_most_once_a_second(db: &Db) {
    let busy = |Flow(_), context: &Context| {
        assert_mentions(context.report_progress("x".repeat(5000)).unwrap_err(), &["4 KiB"]);
        (0_u64..).try_for_each(|done| {
            context.report_progress(done)?;
            Ok::<_, JobError>(context.sleep(MOMENT)?)
        })
    };
    let _engine = db.builder_with(&[], Handler::blocking(busy)).open().unwrap();
    let (began, id, mut seen) = (Instant::now(), db.start(0), Vec::new());
    while seen.len() < 3 {
        seen.push(wait_for("more progress", || db.job(id).progress.filter(|it| Some(it) != seen.last())));
    }
    assert!(began.elapsed() >= Duration::from_secs(2), "{seen:?}");
    assert!(db.client().jobs().cancel(id).unwrap());
}

fn a_thousand_async_waiters_share_one_thread(db: &Db) {
    let ids = db.enqueue_many((0..1000).map(|n| NewJob::new(Double(n)).keep_result()));
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(2).build().unwrap();
    let client = db.client().clone();
    let unfinished = runtime.block_on(client.wait_for_async::<u32>(ids[0], MOMENT));
    assert!(matches!(unfinished, Err(Error::JobUnfinished(_))));
    let wait = |id| {
        let client = client.clone();
        runtime.spawn(async move { client.wait_for_async::<u32>(id, PATIENCE).await.unwrap() })
    };
    let waiters: Vec<_> = ids.into_iter().map(wait).collect();
    runtime.block_on(tokio::task::yield_now());
    let _engine = db.engine(&NO_POLLING);
    assert!(waiters.into_iter().map(|waiter| runtime.block_on(waiter).unwrap()).eq((0..2000).step_by(2)));
}

fn a_value_past_the_limit_is_a_dead_letter_at_once(db: &Db) {
    let _engine = db
        .builder_with(&[], Handler::blocking_with_result(|Flow(_), _| Ok("x".repeat(8 << 20))))
        .open()
        .unwrap();
    assert_mentions(db.error(db.start(0)), &["the value is over the limit of 8 MiB"]);
}
