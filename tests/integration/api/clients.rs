//! Workers in other languages, as real processes: Camunda's own JavaScript client, and the Python example.

use std::process::Command;

use super::*;
use crate::support::process::Process;
use crate::support::server::find;
use crate::support::web::Site;

crate::tests! {
    all: [camundas_client_completes_fails_extends_and_outlives_kills],
    sqlite: [the_python_example_resizes_and_reports_failures],
}

/// `scripts/get-tools` installs the client from `package-lock.json`, and names its folder.
fn javascript_worker(db: &Db, name: &str, site: &Site) -> Process {
    let folder =
        std::env::var("FUSEE_TEST_NODE_HOME").expect("the npm package is missing; scripts/test gets it");
    let mut node = Command::new(find("node"));
    node.current_dir(folder).args(["--input-type=module", "--eval", include_str!("../../workers/worker.js")]);
    Process::spawn(db, name, node.args([&format!("{}/engine-rest", site.url), name, PASSWORD.1]))
}

fn camundas_client_completes_fails_extends_and_outlives_kills(db: &Db) {
    let settings = [&EXTERNAL[..], &QUICK_POLLS].concat();
    let order = |action: &str| {
        let payload = json!({ "action": action, "size": { "w": 2 }, "big": 1_u64 << 40, "ratio": 0.5 });
        db.enqueue(NewJob::from_json("resize", payload.to_string()).keep_result())
    };
    let site = Site::start(db, &["serve"], &settings);
    let mut worker = javascript_worker(db, "first", &site);
    let expected = |by| json!({ "by": by, "size": { "w": 4 }, "big": (1_u64 << 40) + 1, "ratio": 0.25 });
    for action in ["complete", "fail twice", "outlast the lock"] {
        assert_eq!(result_of(db, order(action)).unwrap(), expected("first"), "{action}");
    }
    assert!(result_of(db, order("refuse")).unwrap_err().to_string().ends_with("TOO_LARGE: no"));

    let orphan = order("hang in the first");
    assert_eq!(worker.read_line(), "hanging");
    drop(worker);
    let mut worker = javascript_worker(db, "second", &site);
    assert_eq!(result_of(db, orphan).unwrap(), expected("second"));

    // The worker's lock is in the database, so it completes the job on the instance that takes the killed one's place.
    let survivor = order("wait for input");
    assert_eq!(worker.read_line(), "waiting");
    let _site = site.restart(db, &["serve"], &settings);
    drop(worker.take_input());
    assert_eq!(result_of(db, survivor).unwrap(), expected("second"));
    assert_eq!(result_of(db, order("complete")).unwrap(), expected("second"));
}

fn the_python_example_resizes_and_reports_failures(db: &Db) {
    let site = Site::start(db, &["serve"], &[&EXTERNAL[..], &[("fusee.retry", "R2/PT0.01S")]].concat());
    let mut python = Command::new(find("python3"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/worker.py"));
    let _worker =
        Process::spawn(db, "python", python.env("FUSEE_URL", &site.url).env("FUSEE_PASSWORD", PASSWORD.1));
    let order = |payload: Value| {
        result_of(db, db.enqueue(NewJob::from_json("resize", payload.to_string()).keep_result()))
    };
    let image = json!({ "size": { "width": 1600, "height": 900 }, "longest": 400 });
    assert_eq!(order(image).unwrap(), json!({ "size": { "width": 400, "height": 225 } }));
    assert!(order(json!({})).unwrap_err().to_string().contains("KeyError"));
}
