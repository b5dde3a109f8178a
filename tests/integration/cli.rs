//! The `fusee` command, and programs as handlers.

use std::process::{Command, Output};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::process::{Process, fusee};
use crate::support::server::free_port;
use crate::support::*;

pub const COMMAND: &str = "fusee.handler.job.command";

crate::tests! {
    all: [
        only_run_and_migrate_create_tables,
        a_program_gets_the_payload_and_the_environment,
        each_load_test_accounts_for_its_jobs_and_removes_its_tables,
    ],
    sqlite: [
        a_failing_program_leaves_the_end_of_its_errors,
        a_program_and_its_children_end_at_the_timeout_and_with_the_engine,
        sigterm_lets_the_running_job_finish,
        no_command_panics_on_a_full_or_closed_stream,
        until_idle_gives_up_on_a_check_that_the_database_refuses,
        bad_input_exits_with_2_and_names_the_cause,
        config_shows_each_value_with_its_origin,
    ],
    servers: [an_unreachable_server_is_named_without_its_password, until_idle_reports_an_outage_and_rides_it_out],
}

#[track_caller]
pub fn exits_with(code: i32, command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&exits_with(0, command.arg("--json")).0).unwrap()
}

pub fn enqueue(db: &Db, arguments: &[&str]) -> fusee::JobId {
    db.client();
    exits_with(0, fusee(db, &[]).args(["enqueue", "job"]).args(arguments)).0.parse().unwrap()
}

pub fn read(db: &Db, file: &str) -> String {
    std::fs::read_to_string(db.folder().join(file)).unwrap_or_default()
}

fn only_run_and_migrate_create_tables(db: &Db) {
    db.keep_to_one_node();
    for arguments in [&["status"][..], &["enqueue", "job"]] {
        assert_mentions(exits_with(1, fusee(db, &[]).args(arguments)).1, &["there ", "fusee migrate"]);
    }
    assert_mentions(
        exits_with(0, fusee(db, &[]).args(["migrate", "--print"])).0,
        &["CREATE TABLE", &db.expand("{}jobs")],
    );
    assert!(!db.folder().join("test.db").exists());
    assert_mentions(
        exits_with(0, fusee(db, &[]).args(["run", "--until-idle"])).1,
        &["set up the tables", &db.url],
    );
    assert_mentions(exits_with(0, fusee(db, &[]).arg("migrate")).0, &["up to date", &db.url]);
}

fn a_program_gets_the_payload_and_the_environment(db: &Db) {
    let payload = r#"{"text": "$(touch hacked); é", "big": 123456789012345678901234567890}"#;
    let id = enqueue(db, &[payload, "--at", "2020-02-03T04:05:06+01:00", "--queue", "q", "--priority", "-4"]);
    enqueue(db, &["--in", "PT1H"]);
    let status = json_of(fusee(db, &[]).arg("status"));
    assert_eq!([&status["ready"], &status["scheduled"], &status["queues"]["q"]["ready"]], [&json!(1); 3]);
    assert_eq!(db.job(id).priority, -4);
    let command = r#"sh -c 'cat > input; ls -l /proc/self/fd > open; echo $FUSEE_JOB_ID $FUSEE_IDEMPOTENCY_KEY $FUSEE_ATTEMPT $FUSEE_SCHEDULED_AT "$0" > about' "a; $b""#;
    exits_with(0, fusee(db, &[(COMMAND, command)]).args(["run", "--until-idle"]));
    assert_mentions(exits_with(2, fusee(db, &[]).args(["run", "--read-only"])).1, &["--listen"]);
    assert_eq!(read(db, "input").trim(), payload);
    assert!(!read(db, "open").contains("socket"), "{}", read(db, "open"));
    assert_eq!(read(db, "about").trim(), format!("{id} {id} 1 2020-02-03T03:05:06Z a; $b"));
    assert_eq!(db.counts().total(), 1);
}

