//! Tasks and timers that are due and do not fire, and how an operator learns why.

use std::time::Duration;

use fusee::{JobId, Reason, Schedule};

use super::{declaring, report};
use crate::cli::exits_with;
use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::web::Site;
use crate::support::*;
use crate::timers::{age_timers, edit_series};

const HOUR: Duration = Duration::from_secs(3600);

crate::tests! {
    all: [
        a_task_that_nobody_declares_stops_and_later_follows_its_missed_policy,
        an_instance_fires_a_task_while_another_declares_it,
        the_task_that_holds_the_only_thread_is_named,
        a_stored_timer_with_a_refused_schedule_is_shown_and_can_be_repaired,
        a_stored_task_with_a_refused_schedule_is_shown_and_can_be_repaired,
    ],
}

fn explain(db: &Db, id: JobId) -> Reason {
    db.client().jobs().explain(id).unwrap().unwrap()
}

fn a_task_that_nobody_declares_stops_and_later_follows_its_missed_policy(db: &Db) {
    let declaration = [&declaring("R/PT1H")[..], &[("fusee.task.report.missed", "all")]].concat();
    drop(db.engine(&declaration));
    age_timers(db, 3 * HOUR);
    db.engine(&[]).wait_until_idle().unwrap();
    let task = report(db);
    assert!(task.leftover && db.journal.order().is_empty());
    assert!(matches!(explain(db, task.timer.id), Reason::Undeclared { .. }));

    db.engine(&declaration).wait_until_idle().unwrap();
    let starts = db.journal.starts_of(1);
    assert_eq!((starts.len(), Some(starts[0].scheduled_at)), (3, task.timer.next_at));
}

/// The declaring instance has no thread for the scheduler, so it is not registered in the scheduler's tables.
fn an_instance_fires_a_task_while_another_declares_it(db: &Db) {
    let prefix = db.expand("{}other_");
    let scheduler = [("fusee.scheduler.other.tablePrefix", &*prefix), (TIMER_WAIT, "50")];
    let without_threads = [
        ("fusee.scheduler.other.threads", "0"),
        ("fusee.task.report.scheduler", "other"),
        ("fusee.task.report.type", "async"),
    ];
    let firing = db.builder("firing", &scheduler).open().unwrap();
    let declarer = db.engine(&[&declaring("R/PT0.05S")[..], &scheduler, &without_threads].concat());
    assert!(db.journal.await_starts(3).iter().all(|start| start.instance == "firing"));

    drop(declarer);
    let client = firing.client();
    let task = || client.tasks().get("report").unwrap().unwrap();
    wait_until("a firing to be held back", || {
        let timer = task().timer;
        client.jobs().get(timer.id).unwrap().unwrap().due_at
            > timer.next_at.unwrap() + Duration::from_millis(200)
    });
    let (held_back, starts) = (task().timer, db.journal.order().len());
    wait_until("another look at it", || task().timer.bookmark > held_back.bookmark);
    assert_eq!((task().timer.next_at, db.journal.order().len()), (held_back.next_at, starts));
}

fn the_task_that_holds_the_only_thread_is_named(db: &Db) {
    let slow = [
        ("fusee.task.backup.schedule", "PT0S"),
        ("fusee.task.backup.type", "blocking"),
        ("fusee.task.backup.payload", r#"{"n":0,"steps":["Gate"]}"#),
    ];
    let instance = Process::instance(db, "a", &[&declaring("R/P1D")[..], &slow].concat());
    db.journal.await_starts(1);
    db.client().tasks().run_now("report").unwrap();
    let named = ["held by the task backup", "fusee.timerService.threads"];
    assert_mentions(wait_for("the reason", || report(db).blocked), &named);
    assert_mentions(explain(db, report(db).timer.id), &named);
    assert_mentions(exits_with(0, fusee(db, &[]).arg("tasks")).0, &named);
    assert_mentions(Site::start(db, &["serve"], &[]).page("tasks"), &named);
    wait_until("the warning", || named.iter().all(|part| instance.log().contains(part)));

    db.journal.open_gate();
    wait_until("the waiting task", || report(db).last_run.is_some());
    assert_eq!(report(db).blocked, None);
}

/// Makes every timer and task overdue, with an expression that the first release accepted.
fn store_expression(db: &Db, expression: &str) {
    age_timers(db, 2 * HOUR);
    edit_series(db, |series| {
        for schedule in ["/schedule/expression", "/task/declared_schedule/expression"] {
            series.pointer_mut(schedule).into_iter().for_each(|text| *text = expression.into());
        }
    });
}

fn a_stored_timer_with_a_refused_schedule_is_shown_and_can_be_repaired(db: &Db) {
    let mut timers = db.client().timers();
    let ids = [0, 1].map(|n| timers.create(timer("blocking", n, &[], Schedule::after(HOUR))).unwrap());
    store_expression(db, "2020-01-01T10:00:00[Not/AZone]");
    timers.create(timer("blocking", 2, &[], Schedule::after(Duration::ZERO))).unwrap();
    let engine = db.engine(&[(TIMER_WAIT, "50")]);
    engine.wait_until_idle().unwrap();
    let listed = timers.find(None, None, 9).unwrap();
    assert_eq!((db.journal.order(), listed.len(), listed[0].next_at), (vec![2], 2, None));
    let cause = ["Not/AZone", "not an IANA time zone"];
    assert_mentions(listed[0].fault.as_ref().unwrap(), &cause);
    assert_mentions(explain(db, ids[0]), &cause);
    assert_mentions(exits_with(0, fusee(db, &[]).arg("timers")).0, &["faulty", cause[1]]);
    assert_mentions(Site::start(db, &["serve"], &[]).page("timers"), &["faulty", cause[1]]);

    assert!(timers.cancel(ids[0]).unwrap());
    exits_with(0, fusee(db, &[]).args(["timers", "schedule", &ids[1].to_string(), "PT0S"]));
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [2, 1]);
}

fn a_stored_task_with_a_refused_schedule_is_shown_and_can_be_repaired(db: &Db) {
    let tasks = db.client().tasks();
    drop(db.engine(&declaring("R/PT1H")));
    tasks.reschedule("report", "R/PT1H".parse().unwrap()).unwrap();
    store_expression(db, "0 */90 * * * ?");
    let shown = ["faulty", "R/PT90M"];
    assert_mentions(exits_with(0, fusee(db, &[]).arg("tasks")).0, &shown);
    assert_mentions(Site::start(db, &["serve"], &[]).page("tasks"), &shown);

    // The operator's faulty schedule stays in force over a sound declaration, until it is replaced or reset.
    let engine = db.engine(&declaring("R/PT1H"));
    engine.wait_until_idle().unwrap();
    assert!(report(db).timer.fault.is_some() && db.journal.order().is_empty());
    tasks.reschedule("report", "PT0S".parse().unwrap()).unwrap();
    wait_until("the repaired task", || report(db).last_run.is_some());
    tasks.reset("report").unwrap();
    drop(engine);

    store_expression(db, "0 */90 * * * ?");
    assert_mentions(report(db).timer.fault.unwrap(), &["R/PT90M"]);
    db.engine(&declaring("PT0S")).wait_until_idle().unwrap();
    assert_eq!((report(db).timer.fault, db.journal.order()), (None, vec![1, 1]));
}
