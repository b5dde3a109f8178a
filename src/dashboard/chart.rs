//! Bar charts of the cluster's activity, as inline SVG.

use std::time::Duration;

use askama::Template;

use super::view;
use crate::{Count, Period, Status};

#[derive(Template)]
#[template(path = "chart.html")]
pub(super) struct Chart {
    title: &'static str,
    /// The CSS class that sets the bars' colour.
    class: &'static str,
    /// Each bar's height in percent, and its label.
    bars: Vec<(f64, String)>,
    peak: String,
    time_range: String,
}

impl askama::filters::HtmlSafe for Chart {}

pub(super) fn charts(periods: &[Period], length: Duration, status: &Status) -> [Chart; 3] {
    let chart = |title, class, value: &dyn Fn(&Period) -> f64, label: &dyn Fn(f64) -> String| {
        let peak = periods.iter().map(value).fold(0.0, f64::max);
        let bar = |period: &Period| {
            // A value above zero gets at least 2% of the height, or it would be invisible beside a large peak.
            let height = if value(period) > 0.0 { (100.0 * value(period) / peak).max(2.0) } else { 0.0 };
            (height, format!("{}: {}", view::exact(&period.start), label(value(period))))
        };
        let time_range = view::length(length * periods.len() as u32);
        Chart { title, class, bars: periods.iter().map(bar).collect(), peak: label(peak), time_range }
    };
    // The last period is incomplete, but counts at its full length. Scaled up, one burst in it would inflate the peak.
    let seconds = length.as_secs_f64();
    // Instances report only the jobs that they could take. The oldest ready job also shows work that nobody takes.
    let backlog_age = |period: &Period| {
        let waited = status.jobs.ready_since.map(|since| (period.start + length).min(status.at) - since);
        period.backlog_age.as_secs_f64().max(waited.map_or(0.0, |waited| waited.as_seconds_f64()))
    };
    [
        chart("Throughput", "finished", &|period| period.finished as f64 / seconds, &rate),
        chart("Failures", "dead", &|period| period.failed as f64 / seconds, &rate),
        chart("Backlog age", "waiting", &backlog_age, &|age| view::length(Duration::from_secs_f64(age))),
    ]
}

fn rate(per_second: f64) -> String {
    let (seconds, unit) = [(1.0, "s"), (60.0, "min")]
        .into_iter()
        .find(|(seconds, _)| per_second * seconds >= 2.0)
        .unwrap_or((3600.0, "h"));
    format!("{}/{unit}", Count::Exactly((per_second * seconds).round() as u64))
}
