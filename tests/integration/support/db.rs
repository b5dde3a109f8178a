//! One test's tables, and the engines on them.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use fusee::{
    Client, Counts, Engine, EngineBuilder, JobDetail, JobFilter, JobId, JobState, NewJob, Settings, Tables,
};
use tempfile::TempDir;

use super::audit::{self, Dialect};
use super::connection::{self, AnyConnection};
use super::journal::Journal;
use super::script::{Blank, Stage};
use super::server::{Flavor, Server};
use super::{PREFIX, SHUTDOWN_WAIT, Setting, URL, wait_for, wait_until};

pub struct Db {
    pub flavor: Flavor,
    pub url: String,
    pub prefix: String,
    pub journal: Journal,
    client: OnceLock<Client>,
    is_audited: AtomicBool,
    server: Option<Arc<Server>>,
    is_spread: AtomicBool,
    next_node: AtomicUsize,
    folder: TempDir,
}

impl Db {
    pub fn new(flavor: Flavor) -> Self {
        Self::on(flavor, flavor.servers().then(|| Server::shared(flavor)))
    }

    /// Tables on a server that no other test uses.
    pub fn on_own_server(&self) -> Self {
        Self::on(self.flavor, self.flavor.servers().then(|| Server::create(self.flavor)))
    }

