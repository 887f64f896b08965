//! Bodies from the npz files of SPIN, ProHMR, HMR 2.0, BEDLAM and MMHuman3D, and hands from those of HaMeR.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use baton_config::{DatasetEntry, Gender, LengthUnit, ScaleUnit, Size};
use rayon::prelude::*;

use crate::files::{ImageFiles, get_dataset_file};
use crate::keypoints_3d::{convert_to_meters, find_root};
use crate::label_rules::{LabelKinds, LabelRules, LabelSummary, get_expansion};
use crate::npz_camera::CameraColumns;
use crate::npz_layout::{NpzLayout, PROHMR_ARRAYS, SPIN_ARRAYS};
use crate::plausibility::compute_median;
use crate::table::{Keypoints, Parameters, Table};
use crate::{FIRST_EXTRA_KEYPOINT, Person, SCALE_PIXELS, Skeleton, bedlam, human_data};
use baton_data::npz::Npz;
use baton_data::{Image, Source};

/// `PADDED_BOXES` defaults to true for the entries whose names start like this, as in HaMeR.
const PADDED_HAND_DATASETS: [&str; 2] = ["FREIHAND", "HO3D"];

/// Opens an `ImageDataset` entry's `DATASET_FILE`, checking every row's labels.
pub fn open_npz(entry: &DatasetEntry, rules: LabelRules) -> Result<Box<dyn Source<Person>>> {
    let source = NpzSource::open(entry, rules)?;
    let find_row_error = |row| {
        source
            .build_person(row)
            .check(rules.skeleton)
            .with_context(|| source.describe(row))
            .err()
    };
    if let Some(error) = (0..source.len())
        .into_par_iter()
        .find_map_first(find_row_error)
    {
        return Err(error);
    }
    if !source.keypoints_3d.is_empty() {
        (rules.check_root(source.has_root(rules.root_index)))
            .with_context(|| source.path.display().to_string())?;
    }
    Ok(Box::new(source))
}

struct NpzSource {
    path: PathBuf,
    digest: String,
    /// Without `root_indices`, which take a pass over all rows to compute.
    summary: LabelSummary,
    skeleton: &'static Skeleton,
    images: ImageFiles,
    centers: Vec<f32>,
    extents: Vec<f32>,
    expansion: Option<f32>,
    /// Empty if no row is a left hand.
    right_flags: Vec<f32>,
    keypoints_2d: Vec<Keypoints>,
    keypoints_3d: Vec<Keypoints>,
    keypoints_3d_unit: Option<LengthUnit>,
    pose: Option<Parameters>,
    betas: Option<Parameters>,
    /// Empty unless the file states valid ones.
    genders: Vec<Gender>,
    cameras: CameraColumns,
    rotates_images: bool,
}

