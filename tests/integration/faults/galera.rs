//! Three MariaDB nodes under Galera, with an instance and a producer on each.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{ChildStdin, Command};
use std::time::Duration;

use diesel::connection::SimpleConnection;
use fusee::{Client, Engine, Handler, ListenerPort, RetryPolicy, Schedule, Tables};

use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    mariadb: [the_promises_hold_between_the_nodes],
    mysql_like: [several_hosts_that_are_no_cluster_are_refused],
}

/// A run of `scripts/cluster galera`.
struct Cluster {
    script: Process,
    input: Option<ChildStdin>,
    /// For each node, a URL that lists it first.
    urls: Vec<String>,
}

impl Cluster {
    fn start(db: &Db) -> Self {
        let mut script = Process::spawn(db, "cluster", Command::new("scripts/cluster").arg("galera"));
        let urls = Vec::from_iter(script.read_line().split_whitespace().map(String::from));
        assert_eq!(urls.len(), 3, "{}", script.log());
        Self { input: Some(script.take_input()), script, urls }
    }

    fn order(&mut self, command: &str) {
        writeln!(self.input.as_mut().unwrap(), "{command}").unwrap();
        assert_eq!(self.script.read_line().trim(), "done", "{}", self.script.log());
    }

    /// New tables. The test's own connections go to the first node.
    fn db(&self) -> Db {
        let mut db = Db::on(Flavor::Mariadb, None);
        db.url = format!("{}/app", self.urls[0].split_once(',').unwrap().0);
        db
    }

