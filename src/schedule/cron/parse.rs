//! Reads cron expressions: their dialects and shorthands, `|`, and the rules for the two day fields.

use std::collections::BTreeSet;

use croner::parser::{CronParser, FixedTimeRule, Seconds};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::field::{Field, days_before_last};
use super::{Crons, Pattern};

/// Each length that a month can have, with the months that have it and, for February, whether in leap years.
const MONTH_LENGTHS: [(u32, &[u32], Option<bool>); 4] = [
    (31, &[1, 3, 5, 7, 8, 10, 12], None),
    (30, &[4, 6, 9, 11], None),
    (29, &[2], Some(true)),
    (28, &[2], Some(false)),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::schedule) enum Dialect {
    /// Six or seven fields, as WebSphere and Quartz have them. Sunday is 1.
    Quartz,
    /// Five fields. Sunday is 0 or 7.
    Unix,
}

impl Dialect {
    pub(super) fn parser(self) -> CronParser {
        let builder = CronParser::builder().seconds(Seconds::Required).sloppy_ranges(true).dom_and_dow(true);
        builder.alternative_weekdays(self == Self::Quartz).fixed_time_rule(FixedTimeRule::NoWildcard).build()
    }
}

/// Parses expressions that are joined by `|`. `five_fields` is the dialect for an expression with five fields and no
/// prefix.
pub(in crate::schedule) fn parse(text: &str, five_fields: Dialect) -> Result<Crons, String> {
    let text = text.to_uppercase();
    let mut patterns = Vec::new();
    for part in text.split('|').map(str::trim) {
        patterns.extend(match part.strip_prefix("UNIX:") {
            _ if part.starts_with('@') => parse_one(expand_shorthand(part)?, Dialect::Unix),
            Some(part) if part.trim().starts_with('@') => {
                parse_one(expand_shorthand(part.trim())?, Dialect::Unix)
            }
            Some(part) => parse_one(part, Dialect::Unix),
            None if text.starts_with("UNIX:") => parse_one(part, Dialect::Unix),
            None if part.split_whitespace().count() == 5 => parse_one(part, five_fields),
            None => parse_one(part, Dialect::Quartz),
        }?);
    }
    Ok(Crons(patterns))
}

fn expand_shorthand(name: &str) -> Result<&'static str, String> {
    match name {
        "@HOURLY" => Ok("0 * * * *"),
        "@DAILY" | "@MIDNIGHT" => Ok("0 0 * * *"),
        "@WEEKLY" => Ok("0 0 * * SUN"),
        "@MONTHLY" => Ok("0 0 1 * *"),
        "@YEARLY" | "@ANNUALLY" => Ok("0 0 1 1 *"),
        _ => Err("the shorthands are @hourly, @daily, @weekly, @monthly, @yearly and, by itself, @every 5m"
            .to_owned()),
    }
}

