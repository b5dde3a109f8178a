//! Results on standard output, as JSON or as text that is safe for a terminal.

use std::io::{self, Read, Write};

use anyhow::Context;
use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// A cell wider than this does not widen its column. Otherwise one long value would add padding to every row.
const WIDEST_ALIGNED: usize = 100;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// The reader has closed standard output, as `head` does. The command does not count that as a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct Closed;

impl Output {
    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(value)? + "\n" } else { text() };
        print(text.as_bytes())
    }
}

/// Copies a result to standard output.
pub fn print(mut result: impl Read) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    written(io::copy(&mut result, &mut stdout).and_then(|_| stdout.flush()))
}

/// Turns the result of a write to standard output into the command's result.
pub fn written(result: io::Result<()>) -> anyhow::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

pub fn is_closed(error: &anyhow::Error) -> bool {
    error.is::<Closed>()
}

/// Escapes control characters, so that stored text cannot send commands to the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

/// Lines of aligned columns. Under a header, a column of numbers is aligned to the right.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> =
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let is_number =
        |cell: &String| !cell.is_empty() && cell.chars().all(|c| c.is_ascii_digit() || ",~+-".contains(c));
    let layout = |column| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        let widths = cells.clone().map(|cell: &String| cell.width());
        Some((
            widths.map(|width| if width > WIDEST_ALIGNED { 0 } else { width }).max()?,
            rows.len() > 1 && cells.skip(1).all(is_number),
        ))
    };
    let columns: Vec<_> = (0..).map_while(layout).collect();
    let line = |row: &Vec<String>| {
        let padded = row.iter().zip(&columns).map(|(cell, &(width, is_right))| {
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            if is_right { format!("{padding}{cell}  ") } else { format!("{cell}{padding}  ") }
        });
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A [`table`] of `rows` under `header`.
pub fn listing(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    table([header].into_iter().chain(rows))
}

pub fn time(time: Option<DateTime<Utc>>) -> String {
    time.map_or("-".to_owned(), |time| time.to_rfc3339_opts(SecondsFormat::Secs, true))
}

/// One row of a [`table`].
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_on_the_screen() {
        let table = super::table([row!["QUEUE", "READY"], row!["郵便", 7], row!["a", "~1,200"]]);
        assert_eq!(table, "QUEUE   READY\n郵便        7\na      ~1,200\n");
    }

    #[test]
    fn a_long_value_pads_no_other_row() {
        let long = "x".repeat(1000);
        let table = super::table([row!["VALUE", "FROM"], row![long, "file"], row!["a", "default"]]);
        assert_eq!(table, format!("VALUE  FROM\n{long}  file\na      default\n"));
    }
}
