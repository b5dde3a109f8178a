//! Turns a payload into Camunda's typed variables, and a worker's variables into a result.
//!
//! Values pass through as text, so that no number loses a digit.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::failure::{Answer, Failure};
use crate::job::payload;

pub(super) type Variables = BTreeMap<String, Variable>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Variable {
    r#type: Option<String>,
    value: Option<Box<RawValue>>,
    #[serde(default)]
    value_info: Option<ValueInfo>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ValueInfo {
    #[serde(skip_serializing_if = "Option::is_none")]
    serialization_data_format: Option<String>,
}

/// The members of an object, or else the whole payload as the variable `payload`.
pub(super) fn of_payload(payload: &str) -> Variables {
    match serde_json::from_str::<BTreeMap<String, &RawValue>>(payload) {
        Ok(members) => members.into_iter().map(|(name, json)| (name, Variable::of(json.get()))).collect(),
        Err(_) => [("payload".to_owned(), Variable::of(payload.trim()))].into(),
    }
}

/// An object with a member for each variable, or `None` if there is no variable.
pub(super) fn to_json(variables: impl IntoIterator<Item = (String, Variable)>) -> Answer<Option<Arc<str>>> {
    let member = |(name, variable): (String, Variable)| match variable.into_json() {
        Ok(json) => Ok((name, json)),
        Err(error) => Err(Failure::invalid(format!("the variable {name:?} does not hold JSON: {error}"))),
    };
    let members = variables.into_iter().map(member).collect::<Answer<BTreeMap<_, _>>>()?;
    let json = (!members.is_empty()).then(|| payload::encode_value(&members)).transpose();
    json.map_err(|error| Failure::invalid(format!("the variables are refused: {error}")))
}

impl Variable {
    fn of(json: &str) -> Self {
        let r#type = match json.as_bytes().first() {
            Some(b'"') => "String",
            Some(b't' | b'f') => "Boolean",
            Some(b'n') => "Null",
            _ if json.parse::<i32>().is_ok() => "Integer",
            _ if json.parse::<i64>().is_ok() => "Long",
            _ if json.contains(['.', 'e', 'E']) && json.parse::<f64>().is_ok_and(f64::is_finite) => "Double",
            _ => "Json",
        };
        // A payload that was written from outside may not be JSON at all. Its worker gets it as a string.
        let (r#type, value) = match RawValue::from_string(json.to_owned()) {
            Ok(value) if r#type != "Json" => (r#type, value),
            parsed => (parsed.map_or("String", |_| "Json"), to_raw_value(json).expect("a string")),
        };
        Self { r#type: Some(r#type.to_owned()), value: Some(value), value_info: Some(ValueInfo::default()) }
    }

    /// The types `Json` and `Object` carry their JSON inside a string.
    fn into_json(self) -> serde_json::Result<Option<Box<RawValue>>> {
        let is_type = |name| self.r#type.as_ref().is_some_and(|given| given.eq_ignore_ascii_case(name));
        let format = self.value_info.as_ref().and_then(|info| info.serialization_data_format.as_deref());
        let is_wrapped = is_type("Json") || is_type("Object") && format == Some("application/json");
        match self.value {
            Some(value) if is_wrapped && value.get().starts_with('"') => {
                RawValue::from_string(serde_json::from_str(value.get())?).map(Some)
            }
            value => Ok(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            (-1e300..1e300).prop_map(Value::from),
            "\\PC{0,8}".prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 12, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map("\\PC{0,4}", inner, 0..3).prop_map(|members| json!(members)),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_worker_that_sends_its_variables_back_gives_the_payload(payload in values()) {
            let sent = serde_json::to_string(&of_payload(&format!(" {payload:#} "))).unwrap();
            let result = to_json(serde_json::from_str::<Variables>(&sent).unwrap()).ok().unwrap();
            let result = result.map_or(json!({}), |json| serde_json::from_str(&json).unwrap());
            prop_assert_eq!(result, if payload.is_object() { payload } else { json!({ "payload": payload }) });
        }
    }

    #[test]
    fn each_value_gets_the_narrowest_type() {
        let payload = r#"{"a":2147483647,"b":2147483648,"c":18446744073709551615,"d":1.0,"e":"x","f":[],"g":null,"h":true}"#;
        let types = Vec::from_iter(of_payload(payload).into_values().filter_map(|variable| variable.r#type));
        assert_eq!(types, ["Integer", "Long", "Json", "Double", "String", "Json", "Null", "Boolean"]);
    }
}
