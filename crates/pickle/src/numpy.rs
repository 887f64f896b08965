//! Decodes the arrays and scalars that NumPy 1 and 2 pickle.

use anyhow::{Context, Result, bail};

use crate::graph::{Node, NodeId};
use crate::{Array, ElementType, Value};

const INVALID_TEXT_MESSAGE: &str = "the string is not valid Unicode";

impl<'p> Value<'p> {
    /// The shape and the list of elements of an array of Python objects.
    pub(crate) fn as_object_array(self) -> Option<(&'p [NodeId], Self)> {
        let (shape, elements) = (self.state().get_item(1), self.state().get_item(4));
        let is_array =
            elements.as_sequence().is_some() && self.get_class_name_in("numpy")? == b"_reconstruct";
        is_array.then_some((shape.as_sequence()?, elements))
    }

    /// The text of a `str`, of UTF-8 `bytes`, or of a NumPy scalar of either kind.
    pub fn decode_text(self) -> Result<String> {
        if self.get_class_name_in("numpy") == Some(b"scalar") {
            return decode_element(self.get_argument(0), &self.get_argument(1).to_bytes()?);
        }
        let bytes = (self.to_bytes()).map_err(|_| self.create_type_error("a string"))?;
        String::from_utf8(bytes.into()).context(INVALID_TEXT_MESSAGE)
    }

    /// The texts of a list or a one-dimensional array of strings.
    pub fn decode_strings(self) -> Result<Vec<String>> {
        if let Ok(items) = self.items() {
            return items.map(Self::decode_text).collect();
        }
        let state = self.state();
        let (shape, bytes) = (state.get_item(1).to_sizes()?, state.get_item(4).to_bytes()?);
        let item_bytes = match shape[..] {
            [len] if len > 0 && !bytes.is_empty() && bytes.len().is_multiple_of(len) => {
                bytes.len() / len
            }
            _ => return Err(self.create_type_error("a list of strings")),
        };
        let decode_item = |item| {
            Ok(decode_element(state.get_item(2), item)?
                .trim_end_matches('\0')
                .into())
        };
        bytes.chunks_exact(item_bytes).map(decode_item).collect()
    }

    /// An array or a scalar of numbers.
    pub(crate) fn to_ndarray(self) -> Result<Array<'p>> {
        let (state, get_argument) = (self.state(), |index| self.get_argument(index));
        match self.get_class_name_in("numpy") {
            Some(b"scalar") => create_view(get_argument(0), Vec::new(), get_argument(1), false),
            Some(b"_reconstruct") => {
                let is_column_major = matches!(state.get_item(3).node(), Node::Int(1));
                create_view(
                    state.get_item(2),
                    state.get_item(1).to_sizes()?,
                    state.get_item(4),
                    is_column_major,
                )
            }
            Some(b"_frombuffer") => {
                let is_column_major = get_argument(3).as_byte_string() == Some(b"F");
                let array = create_view(
                    get_argument(1),
                    get_argument(2).to_sizes()?,
                    get_argument(0),
                    is_column_major,
                )?;
                match get_argument(4) {
                    order if is_column_major || order.is_none() => Ok(array),
                    order => array.permute_axes(&order.to_sizes()?),
                }
            }
            _ => Err(self.create_type_error("an array of numbers")),
        }
    }
}

/// Decodes one element of a string `dtype`.
fn decode_element(dtype: Value, bytes: &[u8]) -> Result<String> {
    let code = dtype.get_argument(0).as_byte_string().unwrap_or_default();
    let text = match code.first() {
        Some(b'U') => {
            let to_code_point = match dtype.state().get_item(1).as_byte_string() {
                Some(b">") => u32::from_be_bytes,
                _ => u32::from_le_bytes,
            };
            let units = bytes.as_chunks().0.iter();
            units
                .map(|&unit| char::from_u32(to_code_point(unit)))
                .collect()
        }
        Some(b'S') => String::from_utf8(bytes.into()).ok(),
        _ => bail!("expected a string; found a NumPy value of another dtype"),
    };
    text.context(INVALID_TEXT_MESSAGE)
}

fn create_view<'p>(
    dtype: Value,
    shape: Vec<usize>,
    data: Value<'p>,
    is_column_major: bool,
) -> Result<Array<'p>> {
    let code = dtype.get_argument(0).as_byte_string().unwrap_or_default();
    let element_type = ElementType::from_numpy_code(code).with_context(|| {
        format!(
            "expected an array of real numbers; found the dtype `{}`",
            code[..code.len().min(16)].escape_ascii()
        )
    })?;
    let array = match is_column_major {
        true => Array::from_column_major(element_type, shape, data.to_bytes()?)?,
        false => Array::new(element_type, shape, data.to_bytes()?)?,
    };
    Ok(array.with_byte_order(dtype.state().get_item(1).as_byte_string() == Some(b">")))
}
