//! The types that a key can have.

use std::path::PathBuf;

use serde_json::Value as Json;

use crate::error::Result;
use crate::node::{Node, Value, join_key};
use crate::parse::MAX_DEPTH;
use crate::scalar;
use crate::schema::KeyShape;

/// A type that can be read from the untyped tree and written back.
pub(crate) trait Field: Sized {
    /// A description of the type, to follow "expected".
    fn describe_type() -> String;

    fn shape() -> KeyShape {
        KeyShape::Leaf
    }

    /// Returns `None` for a value of another type, which the caller reports with the key's
    /// constraint, or an error that has a more specific message.
    fn read(node: &Node, key: &str) -> Result<Option<Self>>;

    fn to_json(&self) -> Json;
}

macro_rules! scalar_fields {
    ($($type:ty: $describe_type:literal, $parse:path;)+) => {$(
        impl Field for $type {
            fn describe_type() -> String {
                $describe_type.into()
            }

            fn read(node: &Node, _: &str) -> Result<Option<Self>> {
                Ok(node.as_text().and_then($parse))
            }

            fn to_json(&self) -> Json {
                (*self).into()
            }
        }
    )+};
}

scalar_fields! {
    bool: "true or false", scalar::parse_bool;
    f64: "a number", scalar::parse_float;
    i64: "an integer", scalar::parse_integer;
    u64: "an integer", scalar::parse_integer;
    usize: "an integer", scalar::parse_integer;
}

impl Field for String {
    fn describe_type() -> String {
        "text".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        if let Value::Literal(text) = &node.value {
            return Ok((!text.is_empty()).then(|| text.clone()));
        }
        let Some(text) = node.as_text().filter(|text| !text.trim().is_empty()) else {
            return Ok(None);
        };
        if text.contains("${") {
            return Err(node.build_mismatch_error(
                key,
                "a literal value, since `${...}` is not expanded here",
            ));
        }
        if text.contains(char::is_control) {
            let message = format!(
                "{:.80} contains a line break or another control character; inside double quotes \
                 a backslash starts an escape sequence, so write paths with `/`",
                format!("{text:?}")
            );
            return Err(node.origin.build_error(key, message));
        }
        Ok(Some(expand_tilde(text)))
    }

    fn to_json(&self) -> Json {
        self.as_str().into()
    }
}

/// Replaces a leading `~` by the home directory.
pub(crate) fn expand_tilde(text: &str) -> String {
    let get_home_directory = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::tilde_with_context(text, get_home_directory).into()
}

impl Field for PathBuf {
    fn describe_type() -> String {
        "a path".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        Ok(String::read(node, key)?.map(Self::from))
    }

    fn to_json(&self) -> Json {
        self.to_string_lossy().into()
    }
}

impl<T: Field> Field for Option<T> {
    fn describe_type() -> String {
        T::describe_type()
    }

    fn shape() -> KeyShape {
        T::shape()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        if node.is_unset() {
            Ok(Some(None))
        } else {
            Ok(T::read(node, key)?.map(Some))
        }
    }

    fn to_json(&self) -> Json {
        self.as_ref().map_or(Json::Null, T::to_json)
    }
}

/// The numbers of a list, of a Python tuple or list written as text, or of a single scalar.
fn parse_numbers<T>(node: &Node, parse: fn(&str) -> Option<T>) -> Option<Vec<T>> {
    match &node.value {
        Value::Null => Some(Vec::new()),
        Value::Map(_) => None,
        Value::List(items) => items.iter().map(|item| parse(item.as_text()?)).collect(),
        Value::Plain(text) | Value::Quoted(text) | Value::Literal(text) => {
            let strip_delimiters =
                |open, close| text.trim().strip_prefix(open)?.strip_suffix(close);
            match strip_delimiters('(', ')').or_else(|| strip_delimiters('[', ']')) {
                Some(items) => items.trim().split_terminator(',').map(parse).collect(),
                None => parse(text).map(|number| vec![number]),
            }
        }
    }
}

