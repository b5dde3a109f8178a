//! Finding jobs and acting on them, through the API and `fusee jobs`.

use std::time::Duration;

use chrono::Utc;
use fusee::{Action, Count, Error, JobFilter, JobState};
use rustix::pty;
use serde_json::json;

use crate::cli::{exits_with, json_of};
use crate::support::journal::Mark;
use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        jobs_are_found_by_each_condition_and_in_pages,
        an_action_fits_the_state_or_changes_nothing,
        a_cancelled_handler_is_told_on_another_instance,
        a_deadline_or_its_cancellation_wins_and_the_caller_learns_which,
        history_is_searchable_and_pruned,
        every_large_cause_of_dead_letters_shows_whatever_its_age,
    ],
    sqlite: [the_commands_read_a_time_in_its_zone, the_command_finds_shows_and_changes_jobs, at_a_terminal_the_command_asks_before_it_ends_many_jobs],
}

const HOUR: Duration = Duration::from_secs(3600);

fn in_state(state: JobState) -> JobFilter {
    JobFilter { state: Some(state), ..JobFilter::default() }
}

fn jobs_are_found_by_each_condition_and_in_pages(db: &Db) {
    let ids = db.enqueue_many([
        blocking(0, &[]).business_key("O'Neil 100%"),
        asynchronous(1, &[]).queue("mail"),
        blocking(2, &[]).after(HOUR).business_key("o'neil 100%"),
    ]);
    let find = |filter: JobFilter, after, limit| {
        Vec::from_iter(db.client().jobs().find(&filter, after, limit).unwrap().iter().map(|job| job.id))
    };
    let (all, soon) = (JobFilter::default, Some(Utc::now() + HOUR / 2));
    for (filter, expected) in [
        (JobFilter { business_key: "O'Neil 100%".parse().ok(), ..all() }, 0..1),
        (JobFilter { queue: "mail".parse().ok(), ..all() }, 1..2),
        (JobFilter { job_type: "async".parse().ok(), ..all() }, 1..2),
        (JobFilter { due_before: soon, ..all() }, 0..2),
        (JobFilter { due_from: soon, ..all() }, 2..3),
        (in_state(JobState::Scheduled), 2..3),
    ] {
        assert_eq!(find(filter, None, 9), ids[expected]);
    }
    assert_eq!([find(all(), None, 2), find(all(), Some(db.job(ids[1]).bookmark), 2)], [&ids[..2], &ids[2..]]);
}

fn an_action_fits_the_state_or_changes_nothing(db: &Db) {
    let mut jobs = db.client().jobs();
    let id = db.enqueue(blocking(0, &[Step::GiveUp]));
    db.enqueue_many((0..2000).map(|_| Blank));
    for action in [Action::Resume, Action::Revive, Action::Delete] {
        assert!(matches!(jobs.apply(id, action), Err(Error::WrongState { .. })), "{action:?}");
    }
    assert_eq!(jobs.apply_all(&JobFilter::default(), Action::Suspend).unwrap(), 2001);
    let _engine = db.engine(&[(WAIT, "50"), (TIMER_WAIT, "50")]);
    for action in [Action::SetPriority(7), Action::SetAttempts(2), Action::Reschedule(Utc::now() + HOUR)] {
        jobs.apply(id, action).unwrap();
    }
    assert_eq!(jobs.apply_all(&in_state(JobState::Suspended), Action::Resume).unwrap(), 2001);
    db.await_jobs_left(1);
    let job = db.job(id);
    assert_eq!((job.state, job.priority, job.attempts), (JobState::Scheduled, 7, 2));
    for action in [Action::RunNow, Action::Revive] {
        jobs.apply(id, action).unwrap();
        db.await_dead(id);
    }
    assert_eq!(Vec::from_iter(db.journal.starts_of(0).iter().map(|start| start.attempt)), [3, 1]);
    jobs.apply(id, Action::Delete).unwrap();
    assert!(matches!(jobs.apply(id, Action::Cancel), Err(Error::NotFound(_))));
}

