//! Steps, their retries and their replay, and what a workflow keeps while it waits.

use std::collections::{BTreeMap, BTreeSet};

use diesel::connection::SimpleConnection;
use fusee::{Action, Context, JobError, ListenerPort, NewTimer, Schedule};
use futures_util::FutureExt;
use futures_util::{StreamExt, stream};

use super::*;
use crate::support::connection::with_connection_type;
use crate::support::saga::Double;
use crate::support::script::{Step as Script, blocking};
use crate::support::{MAX, SHUTDOWN_WAIT, STEADY_LOCKS, assert_mentions};

crate::tests! {
    all: [
        a_step_has_its_own_retries_and_timeout_and_one_idempotency_key,
        a_failed_transactional_attempt_leaves_no_writes,
        a_sleep_never_ends_early_and_a_restart_does_not_move_it,
        a_waiting_workflow_holds_only_its_unique_key_and_a_strict_one,
        parallel_steps_of_one_name_keep_their_values_in_a_replay,
        a_value_that_cannot_be_stored_fails_the_workflow,
        a_revival_goes_on_at_the_step_that_failed,
        a_restart_forgets_a_step_and_what_followed,
        a_shutdown_lets_the_running_step_finish_and_starts_no_other,
        a_workflow_that_never_waits_keeps_its_lock,
        a_timer_enqueues_a_workflow_for_each_firing,
    ],
    sqlite: [
        misuse_halts_the_workflow_with_a_message,
        blocking_steps_run_on_the_pool_beside_its_jobs,
        a_history_past_a_limit_fails_the_workflow,
    ],
}

fn a_step_has_its_own_retries_and_timeout_and_one_idempotency_key(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        let note = move |context: &Context| log.add(context.idempotency_key());
        let hangs_once = |context: Context| async move {
            note(&context);
            log.until(if context.attempt() == 1 { "never" } else { "" }).await;
            Ok((context.attempt(), context.is_last_attempt()))
        };
        let first = flow
            .step("call", hangs_once)
            .timeout(Duration::from_millis(300))
            .retry(RetryPolicy::fixed(2, MOMENT))
            .await?;
        let always_hangs = move |context: &Context| {
            note(context);
            Ok(context.sleep(HOUR)?)
        };
        let second = flow
            .blocking_step("call", always_hangs)
            .timeout(MOMENT)
            .retry(RetryPolicy::fixed(3, MOMENT))
            .await;
        Ok((first, second.unwrap_err().to_string()))
    });
    log.add("");
    let (first, error): ((u32, bool), String) = db.value(db.start(0));
    assert_eq!(first, (2, true));
    assert_mentions(error, &["\"call\" (occurrence 2)", "timed out after PT0.001S"]);
    let keys = &log.lines()[1..];
    assert_eq!(Vec::from_iter(keys.chunk_by(|a, b| a == b).map(<[_]>::len)), [2, 3]);
}

fn a_failed_transactional_attempt_leaves_no_writes(db: &Db) {
    let (url, insert) = (db.url.clone(), db.expand("INSERT INTO {}effects VALUES (7)"));
    let _engine = db.running(move |Flow(_), flow| {
        let insert = insert.clone();
        let step = with_connection_type!(url, C => flow.transactional_step("write", move |connection: &mut C, context| {
            connection.batch_execute(&insert)?;
            context.client().within(connection).enqueue(blocking(1, &[]))?;
            if context.attempt() < 3 { Err("not yet".into()) } else { Ok(()) }
        }));
        step.retry(RetryPolicy::forever(Duration::ZERO))
    });
    db.value::<()>(db.start(0));
    db.await_jobs_left(0);
    assert_eq!((db.effects(), db.journal.order()), (vec![7], vec![1]));
}

