//! A series on a clock that the test sets.

use proptest::prelude::*;

use super::*;

const THRESHOLD: Duration = Duration::from_secs(300);

fn second(second: i64) -> DbTime {
    DbTime(second * 1_000_000)
}

fn every(seconds: u64, missed: Missed) -> Series {
    Series::start(Schedule::every(Duration::from_secs(seconds)), missed, second(0))
}

/// Fires all that is due, and returns each firing's second with its count of missed ones.
fn run(series: &mut Series, now: i64) -> Vec<(i64, u64)> {
    let mut firings = Vec::new();
    while matches!(series.placement(), Placement::Due(due) if due <= second(now)) {
        let plan = series.plan(second(now), THRESHOLD);
        firings.extend(plan.firing.map(|firing| (firing.scheduled_at.timestamp(), firing.missed)));
        series.conclude(&plan, None, 0, None, second(now));
    }
    firings
}

#[test]
fn each_policy_deals_with_missed_firings_and_keeps_the_grid() {
    let outcomes = [Missed::Last, Missed::All, Missed::None].map(|missed| {
        let mut series = every(5, missed);
        [run(&mut series, 17), run(&mut series, 21)].concat()
    });
    assert_eq!(outcomes, [vec![(15, 2), (20, 0)], vec![(5, 0), (10, 0), (15, 0), (20, 0)], vec![(20, 3)]]);
    assert_eq!([1299, 1301].map(|now| run(&mut every(1000, Missed::None), now).len()), [1, 0]);
}

#[test]
fn a_retry_keeps_its_scheduled_time() {
    let mut series = every(5, Missed::Last);
    let plan = series.plan(second(11), THRESHOLD);
    assert_eq!(series.conclude(&plan, Some(THRESHOLD), 1, None, second(11)), Placement::Retry(THRESHOLD));
    assert_eq!(run(&mut series, 31), [(10, 1), (30, 3)]);
}

#[test]
fn a_firing_under_way_does_not_undo_a_new_schedule() {
    let mut series = every(5, Missed::Last);
    let plan = series.plan(second(5), THRESHOLD);
    series.restart(Schedule::after(Duration::from_secs(60)), second(6));
    assert_eq!(series.conclude(&plan, Some(THRESHOLD), 1, None, second(11)), Placement::Due(second(66)));
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn every_occurrence_is_fired_or_counted_as_missed_once(
        missed in prop::sample::select(&[Missed::Last, Missed::All, Missed::None][..]),
        gaps in prop::collection::vec(0..40_i64, 1..20),
    ) {
        let (mut series, mut now, mut firings) = (every(7, missed), 0, Vec::new());
        for gap in gaps {
            now += gap;
            let due = run(&mut series, now);
            prop_assert!(due.iter().all(|&(at, _)| at <= now));
            firings.extend(due);
            series = Series::from_json(&series.to_json()).unwrap();
        }
        let mut accounted_for = 0;
        for (at, missed) in firings {
            accounted_for += 1 + missed as i64;
            prop_assert_eq!(at, accounted_for * 7);
        }
    }
}

fn schedule(text: &str, zone: &str) -> Schedule {
    text.parse::<Schedule>().unwrap().in_zone(zone).unwrap()
}

fn task(text: &str, zone: &str, missed: Missed, now: i64) -> Series {
    Series::declare("report".parse().unwrap(), schedule(text, zone), missed, true, second(now))
}

/// Declares the task again, as the next start of an instance does.
fn redeclare(series: &mut Series, text: &str, zone: &str, now: i64) {
    *series = Series::from_json(&series.to_json()).unwrap();
    series.redeclare(task(text, zone, series.missed(), now), second(now));
    *series = Series::from_json(&series.to_json()).unwrap();
}

/// Fails the next firing, and returns its scheduled second with the number of the attempt.
fn fail(series: &mut Series, now: i64, retry_in: u64) -> (i64, u32) {
    let (plan, attempt) = (series.plan(second(now), THRESHOLD), series.failed_attempts() + 1);
    let failure = Failure::new(attempt, "boom");
    series.conclude(&plan, Some(Duration::from_secs(retry_in)), attempt, Some(&failure), second(now));
    (plan.firing.unwrap().scheduled_at.timestamp(), attempt)
}

#[test]
fn firings_that_were_due_outlast_changes_of_schedule() {
    let outcomes = [Missed::Last, Missed::All].map(|missed| {
        let mut series = task("R/PT10S", "UTC", missed, 0);
        redeclare(&mut series, "R/PT7S", "UTC", 25);
        series.override_schedule(schedule("R/PT100S", "UTC"), second(33)).unwrap();
        [run(&mut series, 60), run(&mut series, 133)].concat()
    });
    assert_eq!(outcomes, [vec![(20, 1), (32, 0), (133, 0)], vec![(10, 0), (20, 0), (32, 0), (133, 0)]]);
}