impl NpzSource {
    fn open(entry: &DatasetEntry, rules: LabelRules) -> Result<Self> {
        let skeleton = rules.skeleton;
        let (path, layout) = (get_dataset_file(entry)?, skeleton.npz_layout);
        let get_file_name = || path.display().to_string();
        let mut npz = Npz::open(path)?;
        bedlam::convert_layout(&mut npz, entry, skeleton).with_context(get_file_name)?;
        let mut scale_unit = entry.scale_unit;
        ensure!(
            entry.flat_hand_mean != Some(false) || human_data::is_human_data(&npz),
            "FLAT_HAND_MEAN is false, which applies only to HumanData files"
        );
        if human_data::is_human_data(&npz) {
            human_data::convert_layout(&mut npz, entry, rules).with_context(get_file_name)?;
            if scale_unit == ScaleUnit::Auto {
                scale_unit = ScaleUnit::Pixels;
            }
        }
        check_layout(&npz, layout).with_context(get_file_name)?;
        let mut images = ImageFiles::new(entry)?;
        let mut row_count = 0;
        npz.for_each_string("imgname", |name| {
            if entry.num_samples.is_none_or(|limit| row_count < limit) {
                images.push(name);
            }
            row_count += 1;
        })?;
        ensure!(images.len() > 0, "{} has no rows", path.display());
        let table = Table {
            npz,
            row_count,
            used_row_count: images.len(),
        };

        let name = entry.name.to_uppercase();
        let is_padded_by_default = PADDED_HAND_DATASETS
            .iter()
            .any(|prefix| name.starts_with(prefix));
        let keypoints_2d = table.read_keypoints(3, layout.keypoints_2d)?;
        let keypoints_3d = table.read_keypoints(4, layout.keypoints_3d)?;
        let pose = table.read_parameters(entry.use_pose, layout.pose, |name| {
            table.read_poses(name, skeleton)
        })?;
        let betas = table.read_parameters(entry.use_betas, layout.betas, |name| {
            table.read_betas(name, skeleton)
        })?;
        let kinds = LabelKinds {
            has_keypoints: !keypoints_2d.is_empty() || !keypoints_3d.is_empty(),
            has_pose: pose.is_some(),
            has_betas: betas.is_some(),
            has_nonzero_betas: betas.as_ref().is_some_and(Parameters::has_nonzero_label),
        };
        let genders = table.read_genders();
        let get_missing_flags = |parameters: &Option<Parameters>| {
            parameters.as_ref()?.missing_flag_name.map(String::from)
        };
        let summary = LabelSummary {
            missing_pose_flags: get_missing_flags(&pose),
            missing_betas_flags: get_missing_flags(&betas),
            ..LabelSummary::new(kinds, table.find_shape_space(layout.pose)).with_genders(&genders)
        };
        (rules.check_summary(entry, &summary)).with_context(get_file_name)?;
        Ok(Self {
            summary,
            path: path.to_owned(),
            digest: table.npz.compute_digest()?,
            skeleton,
            images,
            centers: table.read_column("center", &[2])?,
            extents: convert_scales_to_pixels(&table.npz, table.read_scales()?, scale_unit, layout)
                .with_context(get_file_name)?,
            expansion: get_expansion(entry, skeleton, is_padded_by_default),
            right_flags: match skeleton.is_one_sided && table.npz.contains("right") {
                true => table.read_column("right", &[])?,
                false => Vec::new(),
            },
            keypoints_2d,
            keypoints_3d,
            keypoints_3d_unit: entry.keypoints_3d_unit,
            pose,
            betas,
            genders: genders.unwrap_or_default(),
            cameras: CameraColumns::read(&table).with_context(get_file_name)?,
            rotates_images: entry.rotate_images == Some(true),
        })
    }

    fn has_root(&self, root_index: usize) -> bool {
        (0..self.len())
            .into_par_iter()
            .any(|row| find_root(&self.build_person(row).keypoints_3d, root_index).is_some())
    }

    fn build_person(&self, row: usize) -> Person {
        let [center, extent] = [&self.centers, &self.extents].map(|pairs| pairs.as_chunks().0[row]);
        let [pose, betas] = [&self.pose, &self.betas].map(|column| column.as_ref()?.get_row(row));
        let mut person = Person {
            expansion: self.expansion,
            is_right: self.right_flags.get(row) != Some(&0.0),
            pose: pose.map(|pose| pose.as_chunks().0.to_vec()),
            betas: betas.map(<[f32]>::to_vec),
            gender: self.genders.get(row).copied(),
            intrinsics: self.cameras.get_intrinsics(row),
            translation: self.cameras.get_translation(row),
            ..Person::unlabeled(self.skeleton, center, extent)
        };
        Keypoints::merge(&self.keypoints_2d, row, &mut person.keypoints_2d);
        Keypoints::merge(&self.keypoints_3d, row, &mut person.keypoints_3d);
        convert_to_meters(&mut person.keypoints_3d, self.keypoints_3d_unit);
        let mut extra_limbs = person
            .keypoints_3d
            .iter()
            .skip(FIRST_EXTRA_KEYPOINT)
            .take(14);
        if extra_limbs.any(|point| point[3] != 0.0) {
            // As in ProHMR and HMR 2.0, the extra 3D keypoints replace OpenPose's neck, limbs and hips.
            person.keypoints_3d[1..=14].fill([0.0; 4]);
        }
        person
    }
}

