//! Transactional jobs that share a commit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use diesel::Connection;
use diesel::connection::SimpleConnection;
use fusee::{Context, Engine, Handler, Job, JobError, JobResult, JobState, NewJob, RetryPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::support::connection::with_connection_type;
use crate::support::script::blocking;
use crate::support::*;

crate::tests! {
    all: [no_job_suffers_for_a_neighbour],
    servers: [
        a_job_that_is_cancelled_before_the_shared_commit_leaves_no_writes,
        a_job_whose_row_is_held_holds_up_no_neighbour,
    ],
    postgres: [
        queued_jobs_share_a_transaction_only_if_their_handler_says_so,
        a_deferred_constraint_or_an_ignored_error_fails_only_its_own_job,
        a_job_that_gives_up_over_a_neighbours_state_is_called_again,
    ],
    sqlite: [only_a_transactional_handler_can_share_commits, no_job_finishes_after_an_ignored_rollback],
}

const JOBS: i64 = 200;

#[derive(Serialize, Deserialize)]
struct Item(i64);

impl Job for Item {
    const TYPE: &str = "item";
}

/// Runs SQL on the job's connection, inside a nested transaction if the flag says so. `PANIC` panics there.
type Execute<'a> = &'a mut dyn FnMut(&str, bool) -> JobResult;

/// A handler that writes its job's number to the `effects` table and then does `work`, with the numbers of its calls.
fn handler(
    db: &Db,
    work: impl Fn(i64, &Context, Execute<'_>) -> JobResult + Send + Sync + 'static,
) -> (Handler, Arc<Mutex<Vec<i64>>>) {
    let (calls, insert) = (Arc::<Mutex<Vec<_>>>::default(), db.expand("INSERT INTO {}effects VALUES "));
    let recorded = calls.clone();
    let handler = with_connection_type!(db.url, C => {
        Handler::transactional_with_result(move |Item(n), connection: &mut C, context| {
            recorded.lock().push(n);
            connection.batch_execute(&format!("{insert}({n})"))?;
            let run = |connection: &mut C, sql: &str| match sql {
                "PANIC" => std::panic::resume_unwind(Box::new("kaboom")),
                _ => connection.batch_execute(sql),
            };
            work(n, context, &mut |sql, is_nested| match is_nested {
                true => Ok(connection.transaction(|connection| run(connection, sql))?),
                false => Ok(run(connection, sql)?),
            })?;
            Ok(n)
        })
    });
    (handler.retry(RetryPolicy::never()), calls)
}

/// With one worker and large claims, the queue has company for each job.
fn start(db: &Db, handler: Handler) -> Engine {
    db.builder("a", &[(CORE, "1"), (MAX, "1"), (BATCH, "100")]).handler(handler).open().unwrap()
}

fn all_but(missing: &[i64]) -> Vec<i64> {
    (0..JOBS).filter(|n| !missing.contains(n)).collect()
}

fn no_job_suffers_for_a_neighbour(db: &Db) {
    let (handler, calls) = handler(db, |n, _, execute| match n {
        50 => Err("its own fault".into()),
        70 => execute("SELECT 1 FROM nowhere", false),
        90 => execute("PANIC", false),
        110 => execute("PANIC", true),
        130 => Err(JobError::snooze(Duration::from_secs(3600))),
        150 => Err(JobError::give_up("hopeless")),
        _ => Ok(()),
    });
    let item = |n| match n % 7 {
        3 => vec![NewJob::new(Item(n)).exclusive(format!("key {n}")).keep_result()],
        5 => vec![NewJob::new(Item(n)), blocking(0, &[])],
        _ => vec![NewJob::new(Item(n))],
    };
    let mut ids = Vec::new();
    (0..JOBS).for_each(|n| ids.push(db.enqueue_many(item(n))[0]));
    let _engine = start(db, handler.share_commits());
    for (n, error) in
        [(50, "its own fault"), (70, "nowhere"), (90, "kaboom"), (110, "kaboom"), (150, "hopeless")]
    {
        let dead = db.await_dead(ids[n]);
        assert_mentions(&dead.failures[0].message, &[error]);
        assert_eq!(dead.failures.len(), 1);
    }
    db.await_jobs_left(6);
    wait_until("the snooze", || db.state(ids[130]) == Some(JobState::Scheduled));
    assert_eq!(db.effects(), all_but(&[50, 70, 90, 110, 130, 150]));
    assert_eq!(db.client().wait_for::<i64>(ids[143], None).unwrap(), 143);
    // A savepoint spares the neighbours a second call. Only a panic inside a nested transaction does not.
    // Jobs with keys start later, and so may be in any company.
    let is_early = |n: &i64| *n < 50 && n % 7 != 3;
    assert_eq!(
        Vec::from_iter(calls.lock().iter().copied().filter(is_early)),
        Vec::from_iter((0..50).filter(is_early))
    );
}

fn a_job_that_is_cancelled_before_the_shared_commit_leaves_no_writes(db: &Db) {
    let client = db.client().clone();
    let (handler, calls) = handler(db, move |n, context, _| {
        assert!(n != 100 || client.jobs().cancel(context.id())?);
        Ok(())
    });
    db.enqueue_many((0..JOBS).map(Item));
    let _engine = start(db, handler.share_commits());
    db.await_jobs_left(0);
    assert_eq!(db.effects(), all_but(&[100]));
    assert_eq!(calls.lock().iter().filter(|&&n| n == 100).count(), 1);
}

fn a_job_whose_row_is_held_holds_up_no_neighbour(db: &Db) {
    db.keep_to_one_node();
    let holder = Arc::new(Mutex::new(db.connect()));
    holder.lock().begin();
    let (client, holding) = (db.client().clone(), holder.clone());
    let (handler, _) = handler(db, move |n, context, _| {
        if n == 100 {
            holding.lock().within(&client).jobs().cancel(context.id())?;
        }
        Ok(())
    });
    db.enqueue_many((0..JOBS).map(Item));
    // With this timeout, a wait for the row would outlast the test.
    let settings = [(CORE, "2"), (MAX, "2"), (BATCH, "100"), ("fusee.dataSource.timeout", "PT1H")];
    let _engine = db.builder("a", &settings).handler(handler.share_commits()).open().unwrap();
    wait_until("the other jobs", || db.effects() == all_but(&[100]));
    holder.lock().end(true);
    db.await_jobs_left(0);
    assert_eq!(db.effects(), all_but(&[100]));
}

fn queued_jobs_share_a_transaction_only_if_their_handler_says_so(db: &Db) {
    db.sql("CREATE TABLE {}transactions (n bigint)");
    let [alone, shared] = [false, true].map(|shares| {
        db.sql("DELETE FROM {}transactions");
        let note = db.expand("INSERT INTO {}transactions VALUES (txid_current())");
        let (handler, _) = handler(db, move |_, _, execute| execute(&note, false));
        db.enqueue_many((0..JOBS).map(Item));
        let _engine = start(db, if shares { handler.share_commits() } else { handler });
        db.await_jobs_left(0);
        BTreeSet::from_iter(db.numbers("SELECT n FROM {}transactions")).len()
    });
    assert!(alone == JOBS as usize && shared < alone, "{alone} and {shared} transactions");
}

fn a_deferred_constraint_or_an_ignored_error_fails_only_its_own_job(db: &Db) {
    db.sql("CREATE TABLE {}names (n bigint UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO {}names VALUES (1)");
    let clash = db.expand("INSERT INTO {}names VALUES (1)");
    let (handler, _) = handler(db, move |n, _, execute| match n {
        80 => execute(&clash, false),
        160 => execute("SELECT 1 / 0", false).or(Ok(())),
        _ => Ok(()),
    });
    let ids = db.enqueue_many((0..JOBS).map(Item));
    let _engine = start(db, handler.share_commits());
    [80, 160]
        .into_iter()
        .for_each(|n| assert_mentions(&db.await_dead(ids[n]).failures[0].message, &["commit failed"]));
    db.await_jobs_left(2);
    assert_eq!(db.effects(), all_but(&[80, 160]));
}

fn no_job_finishes_after_an_ignored_rollback(db: &Db) {
    db.sql("CREATE TABLE {}names (n INTEGER UNIQUE); INSERT INTO {}names VALUES (1)");
    let clash = db.expand("INSERT OR ROLLBACK INTO {}names VALUES (1)");
    let (handler, _) =
        handler(db, move |n, _, execute| if n == 80 { execute(&clash, false).or(Ok(())) } else { Ok(()) });
    let ids = db.enqueue_many((0..JOBS).map(Item));
    let _engine = start(db, handler.share_commits());
    db.await_dead(ids[80]);
    db.await_jobs_left(1);
    assert_eq!(db.effects(), all_but(&[80]));
}

fn a_job_that_gives_up_over_a_neighbours_state_is_called_again(db: &Db) {
    let (handler, _) = handler(db, |_, _, execute| {
        let check = "SELECT 1 / (coalesce(current_setting('app.user', true), '') = '')::int; SET LOCAL \"app.user\" = 'ada'";
        execute(check, false).map_err(|_| JobError::give_up("another user's transaction"))
    });
    db.enqueue_many((0..JOBS).map(Item));
    let _engine = start(db, handler.share_commits());
    db.await_jobs_left(0);
    assert_eq!(db.effects(), all_but(&[]));
}

fn only_a_transactional_handler_can_share_commits(db: &Db) {
    let handler = Handler::blocking(|Item(_), _| Ok(())).share_commits();
    assert_mentions(db.builder("a", &[]).handler(handler).open().err().unwrap(), &["item", "share commits"]);
}
