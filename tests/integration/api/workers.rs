//! The calls of the external task API, with their limits.

use std::io::{Read, Write};
use std::net::TcpStream;

use fusee::{Error, JobState};

use super::*;
use crate::support::script::Blank;
use crate::support::web::Site;
use crate::support::{NO_POLLING, RETRY, assert_mentions, wait_until};

crate::tests! {
    all: [
        a_task_shows_its_job_and_its_variables_become_the_result,
        a_failure_follows_the_workers_count_or_else_the_policy,
        a_worker_whose_lock_was_taken_over_changes_nothing,
        a_cancelled_task_is_gone,
        workers_on_two_instances_get_each_job_once,
    ],
    postgres: [a_waiting_fetch_is_woken_by_another_process],
    sqlite: [
        a_worker_that_hangs_up_leaves_no_job_locked,
        bad_requests_are_refused_with_their_cause,
        large_payloads_are_spread_over_several_fetches,
        waiting_fetches_hold_no_thread_and_have_a_limit,
        each_password_opens_only_its_own_part,
        shutdown_answers_waiting_fetches_and_still_takes_replies,
    ],
}

fn a_task_shows_its_job_and_its_variables_become_the_result(db: &Db) {
    let app = App::start(db, &[]);
    let payload = json!({ "name": "ü'\"", "size": [1, 2], "hidden": 1 }).to_string();
    let job = NewJob::from_json("resize", payload).priority(3).tenant("acme").business_key("order 7");
    let id = db.enqueue(job.metadata("traceparent", "00-1").keep_result());
    db.enqueue(Blank);
    let topic = json!({
        "topicName": "resize", "lockDuration": MINUTE, "variables": ["name", "size"], "includeExtensionProperties": true,
        "processVariables": {}, "businessKey": null, "withoutTenantId": false, "deserializeValues": true,
    });
    let (_, tasks) =
        app.try_fetch(json!({ "workerId": "w", "maxTasks": 5, "sorting": null, "topics": [topic] }));
    let ends_at =
        chrono::DateTime::parse_from_str(tasks[0]["lockExpirationTime"].as_str().unwrap(), "%FT%T%.3f%z");
    assert!((50..=60).contains(&(ends_at.unwrap().to_utc() - db.client().now().unwrap()).num_seconds()));
    let expected = json!([{
        "id": id, "topicName": "resize", "workerId": "w", "priority": 3, "tenantId": "acme", "businessKey": "order 7",
        "retries": null, "errorMessage": null, "errorDetails": null, "lockExpirationTime": tasks[0]["lockExpirationTime"],
        "processInstanceId": id, "executionId": id, "activityId": "resize", "activityInstanceId": id,
        "extensionProperties": { "traceparent": "00-1" },
        "variables": {
            "name": { "type": "String", "value": "ü'\"", "valueInfo": {} },
            "size": { "type": "Json", "value": "[1,2]", "valueInfo": {} },
        },
    }]);
    assert_eq!((tasks, db.state(id)), (expected, Some(JobState::Running)));
    let body = json!({
        "variables": { "size": { "type": "json", "value": "{\"w\": 5}" } }, "localVariables": { "ok": { "value": true } },
    });
    assert_eq!([0, 1].map(|_| app.reply(id, "complete", "w", body.clone())), [204, 404]);
    assert_eq!(result_of(db, id).unwrap(), json!({ "size": { "w": 5 }, "ok": true }));
}

fn a_failure_follows_the_workers_count_or_else_the_policy(db: &Db) {
    let (app, id) = (App::start(db, &[(RETRY, "R2/PT0.01S")]), db.enqueue(resize(0)));
    for (left, retries) in [(json!(null), 3), (json!(3), 2), (json!(2), 1), (json!(1), 0)] {
        let task = app.next("w", MINUTE);
        assert_eq!(task["retries"], left);
        assert_eq!([&task["errorMessage"], &task["errorDetails"]] == ["too\nbig", "stack"], !left.is_null());
        let failure = json!({ "errorMessage": "too\nbig", "errorDetails": "stack", "retries": retries, "retryTimeout": 20 });
        assert_eq!(app.reply(id, "failure", "w", failure), 204);
    }
    assert_eq!((db.state(id), db.job(id).attempts), (Some(JobState::Dead), 4));

    let by_policy = db.enqueue(resize(1));
    for state in [JobState::Running, JobState::Running] {
        app.next("w", MINUTE);
        assert_eq!(db.state(by_policy), Some(state));
        assert_eq!(app.reply(by_policy, "failure", "w", json!({})), 204);
    }
    assert_eq!(db.state(by_policy), Some(JobState::Dead));

    let [postponed, refused] = [2, 3].map(|n| db.enqueue(resize(n)));
    assert_eq!(app.fetch("w", 2, MINUTE, 0).len(), 2);
    assert_eq!(app.reply(postponed, "failure", "w", json!({ "retries": 1, "retryTimeout": MINUTE })), 204);
    let error = json!({ "errorCode": "NO_STOCK", "errorMessage": "sold out", "variables": { "left": { "value": 0 } } });
    assert_eq!(app.reply(refused, "bpmnError", "w", error), 204);
    assert_eq!([postponed, refused].map(|id| db.state(id).unwrap()), [JobState::Scheduled, JobState::Dead]);
    assert_eq!(db.job(refused).failures[0].message, "NO_STOCK: sold out\n\n{\"left\":0}");
}

