//! The named inputs and outputs of a training step. The backend sees lists of arrays.

use baton_kernels::DropPathMask;

/// The values that change with each step, besides the images. `T` is a flat array on the host or on
/// the device.
#[derive(Debug, Clone)]
pub struct StepInputs<T> {
    /// `[1]`
    pub learning_rate: T,
    /// `[samples, label_len]`
    pub labels: T,
    /// `[samples, noise_len]`, unless the model declared none.
    pub noise: Option<T>,
    /// `[samples, terms]`: the `LOSS_WEIGHT` of each sample's dataset, unless no dataset has one.
    pub loss_weights: Option<T>,
    /// For each micro-batch, the mask of each branch that has stochastic depth.
    pub drop_path_masks: Vec<Vec<DropPathMask<T>>>,
    /// Whether this is one of the first `MODEL.BACKBONE.FREEZE_STEPS`.
    pub is_backbone_frozen: bool,
}

impl<T> StepInputs<T> {
    /// Converts each array, always in the same order.
    fn map<U>(self, mut convert: impl FnMut(T) -> U) -> StepInputs<U> {
        StepInputs {
            learning_rate: convert(self.learning_rate),
            is_backbone_frozen: self.is_backbone_frozen,
            labels: convert(self.labels),
            noise: self.noise.map(&mut convert),
            loss_weights: self.loss_weights.map(&mut convert),
            drop_path_masks: (self.drop_path_masks.into_iter())
                .map(|masks| {
                    masks
                        .into_iter()
                        .map(|mask| mask.map(&mut convert))
                        .collect()
                })
                .collect(),
        }
    }

    /// The arrays as a list, and the structure that [`unflatten`](StepInputs::unflatten) restores.
    pub fn flatten(self) -> (Vec<T>, StepInputs<()>) {
        let mut arrays = Vec::new();
        let structure = self.map(|array| arrays.push(array));
        (arrays, structure)
    }
}

impl StepInputs<()> {
    pub fn unflatten<T>(&self, arrays: Vec<T>) -> StepInputs<T> {
        let mut arrays = arrays.into_iter();
        self.clone()
            .map(|()| arrays.next().expect("the list has this structure"))
    }
}

/// The results of a step that the host reads.
pub struct StepMetrics<T = Vec<f32>> {
    /// `[1]`: the L2 norm of the clipped groups' gradient before clipping. The step was skipped unless
    /// it is finite.
    pub grad_norm: T,
    /// `[terms]`: each loss term's mean over the global batch.
    pub terms: T,
    /// `[samples, terms]`, for this rank's samples.
    pub losses: T,
}

impl<T> StepMetrics<T> {
    pub fn flatten(self) -> Vec<T> {
        vec![self.grad_norm, self.terms, self.losses]
    }

    pub fn unflatten(arrays: Vec<T>) -> Self {
        let Ok([grad_norm, terms, losses]) = <[T; 3]>::try_from(arrays) else {
            unreachable!("the list came from `flatten`")
        };
        Self {
            grad_norm,
            terms,
            losses,
        }
    }
}

impl StepMetrics {
    pub fn get_grad_norm(&self) -> f32 {
        self.grad_norm[0]
    }
}
