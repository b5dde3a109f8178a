//! Recognises settings that were written in the syntax of another format.
//!
//! Nearly any text is valid as Java properties. Without these checks, a YAML file would be read as a list of foreign
//! keys, and a comment or a pair of quotes would become part of a name.

use std::path::Path;

use super::keys;
use super::source::Entry;
use super::spelling::{self, UnknownKey};
use super::url::without_passwords;

const OTHER_EXTENSIONS: [&str; 6] = ["yaml", "yml", "toml", "json", "xml", "ini"];
/// The words that come before `KEY=VALUE` in a shell script, a Dockerfile, a YAML list or a command line.
const ASSIGNING_WORDS: [&str; 6] = ["export", "set", "env", "-", "-e", "--set"];
const QUOTES: [char; 8] = ['"', '\'', '`', '“', '”', '„', '‘', '’'];

/// Says that the settings are in another format, and what to write instead.
pub(super) fn wrong_format(format: &str) -> String {
    format!(
        "this looks like {format}, but settings are Java properties: one KEY=VALUE a line, with the whole key, \
         as in fusee.dataSource.url=postgres://db/app"
    )
}

/// Names the text's format, if its first characters show that it is not properties.
pub(super) fn format_of_text(text: &str) -> Option<&'static str> {
    let mut characters = text.chars().filter(|c| !c.is_whitespace());
    match (characters.next()?, characters.next()?) {
        ('<', _) => Some("XML"),
        ('{', '"' | '}') | ('[', '{' | '"' | ']') => Some("JSON"),
        _ => None,
    }
}

/// Names the format that the file's extension implies. Returns `None` if any line is one of fusee's settings, because
/// the file is then properties after all.
pub(super) fn format_of_file(path: &Path, entries: &[Entry]) -> Option<String> {
    let extension = path.extension()?.to_str()?.to_lowercase();
    let has_setting = || entries.iter().any(|entry| spelling::has_our_prefix(&entry.key));
    (OTHER_EXTENSIONS.contains(&&*extension) && !has_setting()).then(|| extension.to_uppercase())
}

/// Describes the mistake in a line with an unknown key, if the line is one of fusee's settings in another syntax.
pub(super) fn mistake_in_line(entry: &Entry) -> Option<String> {
    let (key, value) = (&*entry.key, entry.value.trim());
    let opens_block = value.is_empty() || value.starts_with(['{', '#', '&']);
    if key.starts_with('[') && spelling::is_within_our_prefixes(key.trim_start_matches('[')) {
        return Some(wrong_format("a section of TOML or INI"));
    }
    if opens_block && spelling::is_parent_of_known_keys(key) {
        return Some(wrong_format("YAML or another nested format"));
    }
    let assigned = value.split(['=', ':', ' ']).next().unwrap_or_default();
    let is_ours = || !matches!(spelling::classify(assigned), UnknownKey::Foreign);
    (ASSIGNING_WORDS.iter().any(|word| key.eq_ignore_ascii_case(word)) && is_ours())
        .then(|| format!("a line starts with its key; remove the `{key}` before {}", assigned.escape_debug()))
}

/// Describes the mistake in a value that has quotes, a comment or another tool's placeholder. Passwords, commands and
/// payloads may contain those, and must not be checked.
pub(super) fn mistake_in_value(value: &str) -> Option<&'static str> {
    if has_comment(value) {
        Some("a comment needs a line of its own, and a value does not end in `;`")
    } else if is_quoted(value) {
        Some("quotes would be part of the value, so leave them out")
    } else if ["=", "+=", "> "].iter().any(|operator| value.starts_with(operator)) {
        Some("a single `=` separates the key from the value")
    } else if has_further_setting(value) {
        Some("each setting needs a line of its own")
    } else if has_foreign_placeholder(&without_passwords(value)) {
        Some("a placeholder is written ${NAME}")
    } else {
        None
    }
}

pub(super) fn is_quoted(text: &str) -> bool {
    text.starts_with(QUOTES) && text.ends_with(QUOTES)
}

/// Whether the value ends in a comment. The `#` in `worker #1`, `a#b` or cron's `MON#2` does not start one.
fn has_comment(value: &str) -> bool {
    let starts_comment = |word: &str| {
        let is_number_sign =
            word.strip_prefix('#').map(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        is_number_sign == Some(false)
            || word.starts_with([';', '!'])
            || word.starts_with("//")
            || word.starts_with("/*")
    };
    let words: Vec<_> = value.split_whitespace().collect();
    value.starts_with("# ")
        || words.iter().any(|word| word.ends_with(';'))
        || words.windows(2).any(|pair| pair[0].ends_with('#') || starts_comment(pair[1]))
}

fn has_further_setting(value: &str) -> bool {
    let mut words = value.split(|c: char| c.is_whitespace() || c == ';' || c == ',');
    words.any(|word| word.split_once('=').is_some_and(|(key, _)| keys::find(key).is_some()))
}

/// Finds `$NAME`, `$(NAME)`, `%NAME%` and `{{ name }}`, but not the `$` in a Java class name such as `Outer$Inner`.
fn has_foreign_placeholder(value: &str) -> bool {
    let is_variable =
        |name: &str| name.len() > 1 && name.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    let has_shell_variable = value.match_indices('$').any(|(at, _)| {
        let (before, after) = (&value[..at], &value[at + 1..]);
        let name = after.split(|c: char| !c.is_alphabetic() && c != '_').next().unwrap_or_default();
        after.starts_with('(') || is_variable(name) && !before.ends_with(char::is_alphanumeric)
    });
    let is_windows_variable =
        value.strip_prefix('%').and_then(|rest| rest.strip_suffix('%')).is_some_and(is_variable);
    has_shell_variable || is_windows_variable || value.contains("{{") && value.contains("}}")
}
