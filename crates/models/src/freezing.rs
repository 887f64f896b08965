//! Assigns a backbone's parameters to layers as they are declared, and freezes the first layers.

use anyhow::{Result, ensure};
use baton_config::Config;

use crate::ParameterInfo;

/// The progress of a backbone's declaration. Layer 0 is the stem, and each block is one more.
#[derive(Debug, Clone)]
pub struct BackboneCursor {
    frozen_block_count: usize,
    /// `Some(0)` freezes only the stem.
    frozen_stage_count: Option<usize>,
    /// The blocks and the stages that have started.
    block_count: usize,
    stage_count: usize,
    /// The layer of each parameter so far.
    layer_indices: Vec<usize>,
}

impl BackboneCursor {
    pub fn new(config: &Config) -> Self {
        let keys = &config.model.backbone;
        Self {
            frozen_block_count: keys.freeze_blocks,
            frozen_stage_count: keys.frozen_stages.try_into().ok(),
            block_count: 0,
            stage_count: 0,
            layer_indices: Vec::new(),
        }
    }

    pub fn start_block(&mut self, stage_index: usize) {
        (self.block_count, self.stage_count) = (self.block_count + 1, stage_index + 1);
    }

    /// Assigns the next parameter to the current layer.
    pub fn count_parameter(&mut self) {
        self.layer_indices.push(self.block_count);
    }

    /// Whether the current layer is frozen.
    pub fn is_frozen(&self) -> bool {
        (self.frozen_block_count > 0 && self.block_count <= self.frozen_block_count)
            || (self.frozen_stage_count).is_some_and(|count| self.stage_count <= count)
    }

    /// Sets the depth of the backbone's parameters, which are the last of `parameters`.
    pub fn finish(self, parameters: &mut [ParameterInfo]) -> Result<()> {
        ensure!(
            self.frozen_block_count <= self.block_count,
            "MODEL.BACKBONE.FREEZE_BLOCKS is {}, but the backbone has {} blocks",
            self.frozen_block_count,
            self.block_count
        );
        let frozen_stage_count = self.frozen_stage_count.unwrap_or_default();
        ensure!(
            frozen_stage_count <= self.stage_count,
            "MODEL.BACKBONE.FROZEN_STAGES is {frozen_stage_count}, but the backbone has {} stages",
            self.stage_count
        );
        let first_index = parameters.len() - self.layer_indices.len();
        for (parameter, layer_index) in parameters[first_index..].iter_mut().zip(self.layer_indices)
        {
            parameter.backbone_depth = Some(self.block_count + 1 - layer_index);
        }
        Ok(())
    }
}
