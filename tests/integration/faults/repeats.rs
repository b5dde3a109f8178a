//! Work that comes round again must be known for the same, and new work for new.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use diesel::connection::SimpleConnection;
use fusee::{
    Action, Context, Engine, Handler, JobError, JobResult, JobState, Missed, NewJob, NewTimer, Reason,
    RetryPolicy, Schedule, Workflow,
};
use parking_lot::Mutex;

use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_firing_that_a_crash_cut_off_runs_again_whatever_the_policy,
        a_revived_firing_keeps_its_time_and_its_idempotency_key,
        a_replaced_payload_gets_a_new_idempotency_key,
        a_replacement_keeps_its_exclusive_key,
        a_repeated_firing_does_not_run_its_finished_workflow_again,
        a_workflow_can_detach_its_successor,
        a_successor_waits_for_its_handler_and_a_retry_adds_no_other,
        the_steps_of_two_revived_firings_have_keys_of_their_own,
        a_join_counts_a_repeated_member_once,
        a_revived_last_firing_keeps_its_time_and_its_idempotency_key,
        a_timer_that_catches_up_starts_a_workflow_for_each_firing,
        a_successor_keeps_its_place_on_a_strict_key,
    ],
    postgres: [a_timer_in_memory_is_not_retried_when_its_commit_is_in_doubt],
}

const TENTH: Duration = Duration::from_millis(100);

/// An engine whose handler notes something about each attempt, and then fails.
fn failing<T: Send + 'static>(
    db: &Db,
    note: fn(&Context) -> T,
    error: fn() -> JobError,
) -> (Engine, Arc<Mutex<Vec<T>>>) {
    let notes = Arc::<Mutex<Vec<T>>>::default();
    let shared = notes.clone();
    let handler = Handler::blocking(move |Blank, context| -> JobResult {
        shared.lock().push(note(context));
        Err(error())
    });
    db.client();
    (Engine::builder(&db.settings(&QUICK_POLLS)).handler(handler).open().unwrap(), notes)
}

fn a_firing_that_a_crash_cut_off_runs_again_whatever_the_policy(db: &Db) {
    let victim = Process::instance(db, "a", &SHORT_LOCKS);
    db.await_instances(1);
    let each_second = Schedule::every(Duration::from_secs(1));
    db.client()
        .timers()
        .create(timer("blocking", 0, &[Step::Gate], each_second).missed(Missed::None))
        .unwrap();
    let first = db.journal.await_starts(1)[0].scheduled_at;
    drop(victim);
    db.journal.open_gate();
    let _successor = db.engine(&SHORT_LOCKS);
    assert!(db.journal.await_starts(2)[1].scheduled_at <= first);
}

fn a_revived_firing_keeps_its_time_and_its_idempotency_key(db: &Db) {
    let note = |context: &Context| (context.firing().map(|it| it.scheduled_at), context.idempotency_key());
    let (_engine, notes) = failing(db, note, || JobError::give_up("no"));
    let timer = db.client().timers().create(NewTimer::new(Blank, Schedule::every(TENTH))).unwrap();
    let dead = wait_for("a dead firing", || db.dead_letters().first().copied());
    db.client().timers().cancel(timer).unwrap();
    db.client().jobs().apply(dead, Action::Revive).unwrap();
    wait_until("the same firing again", || {
        let notes = notes.lock();
        BTreeSet::from_iter(notes.iter()).len() < notes.len()
    });
}

fn a_replaced_payload_gets_a_new_idempotency_key(db: &Db) {
    let (_engine, keys) = failing(db, Context::idempotency_key, || "later".into());
    let job =
        || NewJob::new(Blank).unique_replacing("key").retry(RetryPolicy::forever(Duration::from_secs(3600)));
    let id = db.enqueue(job());
    wait_until("the failure", || db.job(id).attempts == 1);
    assert_eq!(db.enqueue(job()), id);
    wait_until("the second payload", || keys.lock().len() == 2);
    assert_eq!(BTreeSet::from_iter(keys.lock().iter()).len(), 2);
}

