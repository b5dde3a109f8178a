//! Reads a file that has one JSON payload on each line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Context;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

use crate::BadInput;

/// Reading stops at this length. It exceeds the payload limit of 8 MiB, so the library rejects a longer line without
/// all of it being in memory.
const LONGEST_LINE: u64 = 9 << 20;

/// Calls `take` with each line that is not blank. The path `-` is standard input.
///
/// An error names its line. If the first payload is refused, it also says what kind of file this seems to be.
pub fn for_each(path: &Path, mut take: impl FnMut(&str) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let unreadable = |error: io::Error| BadInput(format!("cannot read {}: {error}", path.display()));
    let input: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).map_err(unreadable)?),
    };
    let mut input =
        BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input));
    let (mut line, mut is_first, mut is_one_array) = (Vec::new(), true, false);
    for number in 1_u64.. {
        line.clear();
        if input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            break;
        }
        let place = || format!("{}, line {number}", path.display());
        if line.len() as u64 == LONGEST_LINE {
            let advice = if line.starts_with(b"[") { format!("; {SPLIT_ARRAY}") } else { String::new() };
            Err(BadInput(format!("{}: the payload is over the limit of 8 MiB{advice}", place())))?;
        }
        let text = str::from_utf8(&line)
            .map_err(|_| BadInput(format!("{}: the text is not UTF-8", place())))?
            .trim();
        if text.is_empty() {
            continue;
        }
        take(text).with_context(|| match other_format(text).filter(|_| is_first) {
            Some(advice) => format!("{}: {advice}", place()),
            None => place(),
        })?;
        (is_one_array, is_first) = (is_first && text.starts_with("[{"), false);
    }
    if is_one_array {
        log::warn!("{} is taken as one payload; {SPLIT_ARRAY}", path.display());
    }
    Ok(())
}

const SPLIT_ARRAY: &str =
    "to get a job for each element of a JSON array, put each on a line with `jq -c '.[]'`";

/// Says what a file with this first line seems to be, and how to convert it.
fn other_format(first_line: &str) -> Option<String> {
    let is_unfinished = serde_json::from_str::<IgnoredAny>(first_line).err()?.is_eof();
    let (format, advice) = match first_line.chars().next()? {
        '[' if is_unfinished => ("a JSON array over several lines", SPLIT_ARRAY),
        '{' if is_unfinished => ("a JSON object over several lines", "put each on one line with `jq -c .`"),
        _ if first_line.contains('\r') => ("one with bare CR line ends", "convert it with `tr '\\r' '\\n'`"),
        '[' | '{' | '#' | '/' | '`' => return None,
        _ if first_line.contains([',', ';', '\t']) => {
            ("CSV", "turn each row into a JSON object, as `mlr --icsv --ojsonl cat` does")
        }
        _ => ("plain text or CSV with one column", "`jq -R .` turns each line into a JSON string"),
    };
    Some(format!("the file looks like {format}, but --from takes one JSON payload a line ({advice})"))
}
