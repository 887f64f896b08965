//! The parameters that a model declares, and their offsets in the flat buffers.
//!
//! Each tensor starts at a multiple of 64 elements. Convolution weights are `[out, height, width, in]`
//! in memory, and have PyTorch's layout in files.

use std::sync::Arc;

use anyhow::Result;
use baton_config::Config;
use baton_kernels::PARAMETER_ALIGNMENT;
use rayon::prelude::*;

use crate::files::WeightAdapter;
use crate::freezing::BackboneCursor;
use crate::{
    DropPath, FlatParameters, GroupOptions, Init, Noise, Param, ParameterInfo, ParameterKind,
};

/// The parameters, noise and stochastic depth that a model declared.
#[derive(Debug, Clone, Default)]
pub struct ParameterLayout {
    parameters: Vec<ParameterInfo>,
    buffer_lengths: FlatParameters<usize>,
    noise_len: usize,
    drop_path_rates: Vec<f64>,
    /// The options of the parameters that are declared next.
    group_options: GroupOptions,
    /// While a backbone is being declared.
    backbone_cursor: Option<BackboneCursor>,
    weight_adapters: Vec<Arc<dyn WeightAdapter>>,
}

impl ParameterLayout {
    /// A builder with an empty name prefix.
    pub fn builder(&mut self) -> Builder<'_> {
        Builder {
            layout: self,
            prefix: String::new(),
            is_frozen: false,
            is_training_only: false,
        }
    }

    /// The parameters, in declaration order.
    pub fn parameters(&self) -> &[ParameterInfo] {
        &self.parameters
    }

    /// The length of each buffer, including alignment padding.
    pub fn buffer_lengths(&self) -> &FlatParameters<usize> {
        &self.buffer_lengths
    }

    /// The number of elements in the tensors of `kind`.
    pub fn count_elements(&self, kind: ParameterKind) -> usize {
        let parameters = self
            .parameters
            .iter()
            .filter(|parameter| parameter.kind == kind);
        parameters.map(|parameter| parameter.range.len()).sum()
    }

    /// The drop rate of each branch that has stochastic depth.
    pub fn drop_path_rates(&self) -> &[f64] {
        &self.drop_path_rates
    }

    pub(crate) fn weight_adapters(&self) -> impl Iterator<Item = &dyn WeightAdapter> {
        self.weight_adapters.iter().map(Arc::as_ref)
    }

    /// How many random numbers one training sample needs.
    pub fn noise_len(&self) -> usize {
        self.noise_len
    }

    /// Zero-filled buffers. Each has at least one element, since some backends reject empty tensors.
    pub fn create_zeroed_parameters(&self) -> FlatParameters<Vec<f32>> {
        self.buffer_lengths.clone().map(|len| vec![0.0; len.max(1)])
    }

    /// Each parameter of `kind` with its slice of `buffer`, which has the layout of that kind's buffer.
    pub fn split_buffer<'a>(
        &'a self,
        kind: ParameterKind,
        mut buffer: &'a mut [f32],
    ) -> Vec<(&'a ParameterInfo, &'a mut [f32])> {
        let parameters = self
            .parameters
            .iter()
            .filter(|parameter| parameter.kind == kind);
        let mut offset = 0;
        let split_next = |parameter: &'a ParameterInfo| {
            let values = buffer.split_off_mut(..parameter.range.end - offset);
            let values = values.expect("the buffer is shorter than the layout");
            let padding_len =
                parameter.range.start - std::mem::replace(&mut offset, parameter.range.end);
            (parameter, &mut values[padding_len..])
        };
        parameters.map(split_next).collect()
    }

    /// Each parameter with its slice of `buffers`.
    pub fn split_buffers<'a>(
        &'a self,
        buffers: &'a mut FlatParameters<Vec<f32>>,
    ) -> Vec<(&'a ParameterInfo, &'a mut [f32])> {
        let mut slices = self.split_buffer(ParameterKind::Trainable, &mut buffers.trainable);
        slices.extend(self.split_buffer(ParameterKind::RunningStats, &mut buffers.running_stats));
        slices.extend(self.split_buffer(ParameterKind::Frozen, &mut buffers.frozen));
        slices
    }

    /// The initial values. A parameter's values depend only on `seed` and its name.
    pub fn create_initial_parameters(&self, seed: u64) -> FlatParameters<Vec<f32>> {
        let mut buffers = self.create_zeroed_parameters();
        self.initialize_parameters(seed, &mut buffers, |_| true);
        buffers
    }

    /// Initializes the parameters whose names pass `filter`.
    pub fn initialize_parameters(
        &self,
        seed: u64,
        buffers: &mut FlatParameters<Vec<f32>>,
        filter: impl Fn(&str) -> bool,
    ) {
        let mut tensors = self.split_buffers(buffers);
        tensors.retain(|(parameter, _)| filter(&parameter.name));
        tensors
            .into_par_iter()
            .for_each(|(parameter, values)| parameter.initialize_values(seed, values));
    }
}

/// Declares parameters under a name prefix.
#[doc(alias = "ParameterBuilder", alias = "VarBuilder")]
pub struct Builder<'a> {
    layout: &'a mut ParameterLayout,
    prefix: String,
    is_frozen: bool,
    is_training_only: bool,
}

