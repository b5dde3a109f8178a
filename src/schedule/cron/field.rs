//! Checks one field of a cron expression, and rewrites it in the syntax that croner reads.

use super::Dialect;

/// The fields, in the order in which an expression has them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Second,
    Minute,
    Hour,
    DayOfMonth,
    Month,
    DayOfWeek,
    Year,
}

impl Field {
    pub const ALL: [Self; 7] =
        [Self::Second, Self::Minute, Self::Hour, Self::DayOfMonth, Self::Month, Self::DayOfWeek, Self::Year];

    /// Returns the field in croner's syntax, except that `L-n` stays as it is. An error names the field.
    pub fn normalize(self, text: &str, dialect: Dialect) -> Result<String, String> {
        if text == "?" && matches!(self, Self::DayOfMonth | Self::DayOfWeek) {
            return Ok("*".to_owned());
        }
        let items: Result<Vec<_>, _> =
            text.split(',').map(|item| self.normalize_item(item, dialect)).collect();
        items
            .map(|items| items.join(","))
            .map_err(|cause| format!("the {} field {text:?} {cause}", self.name()))
    }

    fn normalize_item(self, item: &str, dialect: Dialect) -> Result<String, String> {
        if item.contains('?') {
            return Err("has a ?, which can only stand alone, in a day field".to_owned());
        }
        if item.is_empty() || item.contains(['+', '@']) {
            return Err("has an empty item or a stray sign".to_owned());
        }
        if self == Self::DayOfMonth && item.starts_with("L-") {
            let refusal = || "has an L-n whose n is not a number from 0 to 30".to_owned();
            return days_before_last(item).map(|_| item.to_owned()).ok_or_else(refusal);
        }
        let (first, last) = self.bounds(dialect);
        let out_of_range = format!("is wrong; its values are {first} to {last}");
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let (step, span) = (step.parse::<usize>().ok(), last - first + 1);
        if let Some(step) = step.filter(|&step| step > span) {
            return Err(format!(
                "has a step of {step}, which is more than the field's span of {span}. \
                 For that interval, write \"{}\"",
                self.interval(step)
            ));
        }
        let ends = range
            .split_once('-')
            .and_then(|(from, to)| self.value(from, dialect).zip(self.value(to, dialect)));
        let rewritten = match (self, ends, step) {
            // croner counts a step of years from the year 0, and not from the field's first value.
            (Self::Year, _, Some(step @ 2..)) if matches!(range, "*" | "") => format!("{first}/{step}"),
            // Check the year's range here. croner accepts years from 1, so it would read `27` as the year 27.
            (Self::Year, None, _) if range != "*" && self.value(range, dialect).is_none() => {
                return Err(out_of_range);
            }
            (_, Some((from, to)), Some(step @ 1..)) if from > to && self != Self::Year => {
                let wrapped = (from..=last).chain(first..=to).step_by(step);
                wrapped.map(|value| value.to_string()).collect::<Vec<_>>().join(",")
            }
            _ => item.to_owned(),
        };
        // Parse this field alone, with `*` in all the others, because croner's errors do not say which field is wrong.
        let mut alone = ["*"; Self::ALL.len()];
        alone[self as usize] = &rewritten;
        match dialect.parser().parse(&alone.join(" ")) {
            Ok(_) => Ok(rewritten),
            Err(error) => Err(format!("{out_of_range} ({error})")),
        }
    }

    fn name(self) -> &'static str {
        ["second", "minute", "hour", "day of month", "month", "day of week", "year"][self as usize]
    }

    fn bounds(self, dialect: Dialect) -> (usize, usize) {
        match self {
            Self::Second | Self::Minute => (0, 59),
            Self::Hour => (0, 23),
            Self::DayOfMonth => (1, 31),
            Self::Month => (1, 12),
            Self::DayOfWeek if dialect == Dialect::Unix => (0, 6),
            Self::DayOfWeek => (1, 7),
            Self::Year => (1970, 4999),
        }
    }

    /// Reads a number or a name, if it is within the field's bounds.
    fn value(self, text: &str, dialect: Dialect) -> Option<usize> {
        let names = match self {
            Self::Month => "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC",
            Self::DayOfWeek => "SUN MON TUE WED THU FRI SAT",
            _ => "",
        };
        let (first, last) = self.bounds(dialect);
        let named = names.split_whitespace().position(|name| name == text).map(|place| first + place);
        named.or(text.parse().ok()).filter(|value| (first..=last).contains(value))
    }

    /// The ISO 8601 repetition that fires every `step` units of this field.
    fn interval(self, step: usize) -> String {
        match self {
            Self::Second => format!("R/PT{step}S"),
            Self::Minute => format!("R/PT{step}M"),
            Self::Hour => format!("R/PT{step}H"),
            Self::DayOfMonth | Self::DayOfWeek => format!("R/P{step}D"),
            Self::Month => format!("R/P{step}M"),
            Self::Year => format!("R/P{step}Y"),
        }
    }
}

/// The `n` of an item `L-n`.
pub(super) fn days_before_last(item: &str) -> Option<u32> {
    item.strip_prefix("L-")?.parse().ok().filter(|&days| days <= 30)
}
