//! Jobs and timers that must die, and what follows their revival.

use std::time::Duration;

use fusee::{Action, JobId, JobState, Schedule};

use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        an_at_most_once_job_starts_once_whatever_its_other_options,
        a_job_that_dies_twice_has_one_follow_up,
        reviving_the_last_firing_of_a_timer_runs_its_handler,
    ],
}

/// Waits until the job is dead or gone, so that a job which wrongly finishes fails its test at once.
fn await_end(db: &Db, id: JobId) {
    wait_until("the job's end", || db.state(id).is_none_or(|state| state == JobState::Dead));
}

fn an_at_most_once_job_starts_once_whatever_its_other_options(db: &Db) {
    let member = db.enqueue(Blank);
    let job = |n| at_most_once(n, &[Step::Gate]);
    let with_each_option = |first: u32| {
        db.enqueue_many([
            job(first).after_all([member]),
            job(first + 1).after_all([member]).exclusive(format!("join {first}")),
            job(first + 2).exclusive(format!("order {first}")),
            job(first + 3).unique(format!("invoice {first}")),
            job(first + 4).after(Duration::ZERO),
        ])
    };
    let (untouched, resumed) = (with_each_option(0), with_each_option(5));
    let victim = Process::instance(db, "a", &[&SHORT_LOCKS[..], &[(CORE, "10"), (MAX, "10")]].concat());
    db.journal.await_starts(10);
    drop(victim);
    wait_until("the locks to expire", || db.counts().running == 0);
    // A resumed join passes its members again, and must remember its start all the same.
    for &id in &resumed {
        db.client().jobs().apply(id, Action::Suspend).unwrap();
        db.client().jobs().apply(id, Action::Resume).unwrap();
    }
    db.journal.open_gate();
    let _successor = db.engine(&QUICK_POLLS);
    let ids = [untouched, resumed].concat();
    ids.iter().for_each(|&id| await_end(db, id));
    db.journal.assert_each_started_once(0..10);
    for id in ids {
        assert_mentions(&db.job(id).failures[0].message, &["outcome unknown"]);
    }
}

fn a_job_that_dies_twice_has_one_follow_up(db: &Db) {
    let id = db.enqueue(blocking(0, &[Step::GiveUp]).on_dead(blocking(1, &[])));
    let _engine = db.engine(&QUICK_POLLS);
    db.await_dead(id);
    db.client().jobs().apply(id, Action::Revive).unwrap();
    db.await_dead(id);
    db.await_jobs_left(1);
    db.journal.assert_each_started_once([0, 0, 1]);
}

fn reviving_the_last_firing_of_a_timer_runs_its_handler(db: &Db) {
    let once = timer("blocking", 0, &[Step::GiveUp], Schedule::after(Duration::ZERO));
    let id = db.client().timers().create(once).unwrap();
    let _engine = db.engine(&QUICK_POLLS);
    db.await_dead(id);
    db.client().jobs().apply(id, Action::Revive).unwrap();
    await_end(db, id);
    assert_eq!((db.journal.order(), db.dead_letters()), (vec![0, 0], vec![id]));
}
