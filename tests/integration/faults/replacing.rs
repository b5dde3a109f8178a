//! `unique_replacing` and debouncing, on a job that an instance holds. The last payload always runs.

use std::time::{Duration, Instant};

use fusee::{Action, JobFilter, JobState, NewJob};

use crate::cli::exits_with;
use crate::support::journal::Mark;
use crate::support::process::fusee;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_locked_job_that_has_not_started_is_replaced_in_place,
        a_started_job_gets_one_successor_after_it_finishes,
        updates_without_pause_do_not_keep_a_debounced_job_from_running,
        the_command_debounces,
        a_replacement_brings_its_business_key_and_its_follow_up,
        a_started_job_gets_one_successor_after_it_dies,
        a_started_job_gets_one_successor_after_it_is_cancelled,
    ],
    servers: [an_open_replacement_holds_up_no_other_key],
    postgres: [a_handler_outwaits_an_open_transaction_that_does_not_wait_for_it],
}

const HOUR: Duration = Duration::from_secs(3600);

fn replacing(n: u32, steps: &[Step]) -> NewJob {
    blocking(n, steps).unique_replacing("index")
}

fn a_locked_job_that_has_not_started_is_replaced_in_place(db: &Db) {
    let engine = db.engine(&[(CORE, "1"), (MAX, "1"), (BATCH, "10"), (WAIT, "2000")]);
    db.warm_up();
    let ids = db.enqueue_many([blocking(0, &[Step::Gate]), replacing(1, &[])]);
    db.journal.await_starts(1);
    wait_until("the job to be queued", || engine.stats().queued == 1);
    assert_eq!([2, 3].map(|n| db.enqueue(replacing(n, &[]))), [ids[1]; 2]);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 3]);
    assert_eq!(db.journal.starts_of(3)[0].id, ids[1]);
}

fn updates_without_pause_do_not_keep_a_debounced_job_from_running(db: &Db) {
    let _engines = ["a", "b"].map(|name| db.builder(name, &QUICK_POLLS).open().unwrap());
    let (quiet, longest_wait) = (Duration::from_millis(200), Duration::from_millis(300));
    let mut updates = 0;
    let began = Instant::now();
    while db.journal.order().len() < 3 {
        assert!(began.elapsed() < Duration::from_secs(60), "the job has not run");
        updates += 1;
        db.enqueue(blocking(updates, &[Step::Sleep(30)]).debounce("index", quiet, longest_wait));
    }
    db.await_jobs_left(0);
    let order = db.journal.order();
    assert!(order.is_sorted_by(|a, b| a < b) && order.last() == Some(&updates), "{order:?} of {updates}");
    assert!(order.len() as u128 <= began.elapsed().as_millis() / quiet.as_millis(), "{order:?}");
}

fn the_command_debounces(db: &Db) {
    let enqueue = |payload: &str, options: &str| {
        let mut command = fusee(db, &[]);
        command.args(["enqueue", "index", payload, "--unique=index"]).args(options.split(' '));
        command
    };
    let first = db.enqueue(NewJob::from_json("index", "1").debounce("index", HOUR, HOUR));
    let due_at = db.job(first).info.due_at;
    exits_with(2, &mut enqueue("2", "--debounce=1h --longest-wait=1m"));
    exits_with(0, &mut enqueue("3", "--debounce=2h --longest-wait=3h"));
    assert_eq!((db.job(first).info.due_at, &*db.job(first).payload), (due_at, "3"));
    exits_with(0, &mut enqueue("4", "--debounce=2h"));
    assert!(db.job(first).info.due_at >= due_at + HOUR);
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Finishes,
    Dies,
    IsCancelled,
}

fn a_started_job_gets_one_successor_after_it_finishes(db: &Db) {
    replace_a_started_job(db, Ending::Finishes);
}

fn a_started_job_gets_one_successor_after_it_dies(db: &Db) {
    replace_a_started_job(db, Ending::Dies);
}

fn a_started_job_gets_one_successor_after_it_is_cancelled(db: &Db) {
    replace_a_started_job(db, Ending::IsCancelled);
}

fn replace_a_started_job(db: &Db, ending: Ending) {
    let dies = ending == Ending::Dies;
    let steps = [Step::StubbornGate, Step::GiveUp];
    let first = db.enqueue(replacing(0, if dies { &steps } else { &steps[..1] }));
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(1);
    let successor = db.enqueue(replacing(1, &[]));
    assert_ne!(successor, first);
    assert_eq!(db.enqueue(replacing(2, &[])), successor);
    if ending == Ending::IsCancelled {
        assert!(db.client().jobs().cancel(first).unwrap());
    }
    db.let_instances_look();
    assert_eq!(db.enqueue(replacing(3, &[])), successor);
    db.let_instances_look();
    assert_eq!(db.state(successor), Some(JobState::Waiting));

    db.journal.open_gate();
    db.await_jobs_left(dies.into());
    let events = Vec::from_iter(db.journal.events().iter().map(|event| (event.n, event.mark)));
    assert_eq!(events, [(0, Mark::Started), (0, Mark::Ended), (3, Mark::Started), (3, Mark::Ended)]);
    assert_eq!(db.journal.starts_of(3)[0].id, successor);
    assert_eq!(db.state(first), dies.then_some(JobState::Dead));
}

fn an_open_replacement_holds_up_no_other_key(db: &Db) {
    db.keep_to_one_node();
    let engine = db.engine(&[]);
    db.enqueue(transactional(0, &[Step::Gate]).unique_replacing("index"));
    db.journal.await_starts(1);
    let mut caller = db.connect();
    caller.begin();
    caller.enqueue(db.client(), vec![replacing(1, &[])]).unwrap();
    db.enqueue(blocking(2, &[]).unique("other").business_key("7"));
    db.journal.open_gate();
    wait_until("the job with the other key", || engine.stats().finished == 1);
    caller.end(true);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order().last(), Some(&1));
}

fn a_handler_outwaits_an_open_transaction_that_does_not_wait_for_it(db: &Db) {
    let _engine = db.engine(&[]);
    let id = db.enqueue(transactional(0, &[Step::Gate]));
    db.journal.await_starts(1);
    let mut caller = db.connect();
    caller.begin();
    caller.within(db.client()).jobs().apply(id, fusee::Action::SetPriority(1)).unwrap();
    db.journal.open_gate();
    // The handler asks whether it holds anyone up once it has waited for a second.
    let has_asked =
        "SELECT pid::bigint AS n FROM pg_stat_activity WHERE query LIKE 'SELECT count(*) FROM pg_locks%'";
    wait_until("the handler to wait on", || !db.numbers(has_asked).is_empty());
    caller.end(true);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0]);
}

fn a_replacement_brings_its_business_key_and_its_follow_up(db: &Db) {
    let update = |n: u32| blocking(n, &[Step::GiveUp]).debounce("key", HOUR, 2 * HOUR);
    let id = db.enqueue(update(0).business_key("old").on_dead(blocking(10, &[])));
    assert_eq!(db.enqueue(update(1).business_key("new").on_dead(blocking(11, &[]))), id);
    assert_eq!(db.enqueue(update(2)), id);
    let found = |key: &str| {
        let filter = JobFilter { business_key: key.parse().ok(), ..JobFilter::default() };
        db.client().jobs().find(&filter, None, 9).unwrap().len()
    };
    assert_eq!([found("old"), found("new")], [0, 1]);
    db.client().jobs().apply(id, Action::RunNow).unwrap();
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(2);
    assert_eq!(db.journal.order(), [2, 11]);
}
