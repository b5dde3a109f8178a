//! An engine that cannot start its threads. The test lowers a limit of the whole process, so it has a process of its own.

#![cfg(target_os = "linux")]

use fusee::{Engine, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn address_space_in_use() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    size.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
}

#[test]
fn a_start_after_a_failed_start_does_not_report_success() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings::builder()
        .file("/dev/null")
        .set("fusee.dataSource.url", format!("sqlite://{}/jobs.db", folder.path().display()))
        .set("jobExecutorStarter.startOnSystemStartup", "false");
    let engine = Engine::builder(&settings.build().unwrap()).open().unwrap();

    // This leaves room for small allocations, but not for a thread's stack.
    let usual = getrlimit(Resource::As);
    setrlimit(Resource::As, Rlimit { current: Some(address_space_in_use() + (1 << 20)), ..usual }).unwrap();
    let first = engine.start();
    setrlimit(Resource::As, usual).unwrap();

    let error = first.unwrap_err().to_string();
    assert!(error.contains("thread"), "{error}");
    assert_eq!(engine.start().unwrap_err().to_string(), error);
}
