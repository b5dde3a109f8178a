//! Searches for the occurrences of cron expressions.
//!
//! croner searches for one pattern. An expression becomes several patterns where it needs something that croner lacks,
//! and it fires whenever any of them matches.

mod field;
mod parse;

use croner::Cron;
use jiff::civil::date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

pub(super) use self::parse::{Dialect, parse};
use super::{Passed, calendar};
use crate::time::DbTime;

/// The limit on counting missed firings. Each takes one search, so without a limit a long downtime would stall the
/// timer thread.
const MOST_MISSED_COUNTED: usize = 1_000_000;
/// The limit on counting remaining firings. It is much lower, because they are counted again at every firing.
const MOST_REMAINING_COUNTED: usize = 1000;

/// The union of some patterns.
pub(super) struct Crons(Vec<Pattern>);

struct Pattern {
    cron: Cron,
    /// Restricts a pattern for February to leap years or to common years, in which `L-n` is a different day.
    in_leap_years: Option<bool>,
    has_year_field: bool,
    /// True if the minute or hour field has `*`. The pattern then fires whenever the clock matches, even in a repeated
    /// hour. Otherwise each matching time fires once.
    follows_elapsed_time: bool,
}

impl Crons {
    pub fn next(&self, zone: &TimeZone, after: DbTime) -> Option<DbTime> {
        let whole_second = DbTime(after.0.checked_sub(after.0.rem_euclid(1_000_000))?);
        let after = calendar::timestamp(whole_second)?;
        self.0.iter().filter_map(|pattern| pattern.next(zone, after)).min()
    }

    pub fn passed(&self, zone: &TimeZone, first: DbTime, until: DbTime) -> Passed {
        let times = self.times_after(zone, first).take_while(|&time| time <= until);
        let (count, last) =
            times.take(MOST_MISSED_COUNTED - 1).fold((1, first), |(count, _), time| (count + 1, time));
        let last = if count == MOST_MISSED_COUNTED { self.last_until(zone, last, until) } else { last };
        Passed { count: count as u64, last }
    }

    /// Counts the firings after `after`. Returns `None` if they have no end, or are too many to count.
    pub fn remaining(&self, zone: &TimeZone, after: DbTime) -> Option<u64> {
        let can_end = self.0.iter().all(|pattern| pattern.has_year_field);
        let count =
            can_end.then(|| self.times_after(zone, after).take(MOST_REMAINING_COUNTED + 1).count())?;
        (count <= MOST_REMAINING_COUNTED).then_some(count as u64)
    }

    fn times_after(&self, zone: &TimeZone, after: DbTime) -> impl Iterator<Item = DbTime> {
        std::iter::successors(self.next(zone, after), move |&last| self.next(zone, last))
    }

    /// Finds the last occurrence up to `until` by bisection, starting from one that is known.
    fn last_until(&self, zone: &TimeZone, mut known: DbTime, mut until: DbTime) -> DbTime {
        while known < until {
            let middle = DbTime(known.0 + (until.0 - known.0) / 2);
            match self.next(zone, middle).filter(|&time| time <= until) {
                Some(time) => known = time,
                None => until = middle,
            }
        }
        known
    }
}

impl Pattern {
    fn next(&self, zone: &TimeZone, after: Timestamp) -> Option<DbTime> {
        if self.follows_elapsed_time {
            let found = self.search(zone, &after.to_zoned_datetime(zone.clone()))?;
            return Some(DbTime(found.timestamp().as_microsecond()));
        }
        // Search for fixed times on a clock without daylight saving, and then convert them to the zone as for every
        // other schedule. croner's own handling of gaps drops the firing when a zone skips a whole day.
        let mut wall_clock =
            TimeZone::UTC.to_timestamp(zone.to_datetime(after)).ok()?.to_zoned_datetime(TimeZone::UTC);
        loop {
            wall_clock = self.search(&TimeZone::UTC, &wall_clock)?;
            let time = calendar::resolve(zone, TimeZone::UTC.to_datetime(wall_clock.timestamp()))?;
            if time.0 > after.as_microsecond() {
                return Some(time);
            }
        }
    }

    fn search(&self, zone: &TimeZone, after: &ZonedDateTime) -> Option<ZonedDateTime> {
        let mut found = self.cron.find_next_occurrence(after, false).ok()?;
        while self.in_leap_years.is_some_and(|wanted| wanted != found.date().in_leap_year()) {
            let after_february = zone.to_timestamp(date(found.year(), 6, 1).into()).ok()?;
            found = self
                .cron
                .find_next_occurrence(&after_february.to_zoned_datetime(zone.clone()), false)
                .ok()?;
        }
        Some(found)
    }
}
