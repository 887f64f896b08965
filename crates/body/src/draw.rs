//! Overlays that show labels and predictions.

use baton_people::Skeleton;
use glam::{Vec2, Vec3, Vec3A};
use image::RgbImage;

use crate::raster::{Camera, Light, draw_faces, draw_line};

const MESH_COLOR: Vec3A = Vec3A::new(190.0, 210.0, 245.0);
const LEFT_COLOR: Vec3A = Vec3A::new(255.0, 130.0, 20.0);
const RIGHT_COLOR: Vec3A = Vec3A::new(20.0, 190.0, 255.0);
const MIDLINE_COLOR: Vec3A = Vec3A::new(110.0, 255.0, 90.0);

/// Draws a shaded mesh. `vertices` are in meters in the camera frame, with the translation added,
/// and `faces` are counter-clockwise when seen from outside.
///
/// Faces with a vertex that is not finite or is behind the camera are skipped, so the output of a
/// diverged model is safe to draw.
pub fn draw_mesh(image: &mut RgbImage, faces: &[[u32; 3]], vertices: &[Vec3], camera: Camera) {
    let light = Light {
        direction: Vec3::new(-0.3, -0.5, -1.0).normalize(),
        ambient: 0.3,
    };
    draw_faces(image, vertices, faces, camera, &light, |_| MESH_COLOR);
}

/// Draws the labeled keypoints, given as (x, y, confidence) in pixels, and the bones between them:
/// the person's left in orange, the right in blue and the midline in green. A hand has
/// its thumb in orange and its little finger in blue.
pub fn draw_skeleton(image: &mut RgbImage, skeleton: &Skeleton, keypoints: &[[f32; 3]]) {
    let radius = (image.width().max(image.height()) as f32 / 256.0).max(0.5);
    let bones = skeleton.edges.iter().map(|&endpoints| (endpoints, radius));
    let dots = (0..skeleton.keypoint_count()).map(|keypoint| ([keypoint; 2], 2.0 * radius));
    for (endpoints, radius) in bones.chain(dots) {
        let [start, end] = endpoints.map(|keypoint| keypoints[keypoint]);
        if start[2] > 0.0 && end[2] > 0.0 {
            draw_line(
                image,
                Vec2::from_slice(&start),
                Vec2::from_slice(&end),
                radius,
                get_bone_color(skeleton, endpoints),
            );
        }
    }
}

fn get_bone_color(skeleton: &Skeleton, endpoints: [usize; 2]) -> Vec3A {
    let names = endpoints.map(|keypoint| skeleton.keypoint_names[keypoint]);
    let matches_any = |substrings: [&str; 2]| {
        names
            .iter()
            .any(|name| substrings.iter().any(|substring| name.contains(substring)))
    };
    match (
        matches_any(["left", "thumb"]),
        matches_any(["right", "pinky"]),
    ) {
        (true, false) => LEFT_COLOR,
        (false, true) => RIGHT_COLOR,
        _ => MIDLINE_COLOR,
    }
}
