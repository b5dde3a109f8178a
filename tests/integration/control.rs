//! Exclusive and unique keys, joins and follow-ups.

use std::time::Duration;

use fusee::{Action, Error, JobState, NewJob, RetryPolicy};
use rustix::process::Signal;

use crate::support::journal::Mark;
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        jobs_of_one_key_run_one_at_a_time_in_order_on_any_instance,
        the_next_job_of_a_key_waits_for_no_poll,
        a_key_passes_only_to_a_job_that_may_run_here,
        a_long_line_on_a_key_starves_no_other_job,
        keys_stay_in_order_while_instances_are_killed,
        only_strict_order_keeps_the_key_through_retries_and_death,
        a_dead_holder_frees_its_key_and_leaves_its_follow_up,
        a_unique_key_returns_or_replaces_the_unfinished_job,
        a_cancelled_job_gives_up_its_unique_key_while_it_still_runs,
        callers_that_race_for_a_unique_key_store_one_job,
        a_join_starts_once_after_all_of_its_jobs,
        a_join_dies_with_a_dead_or_cancelled_job,
        a_suspended_join_remembers_a_cancelled_job,
        a_job_passes_a_backlog_that_is_blocked_in_every_way,
        a_handler_passes_its_unique_key_to_its_successor,
    ],
    postgres: [the_next_job_of_a_key_is_locked_as_the_last_one_finishes],
    servers: [
        a_late_commit_for_a_key_or_a_join_still_runs,
        an_open_transaction_on_a_join_or_a_unique_key_holds_up_no_other_outcome,
    ],
    postgres: [a_handler_that_is_passing_its_key_on_can_be_cancelled],
}

const HOUR: Duration = Duration::from_secs(3600);
const QUICK: [Setting<'_>; 3] = [(WAIT, "50"), (TIMER_WAIT, "50"), (LOCK, "3500")];

fn keyed(n: u32, steps: &[Step]) -> NewJob {
    blocking(n, steps).exclusive("order")
}

fn jobs_of_one_key_run_one_at_a_time_in_order_on_any_instance(db: &Db) {
    let job = |n: u32| EACH_KIND[n as usize % 3](n, &[Step::Sleep(2)]).exclusive("order");
    db.enqueue_many((1..30).map(job));
    db.enqueue(job(0).priority(1));
    let _engines = ["a", "b", "c"].map(|name| db.builder(name, &QUICK[..2]).open().unwrap());
    (30..40).for_each(|n| _ = db.enqueue(job(n)));
    db.await_jobs_left(0);
    assert_eq!((db.journal.order(), db.journal.most_at_once()), (Vec::from_iter(0..40), 1));
}

fn the_next_job_of_a_key_waits_for_no_poll(db: &Db) {
    let engine = db.engine(&[(WAIT, "3600000"), (TIMER_WAIT, "3600000")]);
    engine
        .client()
        .enqueue_many((0..9).map(|n| EACH_KIND[n as usize % 3](n, &[]).exclusive("order")))
        .unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), Vec::from_iter(0..9));
}

fn the_next_job_of_a_key_is_locked_as_the_last_one_finishes(db: &Db) {
    db.enqueue_many((0..100).map(|n| keyed(n, &[])));
    let engine = db.engine(&NO_POLLING);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), Vec::from_iter(0..100));
    assert!(engine.stats().claims < 10, "{:?}", engine.stats());
}

fn a_key_passes_only_to_a_job_that_may_run_here(db: &Db) {
    let barred = [
        NewJob::from_json("unknown", "{}"),
        blocking(9, &[]).queue("stopped"),
        blocking(9, &[]).queue("theirs"),
    ];
    let lines =
        (0..).zip(barred).map(|(n, next)| [blocking(n, &[]), next].map(|job| job.exclusive(n.to_string())));
    let ids = db.enqueue_many(lines.flatten());
    let _engine = db.engine(&[
        ("fusee.listenerPort.p.destination", "stopped"),
        ("fusee.listenerPort.p.initialState", "stopped"),
        ("fusee.queues", "default, stopped"),
    ]);
    wait_until("the keys to pass", || [1, 3, 5].iter().all(|&at| db.job(ids[at]).state == JobState::Ready));
    db.journal.assert_each_started_once(0..3);
}

fn a_long_line_on_a_key_starves_no_other_job(db: &Db) {
    db.enqueue_many((1..200).map(|n| keyed(n, &[Step::Sleep(150)])));
    let engine = db.engine(&[(CORE, "1"), (MAX, "1")]);
    db.journal.await_starts(2);
    engine.client().enqueue(blocking(0, &[])).unwrap();
    let started = db.journal.order().len();
    let place = wait_for("the other job", || db.journal.order().iter().position(|&n| n == 0));
    assert!(place <= started + 25, "{} jobs of the key went first", place - started);
}

