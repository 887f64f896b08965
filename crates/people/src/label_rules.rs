//! Checks on the labels of an entire dataset, in any format.

use anyhow::{Result, bail, ensure};
use baton_config::{DatasetEntry, Gender, Protocol};
use serde::{Deserialize, Serialize};

use crate::{BODY, Person, Skeleton};

/// An npz file with an array of this name has the shape values of the built-in body.
pub const BUILTIN_BETAS_MARKER: &str = "betas_of_builtin_body";

/// The body model that betas refer to. The betas of one are meaningless for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShapeSpace {
    /// The built-in body.
    Builtin,
    /// SMPL.
    Smpl,
    /// SMPL-X.
    SmplX,
}

impl ShapeSpace {
    fn get_name(self) -> &'static str {
        match self {
            Self::Builtin => "the built-in body",
            Self::Smpl => "SMPL",
            Self::SmplX => "SMPL-X",
        }
    }
}

/// The requirements of the trained model on labels.
#[derive(Clone, Copy, Debug)]
pub struct LabelRules {
    /// The keypoints and joints.
    pub skeleton: &'static Skeleton,
    /// `EXTRA.PELVIS_IND`
    pub root_index: usize,
    /// The body model, if it is a known one and a loss reads shape labels.
    pub shape_space: Option<ShapeSpace>,
    /// Whether a sample with a pose and a shape gets its missing 3D keypoints from the body model.
    pub has_posed_keypoints: bool,
    /// The axis-angle mean pose of the left and then the right hand, if the model's file has them.
    pub hand_mean_pose: Option<&'static [f32]>,
}

/// The kinds of label that at least one sample has.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct LabelKinds {
    pub has_keypoints: bool,
    pub has_pose: bool,
    pub has_betas: bool,
    /// Zeros are the mean shape of any body.
    pub has_nonzero_betas: bool,
}

impl LabelKinds {
    pub fn from_person(person: &Person) -> Self {
        Self {
            has_keypoints: person.keypoints_2d.iter().any(|point| point[2] > 0.0)
                || person.keypoints_3d.iter().any(|point| point[3] > 0.0),
            has_pose: person.pose.is_some(),
            has_betas: person.betas.is_some(),
            has_nonzero_betas: person.betas.iter().flatten().any(|&beta| beta != 0.0),
        }
    }

    fn uses_pose(self, entry: &DatasetEntry) -> bool {
        self.has_pose && entry.use_pose != Some(false)
    }

    fn uses_betas(self, entry: &DatasetEntry) -> bool {
        self.has_betas && entry.use_betas != Some(false)
    }

    pub fn merge(&mut self, other: Self) {
        self.has_keypoints |= other.has_keypoints;
        self.has_pose |= other.has_pose;
        self.has_betas |= other.has_betas;
        self.has_nonzero_betas |= other.has_nonzero_betas;
    }
}

/// The properties of a dataset that [`LabelRules`] apply to. Packs store it as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct LabelSummary {
    pub(crate) kinds: LabelKinds,
    /// The body model that the betas are for.
    pub(crate) shape_space: ShapeSpace,
    /// The array that must flag the labeled poses, if the file lacks it.
    pub(crate) missing_pose_flags: Option<String>,
    /// The array that must flag the labeled betas, if the file lacks it.
    pub(crate) missing_betas_flags: Option<String>,
    /// The 3D keypoints that are a valid root in at least one sample. With `None`, any root is accepted.
    pub(crate) root_indices: Option<Vec<usize>>,
    /// The genders that the samples state, or why they cannot be read. Only evaluation needs them.
    #[serde(default = "report_missing_genders")]
    pub genders: Result<Vec<Gender>, String>,
}

fn report_missing_genders() -> Result<Vec<Gender>, String> {
    Err("the pack has no genders; run `baton pack` again".into())
}

impl LabelSummary {
    pub(crate) fn new(kinds: LabelKinds, shape_space: ShapeSpace) -> Self {
        Self {
            kinds,
            shape_space,
            missing_pose_flags: None,
            missing_betas_flags: None,
            root_indices: None,
            genders: Ok(Vec::new()),
        }
    }

    /// Records the distinct values of `genders`, which has one for each sample.
    pub(crate) fn with_genders(self, genders: &Result<Vec<Gender>>) -> Self {
        let list_distinct = |genders: &Vec<Gender>| {
            let all = [Gender::Neutral, Gender::Male, Gender::Female].into_iter();
            all.filter(|gender| genders.contains(gender)).collect()
        };
        Self {
            genders: (genders.as_ref().map(list_distinct)).map_err(|error| format!("{error:#}")),
            ..self
        }
    }

