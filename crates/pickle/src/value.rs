//! A handle to one value of a pickle.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Error, Result, anyhow, ensure};

use crate::computed::ElementBudget;
use crate::graph::{NONE, Node, NodeId, Object, Pickle};
use crate::{Array, MAX_COMPUTED_ELEMENTS, MAX_DEPTH};

/// The element budget of [`Value::to_small_array`]: enough for about 3,000 numbers in nested lists.
const MAX_SMALL_ARRAY_ELEMENTS: usize = 1 << 16;

/// One value of a [`Pickle`]. It displays as its kind, for errors.
///
/// NumPy wraps an arbitrary Python object in a 0-dimensional array. [`get`](Self::get),
/// [`items`](Self::items) and [`entries`](Self::entries) unwrap such arrays.
#[derive(Clone, Copy)]
pub struct Value<'p> {
    pub(crate) pickle: &'p Pickle<'p>,
    id: NodeId,
}

impl<'p> Value<'p> {
    /// Whether this is Python's `None`.
    pub fn is_none(self) -> bool {
        self.id == NONE
    }

    /// The value of `key` in a dict or a subclass of it, or an object's attribute of that name.
    pub fn get(self, key: &str) -> Option<Self> {
        let has_key = |(name, _): &(Self, Self)| name.as_byte_string() == Some(key.as_bytes());
        let (_, value) = self.get_pairs()?.rfind(has_key)?;
        Some(value.unwrap_object_array())
    }

    /// As [`get`](Self::get), with an error that includes the key.
    pub fn get_required(self, key: &str) -> Result<Self> {
        self.get(key)
            .with_context(|| format!("found {self} without `{key}`"))
    }

    /// The keys and values, in order, of any value that [`get`](Self::get) supports.
    pub fn entries(self) -> Result<impl Iterator<Item = (Self, Self)>> {
        let pairs = self
            .get_pairs()
            .ok_or_else(|| self.create_type_error("a dict"))?;
        Ok(pairs.map(|(key, value)| (key, value.unwrap_object_array())))
    }

    /// The items of a list, tuple or set, or those of a NumPy array of objects in row-major order.
    pub fn items(self) -> Result<impl ExactSizeIterator<Item = Self>> {
        let ids = self.as_sequence().or_else(|| {
            let container = match (self.as_object_array(), self.class()) {
                (Some((_, objects)), _) => objects,
                (_, Some((b"builtins" | b"__builtin__", b"set" | b"frozenset"))) => {
                    self.get_argument(0)
                }
                _ => self.with_id(self.as_object()?.contents),
            };
            container.as_sequence()
        });
        let ids = ids.ok_or_else(|| self.create_type_error("a list"))?;
        Ok(ids
            .iter()
            .map(move |&id| self.with_id(id).unwrap_object_array()))
    }

