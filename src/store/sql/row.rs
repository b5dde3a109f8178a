//! The rows of a result, from any driver.

use std::marker::PhantomData;

use diesel::QueryResult;
use diesel::result::Error::DeserializationError;
use diesel::row::Field;
use uuid::Uuid;

use crate::store::sql::Codec;
use crate::time::DbTime;

/// One row of a result, read by column number.
pub(crate) trait Row {
    /// NULL reads as 0.
    fn int(&self, column: usize) -> QueryResult<i64>;

    /// Shows a column of text or bytes to `read`, unless it is NULL.
    fn bytes(&self, column: usize, read: &mut dyn FnMut(&[u8]));

    fn id(&self, column: usize) -> QueryResult<Uuid> {
        let mut id = Ok(Uuid::nil());
        self.bytes(column, &mut |bytes| id = Uuid::from_slice(bytes));
        id.map_err(|error| DeserializationError(error.into()))
    }

    fn optional_text(&self, column: usize) -> Option<String> {
        let mut text = None;
        // Lossy, because one row that was written from outside must not fail the batch around it.
        self.bytes(column, &mut |bytes| text = Some(String::from_utf8_lossy(bytes).into_owned()));
        text
    }

    fn is_utf8(&self, column: usize) -> bool {
        let mut is_utf8 = true;
        self.bytes(column, &mut |bytes| is_utf8 = str::from_utf8(bytes).is_ok());
        is_utf8
    }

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

pub(crate) struct DieselRow<R, DB>(pub R, pub PhantomData<fn(DB)>);

impl<'a, R: diesel::row::Row<'a, DB>, DB: Codec> DieselRow<R, DB> {
    fn read<T>(&self, column: usize, read: impl FnOnce(DB::RawValue<'_>) -> T) -> Option<T> {
        self.0.get(column)?.value().map(read)
    }
}

impl<'a, R: diesel::row::Row<'a, DB>, DB: Codec> Row for DieselRow<R, DB> {
    fn int(&self, column: usize) -> QueryResult<i64> {
        self.read(column, DB::int).unwrap_or(Ok(0)).map_err(DeserializationError)
    }

    fn bytes(&self, column: usize, read: &mut dyn FnMut(&[u8])) {
        self.read(column, |raw| DB::bytes(raw, read));
    }
}