fn a_worker_whose_lock_was_taken_over_changes_nothing(db: &Db) {
    let (app, other, id) = (App::start(db, &[]), App::start(db, &[]), db.enqueue(resize(0).keep_result()));
    let unlock = || app.send("POST", &format!("engine-rest/external-task/{id}/unlock"), &[], "").0;
    app.next("first", MINUTE);
    assert_eq!([unlock(), unlock()], [204, 204]);
    app.next("first", 1);
    assert_eq!(other.reply(id, "extendLock", "first", json!({ "newDuration": MINUTE })), 204);
    assert!(other.fetch("second", 1, MINUTE, 200).is_empty());
    assert_eq!(app.reply(id, "extendLock", "first", json!({ "newDuration": 1 })), 204);
    assert_eq!(id_of(&other.next("second", MINUTE)), id);
    assert!(matches!(db.client().jobs().explain(id).unwrap(), Some(fusee::Reason::WithWorker { .. })));
    let workers =
        || Vec::from_iter(db.client().workers().unwrap().into_iter().map(|it| (it.name, it.job_types.len())));
    wait_until("both workers' records", || {
        ["first", "second"].iter().all(|&it| workers().contains(&(it.into(), 2)))
    });

    let body = json!({ "errorCode": "x", "retries": 0, "newDuration": 1 });
    for verb in ["complete", "failure", "bpmnError", "extendLock", "unlock"] {
        assert_eq!(app.reply(id, verb, "first", body.clone()), 400, "{verb}");
    }
    assert_eq!((unlock(), db.state(id), db.job(id).attempts), (400, Some(JobState::Running), 0));
    app.complete(id, "second");
    assert_eq!(result_of(db, id).unwrap(), Value::Null);
}

fn a_cancelled_task_is_gone(db: &Db) {
    let app = App::start(db, &[]);
    let [answered, abandoned] = [MINUTE, 1000].map(|lock_millis| {
        let id = db.enqueue(resize(0).keep_result());
        app.next("w", lock_millis);
        assert!(db.client().jobs().cancel(id).unwrap());
        id
    });
    assert_eq!(app.reply(answered, "extendLock", "w", json!({ "newDuration": MINUTE })), 404);
    assert_eq!(app.reply(answered, "complete", "w", json!({})), 404);
    wait_until("its end", || {
        app.fetch("w", 1, MINUTE, 50).pop().ok_or(()).is_err() && db.state(abandoned).is_none()
    });
    assert!([answered, abandoned].iter().all(|&id| matches!(result_of(db, id), Err(Error::JobCancelled(_)))));
}

fn workers_on_two_instances_get_each_job_once(db: &Db) {
    let apps = [App::start(db, &[]), App::start(db, &[])];
    db.enqueue_many(
        (0..200).map(|n| if n % 2 == 0 { resize(n) } else { resize(n).tenant(format!("t{}", n % 7)) }),
    );
    let work = |worker: usize| {
        let (name, mut done) = (worker.to_string(), Vec::new());
        while db.counts().total() > 0 {
            let tasks = apps[worker % 2].fetch(&name, 9, MINUTE, 20);
            tasks.iter().for_each(|task| apps[worker / 2].complete(id_of(task), &name));
            done.extend(numbers(&tasks));
        }
        done
    };
    let mut done = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|it| scope.spawn(move || work(it))).map(|it| it.join().unwrap()).concat()
    });
    done.sort_unstable();
    assert_eq!(done, Vec::from_iter(0..200));
}

