//! Joins on jobs that will never finish.

use std::time::Duration;

use fusee::{Action, JobId, JobState, Schedule};

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_join_on_a_job_that_was_cancelled_dies,
        a_join_on_a_deleted_dead_letter_dies,
        a_revival_accepts_the_members_that_were_lost_after_the_join_died,
        a_join_on_a_cancelled_job_that_still_runs_dies,
        a_join_dies_with_the_last_firing_of_a_timer,
    ],
    servers: [a_join_dies_with_a_cancellation_that_commits_after_it],
}

const HOUR: Duration = Duration::from_secs(3600);
/// The number of each test's join.
const JOIN: u32 = 9;

fn join_on(db: &Db, member: JobId) -> JobId {
    db.enqueue(blocking(JOIN, &[]).after_all([member]))
}

#[track_caller]
fn assert_dies_naming(db: &Db, join: JobId, member: JobId) {
    wait_until("the join's end", || db.state(join).is_none_or(|state| state == JobState::Dead));
    assert!(db.journal.starts_of(JOIN).is_empty(), "the join ran as if its job had finished");
    assert_mentions(&db.job(join).failures[0].message, &[&member.to_string()]);
}

#[track_caller]
fn assert_runs_once_revived(db: &Db, join: JobId) {
    db.client().jobs().apply(join, Action::Revive).unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.journal.starts_of(JOIN).len(), 1);
}

fn a_join_on_a_job_that_was_cancelled_dies(db: &Db) {
    let member = db.enqueue(blocking(0, &[]).after(HOUR));
    assert!(db.client().jobs().cancel(member).unwrap());
    let join = join_on(db, member);
    let _engine = db.engine(&QUICK_POLLS);
    assert_dies_naming(db, join, member);
    assert_runs_once_revived(db, join);
}

fn a_join_on_a_deleted_dead_letter_dies(db: &Db) {
    let member = db.enqueue(blocking(0, &[Step::GiveUp]));
    let _engine = db.engine(&QUICK_POLLS);
    db.await_dead(member);
    db.client().jobs().apply(member, Action::Delete).unwrap();
    let join = join_on(db, member);
    assert_dies_naming(db, join, member);
    assert_runs_once_revived(db, join);
}

fn a_join_on_a_cancelled_job_that_still_runs_dies(db: &Db) {
    let member = db.enqueue(blocking(0, &[Step::StubbornGate]));
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(1);
    assert!(db.client().jobs().cancel(member).unwrap());
    let join = join_on(db, member);
    db.journal.open_gate();
    assert_dies_naming(db, join, member);
    wait_until("the cancelled job's end", || db.state(member).is_none());
    assert_runs_once_revived(db, join);
}

fn a_join_dies_with_a_cancellation_that_commits_after_it(db: &Db) {
    db.keep_to_one_node();
    let member = db.enqueue(blocking(0, &[]).after(HOUR));
    let _engine = db.engine(&QUICK_POLLS);
    let mut connection = db.connect();
    connection.begin();
    assert!(connection.within(db.client()).jobs().cancel(member).unwrap());
    let join = join_on(db, member);
    db.let_instances_look();
    connection.end(true);
    assert_dies_naming(db, join, member);
    assert_runs_once_revived(db, join);
}

fn a_join_dies_with_the_last_firing_of_a_timer(db: &Db) {
    let once = timer("blocking", 0, &[Step::Gate, Step::GiveUp], Schedule::after(Duration::ZERO));
    let member = db.client().timers().create(once).unwrap();
    let join = join_on(db, member);
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(1);
    // With no recheck left, only the firing's death can tell the join.
    wait_until("the join's first check", || db.numbers("SELECT seq AS n FROM {}nudges").is_empty());
    db.journal.open_gate();
    assert_dies_naming(db, join, member);
}

/// One member dies before the join is enqueued, so that nothing marks it. The other is marked.
fn a_revival_accepts_the_members_that_were_lost_after_the_join_died(db: &Db) {
    let _engine = db.engine(&QUICK_POLLS);
    let (early, late) =
        (db.enqueue(blocking(0, &[Step::GiveUp])), db.enqueue(blocking(1, &[Step::GiveUp]).after(HOUR)));
    db.await_dead(early);
    let joins = [early, late].map(|member| join_on(db, member));
    db.await_dead(joins[0]);
    db.client().jobs().apply(late, Action::RunNow).unwrap();
    for (runs, (member, join)) in (1..).zip([early, late].into_iter().zip(joins)) {
        db.await_dead(join);
        db.client().jobs().apply(member, Action::Delete).unwrap();
        db.client().jobs().apply(join, Action::Revive).unwrap();
        wait_until("the join's end", || db.state(join).is_none_or(|state| state == JobState::Dead));
        assert_eq!(db.journal.starts_of(JOIN).len(), runs);
    }
}
