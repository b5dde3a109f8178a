//! Results and workflows on the command line.

use serde_json::json;

use super::*;
use crate::cli::{COMMAND, enqueue, exits_with, json_of};
use crate::support::assert_mentions;
use crate::support::process::fusee;

crate::tests! {
    all: [a_programs_output_is_its_result, a_workflow_can_be_shown_signalled_and_restarted],
}

fn a_programs_output_is_its_result(db: &Db) {
    let program = r#"sh -c 'read n; [ $n != 0 ] || { echo no zero >&2; exit 3; }; head -c $n /dev/zero | tr -c x x; echo'"#;
    let kept = enqueue(db, &["2", "--keep-result"]).to_string();
    assert_mentions(
        exits_with(1, fusee(db, &[]).args(["jobs", "wait", &kept, "--timeout", "10ms"])).1,
        &["not ended yet"],
    );
    let handler = Handler::workflow(async |Flow(_), flow| {
        flow.run::<String>("program", NewJob::from_json("job", "1")).await
    });
    let _engine = db
        .builder_with(&[(COMMAND, program), ("fusee.handler.job.retry", "R1/PT0S")], handler)
        .open()
        .unwrap();

    let waiting_for =
        |code, payload| exits_with(code, fusee(db, &[]).args(["enqueue", "job", payload, "--wait"]));
    assert_eq!(exits_with(0, fusee(db, &[]).args(["jobs", "wait", &kept])).0, "xx\n");
    assert_eq!(
        json_of(fusee(db, &[]).args(["jobs", "wait", &kept])),
        json!({ "id": kept, "result": "xx\n" })
    );
    assert_eq!(waiting_for(0, "3000000").0.len(), 3_000_001);
    assert_mentions(waiting_for(1, "0").1, &["has failed: no zero"]);
    assert_mentions(waiting_for(1, "9000000").1, &["limit of 8 MiB"]);
    assert_eq!(db.value::<String>(db.start(0)), "x\n");
}

fn a_workflow_can_be_shown_signalled_and_restarted(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(_), flow| async move {
        log.step(&flow, "<charge>").await?;
        flow.signal_within::<Vec<i32>>("approval", HOUR).await
    });
    let id = db.enqueue(NewJob::new(Flow(0)).unique("order 7").keep_result());
    let (text, run) =
        (id.to_string(), |code, arguments: &[&str]| exits_with(code, fusee(db, &[]).args(arguments)));
    db.await_parked(id, "approval");
    assert_mentions(
        run(0, &["jobs", "show", &text]).0,
        &["It waits for the signal \"approval\" until", "<charge>", "done", "waiting"],
    );
    let shown = json_of(fusee(db, &[]).args(["jobs", "show", &text]));
    assert_eq!([&shown["steps"][0]["value"], &shown["reason"]["kind"]], ["\"<charge>\"", "workflow_waits"]);

    run(0, &["jobs", "restart", &text, "--from", "<charge>"]);
    wait_until("the second charge", || log.count("<charge>") == 2);
    assert_mentions(run(2, &["signal", &text, "approval", "[1,"]).1, &["not JSON"]);
    assert_mentions(run(2, &["signal", "order 7", "approval"]).1, &["not a job id"]);
    assert_eq!(run(0, &["signal", &text, "other", "--once", "k"]).0, "sent\n");
    assert_mentions(run(0, &["signal", &text, "approval", "--once", "k"]).0, &["repeat"]);
    run(0, &["signal", "--by-key", "order 7", "approval", "[-1]"]);
    assert_eq!(run(0, &["jobs", "wait", &text]).0, "[-1]\n");
    assert_mentions(run(1, &["signal", &text, "approval"]).1, &["may have ended"]);
    assert_mentions(run(0, &["jobs", "show", &text]).0, &["It has finished", "[-1]"]);
}
