//! Divides any body in SMPL's layout into the regions that clothes cover.
//!
//! Only skinning weights, joints and keypoints are used, never vertex indices, and no rule distinguishes
//! left from right, so a mirrored image is as likely as the original.

use glam::{Mat3, Vec3};

use crate::Body;
use crate::joint::*;

/// A part of the surface that has one color.
#[derive(Clone, Copy)]
pub enum SurfaceRegion {
    Skin,
    Hair,
    Nape,
    Eye,
    Mouth,
    Chest,
    Flank,
    Back,
    Shoulder,
    Elbow,
    Forearm,
    Hips,
    Knee,
    Shin,
    Shoe,
}

/// The region of each of the body's faces.
pub fn classify_faces(body: &Body) -> Vec<SurfaceRegion> {
    let keypoints = body
        .pose(&vec![Mat3::IDENTITY; body.parents.len()], &[])
        .keypoints;
    let joints = body.compute_rest_joints(&[]);
    let landmarks = Landmarks {
        joints,
        nose: keypoints[0],
        eye: keypoints[16],
        ear: keypoints[18],
    };
    let classify_face = |face: &[u32; 3]| {
        let sum_weights = |joint_index: usize| {
            face.iter()
                .map(|&vertex| body.weights[vertex as usize][joint_index])
                .sum::<f32>()
        };
        let mut dominant_joint = (0..body.parents.len())
            .max_by(|&a, &b| sum_weights(a).total_cmp(&sum_weights(b)))
            .unwrap_or(PELVIS);
        // Hands and faces have the regions of the joint that they are attached to.
        while dominant_joint >= SHARED_JOINT_COUNT {
            dominant_joint = body.parents[dominant_joint].unwrap_or(PELVIS);
        }
        // Both halves of a quad have nearly the same bounds, which keeps hems straight.
        let [a, b, c] = face.map(|vertex| Vec3::from(body.template[vertex as usize]));
        let center = a.min(b).min(c).midpoint(a.max(b).max(c));
        landmarks.classify_point(dominant_joint, center.with_x(center.x.abs()))
    };
    body.faces.iter().map(classify_face).collect()
}

/// Rest positions on the left side and the midline.
struct Landmarks {
    joints: Vec<Vec3>,
    nose: Vec3,
    eye: Vec3,
    ear: Vec3,
}

impl Landmarks {
    fn classify_point(&self, dominant_joint: usize, point: Vec3) -> SurfaceRegion {
        let joints = &self.joints;
        match dominant_joint {
            HEAD => self.classify_head_point(point),
            SHOULDER.. => self.classify_arm_point(point),
            _ if point.y > joints[NECK].y => SurfaceRegion::Skin,
            _ if point.y < joints[PELVIS].y => self.classify_leg_point(point),
            _ if point.x > 0.68 * joints[SHOULDER].x => SurfaceRegion::Flank,
            _ if point.z > joints[SPINE_3].z => SurfaceRegion::Chest,
            _ => SurfaceRegion::Back,
        }
    }

    fn classify_head_point(&self, point: Vec3) -> SurfaceRegion {
        let mouth_offset = point - (self.nose - Vec3::new(0.0, 0.039, 0.026));
        let is_behind_ear = point.z < self.ear.z - 0.012;
        if point.distance(self.eye) < 0.014 {
            SurfaceRegion::Eye
        } else if mouth_offset
            .abs()
            .cmplt(Vec3::new(0.025, 0.008, 0.02))
            .all()
        {
            SurfaceRegion::Mouth
        } else if point.y > self.eye.y + 0.045 || (is_behind_ear && point.y > self.ear.y - 0.05) {
            SurfaceRegion::Hair
        } else if point.z < self.ear.z && point.distance(self.ear) > 0.025 {
            SurfaceRegion::Nape
        } else {
            SurfaceRegion::Skin
        }
    }

    fn classify_arm_point(&self, point: Vec3) -> SurfaceRegion {
        let [shoulder, elbow, wrist] = [SHOULDER, ELBOW, WRIST].map(|joint| self.joints[joint].x);
        match point.x {
            x if x < shoulder.midpoint(elbow) => SurfaceRegion::Shoulder,
            x if x < elbow + 0.05 => SurfaceRegion::Elbow,
            x if x < wrist - 0.03 => SurfaceRegion::Forearm,
            _ => SurfaceRegion::Skin,
        }
    }

    fn classify_leg_point(&self, point: Vec3) -> SurfaceRegion {
        let [hip, knee, ankle] = [HIP, KNEE, ANKLE].map(|joint| self.joints[joint].y);
        match point.y {
            y if y > hip.midpoint(knee) => SurfaceRegion::Hips,
            y if y > knee - 0.05 => SurfaceRegion::Knee,
            y if y > ankle + 0.04 => SurfaceRegion::Shin,
            _ => SurfaceRegion::Shoe,
        }
    }
}
