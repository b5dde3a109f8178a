//! The rules that hold for a handler's jobs hold for a worker's too.

use fusee::{Action, Handler, JobResult, JobState, NewTimer, Schedule, Workflow};

use super::*;
use crate::support::script::Blank;
use crate::support::web::Site;
use crate::support::{HISTORY, assert_mentions, wait_until};

crate::tests! {
    all: [
        keys_joins_and_priorities_decide_what_a_worker_gets,
        ports_and_tenants_limit_what_is_in_the_workers_hands,
        a_job_that_kills_its_workers_dies_and_its_neighbours_finish,
        a_workflow_hands_a_step_to_a_worker,
        a_timer_fires_for_a_worker,
        later_firings_wait_for_the_retry_of_one_that_a_worker_has_failed,
    ],
    sqlite: [a_job_that_runs_at_most_once_goes_to_one_worker, settings_that_contradict_an_external_type_are_refused],
}

/// It runs on `fusee serve` alone, which must then do all that an engine does for keys and joins.
fn keys_joins_and_priorities_decide_what_a_worker_gets(db: &Db) {
    let site = Site::start(db, &["serve"], &[&EXTERNAL[..], &QUICK_POLLS, &[(HISTORY, "PT1H")]].concat());
    let remote = Remote(site.url.clone());
    let keyed = db.enqueue_many([1, 2].map(|n| resize(n).exclusive("key")));
    let join = db.enqueue(resize(3).after_all(keyed.clone()));
    for (id, n) in [(keyed[0], 1), (keyed[1], 2), (join, 3)] {
        assert_eq!(numbers(&remote.fetch("w", 9, MINUTE, MINUTE)), [n]);
        assert!(remote.fetch("w", 9, MINUTE, 0).is_empty());
        remote.complete(id, "w");
    }
    assert_eq!(
        (db.state(join), remote.reply(join, "complete", "w", json!({}))),
        (Some(JobState::Finished), 404)
    );

    let crop = |n: u32| NewJob::from_json("crop", json!({ "n": n }).to_string());
    let past = chrono::Utc::now() - Duration::from_secs(60);
    db.enqueue_many([resize(4), crop(3).priority(1), resize(1).priority(9).at(past), crop(2).priority(5)]);
    assert_eq!([0; 4].map(|_| numbers(&remote.fetch("w", 1, MINUTE, 0))).concat(), [1, 2, 3, 4]);
}

fn ports_and_tenants_limit_what_is_in_the_workers_hands(db: &Db) {
    let port = [
        ("fusee.listenerPort.gpu.destination", "gpu"),
        ("fusee.listenerPort.gpu.maxSessions", "3"),
        ("fusee.listenerPort.gpu.maxSessionsPerTenant", "2"),
    ];
    let app = App::start(db, &port);
    db.enqueue_many((0..5).map(|n| resize(n).queue("gpu").tenant("large")));
    let first = app.fetch("w", 9, MINUTE, 0);
    assert_eq!(numbers(&first), [0, 1]);
    db.enqueue_many((10..15).map(|n| resize(n).queue("gpu").tenant("small")));
    assert_eq!(numbers(&app.fetch("other", 9, MINUTE, MINUTE)), [10]);
    assert!(app.fetch("w", 9, MINUTE, 100).is_empty());
    first.iter().for_each(|task| app.complete(id_of(task), "w"));
    assert_eq!(app.fetch("w", 9, MINUTE, MINUTE).len(), 2);
    assert_eq!(db.counts().running, 3);
}

/// A worker dies whenever it is handed the first job, and then finishes none of the others either.
fn a_job_that_kills_its_workers_dies_and_its_neighbours_finish(db: &Db) {
    let (app, ids) = (App::start(db, &[]), db.enqueue_many((0..4).map(resize)));
    let mut deaths = 0;
    while db.counts().total() > db.counts().dead {
        let worker = format!("worker {deaths}");
        match app.fetch(&worker, 9, 300, 100) {
            tasks if numbers(&tasks).contains(&0) => deaths += 1,
            tasks => tasks.iter().for_each(|task| app.complete(id_of(task), &worker)),
        }
    }
    assert_eq!((deaths, db.dead_letters()), (5, vec![ids[0]]));
    assert_mentions(&db.job(ids[0]).failures[0].message, &["crashed"]);
}

