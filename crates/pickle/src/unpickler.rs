//! The stack machine of protocols 0 to 5. Instructions are named as in Python's `pickletools`.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use crate::MAX_INSTRUCTIONS;
use crate::graph::{FALSE, NONE, Node, NodeId, Object, Pickle, TRUE};
use crate::reader::{ByteReader, parse_decimal, parse_long, unescape_unicode, unquote_string};

const STOP: u8 = b'.';
const STACK_UNDERFLOW: &str = "stack underflow";
/// Marks an unset memo entry.
const VACANT: NodeId = NodeId::MAX;

/// Reads one pickle, and leaves `reader` at the byte after it.
pub(crate) fn read_pickle<'a>(reader: &mut ByteReader<'a>) -> Result<Pickle<'a>> {
    // These capacities fit a typical shard record without reallocation.
    let mut nodes = Vec::with_capacity(256);
    nodes.extend([Node::None, Node::Int(0), Node::Int(1)]);
    let mut unpickler = Unpickler {
        pickle: Pickle {
            nodes,
            tuple_items: Vec::with_capacity(256),
            root: NONE,
            storages: Default::default(),
        },
        stack: Vec::with_capacity(64),
        marks: Vec::new(),
        memo: Vec::with_capacity(256),
    };
    for _ in 0..MAX_INSTRUCTIONS {
        let offset = reader.offset();
        let is_done = reader.read_array().and_then(|[opcode]| {
            unpickler
                .execute_opcode(opcode, reader)
                .map(|()| opcode == STOP)
        });
        if is_done.with_context(|| format!("not a valid pickle at byte {offset}"))? {
            return Ok(unpickler.pickle);
        }
    }
    bail!(
        "the pickle exceeds the limit of {MAX_INSTRUCTIONS} instructions; store its numbers as arrays"
    )
}

struct Unpickler<'a> {
    pickle: Pickle<'a>,
    stack: Vec<NodeId>,
    /// The stack's height at each open MARK.
    marks: Vec<usize>,
    memo: Vec<NodeId>,
}

