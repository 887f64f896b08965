//! Writes an image's meshes and its camera as binary glTF 2.0.

use anyhow::{Context, Result};
use baton_body::compute_vertex_normals;
use baton_config::Size;
use glam::Vec3;
use serde_json::{Value, json};

use super::{PredictedSubject, convert_to_y_up};

// OpenGL's constants for component types and buffer targets.
const FLOAT: u32 = 5126;
const UNSIGNED_INT: u32 = 5125;
const ARRAY_BUFFER: u32 = 34962;
const ELEMENT_ARRAY_BUFFER: u32 = 34963;

const GLB_VERSION: u32 = 2;
const HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 8;
const CHUNK_ALIGNMENT: usize = 4;
/// The overlay's color, in linear RGBA.
const BASE_COLOR: [f64; 4] = [0.51, 0.64, 0.91, 1.0];
const MIN_NEAR_METERS: f32 = 1e-3;
/// The clipping planes are this factor nearer and farther than the meshes.
const CLIPPING_MARGIN: f32 = 4.0;

/// The binary chunk, with one buffer view and one accessor for each array in it.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    views: Vec<Value>,
    accessors: Vec<Value>,
}

impl Buffer {
    /// Returns the index of `accessor`.
    fn add_array(&mut self, bytes: &[u8], target: u32, mut accessor: Value) -> usize {
        let index = self.views.len();
        self.views.push(json!({
            "buffer": 0,
            "byteOffset": self.bytes.len(),
            "byteLength": bytes.len(),
            "target": target,
        }));
        self.bytes.extend_from_slice(bytes);
        accessor["bufferView"] = index.into();
        self.accessors.push(accessor);
        index
    }

    fn add_faces(&mut self, faces: &[[u32; 3]]) -> usize {
        let accessor =
            json!({"componentType": UNSIGNED_INT, "type": "SCALAR", "count": 3 * faces.len()});
        self.add_array(bytemuck::cast_slice(faces), ELEMENT_ARRAY_BUFFER, accessor)
    }

    fn add_vectors(&mut self, vectors: &[Vec3]) -> usize {
        let reduce = |select: fn(Vec3, Vec3) -> Vec3| {
            vectors.iter().copied().reduce(select).map(<[f32; 3]>::from)
        };
        let accessor = json!({
            "componentType": FLOAT,
            "type": "VEC3",
            "count": vectors.len(),
            "min": reduce(Vec3::min),
            "max": reduce(Vec3::max),
        });
        let values: Vec<_> = vectors.iter().map(Vec3::to_array).collect();
        self.add_array(bytemuck::cast_slice(&values), ARRAY_BUFFER, accessor)
    }
}

/// A camera at the origin that looks along -z, with `focal_length` in pixels of an image of `size`.
fn describe_camera(subjects: &[PredictedSubject], size: Size, focal_length: f32) -> Value {
    let depths = || (subjects.iter()).flat_map(|subject| subject.iter_vertices().map(|v| v.z));
    let near = (depths().fold(1.0, f32::min) / CLIPPING_MARGIN).max(MIN_NEAR_METERS);
    let far = depths().fold(1.0, f32::max) * CLIPPING_MARGIN;
    let (width, height) = (size.width as f64, size.height as f64);
    json!({
        "name": "camera",
        "type": "perspective",
        "perspective": {
            "aspectRatio": width / height,
            "yfov": 2.0 * (height / 2.0).atan2(focal_length.into()),
            "znear": near,
            "zfar": far,
        },
        "extras": {"width": size.width, "height": size.height, "focal_length": focal_length},
    })
}

/// Returns a file with the camera, and a node `SUBJECT_NAME-INDEX` at each subject's translation.
pub fn encode_scene(
    subjects: &[PredictedSubject],
    subject_name: &str,
    faces: &[[u32; 3]],
    size: Size,
    focal_length: f32,
) -> Result<Vec<u8>> {
    let (mut buffer, mut meshes, mut nodes) = (Buffer::default(), Vec::new(), Vec::new());
    let indices = (!subjects.is_empty()).then(|| buffer.add_faces(faces));
    for (index, subject) in subjects.iter().enumerate() {
        let name = format!("{subject_name}-{index}");
        let positions = Vec::from_iter(subject.vertices.iter().copied().map(convert_to_y_up));
        // glTF requires unit normals, also for a vertex without faces.
        let normals: Vec<_> = compute_vertex_normals(&positions, faces)
            .map(|normal| Vec3::from(normal).normalize_or(Vec3::Y))
            .collect();
        let attributes = json!({
            "POSITION": buffer.add_vectors(&positions),
            "NORMAL": buffer.add_vectors(&normals),
        });
        let primitive = json!({"attributes": attributes, "indices": indices, "material": 0});
        meshes.push(json!({"name": name, "primitives": [primitive]}));
        let translation = convert_to_y_up(subject.translation).to_array();
        nodes.push(json!({"name": name, "mesh": index, "translation": translation}));
    }
    nodes.push(json!({"name": "camera", "camera": 0}));
    let mut document = json!({
        "asset": {"version": "2.0", "generator": concat!("Baton ", env!("CARGO_PKG_VERSION"))},
        "scene": 0,
        "scenes": [{"nodes": Vec::from_iter(0..nodes.len())}],
        "nodes": nodes,
        "cameras": [describe_camera(subjects, size, focal_length)],
    });
    // glTF forbids empty lists and buffers.
    if !subjects.is_empty() {
        let surface =
            json!({"baseColorFactor": BASE_COLOR, "metallicFactor": 0.0, "roughnessFactor": 0.7});
        document["materials"] = json!([{"name": "body", "pbrMetallicRoughness": surface}]);
        document["meshes"] = meshes.into();
        document["accessors"] = buffer.accessors.into();
        document["bufferViews"] = buffer.views.into();
        document["buffers"] = json!([{"byteLength": buffer.bytes.len()}]);
    }
    encode_container(&document, &buffer.bytes)
        .with_context(|| format!("{} meshes exceed the 4 GiB of a GLB file", subjects.len()))
}

/// Returns `None` if the file's length does not fit its header.
fn encode_container(document: &Value, binary: &[u8]) -> Option<Vec<u8>> {
    let mut text = document.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(CHUNK_ALIGNMENT), b' ');
    let mut chunks = vec![(b"JSON", &text[..]), (b"BIN\0", binary)];
    chunks.retain(|(_, data)| !data.is_empty());
    let byte_count = (chunks.iter()).fold(HEADER_BYTES, |sum, (_, data)| {
        sum + CHUNK_HEADER_BYTES + data.len()
    });
    let encoded_length = u32::try_from(byte_count).ok()?.to_le_bytes();
    let mut file = Vec::with_capacity(byte_count);
    file.extend([*b"glTF", GLB_VERSION.to_le_bytes(), encoded_length].as_flattened());
    for (chunk_type, data) in chunks {
        file.extend([(data.len() as u32).to_le_bytes(), *chunk_type].as_flattened());
        file.extend_from_slice(data);
    }
    Some(file)
}