    /// Whether `entry` uses both poses and shapes.
    pub fn has_parameters(&self, entry: &DatasetEntry) -> bool {
        self.kinds.uses_pose(entry) && self.kinds.uses_betas(entry)
    }

    /// Whether a sample has a 2D or 3D keypoint.
    pub fn has_keypoints(&self) -> bool {
        self.kinds.has_keypoints
    }

    /// Whether a sample is known to have 3D keypoints.
    pub fn has_keypoints_3d(&self) -> bool {
        self.root_indices.is_some()
    }

    /// Fails if `entry` uses shape labels that are not for the body model of `model_space`.
    pub fn check_shape_space(
        &self,
        entry: &DatasetEntry,
        model_space: Option<ShapeSpace>,
    ) -> Result<()> {
        let is_checked = self.kinds.has_nonzero_betas && entry.use_betas.is_none();
        let Some(model_space) =
            model_space.filter(|&space| is_checked && space != self.shape_space)
        else {
            return Ok(());
        };
        bail!(
            "the shape labels (betas) are {}'s, but the model is {}; {} SMPL.MODEL_PATH, or set the entry's \
             USE_BETAS to false to drop them, or to true if they were made for this body",
            self.shape_space.get_name(),
            model_space.get_name(),
            if self.shape_space == ShapeSpace::Builtin {
                "unset"
            } else {
                "set"
            }
        )
    }
}

impl LabelRules {
    /// Rules that accept any betas.
    pub fn new(skeleton: &'static Skeleton, root_index: usize) -> Self {
        Self {
            skeleton,
            root_index,
            shape_space: None,
            has_posed_keypoints: true,
            hand_mean_pose: None,
        }
    }

    /// The rules for the labels of `entry`, whose `PROTOCOL` may make them SMPL's.
    pub fn for_entry(self, entry: &DatasetEntry) -> Self {
        if !entry.has_smpl_labels() {
            return self;
        }
        let to_label_space = |space| match space {
            ShapeSpace::SmplX => ShapeSpace::Smpl,
            space => space,
        };
        Self {
            skeleton: &BODY,
            shape_space: self.shape_space.map(to_label_space),
            ..self
        }
    }

    /// Fails if the labels that `summary` describes do not suit the model or the keys of `entry`.
    pub(crate) fn check_summary(&self, entry: &DatasetEntry, summary: &LabelSummary) -> Result<()> {
        let kinds = summary.kinds;
        // The labels of FreiHAND's evaluation set were withheld.
        let allows_unlabeled = entry.allow_unlabeled || entry.protocol == Some(Protocol::FreiHand);
        ensure!(
            kinds.has_keypoints
                || kinds.uses_pose(entry)
                || kinds.uses_betas(entry)
                || allows_unlabeled,
            "no sample has a keypoint, a pose or a shape under a known name; set the entry's \
             ALLOW_UNLABELED=true to use the images without labels"
        );
        summary.check_shape_space(entry, self.for_entry(entry).shape_space)?;
        for (missing_flags, key, is_used) in [
            (&summary.missing_pose_flags, "USE_POSE", entry.use_pose),
            (&summary.missing_betas_flags, "USE_BETAS", entry.use_betas),
        ] {
            if let (Some(flag_name), None) = (missing_flags, is_used) {
                bail!(
                    "there is no array `{flag_name}` to specify which rows are labeled; add it, or set the \
                     entry's {key} to true to use all rows, or to false to drop them as upstream does"
                );
            }
        }
        (summary.root_indices.as_ref()).map_or(Ok(()), |indices| {
            self.check_root(indices.contains(&self.root_index))
        })
    }

    /// `has_root` is whether any sample has a 3D label for `root_index`.
    pub(crate) fn check_root(&self, has_root: bool) -> Result<()> {
        ensure!(
            has_root,
            "no row has a label for 3D keypoint {}, which is the origin of the others; \
             set EXTRA.PELVIS_IND to a labeled keypoint",
            self.root_index
        );
        Ok(())
    }
}

/// The [`Person::expansion`] of all samples of `entry`. `is_padded_by_default` applies if
/// `PADDED_BOXES` is unset.
pub(crate) fn get_expansion(
    entry: &DatasetEntry,
    skeleton: &Skeleton,
    is_padded_by_default: bool,
) -> Option<f32> {
    let is_padded = entry.padded_boxes.unwrap_or(is_padded_by_default);
    skeleton.tight_box_expansion.filter(|_| !is_padded)
}