fn each_load_test_accounts_for_its_jobs_and_removes_its_tables(db: &Db) {
    let db = &db.on_own_server();
    let timed = [
        ("drain", 3000),
        ("recovery --future-timers=9 --blocked=9", 300),
        ("serial", 3000),
        ("enqueue-bulk", 2500),
        ("enqueue-single", 200),
        ("enqueue-within", 100),
        ("join --handler=async --sleep=1ms", 300),
        ("burst --queues=3 --ports --types=4 --priorities=5 --fail-once --dashboard", 300),
        ("drain --handler=transactional --payload-bytes=9000 --open-transaction", 100),
        ("drain --tenants=50 --largest-tenant=50 --tenant-sessions=20 --tenant-rate=9999/s --fail-once", 300),
        ("drain --batch=40 --handler=transactional --fail-once", 100),
        ("latency", 20),
        ("enqueue-sqlx", 100),
        ("http --tenants=3", 300),
    ];
    let on_sqlite = [("timers", 50), ("http-latency", 5)].into_iter().filter(|_| db.flavor.sqlite());
    let is_built = |(workload, _): &(&str, u64)| cfg!(feature = "sqlx") || *workload != "enqueue-sqlx";
    for (workload, jobs) in timed.into_iter().chain(on_sqlite).filter(is_built) {
        let report = json_of(fusee(db, &STEADY_LOCKS).arg("load-test").args(workload.split(' ')).args([
            "--tuned",
            if workload.starts_with("http") { "--instances=1" } else { "--instances=2" },
            &format!("--jobs={jobs}"),
        ]));
        assert_eq!(
            [&report["handled"], &report["lost"], &report["duplicated"]],
            [&json!(jobs), &json!(0), &json!(0)]
        );
        assert_eq!(report["shares"].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>(), jobs);
        assert!(report["jobs_per_s"].as_f64().or(report["min_ms"].as_f64()).unwrap() >= 0.0, "{report}");
    }
    for (workload, steps) in [
        ("steps --jobs=50 --sleeping=20 --instances=2", 500),
        ("steps --jobs=10 --handler=transactional", 100),
        ("steps-latency --jobs=5", 50),
        ("fan-out --jobs=200 --instances=2", 200),
        ("replay --jobs=200", 200),
        ("signals --jobs=30", 30),
    ] {
        let report = json_of(fusee(db, &[]).args(["load-test", "--tuned"]).args(workload.split(' ')));
        let counts = [&report["handled"], &report["lost"], &report["duplicated"]];
        assert_eq!(counts, [&json!(steps), &json!(0), &json!(0)], "{workload}");
    }
    let steady = json_of(fusee(db, &[]).args(["load-test", "steady", "--duration=1s", "--rate=200"]));
    assert_eq!((&steady["handled"], steady["stages"].as_array().unwrap().len()), (&steady["jobs"], 10));
    let pages = json_of(fusee(db, &[]).args(["load-test", "pages", "--jobs=100"]));
    assert!(pages["median_ms"]["overview"].as_f64().unwrap() > 0.0, "{pages}");
    let own = [
        ("fusee.timerService.tablePrefix", "kept_"),
        ("fusee.task.t.schedule", "PT0S"),
        ("fusee.handler.t.command", "touch ran"),
    ];
    exits_with(0, fusee(db, &own).arg("migrate"));
    exits_with(0, fusee(db, &own).args(["load-test", "drain", "--jobs=50", "--future-timers=20"]));
    assert_eq!(
        (db.numbers("SELECT count(*) AS n FROM kept_jobs"), db.folder().join("ran").exists()),
        (vec![0], false)
    );
    let catalogue = if db.flavor.sqlite() {
        "sqlite_schema WHERE name"
    } else {
        "information_schema.tables WHERE table_name"
    };
    assert_eq!(db.numbers(&format!("SELECT count(*) AS n FROM {catalogue} LIKE 'fusee%'")), [0]);
}

