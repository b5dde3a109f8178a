//! The client's calls in the caller's async transaction.

use fusee::{
    Action, Error, Handler, Job, JobFilter, JobId, JobState, NewJob, NewTimer, RetryPolicy, Schedule, Signal,
    Subscription, Workflow,
};

use super::*;
use crate::support::script::{Blank, blocking, many};
use crate::support::{QUICK_POLLS, assert_mentions};

crate::tests! {
    all: [
        jobs_of_every_kind_commit_and_roll_back_with_the_transaction,
        a_cancellation_and_a_signal_wait_for_the_commit,
        a_refusal_leaves_the_transaction_usable,
        a_call_outside_a_transaction_commits_by_itself,
        a_call_that_is_dropped_at_any_statement_leaves_all_or_nothing,
    ],
    servers: [a_connection_to_another_kind_of_database_is_refused],
}

const HOUR: Duration = Duration::from_secs(3600);
const ODD_TEXT: &str = "ü 🦀 ' \" \\ ? $1 {jobs}";

#[derive(serde::Serialize, serde::Deserialize)]
struct Waiter;

impl Job for Waiter {
    const TYPE: &str = "waiter";
}

/// Uses each option of a job once, and returns the ids.
async fn enqueue_every_kind(within: &mut AsyncWithin<'_>) -> Vec<JobId> {
    let job = || NewJob::from_json("other", serde_json::json!(ODD_TEXT).to_string());
    let first = within.enqueue(job()).await.unwrap();
    let jobs = [
        job().queue("slow").priority(-7).after(HOUR).retry(RetryPolicy::never()).metadata("note", ODD_TEXT),
        job().at(chrono::Utc::now() + HOUR).tenant("acme").keep_result(),
        job().exclusive("key").business_key(ODD_TEXT),
        job().exclusive_in_strict_order("strict").on_dead(Blank),
        job().unique("unique"),
        job().unique_replacing("replacing"),
        job().debounce("debounced", HOUR, 2 * HOUR),
        job().after_all([first]),
    ];
    let mut ids = [vec![first], within.enqueue_many(jobs).await.unwrap()].concat();
    assert_eq!(within.enqueue(job().unique("unique")).await.unwrap(), ids[5]);
    assert_eq!(within.enqueue(job().unique_replacing("replacing")).await.unwrap(), ids[6]);
    ids.extend(within.enqueue_many(many(blocking, 0..300, &[])).await.unwrap());
    ids.extend(within.topics().publish("news", Blank).await.unwrap());
    ids.push(within.timers().create(NewTimer::new(Blank, Schedule::after(HOUR))).await.unwrap());
    ids
}

fn jobs_of_every_kind_commit_and_roll_back_with_the_transaction(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let declares = db.builder("a", &[("jobExecutorStarter.startOnSystemStartup", "false")]);
        declares.subscription(Subscription::new("reader", "news")).open_async().await.unwrap();
        let all = async || db.client().jobs_async().find(&JobFilter::default(), None, 1000).await.unwrap();
        for commits in [false, true] {
            let mut session = driver.begin_with_effect(1).await;
            let mut within = session.within(db.client());
            let ids = enqueue_every_kind(&mut within).await;
            assert_eq!(
                within.jobs().get(ids[3]).await.unwrap().unwrap().business_key.as_ref().unwrap().as_str(),
                ODD_TEXT
            );
            assert!(all().await.is_empty());
            session.end(commits).await.unwrap();
            assert_eq!((all().await.len(), db.effects().len()), if commits { (311, 1) } else { (0, 0) });
            if commits {
                let job = db.job(ids[1]);
                assert_eq!((job.queue.as_str(), job.priority, job.state), ("slow", -7, JobState::Scheduled));
                assert_eq!(job.metadata["note"], ODD_TEXT);
                assert_eq!(serde_json::from_str::<String>(&job.payload).unwrap(), ODD_TEXT);
                assert_eq!(db.job(ids[2]).tenant.as_ref().unwrap().as_str(), "acme");
                assert_eq!(db.state(ids[8]), Some(JobState::Waiting));
            }
        }
    });
}

