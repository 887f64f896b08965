//! Mean average precision, as COCO and as Pascal VOC 2007 define it.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::{Pod, Zeroable};

use crate::boxes::{compute_area, compute_intersection_area};
use crate::{Detection, Object, ObjectKind, compute_iou};

/// COCO's IoU thresholds, 0.5 to 0.95, are criteria 0 to 9.
const COCO_THRESHOLD_COUNT: usize = 10;
const VOC_CRITERION: usize = COCO_THRESHOLD_COUNT;
/// The maximum number of detections per class and image that COCO evaluates.
const COCO_MAX_DETECTIONS: usize = 100;

/// The match result of one detection, or the record of one ground-truth object. All fields are `f32`,
/// so that ranks can gather them as sample metrics.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DetectionMatch {
    class: f32,
    /// 1 for an object, and 0 for a detection.
    is_object: f32,
    score: f32,
    /// Bit masks of the criteria under which the detection is a true positive, and a false positive.
    true_positive_mask: f32,
    false_positive_mask: f32,
}

/// The means over the classes that have an object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeanAveragePrecision {
    /// COCO's mAP, over the IoU thresholds from 0.5 to 0.95.
    pub coco: f64,
    /// COCO's at IoU 0.5.
    pub coco_50: f64,
    /// COCO's at IoU 0.75.
    pub coco_75: f64,
    /// VOC 2007's mAP, with 11 recall levels at IoU 0.5.
    pub voc07: f64,
}

/// Matches one image's `detections`, whose labels are class indices, to its `objects`.
pub fn match_detections(detections: &[Detection], objects: &[Object]) -> Vec<DetectionMatch> {
    let regular_objects = objects
        .iter()
        .filter(|object| object.kind == ObjectKind::Regular);
    let mut matches: Vec<_> = regular_objects
        .map(|object| DetectionMatch {
            class: object.class as f32,
            is_object: 1.0,
            ..DetectionMatch::zeroed()
        })
        .collect();
    for class in detections
        .iter()
        .map(|detection| detection.label)
        .collect::<BTreeSet<_>>()
    {
        let objects: Vec<_> = objects
            .iter()
            .filter(|object| object.class == class)
            .collect();
        let mut class_detections: Vec<_> = detections
            .iter()
            .filter(|detection| detection.label == class)
            .collect();
        class_detections.sort_by(|a, b| b.score.total_cmp(&a.score));
        // For each object, a bit for each criterion under which it is matched.
        let mut matched_masks = vec![0u32; objects.len()];
        for (score_rank, detection) in class_detections.into_iter().enumerate() {
            let candidates: Vec<_> = (objects.iter().enumerate())
                .map(|(index, object)| (index, object.kind, compute_overlap(detection, object)))
                .filter(|candidate| candidate.2 >= 0.5)
                .collect();
            let (mut true_positive_mask, mut false_positive_mask) = (0u32, 0u32);
            for criterion in if score_rank < COCO_MAX_DETECTIONS {
                0
            } else {
                VOC_CRITERION
            }..=VOC_CRITERION
            {
                let bit = 1 << criterion;
                let is_unmatched = |index: usize| matched_masks[index] & bit == 0;
                let matched_object = match criterion {
                    VOC_CRITERION => find_voc_match(&candidates, is_unmatched),
                    _ => find_coco_match(
                        &candidates,
                        (50 + 5 * criterion) as f32 / 100.0,
                        is_unmatched,
                    ),
                };
                match matched_object {
                    Some((index, kind, _)) => {
                        matched_masks[index] |= bit;
                        true_positive_mask |= if kind == ObjectKind::Regular { bit } else { 0 };
                    }
                    None => false_positive_mask |= bit,
                }
            }
            matches.push(DetectionMatch {
                class: class as f32,
                is_object: 0.0,
                score: detection.score,
                true_positive_mask: true_positive_mask as f32,
                false_positive_mask: false_positive_mask as f32,
            });
        }
    }
    matches
}

/// An object's index, its kind and its overlap with a detection.
type Candidate = (usize, ObjectKind, f32);

