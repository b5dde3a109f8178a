//! Kills and freezes an instance at each commit of a workflow in turn, and crashes its database.

use diesel::connection::SimpleConnection;
use rustix::process::Signal as Unix;

use super::*;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::saga::{EFFECTS, RESULT, Saga, StepRun};
use crate::support::{LOCK, NO_POLLING, TIMER_LOCK, TIMER_WAIT, URL, WAIT, assert_mentions, size, wait_for};

crate::tests! {
    all: [
        a_crash_at_any_commit_changes_nothing,
        a_takeover_at_any_commit_changes_nothing,
        a_shutdown_does_not_bring_back_the_crashes_that_a_step_has_cleared,
    ],
    servers: [
        workflows_finish_when_the_database_restarts_during_their_recovery,
        a_checkpoint_whose_answer_is_lost_is_written_once,
    ],
    postgres: [a_step_that_always_loses_its_connection_ends_as_a_dead_letter],
}

const SETTINGS: [Setting<'_>; 4] = [(LOCK, "1000"), (TIMER_LOCK, "1000"), (WAIT, "20"), (TIMER_WAIT, "20")];
/// Most of a round is the wait for a lock to expire, so several run at once, each on tables of its own.
const LANES: u32 = 4;

fn start_saga(db: &Db, n: u32) -> JobId {
    let id = db.enqueue(NewJob::new(Saga::Start(n)).keep_result());
    [5, 9].into_iter().for_each(|number| db.signal(id, "go", number));
    id
}

#[track_caller]
fn assert_sagas_end_well(db: &Db, sagas: &[(u32, JobId)]) {
    sagas.iter().for_each(|&(n, id)| assert_eq!(db.value::<String>(id), RESULT, "saga {n}"));
    wait_until("the detached jobs", || db.counts().total() == db.counts().dead);
    for (n, _) in sagas {
        let effects =
            db.numbers(&format!("SELECT n FROM {{}}effects WHERE n BETWEEN {n}0 AND {n}9 ORDER BY n"));
        assert_eq!(effects, Vec::from_iter((10 * n..10 * n + EFFECTS).map(i64::from)));
    }
}

fn a_crash_at_any_commit_changes_nothing(db: &Db) {
    at_each_commit(db, false);
}

fn a_takeover_at_any_commit_changes_nothing(db: &Db) {
    at_each_commit(db, true);
}

fn at_each_commit(db: &Db, thaws: bool) {
    // The moments are dealt over the databases, so that the two tests on three of them cover all.
    let stride = size(6, 1);
    let offset = (2 * db.flavor as u32 + u32::from(thaws)) % stride;
    let lane = |first: u32| {
        let (db, moments) =
            (Db::new(db.flavor), (first..).step_by(LANES as usize).map(|n| n * stride + offset));
        moments.take_while(|&moment| stop_at(&db, moment, thaws)).count() * stride as usize
    };
    let moments: usize = std::thread::scope(|scope| {
        let lanes: Vec<_> = (0..LANES).map(|first| scope.spawn(move || lane(first))).collect();
        lanes.into_iter().map(|lane| lane.join().unwrap()).sum()
    });
    assert!(moments > 45, "the saga has only {moments} moments");
}

/// Has a second instance finish a saga that the first leaves at this moment. False if the saga has no such moment.
fn stop_at(db: &Db, moment: u32, thaws: bool) -> bool {
    let (name, id) = (format!("first-{moment}"), start_saga(db, moment));
    let mut first = Process::stopping_at(db, &name, moment, &SETTINGS);
    let has_stopped = wait_for("the moment or the end", || match db.journal.has_stopped(&name) {
        true => Some(true),
        false => (db.counts().total() == db.counts().dead && db.state(id).is_none()).then_some(false),
    });
    // On SQLite, nobody can take over from an instance that is frozen inside a write. That one goes on by itself.
    let is_frozen = thaws && first.try_freeze(db);
    if !thaws {
        first.signal(Unix::KILL);
        first.await_exit();
    }
    db.journal.open_gate_for(&name);
    let (committed, before) = (committed_steps(db), db.journal.step_runs());
    let second = db.builder("second", &SETTINGS).open().unwrap();
    assert_sagas_end_well(db, &[(moment, id)]);
    drop(second);
    if is_frozen {
        first.signal(Unix::CONT);
        wait_until("the first instance to hear of it", || first.held() == 0);
        assert_sagas_end_well(db, &[(moment, id)]);
    }
    for StepRun { instance, workflow, step } in &db.journal.step_runs()[before.len()..] {
        assert!(!committed.contains(&(*workflow, step.clone())), "{step} ran again after moment {moment}");
        assert!(!is_frozen || *instance != name, "{step} started in a thawed instance after moment {moment}");
    }
    has_stopped
}

fn committed_steps(db: &Db) -> Vec<(JobId, String)> {
    let workflows = db.client().jobs().find(&Default::default(), None, 1000).unwrap();
    let done = |id| {
        db.steps(id)
            .into_iter()
            .filter(|(_, state)| *state == StepState::Done)
            .map(move |(name, _)| (id, name))
    };
    workflows.iter().flat_map(|job| done(job.id)).collect()
}

fn workflows_finish_when_the_database_restarts_during_their_recovery(db: &Db) {
    let db = &db.on_own_server();
    let sagas = Vec::from_iter((1..=size(15, 40)).map(|n| (n, start_saga(db, n))));
    let runs_of =
        |instance: &str| db.journal.step_runs().iter().filter(|run| run.instance == instance).count();
    let first = Process::instance(db, "first", &SETTINGS);
    wait_until("some steps", || runs_of("first") > 40);
    drop(first);
    let _second = db.builder("second", &SETTINGS).open().unwrap();
    wait_until("the recovery", || runs_of("second") > 0);
    db.server().crash();
    db.server().start();
    wait_until("the database", || db.client().status().is_ok());
    assert_sagas_end_well(db, &sagas);
}

fn a_checkpoint_whose_answer_is_lost_is_written_once(db: &Db) {
    let (log, proxy) = (Log::new(), Proxy::to(db));
    let handler = Handler::workflow(move |Flow(_), flow| async move {
        log.add("from the top");
        let slow = |_| async {
            Ok((log.add("started"), log.until("go").await)).map(|_| "the last words".to_owned())
        };
        flow.step("first", slow).await?;
        log.step(&flow, "second").await
    });
    let settings = [(URL, proxy.url.as_str()), ("fusee.dataSource.timeout", "PT2S")];
    let id = db.start(0);
    let _engine = db.builder("a", &[&NO_POLLING[..], &settings].concat()).handler(handler).open().unwrap();
    log.await_line("started");
    proxy.fall_silent_after(if db.flavor.postgres() { "the last words" } else { "COMMIT" });
    log.add("go");
    db.value::<String>(id);
    assert!(proxy.has_fallen_silent());
    assert_eq!(log.lines(), ["from the top", "started", "go", "second"]);
    assert_eq!(db.steps(id).len(), 2);
}

/// The server ends the session after the step's code has returned its value, so each start prepares a checkpoint.
fn a_step_that_always_loses_its_connection_ends_as_a_dead_letter(db: &Db) {
    let (id, log) = (db.start(0), Log::new());
    let _engine = db.running(move |_, flow| {
        flow.transactional_step("step", move |connection: &mut diesel::PgConnection, _| {
            log.add("step");
            _ = connection.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())");
            Ok(())
        })
    });
    assert_mentions(db.error(id), &["the job crashed"]);
    assert_eq!(log.count("step"), 5);
}

fn a_shutdown_does_not_bring_back_the_crashes_that_a_step_has_cleared(db: &Db) {
    let (id, log) = (db.start(0), Log::new());
    db.sql("UPDATE {}jobs SET crashes = 4");
    let engine = db.running(async move |_, flow| -> JobResult {
        loop {
            log.step(&flow, "step").await?;
        }
    });
    wait_until("a committed step", || log.count("step") > 1);
    engine.shutdown();
    assert_eq!(db.state(id), Some(JobState::Ready));
    assert_eq!(db.numbers("SELECT COUNT(*) AS n FROM {}jobs WHERE crashes = 0"), [1]);
}
