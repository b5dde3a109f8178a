//! Signals, their timeouts, and starting afresh.

use fusee::{Action, Error, JobFilter, Recipient};

use super::*;
use crate::support::{NO_POLLING, assert_mentions};

crate::tests! {
    all: [
        signals_are_received_once_in_order_and_repeats_are_dropped,
        a_signal_commits_with_its_senders_transaction_and_holds_nothing_up,
        a_sender_is_told_that_the_workflow_has_ended,
        the_time_of_sending_decides_between_signal_and_timeout,
        a_replay_sees_the_same_timeout_and_a_late_signal_goes_to_the_next_wait,
        the_loser_of_a_race_consumes_nothing_and_keeps_nothing_open,
        a_signal_reaches_a_workflow_whose_step_is_running,
        many_names_can_be_awaited_at_once,
        a_signal_is_not_lost_on_a_suspended_workflow,
        unread_signals_carry_over_in_order_while_a_workflow_starts_afresh,
        a_loop_is_not_replayed_for_each_signal_on_any_instance,
    ],
    sqlite: [the_unread_signals_have_a_limit],
}

async fn collect(Flow(count): Flow, flow: Workflow) -> JobResult<Vec<u32>> {
    let mut received = Vec::new();
    for _ in 0..count {
        received.push(flow.signal("number").await?);
    }
    Ok(received)
}

fn signals_are_received_once_in_order_and_repeats_are_dropped(db: &Db) {
    let id = db.enqueue(NewJob::new(Flow(4)).unique("order 7").keep_result());
    let send = |n: u32, key| {
        db.client().signal(Recipient::unique("order 7"), Signal::new("number", n).once(key)).unwrap()
    };
    db.signal(id, "other", 0);
    assert_eq!([send(1, "a"), send(9, "a"), send(2, "b")], [true, false, true]);
    let _engine = db.running(collect);
    db.await_parked(id, "number");
    assert_eq!([send(9, "b"), send(3, "c")], [false, true]);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(runtime.block_on(db.client().signal_async(id, Signal::from_json("number", "4"))).unwrap());
    assert_eq!(db.value::<Vec<u32>>(id), [1, 2, 3, 4]);
    db.await_empty(&["messages", "signal_keys"]);
}

fn a_signal_commits_with_its_senders_transaction_and_holds_nothing_up(db: &Db) {
    let (_engine, mut connection) = (db.running(collect), db.connect());
    connection.begin();
    let id = connection.enqueue(db.client(), vec![NewJob::new(Flow(2)).keep_result()]).unwrap()[0];
    assert!(connection.within(db.client()).signal(id, Signal::new("number", 1)).unwrap());
    connection.end(true);
    connection.begin();
    assert!(connection.within(db.client()).signal(id, Signal::new("number", 9).once("key")).unwrap());
    connection.end(false);

    connection.begin();
    assert!(connection.within(db.client()).signal(id, Signal::new("number", 2).once("key")).unwrap());
    // On a server, the workflow goes on to its end beside the open transaction.
    if db.flavor.servers() {
        db.signal(id, "number", 2);
        db.value::<Vec<u32>>(id);
    }
    connection.end(true);
    assert_eq!(db.value::<Vec<u32>>(id), [1, 2]);
    db.await_empty(&["messages", "signal_keys"]);
}

fn a_sender_is_told_that_the_workflow_has_ended(db: &Db) {
    let send = |to: Recipient| db.client().signal(to, Signal::new("number", 1)).unwrap_err();
    let engine = db.running(async |Flow(n), flow| match n {
        0 => Ok(()),
        1 => Err("no".into()),
        _ => flow.signal("go").await,
    });
    let [finished, dead, cancelled] = [0, 1, 2].map(|n| db.start(n));
    db.value::<()>(finished);
    db.error(dead);
    db.await_parked(cancelled, "go");
    drop(engine);
    assert!(db.client().jobs().cancel(cancelled).unwrap());
    assert_mentions(send(finished.into()), &["may have ended"]);
    assert_mentions(send(Recipient::unique("nobody")), &["nobody", "may have ended"]);
    assert!(matches!(send(dead.into()), Error::WrongState { state: JobState::Dead, .. }));
    assert!(matches!(send(cancelled.into()), Error::WrongState { state: JobState::Cancelled, .. }));
    for bad in [Signal::new(" a", 1), Signal::from_json("a", "{"), Signal::new("a", 1).once("")] {
        assert!(matches!(db.client().signal(dead, bad), Err(Error::Invalid(_))));
    }
}

