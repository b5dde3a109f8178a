//! Polls that meet more lanes than one page holds.

use std::time::Duration;

use fusee::NewJob;

use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        due_timers_fire_among_many_lanes_of_far_ones,
        a_due_timer_is_found_behind_a_backlog_that_nobody_handles,
        ready_jobs_are_found_on_every_page,
    ],
}

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Timers for next year, each in a lane of its own: by its queue, by its type or by its priority.
fn store_far_timers(db: &Db) -> u64 {
    let timer = |n: i32| match n % 3 {
        0 => NewJob::new(Blank).queue(n.to_string()),
        1 => NewJob::from_json(n.to_string(), "0"),
        _ => NewJob::new(Blank).priority(n),
    };
    db.enqueue_many((0..900).map(|n| timer(n).after(YEAR))).len() as u64
}

fn due_timers_fire_among_many_lanes_of_far_ones(db: &Db) {
    let far = store_far_timers(db);
    let _engine = db.engine(&QUICK_POLLS);
    let soon = |n: u32| blocking(n, &[]).queue((3 * n).to_string()).after(Duration::from_millis(n.into()));
    db.enqueue_many((0..300).step_by(10).map(soon));
    db.await_jobs_left(far);
    db.journal.assert_each_started_once((0..300).step_by(10));
}

fn a_due_timer_is_found_behind_a_backlog_that_nobody_handles(db: &Db) {
    let stuck = store_far_timers(db) + 4200;
    db.enqueue_many((0..4200).map(|_| NewJob::from_json("unhandled", "0").after(Duration::ZERO)));
    db.enqueue(NewJob::new(Blank).queue("450").after(Duration::ZERO));
    let _engine = db.engine(&[]);
    db.await_jobs_left(stuck);
}

fn ready_jobs_are_found_on_every_page(db: &Db) {
    let unhandled = |n: u32| NewJob::from_json("unhandled", "0").queue(n.to_string());
    db.enqueue_many((0..300).flat_map(|n| [unhandled(n), unhandled(n).tenant("a")]));
    let handled = |n: u32| NewJob::new(Blank).queue(n.to_string());
    db.enqueue_many((0..300).step_by(7).flat_map(|n| [handled(n), handled(n).tenant("a")]));
    let _engine = db.engine(&[(BATCH, "50")]);
    db.await_jobs_left(600);
}
