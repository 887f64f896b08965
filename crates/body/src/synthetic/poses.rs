//! Plausible poses: an activity sets the range of each joint, and every range is within its limits.

use std::f32::consts::{PI, TAU};

use baton_data::random::Rng;
use glam::{Quat, Vec3};

use crate::joint::*;

/// Minimum and maximum, in degrees.
type AngleRange = (f32, f32);

/// The ranges of a limb. Flexion is forward and abduction is sideways, both from the downward
/// vertical. The hinge is the knee or the elbow.
struct LimbRanges {
    flexion: AngleRange,
    abduction: AngleRange,
    hinge_flexion: AngleRange,
}

/// How the two sides move in relation to each other.
#[derive(Clone, Copy)]
enum Coordination {
    /// The sides are sampled independently.
    Independent,
    /// Both legs have correlated angles.
    Symmetric,
    /// Half a stride apart, with each arm in antiphase to the leg on its side.
    Alternating,
}

struct Activity {
    /// The sampling weight, in percent.
    weight: usize,
    coordination: Coordination,
    /// The forward lean of the pelvis.
    lean: AngleRange,
    /// The forward flexion of the entire spine.
    spine_flexion: AngleRange,
    /// Flexion is measured from the vertical, so that the legs stay under a leaning trunk.
    legs: LimbRanges,
    arms: LimbRanges,
}

impl LimbRanges {
    const fn new(flexion: AngleRange, abduction: AngleRange, hinge_flexion: AngleRange) -> Self {
        Self {
            flexion,
            abduction,
            hinge_flexion,
        }
    }
}

const RELAXED_ARMS: LimbRanges = LimbRanges::new((-20.0, 45.0), (8.0, 35.0), (0.0, 110.0));
const ACTIVE_ARMS: LimbRanges = LimbRanges::new((-10.0, 95.0), (8.0, 60.0), (5.0, 120.0));
const FULL_RANGE_ARMS: LimbRanges = LimbRanges::new((-35.0, 165.0), (8.0, 90.0), (0.0, 115.0));

#[rustfmt::skip]
const ACTIVITIES: [Activity; 8] = [
    // Standing
    Activity { weight: 16, coordination: Coordination::Independent, lean: (-5.0, 6.0), spine_flexion: (-6.0, 14.0),
        legs: LimbRanges::new((-8.0, 16.0), (-1.0, 14.0), (0.0, 22.0)), arms: RELAXED_ARMS },
    // Walking
    Activity { weight: 15, coordination: Coordination::Alternating, lean: (-2.0, 8.0), spine_flexion: (-3.0, 12.0),
        legs: LimbRanges::new((-20.0, 32.0), (-2.0, 6.0), (3.0, 58.0)), arms: LimbRanges::new((-28.0, 28.0), (8.0, 18.0), (8.0, 45.0)) },
    // Running
    Activity { weight: 13, coordination: Coordination::Alternating, lean: (4.0, 20.0), spine_flexion: (0.0, 16.0),
        legs: LimbRanges::new((-28.0, 62.0), (-2.0, 8.0), (15.0, 115.0)), arms: LimbRanges::new((-50.0, 50.0), (10.0, 28.0), (60.0, 110.0)) },
    // Sitting
    Activity { weight: 10, coordination: Coordination::Symmetric, lean: (-22.0, 5.0), spine_flexion: (0.0, 30.0),
        legs: LimbRanges::new((72.0, 100.0), (0.0, 22.0), (45.0, 110.0)), arms: ACTIVE_ARMS },
    // Crouching
    Activity { weight: 8, coordination: Coordination::Symmetric, lean: (8.0, 30.0), spine_flexion: (5.0, 32.0),
        legs: LimbRanges::new((35.0, 95.0), (4.0, 26.0), (70.0, 135.0)), arms: ACTIVE_ARMS },
    // Bending over
    Activity { weight: 5, coordination: Coordination::Symmetric, lean: (20.0, 55.0), spine_flexion: (10.0, 40.0),
        legs: LimbRanges::new((-5.0, 25.0), (1.0, 16.0), (0.0, 40.0)), arms: LimbRanges::new((15.0, 110.0), (8.0, 40.0), (0.0, 70.0)) },
    // Reaching
    Activity { weight: 13, coordination: Coordination::Independent, lean: (-6.0, 10.0), spine_flexion: (-14.0, 18.0),
        legs: LimbRanges::new((-14.0, 22.0), (0.0, 18.0), (0.0, 28.0)), arms: LimbRanges::new((20.0, 170.0), (5.0, 90.0), (0.0, 60.0)) },
    // Sport
    Activity { weight: 20, coordination: Coordination::Independent, lean: (-12.0, 28.0), spine_flexion: (-18.0, 32.0),
        legs: LimbRanges::new((-32.0, 80.0), (0.0, 36.0), (0.0, 100.0)), arms: FULL_RANGE_ARMS },
];

