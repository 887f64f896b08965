//! A dataset of rendered people with exact labels.

mod background;
mod framing;
mod off_axis;
mod outfit;
mod person;
mod photographs;
mod poses;
mod regions;
mod scene;

use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_config::{Config, Size, Split};
use baton_data::random::Rng;
use baton_data::{Digester, Image, Source};
use baton_people::{BODY, Intrinsics, Mocap, Person};
use glam::{Vec2, Vec3};

use crate::Body;
use crate::joint::{JOINT_COUNT, has_smpl_joints};
use crate::raster::Camera;
use crate::rotation::to_axis_angle;
use off_axis::View;
use person::{Appearance, MocapPoses, PosedPerson};
use photographs::{Backgrounds, Photograph};
use regions::SurfaceRegion;
pub use scene::render_scene;

/// The image's side divided by the box's side. The margin allows shift, rotation and scale
/// augmentation.
const IMAGE_TO_BOX_RATIO: f32 = 1.3;
/// The maximum offset of the box from the image center, in box sides. If the box were always aligned
/// with the pixel grid, validation crops would be sharper than the resampled training crops.
const BOX_JITTER: f32 = 0.03;
const MAX_CROP_SIZE: usize = 8192;

/// The RNG stream of `split`, so that the splits share no sample.
fn get_stream_name(split: Split) -> &'static str {
    match split {
        Split::Train => "synthetic training sample",
        Split::Val => "synthetic validation sample",
    }
}

/// People in random poses, shapes, clothes and surroundings. Each is a pure function of the seed,
/// the split and its index; the crop size sets only the resolution.
pub struct Synthetic {
    body: Arc<Body>,
    regions: Vec<SurfaceRegion>,
    split: Split,
    seed: u64,
    len: usize,
    focal_ratio: f32,
    field_of_view: Option<[f32; 2]>,
    mocap_poses: Option<MocapPoses>,
    backgrounds: Option<Backgrounds>,
    input_digests: Vec<(String, String)>,
}

impl Synthetic {
    /// A dataset of `len` full bodies. `focal_ratio` is the focal length over the side of the box.
    ///
    /// The principal point is the center of the box, so a model whose camera has that focal length
    /// can fit every label exactly.
    pub fn new(body: Arc<Body>, split: Split, seed: u64, len: usize, focal_ratio: f32) -> Self {
        Self {
            regions: regions::classify_faces(&body),
            body,
            split,
            seed,
            len,
            focal_ratio,
            field_of_view: None,
            mocap_poses: None,
            backgrounds: None,
            input_digests: Vec::new(),
        }
    }

    /// Whether `body` has the joints that the poses are sampled for. [`new`](Self::new) requires them.
    pub fn supports(body: &Body) -> bool {
        body.parents.len() == JOINT_COUNT || has_smpl_joints(&body.parents)
    }

    /// With a range of degrees, each person is off center in the image of a camera with a field of
    /// view in it, and the labels include the intrinsics and the translation. Only the region around
    /// the box is rendered, so the principal point may lie outside the returned image.
    pub fn with_field_of_view(self, range: Option<[f64; 2]>) -> Self {
        Self {
            field_of_view: range.map(|range| range.map(|degrees| degrees as f32)),
            ..self
        }
    }

    /// Samples each pose from `mocap` with the given `probability`.
    pub fn with_mocap(self, mocap: Arc<Mocap>, probability: f32) -> Self {
        Self {
            mocap_poses: Some(MocapPoses { mocap, probability }),
            ..self
        }
    }

    /// Cuts the backgrounds and some occluders from the images of `source`, decoded as `config` states.
    pub fn with_backgrounds(self, source: Box<dyn Source<Person>>, config: Config) -> Self {
        Self {
            backgrounds: Some(Backgrounds { source, config }),
            ..self
        }
    }

    /// Includes the digests of the body and of the motion capture in the dataset's digest.
    pub fn with_input_digests(self, input_digests: Vec<(String, String)>) -> Self {
        Self {
            input_digests,
            ..self
        }
    }
}

