//! Reads any serde type from the untyped tree, with the same notations as the declared keys.

use serde::de::value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::Value as Json;

use crate::node::{Node, Value};
use crate::scalar;

impl<'de> IntoDeserializer<'de, Error> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The item of `names` that equals `name` in any letter case, or else `name` itself.
fn match_name<'a>(name: &'a str, names: &[&'a str]) -> &'a str {
    names
        .iter()
        .copied()
        .find(|candidate| candidate.eq_ignore_ascii_case(name))
        .unwrap_or(name)
}

/// Text that does not parse goes to `deserialize_any`, where the visitor formats the error.
macro_rules! scalars {
    ($($method:ident: $parse:path => $visit:ident,)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.as_text().and_then($parse) {
                Some(value) => visitor.$visit(value),
                None => self.deserialize_any(visitor),
            }
        }
    )+};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Quoted(text) | Value::Literal(text) => visitor.visit_str(text),
            Value::Plain(text) => Json::deserialize_any(scalar::infer_value(text), visitor)
                .map_err(serde::de::Error::custom),
            Value::List(items) => SeqDeserializer::new(items.iter()).deserialize_any(visitor),
            Value::Map(map) => MapDeserializer::new(map.iter()).deserialize_any(visitor),
        }
    }

    scalars! {
        deserialize_bool: scalar::parse_bool => visit_bool,
        deserialize_i8: scalar::parse_integer => visit_i8,
        deserialize_i16: scalar::parse_integer => visit_i16,
        deserialize_i32: scalar::parse_integer => visit_i32,
        deserialize_i64: scalar::parse_integer => visit_i64,
        deserialize_i128: scalar::parse_integer => visit_i128,
        deserialize_u8: scalar::parse_integer => visit_u8,
        deserialize_u16: scalar::parse_integer => visit_u16,
        deserialize_u32: scalar::parse_integer => visit_u32,
        deserialize_u64: scalar::parse_integer => visit_u64,
        deserialize_u128: scalar::parse_integer => visit_u128,
        deserialize_f32: scalar::parse_float => visit_f64,
        deserialize_f64: scalar::parse_float => visit_f64,
        deserialize_char: Some => visit_str,
        deserialize_str: Some => visit_str,
        deserialize_string: Some => visit_str,
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Some(map) = self.as_map() else {
            return self.deserialize_any(visitor);
        };
        MapDeserializer::new(
            map.iter()
                .map(|(name, node)| (match_name(name, fields), node)),
        )
        .deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if let Some(text) = self.as_text() {
            return visitor.visit_enum(match_name(text, variants).into_deserializer());
        }
        let entries = self
            .entries()
            .map(|(name, node)| (match_name(name, variants), node));
        visitor.visit_enum(MapAccessDeserializer::new(MapDeserializer::new(entries)))
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}
