//! Payloads as JSON text, within the limits on size and depth.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::finite::first_non_finite;
use super::{JobError, JobResult};
use crate::error::{Error, Result};

pub(crate) const MAX_BYTES: usize = 8 << 20;
/// From this size on, the engine takes extra care over the memory that a payload needs.
pub(crate) const LARGE_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 128;

pub(crate) fn encode(value: &impl Serialize) -> Result<String> {
    let mut json = Bounded(Vec::with_capacity(64));
    serde_json::to_writer(&mut json, value).map_err(|error| match error.is_io() {
        true => too_large(),
        false => Error::Invalid(format!("the payload cannot be written as JSON: {error}")),
    })?;
    let json = String::from_utf8(json.0).expect("serde_json writes UTF-8");
    check_depth(&json)?;
    // NaN and infinity are written as `null`, so a payload without one needs no search.
    if let Some(float) = json.contains("null").then(|| first_non_finite(value)).flatten() {
        return Err(Error::Invalid(format!(
            "the payload holds {float}, but JSON has no NaN or infinity; use an Option or a string for it"
        )));
    }
    Ok(json)
}

/// As [`encode`], for what a handler or a step returns. Another attempt would return the same, so the error is final.
pub(crate) fn encode_value(value: &impl Serialize) -> JobResult<Arc<str>> {
    encode(value).map(Arc::from).map_err(|error| JobError::give_up(about_a_value(&error)))
}

/// Rewords an error of this module for a value that is not a job's payload.
pub(crate) fn about_a_value(error: &Error) -> String {
    error.to_string().replacen("the payload", "the value", 1)
}

/// Accepts JSON text as it stands, so that large numbers and the order of keys are kept.
pub(crate) fn check(json: &str) -> Result<()> {
    if json.len() > MAX_BYTES {
        return Err(too_large());
    }
    check_depth(json)?;
    match serde_json::from_str::<IgnoredAny>(json) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::Invalid(format!("the payload is not JSON: {error}"))),
    }
}

pub(crate) fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    check_depth(json)?;
    let mut reader = serde_json::Deserializer::from_str(json);
    // serde_json's own limit is one level short of ours.
    reader.disable_recursion_limit();
    T::deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value))
        .map_err(|error| Error::Invalid(format!("the payload cannot be decoded: {error}")))
}

fn too_large() -> Error {
    Error::Invalid("the payload is over the limit of 8 MiB".to_owned())
}

fn check_depth(json: &str) -> Result<()> {
    // Counting is many times faster than tracking strings, and settles nearly every payload.
    if json.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count() <= MAX_DEPTH {
        return Ok(());
    }
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Error::Invalid(format!("the payload is nested more than {MAX_DEPTH} levels deep")));
        }
    }
    Ok(())
}

/// Stops an oversized value at the limit, before all of it is in memory.
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn nested(depth: usize) -> String {
        "[".repeat(depth) + &"]".repeat(depth)
    }

    #[test]
    fn the_deepest_accepted_payload_decodes() {
        check(&nested(128)).unwrap();
        assert_eq!(encode(&decode::<Value>(&nested(128)).unwrap()).unwrap(), nested(128));
        assert!(check(&nested(129)).unwrap_err().to_string().contains("128 levels"));
        assert!(decode::<Value>(&nested(1_000_000)).is_err());
    }

    #[test]
    fn brackets_in_strings_are_not_levels() {
        let text = format!("\\\"{}", "[".repeat(500));
        assert_eq!(decode::<String>(&encode(&text).unwrap()).unwrap(), text);
    }

    #[test]
    fn a_float_comes_back_to_its_last_bit() {
        let mut random = fastrand::Rng::with_seed(1);
        let floats: Vec<_> = (0..1000).map(|_| random.f64() * 1e-9).collect();
        assert_eq!(decode::<Vec<f64>>(&encode(&floats).unwrap()).unwrap(), floats);
    }

    #[test]
    fn nan_and_infinity_are_refused_wherever_they_are() {
        #[derive(Serialize)]
        enum Shape {
            Newtype(f32),
            Tuple(u128, Option<f64>),
            Struct { absent: Option<u8>, nested: Vec<std::collections::BTreeMap<u8, (u8, f64)>> },
        }
        struct AsKey(f64);
        impl Serialize for AsKey {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map([(self.0, 1)])
            }
        }
        for float in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1.5] {
            let results = [
                encode(&float),
                encode(&Shape::Newtype(float as f32)),
                encode(&Shape::Tuple(1, Some(float))),
                encode(&Shape::Struct { absent: None, nested: vec![[(1, (2, float))].into()] }),
                encode(&AsKey(float)),
            ];
            for result in results {
                assert_eq!(result.is_err_and(|error| error.to_string().contains("NaN")), !float.is_finite());
            }
        }
    }

    #[test]
    fn the_size_limit_is_exact() {
        assert_eq!(encode(&"x".repeat(MAX_BYTES - 2)).unwrap().len(), MAX_BYTES);
        assert!(encode(&"x".repeat(MAX_BYTES - 1)).unwrap_err().to_string().contains("8 MiB"));
    }
}