fn a_replacement_keeps_its_exclusive_key(db: &Db) {
    db.enqueue(blocking(0, &[]).unique_replacing("key"));
    let id = db.enqueue(blocking(1, &[]).unique_replacing("key").exclusive("account"));
    assert_eq!(db.job(id).exclusive_key.as_ref().unwrap().as_str(), "account");
    assert_eq!(db.enqueue(blocking(2, &[]).unique_replacing("key").exclusive("account")), id);
    let _engine = db.engine(&QUICK_POLLS);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 2]);
}

/// Putting the timer's row back is what a crash between the enqueue and the firing's end comes to.
fn a_repeated_firing_does_not_run_its_finished_workflow_again(db: &Db) {
    let timer = NewTimer::new(Blank, Schedule::every(TENTH)).missed(Missed::All);
    db.client().timers().create(timer).unwrap();
    let series = db.connect().text(&db.expand("SELECT series AS text FROM {}jobs"));
    let ran = Arc::<Mutex<Vec<_>>>::default();
    for runs in [2, 4] {
        let shared = ran.clone();
        let handler = Handler::workflow(move |Blank, flow: Workflow| {
            shared.lock().push(flow.id());
            async { Ok(()) }
        });
        let engine = Engine::builder(&db.settings(&QUICK_POLLS)).handler(handler).open().unwrap();
        wait_until("some workflows", || ran.lock().len() >= runs);
        engine.shutdown();
        db.sql(&format!("UPDATE {{}}jobs SET series = '{series}', due_at = 0 WHERE series IS NOT NULL"));
    }
    let ran = ran.lock();
    assert_eq!(ran.iter().filter(|&&id| id == ran[0]).count(), 1);
}

fn a_workflow_can_detach_its_successor(db: &Db) {
    let first = db.enqueue(NewJob::new(Blank).unique("key"));
    let handler = Handler::workflow(move |Blank, flow: Workflow| async move {
        flow.detach("next", blocking(0, &[]).unique("key")).await.map(drop)
    });
    let _engine = Engine::builder(&db.settings(&QUICK_POLLS)).handler(handler).open().unwrap();
    wait_until("the workflow's end", || db.state(first).is_none());
    wait_until("its successor", || db.counts().ready == 1);
}

fn a_successor_waits_for_its_handler_and_a_retry_adds_no_other(db: &Db) {
    let first =
        db.enqueue(NewJob::from_json("first", "null").unique("key").retry(RetryPolicy::forever(TENTH)));
    let (client, seen) = (db.client().clone(), Arc::<Mutex<Vec<_>>>::default());
    let shared = seen.clone();
    let handler = Handler::blocking(move |Blank, context| {
        let successor = context.client().enqueue(blocking(0, &[]).unique("key"))?;
        shared.lock().push((successor, client.jobs().explain(successor)?));
        if context.attempt() < 3 { Err("not yet".into()) } else { Ok(()) }
    });
    let _engine = db.builder("a", &NO_POLLING).handler(handler.for_type("first")).open().unwrap();
    db.await_jobs_left(0);
    let successor = db.journal.starts_of(0)[0].id;
    assert_ne!(successor, first);
    assert_eq!(*seen.lock(), vec![(successor, Some(Reason::Follows { predecessor: first })); 3]);
}

fn the_steps_of_two_revived_firings_have_keys_of_their_own(db: &Db) {
    let (engine, _) = failing(db, |_| (), || JobError::give_up("no"));
    let timer = db.client().timers().create(NewTimer::new(Blank, Schedule::every(TENTH))).unwrap();
    let dead = wait_for("two dead firings", || db.dead_letters().first_chunk::<2>().copied());
    db.client().timers().cancel(timer).unwrap();
    engine.shutdown();
    let keys = Arc::<Mutex<BTreeSet<_>>>::default();
    let shared = keys.clone();
    let handler = Handler::workflow(move |Blank, flow: Workflow| {
        let keys = shared.clone();
        flow.blocking_step("step", move |context| Ok(keys.lock().insert(context.idempotency_key())))
    });
    let _engine = Engine::builder(&db.settings(&QUICK_POLLS)).handler(handler).open().unwrap();
    for (count, id) in (1..).zip(dead) {
        db.client().jobs().apply(id, Action::Revive).unwrap();
        wait_until("a key that is new", || keys.lock().len() == count);
    }
}

