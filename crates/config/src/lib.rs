//! Baton's configuration: one validated, immutable tree, from a file and command-line overrides.
//!
//! ```
//! use baton_config::Config;
//!
//! let text = "TRAIN: {LR: 3e-4}\nMY: {MARGIN: 2}";
//! let config = Config::from_yaml(text, &["train.batch_size=8".into()])?;
//! assert_eq!((config.train.lr, config.train.batch_size), (3e-4, 8));
//! assert_eq!(config.get::<f64>("MY.MARGIN")?, Some(2.0));
//! # Ok::<(), baton_config::Error>(())
//! ```
//!
//! Text is parsed into an untyped tree that records each value's file and line. Bases, overrides,
//! references and the dataset registry are merged in that form, and the result is read into [`Settings`], to
//! which a [`Config`] dereferences. Each key is declared once, under `keys/` or `tasks/`: the declaration
//! defines its field, default, constraint, resume policy and row in [`format_reference`].
//!
//! The resolution order is: Hydra `defaults` and `BASE`, overrides, `${...}`, `trainer.*`, the choice of
//! head, the dataset registry.

#![warn(missing_docs)]

mod architecture;
mod compose;
mod config;
mod custom_keys;
mod deserialize;
mod difference;
mod encoding;
mod error;
mod field;
mod files;
mod keys;
mod map;
mod merge;
mod node;
mod parse;
mod reference;
mod registry;
mod requests;
mod save;
mod scalar;
mod schema;
mod size;
mod tasks;
mod upstream;

pub use architecture::{ARCHITECTURE_KEYS, Architecture, NORMALIZATION_KEYS, VitArchitecture};
pub use config::Config;
pub use difference::{Difference, DifferenceKind, is_path_key};
pub use encoding::{InvalidTextError, decode_text};
pub use error::Error;
pub use field::{ChannelValues, ClassMap, Urls};
pub use keys::*;
pub use merge::{list_override_keys, normalize_overrides};
pub use reference::format_reference;
pub use requests::InputKind;
pub use size::{Size, get_scales, make_divisible};
pub use tasks::*;