/// A kill may repeat a job, but never one that the next on its key has followed.
fn keys_stay_in_order_while_instances_are_killed(db: &Db) {
    const KEYS: u32 = 100;
    let endless = RetryPolicy::forever(Duration::from_millis(50));
    let job = |n| blocking(n, &[Step::Sleep(2)]).exclusive((n % KEYS).to_string()).retry(endless.clone());
    db.enqueue_many((0..2000).map(job));
    let settings = [&QUICK[..], &[(BATCH, "100")]].concat();
    let mut instances = ["a", "b", "c", "d"].map(|name| Process::instance(db, name, &settings));
    for (seat, name) in ["e", "f", "g", "h"].into_iter().enumerate() {
        wait_until("more starts", || db.journal.order().len() > 300 * (seat + 1));
        instances[seat].signal(Signal::KILL);
        instances[seat] = Process::instance(db, name, &settings);
    }
    db.await_jobs_left(0);
    let (order, events) = (db.journal.order(), db.journal.events());
    for key in 0..KEYS {
        let mut starts: Vec<_> = order.iter().copied().filter(|n| n % KEYS == key).collect();
        starts.dedup();
        assert_eq!(starts, Vec::from_iter((key..2000).step_by(KEYS as usize)));
        let of_the_key = Vec::from_iter(events.iter().filter(|event| event.n % KEYS == key));
        for pair in of_the_key.windows(2) {
            let (last, next) = (pair[0], pair[1]);
            let is_alone = match (last.mark, next.mark) {
                (Mark::Started, Mark::Ended) => (last.n, &last.instance) == (next.n, &next.instance),
                // Only a killed instance leaves a run without an end, and that job then runs again.
                (Mark::Started, Mark::Started) => last.n == next.n && last.instance.as_str() < "e",
                (Mark::Ended, mark) => mark == Mark::Started,
            };
            assert!(is_alone, "two runs of one key overlap: {pair:?}");
        }
    }
}

fn only_strict_order_keeps_the_key_through_retries_and_death(db: &Db) {
    let _engine = db.engine(&QUICK);
    let patient = RetryPolicy::fixed(2, HOUR);
    db.enqueue_many([keyed(0, &[fail(1)]).retry(patient.clone()), keyed(1, &[Step::GiveUp]), keyed(2, &[])]);
    db.await_jobs_left(2);
    assert_eq!(db.journal.order(), [0, 1, 2]);

    let strict = |n, steps: &[Step]| blocking(n, steps).exclusive_in_strict_order("strict");
    let ids = db.enqueue_many([strict(3, &[fail(2)]).retry(patient.clone()), strict(4, &[])]);
    wait_until("the first failure", || db.job(ids[0]).attempts == 1);
    db.client().jobs().apply(ids[0], Action::RunNow).unwrap();
    db.await_dead(ids[0]);
    db.enqueue(keyed(5, &[]));
    db.await_jobs_left(4);
    assert_eq!(db.job(ids[1]).state, JobState::Waiting);
    db.client().jobs().apply(ids[0], Action::Delete).unwrap();
    db.await_jobs_left(2);
    assert_eq!(db.journal.order(), [0, 1, 2, 3, 3, 5, 4]);
}

fn a_dead_holder_frees_its_key_and_leaves_its_follow_up(db: &Db) {
    let last_attempt = at_most_once(0, &[Step::Gate]).exclusive("order").on_dead(keyed(3, &[]));
    let ids = db.enqueue_many([last_attempt, keyed(1, &[Step::Gate]), keyed(2, &[])]);
    for (starts, name) in [(1, "a"), (2, "b")] {
        let mut holder = Process::instance(db, name, &QUICK);
        db.journal.await_starts(starts);
        holder.signal(Signal::KILL);
        holder.await_exit();
    }
    db.journal.open_gate();
    let _heirs = ["c", "d"].map(|name| Process::instance(db, name, &QUICK));
    db.await_jobs_left(1);
    assert_eq!((db.journal.order(), db.job(ids[0]).state), (vec![0, 1, 1, 2, 3], JobState::Dead));
}

