//! Known answers, refusals, and a comparison with a slow and plain search.

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use super::*;

/// Half-hour and two-hour changes, changes at midnight, the southern summer, and a day that never was.
const ZONES: [&str; 12] = [
    "America/New_York",
    "America/Havana",
    "America/Sao_Paulo",
    "America/St_Johns",
    "Europe/Berlin",
    "Europe/Dublin",
    "Africa/Casablanca",
    "Asia/Tehran",
    "Australia/Lord_Howe",
    "Pacific/Chatham",
    "Pacific/Apia",
    "Antarctica/Troll",
];

fn time(text: &str) -> DbTime {
    DbTime::at_or_after(text.parse().unwrap())
}

#[test]
fn known_schedules_fire_at_their_instants() {
    for line in include_str!("cases.tsv").lines().skip(1) {
        let [expression, zone, start, instants] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let schedule = expression.parse::<Schedule>().unwrap().in_zone(zone).unwrap();
        let expected: Vec<_> = instants.split_whitespace().collect();
        let found = schedule.occurrences(start.parse().unwrap()).take(expected.len().max(1));
        let found: Vec<_> =
            found.map(|time| time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true)).collect();
        assert_eq!(found, expected, "{expression} in {zone}");
        assert_eq!(
            serde_json::from_str::<Schedule>(&serde_json::to_string(&schedule).unwrap()).unwrap(),
            schedule
        );
    }
}

