//! Pre- and postprocessing for `baton predict`: from an image's boxes to crops, and from the network's
//! outputs to subjects in the image.

mod glb;
mod obj;
mod table;

use anyhow::{Context, Result, ensure};
use baton_body::{Camera, draw_mesh, to_axis_angle};
use baton_config::{Config, Split};
use baton_data::{Image, Region};
use baton_people::{Crop, Intrinsics, Person, PersonTransform, Skeleton};
use baton_trainer::{PredictionInput, PredictionResult};
use glam::{Quat, Vec2, Vec3};
use serde_json::{Value, json};

use crate::Hmr;
use crate::camera::compute_focal_ratio;
use crate::outputs::BodyParameters;

pub use table::SubjectTable;

/// The factor from a tight box to the box that the model was trained on.
fn get_box_padding(config: &Config) -> f32 {
    let skeleton = Skeleton::from_config(config);
    match config.model.bbox_padding {
        Some(padding) => padding as f32,
        None => skeleton.tight_box_expansion.unwrap_or(skeleton.box_padding),
    }
}

/// The parameters of [`preprocess_image`], for an export's metadata.
pub fn describe_crop(config: &Config) -> Value {
    // A cast to `f64` would add spurious digits.
    let padding = get_box_padding(config).to_string().parse::<f64>().ok();
    let mut crop = json!({
        "type": "box",
        "padding": padding,
        "box_shape": config.model.bbox_shape.unwrap_or([1, 1]),
        "border": config.datasets.border_mode.to_string(),
    });
    if !config.has_full_image_camera() {
        crop["focal_length"] = config.extra.focal_length.into();
    }
    crop
}

/// A one-sided model predicts right hands only, so a left hand's input and output are flipped.
fn is_flipped(task: &Hmr, input: &PredictionInput) -> bool {
    input.is_mirrored && task.body.skeleton.is_one_sided
}

/// Each input box, and the unlabeled `Person` with its padded box. Without boxes, the image is one padded box.
fn list_subjects(task: &Hmr, input: &PredictionInput, image: &Image) -> Vec<(Region, Person)> {
    let skeleton = task.body.skeleton;
    let (boxes, padding) = match &input.boxes {
        Some(boxes) => (boxes.clone(), get_box_padding(&task.config)),
        None => (vec![Region::from_size(image.size())], 1.0),
    };
    let create_subject = |region: Region| {
        let (low, high) = (
            Vec2::new(region.left, region.top),
            Vec2::new(region.right, region.bottom),
        );
        // As upstream's demos and datasets do, this takes the box's midpoint as a pixel index.
        let (center, extent) = (low.midpoint(high), (high - low) * padding);
        let person = Person {
            is_right: !is_flipped(task, input),
            ..Person::unlabeled(skeleton, center.into(), extent.into())
        };
        (region, person)
    };
    boxes.into_iter().map(create_subject).collect()
}

/// The camera of the full image. Without a focal length, it is the one that training assumes.
fn get_intrinsics(config: &Config, input: &PredictionInput, image: &Image) -> Intrinsics {
    let size = image.size();
    let scaled_focal_length = (!config.has_full_image_camera())
        .then(|| compute_focal_ratio(config) * size.width.max(size.height) as f32);
    Intrinsics::from_image_size(size, input.focal_length.or(scaled_focal_length))
}

/// The box conditioning of each crop of [`preprocess_image`], if the network takes it.
pub fn compute_conditioning(task: &Hmr, input: &PredictionInput, image: &Image) -> Vec<f32> {
    let config = &task.config;
    if !config.has_full_image_camera() {
        return Vec::new();
    }
    let intrinsics = get_intrinsics(config, input, image);
    (list_subjects(task, input, image).iter())
        .map(|(_, person)| Crop::for_evaluation(person, config.model.bbox_shape))
        .flat_map(|crop| crop.compute_box_conditioning(&intrinsics))
        .collect()
}

/// Crops each box as validation does.
pub fn preprocess_image(
    task: &Hmr,
    input: &PredictionInput,
    image: &Image,
) -> Result<Vec<Vec<u8>>> {
    let (transform, size) = (
        PersonTransform::new(&task.config, task.body.skeleton, Split::Val)?,
        task.config.model.size(),
    );
    let crop_subject = |(index, (_, person)): (usize, &(Region, Person))| {
        let mut pixels = vec![0; size.byte_count()];
        (transform.warp_crop(
            image,
            &transform.create_evaluation_crop(person),
            size,
            &mut pixels,
        ))
        .with_context(|| format!("box {index}"))?;
        Ok(pixels)
    };
    list_subjects(task, input, image)
        .iter()
        .enumerate()
        .map(crop_subject)
        .collect()
}

/// One predicted person or hand.
struct PredictedSubject {
    fields: Value,
    /// In the axes of the full image's camera, without the translation.
    vertices: Vec<Vec3>,
    translation: Vec3,
}

impl PredictedSubject {
    /// The vertices in the full image's camera frame.
    fn iter_vertices(&self) -> impl Iterator<Item = Vec3> {
        self.vertices
            .iter()
            .map(|&vertex| vertex + self.translation)
    }
}

/// From the camera's axes to those of mesh files, with y up and z toward the viewer.
fn convert_to_y_up(Vec3 { x, y, z }: Vec3) -> Vec3 {
    Vec3::new(x, -y, -z)
}

