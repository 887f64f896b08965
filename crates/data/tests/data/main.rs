//! Tests of the crate's public interface. The scripts in `fixtures/` make the files there.

mod decode;
mod digests;
mod draw;
mod loader;
mod npz;
mod pack_identity;
mod packs;
mod random;
mod regions;
mod sampler;
mod support;
mod text;
mod warp;
