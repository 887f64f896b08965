//! The built-in body's measurements, in meters: its midline and its left side.
//!
//! A ring that marks a joint is skinned only to that joint and its parent. Its center then follows
//! the joint exactly, whatever the pose.

use glam::Vec3;

use super::loft::{BodyPart, Loft, Ring, SkinWeights};
use crate::joint::*;

const RIGID_HEAD: SkinWeights = &[(HEAD, 1.0)];

#[rustfmt::skip]
pub const TORSO: Loft = Loft {
    part: BodyPart::Torso, ring_vertex_count: 12, axis_direction: Vec3::Y, radial_direction: Vec3::X,
    base: [0.0, -0.385, 0.015],
    rings: &[
        Ring([0.0, -0.355,  0.012], [0.120, 0.085], &[(PELVIS, 1.0)]),
        Ring([0.0, -0.295,  0.008], [0.170, 0.120], &[(PELVIS, 1.0)]),
        Ring([0.0, -0.220,  0.025], [0.160, 0.110], &[(PELVIS, 1.0)]),
        Ring([0.0, -0.110,  0.025], [0.140, 0.100], &[(PELVIS, 0.5), (SPINE_1, 0.5)]),
        Ring([0.0,  0.015,  0.020], [0.148, 0.108], &[(SPINE_1, 0.5), (SPINE_2, 0.5)]),
        Ring([0.0,  0.085,  0.020], [0.160, 0.120], &[(SPINE_2, 0.5), (SPINE_3, 0.5)]),
        Ring([0.0,  0.165,  0.010], [0.170, 0.112], &[(SPINE_3, 1.0)]),
        Ring([0.0,  0.225, -0.005], [0.165, 0.085], &[(SPINE_3, 1.0)]),
        Ring([0.0,  0.268, -0.012], [0.115, 0.062], &[(SPINE_3, 1.0)]),
        Ring([0.0,  0.295, -0.010], [0.056, 0.055], &[(SPINE_3, 0.5), (NECK, 0.5)]),
        Ring([0.0,  0.370,  0.010], [0.050, 0.052], &[(NECK, 0.5), (HEAD, 0.5)]),
    ],
    tip: [0.0, 0.40, 0.015],
};

#[rustfmt::skip]
pub const SKULL: Loft = Loft {
    part: BodyPart::Head, ring_vertex_count: 12, axis_direction: Vec3::Y, radial_direction: Vec3::X,
    base: [0.0, 0.320, 0.065],
    rings: &[
        Ring([0.0, 0.326, 0.062], [0.036, 0.046], RIGID_HEAD),
        Ring([0.0, 0.360, 0.040], [0.062, 0.078], RIGID_HEAD),
        Ring([0.0, 0.400, 0.026], [0.074, 0.094], RIGID_HEAD),
        Ring([0.0, 0.440, 0.020], [0.079, 0.100], RIGID_HEAD),
        Ring([0.0, 0.485, 0.018], [0.078, 0.099], RIGID_HEAD),
        Ring([0.0, 0.528, 0.016], [0.055, 0.072], RIGID_HEAD),
    ],
    tip: [0.0, 0.55, 0.015],
};

#[rustfmt::skip]
pub const NOSE: Loft = Loft {
    part: BodyPart::Head, ring_vertex_count: 4, axis_direction: Vec3::Z, radial_direction: Vec3::X,
    base: [0.0, 0.415, 0.10],
    rings: &[Ring([0.0, 0.415, 0.114], [0.020, 0.030], RIGID_HEAD)],
    tip: [0.0, 0.403, 0.146],
};

#[rustfmt::skip]
pub const MOUTH: Loft = Loft {
    part: BodyPart::Head, ring_vertex_count: 4, axis_direction: Vec3::Z, radial_direction: Vec3::X,
    base: [0.0, 0.364, 0.10],
    rings: &[Ring([0.0, 0.364, 0.113], [0.028, 0.010], RIGID_HEAD)],
    tip: [0.0, 0.364, 0.126],
};

#[rustfmt::skip]
pub const EYE: Loft = Loft {
    part: BodyPart::Head, ring_vertex_count: 4, axis_direction: Vec3::Z, radial_direction: Vec3::X,
    base: [0.034, 0.442, 0.10],
    rings: &[Ring([0.034, 0.442, 0.112], [0.017, 0.012], RIGID_HEAD)],
    tip: [0.034, 0.442, 0.118],
};

#[rustfmt::skip]
pub const EAR: Loft = Loft {
    part: BodyPart::Head, ring_vertex_count: 4, axis_direction: Vec3::X, radial_direction: Vec3::Y,
    base: [0.06, 0.42, 0.022],
    rings: &[Ring([0.080, 0.42, 0.020], [0.030, 0.018], RIGID_HEAD)],
    tip: [0.090, 0.42, 0.016],
};