fn a_sleep_never_ends_early_and_a_restart_does_not_move_it(db: &Db) {
    let sleeping = |nap| move |Flow(_), flow: Workflow| async move { flow.sleep("nap", nap).await };
    let (began, engine) = (db.client().now().unwrap(), db.running(sleeping(Duration::from_secs(2))));
    let id = db.start(0);
    let due_at = crate::support::wait_for("the sleep", || {
        db.client().jobs().steps(id, None, 1).unwrap().pop()?.due_at
    });
    drop(engine);
    let _engine = db.running(sleeping(HOUR));
    // Running it now only makes it look at its sleep again.
    let _ = db.client().jobs().apply(id, Action::RunNow);
    db.value::<()>(id);
    let ended_at = db.client().jobs().steps(id, None, 1).unwrap()[0].at;
    assert!(began + Duration::from_secs(2) <= due_at && due_at <= ended_at, "{began} {due_at} {ended_at}");
}

fn a_waiting_workflow_holds_only_its_unique_key_and_a_strict_one(db: &Db) {
    let handler = Handler::workflow(async |Flow(_), flow| flow.signal::<()>("go").await);
    let port = ListenerPort::new("port", "narrow").max_sessions(1);
    let engine = db.builder_with(&[], handler).port(port).open().unwrap();
    let flow = || NewJob::new(Flow(0)).keep_result();
    let jobs = [
        flow().queue("narrow").unique("u"),
        flow().exclusive("loose"),
        flow().exclusive_in_strict_order("strict"),
    ];
    let ids = db.enqueue_many(jobs);
    ids.iter().for_each(|&id| db.await_parked(id, "go"));
    wait_until("the leases to end", || engine.stats().held == 0);
    assert_eq!(db.counts().waiting, 3);
    assert_eq!(db.enqueue(flow().unique("u")), ids[0]);
    let successor = db.enqueue(blocking(3, &[]).unique_replacing("u"));

    db.enqueue_many([
        blocking(2, &[]).exclusive("strict"),
        blocking(0, &[]).queue("narrow"),
        blocking(1, &[]).exclusive("loose"),
    ]);
    db.await_jobs_left(5);
    db.journal.assert_each_started_once([0, 1]);
    assert_eq!(db.state(successor), Some(JobState::Waiting));
    ids.iter().for_each(|&id| db.signal(id, "go", ()));
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..4);
}

fn parallel_steps_of_one_name_keep_their_values_in_a_replay(db: &Db) {
    let log = Log::new();
    let function = move |Flow(_), flow: Workflow| async move {
        let flow = &flow;
        let branch = |n: u64| async move {
            let slow = |_| tokio::time::sleep(Duration::from_millis(n * 7 % 5 * 10)).map(move |()| Ok(n));
            let first = flow.step("first", slow).await?;
            JobResult::Ok((n, first, flow.step("second", |_| async move { Ok(100 + n) }).await?))
        };
        let ends: Vec<_> = stream::iter(0..30).map(branch).buffer_unordered(8).boxed().collect().await;
        let ends = ends.into_iter().collect::<JobResult<Vec<_>>>()?;
        log.add(format!("{ends:?}"));
        flow.signal::<()>("go").await.map(|()| ends)
    };
    let (engine, id) = (db.running(function), db.start(0));
    db.await_parked(id, "go");
    drop(engine);
    let _engine = db.running(function);
    db.signal(id, "go", ());
    let ends: Vec<(u64, u64, u64)> = db.value(id);
    assert!(
        ends.len() == 30
            && !ends.is_sorted()
            && ends.iter().all(|&(n, first, second)| (first, second) == (n, 100 + n))
    );
    assert_eq!(log.lines(), [format!("{ends:?}"), format!("{ends:?}")]);
}

