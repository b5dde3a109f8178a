//! Scheduled tasks, and the commands that an operator has for them.

use std::collections::BTreeSet;
use std::time::Duration;

use fusee::{Error, Missed, ScheduledTask, TaskInfo};
use serde_json::Value;

use crate::cli::{exits_with, json_of};
use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::*;
use crate::timers::age_timers;

pub mod changes;
pub mod waiting;

const SCHEDULE: &str = "fusee.task.Report.schedule";
const AS_BLOCKING: [Setting<'_>; 2] =
    [("fusee.task.report.type", "blocking"), ("fusee.task.REPORT.payload", r#"{"n":1,"steps":[]}"#)];

crate::tests! {
    all: [
        each_seconds_effect_happens_once_while_instances_are_killed,
        a_weekly_task_fires_on_day_seven_despite_daily_restarts,
        an_operators_changes_outlast_restarts_until_a_reset,
        a_changed_declaration_takes_effect_and_a_spent_task_stays_spent,
        a_task_keeps_its_overrides_when_it_moves_to_other_tables,
    ],
    sqlite: [fusee_run_is_a_cron_whose_tasks_the_command_line_steers, schedule_next_previews_and_timers_are_found_and_cancelled],
}

fn declaring(schedule: &str) -> Vec<Setting<'_>> {
    [&[(SCHEDULE, schedule), (TIMER_WAIT, "50")], &AS_BLOCKING[..]].concat()
}

fn report(db: &Db) -> TaskInfo {
    db.client().tasks().get("report").unwrap().unwrap()
}

fn each_seconds_effect_happens_once_while_instances_are_killed(db: &Db) {
    let task = [
        ("fusee.task.tick.schedule", "* * * * * ?"),
        ("fusee.task.tick.type", "transactional"),
        ("fusee.task.tick.payload", r#"{"n":0,"steps":["Stamp",{"Sleep":200}]}"#),
        ("fusee.task.tick.missed", "all"),
    ];
    let start = |name: &str| Process::instance(db, name, &[&SHORT_LOCKS[..], &task].concat());
    let mut instances: Vec<_> = ["0", "1", "2", "3"].map(start).into();
    for _ in 0..3 {
        // Whichever instance is in the middle of a firing.
        let victim = db.journal.await_starts(db.journal.order().len() + 2).pop().unwrap().instance;
        instances[victim.parse::<usize>().unwrap()] = start(&victim);
    }
    let seconds = || db.numbers("SELECT n FROM {}effects WHERE n > 0 ORDER BY n");
    let end = chrono::Utc::now().timestamp();
    wait_until("the task to catch up", || seconds().last() > Some(&end));
    let seconds = seconds();
    assert_eq!(seconds, (seconds[0]..).take(seconds.len()).collect::<Vec<_>>());
    assert_eq!(seconds[0], db.journal.starts_of(0)[0].scheduled_at.timestamp());
}

fn a_weekly_task_fires_on_day_seven_despite_daily_restarts(db: &Db) {
    for day in 0..7 {
        assert!(db.journal.order().is_empty(), "it fired on day {day}");
        let engines = [db.engine(&declaring("R/P7D")), db.builder("b", &[]).open().unwrap()];
        engines[1].wait_until_idle().unwrap();
        drop(engines);
        age_timers(db, Duration::from_secs(86_400));
    }
    let _engines = [db.engine(&declaring("R/P7D")), db.builder("b", &[]).open().unwrap()];
    wait_until("the firing", || report(db).last_run.is_some());
    assert_eq!((db.journal.order(), db.counts().total()), (vec![1], 1));
}

fn an_operators_changes_outlast_restarts_until_a_reset(db: &Db) {
    let (tasks, name) = (db.client().tasks(), "report");
    let engine = db.engine(&declaring("0 0 3 1 1 ?"));
    let declared_next = report(db).timer.next_at;
    tasks.reschedule(name, "R/PT0.05S".parse().unwrap()).unwrap();
    db.journal.await_starts(3);
    tasks.set_enabled(name, false).unwrap();
    drop(engine);

    let engine = db.engine(&declaring("0 0 3 1 1 ?"));
    let (task, starts) = (report(db), db.journal.order().len());
    assert_eq!(
        (task.enabled, task.overridden, task.timer.next_at, db.counts().suspended),
        (false, true, None, 1)
    );
    tasks.run_now(name).unwrap();
    wait_until("the extra run", || report(db).last_run != task.last_run);
    engine.wait_until_idle().unwrap();
    assert_eq!((db.journal.order().len(), db.counts().suspended), (starts + 1, 1));
    tasks.set_enabled(name, true).unwrap();
    db.journal.await_starts(starts + 3);

    tasks.reset(name).unwrap();
    engine.wait_until_idle().unwrap();
    let task = report(db);
    assert_eq!((task.enabled, task.overridden, task.timer.next_at), (true, false, declared_next));
    assert!(matches!(tasks.remove(name), Err(Error::Conflict(_))));
    drop(engine);
    tasks.remove(name).unwrap();
    assert!(matches!(tasks.run_now(name), Err(Error::NotFound(_))));
}

fn a_changed_declaration_takes_effect_and_a_spent_task_stays_spent(db: &Db) {
    let declare = |n, schedule: &str, enabled| {
        let task = ScheduledTask::new(
            "report",
            timer("blocking", n, &[], schedule.parse().unwrap()).missed(Missed::All),
        );
        db.builder("a", &[]).task(task.enabled(enabled)).open().unwrap().wait_until_idle().unwrap();
    };
    declare(1, "PT1H", true);
    declare(2, "PT0S", true);
    declare(3, "PT0S", true);
    declare(4, "2020-01-01T00:00:00Z", false);
    assert_eq!((db.journal.order(), db.client().tasks().list().unwrap().len()), (vec![2], 1));
}

fn a_task_keeps_its_overrides_when_it_moves_to_other_tables(db: &Db) {
    let prefix = db.expand("{}other_");
    // `twin` is the engine's own tables under another name.
    let schedulers = [
        ("fusee.scheduler.other.tablePrefix", &*prefix),
        ("fusee.dataSources.again.url", &db.url),
        ("fusee.scheduler.twin.dataSource", "again"),
    ];
    for scheduler in ["internal", "other", "twin"] {
        let engine = db.engine(
            &[&declaring("PT1H")[..], &schedulers, &[("fusee.task.report.scheduler", scheduler)]].concat(),
        );
        let (tasks, name) = (engine.client().tasks(), "report");
        if scheduler == "internal" {
            tasks.set_enabled(name, false).unwrap();
        }
        assert!(tasks.list().unwrap().iter().all(|task| task.timer.scheduler == scheduler));
        assert!(!tasks.get(name).unwrap().unwrap().enabled);
    }
}

fn fusee_run_is_a_cron_whose_tasks_the_command_line_steers(db: &Db) {
    let declaration = [
        ("fusee.task.note.schedule", "unix:0 3 1 1 *"),
        ("fusee.task.note.zone", "Asia/Tokyo"),
        ("fusee.task.note.retry", "R1/PT0S"),
        (
            "fusee.handler.note.command",
            "sh -c 'echo $FUSEE_SCHEDULED_AT >> notes; test -e gate || { echo shut >&2; exit 1; }'",
        ),
    ];
    let tasks = |arguments: &[&str]| json_of(fusee(db, &[]).arg("tasks").args(arguments));
    db.client();
    let instance = Process::spawn(db, "run", fusee(db, &declaration).arg("run"));
    db.await_instances(1);
    assert_mentions(tasks(&[])[0]["next_at"].as_str().unwrap(), &["12-31T18:00:00"]);
    tasks(&["run", "note"]);
    assert_mentions(
        wait_for("a failed run", || tasks(&[])[0]["last_run"]["error"].as_str().map(String::from)),
        &["shut"],
    );

    db.journal.open_gate();
    assert_eq!(tasks(&["schedule", "note", "* * * * * ?"])[0]["schedule"]["zone"], "Asia/Tokyo");
    let notes = || {
        std::fs::read_to_string(db.folder().join("notes"))
            .unwrap()
            .lines()
            .map(String::from)
            .collect::<BTreeSet<_>>()
    };
    wait_until("two firings", || notes().len() >= 3);
    assert_eq!(tasks(&["disable", "note"])[0]["enabled"], false);
    assert_mentions(exits_with(0, fusee(db, &[]).arg("tasks")).0, &["note", "disabled, overridden", " ok"]);
    assert_eq!(tasks(&["enable", "note"])[0]["enabled"], true);
    assert_eq!(tasks(&["reset", "note"])[0]["overridden"], false);
    assert_mentions(
        exits_with(1, fusee(db, &[]).args(["tasks", "run", "other"])).1,
        &["no task named other"],
    );

    instance.signal(rustix::process::Signal::TERM);
    db.await_instances(0);
    assert_eq!(
        json_of(fusee(db, &declaration).args(["tasks", "remove", "--leftovers"]))["removed"],
        Value::Array(vec![])
    );
    assert_eq!(tasks(&["remove", "--leftovers"])["removed"][0], "note");
}

fn schedule_next_previews_and_timers_are_found_and_cancelled(db: &Db) {
    let next = |code, expression| {
        let options = ["--zone", "America/New_York", "--after", "2025-03-09T01:30:00-05:00", "--count", "2"];
        exits_with(code, fusee(db, &[]).args(["schedule", "next", expression]).args(options))
    };
    assert_eq!(next(0, "0 0 2 * * ?").0, "2025-03-09T03:00:00-04:00\n2025-03-10T02:00:00-04:00\n");
    assert_eq!(next(0, "2020-01-01T00:00:00Z").0, "");
    assert_mentions(next(2, "0 0 24 * * ?").1, &["hour field", "0 to 23"]);

    let id =
        db.client().timers().create(timer("blocking", 0, &[], "P1D".parse().unwrap())).unwrap().to_string();
    assert_mentions(exits_with(0, fusee(db, &[]).arg("timers")).0, &[&id, "P1D"]);
    assert_eq!(json_of(fusee(db, &[]).args(["timers", "list", "--type", "other"])), Value::Array(vec![]));
    for code in [0, 1] {
        exits_with(code, fusee(db, &[]).args(["timers", "cancel", &id]));
    }
}
