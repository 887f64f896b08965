//! One dataset of `DATASETS.TRAIN` or `DATASETS.VAL`.

use std::path::PathBuf;

use serde_json::Value as Json;

use super::{DatasetLossWeight, Split};
use crate::error::Result;
use crate::field::{ClassMap, Field, Urls};
use crate::node::{Node, join_key};
use crate::schema::{KeyShape, choice, section};
use crate::tasks::{DatasetKind, DatasetSchema, PathUse, Protocol};

choice! {
    /// The unit of an npz file's `scale` array.
    pub enum ScaleUnit {
        /// Inferred from the file.
        Auto = "auto",
        /// The box's side in pixels, as in ProHMR and HMR 2.0.
        Pixels = "pixels",
        /// The box's side in pixels, divided by 200.
        Spin = "spin",
    }
}

choice! {
    /// The unit of a dataset's 3D keypoints.
    pub enum LengthUnit {
        /// Meters, as in ProHMR and HMR 2.0.
        Meters = "m",
        /// Centimeters.
        Centimeters = "cm",
        /// Millimeters.
        Millimeters = "mm",
    }
}

choice! {
    /// The side of a hand.
    pub enum HandSide {
        /// The left hand, which is mirrored.
        Left = "left",
        /// The right hand.
        Right = "right",
    }
}

section! {
    /// One dataset of `DATASETS.TRAIN` or `DATASETS.VAL`, merged with its registry entry.
    pub struct DatasetEntry {
        /// The dataset's format.
        kind: DatasetKind, Any, Fixed;
        /// The annotation file. For `Voc` it lists the images to use, and unset means all.
        dataset_file: Option<PathBuf> = "null", Any, SameContent;
        /// The base directory of the image paths. Required except for `Synthetic` and tar shards.
        img_dir: Option<PathBuf> = "null", Any, SameContent;
        /// An `ImageDataset`'s tar shards, instead of the two keys above: `$DATA/{000..312}.tar`.
        urls: Option<Urls> = "null", Any, SameContent;
        /// The directory of `Voc`'s XML files. Unset, VOC's standard location.
        annotation_dir: Option<PathBuf> = "null", Any, SameContent;
        /// The label of each class directory, such as `{cat: 0, dog: 1}`. The names are case-sensitive.
        class_map: Option<ClassMap> = "null", Any, Fixed;
        /// The dataset's sampling weight, relative to the other weights. A training set with 0 is not opened.
        weight: Option<f64> = "null", AtLeast(0), Fixed;
        /// Multiplies the training losses of the dataset's samples: all terms, or those named as in the logs,
        /// such as `{keypoints_3d: 0.1}`.
        loss_weight: Option<DatasetLossWeight> = "null", AtLeast(0), Free;
        /// The size of a `Synthetic` dataset, and an upper limit for any other. `ImageFolder` and `ImageList` use
        /// that many evenly spaced images, `Voc` and `CocoBoxes` the first images, and npz
        /// files, `CocoKeypoints` and tar shards the first people.
        num_samples: Option<usize> = "null", AtLeast(1), Fixed;
        /// Cache the images in memory, decoded and cropped to the region that the augmentation can read.
        in_memory: bool = "false", Any, Fixed;
        /// The keypoints to evaluate. Upstream's placeholder `[0]` is the same as unset.
        keypoint_list: Option<Vec<usize>> = "null", Between(0, 43), Free;
        /// The benchmark that defines a validation set's 3D metrics. Unset, they are those of `KEYPOINT_LIST`.
        protocol: Option<Protocol> = "null", Any, Free;
        /// The unit of an npz file's `scale`: `pixels`, or `spin` for pixels / 200.
        scale_unit: ScaleUnit = "auto", Any, Fixed;
        /// The unit of the 3D keypoints in an npz file or in tar shards. Unset means `m`.
        keypoints_3d_unit: Option<LengthUnit> = "null", Any, Fixed;
        /// The name of each keypoint of a `CocoKeypoints` file, instead of the names in the file.
        keypoint_names: Option<Vec<String>> = "null", Any, Fixed;
        /// False drops the poses of an npz file or of tar shards. True uses a `body_pose` or `hand_pose`
        /// without its `has_*` array, which is otherwise an error.
        use_pose: Option<bool> = "null", Any, Free;
        /// False drops the shapes of an npz file or of tar shards. True uses `betas` without `has_betas`, or with
        /// a body model that they do not seem to be made for. Both are otherwise errors.
        use_betas: Option<bool> = "null", Any, Free;
        /// Rotate the images of an npz file 90 degrees clockwise, which BEDLAM's `closeup` scenes need.
        rotate_images: Option<bool> = "null", Any, Fixed;
        /// Whether a HumanData file's hand poses are relative to a flat hand, and not to SMPL-X's mean pose.
        flat_hand_mean: Option<bool> = "null", Any, Fixed;
        /// The range of the cameras' field of view in degrees, with which `Synthetic` renders people off center.
        /// Unset, `[40, 100]` with `MODEL.CAMERA: full_image`, and otherwise the crop's camera.
        field_of_view: Option<[f64; 2]> = "null", Between(1, 110), Fixed;
        /// The fraction of a `Synthetic` training set's poses that come from `DATASETS.MOCAP`. Unset, 0.7 with BVH files, and otherwise 0.
        mocap_rate: Option<f64> = "null", Between(0, 1), Fixed;
        /// The name of a training set, on whose images a `Synthetic` one places its people, behind occluders cut from them.
        backgrounds: Option<String> = "null", Any, Fixed;
        /// Accept a dataset without any label, such as background images for a detector.
        allow_unlabeled: bool = "false", Any, Free;
        /// The side of each hand in a `CocoKeypoints` file that does not state it.
        hand_side: Option<HandSide> = "null", Any, Fixed;
        /// Whether the boxes of hands include their margin. If not, the crop is twice the box. Unset, it is true for
        /// tar shards and for an npz file whose entry's name starts with `FREIHAND` or `HO3D`, as in HaMeR.
        padded_boxes: Option<bool> = "null", Any, Fixed;
    }
    extra {
        /// The entry's name, in its original letter case.
        name: String;
    }
}

