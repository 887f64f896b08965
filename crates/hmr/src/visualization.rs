//! Visualizations of a crop with its labels and the prediction.

use baton_body::{Camera, draw_mesh, draw_skeleton};
use baton_people::Labels;
use glam::{Mat3, Vec2, Vec3};
use image::RgbImage;
use image::imageops::{FilterType, resize};

use crate::Hmr;
use crate::camera::compute_focal_ratio;
use crate::outputs::{BodyParameters, Prediction};

/// Smaller crops are enlarged to at least this side, so that lines stay thin.
const MIN_VISUALIZATION_SIDE: u32 = 192;

/// An enlarged crop to draw on.
#[derive(Clone)]
struct Panel<'a> {
    task: &'a Hmr,
    image: RgbImage,
    /// The pixel at the crop's center.
    center: Vec2,
    camera: Camera,
}

impl<'a> Panel<'a> {
    fn new(task: &'a Hmr, crop: &RgbImage, labels: &Labels) -> Self {
        let zoom = MIN_VISUALIZATION_SIDE.div_ceil(crop.width());
        let side = crop.width() * zoom;
        // Integer coordinates are pixel centers, and the crop's center is the pixel at half its side.
        let center = Vec2::splat((side + zoom - 1) as f32 / 2.0);
        let (center_ray, focal_ratio) =
            match (task.config.has_full_image_camera(), labels.box_conditioning) {
                (true, [x, y, side]) => (Vec2::new(x, y), side.recip()),
                (false, _) => (Vec2::ZERO, compute_focal_ratio(&task.config)),
            };
        let focal_length = focal_ratio * side as f32;
        Self {
            task,
            image: resize(crop, side, side, FilterType::Nearest),
            center,
            camera: Camera {
                focal_length,
                center: (center - center_ray * focal_length).into(),
            },
        }
    }

    /// Draws those of `points`, in pixels, that have a label.
    fn with_points(mut self, points: impl Iterator<Item = Vec2>, labels: &Labels) -> Self {
        let points = points.zip(labels.keypoints_2d);
        let points: Vec<_> = points
            .map(|(point, label)| point.extend(label[2]).into())
            .collect();
        draw_skeleton(&mut self.image, self.task.body.skeleton, &points);
        self
    }

    fn with_labels(self, labels: &Labels) -> Self {
        let (side, center) = (self.image.width() as f32, self.center);
        let points = labels.keypoints_2d.iter();
        self.with_points(
            points.map(|point| Vec2::from_slice(point) * side + center),
            labels,
        )
    }

    fn with_mesh(mut self, mut vertices: Vec<Vec3>, translation: Vec3) -> Self {
        vertices
            .iter_mut()
            .for_each(|vertex| *vertex += translation);
        draw_mesh(
            &mut self.image,
            &self.task.body.faces,
            &vertices,
            self.camera,
        );
        self
    }
}

/// One panel each for the labeled keypoints, the predicted ones, the predicted mesh, and for a flow the keypoints of
/// its first random hypotheses.
pub fn draw_prediction(
    task: &Hmr,
    crop: &RgbImage,
    prediction: &Prediction,
    labels: &Labels,
) -> Vec<RgbImage> {
    let blank = Panel::new(task, crop, labels);
    let draw_hypothesis = |panel, keypoints: &&[[f32; 3]]| {
        let project_point = |&point| {
            blank
                .camera
                .project(Vec3::from(point) + prediction.translation)
        };
        Panel::with_points(panel, keypoints.iter().map(project_point), labels)
    };
    let vertices = prediction.parameters.apply_to(&task.body).vertices;
    let mut panels = vec![
        blank.clone().with_labels(labels),
        draw_hypothesis(blank.clone(), &prediction.hypotheses[0]),
        blank.clone().with_mesh(vertices, prediction.translation),
    ];
    let samples = prediction.hypotheses[1..].iter();
    let samples = samples.take(task.config.extra.num_log_samples_per_image);
    if samples.len() > 0 {
        panels.push(samples.fold(blank.clone(), draw_hypothesis));
    }
    panels.into_iter().map(|panel| panel.image).collect()
}

/// The labeled keypoints, over a translucent mesh if the pose is labeled too.
pub fn draw_labels(task: &Hmr, crop: &RgbImage, labels: &Labels) -> RgbImage {
    let mut panel = Panel::new(task, crop, labels);
    let &Labels {
        rotations, betas, ..
    } = labels;
    let posed_body = BodyParameters { rotations, betas }.apply_to(&task.body);
    let translation = match task.config.has_full_image_camera() {
        true => fit_translation_to_rays(&posed_body.keypoints, labels),
        false => estimate_translation(
            &posed_body.keypoints,
            labels,
            compute_focal_ratio(&task.config),
        ),
    };
    if labels.has_pose > 0.0 && translation.is_finite() {
        let mesh = panel
            .clone()
            .with_mesh(posed_body.vertices, translation)
            .image;
        (panel.image.iter_mut().zip(&*mesh))
            .for_each(|(pixel, mesh_pixel)| *pixel = pixel.midpoint(*mesh_pixel));
    }
    panel.with_labels(labels).image
}

/// The translation with which the weak-perspective projection of `keypoints` best matches their 2D labels.
fn estimate_translation(keypoints: &[Vec3], labels: &Labels, focal_ratio: f32) -> Vec3 {
    let pairs = (keypoints.iter().zip(labels.keypoints_2d))
        .filter(|(_, label)| label[2] > 0.0)
        .map(|(&point, label)| (point, Vec2::from_slice(label)));
    let count = pairs.clone().count() as f32;
    let centroid = pairs.clone().map(|(point, _)| point).sum::<Vec3>() / count;
    let label_centroid = pairs.clone().map(|(_, label)| label).sum::<Vec2>() / count;
    let deviations = pairs.map(|(point, label)| {
        Vec2::new(
            (point - centroid).truncate().length(),
            label.distance(label_centroid),
        )
    });
    let deviations: Vec2 = deviations.sum();
    label_centroid.extend(focal_ratio) * (deviations.x / deviations.y) - centroid
}

/// The translation that brings `keypoints` closest to the rays of their 2D labels, by least squares.
fn fit_translation_to_rays(keypoints: &[Vec3], labels: &Labels) -> Vec3 {
    let (mut matrix, mut vector) = (Mat3::ZERO, Vec3::ZERO);
    for (point, &[x, y, weight]) in keypoints.iter().zip(labels.keypoint_rays) {
        // The normals of two planes that contain the ray.
        for normal in [Vec3::new(1.0, 0.0, -x), Vec3::new(0.0, 1.0, -y)] {
            matrix +=
                Mat3::from_cols(normal * normal.x, normal * normal.y, normal * normal.z) * weight;
            vector -= normal * normal.dot(*point) * weight;
        }
    }
    (matrix.as_dmat3().inverse() * vector.as_dvec3()).as_vec3()
}
