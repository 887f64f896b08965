//! Shared test helpers.

use std::fmt::Debug;
use std::path::Path;

use baton_detect::{Corners, Object, ObjectKind};
use serde::de::DeserializeOwned;

/// Deserializes a file that `fixtures/generate.py` wrote.
pub fn load_fixture<T: DeserializeOwned>(name: &str) -> T {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/detect/fixtures")
        .join(name);
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    let is_near = actual.len() == expected.len()
        && actual
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(
        is_near,
        "{actual:?} is not within {tolerance} of {expected:?}"
    );
}

#[track_caller]
pub fn assert_error_contains<T>(
    result: anyhow::Result<T>,
    expected_substrings: &[impl AsRef<str> + Debug],
) {
    let message = format!(
        "{:#}",
        result
            .err()
            .unwrap_or_else(|| panic!("expected an error that contains {expected_substrings:?}"))
    );
    assert!(
        expected_substrings
            .iter()
            .all(|substring| message.contains(substring.as_ref())),
        "{expected_substrings:?} are not all in: {message}"
    );
}

/// A box on a coarse grid, so that equal overlaps are common.
pub fn generate_random_box(rng: &mut fastrand::Rng) -> Corners {
    let [left, top, width, height] =
        [0..10, 0..10, 1..7, 1..7].map(|range| rng.u8(range) as f32 / 16.0);
    [left, top, left + width, top + height]
}

pub fn create_object(class: usize, corners: Corners) -> Object {
    Object {
        class,
        kind: ObjectKind::Regular,
        corners,
    }
}
