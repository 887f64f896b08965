//! The specification of a key, and the macros that declare keys.

use serde_json::Value as Json;

use crate::error::Result;
use crate::field::Field;
use crate::node::{Node, join_key};
use crate::parse;

/// The declaration of one key or section.
pub(crate) struct KeySpec {
    pub name: String,
    pub doc: &'static str,
    /// The default, as it would be written in an override. `None` for a required key.
    pub default: Option<&'static str>,
    pub constraint: Constraint,
    pub resume: ResumePolicy,
    pub shape: KeyShape,
    /// A description of the key's type.
    pub type_description: String,
}

pub(crate) enum KeyShape {
    Leaf,
    Section(Vec<KeySpec>),
    /// A mapping from user-defined names to sections with these keys.
    Named(Vec<KeySpec>),
}

/// How a key may change when a run is resumed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResumePolicy {
    /// Any change. On a section, this applies to all of its keys.
    Free,
    /// No change, since it defines the model or the data. On a section, each key's policy applies.
    Fixed,
    /// A path that may change if the data at the new path is the same.
    SameContent,
    /// Any change except to or from zero.
    OnOff,
    /// A change between unset and false, which produce the same samples.
    Flag,
    /// Any change that preserves the global batch size.
    GlobalBatch,
}

/// The valid subset of a key's type. On a list, it applies to each item.
#[derive(Clone, Copy)]
pub(crate) enum Constraint {
    Any,
    AtLeast(i64),
    Between(i64, i64),
    Positive,
    /// From 0 up to, but not including, 1.
    Fraction,
    /// Above 0, up to and including 1.
    PositiveFraction,
    /// A description of the valid values, and their test.
    Predicate(&'static str, fn(f64) -> bool),
    DirectoryName,
}

impl Constraint {
    fn accepts(self, value: &Json) -> bool {
        match (self, value, value.as_f64()) {
            (_, Json::Array(items), _) => items.iter().all(|item| self.accepts(item)),
            (Self::DirectoryName, Json::String(name), _) => {
                let is_unsafe = |c: char| c.is_control() || c == '/' || c == '\\';
                name.len() <= 200 && name != "." && name != ".." && !name.contains(is_unsafe)
            }
            (Self::AtLeast(min), _, Some(x)) => x >= min as f64,
            (Self::Between(min, max), _, Some(x)) => (min as f64..=max as f64).contains(&x),
            (Self::Positive, _, Some(x)) => x > 0.0,
            (Self::Fraction, _, Some(x)) => (0.0..1.0).contains(&x),
            (Self::PositiveFraction, _, Some(x)) => x > 0.0 && x <= 1.0,
            (Self::Predicate(_, is_valid), _, Some(x)) => is_valid(x),
            _ => true,
        }
    }
}

impl KeySpec {
    /// The specification of a struct field of type `T`.
    pub fn new<T: Field>(
        field: &str,
        doc: &'static str,
        default: Option<&'static str>,
        constraint: Constraint,
        resume: ResumePolicy,
    ) -> Self {
        // `type` is a Rust keyword.
        let name = if field == "kind" {
            "TYPE".into()
        } else {
            field.to_uppercase()
        };
        Self {
            name,
            doc: doc.trim(),
            default,
            constraint,
            resume,
            shape: T::shape(),
            type_description: T::describe_type(),
        }
    }

    /// A description of the valid values.
    pub fn describe_valid_values(&self) -> String {
        let limit = match self.constraint {
            Constraint::Any => return self.type_description.clone(),
            Constraint::AtLeast(min) => format!("{min} or more"),
            Constraint::Between(min, max) => format!("from {min} to {max}"),
            Constraint::Positive => "above 0".into(),
            Constraint::Fraction => "from 0 to below 1".into(),
            Constraint::PositiveFraction => "above 0 and at most 1".into(),
            Constraint::Predicate(description, _) => description.into(),
            Constraint::DirectoryName => {
                "one directory name of at most 200 bytes, without slashes".into()
            }
        };
        format!("{}, {limit}", self.type_description)
    }

    /// Reads and checks this key's value in `section`, which is at the path `parent`.
    pub fn read<T: Field>(&self, section: &Node, parent: &str) -> Result<T> {
        let key = join_key(parent, &self.name);
        let default;
        let node = match (section.find(&self.name), self.default) {
            (Some(node), _) => node,
            (None, Some(text)) => {
                default = parse::parse_value(text, &section.origin, &key)?;
                &default
            }
            (None, None) => {
                return Err(section.origin.build_error(
                    &key,
                    format!("missing; expected {}", self.describe_valid_values()),
                ));
            }
        };
        T::read(node, &key)?
            .filter(|value| self.constraint.accepts(&value.to_json()))
            .ok_or_else(|| node.build_mismatch_error(&key, &self.describe_valid_values()))
    }

