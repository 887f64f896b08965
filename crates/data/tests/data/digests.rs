//! Digests, whose values checkpoints and packs store.

use baton_data::Digester;
use baton_data::npz::Npz;

use crate::support::get_fixture_path;

// The expected values are from Python's `xxhash`, with
// `field = lambda data: struct.pack("<Q", len(data)) + data`.

#[test]
fn the_encoding_is_stable() {
    let mut digester = Digester::new("test");
    digester.add_integer(7).add_bytes("é").add_slice(&[1.5f32]);
    assert_eq!(digester.finish(), "84cfda4be17de0fb5ac74d6761c72929");
}

#[test]
fn an_npz_digest_ignores_compression() {
    let compute_digest = |name| {
        Npz::open(get_fixture_path(name))
            .unwrap()
            .compute_digest()
            .unwrap()
    };
    assert_eq!(compute_digest("stored.npz"), compute_digest("deflated.npz"));
}
