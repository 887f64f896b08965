//! The crop around a person: its random augmentation, and its effect on the labels.

use baton_config::Augmentation;
use glam::{DAffine2, DVec2, Mat3, Vec2, Vec3};

use crate::extreme_crop::compute_extreme_box;
use crate::labels::{axis_angle_to_matrix, to_row_major};
use crate::{LabelLayout, Person, Skeleton};
use baton_data::random::Rng;
use baton_data::{Region, RequiredRegion};

/// A square crop of an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Crop {
    /// The image position, in pixels, that maps to (size / 2, size / 2).
    pub center: [f32; 2],
    /// The side of the square, in image pixels.
    pub side: f32,
    /// The counterclockwise rotation of the image, after any flip.
    pub rotation_degrees: f32,
    /// Whether the image is flipped horizontally.
    pub flip: bool,
    /// Factors for red, green and blue.
    pub gain: [f32; 3],
}

impl Crop {
    /// The evaluation crop: the square around the person's box, after the box is expanded to the aspect
    /// ratio of `box_shape` (width, height). A left hand is flipped.
    pub fn for_evaluation(person: &Person, box_shape: Option<[usize; 2]>) -> Self {
        let side = match (person.expansion, box_shape) {
            (Some(expansion), _) => expansion * person.longer_side(),
            (None, Some([width, height])) => {
                let shape = Vec2::new(width as f32, height as f32);
                (Vec2::from(person.extent) * (shape.max_element() / shape)).max_element()
            }
            (None, None) => person.longer_side(),
        };
        Self {
            center: person.center,
            side,
            rotation_degrees: 0.0,
            flip: !person.is_right,
            gain: [1.0; 3],
        }
    }

    /// Applies random augmentation to an evaluation crop. A one-sided skeleton is never flipped at random.
    pub fn apply_augmentation(
        self,
        person: &Person,
        skeleton: &Skeleton,
        config: &Augmentation,
        rng: &mut Rng,
    ) -> Self {
        // Every random value is drawn even if it is unused, so that one setting never changes the values of
        // another.
        let mut clipped_normal = |limit: f32| rng.normal().clamp(-limit, limit);
        let shift =
            Vec2::new(clipped_normal(1.0), clipped_normal(1.0)) * config.trans_factor as f32;
        let zoom = 1.0 + clipped_normal(1.0) * config.scale_factor as f32;
        let degrees = clipped_normal(2.0) * config.rot_factor as f32;
        let is_shifted = rng.random_bool(config.trans_aug_rate as f32);
        let is_rotated = rng.random_bool(config.rot_aug_rate as f32);
        let flip = rng.random_bool(config.flip_aug_rate as f32) && config.do_flip;
        let is_extreme = rng.random_bool(config.extreme_crop_aug_rate as f32);
        let decile = rng.below(10);
        let gain = [(); 3].map(|()| 1.0 + rng.range(-1.0, 1.0) * config.color_scale as f32);

        let (mut center, side) = is_extreme
            .then(|| compute_extreme_box(person, config, decile))
            .flatten()
            .unwrap_or((self.center.into(), self.side));
        if is_shifted {
            center += shift * side;
        }
        let rotation_degrees = if is_rotated { degrees } else { 0.0 };
        Self {
            center: center.into(),
            side: side * zoom,
            rotation_degrees,
            flip: if skeleton.is_one_sided {
                self.flip
            } else {
                flip
            },
            gain,
        }
    }

    /// The union of all crops of `size` pixels that [`apply_augmentation`](Self::apply_augmentation) can return for `config`. The
    /// downscale factor is that of the largest zoom on the entire person.
    pub(crate) fn get_required_region(
        &self,
        person: &Person,
        config: Option<&Augmentation>,
        size: usize,
    ) -> RequiredRegion {
        let mut boxes = vec![(Vec2::from(self.center), self.side)];
        let (mut zoom, mut shift, mut degrees) = (0.0, 0.0, 0.0);
        if let Some(config) = config {
            let value_if_enabled =
                |rate: f64, value: f64| if rate > 0.0 { value as f32 } else { 0.0 };
            zoom = config.scale_factor as f32;
            shift = value_if_enabled(config.trans_aug_rate, config.trans_factor);
            degrees = value_if_enabled(config.rot_aug_rate, 2.0 * config.rot_factor);
            if config.extreme_crop_aug_rate > 0.0 {
                boxes.extend(
                    (0..10).filter_map(|decile| compute_extreme_box(person, config, decile)),
                );
            }
        }
        let rotated_extent = Vec2::from_angle(degrees.min(45.0).to_radians()).element_sum();
        // Sampling reads up to one crop pixel and one image pixel further.
        let radius_in_sides = (1.0 + zoom) * (0.5 * rotated_extent + 1.0 / size as f32) + shift;
        let (mut low, mut high) = (Vec2::INFINITY, Vec2::NEG_INFINITY);
        for (center, side) in boxes {
            let (middle, radius) = (center + 0.5, radius_in_sides * side + 1.0);
            (low, high) = (low.min(middle - radius), high.max(middle + radius));
        }
        RequiredRegion {
            region: Region {
                left: low.x,
                top: low.y,
                right: high.x,
                bottom: high.y,
            },
            downscale_factor: self.side * (1.0 - zoom) / size as f32,
        }
    }