fn parse_one(text: &str, dialect: Dialect) -> Result<Vec<Pattern>, String> {
    let fields = Field::ALL.into_iter().zip(split_fields(text, dialect)?);
    let fields: Vec<_> =
        fields.map(|(field, text)| field.normalize(text, dialect)).collect::<Result<_, _>>()?;
    let [second, minute, hour, day_of_month, month, day_of_week, year] = &fields[..] else {
        unreachable!("split_fields fills in all seven")
    };
    let (parser, follows_elapsed_time) = (dialect.parser(), minute.contains('*') || hour.contains('*'));
    let pattern = |days: &str, months: &str, weekdays: &str, in_leap_years| {
        let cron = parser.parse(&format!("{second} {minute} {hour} {days} {months} {weekdays} {year}"));
        let cron = cron.map_err(|error| error.to_string())?;
        Ok::<_, String>(Pattern { cron, in_leap_years, has_year_field: year != "*", follows_elapsed_time })
    };

    // Vixie cron's rule: either day field may match, unless one starts with `*`. Within a pattern both must match,
    // so "either" takes a pattern for each field.
    let (mut patterns, mut weekdays) = (Vec::new(), day_of_week.as_str());
    if !day_of_month.starts_with('*') && !day_of_week.starts_with('*') {
        patterns.push(pattern("*", month, day_of_week, None)?);
        weekdays = "*";
    }
    let plain_days: Vec<_> =
        day_of_month.split(',').filter(|item| days_before_last(item).is_none()).collect();
    if !plain_days.is_empty() {
        patterns.push(pattern(&plain_days.join(","), month, weekdays, None)?);
    }
    // croner does not support `L-n`. That is a fixed day among months of the same length, so add one pattern for each
    // length.
    let offsets: BTreeSet<_> = day_of_month.split(',').filter_map(days_before_last).collect();
    if !offsets.is_empty() {
        let wanted = pattern("*", month, "*", None)?.cron.pattern;
        for (length, months, in_leap_years) in MONTH_LENGTHS {
            let days = list(offsets.range(..length).map(|offset| length - offset));
            let months =
                list(months.iter().copied().filter(|&month| wanted.month_match(month).unwrap_or(false)));
            if !days.is_empty() && !months.is_empty() {
                patterns.push(pattern(&days, &months, weekdays, in_leap_years)?);
            }
        }
    }

    // A pattern that never matches would be searched through thousands of years at each firing.
    let before_1970 = Timestamp::UNIX_EPOCH - jiff::SignedDuration::from_secs(1);
    patterns.retain(|pattern| pattern.next(&TimeZone::UTC, before_1970).is_some());
    if patterns.is_empty() {
        return Err("it can never fire, because its day does not occur in its month and year".to_owned());
    }
    Ok(patterns)
}

/// Returns all seven fields, with those that the expression leaves out filled in.
fn split_fields(text: &str, dialect: Dialect) -> Result<Vec<&str>, String> {
    let mut fields: Vec<_> = text.split_whitespace().collect();
    match (dialect, fields.len()) {
        (_, 0) => return Err("an expression beside | or after unix: is empty".to_owned()),
        (Dialect::Unix, 5) => fields.insert(0, "0"),
        (Dialect::Unix, count) => {
            return Err(format!(
                "Unix cron has 5 fields, not {count}: minute hour dayOfMonth month dayOfWeek"
            ));
        }
        (Dialect::Quartz, 6 | 7) => {
            check_day_fields(fields[Field::DayOfMonth as usize], fields[Field::DayOfWeek as usize])?;
        }
        (Dialect::Quartz, 5) => {
            let text = fields.join(" ");
            return Err(format!(
                "five fields can be read in two ways. If the first is the minute, write \"unix:{text}\". \
                 If it is the second, one field is missing, as in \"{text} ?\""
            ));
        }
        (Dialect::Quartz, count) => {
            return Err(format!(
                "cron has 6 or 7 fields, not {count}: second minute hour dayOfMonth month dayOfWeek [year]"
            ));
        }
    }
    fields.resize(Field::ALL.len(), "*");
    Ok(fields)
}

fn check_day_fields(day_of_month: &str, day_of_week: &str) -> Result<(), String> {
    // The number after `#` or `/` is a count, so it does not make the weekday a numbered one.
    let is_numbered = day_of_week
        .split(',')
        .any(|item| item.split(['#', '/']).next().is_some_and(|days| days.contains(char::is_numeric)));
    match (day_of_month, day_of_week) {
        ("?", "?") => Err("the day of month and the day of week are both ?; make one of them *".to_owned()),
        ("*", _) if is_numbered => Err(format!(
            "the day of week {day_of_week:?} is a number, which Unix cron counts differently. \
             Name the day, or put ? as the day of month if SUN is 1 as you mean it"
        )),
        ("?" | "*", _) | (_, "?" | "*") => Ok(()),
        _ => Err("the day of month and the day of week exclude each other; make one of them ?".to_owned()),
    }
}

fn list(values: impl Iterator<Item = u32>) -> String {
    values.map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}
