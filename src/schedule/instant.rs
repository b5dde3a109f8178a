//! Reads an ISO 8601 instant with its RFC 9557 `[Zone]` suffix, and decides whose wall clock it is on.

use chrono::{DateTime, Utc};
use jiff::fmt::temporal::{Pieces, PiecesOffset};
use jiff::tz::TimeZone;

use super::calendar::{self, LocalTime};
use crate::error::{Error, Result};
use crate::time::DbTime;

/// Reads an ISO 8601 date and time that has an offset, a `[Zone]` suffix or both.
///
/// An unknown zone is an error, and so is an offset that contradicts the zone. As in a [`Schedule`](crate::Schedule), a
/// time that the zone skips means the end of the gap, and a time that occurs twice means its first occurrence.
///
/// ```
/// let time = fusee::parse_instant("2030-01-01T10:00:00[America/New_York]")?;
/// assert_eq!(time, fusee::parse_instant("2030-01-01T15:00:00Z")?);
/// # Ok::<(), fusee::Error>(())
/// ```
pub fn parse_instant(text: &str) -> Result<DateTime<Utc>> {
    parse(text.trim(), None).map(|time| time.instant.to_utc()).map_err(Error::Invalid)
}

/// Parses an instant, and chooses the zone in which days and months are counted from it. That is the `[Zone]` suffix if
/// there is one, or else `default_zone`. If the text has an offset that `default_zone` does not have at that instant,
/// it is that fixed offset instead.
pub(super) fn parse(text: &str, default_zone: Option<&TimeZone>) -> Result<LocalTime, String> {
    let refuse = |cause: &str| format!("the instant {text:?} {cause}");
    let out_of_range = || refuse("is out of range");
    let pieces = Pieces::parse(text)
        .map_err(|error| refuse(&format!("is not like 2040-01-31T09:00:00Z ({error})")))?;
    // jiff accepts `Etc/Unknown` and treats it as UTC, which would be a silent misreading.
    let suffix = pieces.to_time_zone().ok().filter(|zone| !zone.as_ref().is_some_and(TimeZone::is_unknown));
    let suffix = suffix
        .ok_or_else(|| refuse("has a suffix that is not an IANA time zone, such as [Europe/Berlin]"))?;
    let written = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    // Times are stored in microseconds. Rounding down would let a timer fire early.
    let to_next_micro =
        jiff::SignedDuration::from_nanos(i64::from(-written.subsec_nanosecond()).rem_euclid(1000));
    let written = written.checked_add(to_next_micro).map_err(|_| out_of_range())?;

    let Some(offset) = pieces.to_numeric_offset() else {
        let zone = suffix.as_ref().or(default_zone).ok_or_else(|| {
            refuse("needs an offset or a zone, as in 2040-01-31T09:00:00+01:00 or 2040-01-31T09:00:00[Europe/Berlin]")
        })?;
        let instant = calendar::resolve(zone, written).ok_or_else(out_of_range)?;
        return Ok(LocalTime { instant, wall_clock: written, zone: zone.clone() });
    };
    let instant = offset.to_timestamp(written).map_err(|_| out_of_range())?;
    let has_offset = |zone: &TimeZone| zone.to_offset(instant) == offset;
    // In RFC 9557, `Z` and `-00:00` give the time in UTC and say nothing about the local offset.
    let states_local_offset = matches!(
        pieces.offset(),
        Some(PiecesOffset::Numeric(numeric)) if !(numeric.is_negative() && offset.seconds() == 0)
    );
    let zone = match suffix {
        Some(zone) if states_local_offset && !has_offset(&zone) => {
            let actual = zone.to_offset(instant);
            return Err(refuse(&format!(
                "has an offset that contradicts its zone, which is at {actual} then"
            )));
        }
        Some(zone) => zone,
        None => default_zone.filter(|zone| has_offset(zone)).cloned().unwrap_or(TimeZone::fixed(offset)),
    };
    LocalTime::at(DbTime(instant.as_microsecond()), &zone).ok_or_else(out_of_range)
}