fn the_time_of_sending_decides_between_signal_and_timeout(db: &Db) {
    let function = async |Flow(_), flow: Workflow| flow.signal_within::<u32>("answer", HOUR).await;
    let (engine, [in_time, late]) = (db.running(function), [0, 1].map(|n| db.start(n)));
    [in_time, late].into_iter().for_each(|id| db.await_parked(id, "answer"));
    assert_eq!(db.state(late), Some(JobState::Scheduled));
    drop(engine);
    // The engine stays down until after both limits. Moving the limits stands in for the wait.
    db.signal(in_time, "answer", 1);
    let limit = db.client().now().unwrap().timestamp_micros();
    db.sql(&format!("UPDATE {{}}steps SET detail = '{{\"due_at\":{limit}}}'"));
    wait_until("the limit", || db.client().now().unwrap().timestamp_micros() > limit);
    db.signal(late, "answer", 2);
    let _engine = db.running(function);
    assert_eq!([db.value::<Option<u32>>(in_time), db.value(late)], [Some(1), None]);
}

fn a_replay_sees_the_same_timeout_and_a_late_signal_goes_to_the_next_wait(db: &Db) {
    let function = async |Flow(_), flow: Workflow| {
        let mut answers = Vec::new();
        for limit in [MOMENT, MOMENT, HOUR] {
            answers.push(flow.signal_within::<u32>("answer", limit).await?);
        }
        Ok(answers)
    };
    let (engine, id) = (db.running(function), db.start(0));
    wait_until("the third wait", || db.steps(id).len() == 3);
    drop(engine);
    db.signal(id, "answer", 7);
    let _engine = db.running(function);
    assert_eq!(db.value::<Vec<Option<u32>>>(id), [None, None, Some(7)]);
}

fn the_loser_of_a_race_consumes_nothing_and_keeps_nothing_open(db: &Db) {
    let id = db.start(0);
    [("b", 1), ("a", 2), ("b", 3), ("a", 4)].into_iter().for_each(|(name, n)| db.signal(id, name, n));
    let _engine = db.running(async |Flow(_), flow| {
        let mut received = Vec::new();
        for _ in 0..4 {
            received.push(tokio::select! {
                number = flow.signal::<u32>("a") => number?,
                number = flow.signal("b") => number?,
                _ = flow.sleep("limit", HOUR) => 0,
                _ = flow.run::<()>("job", NewJob::from_json("unhandled", "0")) => 0,
            });
        }
        flow.signal::<()>("go").await.map(|()| received)
    });
    db.await_parked(id, "go");
    db.await_jobs_left(1);
    let waiting = JobFilter { state: Some(JobState::Waiting), ..JobFilter::default() };
    // The end of a cancelled child can wake it once more, for a moment.
    wait_until("the workflow to wait", || db.client().jobs().find(&waiting, None, 9).unwrap().len() == 1);
    assert_eq!(db.steps(id).iter().filter(|(_, state)| *state == StepState::Withdrawn).count(), 12);
    db.signal(id, "go", ());
    assert_eq!(db.value::<Vec<u32>>(id), [1, 2, 3, 4]);
}

fn a_signal_reaches_a_workflow_whose_step_is_running(db: &Db) {
    let log = Log::new();
    let handler = Handler::workflow(move |Flow(n), flow| async move {
        let endless = flow.blocking_step("endless", move |context| {
            log.add(n);
            Ok(context.sleep(HOUR).map(|()| 0)?)
        });
        let limit =
            async { flow.sleep("limit", [HOUR, Duration::from_millis(200)][n as usize]).await.map(|()| 2) };
        flow.race(endless, flow.race(flow.signal("stop"), limit)).await
    });
    let engine = db.builder("a", &NO_POLLING).handler(handler).open().unwrap();
    let [signalled, timed_out] =
        [0, 1].map(|n| engine.client().enqueue(NewJob::new(Flow(n)).keep_result()).unwrap());
    log.await_line("0");
    engine.client().signal(signalled, Signal::new("stop", 1)).unwrap();
    assert_eq!([db.value::<u32>(signalled), db.value(timed_out)], [1, 2]);
}

