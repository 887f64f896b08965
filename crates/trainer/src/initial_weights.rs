//! The weights of step 0. Rank 0 creates them one tensor at a time, and each rank keeps its shard.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_data::Dataset;
use baton_models::files::{self, LoadScope, TensorConsumer};
use baton_models::{FlatParameters, ParameterInfo};
use burn::tensor::Tensor;

use crate::checkpoint::verify_weights;
use crate::datasets::create_loader;
use crate::gather::broadcast_value;
use crate::logging::log_row;
use crate::model::Model;
use crate::run::find_checkpoint;
use crate::sampler::DistributedBatchSampler;
use crate::shard_layout::{create_buffer_layouts, create_zeroed_shards, upload_owned_ranges};
use crate::tensor_state::MODEL_FILE;

/// Collective. This rank's shards of the initial weights.
pub fn create_initial_weights(
    model: &Model,
    train_data: &Arc<dyn Dataset>,
) -> Result<FlatParameters<Tensor<1>>> {
    let (group, parameters) = (model.group(), model.layout.parameters());
    let layouts = create_buffer_layouts(model);
    let mut shards = create_zeroed_shards(model)?.map(Some);
    let mut distribute = |parameter: &ParameterInfo, mut values: Vec<f32>| -> Result<()> {
        group.broadcast(bytemuck::cast_slice_mut(&mut values))?;
        let (shard, layout) = (&mut shards[parameter.kind], &layouts[parameter.kind]);
        *shard = (shard.take())
            .map(|shard| upload_owned_ranges(shard, layout, parameter.range.start, values))
            .transpose()?;
        Ok(())
    };
    if group.rank() == 0 {
        generate_weights(model, train_data, &mut |parameter, values| {
            broadcast_value(group, parameters.element_offset(parameter))?;
            distribute(parameter, values)
        })?;
        broadcast_value(group, None::<usize>)?;
    } else {
        while let Some(index) = broadcast_value(group, None::<usize>)? {
            distribute(&parameters[index], vec![0.0; parameters[index].range.len()])?;
        }
    }
    Ok(shards.map(|shard| shard.expect("a failed upload has returned its error")))
}

/// Passes each parameter to `consume`, after the task's data-dependent initialization. That sees entire
/// global batches, so the result does not depend on the number of ranks.
fn generate_weights(
    model: &Model,
    train_data: &Arc<dyn Dataset>,
    consume: TensorConsumer,
) -> Result<()> {
    let is_deferred =
        |parameter: &ParameterInfo| model.task.is_initialized_from_data(&parameter.name);
    // Only the pages that are written take memory.
    let mut deferred_weights = model.layout.create_zeroed_parameters();
    generate_base_weights(model, &mut |parameter, values| {
        if !is_deferred(parameter) {
            return consume(parameter, values);
        }
        deferred_weights[parameter.kind][parameter.range.clone()].copy_from_slice(&values);
        Ok(())
    })?;
    let mut batches = (0..).map(|step| {
        let sampler = DistributedBatchSampler::new_unsplit(&model.config, train_data.parts())?;
        let requests = [sampler.create_request(step)];
        let batch = create_loader(&model.config.general, train_data, requests).next();
        Ok(batch.context("the loader ended early")??.labels)
    });
    model.task.initialize(&mut deferred_weights, &mut batches)?;
    for parameter in model.layout.parameters() {
        if is_deferred(parameter) {
            consume(
                parameter,
                deferred_weights[parameter.kind][parameter.range.clone()].into(),
            )?;
        }
    }
    Ok(())
}

/// Passes each parameter to `consume`, with its pretrained values or else with random ones.
fn generate_base_weights(model: &Model, consume: TensorConsumer) -> Result<()> {
    let loaded_names = stream_pretrained_weights(model, consume)?;
    for parameter in model.layout.parameters() {
        if !loaded_names.contains(&parameter.name) {
            consume(
                parameter,
                parameter.create_initial_values(model.config.general.seed),
            )?;
        }
    }
    Ok(())
}

/// Returns the names of the parameters that the config's pretrained weights have.
fn stream_pretrained_weights(model: &Model, consume: TensorConsumer) -> Result<HashSet<String>> {
    let config = &model.config.model;
    let (key, location, scope) = match (&config.weights, &config.backbone.pretrained_weights) {
        (Some(location), _) => ("MODEL.WEIGHTS", location, LoadScope::NonStrict),
        (None, Some(location)) => (
            "MODEL.BACKBONE.PRETRAINED_WEIGHTS",
            location,
            LoadScope::Backbone,
        ),
        (None, None) => return Ok(HashSet::new()),
    };
    let checkpoint = find_checkpoint(location.as_ref())?;
    let location = checkpoint.map_or(location.clone(), |path| path.to_string_lossy().into());
    verify_weights(location.as_ref(), MODEL_FILE).context(key)?;
    let report = files::stream_weights(&location, &model.layout, scope, consume).context(key)?;
    let loaded_names = report.loaded.iter().cloned().collect();
    log_row("weights", report);
    Ok(loaded_names)
}
