//! A detector's thresholds take effect in `predict`.

use std::fs;

use super::*;

#[test]
fn threshold_filters_detections_with_and_without_the_detector_option() {
    let (detector, directory) = (train_project("detect"), train_project("hmr"));
    let list_scores = |arguments: &str| -> Vec<f64> {
        let prediction = run_predict(&detector, &format!("a.png {arguments}"));
        let detections = prediction["detections"].as_array().unwrap().iter();
        detections
            .map(|detection| detection["score"].as_f64().unwrap())
            .collect()
    };
    let scores = list_scores("DETECT.CONFIDENCE_THRESHOLD=0");
    let find_threshold = |count: usize| scores[count - 1].midpoint(scores[count]);
    let expected_count = scores.len() - 1;
    let threshold = find_threshold(expected_count);
    assert!(threshold < 0.6, "the default threshold selects the same");
    let confidence = format!("DETECT.CONFIDENCE_THRESHOLD={threshold}");
    assert_eq!(list_scores(&confidence), scores[..expected_count]);

    let checkpoint = detector.get_path(CHECKPOINT);
    let count_people = |arguments: &str| {
        let arguments = format!(
            "a.png --no-pictures --detector {} {arguments}",
            checkpoint.display()
        );
        run_predict(&directory, &arguments)["people"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(count_people(&confidence), expected_count);
    assert_eq!(
        count_people(&format!("DETECT.VISUALIZE_THRESHOLD {threshold}")),
        expected_count
    );
    assert_eq!(
        count_people("DETECT.VISUALIZE_THRESHOLD=0 DETECT.KEEP_TOP_K=1"),
        1
    );

    let section = format!("DETECT: {{VISUALIZE_THRESHOLD: {}}}\n", find_threshold(2));
    fs::write(
        directory.get_path("tiny.yaml"),
        directory.read_text("tiny.yaml") + &section,
    )
    .unwrap();
    assert_eq!(count_people(""), 2);
}
