//! Persistent timers, schedulers and timers in memory.

use std::time::Duration;

use chrono::{DateTime, Utc};
use fusee::{Error, Missed, NewTimer, RetryPolicy, Schedule};

use crate::support::journal::Mark;
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::*;

const THREADS: &str = "fusee.timerService.threads";

crate::tests! {
    all: [
        a_dead_firing_in_a_schedulers_own_tables_can_be_revived,
        a_timer_fires_once_in_the_cluster_on_its_grid,
        a_timer_is_created_and_cancelled_with_the_callers_transaction,
        a_timer_that_is_rescheduled_while_it_fires_does_not_overlap_itself,
        a_firing_can_cancel_its_own_timer,
        a_dead_firing_does_not_end_the_series,
        fourteen_days_of_missed_firings_follow_the_policy,
        a_process_that_dies_in_a_firing_costs_the_series_nothing,
        timers_and_jobs_cannot_take_each_others_threads,
        a_scheduler_has_tables_and_threads_of_its_own,
        timers_in_memory_fire_without_writing,
        a_timer_outlives_a_change_of_scheduler_or_waits_visibly,
        a_cancelled_timer_is_history_until_its_schedulers_tables_are_pruned,
    ],
    sqlite: [
        the_poll_interval_bounds_the_wait_for_unannounced_timers,
        timers_in_memory_retry_at_once_and_then_at_their_interval,
        timers_in_memory_share_the_schedulers_pool_or_have_their_own,
        a_timer_that_could_never_fire_is_refused,
    ],
    postgres: [an_idle_instance_makes_few_queries],
}

fn schedule(text: &str) -> Schedule {
    text.parse().unwrap()
}

fn scheduled_times(db: &Db, n: u32) -> Vec<DateTime<Utc>> {
    db.journal.starts_of(n).iter().map(|start| start.scheduled_at).collect()
}

fn a_timer_fires_once_in_the_cluster_on_its_grid(db: &Db) {
    let engines = ["a", "b"].map(|name| db.builder(name, &NO_POLLING).open().unwrap());
    for (n, kind) in (0..).zip(["blocking", "async", "transactional"]) {
        let timer = timer(kind, n, &[], schedule("R5/PT0.1S")).missed(Missed::All);
        engines[n as usize % 2].client().timers().create(timer).unwrap();
    }
    db.await_jobs_left(0);
    for starts in (0..3).map(|n| db.journal.starts_of(n)) {
        assert_eq!(starts.iter().map(|start| start.remaining.unwrap()).collect::<Vec<_>>(), [4, 3, 2, 1, 0]);
        assert!(
            starts
                .windows(2)
                .all(|pair| pair[1].scheduled_at == pair[0].scheduled_at + Duration::from_millis(100))
        );
        assert!(starts.iter().all(|start| start.at >= start.scheduled_at));
    }
    assert_eq!(db.effects(), [2; 5]);
}

fn a_timer_is_created_and_cancelled_with_the_callers_transaction(db: &Db) {
    let (client, mut connection) = (db.client(), db.connect());
    let mut in_transaction = |commit, work: &dyn Fn(&mut fusee::Timers<'_>) -> fusee::JobId| {
        connection.begin();
        let id = work(&mut connection.within(client).timers());
        connection.end(commit);
        client.timers().get(id).unwrap()
    };
    let create = |timers: &mut fusee::Timers<'_>| {
        timers.create(timer("blocking", 0, &[], schedule("2040-01-01T00:00:00Z"))).unwrap()
    };
    assert!(in_transaction(false, &create).is_none());
    let created = in_transaction(true, &create).unwrap();
    assert_eq!(
        (created.next_at, &*created.scheduler),
        (Some("2040-01-01T00:00:00Z".parse().unwrap()), "internal")
    );
    assert_eq!(client.timers().find(Some(&created.job_type), None, 9).unwrap().len(), 1);
    assert_eq!(client.timers().find(None, Some(created.bookmark), 9).unwrap().len(), 0);
    let cancel =
        |timers: &mut fusee::Timers<'_>| timers.cancel(created.id).unwrap().then_some(created.id).unwrap();
    assert!(in_transaction(false, &cancel).is_some());
    assert!(in_transaction(true, &cancel).is_none());

    // Looking for it again must lock nothing that an enqueue needs.
    connection.begin();
    assert!(!connection.within(client).timers().cancel(created.id).unwrap());
    if db.flavor.servers() {
        db.enqueue(Blank);
    }
    connection.end(true);
}