    /// Maps crop units, in which the crop spans -0.5 to 0.5, to image pixels.
    pub(crate) fn units_to_image(&self) -> DAffine2 {
        let side = f64::from(self.side);
        DAffine2::from_translation(Vec2::from(self.center).as_dvec2())
            * DAffine2::from_scale(DVec2::new(if self.flip { -side } else { side }, side))
            * DAffine2::from_angle(f64::from(self.rotation_degrees).to_radians())
    }

    /// Maps the pixels of a `size` x `size` crop to image pixels, for [`baton_data::warp::warp`].
    pub fn to_source(&self, size: usize) -> DAffine2 {
        let pixel = DVec2::splat(1.0 / size as f64);
        self.units_to_image()
            * DAffine2::from_scale_angle_translation(pixel, 0.0, DVec2::splat(-0.5))
    }

    /// Writes the labels of `person`, transformed by this crop, into `row`. Unlabeled keypoints become
    /// zeros.
    pub fn write_labels(&self, person: &Person, layout: &LabelLayout, row: &mut [f32]) {
        let skeleton = layout.skeleton;
        let flip_sign = if self.flip { -1.0 } else { 1.0 };
        let get_source_index =
            |flips: &[usize], index: usize| if self.flip { flips[index] } else { index };
        let to_units = self.units_to_image().inverse();
        let crop_rotation = Mat3::from_rotation_z(-self.rotation_degrees.to_radians());

        fill_items(
            &mut row[layout.keypoints_2d.clone()],
            |keypoint_index| match person.keypoints_2d
                [get_source_index(skeleton.keypoint_flip, keypoint_index)]
            {
                [_, _, 0.0] => [0.0; 3],
                [x, y, confidence] => {
                    let point = to_units.transform_point2(DVec2::new(x.into(), y.into()));
                    point.as_vec2().extend(confidence).into()
                }
            },
        );
        fill_items(
            &mut row[layout.keypoints_3d.clone()],
            |keypoint_index| match person.keypoints_3d
                [get_source_index(skeleton.keypoint_flip, keypoint_index)]
            {
                [_, _, _, 0.0] => [0.0; 4],
                [x, y, z, confidence] => (crop_rotation * Vec3::new(flip_sign * x, y, z))
                    .extend(confidence)
                    .into(),
            },
        );
        fill_items(&mut row[layout.rotations.clone()], |joint| {
            to_row_major(person.pose.as_ref().map_or(Mat3::IDENTITY, |pose| {
                let [x, y, z] = pose[get_source_index(skeleton.joint_flip, joint)];
                let rotation = axis_angle_to_matrix(Vec3::new(x, flip_sign * y, flip_sign * z));
                if joint == 0 {
                    crop_rotation * rotation
                } else {
                    rotation
                }
            }))
        });
        match &person.betas {
            Some(betas) => row[layout.betas.clone()].copy_from_slice(betas),
            None => row[layout.betas.clone()].fill(0.0),
        }
        row[layout.has_pose.start] = person.pose.is_some().into();
        row[layout.has_betas.start] = person.betas.is_some().into();
        row[layout.expansion.start] = self.side / person.longer_side();
    }
}

fn fill_items<const WIDTH: usize>(
    columns: &mut [f32],
    compute_item: impl Fn(usize) -> [f32; WIDTH],
) {
    for (index, values) in columns.as_chunks_mut().0.iter_mut().enumerate() {
        *values = compute_item(index);
    }
}