fn a_unique_key_returns_or_replaces_the_unfinished_job(db: &Db) {
    let ids = db.enqueue_many([0, 1, 0].map(|n| blocking(n, &[]).unique(format!("key {n}")).after(HOUR)));
    assert_eq!((ids[0], db.counts().total()), (ids[2], 2));
    assert_eq!(db.enqueue(blocking(2, &[]).unique("key 0")), ids[0]);
    assert_eq!(db.enqueue(blocking(3, &[Step::Gate, Step::GiveUp]).unique_replacing("key 0")), ids[0]);
    let _engine = db.engine(&QUICK);
    db.journal.await_starts(1);
    assert_eq!(db.enqueue(blocking(4, &[]).unique("key 0")), ids[0]);
    db.journal.open_gate();
    db.await_dead(ids[0]);
    let successor = db.enqueue(blocking(5, &[]).unique("key 0").after(HOUR));
    assert_ne!(successor, ids[0]);
    assert!(matches!(db.client().jobs().apply(ids[0], Action::Revive), Err(Error::Conflict(_))));
    db.client().jobs().apply(successor, Action::RunNow).unwrap();
    db.await_jobs_left(2);
    assert_ne!(db.enqueue(blocking(6, &[]).unique("key 0").after(HOUR)), successor);
    assert_eq!(db.journal.order(), [3, 5]);
}

fn a_cancelled_job_gives_up_its_unique_key_while_it_still_runs(db: &Db) {
    let _engine = db.engine(&QUICK);
    let doomed = db.enqueue(blocking(0, &[Step::StubbornGate]).unique("k"));
    db.journal.await_starts(1);
    db.client().jobs().apply(doomed, Action::Cancel).unwrap();
    let successor = db.enqueue(blocking(1, &[]).unique("k").after(HOUR));
    db.journal.open_gate();
    db.await_jobs_left(1);
    assert_eq!((successor == doomed, db.enqueue(blocking(2, &[]).unique("k"))), (false, successor));
}

