//! The jobs and workflows that a workflow runs.

use fusee::{Action, Error};

use super::*;
use crate::support::saga::Double;
use crate::support::script::{Step as Script, blocking};
use crate::support::{BATCH, QUEUE, assert_mentions, wait_for};

crate::tests! {
    all: [
        thousands_of_children_each_give_their_own_value,
        every_way_in_which_a_child_ends_wakes_its_parent,
        a_cancellation_reaches_the_children_unless_they_are_detached,
        a_revival_revives_the_child_that_the_workflow_died_of,
        a_child_whose_unique_key_is_taken_is_not_enqueued,
        a_withdrawn_child_leaves_its_unique_key_to_the_next,
    ],
}

fn child_of(db: &Db, id: JobId, step: &str) -> JobId {
    let steps = || db.client().jobs().steps(id, None, 100).unwrap();
    wait_for("the child", || steps().into_iter().find(|it| it.name == step)?.child)
}

fn thousands_of_children_each_give_their_own_value(db: &Db) {
    let handler = Handler::workflow(async |Flow(count), flow| {
        flow.all((0..count).map(|n| flow.run::<u32>("child", Double(n)))).await
    });
    let engine = db.builder_with(&[(BATCH, "500"), (QUEUE, "1000")], handler).open().unwrap();
    assert!(db.value::<Vec<u32>>(db.start(6000)).into_iter().eq((0..12_000).step_by(2)));
    wait_until("the count", || engine.stats().finished == 6001);
    db.await_empty(&["messages", "jobs"]);
}

fn every_way_in_which_a_child_ends_wakes_its_parent(db: &Db) {
    let _engine = db.running(async |Flow(n), flow| {
        let child = match n {
            0..4 => blocking(n, &[]).after(HOUR),
            4 => blocking(n, &[Script::Gate]),
            5 => blocking(n, &[]).after_all([flow.detach("member", blocking(9, &[Script::GiveUp])).await?]),
            6 => Flow(9).into(),
            7 => NewJob::from_json("blocking", "{"),
            _ => {
                flow.deadline(MOMENT);
                return flow.signal("never").await;
            }
        };
        flow.run::<()>("child", child).await
    });
    let parents = [0, 1, 2, 3, 4, 5, 6, 7].map(|n| db.start(n));
    let (children, mut jobs) =
        ([0, 1, 2, 3, 4].map(|n| child_of(db, parents[n], "child")), db.client().jobs());
    jobs.apply(children[0], Action::Cancel).unwrap();
    jobs.apply(children[1], Action::Terminate).unwrap();
    // By its key, because a scan could deadlock with the engine.
    for seq in db.numbers("SELECT seq AS n FROM {}jobs WHERE job_type = 'blocking' AND state = 1") {
        db.sql(&format!("UPDATE {{}}jobs SET crashes = 5 WHERE seq = {seq}"));
    }
    children[2..4].iter().for_each(|&child| jobs.apply(child, Action::RunNow).unwrap());
    // Its parent hears of its death even if the dead letter is deleted at once.
    db.await_dead(children[3]);
    jobs.apply(children[3], Action::Delete).unwrap();
    wait_until("its start", || !db.journal.starts_of(4).is_empty());
    jobs.apply(children[4], Action::Cancel).unwrap();
    let causes = [
        "was cancelled",
        "was cancelled",
        "crashed",
        "crashed",
        "was cancelled",
        "dead letter",
        "deadline",
        "not JSON",
    ];
    parents
        .into_iter()
        .zip(causes)
        .for_each(|(id, cause)| assert_mentions(db.error(id), &["\"child\" has failed", cause]));
}

fn a_cancellation_reaches_the_children_unless_they_are_detached(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(depth), flow| async move {
        flow.compensate(log.step(&flow, ["undo the parent", "undo the child"][depth as usize % 2]));
        if depth % 2 == 1 {
            return flow.run::<()>("grandchild", blocking(depth, &[Script::Gate])).await;
        }
        flow.detach("detached", blocking(depth, &[]).after(HOUR)).await?;
        flow.run("child", Flow(depth + 1)).await
    });
    for (round, action) in [(0, Action::Cancel), (1, Action::Terminate)] {
        let id = db.start(2 * round);
        db.journal.await_starts(round as usize + 1);
        db.await_parked(id, "child");
        db.client().jobs().apply(id, action).unwrap();
        assert!(matches!(db.error(id), Error::JobCancelled(_)));
        db.await_jobs_left(u64::from(round) + 1);
    }
    assert_eq!(log.lines(), ["undo the child", "undo the parent", "undo the child"]);
    db.await_empty(&["messages"]);
}

fn a_revival_revives_the_child_that_the_workflow_died_of(db: &Db) {
    let log = Log::new();
    let _engine = db.running(move |Flow(n), flow| async move {
        if n == 0 {
            return flow.run("child", Flow(1)).await;
        }
        log.step(&flow, "first").await?;
        log.broken_step(&flow, "second").await
    });
    let ids = [db.start(0), db.start(0), db.start(0)];
    ids.iter().for_each(|&id| assert_mentions(db.error(id), &["out of order"]));
    let mut jobs = db.client().jobs();
    // The first child dies once more, which its parent must not take for the end of the next try.
    jobs.apply(child_of(db, ids[0], "child"), Action::Revive).unwrap();
    db.await_dead(child_of(db, ids[0], "child"));
    log.add("mended");
    jobs.apply(child_of(db, ids[1], "child"), Action::Revive).unwrap();
    jobs.apply(child_of(db, ids[2], "child"), Action::Delete).unwrap();
    db.await_jobs_left(4);
    ids.iter().for_each(|&id| jobs.apply(id, Action::Revive).unwrap());
    ids[..2].iter().for_each(|&id| db.value::<()>(id));
    assert_mentions(db.error(ids[2]), &["out of order"]);
    assert_eq!([log.count("first"), log.count("second")], [3, 6]);
}

fn a_child_whose_unique_key_is_taken_is_not_enqueued(db: &Db) {
    let holder = db.enqueue(blocking(0, &[]).unique("taken").after(HOUR));
    let _engine = db.running(async |Flow(_), flow| {
        let job = |key| NewJob::new(Double(1)).unique(key);
        let refusal = flow.run::<u32>("child", job("taken")).await.unwrap_err().to_string();
        Ok((
            refusal,
            flow.detach("detached", job("taken")).await?,
            flow.run::<u32>("child", job("free")).await?,
        ))
    });
    let (refusal, stand_in, value): (String, JobId, u32) = db.value(db.start(0));
    assert_mentions(refusal, &[&format!("the job {holder} has its unique key")]);
    assert_eq!((stand_in, value), (holder, 2));
}

fn a_withdrawn_child_leaves_its_unique_key_to_the_next(db: &Db) {
    let _engine = db.running(async |Flow(round), flow| {
        let child = || flow.run::<()>("child", NewJob::from_json("unhandled", "0").unique("key"));
        for _ in 0..10 {
            flow.race(child(), flow.sleep("limit", Duration::ZERO)).await?;
        }
        let again = async { flow.sleep("limit", MOMENT).await.and(flow.start_afresh(Flow(round + 1)).await) };
        if round < 3 { flow.race(child(), again).await } else { Ok(()) }
    });
    db.value::<()>(db.start(0));
    db.await_jobs_left(0);
}
