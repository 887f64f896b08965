//! The assignment of ground-truth objects to priors.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use wide::f32x8;

use crate::boxes::{LANES, SimdBoxes};
use crate::{Corners, Object, ObjectKind};

/// A smaller IoU counts as no overlap.
const MIN_IOU: f32 = 1e-6;

/// The training target of a prior.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// A negative, which contributes to the loss if hard negative mining selects it.
    Background,
    /// No target, since the prior lies in a crowd.
    Ignored,
    /// The object with this index.
    Object(usize),
}

/// Matches a fixed set of priors to objects.
pub struct Matcher {
    priors: Vec<Corners>,
    boxes: SimdBoxes,
}

impl Matcher {
    /// Stores `priors` in a SIMD layout.
    pub fn new(priors: Vec<Corners>) -> Self {
        let mut boxes = SimdBoxes::default();
        priors.iter().for_each(|&prior| boxes.push(prior));
        Self { priors, boxes }
    }

    /// The priors.
    pub fn priors(&self) -> &[Corners] {
        &self.priors
    }

    /// SSD's matching. Greedy bipartite matching first pairs the unmatched prior and object with the
    /// highest IoU, repeatedly; ties go to the lower prior index, then the lower object index. Each
    /// remaining prior then takes its best object if their IoU is at least `threshold`. Otherwise it is
    /// ignored if at least that fraction of its area lies inside a crowd.
    pub fn assign_targets(&self, objects: &[Object], threshold: f32) -> Vec<Match> {
        let block_count = self.priors.len().div_ceil(LANES);
        let [mut best_iou, mut best_object, mut crowd_fraction] =
            [(); 3].map(|()| vec![f32x8::ZERO; block_count]);
        let mut matches = vec![Match::Background; self.priors.len()];
        // Each object's best unmatched prior. Positive floats have the same order as their bit
        // patterns.
        let mut candidates = BinaryHeap::new();
        let create_candidate = |object: usize, (iou, prior): (f32, usize)| {
            (iou > MIN_IOU).then_some((iou.to_bits(), Reverse(prior), Reverse(object)))
        };
        for (index, object) in objects.iter().enumerate() {
            if object.kind == ObjectKind::Crowd {
                for (max_fraction, fraction) in crowd_fraction
                    .iter_mut()
                    .zip(self.boxes.compute_covered_fractions(object.corners))
                {
                    *max_fraction = max_fraction.fast_max(fraction);
                }
                continue;
            }
            let best_matches = best_iou.iter_mut().zip(&mut best_object);
            let ious = self
                .boxes
                .compute_ious(object.corners)
                .zip(best_matches)
                .map(|(ious, (best, object_index))| {
                    *object_index = ious
                        .simd_gt(*best)
                        .select(f32x8::splat(index as f32), *object_index);
                    *best = best.fast_max(ious);
                    ious
                });
            candidates.extend(create_candidate(index, find_best_prior(ious, &matches)));
        }
        while let Some((_, Reverse(prior), Reverse(object))) = candidates.pop() {
            if matches[prior] == Match::Background {
                matches[prior] = Match::Object(object);
            } else {
                let ious = self.boxes.compute_ious(objects[object].corners);
                candidates.extend(create_candidate(object, find_best_prior(ious, &matches)));
            }
        }
        let [best_iou, best_object, crowd_fraction] = [&best_iou, &best_object, &crowd_fraction]
            .map(|blocks| bytemuck::cast_slice::<_, f32>(blocks));
        for (prior, matched) in matches.iter_mut().enumerate() {
            if *matched != Match::Background {
                continue;
            }
            if best_iou[prior] >= threshold {
                *matched = Match::Object(best_object[prior] as usize);
            } else if crowd_fraction[prior] >= threshold {
                *matched = Match::Ignored;
            }
        }
        matches
    }
}

/// The highest of `ious` among the unmatched priors, and the index of the first prior that has it.
#[inline]
fn find_best_prior(ious: impl Iterator<Item = f32x8>, matches: &[Match]) -> (f32, usize) {
    let mut best = (0.0, 0);
    for (block, ious) in ious.enumerate() {
        if ious.simd_gt(f32x8::splat(best.0)).any() {
            for (prior, iou) in (block * LANES..).zip(ious.to_array()) {
                if iou > best.0 && matches[prior] == Match::Background {
                    best = (iou, prior);
                }
            }
        }
    }
    best
}
