//! Turns the entries of all sources into checked settings.

use std::collections::BTreeMap;

use super::keys::{self, Fallback, KEYS, Key};
use super::placeholder::{Environment, Placeholders};
use super::source::{Entry, Origin};
use super::spelling::{self, UnknownKey};
use super::url::without_passwords;
use super::{Config, INTERNAL, Setting, Settings, other_syntax};
use crate::error::Result;

/// The last entry that sets each key, indexed by the key's row in the table and the name that its `*` matched.
type GivenEntries<'a> = BTreeMap<(usize, String), (&'a str, &'a Entry)>;

pub(super) fn resolve(entries: &[Entry], environment: Environment<'_>) -> Result<Settings> {
    let placeholders = Placeholders::new(entries, environment);
    let (given_entries, mut warnings) = match_keys(entries, &placeholders)?;
    let mut config = Config::default();
    let mut in_force = Vec::new();
    for (row, key) in KEYS.iter().enumerate() {
        let given =
            given_entries.range((row, String::new())..(row + 1, String::new())).map(|(_, &entry)| entry);
        let default = default_entry(key, &config).filter(|_| given.clone().next().is_none());
        for (name, entry) in given.chain(default.iter().map(|entry| ("", entry))) {
            let value = apply(key, name, entry, &placeholders, &mut config)?;
            in_force.push(Setting { key: key.spelt_with(name), value, origin: entry.origin.clone() });
        }
    }
    let given = |pattern: &str| {
        given_entries.iter().find(|((row, _), _)| KEYS[*row].pattern == pattern).map(|(_, (_, entry))| *entry)
    };
    fit_pool_sizes(&mut config, &mut in_force, given(keys::CORE_POOL_SIZE), given(keys::MAX_POOL_SIZE))?;
    for (&(row, _), (_, entry)) in &given_entries {
        // A copy of the example file spells out every default, which is no mistake.
        let is_default = matches!(KEYS[row].default, Fallback::Text(text) if text == entry.value.trim());
        let cause = why_ignored(KEYS[row].pattern, &config).filter(|_| !is_default);
        warnings.extend(cause.map(|cause| entry.error(format_args!("it is ignored{cause}")).to_string()));
    }
    Ok(Settings { config: config.into(), in_force: in_force.into(), warnings: warnings.into() })
}

/// Why the other settings leave this key without effect, if they do.
fn why_ignored(key: &str, config: &Config) -> Option<String> {
    match key.strip_prefix("fusee.timerService.")? {
        "dataSource" | "tablePrefix" | "pollInterval" | "threads" if config.default_scheduler != INTERNAL => {
            Some(format!("; set it under fusee.scheduler.{}", config.default_scheduler))
        }
        "nonPersistent.threads" if !config.in_memory.has_own_pool => {
            Some(" unless threadPool is separate".to_owned())
        }
        _ => None,
    }
}

fn match_keys<'a>(
    entries: &'a [Entry],
    placeholders: &Placeholders<'_>,
) -> Result<(GivenEntries<'a>, Vec<String>)> {
    let (mut given_entries, mut warnings) = (GivenEntries::new(), Vec::new());
    for entry in entries {
        if let Some((row, name)) = keys::find(&entry.key) {
            if other_syntax::is_quoted(name) {
                return Err(entry.error("quotes would be part of the name, so leave them out"));
            }
            // Job types are case-sensitive. All other names in keys are not.
            let is_job_type = KEYS[row].pattern.starts_with("fusee.handler.");
            given_entries.insert(
                (row, if is_job_type { name.to_owned() } else { name.to_lowercase() }),
                (name, entry),
            );
        } else if !placeholders.refers_to(&entry.key) {
            warnings.extend(check_unknown(entry)?);
        }
    }
    Ok((given_entries, warnings))
}

/// Checks an entry whose key is unknown. It is an error if it was clearly meant as a setting, and a warning if it may
/// have been.
fn check_unknown(entry: &Entry) -> Result<Option<String>> {
    if let Some(mistake) = other_syntax::mistake_in_line(entry) {
        return Err(entry.error(mistake));
    }
    match spelling::classify(&entry.key) {
        UnknownKey::Misspelt(meant) => {
            Err(entry.error(format_args!("there is no such key; did you mean {}?", meant.escape_debug())))
        }
        UnknownKey::NoSuchOption(options) => {
            let options = options.join(", ").replace('*', "NAME");
            Err(entry.error(format_args!("there is no such key; the keys there are {options}")))
        }
        UnknownKey::Unrecognised => Ok(Some(entry.error("there is no such key; it is ignored").to_string())),
        UnknownKey::Foreign => Ok(None),
    }
}

fn default_entry(key: &Key, config: &Config) -> Option<Entry> {
    let value = match key.default {
        Fallback::Unset => return None,
        Fallback::Text(text) => text.to_owned(),
        Fallback::Derived(derive) => derive(config),
    };
    Some(Entry::new(key.pattern, &value, Origin::Default))
}

/// Stores one entry's value, and returns the value for display, with secrets masked.
fn apply(
    key: &Key,
    name: &str,
    entry: &Entry,
    placeholders: &Placeholders<'_>,
    config: &mut Config,
) -> Result<String> {
    let expansion =
        placeholders.expand(&entry.value, key.dash_default()).map_err(|cause| match key.is_password() {
            true => entry.error("a placeholder in it cannot be filled in; write a plain ${ as $${"),
            false => entry.error(cause),
        })?;
    if expansion.value.contains('\u{fffd}') {
        return Err(entry.error("the value is not UTF-8; save the file as UTF-8"));
    }
    let (value, shown) = match key.is_password() {
        true => (&*expansion.value, "***".to_owned()),
        false => (expansion.value.trim(), without_passwords(expansion.shown.trim())),
    };
    let is_literal = key.is_password() || key.has_own_syntax() || entry.origin == Origin::Default;
    let mistake = (!is_literal).then(|| other_syntax::mistake_in_value(expansion.shown.trim())).flatten();
    let applied = (key.apply)(config, name, value)
        .map_err(|error| error.to_string().replace(&format!("{value:?}"), &format!("{shown:?}")));
    match (applied, mistake) {
        (Ok(()), None) => Ok(shown),
        (Ok(()), Some(mistake)) => Err(entry.error(mistake)),
        (Err(cause), None) => Err(entry.error(cause)),
        (Err(cause), Some(mistake)) => Err(entry.error(format_args!("{cause} ({mistake})"))),
    }
}

/// Lowers the default core size to a smaller maximum, and refuses a core size that was set above the maximum.
fn fit_pool_sizes(
    config: &mut Config,
    in_force: &mut [Setting],
    core: Option<&Entry>,
    max: Option<&Entry>,
) -> Result<()> {
    let (core_threads, max_threads) = (config.executor.core_threads, config.executor.max_threads);
    if core_threads <= max_threads {
        return Ok(());
    }
    if let Some(core) = core {
        let origin = max.map_or(&Origin::Default, |entry| &entry.origin);
        return Err(core.error(format_args!(
            "{core_threads} is more than {}, which is {max_threads} ({origin})",
            keys::MAX_POOL_SIZE
        )));
    }
    config.executor.core_threads = max_threads;
    let shown = in_force.iter_mut().filter(|setting| setting.key == keys::CORE_POOL_SIZE);
    shown.for_each(|setting| setting.value = max_threads.to_string());
    Ok(())
}
