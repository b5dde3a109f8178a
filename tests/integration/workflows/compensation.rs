//! Compensations, cancellation and deadlines.

use diesel::connection::SimpleConnection;
use fusee::{Action, Context, Error};
use futures_util::FutureExt;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::*;
use crate::support::assert_mentions;
use crate::support::connection::with_connection_type;

crate::tests! {
    all: [
        a_failure_runs_the_compensations_in_reverse_and_only_once,
        a_failed_compensation_is_finished_by_a_revival,
        a_step_that_completes_after_the_cancellation_is_compensated_first,
        a_transactional_step_does_not_commit_after_the_cancellation,
        a_workflow_is_compensated_in_whatever_state_it_is_cancelled,
        a_cancellation_does_not_wait_for_steps_that_nobody_polls,
        a_deadline_fails_a_workflow_that_waits_or_works,
    ],
}

fn a_failure_runs_the_compensations_in_reverse_and_only_once(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        for (step, undo) in [("book", "unbook"), ("charge", "refund")] {
            log.step(&flow, step).await?;
            flow.compensate(log.step(&flow, undo));
        }
        log.broken_step(&flow, "ship").await
    });
    let (id, mut jobs) = (db.start(0), db.client().jobs());
    assert_mentions(db.error(id), &["\"ship\" has failed"]);
    log.add("mended");
    jobs.apply(id, Action::Revive).unwrap();
    assert_mentions(db.error(id), &["\"ship\" has failed"]);
    assert_mentions(jobs.restart_from(id, "ship", None).unwrap_err(), &["compensations", "have begun"]);
    jobs.restart(id).unwrap();
    db.value::<()>(id);
    assert_eq!(
        log.lines(),
        ["book", "charge", "ship", "refund", "unbook", "mended", "book", "charge", "ship"]
    );
}

fn a_failed_compensation_is_finished_by_a_revival(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        flow.compensate(log.step(&flow, "last"));
        flow.compensate(
            log.broken_step(&flow, "refund").retry(RetryPolicy::fixed(2, Duration::from_millis(20))),
        );
        flow.compensate(log.step(&flow, "first"));
        flow.signal::<()>("never").await
    });
    let id = db.start(0);
    db.await_parked(id, "never");
    assert!(db.client().jobs().cancel(id).unwrap());
    assert_mentions(db.error(id), &["a compensation is left undone", "\"refund\" has failed"]);
    log.add("mended");
    db.client().jobs().apply(id, Action::Revive).unwrap();
    assert!(matches!(db.error(id), Error::JobCancelled(_)));
    assert_eq!(log.lines(), ["first", "refund", "refund", "mended", "refund", "last"]);
}

fn a_step_that_completes_after_the_cancellation_is_compensated_first(db: &Db) {
    let log = Log::new();
    let handler = Handler::workflow(move |Flow(n), flow| async move {
        if n == 0 {
            log.step(&flow, "book").await?;
            flow.compensate(log.step(&flow, "unbook"));
        }
        let charge = |_| async move { Ok((log.add("charge"), log.until(&format!("go {n}")).await)) };
        flow.step("charge", charge).await?;
        flow.compensate(log.step(&flow, "refund"));
        log.step(&flow, "ship").await
    });
    // Nothing but the step's own checkpoint tells this instance of the cancellation.
    let engine = db.builder("a", &crate::support::NO_POLLING).handler(handler).open().unwrap();
    for n in 0..2 {
        let id = engine.client().enqueue(NewJob::new(Flow(n)).keep_result()).unwrap();
        wait_until("the charge", || log.count("charge") > n as usize);
        assert!(db.client().jobs().cancel(id).unwrap());
        assert!(!db.client().jobs().cancel(id).unwrap());
        log.add(format!("go {n}"));
        assert!(matches!(db.error(id), Error::JobCancelled(_)));
    }
    assert_eq!(log.lines(), ["book", "charge", "go 0", "refund", "unbook", "charge", "go 1", "refund"]);
}

