//! Queues, listener ports, topics and sizing advice.

use fusee::{Action, EngineBuilder, JobState, ListenerPort, PortInfo, PortState, Reason, Subscription};

use crate::cli::{exits_with, json_of};
use crate::support::process::fusee;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        a_port_admits_nothing_between_its_high_and_low_thresholds,
        a_rate_limit_holds_across_instances,
        a_job_behind_a_rate_limit_says_so,
        a_stopped_port_stays_stopped_until_it_is_started,
        failures_pause_a_port_until_a_trial_succeeds,
        each_of_many_ports_gets_its_turn_beside_a_backlog,
        a_port_that_is_declared_for_another_queue_leaves_the_first,
        an_instance_serves_only_its_queues,
        a_message_reaches_each_subscription_while_no_instance_runs,
        a_subscription_misses_no_message_before_the_first_start,
        tune_gives_the_sizes_and_what_falls_short,
    ],
}

const PORT: [Setting<'_>; 3] = [("fusee.listenerPort.p.destination", "q"), (WAIT, "50"), (TIMER_WAIT, "50")];

fn with_port<'a>(more: &[Setting<'a>]) -> Vec<Setting<'a>> {
    [&PORT[..], more].concat()
}

fn port(db: &Db) -> PortInfo {
    db.client().ports().get("p").unwrap().unwrap()
}

fn a_port_admits_nothing_between_its_high_and_low_thresholds(db: &Db) {
    let settings = with_port(&[("fusee.listenerPort.p.maxSessions", "8")]);
    let _engines = ["a", "b"].map(|name| db.builder(name, &settings).open().unwrap());
    db.enqueue_many((0..30).map(|n| asynchronous(n, &[Step::Gate]).queue("q")));
    wait_until("the high threshold", || port(db).in_flight == 8);
    let running = db.journal.await_starts(8);
    for (left, job) in (4..8).rev().zip(running) {
        assert_eq!((port(db).state, port(db).total), (PortState::Blocked, 8));
        assert_eq!(db.job(job.id).state, JobState::Running);
        db.client().jobs().apply(job.id, Action::Cancel).unwrap();
        if left > 4 {
            wait_until("its place to be free", || port(db).in_flight == left);
            db.let_instances_look();
        }
    }
    db.journal.await_starts(12);
    assert_eq!((port(db).in_flight, port(db).total, port(db).times_blocked), (8, 12, 2));
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!((db.journal.most_at_once(), port(db).total), (8, 30));
}

fn a_rate_limit_holds_across_instances(db: &Db) {
    let settings = with_port(&[("fusee.listenerPort.p.rateLimit", "10/PT1S")]);
    let _engines = ["a", "b"].map(|name| db.builder(name, &settings).open().unwrap());
    let began = chrono::Utc::now();
    db.enqueue_many((0..31).map(|n| blocking(n, &[]).queue("q")));
    let mut starts = Vec::from_iter(db.journal.await_starts(31).iter().map(|start| start.at - began));
    starts.sort();
    for (before, start) in (0..).zip(starts) {
        assert!(start.num_milliseconds() >= before * 100, "job {before} started after only {start}");
    }
}

fn a_job_behind_a_rate_limit_says_so(db: &Db) {
    let _engine = db.engine(&with_port(&[("fusee.listenerPort.p.rateLimit", "1/h")]));
    let ids = db.enqueue_many((0..3).map(|n| blocking(n, &[]).queue("q")));
    db.await_jobs_left(2);
    let reason = db.client().jobs().explain(ids[2]).unwrap().unwrap();
    assert!(matches!(&reason, Reason::RateLimited { ahead, .. } if ahead.number() == 1), "{reason}");
    let shown = json_of(fusee(db, &[]).args(["ports", "show", "p"]));
    assert_eq!(shown[0]["limits"]["rate_limit"], "1/PT1H");
}

fn a_stopped_port_stays_stopped_until_it_is_started(db: &Db) {
    let command = |action| json_of(fusee(db, &[]).args(["ports", action, "p"]))[0].clone();
    db.enqueue(blocking(0, &[]).queue("q"));
    let engine = db.engine(&with_port(&[("fusee.listenerPort.p.initialState", "stopped")]));
    db.let_instances_look();
    assert_eq!((port(db).state, db.journal.order()), (PortState::Stopped, vec![]));
    command("start");
    db.await_jobs_left(0);
    assert_eq!([&command("stop")["total"], &command("reset")["total"]], [1, 0]);
    engine.shutdown();
    db.enqueue(blocking(1, &[]).queue("q"));
    let _engine = db.engine(&PORT);
    db.let_instances_look();
    assert_eq!(db.journal.order(), [0]);
    command("remove");
    db.await_jobs_left(0);
    assert_mentions(exits_with(1, fusee(db, &[]).args(["ports", "stop", "p"])).1, &["no port named p"]);
}

