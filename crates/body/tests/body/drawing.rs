use baton_body::{Body, Camera, draw_mesh, draw_skeleton};
use baton_data::random::Rng;
use baton_people::BODY;
use glam::Vec3;
use image::RgbImage;

/// Maps (x, y, 1) to the pixel (x, y).
const UNIT_CAMERA: Camera = Camera {
    focal_length: 1.0,
    center: [0.0; 2],
};

/// Draws quads whose corners are given counter-clockwise on screen.
fn draw_quads(quads: &[[[f32; 3]; 4]]) -> RgbImage {
    let mut body = Body::builtin();
    body.faces = (0..quads.len() as u32)
        .flat_map(|quad| [[0, 1, 2], [0, 2, 3]].map(|face| face.map(|corner| 4 * quad + corner)))
        .collect();
    let vertices: Vec<_> = quads
        .as_flattened()
        .iter()
        .map(|&[x, y, z]| Vec3::new(x * z, y * z, z))
        .collect();
    let mut image = RgbImage::new(12, 10);
    draw_mesh(&mut image, &body.faces, &vertices, UNIT_CAMERA);
    image
}

#[test]
fn covers_exactly_the_pixel_centers_inside_front_faces() {
    let mut quad = [
        [1.9, -3.0, 1.0],
        [1.9, 6.1, 1.0],
        [7.9, 6.1, 1.0],
        [7.9, -3.0, 1.0],
    ];
    for (x, y, pixel) in draw_quads(&[quad]).enumerate_pixels() {
        assert_eq!(
            pixel.0 != [0; 3],
            (2..=7).contains(&x) && y <= 6,
            "({x}, {y})"
        );
    }
    quad.reverse();
    assert!(draw_quads(&[quad]).iter().all(|&byte| byte == 0));
}

#[test]
fn depth_test_is_independent_of_draw_order() {
    let near = [
        [-1.0, -1.0, 1.0],
        [-1.0, 20.0, 1.0],
        [20.0, 20.0, 1.0],
        [20.0, -1.0, 1.0],
    ];
    let far = [
        [0.0, 0.0, 2.0],
        [0.0, 9.0, 2.0],
        [9.0, 9.0, 9.0],
        [9.0, 0.0, 9.0],
    ];
    assert_ne!(draw_quads(&[near])[(4, 4)], draw_quads(&[far])[(4, 4)]);
    assert_eq!(draw_quads(&[near, far]), draw_quads(&[near]));
    assert_eq!(draw_quads(&[far, near]), draw_quads(&[near]));
}

#[test]
fn unprojectable_vertices_are_skipped() {
    let body = Body::builtin();
    let camera = Camera {
        focal_length: 50.0,
        center: [16.0; 2],
    };
    let translate_to_depth = |z| {
        body.template
            .iter()
            .map(|&vertex| Vec3::from(vertex) + Vec3::Z * z)
            .collect::<Vec<_>>()
    };
    let draws_any_pixel = |vertices: &[Vec3], camera| {
        let mut image = RgbImage::new(32, 32);
        draw_mesh(&mut image, &body.faces, vertices, camera);
        draw_mesh(&mut RgbImage::new(0, 0), &body.faces, vertices, camera);
        image.iter().any(|&byte| byte != 0)
    };
    for depth in [-3.0, f32::NAN, f32::INFINITY] {
        assert!(!draws_any_pixel(&translate_to_depth(depth), camera));
    }
    assert!(!draws_any_pixel(&[], camera));
    assert!(!draws_any_pixel(
        &translate_to_depth(3.0),
        Camera {
            focal_length: f32::NAN,
            ..camera
        }
    ));

    let extreme_values = [
        f32::NAN,
        f32::INFINITY,
        -f32::MAX,
        1e30,
        5e4,
        -5e4,
        0.0,
        1e-30,
        0.002,
    ];
    for seed in 0..50 {
        let mut rng = Rng::new(seed, "wild vertices", 0, 0);
        let mut vertices = translate_to_depth(3.0);
        for vertex in vertices.iter_mut().step_by(7) {
            vertex[rng.below(3)] = extreme_values[rng.below(extreme_values.len())];
        }
        assert!(draws_any_pixel(&vertices, camera));
    }
}

#[test]
fn skeleton_colors_sides_and_skips_unlabeled_keypoints() {
    let mut keypoints = [[20.0, 28.0, 0.0]; BODY.keypoint_count()];
    keypoints[5] = [4.0, 4.0, 1.0];
    keypoints[6] = [4.0, 20.0, 1.0];
    keypoints[2] = [12.0, 4.0, 1.0];
    keypoints[3] = [12.0, 1e9, 1.0];
    keypoints[4] = [f32::NAN, f32::INFINITY, 1.0];
    let mut image = RgbImage::new(32, 32);
    draw_skeleton(&mut image, &BODY, &keypoints);
    let (left, right) = (image[(4, 12)].0, image[(12, 12)].0);
    assert!(
        left[0] > left[2] && right[2] > right[0],
        "{left:?} {right:?}"
    );
    assert!(
        image
            .enumerate_pixels()
            .all(|(x, _, pixel)| x < 15 || pixel.0 == [0; 3])
    );
}
