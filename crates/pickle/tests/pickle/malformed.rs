//! Corrupt files, and inputs that would exhaust time, memory or the stack.

use baton_pickle::{MAX_INSTRUCTIONS, Pickle, Value, is_checkpoint};
use fastrand::Rng;

use crate::{assert_fails, read_fixture};

fn parse_array_len(bytes: &[u8]) -> anyhow::Result<usize> {
    Ok(Pickle::parse(bytes)?.root().to_array()?.len())
}

#[test]
fn errors_include_the_byte_offset() {
    assert_fails(
        Pickle::parse(b"K\x01\xff"),
        "at byte 2: invalid opcode 0xff",
    );
    assert_fails(
        Pickle::parse(b"N\x8e\xff\xff\xff\xff\xff\xff\xff\xff"),
        "at byte 1: unexpected end of data",
    );
    assert_fails(Pickle::parse(b"Nr\xff\xff\xff\x7f."), "memo index");
    assert_fails(Pickle::parse(b""), "at byte 0");
}

#[test]
fn depth_size_and_instruction_limits_are_enforced() {
    let deep = [&b"N"[..], &[0x85; 1_000_000], b"."].concat();
    assert_fails(parse_array_len(&deep), "32 levels");
    // Each step makes a pair of the value so far.
    for leaf in [&b"K\x01"[..], b"]"] {
        assert_fails(
            parse_array_len(&[leaf, &b"2\x86".repeat(30), b"."].concat()),
            "expands",
        );
    }
    let sparse = b"cscipy.sparse\ncsc_matrix\n)R}S'_shape'\n(I1000000\nI1000000\ntsb.";
    assert_fails(parse_array_len(sparse), "expands");
    assert_fails(
        Pickle::parse(&b"N0".repeat(MAX_INSTRUCTIONS / 2 + 1)),
        "the limit",
    );
}

#[test]
fn small_array_has_a_lower_element_limit() {
    let create_nested_pairs = |times| [&b"K\x01"[..], &b"2\x86".repeat(times), b"."].concat();
    let (label, large) = (create_nested_pairs(8), create_nested_pairs(14));
    let [label, large] = [&label, &large].map(|bytes| Pickle::parse(bytes).unwrap());
    assert_eq!(
        label.root().to_small_array().unwrap().to_f32_vec(),
        [1.0; 256]
    );
    assert_eq!(large.root().to_array().unwrap().len(), 1 << 14);
    assert_fails(large.root().to_small_array(), "limit of 65536");
    assert_fails(large.root().to_f64(), "limit of 65536");
}

/// Calls every accessor on `value` and its children. Returns the number of arrays.
fn visit_values(value: Value, depth: usize) -> usize {
    let _ = (value.to_f64(), value.as_str(), value.to_string());
    let array = value
        .to_array()
        .map(|array| assert_eq!(array.to_f32_vec().len(), array.len()));
    let entries = value
        .entries()
        .into_iter()
        .flatten()
        .map(|(_, inner)| inner);
    let inner = entries.chain(value.items().into_iter().flatten());
    let child_counts = inner
        .take(if depth < 2 { 32 } else { 0 })
        .map(|inner| visit_values(inner, depth + 1));
    usize::from(array.is_ok()) + child_counts.sum::<usize>()
}

/// `BATON_FUZZ` sets the number of iterations, for a longer run.
#[test]
fn mutated_files_never_panic() {
    let iteration_count = std::env::var("BATON_FUZZ")
        .map_or(4000, |iteration_count| iteration_count.parse().unwrap());
    let files = [
        "protocol0.pkl",
        "protocol2.pkl",
        "protocol5.pkl",
        "python2_protocol0.pkl",
        "python2_protocol2.pkl",
        "legacy.pt",
        "zip.pt",
    ]
    .map(read_fixture);
    let (mut rng, mut rejected_count, mut array_count) = (Rng::with_seed(1), 0, 0);
    for iteration in 0..iteration_count {
        let mut bytes = files[iteration % files.len()].clone();
        for _ in 0..rng.usize(1..4) {
            let [offset, source_offset] = [(); 2].map(|()| rng.usize(..bytes.len() - 16));
            let len = rng.usize(1..16);
            match rng.usize(..6) {
                0 => bytes[offset] = rng.u8(..),
                1 => bytes[offset] ^= 1 << rng.usize(..8),
                2 => bytes[offset..offset + len % 9].fill(0xff),
                3 => bytes.copy_within(source_offset..source_offset + len, offset),
                4 => drop(bytes.drain(offset..offset + len)),
                _ => bytes[offset] = bytes[offset].wrapping_add(1),
            }
        }
        let parse = if is_checkpoint(&bytes) {
            Pickle::parse_checkpoint
        } else {
            Pickle::parse
        };
        match parse(&bytes) {
            Ok(pickle) => array_count += visit_values(pickle.root(), 0),
            Err(_) => rejected_count += 1,
        }
    }
    assert!(
        rejected_count > iteration_count / 4 && array_count > iteration_count,
        "{rejected_count} rejected, {array_count} arrays"
    );
}
