//! Plays random operations on each real database and on a plain model, and compares every row after each of them.
//!
//! Three owners mix keys, strict order, unique keys, replacements, joins, follow-ups, a port, tenants, timers, tasks, actions,
//! history, results and workflows. A crash is an owner that never writes again. Times in the model are whole hours: the
//! seconds that a game takes never add up to one, and the clock jumps by moving every stored time back.
//!
//! `FUSEE_MODEL_GAMES` sets how many games each database plays, and `FUSEE_MODEL_SEED` the first game's seed.
//! `FUSEE_MODEL_DATABASE` names the only database to play on.

#[allow(unused, reason = "the integration tests use the rest")]
#[path = "../../../tests/integration/support"]
mod support {
    #[path = "../../../src/bin/fusee/load_test/audit/invariants.rs"]
    pub mod audit;
    pub mod connection;
    pub mod server;
}
mod actions;
mod claims;
mod compare;
mod expected;
mod moves;
mod workflows;

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use self::expected::{Expected, PORT_QUEUE, Spec};
use self::support::audit::Dialect;
use self::support::server::{Flavor, Server};
use super::Store;
use crate::Settings;
use crate::job::{InstanceId, JobId, ListenerPort};
use crate::model::LockToken;

const OWNERS: usize = 3;
const STEPS: usize = 2000;
const PORT_SESSIONS: usize = 3;
const TENANT_SESSIONS: usize = 2;
const SCHEDULER_QUEUE: &str = "scheduler:internal";

struct Game {
    stores: [Store; OWNERS],
    dialect: Dialect,
    expected: Expected,
    /// Every claim ever made, so that stale tokens are used too.
    claims: Vec<Claimed>,
    /// Every id ever issued, so that joins and actions also name jobs that are gone.
    ids: Vec<JobId>,
    /// How often each thing of note has happened.
    seen: BTreeMap<&'static str, usize>,
    /// How many entries of histories have been made.
    entries: i64,
    random: Rng,
}

#[derive(Clone, Copy)]
struct Claimed {
    owner: usize,
    token: LockToken,
    crashes: u32,
    plan: Option<crate::job::FiringPlan>,
}

fn follow_up() -> Spec {
    Spec { job_type: "a", queue: "p".to_owned(), payload: "\"follow-up\"".to_owned(), ..Spec::default() }
}

#[test]
fn the_store_agrees_with_the_model() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().expect(name));
    let (first, games): (u64, u64) = (number("FUSEE_MODEL_SEED", 0), number("FUSEE_MODEL_GAMES", 2));
    let only = std::env::var("FUSEE_MODEL_DATABASE").ok();
    for flavor in
        Flavor::in_this_run().into_iter().filter(|it| only.as_ref().is_none_or(|name| name == it.name()))
    {
        let folder = tempfile::tempdir().unwrap();
        let server = flavor.servers().then(|| Server::create(flavor));
        let url = server
            .as_ref()
            .map_or(format!("sqlite://{}/db", folder.path().display()), |it| it.url_at(it.port));
        let mut seen = BTreeMap::new();
        for seed in first..first + games {
            println!("{flavor:?}, seed {seed}");
            seen = Game::new(&url, seed, seen).play();
        }
        println!("{flavor:?} agreed for {} operations: {seen:?}", games as usize * STEPS);
        let wanted = "written lost granted joined doomed replaced successor revoked fired pruned large child woken restarted promoted turn held";
        assert!(games < 2 || wanted.split(' ').all(|it| seen.contains_key(it)), "the games proved little");
    }
}

impl Game {
    /// The fast paths are on for even seeds, and off for odd ones.
    fn new(url: &str, seed: u64, seen: BTreeMap<&'static str, usize>) -> Self {
        let settings =
            Settings::builder().file("/dev/null").set("fusee.dataSource.url", url).build().unwrap();
        let stores: [_; OWNERS] = std::array::from_fn(|_| {
            let config = &settings.config;
            let mut store =
                Store::connect(&config.data_source, None, &config.executor, InstanceId::generate()).unwrap();
            Arc::make_mut(&mut store.connections.scope).uses_fast_paths = seed.is_multiple_of(2);
            store
        });
        stores[0].prepare_tables().unwrap();
        // With this low threshold, the port admits a job whenever it has a free slot.
        let port = ListenerPort::new("port", PORT_QUEUE).max_sessions(PORT_SESSIONS as u32);
        let port =
            port.low_threshold(PORT_SESSIONS as u32 - 1).max_sessions_per_tenant(TENANT_SESSIONS as u32);
        stores[0].declare_ports(&[port]).unwrap();
        let (expected, random) = (Expected::default(), Rng::with_seed(seed));
        Self {
            stores,
            dialect: Dialect::of(url),
            expected,
            claims: Vec::new(),
            ids: Vec::new(),
            seen,
            entries: 0,
            random,
        }
    }

    fn play(mut self) -> BTreeMap<&'static str, usize> {
        for step in 0..STEPS {
            self.expected.step = step;
            let is_crowded = self.expected.jobs.len() > 25;
            match self.random.u8(..116) {
                0..10 if is_crowded => self.clear_up(),
                0..9 => self.enqueue(),
                9..10 => self.start_series(),
                10..36 => self.poll_and_claim(),
                36..62 => self.write(),
                62..66 => self.finish_in_transaction(),
                66..80 => self.act(),
                80..81 => self.end_series(),
                81..87 => _ = self.resolve(),
                87..93 => self.resolve_fully(),
                93..97 => self.jump(),
                97..99 => self.change_and_prune_history(),
                99 => self.drain_a_large_batch(),
                100 => self.stop_or_start_a_tenant(),
                _ => self.play_workflow(),
            }
            self.compare();
        }
        self.assert_nothing_is_left_behind();
        self.stores[0].remove_tables().unwrap();
        self.seen
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }
}
