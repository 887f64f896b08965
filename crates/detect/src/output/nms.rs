//! Score thresholding, non-maximum suppression, `top_k` and `keep_top_k` for one image.
//!
//! Whether a box is kept depends only on the higher-scoring boxes of its label. Candidates of all
//! labels are therefore processed together by descending score, until `keep_top_k` are kept. The
//! remaining candidates are never sorted, decoded or compared.

use wide::f32x8;

use super::{Detection, Parameters};
use crate::Corners;
use crate::boxes::{LANES, SimdBoxes};

/// The number of candidates in the first partial sort. It doubles in each further one.
const INITIAL_CHUNK_LEN: usize = 1024;

/// The suppression state of one label.
#[derive(Clone)]
struct LabelState {
    kept_boxes: SimdBoxes,
    threshold: f32,
    /// `top_k` minus the number of candidates processed.
    remaining_candidate_count: usize,
}

/// A key that sorts by descending score, then by ascending `index`, which is its low 32 bits.
fn compute_sort_key(score: f32, index: usize) -> u64 {
    // Adding zero makes -0 and 0 a tie.
    let bits = (score + 0.0).to_bits();
    let descending_bits = bits ^ (!((bits as i32 >> 31) as u32) >> 1);
    u64::from(descending_bits) << 32 | index as u64
}

/// The sort keys of the scores above `threshold`, without those of the label `background`.
fn find_candidates(
    scores: &[f32],
    threshold: f32,
    label_count: usize,
    background: Option<usize>,
) -> Vec<u64> {
    // Bit `i` of `foreground_masks[label]` is clear if lane `i` is the background, in a block whose
    // lane 0 is `label`.
    let foreground_masks: Vec<u32> = (0..label_count)
        .map(|first_label| {
            (0..LANES)
                .map(|lane| {
                    u32::from(Some((first_label + lane) % label_count) != background) << lane
                })
                .sum()
        })
        .collect();
    let (blocks, remainder) = scores.as_chunks::<LANES>();
    let padded_remainder =
        std::array::from_fn(|lane| remainder.get(lane).copied().unwrap_or(f32::NAN));
    let (mut sort_keys, mut label, label_stride) = (Vec::new(), 0, LANES % label_count);
    for (block, lanes) in blocks.iter().chain([&padded_remainder]).enumerate() {
        let mut candidate_mask = f32x8::from(*lanes)
            .simd_gt(f32x8::splat(threshold))
            .to_bitmask()
            & foreground_masks[label];
        while candidate_mask != 0 {
            let lane = candidate_mask.trailing_zeros() as usize % LANES;
            sort_keys.push(compute_sort_key(lanes[lane], block * LANES + lane));
            candidate_mask &= candidate_mask - 1;
        }
        label += label_stride;
        label -= if label >= label_count { label_count } else { 0 };
    }
    sort_keys
}

/// The detections in `scores` (`[priors, labels]`), sorted by label and then by descending score.
/// `get_box(prior_index, box_index)` returns a decoded box.
pub fn select_detections(
    parameters: &Parameters,
    scores: &[f32],
    get_box: impl Fn(usize, usize) -> Corners,
) -> Vec<Detection> {
    let to_limit = |k: i64| usize::try_from(k).unwrap_or(usize::MAX);
    let (label_count, max_detection_count) =
        (parameters.num_classes, to_limit(parameters.keep_top_k));
    let background = usize::try_from(parameters.background_label_id).ok();
    let mut pending = find_candidates(
        scores,
        parameters.confidence_threshold,
        label_count,
        background,
    );
    let initial_state = LabelState {
        kept_boxes: SimdBoxes::default(),
        threshold: parameters.nms_threshold,
        remaining_candidate_count: to_limit(parameters.top_k),
    };
    let (mut states, mut detections, mut chunk_len) = (
        vec![initial_state; label_count],
        Vec::new(),
        INITIAL_CHUNK_LEN,
    );
    while !pending.is_empty() && detections.len() < max_detection_count {
        if chunk_len < pending.len() {
            pending.select_nth_unstable(chunk_len);
        }
        chunk_len = chunk_len.min(pending.len());
        pending[..chunk_len].sort_unstable();
        for &sort_key in &pending[..chunk_len] {
            let index = sort_key as u32 as usize;
            let (prior_index, label) = (index / label_count, index % label_count);
            let state = &mut states[label];
            let Some(remaining_count) = state.remaining_candidate_count.checked_sub(1) else {
                continue;
            };
            state.remaining_candidate_count = remaining_count;
            let corners = get_box(
                prior_index,
                if parameters.share_location { 0 } else { label },
            );
            let threshold = f32x8::splat(state.threshold);
            if state
                .kept_boxes
                .compute_ious(corners)
                .all(|ious| ious.simd_le(threshold).all())
            {
                state.kept_boxes.push(corners);
                if state.threshold > 0.5 {
                    state.threshold *= parameters.eta;
                }
                detections.push(Detection {
                    label,
                    score: scores[index],
                    corners,
                });
                if detections.len() == max_detection_count {
                    pending.clear();
                    break;
                }
            }
        }
        pending.drain(..chunk_len.min(pending.len()));
        if states
            .iter()
            .any(|label| label.remaining_candidate_count == 0)
        {
            pending.retain(|&sort_key| {
                states[(sort_key as u32 % label_count as u32) as usize].remaining_candidate_count
                    > 0
            });
        }
        chunk_len *= 2;
    }
    detections.sort_by_key(|detection| detection.label);
    detections
}