fn a_waiting_fetch_is_woken_by_another_process(db: &Db) {
    let app = App::start(db, &NO_POLLING);
    for n in 0..5 {
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| app.next("w", MINUTE));
            assert!(app.fetch("w", 1, MINUTE, 30).is_empty());
            let id = db.enqueue(resize(n));
            assert_eq!(id_of(&waiting.join().unwrap()), id);
        });
    }
}

/// Sends a fetch that waits, and does not read the answer.
fn open_fetch(remote: &Remote) -> TcpStream {
    let (host, path) = remote.0.trim_start_matches("http://").split_once('/').unwrap_or((&remote.0[7..], ""));
    let (mut stream, body) =
        (TcpStream::connect(host).unwrap(), fetch_request("gone", 5, 60 * MINUTE, MINUTE).to_string());
    let path = format!("/{path}/engine-rest/external-task/fetchAndLock").replace("//", "/");
    let headers =
        format!("host: {host}\r\nauthorization: Bearer open sesame\r\ncontent-length: {}", body.len());
    stream.write_all(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
    stream
}

/// Hangs up, and waits until the server has seen that.
fn hang_up(mut stream: TcpStream) {
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 0, "it was answered");
}

fn a_worker_that_hangs_up_leaves_no_job_locked(db: &Db) {
    let app = App::start(db, &[]);
    let waiting = open_fetch(&app);
    assert!(app.fetch("w", 1, MINUTE, 100).is_empty());
    hang_up(waiting);
    let first = db.enqueue(resize(0));
    assert_eq!(id_of(&app.next("w", MINUTE)), first);

    // This one hangs up while its claim waits for the database.
    let (second, mut writer) = (db.enqueue(resize(1)), db.connect());
    let claims = || app.engine.as_ref().unwrap().stats().claims;
    let before = claims();
    writer.run("BEGIN IMMEDIATE");
    let claiming = open_fetch(&app);
    std::thread::sleep(Duration::from_millis(200));
    hang_up(claiming);
    writer.run("ROLLBACK");
    assert_eq!(id_of(&app.next("w", MINUTE)), second);
    assert!(claims() > before);
}

