//! A depth-buffered triangle rasterizer. Integer pixel coordinates are pixel centers.

use glam::{I64Vec2, IVec2, Vec2, Vec3, Vec3A};
use image::RgbImage;

/// Vertices snap to 1/256 pixel, so that the inside test is exact and leaves no cracks.
const SUBPIXEL_BITS: u32 = 8;
const SUBPIXELS: i32 = 1 << SUBPIXEL_BITS;
/// Vertices further out than this many pixels would overflow the inside test.
const MAX_COORDINATE: f32 = 1e6;
const MIN_DEPTH_METERS: f32 = 1e-3;

/// A pinhole camera at the origin, with x right, y down and z forward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Camera {
    /// Focal length in pixels.
    pub focal_length: f32,
    /// Principal point in pixels.
    pub center: [f32; 2],
}

impl Camera {
    /// The pixel position of a point in the camera frame.
    pub fn project(&self, point: Vec3) -> Vec2 {
        point.truncate() * (self.focal_length / point.z) + Vec2::from(self.center)
    }
}

/// A directional light.
pub(crate) struct Light {
    /// The unit vector toward the light.
    pub direction: Vec3,
    /// The brightness of an unlit surface. A surface that faces the light has 1.
    pub ambient: f32,
}

/// A projected and lit vertex.
#[derive(Clone, Copy, Default)]
struct ScreenVertex {
    /// In subpixels.
    position: IVec2,
    /// 1 / depth, which is linear on screen; 0 for a vertex that cannot be drawn.
    inverse_depth: f32,
    brightness: f32,
}

/// Draws the faces that face the camera, each in `color(face)` (0 to 255) with smooth shading.
/// Faces with a vertex that is missing, not finite or behind the camera are skipped.
pub(crate) fn draw_faces(
    image: &mut RgbImage,
    vertices: &[Vec3],
    faces: &[[u32; 3]],
    camera: Camera,
    light: &Light,
    color: impl Fn(usize) -> Vec3A,
) {
    let screen_vertices = project_vertices(vertices, faces, camera, light);
    let Some(mut target) = RenderTarget::from_bounds(image, &screen_vertices) else {
        return;
    };
    for (index, face) in faces.iter().enumerate() {
        let triangle = face.map(|vertex| {
            screen_vertices
                .get(vertex as usize)
                .copied()
                .unwrap_or_default()
        });
        target.fill_triangle(triangle, || color(index));
    }
}

/// Each vertex's unit normal, weighted by the areas of its faces; zero if they have no area.
pub fn compute_vertex_normals(
    vertices: &[Vec3],
    faces: &[[u32; 3]],
) -> impl Iterator<Item = Vec3A> {
    let mut normals = vec![Vec3A::ZERO; vertices.len()];
    for face in faces {
        if let [Some(&a), Some(&b), Some(&c)] = face.map(|vertex| vertices.get(vertex as usize)) {
            let [a, b, c] = [a, b, c].map(Vec3A::from);
            let normal = (b - a).cross(c - a);
            for &vertex in face {
                normals[vertex as usize] += normal;
            }
        }
    }
    normals.into_iter().map(Vec3A::normalize_or_zero)
}

fn project_vertices(
    vertices: &[Vec3],
    faces: &[[u32; 3]],
    camera: Camera,
    light: &Light,
) -> Vec<ScreenVertex> {
    let normals = compute_vertex_normals(vertices, faces);
    let project_vertex = |(&vertex, normal): (&Vec3, Vec3A)| {
        let pixel = camera.project(vertex);
        if !(vertex.z > MIN_DEPTH_METERS && pixel.abs().cmplt(Vec2::splat(MAX_COORDINATE)).all()) {
            return ScreenVertex::default();
        }
        let diffuse = normal.dot(light.direction.into()).max(0.0);
        ScreenVertex {
            position: (pixel * SUBPIXELS as f32).as_ivec2(),
            inverse_depth: vertex.z.recip(),
            brightness: light.ambient + (1.0 - light.ambient) * diffuse,
        }
    };
    vertices.iter().zip(normals).map(project_vertex).collect()
}

/// The first and last pixel centers inside a box given in subpixels.
fn find_pixel_range(min: IVec2, max: IVec2) -> (IVec2, IVec2) {
    (
        (min + (SUBPIXELS - 1)) >> SUBPIXEL_BITS,
        max >> SUBPIXEL_BITS,
    )
}

/// An image with a depth buffer over just the pixels that the mesh can touch.
struct RenderTarget<'a> {
    pixels: &'a mut [[u8; 3]],
    image_width: usize,
    first: IVec2,
    last: IVec2,
    inverse_depth: Vec<f32>,
}

