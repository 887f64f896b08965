//! The `SMPL`, `MANO` and `EXTRA` sections.

use std::path::PathBuf;

use crate::schema::{choice, section};

choice! {
    /// One of SMPL's three models. Packs store the index of a variant.
    #[derive(serde::Serialize, serde::Deserialize)]
    pub enum Gender {
        /// The gender-neutral model.
        Neutral = "neutral",
        /// The male model.
        Male = "male",
        /// The female model.
        Female = "female",
    }
}

choice! {
    /// A family of body models, named as in the `smplx` package.
    pub enum BodyModelType {
        /// SMPL, with 24 joints.
        Smpl = "smpl",
        /// SMPL+H, with 52 joints.
        SmplH = "smplh",
        /// SMPL-X, with 55 joints.
        SmplX = "smplx",
    }
}

choice! {
    /// A benchmark's definition of the 3D metrics.
    pub enum Protocol {
        /// 14 joints that Human3.6M's regressor gives for SMPL's vertices.
        ThreeDpw = "3dpw",
        /// The 24 joints that SMPL's regressor gives for its vertices.
        Emdb = "emdb",
        /// MANO's keypoints and vertices, with F-scores, AUC and a submission file.
        FreiHand = "freihand",
    }
}

impl Protocol {
    /// Whether the labels are parameters of SMPL, whichever body model is trained.
    pub fn has_smpl_labels(self) -> bool {
        self != Self::FreiHand
    }
}

section! {
    /// The `SMPL` section.
    pub struct Smpl {
        /// A base directory that other paths refer to as `${SMPL.DATA_DIR}`.
        data_dir: Option<PathBuf> = "null", Any, Free;
        /// A body model in SMPL's layout, such as SMPL-X, or a directory of them. Unset, the built-in body is used.
        model_path: Option<PathBuf> = "null", Any, SameContent;
        /// The model to use when `MODEL_PATH` is a directory.
        gender: Gender = "neutral", Any, Fixed;
        /// The family to use when `MODEL_PATH` is a directory. Unset, the first that it has of these.
        model_type: Option<BodyModelType> = "null", Any, Free;
        /// The expected number of joints without the root, hands and face. The model's file determines it.
        num_body_joints: Option<usize> = "null", AtLeast(1), Free;
        /// The number of shape values. Unset, at most 10, or all of a model that has up to 16 and not 24 joints.
        num_betas: Option<usize> = "null", Between(1, 300), Fixed;
        /// `smplx2smpl.pkl`, which maps the model's vertices to SMPL's mesh, for SMPL's regressors and benchmarks.
        smplx_to_smpl: Option<PathBuf> = "null", Any, Free;
        /// The directory of `SMPL_MALE.pkl` and `SMPL_FEMALE.pkl`, which pose validation labels. Unset, `MODEL_PATH`.
        label_model_path: Option<PathBuf> = "null", Any, Free;
        /// `J_regressor_h36m.npy`, for `PROTOCOL: 3dpw`.
        joint_regressor_h36m: Option<PathBuf> = "null", Any, Free;
        /// The regressor from vertices to the 19 extra keypoints.
        joint_regressor_extra: Option<PathBuf> = "null", Any, SameContent;
        /// The mean pose, shape and camera that initialize the head's estimate.
        mean_params: Option<PathBuf> = "null", Any, Free;
        /// Move the two OpenPose hips outwards and up, to where annotators label them.
        update_hips: bool = "false", Any, Fixed;
    }
}

section! {
    /// The `MANO` section.
    pub struct Mano {
        /// A base directory that other paths refer to as `${MANO.DATA_DIR}`.
        data_dir: Option<PathBuf> = "null", Any, Free;
        /// A right hand in MANO's layout, or a directory that contains `MANO_RIGHT.pkl`.
        model_path: Option<PathBuf> = "null", Any, SameContent;
        /// The number of joints excluding the wrist.
        num_hand_joints: usize = "15", Predicate("15", |n| n == 15.0), Fixed;
        /// The mean pose, shape and camera that initialize the head's estimate.
        mean_params: Option<PathBuf> = "null", Any, Free;
    }
}

section! {
    /// The `EXTRA` section. All tasks read its `NUM_LOG_IMAGES`.
    pub struct Extra {
        /// The camera's focal length, in crop pixels.
        focal_length: f64 = "5000", Positive, Fixed;
        /// The index of the keypoint that is the origin of 3D keypoints. For hands the default is 0, the wrist.
        pelvis_ind: usize = "39", Between(0, 43), Free;
        /// A sample with a pose and a shape but no 3D keypoints gets those of the posed body model in the loss.
        /// Unset, true with `MODEL.CAMERA: full_image`.
        posed_keypoints_3d: Option<bool> = "null", Any, Free;
        /// The number of samples in each logged image; 0 logs no images.
        num_log_images: usize = "4", Between(0, 1024), Free;
        /// The number of flow hypotheses that are drawn for each of those samples.
        num_log_samples_per_image: usize = "8", Between(0, 1024), Free;
    }
}
