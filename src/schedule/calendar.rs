//! Calendar arithmetic across clock changes, and WebSphere's simple calendar. jiff's types stay in this module's parent.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Span, Timestamp};

use crate::time::{DbTime, micros};

const SECOND: i64 = 1_000_000;

/// Months and days follow the wall clock, and the rest is elapsed time.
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
        Some(Self {
            months: i64::from(span.get_years()) * 12 + i64::from(span.get_months()),
            days: i64::from(span.get_weeks()) * 7 + i64::from(span.get_days()),
            micros: micros(jiff::SignedDuration::try_from(time).ok()?.try_into().ok()?),
        })
        .filter(|_| !span.is_negative())
    }

    pub fn has_date_part(&self) -> bool {
        self.months != 0 || self.days != 0
    }

    /// `None` past the year 9999.
    pub fn add_to(&self, zone: &TimeZone, mut time: DbTime, times: u64) -> Option<DbTime> {
        let times = i64::try_from(times).ok()?;
        if self.has_date_part() && times > 0 {
            let span = Span::new()
                .try_months(self.months.checked_mul(times)?)
                .ok()?
                .try_days(self.days.checked_mul(times)?)
                .ok()?;
            time = on_the_wall(zone, zone.to_datetime(timestamp(time)?).checked_add(span).ok()?)?;
        }
        Some(DbTime(time.0.checked_add(self.micros.checked_mul(times)?)?))
            .filter(|&time| timestamp(time).is_some())
    }
}

pub(super) fn timestamp(time: DbTime) -> Option<Timestamp> {
    Timestamp::from_microsecond(time.0).ok()
}

/// A wall-clock time that is skipped is reached when the gap ends. One that repeats is reached the first time.
pub(super) fn on_the_wall(zone: &TimeZone, time: DateTime) -> Option<DbTime> {
    let candidates = zone.to_ambiguous_timestamp(time);
    let earlier = candidates.earlier().ok()?;
    let is_skipped = matches!(candidates.offset(), AmbiguousOffset::Gap { .. });
    let instant = if is_skipped { zone.following(earlier).next()?.timestamp() } else { earlier };
    Some(DbTime(instant.as_microsecond()))
}

/// A number and then a word, which neither a cron's seconds nor a date can be.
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
    match steps.iter().try_fold(DbTime::now(), |time, step| step.add_to(&TimeZone::UTC, time, 1)) {
        Some(_) => Ok(steps),
        None => Err("it would fire after the year 9999".to_owned()),
    }
}
