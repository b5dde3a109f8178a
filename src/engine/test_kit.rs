//! An engine for an application's own tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{Client, Context, CrashPoint, Engine, EngineBuilder, Hook};
use crate::config::{DatabaseKind, DatabaseUrl, Settings, SettingsBuilder};
use crate::error::Result;
use crate::executor::{ManualExecutors, Outcome};
use crate::job::{AsJob, Job, JobId, JobType, payload};
use crate::model::{JobDetail, JobFilter, JobState};
use crate::time::{Clock, DbTime};

/// More than a test would run at one instant, unless its jobs go round for ever.
const MOST_RUNS_AT_ONCE: usize = 100_000;

/// An engine with a clock that stands still and no threads, on a temporary SQLite database.
///
/// With [`TestEngine::on_server`], or a server's [pool](EngineBuilder::pool), it has tables of its own there, which are
/// dropped with it. So tests can share a database and run in parallel.
///
/// Jobs run only inside [`TestEngine::run_due`] and [`TestEngine::advance`], one at a time, by the same rules as in
/// production. Its methods panic on an error, as a test would.
///
/// ```
/// # use std::time::Duration;
/// # use fusee::{Handler, Job, NewJob, TestEngine};
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Expire { order: u64 }
/// # impl Job for Expire { const TYPE: &str = "expire"; }
/// const DAY: Duration = Duration::from_secs(86_400);
///
/// let mut test = TestEngine::new(|engine| engine.handler(Handler::blocking(|_: Expire, _| Ok(()))));
/// test.client().enqueue(NewJob::new(&Expire { order: 7 }).after(30 * DAY))?;
/// assert!(test.advance(29 * DAY).is_empty());
/// test.assert_enqueued(&Expire { order: 7 });
/// assert_eq!(test.advance(DAY).len(), 1);
/// test.assert_none_enqueued::<Expire>();
/// # Ok::<(), fusee::Error>(())
/// ```
pub struct TestEngine {
    executors: ManualExecutors,
    engine: Engine,
    micros: Arc<AtomicI64>,
    recorder: Recorder,
    _own_tables: OwnTables,
    _folder: TempDir,
}

/// Drops a test's tables on a server.
struct OwnTables(Option<Client>);

impl Drop for OwnTables {
    fn drop(&mut self) {
        let table_sets = self.0.iter().flat_map(|client| client.table_sets().all().unwrap_or_default());
        for tables in table_sets.filter(|tables| tables.data_source.is_none()) {
            if let Err(error) = tables.store.remove_tables() {
                log::warn!("cannot drop the test's tables {}: {error}", tables.store.place());
            }
        }
    }
}

/// One run of a handler in a [`TestEngine`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TestRun {
    /// The job's id.
    pub id: JobId,
    /// The job's type.
    pub job_type: JobType,
    /// The test's clock as it ran.
    pub at: DateTime<Utc>,
    /// How it ended. A panic in the handler is a failure here too.
    pub outcome: Outcome,
}

/// The step at which to crash, and whether its commit comes first.
type Crash = (String, bool);

#[derive(Clone, Default)]
struct Recorder {
    runs: Arc<Mutex<Vec<TestRun>>>,
    crashes: Arc<Mutex<Vec<Crash>>>,
}

impl Hook for Recorder {
    fn after(&self, context: &Context, outcome: &Outcome, _: Duration) {
        let (id, job_type, at) = (context.id(), context.job_type().clone(), context.now());
        self.runs.lock().push(TestRun { id, job_type, at, outcome: outcome.clone() });
    }

    fn crashes_at(&self, point: &CrashPoint<'_>) -> bool {
        let is_here = |(step, is_committed): &mut Crash| {
            *is_committed == point.is_committed && point.steps.contains(&step.as_str())
        };
        self.crashes.lock().extract_if(.., is_here).next().is_some()
    }
}

impl TestEngine {
    /// Starts at the present second, with default settings. `set_up` adds the handlers, tasks and the rest.
    #[track_caller]
    pub fn new(set_up: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Self {
        Self::starting_at(chrono::SubsecRound::trunc_subsecs(Utc::now(), 0), Settings::builder(), set_up)
    }

    /// Starts at this time, with these settings. It reads no file that they do not name, ignores `SYSTEM_PROPERTIES`,
    /// and puts a temporary database in place of each data source.
    #[track_caller]
    pub fn starting_at(
        time: DateTime<Utc>,
        settings: SettingsBuilder,
        set_up: impl FnOnce(EngineBuilder) -> EngineBuilder,
    ) -> Self {
        Self::open(None, time, settings, set_up)
    }

    /// As [`TestEngine::starting_at`], in the database at this URL.
    #[track_caller]
    pub fn on_server(
        url: &str,
        time: DateTime<Utc>,
        settings: SettingsBuilder,
        set_up: impl FnOnce(EngineBuilder) -> EngineBuilder,
    ) -> Self {
        Self::open(Some(expect(url.parse())), time, settings, set_up)
    }

    #[track_caller]
    fn open(
        url: Option<DatabaseUrl>,
        time: DateTime<Utc>,
        settings: SettingsBuilder,
        set_up: impl FnOnce(EngineBuilder) -> EngineBuilder,
    ) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let micros = Arc::new(AtomicI64::new(DbTime::at_or_after(time).0));
        let settings =
            expect(settings.build_for_tests(&folder.path().join("fusee.db"), Clock::Stopped(micros.clone())));
        let recorder = Recorder::default();
        let mut builder = set_up(Engine::builder(&settings)).hook(recorder.clone());
        drop(settings);
        let is_shared =
            url.is_some() || builder.pool.as_ref().is_some_and(|pool| pool.kind != DatabaseKind::Sqlite);
        if is_shared {
            builder.settings.use_own_tables(url);
        }
        let engine = expect(builder.open());
        let own_tables = OwnTables(is_shared.then(|| engine.client().clone()));
        let (specs, declarations) =
            engine.unstarted.lock().take().expect("the settings keep it from starting");
        expect(declarations.store(engine.client()));
        let executors = ManualExecutors::new(specs);
        expect(executors.beat());
        Self { executors, engine, micros, recorder, _own_tables: own_tables, _folder: folder }
    }

