//! Reads keys and values from a properties file or the environment, and records where each came from.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use java_properties::{LineContent, PropertiesIter};
use serde_json::Value;

use super::other_syntax::{format_of_file, format_of_text, wrong_format};
use super::spelling::{has_our_prefix, is_within_our_prefixes};
use crate::error::{Error, Result};

pub(super) const VARIABLE: &str = "SYSTEM_PROPERTIES";
pub(super) const MAX_BYTES: usize = 1 << 20;

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// No source sets the key, so it has its default.
    Default,
    /// A line of the settings file.
    File {
        /// The file, as it was named.
        path: Arc<Path>,
        /// The line, counted from 1.
        line: usize,
    },
    /// The `SYSTEM_PROPERTIES` environment variable.
    Environment {
        /// The line, unless the variable holds JSON.
        line: Option<usize>,
    },
    /// `--set`, or the builder.
    Override,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}, line {line}", path.display()),
            Self::Environment { line: Some(line) } => write!(f, "{VARIABLE}, line {line}"),
            Self::Environment { line: None } => f.write_str(VARIABLE),
            Self::Override => f.write_str("--set or builder"),
        }
    }
}

pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

impl Entry {
    pub fn new(key: &str, value: &str, origin: Origin) -> Self {
        Self { key: key.trim().to_owned(), value: value.to_owned(), origin }
    }

    pub fn error(&self, cause: impl fmt::Display) -> Error {
        Error::Settings(format!("{}: {}: {cause}", self.origin, self.key.escape_debug()))
    }
}

/// Reads a whole file, but stops at the limit so that a wrong path such as `/dev/zero` cannot use up the memory.
pub(super) fn read_at_most(path: &Path, limit: usize, limit_in_words: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is over the limit of {limit_in_words}")));
    }
    Ok(bytes)
}

pub(super) fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let refuse =
        |cause: &dyn fmt::Display| Error::Settings(format!("cannot read {}: {cause}", path.display()));
    let bytes = read_at_most(path, MAX_BYTES, "1 MiB").map_err(|error| refuse(&error))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(refuse(&"it is not UTF-8 text; save it as UTF-8, or with a byte-order mark"));
    }
    if let Some(format) = format_of_text(&text) {
        return Err(refuse(&wrong_format(format)));
    }
    let shared_path = Arc::<Path>::from(path);
    let entries = read_properties(&text, |line| Origin::File { path: shared_path.clone(), line })?;
    match format_of_file(path, &entries) {
        Some(format) => Err(refuse(&wrong_format(&format))),
        None => Ok(entries),
    }
}

pub(super) fn read_variable(text: &str) -> Result<Vec<Entry>> {
    if !text.trim_start().starts_with('{') {
        if let Some(format) = format_of_text(text) {
            return Err(Error::Settings(format!(
                "{VARIABLE}: {}; or a flat JSON object",
                wrong_format(format)
            )));
        }
        if text.trim_end().ends_with(".properties") && !text.trim().contains(['=', ':', ' ']) {
            return Err(Error::Settings(format!(
                "{VARIABLE} holds the settings themselves, not a path; name a file with --config or the builder"
            )));
        }
        return read_properties(text, |line| Origin::Environment { line: Some(line) });
    }
    let object: BTreeMap<String, Value> = serde_json::from_str(text)
        .map_err(|error| Error::Settings(format!("{VARIABLE} is not a JSON object: {error}")))?;
    let mut entries = Vec::new();
    for (key, value) in object {
        let entry = |value: &str| Entry::new(&key, value, Origin::Environment { line: None });
        match value {
            Value::String(text) => entries.push(entry(&text)),
            Value::Bool(_) | Value::Number(_) => entries.push(entry(&value.to_string())),
            _ if is_within_our_prefixes(&key) => {
                return Err(
                    entry("").error("the object must be flat, with strings, numbers or booleans as values")
                );
            }
            _ => {}
        }
    }
    Ok(entries)
}

fn read_properties(text: &str, origin: impl Fn(usize) -> Origin) -> Result<Vec<Entry>> {
    // Append blank lines, because the parser drops a final line that ends in a backslash.
    let text = join_surrogate_pairs(text).replace("\r\n", "\n").replace('\r', "\n") + "\n\n";
    let lines: Vec<_> = text.lines().collect();
    let mut entries = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        match line {
            Ok(line) => {
                if let LineContent::KVPair(key, value) = line.content() {
                    entries.push(Entry::new(key, value, origin(line.line_number())));
                }
            }
            // A bad escape in a comment or in one of the host's keys must not stop fusee from starting.
            Err(error) => {
                let number = error.line_number().unwrap_or(1);
                let key =
                    lines[number - 1].trim_start().split(['=', ':', ' ', '\t']).next().unwrap_or_default();
                if has_our_prefix(key) {
                    let cause =
                        "\\u must be followed by a character's four hex digits; write a backslash as \\\\";
                    return Err(Entry::new(key, "", origin(number)).error(cause));
                }
            }
        }
    }
    Ok(entries)
}

/// Replaces each `\uD83D\uDE00` with its character. Java writes characters beyond U+FFFF as two such escapes, and the
/// parser refuses each half.
fn join_surrogate_pairs(mut text: &str) -> String {
    let unit = |escape: Option<&str>| u16::from_str_radix(escape?.strip_prefix("\\u")?, 16).ok();
    let leading_pair = |text: &str| {
        let character = char::decode_utf16([unit(text.get(..6))?, unit(text.get(6..12))?]).next()?.ok()?;
        (character.len_utf16() == 2).then_some(character)
    };
    let mut joined = String::with_capacity(text.len());
    while let Some(at) = text.find('\\') {
        let (before, escape) = text.split_at(at);
        joined.push_str(before);
        text = if let Some(character) = leading_pair(escape) {
            joined.push(character);
            &escape[12..]
        } else {
            // An escaped backslash is copied whole, so that its second half does not start an escape.
            let (copied, rest) = escape.split_at(if escape.starts_with("\\\\") { 2 } else { 1 });
            joined.push_str(copied);
            rest
        };
    }
    joined + text
}