fn a_timer_that_is_rescheduled_while_it_fires_does_not_overlap_itself(db: &Db) {
    let engines =
        ["a", "b"].map(|name| db.builder(name, &[(THREADS, "4"), (TIMER_WAIT, "20")]).open().unwrap());
    let mut timers = engines[0].client().timers();
    let id = timers.create(timer("blocking", 0, &[Step::Gate], Schedule::after(Duration::ZERO))).unwrap();
    db.journal.await_starts(1);
    assert!(timers.reschedule(id, schedule("R2/PT0.01S")).unwrap());
    // By when this has fired, the other's new times have passed.
    timers.create(timer("blocking", 1, &[], schedule("PT0.2S"))).unwrap();
    db.await_jobs_left(1);
    assert_eq!(db.journal.starts_of(0).len(), 1);
    db.journal.open_gate();
    db.await_jobs_left(0);
    assert_eq!(db.journal.starts_of(0).iter().map(|start| start.missed).collect::<Vec<_>>(), [0, 1]);
}

fn a_firing_can_cancel_its_own_timer(db: &Db) {
    let engine = db.engine(&[]);
    engine
        .client()
        .timers()
        .create(timer("transactional", 4, &[Step::CancelItself], schedule("R/PT0.05S")))
        .unwrap();
    db.await_jobs_left(0);
    assert_eq!(db.effects(), [4]);
}

fn a_dead_firing_does_not_end_the_series(db: &Db) {
    let engine = db.engine(&[]);
    let failing = timer("transactional", 0, &[fail(9)], schedule("R3/PT0.05S")).missed(Missed::All);
    let id = engine
        .client()
        .timers()
        .create(failing.retry(RetryPolicy::fixed(2, Duration::from_millis(70))))
        .unwrap();
    db.await_dead(id);
    let dead: Vec<_> = db.dead_letters().into_iter().map(|id| db.job(id)).collect();
    assert_eq!(dead.iter().map(|job| (job.attempts, job.failures.len())).collect::<Vec<_>>(), [(2, 2); 3]);
    let times = scheduled_times(db, 0);
    assert!(times.len() == 6 && times.chunks(2).all(|attempts| attempts[0] == attempts[1]), "{times:?}");
}

/// Makes it as if the stored timers had been created this much earlier.
pub fn age_timers(db: &Db, by: Duration) {
    let by = by.as_micros() as i64;
    db.sql(&format!("UPDATE {{}}jobs SET due_at = due_at - {by}"));
    edit_series(db, |series| {
        for field in ["origin", "next"] {
            series[field] = (series[field].as_i64().unwrap() - by).into();
        }
    });
}

/// Rewrites the stored JSON of every timer and task.
pub fn edit_series(db: &Db, edit: impl Fn(&mut serde_json::Value)) {
    let mut connection = db.connect();
    for seq in connection.numbers(&db.expand("SELECT seq AS n FROM {}jobs")) {
        let text = if db.flavor.sqlite() || db.flavor.postgres() { "series" } else { "CAST(series AS CHAR)" };
        let mut series: serde_json::Value = serde_json::from_str(
            &connection.text(&db.expand(&format!("SELECT {text} AS text FROM {{}}jobs WHERE seq = {seq}"))),
        )
        .unwrap();
        edit(&mut series);
        connection.run(&format!("UPDATE {}jobs SET series = '{series}' WHERE seq = {seq}", db.prefix));
    }
}

fn fourteen_days_of_missed_firings_follow_the_policy(db: &Db) {
    let (fortnight, interval) = (Duration::from_secs(14 * 86_400), Duration::from_secs(5));
    for (n, missed) in (0..).zip([Missed::Last, Missed::None, Missed::All]) {
        db.client()
            .timers()
            .create(timer("blocking", n, &[], Schedule::every(interval)).missed(missed))
            .unwrap();
    }
    age_timers(db, fortnight);
    let (restart, engine) = (Utc::now(), db.engine(&[]));
    wait_until("a long run of catching up, and a firing on time", || {
        db.journal.starts_of(2).len() >= 100 && !db.journal.starts_of(1).is_empty()
    });
    assert_eq!(db.counts().total(), 3);
    assert!(engine.stats().late_firings >= 100);
    engine.shutdown();

    let [last, none, all] = [0, 1, 2].map(|n| db.journal.starts_of(n));
    assert!(
        last[0].missed >= 241_919 && last.iter().filter(|start| start.scheduled_at < restart).count() <= 1,
        "{last:?}"
    );
    assert!(none[0].missed >= 241_920 && none[0].scheduled_at > restart, "{none:?}");
    assert!(
        all[0].scheduled_at < restart - fortnight + interval && all.iter().all(|start| start.missed == 0)
    );
    assert!(all.windows(2).all(|pair| pair[1].scheduled_at == pair[0].scheduled_at + interval));
}