    /// Enqueues and looks up jobs. [`Client::transaction`] gives a connection for the application's own tables.
    pub fn client(&self) -> &Client {
        self.engine.client()
    }

    /// What the names of its tables begin with, such as that of the inbox.
    pub fn table_prefix(&self) -> &str {
        &self.client().table_sets().main.prefix
    }

    /// The test's clock.
    pub fn now(&self) -> DateTime<Utc> {
        DbTime(self.micros.load(SeqCst)).to_utc()
    }

    /// Sets the clock and runs nothing, as if the engine had been down meanwhile.
    #[track_caller]
    pub fn set_clock(&mut self, time: DateTime<Utc>) {
        self.micros.store(DbTime::at_or_after(time).0, SeqCst);
        expect(self.executors.beat());
    }

    /// Runs everything that is due, and what that makes due, and returns the runs in order.
    #[track_caller]
    pub fn run_due(&mut self) -> Vec<TestRun> {
        while expect(self.executors.step()) {
            let runs = self.recorder.runs.lock();
            assert!(
                runs.len() < MOST_RUNS_AT_ONCE,
                "the jobs never come to rest; the last run was {:?}",
                runs.last()
            );
        }
        std::mem::take(&mut self.recorder.runs.lock())
    }

    /// Lets this much time pass, and runs each job, retry and firing on the way at its own time.
    #[track_caller]
    pub fn advance(&mut self, duration: Duration) -> Vec<TestRun> {
        let (end, mut runs) = ((DbTime::at_or_after(self.now()) + duration).to_utc(), self.run_due());
        while self.now() < end {
            self.set_clock(expect(self.executors.next_due()).map_or(end, |due| due.to_utc().min(end)));
            runs.extend(self.run_due());
        }
        runs
    }

    /// Crashes the next workflow that ends a step of this name, just before that is committed. The workflow loses all
    /// that it has in memory and is replayed, so the step runs again.
    pub fn crash_before(&mut self, step: &str) {
        self.recorder.crashes.lock().push((step.to_owned(), false));
    }

    /// As [`TestEngine::crash_before`], but just after the commit, so the step does not run again.
    pub fn crash_after(&mut self, step: &str) {
        self.recorder.crashes.lock().push((step.to_owned(), true));
    }

    /// The payloads of the jobs and timers of a type that have yet to run, soonest first.
    #[track_caller]
    pub fn enqueued<J: Job>(&self) -> Vec<J> {
        self.pending::<J>().iter().map(|job| expect(payload::decode(&job.payload))).collect()
    }

    /// Asserts that a job with this payload has yet to run, and returns it.
    #[track_caller]
    pub fn assert_enqueued<J: Job>(&self, job: impl AsJob<J>) -> JobDetail {
        let as_value = |json: &str| expect(payload::decode::<serde_json::Value>(json));
        let (wanted, pending) = (as_value(&expect(payload::encode(job.as_job()))), self.pending::<J>());
        match pending.iter().find(|job| as_value(&job.payload) == wanted) {
            Some(job) => job.clone(),
            None => panic!("no {} job has the payload {wanted}; there are {}", J::TYPE, payloads(&pending)),
        }
    }

    /// Asserts that no job of a type has yet to run.
    #[track_caller]
    pub fn assert_none_enqueued<J: Job>(&self) {
        let pending = self.pending::<J>();
        assert!(pending.is_empty(), "there are {} jobs: {}", J::TYPE, payloads(&pending));
    }

    #[track_caller]
    fn pending<J: Job>(&self) -> Vec<JobDetail> {
        let filter = JobFilter { job_type: Some(expect(J::TYPE.parse())), ..JobFilter::default() };
        let mut found = expect(self.client().jobs().find(&filter, None, u32::MAX));
        found.sort_by_key(|job| job.due_at);
        let pending = found.iter().filter(|job| !JobState::has_ended(job.state));
        pending.filter_map(|job| expect(self.client().jobs().get(job.id))).collect()
    }
}

fn payloads(jobs: &[JobDetail]) -> String {
    format!("[{}]", jobs.iter().map(|job| job.payload.as_str()).collect::<Vec<_>>().join(", "))
}

#[track_caller]
fn expect<T>(result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