impl<'a> RenderTarget<'a> {
    fn from_bounds(image: &'a mut RgbImage, screen_vertices: &[ScreenVertex]) -> Option<Self> {
        let visible_vertices = screen_vertices
            .iter()
            .filter(|vertex| vertex.inverse_depth > 0.0);
        let (min, max) = visible_vertices
            .map(|vertex| (vertex.position, vertex.position))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let (first, last) = find_pixel_range(min, max);
        let first = first.max(IVec2::ZERO);
        let last = last.min(IVec2::new(image.width() as i32, image.height() as i32) - 1);
        first.cmple(last).all().then(|| Self {
            image_width: image.width() as usize,
            pixels: image.as_chunks_mut().0,
            first,
            last,
            inverse_depth: vec![0.0; (last - first + 1).as_usizevec2().element_product()],
        })
    }

    fn fill_triangle(&mut self, [a, b, c]: [ScreenVertex; 3], color: impl FnOnce() -> Vec3A) {
        let [pa, pb, pc] = [a, b, c].map(|vertex| vertex.position);
        let (first, last) = find_pixel_range(pa.min(pb).min(pc), pa.max(pb).max(pc));
        let (first, last) = (first.max(self.first), last.min(self.last));
        let [pa, pb, pc] = [pa, pb, pc].map(|position| position.as_i64vec2());
        // With y down, a front face has a positive area in this order.
        let area = (pc - pa).perp_dot(pb - pa);
        // A single branch, since most small triangles are culled here, for an unpredictable reason.
        let is_visible =
            (a.inverse_depth > 0.0) & (b.inverse_depth > 0.0) & (c.inverse_depth > 0.0);
        if !(is_visible & (area > 0) & (first.x <= last.x) & (first.y <= last.y)) {
            return;
        }

        // Each edge function is `area` times the barycentric weight of the opposite corner.
        let origin = first.as_i64vec2() << SUBPIXEL_BITS;
        let edges: [(I64Vec2, I64Vec2); 3] = [(pb, pc), (pc, pa), (pa, pb)];
        let mut row_weights = edges.map(|(from, to)| (origin - from).perp_dot(to - from));
        let step_x = edges.map(|(from, to)| (to.y - from.y) << SUBPIXEL_BITS);
        let step_y = edges.map(|(from, to)| (from.x - to.x) << SUBPIXEL_BITS);
        let advance_weights =
            |weights: [i64; 3], step: [i64; 3]| std::array::from_fn(|i| weights[i] + step[i]);

        let [attributes_a, attributes_b, attributes_c] =
            [a, b, c].map(|vertex| Vec2::new(vertex.inverse_depth, vertex.brightness));
        let (gradient_b, gradient_c) = (
            (attributes_b - attributes_a) / area as f32,
            (attributes_c - attributes_a) / area as f32,
        );
        let color = color();
        let width = (last.x - first.x + 1) as usize;
        let buffer_width = (self.last.x - self.first.x + 1) as usize;
        for y in first.y..=last.y {
            let buffer_offset =
                (y - self.first.y) as usize * buffer_width + (first.x - self.first.x) as usize;
            let image_offset = y as usize * self.image_width + first.x as usize;
            let mut weights = row_weights;
            let row = self.inverse_depth[buffer_offset..][..width]
                .iter_mut()
                .zip(&mut self.pixels[image_offset..]);
            for (stored_inverse_depth, pixel) in row {
                if (weights[0] | weights[1] | weights[2]) >= 0 {
                    let value = attributes_a
                        + gradient_b * weights[1] as f32
                        + gradient_c * weights[2] as f32;
                    let [inverse_depth, brightness] = value.to_array();
                    if inverse_depth > *stored_inverse_depth {
                        *stored_inverse_depth = inverse_depth;
                        *pixel = to_rgb(color * brightness);
                    }
                }
                weights = advance_weights(weights, step_x);
            }
            row_weights = advance_weights(row_weights, step_y);
        }
    }
}

/// A color with channels from 0 to 255, as bytes.
pub(crate) fn to_rgb(color: Vec3A) -> [u8; 3] {
    color.to_array().map(|channel| channel as u8)
}

/// Draws an antialiased line with round caps, or a dot if the endpoints coincide. Non-finite endpoints
/// draw nothing.
pub(crate) fn draw_line(image: &mut RgbImage, from: Vec2, to: Vec2, radius: f32, color: Vec3A) {
    let segment = to - from;
    if !segment.length_squared().is_finite() {
        return;
    }
    let outer_radius = radius + 0.5;
    let first = (from.min(to) - outer_radius).ceil().as_uvec2();
    let end = (from.max(to) + outer_radius)
        .ceil()
        .as_uvec2()
        .min(image.dimensions().into());
    let projector = segment / segment.length_squared().max(1e-12);
    for y in first.y..end.y {
        for x in first.x..end.x {
            let offset = Vec2::new(x as f32, y as f32) - from;
            let coverage =
                outer_radius - offset.distance(segment * offset.dot(projector).clamp(0.0, 1.0));
            if coverage > 0.0 {
                let pixel = &mut image.get_pixel_mut(x, y).0;
                *pixel =
                    to_rgb(Vec3A::from(pixel.map(f32::from)).lerp(color, coverage.min(1.0)) + 0.5);
            }
        }
    }
}
