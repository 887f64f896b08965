//! The ranges of the flat trainable buffer that this rank owns, and transfers of a device buffer's
//! ranges.
//!
//! On the device, the trainable fp32 weights, each optimizer state and the trainable weights' EMA
//! are this rank's shard: [`ShardLayout::shard_len`] elements, with zeros as padding. Running
//! statistics, frozen weights and counters are complete on every rank.

use std::ops::Range;

use anyhow::Result;
pub use baton_kernels::ShardLayout;
use baton_kernels::{Backend, catch_device_error, create_flat_tensor};
use baton_models::FlatParameters;
use burn::tensor::{DType, Tensor};

use crate::model::Model;

/// The partition of `model`'s trainable buffer among the ranks.
pub fn create_shard_layout(model: &Model) -> ShardLayout {
    ShardLayout::new(
        model.layout.buffer_lengths().trainable,
        model.group().rank(),
        model.group().world_size(),
        model.config.general.gradient_buckets,
    )
}

/// The partition of each kind of buffer, by which checkpoints are saved and loaded. A buffer that every
/// rank has completely has the layout of a single rank.
pub fn create_buffer_layouts(model: &Model) -> FlatParameters<ShardLayout> {
    FlatParameters {
        trainable: create_shard_layout(model),
        ..(model.layout.buffer_lengths().clone()).map(|len| ShardLayout::new(len, 0, 1, None))
    }
}

/// Zero-filled device buffers of [those layouts](create_buffer_layouts).
pub fn create_zeroed_shards(model: &Model) -> Result<FlatParameters<Tensor<1>>> {
    let device = model.backend.device();
    let create_shard =
        |layout: ShardLayout| Tensor::zeros([layout.shard_len()], (&device, DType::F32));
    model.catch_device_error(|| create_buffer_layouts(model).map(create_shard))
}

/// Copies the nonempty `range` of `buffer` to the host.
pub fn download_range(
    backend: &dyn Backend,
    buffer: &Tensor<1>,
    range: Range<usize>,
) -> Result<Vec<f32>> {
    catch_device_error(|| backend.download(buffer.clone().slice(range)))
}

/// Returns `buffer` with the nonempty `values` at `offset`. It is updated in place unless another
/// tensor shares its memory.
pub fn upload_range(buffer: Tensor<1>, offset: usize, values: Vec<f32>) -> Result<Tensor<1>> {
    catch_device_error(|| {
        let (range, device) = (offset..offset + values.len(), buffer.device());
        buffer.slice_assign(range, create_flat_tensor(values, &device))
    })
}

/// Returns `shard` with this rank's part of `values`, which begin at `flat_start` of the flat buffer.
pub fn upload_owned_ranges(
    mut shard: Tensor<1>,
    layout: &ShardLayout,
    flat_start: usize,
    values: Vec<f32>,
) -> Result<Tensor<1>> {
    for owned in layout.list_owned_ranges(&(flat_start..flat_start + values.len())) {
        if owned.flat.len() == values.len() {
            return upload_range(shard, owned.shard.start, values);
        }
        let owned_values = &values[owned.flat.start - flat_start..][..owned.flat.len()];
        shard = upload_range(shard, owned.shard.start, owned_values.into())?;
    }
    Ok(shard)
}