fn a_cancelled_handler_is_told_on_another_instance(db: &Db) {
    let ids =
        db.enqueue_many([blocking(0, &[Step::Gate]).exclusive("order"), asynchronous(1, &[Step::Gate])]);
    db.enqueue(blocking(2, &[]).exclusive("order"));
    let _instance = Process::instance(db, "a", &[]);
    db.journal.await_starts(2);
    ids.iter().for_each(|&id| db.client().jobs().apply(id, Action::Cancel).unwrap());
    db.journal.await_marks(Mark::Ended, 3);
    db.await_jobs_left(0);
    let of_the_key = db.journal.events().into_iter().map(|event| event.n).filter(|&n| n != 1);
    assert_eq!(Vec::from_iter(of_the_key), [0, 0, 2, 2]);
    db.journal.assert_each_started_once(0..3);
}

fn a_deadline_or_its_cancellation_wins_and_the_caller_learns_which(db: &Db) {
    db.keep_to_one_node();
    let engine = db.engine(&[]);
    let mut connection = db.connect();
    let mut too_late = Vec::new();
    for n in 0..30 {
        let deadline = engine.client().enqueue(transactional(n, &[Step::Sleep(u64::from(n % 5))])).unwrap();
        if n % 2 == 0 {
            wait_until("the deadline", || !db.journal.starts_of(n).is_empty());
        }
        connection.begin();
        // On SQLite, a transaction must write before it reads.
        if db.flavor.sqlite() {
            connection.run(&db.expand("DELETE FROM {}effects WHERE n < 0"));
        }
        match connection.within(db.client()).jobs().apply(deadline, Action::Cancel) {
            Ok(()) => {}
            Err(Error::NotFound(_)) => too_late.push(i64::from(n)),
            Err(error) => panic!("{error}"),
        }
        connection.end(true);
    }
    db.await_jobs_left(0);
    engine.shutdown();
    assert_eq!(db.effects(), too_late);
}

fn history_is_searchable_and_pruned(db: &Db) {
    let engine = db.engine(&[("fusee.history.keep", "PT1H")]);
    let ids =
        engine.client().enqueue_many(one_of_each(&[]).into_iter().map(|job| job.business_key("7"))).unwrap();
    let cancelled = db.enqueue(blocking(3, &[]).after(HOUR));
    engine.client().jobs().apply(cancelled, Action::Cancel).unwrap();
    db.await_jobs_left(0);
    let filter = JobFilter { business_key: "7".parse().ok(), ..in_state(JobState::Finished) };
    assert_eq!(db.client().jobs().find(&filter, None, 9).unwrap().len(), ids.len());
    assert_eq!(db.job(cancelled).state, JobState::Cancelled);
    engine.shutdown();
    let _engine = db.engine(&[("fusee.history.keep", "PT1S")]);
    wait_until("the pruning", || db.client().jobs().find(&JobFilter::default(), None, 9).unwrap().is_empty());
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}keys"), [0]);
}

fn every_large_cause_of_dead_letters_shows_whatever_its_age(db: &Db) {
    db.client();
    db.sql("CREATE TABLE {}digits (d INTEGER PRIMARY KEY)");
    db.sql("INSERT INTO {}digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)");
    let id = match db.flavor {
        Flavor::Sqlite => "randomblob(16)",
        Flavor::Postgres => "gen_random_uuid()",
        _ => "UNHEX(REPLACE(UUID(), '-', ''))",
    };
    // Inserts the dead letters numbered `n` in a range, which died in that order.
    let insert = |from: u32, to: u32, cause: &str| {
        db.sql(&format!(
            "INSERT INTO {{}}jobs (id, state, queue, job_type, priority, due_at, payload, cause)
             SELECT {id}, 4, 'default', 'blank', 0, n, 'null', {cause} FROM (
                SELECT a.d + 10 * b.d + 100 * c.d + 1000 * e.d + 10000 * f.d + 100000 * g.d AS n
                FROM {{}}digits a, {{}}digits b, {{}}digits c, {{}}digits e, {{}}digits f, {{}}digits g) numbers
             WHERE n >= {from} AND n < {to}"
        ));
    };
    insert(0, 42_000, "CASE WHEN n < 20000 THEN 'old' WHEN n < 31000 THEN 'new' ELSE CONCAT('rare ', n) END");
    let largest = |limit| {
        let groups = db.client().jobs().largest_dead_letter_groups(limit).unwrap();
        Vec::from_iter(groups.into_iter().map(|group| (group.cause, group.count)))
    };
    let expected = [("old", 20_000), ("new", 11_000), ("rare 41999", 1)];
    assert_eq!(largest(3), expected.map(|(cause, jobs)| (cause.to_owned(), Count::Exactly(jobs))));
    assert_eq!(db.client().jobs().dead_letters().unwrap()[0].cause, "old");
    let (listed, hint) = exits_with(0, fusee(db, &[]).args(["jobs", "dead", "--limit", "2"]));
    assert!(listed.lines().count() == 3 && hint.contains("--limit"), "{listed}{hint}");
    assert_eq!(json_of(fusee(db, &[]).args(["jobs", "dead"])).as_array().unwrap().len(), 100);

    insert(42_000, 312_000, "CASE WHEN n % 3 = 0 THEN 'third' ELSE 'rest' END");
    let expected = [("rest", 180_000), ("third", 90_000), ("old", 20_000), ("new", 11_000)];
    let mut found = largest(5);
    assert_eq!(found.pop().unwrap().1, Count::AtLeast(1));
    assert_eq!(Vec::from_iter(found.iter().map(|(cause, _)| cause)), expected.map(|(cause, _)| cause));
    for ((_, count), (_, jobs)) in found.into_iter().zip(expected) {
        assert!(
            matches!(count, Count::About(about) if about.abs_diff(jobs) < jobs / 20),
            "{count} for {jobs}"
        );
    }
}

