//! Cancellations that race each other, a crash or a commit.

use fusee::{Action, JobFilter, JobId, JobState};

use crate::support::connection::AnyConnection;
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

crate::tests! {
    all: [
        only_the_first_cancellation_of_a_running_job_wins,
        a_cancelled_job_does_not_come_back_through_its_key,
        an_approval_and_its_deadline_that_update_one_row_have_one_winner,
    ],
    postgres: [a_cancelled_job_whose_key_was_locked_does_not_stand_for_a_new_one],
}

/// Sets how often an approval races its deadline.
const RACES: &str = "FUSEE_TEST_RACES";
/// What the approval and the deadline each add to a loan's `outcome`, so that a loan with both shows.
const APPROVED: i64 = 1;
const EXPIRED: i64 = 10;

fn only_the_first_cancellation_of_a_running_job_wins(db: &Db) {
    let ids = db.enqueue_many(many(blocking, 0..2, &[Step::StubbornGate]));
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(2);
    let mut jobs = db.client().jobs();
    let one_by_one = [0; 2].map(|_| jobs.cancel(ids[0]).unwrap());
    let in_bulk = [0; 2].map(|_| jobs.apply_all(&JobFilter::default(), Action::Cancel).unwrap());
    db.journal.open_gate();
    assert_eq!((one_by_one, in_bulk), ([true, false], [1, 0]));
    db.await_jobs_left(0);
}

/// The cancellation skips the locked key, so it is the next enqueue that has to free it.
fn a_cancelled_job_whose_key_was_locked_does_not_stand_for_a_new_one(db: &Db) {
    let doomed = db.enqueue(blocking(0, &[Step::StubbornGate]).unique("invoice"));
    let _engine = db.engine(&QUICK_POLLS);
    db.journal.await_starts(1);
    let mut other = db.connect();
    other.begin();
    other.run(&db.expand("SELECT 1 FROM {}keys FOR UPDATE"));
    assert!(db.client().jobs().cancel(doomed).unwrap());
    other.end(true);

    let next = db.enqueue(blocking(1, &[]).unique("invoice"));
    db.journal.open_gate();
    assert_ne!(next, doomed);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 1]);
}

fn a_cancelled_job_does_not_come_back_through_its_key(db: &Db) {
    let doomed = db.enqueue(blocking(0, &[Step::Gate]).exclusive("order"));
    let holder = Process::instance(db, "a", &SHORT_LOCKS);
    db.journal.await_starts(1);
    drop(holder);
    let mut jobs = db.client().jobs();
    assert!(jobs.cancel(doomed).unwrap());
    wait_until("the lock to expire", || db.state(doomed) != Some(JobState::Running));
    // These actions put the job back in line for its key. Refusing them for a cancelled job is right too.
    for action in [Action::Suspend, Action::Resume] {
        let _ = jobs.apply(doomed, action);
    }
    db.enqueue(blocking(1, &[]).exclusive("order").priority(1));
    db.journal.open_gate();
    let _engine = db.engine(&QUICK_POLLS);
    db.await_jobs_left(0);
    assert_eq!(db.journal.order(), [0, 1]);
}

/// This is the recipe of `docs/control.md`, where both sides also write to the loan's row.
fn an_approval_and_its_deadline_that_update_one_row_have_one_winner(db: &Db) {
    db.keep_to_one_node();
    let races: u32 = std::env::var(RACES).map_or(40, |races| races.parse().expect("a number of races"));
    let engine = db.engine(&QUICK_POLLS);
    db.sql("CREATE TABLE {}loans (id BIGINT PRIMARY KEY, outcome BIGINT NOT NULL)");
    let mut connection = db.connect();
    let mut told = Vec::new();
    for n in 0..races {
        connection.run(&db.expand(&format!("INSERT INTO {{}}loans VALUES ({n}, 0)")));
        let add =
            |amount| db.expand(&format!("UPDATE {{}}loans SET outcome = outcome + {amount} WHERE id = {n}"));
        // The races go through every combination of the approval's order, the deadline's order and its timing.
        let (cancels_first, deadline_writes_first, pause) = (n % 2 == 0, n / 2 % 2 == 0, n / 4 % 5);
        let mut steps = [Step::Careless(add(EXPIRED)), Step::Sleep(u64::from(pause) * 15)];
        if !deadline_writes_first {
            steps.reverse();
        }
        let deadline = engine.client().enqueue(transactional(n, &steps)).unwrap();
        if pause > 0 {
            wait_until("the deadline", || !db.journal.starts_of(n).is_empty());
        }
        let is_in_time = approve(db, &mut *connection, deadline, &add(APPROVED), cancels_first)
            .unwrap_or_else(|error| panic!("the approval of race {n} failed in {error}"));
        told.push(if is_in_time { APPROVED } else { EXPIRED });
    }
    db.await_jobs_left(0);
    engine.shutdown();
    assert_eq!(db.numbers("SELECT outcome AS n FROM {}loans ORDER BY id"), told);
    assert!(db.journal.events().iter().all(|event| event.attempt == 1), "a deadline spent an attempt");
}

/// Commits the update if the deadline can still be cancelled, and says whether it could.
fn approve(
    db: &Db,
    connection: &mut dyn AnyConnection,
    deadline: JobId,
    update: &str,
    cancels_first: bool,
) -> Result<bool, String> {
    connection.begin();
    if !cancels_first {
        connection.batch_execute(update).map_err(|error| format!("its update: {error}"))?;
    } else if db.flavor.sqlite() {
        // On SQLite, a transaction must write before it reads.
        connection.run(&db.expand("DELETE FROM {}loans WHERE id < 0"));
    }
    let is_in_time = connection
        .within(db.client())
        .jobs()
        .cancel(deadline)
        .map_err(|error| format!("its cancellation: {error}"))?;
    if is_in_time && cancels_first {
        connection.batch_execute(update).map_err(|error| format!("its update: {error}"))?;
    }
    connection.end(is_in_time);
    Ok(is_in_time)
}