impl<'a> Unpickler<'a> {
    #[rustfmt::skip] // One opcode per line.
    fn execute_opcode(&mut self, opcode: u8, reader: &mut ByteReader<'a>) -> Result<()> {
        match opcode {
            /* PROTO */ 0x80 => ensure!(reader.read_unsigned::<1>()? <= 5, "unsupported pickle protocol, expected at most 5"),
            /* FRAME */ 0x95 => _ = reader.read_bytes(8)?,
            STOP => self.pickle.root = self.pop()?,
            /* MARK */ b'(' => self.marks.push(self.stack.len()),
            /* POP */ b'0' if self.marks.last() == Some(&self.stack.len()) => _ = self.pop_mark()?,
            /* POP */ b'0' => _ = self.pop()?,
            /* POP_MARK */ b'1' => _ = self.pop_marked_items()?,
            /* DUP */ b'2' => self.stack.push(self.peek()?),

            /* NONE */ b'N' => self.stack.push(NONE),
            /* NEWTRUE */ 0x88 => self.stack.push(TRUE),
            /* NEWFALSE */ 0x89 => self.stack.push(FALSE),
            /* INT, LONG */ b'I' | b'L' => self.push_integer(reader.read_trimmed_line()?)?,
            /* BININT */ b'J' => self.push(parse_long(reader.read_bytes(4)?)),
            /* BININT1 */ b'K' => self.push(Node::Int(reader.read_unsigned::<1>()? as i64)),
            /* BININT2 */ b'M' => self.push(Node::Int(reader.read_unsigned::<2>()? as i64)),
            /* LONG1 */ 0x8a => self.push(parse_long(reader.read_length_prefixed::<1>()?)),
            /* LONG4 */ 0x8b => self.push(parse_long(reader.read_length_prefixed::<4>()?)),
            /* FLOAT */ b'F' => self.push(Node::Float(parse_decimal(reader.read_trimmed_line()?)?)),
            /* BINFLOAT */ b'G' => self.push(Node::Float(f64::from_be_bytes(reader.read_array()?))),

            /* STRING */ b'S' => self.push_string(unquote_string(reader.read_trimmed_line()?)?),
            /* UNICODE */ b'V' => self.push_string(unescape_unicode(reader.read_line()?)?),
            /* SHORT_BINSTRING, -BYTES, -UNICODE */ b'U' | b'C' | 0x8c => self.push_string(reader.read_length_prefixed::<1>()?),
            /* BINSTRING, -BYTES, -UNICODE */ b'T' | b'B' | b'X' => self.push_string(reader.read_length_prefixed::<4>()?),
            /* BINUNICODE8, BINBYTES8, BYTEARRAY8 */ 0x8d | 0x8e | 0x96 => self.push_string(reader.read_length_prefixed::<8>()?),
            /* READONLY_BUFFER */ 0x98 => {}
            /* NEXT_BUFFER */ 0x97 => bail!("out-of-band buffers (`buffer_callback`) are not supported"),

            /* EMPTY_TUPLE */ b')' => self.build_tuple(0)?,
            /* TUPLE1 to TUPLE3 */ 0x85..=0x87 => self.build_tuple(usize::from(opcode - 0x84))?,
            /* TUPLE */ b't' => self.pop_mark().map(|start| self.build_tuple_from(start))?,
            /* EMPTY_LIST, EMPTY_SET */ b']' | 0x8f => self.push(Node::List(Vec::new())),
            /* LIST, FROZENSET */ b'l' | 0x91 => self.pop_marked_items().map(|items| self.push(Node::List(items)))?,
            /* EMPTY_DICT */ b'}' => self.push(Node::Dict(Vec::new())),
            /* DICT */ b'd' => self.pop_marked_items().map(|items| self.push(Node::Dict(items)))?,
            /* APPEND */ b'a' => self.extend_container(self.find_top_start(1)?, false)?,
            /* SETITEM */ b's' => self.extend_container(self.find_top_start(2)?, true)?,
            /* APPENDS, ADDITEMS, SETITEMS */ b'e' | 0x90 | b'u' => self.pop_mark().and_then(|start| self.extend_container(start, opcode == b'u'))?,

            /* PUT */ b'p' => self.store_memo(parse_decimal(reader.read_trimmed_line()?)?, reader.offset())?,
            /* BINPUT */ b'q' => self.store_memo(reader.read_unsigned::<1>()?, reader.offset())?,
            /* LONG_BINPUT */ b'r' => self.store_memo(reader.read_unsigned::<4>()?, reader.offset())?,
            /* MEMOIZE */ 0x94 => self.memo.push(self.peek()?),
            /* GET */ b'g' => self.load_memo(parse_decimal(reader.read_trimmed_line()?)?)?,
            /* BINGET */ b'h' => self.load_memo(reader.read_unsigned::<1>()?)?,
            /* LONG_BINGET */ b'j' => self.load_memo(reader.read_unsigned::<4>()?)?,

            /* GLOBAL */ b'c' => self.push_global(reader)?,
            /* STACK_GLOBAL */ 0x93 => self.pop_pair().map(|(module, name)| self.push(Node::Global(module, name)))?,
            /* EXT1, EXT2, EXT4 */ 0x82..=0x84 => reader.read_bytes(1 << (opcode - 0x82)).map(|_| self.push(Node::Global(NONE, NONE)))?,
            /* REDUCE, NEWOBJ */ b'R' | 0x81 => self.record_call()?,
            /* NEWOBJ_EX */ 0x92 => self.pop().and_then(|_keywords| self.record_call())?,
            /* INST */ b'i' => {
                self.execute_opcode(b't', reader)?;
                self.push_global(reader)?;
                let (arguments, class) = self.pop_pair()?;
                self.stack.extend([class, arguments]);
                self.record_call()?;
            }
            /* OBJ */ b'o' => {
                let class = self.pop_mark()?;
                ensure!(class < self.stack.len(), STACK_UNDERFLOW);
                self.build_tuple_from(class + 1);
                self.record_call()?;
            }
            /* BUILD */ b'b' => {
                let (state, target) = (self.pop()?, self.peek()?);
                if let Node::Object(object) = &mut self.pickle.nodes[target as usize] {
                    object.state = state;
                }
            }
            /* PERSID */ b'P' => {
                self.push_string(reader.read_trimmed_line()?);
                self.execute_opcode(b'Q', reader)?;
            }
            /* BINPERSID */ b'Q' => self.pop().map(|id| self.push(Node::Persistent(id)))?,
            _ => bail!("invalid opcode {opcode:#04x}"),
        }
        Ok(())
    }

    fn add_node(&mut self, node: Node<'a>) -> NodeId {
        self.pickle.nodes.push(node);
        (self.pickle.nodes.len() - 1) as NodeId
    }

