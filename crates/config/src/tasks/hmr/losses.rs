//! The `LOSS_WEIGHTS` section.

use crate::schema::section;

section! {
    /// The `LOSS_WEIGHTS` section. Aliases of the first five keys are renamed while loading.
    pub struct LossWeights {
        /// 3D keypoints, relative to the pelvis.
        keypoints_3d: f64 = "0.05", AtLeast(0), Free;
        /// Keypoints projected into the crop.
        keypoints_2d: f64 = "0.01", AtLeast(0), Free;
        /// The root's rotation.
        global_orient: f64 = "0.001", AtLeast(0), Free;
        /// The other joints' rotations, of a body or a hand.
        body_pose: f64 = "0.001", AtLeast(0), Free;
        /// The shape coefficients.
        betas: f64 = "0.0005", AtLeast(0), Free;
        /// The mesh's vertices, against those of the labeled pose and shape.
        vertices: f64 = "0", AtLeast(0), Free;
        /// Knees and elbows that bend backward or sideways. It needs no label.
        joint_limits: f64 = "0", AtLeast(0), Free;
        /// `KEYPOINTS_3D` for the flow's sampled hypotheses.
        keypoints_3d_exp: f64 = "0", AtLeast(0), Free;
        /// `KEYPOINTS_2D` for the sampled hypotheses.
        keypoints_2d_exp: f64 = "0.001", AtLeast(0), Free;
        /// `GLOBAL_ORIENT` for the sampled hypotheses.
        global_orient_exp: f64 = "0", AtLeast(0), Free;
        /// `BODY_POSE` for the sampled hypotheses.
        body_pose_exp: f64 = "0", AtLeast(0), Free;
        /// `BETAS` for the sampled hypotheses.
        betas_exp: f64 = "0", AtLeast(0), Free;
        /// The deviation of the flow's raw 6D rotations from orthonormality.
        orthogonal: f64 = "0.1", AtLeast(0), Free;
        /// The flow's negative log-likelihood of labeled poses.
        nll: f64 = "0.001", AtLeast(0), Free;
        /// The adversarial loss on pose and shape. Above 0, a discriminator is trained on `DATASETS.MOCAP`.
        /// A resume may still disable it.
        adversarial: f64 = "0", AtLeast(0), OnOff;
    }
}

/// ProHMR's and HaMeR's names for keys of this section: the alias, the key, and the text in the reference.
pub(crate) const LOSS_WEIGHT_ALIASES: [(&str, &str, &str); 6] = [
    (
        "KEYPOINTS_3D_MODE",
        "KEYPOINTS_3D",
        "ProHMR's name for `KEYPOINTS_3D`.",
    ),
    (
        "KEYPOINTS_2D_MODE",
        "KEYPOINTS_2D",
        "ProHMR's name for `KEYPOINTS_2D`.",
    ),
    (
        "GLOBAL_ORIENT_MODE",
        "GLOBAL_ORIENT",
        "ProHMR's name for `GLOBAL_ORIENT`.",
    ),
    (
        "BODY_POSE_MODE",
        "BODY_POSE",
        "ProHMR's name for `BODY_POSE`.",
    ),
    ("BETAS_MODE", "BETAS", "ProHMR's name for `BETAS`."),
    ("HAND_POSE", "BODY_POSE", "HaMeR's name for `BODY_POSE`."),
];
