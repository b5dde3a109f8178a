//! Transactional steps that share a commit.

use std::collections::BTreeSet;
use std::time::Duration;

use diesel::connection::SimpleConnection;
use fusee::{Context, Engine, Handler, JobError, JobId, JobResult, NewJob, RetryPolicy, Workflow};

use super::{Flow, Log};
use crate::support::connection::with_connection_type;
use crate::support::*;

crate::tests! {
    all: [no_step_suffers_for_a_neighbour, a_shutdown_in_the_midst_of_shared_steps_strands_none],
    servers: [a_workflow_that_is_cancelled_before_the_shared_commit_leaves_no_writes],
    postgres: [
        steps_share_a_transaction_only_if_their_handler_says_so_and_never_with_their_own_workflow,
        a_deferred_constraint_fails_only_its_own_step,
    ],
}

const FLOWS: i64 = 40;

/// Each workflow `n` makes the step `3n`, and then the next two at once. A step writes its number to the `effects` table, and
/// then runs the SQL that `more` returns.
fn handler(
    db: &Db,
    more: impl Fn(i64, &Context) -> JobResult<String> + Clone + Send + Sync + 'static,
) -> Handler {
    let insert = db.expand("INSERT INTO {}effects VALUES ");
    with_connection_type!(db.url, C => {
        let step = move |flow: &Workflow, n: i64| {
            let (insert, more) = (insert.clone(), more.clone());
            let step = flow.transactional_step(&format!("step {}", n % 3), move |connection: &mut C, context| {
                connection.batch_execute(&format!("{insert}({n}); {}", more(n, context)?))?;
                Ok(n)
            });
            step.retry(RetryPolicy::never())
        };
        Handler::workflow(move |Flow(n), flow| {
            let (step, n) = (step.clone(), 3 * i64::from(n));
            async move {
                let first = step(&flow, n).await?;
                let (second, third) = tokio::join!(step(&flow, n + 1), step(&flow, n + 2));
                Ok(first + second? + third?)
            }
        })
    })
}

/// With one worker for all of the workflows, each step finds company.
fn start(db: &Db, handler: Handler) -> (Engine, Vec<JobId>) {
    let ids = db.enqueue_many((0..FLOWS as u32).map(|n| NewJob::new(Flow(n)).keep_result()));
    let settings = [
        (CORE, "1"),
        (MAX, "1"),
        (BATCH, "100"),
        ("fusee.maxAsyncHandlers", "100"),
        (SHUTDOWN_WAIT, "PT30S"),
    ];
    (db.builder_with(&settings, handler).open().unwrap(), ids)
}

fn all_but(missing: &[i64]) -> Vec<i64> {
    (0..3 * FLOWS).filter(|n| !missing.contains(n)).collect()
}

fn no_step_suffers_for_a_neighbour(db: &Db) {
    let handler = handler(db, |n, _| match n {
        31 => Err("its own fault".into()),
        62 => Ok("SELECT 1 FROM nowhere".to_owned()),
        90 => std::panic::resume_unwind(Box::new("kaboom")),
        _ => Ok("SELECT 1".to_owned()),
    });
    let (_engine, ids) = start(db, handler.share_commits());
    for (n, id) in (0..).zip(ids) {
        match n {
            10 => assert_mentions(db.error(id), &["its own fault"]),
            20 => assert_mentions(db.error(id), &["nowhere"]),
            30 => assert_mentions(db.error(id), &["kaboom"]),
            _ => assert_eq!(db.value::<i64>(id), 9 * n + 3),
        }
    }
    assert_eq!(db.effects(), all_but(&[31, 62, 90, 91, 92]));
}

fn a_shutdown_in_the_midst_of_shared_steps_strands_none(db: &Db) {
    let log = Log::new();
    // The step fails at its first call, which comes in company unless it is the first of its transaction.
    let more = move |n, _: &Context| {
        if n == 60 && log.count("began") == 0 {
            log.add("began");
            log.await_line("stopping");
            return Err(JobError::snooze(Duration::ZERO));
        }
        Ok("SELECT 1".to_owned())
    };
    let (engine, _) = start(db, handler(db, more).share_commits());
    log.await_line("began");
    log.add("stopping");
    assert!(engine.shutdown().is_clean());
    let _engine = db.builder_with(&[], handler(db, more).share_commits()).open().unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.effects(), all_but(&[]));
}

fn a_workflow_that_is_cancelled_before_the_shared_commit_leaves_no_writes(db: &Db) {
    let client = db.client().clone();
    let handler = handler(db, move |n, context| {
        if n == 60 {
            client.jobs().cancel(context.id())?;
        }
        Ok("SELECT 1".to_owned())
    });
    let _engine = start(db, handler.share_commits());
    db.await_jobs_left(0);
    assert_eq!(db.effects(), all_but(&[60, 61, 62]));
}

fn steps_share_a_transaction_only_if_their_handler_says_so_and_never_with_their_own_workflow(db: &Db) {
    db.sql("CREATE TABLE {}transactions (n bigint, workflow bigint, UNIQUE (n, workflow))");
    let [alone, shared] = [false, true].map(|shares| {
        db.sql("DELETE FROM {}transactions");
        let note = db.expand("INSERT INTO {}transactions VALUES ");
        let handler =
            handler(db, move |n, _| Ok(format!("{note}(txid_current(), {}) ON CONFLICT DO NOTHING", n / 3)));
        let _engine = start(db, if shares { handler.share_commits() } else { handler });
        db.await_jobs_left(0);
        let transactions = db.numbers("SELECT n FROM {}transactions");
        assert_eq!(transactions.len() as i64, 3 * FLOWS);
        BTreeSet::from_iter(transactions).len() as i64
    });
    assert!(alone == 3 * FLOWS && shared < alone, "{alone} and {shared} transactions");
}

fn a_deferred_constraint_fails_only_its_own_step(db: &Db) {
    db.sql("CREATE TABLE {}names (n bigint UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO {}names VALUES (1)");
    let clash = db.expand("INSERT INTO {}names VALUES (1)");
    let handler = handler(db, move |n, _| Ok(if n == 61 { clash.clone() } else { String::new() }));
    let (_engine, ids) = start(db, handler.share_commits());
    assert_mentions(db.error(ids[20]), &["commit failed"]);
    db.await_jobs_left(1);
    assert_eq!(db.effects(), all_but(&[61]));
}