    /// The text of a string, Python 2's included.
    pub fn as_str(self) -> Option<&'p str> {
        str::from_utf8(self.as_byte_string()?).ok()
    }

    /// The value of a Python number or bool, a NumPy scalar or a one-element array.
    pub fn to_f64(self) -> Result<f64> {
        match *self.node() {
            Node::Int(integer) => Ok(integer as f64),
            Node::Float(float) => Ok(float),
            _ => {
                let array = self.to_small_array()?;
                ensure!(
                    array.len() == 1,
                    "expected one number; found an array of shape {:?}",
                    array.shape()
                );
                Ok(array.to_f64_vec()[0])
            }
        }
    }

    /// Converts a NumPy array or scalar, a PyTorch tensor, a chumpy `Ch` or `Select`, a SciPy sparse
    /// matrix (to dense), a Python number, or nested lists of any of those.
    pub fn to_array(self) -> Result<Array<'p>> {
        ElementBudget::new(MAX_COMPUTED_ELEMENTS).compute_array(self, 0)
    }

    /// As [`to_array`](Self::to_array), with a much lower element limit, for per-sample labels.
    pub fn to_small_array(self) -> Result<Array<'p>> {
        ElementBudget::new(MAX_SMALL_ARRAY_ELEMENTS).compute_array(self, 0)
    }

    pub(crate) fn new(pickle: &'p Pickle<'p>, id: NodeId) -> Self {
        Self { pickle, id }
    }

    pub(crate) fn with_id(self, id: NodeId) -> Self {
        Self { id, ..self }
    }

    pub(crate) fn node(self) -> &'p Node<'p> {
        &self.pickle.nodes[self.id as usize]
    }

    pub(crate) fn create_type_error(self, expected: &str) -> Error {
        anyhow!("expected {expected}; found {self}")
    }

    pub(crate) fn as_sequence(self) -> Option<&'p [NodeId]> {
        self.pickle.get_sequence(self.id)
    }

    /// An item of a tuple or list, or Python's `None` if there is no such item.
    pub(crate) fn get_item(self, index: usize) -> Self {
        self.with_id(
            *self
                .as_sequence()
                .and_then(|ids| ids.get(index))
                .unwrap_or(&NONE),
        )
    }

    fn as_object(self) -> Option<Object> {
        match self.node() {
            Node::Object(object) => Some(*object),
            _ => None,
        }
    }

    pub(crate) fn arguments(self) -> Self {
        self.with_id(self.as_object().map_or(NONE, |object| object.arguments))
    }

    pub(crate) fn get_argument(self, index: usize) -> Self {
        self.arguments().get_item(index)
    }

    pub(crate) fn state(self) -> Self {
        self.with_id(self.as_object().map_or(NONE, |object| object.state))
    }

    /// The module and the name of a class or function.
    pub(crate) fn as_global(self) -> Option<(&'p [u8], &'p [u8])> {
        match *self.node() {
            Node::Global(module, name) => Some((
                self.with_id(module).as_byte_string()?,
                self.with_id(name).as_byte_string()?,
            )),
            _ => None,
        }
    }

    /// The module and the name of the callable that constructs this object.
    pub(crate) fn class(self) -> Option<(&'p [u8], &'p [u8])> {
        self.with_id(self.as_object()?.class).as_global()
    }

    /// The name of this object's class, if it is in `package`.
    pub(crate) fn get_class_name_in(self, package: &str) -> Option<&'p [u8]> {
        let (module, name) = self.class()?;
        matches!(module.strip_prefix(package.as_bytes())?, [] | [b'.', ..]).then_some(name)
    }

    pub(crate) fn as_byte_string(self) -> Option<&'p [u8]> {
        match self.node() {
            Node::String(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Raw bytes. Below protocol 3, Python 3 writes them as a call that encodes Latin-1 text.
    pub(crate) fn to_bytes(self) -> Result<Cow<'p, [u8]>> {
        let bytes = match self.class() {
            Some((b"_codecs", b"encode")) => (self.get_argument(0).as_str()).and_then(|text| {
                text.chars()
                    .map(|character| u8::try_from(character).ok())
                    .collect()
            }),
            Some((_, b"bytes")) => Some(Cow::default()),
            _ => self.as_byte_string().map(Cow::from),
        };
        bytes.ok_or_else(|| self.create_type_error("bytes"))
    }

    pub(crate) fn to_usize(self) -> Result<usize> {
        let integer = match *self.node() {
            Node::Int(integer) => Some(integer),
            _ if self.get_class_name_in("numpy") == Some(b"scalar") => {
                self.to_ndarray()?.to_i64_vec()?.pop()
            }
            _ => None,
        };
        integer
            .and_then(|integer| integer.try_into().ok())
            .ok_or_else(|| self.create_type_error("a non-negative integer"))
    }

    /// A shape, or strides.
    pub(crate) fn to_sizes(self) -> Result<Vec<usize>> {
        let ids = self
            .as_sequence()
            .ok_or_else(|| self.create_type_error("a shape"))?;
        ensure!(
            ids.len() <= MAX_DEPTH,
            "an array has more than {MAX_DEPTH} axes"
        );
        ids.iter().map(|&id| self.with_id(id).to_usize()).collect()
    }

    fn get_pairs(self) -> Option<impl DoubleEndedIterator<Item = (Self, Self)>> {
        let get_dict_pairs = |id| match self.with_id(id).node() {
            Node::Dict(items) => Some(items.as_chunks().0),
            _ => None,
        };
        // Python 2 gives an `OrderedDict` its entries as an argument: a list of pairs.
        let pair_list = (self.class() == Some((b"collections", b"OrderedDict")))
            .then(|| self.get_argument(0).as_sequence())
            .flatten();
        let dict_pairs = match (self.as_object(), pair_list) {
            (None, _) => get_dict_pairs(self.id)?,
            (Some(object), None) => get_dict_pairs(object.contents)
                .or_else(|| get_dict_pairs(object.state))
                .unwrap_or_default(),
            (Some(_), Some(_)) => &[],
        };
        let dict_pairs = dict_pairs
            .iter()
            .map(move |&[key, value]| (self.with_id(key), self.with_id(value)));
        let pair_list = pair_list.unwrap_or_default().iter();
        Some(dict_pairs.chain(pair_list.map(move |&pair| {
            (
                self.with_id(pair).get_item(0),
                self.with_id(pair).get_item(1),
            )
        })))
    }

    fn unwrap_object_array(self) -> Self {
        match self.as_object_array() {
            Some(([], objects)) => objects.get_item(0),
            _ => self,
        }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some((module, name)) = self.class() {
            let [module, name] =
                [module, name].map(|text| text[..text.len().min(80)].escape_ascii());
            return write!(f, "an object of `{module}.{name}`");
        }
        f.write_str(match self.node() {
            Node::None => "None",
            Node::Int(_) | Node::Float(_) => "a number",
            Node::String(_) => "a string",
            Node::Tuple(_) => "a tuple",
            Node::List(_) => "a list",
            Node::Dict(_) => "a dict",
            Node::Global(..) => "a class",
            Node::Object(_) => "an object",
            Node::Persistent(_) => "a persistent reference",
        })
    }
}