    fn push(&mut self, node: Node<'a>) {
        let id = self.add_node(node);
        self.stack.push(id);
    }

    fn peek(&self) -> Result<NodeId> {
        self.stack.last().copied().context(STACK_UNDERFLOW)
    }

    fn pop(&mut self) -> Result<NodeId> {
        self.stack.pop().context(STACK_UNDERFLOW)
    }

    fn pop_pair(&mut self) -> Result<(NodeId, NodeId)> {
        let second = self.pop()?;
        Ok((self.pop()?, second))
    }

    /// The stack index of the first of the top `count` values.
    fn find_top_start(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).context(STACK_UNDERFLOW)
    }

    /// Pops the last mark, and returns the stack index of its first value.
    fn pop_mark(&mut self) -> Result<usize> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        start.context("missing MARK opcode")
    }

    fn pop_marked_items(&mut self) -> Result<Vec<NodeId>> {
        self.pop_mark().map(|start| self.stack.split_off(start))
    }

    fn push_integer(&mut self, text: &[u8]) -> Result<()> {
        let integer = parse_decimal(text).map(Node::Int);
        self.push(integer.or_else(|_| parse_decimal(text).map(Node::Float))?);
        Ok(())
    }

    fn push_string(&mut self, bytes: impl Into<Cow<'a, [u8]>>) {
        self.push(Node::String(bytes.into()));
    }

    fn build_tuple(&mut self, count: usize) -> Result<()> {
        self.find_top_start(count)
            .map(|start| self.build_tuple_from(start))
    }

    fn build_tuple_from(&mut self, start: usize) {
        let first = self.pickle.tuple_items.len() as u32;
        self.pickle.tuple_items.extend(self.stack.drain(start..));
        self.push(Node::Tuple(first..self.pickle.tuple_items.len() as u32));
    }

    /// Moves the values from `start` on into the container below them.
    fn extend_container(&mut self, start: usize, is_dict: bool) -> Result<()> {
        let mut target = *self.stack[..start].last().context(STACK_UNDERFLOW)? as usize;
        if let Node::Object(mut object) = self.pickle.nodes[target] {
            if object.contents == NONE {
                let empty = if is_dict { Node::Dict } else { Node::List };
                object.contents = self.add_node(empty(Vec::new()));
                self.pickle.nodes[target] = Node::Object(object);
            }
            target = object.contents as usize;
        }
        match (&mut self.pickle.nodes[target], is_dict) {
            (Node::Dict(items), true) | (Node::List(items), false) => {
                items.extend(self.stack.drain(start..))
            }
            _ => bail!("the target of APPEND or SETITEM is not a container of that kind"),
        }
        Ok(())
    }

    fn store_memo(&mut self, index: usize, bytes_read: usize) -> Result<()> {
        // Picklers assign consecutive indices. The bound keeps a malformed index from exhausting
        // memory.
        ensure!(
            index < (bytes_read + 4096).min(MAX_INSTRUCTIONS),
            "the memo index {index} is out of range"
        );
        if self.memo.len() <= index {
            self.memo.resize(index + 1, VACANT);
        }
        self.memo[index] = self.peek()?;
        Ok(())
    }

    fn load_memo(&mut self, index: usize) -> Result<()> {
        let id = self.memo.get(index).filter(|&&id| id != VACANT);
        self.stack
            .push(*id.with_context(|| format!("the memo has no entry {index}"))?);
        Ok(())
    }

    fn push_global(&mut self, reader: &mut ByteReader<'a>) -> Result<()> {
        let module = self.add_node(Node::String(reader.read_trimmed_line()?.into()));
        let name = self.add_node(Node::String(reader.read_trimmed_line()?.into()));
        self.push(Node::Global(module, name));
        Ok(())
    }

    fn record_call(&mut self) -> Result<()> {
        let (class, arguments) = self.pop_pair()?;
        let mut object = Object {
            class,
            arguments,
            state: NONE,
            contents: NONE,
        };
        // Protocols 0 and 1 make every instance as `_reconstructor(class, base, contents)`.
        if let Some(&[class, _, contents]) = self.pickle.get_sequence(arguments)
            && crate::Value::new(&self.pickle, object.class)
                .as_global()
                .is_some_and(|(_, name)| name == b"_reconstructor")
        {
            object = Object {
                class,
                contents,
                ..object
            };
        }
        self.push(Node::Object(object));
        Ok(())
    }
}