fn a_job_that_runs_at_most_once_goes_to_one_worker(db: &Db) {
    let app = App::start(db, &[("fusee.handler.resize.atMostOnce", "true")]);
    let [failed, cut_off] =
        [MINUTE, 1].map(|lock_millis| (db.enqueue(resize(0)), app.next("w", lock_millis)).0);
    assert_eq!(app.reply(failed, "failure", "w", json!({ "retries": 5 })), 204);
    while db.dead_letters().len() < 2 {
        assert!(app.fetch("other", 9, MINUTE, 20).is_empty());
    }
    assert_mentions(&db.job(cut_off).failures[0].message, &["outcome unknown"]);
}

fn a_workflow_hands_a_step_to_a_worker(db: &Db) {
    async fn album(_: Blank, flow: Workflow) -> JobResult<String> {
        let resized: Value = flow.run("resize", resize(1)).await?;
        flow.run::<()>("no value", resize(2)).await?;
        let refusal = flow.run::<()>("refused", resize(3)).await.unwrap_err();
        Ok(format!("{} and {refusal}", resized["width"]))
    }
    let app = App::of(
        db.builder("a", &[&EXTERNAL[..], &QUICK_POLLS].concat())
            .handler(Handler::workflow(album).for_type("album")),
    );
    let id = db.enqueue(NewJob::from_json("album", "null").keep_result());
    let width = json!({ "variables": { "width": { "value": 640 } } });
    for (verb, body) in
        [("complete", width), ("complete", json!({})), ("bpmnError", json!({ "errorCode": "CORRUPT" }))]
    {
        let task = app.next("w", MINUTE);
        assert_eq!(task["processInstanceId"], json!(id));
        assert_eq!(app.reply(id_of(&task), verb, "w", body), 204);
    }
    assert_mentions(result_of(db, id).unwrap(), &["640 and the step", "CORRUPT"]);
}

fn a_timer_fires_for_a_worker(db: &Db) {
    let app = App::start(db, &[]);
    db.client()
        .timers()
        .create(NewTimer::from_json("resize", "[7]", Schedule::after(Duration::ZERO)))
        .unwrap();
    let task = app.next("w", MINUTE);
    assert_eq!(task["variables"], json!({ "payload": { "type": "Json", "value": "[7]", "valueInfo": {} } }));
    app.complete(id_of(&task), "w");
}

fn settings_that_contradict_an_external_type_are_refused(db: &Db) {
    let cases = [
        (("fusee.handler.blank.external", "true"), "two handlers"),
        (("fusee.handler.resize.command", "true"), "two handlers"),
        (("fusee.handler.resize.timeout", "PT1S"), "lockDuration"),
    ];
    for (setting, cause) in cases {
        assert_mentions(db.builder("a", &[&EXTERNAL[..], &[setting]].concat()).open().unwrap_err(), &[cause]);
    }
}

fn later_firings_wait_for_the_retry_of_one_that_a_worker_has_failed(db: &Db) {
    let app = App::start(db, &[("fusee.task.resize.schedule", "R/PT1H")]);
    let fire = || {
        let before = db.counts().total();
        db.client().tasks().run_now("resize").unwrap();
        wait_until("the firing's job", || db.counts().total() > before);
    };
    fire();
    let failed = id_of(&app.next("w", MINUTE));
    assert_eq!(app.reply(failed, "failure", "w", json!({ "retries": 1, "retryTimeout": 60 * MINUTE })), 204);
    fire();
    assert_eq!((db.job(failed).state, db.job(failed).attempts), (JobState::Scheduled, 1));
    db.client().jobs().apply(failed, Action::RunNow).unwrap();
    assert_eq!(id_of(&app.next("w", MINUTE)), failed);
    app.complete(failed, "w");
    assert_ne!(id_of(&app.next("w", MINUTE)), failed);
}
