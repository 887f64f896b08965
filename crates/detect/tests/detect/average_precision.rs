//! Mean average precision.

use baton_detect::{
    Detection, Object, ObjectKind, compute_mean_average_precision, match_detections,
};
use serde::Deserialize;

use crate::support::{assert_near, load_fixture};

#[derive(Deserialize)]
struct Scene {
    objects: Vec<[f32; 6]>,
    detections: Vec<[f32; 6]>,
}

#[derive(Deserialize)]
struct Case {
    scenes: Vec<Scene>,
    coco: [f32; 3],
    voc07: Option<f32>,
}

#[test]
fn mean_average_precision_matches_pycocotools_and_voc() {
    for case in load_fixture::<Vec<Case>>("precision.json") {
        let matches = case.scenes.iter().flat_map(|scene| {
            let objects = scene
                .objects
                .iter()
                .map(|&[class, kind, corners @ ..]| Object {
                    class: class as usize,
                    kind: [
                        ObjectKind::Regular,
                        ObjectKind::Difficult,
                        ObjectKind::Crowd,
                    ][kind as usize],
                    corners,
                });
            let detections =
                (scene.detections.iter()).map(|&[label, score, corners @ ..]| Detection {
                    label: label as usize,
                    score,
                    corners,
                });
            match_detections(&Vec::from_iter(detections), &Vec::from_iter(objects))
        });
        let map = compute_mean_average_precision(&Vec::from_iter(matches)).unwrap();
        assert_near(
            &[map.coco, map.coco_50, map.coco_75].map(|value| value as f32),
            &case.coco,
            1e-6,
        );
        if let Some(expected) = case.voc07 {
            assert_near(&[map.voc07 as f32], &[expected], 1e-6);
        }
    }
    assert_eq!(compute_mean_average_precision(&[]), None);
}
