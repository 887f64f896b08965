//! The value of a dataset's `LOSS_WEIGHT`.

use serde_json::Value as Json;

use crate::error::Result;
use crate::field::Field;
use crate::node::{Node, join_key};

/// The factor on the losses of a dataset's samples.
#[derive(Clone, Debug, PartialEq)]
pub enum DatasetLossWeight {
    /// One factor for all loss terms.
    AllTerms(f64),
    /// Names of loss terms, in any letter case, with their factors. Other terms have the factor 1.
    ByTerm(Vec<(String, f64)>),
}

impl DatasetLossWeight {
    /// The factor on the loss term `term_name`.
    pub fn get_factor(&self, term_name: &str) -> f64 {
        match self {
            Self::AllTerms(factor) => *factor,
            Self::ByTerm(factors) => (factors.iter())
                .find(|(name, _)| name.eq_ignore_ascii_case(term_name))
                .map_or(1.0, |(_, factor)| *factor),
        }
    }
}

impl Field for DatasetLossWeight {
    fn describe_type() -> String {
        "a number, or a mapping of loss terms to numbers".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        if node.as_map().is_none() {
            return Ok(f64::read(node, key)?.map(Self::AllTerms));
        }
        let factors = node.entries().map(|(name, value)| {
            let factor = f64::read(value, key)?.filter(|&factor| factor >= 0.0);
            let build_error =
                || value.build_mismatch_error(&join_key(key, name), "a number, 0 or more");
            Ok((name.to_owned(), factor.ok_or_else(build_error)?))
        });
        factors.collect::<Result<_>>().map(Self::ByTerm).map(Some)
    }

    fn to_json(&self) -> Json {
        match self {
            Self::AllTerms(factor) => (*factor).into(),
            Self::ByTerm(factors) => factors.iter().cloned().collect(),
        }
    }
}
