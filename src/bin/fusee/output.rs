//! Results on standard output, as JSON or as text that is safe for a terminal.

use std::io::{self, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// The reader of standard output has gone, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct Closed;

impl Output {
    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(value)? + "\n" } else { text() };
        match io::stdout().lock().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
            result => Ok(result?),
        }
    }
}

pub fn is_closed(error: &anyhow::Error) -> bool {
    error.is::<Closed>()
}

/// Spells out control characters, so that stored text cannot steer the terminal.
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
        Some((
            cells.clone().map(|cell: &String| cell.width()).max()?,
            rows.len() > 1 && cells.skip(1).all(is_number),
        ))
    };
    let columns: Vec<_> = (0..).map_while(layout).collect();
    let line = |row: &Vec<String>| {
        let padded = row.iter().zip(&columns).map(|(cell, &(width, is_right))| {
            let padding = " ".repeat(width - cell.width());
            if is_right { format!("{padding}{cell}  ") } else { format!("{cell}{padding}  ") }
        });
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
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
}