/// The probability that a person is lying, diving or upside down.
const NON_UPRIGHT_PROBABILITY: f32 = 0.04;

/// Each joint's rotation relative to its parent. The root's is in the camera frame.
pub fn sample_pose(rng: &mut Rng) -> [Quat; JOINT_COUNT] {
    let activity = sample_activity(rng);
    let mut rotations = [Quat::IDENTITY; JOINT_COUNT];

    let lean = sample_angle(rng, activity.lean);
    rotations[PELVIS] = sample_orientation(rng) * Quat::from_rotation_x(lean);
    let spine = Vec3::new(
        sample_angle(rng, activity.spine_flexion),
        sample_triangular_angle(rng, 40.0),
        sample_triangular_angle(rng, 22.0),
    );
    for (joint, weight) in [(SPINE_1, 0.45), (SPINE_2, 0.35), (SPINE_3, 0.2)] {
        rotations[joint] = Quat::from_scaled_axis(spine * weight);
    }
    // People tend to keep their eyes level.
    let head_pitch = sample_triangular_angle(rng, 30.0) - 0.35 * (lean + spine.x);
    let gaze = Vec3::new(
        head_pitch,
        sample_triangular_angle(rng, 65.0),
        sample_triangular_angle(rng, 18.0),
    );
    rotations[NECK] = Quat::from_scaled_axis(0.5 * gaze);
    rotations[HEAD] = rotations[NECK];

    let phase = rng.range(0.0, TAU);
    let (amplitude, flexion_fraction) = (rng.range(0.6, 1.0), rng.uniform());
    for (side, phase) in Side::BOTH.into_iter().zip([phase, phase + PI]) {
        // The flexions of the hip, the knee and the shoulder, as fractions of their ranges.
        let [hip_fraction, knee_fraction, shoulder_fraction] = match activity.coordination {
            Coordination::Independent => [(); 3].map(|()| rng.uniform()),
            Coordination::Symmetric => [
                0.75 * flexion_fraction + 0.25 * rng.uniform(),
                0.6 * flexion_fraction + 0.4 * rng.uniform(),
                rng.uniform(),
            ],
            Coordination::Alternating => {
                let swing = 0.5 * amplitude * phase.sin();
                // The knee bends most as the leg starts to swing forward.
                let lift = amplitude * (0.5 + 0.5 * (phase + 0.5).cos()).powi(2);
                [0.5 + swing, lift, 0.5 - swing]
            }
        };
        let leg = sample_left_leg(rng, &activity.legs, lean, hip_fraction, knee_fraction);
        let arm = sample_left_arm(rng, &activity.arms, shoulder_fraction);
        for (joint, left) in leg.into_iter().chain(arm) {
            rotations[side.get_joint(joint)] = match side {
                Side::Left => left,
                Side::Right => Quat::from_xyzw(left.x, -left.y, -left.z, left.w),
            };
        }
    }
    rotations
}