fn failures_pause_a_port_until_a_trial_succeeds(db: &Db) {
    let limits = |interval| {
        with_port(&[
            ("fusee.listenerPort.p.stopAfterFailures", "2"),
            ("fusee.listenerPort.p.trialInterval", interval),
        ])
    };
    let engine = db.engine(&limits("PT1H"));
    db.enqueue_many((0..2).map(|n| blocking(n, &[Step::GiveUp]).queue("q")));
    wait_until("the pause", || port(db).state == PortState::Paused);
    db.enqueue_many((2..6).map(|n| blocking(n, &[]).queue("q")));
    db.let_instances_look();
    assert_eq!((port(db).errors, db.journal.order().len()), (2, 2));
    engine.shutdown();
    let _engine = db.engine(&limits("PT0.1S"));
    db.await_jobs_left(2);
    assert_eq!(port(db).state, PortState::Started);
}

fn each_of_many_ports_gets_its_turn_beside_a_backlog(db: &Db) {
    const PORTS: u32 = 300;
    db.enqueue_many((PORTS..2 * PORTS).map(|n| blocking(n, &[]).queue("0")));
    db.enqueue_many((1..PORTS).map(|n| blocking(n, &[]).queue(n.to_string())));
    let ports = (0..PORTS).map(|n| ListenerPort::new(n.to_string(), n.to_string()).max_sessions(2));
    let _engine =
        ports.fold(db.builder("a", &[(CORE, "1"), (MAX, "1")]), EngineBuilder::port).open().unwrap();
    db.await_jobs_left(0);
    let last_quiet = db.journal.order().iter().rposition(|&n| n < PORTS).unwrap();
    assert!(
        last_quiet < PORTS as usize + 10,
        "the backlog had {} turns first",
        last_quiet + 2 - PORTS as usize
    );
}

fn a_port_that_is_declared_for_another_queue_leaves_the_first(db: &Db) {
    let declare = |ports: &[(&str, &str)]| {
        let ports = ports.iter().map(|(name, queue)| ListenerPort::new(name, queue));
        drop(ports.fold(db.builder("a", &[]), EngineBuilder::port).open().unwrap());
        let stored = db.client().ports().list().unwrap().into_iter();
        Vec::from_iter(stored.map(|port| format!("{} {}", port.name, port.destination)))
    };
    assert_eq!(declare(&[("p", "1"), ("q", "2"), ("q", "3")]), ["p 1", "q 3"]);
    assert_eq!(declare(&[("p", "3"), ("q", "1")]), ["p 3", "q 1"]);
}

fn an_instance_serves_only_its_queues(db: &Db) {
    db.enqueue_many([blocking(0, &[]), blocking(1, &[]).queue("mail"), blocking(2, &[]).queue("print")]);
    let engine = db.engine(&[("fusee.queues", "mail, print")]);
    db.await_jobs_left(1);
    engine.shutdown();
    db.journal.assert_each_started_once([1, 2]);
}

fn a_message_reaches_each_subscription_while_no_instance_runs(db: &Db) {
    let subscriptions = [
        ("fusee.subscription.audit.topic", "orders"),
        ("fusee.subscription.audit.type", "blocking"),
        ("fusee.subscription.mail.topic", "orders"),
        ("fusee.subscription.mail.type", "async"),
        ("fusee.subscription.other.topic", "returns"),
    ];
    db.engine(&subscriptions).shutdown();
    let run = |line: &str| json_of(fusee(db, &[]).args(line.split(' ')));
    assert_eq!(run(r#"publish orders {"n":0,"steps":[]}"#)["ids"].as_array().unwrap().len(), 2);
    let mut connection = db.connect();
    connection.begin();
    assert_eq!(connection.within(db.client()).topics().publish("orders", blocking(1, &[])).unwrap().len(), 2);
    connection.end(false);
    run("subscriptions remove mail");
    db.client().topics().publish("orders", blocking(2, &[])).unwrap();
    let _engine = db.engine(&[]);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0, 0, 2]);
}

fn a_subscription_misses_no_message_before_the_first_start(db: &Db) {
    let published = || db.client().topics().publish("orders", blocking(0, &[])).unwrap().len();
    let in_settings = ("fusee.subscription.Audit.topic", "orders");
    exits_with(0, fusee(db, &[in_settings]).arg("migrate"));
    assert_eq!(published(), 1);
    let unstarted = db
        .builder("a", &[in_settings, ("jobExecutorStarter.startOnSystemStartup", "false")])
        .subscription(Subscription::new("audit", "returns"))
        .subscription(Subscription::new("mail", "orders").queue("q").job_type("async"));
    unstarted.open().unwrap();
    let mut connection = db.connect();
    connection.begin();
    connection.within(db.client()).topics().unsubscribe("MAIL").unwrap();
    connection.end(false);
    assert_eq!((published(), db.client().topics().subscriptions().unwrap().len()), (2, 2));
}

fn tune_gives_the_sizes_and_what_falls_short(db: &Db) {
    db.client();
    let tune = |line: &str| json_of(fusee(db, &[]).arg("tune").args(line.split(' ')));
    let advice = tune("--instances 3 --threads 40 --listeners 2");
    assert_eq!(["max_sessions", "connection_pool", "session_pool"].map(|size| &advice[size]), [240, 42, 40]);
    assert_mentions(&advice["findings"], &["batch size", "a commit", "maxConnections"]);
    let findings = tune("--instances 5000")["findings"].to_string();
    assert_eq!(findings.contains("the server allows"), db.flavor.servers());
}
