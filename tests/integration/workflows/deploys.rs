//! Workflows whose code changes while they wait.

use fusee::{Action, Error};

use super::*;
use crate::support::assert_mentions;

crate::tests! {
    all: [
        steps_can_be_added_removed_and_reordered_while_old_and_new_code_run,
        a_workflow_that_cannot_replay_halts_and_goes_on_after_a_fix,
        a_named_change_applies_only_where_the_old_code_has_not_been,
        a_race_keeps_its_winner_when_the_winning_branch_gains_a_step,
        a_recorded_compensation_is_never_skipped_in_silence,
    ],
}

/// Runs the steps with these names. A name that starts with `?` is a signal to wait for.
fn release(db: &Db, log: &'static Log, names: &'static [&'static str]) -> Engine {
    db.running(move |Flow(_), flow| async move {
        for &name in names {
            match name.starts_with('?') {
                true => flow.signal(name).await?,
                false => assert_eq!(log.step(&flow, name).await?, name),
            }
        }
        Ok(())
    })
}

fn steps_can_be_added_removed_and_reordered_while_old_and_new_code_run(db: &Db) {
    const OLD: &[&str] = &["a", "removed", "b", "c", "?first", "d", "?second", "e"];
    const NEW: &[&str] = &["added", "c", "a", "b", "?first", "e", "?second", "d"];
    let (log, ids) = (Log::new(), Vec::from_iter((0..20).map(|n| db.start(n))));
    let old = release(db, log, OLD);
    ids.iter().for_each(|&id| db.await_parked(id, "?first"));
    let _new = release(db, log, NEW);
    ids.iter().for_each(|&id| db.signal(id, "?first", ()));
    ids.iter().for_each(|&id| db.await_parked(id, "?second"));
    drop(old);
    ids.iter().for_each(|&id| db.signal(id, "?second", ()));
    ids.iter().for_each(|&id| db.value::<()>(id));
    assert_eq!(["a", "b", "c", "d", "e", "added", "removed"].map(|name| log.count(name)), [20; 7]);
}

fn a_workflow_that_cannot_replay_halts_and_goes_on_after_a_fix(db: &Db) {
    let log = Log::new();
    let good = move |Flow(_), flow: Workflow| async move {
        flow.compensate(log.step(&flow, "undo"));
        log.step(&flow, "price").await?;
        flow.signal::<u32>("go").await
    };
    let (engine, ids) = (db.running(good), [0, 1, 2].map(|n| db.start(n)));
    ids.iter().for_each(|&id| db.await_parked(id, "go"));
    drop(engine);
    let engine = db.running(move |Flow(n), flow| async move {
        flow.compensate(log.step(&flow, "undo"));
        match n {
            0 => flow.step("price", |_| async { Ok(5) }).await,
            1 => flow.sleep("price", HOUR).await.map(|()| 0),
            _ => flow.signal("go").await,
        }
    });
    [(0, "1"), (1, "1"), (2, "\"one\"")]
        .into_iter()
        .for_each(|(n, json)| _ = db.client().signal(ids[n], Signal::from_json("go", json)));
    assert_mentions(db.await_halt(ids[0]), &["\"price\"", "cannot be decoded"]);
    assert_mentions(db.await_halt(ids[1]), &["\"price\" is a step in its history", "now makes it a sleep"]);
    assert_mentions(db.await_halt(ids[2]), &["\"go\"", "cannot be decoded"]);
    drop(engine);

    // The last one needs no new code, but a better signal.
    db.client().jobs().restart_from(ids[2], "go", None).unwrap();
    db.signal(ids[2], "go", 1);
    let _engine = db.running(good);
    ids.iter().for_each(|&id| assert_eq!(db.value::<u32>(id), 1));
    assert_eq!([log.count("price"), log.count("undo")], [3, 0]);
}

fn a_named_change_applies_only_where_the_old_code_has_not_been(db: &Db) {
    let log = Log::new();
    let (old, [beyond, before]) =
        (release(db, log, &["?first", "old way", "?second"]), [0, 1].map(|n| db.start(n)));
    db.signal(beyond, "?first", ());
    db.await_parked(beyond, "?second");
    db.await_parked(before, "?first");
    drop(old);
    let _new = db.running(move |Flow(_), flow| async move {
        flow.signal::<()>("?first").await?;
        let way = log.step(&flow, if flow.changed("way") { "new way" } else { "old way" }).await?;
        flow.signal::<()>("?second").await.map(|()| way)
    });
    db.signal(before, "?first", ());
    db.await_parked(before, "?second");
    [beyond, before].into_iter().for_each(|id| db.signal(id, "?second", ()));
    assert_eq!([db.value::<String>(beyond), db.value(before)], ["old way", "new way"]);
    assert_eq!(log.lines(), ["old way", "new way"]);
}

fn a_race_keeps_its_winner_when_the_winning_branch_gains_a_step(db: &Db) {
    let log = Log::new();
    let code = move |is_new| {
        move |Flow(n), flow: Workflow| async move {
            let work = async {
                if is_new {
                    flow.sleep("added", Duration::from_millis(100)).await?;
                }
                log.step(&flow, "work").await
            };
            // The second workflow's new code no longer races, and so needs the signal after all.
            let winner = match is_new && n == 1 {
                true => work.await.and(flow.signal("rival").await),
                false => flow.race(work, flow.signal("rival")).await,
            };
            flow.signal::<()>("go").await.and(winner)
        }
    };
    let (old, ids) = (db.running(code(false)), [0, 1].map(|n| db.start(n)));
    ids.iter().for_each(|&id| db.await_parked(id, "go"));
    drop(old);
    ids.iter().for_each(|&id| (db.signal(id, "rival", "rival"), db.signal(id, "go", ())).1);
    let _new = db.running(code(true));
    assert_eq!(ids.map(|id| db.value::<String>(id)), ["work", "rival"]);
}

fn a_recorded_compensation_is_never_skipped_in_silence(db: &Db) {
    let log = Log::new();
    let code = move |is_guarded: Option<bool>| {
        move |Flow(_), flow: Workflow| async move {
            if is_guarded.is_some_and(|is_guarded| !is_guarded || flow.changed("check")) {
                log.step(&flow, "check").await?;
            }
            flow.compensate(log.step(&flow, "undo"));
            flow.signal::<()>("never").await
        }
    };
    let (old, id) = (db.running(code(None)), db.start(0));
    db.await_parked(id, "never");
    drop(old);
    assert!(db.client().jobs().cancel(id).unwrap());
    let careless = db.running(code(Some(false)));
    assert_mentions(db.await_halt(id), &["no longer reaches the compensation \"undo\""]);
    drop(careless);
    let _ = db.client().jobs().apply(id, Action::RunNow);
    let _careful = db.running(code(Some(true)));
    assert!(matches!(db.error(id), Error::JobCancelled(_)));
    assert_eq!(log.lines(), ["undo"]);
}
