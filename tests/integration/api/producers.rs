//! The API for producers.

use fusee::{Handler, JobState, Workflow};

use super::*;
use crate::support::script::Blank;
use crate::support::{assert_mentions, wait_until};

crate::tests! {
    all: [a_workflow_is_started_signalled_and_awaited, an_idempotency_key_outlives_its_job_and_any_race],
    sqlite: [options_are_stored_or_refused, the_document_describes_each_route],
}

fn enqueue(remote: &Remote, key: Option<&str>, job: Value) -> (u16, Value) {
    remote.send("POST", "api/jobs", key.map(|key| ("idempotency-key", key)).as_slice(), &job.to_string())
}

fn a_workflow_is_started_signalled_and_awaited(db: &Db) {
    let waiter = Handler::workflow(|Blank, flow: Workflow| flow.signal::<Value>("go")).for_type("waiter");
    let app = App::of(db.builder("a", &[&EXTERNAL[..], &QUICK_POLLS].concat()).handler(waiter));
    let [id, cancelled] =
        [0; 2].map(|_| id_of(&enqueue(&app, None, json!({ "type": "waiter", "payload": null })).1));
    let get = |path: String| app.send("GET", &format!("api/jobs/{path}"), &[], "");
    let post =
        |path: String, body| app.send("POST", &format!("api/jobs/{path}"), &[("idempotency-key", "k")], body);

    let (status, job) = get(format!("{id}/result?wait=10ms"));
    assert_eq!((status, &job["job"]["type"], &job["job"]["payload"]), (202, &json!("waiter"), &Value::Null));
    assert_eq!(post(format!("{id}/signals/go"), r#"{"n": 1}"#), (200, json!({ "applied": true })));
    let finished = (200, json!({ "id": id, "state": "finished", "result": { "n": 1 } }));
    assert_eq!([get(format!("{id}/result")), get(id.to_string())], [finished.clone(), finished]);
    assert_eq!(post(format!("{id}/signals/go"), "").0, 404);
    assert_eq!(post(format!("{id}/cancel"), ""), (200, json!({ "applied": false })));

    assert_eq!(post(format!("{cancelled}/cancel"), ""), (200, json!({ "applied": true })));
    assert_eq!(get(format!("{cancelled}/result")).1["state"], "cancelled");
    let unknown = uuid::Uuid::now_v7();
    assert_eq!(
        [
            get(unknown.to_string()).0,
            get(format!("{unknown}/result")).0,
            post(format!("{unknown}/cancel"), "").0
        ],
        [404; 3]
    );
}

fn an_idempotency_key_outlives_its_job_and_any_race(db: &Db) {
    let (app, job) = (App::start(db, &[]), json!({ "type": "blank", "payload": null, "keepResult": false }));
    for key in ["first", "second", "third"] {
        let send = || enqueue(&app, Some(key), job.clone());
        let mut answers =
            std::thread::scope(|scope| [0; 6].map(|_| scope.spawn(send)).map(|it| it.join().unwrap()));
        answers.sort_by_key(|(status, _)| *status);
        assert_eq!(
            answers.each_ref().map(|(status, _)| *status),
            [200, 200, 200, 200, 200, 201],
            "{answers:?}"
        );
        db.await_jobs_left(0);
        assert!(answers.iter().all(|(_, enqueued)| *enqueued == send().1));
    }
    wait_until("the count", || app.engine.as_ref().unwrap().stats().finished == 3);
    assert_eq!(enqueue(&app, Some("first"), json!({ "type": "resize" })).0, 409);

    let (holder, merged) = (db.enqueue(resize(0).unique("u")), json!({ "type": "resize", "uniqueKey": "u" }));
    assert_eq!([0; 2].map(|_| id_of(&enqueue(&app, Some("merged"), merged.clone()).1)), [holder; 2]);
}

fn options_are_stored_or_refused(db: &Db) {
    let app = App::start(db, &[]);
    let job = r#"{"type": "resize", "payload": [1.10, 123456789012345678901234567890], "queue": "q", "priority": 4,
        "tenant": "acme", "after": "1h", "retry": "R1/PT1S", "exclusiveKey": "e", "uniqueKey": "u", "businessKey": "b",
        "metadata": {"by": "me"}}"#;
    let stored = db.job(id_of(&app.send("POST", "api/jobs", &[("traceparent", "00-1")], job).1));
    assert_eq!(stored.payload, "[1.10, 123456789012345678901234567890]");
    assert_eq!((stored.queue.as_str(), stored.priority, stored.state), ("q", 4, JobState::Scheduled));
    let keys = [&stored.exclusive_key, &stored.unique_key, &stored.business_key];
    assert_eq!(keys.map(|key| key.as_ref().unwrap().as_str()), ["e", "u", "b"]);
    assert_eq!(json!(stored.metadata), json!({ "by": "me", "traceparent": "00-1" }));

    let refusals = [
        (json!({}), "type"),
        (json!({ "type": "resize", "delay": "1h" }), "unknown field `delay`"),
        (json!({ "type": "resize", "after": "1h", "at": "2030-01-01T00:00:00Z" }), "not both"),
        (json!({ "type": "resize", "after": "soon" }), "not a duration"),
        (json!({ "type": "resize", "payload": "x".repeat(9 << 20) }), "8 MiB"),
    ];
    for (job, cause) in refusals {
        let (status, refusal) = enqueue(&app, None, job);
        assert_eq!(status, 400);
        assert_mentions(&refusal["message"], &[cause]);
    }
    assert_eq!(db.counts().total(), 1);
}

fn the_document_describes_each_route(db: &Db) {
    let app = App::start(db, &[]);
    let (id, document) =
        (db.enqueue(resize(0).keep_result()), app.send("GET", "api/openapi.json", &[], "").1);
    assert!(db.client().jobs().cancel(id).unwrap());
    let paths = document["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 5);
    for (path, methods) in paths {
        let (method, operation) = methods.as_object().unwrap().iter().next().unwrap();
        let path = format!("api{}", path.replace("{id}", &id.to_string()).replace("{name}", "go"));
        let (status, answer) = app.send(&method.to_uppercase(), &path, &[], "");
        let schema =
            &operation["responses"][status.to_string()]["content"]["application/json"]["schema"]["$ref"];
        let schema = document.pointer(&schema.as_str().expect(&path)[1..]).unwrap();
        assert!(
            answer.as_object().unwrap().keys().all(|name| !schema["properties"][name].is_null()),
            "{path}"
        );
        assert_ne!(answer["message"], "the API has no such path");
    }
}
