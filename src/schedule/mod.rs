//! When timers fire: cron, ISO 8601 and the simple calendar, in a time zone. Everything here is a pure function.

mod calendar;
mod cron;
mod iso;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use self::calendar::Period;
use self::cron::Crons;
use self::iso::Repetition;
use crate::error::{Error, Result};
use crate::time::{DbTime, LONGEST_DELAY, format_duration};

const MAX_BYTES: usize = 8 << 10;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// When a timer fires.
///
/// | Form | Example |
/// |---|---|
/// | Cron with six fields, joined by `\|` | `0 30 9 ? * MON-FRI` |
/// | Unix cron | `unix:30 9 * * 1-5` |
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
#[serde(into = "Written", try_from = "Written")]
pub struct Schedule(Form);

/// The plainest two need no allocation, because an instance may hold millions of them.
#[derive(Clone)]
enum Form {
    After(Duration),
    Every(Duration),
    Parsed(Arc<Parsed>),
}

struct Parsed {
    text: String,
    zone: TimeZone,
    rule: Rule,
}

#[derive(Clone)]
enum Rule {
    Cron(Crons),
    Repetition(Repetition),
    /// Fires once, after these steps from the start.
    Delay(Vec<Period>),
}

#[derive(Serialize, Deserialize)]
struct Written {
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
    /// Once, after this long. The limit is 1000 years.
    pub fn after(delay: Duration) -> Self {
        Self(Form::After(delay.min(LONGEST_DELAY)))
    }

    /// Once, at this time. If that has passed, it fires at once.
    pub fn at(time: DateTime<Utc>) -> Self {
        let rule = Rule::Repetition(Repetition::once_at(DbTime::at_or_after(time)));
        Self(Form::Parsed(Parsed { text: time.to_rfc3339(), zone: TimeZone::UTC, rule }.into()))
    }

    /// For ever, this far apart, and first after one interval. The least is a millisecond.
    pub fn every(interval: Duration) -> Self {
        Self(Form::Every(interval.clamp(SHORTEST_INTERVAL, LONGEST_DELAY)))
    }

    /// The same schedule in an IANA zone such as `Europe/Berlin`. The default is UTC.
    pub fn in_zone(self, zone: &str) -> Result<Self> {
        let zone = find_zone(zone)?;
        Ok(match self.0 {
            Form::Parsed(parsed) => Self(Form::Parsed(
                Parsed { text: parsed.text.clone(), zone, rule: parsed.rule.clone() }.into(),
            )),
            elapsed_time => Self(elapsed_time),
        })
    }

    /// The name of its zone.
    pub fn zone(&self) -> &str {
        match &self.0 {
            Form::Parsed(parsed) => parsed.zone.iana_name().unwrap_or("UTC"),
            _ => "UTC",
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

    /// The first firing of a timer that is set now. A single one is due even if its time has passed.
    pub(crate) fn first(&self, now: DbTime) -> Option<DbTime> {
        let is_single = match &self.0 {
            Form::After(delay) | Form::Every(delay) => return Some(now + *delay),
            Form::Parsed(parsed) => match &parsed.rule {
                Rule::Cron(_) => false,
                Rule::Repetition(repetition) => repetition.is_single(),
                Rule::Delay(_) => true,
            },
        };
        self.next(now, if is_single { DbTime(i64::MIN) } else { now })
    }

    /// The first occurrence after `after`, for a timer that was set at `origin`.
    pub(crate) fn next(&self, origin: DbTime, after: DbTime) -> Option<DbTime> {
        self.with_rule(|rule, zone| match rule {
            Rule::Cron(crons) => crons.next(zone, after),
            Rule::Repetition(repetition) => repetition.next(zone, origin, after),
            Rule::Delay(steps) => steps
                .iter()
                .try_fold(origin, |time, step| step.add_to(zone, time, 1))
                .filter(|&time| time > after),
        })
    }

    /// The occurrences from `first`, which is one, up to and including `until`.
    pub(crate) fn passed(&self, origin: DbTime, first: DbTime, until: DbTime) -> Passed {
        self.with_rule(|rule, zone| match rule {
            Rule::Cron(crons) => crons.passed(zone, first, until),
            Rule::Repetition(repetition) => repetition.passed(zone, origin, first, until),
            Rule::Delay(_) => Passed { count: 1, last: first },
        })
    }

    /// How many occurrences follow this one, or `None` if they have no end.
    pub(crate) fn remaining(&self, origin: DbTime, after: DbTime) -> Option<u64> {
        self.with_rule(|rule, zone| match rule {
            Rule::Cron(_) => None,
            Rule::Repetition(repetition) => repetition.remaining(zone, origin, after),
            Rule::Delay(_) => Some(0),
        })
    }

    fn with_rule<T>(&self, read: impl FnOnce(&Rule, &TimeZone) -> T) -> T {
        let elapsed =
            |period: &Duration, count| Rule::Repetition(Repetition::of(Period::elapsed(*period), count));
        match &self.0 {
            Form::After(delay) => read(&elapsed(delay, Some(1)), &TimeZone::UTC),
            Form::Every(interval) => read(&elapsed(interval, None), &TimeZone::UTC),
            Form::Parsed(parsed) => read(&parsed.rule, &parsed.zone),
        }
    }
}

/// By the system's rules, or by the bundled ones where it has none.
pub(crate) fn find_zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name.trim()).map_err(|_| {
        Error::Invalid(format!("{name:?} is not an IANA time zone, such as Europe/Berlin or UTC"))
    })
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(Error::Invalid("the schedule is over the limit of 8 KiB".to_owned()));
        }
        let text = text.trim();
        let rule = if text.is_empty() {
            Err("it is empty".to_owned())
        } else if calendar::looks_simple(text) {
            calendar::parse_simple(text).map(Rule::Delay)
        } else if iso::looks_like(text) {
            iso::parse(text).map(Rule::Repetition)
        } else {
            cron::parse(text).map(Rule::Cron)
        };
        let rule =
            rule.map_err(|cause| Error::Invalid(format!("the schedule {text:?} is refused: {cause}")))?;
        Ok(Self(Form::Parsed(Parsed { text: text.to_owned(), zone: TimeZone::UTC, rule }.into())))
    }
}

/// The expression, without the zone.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::After(delay) => f.write_str(&format_duration(*delay)),
            Form::Every(interval) => write!(f, "R/{}", format_duration(*interval)),
            Form::Parsed(parsed) => f.write_str(&parsed.text),
        }
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} in {}", self.zone())
    }
}

/// Whether they are written alike.
impl PartialEq for Schedule {
    fn eq(&self, other: &Self) -> bool {
        self.zone() == other.zone() && self.to_string() == other.to_string()
    }
}

impl From<Schedule> for Written {
    fn from(schedule: Schedule) -> Self {
        Self { expression: schedule.to_string(), zone: schedule.zone().to_owned() }
    }
}

impl TryFrom<Written> for Schedule {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        written.expression.parse::<Self>()?.in_zone(&written.zone)
    }
}