fn sample_activity(rng: &mut Rng) -> &'static Activity {
    let mut remaining_weight = rng.below(ACTIVITIES.iter().map(|activity| activity.weight).sum());
    let mut index = 0;
    while let Some(remainder) = remaining_weight.checked_sub(ACTIVITIES[index].weight) {
        (remaining_weight, index) = (remainder, index + 1);
    }
    &ACTIVITIES[index]
}

/// A random root rotation from the body's frame (y up) to the camera frame (y down).
pub fn sample_orientation(rng: &mut Rng) -> Quat {
    let (pitch, roll) = if rng.random_bool(NON_UPRIGHT_PROBABILITY) {
        (70.0, rng.range(-PI, PI))
    } else {
        (25.0, sample_triangular_angle(rng, 16.0))
    };
    Quat::from_rotation_z(roll)
        * Quat::from_rotation_x(PI + sample_triangular_angle(rng, pitch))
        * Quat::from_rotation_y(rng.range(-PI, PI))
}

fn sample_left_leg(
    rng: &mut Rng,
    limb: &LimbRanges,
    lean: f32,
    hip_fraction: f32,
    knee_fraction: f32,
) -> [(usize, Quat); 4] {
    let hip = Quat::from_rotation_x(-interpolate_angle(limb.flexion, hip_fraction) - lean)
        * Quat::from_rotation_z(sample_angle(rng, limb.abduction))
        * Quat::from_rotation_y(sample_angle(rng, (-8.0, 22.0)));
    [
        (HIP, hip),
        (
            KNEE,
            Quat::from_rotation_x(interpolate_angle(limb.hinge_flexion, knee_fraction)),
        ),
        (
            ANKLE,
            Quat::from_scaled_axis(Vec3::new(
                sample_triangular_angle(rng, 28.0),
                sample_triangular_angle(rng, 12.0),
                0.0,
            )),
        ),
        (
            FOOT,
            Quat::from_rotation_x(sample_triangular_angle(rng, 10.0)),
        ),
    ]
}

fn sample_left_arm(rng: &mut Rng, limb: &LimbRanges, shoulder_fraction: f32) -> [(usize, Quat); 5] {
    let flexion = interpolate_angle(limb.flexion, shoulder_fraction);
    let (abduction_sin, abduction_cos) = sample_angle(rng, limb.abduction).sin_cos();
    let direction = Vec3::new(
        abduction_sin,
        -abduction_cos * flexion.cos(),
        abduction_cos * flexion.sin(),
    );
    // The shortest swing from the T-pose plus a bounded twist avoids skinning artifacts at the shoulder.
    let swing = Quat::from_rotation_arc(Vec3::X, direction);
    let twist = (-0.7 * flexion + sample_triangular_angle(rng, 40.0)).clamp(-1.5, 0.8);
    let collar = Quat::IDENTITY.lerp(swing, 0.12);
    [
        (COLLAR, collar),
        (
            SHOULDER,
            collar.inverse() * swing * Quat::from_rotation_x(twist),
        ),
        (
            ELBOW,
            Quat::from_rotation_y(-sample_angle(rng, limb.hinge_flexion)),
        ),
        (
            WRIST,
            Quat::from_scaled_axis(
                [30.0, 15.0, 30.0]
                    .map(|limit| sample_triangular_angle(rng, limit))
                    .into(),
            ),
        ),
        (HAND, Quat::from_rotation_z(sample_angle(rng, (-25.0, 0.0)))),
    ]
}

/// The angle a `fraction` of the way through a range, in radians.
fn interpolate_angle((min, max): AngleRange, fraction: f32) -> f32 {
    (min + (max - min) * fraction).to_radians()
}

fn sample_angle(rng: &mut Rng, range: AngleRange) -> f32 {
    interpolate_angle(range, rng.uniform())
}

/// An angle in radians from the triangular distribution over ±`limit` degrees.
fn sample_triangular_angle(rng: &mut Rng, limit: f32) -> f32 {
    (limit * (rng.uniform() - rng.uniform())).to_radians()
}
