//! Statements whose table names are chosen at run time, and rows read without a schema.
//!
//! In a template, `?` is a bound value and `{name}` is a fragment of the database's syntax, one of
//! the [`constants`], or the name of a table, index or function, which gets the prefix. Users' text only ever travels as a bound value.

mod constants;
pub(crate) mod driver;
pub(crate) mod fault;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod syntax;

use std::time::Duration;

use diesel::backend::Backend;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::result::Error::DeserializationError;
use diesel::row::Field;
use diesel::sql_types::Untyped;
use diesel::{QueryResult, deserialize};
use uuid::Uuid;

use crate::job::{InstanceId, JobId};
use crate::model::State;
use crate::store::sql::syntax::{Fragment, Syntax};
use crate::time::{Clock, DbTime, micros};

/// The most ids or names in one `IN` list. From 1,000 on, MariaDB turns a list into a subquery, which may scan.
pub(crate) const IDS_PER_STATEMENT: usize = 900;

pub(crate) enum Value<'a> {
    Int(i64),
    Text(Option<&'a str>),
    Id(Uuid),
    #[cfg(feature = "postgres")]
    Postgres(postgres::Value<'a>),
}

impl Value<'_> {
    pub fn text_bytes(&self) -> usize {
        if let Self::Text(Some(text)) = self { text.len() } else { 0 }
    }
}

macro_rules! value_from {
    ($($type:ty => |$value:ident| $convert:expr;)*) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from($value: $type) -> Self {
                $convert
            }
        }
    )*};
}

value_from! {
    i64 => |value| Self::Int(value);
    i32 => |value| Self::Int(value.into());
    u32 => |value| Self::Int(value.into());
    usize => |value| Self::Int(value as i64);
    State => |value| Self::Int(value as i64);
    DbTime => |value| Self::Int(value.0);
    Duration => |value| Self::Int(micros(value));
    &'a str => |value| Self::Text(Some(value));
    Option<&'a str> => |value| Self::Text(value);
    Uuid => |value| Self::Id(value);
    JobId => |value| Self::Id(value.0);
    InstanceId => |value| Self::Id(value.0);
}

/// The values for a template's question marks.
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::store::sql::Value::from($value)),*] };
}
pub(crate) use values;

pub(crate) struct Sql<'a> {
    pub syntax: &'static dyn Syntax,
    prefix: &'a str,
    clock: &'a Clock,
    text: String,
    /// Each value with its offset in `text`.
    values: Vec<(usize, Value<'a>)>,
    /// Whether it is worth preparing once. `None` leaves that to the backend.
    reusable: Option<bool>,
}

impl<'a> Sql<'a> {
    pub fn new(syntax: &'static dyn Syntax, prefix: &'a str, clock: &'a Clock) -> Self {
        Self { syntax, prefix, clock, text: String::new(), values: Vec::new(), reusable: None }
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
        self.reusable = Some(false);
        self.push(template, values)
    }

    #[must_use]
    pub fn reusable(self, is_reusable: bool) -> Self {
        Self { reusable: Some(is_reusable), ..self }
    }

    /// Appends a test of whether a column holds one of these values.
    #[must_use]
    pub fn push_list(self, column: &str, values: impl Iterator<Item = Value<'a>>) -> Self {
        let list = values.enumerate().fold(self.push(column, []).push(" IN (", []), |sql, (index, value)| {
            sql.push(if index == 0 { "?" } else { ", ?" }, [value])
        });
        let is_empty = list.text.ends_with('(')
            && list.values.last().is_none_or(|(offset, _)| *offset < list.text.len());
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
        &self.text
    }

    /// Puts plain text into the statement, at an offset before its first bound value.
    #[must_use]
    pub fn insert(mut self, at: usize, text: &str) -> Self {
        if !text.is_empty() {
            self.text.insert_str(at, text);
            self.values.iter_mut().for_each(|(offset, _)| *offset += text.len());
        }
        self
    }

    /// The text of a statement that binds nothing.
    pub fn into_text(self) -> String {
        debug_assert!(self.values.is_empty());
        self.text
    }

