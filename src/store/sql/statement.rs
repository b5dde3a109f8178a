//! A finished statement with its values, and how diesel sends it.

use std::borrow::Cow;
use std::time::Duration;

use diesel::backend::Backend;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::sql_types::Untyped;
use diesel::{QueryResult, deserialize};
use uuid::Uuid;

use crate::job::{InstanceId, JobId};
use crate::model::State;
#[cfg(feature = "postgres")]
use crate::store::sql::postgres;
use crate::time::{DbTime, micros};

pub(crate) enum Value<'a> {
    Int(i64),
    Text(Option<Cow<'a, str>>),
    Id(Uuid),
    #[cfg(feature = "postgres")]
    Postgres(postgres::Value<'a>),
}

impl Value<'_> {
    pub fn text_bytes(&self) -> usize {
        if let Self::Text(Some(text)) = self { text.len() } else { 0 }
    }

    fn into_owned(self) -> Value<'static> {
        match self {
            Self::Int(int) => Value::Int(int),
            Self::Text(text) => Value::Text(text.map(|text| text.into_owned().into())),
            Self::Id(id) => Value::Id(id),
            #[cfg(feature = "postgres")]
            Self::Postgres(value) => Value::Postgres(value.into_owned()),
        }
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
    &'a str => |value| Self::Text(Some(value.into()));
    Option<&'a str> => |value| Self::Text(value.map(Cow::Borrowed));
    Uuid => |value| Self::Id(value);
    JobId => |value| Self::Id(value.0);
    InstanceId => |value| Self::Id(value.0);
}

#[derive(Default)]
pub(crate) struct Statement<'a> {
    pub(super) text: String,
    /// Each value with its offset in `text`.
    pub(super) values: Vec<(usize, Value<'a>)>,
    /// Whether it is worth preparing once. `None` leaves that to the backend.
    pub reusable: Option<bool>,
}

impl<'a> Statement<'a> {
    pub fn into_owned(self) -> Statement<'static> {
        let values = self.values.into_iter().map(|(offset, value)| (offset, value.into_owned())).collect();
        Statement { text: self.text, values, reusable: self.reusable }
    }

    /// The text with a placeholder for each value, and the values. PostgreSQL's placeholders are numbered.
    #[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
    pub fn with_placeholders(self, are_numbered: bool) -> (String, Vec<Value<'a>>) {
        use std::fmt::Write;
        let (mut text, mut written) = (String::with_capacity(self.text.len() + 4 * self.values.len()), 0);
        for (number, &(offset, _)) in (1..).zip(&self.values) {
            text += &self.text[written..offset];
            _ = if are_numbered { write!(text, "${number}") } else { text.write_char('?') };
            written = offset;
        }
        (text + &self.text[written..], self.values.into_iter().map(|(_, value)| value).collect())
    }
}

/// How one diesel backend binds and reads the few types that the store uses.
pub(crate) trait Codec: Backend {
    const CACHES_STATEMENTS: bool;

    fn bind<'b>(value: &'b Value<'_>, out: &mut AstPass<'_, 'b, Self>) -> QueryResult<()>;
    fn int(raw: Self::RawValue<'_>) -> deserialize::Result<i64>;
    fn bytes<T>(raw: Self::RawValue<'_>, read: impl FnOnce(&[u8]) -> T) -> T;
}

impl<DB: Codec> QueryFragment<DB> for Statement<'_> {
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
impl QueryId for Statement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Statement<'_> {
    type SqlType = Untyped;
}
