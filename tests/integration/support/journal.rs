//! What handlers did, and the gates that they wait at. Both are files, so they work across processes and crashes.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use fusee::JobId;
use serde::{Deserialize, Serialize};

use super::saga::StepRun;
use super::wait_for;

#[derive(Clone, Serialize, Deserialize)]
pub struct Journal(PathBuf);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Started,
    /// The handler returned or was dropped, whatever its outcome.
    Ended,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub mark: Mark,
    pub n: u32,
    pub id: JobId,
    pub attempt: u32,
    pub instance: String,
    /// By that instance's clock.
    pub at: DateTime<Utc>,
    pub scheduled_at: DateTime<Utc>,
    pub remaining: Option<u64>,
    pub missed: u64,
}

impl Journal {
    pub fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub fn record(&self, event: &Event) {
        self.append("journal", event);
    }

    pub fn record_adoption(&self, session: &str, instance: &str) {
        self.append("adoptions", &(session, instance));
    }

    pub fn record_step(&self, run: &StepRun) {
        self.append("steps", run);
    }

    pub fn step_runs(&self) -> Vec<StepRun> {
        self.read("steps")
    }

    pub fn record_stop(&self, instance: &str) {
        self.append("stops", &instance);
    }

    /// Whether an instance has come to the moment at which it was to stop.
    pub fn has_stopped(&self, instance: &str) -> bool {
        self.read::<String>("stops").iter().any(|stopped| stopped == instance)
    }

    fn append(&self, file: &str, event: &impl Serialize) {
        // The folder is gone if the test is over.
        if let Ok(mut file) = File::options().create(true).append(true).open(self.0.join(file)) {
            file.write_all((serde_json::to_string(event).unwrap() + "\n").as_bytes()).unwrap();
        }
    }

    pub fn events(&self) -> Vec<Event> {
        self.read("journal")
    }

    /// Each session with the instance that adopted it.
    pub fn adoptions(&self) -> Vec<(String, String)> {
        self.read("adoptions")
    }

    fn read<T: serde::de::DeserializeOwned>(&self, file: &str) -> Vec<T> {
        let text = std::fs::read_to_string(self.0.join(file)).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub fn marked(&self, mark: Mark) -> Vec<Event> {
        self.events().into_iter().filter(|event| event.mark == mark).collect()
    }

    pub fn starts_of(&self, n: u32) -> Vec<Event> {
        self.marked(Mark::Started).into_iter().filter(|event| event.n == n).collect()
    }

    /// The jobs' numbers, once for each start, in the order of starting.
    pub fn order(&self) -> Vec<u32> {
        self.marked(Mark::Started).iter().map(|event| event.n).collect()
    }

    #[track_caller]
    pub fn assert_each_started_once(&self, jobs: impl IntoIterator<Item = u32>) {
        let mut started = self.order();
        started.sort_unstable();
        assert_eq!(started, Vec::from_iter(jobs));
    }

    /// Waits for at least this many.
    #[track_caller]
    pub fn await_marks(&self, mark: Mark, count: usize) -> Vec<Event> {
        wait_for(&format!("{count} jobs {mark:?}"), || {
            Some(self.marked(mark)).filter(|events| events.len() >= count)
        })
    }

    #[track_caller]
    pub fn await_starts(&self, count: usize) -> Vec<Event> {
        self.await_marks(Mark::Started, count)
    }

    pub fn most_at_once(&self) -> i32 {
        let running = self.events().into_iter().scan(0, |running, event| {
            *running += if event.mark == Mark::Started { 1 } else { -1 };
            Some(*running)
        });
        running.max().unwrap_or(0)
    }

    pub fn open_gate(&self) {
        File::create(self.0.join("gate")).unwrap();
    }

    pub fn close_gate(&self) {
        std::fs::remove_file(self.0.join("gate")).unwrap();
    }

    /// Opens it for one instance alone.
    pub fn open_gate_for(&self, instance: &str) {
        File::create(self.0.join(format!("gate-{instance}"))).unwrap();
    }

    pub fn is_gate_open(&self, instance: &str) -> bool {
        self.0.join("gate").exists() || self.0.join(format!("gate-{instance}")).exists() || !self.0.exists()
    }
}