fn a_value_that_cannot_be_stored_fails_the_workflow(db: &Db) {
    #[derive(Serialize, Deserialize)]
    struct OneWay(#[serde(serialize_with = "as_text")] u32);
    fn as_text<S: serde::Serializer>(_: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("text")
    }
    let _engine = db.running(async |Flow(n), flow| match n {
        0 => flow.step("bad", |_| async { Ok(f64::NAN) }).await.map(drop),
        1 => flow.step("bad", |_| async { Ok(BTreeMap::from([((1, 2), 3)])) }).await.map(drop),
        2 => flow.blocking_step("bad", |_| Ok("x".repeat(8 << 20))).await.map(drop),
        3 => flow.step("bad", |_| async { Ok(OneWay(1)) }).await.map(drop),
        4 => flow.step("bad", |_| async { Err(JobError::give_up("€\0".repeat(1 << 20))) }).await,
        _ => flow.step("large", |_| async { Ok("x".repeat((8 << 20) - 2)) }).await.map(drop),
    });
    for (n, cause) in (0..).zip(["NaN", "key must be a string", "8 MiB", "cannot be decoded", "€"]) {
        let id = db.start(n);
        assert_mentions(db.error(id), &["the step \"bad\" has failed", cause]);
        assert_eq!(db.steps(id), [("bad".to_owned(), StepState::Failed)]);
    }
    db.value::<()>(db.start(5));
}

fn a_revival_goes_on_at_the_step_that_failed(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(n), flow| async move {
        log.broken_step(&flow, "optional").await.unwrap_err();
        log.step(&flow, "first").await?;
        let slow = flow.step("slow", |_| log.until("mended").map(Ok));
        match n {
            0 => tokio::try_join!(log.broken_step(&flow, "second"), slow).map(drop),
            _ => log
                .broken_step(&flow, "second")
                .await
                .map_err(|error| format!("in other words, {error}").into()),
        }
    });
    let ids = [db.start(0), db.start(1)];
    ids.iter().for_each(|&id| assert_mentions(db.error(id), &["\"second\" has failed: out of order"]));
    log.add("mended");
    for id in ids {
        db.client().jobs().apply(id, Action::Revive).unwrap();
        db.value::<()>(id);
    }
    assert_eq!(["optional", "first", "second"].map(|step| log.count(step)), [2, 2, 4]);
}

fn a_restart_forgets_a_step_and_what_followed(db: &Db) {
    let (log, keys) = (Log::new(), Log::new());
    let _engine = db.running(move |Flow(_), flow| async move {
        // So many steps keep it in the cache, which a restart must not go on from.
        for _ in 0..30 {
            log.step(&flow, "early").await?;
        }
        flow.step("charge", |context| async move {
            keys.add(context.idempotency_key());
            Ok(())
        })
        .await?;
        log.step(&flow, "late").await?;
        flow.signal::<()>("go").await
    });
    let (id, mut jobs) = (db.start(0), db.client().jobs());
    let counts_once_parked = |charges| {
        wait_until("the charge", || keys.lines().len() == charges);
        db.await_parked(id, "go");
        [log.count("early"), log.count("late")]
    };
    assert_eq!(counts_once_parked(1), [30, 1]);
    assert_mentions(jobs.restart_from(id, "missing", None).unwrap_err(), &["no such step", "missing"]);
    jobs.restart_from(id, "charge", None).unwrap();
    assert_eq!(counts_once_parked(2), [30, 2]);
    jobs.restart_from(id, "early", Some(29)).unwrap();
    assert_eq!(counts_once_parked(3), [32, 3]);
    jobs.restart(id).unwrap();
    assert_eq!(counts_once_parked(4), [62, 4]);
    assert_eq!(BTreeSet::from_iter(keys.lines()).len(), 4);
}

fn a_shutdown_lets_the_running_step_finish_and_starts_no_other(db: &Db) {
    let log = Log::new();
    let handler = || {
        Handler::workflow(move |Flow(_), flow| async move {
            let slow = move |_: &Context| Ok((log.add("slow"), log.await_line("go")));
            flow.blocking_step("slow", slow).await?;
            log.step(&flow, "next").await
        })
    };
    let engine = db.builder_with(&[(SHUTDOWN_WAIT, "PT60S")], handler()).open().unwrap();
    let id = db.start(0);
    log.await_line("slow");
    std::thread::scope(|scope| {
        let shutdown = scope.spawn(|| engine.shutdown());
        // A job that stays ready shows that the shutdown has begun.
        let probe = || db.enqueue(NewJob::new(Double(0)).keep_result());
        wait_until("the shutdown", || db.client().wait_for::<u32>(probe(), Duration::from_secs(2)).is_err());
        log.add("go");
        assert!(shutdown.join().unwrap().is_clean());
    });
    assert_eq!((db.job(id).attempts, db.steps(id).len(), log.count("next")), (0, 1, 0));
    let _engine = db.builder_with(&[], handler()).open().unwrap();
    db.value::<String>(id);
    assert_eq!(log.lines(), ["slow", "go", "next"]);
}