impl Source<Person> for NpzSource {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn load(&self, index: usize, _size: Size) -> Result<(Image<'_>, Person)> {
        let mut image = self.images.read(index)?;
        if self.rotates_images {
            image = image::imageops::rotate90(&image.to_rgb()?).into();
        }
        Ok((image, self.build_person(index)))
    }

    fn describe(&self, index: usize) -> String {
        format!(
            "{} row {index} (image {:?})",
            self.path.display(),
            self.images.name(index)
        )
    }

    fn compute_digest(&self) -> Option<String> {
        Some(self.digest.clone())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    fn read_label(&self, index: usize) -> Option<Person> {
        Some(self.build_person(index))
    }

    fn summarize_labels(&self) -> Option<serde_json::Value> {
        let list_root_indices = || {
            (0..self.skeleton.keypoint_count())
                .filter(|&index| self.has_root(index))
                .collect()
        };
        let summary = LabelSummary {
            root_indices: (!self.keypoints_3d.is_empty()).then(list_root_indices),
            ..self.summary.clone()
        };
        Some(serde_json::json!(summary))
    }
}

/// Rejects a file in another layout, which would otherwise load without its labels.
fn check_layout(npz: &Npz, layout: &NpzLayout) -> Result<()> {
    let find_array = |names: &[&'static str]| names.iter().copied().find(|name| npz.contains(name));
    let find_in_groups =
        |groups: &[&[&'static str]]| groups.iter().find_map(|names| find_array(names));
    match (
        find_in_groups(layout.identifying_arrays),
        find_in_groups(layout.incompatible_arrays),
    ) {
        (None, Some(name)) => bail!("`{name}` {}", layout.incompatibility_message),
        _ => Ok(()),
    }
}

/// Converts `scale` to pixels. A wrong unit is off by a factor of 200, which the median box size detects.
fn convert_scales_to_pixels(
    npz: &Npz,
    mut scales: Vec<f32>,
    unit: ScaleUnit,
    layout: &NpzLayout,
) -> Result<Vec<f32>> {
    const HINT: &str = "set the entry's SCALE_UNIT to `pixels`, or to `spin` for pixels / 200";
    let find_array = |names: &[&'static str]| names.iter().copied().find(|name| npz.contains(name));
    let prohmr_array = find_array(&PROHMR_ARRAYS);
    // ProHMR's released files may have an unused `part`.
    let spin_array = find_array(&SPIN_ARRAYS[usize::from(prohmr_array.is_some())..]);
    let (is_in_pixels, plausible_range) = match (unit, spin_array, prohmr_array) {
        (ScaleUnit::Pixels, ..) => (true, 4.0..=20_000.0),
        (ScaleUnit::Spin, ..) => (false, 4.0..=20_000.0),
        (ScaleUnit::Auto, ..) if layout.is_scale_in_pixels => {
            (true, layout.median_side_range.clone())
        }
        (ScaleUnit::Auto, Some(spin_array), Some(prohmr_array)) => {
            bail!(
                "it has SPIN's `{spin_array}` and ProHMR's `{prohmr_array}`, so the unit of `scale` is unknown; {HINT}"
            )
        }
        (ScaleUnit::Auto, None, None) => bail!(
            "it has none of SPIN's arrays {SPIN_ARRAYS:?} or ProHMR's {PROHMR_ARRAYS:?}, so the unit of `scale` is unknown; {HINT}"
        ),
        (ScaleUnit::Auto, ..) => (prohmr_array.is_some(), layout.median_side_range.clone()),
    };
    if !is_in_pixels {
        scales.iter_mut().for_each(|scale| *scale *= SCALE_PIXELS);
    }
    // Values that are invalid in any unit are left to the per-row check, whose error names the row.
    let sides = scales
        .as_chunks()
        .0
        .iter()
        .map(|[width, height]| width.max(*height));
    if let Some(median) = compute_median(sides.filter(|&side| side > 0.0)) {
        ensure!(
            plausible_range.contains(&median),
            "with `scale` read as {}, the median box is {median} pixels wide, outside the plausible {} to {}; {HINT}",
            if is_in_pixels {
                "pixels"
            } else {
                "pixels / 200"
            },
            plausible_range.start(),
            plausible_range.end(),
        );
    }
    Ok(scales)
}