macro_rules! list_fields {
    ($($type:ty: $describe_type:literal, $parse:path;)+) => {$(
        impl Field for $type {
            fn describe_type() -> String {
                $describe_type.into()
            }

            fn read(node: &Node, _: &str) -> Result<Option<Self>> {
                Ok(parse_numbers(node, $parse).and_then(|items| items.as_slice().try_into().ok()))
            }

            fn to_json(&self) -> Json {
                self.as_slice().into()
            }
        }
    )+};
}

list_fields! {
    [f64; 2]: "a list of 2 numbers", scalar::parse_float;
    [usize; 2]: "a list of 2 integers", scalar::parse_integer::<usize>;
    Vec<f64>: "a list of numbers", scalar::parse_float;
    [f64; 3]: "a list of 3 numbers", scalar::parse_float;
    Vec<u64>: "a list of integers", scalar::parse_integer::<u64>;
    Vec<usize>: "a list of integers", scalar::parse_integer::<usize>;
}

/// One number for each of an image's three channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChannelValues(pub [f64; 3]);

impl Field for ChannelValues {
    fn describe_type() -> String {
        "one number, or a list of 3".into()
    }

    fn read(node: &Node, _: &str) -> Result<Option<Self>> {
        Ok(match parse_numbers(node, scalar::parse_float).as_deref() {
            Some(&[value]) => Some(Self([value; 3])),
            // MNN's lists have a fourth item, for alpha.
            Some(&[a, b, c] | &[a, b, c, _]) => Some(Self([a, b, c])),
            _ => None,
        })
    }

    fn to_json(&self) -> Json {
        self.0.to_json()
    }
}

impl Field for Vec<String> {
    fn describe_type() -> String {
        "a list of names".into()
    }

    fn read(node: &Node, _: &str) -> Result<Option<Self>> {
        Ok(match &node.value {
            Value::Null => Some(Vec::new()),
            Value::List(items) => items
                .iter()
                .map(|item| item.as_text().map(Into::into))
                .collect(),
            _ => None,
        })
    }

    fn to_json(&self) -> Json {
        self.as_slice().into()
    }
}

/// Patterns for tar shards, with `~` and variables expanded and braces unexpanded.
#[derive(Clone, Debug, PartialEq)]
pub struct Urls(pub Vec<String>);

impl Field for Urls {
    fn describe_type() -> String {
        "a path or a list of paths".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        let items = match &node.value {
            Value::List(items) => items.as_slice(),
            _ => std::slice::from_ref(node),
        };
        let expand_item = |item: &Node| {
            let text = item.as_text().unwrap_or_default();
            let mut brace_depth = 0_usize;
            if text.contains(|character| {
                brace_depth = (brace_depth + usize::from(character == '{'))
                    .saturating_sub(usize::from(character == '}'));
                brace_depth > MAX_DEPTH
            }) {
                let message = format!("braces are nested more than {MAX_DEPTH} levels deep");
                return Err(item.origin.build_error(key, message));
            }
            if item.is_literal() {
                return String::read(item, key);
            }
            let text = shellexpand::env(text).map_err(|error| {
                item.origin
                    .build_error(key, format!("the variable `{}` is not set", error.var_name))
            })?;
            String::read(&Value::Quoted(text.into()).into_node(&item.origin), key)
        };
        let patterns: Option<Vec<_>> = items.iter().map(expand_item).collect::<Result<_>>()?;
        Ok(patterns.filter(|patterns| !patterns.is_empty()).map(Self))
    }

    fn to_json(&self) -> Json {
        self.0.to_json()
    }
}

/// Names of class directories with their labels, in file order.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassMap(pub Vec<(String, usize)>);

impl Field for ClassMap {
    fn describe_type() -> String {
        "a mapping of directory names to labels".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        let pairs = node.entries().map(|(name, label)| {
            let number = usize::read(label, key)?.filter(|&number| number < 1_000_000);
            let build_error =
                || label.build_mismatch_error(&join_key(key, name), "an integer, from 0 to 999999");
            Ok((name.to_owned(), number.ok_or_else(build_error)?))
        });
        let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
        Ok((!pairs.is_empty()).then_some(Self(pairs)))
    }

    fn to_json(&self) -> Json {
        self.0.iter().cloned().collect()
    }
}