/// Its own checkpoints hold its row for most of the time, and renewal does not wait for a row.
fn a_workflow_that_never_waits_keeps_its_lock(db: &Db) {
    let log = Log::new();
    let handler = Handler::workflow(move |Flow(_), flow| async move {
        log.add("run");
        while flow.step("look", |_| async { Ok(log.count("enough") == 0) }).await? {}
        Ok(())
    });
    let _engine = db.builder_with(&STEADY_LOCKS, handler).open().unwrap();
    let id = db.start(0);
    let mut lock_ends = BTreeSet::new();
    wait_until("some renewals", || {
        lock_ends.extend(db.numbers("SELECT locked_until AS n FROM {}jobs WHERE locked_until > 0"));
        lock_ends.len() > 5
    });
    log.add("enough");
    db.value::<()>(id);
    assert_eq!(log.count("run"), 1);
}

fn a_timer_enqueues_a_workflow_for_each_firing(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        log.step(&flow, "start").await?;
        flow.sleep("nap", Duration::from_millis(50)).await?;
        log.step(&flow, "end").await
    });
    db.client().timers().create(NewTimer::new(Flow(0), Schedule::every(Duration::from_millis(20)))).unwrap();
    wait_until("three workflows", || log.count("end") >= 3);
    assert_eq!(log.lines()[..6], ["start", "end", "start", "end", "start", "end"]);
}

fn misuse_halts_the_workflow_with_a_message(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(n), flow| async move {
        flow.compensate(log.step(&flow, "undo"));
        match n {
            0 => flow.step("outer", |_| log.step(&flow, "inner")).await.map(drop),
            1 => {
                let elsewhere = flow.clone();
                flow.blocking_step("outer", move |_| {
                    drop(elsewhere.sleep("inner", HOUR));
                    Ok(())
                })
                .await
            }
            2 => tokio::time::sleep(HOUR).map(Ok).await,
            3 => flow.sleep("", HOUR).await,
            _ => std::panic::resume_unwind(Box::new("kaboom")),
        }
    });
    let causes = [
        "\"inner\" was asked for inside a step",
        "\"inner\" was asked for",
        "not one of its steps",
        "name is empty",
        "kaboom",
    ];
    (0..).zip(causes).for_each(|(n, cause)| assert_mentions(db.await_halt(db.start(n)), &[cause]));
    assert_eq!(log.lines(), [""; 0]);
}

fn blocking_steps_run_on_the_pool_beside_its_jobs(db: &Db) {
    let handler = Handler::workflow(async |Flow(_), flow| {
        let thread = |_: &Context| Ok(std::thread::current().name().map(String::from));
        flow.all((0..20).map(|_| flow.blocking_step("where", thread))).await
    });
    let engine = db.builder_with(&[(crate::support::CORE, "0"), (MAX, "2")], handler).open().unwrap();
    db.enqueue(blocking(0, &[Script::Gate]));
    db.journal.await_starts(1);
    assert_eq!(db.value::<Vec<String>>(db.start(0)), ["fusee-worker"; 20]);
    assert!(engine.stats().threads <= 2);
    db.journal.open_gate();
}

fn a_history_past_a_limit_fails_the_workflow(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(n), flow| async move {
        flow.compensate(log.step(&flow, "undo"));
        let (steps, bytes) = [(200_000, 0), (33, (8 << 20) - 2)][n as usize];
        let value: &'static str = "x".repeat(bytes).leak();
        flow.all((0..steps).map(|_| flow.step("step", move |_| async move { Ok(value.to_owned()) })))
            .await
            .map(drop)
    });
    assert_mentions(db.error(db.start(0)), &["limit of 200,000 steps"]);
    assert_mentions(db.error(db.start(1)), &["limit of 256 MiB"]);
    assert_eq!(log.count("undo"), 2);
}
