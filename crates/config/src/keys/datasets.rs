//! The `DATASETS` section.

use std::path::{Path, PathBuf};

use super::{DatasetEntry, Violation};
use crate::schema::{choice, section};
use crate::tasks::DatasetKind;

const DEFAULT_BVH_RATE: f64 = 0.7;

choice! {
    /// One of the two lists of datasets.
    pub enum Split {
        /// The training data.
        Train = "TRAIN",
        /// The validation data.
        Val = "VAL",
    }
}

choice! {
    /// How a crop is padded outside the image.
    pub enum BorderMode {
        /// Black.
        Constant = "constant",
        /// The nearest pixel of the image.
        Replicate = "replicate",
    }
}

choice! {
    /// The image decoder.
    pub enum ImageLoader {
        /// One decoder for every format.
        General = "general" | "pil",
        /// A faster decoder for JPEG files, with the general one as its fallback.
        Fast = "fast" | "accimage",
    }
}

section! {
    /// The `DATASETS` section.
    pub struct Datasets {
        /// The datasets to train on, mixed by weight.
        train: Vec<DatasetEntry> = "{}", Any, Fixed;
        /// The datasets to validate on.
        val: Vec<DatasetEntry> = "{}", Any, Free;
        /// The output directory of `baton pack`. Every dataset is then read from its pack there.
        packs: Option<PathBuf> = "null", Any, SameContent;
        /// Real poses for the discriminator and `Synthetic`: an npz file, a BVH file, a directory of BVH files, or a name in the registry.
        mocap: Option<PathBuf> = "null", Any, SameContent;
        /// The image decoder.
        loader: ImageLoader = "fast", Any, Fixed;
        /// Apply each image's EXIF orientation before labels are applied. Unset, a
        /// sample is rejected if its tag rotates it and its labels do not state the stored size. For `classify` the default is true.
        exif_orientation: Option<bool> = "null", Any, Flag;
        /// How a person's crop is padded outside the image: with black, or with the nearest pixel.
        border_mode: BorderMode = "constant", Any, Fixed;
        /// Antialias a person's crop.
        use_skimage_antialias: bool = "false", Any, Fixed;
        /// Tar shards: a 2D confidence below this becomes 0. The filters run in this table's order.
        suppress_kp_conf_thresh: f64 = "0", AtLeast(0), Fixed;
        /// Tar shards: a shape with a value beyond plus or minus this counts as unlabeled; 0 disables this.
        suppress_betas_thresh: f64 = "0", AtLeast(0), Fixed;
        /// Tar shards: a pose that is improbable under `POSE_HISTOGRAM` counts as unlabeled.
        suppress_bad_poses: bool = "false", Any, Fixed;
        /// HMR 2.0's histogram of joint rotations, which only `SUPPRESS_BAD_POSES` reads.
        pose_histogram: PathBuf = "hmr2_training_data/amass_poses_hist100_SMPL+H_G.npy", Any, SameContent;
        /// Tar shards: pose and shape count as labeled only if both are.
        poses_betas_simultaneous: bool = "false", Any, Fixed;
        /// Tar shards: drop people without a pose.
        filter_no_poses: bool = "false", Any, Fixed;
        /// Tar shards: keep people with more than this many 2D keypoints; 0 disables this.
        filter_num_kp: usize = "4", AtLeast(0), Fixed;
        /// The confidence that those keypoints must exceed.
        filter_num_kp_thresh: f64 = "0", AtLeast(0), Fixed;
        /// Tar shards: keep people whose fit has a reprojection loss below this, or none; 0 disables this.
        filter_reproj_thresh: f64 = "0", AtLeast(0), Fixed;
        /// Tar shards: keep people whose box's shorter side exceeds this many pixels; 0 disables this.
        filter_min_bbox_size: f64 = "0", AtLeast(0), Fixed;
        /// Tar shards: people without a shape are labeled with the mean shape.
        betas_reg: bool = "false", Any, Fixed;
        /// The augmentation of training crops. Each `n` is an independent standard normal sample.
        config: Augmentation = "{}", Any, Fixed;
    }
}