fn a_cancellation_and_a_signal_wait_for_the_commit(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let waiter = Handler::workflow(async |Waiter, flow: Workflow| flow.signal::<u32>("go").await);
        let engine = db.builder("a", &QUICK_POLLS).handler(waiter).open_async().await.unwrap();
        let (client, later) = (engine.client(), db.enqueue(NewJob::new(Blank).after(HOUR).keep_result()));
        let workflow = client.enqueue_async(NewJob::new(Waiter).keep_result()).await.unwrap();
        for (number, commits) in [(1, false), (2, true)] {
            assert_eq!(db.state(later), Some(JobState::Scheduled));
            let mut session = driver.begin().await;
            let mut within = session.within(client);
            assert!(within.jobs().cancel(later).await.unwrap());
            assert!(within.signal(workflow, Signal::new("go", number).once("key")).await.unwrap());
            assert!(!within.signal(workflow, Signal::new("go", 9).once("key")).await.unwrap());
            session.end(commits).await.unwrap();
        }
        assert_eq!(client.wait_for_async::<u32>(workflow, PATIENCE).await.unwrap(), 2);
        assert!(matches!(client.wait_for_async::<()>(later, PATIENCE).await, Err(Error::JobCancelled(_))));
        engine.shutdown_async().await;
    });
}

fn a_refusal_leaves_the_transaction_usable(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let gone = db.enqueue(Blank);
        assert!(db.client().jobs().cancel(gone).unwrap());
        let mut session = driver.begin_with_effect(1).await;
        let mut within = session.within(db.client());
        assert!(matches!(within.enqueue(NewJob::from_json("x", "{")).await, Err(Error::Invalid(_))));
        assert!(matches!(within.signal(gone, Signal::new("go", ())).await, Err(Error::NotFound(_))));
        assert!(matches!(within.jobs().apply(gone, Action::Cancel).await, Err(Error::NotFound(_))));
        let id = within.enqueue(Blank).await.unwrap();
        session.end(true).await.unwrap();
        assert_eq!((db.state(id), db.effects()), (Some(JobState::Ready), vec![1]));
    });
}

fn a_call_outside_a_transaction_commits_by_itself(db: &Db) {
    with_each_driver(db, async |db, driver| {
        let mut session = driver.open(false).await;
        let mut within = session.within(db.client());
        let plain = within.enqueue(Blank).await.unwrap();
        let keyed = within.enqueue(NewJob::new(Blank).unique("key")).await.unwrap();
        assert!(within.jobs().cancel(plain).await.unwrap());
        assert_eq!([plain, keyed].map(|id| db.state(id)), [None, Some(JobState::Ready)]);
    });
}

/// The call is polled a number of times and dropped, and the caller commits all the same.
fn a_call_that_is_dropped_at_any_statement_leaves_all_or_nothing(db: &Db) {
    with_each_driver(db, async |db, driver| {
        // sqlx's MySQL connection hangs after any query of anyone's is dropped while it is being prepared.
        if driver.kind == Kind::Sqlx && db.flavor.mysql_like() {
            return;
        }
        for (round, polls) in (2..).map(|round| (round, round / 2)) {
            let (key, mut session) = (format!("key {round}"), driver.begin_with_effect(round).await);
            let jobs =
                [NewJob::new(Blank).unique(&key).business_key(&key), NewJob::new(Blank).exclusive(&key)];
            let has_ended = {
                let mut within = session.within(db.client());
                let (mut call, mut left) = (std::pin::pin!(within.enqueue_many(jobs)), polls);
                let has_ended = std::future::poll_fn(|context| match call.as_mut().poll(context) {
                    std::task::Poll::Pending if left > 1 => {
                        left -= 1;
                        std::task::Poll::Pending
                    }
                    poll => std::task::Poll::Ready(poll.is_ready()),
                })
                .await;
                // In every other round, the statement that is under way has been answered by the time of the drop.
                tokio::time::sleep(Duration::from_millis(20) * (round % 2)).await;
                has_ended
            };
            let before = db.counts().total();
            let is_committed = session.end(true).await.is_ok();
            let (stored, has_effect) = (db.counts().total() - before, db.effects().contains(&round.into()));
            assert!(stored == 2 || stored == 0 && !has_ended, "{stored} jobs after {polls} polls");
            assert_eq!(has_effect, is_committed, "after {polls} polls");
            assert_eq!(db.violations(), [""; 0], "after {polls} polls");
            if has_ended {
                return assert!(polls > 3, "it took only {polls} polls");
            }
        }
    });
}

fn a_connection_to_another_kind_of_database_is_refused(db: &Db) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let pool = sqlx::SqlitePool::connect("sqlite::memory:").await.unwrap();
        let mut transaction = pool.begin().await.unwrap();
        let refusal = db.client().within_async(&mut transaction).enqueue(Blank).await.unwrap_err();
        assert_mentions(refusal, &["connection type is SQLite's"]);
    });
}
