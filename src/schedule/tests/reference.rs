//! Compares the schedules with slow and obvious searches, in real zones.

use jiff::civil::{Date, date};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use crate::schedule::Schedule;
use crate::time::DbTime;

const MINUTE: SignedDuration = SignedDuration::from_mins(1);
const QUARTER: SignedDuration = SignedDuration::from_mins(15);

/// Zones with unusual clock changes: by half an hour or two hours, at midnight, in the southern summer, and by a whole
/// day.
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

/// A field's text with the values that it means.
fn field(first: i8, last: i8) -> impl Strategy<Value = (String, Vec<i8>)> {
    // Favour low values, because clocks change in the first hours of the day.
    let value = move || prop_oneof![first..=(first + 3).min(last), first..=last];
    let all = move || first..=last;
    prop_oneof![
        Just(("*".to_owned(), all().collect())),
        (2..5_usize).prop_map(move |step| (format!("*/{step}"), all().step_by(step).collect())),
        (value(), value()).prop_map(|(a, b)| (format!("{a},{b}"), vec![a, b])),
        value().prop_map(|a| (a.to_string(), vec![a])),
        (value(), 2..=(last - first + 1).min(20) as usize)
            .prop_map(move |(a, step)| (format!("{a}/{step}"), (a..=last).step_by(step).collect())),
        (value(), value(), 1..4_usize).prop_map(move |(a, b, step)| {
            let length = (b - a).rem_euclid(last - first + 1) as usize + 1;
            (format!("{a}-{b}/{step}"), (a..=last).chain(all()).take(length).step_by(step).collect())
        }),
    ]
}

/// A wall-clock time on a quarter of an hour, near one of a zone's clock changes or a whole number of days before it.
fn near_a_change() -> impl Strategy<Value = (&'static str, jiff::civil::DateTime)> {
    let days_before = prop_oneof![Just(0), 0..4_i64, 27..63_i64];
    (prop::sample::select(&ZONES[..]), 0..16_usize, days_before, -6..6_i64).prop_map(
        |(name, nth, days, quarters)| {
            let zone = TimeZone::get(name).unwrap();
            let change = zone
                .following("2010-01-01T00:00:00Z".parse::<Timestamp>().unwrap())
                .nth(nth)
                .unwrap()
                .timestamp();
            let wall = zone.to_offset(change - QUARTER).to_datetime(change);
            (name, wall + SignedDuration::from_mins(15 * quarters - 1440 * days))
        },
    )
}

/// The first instant at which the zone's clock shows this time or a later one, found by watching the clock.
fn first_reached(zone: &TimeZone, wall: jiff::civil::DateTime) -> Timestamp {
    let mut now = TimeZone::UTC.to_timestamp(wall).unwrap() - SignedDuration::from_hours(16);
    while zone.to_datetime(now) < wall {
        now += QUARTER;
    }
    // A change at one minute past the hour, as St John's had, ends a gap between two quarters.
    while zone.to_datetime(now - MINUTE) >= wall {
        now -= MINUTE;
    }
    now
}

fn days_later(start: Date, days: i32) -> Date {
    (0..days).fold(start, |date, _| date.tomorrow().unwrap())
}

fn months_later(start: Date, months: i32) -> Date {
    let first =
        (0..months).fold(start.first_of_month(), |first, _| first.last_of_month().tomorrow().unwrap());
    date(first.year(), first.month(), start.day().min(first.days_in_month()))
}