impl Builder<'_> {
    /// A builder whose prefix is extended by `name`, like a PyTorch submodule.
    #[doc(alias = "push_prefix")]
    pub fn at(&mut self, name: impl std::fmt::Display) -> Builder<'_> {
        Builder {
            prefix: format!("{}{name}.", self.prefix),
            layout: self.layout,
            is_frozen: self.is_frozen,
            is_training_only: self.is_training_only,
        }
    }

    /// If `is_frozen`, every parameter that this builder or a child declares is
    /// [`ParameterKind::Frozen`].
    pub fn with_frozen(mut self, is_frozen: bool) -> Self {
        self.is_frozen |= is_frozen;
        self
    }

    /// Starts a parameter group, for all trainable parameters that any builder declares afterwards.
    pub fn start_parameter_group(&mut self, options: GroupOptions) {
        self.layout.group_options = options;
    }

    /// Declares a backbone under the prefix `backbone`, frozen as `config` says. `declare` starts each
    /// of its blocks with [`at_next_block`](Self::at_next_block).
    pub fn declare_backbone<T>(
        &mut self,
        config: &Config,
        declare: impl FnOnce(Builder) -> Result<T>,
    ) -> Result<T> {
        self.layout.backbone_cursor = Some(BackboneCursor::new(config));
        let backbone = declare(
            self.at("backbone")
                .with_frozen(config.model.backbone.freeze),
        )?;
        if let Some(cursor) = self.layout.backbone_cursor.take() {
            cursor.finish(&mut self.layout.parameters)?;
        }
        Ok(backbone)
    }

    /// As [`at`](Self::at), for a backbone's next block, which is in the stage `stage_index`. As in
    /// timm, a parameter before the first block belongs to the stem, and any other to the latest block.
    pub fn at_next_block(
        &mut self,
        name: impl std::fmt::Display,
        stage_index: usize,
    ) -> Builder<'_> {
        if let Some(cursor) = &mut self.layout.backbone_cursor {
            cursor.start_block(stage_index);
        }
        self.at(name)
    }

    fn is_frozen(&self) -> bool {
        self.is_frozen
            || (self.layout.backbone_cursor.as_ref()).is_some_and(BackboneCursor::is_frozen)
    }

    /// A builder for an adversarially trained network under `name`. It starts a parameter group that is
    /// excluded from gradient clipping, and weight files for inference may omit it.
    pub fn declare_discriminator(&mut self, name: &str) -> Builder<'_> {
        self.start_parameter_group(GroupOptions {
            is_clipped: false,
            ..GroupOptions::default()
        });
        Builder {
            is_training_only: true,
            ..self.at(name)
        }
    }

    /// Appends one parameter to the buffer of `kind`.
    pub fn declare_tensor<const D: usize>(
        &mut self,
        name: &str,
        dims: [usize; D],
        kind: ParameterKind,
        init: Init,
    ) -> Param<D> {
        let param = self.append_tensor(name, dims, kind, init);
        self.pad_buffer(param.kind);
        param
    }

    /// Aligns the start of the next tensor of `kind`.
    fn pad_buffer(&mut self, kind: ParameterKind) {
        let len = &mut self.layout.buffer_lengths[kind];
        *len = len.next_multiple_of(PARAMETER_ALIGNMENT);
    }

    fn append_tensor<const D: usize>(
        &mut self,
        name: &str,
        dims: [usize; D],
        kind: ParameterKind,
        init: Init,
    ) -> Param<D> {
        let kind = if self.is_frozen() {
            ParameterKind::Frozen
        } else {
            kind
        };
        let offset = self.layout.buffer_lengths[kind];
        self.layout.buffer_lengths[kind] += dims.iter().product::<usize>();
        let range = offset..self.layout.buffer_lengths[kind];
        let is_in_backbone = self.layout.backbone_cursor.is_some();
        if let Some(cursor) = &mut self.layout.backbone_cursor {
            cursor.count_parameter();
        }
        self.layout.parameters.push(ParameterInfo {
            name: format!("{}{name}", self.prefix),
            dims: dims.into(),
            kind,
            range,
            is_training_only: self.is_training_only,
            backbone_depth: None,
            group_options: self.layout.group_options,
            init,
        });
        Param {
            kind,
            offset,
            dims,
            is_in_backbone,
        }
    }

    /// Declares one or more contiguous parameters of the same shape, as the rows of one matrix.
    pub fn declare_stacked_tensors<const D: usize>(
        &mut self,
        tensors: impl IntoIterator<Item = (String, Init)>,
        dims: [usize; D],
        kind: ParameterKind,
    ) -> Param<2> {
        let rows: Vec<_> = tensors
            .into_iter()
            .map(|(name, init)| self.append_tensor(&name, dims, kind, init))
            .collect();
        self.pad_buffer(rows[0].kind);
        Param {
            kind: rows[0].kind,
            offset: rows[0].offset,
            is_in_backbone: rows[0].is_in_backbone,
            dims: [rows.len(), dims.iter().product()],
        }
    }

    /// Adds rules for loading third-party weight files into this model.
    pub fn register_weight_adapter(&mut self, adapter: impl WeightAdapter + 'static) {
        self.layout.weight_adapters.push(Arc::new(adapter));
    }

    /// Declares a residual branch that drops each sample with the probability `rate`, unless that is 0
    /// or the branch is frozen.
    pub fn declare_drop_path(&mut self, rate: f64) -> Option<DropPath> {
        let is_enabled = rate > 0.0 && !self.is_frozen();
        let rates = &mut self.layout.drop_path_rates;
        is_enabled.then(|| {
            rates.push(rate);
            DropPath {
                index: rates.len() - 1,
            }
        })
    }

    /// Reserves `len` random numbers of each sample.
    pub fn declare_noise(&mut self, len: usize) -> Noise {
        self.layout.noise_len += len;
        Noise {
            offset: self.layout.noise_len - len,
            len,
        }
    }
}
