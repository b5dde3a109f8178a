//! Detects which form a schedule's text has, and gives all forms the same operations.

use jiff::tz::TimeZone;

use super::calendar::{self, Period};
use super::cron::{self, Crons, Dialect};
use super::iso::{self, Repetition};
use super::{Passed, find_zone};
use crate::time::DbTime;

pub(super) enum Rule {
    Cron(Crons),
    Repetition(Repetition),
    /// Fires once, after these steps from the time at which the timer was set.
    Delay(Vec<Period>),
    /// Fires once, at a time that was given in code.
    At(DbTime),
    Never,
}

impl Rule {
    /// Returns the rule with its zone, which is the given one unless the text starts with `CRON_TZ=`.
    pub fn parse(text: &str, zone: TimeZone) -> Result<(Self, TimeZone), String> {
        let (text, zone, five_fields) = match strip_keyword(text, "CRON_TZ=") {
            Some(rest) => {
                let (name, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
                (rest.trim(), find_zone(name).map_err(|error| error.to_string())?, Dialect::Unix)
            }
            None => (text, zone, Dialect::Quartz),
        };
        let rule = if text.is_empty() {
            Err("it is empty".to_owned())
        } else if let Some(interval) = strip_keyword(text, "@every") {
            iso::parse_every(interval.trim()).map(Self::Repetition)
        } else if calendar::looks_simple(text) {
            calendar::parse_simple(text).map(Self::Delay)
        } else if iso::looks_like(text) {
            iso::parse(text, &zone).map(Self::Repetition)
        } else {
            cron::parse(text, five_fields).map(Self::Cron)
        };
        Ok((rule?, zone))
    }

    pub fn is_single(&self) -> bool {
        match self {
            Self::Cron(_) | Self::Never => false,
            Self::Repetition(repetition) => repetition.is_single(),
            Self::Delay(_) | Self::At(_) => true,
        }
    }

    pub fn next(&self, zone: &TimeZone, origin: DbTime, after: DbTime) -> Option<DbTime> {
        match self {
            Self::Cron(crons) => crons.next(zone, after),
            Self::Repetition(repetition) => repetition.next(zone, origin, after),
            Self::Delay(steps) => calendar::add_steps(steps, zone, origin).filter(|&time| time > after),
            Self::At(time) => Some(*time).filter(|&time| time > after),
            Self::Never => None,
        }
    }

    pub fn align(&self, zone: &TimeZone, origin: DbTime, stored: DbTime) -> Option<DbTime> {
        match self {
            // Cron aligns only forwards, because the occurrence before the stored time has most likely fired already.
            Self::Cron(crons) => crons.next(zone, DbTime(stored.0.saturating_sub(1))),
            Self::Repetition(repetition) => repetition.nearest(zone, origin, stored),
            Self::Delay(_) | Self::At(_) | Self::Never => None,
        }
    }

    pub fn passed(&self, zone: &TimeZone, origin: DbTime, first: DbTime, until: DbTime) -> Passed {
        match self {
            Self::Cron(crons) => crons.passed(zone, first, until),
            Self::Repetition(repetition) => repetition.passed(zone, origin, first, until),
            Self::Delay(_) | Self::At(_) | Self::Never => Passed { count: 1, last: first },
        }
    }

    pub fn remaining(&self, zone: &TimeZone, origin: DbTime, after: DbTime) -> Option<u64> {
        match self {
            Self::Cron(crons) => crons.remaining(zone, after),
            Self::Repetition(repetition) => repetition.remaining(zone, origin, after),
            Self::Delay(_) | Self::At(_) | Self::Never => Some(0),
        }
    }
}

/// Strips a prefix in any letter case.
fn strip_keyword<'a>(text: &'a str, keyword: &str) -> Option<&'a str> {
    text.split_at_checked(keyword.len())
        .filter(|(start, _)| start.eq_ignore_ascii_case(keyword))
        .map(|(_, rest)| rest)
}
