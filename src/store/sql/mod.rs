//! Builds statements whose table names are chosen at run time.
//!
//! In a template, `?` is a bound value and `{name}` is a fragment of the database's syntax, one of
//! the [`constants`], or the name of a table, index or function, which gets the prefix. Users' text only ever travels as a bound value.

mod constants;
pub(crate) mod driver;
pub(crate) mod fault;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod row;
mod statement;
pub(crate) mod syntax;

pub(crate) use self::row::{DieselRow, Row};
pub(crate) use self::statement::{Codec, Statement, Value};
use crate::job::JobId;
use crate::store::sql::syntax::{Fragment, Syntax};
use crate::time::Clock;

/// The most ids or names in one `IN` list. From 1,000 on, MariaDB turns a list into a subquery, which may scan.
pub(crate) const IDS_PER_STATEMENT: usize = 900;

/// The values for a template's question marks.
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::store::sql::Value::from($value)),*] };
}
pub(crate) use values;

pub(crate) struct Sql<'a> {
    pub syntax: &'static dyn Syntax,
    prefix: &'a str,
    clock: &'a Clock,
    pub statement: Statement<'a>,
}

impl<'a> Sql<'a> {
    pub fn new(syntax: &'static dyn Syntax, prefix: &'a str, clock: &'a Clock) -> Self {
        Self { syntax, prefix, clock, statement: Statement::default() }
    }

    #[must_use]
    pub fn push(mut self, template: &str, values: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut values = values.into_iter();
        self.expand(template, &mut values);
        debug_assert!(values.next().is_none(), "too many values for {template}");
        self
    }

    /// Appends text that differs from call to call. diesel never evicts a statement, so this one is not cached.
    #[must_use]
    pub fn push_varying(mut self, template: &str, values: impl IntoIterator<Item = Value<'a>>) -> Self {
        self.statement.reusable = Some(false);
        self.push(template, values)
    }

    #[must_use]
    pub fn reusable(mut self, is_reusable: bool) -> Self {
        self.statement.reusable = Some(is_reusable);
        self
    }

    /// Appends a test of whether a column holds one of these values.
    #[must_use]
    pub fn push_list(self, column: &str, values: impl Iterator<Item = Value<'a>>) -> Self {
        let list = values.enumerate().fold(self.push(column, []).push(" IN (", []), |sql, (index, value)| {
            sql.push(if index == 0 { "?" } else { ", ?" }, [value])
        });
        let is_empty = list.statement.text.ends_with('(')
            && list.statement.values.last().is_none_or(|(offset, _)| *offset < list.statement.text.len());
        list.push_varying(if is_empty { "NULL)" } else { ")" }, [])
    }

    /// Narrows a condition to the rows of these jobs, in a table with a `job_id` column.
    #[must_use]
    pub fn push_jobs(self, jobs: &[JobId]) -> Self {
        match *jobs {
            [only] => self.push(" AND job_id = ?", [only.into()]),
            _ => self.syntax.push_job_ids(self.push(" AND ", []), jobs),
        }
    }

    pub fn text(&self) -> &str {
        &self.statement.text
    }

    /// Puts plain text into the statement, at an offset before its first bound value.
    #[must_use]
    pub fn insert(mut self, at: usize, text: &str) -> Self {
        if !text.is_empty() {
            self.statement.text.insert_str(at, text);
            self.statement.values.iter_mut().for_each(|(offset, _)| *offset += text.len());
        }
        self
    }

    /// The text of a statement that binds nothing.
    pub fn into_text(self) -> String {
        debug_assert!(self.statement.values.is_empty());
        self.statement.text
    }

    fn expand(&mut self, mut template: &str, values: &mut dyn Iterator<Item = Value<'a>>) {
        while let Some(at) = template.bytes().position(|byte| matches!(byte, b'?' | b'{')) {
            self.statement.text.push_str(&template[..at]);
            if let Some(rest) = template[at..].strip_prefix('?') {
                self.statement.values.push((
                    self.statement.text.len(),
                    values.next().expect("a value for each question mark"),
                ));
                template = rest;
                continue;
            }
            let (name, rest) = template[at + 1..].split_once('}').expect("a closing brace");
            match self.syntax.fragment(name) {
                // A test's clock stands in for the server's. It is written out, because a script cannot bind a value.
                Some(Fragment::Text(_)) if name == "now" && self.clock.is_stopped() => {
                    self.statement.text += &format!("({})", self.clock.now().0);
                    self.statement.reusable = Some(false);
                }
                Some(Fragment::Text(fragment)) => self.expand(fragment, values),
                Some(Fragment::LocalClock) => {
                    self.statement.values.push((self.statement.text.len(), Value::Int(self.clock.now().0)));
                }
                None => match constants::named(name) {
                    Some(number) => self.statement.text += &number.to_string(),
                    None => {
                        debug_assert!(
                            constants::OBJECTS.contains(&name),
                            "a template names the unknown {{{name}}}"
                        );
                        self.statement.text.extend([self.prefix, name]);
                    }
                },
            }
            template = rest;
        }
        self.statement.text.push_str(template);
    }
}

/// Numbers as the inside of an `IN (...)`.
pub(crate) fn list(numbers: impl IntoIterator<Item = i64>) -> String {
    use std::fmt::Write;
    let mut text = String::new();
    for number in numbers {
        let _ = write!(text, "{number},");
    }
    text.pop();
    text
}
