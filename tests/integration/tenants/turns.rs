//! Tenants take turns, and a job keeps its tenant wherever it goes.

use std::time::Duration;

use fusee::{Action, Handler, JobFilter, JobState, NewJob, Reason, Workflow};

use super::{jobs_of, tenants_in_order};
use crate::cli::{exits_with, json_of};
use crate::support::process::fusee;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        tenants_take_turns_and_the_jobs_without_one_count_as_one,
        a_weight_gives_a_tenant_more_of_each_round,
        priority_comes_before_turns,
        a_tenants_timer_does_not_wait_for_anothers_due_timers,
        large_claims_take_each_job_of_long_and_short_tenants_once,
        a_job_that_is_released_behind_a_large_backlog_runs_again,
        children_follow_ups_and_workflows_inherit_the_tenant,
        tenants_show_in_the_inbox_the_status_and_searches,
    ],
    servers: [a_job_that_an_open_transaction_holds_does_not_hold_up_its_tenant],
}

/// One job at a time, so that the order of the starts is that of the claims.
const ONE_BY_ONE: [Setting<'_>; 2] = [("fusee.maxAsyncHandlers", "1"), (BATCH, "1")];

fn tenants_take_turns_and_the_jobs_without_one_count_as_one(db: &Db) {
    db.enqueue_many(many(asynchronous, 0..4, &[]));
    db.enqueue_many(
        [jobs_of("a", 100..106, &[]), jobs_of("b", 200..202, &[]), jobs_of("c", 300..303, &[])].concat(),
    );
    let _engine = db.engine(&ONE_BY_ONE);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 100, 200, 300, 1, 101, 201, 301, 2, 102, 302, 3, 103, 104, 105]);
}

fn a_weight_gives_a_tenant_more_of_each_round(db: &Db) {
    db.enqueue_many([jobs_of("a", 100..107, &[]), jobs_of("b", 200..203, &[])].concat());
    assert_eq!(json_of(fusee(db, &[]).args(["tenants", "weight", "a", "3"]))[0]["weight"], 3);
    assert_mentions(
        exits_with(2, fusee(db, &[]).args(["tenants", "weight", "a", "0"])).1,
        &["from 1 to 1000"],
    );
    let _engine = db.engine(&ONE_BY_ONE);
    db.await_jobs_left(0);
    assert_eq!(tenants_in_order(db), [1, 1, 1, 2, 1, 1, 1, 2, 1, 2]);
}

fn priority_comes_before_turns(db: &Db) {
    db.enqueue_many(jobs_of("a", 100..102, &[]));
    db.enqueue_many(many(asynchronous, 0..2, &[]).into_iter().map(|job| job.priority(1)));
    db.enqueue_many(jobs_of("b", 200..202, &[]).into_iter().map(|job| job.priority(2)));
    let _engine = db.engine(&ONE_BY_ONE);
    db.await_jobs_left(0);
    assert_eq!(tenants_in_order(db), [2, 2, 0, 0, 1, 1]);
}

fn a_tenants_timer_does_not_wait_for_anothers_due_timers(db: &Db) {
    db.enqueue_many(
        (0..3000).map(|_| asynchronous(100, &[Step::Sleep(10)]).tenant("a").after(Duration::ZERO)),
    );
    let quiet = db.enqueue(asynchronous(200, &[]).tenant("b").after(Duration::ZERO));
    let later = db.enqueue(asynchronous(300, &[]).tenant("c").after(Duration::from_secs(3600)));
    let _engine = db.engine(&ONE_BY_ONE);
    wait_until("the quiet tenant's timer", || db.state(quiet).is_none());
    assert_eq!((db.journal.order()[1], db.state(later)), (200, Some(JobState::Scheduled)));
}

fn large_claims_take_each_job_of_long_and_short_tenants_once(db: &Db) {
    let mut random = fastrand::Rng::with_seed(16);
    let job = |n| match random.u32(..10) {
        0 => asynchronous(n, &[]),
        1..5 => asynchronous(n, &[]).tenant("largest"),
        5..7 => asynchronous(n, &[]).tenant(format!("médium {}", random.u32(..20))),
        _ => asynchronous(n, &[]).tenant(random.u32(..800).to_string()),
    };
    db.enqueue_many((0..4000).map(job));
    let settings = [(BATCH, "300"), ("asyncJobExecutor.queueSize", "600"), ("fusee.maxAsyncHandlers", "300")];
    let _engines = ["a", "b"].map(|name| db.builder(name, &settings).open().unwrap());
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..4000);
    assert!(db.client().tenants().list(9).unwrap().is_empty());
}