    fn on_each_node<T: Send>(&self, work: impl Fn(&str) -> T + Sync) -> Vec<T> {
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(self.urls.iter().map(|url| scope.spawn(|| work(url))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn engines(&self, db: &Db, port: Option<&ListenerPort>) -> Vec<Engine> {
        self.on_each_node(|url| {
            let builder = db.builder(url, &[(URL, url), QUICK_POLLS[0], QUICK_POLLS[1]]);
            port.into_iter().fold(builder, |builder, port| builder.port(port.clone())).open().unwrap()
        })
    }
}

/// Closing the script's input has it end the servers, which killing it would not.
impl Drop for Cluster {
    fn drop(&mut self) {
        self.input = None;
        self.script.await_exit();
    }
}

/// The cluster takes long to start, so the cases share one.
fn the_promises_hold_between_the_nodes(db: &Db) {
    let cluster = &mut Cluster::start(db);
    nodes_create_the_tables_together(cluster);
    conflicts_repeat_no_job_and_use_no_attempt(cluster);
    a_keys_jobs_run_in_the_order_of_their_enqueues(cluster);
    a_unique_key_has_one_holder(cluster);
    a_port_limits_all_nodes_together(cluster);
    a_timer_fires_once_in_the_cluster(cluster);
    an_unsafe_setting_is_refused(cluster);
    work_goes_on_as_a_node_dies_and_rejoins(cluster);
}

fn nodes_create_the_tables_together(cluster: &Cluster) {
    let db = cluster.db();
    cluster.on_each_node(|url| Tables::new(&db.settings(&[(URL, url)])).migrate().unwrap());
    assert_eq!(db.numbers("SELECT version AS n FROM {}migrations ORDER BY version"), [1, 2]);
}

/// The claims of all nodes go for the same jobs, and each transactional job changes one row.
fn conflicts_repeat_no_job_and_use_no_attempt(cluster: &Cluster) {
    let db = cluster.db();
    db.enqueue_many(many(blocking, 0..600, &[]));
    db.enqueue_many((0..200).map(|_| Blank));
    db.sql("INSERT INTO {}effects (n) VALUES (0)");
    let _engines = cluster.on_each_node(|url| {
        let update = db.expand("UPDATE {}effects SET n = n + 1");
        let count =
            Handler::transactional(move |Blank, connection: &mut diesel::mariadb::MariadbConnection, _| {
                Ok(connection.batch_execute(&update)?)
            });
        let handlers = [db.stage(url).handlers().remove(0), count.retry(RetryPolicy::never())];
        let builder = Engine::builder(&db.settings(&[(URL, url), QUICK_POLLS[0]]));
        handlers.into_iter().fold(builder, |builder, handler| builder.handler(handler)).open().unwrap()
    });
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..600);
    wait_until("each job's one effect", || db.effects() == [200]);
}

fn a_keys_jobs_run_in_the_order_of_their_enqueues(cluster: &Cluster) {
    let db = cluster.db();
    let engines = cluster.engines(&db, None);
    // Going backwards, each node's own next number would be below the last job's.
    for (n, engine) in (0..45).zip(engines.iter().rev().cycle()) {
        engine.client().enqueue(blocking(n, &[Step::Sleep(10)]).exclusive("order")).unwrap();
    }
    db.await_jobs_left(0);
    assert_eq!((db.journal.order(), db.journal.most_at_once()), (Vec::from_iter(0..45), 1));
}

fn a_unique_key_has_one_holder(cluster: &Cluster) {
    let db = cluster.db();
    db.client();
    let ids = cluster.on_each_node(|url| {
        let client = Client::connect(&db.settings(&[(URL, url)])).unwrap();
        Vec::from_iter((0..50).map(|n| client.enqueue(blocking(n, &[]).unique(n.to_string())).unwrap()))
    });
    assert_eq!((BTreeSet::from_iter(ids).len(), db.counts().total()), (1, 50));
}

fn a_port_limits_all_nodes_together(cluster: &Cluster) {
    let db = cluster.db();
    let _engines = cluster.engines(&db, Some(&ListenerPort::new("port", "default").max_sessions(2)));
    db.enqueue_many(many(blocking, 0..60, &[Step::Sleep(10)]));
    db.await_jobs_left(0);
    db.journal.assert_each_started_once(0..60);
    assert!(db.journal.most_at_once() <= 2);
}

fn a_timer_fires_once_in_the_cluster(cluster: &Cluster) {
    let db = cluster.db();
    let _engines = cluster.engines(&db, None);
    let each_second = Schedule::every(Duration::from_secs(1));
    db.client().timers().create(timer("transactional", 0, &[Step::Stamp], each_second)).unwrap();
    let stamps = wait_for("three firings", || {
        Some(db.numbers("SELECT n FROM {}effects WHERE n > 0 ORDER BY n")).filter(|stamps| stamps.len() >= 3)
    });
    assert!(stamps.is_sorted_by(|a, b| a < b), "{stamps:?}");
}

fn an_unsafe_setting_is_refused(cluster: &Cluster) {
    let db = cluster.db();
    let mut admin = connection::open(&db.url.replace("//app@", "//root@")).unwrap();
    admin.run("SET GLOBAL wsrep_provider_options = 'pc.ignore_sb = true'");
    let refusal = Client::connect(&db.settings(&[])).err();
    admin.run("SET GLOBAL wsrep_provider_options = 'pc.ignore_sb = false'");
    assert_mentions(refusal.unwrap(), &["pc.ignore_sb", "the same jobs"]);
}

fn work_goes_on_as_a_node_dies_and_rejoins(cluster: &mut Cluster) {
    let db = cluster.db();
    let on_last_node =
        |cluster: &Cluster| db.engine(&[&SHORT_LOCKS[..], &[(URL, &*cluster.urls[2])]].concat());
    let engine = on_last_node(cluster);
    db.enqueue_many(many(transactional, 0..200, &[Step::Sleep(20)]));
    wait_until("some work", || !db.effects().is_empty());
    cluster.order("stop 2");
    db.await_jobs_left(0);
    drop(engine);
    db.enqueue_many(many(transactional, 200..250, &[]));
    cluster.order("start 2");
    let _engine = on_last_node(cluster);
    db.await_jobs_left(0);
    wait_until("each job's one effect", || db.effects() == Vec::from_iter(0..250));
}

fn several_hosts_that_are_no_cluster_are_refused(db: &Db) {
    let db = &db.on_own_server();
    let url = db.url.replace("@", &format!("@127.0.0.1:{},", db.server().port));
    assert_mentions(Client::connect(&db.settings(&[(URL, &url)])).err().unwrap(), &["not a Galera cluster"]);
}
