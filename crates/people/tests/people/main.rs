//! Tests of the crate's public interface. The scripts in `fixtures/` generate the files there.

mod beta_count;
mod camera;
mod coco;
mod crop;
#[path = "../../../data/tests/data/support.rs"]
mod data_support;
mod digests;
mod evaluation_labels;
mod label_checks;
mod npz_layouts;
mod npz_source;
mod npz_variants;
mod shards;
mod support;
mod transform;
mod warp;