fn a_transactional_step_does_not_commit_after_the_cancellation(db: &Db) {
    let (log, stage) = (Log::new(), db.stage("a"));
    let _engine = db.running(move |Flow(_), flow| {
        let stage = stage.clone();
        async move {
            flow.compensate(stage.effect(&flow, "undo", 2));
            let insert = format!("INSERT INTO {}effects VALUES (1)", stage.prefix);
            // SQLite has one writer, so there the cancellation can only come before the transaction.
            if stage.url.starts_with("sqlite") {
                flow.step("wait", |_| async { Ok((log.add("started"), log.until("go").await)) }).await?;
            }
            with_connection_type!(stage.url, C => flow.transactional_step("do", move |connection: &mut C, _: &Context| {
                connection.batch_execute(&insert)?;
                Ok((log.add("started"), log.await_line("go")))
            }))
            .await
        }
    });
    let id = db.start(0);
    log.await_line("started");
    assert!(db.client().jobs().cancel(id).unwrap());
    log.add("go");
    assert!(matches!(db.error(id), Error::JobCancelled(_)));
    assert_eq!(db.effects(), [2]);
}

fn a_workflow_is_compensated_in_whatever_state_it_is_cancelled(db: &Db) {
    let log = Log::new();
    let function = move |Flow(n), flow: Workflow| async move {
        log.step(&flow, "do").await?;
        flow.compensate(log.step(&flow, "undo"));
        match n {
            0 => flow.sleep("wait", HOUR).await,
            1 => log.broken_step(&flow, "wait").retry(RetryPolicy::forever(HOUR)).await,
            _ => flow.signal("wait").await,
        }
    };
    let (engine, mut jobs) = (db.running(function), db.client().jobs());
    let flow = |n| NewJob::new(Flow(n)).keep_result();
    let ids = db.enqueue_many([flow(0), flow(1), flow(2), flow(3).exclusive("key"), flow(4), flow(5)]);
    ids.iter().for_each(|&id| db.await_parked(id, "wait"));
    drop(engine);
    jobs.apply(ids[4], Action::Suspend).unwrap();
    jobs.apply(ids[5], Action::Reschedule(chrono::Utc::now())).unwrap();
    let unstarted = db.start(6);
    assert_eq!(jobs.apply_all(&Default::default(), Action::Cancel).unwrap(), 7);
    assert_eq!(db.state(unstarted), None);

    let _engine = db.running(function);
    ids.iter().for_each(|&id| assert!(matches!(db.error(id), Error::JobCancelled(_))));
    assert_eq!([log.count("do"), log.count("wait"), log.count("undo")], [6, 1, 6]);
}

fn a_cancellation_does_not_wait_for_steps_that_nobody_polls(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        flow.compensate(log.step(&flow, "undo"));
        let branches = ["", "never"].map(|line| flow.step("branch", move |_| log.until(line).map(Ok)));
        let mut branches = FuturesUnordered::from_iter(branches);
        while let Some(ended) = branches.next().await {
            ended?;
            log.step(&flow, "between").await?;
            flow.signal::<()>("never").await?;
        }
        Ok(())
    });
    let id = db.start(0);
    log.add("");
    log.await_line("between");
    assert!(db.client().jobs().cancel(id).unwrap());
    assert!(matches!(db.error(id), Error::JobCancelled(_)));
    assert_eq!(log.count("undo"), 1);
}

fn a_deadline_fails_a_workflow_that_waits_or_works(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(n), flow| async move {
        flow.deadline(if log.count("extended") == 0 { Duration::from_millis(300) } else { HOUR });
        if n < 2 {
            flow.compensate(log.step(&flow, "undo"));
        }
        if n == 1 {
            loop {
                flow.new_id("work").await?;
            }
        }
        flow.signal::<()>("go").await
    });
    let ids = [0, 1, 2].map(|n| db.start(n));
    ids.iter().for_each(|&id| assert_mentions(db.error(id), &["passed its deadline"]));
    assert_eq!(log.count("undo"), 2);
    // A revival counts the deadline from then on.
    log.add("extended");
    db.client().jobs().apply(ids[2], Action::Revive).unwrap();
    db.signal(ids[2], "go", ());
    db.value::<()>(ids[2]);
}
