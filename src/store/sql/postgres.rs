//! How values travel to and from PostgreSQL.

use std::borrow::Cow;
use std::io::Write;

use diesel::pg::{Pg, PgValue};
use diesel::query_builder::AstPass;
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{self, Array, BigInt, Bool, Nullable, SqlType, Text};
use diesel::{QueryResult, deserialize};
use uuid::Uuid;

use crate::store::sql::{self, Codec};

/// The values that only PostgreSQL binds.
pub(crate) enum Value<'a> {
    Bool(bool),
    Ints(Vec<Option<i64>>),
    Texts(Vec<Option<Cow<'a, str>>>),
    Ids(Vec<Uuid>),
    Addresses(Vec<Address>),
}

impl<'a> From<Value<'a>> for sql::Value<'a> {
    fn from(value: Value<'a>) -> Self {
        Self::Postgres(value)
    }
}

pub(crate) fn ints<T>(items: &[T], read: impl Fn(&T) -> i64) -> Value<'static> {
    optional_ints(items, |item| Some(read(item)))
}

pub(crate) fn optional_ints<T>(items: &[T], read: impl Fn(&T) -> Option<i64>) -> Value<'static> {
    Value::Ints(items.iter().map(read).collect())
}

pub(crate) fn texts<'a, T>(items: &'a [T], read: impl Fn(&'a T) -> Option<&'a str>) -> Value<'a> {
    Value::Texts(items.iter().map(|item| read(item).map(Cow::Borrowed)).collect())
}

/// Leaves out the nulls at the end, which `unnest` puts back.
pub(crate) fn sparse_texts<'a, T>(items: &'a [T], read: impl Fn(&'a T) -> Option<&'a str>) -> Value<'a> {
    texts(&items[..items.iter().rposition(|item| read(item).is_some()).map_or(0, |last| last + 1)], read)
}

impl Value<'_> {
    pub(super) fn into_owned(self) -> Value<'static> {
        let own = |text: Option<Cow<'_, str>>| text.map(|text| text.into_owned().into());
        match self {
            Self::Bool(flag) => Value::Bool(flag),
            Self::Ints(ints) => Value::Ints(ints),
            Self::Texts(texts) => Value::Texts(texts.into_iter().map(own).collect()),
            Self::Ids(ids) => Value::Ids(ids),
            Self::Addresses(addresses) => Value::Addresses(addresses),
        }
    }

    /// For a column whose first value stands in for the missing ones.
    pub(crate) fn once_if_alike(mut self) -> Self {
        fn shorten<T: PartialEq>(values: &mut Vec<T>) {
            if values.iter().all(|value| *value == values[0]) {
                values.truncate(1);
            }
        }
        match &mut self {
            Self::Ints(ints) => shorten(ints),
            Self::Texts(texts) => shorten(texts),
            _ => {}
        }
        self
    }
}

#[derive(SqlType)]
#[diesel(postgres_type(oid = 27, array_oid = 1010))]
struct Tid;

/// A `ctid`: its six bytes as a number.
#[derive(Debug)]
pub(crate) struct Address(pub i64);

impl ToSql<Tid, Pg> for Address {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        out.write_all(&self.0.to_be_bytes()[2..])?;
        Ok(IsNull::No)
    }
}

/// Integers of every width, booleans and addresses all arrive as big-endian bytes.
pub(crate) fn read_int(bytes: &[u8]) -> i64 {
    let Some((first, rest)) = bytes.split_first() else { return 0 };
    rest.iter().fold(first.cast_signed().into(), |int: i64, &byte| int << 8 | i64::from(byte))
}

impl Codec for Pg {
    const CACHES_STATEMENTS: bool = false;

    fn bind<'b>(value: &'b sql::Value<'_>, out: &mut AstPass<'_, 'b, Self>) -> QueryResult<()> {
        match value {
            sql::Value::Int(int) => out.push_bind_param::<BigInt, _>(int),
            sql::Value::Text(text) => out.push_bind_param::<Nullable<Text>, _>(text),
            sql::Value::Id(id) => out.push_bind_param::<sql_types::Uuid, _>(id),
            sql::Value::Postgres(value) => match value {
                Value::Bool(flag) => out.push_bind_param::<Bool, _>(flag),
                Value::Ints(ints) => out.push_bind_param::<Array<Nullable<BigInt>>, _>(ints),
                Value::Texts(texts) => out.push_bind_param::<Array<Nullable<Text>>, _>(texts),
                Value::Ids(ids) => out.push_bind_param::<Array<sql_types::Uuid>, _>(ids),
                Value::Addresses(addresses) => out.push_bind_param::<Array<Tid>, _>(addresses),
            },
        }
    }

    fn int(raw: PgValue<'_>) -> deserialize::Result<i64> {
        Ok(read_int(raw.as_bytes()))
    }

    fn bytes<T>(raw: PgValue<'_>, read: impl FnOnce(&[u8]) -> T) -> T {
        read(raw.as_bytes())
    }
}