fn a_join_counts_a_repeated_member_once(db: &Db) {
    let [early, late] = [0, 1].map(|n| db.enqueue(blocking(n, &[]).after(Duration::from_secs(3600))));
    let members = std::iter::repeat_n(early, 100_001).chain([late]);
    let join = db.enqueue(blocking(2, &[]).after_all(members));
    let _engine = db.engine(&QUICK_POLLS);
    db.client().jobs().apply(early, Action::RunNow).unwrap();
    db.await_jobs_left(2);
    db.let_instances_look();
    assert_eq!(db.state(join), Some(JobState::Waiting));
    db.client().jobs().apply(late, Action::RunNow).unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 1, 2]);
}

fn a_revived_last_firing_keeps_its_time_and_its_idempotency_key(db: &Db) {
    let note = |context: &Context| (context.firing().map(|it| it.scheduled_at), context.idempotency_key());
    let (_engine, notes) = failing(db, note, || JobError::give_up("no"));
    let timer = db.client().timers().create(NewTimer::new(Blank, Schedule::after(TENTH))).unwrap();
    wait_until("its death", || db.dead_letters() == [timer]);
    db.client().jobs().apply(timer, Action::Revive).unwrap();
    let [first, second] = wait_for("the second run", || notes.lock().first_chunk().copied());
    assert!(first == second && first.0.is_some(), "{first:?} became {second:?}");
}

fn a_timer_that_catches_up_starts_a_workflow_for_each_firing(db: &Db) {
    db.client().timers().create(NewTimer::new(Blank, Schedule::every(TENTH)).missed(Missed::All)).unwrap();
    let times = Arc::<Mutex<Vec<_>>>::default();
    let shared = times.clone();
    let handler = Handler::workflow(move |Blank, flow: Workflow| {
        let times = shared.clone();
        async move {
            flow.sleep("outlast some firings", 3 * TENTH).await?;
            let time = flow.blocking_step("time", |context| Ok(context.scheduled_at())).await?;
            times.lock().push(time);
            Ok(())
        }
    });
    let _engine = Engine::builder(&db.settings(&QUICK_POLLS)).handler(handler).open().unwrap();
    let times: [_; 4] = wait_for("four workflows", || times.lock().first_chunk().copied());
    assert!(times.array_windows().all(|&[earlier, later]| earlier + TENTH == later), "{times:?}");
}

fn a_successor_keeps_its_place_on_a_strict_key(db: &Db) {
    let in_line = |job: NewJob| job.exclusive_in_strict_order("line");
    db.enqueue(in_line(NewJob::from_json("first", "null")).unique("key"));
    let handler = Handler::blocking(move |Blank, context| {
        context.client().enqueue(in_line(blocking(0, &[])).unique("key"))?;
        Ok(context.client().enqueue(in_line(blocking(1, &[]))).map(drop)?)
    });
    let _engine = db.builder("a", &QUICK_POLLS).handler(handler.for_type("first")).open().unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 1]);
}

fn a_timer_in_memory_is_not_retried_when_its_commit_is_in_doubt(db: &Db) {
    let attempts = Arc::<Mutex<Vec<_>>>::default();
    let shared = attempts.clone();
    let handler = Handler::transactional(move |Blank, connection: &mut diesel::PgConnection, context| {
        shared.lock().push(context.attempt());
        _ = connection.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())");
        Ok(())
    });
    db.client();
    let engine = Engine::builder(&db.settings(&[])).handler(handler).open().unwrap();
    engine.client().local_timers().arm(NewTimer::new(Blank, Schedule::every(TENTH))).unwrap();
    assert_eq!(wait_for("two calls", || attempts.lock().first_chunk().copied()), [1, 1]);
}