fn a_process_that_dies_in_a_firing_costs_the_series_nothing(db: &Db) {
    let victim = Process::instance(db, "a", &SHORT_LOCKS);
    db.client()
        .timers()
        .create(timer("transactional", 7, &[Step::Gate], schedule("R3/PT0.1S")).missed(Missed::All))
        .unwrap();
    db.journal.await_starts(1);
    drop(victim);
    db.journal.open_gate();
    let _successor = db.engine(&SHORT_LOCKS);
    db.await_jobs_left(0);
    let times = scheduled_times(db, 7);
    assert_eq!((db.effects(), times.len(), times[0]), (vec![7; 3], 4, times[1]));
}

fn timers_and_jobs_cannot_take_each_others_threads(db: &Db) {
    let engine = db.engine(&[(MAX, "1"), (THREADS, "2")]);
    let create = |n, steps: &[Step]| {
        engine.client().timers().create(timer("blocking", n, steps, schedule("PT0S"))).unwrap()
    };
    engine.client().enqueue_many(many(blocking, 100..120, &[Step::Gate])).unwrap();
    create(0, &[]);
    db.journal.await_marks(Mark::Ended, 1);
    db.journal.open_gate();
    db.await_jobs_left(0);

    db.journal.close_gate();
    (1..6).for_each(|n| _ = create(n, &[Step::Gate]));
    db.journal.await_starts(21 + 2);
    engine.client().enqueue(blocking(200, &[])).unwrap();
    db.journal.await_marks(Mark::Ended, 22);
    assert_eq!(db.journal.order().len(), 24);
    db.journal.open_gate();
}

fn a_scheduler_has_tables_and_threads_of_its_own(db: &Db) {
    let (url, prefix) = (format!("sqlite://{}/far.db", db.folder().display()), db.expand("{}near_"));
    let settings = [
        ("fusee.dataSources.Far.url", &*url),
        ("fusee.scheduler.far.dataSource", "FAR"),
        ("fusee.scheduler.near.tablePrefix", &prefix),
        ("fusee.scheduler.off.threads", "0"),
        ("fusee.timerService.scheduler", "near"),
    ];
    let engine = db.engine(&settings);
    let (client, once) = (engine.client(), |n| timer("blocking", n, &[Step::Gate], schedule("PT0S")));
    let ids = [once(0), once(1).scheduler("Far"), once(2).scheduler("off")]
        .map(|timer| client.timers().create(timer).unwrap());
    db.journal.await_starts(2);
    assert_eq!(
        ["{}near_jobs", "{}jobs"].map(|table| db.numbers(&format!("SELECT count(*) AS n FROM {table}"))[0]),
        [1, 1]
    );
    let status = client.status().unwrap();
    assert_eq!((status.jobs.running, status.jobs.ready, engine.is_idle().unwrap()), (2, 1, false));

    let mut connection = db.connect();
    let mut within = connection.within(client);
    assert!(matches!(within.timers().create(once(3).scheduler("far")), Err(Error::OtherDataSource(_))));
    assert!(matches!(within.timers().cancel(ids[1]), Err(Error::OtherDataSource(_))));
    assert_mentions(
        client.timers().create(once(3).scheduler("nowhere")).unwrap_err(),
        &["fusee.scheduler.nowhere"],
    );
    db.journal.open_gate();
    engine.wait_until_idle().unwrap();
    db.journal.assert_each_started_once(0..2);
}

fn the_poll_interval_bounds_the_wait_for_unannounced_timers(db: &Db) {
    let _engine = db.engine(&[NO_POLLING[0], NO_POLLING[1], ("fusee.timerService.pollInterval", "3")]);
    for n in 0..2 {
        db.client().timers().create(timer("blocking", n, &[], schedule("PT0.1S"))).unwrap();
        db.await_jobs_left(0);
    }
}

