//! A parsed pickle: an arena of values.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;

use crate::reader::ByteReader;
use crate::torch::Storages;
use crate::{Value, unpickler};

/// An index into [`Pickle::nodes`].
pub(crate) type NodeId = u32;

/// The ids of `None`, `False` and `True` in every pickle.
pub(crate) const NONE: NodeId = 0;
pub(crate) const FALSE: NodeId = 1;
pub(crate) const TRUE: NodeId = 2;

pub(crate) enum Node<'a> {
    None,
    Int(i64),
    /// A float, or an integer beyond 64 bits.
    Float(f64),
    /// Text as UTF-8, or bytes. Python 2 does not distinguish them.
    String(Cow<'a, [u8]>),
    /// Its items are in [`Pickle::tuple_items`].
    Tuple(Range<u32>),
    /// A list or a set.
    List(Vec<NodeId>),
    /// Alternating keys and values.
    Dict(Vec<NodeId>),
    /// A class or function, by module name and qualified name.
    Global(NodeId, NodeId),
    Object(Object),
    /// A reference to data outside the pickle.
    Persistent(NodeId),
}

/// A recorded call, which is never executed.
#[derive(Clone, Copy)]
pub(crate) struct Object {
    pub class: NodeId,
    pub arguments: NodeId,
    pub state: NodeId,
    /// The items that were added to it, if it is a subclass of `list` or `dict`.
    pub contents: NodeId,
}

/// The values of a pickle or a PyTorch checkpoint. Strings and arrays borrow from its bytes.
pub struct Pickle<'a> {
    pub(crate) nodes: Vec<Node<'a>>,
    pub(crate) tuple_items: Vec<NodeId>,
    pub(crate) root: NodeId,
    pub(crate) storages: Storages<'a>,
}

impl<'a> Pickle<'a> {
    /// Parses a pickle of protocol 0 to 5. An error reports the offset of the invalid instruction.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        unpickler::read_pickle(&mut ByteReader::new(bytes))
    }

    /// The object that was pickled.
    pub fn root(&self) -> Value<'_> {
        Value::new(self, self.root)
    }

    /// The items of a tuple, list or set.
    pub(crate) fn get_sequence(&self, id: NodeId) -> Option<&[NodeId]> {
        match &self.nodes[id as usize] {
            Node::Tuple(range) => Some(&self.tuple_items[range.start as usize..range.end as usize]),
            Node::List(items) => Some(items),
            _ => None,
        }
    }
}
