//! From files to batches: sources, augmentation, a sampler and a threaded loader.
//!
//! A [`Dataset`] maps a [`SampleId`] to an image and a row of labels. A [`Sampler`] maps a global sample
//! index to a [`SampleId`]. The caller pairs each sample with the [`random::Rng`] of its step and batch
//! position, and a [`Loader`] turns those [`BatchRequest`]s into [`Batch`]es.
//!
//! Nothing here keeps state between samples, so a batch depends neither on the number of threads
//! nor on where a run was resumed.
#![warn(missing_docs)]

pub mod augment;
mod cached_region;
pub mod coco;
mod dataset;
pub mod decode;
mod digest;
pub mod draw;
mod file;
mod footprint;
mod lazy_image;
mod loader;
mod mix;
mod names;
pub mod npz;
mod pack;
mod patch;
pub mod resize;
mod sample_error;
mod sampler;
mod simd;
mod source;
pub mod tar;
pub mod text;
pub mod walk;
pub mod warp;

pub use baton_random as random;
pub use dataset::{
    Dataset, Part, SampleId, list_evenly_spaced_indices, select_evenly_spaced_samples,
};
pub use digest::Digester;
pub use file::read_file;
pub use lazy_image::Image;
pub use loader::{Batch, BatchRequest, Loader, LoaderOptions, SampleRequest};
pub use mix::Mix;
pub use names::{Names, escape_name};
pub use pack::read_packed_classes;
pub use patch::Region;
pub use sample_error::{SampleError, try_load_sample};
pub use sampler::Sampler;
pub use source::{Recipe, RequiredRegion, Source};