fn bad_requests_are_refused_with_their_cause(db: &Db) {
    let (app, id) = (App::start(db, &[]), db.enqueue(resize(0)));
    let changes = [
        ("/maxTasks", json!(1001), "limit of 1000"),
        ("/maxTasks", json!(-1), "-1"),
        ("/workerId", json!(""), "workerId"),
        ("/asyncResponseTimeout", json!(1_800_001), "30 minutes"),
        ("/sorting", json!([{ "sortBy": "createTime" }]), "sorting"),
        ("/topics/0/lockDuration", json!(0), "lockDuration"),
        ("/topics/0/topicName", json!("blank"), "no topic \"blank\""),
        ("/topics/1/businessKey", json!("order 7"), "businessKey"),
        ("/topics/1/tenantIdIn", json!(["acme"]), "tenantIdIn"),
        ("/topics/1/withoutTenantId", json!(true), "withoutTenantId"),
        ("/topics/1/processVariables", json!({ "a": 1 }), "processVariables"),
    ];
    for (pointer, value, cause) in changes {
        let (mut request, (parent, name)) =
            (fetch_request("w", 1, MINUTE, 0), pointer.rsplit_once('/').unwrap());
        request.pointer_mut(parent).unwrap()[name] = value;
        let (status, refusal) = app.try_fetch(request);
        assert_eq!((status, &refusal["type"]), (400, &json!("InvalidRequestException")), "{pointer}");
        assert_mentions(refusal["message"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(app.reply(id, "complete", "w", json!({})), 400);
    app.next("w", MINUTE);
    let variable = |value: Value| json!({ "variables": { "v": value } });
    let replies = [
        ("complete", variable(json!({ "type": "Json", "value": "{" })), 400),
        ("complete", variable(json!({ "value": "x".repeat(9 << 20) })), 400),
        ("failure", json!({ "retries": -1 }), 400),
        ("bpmnError", json!({}), 400),
        ("extendLock", json!({ "newDuration": 0 }), 400),
        ("priority", json!({}), 404),
    ];
    for (verb, body, status) in replies {
        assert_eq!(app.reply(id, verb, "w", body), status, "{verb}");
    }
    assert_eq!(app.send("POST", "engine-rest/external-task/7/complete", &[], r#"{"workerId":"w"}"#).0, 404);
    assert_eq!(app.send("POST", "api/jobs", &[("expect", "100-continue")], &" ".repeat(17 << 20)).0, 413);
    app.complete(id, "w");
}

fn large_payloads_are_spread_over_several_fetches(db: &Db) {
    let app = App::start(db, &[]);
    db.enqueue_many(
        (0..5).map(|n| NewJob::from_json("resize", json!({ "n": n, "x": "x".repeat(6 << 20) }).to_string())),
    );
    let mut request = fetch_request("w", 10, MINUTE, MINUTE);
    request["topics"][0]["variables"] = json!(["n"]);
    // The jobs that did not fit are given back in the background, so a later fetch may find only some of them.
    let mut fetched = Vec::new();
    while fetched.len() < 5 {
        let more = numbers(app.try_fetch(request.clone()).1.as_array().unwrap());
        assert!((1..=2).contains(&more.len()), "{more:?} after {fetched:?}");
        fetched.extend(more);
    }
    fetched[2..].sort();
    assert_eq!(fetched, [0, 1, 2, 3, 4]);
}

fn waiting_fetches_hold_no_thread_and_have_a_limit(db: &Db) {
    let files = rustix::process::Resource::Nofile;
    let maximum = rustix::process::getrlimit(files).maximum;
    rustix::process::setrlimit(files, rustix::process::Rlimit { current: maximum, maximum }).unwrap();
    let site = Site::start(db, &["serve"], &EXTERNAL);
    let remote = Remote(site.url.clone());
    assert!(remote.fetch("w", 1, MINUTE, 1).is_empty());
    let threads = site.process.status("Threads");
    let is_full = || remote.try_fetch(fetch_request("w", 1, MINUTE, 1)).0 == 429;
    let mut waiting = Vec::from_iter((0..1000).map(|_| open_fetch(&remote)));
    wait_until("the limit", || {
        is_full() || {
            // A look can take the last place just as a fetch comes.
            waiting.push(open_fetch(&remote));
            false
        }
    });
    assert!(site.process.status("Threads") <= threads + 4);
    assert!(remote.fetch("w", 1, MINUTE, 0).is_empty());
    drop(waiting);
    wait_until("a free place", || !is_full());
}

fn each_password_opens_only_its_own_part(db: &Db) {
    let site = Site::start(db, &["run"], &[&EXTERNAL[..], &[("fusee.dashboard.password", "ops")]].concat());
    let status = |path, authorization| site.send("GET", path, &[("authorization", authorization)], "").status;
    // These are "anyone:open sesame" and "anyone:ops".
    let (api, dashboard) = ("Basic YW55b25lOm9wZW4gc2VzYW1l", "Basic YW55b25lOm9wcw==");
    let cases =
        [(api, 200), ("Bearer open sesame", 200), (dashboard, 401), ("Bearer ", 401), ("Bearer open", 401)];
    assert_eq!(cases.map(|(given, _)| status("api/openapi.json", given)), cases.map(|(_, status)| status));
    assert_eq!(
        [status("overview", api), status("metrics", api), status("overview", dashboard)],
        [401, 401, 200]
    );
    assert_eq!([status("engine-rest/engine", dashboard), status("engine-rest/engine", api)], [401, 404]);
    assert_eq!(
        site.send("POST", "api/jobs", &[("authorization", api), ("origin", "http://localhost")], "").status,
        403
    );

    let without = Site::start(&Db::new(db.flavor), &["serve"], &EXTERNAL[1..]);
    assert_eq!(Remote(without.url.clone()).try_fetch(fetch_request("w", 1, MINUTE, 0)).0, 404);
    for settings in [&[][..], &[(PASSWORD.0, "")]] {
        assert_mentions(Api::new(&db.engine(settings)).err().unwrap(), &["fusee.api.password"]);
    }
}

fn shutdown_answers_waiting_fetches_and_still_takes_replies(db: &Db) {
    let (mut app, id) = (App::start(db, &[]), db.enqueue(resize(0)));
    app.next("w", MINUTE);
    let mut waiting = open_fetch(&app);
    wait_until("the fetch to wait", || db.client().workers().unwrap().iter().any(|it| it.name == "gone"));
    assert!(app.engine.take().unwrap().shutdown().is_clean());
    let mut answer = [0; 12];
    waiting.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 200");
    wait_until("the refusal", || app.try_fetch(fetch_request("w", 1, MINUTE, 0)).0 == 503);
    app.complete(id, "w");
}