#[rustfmt::skip]
pub const ARM: Loft = Loft {
    part: BodyPart::Arm, ring_vertex_count: 8, axis_direction: Vec3::X, radial_direction: Vec3::Y,
    base: [0.05, 0.21, 0.0],
    rings: &[
        Ring([0.080, 0.210,  0.000], [0.055, 0.060], &[(SPINE_3, 0.5), (COLLAR, 0.5)]),
        Ring([0.180, 0.222, -0.010], [0.064, 0.064], &[(COLLAR, 0.5), (SHOULDER, 0.5)]),
        Ring([0.235, 0.222, -0.014], [0.056, 0.056], &[(COLLAR, 0.1), (SHOULDER, 0.9)]),
        Ring([0.320, 0.220, -0.018], [0.049, 0.049], &[(SHOULDER, 1.0)]),
        Ring([0.400, 0.220, -0.023], [0.042, 0.042], &[(SHOULDER, 0.9), (ELBOW, 0.1)]),
        Ring([0.440, 0.220, -0.025], [0.042, 0.043], &[(SHOULDER, 0.5), (ELBOW, 0.5)]),
        Ring([0.500, 0.220, -0.025], [0.041, 0.044], &[(SHOULDER, 0.05), (ELBOW, 0.95)]),
        Ring([0.650, 0.220, -0.025], [0.026, 0.031], &[(ELBOW, 1.0)]),
        Ring([0.690, 0.220, -0.025], [0.022, 0.029], &[(ELBOW, 0.5), (WRIST, 0.5)]),
        Ring([0.775, 0.216, -0.025], [0.018, 0.047], &[(WRIST, 0.5), (HAND, 0.5)]),
        Ring([0.845, 0.204, -0.025], [0.011, 0.038], &[(HAND, 1.0)]),
    ],
    tip: [0.868, 0.196, -0.025],
};

#[rustfmt::skip]
pub const THUMB: Loft = Loft {
    part: BodyPart::Arm, ring_vertex_count: 4, axis_direction: Vec3::Z, radial_direction: Vec3::X,
    base: [0.715, 0.215, -0.02],
    rings: &[
        Ring([0.728, 0.213, 0.000], [0.024, 0.017], &[(WRIST, 1.0)]),
        Ring([0.765, 0.204, 0.045], [0.015, 0.012], &[(WRIST, 1.0)]),
    ],
    tip: [0.785, 0.20, 0.06],
};

#[rustfmt::skip]
pub const LEG: Loft = Loft {
    part: BodyPart::Leg, ring_vertex_count: 8, axis_direction: Vec3::NEG_Y, radial_direction: Vec3::X,
    base: [0.075, -0.235, 0.02],
    rings: &[
        Ring([0.082, -0.310,  0.018], [0.090, 0.104], &[(PELVIS, 0.5), (HIP, 0.5)]),
        Ring([0.090, -0.400,  0.020], [0.086, 0.094], &[(PELVIS, 0.1), (HIP, 0.9)]),
        Ring([0.096, -0.530,  0.022], [0.073, 0.079], &[(HIP, 1.0)]),
        Ring([0.100, -0.635,  0.022], [0.058, 0.062], &[(HIP, 0.9), (KNEE, 0.1)]),
        Ring([0.100, -0.690,  0.020], [0.055, 0.060], &[(HIP, 0.5), (KNEE, 0.5)]),
        Ring([0.100, -0.745,  0.008], [0.053, 0.056], &[(HIP, 0.1), (KNEE, 0.9)]),
        Ring([0.100, -0.830, -0.008], [0.056, 0.061], &[(KNEE, 1.0)]),
        Ring([0.096, -1.020, -0.018], [0.034, 0.037], &[(KNEE, 1.0)]),
        Ring([0.095, -1.085, -0.020], [0.034, 0.039], &[(KNEE, 0.5), (ANKLE, 0.5)]),
    ],
    tip: [0.095, -1.12, -0.02],
};

#[rustfmt::skip]
pub const SHOE: Loft = Loft {
    part: BodyPart::Leg, ring_vertex_count: 8, axis_direction: Vec3::Z, radial_direction: Vec3::X,
    base: [0.095, -1.138, -0.078],
    rings: &[
        Ring([0.095, -1.124, -0.058], [0.032, 0.036], &[(ANKLE, 1.0)]),
        Ring([0.099, -1.115,  0.015], [0.041, 0.045], &[(ANKLE, 1.0)]),
        Ring([0.107, -1.135,  0.100], [0.049, 0.025], &[(ANKLE, 0.5), (FOOT, 0.5)]),
        Ring([0.107, -1.143,  0.150], [0.040, 0.017], &[(FOOT, 1.0)]),
    ],
    tip: [0.090, -1.146, 0.182],
};
