//! Several people in one image, for detection.

use std::sync::LazyLock;

use baton_config::{Size, Split};
use baton_data::Region;
use baton_data::random::Rng;
use glam::Vec2;
use image::RgbImage;

use super::person::{Appearance, PosedPerson};
use super::{background, regions};
use crate::{Body, Camera};

const MAX_PERSON_COUNT: usize = 4;
/// The focal length of the default config, in crop sides.
const FOCAL_RATIO: f32 = 5000.0 / 224.0;
/// The range of a person's longer side, as a fraction of the image's shorter side.
const RELATIVE_SIZE_RANGE: (f32, f32) = (0.25, 0.85);
/// The maximum intersection of two boxes, as a fraction of the smaller one's area.
const MAX_OVERLAP: f32 = 0.15;
const MAX_PLACEMENT_ATTEMPTS: usize = 30;

static BUILTIN: LazyLock<(Body, Vec<regions::SurfaceRegion>)> = LazyLock::new(|| {
    let body = Body::builtin();
    let regions = regions::classify_faces(&body);
    (body, regions)
});

/// One to four people like those of [`Synthetic`](super::Synthetic), each entirely in view, with their
/// tight boxes. It is a pure function of the arguments.
pub fn render_scene(seed: u64, split: Split, index: usize, size: Size) -> (RgbImage, Vec<Region>) {
    let (body, regions) = &*BUILTIN;
    let rng = &mut Rng::new(
        seed,
        "synthetic scene",
        index as u64,
        u64::from(split == Split::Val),
    );
    let image_size = Vec2::new(size.width as f32, size.height as f32);
    let mut people: Vec<(PosedPerson, Appearance, [Vec2; 2])> = Vec::new();
    for _ in 0..=rng.below(MAX_PERSON_COUNT) {
        let posed_person = PosedPerson::sample(body, None, FOCAL_RATIO, rng);
        let unit_camera = Camera {
            focal_length: 1.0,
            center: [0.0; 2],
        };
        let points = posed_person
            .posed_body
            .vertices
            .iter()
            .map(|&vertex| unit_camera.project(vertex));
        let min = points.clone().fold(Vec2::INFINITY, Vec2::min);
        let extent = points.fold(Vec2::NEG_INFINITY, Vec2::max) - min;
        let placement = (0..MAX_PLACEMENT_ATTEMPTS).find_map(|_| {
            let focal_length = rng.range(RELATIVE_SIZE_RANGE.0, RELATIVE_SIZE_RANGE.1)
                * image_size.min_element()
                / extent.max_element();
            let corner =
                Vec2::new(rng.uniform(), rng.uniform()) * (image_size - focal_length * extent);
            let bounds = [corner, corner + focal_length * extent];
            // Box coordinates start at the corner of the first pixel, and camera coordinates at its
            // center.
            let center = (corner - focal_length * min - 0.5).into();
            let is_free = people
                .iter()
                .all(|(.., other)| compute_overlap(bounds, *other) <= MAX_OVERLAP);
            is_free.then_some((
                Camera {
                    focal_length,
                    center,
                },
                bounds,
            ))
        });
        if let Some((camera, bounds)) = placement {
            people.push((posed_person, Appearance::sample(camera, rng), bounds));
        }
    }

    let colors: Vec<_> = people
        .iter()
        .flat_map(|(_, appearance, _)| appearance.outfit.list_main_colors())
        .collect();
    let mut image = background::render_background(rng, size, &colors);
    // Larger people are nearer.
    people.sort_by(|a, b| a.1.camera.focal_length.total_cmp(&b.1.camera.focal_length));
    let mut boxes = Vec::new();
    for (posed_person, appearance, [min, max]) in people {
        appearance.render_person(&mut image, &posed_person, body, regions);
        boxes.push(Region {
            left: min.x,
            top: min.y,
            right: max.x,
            bottom: max.y,
        });
    }
    (image, boxes)
}

/// The intersection area of two boxes, divided by the smaller one's area.
fn compute_overlap(a: [Vec2; 2], b: [Vec2; 2]) -> f32 {
    let compute_area = |[min, max]: [Vec2; 2]| (max - min).max(Vec2::ZERO).element_product();
    compute_area([a[0].max(b[0]), a[1].min(b[1])]) / compute_area(a).min(compute_area(b))
}