fn a_failing_program_leaves_the_end_of_its_errors(db: &Db) {
    for (command, parts) in [
        ("sh -c 'seq 100000 >&2; echo out of paper >&2; exit 3'", &["out of paper", "exit status: 3"][..]),
        ("sh -c 'kill -SEGV $$'", &["SIGSEGV"]),
        ("./missing", &["cannot start ./missing"]),
    ] {
        // The payload is larger than a pipe holds, and none of these programs reads it.
        let id = enqueue(db, &[&format!("{:?}", "x".repeat(100_000)), "--retry", "R2/PT0S"]);
        exits_with(0, fusee(db, &[(COMMAND, command)]).args(["run", "--until-idle"]));
        assert_mentions(&db.await_dead(id).failures[1].message, parts);
    }
}

fn a_program_and_its_children_end_at_the_timeout_and_with_the_engine(db: &Db) {
    let command = (COMMAND, r#"timeout 600 sh -c 'trap "" TERM; sleep 600 & echo $$ $! > ids; wait'"#);
    for timeout in ["PT3S", "off"] {
        let id = enqueue(db, &["--retry", "R1/PT0S"]);
        let engine = Process::spawn(
            db,
            "run",
            fusee(db, &[command, ("fusee.handler.job.timeout", timeout)]).arg("run"),
        );
        let ids = wait_for("the program", || Some(read(db, "ids")).filter(|ids| ids.ends_with('\n')));
        match timeout {
            "off" => engine.signal(Signal::KILL),
            _ => assert_mentions(&db.await_dead(id).failures[0].message, &["timed out after PT3S"]),
        }
        let is_gone = |id: &str| {
            std::fs::read_to_string(format!("/proc/{id}/stat")).ok().is_none_or(|stat| stat.contains(") Z"))
        };
        wait_until("the program and its child to end", || ids.split_whitespace().all(is_gone));
        std::fs::remove_file(db.folder().join("ids")).unwrap();
    }
}

fn sigterm_lets_the_running_job_finish(db: &Db) {
    let [_, waiting] = [enqueue(db, &[]), enqueue(db, &[])];
    let command = "sh -c 'echo x >> starts; until test -e gate; do sleep 0.02; done'";
    let mut engine = Process::spawn(
        db,
        "run",
        fusee(db, &[(COMMAND, command), (MAX, "1"), (SHUTDOWN_WAIT, "PT60S")]).arg("run"),
    );
    wait_until("the program", || read(db, "starts") == "x\n");
    let threads = engine.status("Threads");
    engine.signal(Signal::TERM);
    // The line is logged just before the shutdown, which ends the acquisition threads.
    wait_until("the shutdown", || {
        engine.log().contains("shutting down") && engine.status("Threads") < threads
    });
    db.journal.open_gate();
    assert!(engine.await_exit().success());
    assert_eq!((db.counts().total(), db.job(waiting).state), (1, fusee::JobState::Ready));
}

fn bad_input_exits_with_2_and_names_the_cause(db: &Db) {
    db.client();
    for (arguments, cause) in [
        ("enqueue job {oops", "not JSON"),
        ("enqueue job --in soon", "not a duration"),
        ("enqueue job --at 2040-01-01T10:00:00", "offset"),
        ("enqueue job --retry R0/PT1S", "number of attempts"),
        ("enqueue job --from missing", "cannot read missing"),
        ("status --config missing", "cannot read missing"),
        ("status --set fusee.dataSource.url=redis://host", "must start with"),
        ("status --set asyncJobExecutor.queueSise=1", "did you mean asyncJobExecutor.queueSize"),
        ("status --set nothing", "KEY=VALUE"),
        ("load-test drain --jobs 0", "--jobs"),
    ] {
        let (stdout, stderr) = exits_with(2, fusee(db, &[]).args(arguments.split(' ')));
        assert_mentions(stderr, &[cause]);
        assert_eq!(stdout, "");
    }
    assert_eq!(db.counts().total(), 0);
}

fn config_shows_each_value_with_its_origin(db: &Db) {
    std::fs::write(db.folder().join("system.properties"), format!("{CORE}=1\n{MAX}=2\n{QUEUE}=3\n")).unwrap();
    let config = || {
        let mut command = fusee(db, &[]);
        command.env("SYSTEM_PROPERTIES", format!(r#"{{"{MAX}": 20, "{QUEUE}": 30}}"#));
        command.args([
            "config",
            "--set",
            &format!("{QUEUE}=300"),
            "--set=fusee.handler.a.command=echo \x1b[2J",
        ]);
        command
    };
    let values = json_of(&mut config());
    assert_eq!(
        [CORE, MAX, QUEUE, BATCH, PREFIX].map(|key| values[key].as_str().unwrap()),
        ["1", "20", "300", "2", &db.prefix]
    );
    let text = exits_with(0, &mut config()).0;
    for (key, origin) in [
        (CORE, "system.properties, line 1"),
        (MAX, "SYSTEM_PROPERTIES"),
        (QUEUE, "--set"),
        (BATCH, "default"),
    ] {
        assert_mentions(text.lines().find(|line| line.starts_with(key)).unwrap(), &[origin]);
    }
    assert!(!text.contains('\x1b'));
}

fn an_unreachable_server_is_named_without_its_password(db: &Db) {
    let url = db.server().url_at(free_port()).replace("app@", "app:hun/ter@2@");
    let (_, stderr) = exits_with(1, fusee(db, &[(URL, &url)]).arg("run"));
    assert_mentions(&stderr, &["cannot connect to", "app:***@127.0.0.1"]);
    assert!(!stderr.contains("hun") && !stderr.contains("ter@"), "{stderr}");
}

fn no_command_panics_on_a_full_or_closed_stream(db: &Db) {
    let full = || std::fs::File::create("/dev/full").unwrap();
    let closed = || std::io::pipe().unwrap().1;
    let run = |arguments: &str| {
        let mut command = fusee(db, &[]);
        command.args(arguments.split(' '));
        command
    };
    for (arguments, code) in [("status", 1), ("run --until-idle", 0), ("enqueue job {oops", 2), ("--oops", 2)]
    {
        exits_with(code, run(arguments).stderr(full()));
        exits_with(code, run(arguments).stderr(closed()));
    }
    for arguments in ["status", "config --json", "enqueue job", "completions bash", "--help", "--version"] {
        assert_mentions(exits_with(1, run(arguments).stdout(full())).1, &["cannot write to standard output"]);
        exits_with(1, run(arguments).stdout(full()).stderr(full()));
        exits_with(0, run(arguments).stdout(closed()));
    }
}

/// Starts `run --until-idle` with one due job that an hour's lock of another instance keeps from it.
fn run_until_idle_behind_a_lock(db: &Db) -> Process {
    enqueue(db, &[]);
    db.sql(&format!(
        "UPDATE {{}}jobs SET locked_until = {}",
        chrono::Utc::now().timestamp_micros() + 3_600_000_000
    ));
    let process = Process::spawn(db, "run", fusee(db, &[(COMMAND, "true")]).args(["run", "--until-idle"]));
    db.await_instances(1);
    process
}

fn until_idle_gives_up_on_a_check_that_the_database_refuses(db: &Db) {
    let mut process = run_until_idle_behind_a_lock(db);
    // The job keeps its forged lock, which has no owner.
    db.skip_audit();
    db.sql("DROP TABLE {}inbox");
    assert_eq!(process.await_exit().code(), Some(1));
    assert_mentions(
        process.log().lines().last().unwrap(),
        &["cannot tell whether the instance is idle", "inbox"],
    );
}

fn until_idle_reports_an_outage_and_rides_it_out(db: &Db) {
    let db = &db.on_own_server();
    let mut process = run_until_idle_behind_a_lock(db);
    db.server().crash();
    wait_until("the warning", || process.log().contains("cannot tell whether the instance is idle"));
    db.server().start();
    db.sql("UPDATE {}jobs SET locked_until = 0");
    assert!(process.await_exit().success());
    assert_eq!(db.counts().total(), 0);
}