#[test]
fn a_refusal_names_the_field_and_the_cause() {
    for (expression, cause) in [
        ("0 0 0 30 2 ?", "never fire"),
        ("0 0 0-22/2 * *", "unix:0 0 0-22/2 * *"),
        ("0 0 2 * *", "\"0 0 2 * * ?\""),
        ("0 0 12 * ?", "two ways"),
        ("0 0 9 * * 1", "counts differently"),
        ("0 0 9 15 * MON", "exclude each other"),
        ("0 0 9 ? * ?", "both ?"),
        ("0 0 24 * * ?", "hour field \"24\""),
        ("0 0 9 ? * 0", "day of week field \"0\""),
        ("0 */0 * * * ?", "minute field"),
        ("0 1,,2 * * * ?", "minute field"),
        ("? 0 9 * * ?", "second field"),
        ("0 0 9 * SMARCH ?", "month field"),
        ("0 0 9 * * ? |", "empty"),
        ("0 0 9 * * ? 2030", "6 fields, not 7"),
        ("unix:0 0 9 * * 1", "5 fields, not 6"),
        ("R/PT0S", "millisecond"),
        ("R0/PT1S", "count"),
        ("R/2027-02-30T00:00:00Z/P1D", "instant"),
        ("P9999Y", "9999"),
        ("2fortnights", "unit"),
        (" ", "empty"),
    ] {
        let message = expression.parse::<Schedule>().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!("0 0 9 * * ? |".repeat(1000).parse::<Schedule>().unwrap_err().to_string().contains("8 KiB"));
    assert!(
        Schedule::every(Duration::ZERO).in_zone("Mars/Olympus").unwrap_err().to_string().contains("IANA")
    );
}

#[test]
fn counts_what_has_passed_and_what_remains() {
    let (origin, later) = (time("2027-01-01T00:00:00Z"), time("2027-01-15T00:00:03Z"));
    for schedule in [Schedule::every(Duration::from_secs(5)), "*/5 * * * * ?".parse().unwrap()] {
        let first = schedule.first(origin).unwrap();
        assert_eq!(
            schedule.passed(origin, first, later),
            Passed { count: 241_920, last: time("2027-01-15T00:00:00Z") }
        );
        assert_eq!(schedule.remaining(origin, first), None);
    }
    for (expression, remaining) in
        [("R5/PT1H", 4), ("R/P1D/2027-01-04T00:00:00Z", 2), ("PT1H", 0), ("2020-01-01T00:00:00Z", 0)]
    {
        let schedule: Schedule = expression.parse().unwrap();
        assert_eq!(
            schedule.remaining(origin, schedule.first(origin).unwrap()),
            Some(remaining),
            "{expression}"
        );
    }
}

/// A field's text with the values that it means.
fn field(first: i8, last: i8) -> impl Strategy<Value = (String, Vec<i8>)> {
    // Low values are where clocks change.
    let value = move || prop_oneof![first..=(first + 3).min(last), first..=last];
    let all = move || first..=last;
    prop_oneof![
        Just(("*".to_owned(), all().collect())),
        (2..5_usize).prop_map(move |step| (format!("*/{step}"), all().step_by(step).collect())),
        (value(), value()).prop_map(|(a, b)| (format!("{a},{b}"), vec![a, b])),
        value().prop_map(|a| (a.to_string(), vec![a])),
        (value(), 2..20_usize)
            .prop_map(move |(a, step)| (format!("{a}/{step}"), (a..=last).step_by(step).collect())),
        (value(), value(), 1..4_usize).prop_map(move |(a, b, step)| {
            let length = (b - a).rem_euclid(last - first + 1) as usize + 1;
            (format!("{a}-{b}/{step}"), (a..=last).chain(all()).take(length).step_by(step).collect())
        }),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded(600))]

    #[test]
    fn cron_agrees_with_a_search_minute_by_minute(
        (minute, minutes) in field(0, 59),
        (hour, hours) in field(0, 23),
        (day, days) in prop_oneof![Just(("*".to_owned(), (0..32).collect())), field(1, 7)],
        is_weekday in any::<bool>(),
        zone in prop::sample::select(&ZONES[..]),
        change in 0..16_usize,
        lead_minutes in -90..600_i64,
    ) {
        let is_weekday = is_weekday || day.contains(['/', '*']);
        let expression = format!("0 {minute} {hour} {}", if is_weekday { format!("? * {day}") } else { format!("{day} * ?") });
        let schedule = expression.parse::<Schedule>().unwrap().in_zone(zone).unwrap();
        let zone = TimeZone::get(zone).unwrap();
        let matches = |wall: jiff::civil::DateTime| {
            let day = if is_weekday { wall.weekday().to_sunday_one_offset() } else { wall.day() };
            minutes.contains(&wall.minute()) && hours.contains(&wall.hour()) && days.contains(&day)
        };
        let follows_elapsed_time = minute.contains('*') || hour.contains('*');
        let one = SignedDuration::from_mins(1);
        let change = zone.following("2010-01-01T00:00:00Z".parse::<Timestamp>().unwrap()).nth(change).unwrap().timestamp();
        let (start, end) = (change - one * lead_minutes as i32, change + SignedDuration::from_hours(30));

        // A fixed time fires when the wall clock first gets to it or past it.
        let (mut now, mut expected) = (change - SignedDuration::from_hours(12), Vec::new());
        let mut reached = zone.to_datetime(now);
        while now < end {
            now += one;
            let wall = zone.to_datetime(now);
            let mut is_newly_reached = false;
            while reached < wall {
                reached += one;
                is_newly_reached |= matches(reached);
            }
            if now > start && if follows_elapsed_time { matches(wall) } else { is_newly_reached } {
                expected.push(now.as_second());
            }
        }
        let found = schedule.occurrences(DbTime(start.as_microsecond()).to_utc()).map(|time| time.timestamp());
        prop_assert_eq!(found.take_while(|&second| second <= end.as_second()).collect::<Vec<_>>(), expected, "{}", expression);
    }

    #[test]
    fn a_repetition_never_drifts_from_its_start(day in 28..=31_u32, months in 1..4_u32, skipped in 0..60_u32) {
        let schedule: Schedule = format!("R/2027-01-{day}T09:00:00Z/P{months}M").parse().unwrap();
        let start: DateTime<Utc> = format!("2027-01-{day}T09:00:00Z").parse().unwrap();
        let nth = |n: u32| start + chrono::Months::new(n * months);
        prop_assert_eq!(schedule.occurrences(nth(skipped)).next().unwrap(), nth(skipped + 1));
    }

    #[test]
    fn no_text_panics(text in "(unix:|R[0-9]?/|P|20)?[-0-9*?/,LW#TMDZé: |]{0,24}|(([-0-9*?/,LW#]{1,4}) ){6}") {
        if let Ok(schedule) = text.parse::<Schedule>() {
            let times: Vec<_> = schedule.occurrences(DateTime::UNIX_EPOCH).take(3).collect();
            prop_assert!(times.is_sorted_by(|a, b| a < b));
        }
    }
}