fn a_job_that_is_released_behind_a_large_backlog_runs_again(db: &Db) {
    let first = db.enqueue(NewJob::new(Blank).tenant("a"));
    db.client().jobs().apply(first, Action::Suspend).unwrap();
    db.enqueue_many((0..2500).map(|_| NewJob::new(Blank).tenant("a")));
    let _engine = db.engine(&[(BATCH, "100")]);
    db.await_jobs_left(1);
    db.client().jobs().apply(first, Action::Resume).unwrap();
    db.await_jobs_left(0);
}

fn a_job_that_an_open_transaction_holds_does_not_hold_up_its_tenant(db: &Db) {
    db.keep_to_one_node();
    let ids = db.enqueue_many(jobs_of("a", 100..108, &[]));
    let mut connection = db.connect();
    connection.batch_execute("BEGIN").unwrap();
    ids[..5].iter().for_each(|&id| connection.within(db.client()).jobs().apply(id, Action::Suspend).unwrap());
    let _engine = db.engine(&ONE_BY_ONE);
    db.await_jobs_left(5);
    connection.batch_execute("ROLLBACK").unwrap();
    db.await_jobs_left(0);
}

fn children_follow_ups_and_workflows_inherit_the_tenant(db: &Db) {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Whose;
    impl fusee::Job for Whose {
        const TYPE: &str = "whose";
    }
    let whose = Handler::blocking_with_result(|Whose, context| Ok(context.tenant().map(ToString::to_string)));
    let flow = Handler::workflow(|Blank, flow: Workflow| async move {
        flow.sleep("pause", Duration::from_millis(1)).await?;
        let inherited: String = flow.run("inherited", Whose).await?;
        let named: String = flow.run("named", NewJob::new(Whose).tenant("b")).await?;
        Ok([flow.tenant().unwrap().to_string(), inherited, named])
    });
    let _engine = db.builder("a", &[]).handler(whose).handler(flow.for_type("flow")).open().unwrap();
    let id = db.enqueue(NewJob::from_json("flow", "null").tenant("a").exclusive("k").keep_result());
    assert_eq!(db.client().wait_for::<[String; 3]>(id, None).unwrap(), ["a", "a", "b"]);

    let unhandled = || NewJob::from_json("unhandled", "{}");
    let dead = db.enqueue(
        blocking(0, &[Step::UniqueChild(1, "u".into()), Step::GiveUp]).tenant("c").on_dead(unhandled()),
    );
    db.await_dead(dead);
    let of_c = JobFilter { tenant: Some("c".parse().unwrap()), ..JobFilter::default() };
    assert_eq!(db.client().jobs().count(&of_c, 9).unwrap().number(), 3);
    db.journal.open_gate();
}

fn tenants_show_in_the_inbox_the_status_and_searches(db: &Db) {
    let run = |words: &str| json_of(fusee(db, &[]).args(words.split(' ')));
    db.client();
    run("enqueue unhandled --tenant small --in 1h");
    db.sql("INSERT INTO {}inbox (job_type, payload, tenant) VALUES ('x', '1', 'large'), ('x', '2', 'large')");
    db.sql("INSERT INTO {}inbox (job_type, payload, tenant) VALUES ('x', '3', ' padded')");
    let engine = db.engine(&[]);
    let refused = wait_for("the refused row", || db.dead_letters().pop());
    assert_mentions(&db.job(refused).failures[0].message, &["tenant name", "space"]);
    let counts = |tenant: &serde_json::Value| {
        format!("{} {} {}", tenant["name"], tenant["ready"], tenant["scheduled"])
    };
    let in_status = Vec::from_iter(run("status")["tenants"].as_array().unwrap().iter().map(counts));
    assert_eq!(in_status, [r#""large" 2 0"#, r#""small" 0 1"#]);
    assert_eq!(counts(&run("tenants show small")[0]), in_status[1]);
    let found = run("jobs list --tenant large --state ready");
    assert_eq!(Vec::from_iter(found.as_array().unwrap().iter().map(|job| &job["tenant"])), ["large"; 2]);
    engine.shutdown();

    let _engine = db.engine(&ONE_BY_ONE);
    let ids = db.enqueue_many(
        [jobs_of("a", 100..150, &[Step::Gate]), jobs_of("b", 200..203, &[Step::Gate])].concat(),
    );
    db.journal.await_starts(1);
    let reason = db.client().jobs().explain(ids[52]).unwrap().unwrap();
    assert!(matches!(&reason, Reason::TenantsTurn { ahead, .. } if ahead.number() <= 2), "{reason}");
    db.journal.open_gate();
}