impl Source<Person> for Synthetic {
    fn len(&self) -> usize {
        self.len
    }

    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, Person)> {
        let crop_size = size.width;
        let Self {
            body,
            len,
            focal_ratio,
            ..
        } = self;
        ensure!(
            index < *len,
            "{} is out of range: the dataset has {len} samples",
            self.describe(index)
        );
        ensure!(
            (1..=MAX_CROP_SIZE).contains(&crop_size),
            "synthetic people need a crop size from 1 to {MAX_CROP_SIZE}, found {crop_size}"
        );
        ensure!(
            focal_ratio.is_finite() && *focal_ratio > 0.0,
            "synthetic people need a positive focal length, found {focal_ratio} times the image size"
        );
        let rng = &mut Rng::new(self.seed, get_stream_name(self.split), index as u64, 0);

        let mocap_poses = self.mocap_poses.as_ref();
        let (posed_person, view) = match self.field_of_view {
            Some(range) => off_axis::sample_person(body, mocap_poses, range, rng),
            None => (
                PosedPerson::sample(body, mocap_poses, *focal_ratio, rng),
                View {
                    focal_ratio: *focal_ratio,
                    center_ray: Vec2::ZERO,
                },
            ),
        };

        let side = crop_size as f32;
        let image_side = (side * IMAGE_TO_BOX_RATIO).ceil();
        let center =
            [(); 2].map(|()| 0.5 * (image_side - 1.0) + side * rng.range(-BOX_JITTER, BOX_JITTER));
        let focal_length = view.focal_ratio * side;
        let camera = Camera {
            focal_length,
            center: (Vec2::from(center) - view.center_ray * focal_length).into(),
        };
        let appearance = Appearance::sample(camera, rng);
        let image_size = Size::square(image_side as usize);
        let sample_photograph = |backgrounds| Photograph::sample(backgrounds, size, rng);
        let photograph = self
            .backgrounds
            .as_ref()
            .map(sample_photograph)
            .transpose()?;
        let mut image = match &photograph {
            Some(photograph) => photograph.crop_background(image_size, rng)?,
            None => background::render_background(
                rng,
                image_size,
                &appearance.outfit.list_main_colors(),
            ),
        };
        appearance.render_person(&mut image, &posed_person, body, &self.regions);
        if let Some(photograph) = &photograph {
            photograph.paste_occluders(&mut image, rng)?;
        }

        let keypoints = posed_person.posed_body.keypoints.iter();
        let project_keypoint = |point: &Vec3| {
            camera
                .project(point + posed_person.translation)
                .extend(1.0)
                .into()
        };
        let person = Person {
            keypoints_2d: keypoints.clone().map(project_keypoint).collect(),
            keypoints_3d: keypoints.map(|point| point.extend(1.0).into()).collect(),
            pose: Some(
                posed_person
                    .rotations
                    .iter()
                    .copied()
                    .map(to_axis_angle)
                    .collect(),
            ),
            betas: Some(posed_person.betas.clone()),
            intrinsics: self.field_of_view.map(|_| Intrinsics {
                focal_lengths: [focal_length; 2],
                principal_point: camera.center,
            }),
            translation: self.field_of_view.map(|_| posed_person.translation.into()),
            ..Person::unlabeled(&BODY, center, [side; 2])
        };
        Ok((image.into(), person))
    }

    fn describe(&self, index: usize) -> String {
        format!(
            "{} {index} of seed {}",
            get_stream_name(self.split),
            self.seed
        )
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("synthetic people");
        digester
            .add_integer(self.seed)
            .add_bytes(self.split.as_str())
            .add_slice(&[self.focal_ratio]);
        if let Some(range) = &self.field_of_view {
            digester.add_slice(range);
        }
        if let Some(mocap_poses) = &self.mocap_poses {
            digester.add_slice(&[mocap_poses.probability]);
        }
        if let Some(backgrounds) = &self.backgrounds {
            digester.add_bytes(backgrounds.source.compute_digest()?);
        }
        for (_, digest) in &self.input_digests {
            digester.add_bytes(digest);
        }
        Some(digester.finish())
    }
}
