//! Times as they are stored, and lengths of time as people write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, Utc};
use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The longest delay, a thousand years. Adding it cannot overflow a stored time or an `Instant`.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);

/// A reading of the database's clock, in microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct DbTime(pub i64);

impl DbTime {
    /// The due time of a workflow that waits without a time limit. No date is as late.
    pub const NEVER: Self = Self(9_000_000_000_000_000_000);
    /// What users are shown in place of [`Self::NEVER`]: the last second that RFC 3339 can write.
    const END_OF_9999: Self = Self(253_402_300_799_000_000);

    /// The current time by this machine's clock.
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as i64))
    }

    /// Converts a time, rounding up to a whole microsecond so that no timer fires early.
    pub fn at_or_after(time: DateTime<Utc>) -> Self {
        Self(time.timestamp_micros() + i64::from(!time.timestamp_subsec_nanos().is_multiple_of(1000)))
    }

    pub fn to_utc(self) -> DateTime<Utc> {
        let time = if self == Self::NEVER { Self::END_OF_9999 } else { self };
        DateTime::from_timestamp_micros(time.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }

    /// The time from `earlier` to `self`, or zero if `self` is not later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// The source of the current time for SQLite and for timers in memory.
#[derive(Clone, Default)]
pub(crate) enum Clock {
    #[default]
    System,
    /// The test kit's clock, which moves only when the test sets it. No thread may wait on it, so the test's own thread
    /// does all the work.
    #[cfg_attr(not(feature = "test-kit"), expect(dead_code))]
    Stopped(Arc<AtomicI64>),
}

impl Clock {
    pub fn now(&self) -> DbTime {
        match self {
            Self::System => DbTime::now(),
            Self::Stopped(micros) => DbTime(micros.load(SeqCst)),
        }
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped(_))
    }

    /// Estimates the current time from the reading `then`, which was received by `instant`. The estimate is never ahead
    /// of the clock that gave the reading.
    pub fn going_on_from(&self, (then, instant): (DbTime, Instant)) -> DbTime {
        if self.is_stopped() { self.now() } else { then + instant.elapsed() }
    }
}

impl std::ops::Add<Duration> for DbTime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

/// Converts a duration to microseconds, rounding up so that no delay is cut short.
pub(crate) fn micros(duration: Duration) -> i64 {
    let duration = duration.min(LONGEST_DELAY);
    duration.as_secs() as i64 * 1_000_000 + i64::from(duration.subsec_nanos().div_ceil(1000))
}

/// Reads an ISO 8601 duration (`PT1M30S`, `P2D`) or its short form (`1m 30s`, `2d`).
///
/// A day is 24 hours. Months and years have no fixed length, and are refused.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let refuse = |cause: &str| Error::Invalid(format!("{text:?} {cause}"));
    let span: Span =
        text.trim().parse().map_err(|_| refuse("is not a duration such as PT30S, PT5M or P2D"))?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| {
        refuse("counts months or years, which have no fixed length: use days (P30D), or PT1M for a minute")
    })?;
    match Duration::try_from(signed) {
        Ok(duration) if duration <= LONGEST_DELAY => Ok(duration),
        Ok(_) => Err(refuse("is more than 1000 years")),
        Err(_) => Err(refuse("is negative")),
    }
}

/// Formats a duration in ISO 8601, which [`parse_duration`] reads back.
pub(crate) fn format_duration(duration: Duration) -> String {
    SignedDuration::try_from(duration.min(LONGEST_DELAY)).unwrap_or(SignedDuration::MAX).to_string()
}

/// Serializes a duration as ISO 8601 text, for use with `#[serde(with)]`.
pub(crate) mod duration_as_text {
    use serde::de::Error as _;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        format_duration(*duration).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_forms() {
        for (text, millis) in
            [("PT1M30S", 90_000), ("pt0.25s", 250), ("P2D", 172_800_000), (" 1m 30s ", 90_000)]
        {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
    }

    #[test]
    fn names_the_cause_of_a_refusal() {
        for (text, cause) in
            [("30", "such as"), ("P1M", "months"), ("-PT1S", "negative"), ("P400000D", "1000")]
        {
            assert!(parse_duration(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
