//! Times and lengths of time as the pages show them.

use std::time::Duration;

use askama::Template;
use chrono::{DateTime, SecondsFormat, Utc};

use super::visit::Visit;

/// A time shown relative to now, such as "5 min ago", with the exact time as its tooltip.
#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<time datetime="{{ exact }}" title="{{ exact }}">{{ relative }}</time>"#
)]
pub(super) struct Moment {
    exact: String,
    relative: String,
}

impl askama::filters::HtmlSafe for Moment {}

impl Visit {
    pub fn moment(&self, time: &DateTime<Utc>) -> Moment {
        let relative = match (*time - self.now).abs().to_std().unwrap_or_default() {
            distance if distance.as_secs() == 0 => "now".to_owned(),
            distance if *time > self.now => format!("in {}", length(distance)),
            distance => format!("{} ago", length(distance)),
        };
        Moment { exact: exact(time), relative }
    }

    pub fn age(&self, since: &Option<DateTime<Utc>>) -> String {
        since.map_or("–".to_owned(), |since| length((self.now - since).to_std().unwrap_or_default()))
    }
}

pub(super) fn exact(time: &DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// A time as a field shows it. A browser's own field for times may use the 12-hour clock, and hide its AM or PM.
pub(super) fn editable(time: &DateTime<Utc>) -> String {
    time.format("%F %T").to_string()
}

/// Formats a duration in the largest unit that fits into it at least twice, so 90 seconds is "90 s" and not "1 min".
pub(super) fn length(length: Duration) -> String {
    let units = [(86_400_000, "days"), (3_600_000, "h"), (60_000, "min"), (1000, "s")];
    let millis = length.as_millis();
    let (unit, name) = units.into_iter().find(|(unit, _)| millis >= 2 * unit).unwrap_or(if millis < 1000 {
        (1, "ms")
    } else {
        units[3]
    });
    format!("{} {name}", millis / unit)
}
