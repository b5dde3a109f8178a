//! Jobs and steps that complete themselves in the application's async transaction.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use fusee::{Engine, Error, Handler, Job, JobId, NewJob, NewTimer, RetryPolicy, Schedule, Workflow};
use tokio::sync::Semaphore;

use super::*;
use crate::support::process::Process;
use crate::support::script::Blank;
use crate::support::web::send;
use crate::support::{QUICK_POLLS, RETRY, assert_mentions, wait_until};

crate::tests! {
    all: [
        a_job_takes_effect_once_whatever_becomes_of_its_first_transactions,
        a_step_takes_effect_once_whatever_becomes_of_its_first_transactions,
        a_stale_owner_or_a_cancelled_job_changes_nothing_even_if_it_commits,
        keys_joins_children_and_timers_go_on_from_a_completed_job,
        a_step_that_is_dropped_as_it_commits_is_found_by_a_replay,
    ],
    sqlite: [a_completion_that_cannot_be_fenced_is_refused, the_example_sells_what_is_in_stock],
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Pay(u32);

impl Job for Pay {
    const TYPE: &str = "pay";
}

async fn open(db: &Db, handlers: impl IntoIterator<Item = Handler>) -> Engine {
    let builder = db.builder("a", &[&QUICK_POLLS[..], &[(RETRY, "R9/PT0.01S")]].concat());
    handlers
        .into_iter()
        .fold(builder, |builder, handler| builder.handler(handler))
        .open_async()
        .await
        .unwrap()
}

async fn value_of(db: &Db, id: JobId) -> u32 {
    db.client().wait_for_async(id, PATIENCE).await.unwrap()
}

async fn pay(driver: &Driver, context: &Context, n: u32) -> JobResult<u32> {
    let mut session = driver.begin_with_effect(n).await;
    let value = session.complete(context, 10 * n).await?;
    session.end(true).await.map(|()| value)
}

/// Each attempt goes wrong in another way, until the last commits and then fails.
async fn pay_clumsily(driver: &Driver, context: Context) -> JobResult<u32> {
    let attempt = context.attempt();
    let mut session = driver.begin_with_effect(attempt).await;
    if attempt == 1 {
        return Err("before it completes".into());
    }
    session.complete(&context, 10 * attempt).await?;
    match attempt {
        2 => Err("after it completes".into()),
        3 => session.end(false).await.map(|()| 0),
        4 => Ok(0),
        _ => session.end(true).await.and(Err("after the commit".into())),
    }
}

fn a_job_takes_effect_once_whatever_becomes_of_its_first_transactions(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let handler = Handler::asynchronous_with_result(move |Pay(_), context| pay_clumsily(driver, context));
        let engine = open(db, [handler]).await;
        assert_eq!(value_of(db, db.enqueue(NewJob::new(Pay(0)).keep_result())).await, 50);
        wait_until("the count", || engine.stats().finished == 1);
        assert_eq!((db.effects(), engine.stats().conflicts, db.counts().total()), (vec![5], 0, 0));

        let dead = db.enqueue(NewJob::new(Pay(0)).retry("R3/PT0.01S".parse().unwrap()));
        assert_mentions(&db.await_dead(dead).failures[2].message, &["returned Ok", "not committed"]);
    });
}

fn a_step_takes_effect_once_whatever_becomes_of_its_first_transactions(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let handler = Handler::workflow(move |Pay(_), flow: Workflow| async move {
            let first = flow.step("clumsy", |context| pay_clumsily(driver, context)).await?;
            flow.sleep("for a replay", Duration::from_millis(1)).await?;
            let step =
                |n| flow.step("parallel", move |context| async move { pay(driver, &context, n).await });
            Ok(first + flow.all([7, 8, 9].map(step)).await?.iter().sum::<u32>())
        });
        let _engine = open(db, [handler]).await;
        assert_eq!(value_of(db, db.enqueue(NewJob::new(Pay(0)).keep_result())).await, 50 + 70 + 80 + 90);
        assert_eq!(db.effects(), [5, 7, 8, 9]);
    });
}