fn times(schedule: &Schedule, start: Timestamp) -> impl Iterator<Item = Timestamp> {
    let times = schedule.occurrences(DbTime(start.as_microsecond()).to_utc());
    times.map(|time| Timestamp::from_second(time.timestamp()).unwrap())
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
        let change = zone.following("2010-01-01T00:00:00Z".parse::<Timestamp>().unwrap()).nth(change).unwrap().timestamp();
        let (start, end) = (change - MINUTE * lead_minutes as i32, change + SignedDuration::from_hours(30));

        // A fixed time fires when the wall clock first gets to it or past it.
        let (mut now, mut expected) = (change - SignedDuration::from_hours(12), Vec::new());
        let mut reached = zone.to_datetime(now);
        while now < end {
            now += MINUTE;
            let wall = zone.to_datetime(now);
            let mut is_newly_reached = false;
            while reached < wall {
                reached += MINUTE;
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
    fn days_and_years_agree_with_a_search_day_by_day(
        (day, days) in field(1, 31),
        before_last in prop::option::of(0..=30_i8),
        (month, months) in field(1, 12),
        (weekday, weekdays) in field(0, 6),
        years in prop::option::of((2010..2014_i16, 1..3_i16)),
        is_unix in any::<bool>(),
        hour in prop::sample::select(&[0, 2, 23][..]),
        zone in prop::sample::select(&ZONES[..]),
    ) {
        let (day, days) = match before_last {
            Some(n) if days.len() == 1 => (format!("{day},L-{n}"), days),
            Some(n) => (format!("L-{n}"), Vec::new()),
            None => (day, days),
        };
        let year = years.map_or(String::new(), |(from, step)| format!("{from}-2014/{step}"));
        let expression = match is_unix {
            true => format!("CRON_TZ={zone} 30 {hour} {day} {month} {weekday}"),
            false => format!("CRON_TZ={zone} 0 30 {hour} {day} {month} ? {year}"),
        };
        let matches = |date: &Date| {
            let is_day = days.contains(&date.day()) || before_last == Some(date.days_in_month() - date.day());
            let is_weekday = weekdays.contains(&date.weekday().to_sunday_zero_offset());
            let is_year = years.is_none_or(|(from, step)| date.year() >= from && (date.year() - from) % step == 0);
            months.contains(&date.month()) && match is_unix {
                true if day.starts_with('*') || weekday.starts_with('*') => is_day && is_weekday,
                true => is_day || is_weekday,
                false => is_day && is_year,
            }
        };
        let zone = TimeZone::get(zone).unwrap();
        let dates = std::iter::successors(Some(date(2010, 1, 1)), |date| date.tomorrow().ok());
        let dates = dates.take_while(|date| date.year() < 2015).filter(matches);
        let expected: Vec<_> = dates.map(|date| first_reached(&zone, date.at(hour, 30, 0, 0))).collect();
        let [start, end] = [2010, 2015].map(|year| first_reached(&zone, date(year, 1, 1).at(0, 0, 0, 0)));
        let found = expression.parse::<Schedule>().map_or(Vec::new(), |schedule| Vec::from_iter(times(&schedule, start).take_while(|&time| time < end)));
        prop_assert_eq!(found, expected, "{}", expression);
    }

    #[test]
    fn a_cycle_agrees_with_counting_on_the_wall_clock(
        (zone, wall) in near_a_change(),
        (months, weeks, days, hours) in (0..3_i32, 0..2_i32, 0..3_i32, prop_oneof![Just(0), 0..30_i32]),
        notation in 0..5,
    ) {
        prop_assume!(months + weeks + days + hours > 0);
        let (name, named) = (zone, TimeZone::get(zone).unwrap());
        let instant = first_reached(&named, wall);
        let (shown, offset) = (named.to_datetime(instant), named.to_offset(instant));
        let own = format!("{}", instant.display_with_offset(offset));
        let foreign = jiff::tz::Offset::from_seconds(offset.seconds() - 5400).unwrap();
        // Each way to write the start, with the schedule's zone and the wall clock that the cycle must follow.
        let (start, schedule_zone, clock, wall) = match notation {
            0 => (wall.to_string(), name, named, wall),
            1 => (format!("{wall}[{name}]"), "Asia/Tokyo", named, wall),
            2 => (own, name, named, shown),
            3 => (format!("{own}[{name}]"), "UTC", named, shown),
            _ => (instant.display_with_offset(foreign).to_string(), name, TimeZone::fixed(foreign), foreign.to_datetime(instant)),
        };
        let expression = format!("R14/{start}/P{months}M{weeks}W{days}DT{hours}H");
        let nth = |n: i32| {
            let date = days_later(months_later(wall.date(), n * months), n * (7 * weeks + days));
            first_reached(&clock, date.to_datetime(wall.time())) + SignedDuration::from_hours((n * hours).into())
        };
        let mut expected: Vec<_> = (0..14).map(nth).collect();
        expected.dedup();
        let schedule = expression.parse::<Schedule>().unwrap().in_zone(schedule_zone).unwrap();
        prop_assert_eq!(Vec::from_iter(times(&schedule, Timestamp::UNIX_EPOCH)), expected, "{}", expression);
    }

    #[test]
    fn the_simple_calendar_agrees_with_one_step_at_a_time(
        (zone, wall) in near_a_change(),
        steps in prop::collection::vec((1..4_i32, prop::sample::select(&["hours", "days", "months", "years"][..])), 1..4),
    ) {
        let expression = Vec::from_iter(steps.iter().map(|(count, unit)| format!("{count}{unit}"))).join(" ");
        let schedule = expression.parse::<Schedule>().unwrap().in_zone(zone).unwrap();
        let zone = TimeZone::get(zone).unwrap();
        let start = first_reached(&zone, wall);
        let expected = steps.iter().fold(start, |time, &(count, unit)| {
            let wall = zone.to_datetime(time);
            let date = match unit {
                "hours" => return time + SignedDuration::from_hours(count.into()),
                "days" => days_later(wall.date(), count),
                "months" => months_later(wall.date(), count),
                _ => months_later(wall.date(), 12 * count),
            };
            first_reached(&zone, date.to_datetime(wall.time()))
        });
        prop_assert_eq!(Vec::from_iter(times(&schedule, start)), [expected], "{} from {}", expression, start);
    }

    #[test]
    fn no_text_panics(text in "(unix:|R[0-9]?/|P|20|@|@every |CRON_TZ=)?[-0-9*?/,LW#TMDZé: |\\[\\]]{0,24}|(([-0-9*?/,LW#]{1,4}) ){6,7}") {
        if let Ok(schedule) = text.parse::<Schedule>() {
            let times: Vec<_> = schedule.occurrences(chrono::DateTime::UNIX_EPOCH).take(3).collect();
            prop_assert!(times.is_sorted_by(|a, b| a < b));
        }
    }
}