fn timers_in_memory_fire_without_writing(db: &Db) {
    let engine = db.engine(&NO_POLLING);
    let timers = engine.client().local_timers();
    let cancelled =
        timers.arm(timer("blocking", 8, &[], Schedule::every(Duration::from_secs(3600)))).unwrap();
    let moved = timers.arm(timer("blocking", 9, &[], schedule("2040-01-01T00:00:00Z"))).unwrap();
    assert_eq!(timers.next_at(moved), Some("2040-01-01T00:00:00Z".parse().unwrap()));
    assert_eq!([timers.cancel(cancelled).unwrap(), timers.cancel(cancelled).unwrap()], [true, false]);
    assert!(timers.reschedule(moved, schedule("PT0.1S")).unwrap());
    for (n, kind) in (0..).zip(["blocking", "async", "transactional"]) {
        timers.arm(timer(kind, n, &[], schedule("R3/PT0.05S")).missed(Missed::All)).unwrap();
    }
    assert_eq!(db.counts().total(), 0);
    wait_until("ten firings", || engine.stats().finished == 10);
    db.journal.assert_each_started_once([0, 0, 0, 1, 1, 1, 2, 2, 2, 9]);
    assert!(db.journal.events().iter().all(|event| event.at >= event.scheduled_at));
    assert_eq!(
        (db.effects(), timers.next_at(moved), db.journal.starts_of(9)[0].id),
        (vec![2; 3], None, moved)
    );

    let client = engine.client().clone();
    engine.shutdown();
    assert_mentions(
        client.local_timers().arm(timer("blocking", 0, &[], schedule("PT1S"))).unwrap_err(),
        &["shut down"],
    );
}

fn timers_in_memory_retry_at_once_and_then_at_their_interval(db: &Db) {
    let [retries, interval] =
        ["maxRetries", "retryInterval"].map(|key| format!("fusee.timerService.nonPersistent.{key}"));
    for (n, (most, seconds, starts)) in
        (0..).zip([("0", "3600", 1), ("1", "3600", 2), ("2", "1", 3), ("-1", "0", 41)])
    {
        let engine = db.engine(&[(&retries, most), (&interval, seconds)]);
        let id =
            engine.client().local_timers().arm(timer("blocking", n, &[fail(40)], schedule("PT0S"))).unwrap();
        wait_until("the timer to end", || engine.client().local_timers().next_at(id).is_none());
        assert_eq!(db.journal.starts_of(n).len(), starts);
    }
    let starts = db.journal.starts_of(2);
    assert!(starts[2].at >= starts[1].at + Duration::from_secs(1));
}

fn timers_in_memory_share_the_schedulers_pool_or_have_their_own(db: &Db) {
    let pool = "fusee.timerService.nonPersistent.threadPool";
    for (first, choice, at_once) in [(0, "shared", 1), (10, "separate", 3)] {
        let engine = db.engine(&[(pool, choice), ("fusee.timerService.nonPersistent.threads", "2")]);
        let waiting = |n| timer("blocking", n, &[Step::Gate, Step::Sleep(30)], schedule("PT0S"));
        let starts = db.journal.order().len();
        engine.client().timers().create(waiting(first)).unwrap();
        (1..5).for_each(|n| _ = engine.client().local_timers().arm(waiting(first + n)).unwrap());
        db.journal.await_starts(starts + at_once);
        db.journal.open_gate();
        db.journal.await_marks(Mark::Ended, starts + 5);
        assert_eq!(db.journal.most_at_once(), at_once as i32);
        db.journal.close_gate();
    }
}

fn a_timer_that_could_never_fire_is_refused(db: &Db) {
    let soon = || timer("blocking", 0, &[], schedule("PT1S"));
    let (engine, threadless) = (db.engine(&[]), db.engine(&[(THREADS, "0")]));
    let over = || timer("blocking", 0, &[], schedule("R2/2020-01-01T00:00:00Z/P1D"));
    assert_mentions(threadless.client().local_timers().arm(soon()).unwrap_err(), &["no thread"]);
    assert_mentions(db.client().local_timers().arm(soon()).unwrap_err(), &["engine"]);
    assert_mentions(
        engine.client().local_timers().arm(NewTimer::from_json("other", "1", schedule("PT1S"))).unwrap_err(),
        &["no handler"],
    );
    assert_mentions(engine.client().local_timers().arm(over()).unwrap_err(), &["no firing left"]);
    assert_mentions(engine.client().timers().create(over()).unwrap_err(), &["no firing left"]);
}

