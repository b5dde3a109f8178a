//! Results and durable workflows.

mod children;
mod command;
mod compensation;
mod crashes;
mod deploys;
mod races;
mod results;
mod sharing;
mod signals;
mod steps;

use std::time::Duration;

use fusee::{
    Engine, EngineBuilder, Handler, Job, JobId, JobResult, JobState, NewJob, Reason, RetryPolicy, Signal,
    Step, StepState, Workflow,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::support::{Db, QUICK_POLLS, Setting, wait_until};

pub const TESTS: [&[crate::Test]; 10] = [
    children::TESTS,
    command::TESTS,
    compensation::TESTS,
    crashes::TESTS,
    deploys::TESTS,
    races::TESTS,
    results::TESTS,
    sharing::TESTS,
    signals::TESTS,
    steps::TESTS,
];

const PATIENCE: Duration = Duration::from_secs(180);
const HOUR: Duration = Duration::from_secs(3600);
const MOMENT: Duration = Duration::from_millis(1);

#[derive(Serialize, Deserialize)]
struct Flow(u32);

impl Job for Flow {
    const TYPE: &str = "flow";
}

/// What a test's steps have done. It is leaked, so that closures can copy the reference.
#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Log {
    fn new() -> &'static Self {
        Box::leak(Box::default())
    }

    fn add(&self, line: impl ToString) {
        self.0.lock().push(line.to_string());
    }

    fn lines(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    fn count(&self, line: &str) -> usize {
        self.0.lock().iter().filter(|it| *it == line).count()
    }

    #[track_caller]
    fn await_line(&self, line: &str) {
        wait_until(line, || self.count(line) > 0);
    }

    /// Waits, inside an async step, until the test has added this line.
    async fn until(&self, line: &str) {
        while self.count(line) == 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// A step that logs its name, and has that as its value.
    fn step(&'static self, flow: &Workflow, name: &'static str) -> Step<'static, String> {
        flow.step(name, move |_| async move {
            self.add(name);
            Ok(name.to_owned())
        })
    }

    /// A step that fails its only attempt, unless the test has added the line `mended`.
    fn broken_step(&'static self, flow: &Workflow, name: &'static str) -> Step<'static, ()> {
        let step = flow.step(name, move |_| async move {
            self.add(name);
            if self.count("mended") > 0 { Ok(()) } else { Err("out of order".into()) }
        });
        step.retry(RetryPolicy::never())
    }
}

impl Db {
    /// An engine with the scripted handlers and this one, which polls quickly.
    fn builder_with(&self, settings: &[Setting<'_>], handler: Handler) -> EngineBuilder {
        self.builder("a", &[&QUICK_POLLS, settings].concat()).handler(handler)
    }

    fn running<T: Serialize, F>(
        &self,
        function: impl Fn(Flow, Workflow) -> F + Send + Sync + 'static,
    ) -> Engine
    where
        F: Future<Output = JobResult<T>> + Send + 'static,
    {
        self.builder_with(&[], Handler::workflow(function)).open().unwrap()
    }

    fn start(&self, n: u32) -> JobId {
        self.enqueue(NewJob::new(Flow(n)).keep_result())
    }

    #[track_caller]
    fn value<T: DeserializeOwned>(&self, id: JobId) -> T {
        self.client()
            .wait_for(id, PATIENCE)
            .unwrap_or_else(|error| panic!("{error}: {:?}", self.client().jobs().get(id)))
    }

    #[track_caller]
    fn error(&self, id: JobId) -> fusee::Error {
        self.client().wait_for::<serde_json::Value>(id, PATIENCE).unwrap_err()
    }

    #[track_caller]
    fn signal(&self, id: JobId, name: &str, payload: impl Serialize) {
        assert!(self.client().signal(id, Signal::new(name, payload)).unwrap());
    }

    /// Waits until the workflow has given up its lock to wait at this step.
    #[track_caller]
    fn await_parked(&self, id: JobId, step: &str) {
        wait_until("the workflow to park", || match self.client().jobs().explain(id).unwrap() {
            Some(Reason::WorkflowWaits { steps, .. }) => steps.iter().any(|it| it.name == step),
            _ => false,
        });
    }

    /// Waits until the workflow is halted, and returns why.
    #[track_caller]
    fn await_halt(&self, id: JobId) -> String {
        crate::support::wait_for("a halt", || match self.client().jobs().explain(id).unwrap() {
            Some(Reason::Halted { cause, .. }) => Some(cause),
            _ => None,
        })
    }

    fn steps(&self, id: JobId) -> Vec<(String, StepState)> {
        self.client()
            .jobs()
            .steps(id, None, 1000)
            .unwrap()
            .into_iter()
            .map(|step| (step.name, step.state))
            .collect()
    }

    /// Waits until these tables have no row.
    #[track_caller]
    fn await_empty(&self, tables: &[&str]) {
        for table in tables {
            wait_until(table, || self.numbers(&format!("SELECT COUNT(*) AS n FROM {{}}{table}")) == [0]);
        }
    }
}