/// Converts a prediction to the full image's camera.
/// `row` contains the rotations, betas and camera of the `crop` around `region`.
fn convert_to_image_frame(
    task: &Hmr,
    row: &[f32],
    region: Region,
    crop: Crop,
    image_camera: Camera,
) -> PredictedSubject {
    let (focal_length, principal_point) =
        (image_camera.focal_length, Vec2::from(image_camera.center));
    let (parameters, camera) = BodyParameters::split_row(row, task.body.skeleton);
    let (side, sign) = (crop.side, if crop.flip { -1.0 } else { 1.0 });
    let camera = [camera[0], sign * camera[1], camera[2]];
    let (mut posed, shift) = (
        parameters.apply_to(&task.body),
        Vec2::from_slice(&camera[1..]),
    );
    for point in posed.vertices.iter_mut().chain(&mut posed.keypoints) {
        point.x *= sign;
    }
    let center = Vec2::new(region.left + region.right, region.top + region.bottom) / 2.0;
    let pixels_per_meter = side * camera[0] / 2.0;
    let translation =
        shift.extend(0.0) + (center - principal_point).extend(focal_length) / pixels_per_meter;

    let keypoints = || posed.keypoints.iter();
    let project_keypoints = |camera: Camera, translation: Vec3| -> Vec<_> {
        keypoints()
            .map(|&point| camera.project(point + translation).to_array())
            .collect()
    };
    let convert_rotation = |matrix| {
        let [x, y, z] = to_axis_angle(Quat::from_mat3(&matrix));
        [x, sign * y, sign * z]
    };
    let rotations: Vec<_> = parameters.iter_rotations().map(convert_rotation).collect();
    let mut fields = json!({
        "box": [region.left, region.top, region.right, region.bottom],
        "global_orient": rotations[0],
        "betas": parameters.betas,
        "camera": camera,
        "translation": translation.to_array(),
        "focal_length": focal_length,
        "principal_point": image_camera.center,
        "keypoints_3d": keypoints().map(Vec3::to_array).collect::<Vec<_>>(),
        "keypoints_2d": project_keypoints(image_camera, translation),
    });
    if !task.config.has_full_image_camera() {
        // The model was trained with this camera, which sees the body from another direction and
        // distance. The two projections agree only at the depth of the body's origin.
        let crop_camera = Camera {
            focal_length: compute_focal_ratio(&task.config) * side,
            center: center.into(),
        };
        let crop_translation = shift.extend(crop_camera.focal_length / pixels_per_meter);
        fields["crop_camera_keypoints_2d"] =
            json!(project_keypoints(crop_camera, crop_translation));
    }
    // SMPL-X's `body_pose` excludes its hands and face.
    let mut joint_rotations = rotations[1..].iter();
    for &(name, joint_count) in task.body.skeleton.pose_parts {
        fields[name] = json!(Vec::from_iter(joint_rotations.by_ref().take(joint_count)));
    }
    if task.body.skeleton.is_one_sided {
        fields["right"] = (!crop.flip).into();
    }
    PredictedSubject {
        fields,
        vertices: posed.vertices,
        translation,
    }
}

pub fn postprocess_outputs(
    task: &Hmr,
    input: &PredictionInput,
    image: &Image,
    rows: &[Vec<f32>],
    draw: bool,
) -> Result<PredictionResult> {
    let intrinsics = get_intrinsics(&task.config, input, image);
    let camera = Camera {
        focal_length: intrinsics.focal_lengths[0],
        center: intrinsics.principal_point,
    };
    let convert_subject = |((region, person), row): ((Region, Person), &Vec<f32>)| {
        let crop = Crop::for_evaluation(&person, task.config.model.bbox_shape);
        convert_to_image_frame(task, row, region, crop, camera)
    };
    let mut subjects: Vec<_> = list_subjects(task, input, image)
        .into_iter()
        .zip(rows)
        .map(convert_subject)
        .collect();
    for (index, person) in subjects.iter().enumerate() {
        ensure!(
            person.iter_vertices().all(Vec3::is_finite),
            "box {index}: the predicted mesh is not finite; its depth is {}",
            person.translation.z
        );
    }

    for (person, score) in subjects.iter_mut().zip(&input.box_scores) {
        if let Some(score) = score {
            person.fields["score"] = json!(score);
        }
    }

    let mut faces = task.body.faces.clone();
    if is_flipped(task, input) {
        // A flip reverses the winding order.
        faces.iter_mut().for_each(|face| face.reverse());
    }

    let mut result = PredictionResult::default();
    let key = task.conventions.subjects_key;
    let entries = subjects.iter_mut().map(|person| person.fields.take());
    result.fields.insert(key.into(), entries.collect());
    let meshes = obj::format_meshes(&subjects, &faces);
    result.files = (0..)
        .map(|index| format!("-{index}.obj"))
        .zip(meshes)
        .collect();
    let (name, size) = (task.conventions.subject_name, image.size());
    let scene = glb::encode_scene(&subjects, name, &faces, size, camera.focal_length)?;
    result.files.push((".glb".into(), scene));
    if draw {
        let canvas = result.overlay.insert(image.to_rgb()?);
        subjects.sort_by(|a, b| b.translation.z.total_cmp(&a.translation.z));
        for person in &subjects {
            let vertices: Vec<_> = person.iter_vertices().collect();
            draw_mesh(canvas, &faces, &vertices, camera);
        }
    }
    Ok(result)
}