    fn expand(&mut self, mut template: &str, values: &mut dyn Iterator<Item = Value<'a>>) {
        while let Some(at) = template.bytes().position(|byte| matches!(byte, b'?' | b'{')) {
            self.text.push_str(&template[..at]);
            if let Some(rest) = template[at..].strip_prefix('?') {
                self.values.push((self.text.len(), values.next().expect("a value for each question mark")));
                template = rest;
                continue;
            }
            let (name, rest) = template[at + 1..].split_once('}').expect("a closing brace");
            match self.syntax.fragment(name) {
                Some(Fragment::Text(fragment)) => self.expand(fragment, values),
                Some(Fragment::LocalClock) => {
                    self.values.push((self.text.len(), Value::Int(self.clock.now().0)));
                }
                None => match constants::named(name) {
                    Some(number) => self.text += &number.to_string(),
                    None => {
                        debug_assert!(
                            constants::OBJECTS.contains(&name),
                            "a template names the unknown {{{name}}}"
                        );
                        self.text.extend([self.prefix, name]);
                    }
                },
            }
            template = rest;
        }
        self.text.push_str(template);
    }
}

/// How one diesel backend binds and reads the few types that the store uses.
pub(crate) trait Codec: Backend {
    const CACHES_STATEMENTS: bool;

    fn bind<'b>(value: &'b Value<'_>, out: &mut AstPass<'_, 'b, Self>) -> QueryResult<()>;
    fn int(raw: Self::RawValue<'_>) -> deserialize::Result<i64>;
    fn bytes<T>(raw: Self::RawValue<'_>, read: impl FnOnce(&[u8]) -> T) -> T;
}

impl<DB: Codec> QueryFragment<DB> for Sql<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, DB>) -> QueryResult<()> {
        if !self.reusable.unwrap_or(DB::CACHES_STATEMENTS) {
            out.unsafe_to_cache_prepared();
        }
        let mut written = 0;
        for (offset, value) in &self.values {
            out.push_sql(&self.text[written..*offset]);
            DB::bind(value, &mut out)?;
            written = *offset;
        }
        out.push_sql(&self.text[written..]);
        Ok(())
    }
}

/// Cached by its text. With a static id, a second table prefix would run the first one's SQL.
impl QueryId for Sql<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Sql<'_> {
    type SqlType = Untyped;
}

/// One row of a result, read by column number.
pub(crate) trait Row {
    /// NULL reads as 0.
    fn int(&self, column: usize) -> QueryResult<i64>;
    fn id(&self, column: usize) -> QueryResult<Uuid>;
    fn optional_text(&self, column: usize) -> Option<String>;
    fn is_utf8(&self, column: usize) -> bool;

    fn text(&self, column: usize) -> String {
        self.optional_text(column).unwrap_or_default()
    }

    fn time(&self, column: usize) -> QueryResult<DbTime> {
        self.int(column).map(DbTime)
    }

    fn count(&self, column: usize) -> QueryResult<u32> {
        self.int(column).map(|count| count.clamp(0, u32::MAX.into()) as u32)
    }
}

pub(crate) struct DieselRow<R, DB>(pub R, pub std::marker::PhantomData<DB>);

impl<'a, R: diesel::row::Row<'a, DB>, DB: Codec> DieselRow<R, DB> {
    fn read<T>(&self, column: usize, read: impl FnOnce(DB::RawValue<'_>) -> T) -> Option<T> {
        self.0.get(column)?.value().map(read)
    }
}

impl<'a, R: diesel::row::Row<'a, DB>, DB: Codec> Row for DieselRow<R, DB> {
    fn int(&self, column: usize) -> QueryResult<i64> {
        self.read(column, DB::int).unwrap_or(Ok(0)).map_err(DeserializationError)
    }

    fn id(&self, column: usize) -> QueryResult<Uuid> {
        let id = self.read(column, |raw| DB::bytes(raw, Uuid::from_slice)).unwrap_or(Ok(Uuid::nil()));
        id.map_err(|error| DeserializationError(error.into()))
    }

    fn optional_text(&self, column: usize) -> Option<String> {
        // Lossy, because one row that was written from outside must not fail the batch around it.
        self.read(column, |raw| DB::bytes(raw, |bytes| String::from_utf8_lossy(bytes).into_owned()))
    }

    fn is_utf8(&self, column: usize) -> bool {
        self.read(column, |raw| DB::bytes(raw, |bytes| str::from_utf8(bytes).is_ok())).unwrap_or(true)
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
