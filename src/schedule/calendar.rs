//! Calendar arithmetic across clock changes, and WebSphere's simple calendar.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Span, Timestamp};

use crate::time::{DbTime, micros};

const SECOND: i64 = 1_000_000;

/// An instant, with the wall clock from which days and months are counted.
pub(super) struct LocalTime {
    pub instant: DbTime,
    /// The time as it was written. If the zone skips that time, this is earlier than the clock's reading at `instant`.
    /// Counting from `instant` would shift every later occurrence to the time at which the gap ends.
    pub wall_clock: DateTime,
    pub zone: TimeZone,
}

impl LocalTime {
    pub fn at(instant: DbTime, zone: &TimeZone) -> Option<Self> {
        Some(Self { instant, wall_clock: zone.to_datetime(timestamp(instant)?), zone: zone.clone() })
    }
}

/// A length of time. Its months and days follow the wall clock, and the rest is elapsed time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Period {
    months: i64,
    days: i64,
    pub micros: i64,
}

impl Period {
    pub fn elapsed(duration: Duration) -> Self {
        Self { micros: micros(duration), ..Self::default() }
    }

    pub fn of(span: Span) -> Option<Self> {
        let time = span.years(0).months(0).weeks(0).days(0);
        (!span.is_negative()).then_some(Self {
            months: i64::from(span.get_years()) * 12 + i64::from(span.get_months()),
            days: i64::from(span.get_weeks()) * 7 + i64::from(span.get_days()),
            micros: micros(jiff::SignedDuration::try_from(time).ok()?.try_into().ok()?),
        })
    }

    pub fn has_date_part(&self) -> bool {
        self.months != 0 || self.days != 0
    }

    /// The period from `start` to `end`: whole days on the start's wall clock, plus the remaining elapsed time. Returns
    /// `None` unless `end` is later.
    pub fn between(start: &LocalTime, end: DbTime) -> Option<Self> {
        let end_date = start.zone.to_datetime(timestamp(end)?).date();
        let most_days = end_date.duration_since(start.wall_clock.date()).as_hours() / 24;
        (0..=most_days.max(0)).rev().filter(|_| start.instant < end).find_map(|days| {
            let whole_days = Self { days, ..Self::default() };
            let reached = whole_days.add_to(start, 1).filter(|&reached| reached <= end)?;
            Some(Self { micros: end.0 - reached.0, ..whole_days })
        })
    }

    /// Adds the period `times` times in one step, so that a short month does not shift the result. Returns `None` past
    /// the year 9999.
    pub fn add_to(&self, start: &LocalTime, times: u64) -> Option<DbTime> {
        let (times, mut time) = (i64::try_from(times).ok()?, start.instant);
        if self.has_date_part() && times > 0 {
            let span = Span::new()
                .try_months(self.months.checked_mul(times)?)
                .ok()?
                .try_days(self.days.checked_mul(times)?)
                .ok()?;
            time = resolve(&start.zone, start.wall_clock.checked_add(span).ok()?)?;
        }
        Some(DbTime(time.0.checked_add(self.micros.checked_mul(times)?)?))
            .filter(|&time| timestamp(time).is_some())
    }
}

/// Applies the steps from left to right. `None` past the year 9999.
pub(super) fn add_steps(steps: &[Period], zone: &TimeZone, start: DbTime) -> Option<DbTime> {
    steps.iter().try_fold(start, |time, step| step.add_to(&LocalTime::at(time, zone)?, 1))
}

/// Refuses a delay that ends beyond the calendar, because a timer with it would never fire.
pub(super) fn check_in_range(steps: &[Period]) -> Result<(), String> {
    let end = add_steps(steps, &TimeZone::UTC, DbTime::now());
    end.map(drop).ok_or_else(|| "it would fire after the year 9999".to_owned())
}

pub(super) fn timestamp(time: DbTime) -> Option<Timestamp> {
    Timestamp::from_microsecond(time.0).ok()
}

/// Converts a wall-clock time to an instant. A time that the zone skips becomes the end of the gap, and a time that
/// occurs twice becomes its first occurrence.
pub(super) fn resolve(zone: &TimeZone, time: DateTime) -> Option<DbTime> {
    let candidates = zone.to_ambiguous_timestamp(time);
    let earlier = candidates.earlier().ok()?;
    let is_skipped = matches!(candidates.offset(), AmbiguousOffset::Gap { .. });
    let instant = if is_skipped { zone.following(earlier).next()?.timestamp() } else { earlier };
    Some(DbTime(instant.as_microsecond()))
}

/// Whether the text starts with a number and a word, as only the simple calendar does.
pub(super) fn looks_simple(text: &str) -> bool {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    rest.len() < text.len()
        && rest.trim_start().starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.contains(['*', '?', ':'])
}

pub(super) fn parse_simple(mut text: &str) -> Result<Vec<Period>, String> {
    let mut steps = Vec::new();
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let (unit, rest) =
            rest.trim_start().split_once(char::is_whitespace).unwrap_or((rest.trim_start(), ""));
        let count: i64 = number
            .parse::<u32>()
            .map_err(|_| format!("{text:?} does not start with a whole number of up to 9 digits"))?
            .into();
        let none = Period::default();
        steps.push(match unit.to_lowercase().as_str() {
            "ms" => Period { micros: count * 1000, ..none },
            "second" | "seconds" => Period { micros: count * SECOND, ..none },
            "minute" | "minutes" => Period { micros: count * 60 * SECOND, ..none },
            "hour" | "hours" => Period { micros: count.saturating_mul(3600 * SECOND), ..none },
            "day" | "days" => Period { days: count, ..none },
            "month" | "months" => Period { months: count, ..none },
            "year" | "years" => Period { months: count * 12, ..none },
            _ => {
                return Err(format!(
                    "the unit {unit:?} is not ms, seconds, minutes, hours, days, months or years"
                ));
            }
        });
        text = rest.trim_start();
    }
    check_in_range(&steps).map(|()| steps)
}
