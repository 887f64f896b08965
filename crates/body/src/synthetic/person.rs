//! Samples and renders one person.

use std::sync::Arc;

use baton_data::random::Rng;
use baton_people::Mocap;
use glam::{Mat3, Quat, Vec3};
use image::RgbImage;

use super::outfit::Outfit;
use super::regions::SurfaceRegion;
use super::{framing, poses};
use crate::joint::{PELVIS, SHARED_JOINT_COUNT};
use crate::raster::{Camera, Light, draw_faces};
use crate::{Body, PosedBody};

const MAX_BETA: f32 = 2.5;
/// The limit of each axis-angle component of the joints that SMPL lacks, such as the fingers'.
const MAX_EXTRA_JOINT_RADIANS: f32 = 0.3;

/// A body in a random pose and shape, placed so as to fill a box at the camera's principal point.
pub struct PosedPerson {
    pub rotations: Vec<Quat>,
    pub betas: Vec<f32>,
    pub translation: Vec3,
    /// The vertices have the translation added, and the keypoints do not.
    pub posed_body: PosedBody,
}

/// Motion capture, and the fraction of poses that it supplies.
pub struct MocapPoses {
    pub mocap: Arc<Mocap>,
    pub probability: f32,
}

/// Each joint's rotation relative to its parent. The root's is in the camera frame.
fn sample_rotations(body: &Body, mocap_poses: Option<&MocapPoses>, rng: &mut Rng) -> Vec<Quat> {
    if let Some(MocapPoses { mocap, probability }) = mocap_poses
        && rng.random_bool(*probability)
    {
        let (_, pose) = mocap.sample_pose(rng);
        let mut rotations: Vec<_> = pose
            .into_iter()
            .map(Vec3::from)
            .map(Quat::from_scaled_axis)
            .collect();
        rotations[PELVIS] = poses::sample_orientation(rng) * rotations[PELVIS];
        return rotations;
    }
    let mut rotations = poses::sample_pose(rng).to_vec();
    if rotations.len() != body.parents.len() {
        rotations.truncate(SHARED_JOINT_COUNT);
        rotations.resize_with(body.parents.len(), || {
            let direction = Vec3::from([(); 3].map(|()| rng.range(-1.0, 1.0)));
            Quat::from_scaled_axis(MAX_EXTRA_JOINT_RADIANS * direction)
        });
    }
    rotations
}

impl PosedPerson {
    /// `focal_ratio` is the focal length over the side of the box.
    pub fn sample(
        body: &Body,
        mocap_poses: Option<&MocapPoses>,
        focal_ratio: f32,
        rng: &mut Rng,
    ) -> Self {
        let rotations = sample_rotations(body, mocap_poses, rng);
        let betas = Vec::from_iter(
            (0..body.skeleton.beta_count).map(|_| rng.normal().clamp(-MAX_BETA, MAX_BETA)),
        );
        let matrices = Vec::from_iter(rotations.iter().copied().map(Mat3::from_quat));
        let mut posed_body = body.pose(&matrices, &betas);
        let translation = framing::fit_translation(&posed_body.keypoints, focal_ratio);
        for vertex in &mut posed_body.vertices {
            *vertex += translation;
        }
        Self {
            rotations,
            betas,
            translation,
            posed_body,
        }
    }
}

/// The camera, the light and the clothes that a person is rendered with.
pub struct Appearance {
    pub camera: Camera,
    pub light: Light,
    pub outfit: Outfit,
}

impl Appearance {
    pub fn sample(camera: Camera, rng: &mut Rng) -> Self {
        let light = Light {
            direction: Vec3::new(rng.range(-0.9, 0.9), rng.range(-1.0, 0.1), -1.0).normalize(),
            ambient: rng.range(0.4, 0.65),
        };
        Self {
            camera,
            light,
            outfit: Outfit::sample(rng),
        }
    }

    /// `regions` has an entry for each of the body's faces.
    pub fn render_person(
        &self,
        image: &mut RgbImage,
        posed_person: &PosedPerson,
        body: &Body,
        regions: &[SurfaceRegion],
    ) {
        let get_face_color = |face| self.outfit.get_color(regions[face]);
        draw_faces(
            image,
            &posed_person.posed_body.vertices,
            &body.faces,
            self.camera,
            &self.light,
            get_face_color,
        );
    }
}