/// Each call to PostgreSQL is one message, and the proxy counts those.
fn an_idle_instance_makes_few_queries(db: &Db) {
    db.enqueue(blocking(0, &[]).after(Duration::from_secs(3600)));
    db.client().timers().create(timer("blocking", 0, &[], schedule("PT1H"))).unwrap();
    let proxy = crate::support::proxy::Proxy::to(db);
    let _instance = Process::instance(db, "a", &[(URL, &proxy.url)]);
    db.await_instances(1);
    let beat = || db.numbers("SELECT seen_at AS n FROM {}instances")[0];
    let messages_at_next_beat = || {
        let last = beat();
        wait_until("a heartbeat", || beat() > last);
        (proxy.requests(), beat())
    };
    // When two polls happen to overlap, a connection is opened and its statements are prepared. That happens once, so the
    // steady rate is that of the first stretch without it.
    let (mut last, mut rates) = (messages_at_next_beat(), Vec::new());
    let is_quiet = (0..4).any(|_| {
        let (before, began) = std::mem::replace(&mut last, messages_at_next_beat());
        let rate = (last.0 - before) as f64 * 1e6 / (last.1 - began) as f64;
        rates.push(rate);
        rate <= 5.0
    });
    assert!(is_quiet, "messages a second: {rates:.1?}");
}

fn a_dead_firing_in_a_schedulers_own_tables_can_be_revived(db: &Db) {
    let prefix = format!("{}own_", db.prefix);
    let engine =
        db.engine(&[("fusee.timerService.tablePrefix", &prefix), (RETRY, "R2/PT0S"), (TIMER_WAIT, "50")]);
    let hourly = format!("R/{}/PT1H", (chrono::Utc::now() + Duration::from_secs(4)).format("%FT%TZ"));
    engine.client().timers().create(timer("blocking", 0, &[fail(2)], hourly.parse().unwrap())).unwrap();
    let dead = fusee::JobFilter { state: Some(fusee::JobState::Dead), ..Default::default() };
    wait_until("the dead letter", || {
        engine.client().jobs().apply_all(&dead, fusee::Action::Revive).unwrap() == 1
    });
    db.journal.await_starts(4);
}

fn a_timer_outlives_a_change_of_scheduler_or_waits_visibly(db: &Db) {
    let unfired = db.engine(&[("fusee.timerService.threads", "0")]);
    let id =
        unfired.client().timers().create(timer("blocking", 0, &[], Schedule::after(Duration::ZERO))).unwrap();
    let reason = db.client().jobs().explain(id).unwrap().unwrap();
    assert!(matches!(reason, fusee::Reason::NoInstance { .. }), "{reason}");
    assert_eq!(db.client().status().unwrap().unhandled.len(), 1);
    let shown = crate::cli::json_of(crate::support::process::fusee(db, &[]).args([
        "timers",
        "show",
        &id.to_string(),
    ]));
    assert_eq!(shown["scheduler"], "internal");
    let _heir =
        db.engine(&[("fusee.timerService.scheduler", "night"), ("fusee.scheduler.night.threads", "1")]);
    db.await_jobs_left(0);
    db.journal.assert_each_started_once([0]);
}

fn a_cancelled_timer_is_history_until_its_schedulers_tables_are_pruned(db: &Db) {
    let prefix = format!("{}own_", db.prefix);
    let keeping =
        |time| db.engine(&[("fusee.timerService.tablePrefix", &prefix), ("fusee.history.keep", time)]);
    let engine = keeping("PT1H");
    let (client, later) = (engine.client().clone(), Schedule::after(Duration::from_secs(3600)));
    let id = client.timers().create(timer("blocking", 0, &[], later)).unwrap();
    assert!(client.timers().cancel(id).unwrap() && !client.timers().cancel(id).unwrap());
    assert_eq!(client.jobs().get(id).unwrap().unwrap().state, fusee::JobState::Cancelled);
    engine.shutdown();
    let _engine = keeping("PT0.1S");
    wait_until("the pruning", || client.jobs().get(id).unwrap().is_none());
}
