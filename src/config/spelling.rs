//! Tells fusee's keys from the host application's, and a misspelt key from an unknown one.

use super::keys::{KEYS, Key};

/// The first segments of fusee's keys, as [`letters`] gives them.
const ROOTS: [&str; 3] = ["jobexecutorstarter", "asyncjobexecutor", "fusee"];
/// Prefixes that people add to a key out of habit from another framework, or from the `java` command line.
const FOREIGN_PREFIXES: [&str; 7] =
    ["spring.", "activiti.", "flowable.", "camunda.", "quarkus.", "system.", "-d"];
/// The second segments under which an unknown key is an error. Ignoring such a key would run a task at the wrong time,
/// leave a port without its limit or connect as the wrong user.
const STRICT_SECTIONS: [&str; 8] = [
    "task",
    "listenerPort",
    "handler",
    "subscription",
    "scheduler",
    "authAlias",
    "dataSource",
    "dataSources",
];
/// The last segments of the keys that declare something. An unknown key under fusee's prefixes that ends in one of
/// these counts as a misspelling. Ignoring it would drop the whole declaration, or put the jobs in the default SQLite
/// file.
const DECLARING: [&str; 5] = ["url", "schedule", "command", "destination", "topic"];
/// A key longer than this is not compared with the known keys, because edit distance takes quadratic time.
const LONGEST_COMPARED: usize = 300;

/// What a key that is not in the table of keys was meant to be.
pub(super) enum UnknownKey {
    /// A misspelling of the given known key.
    Misspelt(String),
    /// An unknown option of a task, port or similar item. The list has the valid options.
    NoSuchOption(Vec<&'static str>),
    /// A key under one of fusee's prefixes that resembles no known key.
    Unrecognised,
    /// A key that belongs to the host application.
    Foreign,
}

pub(super) fn classify(key: &str) -> UnknownKey {
    if is_commented_out(key) {
        return UnknownKey::Foreign;
    }
    let key = without_foreign_prefixes(key);
    if let Some(meant) = KEYS.iter().find_map(|known| respelt(key, known)).or_else(|| resembling(key)) {
        UnknownKey::Misspelt(meant)
    } else if !has_our_prefix(key) {
        UnknownKey::Foreign
    } else {
        options_of_section(key).map_or(UnknownKey::Unrecognised, UnknownKey::NoSuchOption)
    }
}

/// Whether the key starts with one of fusee's prefixes, in any letter case and with any `-` or `_`.
pub(super) fn has_our_prefix(key: &str) -> bool {
    key.split_once('.').is_some_and(|(first, _)| ROOTS.contains(&&*letters(first)))
}

/// Whether the key is one of fusee's prefixes or lies below one, as the name of a TOML table or a JSON object may.
pub(super) fn is_within_our_prefixes(key: &str) -> bool {
    has_our_prefix(&format!("{}.", without_foreign_prefixes(key)))
}

/// Whether known keys lie below this one, as they do below `fusee` and `fusee.timerService`.
pub(super) fn is_parent_of_known_keys(key: &str) -> bool {
    let segments: Vec<_> = without_foreign_prefixes(key).split('.').map(letters).collect();
    let is_below = |known: &Key| {
        let parent = known.pattern.rsplit_once('.').map_or("", |(parent, _)| parent);
        parent.split('.').take(segments.len()).map(letters).eq(segments.iter().cloned())
    };
    !is_commented_out(key) && is_within_our_prefixes(key) && KEYS.iter().any(is_below)
}

/// Whether the line starts like a comment in another format. Properties have no `;` or `//` comments, but whoever
/// writes one wants the line ignored.
fn is_commented_out(key: &str) -> bool {
    key.starts_with(';') || key.starts_with("//")
}

/// Reduces text to its letters and digits in lower case, so that camelCase, kebab-case and UPPER_SNAKE spellings
/// compare equal.
fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect()
}

fn without_foreign_prefixes(mut key: &str) -> &str {
    while let Some(prefix) = FOREIGN_PREFIXES
        .iter()
        .find(|prefix| key.get(..prefix.len()).is_some_and(|head| head.eq_ignore_ascii_case(prefix)))
    {
        key = &key[prefix.len()..];
    }
    key
}

/// The known key's usual spelling, if `key` differs from it only in letter case and punctuation.
fn respelt(key: &str, known: &Key) -> Option<String> {
    let is_punctuation = |c: char| !c.is_alphanumeric();
    let same_letter = |letter: char| move |c: char| c.eq_ignore_ascii_case(&letter);
    let (before, after) = known.pattern.split_once('*').unwrap_or((known.pattern, ""));
    let rest = before.chars().filter(|&c| c != '.').try_fold(key, |rest, letter| {
        rest.trim_start_matches(is_punctuation).strip_prefix(same_letter(letter))
    })?;
    let name = after.chars().rev().filter(|&c| c != '.').try_fold(rest, |rest, letter| {
        rest.trim_end_matches(is_punctuation).strip_suffix(same_letter(letter))
    })?;
    let is_delimited = name.starts_with(is_punctuation) && name.ends_with(is_punctuation);
    match name.trim_matches(is_punctuation) {
        "" => after.is_empty().then(|| known.pattern.to_owned()),
        name => (is_delimited && !after.is_empty()).then(|| known.spelt_with(name)),
    }
}

/// The known key that is a few typing mistakes away, or that has the same last segment under another parent.
fn resembling(key: &str) -> Option<String> {
    let segments: Vec<_> = key.split('.').collect();
    let (is_ours, first) = (has_our_prefix(key), letters(segments[0]));
    // The short root `fusee` allows only one edit. With two, a host's `user.timeout` would count as a misspelt
    // `fusee.timeout`.
    let is_near = |root: &&str| strsim::osa_distance(&first, root) <= (root.len() / 5).min(2);
    if key.len() > LONGEST_COMPARED || !ROOTS.iter().any(is_near) {
        return None;
    }
    let (key_letters, key_last) = (letters(key), letters(segments[segments.len() - 1]));
    let name = segments.get(2..segments.len() - 1).unwrap_or_default().join(".");
    let closeness = |known: String| {
        let last = letters(known.rsplit('.').next().unwrap_or_default());
        // A key outside fusee's prefixes may differ by two edits. Under the prefixes, a longer last segment allows
        // more.
        let allowed = if is_ours { (last.len() / 4).max(2) } else { 2 };
        let distance = strsim::osa_distance(&key_letters, &letters(&known));
        let has_wrong_parent =
            is_ours && key_last == last && (segments.len() == 2 || DECLARING.contains(&&*last));
        (distance <= allowed || has_wrong_parent).then_some((distance, known))
    };
    let candidates = KEYS.iter().filter(|known| !(name.is_empty() && known.pattern.contains('*')));
    candidates.filter_map(|known| closeness(known.spelt_with(&name))).min().map(|(_, known)| known)
}

/// The keys of the strict section that `key` is in, whether it names the section in the singular or the plural.
fn options_of_section(key: &str) -> Option<Vec<&'static str>> {
    let section_of = |key: &'static str| key.split('.').nth(1).unwrap_or_default();
    let singular = |section: &str| match letters(section).trim_end_matches('s') {
        "port" => "listenerport".to_owned(),
        other => other.to_owned(),
    };
    let given = singular(key.split('.').nth(1)?);
    let is_option = |pattern: &&'static str| {
        STRICT_SECTIONS.contains(&section_of(pattern)) && singular(section_of(pattern)) == given
    };
    let options: Vec<_> = KEYS.iter().map(|known| known.pattern).filter(is_option).collect();
    (!options.is_empty()).then_some(options)
}