    pub fn on(flavor: Flavor, server: Option<Arc<Server>>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let folder = tempfile::tempdir().unwrap();
        let url = match &server {
            Some(server) => server.url_at(server.port),
            None => format!("sqlite://{}/test.db", folder.path().display()),
        };
        let prefix = format!("t{}_", COUNT.fetch_add(1, Ordering::Relaxed));
        Self {
            flavor,
            url,
            prefix,
            journal: Journal::new(folder.path()),
            client: OnceLock::new(),
            is_audited: AtomicBool::new(true),
            server,
            is_spread: AtomicBool::new(true),
            next_node: AtomicUsize::new(0),
            folder,
        }
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().expect("a test for servers")
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The keys that point at these tables, followed by the given ones.
    pub fn pairs(&self, more: &[Setting<'_>]) -> Vec<(String, String)> {
        let url = self.next_url();
        // A test that fails with a job still waiting should not take a minute to say so.
        let own = [(URL, &*url), (PREFIX, &self.prefix), (SHUTDOWN_WAIT, "PT2S")];
        own.iter().chain(more).map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    pub fn is_on_cluster(&self) -> bool {
        self.server.as_ref().is_some_and(|server| !server.nodes.is_empty())
    }

    /// On a cluster, each engine and client gets another node than the one before.
    fn next_url(&self) -> String {
        if !(self.is_on_cluster() && self.is_spread.load(Ordering::Relaxed)) {
            return self.url.clone();
        }
        let server = self.server();
        server.url_at(server.nodes[self.next_node.fetch_add(1, Ordering::Relaxed) % server.nodes.len()])
    }

    /// Keeps all engines and clients on the node of the test's own connections. It is for tests that name that node,
    /// and for tests of an open transaction's row locks, which reach no other.
    pub fn keep_to_one_node(&self) {
        self.is_spread.store(false, Ordering::Relaxed);
    }

    pub fn settings(&self, more: &[Setting<'_>]) -> Settings {
        settings(&self.pairs(more))
    }

    pub fn stage(&self, instance: &str) -> Stage {
        Stage {
            url: self.url.clone(),
            prefix: self.prefix.clone(),
            journal: self.journal.clone(),
            instance: instance.to_owned(),
        }
    }

    /// An engine with all of the scripted handlers, not yet open.
    pub fn builder(&self, instance: &str, more: &[Setting<'_>]) -> EngineBuilder {
        self.client();
        self.stage(instance)
            .handlers()
            .into_iter()
            .fold(Engine::builder(&self.settings(more)), EngineBuilder::handler)
    }

    pub fn engine(&self, more: &[Setting<'_>]) -> Engine {
        self.builder("a", more).open().unwrap()
    }

    /// A client that belongs to no engine. The first call creates the tables.
    pub fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            let settings = self.settings(&[]);
            Tables::new(&settings).migrate().unwrap();
            let key = if self.flavor.mysql_like() {
                ", id BIGINT AUTO_INCREMENT PRIMARY KEY INVISIBLE"
            } else {
                ""
            };
            self.sql(&format!("CREATE TABLE {{}}effects (n BIGINT NOT NULL{key})"));
            Client::connect(&settings).unwrap()
        })
    }

    pub fn enqueue(&self, job: impl Into<NewJob>) -> JobId {
        self.client().enqueue(job).unwrap()
    }

    pub fn enqueue_many(&self, jobs: impl IntoIterator<Item: Into<NewJob>>) -> Vec<JobId> {
        self.client().enqueue_many(jobs).unwrap()
    }

    /// Shows the running instance that its jobs are quick, so that it will fill its queue.
    pub fn warm_up(&self) {
        self.enqueue_many((0..200).map(|_| Blank));
        self.await_jobs_left(0);
    }

    /// Waits until the engine is idle enough to lock a job in the commit that inserts it.
    pub fn await_shortcut(&self, engine: &Engine) {
        wait_until("a job that needs no claim", || {
            let before = engine.stats();
            engine.client().enqueue(Blank).unwrap();
            wait_until("its end", || engine.stats().finished > before.finished);
            engine.stats().claims == before.claims
        });
    }

    /// Sends a job through the default queue, which shows that the instances have looked for work.
    pub fn let_instances_look(&self) {
        let id = self.enqueue(Blank);
        wait_until("a look for work", || self.state(id).is_none());
    }

    pub fn connect(&self) -> Box<dyn AnyConnection> {
        connection::open(&self.url).unwrap()
    }

    /// Puts the prefix in place of each `{}`.
    pub fn expand(&self, sql: &str) -> String {
        sql.replace("{}", &self.prefix)
    }

    pub fn sql(&self, sql: &str) {
        let unsafe_updates = if self.flavor.mysql_like() { "SET sql_safe_updates = 0; " } else { "" };
        self.connect().run(&self.expand(&format!("{unsafe_updates}{sql}")));
    }

    pub fn numbers(&self, sql: &str) -> Vec<i64> {
        self.connect().numbers(&self.expand(sql))
    }

    /// The numbers of the transactional jobs whose writes committed, once for each commit.
    pub fn effects(&self) -> Vec<i64> {
        self.numbers("SELECT n FROM {}effects ORDER BY n")
    }

    pub fn counts(&self) -> Counts {
        wait_for("the database", || self.client().status().ok()).jobs
    }

    pub fn job(&self, id: JobId) -> JobDetail {
        self.client().jobs().get(id).unwrap().expect("the job is gone")
    }

    /// The job's state, or `None` if the job is gone.
    pub fn state(&self, id: JobId) -> Option<JobState> {
        self.client().jobs().get(id).unwrap().map(|job| job.state)
    }

    pub fn dead_letters(&self) -> Vec<JobId> {
        let dead = JobFilter { state: Some(JobState::Dead), ..JobFilter::default() };
        self.client().jobs().find(&dead, None, 100).unwrap().iter().map(|job| job.id).collect()
    }

    #[track_caller]
    pub fn await_dead(&self, id: JobId) -> JobDetail {
        wait_for("a dead letter", || Some(self.job(id)).filter(|job| job.state == JobState::Dead))
    }

    #[track_caller]
    pub fn await_jobs_left(&self, jobs: u64) {
        let _stragglers = Stragglers(self);
        wait_until("the jobs to finish", || self.counts().total() == jobs);
    }

    #[track_caller]
    pub fn await_instances(&self, instances: usize) {
        wait_until("the instances", || self.client().status().unwrap().instances.len() == instances);
    }

    /// Describes each invariant that the tables break. Missing tables and a server that is down break none.
    pub fn violations(&self) -> Vec<String> {
        let Ok(mut connection) = connection::open(&self.url) else { return Vec::new() };
        let mut has_table = |name| connection.has_table(&format!("{}{name}", self.prefix));
        if !["jobs", "keys", "nudges", "ports", "slots"].into_iter().all(&mut has_table) {
            return Vec::new();
        }
        let is_upgraded = has_table("tenants");
        audit::violations(Dialect::of(&self.url), &self.prefix, is_upgraded, |sql| {
            Ok::<_, ()>(connection.texts(sql))
        })
        .unwrap()
    }

    /// Turns off the audit at the end of a test that corrupts rows on purpose.
    pub fn skip_audit(&self) {
        self.is_audited.store(false, Ordering::Relaxed);
    }
}

/// Every test that passes ends with an audit of its tables.
impl Drop for Db {
    fn drop(&mut self) {
        if *self.is_audited.get_mut() && !std::thread::panicking() {
            let violations = self.violations();
            assert!(violations.is_empty(), "the tables break their invariants:\n{}", violations.join("\n"));
        }
    }
}

/// Prints the jobs that are left when a wait for them fails.
struct Stragglers<'a>(&'a Db);

impl Drop for Stragglers<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let left = self.0.client().jobs().find(&JobFilter::default(), None, 5);
            eprintln!("{} has left: {:.3000}", self.0.flavor.name(), format!("{left:?}"));
        }
    }
}

/// These keys alone, whatever `system.properties` a developer keeps in the checkout.
pub fn settings(pairs: &[(String, String)]) -> Settings {
    let builder = Settings::builder().file("/dev/null");
    pairs.iter().fold(builder, |builder, (key, value)| builder.set(key, value)).build().unwrap()
}
