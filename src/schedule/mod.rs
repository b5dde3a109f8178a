//! When timers fire: cron, ISO 8601 and the simple calendar, in a time zone. Everything here is a pure function.

mod calendar;
mod cron;
mod instant;
mod iso;
mod rule;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize};

use self::calendar::Period;
pub use self::instant::parse_instant;
use self::iso::Repetition;
use self::rule::Rule;
use crate::error::{Error, Result};
use crate::time::{DbTime, LONGEST_DELAY, format_duration};

const MAX_BYTES: usize = 8 << 10;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// When a timer fires.
///
/// | Form | Example |
/// |---|---|
/// | Cron with six fields and an optional year, joined by `\|` | `0 30 9 ? * MON-FRI` |
/// | Unix cron | `unix:30 9 * * 1-5`, `CRON_TZ=Asia/Tokyo 30 9 * * 1-5` |
/// | A shorthand | `@daily`, `@every 5m` |
/// | An ISO 8601 instant, duration or repetition | `2040-01-31T09:00:00Z`, `PT1H`, `R5/PT10M` |
/// | The simple calendar | `1months 2days` |
///
/// ```
/// let schedule = "0 30 9 ? * MON-FRI".parse::<fusee::Schedule>()?.in_zone("Europe/Berlin")?;
/// let first = schedule.occurrences("2027-01-01T12:00:00Z".parse().unwrap()).next().unwrap();
/// assert_eq!(first.to_rfc3339(), "2027-01-04T09:30:00+01:00");
/// # Ok::<(), fusee::Error>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "StoredSchedule", try_from = "StoredSchedule")]
pub struct Schedule(Form);

/// A schedule's representation. Delays and intervals need no allocation, because an instance may hold millions of them
/// in memory.
#[derive(Clone)]
enum Form {
    After(Duration),
    Every(Duration),
    Parsed(Arc<Parsed>),
    /// A stored schedule that this instance cannot parse. It has no occurrences, and is written back unchanged.
    Faulty(Arc<Faulty>),
}

struct Parsed {
    text: String,
    zone: TimeZone,
    rule: Rule,
}

struct Faulty {
    written: StoredSchedule,
    cause: String,
}

/// The serialized form of a schedule.
#[derive(Serialize, Deserialize)]
struct StoredSchedule {
    expression: String,
    zone: String,
}

/// The occurrences in a span of time.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Passed {
    pub count: u64,
    pub last: DbTime,
}

impl Schedule {
    /// Fires once, after this delay. The limit is 1000 years.
    pub fn after(delay: Duration) -> Self {
        Self(Form::After(delay.min(LONGEST_DELAY)))
    }

    /// Fires once, at this time. If the time has passed, it fires at once.
    pub fn at(time: DateTime<Utc>) -> Self {
        Self::of(time.to_rfc3339(), TimeZone::UTC, Rule::At(DbTime::at_or_after(time)))
    }

    /// Fires repeatedly at this interval, starting one interval from when the timer is set. The minimum is a
    /// millisecond.
    pub fn every(interval: Duration) -> Self {
        Self(Form::Every(interval.clamp(SHORTEST_INTERVAL, LONGEST_DELAY)))
    }

    /// The same schedule in an IANA zone such as `Europe/Berlin`. The default is UTC.
    ///
    /// A zone that the expression names itself, with `CRON_TZ=` or a `[Zone]` suffix, takes precedence.
    pub fn in_zone(self, zone: &str) -> Result<Self> {
        let zone = find_zone(zone)?;
        match &self.0 {
            Form::After(_) | Form::Every(_) => Ok(self),
            Form::Parsed(parsed) if let Rule::At(time) = parsed.rule => {
                Ok(Self::of(parsed.text.clone(), zone, Rule::At(time)))
            }
            Form::Parsed(_) | Form::Faulty(_) => Self::parse(&self.to_string(), zone),
        }
    }

    /// The name of the schedule's time zone.
    pub fn zone(&self) -> &str {
        match &self.0 {
            Form::Parsed(parsed) => parsed.zone.iana_name().unwrap_or("UTC"),
            Form::Faulty(faulty) => &faulty.written.zone,
            Form::After(_) | Form::Every(_) => "UTC",
        }
    }

    /// The times after `start` at which a timer set at `start` would fire, each with its zone's offset.
    pub fn occurrences(&self, start: DateTime<Utc>) -> impl Iterator<Item = DateTime<chrono::FixedOffset>> {
        let origin = DbTime(start.timestamp_micros());
        std::iter::successors(self.next(origin, origin), move |&last| self.next(origin, last)).map(|time| {
            let offset = match (&self.0, calendar::timestamp(time)) {
                (Form::Parsed(parsed), Some(timestamp)) => parsed.zone.to_offset(timestamp).seconds(),
                _ => 0,
            };
            time.to_utc()
                .with_timezone(&chrono::FixedOffset::east_opt(offset).unwrap_or(chrono::Offset::fix(&Utc)))
        })
    }

    /// The reason why this instance cannot parse the stored schedule, or `None` if it is valid.
    pub(crate) fn fault(&self) -> Option<&str> {
        match &self.0 {
            Form::Faulty(faulty) => Some(&faulty.cause),
            _ => None,
        }
    }

