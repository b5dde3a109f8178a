//! PostgreSQL with a synchronous standby that is promoted by hand.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fusee::{Client, Error};

use crate::support::script::*;
use crate::support::server::Server;
use crate::support::*;

crate::tests! {
    postgres: [
        work_goes_on_after_the_primary_is_killed,
        work_goes_on_after_a_planned_switchover,
        work_leaves_a_replaced_primary_that_still_takes_connections,
        a_commit_that_waits_for_a_lost_standby_is_not_confirmed,
    ],
}

struct Cluster {
    /// The test's own connections try the standby first, and so reach it once it is promoted.
    db: Db,
    standby: Arc<Server>,
    /// The hosts the other way round.
    primary_first: String,
}

impl Cluster {
    fn new(db: &Db) -> Self {
        let mut db = db.on_own_server();
        let standby = db.server().synchronous_standby();
        let url = |first, second| format!("postgres://app@127.0.0.1:{first},127.0.0.1:{second}/app");
        let primary_first = url(db.server().port, standby.port);
        db.url = url(standby.port, db.server().port) + "?target_session_attrs=read-write";
        Self { db, standby, primary_first }
    }

    /// Fails over under load. No call times out and no lock expires, so only following the primary lets the work go on.
    fn fail_over(&self, leave_primary: fn(&Server)) {
        let db = &self.db;
        let patient = [("fusee.dataSource.timeout", "PT1H"), (LOCK, "3600000"), (URL, &self.primary_first)];
        let engine = db.engine(&patient);
        let confirmed = parking_lot::Mutex::new(BTreeSet::new());
        let enough = std::sync::atomic::AtomicUsize::new(usize::MAX);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut numbers = 0..;
                wait_until("enough enqueues", || {
                    let n = numbers.next().unwrap();
                    if engine.client().enqueue(transactional(n, &[])).is_ok() {
                        confirmed.lock().insert(i64::from(n));
                    }
                    confirmed.lock().len() >= enough.load(SeqCst)
                });
            });
            wait_until("work on the first primary", || db.effects().len() >= 20);
            leave_primary(db.server());
            self.standby.admin().run("SELECT pg_promote()");
            enough.store(confirmed.lock().len() + 20, SeqCst);
        });
        // The test's client may still be reading the former primary.
        wait_until("the jobs to finish", || db.numbers("SELECT count(*) AS n FROM {}jobs") == [0]);
        let effects = db.effects();
        let distinct = BTreeSet::from_iter(effects.iter().copied());
        assert_eq!(distinct.len(), effects.len(), "an effect happened twice");
        assert!(distinct.is_superset(&confirmed.into_inner()), "a confirmed job is lost");
        wait_until("good health", || engine.health().is_ok());
    }
}

fn work_goes_on_after_the_primary_is_killed(db: &Db) {
    Cluster::new(db).fail_over(Server::crash);
}

fn work_goes_on_after_a_planned_switchover(db: &Db) {
    Cluster::new(db).fail_over(Server::shut_down);
}

fn work_leaves_a_replaced_primary_that_still_takes_connections(db: &Db) {
    let cluster = Cluster::new(db);
    cluster.fail_over(|_| {});
    // A process that starts now finds the former primary first, and must not stay there or go back to it.
    let client = Client::connect(&cluster.db.settings(&[(URL, &cluster.primary_first)])).unwrap();
    wait_until("an enqueue on the new primary", || client.enqueue(Blank).is_ok());
    cluster.standby.crash();
    wait_until("the former primary to be refused", || {
        client.status().is_err_and(|error| error.to_string().contains("has been replaced"))
    });
    cluster.db.skip_audit();
}

fn a_commit_that_waits_for_a_lost_standby_is_not_confirmed(db: &Db) {
    let Cluster { db, standby, primary_first } = &Cluster::new(db);
    db.client();
    let url = format!("{primary_first}?connect_timeout=30");
    let settings = db.settings(&[(URL, &url), ("fusee.dataSource.timeout", "PT2S")]);
    let client = Client::connect(&settings).unwrap();
    standby.crash();
    let mut admin = db.server().admin();
    wait_until("the standby to be gone", || {
        admin.numbers("SELECT count(*) AS n FROM pg_stat_replication") == [0]
    });
    // If the first call's session were ended, its job would show, and the second call would return that job's id.
    for _ in 0..2 {
        let result = client.enqueue(blocking(0, &[]).unique("order"));
        assert!(matches!(result, Err(Error::OutcomeUnknown { .. })), "{result:?}");
    }
    assert_eq!(db.counts().total(), 0);
    standby.start();
    db.await_jobs_left(1);
}