section! {
    /// The `DATASETS.CONFIG` section. Each `n` is an independent standard normal sample.
    pub struct Augmentation {
        /// The box's side is multiplied by `1 + clip(n, -1, 1) * SCALE_FACTOR`.
        scale_factor: f64 = "0.3", Fraction, Fixed;
        /// The rotation angle is `clip(n, -2, 2) * ROT_FACTOR` degrees.
        rot_factor: f64 = "30", Between(0, 360), Fixed;
        /// The probability that a crop is rotated.
        rot_aug_rate: f64 = "0.6", Between(0, 1), Fixed;
        /// A box is translated by `clip(n, -1, 1) * TRANS_FACTOR` of its side along each axis.
        trans_factor: f64 = "0.02", Between(0, 1), Fixed;
        /// The probability that a box is translated. Upstream ignores this key and translates every box, as 1 does.
        trans_aug_rate: f64 = "0.5", Between(0, 1), Fixed;
        /// Each color channel is multiplied by a uniform random factor within this distance of 1.
        color_scale: f64 = "0.2", Between(0, 1), Fixed;
        /// Randomly flip crops horizontally, swapping left and right labels.
        do_flip: bool = "true", Any, Fixed;
        /// The probability of a flip with `DO_FLIP`.
        flip_aug_rate: f64 = "0.5", Between(0, 1), Fixed;
        /// The probability that a crop is reduced to a part of the body.
        extreme_crop_aug_rate: f64 = "0.1", Between(0, 1), Fixed;
        /// Which parts: 0 keeps from the hips, shoulders or head up; 1 adds the torso, arms and legs.
        extreme_crop_aug_level: usize = "0", Between(0, 1), Fixed;
        /// CameraHMR's photometric augmentation: a degradation, such as blur, and then a color change.
        use_alb: bool = "false", Any, Fixed;
        /// The probability of each of those two stages.
        alb_prob: f64 = "0.3", Between(0, 1), Fixed;
        /// Objects to paste over crops: a directory of images with transparency, or Pascal VOC's `VOC2012`.
        occluders: Option<PathBuf> = "null", Any, SameContent;
        /// The probability that 1 to 7 of those objects are pasted.
        occlusion_aug_rate: f64 = "0.5", Between(0, 1), Fixed;
        /// The probability that a rectangle of 2% to 33% of a crop is replaced with noise.
        erase_aug_rate: f64 = "0", Between(0, 1), Fixed;
    }
}

/// Whether `path` is a BVH file, or a directory and thus expected to contain some.
pub fn is_bvh_source(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("bvh"))
        || path.is_dir()
}

impl Datasets {
    /// The fraction of the poses of the training set `entry` that come from `MOCAP`.
    pub fn get_mocap_rate(&self, entry: &DatasetEntry) -> f64 {
        let has_default_rate = entry.kind == DatasetKind::Synthetic
            && self.mocap.as_deref().is_some_and(is_bvh_source);
        entry.mocap_rate.unwrap_or(if has_default_rate {
            DEFAULT_BVH_RATE
        } else {
            0.0
        })
    }

    /// Whether a used training set takes poses from `MOCAP`.
    pub fn has_mocap_poses(&self) -> bool {
        self.list_used(Split::Train)
            .any(|entry| self.get_mocap_rate(entry) > 0.0)
    }

    /// The entries of `split`.
    #[doc(alias = "get_entries")]
    pub fn of(&self, split: Split) -> &[DatasetEntry] {
        match split {
            Split::Train => &self.train,
            Split::Val => &self.val,
        }
    }

    /// The entries of `split` that are opened: all but the training sets with `WEIGHT` 0.
    pub fn list_used(&self, split: Split) -> impl Iterator<Item = &DatasetEntry> {
        self.of(split)
            .iter()
            .filter(move |entry| entry.is_used(split))
    }

    /// A warning for each validation set that has the files of a training set, as in HaMeR's config.
    pub(crate) fn list_overlap_warnings(&self) -> Vec<String> {
        let shares_files = |val: &DatasetEntry, train: &DatasetEntry| {
            let has_files =
                val.urls.is_some() || val.dataset_file.is_some() || val.img_dir.is_some();
            has_files
                && (&val.urls, &val.dataset_file, &val.img_dir)
                    == (&train.urls, &train.dataset_file, &train.img_dir)
        };
        (self.val.iter())
        .filter(|val| self.train.iter().any(|train| shares_files(val, train)))
        .map(|val| {
            format!(
                "DATASETS.VAL.{} is a training set, so its metrics, and a `best` selected by them, \
                 do not measure generalization.",
                val.name
            )
        })
        .collect()
    }

    pub(super) fn find_violation(&self) -> Violation {
        (!self.train.is_empty() && self.train.iter().all(|entry| entry.weight == Some(0.0)))
            .then_some((
                "DATASETS.TRAIN",
                "every WEIGHT is 0; at least one must be above 0",
            ))
    }
}
