//! Finds NaN and infinity in a value. serde_json writes `null` for them without an error, and the handler would then
//! fail to decode the payload or get another value.

use std::fmt::Display;

use serde::ser::{self, Serialize, Serializer};

/// The first float in the value that JSON cannot hold.
pub(super) fn first_non_finite(value: &impl Serialize) -> Option<f64> {
    match value.serialize(Search) {
        Err(Stop::Found(float)) => Some(float),
        Ok(()) | Err(Stop::NotSerializable) => None,
    }
}

/// A serializer that writes nothing, and stops at a float that is not finite.
struct Search;

#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error("{0} is not finite")]
    Found(f64),
    #[error("the value cannot be serialised")]
    NotSerializable,
}

impl ser::Error for Stop {
    fn custom<T: Display>(_: T) -> Self {
        Self::NotSerializable
    }
}

type Searched = Result<(), Stop>;
type Name = &'static str;

/// Methods for values that hold no float.
macro_rules! skip {
    ($($method:ident($($argument:ty),*);)*) => {$(
        fn $method(self, $(_: $argument),*) -> Searched {
            Ok(())
        }
    )*};
}

/// Methods for values that wrap one other value.
macro_rules! search_inner {
    ($($method:ident($($argument:ty),*);)*) => {$(
        fn $method<T: Serialize + ?Sized>(self, $(_: $argument,)* inner: &T) -> Searched {
            inner.serialize(self)
        }
    )*};
}

/// Methods that begin a value with members.
macro_rules! begin {
    ($($method:ident($($argument:ty),*) -> $compound:ident;)*) => {$(
        type $compound = Self;

        fn $method(self, $(_: $argument),*) -> Result<Self, Stop> {
            Ok(self)
        }
    )*};
}

/// The traits through which those members arrive.
macro_rules! search_members {
    ($($compound:ident: $($method:ident($($argument:ty)?)),+;)*) => {$(
        impl ser::$compound for Search {
            type Ok = ();
            type Error = Stop;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $argument,)? member: &T) -> Searched {
                member.serialize(Search)
            })+

            fn end(self) -> Searched {
                Ok(())
            }
        }
    )*};
}

impl Serializer for Search {
    type Ok = ();
    type Error = Stop;

    fn serialize_f32(self, float: f32) -> Searched {
        self.serialize_f64(float.into())
    }

    fn serialize_f64(self, float: f64) -> Searched {
        if float.is_finite() { Ok(()) } else { Err(Stop::Found(float)) }
    }

    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Searched {
        Ok(())
    }

    skip! {
        serialize_bool(bool); serialize_char(char); serialize_str(&str); serialize_bytes(&[u8]);
        serialize_i8(i8); serialize_i16(i16); serialize_i32(i32); serialize_i64(i64); serialize_i128(i128);
        serialize_u8(u8); serialize_u16(u16); serialize_u32(u32); serialize_u64(u64); serialize_u128(u128);
        serialize_none(); serialize_unit(); serialize_unit_struct(Name); serialize_unit_variant(Name, u32, Name);
    }

    search_inner! {
        serialize_some();
        serialize_newtype_struct(Name);
        serialize_newtype_variant(Name, u32, Name);
    }

    begin! {
        serialize_seq(Option<usize>) -> SerializeSeq;
        serialize_tuple(usize) -> SerializeTuple;
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct;
        serialize_tuple_variant(Name, u32, Name, usize) -> SerializeTupleVariant;
        serialize_map(Option<usize>) -> SerializeMap;
        serialize_struct(Name, usize) -> SerializeStruct;
        serialize_struct_variant(Name, u32, Name, usize) -> SerializeStructVariant;
    }
}

search_members! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(Name);
    SerializeStructVariant: serialize_field(Name);
}