fn the_commands_read_a_time_in_its_zone(db: &Db) {
    let id = db.enqueue(blocking(0, &[]));
    let run = |code, line: &str| exits_with(code, fusee(db, &[]).args(line.split(' ')));
    run(0, &format!("jobs reschedule {id} --at 2040-01-01T10:00:00[America/New_York]"));
    assert_eq!(db.job(id).due_at.to_rfc3339(), "2040-01-01T15:00:00+00:00");
    assert_mentions(run(0, "jobs list --due-from 2040-01-01T23:59:00[Asia/Tokyo]").0, &[&id.to_string()]);
    assert_eq!(
        run(0, "schedule next PT1H --after 2040-01-01T10:00:00[Asia/Tokyo]").0,
        "2040-01-01T02:00:00+00:00\n"
    );
    for command in ["jobs list --due-before", "jobs reschedule --all --at", "schedule next PT1H --after"] {
        assert_mentions(run(2, &format!("{command} 2040-01-01T10:00:00[Not/AZone]")).1, &["IANA"]);
    }
}

fn the_command_finds_shows_and_changes_jobs(db: &Db) {
    db.client();
    let run = |line: &str| json_of(fusee(db, &[]).args(line.split(' ')));
    let id = run("enqueue job --in 1h --unique u --exclusive e --business-key 7")["id"].clone();
    assert_eq!(run("enqueue job [1] --in 2h --unique u --replace")["id"], id);
    assert_eq!(run("jobs list --business-key 7")[0]["id"], id);
    let id = id.as_str().unwrap();
    assert_mentions(exits_with(0, fusee(db, &[]).args(["jobs", "show", id])).0, &["[1]", "scheduled"]);
    exits_with(2, fusee(db, &[]).args(["jobs", "cancel"]));
    assert_mentions(exits_with(1, fusee(db, &[]).args(["jobs", "revive", id])).1, &["scheduled"]);
    assert_eq!(run("jobs set-priority --to -3 --type job"), json!({ "changed": 1 }));
    assert_eq!(run("jobs")[0]["priority"], -3);
    assert_mentions(
        exits_with(2, fusee(db, &[]).args(["jobs", "cancel", "--all"])).1,
        &["cancel 1 of", "--yes"],
    );
    assert_mentions(exits_with(0, fusee(db, &[]).args(["jobs", "cancel", "--all", "--yes"])).1, &["Cancel"]);
    assert_eq!(run("jobs"), json!([]));
}

fn at_a_terminal_the_command_asks_before_it_ends_many_jobs(db: &Db) {
    db.enqueue_many([Blank, Blank]);
    for (answer, status, left) in [("\n", 1, 2), ("y\n", 0, 0)] {
        let keyboard = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        pty::unlockpt(&keyboard).unwrap();
        let terminal =
            pty::ioctl_tiocgptpeer(&keyboard, pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        rustix::io::write(&keyboard, answer.as_bytes()).unwrap();
        let (_, asked) = exits_with(status, fusee(db, &[]).args(["jobs", "cancel", "--all"]).stdin(terminal));
        assert_mentions(asked, &["cancel 2 of", "[y/N]"]);
        assert_eq!(db.counts().total(), left);
    }
}