#[test]
fn a_firing_under_way_or_in_a_retry_is_not_repeated_or_lost_by_a_new_schedule() {
    let mut series = task("R/PT10S", "UTC", Missed::Last, 0);
    let plan = series.plan(second(10), THRESHOLD);
    redeclare(&mut series, "R/PT50S", "UTC", 11);
    assert_eq!(series.conclude(&plan, None, 0, None, second(12)), Placement::Due(second(61)));

    assert_eq!(fail(&mut series, 61, 20), (61, 1));
    redeclare(&mut series, "R/PT500S", "UTC", 62);
    assert_eq!((series.placement(), series.failed_attempts()), (Placement::Due(second(81)), 1));
    assert_eq!([run(&mut series, 81), run(&mut series, 562)].concat(), [(61, 0), (562, 0)]);
}

#[test]
fn a_finished_schedule_stays_finished_through_a_change_of_zone_and_a_reset() {
    for text in ["PT5S", "5seconds", "R2/PT5S", "1970-01-01T00:00:05", "5 0 0 1 1 ? 1970"] {
        let mut series = task(text, "UTC", Missed::All, 0);
        assert!(!run(&mut series, 20).is_empty(), "{text}");
        series.override_schedule(schedule("R/P1D", "UTC"), second(21)).unwrap();
        series.reset(second(22));
        assert_eq!(series.placement(), Placement::Spent, "{text}");
        // In New York, the written times are five hours later, and so have yet to come.
        redeclare(&mut series, text, "America/New_York", 23);
        assert_eq!(series.placement(), Placement::Spent, "{text}");
    }
}

#[test]
fn a_change_of_zone_and_a_reset_keep_the_grid() {
    let mut series = task("R/PT100S", "UTC", Missed::Last, 0);
    redeclare(&mut series, "R/PT100S", "Asia/Tokyo", 30);
    assert_eq!(series.placement(), Placement::Due(second(100)));
    series.override_schedule(schedule("R/P1D", "UTC"), second(40)).unwrap();
    series.reset(second(250));
    assert_eq!(run(&mut series, 300), [(300, 0)]);
}

#[test]
fn extra_runs_and_a_scheduled_firing_each_keep_their_own_retry() {
    let mut series = task("R/PT1000S", "UTC", Missed::Last, 0);
    assert_eq!(fail(&mut series, 1000, 50), (1000, 1));
    for (now, retry_in) in [(1010, 60), (1020, 10)] {
        series.request_extra_run(second(now));
        assert_eq!(fail(&mut series, now, retry_in), (now, 1));
    }
    for (now, scheduled_at) in [(1030, 1020), (1050, 1000), (1070, 1010)] {
        assert_eq!(
            (series.placement(), series.retry_of()),
            (Placement::Due(second(now)), Some(second(scheduled_at)))
        );
        assert_eq!(fail(&mut series, now, 100), (scheduled_at, 2));
    }
    assert_eq!(run(&mut series, 2000), [(1020, 0), (1000, 0), (1010, 0), (2000, 0)]);
}

#[test]
fn a_schedule_with_no_time_left_never_fires_and_is_refused_from_an_operator() {
    for text in ["1970-01-01T00:00:05Z", "R3/1970-01-01T00:00:00Z/PT1S", "0 0 0 1 1 ? 1970"] {
        assert_eq!(task(text, "UTC", Missed::All, 60).placement(), Placement::Spent, "{text}");
        let mut series = task("R/PT10S", "UTC", Missed::All, 55);
        let before = series.clone();
        assert!(series.override_schedule(schedule(text, "UTC"), second(60)).is_err(), "{text}");
        assert_eq!(series, before);
    }
    let in_code = Schedule::at(second(5).to_utc());
    let mut series = Series::declare("once".parse().unwrap(), in_code, Missed::Last, true, second(60));
    assert_eq!(run(&mut series, 60), [(5, 0)]);
}

#[test]
fn a_stored_time_moves_to_the_occurrence_that_it_stands_for() {
    let micros = |text: &str| DbTime::at_or_after(text.parse().unwrap());
    for (expression, stored, meant) in [
        ("2030-01-01T10:00:00[America/New_York]", "2030-01-01T10:00:00Z", "2030-01-01T15:00:00Z"),
        ("2030-01-01T10:00:00[Asia/Tokyo]", "2030-01-01T10:00:00Z", "2030-01-01T01:00:00Z"),
        ("R/2027-03-01T00:00:00+01:00/P1M", "2027-03-28T23:00:00Z", "2027-03-31T23:00:00Z"),
        ("unix:0 0 */2 * 1", "2025-01-01T00:00:00Z", "2025-01-13T00:00:00Z"),
    ] {
        let mut series = Series::start(schedule(expression, "UTC"), Missed::Last, second(0));
        series.cursor.next = Some(micros(stored));
        assert_eq!(Series::from_json(&series.to_json()).unwrap().placement(), Placement::Due(micros(meant)));
    }
}
