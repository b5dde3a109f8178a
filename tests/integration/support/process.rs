//! Real processes: instances with the scripted handlers, which are this test program again, and the `fusee` command.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;

use fusee::{Engine, EngineBuilder, Schedule, Session};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use super::saga::Stopper;
use super::script::{Stage, Step, timer};
use super::{Db, Setting, wait_for, wait_until};

const ORDERS: &str = "FUSEE_TEST_INSTANCE";
const REPLICATES: &str = "FUSEE_TEST_REPLICATES";
const STOPS_AT: &str = "FUSEE_TEST_STOPS_AT";

#[derive(serde::Serialize, serde::Deserialize)]
enum Order {
    ArmReplicated(Vec<u32>, u64),
    OccupyTimerThread(u32),
    DropEngine,
    CountHeld,
}

/// If this process was started as an instance, it runs one and answers each line of input, until that closes.
pub fn serve_if_instance() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let (stage, pairs): (Stage, Vec<_>) = serde_json::from_str(&orders).unwrap();
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    env_logger::Builder::new().filter_level(log::LevelFilter::Info).init();
    // tokio keeps a pair of sockets for signals, from its first runtime on.
    drop(tokio::runtime::Runtime::new());
    // libmariadb lets the sockets of the tests' own connections through to this process.
    let inherited = connections();
    let mut builder =
        stage.handlers().into_iter().fold(Engine::builder(&super::settings(&pairs)), EngineBuilder::handler);
    if let Ok(moment) = std::env::var(STOPS_AT) {
        builder = builder
            .hook(Stopper { stage: stage.clone(), moments_left: moment.parse::<u32>().unwrap().into() });
    }
    if std::env::var_os(REPLICATES).is_some() {
        builder = builder.on_adoption(stage.adoption_hook());
    }
    let mut engine = Some(builder.open().unwrap());
    for line in std::io::stdin().lines() {
        match serde_json::from_str(&line.unwrap()).unwrap() {
            Order::ArmReplicated(numbers, millis) => {
                arm_replicated(engine.as_ref().unwrap(), numbers, millis)
            }
            Order::OccupyTimerThread(n) => {
                let timer = timer("blocking", n, &[Step::Gate], Schedule::after(Duration::ZERO));
                engine.as_ref().unwrap().client().local_timers().arm(timer).unwrap();
            }
            Order::DropEngine => engine = None,
            Order::CountHeld => {
                println!("{}", engine.as_ref().unwrap().stats().held);
                continue;
            }
        }
        println!("{}", connections().difference(&inherited).count());
    }
    std::process::exit(0);
}

/// Each timer has a session of its own, named by its number. All are armed before the delay of any begins.
fn arm_replicated(engine: &Engine, numbers: Vec<u32>, millis: u64) {
    let (client, after) = (engine.client(), Schedule::after);
    let arm = |&n: &u32| {
        let ownership = client.sessions().claim(&n.to_string()).unwrap();
        let timer = timer("blocking", n, &[], after(Duration::from_secs(3600)));
        client.local_timers().arm_for(Session::Replicated(Some(&ownership)), 1, timer).unwrap()
    };
    for id in numbers.iter().map(arm).collect::<Vec<_>>() {
        assert!(client.local_timers().reschedule(id, after(Duration::from_millis(millis))).unwrap());
    }
}

fn connections() -> BTreeSet<String> {
    let targets =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.unwrap().path().read_link().ok());
    targets
        .map(|target| target.display().to_string())
        .filter(|it| it.contains("socket:") || it.contains("test.db"))
        .collect()
}

