//! Limits, rates and stops for each tenant.

use fusee::{Action, JobId, JobState, NewJob, Reason, TenantLimits};

use super::{jobs_of, tenants_in_order};
use crate::cli::{exits_with, json_of};
use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        each_tenant_has_its_sessions_across_instances_and_an_operator_can_change_them,
        a_rate_binds_each_tenant_and_leaves_nothing_behind,
        a_new_rate_applies_at_once,
        a_stopped_tenant_holds_up_no_other_in_any_priority,
        a_job_gets_past_more_held_tenants_than_one_claim_looks_at,
        a_killed_instances_jobs_count_until_their_locks_expire,
    ],
}

const SESSIONS: &str = "fusee.listenerPort.p.maxSessionsPerTenant";
const RATE: &str = "fusee.listenerPort.p.rateLimitPerTenant";

fn with_port<'a>(limit: &'a str, value: &'a str) -> Vec<Setting<'a>> {
    vec![("fusee.listenerPort.p.destination", "default"), (limit, value), (WAIT, "50"), (TIMER_WAIT, "50")]
}

fn explain(db: &Db, id: JobId) -> Reason {
    db.client().jobs().explain(id).unwrap().unwrap()
}

/// Shows that the instances have looked for work in the default queue, whatever holds back its other jobs.
fn let_instances_look(db: &Db) {
    let id = db.enqueue(NewJob::new(Blank).tenant(uuid::Uuid::now_v7().to_string()));
    wait_until("a look for work", || db.state(id).is_none());
}

fn each_tenant_has_its_sessions_across_instances_and_an_operator_can_change_them(db: &Db) {
    let limit = |words: &str| json_of(fusee(db, &[]).args(["tenants", "limit", "b"]).args(words.split(' ')));
    db.client();
    assert_mentions(exits_with(2, fusee(db, &[]).args(["tenants", "limit", "b"])).1, &["need a port"]);
    let _engines = ["a", "b"].map(|name| db.builder(name, &with_port(SESSIONS, "2")).open().unwrap());
    let without = db.enqueue_many(many(asynchronous, 0..9, &[Step::Gate]));
    let ids = db.enqueue_many(
        [jobs_of("a", 100..109, &[Step::Gate]), jobs_of("b", 200..209, &[Step::Gate])].concat(),
    );
    let started = |expected: &[u32]| {
        db.journal.await_starts(expected.len());
        let_instances_look(db);
        let mut tenants = tenants_in_order(db);
        tenants.sort_unstable();
        assert_eq!(tenants, expected);
    };
    started(&[0, 0, 1, 1, 2, 2]);
    assert_mentions(explain(db, ids[8]), &["The port p allows the tenant a 2 in flight"]);
    assert_mentions(explain(db, without[8]), &["the jobs without a tenant"]);

    assert_eq!(limit("--max-sessions 4")[0]["limits"]["default"]["max_sessions"], 4);
    started(&[0, 0, 1, 1, 2, 2, 2, 2]);
    db.client().jobs().apply(ids[0], Action::Cancel).unwrap();
    started(&[0, 0, 1, 1, 1, 2, 2, 2, 2]);
    assert_eq!(limit("--port p")[0]["limits"], serde_json::json!({}));
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.numbers("SELECT COUNT(*) AS n FROM {}tenants"), [0]);
}

fn a_rate_binds_each_tenant_and_leaves_nothing_behind(db: &Db) {
    let settings = [with_port(RATE, "10/s"), vec![("fusee.results.keep", "PT1S")]].concat();
    let _engines = ["a", "b"].map(|name| db.builder(name, &settings).open().unwrap());
    let began = chrono::Utc::now();
    db.enqueue_many(
        [many(asynchronous, 0..8, &[]), jobs_of("a", 100..108, &[]), jobs_of("b", 200..208, &[])].concat(),
    );
    let mut starts = db.journal.await_starts(24);
    starts.sort_by_key(|start| start.at);
    for tenant in 0..3 {
        for (before, start) in (0..).zip(starts.iter().filter(|start| start.n / 100 == tenant)) {
            assert!((start.at - began).num_milliseconds() >= before * 100, "job {} started early", start.n);
        }
    }
    let left = "SELECT COUNT(*) AS n FROM {}admissions UNION ALL SELECT COUNT(*) FROM {}slots";
    wait_until("the tenants to be forgotten", || db.numbers(left) == [0, 0]);
}

fn a_new_rate_applies_at_once(db: &Db) {
    let _engine = db.engine(&with_port(RATE, "1/h"));
    let ids = db.enqueue_many([jobs_of("a", 100..103, &[]), jobs_of("b", 200..203, &[])].concat());
    db.await_jobs_left(4);
    let reason = explain(db, ids[2]);
    assert!(matches!(&reason, Reason::TenantRateLimited { ahead, .. } if ahead.number() == 1), "{reason}");
    let faster = TenantLimits::default().rate_limit("100/s".parse().unwrap());
    db.client().tenants().set_limits("a", "p", faster).unwrap();
    db.await_jobs_left(2);
    assert_eq!(db.state(ids[4]), Some(JobState::Ready));
}

fn a_stopped_tenant_holds_up_no_other_in_any_priority(db: &Db) {
    db.client().tenants().stop("a").unwrap();
    let ids = db.enqueue_many((100..130).map(|n| asynchronous(n, &[]).tenant("a").priority(n as i32)));
    db.enqueue_many([asynchronous(0, &[]), asynchronous(200, &[]).tenant("b")]);
    let engine = db.engine(&[(WAIT, "50")]);
    engine.wait_until_idle().unwrap();
    assert_eq!(
        (db.counts().ready, explain(db, ids[0]).to_string()),
        (30, "The tenant a is stopped.".to_owned())
    );
    assert_eq!(json_of(fusee(db, &[]).args(["tenants", "start", "a"]))[0]["is_stopped"], false);
    db.await_jobs_left(0);
}

fn a_job_gets_past_more_held_tenants_than_one_claim_looks_at(db: &Db) {
    const TENANTS: u32 = 2500;
    db.enqueue_many((0..2 * TENANTS).map(|n| NewJob::new(Blank).tenant((n % TENANTS).to_string())));
    let _engine = db.engine(&[with_port(RATE, "1/h"), vec![(BATCH, "200")]].concat());
    db.await_jobs_left(TENANTS.into());
    for tenant in ["!", "1500 and a half", "~"] {
        let id = db.enqueue(NewJob::new(Blank).tenant(tenant));
        wait_until("the new tenant's job", || db.state(id).is_none());
    }
    assert_eq!(db.counts().ready, u64::from(TENANTS));
}

fn a_killed_instances_jobs_count_until_their_locks_expire(db: &Db) {
    let settings = [with_port(SESSIONS, "2"), SHORT_LOCKS.to_vec()].concat();
    let killed = Process::instance(db, "killed", &settings);
    db.enqueue_many(jobs_of("a", 100..106, &[Step::Gate]));
    db.journal.await_starts(2);
    let _engine = db.engine(&settings);
    drop(killed);
    let mut restarted = Vec::from_iter(db.journal.await_starts(4).into_iter().map(|start| start.n).skip(2));
    restarted.sort_unstable();
    assert_eq!(restarted, [100, 101]);
    db.journal.open_gate();
    db.await_jobs_left(0);
}
