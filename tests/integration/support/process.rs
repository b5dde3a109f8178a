//! Real processes: instances with the scripted handlers, which are this test program again, and the `fusee` command.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use fusee::{Engine, EngineBuilder};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use super::script::Stage;
use super::{Db, Setting, db, wait_for};

const ORDERS: &str = "FUSEE_TEST_INSTANCE";

/// If this process was started as an instance, it runs one until a line comes, and exits when its input closes.
pub fn serve_if_instance() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let (stage, pairs): (Stage, Vec<_>) = serde_json::from_str(&orders).unwrap();
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    env_logger::Builder::new().filter_level(log::LevelFilter::Info).init();
    // libmariadb lets the sockets of the tests' own connections through to this process.
    let inherited = connections();
    let engine = stage
        .handlers()
        .into_iter()
        .fold(Engine::builder(&db::settings(&pairs)), EngineBuilder::handler)
        .open()
        .unwrap();
    let mut lines = std::io::stdin().lines();
    if lines.next().is_some() {
        drop(engine);
        println!("{}", connections().difference(&inherited).count());
        lines.next();
    }
    std::process::exit(0);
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

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_frozen(&self) -> bool {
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
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
        self.read_line().parse().unwrap()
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
