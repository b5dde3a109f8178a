//! What a change of schedule and an extra run do to a task's other firings.

use std::time::Duration;

use chrono::Utc;
use fusee::Error;

use super::{declaring, report};
use crate::cli::exits_with;
use crate::support::process::fusee;
use crate::support::*;
use crate::timers::age_timers;

const HOUR: Duration = Duration::from_secs(3600);
const IN_TOKYO: [Setting<'_>; 1] = [("fusee.task.report.zone", "Asia/Tokyo")];

crate::tests! {
    all: [
        a_due_firing_outlasts_an_edit_between_two_starts,
        a_one_off_that_has_fired_is_not_repeated,
        an_extra_run_leaves_a_retry_alone,
        a_schedule_with_no_time_left_is_refused_or_warned_of,
    ],
}

fn a_due_firing_outlasts_an_edit_between_two_starts(db: &Db) {
    drop(db.engine(&declaring("R/PT1H")));
    for edited in [[&declaring("R/PT1H")[..], &IN_TOKYO].concat(), declaring("0 0 3 1 1 ?")] {
        age_timers(db, HOUR);
        let due_at = report(db).timer.next_at.unwrap();
        db.engine(&edited).wait_until_idle().unwrap();
        assert_eq!(db.journal.starts_of(1).last().unwrap().scheduled_at, due_at);
        assert!(report(db).timer.next_at.unwrap() > Utc::now());
    }
    assert_eq!(db.journal.order().len(), 2);
}

fn a_one_off_that_has_fired_is_not_repeated(db: &Db) {
    db.engine(&declaring("PT0S")).wait_until_idle().unwrap();
    let engine = db.engine(&[&declaring("PT0S")[..], &IN_TOKYO].concat());
    engine.wait_until_idle().unwrap();
    db.client().tasks().reschedule("report", "R/P1D".parse().unwrap()).unwrap();
    db.client().tasks().reset("report").unwrap();
    engine.wait_until_idle().unwrap();
    assert_eq!((db.journal.order().len(), report(db).timer.next_at), (1, None));
}

fn an_extra_run_leaves_a_retry_alone(db: &Db) {
    let failing_once = [
        ("fusee.task.REPORT.payload", r#"{"n":1,"steps":[{"Fail":[1,"boom"]}]}"#),
        ("fusee.task.report.retry", "R2/PT4S"),
    ];
    let engine = db.engine(&[&declaring("PT0S")[..], &failing_once].concat());
    let waiting = wait_for("the retry's wait", || Some(report(db).timer).filter(|it| it.retry_of.is_some()));
    let first = db.journal.starts_of(1).remove(0);
    assert_eq!(waiting.retry_of, Some(first.scheduled_at));
    assert!(waiting.next_at.unwrap() > first.at + Duration::from_secs(3));

    engine.client().tasks().run_now("report").unwrap();
    let starts = db.journal.await_starts(4);
    wait_until("the last run", || report(db).timer.next_at.is_none());
    let mut attempts = Vec::from_iter(starts.iter().map(|start| (start.scheduled_at, start.attempt)));
    attempts.sort();
    let asked_at = attempts[2].0;
    assert_eq!(attempts, [(first.scheduled_at, 1), (first.scheduled_at, 2), (asked_at, 1), (asked_at, 2)]);
    let retry = starts.iter().rfind(|start| start.scheduled_at == first.scheduled_at).unwrap();
    assert!(retry.at >= first.at + Duration::from_secs(4));
    assert_eq!(db.journal.order().len(), 4);
}

fn a_schedule_with_no_time_left_is_refused_or_warned_of(db: &Db) {
    let tasks = db.client().tasks();
    for past in ["2020-01-01T00:00:00Z", "R3/2020-01-01T00:00:00Z/P1D", "0 0 9 * * ? 2020"] {
        let settings = [("fusee.task.report.schedule", past), ("fusee.handler.report.command", "true")];
        let (_, log) = exits_with(0, fusee(db, &settings).args(["run", "--until-idle"]));
        assert_mentions(log, &["report", past, "no time left"]);
        assert!(matches!(tasks.reschedule("report", past.parse().unwrap()), Err(Error::Invalid(_))));
        let task = report(db);
        assert_eq!((task.last_run, task.timer.next_at, task.overridden), (None, None, false));
    }
}
