//! ISO 8601 instants, durations and repetitions.
//!
//! Each occurrence is a multiple of the period from the start, so a month end does not drift after February.

use std::ops::Range;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use super::calendar::{self, Period};
use super::{Passed, SHORTEST_INTERVAL};
use crate::time::{DbTime, micros};

/// More occurrences than fit before the year 9999.
const ENDLESS: u64 = 1 << 49;

#[derive(Clone)]
pub(super) struct Repetition {
    /// The first occurrence. Without it, that is one period after the timer is set.
    start: Option<Point>,
    period: Period,
    count: Option<u64>,
    end: Option<Point>,
}

#[derive(Clone, Copy)]
enum Point {
    Exact(DbTime),
    /// Written without an offset, so it is in the schedule's zone.
    OnTheWall(DateTime),
}

impl Point {
    fn in_zone(self, zone: &TimeZone) -> Option<DbTime> {
        match self {
            Self::Exact(time) => Some(time),
            Self::OnTheWall(time) => calendar::on_the_wall(zone, time),
        }
    }
}

impl Repetition {
    pub fn of(period: Period, count: Option<u64>) -> Self {
        Self { start: None, period, count, end: None }
    }

    pub fn once_at(time: DbTime) -> Self {
        Self { start: Some(Point::Exact(time)), ..Self::of(Period::default(), Some(1)) }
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

    /// Counted from 0.
    fn occurrence(&self, zone: &TimeZone, origin: DbTime, index: u64) -> Option<DbTime> {
        let time = match self.start {
            Some(start) => self.period.add_to(zone, start.in_zone(zone)?, index)?,
            None => self.period.add_to(zone, origin, index + 1)?,
        };
        let is_within = self.count.is_none_or(|count| index < count)
            && self.end.is_none_or(|end| Some(time) <= end.in_zone(zone));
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

pub(super) fn parse(text: &str) -> Result<Repetition, String> {
    let is_period = |part: &str| part.starts_with(['P', 'p']);
    let Some(rest) = text.strip_prefix(['R', 'r']) else {
        return Ok(match is_period(text) {
            true => Repetition::of(period(text)?, Some(1)),
            false => Repetition { start: Some(point(text)?), ..Repetition::of(Period::default(), Some(1)) },
        });
    };
    let parts: Vec<_> = rest.split('/').map(str::trim).collect();
    let count = match (parts[0], parts[0].parse()) {
        ("", _) => None,
        (_, Ok(count @ 1..)) => Some(count),
        (count, _) => return Err(format!("the count {count:?} is not a whole number from 1 up")),
    };
    let repetition = match parts[1..] {
        [every] => Repetition::of(period(every)?, count),
        [every, end] if is_period(every) => {
            Repetition { end: Some(point(end)?), ..Repetition::of(period(every)?, count) }
        }
        [start, every] => Repetition { start: Some(point(start)?), ..Repetition::of(period(every)?, count) },
        _ => return Err("a repetition is R[n]/duration, R[n]/start/duration or R[n]/duration/end".to_owned()),
    };
    if !repetition.period.has_date_part() && repetition.period.micros < micros(SHORTEST_INTERVAL) {
        return Err("the duration of a repetition must be a millisecond or more".to_owned());
    }
    Ok(repetition)
}

fn period(text: &str) -> Result<Period, String> {
    let period = text.parse::<Span>().ok().and_then(Period::of).filter(|_| text.starts_with(['P', 'p']));
    let period = period.ok_or_else(|| format!("the duration {text:?} is not like PT30S, P2D or P1M"))?;
    period
        .add_to(&TimeZone::UTC, DbTime::now(), 1)
        .map(|_| period)
        .ok_or("it would fire after the year 9999".to_owned())
}

fn point(text: &str) -> Result<Point, String> {
    match (text.parse::<Timestamp>(), text.parse::<DateTime>()) {
        (Ok(exact), _) => {
            Ok(Point::Exact(DbTime(exact.as_microsecond() + i64::from(exact.subsec_nanosecond() % 1000 > 0))))
        }
        (_, Ok(on_the_wall)) => Ok(Point::OnTheWall(on_the_wall)),
        (_, Err(error)) => Err(format!("the instant {text:?} is not like 2040-01-31T09:00:00Z ({error})")),
    }
}
