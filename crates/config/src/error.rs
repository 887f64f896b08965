//! The crate's error, and the source location that it refers to.

use std::fmt;
use std::sync::Arc;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Where a value was written: a line of a file, or an override.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    source: Arc<str>,
    line: Option<usize>,
    is_user_input: bool,
}

impl Origin {
    pub fn new(source: impl Into<Arc<str>>) -> Self {
        Self {
            source: source.into(),
            line: None,
            is_user_input: true,
        }
    }

    /// The same source at `line`, counted from 1. An override is named by its text instead.
    pub fn at_line(&self, line: usize) -> Self {
        Self {
            line: self.line.map(|_| line),
            ..self.clone()
        }
    }

    /// The first line of a file, whose values have line numbers.
    pub fn from_file(name: &str) -> Self {
        Self {
            line: Some(1),
            ..Self::new(name)
        }
    }

    /// The same location, for values that a program generated.
    pub fn into_generated(self) -> Self {
        Self {
            is_user_input: false,
            ..self
        }
    }

    /// Whether a user wrote the value. Only user input is checked for typos, since a saved config
    /// must load in every later version, including a stricter one.
    pub fn is_user_input(&self) -> bool {
        self.is_user_input
    }

    /// The file's name, or the override's text.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether the value comes from outside a file.
    pub fn is_override(&self) -> bool {
        self.line.is_none()
    }

    /// An error at this location. `key` is empty if the error concerns no key.
    pub fn build_error(&self, key: &str, message: impl Into<String>) -> Error {
        Error {
            origin: self.clone(),
            key: key.into(),
            message: message.into(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.source),
            None => f.write_str(&self.source),
        }
    }
}

/// An invalid config. Displays as `file:line: KEY: message`.
#[derive(Clone, Debug)]
pub struct Error {
    origin: Origin,
    key: String,
    message: String,
}

impl Error {
    /// The offending dotted key, unless the error is about an entire file or its syntax.
    pub fn key(&self) -> Option<&str> {
        Some(self.key.as_str()).filter(|key| !key.is_empty())
    }

    /// Whether the offending value is an override.
    pub(crate) fn is_in_override(&self) -> bool {
        self.origin.is_override() && self.origin.is_user_input()
    }

    /// The offending line, counted from 1, if the value came from a file.
    pub fn line(&self) -> Option<usize> {
        self.origin.line
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.key() {
            Some(key) => write!(f, "{}: {key}: {}", self.origin, self.message),
            None => write!(f, "{}: {}", self.origin, self.message),
        }
    }
}

impl std::error::Error for Error {}