fn a_stale_owner_or_a_cancelled_job_changes_nothing_even_if_it_commits(db: &Db) {
    with_each_driver(db, async |db, driver| {
        for (is_step, is_cancelled) in [(false, false), (false, true), (true, false), (true, true)] {
            let [started, gate, refused] = [0; 3].map(|_| &*Box::leak(Box::new(Semaphore::new(0))));
            let starts = &*Box::leak(Box::new(AtomicU32::new(0)));
            // The work is spawned, so that the engine cannot drop it when it hears of the takeover.
            let careless = move |context: Context| async move {
                let work = tokio::spawn(async move {
                    let start = starts.fetch_add(1, SeqCst) + 1;
                    started.add_permits(1);
                    drop(gate.acquire().await);
                    let mut session = driver.begin_with_effect(start).await;
                    let result = session.complete(&context, start).await;
                    _ = session.end(true).await;
                    result.inspect_err(|_| refused.add_permits(1))
                });
                work.await?
            };
            let handler = match is_step {
                true => Handler::workflow(move |Pay(_), flow: Workflow| flow.step("pay", careless)),
                false => Handler::asynchronous_with_result(move |Pay(_), context| careless(context)),
            };
            db.sql("DELETE FROM {}effects");
            let (id, engine) = (db.enqueue(NewJob::new(Pay(0)).keep_result()), open(db, [handler]).await);
            started.acquire().await.unwrap().forget();
            match is_cancelled {
                true => assert!(db.client().jobs().cancel(id).unwrap()),
                false => db.sql("UPDATE {}jobs SET lock_version = lock_version + 1, locked_until = 0"),
            }
            gate.add_permits(1);
            refused.acquire().await.unwrap().forget();
            match db.client().wait_for_async::<u32>(id, PATIENCE).await {
                Err(Error::JobCancelled(_)) if is_cancelled => assert_eq!(db.effects(), [0; 0]),
                result => assert_eq!((result.unwrap(), db.effects(), is_cancelled), (2, vec![2], false)),
            }
            assert!(engine.shutdown_async().await.is_clean());
        }
    });
}

fn keys_joins_children_and_timers_go_on_from_a_completed_job(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let handler = Handler::asynchronous_with_result(move |Pay(n), context| async move {
            pay(driver, &context, n).await
        });
        let parent =
            Handler::workflow(|Pay(n), flow: Workflow| flow.run::<u32>("child", Pay(n))).for_type("parent");
        let engine = open(db, [handler, parent]).await;
        let keyed =
            db.enqueue_many([1, 2, 3].map(|n| NewJob::new(Pay(n)).exclusive("key").unique(n.to_string())));
        let join = db.enqueue(NewJob::new(Pay(4)).after_all(keyed).tenant("acme").keep_result());
        let parent = db.enqueue(NewJob::from_json("parent", "5").keep_result());
        db.client()
            .timers()
            .create(NewTimer::new(Pay(6), "R2/PT1S".parse::<Schedule>().unwrap()).missed(fusee::Missed::All))
            .unwrap();
        assert_eq!([value_of(db, join).await, value_of(db, parent).await], [40, 50]);
        wait_until("the firings", || engine.stats().finished == 8);
        assert_eq!(db.effects(), [1, 2, 3, 4, 5, 6, 6]);
    });
}

fn a_step_that_is_dropped_as_it_commits_is_found_by_a_replay(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let handler = Handler::workflow(move |Pay(n), flow: Workflow| async move {
            let hanging = move |context: Context| async move {
                pay(driver, &context, n).await?;
                std::future::pending::<JobResult<u32>>().await
            };
            let timed_out =
                flow.step("timed out", hanging).timeout(Duration::from_secs(2)).retry(RetryPolicy::never());
            // Its ending is committed before the sleep's, so it must win in every replay too.
            let raced = flow.step("raced", hanging);
            let sleep = async { flow.sleep("sleep", Duration::from_secs(2)).await.map(|()| 0) };
            Ok(timed_out.await? + flow.race(raced.timeout(Duration::from_secs(4)), sleep).await?)
        });
        let _engine = open(db, [handler]).await;
        let value = value_of(db, db.enqueue(NewJob::new(Pay(1)).keep_result())).await;
        assert!(
            [(20, vec![1, 1]), (10, vec![1])].contains(&(value, db.effects())),
            "{value} {:?}",
            db.effects()
        );
    });
}

fn a_completion_that_cannot_be_fenced_is_refused(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let handler = Handler::asynchronous(move |Pay(n), context| async move {
            let mut session = driver.open(n > 0).await;
            session.complete(&context, n).await?;
            session.complete(&context, n).await.map(drop)
        });
        let batch = Handler::asynchronous_batch(
            2,
            Duration::ZERO,
            move |jobs: Vec<fusee::BatchJob<Blank>>| async move {
                driver.begin().await.complete(&jobs[0].context, 0).await.map(drop)
            },
        );
        let _engine = open(db, [handler, batch.for_type("batch")]).await;
        let jobs = [NewJob::new(Pay(0)), NewJob::new(Pay(1)), NewJob::from_json("batch", "null")];
        for (job, cause) in jobs.into_iter().zip(["no open transaction", "one try", "only an async step"]) {
            let id = db.enqueue(job.retry(RetryPolicy::never()));
            assert_mentions(&db.await_dead(id).failures[0].message, &[cause]);
        }
    });
}

fn the_example_sells_what_is_in_stock(db: &Db) {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_fusee")).with_file_name("examples/checkout");
    let mut command = std::process::Command::new(program);
    let mut process = Process::spawn(db, "checkout", command.current_dir(db.folder()).env("PORT", "0"));
    let url = process.read_line().replace("Listening on ", "") + "/orders";
    for (status, text) in [(200, r#""left_in_stock":1"#), (200, r#""left_in_stock":0"#), (409, "sold out")] {
        let reply = send("POST", &url, &[("content-type", "application/json")], r#"{"item": "lamp"}"#);
        assert_eq!(reply.status, status, "{}", reply.text);
        assert_mentions(reply.text, &[text]);
    }
}
