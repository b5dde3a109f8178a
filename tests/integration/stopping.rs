//! `fusee run` when it is stopped at a bad moment.

use std::process::Stdio;

use fusee::JobState;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, kill_process_group, prlimit};

use crate::cli::{COMMAND, enqueue, read};
use crate::support::process::{Process, fusee};
use crate::support::*;

crate::tests! {
    all: [a_signal_to_the_engine_and_its_program_spends_no_attempt],
    sqlite: [
        a_signal_to_the_program_alone_fails_the_attempt,
        sighup_with_sigterm_is_no_second_signal,
        an_outcome_that_a_full_disk_refuses_is_named_at_shutdown,
    ],
}

/// Starts an instance whose program runs `prelude` and then waits at the gate. Returns once the program has started.
fn start(db: &Db, prelude: &str) -> (Process, Pid) {
    let command = waiting_program(prelude);
    let engine =
        Process::spawn(db, "run", fusee(db, &[(COMMAND, &command), (SHUTDOWN_WAIT, "PT60S")]).arg("run"));
    (engine, await_program(db))
}

fn waiting_program(prelude: &str) -> String {
    format!("sh -c '{prelude}; echo $$ > id; until test -e gate; do sleep 0.02; done'")
}

fn await_program(db: &Db) -> Pid {
    let id = wait_for("the program", || read(db, "id").strip_suffix('\n')?.parse().ok());
    std::fs::remove_file(db.folder().join("id")).unwrap();
    Pid::from_raw(id).unwrap()
}

fn a_signal_to_the_engine_and_its_program_spends_no_attempt(db: &Db) {
    let id = enqueue(db, &["--retry", "R1/PT0S"]);
    for (signal, prelude) in [
        (Signal::TERM, "true"),
        (Signal::INT, "true"),
        (Signal::HUP, "true"),
        (Signal::TERM, r#"trap "exit 143" TERM"#),
        (Signal::TERM, r#"trap "exit 1" TERM"#),
    ] {
        for is_engine_first in [true, false] {
            // An ordinary exit status waits only 200 ms for a shutdown, which a busy machine cannot promise.
            if !is_engine_first && prelude.contains("exit 1\"") {
                continue;
            }
            let (mut engine, program) = start(db, prelude);
            if is_engine_first {
                let shutdowns = || engine.log().matches("shutting down").count();
                let before = shutdowns();
                engine.signal(signal);
                wait_until("the shutdown", || shutdowns() > before);
            }
            kill_process_group(program, signal).unwrap();
            if !is_engine_first {
                wait_until("the program to end", || rustix::process::test_kill_process(program).is_err());
                engine.signal(signal);
            }
            assert!(engine.await_exit().success());
            let job = db.job(id);
            assert_eq!(
                (job.state, job.attempts),
                (JobState::Ready, 0),
                "{signal:?} {prelude} {is_engine_first}"
            );
        }
    }
}

fn a_signal_to_the_program_alone_fails_the_attempt(db: &Db) {
    let id = enqueue(db, &["--retry", "R1/PT0S"]);
    let (_engine, program) = start(db, "true");
    kill_process_group(program, Signal::TERM).unwrap();
    assert_mentions(&db.await_dead(id).failures[0].message, &["SIGTERM"]);
}

fn sighup_with_sigterm_is_no_second_signal(db: &Db) {
    enqueue(db, &[]);
    let (mut engine, _) = start(db, "true");
    engine.signal(Signal::HUP);
    wait_until("the shutdown", || engine.log().contains("shutting down"));
    engine.signal(Signal::TERM);
    engine.signal(Signal::HUP);
    db.journal.open_gate();
    assert!(engine.await_exit().success());
    assert_eq!(db.counts().total(), 0);
}

/// Locks of 2 s have lapsed by the end of the shutdown wait, and locks of a minute have not.
fn an_outcome_that_a_full_disk_refuses_is_named_at_shutdown(db: &Db) {
    for lock_time in ["2000", "60000"] {
        let db = &db.on_own_server();
        let id = enqueue(db, &[]).to_string();
        let settings = [(COMMAND, &*waiting_program("true")), (LOCK, lock_time), (SHUTDOWN_WAIT, "PT3S")];
        // The log goes to a pipe, because the limit would apply to a log file too.
        let engine = fusee(db, &settings).arg("run").stderr(Stdio::piped()).spawn().unwrap();
        let engine_id = Pid::from_child(&engine);
        await_program(db);
        prlimit(Some(engine_id), Resource::Fsize, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        db.journal.open_gate();
        kill_process(engine_id, Signal::TERM).unwrap();
        let output = engine.wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{log}");
        assert_mentions(&log, &[&format!("job {id} could not be saved"), &format!("will run again: {id}")]);
        assert_eq!(db.counts().total(), 1);
    }
}
