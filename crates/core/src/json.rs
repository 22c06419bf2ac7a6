//! JSON whose numbers keep their digits.
//!
//! `serde_json::Value` rounds a number to a float. Its `arbitrary_precision` feature would not, but Cargo would turn
//! that on in every program that uses the library.

use std::{collections::BTreeMap, fmt};

use json_event_parser::{JsonEvent, SliceJsonParser};
use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

use crate::{
    error::{Kind, Result},
    invalid, limits,
    number::Digits,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Json {
    #[default]
    Null,
    Bool(bool),
    Number(Digits),
    String(String),
    Array(Vec<Json>),
    Object(BTreeMap<String, Json>),
    /// An answer that could not be kept. Parsing never gives it, and an expression that uses it fails.
    Lost,
}

impl Json {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut events = SliceJsonParser::new(bytes);
        let value = Self::read(next_event(&mut events)?, &mut events, limits::JSON_DEPTH)?;
        events.next().transpose().map_err(|error| Kind::Invalid.wrap(error)).map(|_| value)
    }

    fn read(first: JsonEvent, events: &mut SliceJsonParser, depth: usize) -> Result<Self> {
        Ok(match first {
            JsonEvent::Null => Self::Null,
            JsonEvent::Boolean(value) => Self::Bool(value),
            JsonEvent::Number(text) => Self::Number(Digits::from_json(text.into_owned())),
            JsonEvent::String(text) => Self::String(text.into_owned()),
            _ if depth == 0 => {
                return Err(invalid!("it is over the limit of {} levels of nesting", limits::JSON_DEPTH));
            }
            JsonEvent::StartArray => {
                let mut items = Vec::new();
                loop {
                    match next_event(events)? {
                        JsonEvent::EndArray => break Self::Array(items),
                        first => items.push(Self::read(first, events, depth - 1)?),
                    }
                }
            }
            _ => {
                let mut fields = BTreeMap::new();
                while let JsonEvent::ObjectKey(name) = next_event(events)? {
                    fields.insert(name.into_owned(), Self::read(next_event(events)?, events, depth - 1)?);
                }
                Self::Object(fields)
            }
        })
    }

    /// For JSON that was checked before it was stored.
    pub fn from_raw(raw: &RawValue) -> Self {
        Self::parse(raw.get().as_bytes()).unwrap_or_default()
    }

    pub fn to_raw(&self) -> Box<RawValue> {
        serde_json::value::to_raw_value(self).expect("its keys are strings, and its numbers are JSON's")
    }

    pub fn object<K: Into<String>>(fields: impl IntoIterator<Item = (K, Self)>) -> Self {
        Self::Object(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    /// A string as it is, and a number or a boolean as JSON writes it.
    pub fn scalar_text(&self) -> Option<String> {
        match self {
            Self::String(text) => Some(text.clone()),
            Self::Bool(value) => Some(value.to_string()),
            Self::Number(digits) => Some(digits.as_str().to_owned()),
            Self::Null | Self::Array(_) | Self::Object(_) | Self::Lost => None,
        }
    }
}

fn next_event<'a>(events: &mut SliceJsonParser<'a>) -> Result<JsonEvent<'a>> {
    events.next().ok_or_else(|| invalid!("it ends too early"))?.map_err(|error| Kind::Invalid.wrap(error))
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null | Self::Lost => serializer.serialize_unit(),
            Self::Bool(value) => value.serialize(serializer),
            Self::Number(digits) => serde_json::from_str::<&RawValue>(digits.as_str())
                .map_err(S::Error::custom)?
                .serialize(serializer),
            Self::String(text) => text.serialize(serializer),
            Self::Array(items) => items.serialize(serializer),
            Self::Object(fields) => fields.serialize(serializer),
        }
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_raw().get())
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<Option<&str>> for Json {
    fn from(text: Option<&str>) -> Self {
        text.map_or(Self::Null, Self::from)
    }
}

impl From<i64> for Json {
    fn from(number: i64) -> Self {
        Self::Number(Digits::from_json(number.to_string()))
    }
}

/// For serde's `skip_serializing_if`, so that stored JSON stays small.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_one_json_value_is_refused() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Json::parse(nested(limits::JSON_DEPTH).as_bytes()).is_ok());
        let deep = nested(limits::JSON_DEPTH + 1);
        let texts =
            ["", " ", "1 2", "{} x", "[1,]", "{\"a\"}", "{\"a\":1,}", "{\"a\":1]", "[1}", "]", "[", "01"];
        for text in texts.into_iter().chain(["1.", "-", "+1", "NaN", "\"\\ud800\"", "\"a\nb\"", &deep]) {
            assert!(Json::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn spacing_order_and_the_spelling_of_a_number_make_no_other_value() {
        let parse = |text: &str| Json::parse(text.as_bytes()).unwrap();
        assert_eq!(
            parse(r#"{"a": [19.90, 1e2, -0], "b": "\u00e9"}"#),
            parse(r#"{"b":"é","a":[19.9,100,0]}"#)
        );
        assert_ne!(parse("25000000000000000001"), parse("25000000000000000002"));
        assert_ne!(parse("1e99999999999999999999"), parse("1e99999999999999999998"));
    }
}
