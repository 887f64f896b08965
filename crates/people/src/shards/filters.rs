//! HMR 2.0's filters, which clear unreliable labels and exclude some people.

use anyhow::{Context, Result, ensure};
use baton_config::Config;

use super::histogram::PoseHistogram;
use super::index::read_file_identity;
use super::record::FittedPerson;
use crate::{Person, Skeleton};

pub struct Filters {
    pub skeleton: &'static Skeleton,
    /// A string of all settings that determine which people are excluded.
    pub filter_key: String,
    config: Config,
    pub pose_histogram: Option<PoseHistogram>,
}

impl Filters {
    pub fn new(config: &Config, skeleton: &'static Skeleton) -> Result<Self> {
        let settings = &config.datasets;
        let (mut histogram_identity, mut pose_histogram) = (None, None);
        if settings.suppress_bad_poses {
            ensure!(
                skeleton.has_pose_histogram,
                "DATASETS.SUPPRESS_BAD_POSES knows only SMPL's joints; set it to false for hands and other bodies"
            );
            let path = &settings.pose_histogram;
            histogram_identity = Some(read_file_identity(path).with_context(|| {
                format!(
                    "DATASETS.SUPPRESS_BAD_POSES needs HMR 2.0's histogram of poses. Set it to false, \
                     or set DATASETS.POSE_HISTOGRAM to that file: cannot open {}",
                    path.display()
                )
            })?);
            pose_histogram = Some(PoseHistogram::open(path).context("DATASETS.POSE_HISTOGRAM")?);
        }
        let pose_filters = (settings.filter_no_poses).then_some((
            histogram_identity,
            settings.poses_betas_simultaneous,
            settings.suppress_betas_thresh,
        ));
        let keypoint_filters = (
            settings.suppress_kp_conf_thresh,
            settings.filter_num_kp,
            settings.filter_num_kp_thresh,
        );
        let fit_filters = (settings.filter_reproj_thresh, settings.filter_min_bbox_size);
        Ok(Self {
            skeleton,
            filter_key: format!(
                "{:?}",
                (
                    skeleton.name,
                    skeleton.joint_count(),
                    pose_filters,
                    keypoint_filters,
                    fit_filters
                )
            ),
            config: config.clone(),
            pose_histogram,
        })
    }

    /// Returns the person without the suppressed labels, or `None` if a filter excludes it.
    pub fn apply(&self, fitted: FittedPerson) -> Option<Person> {
        let FittedPerson {
            mut person,
            reprojection_loss,
        } = fitted;
        let settings = &self.config.datasets;
        let if_enabled = |threshold: f64| (threshold > 0.0).then_some(threshold as f32);

        if let Some(min_confidence) = if_enabled(settings.suppress_kp_conf_thresh) {
            let low_confidence_points = person
                .keypoints_2d
                .iter_mut()
                .filter(|point| point[2] < min_confidence);
            low_confidence_points.for_each(|point| point[2] = 0.0);
        }
        if let Some(max_beta) = if_enabled(settings.suppress_betas_thresh) {
            person
                .betas
                .take_if(|betas| betas.iter().any(|beta| beta.abs() > max_beta));
        }
        if let Some(pose_histogram) = &self.pose_histogram {
            person
                .pose
                .take_if(|pose| !pose_histogram.is_probable(pose));
        }
        if settings.poses_betas_simultaneous && (person.pose.is_none() || person.betas.is_none()) {
            (person.pose, person.betas) = (None, None);
        }

        let is_confident = |point: &&[f32; 3]| point[2] > settings.filter_num_kp_thresh as f32;
        let is_included = (!settings.filter_no_poses || person.pose.is_some())
            && (settings.filter_num_kp == 0
                || person.keypoints_2d.iter().filter(is_confident).count()
                    > settings.filter_num_kp)
            && (if_enabled(settings.filter_reproj_thresh).zip(reprojection_loss))
                .is_none_or(|(max_loss, loss)| loss < max_loss.into())
            && if_enabled(settings.filter_min_bbox_size)
                .is_none_or(|min_side| person.extent.iter().all(|&side| side > min_side));
        if settings.betas_reg {
            person
                .betas
                .get_or_insert_with(|| vec![0.0; self.skeleton.beta_count]);
        }
        is_included.then_some(person)
    }
}