impl DatasetEntry {
    /// Whether any sample is sampled from it in `split`. Validation ignores `WEIGHT`.
    pub fn is_used(&self, split: Split) -> bool {
        split == Split::Val || self.weight != Some(0.0)
    }

    /// Whether its `PROTOCOL` makes the labels parameters of SMPL, whichever body model is trained.
    pub fn has_smpl_labels(&self) -> bool {
        self.protocol.is_some_and(Protocol::has_smpl_labels)
    }

    fn read_named(name: &str, node: &Node, key: &str) -> Result<Self> {
        if node.as_map().is_none() && !node.is_null() {
            return Err(
                node.build_mismatch_error(key, "a mapping of keys, such as `{WEIGHT: 0.3}`")
            );
        }
        if node.find("TYPE").is_none() {
            let expected = DatasetKind::describe_type();
            let message =
                format!("needs a TYPE ({expected}), or an entry of this name in DATASETS.REGISTRY");
            return Err(node.origin.build_error(key, message));
        }
        let mut entry = Self::read(node, key)?
            .ok_or_else(|| node.build_mismatch_error(key, &Self::describe_type()))?;
        entry.check_type_keys(node, key)?;
        entry.name = name.into();
        entry
            .keypoint_list
            .take_if(|list| matches!(list[..], [] | [0]));
        Ok(entry)
    }

    /// Fails if `node`, the entry's source at `key`, has a key that its `TYPE` does not read, or
    /// lacks a path that it requires.
    fn check_type_keys(&self, node: &Node, key: &str) -> Result<()> {
        const HINT: &str = "remove the key or change TYPE";
        let (schemas, kind) = (DatasetSchema::list_all(), self.kind);
        let schema = (schemas.clone().find(|schema| schema.kind == kind))
            .expect("every registered dataset type has a schema");
        for name in schemas.clone().flat_map(|other| other.exclusive_keys) {
            if let Some(value) = node
                .find_set(name)
                .filter(|_| !schema.exclusive_keys.contains(name))
            {
                let readers = schemas.filter(|other| other.exclusive_keys.contains(name));
                let reader_names = Vec::from_iter(readers.map(|other| other.kind.as_str()));
                let verb = if reader_names.len() == 1 {
                    "reads"
                } else {
                    "read"
                };
                let message = format!("only {} {verb} it; {HINT}", reader_names.join(" and "));
                return Err(value.origin.build_error(&join_key(key, name), message));
            }
        }
        for name in ["ROTATE_IMAGES", "FLAT_HAND_MEAN"] {
            if let Some(value) = node.find_set(name).filter(|_| self.urls.is_some()) {
                return Err(value.origin.build_error(
                    &join_key(key, name),
                    "applies to an npz file, and not to URLS",
                ));
            }
        }
        for (name, path, path_use) in [
            ("DATASET_FILE", &self.dataset_file, schema.dataset_file),
            ("IMG_DIR", &self.img_dir, schema.img_dir),
        ] {
            let message = match (path, path_use) {
                (None, PathUse::Required) if self.urls.is_none() => format!("missing; TYPE {kind} needs this path"),
                (Some(_), _) if self.urls.is_some() => {
                    "conflicts with URLS, whose shards contain labels and images; set one of them to null".into()
                }
                (Some(_), PathUse::Unused) if schema.img_dir == PathUse::Unused => format!("{kind} reads no files; {HINT}"),
                (Some(_), PathUse::Unused) => format!("{kind} reads only IMG_DIR; {HINT}"),
                _ => continue,
            };
            return Err(node
                .find_origin(name)
                .build_error(&join_key(key, name), message));
        }
        Ok(())
    }
}

impl Field for Vec<DatasetEntry> {
    fn describe_type() -> String {
        "a mapping of names to dataset entries".into()
    }

    fn shape() -> KeyShape {
        match DatasetEntry::shape() {
            KeyShape::Section(keys) => KeyShape::Named(keys),
            other => other,
        }
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        if node.as_map().is_none() && !node.is_unset() {
            return Ok(None);
        }
        let entries = node
            .entries()
            .map(|(name, entry)| DatasetEntry::read_named(name, entry, &join_key(key, name)));
        entries.collect::<Result<_>>().map(Some)
    }

    fn to_json(&self) -> Json {
        self.iter()
            .map(|entry| (entry.name.as_str(), entry.to_json()))
            .collect()
    }
}