fn compute_overlap(detection: &Detection, object: &Object) -> f32 {
    match object.kind {
        ObjectKind::Crowd => {
            compute_intersection_area(detection.corners, object.corners)
                / compute_area(detection.corners)
        }
        _ => compute_iou(detection.corners, object.corners),
    }
}

/// The unmatched object with the highest overlap, preferring regular to ignored ones. A crowd can match
/// repeatedly.
fn find_coco_match(
    candidates: &[Candidate],
    threshold: f32,
    is_unmatched: impl Fn(usize) -> bool,
) -> Option<Candidate> {
    let sort_key =
        |&(_, kind, overlap): &Candidate| (kind == ObjectKind::Regular, overlap.to_bits());
    (candidates.iter().copied())
        .filter(|&(index, kind, overlap)| {
            overlap >= threshold && (kind == ObjectKind::Crowd || is_unmatched(index))
        })
        .max_by_key(sort_key)
}

/// The object with the highest overlap, unless it is regular and already matched: VOC has no fallback
/// to the second best. Crowds have the lowest priority.
fn find_voc_match(
    candidates: &[Candidate],
    is_unmatched: impl Fn(usize) -> bool,
) -> Option<Candidate> {
    let sort_key = |&(_, kind, overlap): &Candidate| (kind != ObjectKind::Crowd, overlap.to_bits());
    (candidates.iter().copied().rev().max_by_key(sort_key))
        .filter(|&(index, kind, _)| kind != ObjectKind::Regular || is_unmatched(index))
}

/// Aggregates the matches of all images. Returns `None` if there is no ground-truth object.
pub fn compute_mean_average_precision<'a>(
    matches: impl IntoIterator<Item = &'a DetectionMatch>,
) -> Option<MeanAveragePrecision> {
    let mut classes = BTreeMap::<usize, (usize, Vec<&DetectionMatch>)>::new();
    for record in matches {
        let (object_count, detections) = classes.entry(record.class as usize).or_default();
        match record.is_object {
            0.0 => detections.push(record),
            _ => *object_count += 1,
        }
    }
    classes.retain(|_, class| class.0 > 0);
    let (class_count, mut means) = (classes.len() as f64, [0.0; VOC_CRITERION + 1]);
    for (object_count, detections) in classes.values_mut() {
        detections.sort_by(|a, b| b.score.total_cmp(&a.score));
        for (criterion, mean) in means.iter_mut().enumerate() {
            *mean += compute_average_precision(detections, *object_count, criterion) / class_count;
        }
    }
    (!classes.is_empty()).then(|| MeanAveragePrecision {
        coco: means[..VOC_CRITERION].iter().sum::<f64>() / COCO_THRESHOLD_COUNT as f64,
        coco_50: means[0],
        coco_75: means[5],
        voc07: means[VOC_CRITERION],
    })
}

/// The mean, over evenly spaced recall levels, of the best precision at that recall or a higher one.
fn compute_average_precision(
    detections: &[&DetectionMatch],
    object_count: usize,
    criterion: usize,
) -> f64 {
    let has_criterion = |bits: f32| bits as u32 >> criterion & 1 == 1;
    // The precision at each true positive.
    let (mut precisions, mut false_positive_count) = (Vec::new(), 0);
    for record in detections {
        false_positive_count += usize::from(has_criterion(record.false_positive_mask));
        if has_criterion(record.true_positive_mask) {
            let true_positive_count = precisions.len() + 1;
            precisions.push(
                true_positive_count as f64 / (true_positive_count + false_positive_count) as f64,
            );
        }
    }
    let step_count = if criterion == VOC_CRITERION { 10 } else { 100 };
    let (mut max_precision, mut sum) = (0.0f64, 0.0);
    for step in (0..=step_count).rev() {
        // Rounded as NumPy's levels are, which decides where a recall equals a level.
        let level = f64::from(step) * (1.0 / f64::from(step_count));
        while !precisions.is_empty() && precisions.len() as f64 / object_count as f64 >= level {
            max_precision = max_precision.max(precisions.pop().unwrap_or_default());
        }
        sum += max_precision;
    }
    sum / f64::from(step_count + 1)
}
