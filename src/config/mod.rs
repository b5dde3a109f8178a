//! Settings: read from their sources, checked against one table of keys, and turned into typed values.

mod keys;
mod other_syntax;
mod placeholder;
mod readers;
mod resolve;
mod source;
mod spelling;
#[cfg(test)]
mod tests;
pub(crate) mod url;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::source::Origin;
pub use self::url::DatabaseKind;
pub(crate) use self::url::{DatabaseUrl, without_passwords};
pub(crate) use self::values::*;
use crate::error::Result;

const DEFAULT_FILE: &str = "system.properties";

/// The checked settings of an engine.
///
/// Each source overrides those before it: the defaults, `system.properties`, the `SYSTEM_PROPERTIES` environment
/// variable, and [`SettingsBuilder::set`].
#[derive(Clone)]
pub struct Settings {
    pub(crate) config: Arc<Config>,
    in_force: Arc<[Setting]>,
    /// One warning for each unknown key that has one of fusee's prefixes but resembles no known key.
    warnings: Arc<[String]>,
}

/// One setting in force.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The key, in its usual spelling.
    pub key: String,
    /// The value with its placeholders filled in, and `***` for each password.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

/// Names a settings file and overrides single keys.
#[derive(Clone, Default)]
#[must_use]
pub struct SettingsBuilder {
    file: Option<PathBuf>,
    overrides: Vec<(String, String)>,
    ignored: Vec<String>,
}

impl Settings {
    /// Reads `system.properties` in the working directory, if there is one, and the environment.
    pub fn load() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the same sources as [`Settings::load`].
    pub fn builder() -> SettingsBuilder {
        SettingsBuilder::default()
    }

    /// Every setting that has a value, with its origin.
    pub fn in_force(&self) -> &[Setting] {
        &self.in_force
    }

    /// `fusee.dashboard.password`, or what is in `fusee.dashboard.passwordFile`. A password that is set but empty is
    /// not `None`, so that an unset variable does not open the dashboard.
    pub fn dashboard_password(&self) -> Option<&str> {
        self.config.dashboard_password.as_deref()
    }

    /// As [`Settings::dashboard_password`], for `fusee.api.password`, which turns the HTTP API on.
    pub fn api_password(&self) -> Option<&str> {
        self.config.api_password.as_deref()
    }
}

#[cfg(feature = "test-kit")]
impl Settings {
    /// Gives the test kit's main data source, at this URL if there is one, table prefixes that no other test has.
    pub(crate) fn use_own_tables(&mut self, url: Option<DatabaseUrl>) {
        let config = Arc::get_mut(&mut self.config).expect("only the builder has them");
        let (source, mut prefixes) = (&mut config.data_source, std::collections::HashMap::new());
        let mut replace = |prefix: &mut String| {
            let own = || format!("test{:010x}_", fastrand::u64(..1 << 40));
            *prefix = prefixes.entry(prefix.clone()).or_insert_with(own).clone();
        };
        url.into_iter().for_each(|url| source.url = url);
        replace(&mut source.table_prefix);
        config
            .schedulers
            .values_mut()
            .filter_map(|scheduler| scheduler.table_prefix.as_mut())
            .for_each(replace);
    }
}

impl std::fmt::Debug for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.in_force.iter().map(|setting| (&setting.key, &setting.value))).finish()
    }
}

impl SettingsBuilder {
    /// Reads this file, which must exist, in place of `system.properties`.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Overrides one key. The value may hold placeholders, as in the file.
    pub fn set(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.overrides.push((key.into(), value.to_string()));
        self
    }

    /// Ignores every key that starts with `prefix`, whatever its source.
    pub fn ignore(mut self, prefix: &str) -> Self {
        self.ignored.push(prefix.to_lowercase());
        self
    }

    /// Reads the sources and checks every value.
    pub fn build(self) -> Result<Settings> {
        let settings = self.build_with(&variable)?;
        settings.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(settings)
    }

    /// Builds the test kit's settings. The engine uses this SQLite file and clock and does not start its threads,
    /// whatever the settings say.
    #[cfg(feature = "test-kit")]
    pub(crate) fn build_for_tests(mut self, database: &Path, clock: crate::time::Clock) -> Result<Settings> {
        self.file.get_or_insert_with(|| "/dev/null".into());
        let mut settings = self
            .ignore("fusee.dataSource.")
            .build_with(&|name| variable(name).filter(|_| name != source::VARIABLE))?;
        let config = Arc::get_mut(&mut settings.config).expect("just built");
        (config.start_on_open, config.executor.clock) = (false, clock);
        config.data_source.url = DatabaseUrl::Sqlite(database.into());
        // No worker reaches a test, so an external type must be free to take a handler.
        config.handlers.values_mut().for_each(|options| options.is_external = false);
        for (number, source) in config.data_sources.values_mut().enumerate() {
            (source.url, source.create_tables) =
                (DatabaseUrl::Sqlite(database.with_extension(number.to_string())), true);
        }
        Ok(settings)
    }

    fn build_with(self, environment: placeholder::Environment<'_>) -> Result<Settings> {
        let default_file = Some(Path::new(DEFAULT_FILE)).filter(|path| path.exists());
        let mut entries = match self.file.as_deref().or(default_file) {
            Some(path) => source::read_file(path)?,
            None => Vec::new(),
        };
        if let Some(text) = environment(source::VARIABLE) {
            entries.extend(source::read_variable(&text)?);
        }
        let overrides = self.overrides.into_iter();
        entries.extend(overrides.map(|(key, value)| source::Entry::new(&key, &value, Origin::Override)));
        entries
            .retain(|entry| !self.ignored.iter().any(|prefix| entry.key.to_lowercase().starts_with(prefix)));
        resolve::resolve(&entries, environment)
    }
}

/// Reads an environment variable. Invalid UTF-8 becomes U+FFFD, so that it causes an error only if it ends up in one of
/// fusee's values.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}
