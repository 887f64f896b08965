//! The built-in body's ten shape directions.

use crate::BETA_COUNT;
use glam::Vec3;

use super::loft::{BodyPart, Vertex};

const PELVIS: Vec3 = Vec3::new(0.0, -0.22, 0.025);
const SKULL_BASE: Vec3 = Vec3::new(0.0, 0.37, 0.01);
const HIP_HEIGHT: f32 = -0.31;
const SHOULDER_WIDTH: f32 = 0.18;

/// How far one unit of each shape value moves a vertex. A unit is about a standard deviation.
pub fn compute_shape_directions(
    &Vertex {
        position,
        ring_center,
        part,
        ..
    }: &Vertex,
) -> [Vec3; BETA_COUNT] {
    let mask_parts = |parts: &[BodyPart]| f32::from(parts.contains(&part));
    let compute_ramp = |from: f32, to: f32| ((position.y - from) / (to - from)).clamp(0.0, 1.0);
    let radial = position - ring_center;
    let outward = Vec3::X * position.x.signum();
    let torso = mask_parts(&[BodyPart::Torso]);
    let waist = compute_ramp(-0.36, -0.15) * compute_ramp(0.17, -0.05);

    let stature = 0.04 * (position - PELVIS);
    let girth = radial * (0.07 * (1.0 - mask_parts(&[BodyPart::Head])) + 0.03 * torso * waist);
    let leg_length =
        Vec3::Y * 0.03 * mask_parts(&[BodyPart::Leg]) * (position.y - HIP_HEIGHT).min(0.0);
    let arm_length = outward
        * 0.03
        * mask_parts(&[BodyPart::Arm])
        * (position.x.abs() - SHOULDER_WIDTH).max(0.0);
    let shoulder_width = outward
        * 0.055
        * position.x.abs().min(SHOULDER_WIDTH)
        * (mask_parts(&[BodyPart::Arm]) + torso * compute_ramp(-0.11, 0.165));
    let hip_width = Vec3::X * 0.06 * position.x * torso * compute_ramp(0.0, -0.25)
        + Vec3::X * 0.08 * ring_center.x * mask_parts(&[BodyPart::Leg]);
    let belly = Vec3::Z * 0.16 * torso * waist * radial.z.max(0.0);
    let torso_length = Vec3::Y * 0.035 * (position.y - PELVIS.y).clamp(0.0, 0.38);
    let limb_thickness = radial * 0.06 * mask_parts(&[BodyPart::Arm, BodyPart::Leg]);
    let head_size = (position - SKULL_BASE) * 0.035 * mask_parts(&[BodyPart::Head]);
    [
        stature,
        girth,
        leg_length,
        arm_length,
        shoulder_width,
        hip_width,
        belly,
        torso_length,
        limb_thickness,
        head_size,
    ]
}
