//! Replicated timers, and the sessions that they belong to.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::Utc;
use fusee::{Engine, Error, Schedule, Session};
use rustix::process::Signal;

use crate::support::journal::Mark;
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

const QUICK_DEATHS: [Setting<'_>; 1] = [("fusee.instanceTimeout", "PT3S")];

crate::tests! {
    all: [
        a_dead_owners_timers_each_fire_on_one_adopter_and_the_others_at_home,
        an_owner_that_was_frozen_until_after_adoption_does_not_fire,
        timers_follow_their_session_and_end_with_it,
        a_lost_backup_is_replaced_and_timers_go_with_the_last_instance,
    ],
    sqlite: [the_replication_factor_is_checked_against_the_session],
}

fn replicating(db: &Db, name: &str) -> Engine {
    db.builder(name, &[("fusee.instanceTimeout", "PT30S")])
        .on_adoption(db.stage(name).adoption_hook())
        .open()
        .unwrap()
}

fn arm(engine: &Engine, session: &str, n: u32, schedule: &str) -> fusee::JobId {
    let ownership = engine.client().sessions().claim(session).unwrap();
    let timer = timer("blocking", n, &[], schedule.parse().unwrap());
    engine.client().local_timers().arm_for(Session::Replicated(Some(&ownership)), 1, timer).unwrap()
}

fn a_dead_owners_timers_each_fire_on_one_adopter_and_the_others_at_home(db: &Db) {
    const NAMES: [&str; 3] = ["a", "b", "c"];
    let mut instances: Vec<_> = NAMES.map(|name| Process::replicating(db, name, &QUICK_DEATHS)).into();
    db.await_instances(3);
    let home = |n: u32| (n / 334) as usize;
    // The victim can fire none of its own before it is killed.
    instances[2].occupy_timer_thread(db, 1000);
    for (place, instance) in instances.iter_mut().enumerate() {
        instance.arm_replicated((0..1000).filter(|&n| home(n) == place), 500);
    }
    instances.pop();
    db.journal.await_starts(1001);
    wait_until("the replicas to be gone", || db.numbers("SELECT count(*) AS n FROM {}replicas") == [0]);
    db.journal.assert_each_started_once(0..1001);

    let adopters: BTreeMap<_, _> = db.journal.adoptions().into_iter().collect();
    assert_eq!((adopters.len(), db.journal.adoptions().len()), (332, 332));
    for start in db.journal.marked(Mark::Started).into_iter().filter(|start| start.n < 1000) {
        let expected =
            if home(start.n) == 2 { &adopters[&start.n.to_string()] } else { NAMES[home(start.n)] };
        assert_eq!(start.instance, expected, "{start:?}");
    }
    assert!(["a", "b"].iter().all(|name| adopters.values().any(|adopter| adopter == name)));
}

fn an_owner_that_was_frozen_until_after_adoption_does_not_fire(db: &Db) {
    let backup = replicating(db, "backup");
    let mut owner = Process::replicating(db, "owner", &QUICK_DEATHS);
    db.await_instances(2);
    owner.arm_replicated(0..5, 2000);
    owner.freeze(db);
    // The backup's one thread is kept busy, so that the replicas still exist when the owner comes back.
    backup
        .client()
        .local_timers()
        .arm(timer("blocking", 9, &[Step::Gate], Schedule::after(Duration::ZERO)))
        .unwrap();
    wait_until("the adoptions", || db.journal.adoptions().len() == 5);
    owner.signal(Signal::CONT);
    owner.arm_replicated([10], 0);
    wait_until("the owner to be past its old timers", || !db.journal.starts_of(10).is_empty());
    db.journal.open_gate();
    db.journal.await_starts(7);
    assert!((0..5).all(|n| db.journal.starts_of(n).iter().map(|start| &start.instance).eq(["backup"])));
}

fn timers_follow_their_session_and_end_with_it(db: &Db) {
    let [a, b] = ["a", "b"].map(|name| replicating(db, name));
    let await_firing_on = |name: &str| {
        let since = Utc::now();
        wait_until("a firing", || {
            db.journal.starts_of(1).iter().any(|start| start.instance == name && start.at > since)
        });
    };
    arm(&a, "call", 1, "R/PT0.1S");
    let cancelled = arm(&a, "call", 2, "PT1H");
    let first = a.client().sessions().get("call").unwrap().unwrap();
    assert_eq!((first.owner(), first.backup()), (Some(a.id()), Some(b.id())));
    assert!(matches!(b.client().sessions().claim("call"), Err(Error::Conflict(_))));
    assert!(b.client().local_timers().cancel(cancelled).unwrap());
    await_firing_on("a");

    let second = a.client().sessions().transfer(&first, Some(b.id())).unwrap();
    assert!(matches!(a.client().sessions().end(&first), Err(Error::Conflict(_))));
    await_firing_on("b");
    assert_eq!(b.client().local_timers().next_at(cancelled), None);
    b.client().sessions().transfer(&second, None).unwrap();
    await_firing_on("a");
    a.shutdown();
    await_firing_on("b");
    assert_eq!(
        db.journal.adoptions().into_iter().map(|(_, adopter)| adopter).collect::<Vec<_>>(),
        ["b", "a", "b"]
    );

    b.client().sessions().end(&b.client().sessions().get("call").unwrap().unwrap()).unwrap();
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}replicas"), [0]);
    assert!(b.client().sessions().get("call").unwrap().is_none());
}

fn a_lost_backup_is_replaced_and_timers_go_with_the_last_instance(db: &Db) {
    let owner = replicating(db, "owner");
    arm(&owner, "call", 1, "PT1H");
    let backup_of_call = || owner.client().sessions().get("call").unwrap().unwrap().backup();
    assert_eq!(backup_of_call(), None);
    for name in ["first", "second"] {
        let other = replicating(db, name);
        wait_until("a new backup", || backup_of_call() == Some(other.id()));
    }
    owner.shutdown();
    replicating(db, "later").client().sessions().claim("call").unwrap();
    assert_eq!(
        (db.numbers("SELECT count(*) AS n FROM {}replicas"), db.journal.adoptions()),
        (vec![0], vec![])
    );
}

fn the_replication_factor_is_checked_against_the_session(db: &Db) {
    let (engine, plain) = (replicating(db, "a"), db.engine(&[]));
    let ownership = engine.client().sessions().claim("call").unwrap();
    let arm = |session, factor| {
        engine.client().local_timers().arm_for(
            session,
            factor,
            timer("blocking", 0, &[], "PT1H".parse().unwrap()),
        )
    };
    assert_mentions(arm(Session::Local, 1).unwrap_err(), &["local"]);
    assert_mentions(arm(Session::Replicated(None), 1).unwrap_err(), &["ownership record"]);
    assert_mentions(plain.client().sessions().claim("call").unwrap_err(), &["on_adoption"]);
    for (session, factor, replicas) in [
        (Session::Local, 0, 0),
        (Session::Replicated(Some(&ownership)), -3, 0),
        (Session::Replicated(Some(&ownership)), 7, 1),
    ] {
        arm(session, factor).unwrap();
        assert_eq!(db.numbers("SELECT count(*) AS n FROM {}replicas"), [replicas]);
    }
}