/// Killed when it is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(db: &Db, name: &str, command: &mut Command) -> Self {
        let log = db.folder().join(format!("{name}.log"));
        let errors = File::options().create(true).append(true).open(&log).unwrap();
        Self {
            child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors).spawn().unwrap(),
            log,
        }
    }

    pub fn instance(db: &Db, name: &str, settings: &[Setting<'_>]) -> Self {
        db.client();
        Self::spawn(db, name, &mut instance_command(db, name, settings))
    }

    pub fn replicating(db: &Db, name: &str, settings: &[Setting<'_>]) -> Self {
        db.client();
        Self::spawn(db, name, instance_command(db, name, settings).env(REPLICATES, "1"))
    }

    /// An instance whose workflows wait at the gate at this moment. See [`Stopper`].
    pub fn stopping_at(db: &Db, name: &str, moment: u32, settings: &[Setting<'_>]) -> Self {
        Self::spawn(db, name, instance_command(db, name, settings).env(STOPS_AT, moment.to_string()))
    }

    /// How many locks the instance believes that it holds.
    pub fn held(&mut self) -> usize {
        self.ask(Order::CountHeld).parse().unwrap()
    }

    pub fn arm_replicated(&mut self, numbers: impl IntoIterator<Item = u32>, millis: u64) {
        self.ask(Order::ArmReplicated(Vec::from_iter(numbers), millis));
    }

    /// With a timer of this number, which waits at the gate.
    pub fn occupy_timer_thread(&mut self, db: &Db, n: u32) {
        self.ask(Order::OccupyTimerThread(n));
        wait_until("its start", || !db.journal.starts_of(n).is_empty());
    }

    fn ask(&mut self, order: Order) -> String {
        writeln!(self.child.stdin.as_mut().unwrap(), "{}", serde_json::to_string(&order).unwrap()).unwrap();
        self.read_line()
    }

    /// On SQLite, a process that is frozen inside a write would stop everyone, so that is tried again.
    pub fn freeze(&self, db: &Db) {
        wait_until("a freeze outside any transaction", || self.try_freeze(db));
    }

    /// False if the process runs on, because it was inside a write to SQLite.
    pub fn try_freeze(&self, db: &Db) -> bool {
        self.signal(Signal::STOP);
        wait_until("the freeze", || self.is_frozen());
        let probe = "PRAGMA busy_timeout = 0; BEGIN IMMEDIATE; ROLLBACK";
        let is_clear = db.flavor.servers() || db.connect().batch_execute(probe).is_ok();
        if !is_clear {
            self.signal(Signal::CONT);
        }
        is_clear
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn is_frozen(&self) -> bool {
        let mut threads = std::fs::read_dir(self.proc_folder().join("task")).unwrap().flatten();
        threads.all(|thread| {
            std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T"))
        })
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        wait_for("the process to end", || self.child.try_wait().unwrap())
    }

    /// Has an instance drop its engine, and returns how many connections it then has open.
    pub fn drop_engine(&mut self) -> usize {
        self.ask(Order::DropEngine).parse().unwrap()
    }

    /// The process's standard input, which closes when it is dropped.
    pub fn take_input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn read_line(&mut self) -> String {
        BufReader::new(self.child.stdout.as_mut().unwrap()).lines().next().expect("a line of output").unwrap()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    fn proc_folder(&self) -> PathBuf {
        format!("/proc/{}", self.child.id()).into()
    }

    /// A number from the kernel's status page, such as `Threads` or `VmHWM`.
    pub fn status(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(self.proc_folder().join("status")).unwrap();
        status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.log.display(), self.log());
        }
    }
}

pub fn instance_command(db: &Db, name: &str, settings: &[Setting<'_>]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(ORDERS, serde_json::to_string(&(db.stage(name), db.pairs(settings))).unwrap());
    command
}

/// The `fusee` command, in the test's folder and on its tables.
pub fn fusee(db: &Db, settings: &[Setting<'_>]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusee"));
    command.current_dir(db.folder()).env_remove("SYSTEM_PROPERTIES").env_remove("RUST_LOG");
    command.args(
        db.pairs(settings).iter().flat_map(|(key, value)| ["--set".to_owned(), format!("{key}={value}")]),
    );
    command
}