fn many_names_can_be_awaited_at_once(db: &Db) {
    let _engine = db.running(async |Flow(count), flow| {
        flow.all((0..count).map(|n| flow.signal::<u32>(&format!("ok {n}")))).await
    });
    let id = db.start(100);
    (0..100).rev().for_each(|n| db.signal(id, &format!("ok {n}"), n));
    assert_eq!(db.value::<Vec<u32>>(id), Vec::from_iter(0..100));
}

fn a_signal_is_not_lost_on_a_suspended_workflow(db: &Db) {
    let (engine, id) = (db.running(collect), db.start(1));
    db.await_parked(id, "number");
    db.client().jobs().apply(id, Action::Suspend).unwrap();
    db.signal(id, "number", 1);
    db.await_empty(&["nudges"]);
    assert_eq!(db.state(id), Some(JobState::Suspended));
    db.client().jobs().apply(id, Action::Resume).unwrap();
    engine.wait_until_idle().unwrap();
    assert_eq!(db.client().wait_for::<Vec<u32>>(id, Duration::ZERO).unwrap(), [1]);
}

fn unread_signals_carry_over_in_order_while_a_workflow_starts_afresh(db: &Db) {
    let _engine = db.running(async |Flow(first), flow| {
        for expected in first..first + 25 {
            assert_eq!(flow.signal::<u32>("number").await?, expected);
        }
        if first < 275 { flow.start_afresh(Flow(first + 25)).await } else { Ok(first) }
    });
    let id = db.enqueue(NewJob::new(Flow(0)).unique("stream").keep_result());
    (0..300).for_each(|n| {
        assert!(db.client().signal(Recipient::unique("stream"), Signal::new("number", n)).unwrap())
    });
    assert_eq!((db.value::<u32>(id), db.steps(id).len()), (275, 26));
}

fn a_loop_is_not_replayed_for_each_signal_on_any_instance(db: &Db) {
    let log = Log::new();
    let handler = || {
        Handler::workflow(move |Flow(count), flow| {
            log.add("from the top");
            collect(Flow(count), flow)
        })
    };
    let engines =
        ["a", "b"].map(|queue| db.builder_with(&[("fusee.queues", queue)], handler()).open().unwrap());
    let id = db.enqueue(NewJob::new(Flow(90)).queue("a").keep_result());
    (0..30).for_each(|n| db.signal(id, "number", n));
    let mut early_runs = None;
    for n in 30..90 {
        wait_until("the next wait", || db.steps(id).len() > n && db.state(id) == Some(JobState::Waiting));
        early_runs.get_or_insert(log.lines().len());
        // Each instance's copy falls behind while the other has the workflow.
        db.sql(&format!("UPDATE {{}}jobs SET queue = '{}'", ["a", "b"][n / 3 % 2]));
        engines[n / 3 % 2].client().signal(id, Signal::new("number", n)).unwrap();
    }
    assert_eq!(db.value::<Vec<u32>>(id), Vec::from_iter(0..90));
    assert_eq!(log.lines().len() - early_runs.unwrap(), 1);
}

fn the_unread_signals_have_a_limit(db: &Db) {
    let id = db.start(0);
    db.signal(id, "number", 0);
    db.sql(
        "WITH RECURSIVE n (i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < 9999)
         INSERT INTO {}messages (job_id, child, sent_at, state, name, body)
         SELECT job_id, child, sent_at, state, name, body FROM {}messages, n",
    );
    db.signal(id, "other", 0);
    assert_mentions(db.client().signal(id, Signal::new("number", 0)).unwrap_err(), &["10000 unread signals"]);
}