    /// The first firing of a timer that is set now. A one-off schedule is due even if its time has passed.
    pub(crate) fn first(&self, now: DbTime) -> Option<DbTime> {
        match &self.0 {
            Form::After(delay) | Form::Every(delay) => Some(now + *delay),
            _ => self.with_rule(|rule, zone| {
                rule.next(zone, now, if rule.is_single() { DbTime(i64::MIN) } else { now })
            }),
        }
    }

    /// The first firing of a task that gets this schedule now.
    ///
    /// A time in the past is skipped. Otherwise an old line in the settings would fire on every new database. The
    /// exception is [`Schedule::at`], which promises to fire however late.
    pub(crate) fn first_of_task(&self, now: DbTime) -> Option<DbTime> {
        self.first(now).filter(|&first| first >= now || self.with_rule(|rule, _| matches!(rule, Rule::At(_))))
    }

    /// The first occurrence after `after`, for a timer that was set at `origin`.
    pub(crate) fn next(&self, origin: DbTime, after: DbTime) -> Option<DbTime> {
        self.with_rule(|rule, zone| rule.next(zone, origin, after))
    }

    /// Maps a stored due time to the schedule's matching occurrence. The two differ if the zone's rules, or the parsing
    /// of the expression, have changed since the time was stored.
    pub(crate) fn align(&self, origin: DbTime, stored: DbTime) -> DbTime {
        self.with_rule(|rule, zone| rule.align(zone, origin, stored)).unwrap_or(stored)
    }

    /// The occurrences from `first` up to and including `until`. `first` must itself be an occurrence.
    pub(crate) fn passed(&self, origin: DbTime, first: DbTime, until: DbTime) -> Passed {
        self.with_rule(|rule, zone| rule.passed(zone, origin, first, until))
    }

    /// How many occurrences follow this one, or `None` if they have no end.
    pub(crate) fn remaining(&self, origin: DbTime, after: DbTime) -> Option<u64> {
        self.with_rule(|rule, zone| rule.remaining(zone, origin, after))
    }

    /// Deserializes a stored schedule, and marks it as faulty if it cannot be parsed. Returning an error would break
    /// every listing that includes the row, and leave no way to repair it.
    pub(crate) fn deserialize_stored<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = StoredSchedule::deserialize(deserializer)?;
        let read = written.read();
        Ok(read
            .unwrap_or_else(|error| Self(Form::Faulty(Faulty { written, cause: error.to_string() }.into()))))
    }

    fn of(text: String, zone: TimeZone, rule: Rule) -> Self {
        Self(Form::Parsed(Parsed { text, zone, rule }.into()))
    }

    fn parse(text: &str, zone: TimeZone) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(Error::Invalid("the schedule is over the limit of 8 KiB".to_owned()));
        }
        let text = text.trim();
        let (rule, zone) = Rule::parse(text, zone)
            .map_err(|cause| Error::Invalid(format!("the schedule {text:?} is refused: {cause}")))?;
        Ok(Self::of(text.to_owned(), zone, rule))
    }

    fn with_rule<T>(&self, read: impl FnOnce(&Rule, &TimeZone) -> T) -> T {
        let elapsed =
            |period: &Duration, count| Rule::Repetition(Repetition::of(Period::elapsed(*period), count));
        match &self.0 {
            Form::After(delay) => read(&elapsed(delay, Some(1)), &TimeZone::UTC),
            Form::Every(interval) => read(&elapsed(interval, None), &TimeZone::UTC),
            Form::Parsed(parsed) => read(&parsed.rule, &parsed.zone),
            Form::Faulty(_) => read(&Rule::Never, &TimeZone::UTC),
        }
    }
}

/// Looks a zone up in the system's rules, or in the bundled ones where the system has none.
pub(crate) fn find_zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name.trim()).map_err(|_| {
        Error::Invalid(format!("{name:?} is not an IANA time zone, such as Europe/Berlin or UTC"))
    })
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, TimeZone::UTC)
    }
}

/// The expression, without the zone.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::After(delay) => f.write_str(&format_duration(*delay)),
            Form::Every(interval) => write!(f, "R/{}", format_duration(*interval)),
            Form::Parsed(parsed) => f.write_str(&parsed.text),
            Form::Faulty(faulty) => f.write_str(&faulty.written.expression),
        }
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} in {}", self.zone())
    }
}

/// Two schedules are equal if they have the same expression and zone.
impl PartialEq for Schedule {
    fn eq(&self, other: &Self) -> bool {
        self.zone() == other.zone() && self.to_string() == other.to_string()
    }
}

impl From<Schedule> for StoredSchedule {
    fn from(schedule: Schedule) -> Self {
        Self { expression: schedule.to_string(), zone: schedule.zone().to_owned() }
    }
}

impl TryFrom<StoredSchedule> for Schedule {
    type Error = Error;

    fn try_from(written: StoredSchedule) -> Result<Self> {
        written.read()
    }
}

impl StoredSchedule {
    fn read(&self) -> Result<Schedule> {
        Schedule::parse(&self.expression, find_zone(&self.zone)?)
    }
}
