//! Reads keys and values from a properties file or the environment, and remembers where each stood.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use java_properties::{LineContent, PropertiesIter};
use serde_json::Value;

use super::spelling::has_our_prefix;
use crate::error::{Error, Result};

pub(super) const VARIABLE: &str = "SYSTEM_PROPERTIES";
pub(super) const MAX_BYTES: usize = 1 << 20;

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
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

pub(super) fn read_file(path: &Path) -> Result<Vec<Entry>> {
    let refuse =
        |cause: &dyn fmt::Display| Error::Settings(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error))?;
    if bytes.len() > MAX_BYTES {
        return Err(refuse(&"it is over the limit of 1 MiB"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') {
        return Err(refuse(&"it is not UTF-8 text; save it as UTF-8, or with a byte-order mark"));
    }
    let path = Arc::<Path>::from(path);
    read_properties(&text, |line| Origin::File { path: path.clone(), line })
}

pub(super) fn read_variable(text: &str) -> Result<Vec<Entry>> {
    if !text.trim_start().starts_with('{') {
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
            _ if has_our_prefix(&format!("{key}.")) => {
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
    // The parser drops a last line that ends in a backslash, unless another follows it.
    let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n\n";
    let lines: Vec<_> = text.lines().collect();
    let mut entries = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        match line {
            Ok(line) => {
                if let LineContent::KVPair(key, value) = line.content() {
                    entries.push(Entry::new(key, value, origin(line.line_number())));
                }
            }
            // A bad escape in a comment or in one of the host's keys is not ours to refuse.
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
