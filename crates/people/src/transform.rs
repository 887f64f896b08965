//! The transform from a labeled image to the augmented crop around a person and its row of labels.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_config::{Augmentation, BorderMode, Config, DatasetEntry, Size, Split};

use crate::keypoints_3d::{find_root, write_root};
use crate::label_rules::LabelSummary;
use crate::mocap::Mocap;
use crate::plausibility::check_units;
use crate::{Crop, LabelLayout, LabelRules, Person, Skeleton};
use baton_data::augment::{AppearanceAugmentation, Canvas};
use baton_data::random::Rng;
use baton_data::warp::{Border, WarpOptions, warp};
use baton_data::{Image, Recipe, RequiredRegion};
use serde::Deserialize;

/// Crops bodies or hands. Its rows follow [`LabelLayout::from_config`] the config.
pub struct PersonTransform {
    layout: LabelLayout,
    augmentation: Augmentation,
    appearance: AppearanceAugmentation,
    box_shape: Option<[usize; 2]>,
    border: Border,
    rules: LabelRules,
    mocap: Option<Arc<Mocap>>,
}

impl PersonTransform {
    /// `skeleton` is that of the config's body model.
    pub fn new(config: &Config, skeleton: &'static Skeleton, split: Split) -> Result<Self> {
        let layout = LabelLayout::from_config(config, skeleton);
        Ok(Self {
            rules: LabelRules::new(layout.skeleton, config.extra.pelvis_ind),
            layout,
            augmentation: config.datasets.config.clone(),
            appearance: match split {
                Split::Train => AppearanceAugmentation::new(&config.datasets.config)?,
                Split::Val => AppearanceAugmentation::default(),
            },
            box_shape: config.model.bbox_shape,
            border: match config.datasets.border_mode {
                BorderMode::Constant => Border::Constant([0; 3]),
                BorderMode::Replicate => Border::Replicate,
            },
            mocap: None,
        })
    }

    /// Sets the source of the motion capture poses in training rows, if the layout has any.
    pub fn with_mocap(self, mocap: Option<Arc<Mocap>>) -> Self {
        Self { mocap, ..self }
    }

    /// Sets the rules that the labels of packs are checked against. By default, any betas are accepted.
    pub fn with_label_rules(self, rules: LabelRules) -> Self {
        Self { rules, ..self }
    }

    /// The crop of `person` that evaluation and prediction use.
    pub fn create_evaluation_crop(&self, person: &Person) -> Crop {
        Crop::for_evaluation(person, self.box_shape)
    }

    /// Fills `pixels`, `[height, width, 3]`, with `crop` of `image`.
    pub fn warp_crop(
        &self,
        image: &Image,
        crop: &Crop,
        size: Size,
        pixels: &mut [u8],
    ) -> Result<()> {
        let options = WarpOptions {
            gain: crop.gain,
            border: self.border,
            ..WarpOptions::default()
        };
        warp(image, crop.to_source(size.width), options, size, pixels)
    }
}

impl Recipe for PersonTransform {
    type Label = Person;

    fn label_len(&self) -> usize {
        self.layout.row_len()
    }

    fn make(
        &self,
        image: &Image,
        person: &Person,
        mut augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        row: &mut [f32],
    ) -> Result<()> {
        let Self { layout, .. } = self;
        ensure!(size.height == size.width, "crops are square, not {size}");
        row.fill(0.0);
        let person = &*match augment {
            Some(_) => Cow::Borrowed(person),
            None => layout.write_evaluation_labels(person, row),
        };
        person.check(layout.skeleton)?;
        if let Some(intrinsics) = &person.intrinsics {
            intrinsics.check_orientation(image.size())?;
        }
        person.check_overlap(image.size())?;
        let mut crop = self.create_evaluation_crop(person);
        if let Some(rng) = &mut augment {
            crop = crop.apply_augmentation(person, layout.skeleton, &self.augmentation, rng);
            if let Some(mocap) = &self.mocap {
                mocap.sample_into(rng, &mut row[layout.mocap.clone()]);
            }
        }
        ensure!(
            crop.side > 0.0,
            "the crop has no area; DATASETS.CONFIG.SCALE_FACTOR must be below 1"
        );
        crop.write_labels(person, layout, row);
        crop.write_camera_labels(person, image.size(), layout, row);
        let keypoints_3d = row[layout.keypoints_3d.clone()].as_chunks_mut().0;
        write_root(keypoints_3d, self.rules.root_index);
        self.warp_crop(image, &crop, size, pixels)?;
        augment.map_or(Ok(()), |rng| {
            self.appearance.apply(&mut Canvas::new(pixels, size)?, rng)
        })
    }

    fn get_required_region(
        &self,
        _image: Size,
        person: &Person,
        augment: bool,
        size: Size,
    ) -> RequiredRegion {
        let augmentation = augment.then_some(&self.augmentation);
        (self.create_evaluation_crop(person)).get_required_region(person, augmentation, size.width)
    }

    fn list_label_names(&self, person: &Person) -> Vec<String> {
        let kinds = [
            (
                "2D keypoints",
                person.keypoints_2d.iter().any(|point| point[2] > 0.0),
            ),
            (
                "3D keypoints",
                find_root(&person.keypoints_3d, self.rules.root_index).is_some(),
            ),
            ("pose", person.pose.is_some()),
            ("betas", person.betas.is_some()),
            ("intrinsics", person.intrinsics.is_some()),
            ("translation", person.translation.is_some()),
            ("left hand", !person.is_right),
        ];
        let kinds = kinds.into_iter().filter(|(_, is_present)| *is_present);
        let keypoints = (self.layout.skeleton.keypoint_names.iter())
            .zip(person.keypoints_2d.iter().zip(&person.keypoints_3d))
            .filter(|(_, (in_2d, in_3d))| in_2d[2] > 0.0 || in_3d[3] > 0.0);
        kinds
            .map(|(kind, _)| kind.into())
            .chain(keypoints.map(|(name, _)| format!("keypoint {name}")))
            .collect()
    }

    fn check_sampled_labels(&self, people: &[Person]) -> Result<()> {
        check_units(people, self.layout.skeleton)
    }

    fn check_label_summary(&self, entry: &DatasetEntry, summary: &serde_json::Value) -> Result<()> {
        self.rules
            .check_summary(entry, &LabelSummary::deserialize(summary)?)
    }
}
