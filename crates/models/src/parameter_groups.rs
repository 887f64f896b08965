//! Each trainable parameter's learning rate and weight decay, as ranges of the flat buffer.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use baton_config::Config;
use baton_kernels::ParameterGroup;
use glob::Pattern;

use crate::{ParameterInfo, ParameterKind, ParameterLayout};

/// The optimizer options of a parameter group.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GroupOptions {
    /// Multiplies the run's learning rate.
    pub learning_rate_multiplier: f64,
    /// Multiplies the run's weight decay.
    pub weight_decay_multiplier: f64,
    /// Whether the group's gradient is included in the gradient norm, and is clipped.
    pub is_clipped: bool,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            learning_rate_multiplier: 1.0,
            weight_decay_multiplier: 1.0,
            is_clipped: true,
        }
    }
}

/// The name of a parameter's module, and its name in that module.
fn split_name(parameter: &ParameterInfo) -> (&str, &str) {
    (parameter.name.rsplit_once('.')).unwrap_or(("", &parameter.name))
}

impl ParameterLayout {
    /// The groups that cover the trainable buffer. Adjacent parameters with equal hyperparameters
    /// share a group.
    pub fn list_parameter_groups(&self, config: &Config) -> Result<Vec<ParameterGroup>> {
        let train = &config.train;
        let undecayed_names = self.list_undecayed_names(&train.no_weight_decay)?;
        let parameters: Vec<_> = (self.parameters().iter())
            .filter(|parameter| parameter.kind == ParameterKind::Trainable)
            .filter(|parameter| !parameter.range.is_empty())
            .collect();
        check_backbone_keys(config, &parameters)?;
        let create_group = |parameter: &ParameterInfo| {
            let (options, depth) = (parameter.group_options, parameter.backbone_depth);
            let backbone_multiplier = depth.map_or(1.0, |depth| {
                train.backbone_lr_multiplier * train.layer_decay.powi(depth as i32)
            });
            ParameterGroup {
                range: parameter.range.start..self.buffer_lengths().trainable,
                learning_rate_multiplier: options.learning_rate_multiplier * backbone_multiplier,
                weight_decay: match undecayed_names.contains(parameter.name.as_str()) {
                    true => 0.0,
                    false => train.weight_decay * options.weight_decay_multiplier,
                },
                is_clipped: options.is_clipped,
                is_delayed: depth.is_some() && config.model.backbone.freeze_steps > 0,
            }
        };
        let mut groups: Vec<_> = parameters.into_iter().map(create_group).collect();
        // Each group extends to the end of the buffer, until one with other hyperparameters starts.
        groups.dedup_by(|next, group| {
            let get_key = |group: &ParameterGroup| {
                let factors = [group.learning_rate_multiplier, group.weight_decay];
                (factors, group.is_clipped, group.is_delayed)
            };
            let is_same = get_key(group) == get_key(next);
            if !is_same {
                group.range.end = next.range.start;
            }
            is_same
        });
        Ok(groups)
    }

    /// The names of the parameters that the items of `TRAIN.NO_WEIGHT_DECAY` select.
    fn list_undecayed_names(&self, items: &[String]) -> Result<HashSet<&str>> {
        let parameters = self.parameters();
        let matrix_modules: HashSet<_> = (parameters.iter())
            .filter(|parameter| parameter.dims.len() > 1)
            .map(|parameter| split_name(parameter).0)
            .collect();
        let select_names = |is_selected: &dyn Fn(&ParameterInfo, (&str, &str)) -> bool| {
            (parameters.iter())
                .filter(|parameter| is_selected(parameter, split_name(parameter)))
                .map(|parameter| parameter.name.as_str())
                .collect::<Vec<_>>()
        };
        let mut names = HashSet::new();
        for item in items {
            names.extend(match item.to_lowercase().as_str() {
                "biases" => select_names(&|_, (_, name)| name == "bias"),
                "norms" => select_names(&|parameter, (module, _)| {
                    parameter.dims.len() <= 1 && !matrix_modules.contains(module)
                }),
                "embeddings" => select_names(&|_, (_, name)| {
                    name.contains("token") || name.starts_with("pos_embed")
                }),
                _ => {
                    let pattern = Pattern::new(item)
                        .with_context(|| format!("TRAIN.NO_WEIGHT_DECAY: `{item}`"))?;
                    let matches = select_names(&|parameter, _| pattern.matches(&parameter.name));
                    ensure!(
                        !matches.is_empty(),
                        "TRAIN.NO_WEIGHT_DECAY: `{item}` matches no tensor; expected `biases`, `norms`, \
                         `embeddings`, or a glob pattern of entire names, such as `{}`",
                        parameters.first().map_or("*.bias", |first| &first.name)
                    );
                    matches
                }
            });
        }
        Ok(names)
    }
}

/// Fails if a key for the backbone cannot take effect on the `trainable` parameters.
fn check_backbone_keys(config: &Config, trainable: &[&ParameterInfo]) -> Result<()> {
    let (train, keys) = (&config.train, &config.model.backbone);
    let is_in_backbone = |parameter: &&ParameterInfo| parameter.backbone_depth.is_some();
    for (key, is_set) in [
        (
            "TRAIN.BACKBONE_LR_MULTIPLIER",
            train.backbone_lr_multiplier != 1.0,
        ),
        ("TRAIN.LAYER_DECAY", train.layer_decay != 1.0),
        ("MODEL.BACKBONE.FREEZE_STEPS", keys.freeze_steps > 0),
    ] {
        ensure!(
            !is_set || keys.freeze || trainable.iter().any(is_in_backbone),
            "{key}: the model has no `Backbone` with a trainable parameter. Remove the key, or freeze fewer blocks"
        );
    }
    ensure!(
        keys.freeze_steps == 0 || !trainable.iter().all(is_in_backbone),
        "MODEL.BACKBONE.FREEZE_STEPS: the model has no trainable parameter outside its backbone. Remove the key"
    );
    Ok(())
}