    /// Whether it is unset by default. The presence of such a section enables a feature.
    pub fn is_optional(&self) -> bool {
        self.default == Some("null")
    }

    /// The keys of a section, or of each named entry.
    pub fn children(&self) -> &[KeySpec] {
        match &self.shape {
            KeyShape::Leaf => &[],
            KeyShape::Section(keys) | KeyShape::Named(keys) => keys,
        }
    }
}

/// The key named `name`, in any letter case.
pub(crate) fn find_key<'a>(keys: &'a [KeySpec], name: &str) -> Option<&'a KeySpec> {
    keys.iter().find(|key| key.name.eq_ignore_ascii_case(name))
}

/// The key at a dotted path that traverses only sections.
pub(crate) fn find_key_by_path<'a>(keys: &'a [KeySpec], path: &str) -> Option<&'a KeySpec> {
    match path.split_once('.') {
        None => find_key(keys, path),
        Some((name, rest)) => match &find_key(keys, name)?.shape {
            KeyShape::Section(keys) => find_key_by_path(keys, rest),
            _ => None,
        },
    }
}

/// Declares a section: a struct with one key for each field.
///
/// A field is written as `name: Type = "default", Constraint, ResumePolicy;`. Its doc comment becomes its row in
/// the reference. A field without a default is required. A field in an `extra` block is not a key.
macro_rules! section {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[doc = $doc:literal])+ $field:ident: $type:ty $(= $default:literal)?, $constraint:expr, $resume:ident;)+
        }
        $(extra { $(#[$extra_meta:meta])+ $extra:ident: $extra_type:ty; })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$extra_meta])+ pub $extra: $extra_type,)?
            $($(#[doc = $doc])+ pub $field: $type,)+
        }

        const _: () = {
            use $crate::field::Field;
            use $crate::node::Node;
            use $crate::schema::{Constraint::*, KeySpec, ResumePolicy, KeyShape};

            struct Keys {
                $($field: KeySpec,)+
            }

            fn declare_keys() -> Keys {
                Keys {
                    $($field: KeySpec::new::<$type>(
                        stringify!($field),
                        concat!($($doc),+),
                        None $(.or(Some($default)))?,
                        $constraint,
                        ResumePolicy::$resume,
                    ),)+
                }
            }

            impl Field for $name {
                fn describe_type() -> String {
                    "a mapping of keys".into()
                }

                fn shape() -> KeyShape {
                    let keys = declare_keys();
                    KeyShape::Section(vec![$(keys.$field),+])
                }

                fn read(node: &Node, key: &str) -> $crate::error::Result<Option<Self>> {
                    if node.as_map().is_none() && !node.is_null() {
                        return Ok(None);
                    }
                    let keys = declare_keys();
                    Ok(Some(Self {
                        $($extra: Default::default(),)?
                        $($field: keys.$field.read(node, key)?,)+
                    }))
                }

                fn to_json(&self) -> serde_json::Value {
                    let keys = declare_keys();
                    [$((keys.$field.name, self.$field.to_json())),+].into_iter().collect()
                }
            }
        };
    };
}

/// Declares an enum whose variants are selected by name, in any letter case.
macro_rules! choice {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])+ $variant:ident = $text:literal $(| $alias:literal)*,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$doc])+ $variant,)+
        }

        impl $name {
            /// The name of this choice in a config file.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl $crate::field::Field for $name {
            fn describe_type() -> String {
                $crate::schema::format_alternatives(&[$($text $(, $alias)*),+])
            }

            fn read(node: &$crate::node::Node, _: &str) -> $crate::error::Result<Option<Self>> {
                let text = node.as_text().unwrap_or_default().trim();
                let names = [$(($text, Self::$variant) $(, ($alias, Self::$variant))*),+];
                Ok(names.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, choice)| choice))
            }

            fn to_json(&self) -> serde_json::Value {
                self.as_str().into()
            }
        }
    };
}

pub(crate) use {choice, section};

/// Formats `names` as "`a`, `b` or `c`".
pub(crate) fn format_alternatives(names: &[impl AsRef<str>]) -> String {
    let names: Vec<_> = names
        .iter()
        .map(|name| format!("`{}`", name.as_ref()))
        .collect();
    match names.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => names.concat(),
    }
}
