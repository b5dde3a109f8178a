//! Tests of schedules against known times, and of the errors for invalid expressions.

mod reference;

use super::*;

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
        ("0 0 9 * * ? 2030 1", "6 or 7 fields, not 8"),
        ("0 0 9 * * ? 30", "year field"),
        ("0 0 9 * * ? 2031-2030", "year field"),
        ("0 0 9 29 FEB ? 2033-2035", "never fire"),
        ("0 0 9 L-28 FEB ? 2031", "never fire"),
        ("0 0 9 L-30 APR,JUN ?", "never fire"),
        ("0 0 9 L-31 * ?", "0 to 30"),
        ("*/61 * * * * ?", "R/PT61S"),
        ("0 5,10-50/75 * * * ?", "R/PT75M"),
        ("unix:0 */25 * * *", "R/PT25H"),
        ("0 0 0 1/32 * ?", "R/P32D"),
        ("0 0 0 1 */18 ?", "R/P18M"),
        ("0 0 0 ? * MON/14", "R/P14D"),
        ("@reboot", "@hourly"),
        ("@every", "duration"),
        ("@every 0s", "millisecond"),
        ("@every -5m", "duration"),
        ("CRON_TZ=Mars/Olympus 0 9 * * *", "IANA"),
        ("CRON_TZ=Asia/Tokyo", "empty"),
        ("2031-06-01T10:00:00[Mars/Olympus]", "IANA"),
        ("R/P1D/2031-06-01T10:00:00[Mars/Olympus]", "IANA"),
        ("2031-06-01T10:00:00+01:00[Europe/Berlin]", "contradicts"),
        ("R/2031-06-01T10:00:00+00:00[Europe/London]/P1D", "contradicts"),
        ("R/2031-06-02T10:00:00Z/2031-06-01T10:00:00Z", "not after"),
        ("R/2031-06-01T10:00:00Z/2031-06-01T10:00:00Z", "not after"),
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
    for (expression, remaining) in [
        ("R5/PT1H", 4),
        ("R/P1D/2027-01-04T00:00:00Z", 2),
        ("PT1H", 0),
        ("0 0 0 1 1 ? 2030-2033", 3),
        ("2020-01-01T00:00:00Z", 0),
    ] {
        let schedule: Schedule = expression.parse().unwrap();
        assert_eq!(
            schedule.remaining(origin, schedule.first(origin).unwrap()),
            Some(remaining),
            "{expression}"
        );
    }
}

#[test]
fn an_instant_needs_an_offset_or_a_known_zone() {
    for (text, instant) in [
        ("2031-07-01T10:00:00+02:00", "2031-07-01T08:00:00Z"),
        (" 2031-07-01 10:00[Asia/Tokyo] ", "2031-07-01T01:00:00Z"),
        ("2031-07-01T10:00:00Z[Asia/Tokyo]", "2031-07-01T10:00:00Z"),
        ("2031-10-26T02:30:00[Europe/Berlin]", "2031-10-26T00:30:00Z"),
        ("2031-10-26T02:30:00+01:00[Europe/Berlin]", "2031-10-26T01:30:00Z"),
        ("2031-07-01T10:00:00.000000001Z", "2031-07-01T10:00:00.000001Z"),
    ] {
        assert_eq!(parse_instant(text).unwrap(), time(instant).to_utc(), "{text}");
    }
    for (text, cause) in [
        ("2031-07-01T10:00:00", "needs an offset"),
        ("2031-07-01T10:00:00Z[Mars/Olympus]", "IANA"),
        ("2031-03-30T02:30:00+01:00[Europe/Berlin]", "contradicts"),
        ("2031-07-01T10:00:00[Etc/Unknown]", "IANA"),
        ("tomorrow", "is not like"),
    ] {
        assert!(parse_instant(text).unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn a_refused_schedule_is_faulty_only_when_it_is_read_as_stored() {
    let json = r#"{"expression":"0 0 */30 * * ?","zone":"Asia/Tokyo"}"#;
    assert!(serde_json::from_str::<Schedule>(json).is_err());
    let stored = Schedule::deserialize_stored(&mut serde_json::Deserializer::from_str(json)).unwrap();
    assert!(stored.fault().unwrap().contains("R/PT30H"));
    assert_eq!((stored.first(DbTime(0)), serde_json::to_string(&stored).unwrap()), (None, json.to_owned()));
}

#[test]
fn the_last_missed_firing_is_found_beyond_the_count() {
    let schedule: Schedule = "*/2 * * * * ?".parse().unwrap();
    let (first, until) = (time("2027-01-01T00:00:00Z"), time("2027-03-01T00:00:05Z"));
    assert_eq!(
        schedule.passed(first, first, until),
        Passed { count: 1_000_000, last: time("2027-03-01T00:00:04Z") }
    );
}
