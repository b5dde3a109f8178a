//! ISO 8601 instants, durations and repetitions.
//!
//! Each occurrence is a multiple of the period from the start, so a month end does not drift after February.

use std::ops::Range;

use jiff::Span;
use jiff::tz::TimeZone;

use super::calendar::{self, LocalTime, Period};
use super::{Passed, SHORTEST_INTERVAL, instant};
use crate::time::{DbTime, micros};

/// The search limit for a repetition without a count. It is more occurrences than can fit before the year 9999.
const ENDLESS: u64 = 1 << 49;

pub(super) struct Repetition {
    /// The first occurrence. With `None`, the first occurrence is one period after the timer is set.
    start: Option<LocalTime>,
    period: Period,
    count: Option<u64>,
    end: Option<DbTime>,
}

impl Repetition {
    pub fn of(period: Period, count: Option<u64>) -> Self {
        Self { start: None, period, count, end: None }
    }

    pub fn is_single(&self) -> bool {
        self.count == Some(1) && self.end.is_none()
    }

    pub fn next(&self, zone: &TimeZone, origin: DbTime, after: DbTime) -> Option<DbTime> {
        self.occurrence(zone, origin, self.count_until(zone, origin, after))
    }

    pub fn passed(&self, zone: &TimeZone, origin: DbTime, first: DbTime, until: DbTime) -> Passed {
        let [before, through] =
            [DbTime(first.0 - 1), until.max(first)].map(|time| self.count_until(zone, origin, time));
        Passed {
            count: (through - before).max(1),
            last: self.occurrence(zone, origin, through.saturating_sub(1)).unwrap_or(first),
        }
    }

    pub fn remaining(&self, zone: &TimeZone, origin: DbTime, after: DbTime) -> Option<u64> {
        let has_end = self.count.is_some() || self.end.is_some();
        has_end
            .then(|| self.count_until(zone, origin, DbTime(i64::MAX)) - self.count_until(zone, origin, after))
    }

    /// The occurrence that is closest to a time, on either side of it.
    pub fn nearest(&self, zone: &TimeZone, origin: DbTime, time: DbTime) -> Option<DbTime> {
        let later = self.count_until(zone, origin, time);
        let candidates =
            (later.saturating_sub(1)..=later).filter_map(|index| self.occurrence(zone, origin, index));
        candidates.min_by_key(|candidate| candidate.0.abs_diff(time.0))
    }

    /// The occurrence with this index, counted from 0.
    fn occurrence(&self, zone: &TimeZone, origin: DbTime, index: u64) -> Option<DbTime> {
        let time = match &self.start {
            Some(start) => self.period.add_to(start, index)?,
            None => self.period.add_to(&LocalTime::at(origin, zone)?, index + 1)?,
        };
        let is_within =
            self.count.is_none_or(|count| index < count) && self.end.is_none_or(|end| time <= end);
        is_within.then_some(time)
    }

    /// How many occurrences are at or before a time, by bisection.
    fn count_until(&self, zone: &TimeZone, origin: DbTime, time: DbTime) -> u64 {
        let Range { start: mut low, end: mut high } = 0..self.count.unwrap_or(ENDLESS).min(ENDLESS);
        while low < high {
            let middle = low.midpoint(high);
            match self.occurrence(zone, origin, middle) {
                Some(occurrence) if occurrence <= time => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }
}

pub(super) fn looks_like(text: &str) -> bool {
    let is_date = text.bytes().take(4).filter(u8::is_ascii_digit).count() == 4;
    is_date || text.starts_with(['P', 'p', 'R', 'r'])
}

/// Reads an instant, a duration or a repetition. `zone` is the schedule's.
pub(super) fn parse(text: &str, zone: &TimeZone) -> Result<Repetition, String> {
    let instant = |text| instant::parse(text, Some(zone));
    let starting = |start, period, count| Repetition { start: Some(start), ..Repetition::of(period, count) };
    let Some(rest) = text.strip_prefix(['R', 'r']) else {
        return Ok(match is_duration(text) {
            true => Repetition::of(duration(text)?, Some(1)),
            false => starting(instant(text)?, Period::default(), Some(1)),
        });
    };
    let parts = split_parts(rest);
    let count = match (parts[0], parts[0].parse()) {
        ("", _) => None,
        (_, Ok(count @ 1..)) => Some(count),
        (count, _) => return Err(format!("the count {count:?} is not a whole number from 1 up")),
    };
    check_interval(match parts[1..] {
        [every] => Repetition::of(duration(every)?, count),
        [every, end] if is_duration(every) => {
            Repetition { end: Some(instant(end)?.instant), ..Repetition::of(duration(every)?, count) }
        }
        [start, every] if is_duration(every) => starting(instant(start)?, duration(every)?, count),
        [start, end] => {
            let start = instant(start)?;
            let end = instant::parse(end, Some(&start.zone))?.instant;
            let period = Period::between(&start, end).ok_or("its end is not after its start")?;
            starting(start, period, count)
        }
        _ => {
            let forms = "R[n]/duration, R[n]/start/duration, R[n]/start/end or R[n]/duration/end";
            return Err(format!("a repetition is {forms}"));
        }
    })
}

/// Reads what follows `@every`: a duration in the short form (`1h30m`) or in ISO 8601.
pub(super) fn parse_every(text: &str) -> Result<Repetition, String> {
    check_interval(Repetition::of(period(text, "5m, 1h30m or 2d")?, None))
}

/// Splits at each `/` outside brackets, because the name of a zone has slashes too.
fn split_parts(text: &str) -> Vec<&str> {
    let mut is_in_brackets = false;
    let is_separator = |c| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        c == '/' && !is_in_brackets
    };
    text.split(is_separator).map(str::trim).collect()
}

fn check_interval(repetition: Repetition) -> Result<Repetition, String> {
    if !repetition.period.has_date_part() && repetition.period.micros < micros(SHORTEST_INTERVAL) {
        return Err("the duration of a repetition must be a millisecond or more".to_owned());
    }
    Ok(repetition)
}

fn is_duration(text: &str) -> bool {
    text.starts_with(['P', 'p'])
}

fn duration(text: &str) -> Result<Period, String> {
    const EXAMPLES: &str = "PT30S, P2D or P1M";
    if is_duration(text) { period(text, EXAMPLES) } else { Err(not_a_duration(text, EXAMPLES)) }
}

fn period(text: &str, examples: &str) -> Result<Period, String> {
    let period =
        text.parse::<Span>().ok().and_then(Period::of).ok_or_else(|| not_a_duration(text, examples))?;
    calendar::check_in_range(&[period]).map(|()| period)
}

fn not_a_duration(text: &str, examples: &str) -> String {
    format!("the duration {text:?} is not like {examples}")
}