fn callers_that_race_for_a_unique_key_store_one_job(db: &Db) {
    let (client, mut first) = (db.client(), db.connect());
    let job = || blocking(0, &[]).unique("invoice");
    first.begin();
    let rolled_back = first.enqueue(client, vec![job()]).unwrap()[0];
    let all_set = std::sync::Barrier::new(32);
    let mut ids: Vec<_> = std::thread::scope(|scope| {
        let call = || {
            all_set.wait();
            db.enqueue(job())
        };
        let callers: Vec<_> = (0..31).map(|_| scope.spawn(call)).collect();
        all_set.wait();
        first.end(false);
        callers.into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    ids.dedup();
    assert_eq!((ids.len(), db.counts().total()), (1, 1));
    assert_ne!(db.job(ids[0]).id, rolled_back);
}

fn a_join_starts_once_after_all_of_its_jobs(db: &Db) {
    let mut set = db.enqueue_many((0..2000).map(|_| Blank));
    set.extend(db.enqueue_many(one_of_each(&[Step::Gate])));
    let join = db.enqueue(blocking(3, &[]).after_all(set.clone()));
    let _engines = ["a", "b"].map(|name| db.builder(name, &QUICK[..2]).open().unwrap());
    // On SQLite, the transactional handler at the gate holds up every other write.
    db.journal.await_starts(if db.flavor.servers() { 3 } else { 1 });
    if db.flavor.servers() {
        db.await_jobs_left(4);
    }
    assert_eq!(db.job(join).state, JobState::Waiting);
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.enqueue(blocking(4, &[]).after_all(set));
    db.await_jobs_left(0);
    assert_eq!(db.journal.order()[3..], [3, 4]);
}

fn a_join_dies_with_a_dead_or_cancelled_job(db: &Db) {
    let set = db.enqueue_many([blocking(0, &[Step::GiveUp]), blocking(1, &[]).after(HOUR)]);
    let joins = [0, 1].map(|at| db.enqueue(blocking(9, &[]).after_all([set[at]]).on_dead(blocking(2, &[]))));
    assert_eq!([0; 2].map(|_| db.client().jobs().cancel(set[1]).unwrap()), [true, false]);
    let _engine = db.engine(&QUICK);
    for (join, cause) in joins.into_iter().zip(set) {
        assert_mentions(&db.await_dead(join).failures[0].message, &[&cause.to_string()]);
    }
    db.await_jobs_left(3);
    db.journal.assert_each_started_once([0, 2, 2]);
}

fn a_suspended_join_remembers_a_cancelled_job(db: &Db) {
    let member = db.enqueue(blocking(0, &[]).after(HOUR));
    let (join, mut jobs) = (db.enqueue(blocking(1, &[]).after_all([member])), db.client().jobs());
    jobs.apply(join, Action::Suspend).unwrap();
    jobs.apply(member, Action::Cancel).unwrap();
    let _engine = db.engine(&QUICK);
    wait_until("the resolver", || db.numbers("SELECT seq AS n FROM {}nudges").is_empty());
    jobs.apply(join, Action::Resume).unwrap();
    assert_mentions(&db.await_dead(join).failures[0].message, &[&member.to_string(), "cancelled"]);
    jobs.apply(join, Action::Revive).unwrap();
    db.await_jobs_left(0);
    assert_eq!((db.journal.order(), db.numbers("SELECT kind AS n FROM {}keys")), (vec![1], vec![]));
}

fn an_open_transaction_on_a_join_or_a_unique_key_holds_up_no_other_outcome(db: &Db) {
    db.keep_to_one_node();
    let ids = db.enqueue_many([blocking(0, &[Step::Gate]), blocking(1, &[Step::Gate]).unique("k")]);
    let join = db.enqueue(blocking(9, &[]).after_all([ids[0]]));
    let _engine = db.engine(&QUICK);
    db.journal.await_starts(2);
    wait_until("the resolver", || db.numbers("SELECT seq AS n FROM {}nudges").is_empty());
    let mut connection = db.connect();
    connection.begin();
    connection.within(db.client()).jobs().apply(join, Action::Cancel).unwrap();
    assert_ne!(
        connection.enqueue(db.client(), vec![blocking(2, &[]).unique_replacing("k")]).unwrap(),
        [ids[1]]
    );
    db.journal.open_gate();
    wait_until("the member's end", || db.client().jobs().get(ids[0]).unwrap().is_none());
    connection.end(true);
    db.await_jobs_left(0);
    wait_until("the keys to go", || db.numbers("SELECT kind AS n FROM {}keys").is_empty());
    db.journal.assert_each_started_once(0..3);
}

/// `fusee load-test latency --blocked` measures what the backlog costs.
fn a_job_passes_a_backlog_that_is_blocked_in_every_way(db: &Db) {
    db.enqueue(keyed(0, &[Step::Gate]));
    let blocked = [
        keyed(9, &[]),
        blocking(9, &[]).queue("q"),
        NewJob::from_json("unknown", "{}"),
        blocking(9, &[]).after(HOUR),
    ];
    db.enqueue_many(blocked.into_iter().cycle().take(20_000));
    let stopped =
        [("fusee.listenerPort.p.destination", "q"), ("fusee.listenerPort.p.initialState", "stopped")];
    let engine = db.engine(&stopped);
    db.journal.await_starts(1);
    engine.client().enqueue(blocking(1, &[])).unwrap();
    db.await_jobs_left(20_001);
    assert_eq!(db.journal.order(), [0, 1]);
    assert!(engine.stats().claims < 50, "{:?}", engine.stats());
}

fn a_late_commit_for_a_key_or_a_join_still_runs(db: &Db) {
    let _engine = db.engine(&QUICK[..2]);
    let holder = db.enqueue(keyed(0, &[Step::Gate]));
    db.journal.await_starts(1);
    let mut connection = db.connect();
    connection.begin();
    connection
        .enqueue(db.client(), vec![keyed(2, &[]).business_key("7"), blocking(3, &[]).after_all([holder])])
        .unwrap();
    // Several at once, since a database may scan a small table for a list and wait at the uncommitted rows.
    db.enqueue_many((4..7).map(|n| blocking(n, &[]).business_key("7").unique(n.to_string())));
    db.enqueue_many([Blank, Blank, Blank]);
    db.enqueue(keyed(1, &[]));
    db.journal.open_gate();
    db.await_jobs_left(0);
    connection.end(true);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..7);
}

fn a_handler_passes_its_unique_key_to_its_successor(db: &Db) {
    let _engine = db.engine(&[]);
    for (n, make) in [(0, blocking as Maker), (1, transactional)] {
        let key = format!("poll {n}");
        let first = db.enqueue(make(n, &[Step::UniqueChild(10 + n, key.clone())]).unique(key.clone()));
        wait_until("the first job's end", || db.client().jobs().get(first).unwrap().is_none());
        let successor = wait_for("its successor", || db.journal.starts_of(10 + n).pop()).id;
        assert_eq!(db.enqueue(blocking(99, &[]).unique(key)), successor);
    }
    db.journal.open_gate();
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0, 1, 10, 11]);
}

fn a_handler_that_is_passing_its_key_on_can_be_cancelled(db: &Db) {
    let _engine = db.engine(&[(WAIT, "50")]);
    let steps = [Step::UniqueChild(1, "poll".to_owned()), Step::DetachedChild(2), Step::Gate];
    let parent = db.enqueue(transactional(0, &steps).unique("poll"));
    wait_until("the hand-over", || !db.journal.starts_of(2).is_empty());
    assert!(db.client().jobs().cancel(parent).unwrap());
    assert_ne!(db.enqueue(blocking(3, &[]).unique("poll")), parent);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0, 2, 3]);
}
